"""The results of episodes, evaluations and runs, and how they are printed.

The fields match the JSON that the commands print. Tables are Markdown, so they can be pasted into a report.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError
from coachlite.system.process import for_stdout

NOTHING = "-"

KPI = "kpi/"  # the prefix of a KPI's name, in an episode's `info` and in the logs
POLICY = "policy"  # the evaluated policy's name in a comparison with baselines
CONFIDENCE = 0.95
# In the logs, this replaces the phase `test` for an evaluation that stopped any episode before its end.
CUT_PHASE = "test_cut"
# Episodes with fewer steps than this, such as a bandit's, are often identical by chance. They count as
# repeats only if all of an evaluation's episodes are identical.
SHORTEST_REPEAT = 10
IN_SAMPLE = (
    "The evaluation's episodes repeat, so the policy was judged on what it trained on. If the environment "
    "replays recorded data, hold some out: name it in env.evaluation_kwargs, or use evaluate --scenarios."
)


def figure(value: float | None, sign: str = "") -> str:
    """Formats a number with four significant digits, or more if its whole part is longer."""
    if value is None:
        return NOTHING
    if not value:
        return "0"
    decimals = 3 - math.floor(math.log10(abs(value))) if math.isfinite(value) else 0
    return f"{value:{sign},.{max(decimals, 0)}f}" if -12 < decimals < 8 else f"{value:{sign}.3e}"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Formats a Markdown table from a header row and data rows.

    The first `text_columns` columns are aligned left, and the rest right.
    """
    cells = [[_escaped(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    is_text = [column < text_columns for column in range(len(widths))]
    cells.insert(1, ["-" * (width - 1) + ":-"[text] for width, text in zip(widths, is_text, strict=True)])

    def line(row: list[str]) -> str:
        padded = (
            cell.ljust(width) if text else cell.rjust(width)
            for cell, width, text in zip(row, widths, is_text, strict=True)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, cells))


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).replace("|", r"\|")


def t_margin(standard_error: Any, degrees_of_freedom: float) -> Any:
    """Returns half the width of Student's t confidence interval."""
    from scipy.special import stdtrit  # slow to import

    return standard_error * float(stdtrit(max(degrees_of_freedom, 1), (1 + CONFIDENCE) / 2))


_OUTCOMES = {"better": "better than", "worse": "worse than", "undecided": "undecided against"}


@dataclass(frozen=True)
class Episode:
    step: int
    phase: str
    episode_return: float
    episode_length: int
    info: dict[str, float] = field(default_factory=dict)
    env_index: int = 0
    cut: bool = False  # an evaluation stopped the episode before its end
    # The next two fields are set only in evaluations. `start_checksum` covers the episode's first
    # observation, and `checksum` covers all of its observations and rewards.
    start_checksum: int | None = field(default=None, repr=False, compare=False)
    checksum: int | None = field(default=None, repr=False, compare=False)
    # If the environment replays recorded data, such as a price history, episodes that use the same data have
    # the same number here. Otherwise it is None.
    series: int | None = field(default=None, repr=False, compare=False)
    # The next two fields are for a game against an opponent. `side` is the index of the side that the policy
    # played. `result` is 1 for a win, 0 for a draw, -1 for a loss, or None if the episode was stopped early.
    side: int = field(default=0, repr=False)
    result: int | None = field(default=None, repr=False)
    # The next two fields are for a multi-agent game that is evaluated without an opponent. They hold each
    # team's return, and whether the learning teams' returns sum to zero.
    team_returns: dict[str, float] = field(default_factory=dict, repr=False)
    is_zero_sum: bool | None = field(default=None, repr=False)

    @property
    def kpis(self) -> dict[str, float]:
        return {key.removeprefix(KPI): value for key, value in self.info.items() if key.startswith(KPI)}


@dataclass(frozen=True)
class Episodes:
    """The training episodes that ended at the same step. Each array has one entry per episode."""

    step: int
    phase: str
    returns: Any
    lengths: Any
    copies: Any
    # Each episode's `info`, keyed by the index of its environment. Episodes with no info are left out.
    info: dict[int, dict[str, float]]

    def __len__(self) -> int:
        return len(self.returns)

    def __iter__(self) -> Iterator[Episode]:
        rows = zip(self.returns.tolist(), self.lengths.tolist(), self.copies.tolist(), strict=True)
        for episode_return, length, copy in rows:
            yield Episode(self.step, self.phase, episode_return, length, self.info.get(copy, {}), copy)


@dataclass(frozen=True)
class Difference:
    """The mean over episodes of the policy's result minus a baseline's, with its confidence interval.

    There is no interval if all the episodes are identical, or if any was cut off.
    """

    difference: float | None
    low: float | None = None
    high: float | None = None

    def cells(self) -> list[str]:
        interval = "none" if self.low is None else f"{figure(self.low, '+')} to {figure(self.high, '+')}"
        return [figure(self.difference, "+"), interval]


@dataclass(frozen=True)
class BaselineResult:
    name: str
    mean_return: float | None
    kpis: dict[str, float | None]
    # The policy's mean return minus the baseline's. `low` and `high` are its confidence interval.
    difference: float | None
    low: float | None
    high: float | None
    kpi_differences: dict[str, Difference]
    returns: list[float]
    paired: bool  # whether the baseline played exactly the same episodes as the policy
    action: Any = None  # the action that the `constant` baseline takes
    cut_episodes: int = 0
    # For a user-written baseline: how many of its actions were clipped to the action space's bounds.
    clipped_actions: int = 0


@dataclass(frozen=True)
class ScenarioResult:
    name: str
    episode_return: float
    episode_length: int
    kpis: dict[str, float]
    cut: bool = False


@dataclass(frozen=True)
class Evaluation:
    episodes: int
    mean_return: float | None
    std_return: float | None
    mean_length: float | None
    returns: list[float]
    step: int
    # Each KPI's mean over the episodes.
    kpis: dict[str, float | None] = field(default_factory=dict)
    scenarios: list[ScenarioResult] = field(default_factory=list)
    baselines: list[BaselineResult] = field(default_factory=list)
    # Each team's mean return, if a multi-agent game is evaluated without an opponent.
    teams: dict[str, float] = field(default_factory=dict)
    opponent: str | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    # The number of episodes that were stopped before their end. If there are any, `score` is None.
    cut_episodes: int = 0
    # The number of different episodes. It is None in runs from older releases, which did not record it.
    distinct_episodes: int | None = None
    # The number of episodes that used the same recorded data, such as a price history, as an earlier one.
    replayed_episodes: int = 0
    # True if at least half the episodes repeat an earlier one's data, and training used the same data.
    in_sample: bool = False

    @property
    def score(self) -> float | None:
        """The mean return, if every episode was played to its end."""
        return None if self.cut_episodes else self.mean_return

    def to_json(self) -> dict[str, Any]:
        """Returns what `evaluate --json` prints. Single-agent results leave out the multi-agent fields."""
        left_out = () if self.teams or self.opponent else ("teams", "opponent", "wins", "draws", "losses")
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in left_out}

    def reaches(self, score: float | None) -> bool:
        return score is not None and self.score is not None and self.score >= score

    def __str__(self) -> str:
        if not self.episodes:
            return "no episode finished"
        line = (
            f"mean return {self.mean_return:.2f} {for_stdout('±')} {self.std_return:.2f} "
            f"over {self.episodes:,} episode{'s' * (self.episodes != 1)}, "
            f"mean length {self.mean_length:.1f}, at step {self.step:,}"
        )
        if self.cut_episodes:
            line += f"; {self.cut_episodes:,} of {self.episodes:,} cut off before the end"
        if self.distinct_episodes == 1 < self.episodes:
            line += "; one episode repeated"
        if self.in_sample:
            line += "; judged on what it trained on"
        if self.opponent:
            line += f"; against {self.opponent}: won {self.wins:,}, drew {self.draws:,}, lost {self.losses:,}"
        if len(self.teams) > 1:
            line += "; " + ", ".join(f"{name} {mean:.2f}" for name, mean in self.teams.items())
        if self.kpis and not self.baselines:
            line += "; " + ", ".join(f"{name} {figure(mean)}" for name, mean in self.kpis.items())
        parts = [line, self.scenarios and self._by_scenario(), self.baselines and self._by_baseline()]
        return "\n\n".join(part for part in parts if part)

    def _by_scenario(self) -> str:
        rows = [["Scenario", "Return", *self.kpis, *(f"Return of {each.name}" for each in self.baselines)]]
        for number, scenario in enumerate(self.scenarios):
            values = [scenario.episode_return, *map(scenario.kpis.get, self.kpis)]
            values += [each.returns[number] for each in self.baselines]
            rows.append([scenario.name + " (cut)" * scenario.cut, *map(figure, values)])
        return table(rows, text_columns=1)

    def _by_baseline(self) -> str:
        rows = [["Against", "Mean of", "Policy", "Baseline", "Difference", f"{CONFIDENCE:.0%} interval"]]
        notes = ["The difference is the policy's less the baseline's, episode by episode."]
        for each in self.baselines:
            in_return = Difference(each.difference, each.low, each.high)
            measures = [
                ("return", self.mean_return, each.mean_return, in_return),
                *((kpi, mean, each.kpis[kpi], each.kpi_differences[kpi]) for kpi, mean in self.kpis.items()),
            ]
            for measure, ours, theirs, difference in measures:
                rows.append([each.name, measure, figure(ours), figure(theirs), *difference.cells()])
            if each.action is not None:
                notes.append(f"The best constant action found is {each.action}.")
            if each.cut_episodes:
                notes.append(f"{each.name} had {each.cut_episodes:,} of its episodes cut off before the end.")
            if each.clipped_actions:
                notes.append(f"{each.name} had {each.clipped_actions:,} of its actions clipped to bounds.")
        if self.cut_episodes or any(each.cut_episodes for each in self.baselines):
            notes.append("A score that was cut gives no interval.")
        if self.episodes == 1:
            notes.append("One episode gives no interval.")
        elif self.distinct_episodes == 1:
            notes.append("One episode repeated gives no interval.")
        elif self.replayed_episodes > self.episodes - (self.distinct_episodes or 0):
            notes.append(
                f"{self.replayed_episodes:,} of the {self.episodes:,} episodes replay the data of an earlier "
                "one, and count as one sample with it."
            )
        elif self.distinct_episodes and self.distinct_episodes < self.episodes:
            notes.append(f"Only {self.distinct_episodes:,} of the {self.episodes:,} episodes differ.")
        if not all(each.paired for each in self.baselines):
            notes.append("The episodes are not paired, since the environment ignores its seed.")
        return "\n".join([table(rows, text_columns=2), "", *notes])


