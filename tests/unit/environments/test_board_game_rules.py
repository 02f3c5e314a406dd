"""The opponents by which the bundled games are measured."""

import numpy as np
import pytest

from coachlite.environments.tasks.board_games import perfect_tic_tac_toe, win_or_block


def chosen(rule, picture):
    """All that it chooses, in many tries, where `x` is to move."""
    board = np.array([list(row) for row in picture.split()])
    observation = {"observation": np.stack([board == "x", board == "o"], -1), "action_mask": board[0] == "."}
    rng = np.random.default_rng(0)
    return {rule(observation, rng) for _ in range(100)}


@pytest.mark.parametrize(
    ("picture", "moves"),
    [
        ("... ... ...", range(9)),
        ("o.. ... ...", [4]),
        ("... .o. ...", [0, 2, 6, 8]),
        ("o.. .x. ..o", [1, 3, 5, 7]),
    ],
)
def test_the_perfect_player_takes_each_of_the_best_moves(picture, moves):
    assert chosen(perfect_tic_tac_toe, picture) == set(moves)


@pytest.mark.parametrize(
    ("bottom", "moves"),
    [
        ("....... x...... x...... x.ooo..", [0]),  # a win before a block
        ("....... ....... x...... x.ooo.x", [1, 5]),
        ("....... ..oo... .oxx... oxxxo..", [3]),  # a diagonal
        ("....... ....... ....... ..xo...", range(7)),
    ],
)
def test_the_other_wins_or_blocks_or_moves_at_random(bottom, moves):
    assert chosen(win_or_block, f"....... ....... {bottom}") == set(moves)
