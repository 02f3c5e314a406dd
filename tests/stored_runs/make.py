"""Makes the set of stored runs for the current checkpoint format."""

import json
from pathlib import Path

import gymnasium
import numpy as np
from stopping import train_until
from stored_behaviour import returns_of

import coachlite
from coachlite.runs.archive import FORMAT

NORMALIZED = {"normalize_observation": True, "normalize_reward": True}
REPLAYED = {"batch_size": 32, "learning_rate": 3e-3, "train_every": 16, "updates_per_train": 8}
RUNS = {
    "dqn": {"env": {"level": "CartPole-v1"}, "agent": REPLAYED, "memory": {"capacity": 300}},
    "ppo": {
        "env": {"level": "CartPole-v1", "num_envs": 2, **NORMALIZED},
        "agent": {"rollout_steps_per_env": 64, "batch_size": 64, "learning_rate": 3e-3},
    },
    "sac": {"env": {"level": "Pendulum-v1"}, "agent": REPLAYED, "memory": {"capacity": 300}},
}
SCHEDULE = {"evaluate_every": 1000, "evaluation_episodes": 1, "checkpoint_every": 0, "keep_checkpoints": 1}

folder = Path(__file__).parent / f"format-{FORMAT}"
folder.mkdir()
for name, sections in RUNS.items():
    preset = sections | {
        "seed": 0,
        "agent": {"type": name, **sections["agent"]},
        "network": {"hidden": [16]},
        "schedule": {"total_steps": 3200, "heatup_steps": 0 if name == "ppo" else 200, **SCHEDULE},
    }
    train_until(3110, preset, folder / name)
    for of_this_machine in (".lock", "working_dir.txt"):
        (folder / name / of_this_machine).unlink()
    policy, level = coachlite.load_policy(folder / name), sections["env"]["level"]
    shape = (24, *gymnasium.make(level).observation_space.shape)
    observations = np.random.default_rng(0).normal(0, 0.3, shape).round(2).tolist()
    known = {
        "level": level,
        "observations": observations,
        "actions": [np.asarray(policy.act(observation)).tolist() for observation in observations],
        "returns": returns_of(policy, level),
    }
    (folder / f"{name}.json").write_text(f"{json.dumps(known)}\n")
