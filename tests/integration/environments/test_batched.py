"""Gymnasium's vector environments, in each of their autoreset modes."""

import contextlib
import os
import re
import signal
from unittest import mock

import gymnasium
import numpy as np
import pytest
import vectors
from running import make_agent, rows, tiny, train
from stopping import assert_same_run, brief, environment_only, resume, stored_summary, train_until
from vectors import MODES, POISON, Countdown

import coachlite
from coachlite.environments.factory import EnvFactory
from coachlite.environments.tasks import BatchedInventory, Inventory
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.learning.rnd import RND
from coachlite.learning.updater import Updater


def collected(level, steps, num_envs=3, **env):
    """The transitions without the steps that only reset, and the episodes."""
    parameters = environment_only(f"vectors:{level}", batched=True, num_envs=num_envs, **env)
    actions, rng = parameters.spaces.actions, np.random.default_rng(0)
    with contextlib.closing(GymVector(EnvFactory.of(parameters), num_envs)) as environments:
        collector = Collector(environments)
        collector.set_attribute("phase", "train")
        taken = [
            collector.step(lambda seen: (actions.random(rng, num_envs, seen.action_mask), {}))
            for _ in range(steps)
        ]
    columns = {name: np.concatenate([step[name] for step, _ in taken]) for name in taken[0][0]}
    is_real = ~columns.pop("autoreset", np.zeros(steps * num_envs, bool))
    episodes = [episode for _, ended in taken for episode in ended or ()]
    return {name: column[is_real] for name, column in columns.items()}, episodes


def batched(agent="DQN", level="SavedCountdown", mode="NextStep", **overrides):
    settings = {"env__num_envs": 4, "env__kwargs": {"mode": mode}, "imports": ["vectors"]}
    return brief(agent, f"vectors:{level}", **settings | overrides)


@pytest.mark.parametrize("masks", [None, "info", "method"])
@pytest.mark.parametrize("mode", MODES)
def test_every_transition_is_real_and_ends_in_the_true_last_observation(mode, masks):
    steps, episodes = collected("Countdown", 20, kwargs={"mode": mode, "masks": masks}, info_keys=["steps"])
    (copy, _, before, _), after = steps["observation"].T, steps["next_observation"][:, 2]
    assert np.all((steps["next_observation"] - steps["observation"])[:, :3] == [0, 0, 1])
    assert np.all(steps["reward"] == 1)
    assert np.array_equal(steps["episode_start"], before == 0)
    assert np.array_equal(steps["terminated"], (after == copy + 2) & (copy != 1))
    assert np.array_equal(steps["truncated"], (after == copy + 2) & (copy == 1))
    assert len(episodes) == (16 if mode == "NextStep" else 21)
    for episode in episodes:
        assert (
            episode.episode_return == episode.episode_length == episode.info["steps"] == episode.env_index + 2
        )
    if masks:
        assert np.array_equal(steps["action_mask"].argmin(1), before % 3)
    if masks == "info":
        assert np.array_equal(steps["next_action_mask"].argmin(1), after % 3)


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_own_vector_is_encoded_as_its_single_environments_are(mode):
    steps, episodes = collected("shelves", 7, num_envs=2, kwargs={"mode": mode})
    encode, shelf = environment_only("vectors:Shelf").spaces.observations.encode, vectors.Shelf()
    seen = [shelf.reset()[0], *(shelf.step([1 - time % 2, 0])[0] for time in range(3))]
    for prefix, expected in [("", seen[:3]), ("next_", seen[1:])]:
        assert np.array_equal(steps[f"{prefix}observation"][:12:2], [encode(each) for each in expected] * 2)
        assert np.array_equal(steps[f"{prefix}action_mask"][:6:2], [each["action_mask"] for each in expected])
    assert [episode.info for episode in episodes] == [{"is_success": 1}] * 4


