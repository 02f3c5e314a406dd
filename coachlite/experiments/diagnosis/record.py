"""All that the checks read of a run, as plain arrays."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl

from coachlite.environments.spaces.actions import Actions
from coachlite.errors import PresetError
from coachlite.experiments.diagnosis.curve import Curve, Episodes, SelfPlayCurve, Stretch
from coachlite.experiments.diagnosis.verdicts import CannotTell
from coachlite.experiments.results.groups import Run
from coachlite.experiments.results.logs import Series, read_episode_rows, read_signals
from coachlite.memories.minibatches import Columns
from coachlite.runs.checkpoints import Checkpoints, NoCheckpointError, UnreadableError
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary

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
