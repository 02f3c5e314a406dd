"""Rules that play PettingZoo's tic-tac-toe and Connect Four, as opponents for evaluating a policy.

In both games, an observation's first plane holds the player's pieces, and the second the opponent's.
"""

import functools
from typing import Any

import numpy as np

_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def perfect_tic_tac_toe(observation: Any, rng: np.random.Generator) -> int:
    """Chooses at random among the moves with the best minimax value."""
    own, other = (
        frozenset(np.flatnonzero(observation["observation"][..., plane]).tolist()) for plane in (0, 1)
    )
    values = _move_values(own, other)
    best = max(values.values())
    return int(rng.choice([square for square, value in values.items() if value == best]))


@functools.cache
def _move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    def value(squares: frozenset[int]) -> int:
        if any(squares.issuperset(line) for line in _LINES):
            return 1
        return -max(_move_values(other, squares).values(), default=0)

    return {square: value(own | {square}) for square in range(9) if square not in own and square not in other}


def win_or_block(observation: Any, rng: np.random.Generator) -> int:
    """Plays a winning move in Connect Four, or else blocks the opponent's win, or else moves at random."""
    board, columns = observation["observation"], np.flatnonzero(observation["action_mask"]).tolist()
    rows = len(board) - 1 - board.sum((0, 2))  # where a piece would land; the top row comes first
    for plane in (0, 1):
        pieces = set(map(tuple, np.argwhere(board[..., plane]).tolist()))
        if decisive := [column for column in columns if _connects(pieces, int(rows[column]), column)]:
            return int(rng.choice(decisive))
    return int(rng.choice(columns))


def _connects(pieces: set[Any], row: int, column: int) -> bool:
    def in_a_row(down: int, right: int) -> int:
        count = 0
        while (row + (count + 1) * down, column + (count + 1) * right) in pieces:
            count += 1
        return count

    return any(in_a_row(a, b) + in_a_row(-a, -b) >= 3 for a, b in ((0, 1), (1, 0), (1, 1), (1, -1)))
