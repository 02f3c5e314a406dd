"""The data that the checks read about one learner: settings, returns, signals and saved transitions."""

import contextlib
import dataclasses
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coachlite.config.teams import TEAM_ENV_KEYS, TEAM_SECTIONS
from coachlite.environments.spaces.actions import Actions
from coachlite.errors import PresetError
from coachlite.experiments.results.curves import RETURN, Series, read_episode_rows, read_signals
from coachlite.experiments.results.groups import Run
from coachlite.memories.minibatches import Columns
from coachlite.runs.checkpoints import Checkpoints, NoCheckpointError, UnreadableError
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary

LEAST_EPISODES = 5  # a `Stretch` of the learning curve has at least this many episodes
LEAST_STEPS = 500  # a run with fewer steps is too short to diagnose
_STANDARD_ERRORS = 3.0  # two means count as different beyond this many standard errors
_ROUNDING = 1e-6  # a smaller relative difference is treated as rounding error
_LONG_EPISODE = 2000  # steps
_NEEDED_KEYS = {"agent.discount", "agent.learning_rate", "schedule.total_steps"}
_ONLINE_KEYS = {"agent.train_every", "agent.rollout_steps_per_env"}  # every online agent has one of these
_TASK_KEYS = "level", "kwargs", "evaluation_kwargs", "wrappers", "frame_skip", "max_episode_steps"


class Fault(NamedTuple):
    summary: str
    evidence: str
    remedy: str


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    evidence: str
    remedy: str
    team: str | None = None  # None if the finding holds for the whole run

    @property
    def qualifier(self) -> str:
        """The text that names the team in a finding's headline, such as `, team buyer`."""
        return f", team {self.team}" if self.team else ""


class CannotTell(Exception):
    """Raised by a check that lacks the data it needs. The message says what is missing."""


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


class Episodes(NamedTuple):
    step: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray


class Stretch(NamedTuple):
    """The returns of consecutive episodes, the last of which ended at `step`."""

    returns: np.ndarray
    step: int
    unit: str = "episode"  # the word that messages use for one entry of `returns`

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def is_above(self, other: "Stretch", by: float = 0.0, errors: float = _STANDARD_ERRORS) -> bool:
        """Returns whether this mean exceeds the mean of `other` by more than `by`.

        The difference must also be larger than `errors` times its standard error.
        """
        sides = self.returns, other.returns
        variances = [float(side.var(ddof=1)) if len(side) > 1 else 0.0 for side in sides]
        # A sample of few or identical returns understates its variance. For such a sample, use the larger of
        # the two samples' variances.
        error = math.sqrt(
            sum(
                (variance if variance and len(side) >= LEAST_EPISODES else max(variances)) / len(side)
                for side, variance in zip(sides, variances, strict=True)
            )
        )
        return self.mean - other.mean > max(by, errors * error, _ROUNDING * abs(other.mean))

    def is_far_above(self, other: "Stretch", by: float) -> bool:
        """Returns whether these returns are clearly more than `by` above those of `other`.

        Either `is_above` must hold, or the lowest return must exceed the 80th percentile of `other` by more
        than `by`. The second test is needed because a failed policy's returns may vary too widely to compare
        means.
        """
        is_enough = min(len(self.returns), len(other.returns)) >= LEAST_EPISODES
        is_apart = is_enough and self.returns.min() - np.quantile(other.returns, 0.8) > by
        return bool(is_apart) or self.is_above(other, by)

    def __str__(self) -> str:
        count = len(self.returns)
        return f"{number(self.mean)} over {count:,} {self.unit}{'s' * (count != 1)}"


class Curve:
    """A learning curve: the returns of the training episodes and of each evaluation."""

    unit, caveat = "episode", ""
    improves_on = "at the start"  # the end of the message "The policy is not clearly better than ..."

    def __init__(self, steps: np.ndarray, returns: np.ndarray, evaluations: list[Stretch]) -> None:
        self.steps, self.returns, self.evaluations = steps, returns, evaluations

    @property
    def is_long_enough(self) -> bool:
        return len(self.steps) >= 2 * LEAST_EPISODES

    def between(self, first: float, last: float) -> Stretch:
        """Returns the training episodes that ended between the fractions `first` and `last` of the run.

        The range is widened if it holds fewer than `LEAST_EPISODES` episodes.
        """
        if not self.is_long_enough:
            raise CannotTell(f"fewer than {2 * LEAST_EPISODES} training {self.unit}s have ended")
        steps = self.steps
        start, stop = np.searchsorted(steps, [first * steps[-1], last * steps[-1]], side="right")
        # Episodes that ended at the same step are either all included or all left out.
        stop = np.searchsorted(steps, steps[max(stop, LEAST_EPISODES) - 1], side="right")
        start = np.searchsorted(steps, steps[min(start, stop - LEAST_EPISODES)])
        return Stretch(self.returns[start:stop], int(steps[stop - 1]), self.unit)

    def last_evaluation(self) -> Stretch:
        if not self.evaluations:
            raise CannotTell("the run has not been evaluated")
        return self.evaluations[-1]

    @cached_property
    def start(self) -> Stretch:
        """The episodes in the first 2% of the run. Any later, an easy task may already have been learned."""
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
        """Whether late training, or the last evaluation, is clearly above the start of training."""
        starts = self.start, self.between(0, 0.1)
        ends = self.end, self.between(0.75, 1), *self.evaluations[-1:]
        return any(end.is_above(start) for start in starts for end in ends)

    def describe_progress(self) -> str:
        last = f" The last evaluation gave {self.evaluations[-1]}." if self.evaluations else ""
        return f"The mean return was {self.start} at first, and {self.end} at the end.{last}{self.caveat}"


