"""The commands that read finished runs: `compare`, `plot`, `dashboard` and `diagnose`."""

import contextlib
import dataclasses
import logging
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from coachlite.cli.common import command, json_option, print_json
from coachlite.errors import PresetError

log = logging.getLogger(__name__)

_runs_argument = click.argument("runs", metavar="RUN...", nargs=-1, required=True)
_FILE = click.Path(dir_okay=False, path_type=Path)


def _finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("expected a finite number")
    return value


def _kind_of(path: Path, *kinds: str) -> str:
    """Holding a file to its ending also keeps a slip from overwriting a log or a preset."""
    if (kind := path.suffix[1:].lower()) not in kinds:
        raise PresetError(f"{path}: the name must end in {' or '.join(f'.{kind}' for kind in kinds)}.")
    return kind


def _write(path: Path, content: bytes, out: TextIO) -> None:
    from coachlite.runs.files import write_bytes, writing_to

    with writing_to(path):
        write_bytes(path, content)
    click.echo(click.format_filename(path), file=out)


@command("compare", "coachlite compare runs/ppo runs/dqn --score 475")
@_runs_argument
@click.option(
    "--score",
    type=float,
    callback=_finite,
    metavar="RETURN",
    help="Report the steps and time to reach this. By default, the presets' expect.min_return.",
)
@json_option
def compare(out: TextIO, runs: tuple[str, ...], score: float | None, as_json: bool) -> None:
    """Compare runs, or groups of seeds: returns, speed and settings.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    """
    from coachlite.experiments.results.compare import compare as comparison_of
    from coachlite.experiments.results.compare import print_comparison
    from coachlite.experiments.results.groups import find_groups

    comparison = comparison_of(find_groups(runs), score)
    if as_json:
        print_json(out, dataclasses.asdict(comparison))
    else:
        print_comparison(comparison, out)


@command(
    "plot",
    "coachlite plot runs/ppo runs/dqn -o returns.png\n"
    "coachlite plot cartpole_ppo --signal test/episode_return --signal entropy --by time -o ppo.svg\n"
    "coachlite plot steps.csv --episode 3 -o episode.png",
)
@_runs_argument
@click.option("--out", "-o", "path", type=_FILE, required=True, help="The image: a .png or .svg file.")
@click.option(
    "--signal",
    "signals",
    multiple=True,
    metavar="NAME",
    help="What to draw; a panel each if repeated.  [default: episode_return]",
)
@click.option(
    "--by", type=click.Choice(["step", "time"]), default="step", show_default=True, help="The x axis."
)
@click.option(
    "--smooth",
    type=click.FloatRange(0, 1),
    callback=_finite,
    default=0.05,
    show_default=True,
    metavar="SHARE",
    help="The moving average's window, as a share of the run; 0 for none.",
)
@click.option(
    "--episode", metavar="NAME", help="Of a trace: a scenario, or a number from 0.  [default: the first]"
)
def plot(
    out: TextIO,
    runs: tuple[str, ...],
    path: Path,
    signals: tuple[str, ...],
    by: str,
    smooth: float,
    episode: str | None,
) -> None:
    """Draw learning curves, with a band for each group of seeds, or an episode of a trace.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    It may also be a .csv file from `evaluate --trace`, whose columns are then the signals.
    """
    kind = _kind_of(path, "png", "svg")
    if any(run.lower().endswith(".csv") and not Path(run).is_dir() for run in runs):
        if len(runs) > 1 or by == "time":
            raise click.UsageError("A trace is drawn alone, and by step.")
        from coachlite.experiments.results.plot import plot_trace

        return _write(path, plot_trace(Path(runs[0]), episode, signals, kind), out)
    if episode is not None:
        raise click.UsageError("--episode is for a trace, which `evaluate --trace` writes.")
    from coachlite.experiments.results.groups import find_groups
    from coachlite.experiments.results.plot import plot as image_of

    _write(path, image_of(find_groups(runs), signals, by, smooth, kind), out)


@command("dashboard", "coachlite dashboard experiments\ncoachlite dashboard runs --out page.html")
@click.argument(
    "folder", metavar="[DIR]", default="experiments", type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--out", "-o", "path", type=_FILE, help="Write one .html page that needs no network, and exit.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5006, show_default=True, help="0 takes a free one."
)
def dashboard(out: TextIO, folder: Path, path: Path | None, host: str, port: int) -> None:
    """Explore the runs under DIR in a browser, and follow them as they train.

    DIR is ./experiments by default, and need not exist yet. Ctrl-C stops the server.
    """
    import asyncio

    from coachlite.experiments.dashboard.runs import Runs
    from coachlite.experiments.dashboard.server import page, serve

    def announce(address: str, is_private: bool) -> None:
        if not is_private:
            log.warning("The dashboard has no password. Whoever can reach this address can see the runs.")
        if not folder.exists():
            log.warning("There is no folder %s yet. Its runs will show as they begin.", folder)
        print(address, file=out)

    runs = Runs(folder)
    if path:
        _kind_of(path, "html", "htm")
        if not runs.now():
            raise PresetError(f"There is no run under {folder}.")
        _write(path, page(runs, is_live=False).encode(), out)
    else:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve(runs, host, port, announce))


if TYPE_CHECKING:
    from coachlite.experiments.diagnosis.findings import Diagnosis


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
