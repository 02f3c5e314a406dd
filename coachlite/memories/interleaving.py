"""A dataset's transitions, laid out as if several environments had made them."""

import math
from collections.abc import Iterator

import numpy as np

from coachlite.memories.minibatches import Columns

_BYTES_AT_ONCE = 4_000_000
_ROWS_AT_ONCE = 1024


def interleaved(transitions: Columns, num_envs: int) -> Iterator[Columns]:
    """Pieces of [time, environment, ...]. Each has a stretch of the data, cut off from the others.

    So that all are of one length, the last is filled up with the first few transitions again.
    """
    count = len(transitions["reward"])
    length = math.ceil(count / num_envs)
    rows = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // transitions["observation"][0].nbytes)
    piece = max(1, rows // num_envs)
    for start in range(0, length, piece):
        time = np.arange(start, min(start + piece, length))[:, None]
        positions = (time + length * np.arange(num_envs)) % count
        steps = {name: column[positions] for name, column in transitions.items()}
        steps["episode_start"] |= time == 0
        steps["truncated"] |= (time == length - 1) & ~steps["terminated"]
        yield steps