class TeamCurve(Curve):
    """One team's learning curve, in a run where several teams learn.

    Each point is the team's mean return between two writes of the log, and not a single episode's return.
    """

    unit, caveat = "log period", " The other teams learn too, which may be the cause."

    def last_evaluation(self) -> Stretch:
        raise CannotTell("a team's return in each evaluation episode is not on record")


class SelfPlayCurve(Curve):
    """The curve of self-play. The opponents improve too, so only games against random play show progress."""

    improves_on = "random play"

    def __init__(self, steps: np.ndarray, evaluations: list[Stretch], against_random: Stretch | None) -> None:
        """`against_random` holds the latest evaluation's games against random play.

        A win is 1, a draw is 0 and a loss is -1.
        """
        super().__init__(steps, np.empty(0), evaluations)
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
        # Random play against itself scores exactly 0, so only the policy's games add to the standard error.
        results = self.against_random.returns
        return len(results) > 1 and bool(results.mean() > 2 * results.std(ddof=1) / math.sqrt(len(results)))

    def describe_progress(self) -> str:
        return (
            f"Against random play, the share of wins minus the share of losses was {self.against_random}. "
            "In a game of pure chance, no policy does better."
        )


@dataclass
class Record:
    summary: Summary
    settings: dict[str, Any]  # the keys have the form `agent.discount`
    training: Episodes  # includes the episodes of the heat-up phase
    evaluations: Episodes
    signals: dict[str, Series] = field(default_factory=dict)
    # The next four fields come from the newest checkpoint.
    actions: Any = None
    evidence: dict[str, Any] | None = None
    seed_check: dict[str, Any] | None = None
    logged: dict[str, Any] | None = None  # for an offline run, the dataset's episode returns and lengths
    # If this run started from another run's weights (`init_from`) and has the same task, this holds the
    # returns of that other run's last evaluation.
    inherited: Stretch | None = None
    team: str = ""  # empty if the run has no teams
    others_learn: bool = False  # whether other teams learn too

    @cached_property
    def steps(self) -> int:
        """The run's last step. The logs are read too, since they may be ahead of the summary."""
        logged = (each.step[-1] for each in self.signals.values())
        return int(max([self.summary.steps, *self.training.step[-1:], *logged]))

    @property
    def is_offline(self) -> bool:
        return not self.settings.keys() & _ONLINE_KEYS

    @property
    def horizon(self) -> float:
        """The effective horizon of the discount, in steps."""
        discount = self.settings["agent.discount"]
        return 1 / (1 - discount) if discount < 1 else np.inf

    @cached_property
    def curve(self) -> Curve:
        steps, firsts = np.unique(self.evaluations.step, return_index=True)
        parts = np.split(self.evaluations.episode_return, firsts)[1:]
        evaluations = [Stretch(part, int(step)) for part, step in zip(parts, steps, strict=True)]
        if "self_play.pool" in self.settings:
            return SelfPlayCurve(self.training.step, evaluations, self._against_random())
        if not self.others_learn:
            return Curve(self.training.step, self.training.episode_return, evaluations)
        own = self.signals.get(RETURN)  # metrics.csv has only the mean over all the teams that learn
        return TeamCurve(own.step, own.value, []) if own else TeamCurve(np.empty(0), np.empty(0), [])

    def _against_random(self) -> Stretch | None:
        if "against_random/wins" not in self.signals:
            return None
        shares = [self.signals[f"against_random/{name}"] for name in ("wins", "draws", "losses")]
        games = [round(each.value[-1] * self.settings["schedule.evaluation_episodes"]) for each in shares]
        return Stretch(np.repeat([1.0, 0.0, -1.0], games), int(shares[0].step[-1]))

    def for_team(self, remedy: str) -> str:
        """Rewrites `--set agent.x` in `remedy` as `--set teams.NAME.agent.x`, so that it targets this team.

        This is done only if other teams learn too, or if this team has settings of its own.
        """
        own_keys = self.settings.get(f"teams.{self.team}", {}).keys() & {*TEAM_SECTIONS, *TEAM_ENV_KEYS}
        if not (self.others_learn or own_keys):
            return remedy
        key = rf"(--set '?)(?:env\.(?=normalize_)|(?=(?:{'|'.join(TEAM_SECTIONS)})\.))"
        return re.sub(key, rf"\1teams.{self.team}.", remedy)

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
        """The transitions that training saved for diagnosis, as a list of excerpts.

        An excerpt is a sequence of consecutive steps from one copy of the environment.
        """
        kept = self.require_evidence()["excerpts"]
        return [each for steps in (*kept["earlier"], kept["latest"]) for each in _by_copy(steps)]

    @property
    def latest_actions(self) -> np.ndarray:
        """The most recent saved actions, one in each row. All come from the last quarter of the run."""
        steps = self.require_evidence()["excerpts"]["latest"]
        lengths = [*self.training.episode_length[-1:], *self.evaluations.episode_length[-1:]]
        # If the saved steps cover only part of a long episode, they may mislead: even a good policy may
        # repeat one action for many steps.
        if min(lengths, default=0) > max(len(steps["action"]), _LONG_EPISODE):
            raise CannotTell("the latest steps on record are only a part of an episode")
        count = max(self.counts.steps // len(self.require_evidence()["returns"]["ages"]) // 4, 1)
        return steps["action"][-count:][~steps["autoreset"][-count:]]


def read_records(run_dir: Path) -> dict[str, Record]:
    """Returns a `Record` for each team that learns, by team name. A run without teams uses the name ""."""
    run = Run.at(run_dir, run_dir.name)
    settings = run.settings()
    needed = _NEEDED_KEYS | ({"env.num_envs"} if settings.keys() & _ONLINE_KEYS else set())
    if missing := needed - settings.keys():
        raise PresetError(f"{run_dir / 'preset.yaml'} is not as training wrote it: it lacks {min(missing)}.")
    rows = read_episode_rows(run).filter(pl.col(RETURN).is_finite()).sort("step", maintain_order=True)
    training, evaluations = (
        Episodes(*(part[name].cast(pl.Float64).to_numpy() for name in Episodes._fields))
        for part in (rows.filter(pl.col("phase").is_in(each)) for each in (["heatup", "train"], ["test"]))
    )
    signals, inherited = read_signals(run), _inherited_returns(run.summary, settings)
    teams = {
        key.removeprefix("teams."): own
        for key, own in settings.items()
        if key.startswith("teams.") and not own.get("policy")
    }
    records = {}
    for team, own in (teams or {"": {}}).items():
        own_signals = signals | {name.removeprefix(f"{team}/"): each for name, each in signals.items()}
        record = Record(run.summary, _team_settings(settings, own), training, evaluations, own_signals)
        record.inherited, record.team, record.others_learn = inherited, team, len(teams) > 1
        with contextlib.suppress(NoCheckpointError, UnreadableError):
            policy, saved = Checkpoints(run_dir).load_weights(team)
            record.actions = Actions.described(policy["spaces"]["actions"])
            record.seed_check = saved["seed_check"]
            record.evidence, record.logged = saved.get("evidence"), saved.get("logged")
            record.summary = dataclasses.replace(run.summary, updates=saved["updates"])
        records[team] = record
    return records


def _team_settings(settings: dict[str, Any], team: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's settings, overridden by the team's own.

    If the team gives a `type` for a section, that section inherits none of the run's keys. If it gives
    `agent.type`, none of `TEAM_SECTIONS` does.
    """
    sections = {name: team.get(name) or {} for name in TEAM_SECTIONS}
    replaced = [name for name, own in sections.items() if "type" in own or "type" in sections["agent"]]
    return {
        **{key: value for key, value in settings.items() if key.partition(".")[0] not in replaced},
        **{f"{name}.{key}": value for name, own in sections.items() for key, value in own.items()},
        **{f"env.{key}": team[key] for key in TEAM_ENV_KEYS if key in team},
    }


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


def highest_rate(rate: Any) -> float:
    """Returns the highest value of a setting that may be a schedule."""
    return max(rate["from"], rate["to"]) if isinstance(rate, dict) else rate


def slower_learning(record: Record) -> str:
    keys = [key for key in ("agent.learning_rate", "agent.critic_learning_rate") if record.settings.get(key)]
    rates = {key: min(highest_rate(record.settings[key]) / 3, 1e-3) for key in keys}
    return " ".join(f"--set {key}={rate:.1g}" for key, rate in rates.items()) or "a longer run"


def longer_run(record: Record, times: int) -> str:
    if record.summary.status in ("running", "interrupted", "unfinished", "failed"):
        return "let the run continue" if record.summary.status == "running" else "finish it with --resume"
    if record.summary.stop_reason == "max_seconds":
        return "continue with --resume"
    if record.summary.stop_reason == "budget_seconds":
        seconds = math.ceil(times * record.settings["schedule.budget_seconds"])
        return f"train for longer, with --seconds {seconds}"
    return f"train for longer, with --set schedule.total_steps={times * record.steps}"


def novelty_bonus(record: Record) -> str:
    if record.settings.get("exploration.distillation"):
        return longer_run(record, 4)
    return "reward novelty, with --set exploration.distillation.weight=1"
