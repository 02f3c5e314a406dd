"""What followed sampled transitions, a number of steps on."""

from typing import NamedTuple

import numpy as np

from coachlite.memories.replay import UniformReplay


class Future(NamedTuple):
    change: np.ndarray  # [..., offset, measurement], as far as the episode is stored
    steps_missing: np.ndarray  # [..., offset]; none after a termination, when nothing changes any more
    last: np.ndarray  # the furthest row that was reached


def future_of(memory: UniformReplay, rows: np.ndarray, offsets: np.ndarray) -> Future:
    """How the measurements or, without any, the cumulated reward changed over the rising `offsets`."""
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