@dataclass(frozen=True)
class Verdict:
    # The baseline that the policy is compared with: `random` or `constant`, whichever scored higher.
    against: str
    difference: float  # the policy's mean return minus that of `against`
    low: float | None  # `low` and `high` bound the 95% interval of the difference
    high: float | None
    outcome: str  # better, worse or undecided
    episodes: int
    distinct_episodes: int | None
    mean_returns: dict[str, float]  # keyed by `policy`, and by `random` and `constant` if they were played
    action: Any = None  # the action that the `constant` baseline takes
    note: str | None = None  # a remark for the user, such as why there is no interval

    @property
    def opponent(self) -> str:
        if self.against != "constant":
            return "random play"
        action = re.sub(r"\d+\.\d{3,}(?![\de])", lambda digits: f"{float(digits[0]):.4g}", str(self.action))
        return f"the constant action {action}" if len(action) <= 40 else "a constant action"

    @property
    def figures(self) -> str:
        ours, theirs = figure(self.mean_returns["policy"]), figure(self.mean_returns[self.against])
        text = f"mean return {ours} against {theirs} over {self.episodes:,} episodes"
        text += f", a difference of {figure(self.difference, '+')}"
        if self.low is not None:
            text += f" (95% interval {figure(self.low, '+')} to {figure(self.high, '+')})"
        return text

    def __str__(self) -> str:
        return f"{_OUTCOMES[self.outcome]} {self.opponent}: {self.figures}. {self.note or ''}".rstrip()


