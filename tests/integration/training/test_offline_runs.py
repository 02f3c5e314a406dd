"""Runs with a `dataset`: with no simulator, beside one, and as the start of an online agent's replay."""

import json
import re
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from running import TESTS, make_agent, random_log, rows, same_weights, tiny, train
from stopping import assert_same_run, resume

import coachlite
from coachlite.config.yaml_files import to_yaml
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.results import HeldOut
from coachlite.training import evaluations
from coachlite.training.learner import ReplayLearner
from coachlite.training.trainer import Trainer


def without_env(agent="BC", level="CartPole-v1", **overrides):
    preset = tiny(agent, level, **overrides)
    return {key: value for key, value in preset.items() if key.partition(".")[0] != "env"}


def after_each_call(action):
    learn = Trainer.learn

    def learn_then_act(trainer):
        learn(trainer)
        action(trainer.agent.step)

    return mock.patch.object(Trainer, "learn", learn_then_act)


@pytest.mark.slow
def test_weights_do_not_depend_on_when_it_logs_judges_saves_or_stops():
    preset = without_env(
        "TD3BC",
        "Pendulum-v1",
        env__max_episode_steps=20,
        agent__learning_rate={"from": 1e-2, "to": 0},
        network__critic_dropout=0.1,
    )
    ends = []
    with after_each_call(ends.append):
        summary = train(preset, "plain")
    assert (ends, summary.updates) == ([100, 200, 256], 256)

    busy = preset | {"schedule.log_every": 7, "schedule.evaluate_every": 90, "schedule.checkpoint_every": 130}
    stop = after_each_call(lambda step: step == 147 and signal.raise_signal(signal.SIGTERM))
    with stop, pytest.raises(coachlite.TrainingInterrupted) as raised:
        train(busy, "busy")
    assert raised.value.summary.steps == 147
    assert resume("busy").last_held_out == summary.last_held_out
    assert same_weights("plain", "busy")
    logged = rows("busy", "signals.csv")
    assert [int(row["step"]) for row in logged if row["name"] == "q"] == [*range(7, 256, 7), 256]
    assert [int(row["step"]) for row in logged if row["name"] == "held_out/td_error"] == [90, 180, 256]


def test_held_out_episodes_are_judged_and_not_learned_from():
    """Each episode has an observation of its own, and the held-out ones alone take action 1."""

    def write(held):
        lines = [f"{episode},{episode},{int(episode in held)},0,1" for episode in range(20)]
        Path("log.csv").write_text("\n".join(["episode,obs_0,action,reward,terminated", *lines]))

    dataset = {"path": "log.csv", "held_out": 0.25, "action_low": 0, "action_high": 1}
    preset = without_env(dataset=dataset, agent__learning_rate=0.1) | {"dataset": dataset}
    write([])
    held = coachlite.load_preset(preset).data.split(0.25)[1].steps["observation"].ravel().tolist()
    write(held)
    agent = make_agent(preset, run_dir="run")
    assert agent.improve().last_held_out == HeldOut(5, {"action_error": 1.0}, 256)
    assert agent.normalizer.mean == pytest.approx((sum(range(20)) - sum(held)) / 15)
    with pytest.raises(coachlite.PresetError, match="no simulator to play in"):
        agent.evaluate(1)


@pytest.mark.parametrize(("agent", "best"), [("BC", 128), ("BCQ", 256)])
def test_the_best_clone_is_nearest_to_held_out_actions_and_any_other_agent_the_newest(agent, best):
    def judge(agent, source):
        return HeldOut(1, {"action_error": {64: 0.5, 128: 0.1, 192: 0.3, 256: 0.2}[agent.step]}, agent.step)

    preset = without_env(agent, schedule__evaluate_every=64, schedule__total_steps=192)
    with mock.patch.object(evaluations, "judge", judge):
        train(preset)
        assert resume(schedule__total_steps=256).best_held_out.step == best
    assert Checkpoints(Path("run")).load_policy("best")["step"] == best


