"""The `diagnose` command, and the line that `train` ends with."""

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from coachlite.cli.common import command, json_option, print_json
from coachlite.errors import PresetError

if TYPE_CHECKING:
    from coachlite.experiments.diagnosis.findings import Diagnosis

log = logging.getLogger(__name__)


@command("diagnose", "coachlite diagnose runs/first")
@click.argument("run")
@json_option
def diagnose(out: TextIO, run: str, as_json: bool) -> None:
    """Say why a run is not learning, and what to try. It takes no step in the environment.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    """
    from coachlite.experiments.diagnosis.findings import by_kind, diagnose_group
    from coachlite.experiments.results.groups import find_groups

    groups = {group.name: diagnose_group(group) for group in find_groups([run])}
    if as_json:
        runs = {name: each for diagnoses in groups.values() for name, each in diagnoses.items()}
        findings = [
            dataclasses.asdict(finding) | {"run": name}
            for of_kind in by_kind(runs)
            for name, finding in of_kind.items()
        ]
        print_json(out, {"findings": findings, "unchecked": _unchecked(runs)})
        return
    for name, diagnoses in groups.items():
        if len(groups) > 1:
            print(f"== {name}", file=out)
        _print_findings(out, diagnoses)


def _print_findings(out: TextIO, diagnoses: dict[str, "Diagnosis"]) -> None:
    from coachlite.experiments.diagnosis.findings import by_kind

    for of_kind in (found := by_kind(diagnoses)):
        first = next(iter(of_kind.values()))
        print(f"{first.kind}{_share(len(of_kind), len(diagnoses))}: {first.summary}", file=out)
        for name, finding in of_kind.items():
            print(f"  {Path(name).name if len(diagnoses) > 1 else 'Evidence'}: {finding.evidence}", file=out)
        print(f"  Remedy: {first.remedy}", file=out)
    if not found:
        print("No fault was found.", file=out)
    for name, diagnosis in diagnoses.items():
        if diagnosis.verdict:
            print(f"{Path(name).name}: " * (len(diagnoses) > 1) + diagnosis.verdict, file=out)
    if unchecked := _unchecked(diagnoses):
        print("Not checked:", *unchecked, sep="\n  ", file=out)


def _unchecked(diagnoses: dict[str, "Diagnosis"]) -> list[str]:
    """Each once, with the names of the runs unless it holds for all."""
    runs: dict[str, list[str]] = {}
    for name, diagnosis in diagnoses.items():
        for line in diagnosis.unchecked:
            runs.setdefault(line, []).append(name)
    return [line + f" ({', '.join(names)})" * (len(names) < len(diagnoses)) for line, names in runs.items()]


def _share(some: int, runs: int) -> str:
    return f", in {some} of {runs} seeds" if runs > 1 else ""


def log_gravest_finding(out: TextIO, folder: Path) -> None:
    """Of a run or a folder of seeds. It is no part of the results, whose last line scripts read."""
    if not log.isEnabledFor(logging.INFO):
        return
    from coachlite.experiments.diagnosis.findings import by_kind, diagnose_group
    from coachlite.experiments.results.groups import groups_under

    out.flush()
    try:
        diagnoses = next(map(diagnose_group, groups_under(folder)), {})
    except Exception as error:  # the run is saved, so nothing here is a reason for `train` to fail
        log.warning("The run was not diagnosed. %s", error if isinstance(error, PresetError) else repr(error))
        return
    if found := by_kind(diagnoses):
        share, summary = _share(len(found[0]), len(diagnoses)), next(iter(found[0].values())).summary
        log.info("Finding%s: %s See: coachlite diagnose %s", share, summary, shlex.quote(str(folder)))
