"""Running coachlite from tests: in this process through the Python API, or as a user's command."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import coachlite
from coachlite.runs.checkpoints import Checkpoints

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "coachlite"]
# Lets a subprocess import the tests' environments.
ENVIRON = {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))}


def tiny(agent="DQN", level="CartPole-v1", **overrides):
    """A preset that trains in a moment. In `overrides`, a double underscore stands for a dot."""
    from coachlite.agents.registry import AGENTS

    agent_class = AGENTS.find(agent)[1]
    fields = agent_class.Settings.model_fields
    small = {
        "batch_size": 16,
        "train_every": 8,
        "updates_per_train": 2,
        "rollout_steps_per_env": 32,
        "epochs": 2 if getattr(agent_class, "reuses_rollouts", True) else 1,
    }
    return {
        "seed": 0,
        "env": {"level": level},
        "agent": {"type": agent, **{key: value for key, value in small.items() if key in fields}},
        "network": {"hidden": [16]},
        "schedule": {
            "total_steps": 256,
            "heatup_steps": 32 if "train_every" in fields else 0,
            "evaluate_every": 0,
            "evaluation_episodes": 1,
        },
        **{key.replace("__", "."): value for key, value in overrides.items()},
    }


def make_agent(preset, **invocation):
    parameters = coachlite.load_preset(preset, **invocation)
    return coachlite.create_agent(coachlite.create_environment(parameters), parameters)


def train(preset, run_dir="run", **invocation):
    """Returns the summary."""
    return make_agent(preset, run_dir=run_dir, **invocation).improve()


def command(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 300, "env": os.environ | ENVIRON} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], **options)


def flatten(tree, path=""):
    if isinstance(tree, dict):
        return {
            name: leaf for key, item in tree.items() for name, leaf in flatten(item, f"{path}/{key}").items()
        }
    return {path: tree}


def weights(run_dir):
    """Every network, optimiser and statistic of the newest checkpoint, by name."""
    policy, training = Checkpoints(Path(run_dir)).load_weights()
    return flatten(policy["parts"] | training["parts"] | {"normalizer": policy["normalizer"]})


def same_weights(first_run, second_run):
    first, second = weights(first_run), weights(second_run)
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def rows(run_dir, name="metrics.csv"):
    """The rows of a log, without the clock."""
    with (Path(run_dir) / name).open(newline="") as file:
        return [
            {key: value for key, value in row.items() if key != "wall_time"} for row in csv.DictReader(file)
        ]
