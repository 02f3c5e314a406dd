"""Learning from a dataset, and evaluating a policy on the dataset's held-out episodes."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.config.filters import FilterSettings
from coachlite.datasets.dataset import Dataset
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.observations import scaled
from coachlite.errors import PresetError
from coachlite.memories.minibatches import FOLDED, Columns, Minibatches
from coachlite.policy.exploration.policies import Greedy
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.results import HeldOut
from coachlite.system.seeds import stream
from coachlite.training.algorithm import Algorithm
from coachlite.training.sources import RewardShaping

UPDATES_IN_A_BLOCK = 100
_BYTES_AT_ONCE = 8_000_000
_EPISODES_ON_RECORD = 200


class DatasetSource:
    """A step is an update.

    Updates come in blocks that count from step 0. A block's minibatches and rates follow from its number,
    so the weights do not depend on where logging, saving or stopping cuts it.
    """

    period = 1

    def __init__(self, agent: Algorithm) -> None:
        parameters = agent.tuning_parameters
        assert parameters.dataset
        self.agent = agent
        self.period_start = self.schedule_step = 0
        self.data: Dataset = parameters.data
        self.rows, self.held_out_rows = self.data.transition_rows(parameters.dataset.held_out)
        self._rows_at_once = math.ceil(_BYTES_AT_ONCE / self.data.steps["observation"][0].nbytes)
        self._block = min(UPDATES_IN_A_BLOCK, math.ceil(self._rows_at_once / agent.settings.batch_size))
        self.reward_unit = 1.0  # the reward that is learned as 1
        filters = parameters.env.filters if parameters.env else FilterSettings()
        self.rewards = RewardShaping(filters, lambda rewards: (rewards / self.reward_unit).astype(np.float32))

    def begin(self) -> None:
        agent, steps, source = self.agent, self.data.steps, self.agent.tuning_parameters.init_from
        if agent.normalizer and not agent.normalizer.count:  # or it came with another run's weights
            for rows in self.pieces(self.rows):
                agent.normalizer.update(scaled(steps["observation"][rows]))
        if agent.normalizes("reward"):
            theirs = source and Checkpoints(source).load_weights()[1]["practice"].get("reward_unit")
            own = np.square(self.rewards.filtered(steps["reward"][self.rows]), dtype=np.float64).mean()
            self.reward_unit = theirs or math.sqrt(own) or 1.0

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Parts that are small enough to go through a network at once."""
        size = min(self._rows_at_once, 10_000)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def transitions(self, rows: np.ndarray) -> Columns:
        """With the columns that replay gives."""
        steps, unlearned = self.data.steps, (*FOLDED, "action_probability")
        return {name: column.take(rows, 0) for name, column in steps.items() if name not in unlearned} | {
            "reward": self.rewards(steps["reward"][rows]),
            "discount": np.float32(self.agent.settings.discount) * ~steps["terminated"][rows],
            "weight": np.ones(rows.shape, np.float32),
        }

    def advance(self, until: int) -> int:
        """The step that one compiled call can reach."""
        return min(until, (self.period_start // self._block + 1) * self._block)

    def end_period(self) -> Minibatches:
        """Those from the period's start to the agent's step."""
        agent = self.agent
        number, done = divmod(self.period_start, self._block)
        count, self.period_start = agent.step - self.period_start, agent.step
        self.schedule_step = number * self._block
        rng = stream(agent.tuning_parameters.seed, "sampling", number)
        rows = self.rows[rng.integers(len(self.rows), size=(self._block, agent.settings.batch_size))]
        return Minibatches(self.transitions(np.roll(rows, -done, 0)), updates=count)

    def signals(self, learned: dict[str, float]) -> dict[str, float]:
        return {}

    def set_attribute(self, name: str, value: Any) -> None:
        raise PresetError(f"{self.agent.settings.type} trains in no environment, so it cannot set {name}")

    def get_state(self) -> dict[str, Any]:
        unit = self.reward_unit if self.agent.normalizes("reward") else None
        return {"reward_unit": unit, "logged": self._logged_episodes}

    @cached_property
    def _logged_episodes(self) -> dict[str, Any]:
        """An even sample of the log's episodes, against which `diagnose` holds the policy."""
        kept = slice(None, None, math.ceil(self.data.num_episodes / _EPISODES_ON_RECORD))
        return {
            "returns": self.data.returns()[kept],
            "lengths": np.bincount(self.data.episode)[kept],
            "has_terminations": bool(self.data.steps["terminated"].any()),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.reward_unit = state["reward_unit"] or 1.0


def judge(agent: Any, source: DatasetSource) -> HeldOut | None:
    """None if nothing is held out. Values are in the units of the log's rewards."""
    data, rows = source.data, source.held_out_rows
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for piece in source.pieces(rows):
        figures = _figures(agent, source.transitions(piece), data.steps["episode_start"][piece])
        for name, values in figures.items():
            unit = 1.0 if name == "action_error" else source.reward_unit
            sums.update({name: unit * float(values.sum(dtype=np.float64))})
            counts[name] += len(values)
    means = {name: total / counts[name] for name, total in sums.items()}
    return HeldOut(len(np.unique(data.episode[rows])), means, agent.step) if means else None


def _figures(agent: Any, batch: Columns, is_first: np.ndarray) -> Columns:
    def greedy(prefix: str = "") -> np.ndarray:
        inputs = PolicyInput(
            batch[f"{prefix}observation"],
            batch.get(f"{prefix}action_mask"),
            batch.get(f"{prefix}measurements"),
            is_first & (not prefix),
        )
        action = agent.act(inputs, Greedy(None, actions, np.random.default_rng(0)))[0]
        if not getattr(actions, "is_bounded", False):
            return action
        return np.hstack([action[:, :choices], np.clip(action[:, choices:], -1, 1)])

    def value(action: np.ndarray, prefix: str = "") -> tf.Tensor | None:
        observation = agent.standardized(batch[f"{prefix}observation"])
        return agent.action_value(tf.constant(observation), tf.constant(action))

    actions = agent.spaces.actions
    choices = len(actions.sizes) if actions.discrete else 0  # which come before any continuous values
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
