"""Stopping a run at a chosen step, and comparing runs."""

import contextlib
import json
import signal
from pathlib import Path
from unittest import mock

import pytest
from running import rows, same_weights, tiny, train

import coachlite
from coachlite.config.sections import (
    Preset,
    TuningParameters,
)
from coachlite.environments.gym import GymSettings
from coachlite.environments.probe import read_spaces


def brief(agent="DQN", level="simulators:Walk", **overrides):
    """A run of 96 steps and a few updates, which is over sooner without compiling."""
    learning = (
        {"agent__rollout_steps_per_env": 16, "agent__epochs": 1, "agent__batch_size": 64}
        if agent == "PPO"
        else {"agent__train_every": 24, "agent__updates_per_train": 1, "schedule__heatup_steps": 20}
    )
    settings = {"compute__compile": "eager", "schedule__total_steps": 96, "imports": ["simulators"]}
    return tiny(agent, level, **settings | learning | overrides)


def environment_only(level, **env):
    """Tuning parameters with no agent, and so without TensorFlow."""
    parameters = TuningParameters(Preset(seed=0, env=GymSettings(level=level, **env)))
    with contextlib.closing(coachlite.create_environment(parameters)) as environment:
        return parameters.replace(spaces=read_spaces(environment, 0))


@contextlib.contextmanager
def at_step(step, action):
    """Calls `action` once, when training has just taken that step."""
    from coachlite.training.trainer import Trainer

    waiting, collect = [action], Trainer.collect

    def collect_then_act(trainer):
        collect(trainer)
        if trainer.agent.step >= step and waiting:
            waiting.pop()()

    with mock.patch.object(Trainer, "collect", collect_then_act):
        yield


def train_until(step, preset, run_dir="run", **invocation):
    """Stops by SIGTERM, and returns the summary."""
    stop = at_step(step, lambda: signal.raise_signal(signal.SIGTERM))
    with stop, pytest.raises(coachlite.TrainingInterrupted) as raised:
        train(preset, run_dir, resume=True, **invocation)
    return raised.value.summary


def resume(run_dir="run", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return train(None, run_dir, resume=True, overrides=overrides)


def stored_summary(run_dir="run"):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def training_rows(run_dir):
    return [row for row in rows(run_dir) if row["phase"] != "test"]


def assert_same_run(first, second):
    assert same_weights(first, second)
    for name in ("metrics.csv", "signals.csv"):
        assert rows(first, name) == rows(second, name)
    ignored = {"wall_time": 0, "threads": 0}  # the tests' own process keeps the threads of its first run
    assert stored_summary(first) | ignored == stored_summary(second) | ignored
