"""A dataset's transitions, laid out as if several environments had made them."""

import math
from collections.abc import Iterator

import numpy as np

from coachlite.memories.minibatches import Columns

_BYTES_AT_ONCE = 4_000_000
_ROWS_AT_ONCE = 1024


def interleaved(transitions: Columns, lanes: int) -> Iterator[Columns]:
    """Pieces of [time, lane, ...]. Each lane is a stretch of the data, cut off from those around it.

    So that all are of one length, the last is filled up with the first few transitions again.
    """
    count = len(transitions["reward"])
    length = math.ceil(count / lanes)
    rows = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // transitions["observation"][0].nbytes)
    piece = max(1, rows // lanes)
    for start in range(0, length, piece):
        time = np.arange(start, min(start + piece, length))[:, None]
        positions = (time + length * np.arange(lanes)) % count
        steps = {name: column[positions] for name, column in transitions.items()}
        steps["episode_start"] |= time == 0
        steps["truncated"] |= (time == length - 1) & ~steps["terminated"]
        yield steps
