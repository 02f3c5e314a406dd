"""The search for a constant action, and what a verdict concludes from its episodes."""

import numpy as np
import pytest
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions
from coachlite.policy.constant import best_constant
from coachlite.runs.results import Episode
from coachlite.training.verdict import verdict_of


def search(space, target, most):
    """Returns the best action and all that were tried, in the environment's terms."""
    actions, tried = Actions.of(space), []

    def decoded(action):
        return actions.decode_batch(action[None]).ravel()

    def scores(candidates):
        tried.extend(map(decoded, candidates))
        return [-np.abs(each - target).sum() for each in tried[-len(candidates) :]]

    return decoded(best_constant(actions, scores, most)), tried


@pytest.mark.parametrize(
    ("space", "target"),
    [
        (spaces.Box(0, 3100, (1,)), 40),
        (spaces.Box(0, 1e6, (1,)), 40),
        (spaces.Box(0, 3100, (1,)), 2900),
        (spaces.Box(0, 3100, (1,), int), 7),
        (spaces.Box(0, 3100, (30,)), 25),
        (spaces.Box(-3000, 7000, (1,)), -20),
        (spaces.Box(0, np.inf, (1,)), 13),
        (spaces.Discrete(3101), 23),
        (spaces.Discrete(2001, start=-1000), -12),
        (spaces.MultiDiscrete([3101] * 3), 20),
        (spaces.Dict(order=spaces.Discrete(2), size=spaces.Box(0, 3100, (1,))), [1, 40]),
    ],
)
def test_the_smallest_search_finds_the_useful_action_within_loose_bounds(space, target):
    best, tried = search(space, target, most=24)
    assert best == pytest.approx(np.broadcast_to(target, best.shape), rel=0.2)
    assert len(tried) <= 24
    assert np.abs(tried[0]).max() < 1e-9  # doing nothing


def played(returns, *, alike=False, cut=False):
    return [
        Episode(0, "test", float(each), 20, cut=cut, checksum=0 if alike else number)
        for number, each in enumerate(returns)
    ]


@pytest.mark.parametrize(("shift", "outcome"), [(3, "better"), (1, "undecided"), (-3, "worse")])
def test_the_policy_is_paired_with_the_better_baseline(shift, outcome):
    luck = np.array([100, -50, 0, 20])
    baselines = {"constant": played(luck - 9), "random": played(luck)}
    verdict = verdict_of(played(luck + shift + [1, -1, 1, -1]), baselines)
    margin = 3.1824 * 1.1547 / 2  # Student's t, and the deviation of four differences
    assert (verdict.against, verdict.outcome) == ("random", outcome)
    assert (verdict.low, verdict.high) == pytest.approx((shift - margin, shift + margin), abs=1e-3)


@pytest.mark.parametrize("marks", [{"alike": True}, {"cut": True}])
@pytest.mark.parametrize(("ours", "outcome"), [(221, "undecided"), (-221, "worse")])
def test_a_repeated_or_cut_episode_gives_no_interval_and_no_proof(marks, ours, outcome):
    verdict = verdict_of(played([ours] * 4, **marks), {"random": played([1, -2, 3, 0])})
    assert (verdict.low, verdict.high, verdict.outcome) == (None, None, outcome)
    assert "no interval" in str(verdict)


def test_a_policy_that_arrives_beats_a_constant_that_never_does():
    baselines = {"constant": played([-1000] * 3, cut=True), "random": []}
    verdict = verdict_of(played([-12, -15, -9]), baselines, action=2)
    assert (verdict.outcome, verdict.low) == ("better", None)
    assert "cut off" in verdict.note and "failed under random play" in verdict.note
