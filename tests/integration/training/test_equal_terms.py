"""A baseline plays under the policy's terms, or under those that it was trained with."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from judged import Room, steady
from running import train
from stopping import brief

import coachlite
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.policy.policy import Policy


@pytest.fixture(scope="module")
def skipping(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("skipping")):
        train(brief("PPO", "judged:Room", env__frame_skip=2, imports=["judged"], schedule__total_steps=16))
        return Path("run").absolute()


class Middle(Policy):
    """Takes the middle of the range, and random actions where a network would."""

    def choose(self, inputs, exploration):
        return exploration.with_random_actions(np.zeros((len(inputs.observation), 1), np.float32), inputs), {}


@pytest.mark.parametrize("env", [{"level": "Room"}, {"level": "rooms", "batched": True}])
def test_a_rule_meets_the_same_random_actions_as_the_policy(env):
    player = steady(**env)
    greedy, parameters = player.evaluate(8), player.tuning_parameters
    schedule = parameters.schedule.model_copy(update={"evaluation_epsilon": 0.5})
    player.tuning_parameters = parameters.replace(schedule=schedule)
    player.current_policies = lambda: {"agent": Middle(player.spaces)}
    evaluation = player.evaluate(8, baselines=lambda _: 0.5)
    assert evaluation.mean_return < greedy.mean_return
    assert evaluation.baselines[0].returns == pytest.approx(evaluation.returns)


@pytest.mark.parametrize("loaded", [False, True])
def test_another_run_keeps_its_frame_skip_for_as_many_frames(skipping, loaded):
    baseline = coachlite.load_policy(skipping) if loaded else skipping
    own = steady(frame_skip=2, max_episode_steps=3, kwargs={"length": 99}).evaluate(3, baselines=baseline)
    player = steady(max_episode_steps=6, kwargs={"length": 99})
    assert player.evaluate(3, baselines=baseline, trace="steps.csv").baselines[0].returns == (
        own.baselines[0].returns
    )
    rows = Path("steps.csv").read_text().splitlines()[1:]
    assert len(rows) == 3 * 6 + 3 * 3
    with pytest.raises(coachlite.PresetError, match="a multiple of 2"):
        steady(max_episode_steps=3).evaluate(3, baselines=baseline)


def test_a_run_with_other_wrappers_is_refused_unless_they_only_change_rewards(skipping):
    rewards = {"type": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": -9}}
    assert steady(wrappers=[rewards]).evaluate(2, baselines=skipping).baselines[0].paired
    sticky = {"type": "gymnasium.wrappers:StickyAction", "kwargs": {"repeat_action_probability": 0.5}}
    with pytest.raises(coachlite.PresetError, match=r"other env.wrappers \(none\).*StickyAction"):
        steady(wrappers=[sticky]).evaluate(2, baselines=skipping)


def test_a_rules_action_is_clipped_and_counted():
    evaluation = steady().evaluate(3, baselines=[lambda _: 2.01, lambda _: 2])
    beyond, at_bound = evaluation.baselines
    assert beyond.returns == at_bound.returns and Room.taken[-20] == 2
    assert (beyond.clipped_actions, at_bound.clipped_actions) == (12, 0)
    assert "had 12 of its actions clipped" in str(evaluation)


def act(space, action):
    rule = Rule("The rule", lambda _: action, Spaces(None, Actions.of(space)))
    return rule.act(0, None, None, None, None).tolist()


def test_only_the_boxes_of_an_action_are_clipped_and_an_error_names_the_entry():
    space = spaces.Dict(gear=spaces.Discrete(3), valves=spaces.Box(0, 1, (2,)))
    assert act(space, {"gear": 2, "valves": [-1e-9, 1.2]}) == [2, 0, 1]
    assert act(spaces.Box(0, 9, (2,), int), [10, 3]) == [9, 3]
    with pytest.raises(coachlite.RunError, match=r"action\['gear'\] is 3\."):
        act(space, {"gear": 3, "valves": [0, 1.2]})
    with pytest.raises(coachlite.RunError, match=r"action\[41\] is nan"):
        act(spaces.Box(0, 1, (50,)), [0.123456] * 41 + [np.nan] * 9)
