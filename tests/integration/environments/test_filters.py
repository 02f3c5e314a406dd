"""Filters and wrappers: what the agent sees and learns from, resuming, and trained policies."""

import re
from pathlib import Path

import arcade
import numpy as np
import pytest
from arcade import assert_resumes_exactly, opened, parameters_of
from running import make_agent, rows, train
from stopping import brief

import coachlite
from coachlite.config.env import FilterSettings
from coachlite.environments.wrappers.filters import steps_before_the_network
from coachlite.errors import PresetError
from coachlite.memories.rollout import RecentSteps
from coachlite.training.learner import ReplayLearner, RolloutLearner

IMAGES = {"crop": {"top": 2, "right": 4}, "grey": True, "resize": [3, 4], "frame_stack": 3}
LIVES = {"reward_clip": 1, "terminal_on_life_loss": True}


def test_images_are_filtered_and_vectors_are_only_stacked():
    with opened("arcade:Camera", filters=IMAGES) as env, opened("arcade:Camera") as bare:
        env.reset(seed=0), bare.reset(seed=0)
        observation, image = env.step(0)[0], bare.step(0)[0]["image"]
    assert observation in env.observation_space
    assert observation["speed"][:, 0].tolist() == [0, 0, 1]  # though the simulator reuses its arrays
    grey = image[2:, :-4] @ [0.299, 0.587, 0.114]
    expected = grey.reshape(3, 2, 4, 2).mean((1, 3))
    assert observation["image"].shape == (3, 3, 4)
    np.testing.assert_allclose(observation["image"][-1], expected, atol=1)


def test_a_stack_holds_steps_and_not_skipped_frames():
    with opened("arcade:ThreeLives", frame_skip=2, filters={"frame_stack": 3}) as env:
        env.reset(seed=0), env.step(0)
        assert env.step(0)[0].tolist() == [[0], [2], [4]]
        assert env.reset(seed=0)[0].tolist() == [[0], [0], [0]]


def test_a_type_of_ones_own_keeps_its_phase_measurements_and_attributes_behind_wrappers():
    wrappers = [{"type": "arcade:Bonus", "kwargs": {"amount": 2}}, "gymnasium.wrappers:FlattenObservation"]
    with opened("arcade:Camera", wrappers=wrappers, max_episode_steps=2) as env:
        env.phase = coachlite.RunPhase.TEST
        env.reset(seed=0)
        env.set_attribute("age", 40)
        observation, reward, _, truncated, _ = env.step(0)
        assert (observation[-2:].tolist(), reward, truncated) == ([41, 1], 3, False)
        assert (env.measurements, env.age, env.has_time_limit) == ([41], 41, True)
        env.set_attribute("amount", 5)
        assert env.step(0)[1:4] == (6, False, True)


def test_a_wrapper_reaches_the_gymnasium_environment_and_gets_shapes_as_tuples():
    wrappers = [
        "gymnasium.wrappers:AddRenderObservation",
        {"type": "gymnasium.wrappers:ResizeObservation", "kwargs": {"shape": [5, 6]}},
    ]
    with opened("CartPole-v1", wrappers=wrappers, kwargs={"render_mode": "rgb_array"}) as env:
        assert env.reset(seed=0)[0].shape == (5, 6, 3)
        assert env.env.unwrapped.gravity == 9.8 and env.has_time_limit


@pytest.mark.parametrize(
    ("level", "env"),
    [
        ("arcade:Camera", {"filters": IMAGES | LIVES, "max_episode_steps": 9}),
        ("arcade:Camera", {"wrappers": ["gymnasium.wrappers:FlattenObservation"], "frame_skip": 2}),
        ("simulators:WornWithState", {"filters": {"frame_stack": 4}}),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}),
        (
            "simulators:Walk",
            {
                "wrappers": [
                    {"type": "gymnasium.wrappers:StickyAction", "kwargs": {"repeat_action_probability": 0.5}}
                ]
            },
        ),
    ],
)
@pytest.mark.parametrize("before", [20, 21])
def test_filters_and_wrappers_keep_resuming_exact(level, env, before):
    assert_resumes_exactly(level, before=before, **env)


@pytest.mark.parametrize(
    ("level", "env", "message"),
    [
        ("CartPole-v1", {"filters": {"grey": True}}, "need an image"),
        (
            "arcade:Camera",
            {"filters": {"crop": {"top": 4, "bottom": 4}}},
            "leaves nothing of an image 8 high",
        ),
        ("CartPole-v1", {"filters": {"terminal_on_life_loss": True}}, "needs info['lives']"),
        ("CartPole-v1", {"filters": {"gray": True}}, "did you mean 'grey'"),
        ("CartPole-v1", {"filters": {"resize": [84]}}, "env.filters.resize"),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:ClipRewards"]}, "did you mean 'ClipReward'"),
        ("CartPole-v1", {"wrappers": ["arcade:Bonus"]}, "the wrapper arcade:Bonus failed with TypeError"),
        ("CartPole-v1", {"wrappers": ["builtins:str"]}, "must give a Gymnasium environment"),
    ],
)
def test_a_filter_or_wrapper_that_cannot_work_is_refused(level, env, message):
    with pytest.raises(PresetError, match=re.escape(message)):
        coachlite.load_preset({"env": {"level": level, **env}, "agent": {"type": "PPO"}})


