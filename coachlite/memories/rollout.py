"""A rollout: learned from for a few epochs, and then dropped."""

import math

import numpy as np

from coachlite.memories.minibatches import (
    AUTORESET,
    FOLDED,
    INTRINSIC_REWARD,
    Columns,
    Minibatches,
    RewardRule,
)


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
    """Adds `continues`: 1 where the next row carries on the same episode, and otherwise 0."""
    starts = steps["episode_start"]
    columns = {name: column for name, column in steps.items() if name not in FOLDED}
    columns["reward"] = rewards(steps["reward"], steps.get(INTRINSIC_REWARD))
    columns["discount"] = np.where(steps["terminated"], 0, discount).astype(np.float32)
    columns["continues"] = np.concatenate([~starts[1:], np.zeros_like(starts[:1])]).astype(np.float32)
    columns["weight"] = np.ones(starts.shape, np.float32)
    sequences, per_batch = starts.size // sequence_steps, (batch_size or starts.size) // sequence_steps
    among = None
    if (resets := steps.get(AUTORESET)) is not None:
        # These rows earn nothing and end nothing. Only a sequence still holds them, and gives them no weight.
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

    If only the rows `among` are to be used, more of them fill the same shape twice.
    """
    count = math.ceil(rows / batch_size)
    size = math.ceil(rows / count)
    orders = np.array([rng.permutation(rows if among is None else among) for _ in range(epochs)], np.int32)
    return orders.take(np.arange(count * size), axis=1, mode="wrap").reshape(-1, size)
