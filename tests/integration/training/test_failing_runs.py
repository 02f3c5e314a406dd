"""A run that fails says why, and keeps what it had."""

import logging
from pathlib import Path

import numpy as np
import pytest
import simulators
from running import make_agent, train, weights
from stopping import assert_same_run, at_step, brief, resume, stored_summary, train_until

import coachlite
from coachlite.runs.checkpoints import Checkpoints


def faulty(fault, at=50, **overrides):
    return brief(level="simulators:Faulty", env__kwargs={"fault": fault, "at": at}, **overrides)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(faulty("none"), tmp_path_factory.mktemp("failing") / "unbroken").run_dir


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("reward", "At step 50: Environment 0: the reward is nan"),
        ("observation", "At step 50: Environment 0: the observation holds nan at position 1"),
        ("no reward", "At step 50: Environment 0: the reward must be one number, not None"),
        ("raises", r"At step 50: Environment 0 failed.*simulators\.py.*socket closed"),
        ("exits", "the window was closed"),
        ("four values", "returned four values"),
    ],
)
def test_a_failing_environment_is_named_and_the_run_goes_on_once_it_is_repaired(fault, told, unbroken):
    with pytest.raises(coachlite.RunError, match=f"(?s){told}.*saved at step 49"):
        train(faulty(fault))
    assert (stored_summary()["status"], stored_summary()["steps"]) == ("failed", 49)
    Path("repaired").touch()
    resume()
    assert_same_run("run", unbroken)


def test_a_worker_that_dies_leaves_the_run_saved():
    with pytest.raises(coachlite.RunError, match=r"(?s)exit code 7.*saved at step 49"):
        train(faulty("dies", env__num_workers=1))
    assert Checkpoints(Path("run")).load_policy()["step"] == 49


def test_the_old_step_gets_the_remedy_and_leaves_no_folder():
    with pytest.raises(coachlite.PresetError, match="split `done` into terminated"):
        train(faulty("four values", at=1))
    assert not Path("run").exists()


def test_a_simulator_that_fails_to_close_costs_nothing(caplog):
    assert train(faulty("close", env__num_envs=2, env__kwargs__at=0)).status == "finished"
    assert "the licence server is gone" in caplog.text


def test_a_failing_evaluation_leaves_the_run_saved():
    with pytest.raises(coachlite.RunError, match=r"(?s)evaluation's environment.*saved at step 96"):
        train(faulty("raises", at=200, env__evaluation_kwargs={"at": 2}))
    assert resume(env__evaluation_kwargs={"at": 200}).last_evaluation.step == 96


def test_a_diverging_loss_keeps_the_last_good_checkpoint():
    agent = make_agent(brief(schedule__checkpoint_every=10, schedule__keep_checkpoints=1), run_dir="run")

    def overflow():
        agent.q.flat.assign(agent.q.flat * 1e30)

    with at_step(72, overflow), pytest.raises(coachlite.RunError, match="diverged at step 72: loss is"):
        agent.improve()
    assert (stored_summary()["status"], stored_summary()["steps"]) == ("failed", 70)
    assert all(np.all(np.abs(array) < 1e6) for array in weights("run").values() if array is not None)


def test_events_that_a_failing_callback_held_up_are_delivered_on_resuming():
    preset = brief(callbacks=[{"type": "simulators:FailAt", "kwargs": {"step": 50}}, "simulators:Curriculum"])
    with pytest.raises(coachlite.RunError, match=r"(?s)FailAt\.on_episode_end.*did not answer.*step 52"):
        train(preset)
    Path("repaired").touch()
    resume()
    train(preset, "unbroken")
    assert_same_run("run", "unbroken")


def test_a_callback_state_that_cannot_be_saved_costs_only_exactness(monkeypatch, caplog):
    monkeypatch.setattr(simulators.Curriculum, "get_state", lambda self: {"logger": logging.root})
    train_until(30, brief(callbacks=["simulators:Curriculum"]))
    assert "get_state()/logger is a RootLogger" in caplog.text
    assert not resume().exact_resume
    assert "the state of simulators:Curriculum could not be saved" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "told"), [("wind", {1, 2}, "wind is a set"), ("wnid", 1, "has no attribute 'wnid'")]
)
def test_a_bad_attribute_fails_in_the_callback_and_not_in_the_save(name, value, told, monkeypatch):
    monkeypatch.setattr(
        simulators.Curriculum, "on_episode_end", lambda _, run, e: run.set_attribute(name, value)
    )
    with pytest.raises(coachlite.RunError, match=f"(?s){told}.*saved at step 13"):
        train(brief(callbacks=["simulators:Curriculum"]))


def test_a_callback_with_half_of_the_state_methods_is_refused(monkeypatch):
    monkeypatch.delattr(simulators.Curriculum, "set_state")
    with pytest.raises(coachlite.PresetError, match="both get_state and set_state"):
        train(brief(callbacks=["simulators:Curriculum"]))