@pytest.mark.parametrize(
    ("filters", "expected"),
    [({}, [-7, 0.5]), ({"reward_scale": 0.5, "reward_clip": 1}, [-1, 0.25]), ({"reward_clip": 0}, [0, 0])],
)
def test_rewards_are_scaled_and_then_clipped(filters, expected):
    assert FilterSettings(**filters).learned_rewards(np.array([-7, 0.5])).tolist() == expected


def source_of_one_game(agent, **overrides):
    agent = make_agent(
        brief(agent, "arcade:ThreeLives", env__filters=LIVES, agent__discount=0.5, **overrides)
    )
    parameters = agent.tuning_parameters
    arguments = agent, parameters.learner, parameters.schedule, parameters.compute, RecentSteps()
    source = ReplayLearner(*arguments, None) if parameters.agent.type == "DQN" else RolloutLearner(*arguments)
    with arcade.collecting("arcade:ThreeLives", filters=LIVES) as collector:
        steps, (episode,) = arcade.play(collector, 6)
    assert (episode.episode_return, episode.episode_length) == (21, 6)
    assert steps["observation"].ravel().tolist() == [0, 1, 2, 3, 4, 5]  # the game never began anew
    source.keep(steps | {"action_intrinsic_reward": np.array([[0], [0], [0], [0], [0], [10]])})
    return source


def test_a_lost_life_cuts_n_step_returns_and_intrinsic_rewards_are_not_clipped():
    batch = source_of_one_game("DQN", agent__n_step=3).memory.gather(np.arange(6))
    assert batch["reward"].tolist() == [0.5, 1, 0.5, 1, 5.5, 11]
    assert not batch["discount"].any()


def test_a_lost_life_cuts_a_rollout():
    columns = source_of_one_game("PPO").minibatches().columns
    assert columns["reward"].ravel().tolist() == [0, 1, 0, 1, 0, 11]
    assert columns["discount"].ravel().tolist() == [0.5, 0] * 3
    assert columns["continues"].ravel().tolist() == [1, 0] * 3


def test_reported_returns_are_those_of_the_whole_game():
    train(brief("DQN", "arcade:ThreeLives", env__filters=LIVES))
    reported = {(row["phase"], float(row["episode_return"]), row["episode_length"]) for row in rows("run")}
    assert reported == {(phase, 21, "6") for phase in ("heatup", "train", "test")}


def test_a_policy_filters_what_the_simulator_gives(monkeypatch):
    env = {"level": "arcade:Camera", "filters": IMAGES, "max_episode_steps": 5}
    train(brief("PPO", env=env, schedule__total_steps=16))
    with opened(**env) as filtered, opened("arcade:Camera") as bare:
        monkeypatch.setattr(arcade.Camera, "__init__", None)
        policy, seen = coachlite.load_policy("run"), []
        act, encode = policy.choose, policy.spaces.observations.encode
        monkeypatch.setattr(policy, "choose", lambda *both: seen.append(both[0]) or act(*both))
        for _ in range(2):
            policy.reset()
            expected, raw = filtered.reset(seed=0)[0], bare.reset(seed=0)[0]
            for _ in range(4):
                with pytest.raises(ValueError, match="not finite"):
                    policy.act(raw | {"speed": [np.nan, 0]})
                action = policy.act(raw)
                np.testing.assert_array_equal(seen[-1].observation[0], encode(expected))
                assert policy.act(expected) == action  # as `create_environment` gives it
                expected, raw = filtered.step(action)[0], bare.step(action)[0]
    with pytest.raises(ValueError, match=re.escape("has shape (4, 12, 3), but its space says (8, 12, 3)")):
        policy.act(raw | {"image": raw["image"][:4]})
    with pytest.raises(ValueError, match="not bytes"):
        policy.act(raw | {"image": raw["image"] / 255})


def test_a_policy_names_the_wrappers_that_it_needs(caplog):
    wrapper = "gymnasium.wrappers:TimeAwareObservation"
    train(brief("PPO", "CartPole-v1", env__wrappers=[wrapper], schedule__total_steps=16))
    policy = coachlite.load_policy("run")
    assert wrapper in caplog.text and policy.act(np.zeros(5)) in (0, 1)
    with pytest.raises(ValueError, match=wrapper):
        policy.act(np.zeros(4))


def test_a_wrapper_beside_the_preset_is_found_by_its_name():
    Path("doubled.py").write_text("import arcade\ndef Doubled(env): return arcade.Bonus(env, 1)")
    Path("preset.yaml").write_text(
        "env: {level: CartPole-v1, wrappers: [doubled:Doubled]}\nagent: {type: PPO}"
    )
    env = coachlite.create_environment(coachlite.load_preset("preset.yaml"))
    env.reset(seed=0)
    assert env.step(0)[1] == 2


def test_the_steps_before_the_network_are_listed_in_order():
    wrappers = [{"type": "arcade:Bonus", "kwargs": {"amount": 2}}]
    settings = parameters_of("x", wrappers=wrappers, filters={"frame_stack": 2, "resize": [3, 4]}).env
    assert steps_before_the_network(settings) == [
        "wrapper arcade:Bonus(amount=2)",
        "resize: [3, 4]",
        "frame_stack: 2",
    ]
    assert steps_before_the_network(parameters_of("x", filters=LIVES).env) == []
