"""Learning from a dataset, and evaluating a policy on the dataset's held-out episodes."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.config.env import FilterSettings
from coachlite.config.sections import ComputeSettings, LearnerSettings, ScheduleSettings
from coachlite.datasets.dataset import Dataset
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.observations import scaled
from coachlite.errors import PresetError
from coachlite.memories.minibatches import FOLDED, Columns, Minibatches
from coachlite.policy.exploration.policies import Greedy
from coachlite.runs.results import HeldOut
from coachlite.system.seeds import stream
from coachlite.training.algorithm import Algorithm
from coachlite.training.learner import Learner, RewardShaping

UPDATES_IN_A_BLOCK = 100
_BYTES_AT_ONCE = 8_000_000
_EPISODES_ON_RECORD = 200


class DatasetLearner(Learner):
    """Learns from a dataset, with no environment. Each step of the run is one gradient update.

    Consecutive updates are grouped into blocks, whose minibatches and learning rates depend only on the
    block's index. Pausing within a block to log, save or stop therefore does not change the weights.
    """

    def __init__(
        self,
        agent: Algorithm,
        team: LearnerSettings,
        schedule: ScheduleSettings,
        compute: ComputeSettings,
        data: Dataset,
        held_out: Any,
    ) -> None:
        super().__init__(agent, team, schedule, compute)
        self.data = data
        self.rows, self.held_out_rows = data.transition_rows(held_out)
        self._rows_at_once = math.ceil(_BYTES_AT_ONCE / data.steps["observation"][0].nbytes)
        self._block = min(UPDATES_IN_A_BLOCK, math.ceil(self._rows_at_once / team.agent.batch_size))
        self.reward_unit = 1.0  # rewards are divided by this
        filters = team.env.filters if team.env else FilterSettings()
        self.rewards = RewardShaping(filters, lambda rewards: (rewards / self.reward_unit).astype(np.float32))

    def begin(self, inherited: dict[str, Any]) -> None:
        agent, steps = self.agent, self.data.steps
        # Fit the normaliser to the dataset, unless `--init-from` has loaded one that is already fitted.
        if agent.normalizer and not agent.normalizer.count:
            for rows in self.pieces(self.rows):
                agent.normalizer.update(scaled(steps["observation"][rows]))
        if agent.normalizes("reward"):
            own = np.square(self.rewards.filtered(steps["reward"][self.rows]), dtype=np.float64).mean()
            self.reward_unit = inherited.get("reward_unit") or math.sqrt(own) or 1.0

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Splits the rows into pieces that are small enough for one forward pass."""
        size = min(self._rows_at_once, 10_000)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def transitions(self, rows: np.ndarray) -> Columns:
        """Returns these rows of the dataset, with the same columns as a sample from replay."""
        steps, unlearned = self.data.steps, (*FOLDED, "action_probability")
        return {name: column.take(rows, 0) for name, column in steps.items() if name not in unlearned} | {
            "reward": self.rewards(steps["reward"][rows]),
            "discount": np.float32(self.settings.discount) * ~steps["terminated"][rows],
            "weight": np.ones(rows.shape, np.float32),
        }

    def reach(self, step: int) -> int:
        """Returns the step that ends the current block of updates. One compiled call cannot go past it."""
        return (step // self._block + 1) * self._block

    def learn(self, start: int, end: int) -> bool:
        number, done = divmod(start, self._block)
        rng = stream(self.seed, "sampling", number)
        rows = self.rows[rng.integers(len(self.rows), size=(self._block, self.settings.batch_size))]
        minibatches = Minibatches(self.transitions(np.roll(rows, -done, 0)), updates=end - start)
        self.update(minibatches, number * self._block)
        return True

    def set_attribute(self, name: str, value: Any) -> None:
        raise PresetError(f"{self.settings.type} trains in no environment, so it cannot set {name}")

    def get_state(self) -> dict[str, Any]:
        unit = self.reward_unit if self.agent.normalizes("reward") else None
        return super().get_state() | {"reward_unit": unit, "logged": self._logged_episodes}

    @cached_property
    def _logged_episodes(self) -> dict[str, Any]:
        """Evenly spaced episodes of the dataset, whose returns `diagnose` compares with the policy's."""
        kept = slice(None, None, math.ceil(self.data.num_episodes / _EPISODES_ON_RECORD))
        return {
            "returns": self.data.returns()[kept],
            "lengths": np.bincount(self.data.episode)[kept],
            "has_terminations": bool(self.data.steps["terminated"].any()),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.reward_unit = state["reward_unit"] or 1.0


def judge(agent: Any, learner: DatasetLearner) -> HeldOut | None:
    """Scores the policy on the held-out episodes, if any. Value estimates are in unscaled reward units."""
    data, rows = learner.data, learner.held_out_rows
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for piece in learner.pieces(rows):
        figures = _held_out_signals(agent, learner.transitions(piece), data.steps["episode_start"][piece])
        for name, values in figures.items():
            unit = 1.0 if name == "action_error" else learner.reward_unit
            sums.update({name: unit * float(values.sum(dtype=np.float64))})
            counts[name] += len(values)
    means = {name: total / counts[name] for name, total in sums.items()}
    return HeldOut(len(np.unique(data.episode[rows])), means, agent.step) if means else None


def _held_out_signals(agent: Any, batch: Columns, is_first: np.ndarray) -> Columns:
    def greedy(prefix: str = "") -> np.ndarray:
        inputs = PolicyInput(
            batch[f"{prefix}observation"],
            batch.get(f"{prefix}action_mask"),
            batch.get(f"{prefix}measurements"),
            is_first & (not prefix),
        )
        action = policy.choose(inputs, Greedy(None, actions, np.random.default_rng(0)))[0]
        if not getattr(actions, "is_bounded", False):
            return action
        return np.hstack([action[:, :choices], np.clip(action[:, choices:], -1, 1)])

    def value(action: np.ndarray, prefix: str = "") -> tf.Tensor | None:
        observation = agent.standardized(batch[f"{prefix}observation"])
        return agent.action_value(tf.constant(observation), tf.constant(action))

    actions, policy = agent.spaces.actions, agent.current_policy()
    choices = len(actions.sizes) if actions.discrete else 0  # discrete entries come first in an action
    chosen = greedy()
    distance = (chosen - batch["action"]).reshape(len(chosen), -1)
    error = distance[:, :choices].any(1)
    figures = {
        "action_error": error + np.square(distance[:, choices:]).mean(1) if actions.continuous else error
    }
    if (logged := value(batch["action"])) is not None:
        target = batch["reward"] + batch["discount"] * np.asarray(value(greedy("next_"), "next_"))
        figures["td_error"] = np.abs(target - np.asarray(logged))
        figures["start_value"] = np.asarray(value(chosen))[is_first]
    return figures
