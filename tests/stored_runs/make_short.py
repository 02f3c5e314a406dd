"""Makes a set of runs whose presets leave most keys to the defaults. Usage: make_short.py FOLDER"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from stopping import train_until
from stored_behaviour import behaviour_of, some_weights
from support import random_log

CARTPOLE, DOSE, SMALL = {"level": "CartPole-v1"}, {"level": "stored_environments:Dose"}, {"hidden": [16]}
NORMALIZED = {"normalize_observation": True, "normalize_reward": True}
SHORT_ROLLOUTS = {"type": "PPO", "rollout_steps_per_env": 64}
# Each preset, the step at which it is stored, and a later one, after some more updates.
RUNS = {
    "defaults": ({"env": CARTPOLE, "agent": {"type": "PPO"}}, 4050, 4100),
    "normalized": ({"env": DOSE | NORMALIZED, "agent": SHORT_ROLLOUTS, "network": SMALL}, 630, 770),
    "recurrent": (
        {
            "env": CARTPOLE,
            "agent": SHORT_ROLLOUTS,
            "network": SMALL | {"recurrent": True, "recurrent_size": 8},
        },
        250,
        330,
    ),
    "cnn": (
        {
            "env": {"level": "stored_environments:Spot"},
            "agent": {"type": "PPO", "rollout_steps_per_env": 16},
            "network": SMALL,
        },
        60,
        70,
    ),
    "prioritized": (
        {"env": CARTPOLE, "agent": {"type": "C51"}, "network": SMALL, "memory": {"type": "Prioritized"}},
        1270,
        1350,
    ),
    "offline": (
        {"env": DOSE, "dataset": {"path": "offline.csv"}, "agent": {"type": "TD3BC"}, "network": SMALL},
        200,
        300,
    ),
}

folder = Path(sys.argv[1]).absolute()
folder.mkdir(parents=True)
Path(random_log({"env": DOSE})).rename(folder / "offline.csv")
for name, (preset, stored_at, later) in RUNS.items():
    file, run = folder / f"{name}.yaml", folder / name
    file.write_text(yaml.safe_dump(preset, sort_keys=False, default_flow_style=None))
    train_until(stored_at, file, run, overrides={"seed": 0})
    (run / ".lock").unlink()
    with tempfile.TemporaryDirectory() as scratch:
        train_until(later, file, resumed := shutil.copytree(run, Path(scratch, "run")))
        known = behaviour_of(run) | {"later_step": later, "later_weights": some_weights(resumed).tolist()}
    (folder / f"{name}.json").write_text(f"{json.dumps(known)}\n")
