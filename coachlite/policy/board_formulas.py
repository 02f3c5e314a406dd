"""The torso for board games, as formulas. `formulas.py` says what those are."""

import functools
from typing import Any

import numpy as np

REACH = 3  # cells in each direction, so that a cell sees every four in a row that it is part of
DIRECTIONS = [(0, 1), (1, 0), (1, 1), (1, -1)]


@functools.cache
def lines_of(planes: int, height: int, width: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The lines through each cell: along its row, its column and its diagonals.

    Returns [value, line] of positions in the flat board, where the one past its end stands for nothing,
    and [neighbour, line] with a 1 for those that are off the board. The lines are by direction, then by cell.
    """
    size, reach = planes * height * width * channels, min(REACH, max(height, width) - 1)
    cells = (
        np.arange(size)
        .reshape(planes, height, width, channels)
        .transpose(0, 3, 1, 2)
        .reshape(-1, height, width)
    )
    padded = np.pad(cells, ((0, 0), (reach, reach), (reach, reach)), constant_values=size)
    seen = np.array(
        [
            [
                padded[:, reach + far * down :, reach + far * right :][:, :height, :width]
                for down, right in DIRECTIONS
            ]
            for far in range(-reach, reach + 1)
        ]
    ).swapaxes(1, 2)
    lines = len(DIRECTIONS) * height * width
    return seen.reshape(-1, lines).astype(np.int32), (seen[:, 0] == size).reshape(-1, lines).astype(
        np.float32
    )


def board_lines(
    xp: Any,
    x: Any,
    *weights: Any,
    start: int,
    planes: int,
    height: int,
    width: int,
    channels: int,
    by_column: bool,
) -> Any:
    """Two layers: one finds the same patterns in every line, and one joins the four lines through a cell.

    Gives each cell's features or, with `by_column`, their sums down each column, and then the rest of `x`.
    The batch is the last axis on the way, so that gathering copies whole rows.
    """
    kernel, edges, bias, mixing, mixing_bias = weights
    (positions, is_outside), (features, joined) = lines_of(planes, height, width, channels), mixing.shape
    stop = start + planes * height * width * channels
    board = xp.transpose(xp.concatenate([x[:, start:stop], xp.zeros_like(x[:, :1])], axis=-1))
    seen = xp.reshape(xp.take(board, positions.ravel(), axis=0), (len(positions), -1))
    sums = (
        xp.reshape(kernel @ seen, (kernel.shape[0], positions.shape[1], -1))
        + (edges @ is_outside + bias[:, None])[..., None]
    )
    cells = xp.maximum(mixing @ xp.reshape(xp.maximum(sums, 0.0), (joined, -1)) + mixing_bias[:, None], 0.0)
    places = width if by_column else height * width
    summed = xp.sum(xp.reshape(cells, (features, height * width // places, places, -1)), axis=1)
    by_place = xp.reshape(xp.transpose(summed, (2, 1, 0)), (-1, places * features))
    return xp.concatenate([by_place, x[:, :start], x[:, stop:]], axis=-1)


def places_in_context(xp: Any, x: Any, kernel: Any, bias: Any, *, count: int, features: int) -> Any:
    """From what `board_lines` gave to [batch, place, ...]: a 1, its features, and a summary of all of `x`."""
    own = xp.reshape(x[:, : count * features], (-1, count, features))
    ones = xp.ones_like(own[:, :, :1])
    return xp.concatenate([ones, own, ones * xp.maximum(x @ kernel + bias, 0.0)[:, None]], axis=-1)
