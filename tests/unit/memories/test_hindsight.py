"""Relabelled goals, and the environments that are bundled to show special parts at work."""

import numpy as np
import pytest
from goal_tasks import Counting, goal_space
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from running import make_agent, tiny, train
from stopping import assert_same_run, brief, environment_only, resume, train_until

import coachlite
from coachlite.environments.factory import EnvFactory
from coachlite.environments.goals import Goals, goal_slices
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.tasks import BitFlip, Chain
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.memories.hindsight import HindsightReplay, HindsightSettings
from coachlite.memories.rollout import RecentSteps

BIT_FLIP = "coachlite.environments.tasks:BitFlip"


def filled(level="goal_tasks:Counting", kwargs=None, *, periods=(7, 1, 9, 4), capacity=23, **settings):
    """Two environments, a table that has wrapped around, and episodes under way. Rewards are doubled."""
    parameters = environment_only(
        level, kwargs=kwargs or {}, num_envs=2, index_kwarg=None if level == BIT_FLIP else "index"
    )
    environments = LocalCopies(EnvFactory.of(parameters), range(2))
    memory = HindsightReplay(
        HindsightSettings(type="Hindsight", capacity=capacity, **settings),
        environments=environments,
        spaces=parameters.spaces,
        num_envs=2,
        discount=0.5,
        n_step=1,
        total_steps=100,
        rewards=lambda reward, intrinsic: 2 * reward + intrinsic,
    )
    collector, recent, rng = (
        Collector(SeededCopies(environments, parameters.env, 0)),
        RecentSteps(),
        np.random.default_rng(0),
    )
    collector.set_attribute("phase", "train")
    for period in periods:
        for _ in range(period):
            choice = rng.integers(2, size=2), {"action_intrinsic_reward": np.full(2, 0.25)}
            recent.add(collector.step(lambda inputs, choice=choice: choice)[0])
        memory.add(recent.take())
    return memory


def sampled(memory):
    """The batch, with what each transition achieved and the goal that it was given."""
    columns = memory.sample((40, 100), np.random.default_rng(0)).columns
    batch = {name: column.reshape(4000, *column.shape[2:]) for name, column in columns.items()}
    achieved, goal = (batch["next_observation"][:, part] for part in (memory.achieved, memory.desired))
    assert_array_equal(batch["observation"][:, memory.desired], goal)
    return batch, achieved, goal


@pytest.mark.parametrize("strategy", ["future", "final"])
@pytest.mark.parametrize("layout", [{}, {"capacity": 100}, {"periods": (1, 21)}, {"capacity": 3}])
def test_goals_come_from_later_in_the_same_episode(strategy, layout):
    memory = filled(strategy=strategy, relabel_probability=1, **layout)
    _, achieved, goal = sampled(memory)
    rows = np.arange(memory.table.first, memory.table.stop)
    stored = list(map(tuple, memory.table.read("next_observation", rows)[:, memory.achieved].tolist()))
    expected = set()
    for step in stored:
        later = [other for other in stored if other[:2] == step[:2] and other[2] >= step[2]]
        expected |= {(step, other) for other in (later if strategy == "future" else later[-1:])}
    assert set(zip(map(tuple, achieved.tolist()), map(tuple, goal.tolist()), strict=True)) == expected


@pytest.mark.parametrize("probability", [0, 0.8])
def test_a_share_is_relabelled_and_rewarded_anew_while_the_table_stays(probability):
    memory = filled(relabel_probability=probability)
    before = {name: column.copy() for name, column in memory.table.columns.items()}
    batch, achieved, goal = sampled(memory)
    assert (goal[:, 0] != -1).mean() == pytest.approx(probability, abs=0.02)
    assert_array_equal(batch["reward"], np.where((achieved == goal).all(-1), 0.25, -1.75))
    assert_array_equal(batch["discount"], 0.5)  # time limits alone, and no compute_terminated
    for name, column in before.items():
        assert_array_equal(memory.table.columns[name], column)


