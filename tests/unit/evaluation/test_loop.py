"""The episode loop, over environments that are a few lines of arithmetic."""

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.vector.time_step import EpisodesCut, TimeStep
from coachlite.evaluation.lineup import Player
from coachlite.evaluation.loop import EpisodeLoop, Limits, Observer, Scenario
from coachlite.policy.exploration.policies import Greedy
from coachlite.policy.policy import Policy

SPACES = Spaces(None, Actions.of(spaces.Discrete(99)))


class Countdowns:
    """An episode lasts as many steps as its seed, and pays each action. `failures` are steps that fail."""

    has_one_seed = has_time_limit = False

    def __init__(self, failures=()):
        self.failures, self.steps = failures, 0

    def reset(self, seeds, *, with_globals, options):
        self.left = seeds.copy()
        return PolicyInput(self.left[:, None].copy(), None, None, np.ones(len(seeds), bool))

    def step(self, copies, actions):
        self.steps += 1
        if self.steps in self.failures:
            raise EpisodesCut(copies[:1])
        self.left[copies] -= 1
        is_over, never = self.left[copies] == 0, np.zeros(len(copies), bool)
        seen = self.left[copies, None]
        return TimeStep(seen, None, None, actions, is_over, never, never, np.flatnonzero(is_over), {})

    def kpis_so_far(self, copy):
        return {"left": self.left[copy]}


class RemembersStart(Policy):
    """Always takes its episode's first observation, which it keeps as its recurrent state."""

    def choose(self, inputs, exploration):
        if exploration.recurrent_state is None:
            exploration.recurrent_state = inputs.observation
        return exploration.recurrent_state[:, 0], {}


class Counted(Observer):
    def __init__(self):
        self.seeds = []

    def add(self, scenario, episode):
        self.seeds.append(scenario.seed)


def play(seeds, failures=(), **arguments):
    player = Player(RemembersStart(SPACES), Greedy(None, SPACES.actions, np.random.default_rng(0)))
    loop = EpisodeLoop(Countdowns(failures), SPACES, **arguments)
    episodes = loop.play([player], [Scenario(seed=seed) for seed in seeds])
    return [(each.episode_return, each.episode_length, each.cut) for each in episodes]


def test_episodes_come_in_order_and_each_keeps_its_memory_as_others_end():
    assert play([3, 1, 2]) == [(9, 3, False), (1, 1, False), (4, 2, False)]


def test_an_interrupted_episode_is_played_again_and_counts_once():
    counted = Counted()
    assert play([3, 1, 2], failures=[2], observers=[counted]) == play([3, 1, 2])
    assert counted.seeds == [3, 1, 2]


def test_an_episode_that_fails_three_times_counts_as_cut():
    assert play([5], failures=[2, 4, 6]) == [(5, 1, True)]


def test_only_an_episode_that_reaches_the_cap_is_scored_on_its_first_steps():
    lengths = []
    limits = Limits(cap=4, scored_steps=2, on_cap=lengths.append)
    assert play([4, 9], limits=limits) == [(16, 4, False), (18, 2, True)]
    assert lengths == [4]


def test_a_step_limit_below_the_cap_cuts_without_shortening():
    assert play([9], limits=Limits(cap=4, step_limit=3, scored_steps=2)) == [(27, 3, True)]
