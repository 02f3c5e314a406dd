"""Runs every check on a run, and puts what they find in order."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from coachlite.experiments.diagnosis import causes, symptoms
from coachlite.experiments.diagnosis.record import CannotTell, Fault, Record
from coachlite.experiments.results.groups import Group, printable
from coachlite.runs.folder import RunFolder
from coachlite.runs.verdict import verdict_line

# The gravest first, and causes before their symptoms. A check's name is the kind of its finding.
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
# Kinds that would understate or overstate the matter, beside a finding of the kind that is their key.
_SUPERSEDED = {
    "too_short": {"exploration_collapsed", "no_progress", "still_improving"},
    "worse_than_start": {"no_progress", "still_improving"},
    "worse_than_baseline": {"still_improving"},
}


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    evidence: str
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    unchecked: list[str]  # each names some kinds, and says why
    verdict: str | None = None  # as a sentence


def diagnose(run_dir: Path) -> Diagnosis:
    if not RunFolder(run_dir).preset.exists():
        return Diagnosis([], ["anything: the run has not begun, or has lost its preset.yaml."])
    return diagnosis_of(Record.read(run_dir))


def diagnose_group(group: Group) -> dict[str, Diagnosis]:
    """By each run's name."""
    return {run.name: diagnose(run.path) for run in group.runs}


def by_kind(diagnoses: dict[str, Diagnosis]) -> list[dict[str, Finding]]:
    """For each kind that was found, the gravest first: the finding of each run that has it."""
    found: dict[str, dict[str, Finding]] = {check.__name__: {} for check in CHECKS}
    for name, diagnosis in diagnoses.items():
        for finding in diagnosis.findings:
            found[finding.kind][name] = finding
    return [findings for findings in found.values() if findings]


def diagnosis_of(record: Record) -> Diagnosis:
    findings, unchecked = [], defaultdict(list)
    for check in CHECKS:
        try:
            if fault := check(record):
                findings.append(Finding(check.__name__, *fault))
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