@pytest.mark.parametrize(
    ("agent", "overrides"),
    [
        ("DQN", {"agent__n_step": 3}),
        ("DQN", {"memory__type": "Prioritized"}),
        ("PPO", {"agent__rollout_steps_per_env": 8, "agent__batch_size": 8}),
        ("PPO", {"agent__rollout_steps_per_env": 8, "network__recurrent": True}),
    ],
)
def test_a_step_that_only_resets_is_never_learned_from(agent, overrides):
    learn, seen = Updater.learn, []

    def noting(learner, minibatches, *steps):
        flat = {name: column.reshape(-1, *column.shape[2:]) for name, column in minibatches.columns.items()}
        used = (
            np.arange(len(flat["weight"])) if minibatches.positions is None else minibatches.positions.ravel()
        )
        assert "network__recurrent" in overrides or flat["weight"][used].all()
        used = used[flat["weight"][used] > 0]
        seen.append(np.column_stack([flat["observation"][used], flat["reward"][used]]))
        return learn(learner, minibatches, *steps)

    with mock.patch.object(Updater, "learn", noting):
        train(batched(agent, **overrides))
    copy, _, step, _, reward = np.concatenate(seen).T
    assert len(step) > 40 and np.all(step < copy + 2)
    assert reward.min() > 100 / POISON  # which in the rewards' scale would have made them vanish


def test_distillation_neither_counts_nor_rewards_a_step_that_only_resets():
    bonus, seen = RND.bonus, []

    def noting(rnd, observations, *rest):
        seen.append((rnd, observations[..., 2], bonus(rnd, observations, *rest)))
        return seen[-1][2]

    with mock.patch.object(RND, "bonus", noting):
        train(batched(exploration__distillation={"weight": 1}, schedule__total_steps=240))
    rnd, *columns = zip(*seen, strict=True)
    steps, bonuses = (np.concatenate(column) for column in columns)
    assert rnd[0].moments.count == np.count_nonzero(steps) < steps.size
    assert bonuses[steps > 0].any() and not bonuses[steps == 0].any()


class Measured(Countdown):
    def _observe(self):
        observations, info = super()._observe()
        return observations, info | {"measurements": self.steps[:, None].copy()}


def test_the_statistics_of_measurements_leave_out_a_step_that_only_resets():
    schedule = {"schedule__total_steps": 48, "schedule__heatup_steps": 40, "compute__compile": "eager"}
    agent = make_agent(tiny("DFP", Measured, **schedule), run_dir="run")
    agent.improve()
    # The one copy repeats 0 to 1, 1 to 2, and a reset. With both ends of each real step, that is 0, 1, 1, 2.
    assert (agent.moments.count, *agent.moments.mean) == pytest.approx((2 * 32, 1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_with_its_own_state_it_resumes_exactly(agent, mode):
    preset = batched(agent, mode=mode, schedule__evaluate_every=40)
    train(preset, "whole")
    for step in (12, 56):
        train_until(step, preset)
    assert resume().exact_resume
    assert_same_run("whole", "run")


def test_without_its_own_state_it_says_so_and_begins_new_episodes(caplog):
    train_until(44, batched(level="Countdown"))
    assert resume().steps == 96 and not stored_summary()["exact_resume"]
    assert "the batched environment has no get_state" in caplog.text
    assert all(row["episode_return"] == row["episode_length"] in "2345" for row in rows("run"))


@pytest.mark.parametrize("mode", MODES)
def test_it_is_evaluated_in_a_new_one_on_the_first_episode_of_each_copy(mode, monkeypatch):
    monkeypatch.setattr(Countdown, "made", [])
    preset = batched(mode=mode, schedule__evaluation_episodes=6)
    summary = train(preset | {"env.kwargs": {"mode": mode, "masks": "info"}})
    assert summary.last_evaluation.returns == [2, 3, 4, 5, 6, 7]
    assert [count for count in Countdown.made if count > 1] == [4, 6]


def test_a_callback_reaches_its_attributes():
    class Raise:
        def on_episode_end(self, run, episode):
            run.set_attribute("bonus", 1.0)

    train(batched(callbacks=[Raise()]))
    *_, trained, evaluated = rows("run")
    assert (
        float(trained["episode_return"]) / int(trained["episode_length"]),
        evaluated["episode_return"],
    ) == (2, "2")


def test_a_time_limit_ends_episodes_where_coachlite_resets_them():
    _, episodes = collected("Countdown", 6, kwargs={"mode": "Disabled"}, max_episode_steps=3)
    assert sorted(episode.episode_length for episode in episodes) == [2] * 3 + [3] * 4


def test_an_id_is_made_through_its_vector_entry_point_and_an_instance_is_left_open():
    sections = {"schedule": {"total_steps": 64, "evaluation_episodes": 5}, "compute": {"compile": "eager"}}
    agent = {"type": "PPO", "rollout_steps_per_env": 16, "epochs": 1}
    env = {"level": "CartPole-v1", "batched": True, "num_envs": 4, "max_episode_steps": 5}
    assert coachlite.train(env, agent, **sections).last_evaluation.returns == [5] * 5
    instance = gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=6)
    assert coachlite.train(instance, agent, **sections).last_evaluation.returns == [6] * 5
    assert not instance.closed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"kwargs": {"mode": "SameStep", "fault": "no final"}}, "gives no info['final_obs']"),
        ({"kwargs": {"fault": "undeclared"}}, "its autoreset mode is NEXT_STEP"),
        ({"kwargs": {"mode": "SameStep", "fault": "overwrites"}}, "holds the next episode's first"),
        ({"kwargs": {"mode": "Disabled", "fault": "resets all"}}, "not in options['reset_mask']"),
        ({"kwargs": {"fault": "nan"}}, "the reward of copy 0 is nan"),
        ({"kwargs": {"fault": "one reward"}}, "rewards has shape (), but there are 4 copies"),
        ({"max_episode_steps": 3}, "cannot end the episodes"),
        ({"num_workers": 2}, "cannot have this num_workers"),
        ({"batched": False}, "set env.batched to true"),
        ({"level": "vectors:Shelf", "batched": True, "kwargs": {}}, "is a single environment"),
        ({"level": lambda mode=None: None, "batched": True}, "must take the argument num_envs"),
        ({"level": "Pendulum-v1", "batched": True, "kwargs": {}}, "has no vector entry point"),
        (
            {"level": "vectors:shelves", "kwargs": {"num_envs": 2, "mode": "NextStep"}},
            "Set env.batched to true",
        ),
        ({"wrappers": ["gymnasium.wrappers:ClipAction"]}, "takes vector wrappers"),
    ],
)
def test_what_would_spoil_learning_is_named(env, message):
    with pytest.raises((coachlite.PresetError, coachlite.RunError), match=re.escape(message)):
        train(batched() | {f"env.{key}": value for key, value in env.items()})


