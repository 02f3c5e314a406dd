"""What the remainder of a stored transition's episode came to."""

import numpy as np

from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay

# Bounds the work for an episode that never ends.
MAX_STEPS = 1024
_STEPS_AT_ONCE = 64


def rest_of_episode(memory: UniformReplay, rows: np.ndarray) -> Columns:
    """The steps from each row on, as one transition: its `reward`, its `discount`, and where it arrives.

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
