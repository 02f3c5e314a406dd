"""The transitions of one collection period, and an on-policy agent's minibatches of them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from coachlite.memories.minibatches import (
    AUTORESET,
    FOLDED,
    INTRINSIC_REWARD,
    Columns,
    Minibatches,
    RewardRule,
)


class RecentSteps:
    """A single agent's transitions since the last period ended."""

    def __init__(self, heatup_steps: int = 0) -> None:
        self._heatup_steps = heatup_steps
        self._steps: list[dict[str, Any]] = []

    def add(self, transitions: dict[str, Any]) -> None:
        self._steps.append(transitions)

    def periods(self, end: int) -> Iterator[tuple[Columns, bool]]:
        """The steps of the period that ends at step `end`, and whether it is part of heat-up.

        There are no steps if one step of all copies spans several periods, and an earlier period took them.
        """
        yield self.take(), end <= self._heatup_steps

    def take(self) -> Columns:
        """Removes the steps and returns them as columns of [time, environment, ...]."""
        columns, self._steps = self.get_state(), []
        return columns

    def get_state(self) -> Columns:
        examples: dict[str, Any] = {}
        for step in self._steps:
            examples |= step
        columns = {}
        for name, example in examples.items():
            # `action_info` may hold a key at some steps only.
            column = np.array(
                [step[name] if name in step else np.zeros_like(example) for step in self._steps]
            )
            columns[name] = column.astype(np.float32) if column.dtype == np.float64 else column
        return columns

    def set_state(self, state: Columns) -> None:
        self._steps = [dict(zip(state, rows, strict=True)) for rows in zip(*state.values(), strict=True)]


def rollout_minibatches(
    steps: Columns,
    *,
    discount: float,
    rewards: RewardRule,
    epochs: int,
    batch_size: int | None,
    rng: np.random.Generator,
    sequence_steps: int = 1,
) -> Minibatches:
    """Adds the column `continues`: 1 where the next row belongs to the same episode, and otherwise 0."""
    starts = steps["episode_start"]
    columns = {name: column for name, column in steps.items() if name not in FOLDED}
    columns["reward"] = rewards(steps["reward"], steps.get(INTRINSIC_REWARD))
    columns["discount"] = np.where(steps["terminated"], 0, discount).astype(np.float32)
    columns["continues"] = np.concatenate([~starts[1:], np.zeros_like(starts[:1])]).astype(np.float32)
    columns["weight"] = np.ones(starts.shape, np.float32)
    sequences, per_batch = starts.size // sequence_steps, (batch_size or starts.size) // sequence_steps
    among = None
    if (resets := steps.get(AUTORESET)) is not None:
        # Reset rows are left out of minibatches. A sequence cannot skip them, so they also get weight 0.
        columns["weight"][resets], columns["reward"][resets], columns["discount"][resets] = 0, 0, 1
        among = np.flatnonzero(~resets) if sequence_steps == 1 and not resets.all() else None
    chosen = shuffled_minibatches(sequences, per_batch, epochs, rng, among)
    return Minibatches(columns, rows_of_sequences(chosen, sequence_steps, num_envs=starts.shape[1]))


def rows_of_sequences(sequences: np.ndarray, steps: int, *, num_envs: int) -> np.ndarray:
    """From [update, sequence] to [update, time and sequence], as positions in the flattened rollout."""
    stretch, environment = np.divmod(sequences[:, None], num_envs)
    time = stretch * steps + np.arange(steps, dtype=np.int32)[:, None]
    return (time * num_envs + environment).reshape(len(sequences), -1)


def shuffled_minibatches(
    rows: int, batch_size: int, epochs: int, rng: np.random.Generator, among: np.ndarray | None = None
) -> np.ndarray:
    """Equal minibatches that cover each epoch. 65 rows at 64 make two of 33, with one row used twice.

    If `among` is given, only those rows are used, and more are repeated so that the shape stays the same.
    """
    count = math.ceil(rows / batch_size)
    size = math.ceil(rows / count)
    orders = np.array([rng.permutation(rows if among is None else among) for _ in range(epochs)], np.int32)
    return orders.take(np.arange(count * size), axis=1, mode="wrap").reshape(-1, size)
