"""An episode that ends is played to its end. A score that was cut is marked, and decides nothing."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from fake_jobs import jobs_by, save, scripted
from gymnasium import spaces
from judged import steady
from made_runs import make_run
from running import rows, train
from stopping import brief

import coachlite
from coachlite.evaluation import evaluator
from coachlite.experiments.results.groups import find_groups
from coachlite.experiments.results.plot import draw
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation

BUILDING = f"{__name__}:Building"


class Building(gymnasium.Env):
    """Each step costs 1. It declares no time limit, and with no `length` it never ends."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.weather = 0, self.np_random.random(1, np.float32)
        return self.weather, {}

    def step(self, action):
        self.time += 1
        return self.weather, -1.0, False, self.time == self.length, {}


@pytest.fixture
def low_caps(monkeypatch):
    monkeypatch.setattr(evaluator, "LONGEST_EPISODE", 50)
    monkeypatch.setattr(evaluator, "SHORT_CAP", 5)


def test_a_year_of_quarter_hours_is_played_to_its_end():
    evaluation = steady(BUILDING, kwargs={"length": 35_040}).evaluate(1)
    assert (evaluation.mean_return, evaluation.cut_episodes) == (-35_040, 0)


def test_endless_episodes_are_scored_on_one_length_and_there_is_no_interval(low_caps, caplog):
    evaluation = steady(BUILDING).evaluate(3, baselines="random")
    (random,) = evaluation.baselines
    assert evaluation.returns == random.returns == [-5, -5, -5]
    assert (evaluation.cut_episodes, random.cut_episodes, random.low, evaluation.score) == (3, 3, None, None)
    assert "3 of 3 cut off" in str(evaluation) and "had not ended after 50 steps" in caplog.text


def test_an_episode_that_ends_just_at_the_cap_is_whole(low_caps):
    assert steady(BUILDING, kwargs={"length": 50}).evaluate(2).score == -50


def test_a_limit_that_the_time_sets_cuts_even_an_episode_with_a_time_limit():
    run = steady(BUILDING, max_episode_steps=20)
    with evaluator.Evaluator(run.tuning_parameters, run) as playing:
        playing.step_limit = 8
        evaluation = playing.evaluate(2, seed=0)
    assert (evaluation.returns, evaluation.cut_episodes) == ([-8, -8], 2)


def test_an_endless_run_trains_on_and_its_scores_are_marked_everywhere(low_caps, cli):
    schedule = {"total_steps": 32, "evaluate_every": 16, "evaluation_episodes": 2, "stop_at_return": -99}
    summary = train(brief("PPO", BUILDING, **{f"schedule__{key}": value for key, value in schedule.items()}))
    assert (summary.stop_reason, summary.best_evaluation) == ("total_steps", None)
    logged = [(row["phase"], row["episode_length"]) for row in rows("run")]
    assert logged == [("test_cut", length) for length in ("5", "5", "5", "5")]
    assert json.loads(Path("run/summary.json").read_text())["last_evaluation"]["cut_episodes"] == 2
    assert coachlite.load_policy("run").act(np.zeros(1)).shape == (1,)
    with pytest.raises(coachlite.PresetError, match="every evaluation was cut off"):
        coachlite.load_policy("run", "best")
    (group,) = json.loads(cli("compare", "run", "--score", "-99", "--json").out)["groups"]
    assert (group["iqm"], group["reached"], group["runs"][0]["cut_episodes"]) == (None, 0, 2)
    assert "2 of its episodes cut off" in cli("compare", "run").out
    (panel,) = draw(find_groups(["run"]), ["test/episode_return"], "step", 0).axes
    assert "cut off" in panel.get_ylabel()


def cutting(is_cut, training_episodes=1):
    """Jobs whose return is their discount. Some report it as cut."""

    def events(job):
        *earlier, ended = scripted(lambda parameters: [parameters.agent.discount])(job)
        if is_cut(job.load()):
            summary = (folder := RunFolder(job.run_dir)).read_summary()
            summary.last_evaluation = dataclasses.replace(summary.last_evaluation, cut_episodes=1)
            summary.episodes = training_episodes
            folder.write_summary(summary)
        yield from (*earlier, ended)

    return events


def test_a_cut_trial_does_not_win(cli):
    search = {"agent.discount": {"choices": [0.5, 0.9]}}
    preset = save(brief("PPO", "CartPole-v1", search=search, agent__discount=0.9))
    with jobs_by(cutting(lambda parameters: parameters.agent.discount == 0.9)):
        said = cli("tune", preset, "--trials", 6, "--confirm", 1, "--run-dir", "study", "--json")
    result = json.loads(said.out)
    assert result["best_values"] == {"agent.discount": 0.5} and "cut off" in result["trials"][0]["error"]


def test_a_cut_trial_that_a_stored_study_scored_does_not_win(cli):
    search = {"agent.discount": {"choices": [0.5, 0.9]}}
    preset = save(brief("PPO", "CartPole-v1", search=search, agent__discount=0.9))
    with jobs_by(cutting(lambda parameters: False)):
        said = cli("tune", preset, "--trials", 2, "--confirm", 1, "--run-dir", "study", "--json")
        assert json.loads(said.out)["best_trial"] == 0
        summary = (folder := RunFolder(Path("study/trials/trial-0").absolute())).read_summary()
        summary.last_evaluation = dataclasses.replace(summary.last_evaluation, cut_episodes=1)
        folder.write_summary(summary)
        result = json.loads(cli("tune", "--resume", "--run-dir", "study", "--json").out)
    assert result["best_trial"] == 1 and "cut off" in result["trials"][0]["error"]


def test_a_study_of_an_endless_task_stops_after_five_trials(cli):
    preset = save(brief("PPO", "CartPole-v1", search={"agent.discount": {"low": 0.5, "high": 0.99}}))
    with jobs_by(cutting(lambda parameters: True, training_episodes=0)) as started:
        said = cli("tune", preset, "--trials", 20, "--run-dir", "study", status=1)
    assert len(started) == 5 and "Set env.max_episode_steps, and start a new study" in said.err


def test_a_cut_seed_meets_no_expectation(cli):
    preset = save(brief("PPO", "CartPole-v1", expect__min_return=0, agent__discount=0.5))
    with jobs_by(cutting(lambda parameters: parameters.seed == 1)):
        said = cli("benchmark", preset, "--seeds", "0,1", status=1)
    assert "| 0.50, cut |" in said.out and "| short |" in said.out


@pytest.mark.parametrize(
    ("training", "env", "cut"),
    [("", {}, 1), ("9,1,train,-5,10000\n", {}, 0), ("", {"max_episode_steps": 10_000}, 0)],
)
def test_a_score_that_an_earlier_release_cut_is_marked(cli, training, env, cut):
    folder = make_run("run", env=env, schedule={"evaluation_step_limit": 10_000})
    with Path("run/metrics.csv").open("a") as file:
        file.write(f"{training}100,1,test,-1240,10000\n100,1,test,-2,20\n")
    stored = dataclasses.asdict(Evaluation(2, -621, 619, 5010, [-1240, -2], 100))
    del stored["cut_episodes"], stored["distinct_episodes"], stored["in_sample"]
    Path("run/summary.json").write_text(json.dumps({"status": "finished", "last_evaluation": stored}))
    assert folder.read_summary().last_evaluation.cut_episodes == cut
    (group,) = json.loads(cli("compare", "run", "--score", "-700", "--json").out)["groups"]
    assert (group["iqm"], group["reached"]) == ((None, 0) if cut else (-621, 1))
