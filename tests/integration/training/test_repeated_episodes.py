"""One episode played many times is one sample, and says nothing of other data."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from judged import Scripted, steady
from running import train
from stopping import brief

import coachlite
from coachlite.environments.factory import ENV_TYPES
from coachlite.evaluation.scores import clusters_of, paired_difference
from coachlite.policy.policy import Policy
from coachlite.runs.results import Episode

MARKET = f"{__name__}:Market"


class Market(gymnasium.Env):
    """Trading on one of `walks` fixed random walks, all of which begin at 0."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, walks=1, year=0):
        self.moves = np.random.default_rng(year).normal(size=(walks, 12))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.walk, self.time = self.np_random.choice(self.moves), 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        move, self.time = self.walk[self.time], self.time + 1
        return np.float32([move, action[0]]), float(move * action[0]), False, self.time == 12, {}


class OwnMarket(coachlite.EnvironmentWrapper):
    observation_space, action_space = Market.observation_space, Market.action_space
    year = 0

    def reset(self, seed=None):
        self.market = Market(year=self.year)
        return self.market.reset(seed=seed)

    def step(self, action):
        return self.market.step(action)


class SplitMarket(OwnMarket):
    @property
    def year(self):
        return int(self.phase is coachlite.RunPhase.TEST)


def markets(num_envs):
    return SyncVectorEnv([Market] * num_envs)


def trained(player):
    player.step = 100
    return player


@pytest.mark.parametrize("env", [{"level": MARKET}, {"level": f"{__name__}:markets", "batched": True}])
def test_one_episode_repeated_gives_no_interval_even_against_random_play(env):
    evaluation = trained(steady(**env)).evaluate(6, baselines=[lambda _: 1, "random"])
    assert evaluation.distinct_episodes == 1 and evaluation.in_sample
    assert {(each.low, each.high) for each in evaluation.baselines} == {(None, None)}
    assert evaluation.baselines[0].difference == pytest.approx(-Market().moves.sum())
    assert "One episode repeated gives no interval." in str(evaluation)


@pytest.mark.parametrize(("walks", "distinct"), [(1, 1), (1000, 6)])
def test_a_policys_own_draws_make_no_new_episodes(walks, distinct):
    class Sampling(Policy):
        def choose(self, inputs, exploration):
            return np.float32([[exploration.rng.random() if exploration.stochastic else 0.5]]), {}

    player = trained(Scripted(MARKET, kwargs={"walks": walks}))
    player.current_policies = lambda: {"agent": Sampling(player.spaces)}
    plain, judged = (player.evaluate(6, deterministic=False, baselines=each) for each in ([], ["random"]))
    assert len(set(plain.returns)) == 6
    assert plain.distinct_episodes == judged.distinct_episodes == distinct
    assert plain.in_sample == judged.in_sample == (judged.baselines[0].low is None) == (distinct == 1)


@pytest.mark.parametrize("baselines", [[], ["random"]])
def test_rounding_that_depends_on_the_row_and_the_batch_makes_no_new_episodes(baselines):
    def choose(seen):
        return np.float32(0.5 + 1e-6 * (np.arange(len(seen)) + len(seen)))[:, None]

    player = Scripted(f"{__name__}:markets", choose, batched=True)
    assert player.evaluate(103, baselines=baselines).distinct_episodes == 1  # in rounds of 100 and 3


def test_episodes_with_equal_starts_and_returns_may_still_differ():
    evaluation = trained(steady(MARKET, kwargs={"walks": 1000})).evaluate(6, baselines=lambda _: 1)
    assert evaluation.returns == [0] * 6 and evaluation.distinct_episodes == 6 and not evaluation.in_sample
    assert evaluation.baselines[0].low < evaluation.baselines[0].high