def verdict_line(verdict: Verdict | None, why_none: str | None) -> str | None:
    """Returns a line that gives the verdict, or explains why there is none.

    Returns None if verdicts are turned off.
    """
    return f"Verdict: {verdict}" if verdict else why_none and f"No verdict: {why_none}"


@dataclass(frozen=True)
class HeldOut:
    """A policy's scores on the dataset's episodes that were held out from training."""

    episodes: int
    signals: dict[str, float]
    step: int

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self.signals.items())
        return f"{figures} over {self.episodes:,} episode{'s' * (self.episodes != 1)}, at step {self.step:,}"


@dataclass
class Summary:
    run_dir: Path
    status: str = "running"  # or finished, interrupted, failed
    stop_reason: str | None = None
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    wall_time: float = 0.0
    exact_resume: bool = True
    last_evaluation: Evaluation | None = None
    best_evaluation: Evaluation | None = None
    last_held_out: HeldOut | None = None
    best_held_out: HeldOut | None = None
    dataset_checksum: str | None = None
    init_from: str | None = None
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # The step at which the run failed. It may be below `steps` if the run had fallen back on an older
    # checkpoint and failed before catching up.
    failed_at: int | None = None
    restarts: int = 0
    device: str | None = None
    verdict: Verdict | None = None
    why_no_verdict: str | None = None

    def last_reaches(self, score: float | None) -> bool:
        return self.last_evaluation is not None and self.last_evaluation.reaches(score)

    def require_same_data(self, data: Any) -> None:
        """Refuses to resume with a `Dataset` that differs from the one that the run began with."""
        if data and self.dataset_checksum not in (None, data.checksum):
            raise PresetError(
                f"The data has changed: {data.name} is not what {self.run_dir} began with. To resume, name "
                "the original with --set dataset.path=...; to continue from the run's weights with this "
                "data, start a new run with --init-from."
            )

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of summary.json. `run_dir` is left out, since the folder may be moved."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "run_dir"}

    @classmethod
    def from_json(cls, run_dir: Path, data: dict[str, Any]) -> "Summary":
        known = {field.name for field in dataclasses.fields(cls)}
        values = {name: value for name, value in data.items() if name in known}
        for name in ("last_evaluation", "best_evaluation"):
            values[name] = values.get(name) and Evaluation(**values[name])
        for name in ("last_held_out", "best_held_out"):
            values[name] = values.get(name) and HeldOut(**values[name])
        values["verdict"] = values.get("verdict") and Verdict(**values["verdict"])
        return cls(run_dir, **values)
