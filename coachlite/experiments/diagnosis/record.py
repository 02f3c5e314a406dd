"""What the checks know about a run: its settings, returns, signals and saved transitions."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coachlite.environments.spaces.actions import Actions
from coachlite.errors import PresetError
from coachlite.experiments.results.curves import Series, read_episode_rows, read_signals
from coachlite.experiments.results.groups import Run
from coachlite.memories.minibatches import Columns
from coachlite.runs.checkpoints import Checkpoints, NoCheckpointError, UnreadableError
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary


class Fault(NamedTuple):
    summary: str
    evidence: str
    remedy: str


class CannotTell(Exception):
    """Its text says why."""


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


LEAST_EPISODES = 5  # in a stretch
_STANDARD_ERRORS = 3.0
_ROUNDING = 1e-6


class Episodes(NamedTuple):
    step: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray


class Stretch(NamedTuple):
    """The returns of consecutive episodes, the last of which ended at `step`."""

    returns: np.ndarray
    step: int

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def is_above(self, other: "Stretch", by: float = 0.0, errors: float = _STANDARD_ERRORS) -> bool:
        """By more than `by`, and than chance explains."""
        sides = self.returns, other.returns
        variances = [float(side.var(ddof=1)) if len(side) > 1 else 0.0 for side in sides]
        # Episodes that are few or alike may agree by luck, and are taken to vary as the others do.
        error = math.sqrt(
            sum(
                (variance if variance and len(side) >= LEAST_EPISODES else max(variances)) / len(side)
                for side, variance in zip(sides, variances, strict=True)
            )
        )
        return self.mean - other.mean > max(by, errors * error, _ROUNDING * abs(other.mean))

    def is_far_above(self, other: "Stretch", by: float) -> bool:
        """A failed policy's returns may vary so widely that only their order shows the gap."""
        is_enough = min(len(self.returns), len(other.returns)) >= LEAST_EPISODES
        is_apart = is_enough and self.returns.min() - np.quantile(other.returns, 0.8) > by
        return bool(is_apart) or self.is_above(other, by)

    def __str__(self) -> str:
        count = len(self.returns)
        return f"{number(self.mean)} over {count:,} episode{'s' * (count != 1)}"


class Curve:
    def __init__(self, training: Episodes, evaluations: Episodes) -> None:
        self.training = training
        steps, firsts = np.unique(evaluations.step, return_index=True)
        parts = np.split(evaluations.episode_return, firsts)[1:]
        self.evaluations = [Stretch(part, int(step)) for part, step in zip(parts, steps, strict=True)]

    @property
    def is_long_enough(self) -> bool:
        return len(self.training.step) >= 2 * LEAST_EPISODES

    def between(self, first: float, last: float) -> Stretch:
        """The training episodes that ended in this share of the steps, with earlier ones if they are few."""
        if not self.is_long_enough:
            raise CannotTell(f"fewer than {2 * LEAST_EPISODES} training episodes have ended")
        steps = self.training.step
        start, stop = np.searchsorted(steps, [first * steps[-1], last * steps[-1]], side="right")
        stop = np.searchsorted(steps, steps[max(stop, LEAST_EPISODES) - 1], side="right")
        start = np.searchsorted(steps, steps[min(start, stop - LEAST_EPISODES)])  # copies may end together
        return Stretch(self.training.episode_return[start:stop], int(steps[stop - 1]))

    @cached_property
    def start(self) -> Stretch:
        """Short, since an easy task is learned in a small part of its run."""
        return self.between(0, 0.02)

    @cached_property
    def end(self) -> Stretch:
        return self.between(0.9, 1)

    @cached_property
    def peak(self) -> Stretch:
        return max(
            (self.between(part / 20, (part + 1) / 20) for part in range(20)), key=lambda each: each.mean
        )

    @cached_property
    def has_improved(self) -> bool:
        """In training or in the last evaluation, which takes no exploratory actions."""
        starts = self.start, self.between(0, 0.1)
        ends = self.end, self.between(0.75, 1), *self.evaluations[-1:]
        return any(end.is_above(start) for start in starts for end in ends)


