"""What followed a sampled transition: the rest of its episode, or its next few steps."""

from typing import NamedTuple

import numpy as np

from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay

# Bounds the work for an episode that never ends.
MAX_STEPS = 1024
_STEPS_AT_ONCE = 64


def rest_of_episode(memory: UniformReplay, rows: np.ndarray) -> Columns:
    """The steps from each row on, as one transition with `reward`, `discount` and the `next_` columns.

    `discount` is 0 only if the episode terminated: not if it was cut, is unfinished or exceeds `MAX_STEPS`.
    """
    offsets = np.arange(_STEPS_AT_ONCE)
    discounts = (memory.discount**offsets).astype(np.float32)
    reward, steps = np.zeros(rows.size), np.zeros(rows.size, np.int64)
    unfinished = np.arange(rows.size)
    for taken in range(0, MAX_STEPS, _STEPS_AT_ONCE):
        window = rows.ravel()[unfinished, None] + (taken + offsets) * memory.num_envs
        goes_on = memory.successors(window)[1]
        outlasts = goes_on.all(axis=1)
        length = np.where(outlasts, _STEPS_AT_ONCE, goes_on.argmin(axis=1) + 1)
        rewards = np.where(offsets < length[:, None], memory.learned_reward(window), 0)
        reward[unfinished] += memory.discount**taken * (rewards * discounts).sum(axis=1)
        steps[unfinished] += length
        unfinished = unfinished[outlasts]
        if not unfinished.size:
            break
    lengths = steps.reshape(rows.shape)
    table, last = memory.table, rows + (lengths - 1) * memory.num_envs
    return {
        "reward": reward.reshape(rows.shape).astype(np.float32),
        "discount": (memory.discount**lengths * ~table.read("terminated", last)).astype(np.float32),
        **{name: table.read(name, last) for name in table.columns if name.startswith("next_")},
    }


class Future(NamedTuple):
    change: np.ndarray  # [..., offset, measurement], as far as the episode is stored
    steps_missing: np.ndarray  # [..., offset]: steps that are not stored, or 0 after a termination
    last: np.ndarray  # the furthest row that was reached


def future_of(memory: UniformReplay, rows: np.ndarray, offsets: np.ndarray) -> Future:
    """The change in the measurements (or else in the summed reward) after each of the ascending `offsets`."""
    table, stride = memory.table, memory.num_envs
    ahead = rows[..., None] + stride * np.arange(offsets[-1])
    _, goes_on = memory.successors(ahead[..., :-1])
    stored = 1 + np.logical_and.accumulate(goes_on, -1).sum(-1)
    taken = np.minimum(offsets, stored[..., None])
    if memory.spaces.measurements_size:
        reached = table.read("next_measurements", rows[..., None] + stride * (taken - 1))
        change = reached - table.read("measurements", rows)[..., None, :]
    else:
        change = np.take_along_axis(memory.learned_reward(ahead).cumsum(-1), taken - 1, -1)[..., None]
    last = rows + stride * (stored - 1)
    return Future(change, (offsets - taken) * ~table.read("terminated", last)[..., None], last)