@pytest.mark.parametrize("ends_at_goal", [False, True])
def test_an_ending_that_no_goal_explains_stays(ends_at_goal):
    level = "goal_tasks:CountingToAnEnd" if ends_at_goal else "goal_tasks:Counting"
    batch, achieved, goal = sampled(filled(level, {"falls": True}))
    fell, reached = achieved[:, 2] == 3 + 2 * achieved[:, 0], (achieved == goal).all(-1)
    assert fell.any() and (reached & ~fell).any()
    assert_array_equal(batch["discount"] == 0, fell | (reached & ends_at_goal))


def test_bit_flip_ends_exactly_where_the_sampled_goal_is_reached():
    batch, achieved, goal = sampled(filled(BIT_FLIP, {"bits": 2}))
    reached = (achieved == goal).all(-1)
    assert 0 < reached.mean() < 1
    assert_array_equal(batch["discount"], 0.5 * ~reached)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 2)),
        spaces.Box(0, 255, (2, 3), np.uint8),
        spaces.MultiBinary(3),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 5], start=[1, -2]),
    ],
)
@pytest.mark.parametrize("takes_batches", [False, True])
def test_the_environment_is_asked_in_its_own_terms(space, takes_batches):
    def compute_reward(achieved_goal, desired_goal, info):
        if np.ndim(achieved_goal) > len(space.shape):
            assert takes_batches
            return [compute_reward(*pair, {}) for pair in zip(achieved_goal, desired_goal, strict=True)]
        assert space.contains(achieved_goal)
        return np.sum(achieved_goal) - 2.0 * np.sum(desired_goal)

    env = Counting()
    env.observation_space, env.compute_reward = goal_space(space), compute_reward
    env.observation_space.seed(0)
    raw, observations = (
        [env.observation_space.sample() for _ in range(3)],
        Observations.of(env.observation_space),
    )
    flat = np.array([observations.encode(observation) for observation in raw])
    reward, _ = Goals(env, observations).judge(*(flat[:, part] for part in goal_slices(observations)))
    assert_allclose(
        reward, [compute_reward(o["achieved_goal"], o["desired_goal"], {}) for o in raw], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("agent", "level", "overrides", "reason"),
    [
        ("DQN", "CartPole-v1", {}, "memory.type: .*Dict with an array each under achieved_goal"),
        ("DQN", "goal_tasks:NoReward", {}, "has no compute_reward"),
        ("DQN", "goal_tasks:UnlikeGoals", {}, "must have one shape"),
        ("DQN", "goal_tasks:RewardFromInfo", {}, "(?s)two goals alone.*KeyError: 'effort'"),
        ("DQN", "goal_tasks:NotANumber", {}, "compute_reward gave nan"),
        ("DQN", BIT_FLIP, {"agent__n_step": 3}, "agent.n_step: .*must be 1"),
        ("DQN", BIT_FLIP, {"env__frame_skip": 2}, "env.frame_skip: .*must be 1"),
        ("NEC", BIT_FLIP, {"agent__n_step": 1}, "NEC learns from the returns"),
        ("DFP", BIT_FLIP, {}, "DFP learns from the returns"),
    ],
)
def test_refusals(agent, level, overrides, reason):
    with pytest.raises(coachlite.PresetError, match=reason):
        coachlite.load_preset(tiny(agent, level, memory__type="Hindsight", **overrides))


def test_a_reward_that_compute_reward_does_not_give_stops_the_run():
    with pytest.raises(
        coachlite.PresetError, match="Step 1 gave the reward -100, but compute_reward gives -1 "
    ):
        filled("goal_tasks:ScaledInStep")


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_check_of_rewards_is_free_of_units(unit):
    assert filled("goal_tasks:InOtherUnits", {"unit": unit, "excess": 1.0001}).table.stop == 42
    with pytest.raises(coachlite.PresetError, match=r"memory\.check_rewards"):
        filled("goal_tasks:InOtherUnits", {"unit": unit, "excess": 1.01})


