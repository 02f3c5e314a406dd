"""The search for a constant action, and what a verdict concludes from its episodes."""

import numpy as np
import pytest
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions
from coachlite.evaluation.verdict import fewest_episodes, size_of, usual_episodes, verdict_of
from coachlite.policy.baselines import best_constant, typical_action
from coachlite.runs.results import Episode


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


def test_a_small_search_moves_each_of_several_dimensions_on_its_own():
    targets = np.random.default_rng(0).uniform(2, 60, (20, 6))
    found = np.array([search(spaces.Box(0, 3100, (6,)), target, most=24)[0] for target in targets])
    together = np.median(targets, 1, keepdims=True)  # the best that one value for all can do
    assert np.abs(found - targets).sum() < 0.8 * np.abs(together - targets).sum()


def test_the_search_goes_on_from_a_guess_that_beats_moving_all_dimensions_together():
    actions, target = Actions.of(spaces.Box(0, 3100, (6,))), np.array([5, 40, 300, 0, 12, 900])

    def cost(action):
        return np.abs(actions.decode(action) - target).sum()

    def scores(candidates):
        return [-cost(each) for each in candidates]

    guess = actions.encode(np.array([target + 1.0]))[0]
    assert (
        cost(best_constant(actions, scores, 24, guess=guess))
        <= 6.01
        < cost(best_constant(actions, scores, 24))
    )


@pytest.mark.parametrize(
    ("space", "taken", "typical"),
    [
        (spaces.Discrete(9), [0, 8, 8, 3, 1], 8),
        (spaces.MultiDiscrete([3, 3]), [[0, 2], [0, 1], [2, 1]], [0, 1]),
        (spaces.Box(-1, 1, (1,)), [[0.25], [-1], [0.5]], [0.25]),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (1,))), [[2, 0], [2, 1], [0, 0.5]], [2, 0.5]),
    ],
)
def test_a_policys_typical_action(space, taken, typical):
    assert typical_action(Actions.of(space), np.array(taken)).tolist() == typical


def test_the_usual_verdict_is_a_small_share_of_the_steps_and_the_smallest_searches_on_stretches():
    assert size_of(usual_episodes(100_000, 20), 20, 25) == (100, 25, 14, None)
    assert size_of(usual_episodes(64, 20), 20, 25) == (8, 24, 1, None)
    assert size_of(fewest_episodes(35_040), 35_040, 25) == (2, 24, 1, 730)
    assert size_of(fewest_episodes(35_040), 35_040, 2) == (2, 2, 1, None)


def played(returns, *, alike=False, cut=False, series=None):
    return [
        Episode(0, "test", float(each), 20, cut=cut, checksum=0 if alike else number, series=series)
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


@pytest.mark.parametrize("marks", [{"alike": True, "series": 7}, {"series": 7}, {"cut": True}])
@pytest.mark.parametrize(("ours", "outcome"), [(221, "undecided"), (-221, "worse")])
def test_a_repeated_or_cut_episode_gives_no_interval_and_no_proof(marks, ours, outcome):
    verdict = verdict_of(played([ours] * 4, **marks), {"random": played([1, -2, 3, 0])})
    assert (verdict.low, verdict.high, verdict.outcome) == (None, None, outcome)
    assert "no interval" in str(verdict)


@pytest.mark.parametrize(("series", "outcome"), [(None, "better"), (7, "undecided")])
def test_one_episode_decides_a_deterministic_task_unless_constant_play_shows_recorded_data(series, outcome):
    verdict = verdict_of(
        played([9] * 4, alike=True), {"constant": played([-6] * 4, alike=True, series=series)}
    )
    assert (verdict.low, verdict.outcome) == (None, outcome)


def test_a_policy_that_arrives_beats_a_constant_that_never_does():
    baselines = {"constant": played([-1000] * 3, cut=True), "random": []}
    verdict = verdict_of(played([-12, -15, -9]), baselines, action=2)
    assert (verdict.outcome, verdict.low) == ("better", None)
    assert "cut off" in verdict.note and "failed under random play" in verdict.note
