"""The practice tasks, and the scale on which they score an agent."""

import json
import statistics

import gymnasium.utils.env_checker
import pytest

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.tasks import SUITE, Inventory, Tickets
from coachlite.experiments.benchmark import Scale

TASKS = list(SUITE)


def play(env, act, seed):
    """The rewards of one episode, played as a program that knows only Gymnasium would play it."""
    (observation, info), rewards, is_over = env.reset(seed=seed), [], False
    while not is_over:
        observation, reward, terminated, truncated, info = env.step(act(observation, info.get("action_mask")))
        rewards.append(float(reward))
        is_over = terminated or truncated
    return rewards


@pytest.mark.filterwarnings("ignore::UserWarning")  # the checker advises against natural units
@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_a_gymnasium_environment_whose_reference_keeps_to_its_spaces(task):
    gymnasium.utils.env_checker.check_env(task(), skip_render_check=True)
    env = task()

    def act(observation, mask):
        action = env.reference_action()
        assert env.observation_space.contains(observation)
        assert env.action_space.contains(action)
        assert mask is None or mask[action]
        return action

    assert play(env, act, seed=1) == play(env, act, seed=1) != play(env, act, seed=2)


@pytest.mark.parametrize("task", TASKS)
def test_the_reference_beats_the_baselines_and_scores_1(task):
    scale = Scale(task, steps=1000)
    assert scale.reference_return > scale.baseline_return
    assert scale.score(lambda _: scale.env.reference_action()) == pytest.approx(1)


def test_the_tasks_have_every_kind_of_action():
    assert {Actions.of(task.action_space).kind for task in TASKS} == {
        "discrete",
        "multi-discrete",
        "continuous",
        "hybrid",
    }


def test_the_best_constant_order_is_near_the_mean_demand():
    assert Actions.of(Inventory.action_space).decode(Scale(Inventory, steps=5000).constant) == pytest.approx(
        1000, abs=60
    )


def test_no_fixed_fare_beats_the_baseline():
    scale = Scale(Tickets, steps=5000)
    fixed = [
        statistics.fmean(sum(play(Tickets(), lambda *_, fare=fare: fare, seed)) for seed in scale.seeds)
        for fare in range(8)
    ]
    assert scale.baseline_return == max(fixed)


@pytest.mark.slow
def test_benchmark_scores_an_agent_on_the_suite(cli):
    sets = ["--set", "schedule={total_steps: 3000, evaluation_episodes: 0}", "--set", "compute.compile=graph"]
    (result,) = json.loads(cli("benchmark", "--suite", "PPO", "courier", "--seeds", "4", "--json", *sets).out)
    assert (result["task"], result["held_out"], result["seeds"]) == ("Courier", False, [4])
    assert 0 < result["median_score"] == result["scores"][0] < 1
    assert result["baseline_return"] < result["reference_return"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--suite AGENT"),
        (["--suite", "PPO", "Tikets"], "did you mean 'Tickets'?"),
        (["--suite", "SAC", "Tickets"], "SAC cannot take"),
        (["--suite", "BC"], "learns from a dataset"),
        (["--suite", "PPO", "--set", "env.level=CartPole-v1"], "the suite sets env.level"),
    ],
)
def test_benchmark_refuses_before_it_trains(cli, arguments, message):
    assert message in cli("benchmark", *arguments, status=2).err
