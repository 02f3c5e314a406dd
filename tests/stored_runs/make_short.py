"""Makes a set of runs whose presets leave most keys to the defaults. Usage: make_short.py FOLDER"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from stopping import train_until
from stored_behaviour import behaviour_of, some_weights
from stored_environments import Boiler

SMALL = {"network": {"hidden": [16]}}
PPO = SMALL | {"agent": {"type": "PPO", "rollout_steps_per_env": 32}}
# Each preset, the step at which it is stored, and a later one, after some more updates.
RUNS = {
    "auto": (
        {"env": {"level": "stored_environments:Dose"}, "schedule": {"total_steps": 200_000}},
        3000,
        6000,
    ),
    "set": (PPO | {"env": {"level": "stored_environments:Queue", "action_selects": "jobs"}}, 250, 330),
    "parts": (PPO | {"env": {"level": "stored_environments:Machines"}}, 250, 330),
    "self_play": (
        PPO | {"env": {"type": "PettingZoo", "level": "stored_games:Stones", "num_envs": 2}, "self_play": {}},
        700,
        1000,
    ),
    "teams": (PPO | {"env": {"type": "PettingZoo", "level": "stored_games:Market"}}, 250, 330),
    "batched": (
        PPO | {"env": {"level": "coachlite.environments.tasks:BatchedInventory", "num_envs": 4}},
        600,
        900,
    ),
    "log": (
        SMALL
        | {"env": {"level": "stored_environments:Boiler"}, "dataset": {"path": "log.csv"}}
        | {"agent": {"type": "BC"}},
        200,
        300,
    ),
}


def write_log(path):
    """A noisy rule's episodes, with the observation's columns in another order than its space's."""
    env, rng, lines = Boiler(), np.random.default_rng(0), []
    for episode in range(20):
        env.reset(seed=episode)
        for _ in range(10):
            seen, action = f"{env.temp:.3f},{env.flow:.3f}", (60 - env.temp) / 25 + rng.uniform(-0.2, 0.2)
            lines.append(f"{episode},{seen},{action:.3f},{env.step([action])[1]:.3f},0\n")
    path.write_text("episode,obs_temp,obs_flow,action,reward,terminated\n" + "".join(lines))


folder = Path(sys.argv[1]).absolute()
folder.mkdir(parents=True)
write_log(folder / "log.csv")
for name, (preset, stored_at, later) in RUNS.items():
    file, run = folder / f"{name}.yaml", folder / name
    file.write_text(yaml.safe_dump(preset, sort_keys=False, default_flow_style=None))
    train_until(stored_at, file, run, overrides={"seed": 0})
    (run / ".lock").unlink()
    with tempfile.TemporaryDirectory() as scratch:
        train_until(later, file, resumed := shutil.copytree(run, Path(scratch, "run")))
        known = behaviour_of(run) | {"later_step": later, "later_weights": some_weights(resumed).tolist()}
    (folder / f"{name}.json").write_text(f"{json.dumps(known)}\n")
