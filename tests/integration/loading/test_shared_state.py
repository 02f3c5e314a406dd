"""Copies that disturb each other are noticed and kept apart, and those that do not are left alone."""

import multiprocessing

import pytest
from marks import slow
from support import tiny

import coachlite
from coachlite.environments.sharing import trial

FINDING = "Copies of the environment share state"


@pytest.fixture(autouse=True)
def trials_are_bounded_by_steps(monkeypatch):
    monkeypatch.setattr(trial, "SECONDS", 1e6)
    monkeypatch.setattr(trial, "_MOST_REPEATS", 8)


def preset(name, agent="PPO", **overrides):
    """Evaluation is left to its default, and so is `env.shared_state`."""
    plain = tiny(agent, f"shared_worlds:{name}", **overrides)
    plain["env"].pop("shared_state", None)
    del plain["schedule"]["evaluate_every"]
    return plain


def load(name, **overrides):
    return coachlite.load_preset(preset(name, **overrides))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("OneWorld", {}),
        ("OneWorld", {"env.kwargs": {"seeded": False}}),
        slow("ClassClock", {"env.num_workers": 2}),
        slow("HiddenClock", {}),
        slow("SharedOnReset", {}),
        slow("SharedSetting", {"env.evaluation_kwargs": {"length": 10}}),
        slow("InFileOfProcess", {}),
        slow("same_object", {}),
        slow("Game", {"env.type": "PettingZoo"}),
    ],
)
def test_copies_that_share_within_a_process_each_get_their_own(name, overrides, caplog):
    parameters = load(name, env__num_envs=3, schedule__evaluation_envs=4, **overrides)
    assert (parameters.env.shared_state, parameters.env.num_workers) == ("process", 3)
    assert parameters.schedule.evaluation_envs == 1
    assert FINDING in caplog.text


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *[(name, {}) for name in ("Walk", "IgnoresSeed", "RarelySlips", "DrawsFromNumpy", "SeedsRandom")],
        *[(name, {}) for name in ("DrawsFromModule", "SeedsClassGenerator", "Counts", "CyclesThroughDays")],
        *[(name, {}) for name in ("CarriesOver", "RealTime")],
        ("InFile", {"env.index_kwarg": "index", "env.kwargs": {"own_file": True}}),
        ("Game", {"env.type": "PettingZoo", "env.kwargs": {"shared": False}}),
    ],
)
def test_independent_copies_raise_no_alarm_and_start_no_process(name, overrides, caplog, monkeypatch):
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    parameters = load(name, env__num_envs=3, **overrides)
    assert (parameters.env.shared_state, parameters.env.num_workers) == ("none", 0)
    assert parameters.schedule.evaluate_every
    assert FINDING not in caplog.text
