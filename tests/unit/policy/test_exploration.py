"""Every exploration policy, without TensorFlow: masks, bounds, statistics and state."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration import outputs
from coachlite.policy.exploration.policies import UniformlyRandom
from coachlite.policy.exploration.registry import EXPLORATIONS
from coachlite.runs.archive import read_archive, write_archive

THREE, PLANE = Actions.of(spaces.Discrete(3)), Actions.of(spaces.Box(-1, 1, (2,)))
MANY = 20_000
# Two heads vote for action 0, and one, very sure, for action 1. Means 1, 2 and 0.5; deviations 0, √8 and 0.
HEADS = [[1, 0, 0.5], [1, 0, 0.5], [1, 6, 0.5]]
LIVELY = {"epsilon": 0.3, "temperature": 1, "std": 2}


def policy(name, actions=THREE, seed=0, **settings):
    cls = EXPLORATIONS.find(name)[1]
    return cls(cls.Settings(type=name, **settings), actions, np.random.default_rng(seed))


def inputs(count, mask=None, start=False):
    return PolicyInput(np.zeros((count, 1)), mask, None, np.broadcast_to(start, count))


def repeated(row, count=MANY):
    return None if row is None else np.repeat([row], count, 0)


def shares(exploration, kind, scores, mask=None):
    mask = repeated(mask)
    actions = exploration.choose(kind(repeated(scores), THREE, mask), inputs(MANY, mask))
    return np.bincount(actions, minlength=3) / MANY


def random_output(kind, rng, count=16):
    if issubclass(kind, outputs.Scores):
        mask = rng.permuted(repeated([True, True, False], count), axis=1)
        shape = (count, 4, 3) if kind is outputs.EnsembleValues else (count, 3)
        return kind(rng.normal(size=shape), THREE, mask), mask
    if kind is outputs.PointAction:
        return kind(rng.uniform(-1, 1, (count, 2))), None
    return kind(3 * rng.normal(size=(count, 2)), np.zeros((count, 2))), None


KINDS = ("ActionValues", "EnsembleValues", "ActionLogits", "SquashedGaussianAction", "PointAction")
PAIRS = [
    (name, getattr(outputs, kind))
    for name in EXPLORATIONS.names()
    for kind in KINDS
    if issubclass(getattr(outputs, kind), EXPLORATIONS.find(name)[1].accepts)
]


def lively(name, kind, seed=0):
    fields = EXPLORATIONS.find(name)[1].Settings.model_fields
    actions = THREE if issubclass(kind, outputs.Scores) else PLANE
    return policy(name, actions, seed, **{key: value for key, value in LIVELY.items() if key in fields})


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_actions_are_allowed_and_within_bounds(name, kind):
    output, mask = random_output(kind, np.random.default_rng(0), 500)
    actions = lively(name, kind).choose(output, inputs(500, mask))
    if mask is None:
        assert actions.shape == (500, 2) and np.abs(actions).max() <= 1
    else:
        assert actions.shape == (500,) and mask[np.arange(500), actions].all()


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_a_saved_policy_goes_on_alike(name, kind, steps_before, tmp_path):
    def play(exploration, steps):
        rng = np.random.default_rng(steps)
        draws = [random_output(kind, rng) for _ in range(steps)]
        return [exploration.choose(out, inputs(16, mask, rng.random(16) < 0.2)) for out, mask in draws]

    first, second = lively(name, kind), lively(name, kind, seed=1)
    play(first, steps_before)
    write_archive(tmp_path / "state", first.get_state())
    second.set_state(read_archive(tmp_path / "state"))
    assert_array_equal(play(first, 5), play(second, 5))


@pytest.mark.parametrize("name", EXPLORATIONS.names())
def test_distillation_is_a_setting_of_each_and_off_by_default(name):
    assert policy(name).settings.distillation is None
    assert policy(name, distillation={"weight": 0.5}).settings.distillation.weight == 0.5


@pytest.mark.parametrize(
    ("name", "settings", "mask", "expected"),
    [
        ("Greedy", {}, None, [0, 0, 1]),
        ("Greedy", {}, [True, True, False], [0, 1, 0]),
        ("EGreedy", {"epsilon": 0}, None, [0, 0, 1]),
        ("EGreedy", {"epsilon": 0.3}, None, [0.1, 0.1, 0.8]),
        ("EGreedy", {"epsilon": 0.3}, [True, True, False], [0.15, 0.85, 0]),
        ("Boltzmann", {"temperature": 0}, None, [0, 0, 1]),
        ("Boltzmann", {"temperature": 1}, None, [1 / 8, 2 / 8, 5 / 8]),
        ("Boltzmann", {"temperature": 0.5}, None, [1 / 30, 4 / 30, 25 / 30]),
        ("Boltzmann", {"temperature": 1}, [True, True, False], [1 / 3, 2 / 3, 0]),
        ("Categorical", {}, None, [1 / 8, 2 / 8, 5 / 8]),
        ("Categorical", {}, [True, False, True], [1 / 6, 0, 5 / 6]),
    ],
)
def test_shares_of_discrete_actions(name, settings, mask, expected):
    kind = outputs.ActionLogits if name == "Categorical" else outputs.ActionValues
    assert_allclose(shares(policy(name, **settings), kind, np.log([1, 2, 5]), mask), expected, atol=0.01)


def test_heat_up_is_uniform_over_the_allowed_actions():
    heatup = UniformlyRandom(None, THREE, np.random.default_rng(0))
    assert_allclose(
        shares(heatup, outputs.ActionValues, [9, 0, 0], [True, False, True]), [0.5, 0, 0.5], atol=0.01
    )


@pytest.mark.parametrize(
    ("name", "settings", "mask", "expected"),
    [
        ("Greedy", {}, None, [1, 0, 0]),  # the vote, and not the mean
        ("Greedy", {}, [False, True, True], [0, 0, 1]),
        ("EGreedy", {"epsilon": 0.3}, None, [0.8, 0.1, 0.1]),
        ("Boltzmann", {"temperature": 1}, None, np.exp([1, 2, 0.5]) / np.exp([1, 2, 0.5]).sum()),
        ("Bootstrapped", {"epsilon": 0}, None, [2 / 3, 1 / 3, 0]),
        ("Bootstrapped", {"epsilon": 0}, [False, True, True], [0, 1 / 3, 2 / 3]),
        ("Bootstrapped", {"epsilon": 0.3}, None, [0.7 * 2 / 3 + 0.1, 0.7 / 3 + 0.1, 0.1]),
    ],
)
def test_shares_on_an_ensemble(name, settings, mask, expected):
    assert_allclose(
        shares(policy(name, **settings), outputs.EnsembleValues, HEADS, mask), expected, atol=0.01
    )


def test_the_mean_settles_a_tied_vote():
    heads = np.array([[[3, 0, 2.9], [0, 4, 2.9]]])  # the best mean, action 2's, has no vote
    assert outputs.EnsembleValues(heads, THREE, None).greedy() == [1]


@pytest.mark.parametrize(("deviations", "action"), [(0, 0), (0.49, 0), (0.51, 1)])
def test_ucb_adds_deviations_to_the_mean(deviations, action):
    heads = [[2, -1, 0], [2, 3, 0]]  # action 1 has the mean 1 and the deviation 2
    assert shares(policy("UCB", epsilon=0, deviations=deviations), outputs.EnsembleValues, heads)[action] == 1


def test_bootstrapped_keeps_each_environments_head_until_its_episode_ends():
    exploration = policy("Bootstrapped", epsilon=0)
    output = outputs.EnsembleValues(repeated(np.eye(3), 3000), THREE, None)  # head k takes action k
    first = exploration.choose(output, inputs(3000, start=True))
    assert_array_equal(exploration.choose(output, inputs(3000)), first)
    starts = np.arange(3000) % 2 == 0
    later = exploration.choose(output, inputs(3000, start=starts))
    assert_array_equal(later[~starts], first[~starts])
    assert (later == first)[starts].mean() == pytest.approx(1 / 3, abs=0.04)


def test_gaussian_draws_from_the_policy():
    output = outputs.GaussianAction(repeated([3.0, -1]), repeated(np.log([0.5, 2])))
    actions = policy("Gaussian", PLANE).choose(output, inputs(MANY))
    assert_allclose([actions.mean(0), actions.std(0)], [[3, -1], [0.5, 2]], atol=0.04)


def test_additive_noise_is_fresh_at_every_step():
    exploration, output = policy("AdditiveNoise", PLANE, std=0.1), outputs.PointAction(repeated([0.5, 0]))
    first, second = (exploration.choose(output, inputs(MANY)) for _ in range(2))
    assert_allclose([first.mean(0), first.std(0)], [[0.5, 0], [0.1, 0.1]], atol=0.003)
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.03


def test_ou_noise_persists_within_an_episode_only():
    exploration = policy("OUProcess", PLANE, std=0.1, reversion=0.2)
    output = outputs.PointAction(repeated([0.0, 0]))
    *_, before, after = (exploration.choose(output, inputs(MANY))[:, 0] for _ in range(20))
    assert after.std() == pytest.approx(0.1 / 0.6, rel=0.02)  # sigma / sqrt(1 - 0.8²)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(0.8, abs=0.02)
    anew = exploration.choose(output, inputs(MANY, start=True))[:, 0]
    assert anew.std() == pytest.approx(0.1, rel=0.02)
    assert abs(np.corrcoef(after, anew)[0, 1]) < 0.03
