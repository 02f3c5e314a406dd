"""The running statistics, on the inputs that make naive ones blow up or lose something."""

import numpy as np
import pytest
from gymnasium import spaces

from coachlite.environments.spaces.observations import Observations
from coachlite.policy.normalization import CLIP, RewardScaler, RunningMoments
from coachlite.policy.set_formulas import observation_moments


def test_flags_stay_0_and_1_however_rare():
    parts = {
        "alarm": spaces.MultiBinary(1),
        "doors": spaces.Box(0, 1, (1,), bool),
        "metres": spaces.Box(0, 1e6, (1,)),
        "mode": spaces.Discrete(2),
    }
    observations = Observations.of(spaces.Dict(parts))
    rows = np.array(
        [
            observations.encode({"alarm": [n == 0], "doors": [n == 0], "metres": [n], "mode": int(n == 0)})
            for n in range(1000)
        ]
    )
    moments = observation_moments("relative", observations)
    moments.update(rows)
    seen = moments.standardize(rows)
    np.testing.assert_array_equal(np.delete(seen, 2, 1), np.delete(rows, 2, 1))
    assert (seen[:, 2].mean(), seen[:, 2].std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("value", [0, 0.1, 1e-6, 123456.7])
def test_an_entry_that_never_varied_does_not_blow_up_when_it_does(value):
    moments = RunningMoments((1,))
    for count in (1, 7, 1000):
        moments.update(np.full((count, 1), value, np.float32))
    assert moments.standardize(np.float32([[value], [value + 1]])).tolist() == [[0], [0]]
    moments.update(np.float32([[value + 1]]))
    assert moments.standardize(np.float32([[value + 1]])).item() == CLIP


@pytest.mark.parametrize("unit", [1, 2**-20, 2**20])
def test_a_sparse_entry_comes_out_near_1_and_a_dense_one_as_ever(unit):
    rows = unit * np.float32([[(n % 100 == 0) * (-1) ** (n // 100), n + 1, 0] for n in range(1000)])
    plain, sparse, loaded = RunningMoments((3,)), RunningMoments((3,), sparse=True), RunningMoments((3,))
    for batch in np.split(rows, [1, 8, 500]):
        plain.update(batch)
        sparse.update(batch)
    loaded.set_state(sparse.get_state())
    assert np.abs(plain.standardize(rows)[:, 0]).max() == pytest.approx(10)
    assert np.abs(loaded.standardize(rows)[:, 0]).max() == pytest.approx(1)
    np.testing.assert_array_equal(loaded.standardize(rows)[:, 1:], plain.standardize(rows)[:, 1:])


def test_statistics_that_were_stored_without_zeros_go_on_without_them():
    stored, resumed = RunningMoments((1,)), RunningMoments((1,), sparse=True)
    resumed.set_state(stored.get_state())
    for moments in (stored, resumed):
        moments.update(np.float32([[0], [0], [0], [4]]))
    assert resumed.scale == stored.scale


def scaler_after(rewards):
    scaler, column = RewardScaler(1, 0.99), np.float32(rewards)[:, None]
    scaler.update(column, {"terminated": np.zeros(column.shape, bool)})
    return scaler


def test_the_learner_sees_the_whole_of_a_rare_loss():
    usual, loss = scaler_after([1] * 1999 + [-4000])(np.float32([1, -4000]))
    assert usual > 0
    assert loss / usual == pytest.approx(-4000)
    assert loss >= -1


def test_rewards_are_not_shifted_and_none_at_all_stay_zero():
    assert scaler_after([-1000] * 500)(np.float32([0])) == 0
    assert scaler_after([0] * 500)(np.float32([0, 0])).tolist() == [0, 0]


def test_values_are_near_1_for_a_constant_reward():
    value = scaler_after([-1e-6] * 5000)(np.float32([-1e-6])) / (1 - 0.99)
    assert value == pytest.approx(-1, abs=0.05)