def test_a_run_without_a_simulator_from_the_command_line(cli):
    preset = without_env(search={"agent.batch_size": {"choices": [8, 16]}})
    preset["schedule"]["checkpoint_every"] = 100
    Path("data").mkdir()
    log = Path(preset["dataset"]["path"]).rename("data/log.csv")
    Path("data/preset.yaml").write_text(to_yaml(preset | {"dataset": {"path": "log.csv"}}))
    checked = json.loads(cli("check", "data/preset.yaml", "--json").out)
    assert checked["dataset"]["path"] == str(log.resolve()) and "env" not in checked
    trained = cli("train", "data/preset.yaml", "--run-dir", "run", "--profile")
    assert "Held-out episodes: action_error" in trained.out

    assert "no simulator to play in" in cli("evaluate", "run", status=2).err
    assert "no simulator to play in" in cli("collect", "run", "--episodes=1", "-o", "more", status=2).err
    assert "mean return" in cli("evaluate", "run", "--set=env.level=CartPole-v1", "--episodes=1").out
    assert "no env to evaluate in" in cli("benchmark", "data/preset.yaml", status=2).err
    assert (
        "no env to evaluate in" in cli("tune", "data/preset.yaml", "--trials=1", "--run-dir=t", status=2).err
    )
    assert "has no return" in "".join(vars(cli("compare", "run")).values())
    cli("plot", "run", "-o", "curve.svg")
    assert Path("curve.svg").exists()

    shutil.copytree("run", "cut")
    shutil.rmtree("cut/checkpoints/step-000000256")
    original = log.read_text()
    log.write_text(original.replace(",1.0,0\n", ",2.0,0\n", 1))
    assert "The data has changed" in cli("train", "--resume", "--run-dir=cut", status=2).err
    log.unlink()
    assert coachlite.load_policy("run", "best").act(np.zeros(4)) in (0, 1)
    Path("moved.csv").write_text(original)
    cli("train", "--resume", "--run-dir=cut", "--set=dataset.path=moved.csv")
    assert_same_run("run", "cut")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": None}, r"dataset.path: BC learns from recorded episodes"),
        ({"dataset": None, "env": None}, r"^[^\n]*dataset.path: BC learns from recorded episodes[^\n]*$"),
        ({"dataset.path": "absent.csv", "env": None}, r"^[^\n]*There is no dataset absent.csv[^\n]*$"),
        ({"env.level": "Acrobot-v1"}, r"dataset.path: .*log-0.csv"),
        ({"memory": {"capacity": 10}}, r"memory: BC learns from the dataset alone"),
        ({"schedule.heatup_steps": 5}, r"heatup_steps: BC never acts"),
        ({"env": None, "schedule.evaluate_every": 9, "schedule.stop_at_return": 1}, r"no return to stop at"),
        (
            {"env": None, "agent.type": "IQL"},
            r"this dataset's discrete actions. Agents that can: BC, BCQ, CQL",
        ),
        ({"agent.type": "PPO"}, r"dataset: PPO keeps no replay .* BC, BCQ"),
        ({"agent.type": "DQN", "env": None}, r"env: DQN learns by acting"),
        ({"agent.type": "DQN", "memory.capacity": 50}, r"capacity: the dataset's \d+ transitions do not fit"),
        ({"agent.type": "CQL", "network.critic_dropout": 0.1}, r"CQL has no separate critics"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny("BC"), overrides=changes)


def test_images_are_learned_from_as_bytes():
    preset = tiny("BC", "probes:Spaced", env__kwargs={"observations": "image"}, network__torso="impala")
    agent = make_agent(preset | {"schedule.total_steps": 2}, run_dir="run")
    assert agent.tuning_parameters.data.steps["observation"].dtype == np.uint8
    assert agent.normalizer is None and agent.improve().last_held_out.step == 2


def test_a_dataset_fills_replay_once_and_stands_in_for_the_heat_up(monkeypatch):
    preset = tiny(
        "BootstrappedDQN",
        "probes:Wander",
        env__num_envs=3,
        env__normalize_observation=True,
        agent__n_step=3,
        memory__type="Prioritized",
        schedule__checkpoint_every=150,
    )
    del preset["schedule"]["heatup_steps"]
    preset["dataset"] = {"path": random_log(preset), "held_out": 0}
    filled, prefill = [], ReplayLearner.prefill

    def fill_and_look(learner, transitions):
        prefill(learner, transitions)
        memory = learner.memory
        stored = np.arange(memory.table.stop)
        following, goes_on = memory.successors(stored)
        arrived, left = (
            memory.table.read("next_observation", stored),
            memory.table.read("observation", following),
        )
        assert goes_on.any() and np.array_equal(arrived[goes_on], left[goes_on])
        filled.append(set(memory.table.read("reward", stored)))

    monkeypatch.setattr(ReplayLearner, "prefill", fill_and_look)
    assert train(preset, "whole").updates == 256 // 8 * 2
    shutil.copytree("whole", "cut")
    shutil.rmtree(max(Path("cut/checkpoints").glob("step-*")))
    resume("cut")
    assert_same_run("whole", "cut")
    assert filled == [set(coachlite.load_preset(preset).data.transitions()["reward"])]


@pytest.mark.slow
def test_the_page_goes_from_a_csv_file_to_an_estimated_and_exported_policy(cli):
    page = (TESTS.parent / "docs/offline.md").read_text("utf-8")
    walk = page.partition("## From a CSV file to a policy")[2].partition("\n## ")[0]
    printed, script = {}, {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", walk, re.DOTALL | re.MULTILINE):
        if language == "yaml":
            Path(re.match(r"# file: (\S+)", text)[1]).write_text(text)
        elif language == "python":
            exec(text, script)  # noqa: S102
        else:
            for _, name, *arguments in map(shlex.split, text.splitlines()):
                printed[name] = json.loads(cli(name, *arguments, "--json").out)
    estimate = printed["estimate"]
    assert estimate["estimates"].keys() == {"wis", "fqe", "dr"}
    assert all(each["value"] > estimate["logged_return"] for each in estimate["estimates"].values())
    assert script["pump"].tolist() == [1, 0]