@pytest.mark.parametrize("agent", ["DQN", "PQN", "NStepQ", "PPO"])
def test_an_unknown_last_mask_is_refused_only_where_the_agent_bootstraps_from_it(agent, caplog):
    def play(**kwargs):
        parameters = coachlite.load_preset(tiny(agent, "vectors:Countdown", env__kwargs=kwargs))
        with contextlib.closing(GymVector(EnvFactory.of(parameters), 2)) as vector:
            return [vector.step(vector.observe().action_mask.argmax(1)) for _ in range(3)][-1].action_mask[1]

    assert play(mode="SameStep", masks="info").tolist() == [False, True, True]
    assert play(mode="Disabled", masks="method").tolist() == [False, True, True]
    refusal = pytest.raises(coachlite.PresetError, match="last action mask is unknown")
    with contextlib.nullcontext() if agent == "PPO" else refusal:
        play(mode="SameStep", masks="method")
    assert not caplog.messages


def test_its_own_processes_do_not_hear_ctrl_c():
    parameters = environment_only("vectors:in_processes", batched=True)
    with contextlib.closing(GymVector(EnvFactory.of(parameters), 1)) as environments:
        environments.observe()
        os.kill(environments.env.processes[0].pid, signal.SIGINT)
        assert [environments.step(np.array([0])).reward[0] for _ in range(3)] == [1, 1, 1]


def test_both_forms_of_the_inventory_task_are_the_same_task():
    single, vector = Inventory(), BatchedInventory(1)
    assert np.array_equal(single.reset(seed=3)[0], vector.reset(seed=3)[0][0])
    for _ in range(Inventory.DAYS):
        action = single.reference_action()
        observation, reward, _, truncated, _ = single.step(action)
        observations, rewards, _, all_truncated, info = vector.step(action[None])
        assert np.array_equal(observation, info.get("final_obs", observations)[0])
        assert (reward, truncated) == (rewards[0], all_truncated[0])
