"""Runs every check on a run, for each team that learns, and reports what the checks find."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coachlite.experiments.diagnosis import causes, symptoms
from coachlite.experiments.diagnosis.record import CannotTell, Fault, Finding, Record, read_records
from coachlite.experiments.results.groups import Group, printable
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import verdict_line

# The most serious checks come first, and causes before symptoms. A check's name becomes `Finding.kind`.
CHECKS: tuple[Callable[[Record], Fault | None], ...] = (
    causes.constant_reward,
    causes.rare_reward,
    causes.endless_episodes,
    causes.diverging,
    symptoms.too_short,
    causes.uninformative_observation,
    causes.short_horizon,
    causes.actions_at_bounds,
    causes.exploration_collapsed,
    symptoms.forgetting,
    symptoms.worse_than_start,
    symptoms.below_teacher,
    symptoms.evaluation_gap,
    symptoms.worse_than_baseline,
    causes.in_sample,
    symptoms.no_progress,
    causes.unseeded,
    symptoms.still_improving,
)
# Maps a kind of finding to the other kinds that it suppresses, because they would be misleading beside it.
_SUPERSEDED = {
    "too_short": {"exploration_collapsed", "no_progress", "still_improving"},
    "worse_than_start": {"no_progress", "still_improving"},
    "worse_than_baseline": {"still_improving"},
}
_KINDS = [check.__name__ for check in CHECKS]


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    unchecked: list[str]  # each line names checks that could not be made, and says why
    verdict: str | None = None  # a sentence on how the policy compares with the baselines


def diagnose(run_dir: Path) -> Diagnosis:
    """Runs every check for each team. A finding that holds for all teams is reported once, with no team."""
    if not RunFolder(run_dir).preset.exists():
        return Diagnosis([], ["anything: the run has not begun, or has lost its preset.yaml."])
    teams = {team: diagnosis_of(record) for team, record in read_records(run_dir).items()}
    findings = [
        dataclasses.replace(finding, team=team or None)
        for finding, owners in _owners({team: each.findings for team, each in teams.items()}).items()
        for team in owners or [""]
    ]
    findings.sort(key=lambda finding: _KINDS.index(finding.kind))
    return Diagnosis(findings, _unchecked(teams), next(iter(teams.values())).verdict)


def _owners(lists: dict[str, list[Any]]) -> dict[Any, list[str]]:
    """Maps each distinct item to the names of the lists that contain it. An item in every list maps to []."""
    owners = defaultdict(list)
    for name, items in lists.items():
        for item in items:
            owners[item].append(name)
    return {item: names if len(names) < len(lists) else [] for item, names in owners.items()}


def _unchecked(diagnoses: dict[str, Diagnosis]) -> list[str]:
    """Merges the `unchecked` lines of several teams or runs.

    If only some of the teams or runs have a line, their names are appended to that line.
    """
    lines = _owners({name: each.unchecked for name, each in diagnoses.items()})
    return [f"{line} ({', '.join(names)})" if names else line for line, names in lines.items()]


def diagnosis_of(record: Record) -> Diagnosis:
    findings, unchecked = [], defaultdict(list)
    for check in CHECKS:
        try:
            if fault := check(record):
                findings.append(
                    Finding(check.__name__, fault.summary, fault.evidence, record.for_team(fault.remedy))
                )
        except CannotTell as reason:
            unchecked[str(reason)].append(check.__name__)
    superseded = {kind for finding in findings for kind in _SUPERSEDED.get(finding.kind, ())}
    findings = [finding for finding in findings if finding.kind not in superseded]
    lines = [f"{', '.join(kinds)}: {reason}." for reason, kinds in unchecked.items()]
    if (status := record.summary.status) != "finished":
        why = f" ({cause.rstrip('.')})" if (cause := record.summary.stop_reason) else ""
        state = {"failed": "has failed", "interrupted": "was interrupted"}.get(status, f"is {status}")
        lines.insert(0, f"anything after step {record.steps:,}: the run {state}{printable(why)}.")
    verdict = verdict_line(record.summary.verdict, record.summary.why_no_verdict)
    return Diagnosis(findings, lines, verdict and printable(verdict))


@dataclass(frozen=True)
class Report:
    """The diagnoses of a group's seeds, by the name of each run."""

    diagnoses: dict[str, Diagnosis]

    @classmethod
    def of(cls, group: Group) -> "Report":
        return cls({run.name: diagnose(run.path) for run in group.runs})

    def grouped(self) -> list[dict[str, Finding]]:
        """Groups the findings by kind and team, most serious first. Each group maps run names to findings."""
        groups: dict[tuple[int, str], dict[str, Finding]] = defaultdict(dict)
        for name, diagnosis in self.diagnoses.items():
            for finding in diagnosis.findings:
                groups[_KINDS.index(finding.kind), finding.qualifier][name] = finding
        return [groups[key] for key in sorted(groups)]

    def headline(self, findings: dict[str, Finding], title: str | None = None) -> str:
        """Returns a line such as `no_progress, team buyer, in 2 of 3 seeds: The policy is not...`."""
        first, seeds = next(iter(findings.values())), len(self.diagnoses)
        share = f", in {len(findings)} of {seeds} seeds" if seeds > 1 else ""
        return f"{title or first.kind}{first.qualifier}{share}: {first.summary}"

    def to_json(self) -> dict[str, Any]:
        findings = [
            dataclasses.asdict(finding) | {"run": name}
            for group in self.grouped()
            for name, finding in group.items()
        ]
        return {"findings": findings, "unchecked": _unchecked(self.diagnoses)}

    def __str__(self) -> str:
        seeds = {name: Path(name).name for name in self.diagnoses} if len(self.diagnoses) > 1 else {}
        lines = []
        for findings in self.grouped():
            lines.append(self.headline(findings))
            lines += [f"  {seeds.get(name, 'Evidence')}: {each.evidence}" for name, each in findings.items()]
            lines.append(f"  Remedy: {next(iter(findings.values())).remedy}")
        lines = lines or ["No fault was found."]
        for name, diagnosis in self.diagnoses.items():
            if diagnosis.verdict:
                lines.append(f"{seeds[name]}: {diagnosis.verdict}" if seeds else diagnosis.verdict)
        if unchecked := _unchecked(self.diagnoses):
            lines.append("\n  ".join(["Not checked:", *unchecked]))
        return "\n".join(lines)