def test_playing_three_series_more_often_does_not_narrow_the_interval():
    once = paired_difference([1, 2, 6], [0] * 3)
    often = paired_difference([1, 2, 6] * 30, [0] * 90, "abc" * 30)
    assert vars(often) == pytest.approx(vars(once))
    evaluation = trained(steady(MARKET, kwargs={"walks": 3})).evaluate(90, baselines=lambda _: 1)
    (rule,) = evaluation.baselines
    assert evaluation.distinct_episodes == 3 and evaluation.in_sample
    assert rule.high - rule.low > 3 * np.std(rule.returns)  # 0.42 if all 90 were samples


class NoisyMarket(Market):
    """One series of 100 days, or a new one in each episode, seen through noise."""

    def __init__(self, fixed=True):
        self.fixed = fixed

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.moves = iter((np.random.default_rng(0) if self.fixed else self.np_random).normal(size=100))
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        move, self.time = next(self.moves), self.time + 1
        seen = np.float32(move + 0.1 * self.np_random.normal(size=2))
        return seen, float(move * action[0]), False, self.time == 100, {}


class Corridor(Market):
    def step(self, action):
        self.time += 1
        return np.float32([self.time, 0]), -1.0, self.time == 12, False, {}


@pytest.mark.parametrize("fixed", [True, False])
def test_noise_in_the_observation_makes_no_new_samples_of_one_series(fixed):
    player = trained(
        Scripted(f"{__name__}:NoisyMarket", lambda seen: seen[:, :1] / 99 + 0.5, kwargs={"fixed": fixed})
    )
    evaluation = player.evaluate(6, baselines=lambda _: 1)
    assert (evaluation.distinct_episodes, evaluation.replayed_episodes) == (6, 5 * fixed)
    assert evaluation.in_sample == (evaluation.baselines[0].low is None) == fixed
    assert ("5 of the 6 episodes replay the data" in str(evaluation)) == fixed


def test_a_deterministic_task_without_recorded_data_is_not_called_memorised():
    evaluation = trained(steady(f"{__name__}:Corridor")).evaluate(4)
    assert (evaluation.distinct_episodes, evaluation.in_sample) == (1, False)


def test_a_bandits_episodes_coincide_by_chance_and_each_counts():
    episodes = [Episode(0, "test", number % 2, 1, checksum=number % 2) for number in range(8)]
    assert len(set(clusters_of(episodes))) == 8


def test_nothing_is_said_of_held_out_data_or_of_a_policy_that_never_trained():
    assert not steady(MARKET).evaluate(4).in_sample
    assert not trained(steady(MARKET, evaluation_kwargs={"year": 1})).evaluate(4).in_sample
    assert not trained(steady(MARKET)).evaluate(scenarios=[{"kwargs": {"year": 1}}] * 2).in_sample
    assert trained(steady(MARKET, kwargs={"year": 1}, evaluation_kwargs={"year": 1})).evaluate(4).in_sample


@pytest.mark.parametrize(("kind", "in_sample"), [(OwnMarket, True), (SplitMarket, False)])
def test_an_environment_type_may_hold_data_out_by_its_phase(monkeypatch, kind, in_sample):
    monkeypatch.setattr(ENV_TYPES, "find", lambda name: (name, kind))
    evaluation = trained(steady(MARKET, type="Own")).evaluate(2)
    assert (evaluation.distinct_episodes, evaluation.in_sample) == (1, in_sample)


def test_the_command_says_how_to_hold_data_out_until_it_is(cli):
    settings = {"schedule__total_steps": 16, "schedule__evaluation_episodes": 2}
    assert train(brief("PPO", MARKET, **settings)).last_evaluation.in_sample
    said = cli("evaluate", "run", "--baseline", "random", "--json")
    assert json.loads(said.out)["baselines"][0]["low"] is None and "env.evaluation_kwargs" in said.err
    for key in ("env.kwargs.year", "env.evaluation_kwargs.year"):
        other = cli("evaluate", "run", "--set", f"{key}=1")
        assert "one episode repeated" in other.out and "trained on" not in other.out + other.err
