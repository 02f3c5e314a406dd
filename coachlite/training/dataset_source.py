"""Learning without acting: what `Practice` is to an agent that has only a dataset."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.agents.learning import Learning
from coachlite.config.filters import FilterSettings
from coachlite.datasets.dataset import Dataset
from coachlite.environments.spaces.observations import scaled
from coachlite.errors import PresetError
from coachlite.memories.minibatches import FOLDED, Columns, Minibatches
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.stopwatch import Stopwatch
from coachlite.system.seeds import stream

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

UPDATES_IN_A_BLOCK = 100
_BYTES_AT_ONCE = 8_000_000


class Rehearsal(Learning):
    """A step is an update.

    Updates come in blocks that count from step 0. A block's minibatches and rates follow from its number,
    so the weights do not depend on where logging, saving or stopping cuts it.
    """

    def __init__(self, agent: "Agent") -> None:
        super().__init__(agent)
        parameters = agent.tuning_parameters
        assert parameters.dataset
        self.data: Dataset = parameters.data
        self.rows, self.held_out_rows = self.data.transition_rows(parameters.dataset.held_out)
        self._rows_at_once = math.ceil(_BYTES_AT_ONCE / self.data.steps["observation"][0].nbytes)
        self._block = min(UPDATES_IN_A_BLOCK, math.ceil(self._rows_at_once / agent.settings.batch_size))
        filters = parameters.env.filters if parameters.env else FilterSettings()
        self._rewards = filters.learned_rewards(self.data.steps["reward"])
        self.reward_unit = 1.0  # the reward that is learned as 1

    def begin(self) -> None:
        agent, source = self.agent, self.agent.tuning_parameters.init_from
        if agent.normalizer and not agent.normalizer.count:  # or it came with another run's weights
            for rows in self.pieces(self.rows):
                agent.normalizer.update(scaled(self.data.steps["observation"][rows]))
        if agent.normalizes("reward"):
            theirs = source and Checkpoints(source).load_weights()[1]["practice"].get("reward_unit")
            own = math.sqrt(np.square(self._rewards[self.rows], dtype=np.float64).mean())
            self.reward_unit = theirs or own or 1.0

    def time_with(self, stopwatch: Stopwatch) -> None:
        super().time_with(stopwatch)
        stopwatch.watch("sampling", self, "learn")

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Parts that are small enough to go through a network at once."""
        size = min(self._rows_at_once, 10_000)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def transitions(self, rows: np.ndarray) -> Columns:
        """With the columns that replay gives."""
        steps, unlearned = self.data.steps, (*FOLDED, "action_probability")
        return {name: column.take(rows, 0) for name, column in steps.items() if name not in unlearned} | {
            "reward": (self._rewards[rows] / self.reward_unit).astype(np.float32),
            "discount": np.float32(self.agent.settings.discount) * ~steps["terminated"][rows],
            "weight": np.ones(rows.shape, np.float32),
        }

    def learn(self, until: int) -> None:
        """One compiled call, which goes up to step `until` or the end of the block."""
        agent = self.agent
        number, done = divmod(agent.step, self._block)
        count = min(self._block - done, until - agent.step)
        rng = stream(agent.tuning_parameters.seed, "sampling", number)
        rows = self.rows[rng.integers(len(self.rows), size=(self._block, agent.settings.batch_size))]
        lesson = Minibatches(self.transitions(np.roll(rows, -done, 0)), updates=count)
        self.add_signals(self.learner.learn(lesson, agent.step - done, self.total_steps), count)
        agent.step += count

    def set_attribute(self, name: str, value: Any) -> None:
        raise PresetError(f"{self.agent.settings.type} trains in no environment, so it cannot set {name}")

    def get_state(self) -> dict[str, Any]:
        normalizes = self.agent.normalizes("reward")
        return super().get_state() | {"reward_unit": self.reward_unit if normalizes else None}

    def set_state(self, state: dict[str, Any]) -> str | None:
        self.reward_unit = state["reward_unit"] or 1.0
        return super().set_state(state)