class SelfPlayCurve(Curve):
    """Its opponents improve with it, so only the evaluations say anything."""

    def __init__(self, training: Episodes, evaluations: Episodes, against_random: Stretch | None) -> None:
        """`against_random` has the latest evaluation's results: 1, 0 or -1 for each game."""
        super().__init__(training, evaluations)
        self._against_random = against_random

    def between(self, first: float, last: float) -> Stretch:
        raise CannotTell("the returns of self-play say nothing of progress")

    @property
    def against_random(self) -> Stretch:
        if self._against_random is None:
            raise CannotTell("the run has not been evaluated")
        return self._against_random

    @cached_property
    def has_improved(self) -> bool:
        return self.against_random.is_above(Stretch(np.zeros(1), 0), errors=2)


LEAST_STEPS = 500
_LONG_EPISODE = 2000  # steps
_NEEDED_KEYS = {"agent.discount", "agent.learning_rate", "schedule.total_steps"}
_ONLINE_KEYS = {"agent.train_every", "agent.rollout_steps_per_env"}  # a run that collects steps has one
_TASK_KEYS = "level", "kwargs", "evaluation_kwargs", "wrappers", "frame_skip", "max_episode_steps"


@dataclass
class Record:
    summary: Summary
    settings: dict[str, Any]  # by `section.key`
    training: Episodes  # heat-up included
    evaluations: Episodes
    signals: dict[str, Series] = field(default_factory=dict)
    actions: Any = None  # these four are from the newest checkpoint
    evidence: dict[str, Any] | None = None
    seed_check: dict[str, Any] | None = None
    logged: dict[str, Any] | None = None  # some of a dataset's episodes
    inherited: Stretch | None = None  # the returns of the policy that `init_from` named, on the same task

    @classmethod
    def read(cls, run_dir: Path) -> "Record":
        run = Run.at(run_dir, run_dir.name)
        settings = run.settings()
        needed = _NEEDED_KEYS | ({"env.num_envs"} if settings.keys() & _ONLINE_KEYS else set())
        if missing := needed - settings.keys():
            raise PresetError(
                f"{run_dir / 'preset.yaml'} is not as training wrote it: it lacks {min(missing)}."
            )
        rows = (
            read_episode_rows(run)
            .filter(pl.col("episode_return").is_finite())
            .sort("step", maintain_order=True)
        )
        training, evaluations = (
            Episodes(*(part[name].cast(pl.Float64).to_numpy() for name in Episodes._fields))
            for part in (rows.filter(pl.col("phase").is_in(each)) for each in (["heatup", "train"], ["test"]))
        )
        record = cls(run.summary, settings, training, evaluations, read_signals(run))
        record.inherited = _inherited_returns(run.summary, settings)
        try:
            policy, saved = Checkpoints(run_dir).load_weights()
        except (NoCheckpointError, UnreadableError):
            return record
        if team := policy.get("team"):  # of several that learn, whose signals have its name before theirs
            record.signals |= {name.removeprefix(f"{team}/"): each for name, each in record.signals.items()}
        record.actions = Actions.described(policy["spaces"]["actions"])
        record.evidence, record.seed_check = saved["practice"].get("evidence"), saved.get("seed_check")
        record.logged = saved["practice"].get("logged")
        return record

    @cached_property
    def steps(self) -> int:
        """The logs may be ahead of the summary."""
        logged = (each.step[-1] for each in self.signals.values())
        return int(max([self.summary.steps, *self.training.step[-1:], *logged]))

    @property
    def is_offline(self) -> bool:
        return not self.settings.keys() & _ONLINE_KEYS

    @property
    def horizon(self) -> float:
        """The steps over which a reward keeps about a third of its worth."""
        discount = self.settings["agent.discount"]
        return 1 / (1 - discount) if discount < 1 else np.inf

    @cached_property
    def curve(self) -> Curve:
        if "self_play.pool" not in self.settings:
            return Curve(self.training, self.evaluations)
        results = None
        if "against_random/wins" in self.signals:
            shares = [self.signals[f"against_random/{name}"] for name in ("wins", "draws", "losses")]
            games = [round(each.value[-1] * self.settings["schedule.evaluation_episodes"]) for each in shares]
            results = Stretch(np.repeat([1.0, 0.0, -1.0], games), int(shares[0].step[-1]))
        return SelfPlayCurve(self.training, self.evaluations, results)

    def require_online(self) -> None:
        if self.is_offline:
            raise CannotTell("the run learned from a dataset, and not in an environment")

    def require_saved(self, part: dict[str, Any] | None) -> dict[str, Any]:
        if self.actions is None:
            raise CannotTell("the run has no checkpoint that can be read")
        if part is None:
            raise CannotTell("the run is from a release that recorded no evidence")
        return part

    def require_evidence(self) -> dict[str, Any]:
        self.require_online()
        if (evidence := self.require_saved(self.evidence))["counts"]["steps"] < LEAST_STEPS:
            raise CannotTell(f"fewer than {LEAST_STEPS} steps are on record")
        return evidence

    @property
    def counts(self) -> SimpleNamespace:
        return SimpleNamespace(**self.require_evidence()["counts"])

    @cached_property
    def excerpts(self) -> list[Columns]:
        """Each is one copy's consecutive transitions."""
        kept = self.require_evidence()["excerpts"]
        return [each for steps in (*kept["earlier"], kept["latest"]) for each in _by_copy(steps)]

    @property
    def latest_actions(self) -> np.ndarray:
        """Of the run's last quarter at most, with a row for each."""
        steps = self.require_evidence()["excerpts"]["latest"]
        lengths = [*self.training.episode_length[-1:], *self.evaluations.episode_length[-1:]]
        # One action may be right for a whole season of a year-long episode.
        if min(lengths, default=0) > max(len(steps["action"]), _LONG_EPISODE):
            raise CannotTell("the latest steps on record are only a part of an episode")
        count = max(self.counts.steps // len(self.require_evidence()["returns"]["ages"]) // 4, 1)
        return steps["action"][-count:][~steps["autoreset"][-count:]]


def _inherited_returns(summary: Summary, settings: dict[str, Any]) -> Stretch | None:
    if not (summary.init_from and RunFolder(path := Path(summary.init_from)).holds_run()):
        return None
    try:
        source = Run.at(path, path.name)
        theirs, last = source.settings(), source.summary.last_evaluation
    except PresetError:
        return None
    is_same_task = all(theirs.get(f"env.{key}") == settings.get(f"env.{key}") for key in _TASK_KEYS)
    return Stretch(np.array(last.returns), 0) if is_same_task and last and last.score is not None else None


def _by_copy(steps: Columns) -> list[Columns]:
    return [
        {name: column[~resets, copy] for name, column in steps.items()}
        for copy, resets in enumerate(steps["autoreset"].T)
    ]


def starting_rate(rate: Any) -> float:
    """Of a setting that may be a schedule."""
    return max(rate["from"], rate["to"]) if isinstance(rate, dict) else rate


def slower_learning(record: Record) -> str:
    keys = [key for key in ("agent.learning_rate", "agent.critic_learning_rate") if record.settings.get(key)]
    rates = {key: min(starting_rate(record.settings[key]) / 3, 1e-3) for key in keys}
    return " ".join(f"--set {key}={rate:.1g}" for key, rate in rates.items()) or "a longer run"


def longer_run(record: Record, times: int) -> str:
    if record.summary.status in ("running", "interrupted", "unfinished", "failed"):
        return "let it go on" if record.summary.status == "running" else "finish it with --resume"
    if record.summary.stop_reason == "max_seconds":
        return "go on with --resume"
    if record.summary.stop_reason == "budget_seconds":
        seconds = math.ceil(times * record.settings["schedule.budget_seconds"])
        return f"train for longer, with --seconds {seconds}"
    return f"train for longer, with --set schedule.total_steps={times * record.steps}"


def novelty_bonus(record: Record) -> str:
    if record.settings.get("exploration.distillation"):
        return longer_run(record, 4)
    return "reward novelty, with --set exploration.distillation.weight=1"
