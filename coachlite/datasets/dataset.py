"""Recorded episodes, as agents see them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coachlite.environments.spaces.description import Spaces
from coachlite.memories.minibatches import Columns
from coachlite.system.seeds import stream


@dataclass(frozen=True)
class Dataset:
    """`steps` has the collector's columns, episode after episode, and may have `action_probability`.

    Where the log does not hold a step's next observation, the step's own stands in. That is harmless after a
    termination. Any other such step is `unfinished`: it counts in returns, but is no transition.
    """

    name: str
    checksum: str
    spaces: Spaces
    steps: Columns
    unfinished: np.ndarray
    observation_columns: tuple[str, ...] = ()  # where only the file's order told which is which

    @cached_property
    def episode(self) -> np.ndarray:
        """For each step, its episode's index."""
        return np.cumsum(self.steps["episode_start"]) - 1

    @cached_property
    def time(self) -> np.ndarray:
        """For each step, how many came before it in its episode."""
        return np.arange(len(self.episode)) - np.flatnonzero(self.steps["episode_start"])[self.episode]

    @property
    def num_episodes(self) -> int:
        return int(self.steps["episode_start"].sum())

    def returns(self, discount: float = 1.0) -> np.ndarray:
        return np.bincount(self.episode, self.steps["reward"] * float(discount) ** self.time)

    def transitions(self) -> Columns:
        """A copy of the steps that can be learned from, with exactly the collector's columns."""
        kept = ~self.unfinished
        columns = {name: values[kept] for name, values in self.steps.items() if name != "action_probability"}
        columns["truncated"] |= np.roll(self.unfinished & ~self.steps["episode_start"], -1)[kept]
        return columns

    def split(self, held_out: float) -> tuple["Dataset", "Dataset"]:
        """Episodes to train on, and the others."""
        is_held = self._is_held(held_out)
        return self._only(~is_held), self._only(is_held)

    def transition_rows(self, held_out: float) -> tuple[np.ndarray, np.ndarray]:
        """Where in `steps` the transitions of each side of `split` stand."""
        is_held = self._is_held(held_out)
        return np.flatnonzero(~is_held & ~self.unfinished), np.flatnonzero(is_held & ~self.unfinished)

    def _is_held(self, held_out: float) -> np.ndarray:
        """No seed moves this, so runs are judged on the same episodes.

        A share above 0 holds out at least one episode, unless there is only one.
        """
        count = self.num_episodes
        held = min(max(round(held_out * count), held_out > 0), count - 1)
        return (stream(0, "held out").permutation(count) < held)[self.episode]

    def _only(self, rows: np.ndarray) -> "Dataset":
        steps = {name: values[rows] for name, values in self.steps.items()}
        return dataclasses.replace(self, steps=steps, unfinished=self.unfinished[rows])
