"""A run that was stopped and resumed, against one that never was."""

import errno
import pickle
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import simulators
from running import flatten, make_agent, rows, same_weights, train, weights
from stopping import (
    assert_same_run,
    at_step,
    brief,
    resume,
    stored_summary,
    train_until,
    training_rows,
)

import coachlite
from coachlite.runs import checkpoints
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.folder import RunFolder

NORMALIZED = {"env__normalize_observation": True, "env__normalize_reward": True}
OFTEN = {"schedule__evaluate_every": 30, "schedule__checkpoint_every": 25, "schedule__log_every": 40}
USUAL = brief(
    agent__learning_rate=1e-3, exploration__epsilon={"from": 1, "to": 0.1, "steps": 80}, **NORMALIZED, **OFTEN
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(USUAL, tmp_path_factory.mktemp("resume") / "unbroken").run_dir


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    return train_until(58, USUAL, tmp_path_factory.mktemp("resume") / "halfway").run_dir


@pytest.fixture
def stopped(halfway):
    """A run that has checkpoints of steps 25, 50 and 58, in a folder that has been moved since."""
    return Path(shutil.copytree(halfway, "run"))


CASES = {
    "priorities, targets and schedules": brief(
        memory={"type": "Prioritized", "capacity": 40},
        agent__n_step=3,
        agent__updates_per_target_copy=3,
        agent__learning_rate={"from": 0.01, "to": 0},
        **OFTEN,
    ),
    "a rollout of three normalised environments": brief("PPO", env__num_envs=3, **NORMALIZED, **OFTEN),
    "get_state, in training and evaluation": brief(level="simulators:WornWithState", **OFTEN),
    "an EnvironmentWrapper": brief(env={"type": "WornTank", "max_episode_steps": 9}, **OFTEN),
    "global random numbers": brief(level="simulators:GloballyRandom", env__num_envs=2, **OFTEN),
    "a curriculum": brief(level="simulators:Gusty", callbacks=["simulators:Curriculum"], **OFTEN),
}


@pytest.mark.parametrize("preset", CASES.values(), ids=CASES)
def test_stopping_in_heat_up_and_inside_an_episode_changes_nothing(preset):
    train(preset, "unbroken")
    for step in (7, 67):
        assert train_until(step, preset).status == "interrupted"
    assert resume().exact_resume
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_the_number_of_workers_may_change_and_changes_nothing():
    preset = brief(env__num_envs=3)
    train(preset, "unbroken")
    train_until(50, preset | {"env.num_workers": 2})
    resume(env__num_workers=0)
    assert_same_run("run", "unbroken")


def test_a_signal_during_an_evaluation_leaves_it_to_the_resumed_run(unbroken, monkeypatch):
    step = simulators.Walk.step

    def interrupted_step(env, action):
        signal.raise_signal(signal.SIGINT)
        return step(env, action)

    interrupt = at_step(60, lambda: monkeypatch.setattr(simulators.Walk, "step", interrupted_step))
    with interrupt, pytest.raises(coachlite.TrainingInterrupted) as raised:
        train(USUAL)
    monkeypatch.setattr(simulators.Walk, "step", step)
    assert (raised.value.summary.steps, raised.value.summary.last_evaluation.step) == (60, 30)
    resume()
    assert_same_run("run", unbroken)


def test_a_truncated_newest_checkpoint_gives_way_to_the_one_before(stopped, unbroken, caplog):
    newest = stopped / "checkpoints/step-000000058/training.npz"
    newest.write_bytes(newest.read_bytes()[:1000])
    resume()
    assert "using step-000000050 instead" in caplog.text
    assert_same_run("run", unbroken)


def test_a_full_disk_fails_the_run_and_costs_only_the_steps_since_a_checkpoint(stopped, unbroken):
    full = mock.patch.object(checkpoints, "write_archive", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(coachlite.RunError, match=r"No space left.*Earlier checkpoints are intact"):
        resume()
    assert (stored_summary()["status"], stored_summary()["steps"]) == ("failed", 58)
    resume()
    assert_same_run("run", unbroken)


def test_a_folder_moved_during_training_is_not_made_again(stopped, unbroken):
    with at_step(59, lambda: stopped.rename("moved")), pytest.raises(coachlite.RunError, match="was moved"):
        resume()
    assert not stopped.exists()
    resume("moved")
    assert_same_run("moved", unbroken)


def test_nothing_needs_unpickling(stopped, unbroken, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, mock.Mock(side_effect=AssertionError("unpickled")))
    resume()
    assert_same_run("run", unbroken)
    assert make_agent(None, run_dir="run", evaluate=True, checkpoint="best").evaluate(1).episodes == 1
    assert coachlite.load_policy("run").act([0, 0]) in (0, 1)


def test_a_lost_summary_and_best_checkpoint_are_made_again(stopped, caplog):
    (stopped / "summary.json").write_text("[]")
    (stopped / "checkpoints/best/policy.npz").write_bytes(b"")
    summary = resume()
    assert "best checkpoint is damaged" in caplog.text
    assert Checkpoints(stopped).load_policy("best")["step"] == summary.best_evaluation.step > 58


def test_a_run_whose_checkpoints_are_gone_is_not_begun_again(stopped):
    shutil.rmtree(stopped / "checkpoints")
    before = rows("run")
    with pytest.raises(coachlite.PresetError, match="reached step 58, but its checkpoints are gone"):
        resume()
    assert rows("run") == before


def test_a_run_killed_before_its_first_checkpoint_begins_again(unbroken):
    agent = make_agent(USUAL, run_dir="run")
    with at_step(24, mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        agent.improve()
    with pytest.raises(coachlite.PresetError, match="Make a new agent"):
        agent.improve()
    resume()
    assert_same_run("run", unbroken)


@pytest.mark.slow
@pytest.mark.system("box2d")
def test_bipedal_walker_says_once_that_it_is_inexact_and_goes_on(caplog):
    preset = brief("PPO", "BipedalWalker-v3", env__max_episode_steps=20, env__num_envs=2)
    preset |= {"schedule.total_steps": 384, "agent.rollout_steps_per_env": 64}
    train_until(250, preset)  # the first few episodes could be replayed from the very start
    before = rows("run")
    summary = resume()
    assert [record.message[:24] for record in caplog.records] == ["This resume is not exact"]
    assert stored_summary()["exact_resume"] is False
    assert (summary.status, summary.steps, summary.updates) == ("finished", 384, 6)
    assert rows("run")[: len(before)] == before
    assert [row["step"] for row in training_rows("run")[len(before) :]] == [
        "290",
        "290",
        "330",
        "330",
        "370",
        "370",
    ]


def test_restart_begins_a_new_episode_and_keeps_the_rest(stopped, unbroken):
    summary = resume(env__resume="restart")
    assert not summary.exact_resume
    assert summary.updates == stored_summary(unbroken)["updates"]
    assert [(row["step"], row["phase"]) for row in training_rows("run")[4:]] == [
        *(("71", "train"), ("84", "train"))
    ]
    assert not resume(env__resume="auto", schedule__total_steps=100).exact_resume


def test_resuming_a_finished_run_changes_nothing(unbroken):
    shutil.copytree(unbroken, "run")
    assert resume().to_json() == stored_summary(unbroken)
    assert_same_run("run", unbroken)


def test_an_extended_run_equals_one_that_was_that_long_from_the_start(unbroken):
    assert train(USUAL | {"schedule.total_steps": 48}).status == "finished"
    resume(schedule__total_steps=96)
    assert same_weights("run", unbroken)
    assert training_rows("run") == training_rows(unbroken)


def test_extending_stretches_a_schedule_that_has_no_length_of_its_own():
    preset = brief(
        exploration__epsilon={"from": 1, "to": 0}, schedule__total_steps=48, schedule__log_every=24
    )
    train(preset)
    resume(schedule__total_steps=96)
    epsilons = [float(row["value"]) for row in rows("run", "signals.csv") if row["name"] == "epsilon"]
    assert epsilons == [0.5, 0, 0.25, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"agent.discount": 0.5},
        {"env.num_envs": 2},
        {"env.normalize_reward": False},
        {"env.kwargs.length": 5},
        {"memory.capacity": 50},
        {"schedule.heatup_steps": 90},
        {"schedule.total_steps": 72},
    ],
    ids=str,
)
def test_a_setting_that_would_spoil_the_run_is_refused_by_name(stopped, change):
    before = (stopped / "preset.yaml").read_text()
    with pytest.raises(coachlite.PresetError, match=next(iter(change))):
        resume(**change)
    assert (stopped / "preset.yaml").read_text() == before


def test_settings_that_may_change_leave_training_as_it_was(stopped, unbroken):
    safe = {"evaluate_every": 7, "evaluation_episodes": 2, "checkpoint_every": 9, "keep_checkpoints": 1}
    resume(schedule=safe | {"log_every": 5}, env__evaluation_kwargs={"length": 4})
    assert same_weights("run", unbroken)
    assert training_rows("run") == training_rows(unbroken)
    assert rows("run")[-1]["episode_length"] == "4"


@pytest.mark.parametrize(
    ("change", "undone", "reason"),
    [
        ({"schedule.max_seconds": 1e-9}, {"schedule.max_seconds": None}, "max_seconds"),
        ({"schedule.stop_at_return": -1e9}, {"schedule.stop_at_return": None}, "stop_at_return"),
        ({"callbacks": [{"type": "simulators:StopAt", "kwargs": {"step": 60}}]}, {}, "callback"),
    ],
)
def test_a_run_that_stopped_early_goes_on_exactly(stopped, unbroken, change, undone, reason):
    summary = resume(**change)
    assert (summary.status, summary.stop_reason) == ("finished", reason)
    assert summary.last_evaluation.step == summary.steps < 96
    assert resume(**undone).stop_reason == "total_steps"
    assert same_weights("run", unbroken)
    assert training_rows("run") == training_rows(unbroken)


def test_a_run_that_reached_its_score_stays_finished():
    summary = train(USUAL | {"schedule.stop_at_return": -1e9})
    assert (summary.stop_reason, summary.steps) == ("stop_at_return", 30)
    assert resume(schedule__total_steps=500).to_json() == summary.to_json()


def test_init_from_takes_weights_and_statistics_and_nothing_of_the_progress(unbroken):
    stopped_at_once = train(USUAL | {"schedule.max_seconds": 1e-9, "seed": 5}, init_from=unbroken)
    assert (stopped_at_once.steps, stopped_at_once.updates) == (0, 0)
    assert stopped_at_once.init_from == str(unbroken)
    theirs, ours = weights(unbroken), weights("run")
    taken = {name for name in theirs if np.array_equal(theirs[name], ours[name])}
    assert {name.split("/")[1] for name in theirs.keys() - taken} == {"optimizer"}

    def reward_statistics(run_dir):
        training = Checkpoints(Path(run_dir)).load_weights()[1]
        return flatten(training["reward_scaler"]["moments"])

    assert reward_statistics("run") == reward_statistics(unbroken)


def test_init_from_refuses_other_spaces_and_leaves_no_folder(unbroken):
    with pytest.raises(coachlite.PresetError, match="The spaces differ"):
        train(brief(level="CartPole-v1", **NORMALIZED), init_from=unbroken)
    assert not Path("run").exists()


def test_a_second_trainer_is_refused(stopped, unbroken):
    second, refusals = make_agent(None, run_dir="run", resume=True), []

    def intrude():
        for attempt in (resume, second.improve):  # the second had passed every check before the first began
            with pytest.raises(coachlite.PresetError, match="Another trainer") as refusal:
                attempt()
            refusals.append(refusal)

    with at_step(70, intrude):
        resume()
    assert len(refusals) == 2
    assert not RunFolder(stopped).is_training()
    assert_same_run("run", unbroken)


def test_a_folder_that_holds_a_run_is_refused_without_resume(stopped):
    with pytest.raises(coachlite.PresetError, match="already holds a run"):
        train(USUAL)


def test_evaluating_more_or_less_often_leaves_training_unchanged():
    for every in (0, 5):
        train(
            brief(level="simulators:GloballyRandom", schedule__evaluate_every=every, **NORMALIZED), f"{every}"
        )
    assert len(rows("5")) > len(rows("0")) + 10
    assert training_rows("0") == training_rows("5")
    assert same_weights("0", "5")