def test_the_check_of_rewards_can_be_turned_off():
    assert filled("goal_tasks:ScaledInStep", check_rewards=False).table.stop == 42


def test_goals_reached_in_hindsight_end_episodes_where_real_ones_do():
    batch, achieved, goal = sampled(filled("goal_tasks:EndsUnannounced"))
    assert_array_equal(batch["discount"], np.where((achieved == goal).all(-1), 0, 0.5))


def test_a_resumed_run_remembers_that_success_ends_episodes():
    preset = brief("DQN", "goal_tasks:EndsUnannounced", memory__type="Hindsight", agent__train_every=1)
    train(preset, "whole")
    train_until(57, preset, "cut")  # the next two steps reach no goal
    resume("cut")
    assert_same_run("whole", "cut")


@pytest.mark.parametrize(("level", "kwargs"), [("StaysAtItsGoal", {}), ("Counting", {"falls": True})])
def test_goals_reached_in_hindsight_end_no_episode_where_real_ones_do_not(level, kwargs):
    batch, achieved, goal = sampled(filled(f"goal_tasks:{level}", kwargs))
    reached_early = (achieved == goal).all(-1) & (achieved[:, 2] < 3)
    assert set(batch["discount"][reached_early]) == {0.5}


def test_normalisation_covers_the_goals_of_hindsight():
    preset = brief("DQN", "goal_tasks:Counting", memory__type="Hindsight", env__normalize_observation=True)
    agent = make_agent(preset | {"schedule.total_steps": 24}, run_dir="run")
    agent.improve()
    # The last entry of the real goal is always -1, and that of an achieved one 1, 2 or 3.
    last = goal_slices(agent.spaces.observations)[1].stop - 1
    assert_allclose(
        [agent.normalizer.mean[last], agent.normalizer.variance[last]], [0.5, np.var([-1, -1, -1, 1, 2, 3])]
    )


def test_resumes_exactly_and_a_worker_changes_nothing():
    memory = {"type": "Hindsight", "capacity": 31}
    preset = brief("DQN", BIT_FLIP, env__kwargs={"bits": 4}, env__num_envs=2, memory=memory)
    train(preset, "whole")
    train_until(58, preset, "cut")
    resume("cut", env__num_workers=1)
    assert_same_run("whole", "cut")


@pytest.mark.parametrize("env", [BitFlip(4), Chain(5)])
def test_bundled_environments_keep_to_gymnasiums_interface(env):
    check_env(env, skip_render_check=True)


def test_bit_flip_costs_one_for_each_flip_that_falls_short():
    env = BitFlip(15)
    observation, _ = env.reset(seed=0)
    wrong = np.flatnonzero(observation["achieved_goal"] != observation["desired_goal"])
    results = [env.step(bit)[1:4] for bit in wrong]
    assert results == [(-1, False, False)] * (len(wrong) - 1) + [(0, True, False)]
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(15)] == [False] * 14 + [True]


def test_the_chain_pays_ten_at_best_and_nothing_to_one_action_repeated():
    def play(choose):
        env = Chain(20)
        state, total, truncated = env.reset()[0], 0, False
        while not truncated:
            state, reward, _, truncated, _ = env.step(choose(state))
            total += reward
        return total

    onwards = Chain(20).onwards
    assert play(lambda state: onwards[state]) == 10
    assert play(lambda state: 1 - onwards[state]) == pytest.approx(0.027)
    assert max(play(lambda state: 0), play(lambda state: 1)) < 0.03
    assert Chain(20, layout=1).onwards != onwards


@pytest.mark.parametrize("make", [lambda: BitFlip(0), lambda: BitFlip(1.5), lambda: Chain(2)])
def test_senseless_sizes_are_refused(make):
    with pytest.raises(ValueError, match="must be a whole number"):
        make()
