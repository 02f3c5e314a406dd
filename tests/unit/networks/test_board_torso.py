"""The torso for board games."""

import numpy as np
import pytest
from gymnasium import spaces

from coachlite.environments.spaces.observations import Observations
from coachlite.networks.torsos import BoardLines
from coachlite.policy.formulas import lines_of
from coachlite.policy.forward import NUMPY

SPACE = spaces.Dict(
    before=spaces.Box(0, 1, (2,)), board=spaces.MultiBinary((6, 9, 2)), clock=spaces.Box(0, 1)
)


def test_a_cell_sees_its_row_column_and_diagonals_and_where_the_board_ends():
    positions, is_outside = lines_of(1, 3, 3, 1)
    through_corner = [[9, 9, 0, 1, 2], [9, 9, 0, 3, 6], [9, 9, 0, 4, 8], [9, 9, 0, 9, 9]]
    assert positions[:, ::9].T.tolist() == through_corner
    assert ((positions == 9) == is_outside).all()


@pytest.mark.parametrize(("choices", "shape"), [(9, (9, 16)), (54, (6, 9, 16))])
def test_moving_the_pieces_moves_their_features_and_numpy_agrees(choices, shape):
    observations = Observations.of(SPACE)
    layer, boards = BoardLines(observations, 1, choices), np.zeros((2, 6, 9, 2))
    boards[0, 5, 3, 0] = boards[0, 4, 4, 1] = 1
    boards[1] = np.roll(boards[0], 1, axis=1)
    x = np.array([observations.encode({"before": [3, 4], "board": board, "clock": [5]}) for board in boards])
    features = layer(x).numpy()
    assert features == pytest.approx(layer.formula(NUMPY, x, *layer.get_weights()), abs=1e-5)
    assert (features.shape[1], features[0, -3:].tolist()) == (layer.features, [3, 4, 5])
    first, second = features[:, :-3].reshape(2, *shape)
    assert first[..., 4, :] == pytest.approx(second[..., 5, :], abs=1e-5)
    assert first[..., 4, :] != pytest.approx(second[..., 4, :], abs=1e-3)
