"""Running coachlite from tests: in this process through the Python API, or as a user's command."""

import contextlib
import csv
import os
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np

import coachlite
from coachlite.runs.checkpoints import Checkpoints

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
COMMAND = [sys.executable, "-m", "coachlite"]
# Lets a subprocess import the tests' environments.
ENVIRON = {"PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))}
# Defaults follow a run's length, so a run that is to be extended names these.
FIXED_RATES = {"agent.learning_rate": 1e-3, "exploration.epsilon": 0.5}
RAW_UNITS = {"env.normalize_observation": False, "env.normalize_reward": False}


def tiny(agent="DQN", level="CartPole-v1", **overrides):
    """A preset that trains in a moment. In `overrides`, a double underscore stands for a dot.

    An agent that learns from a dataset is given one of random play.
    """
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
    preset = {
        "seed": 0,
        "env": {"level": level, "shared_state": "none"},  # so that no trial steps the copies first
        "agent": {"type": agent, **{key: value for key, value in small.items() if key in fields}},
        "network": {"hidden": [16]},
        "schedule": {
            "total_steps": 256,
            "heatup_steps": 32 if "train_every" in fields else 0,
            "evaluate_every": 0,
            "evaluation_episodes": 1,
            "verdict": False,
        },
        **{key.replace("__", "."): value for key, value in overrides.items()},
    }
    if agent_class.learns_offline:
        preset["dataset"] = {"path": random_log(preset)}
    return preset


def random_log(preset, steps=200):
    """Writes a CSV file of random play in the preset's environment, and returns its path."""
    simulator = {key: value for key, value in preset.items() if key.partition(".")[0] in ("env", "imports")}
    parameters = coachlite.load_preset(simulator | {"seed": 0, "agent": {"type": "PPO"}})
    spaces, rng, lines = parameters.spaces, np.random.default_rng(0), []

    def numbered(name, values):
        return {f"{name}_{index}": float(value) for index, value in enumerate(np.ravel(values))}

    def seen(observation, info):
        leaves = (reduce(getitem, part["path"], observation) for part in spaces.observations.parts)
        flat = np.concatenate([np.ravel(leaf) for leaf in leaves])
        return (
            {"episode": episode}
            | numbered("obs", flat)
            | numbered("action_mask", info.get("action_mask", []))
        )

    with contextlib.closing(coachlite.create_environment(parameters)) as env:
        episode = 0
        observation, info = env.reset(seed=episode)
        for _ in range(steps):
            mask = np.array(info["action_mask"], bool)[None] if spaces.masked else None
            action = spaces.actions.decode(spaces.actions.random(rng, 1, mask)[0])
            line = seen(observation, info) | numbered("action", action)
            observation, reward, terminated, truncated, info = env.step(action)
            lines.append(line | {"reward": float(reward), "terminated": int(terminated)})
            if truncated and not terminated:
                lines.append(seen(observation, info))
            if terminated or truncated:
                episode += 1
                observation, info = env.reset(seed=episode)
    path = Path(f"log-{len(list(Path().glob('log-*.csv')))}.csv").absolute()
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, lines[0])
        writer.writeheader()
        writer.writerows(lines)
    return str(path)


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
