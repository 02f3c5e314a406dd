"""Records checksums of the weights, logs and evaluations of short seeded runs, to show that none changes.

Usage: python benchmarks/record_runs.py FILE [NAME ...]. The first call writes FILE. Later ones compare with
it, and exit 1 on any difference. Compare on one machine, since processors round differently.
"""

import csv
import dataclasses
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

from coachlite.system.process import prepare_for_libraries

prepare_for_libraries(verbose=False)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
TESTS = Path(__file__).absolute().parents[1] / "tests/support"
sys.path.insert(0, str(TESTS))

import numpy as np  # noqa: E402
from running import make_agent, random_log, tiny, train, weights  # noqa: E402
from structured import selecting  # noqa: E402

from coachlite.agents.registry import AGENTS  # noqa: E402

SCHEDULE = {
    "schedule__evaluate_every": 100,
    "schedule__log_every": 50,
    "schedule__evaluation_episodes": 2,
    "schedule__evaluation_envs": 1,
    "schedule__evaluation_seeds": "fresh",
    "env__max_episode_steps": 30,
}
BATCHED = {"env__num_envs": 4, "env__max_episode_steps": None}
GAME = {"env__type": "PettingZoo", "env__num_envs": 2}
VARIANTS = {
    "workers": ("PPO", "Pendulum-v1", {"env__num_envs": 3, "env__num_workers": 2}),
    "recurrence": ("PPO", "CartPole-v1", {"env__num_envs": 2, "network__recurrent": True}),
    "images": ("DQN", "images:Lamp", {"env__num_envs": 2, "env__filters__frame_stack": 2}),
    "priorities": ("DQN", "CartPole-v1", {"env__num_envs": 3, "memory__type": "Prioritized"}),
    "masks": ("DQN", "Taxi-v4", {"env__num_envs": 2, "agent__n_step": 3}),
    "rnd": ("PPO", "CartPole-v1", {"exploration__distillation": {"weight": 1}}),
    "hindsight": ("DQN", "coachlite.environments.tasks:BitFlip", {"memory__type": "Hindsight"}),
    "curriculum": ("PPO", "simulators:Walk", {"env__num_envs": 2, "callbacks": ["simulators:Curriculum"]}),
    "raw_units": ("PPO", "CartPole-v1", {"normalization": "absolute", "env__normalize_reward": True}),
    "dataset_in_replay": ("DQN", "CartPole-v1", {"env__num_envs": 3}),
    "parts": ("PPO", "structured:Machines", {"env__num_envs": 2}),
    "sets": ("PPO", "structured:Jobs", {"env__num_envs": 2}),
    "set_items": ("DQN", "structured:Jobs", selecting()),
    "batched": ("PPO", "coachlite.environments.tasks:BatchedInventory", BATCHED),
    "batched_replay": ("DQN", "CartPole-v1", BATCHED | {"env__batched": True}),
    "turns": ("DQN", "games:Nim", GAME),
    "self_play": ("PPO", "games:Nim", GAME | {"self_play": {}, "schedule__total_steps": 1000}),
    "teams": ("PPO", "stored_games:Market", GAME),
    "parallel": ("PPO", "games:ComeAndGo", GAME | {"network__recurrent": True}),
}


def preset_of(name):
    if name not in VARIANTS:
        is_discrete = "discrete" in AGENTS.find(name)[1].action_kinds
        return tiny(name, "CartPole-v1" if is_discrete else "Pendulum-v1", **SCHEDULE)
    agent, level, settings = VARIANTS[name]
    preset = tiny(agent, level, **SCHEDULE | settings)
    return preset | {"dataset": {"path": random_log(preset)}} if name == "dataset_in_replay" else preset


def checksums(run_dir):
    arrays = weights(run_dir).items()
    contents = {
        "weights": {name: np.asarray(array).tobytes().hex() for name, array in arrays if array is not None}
    }
    for log in ("metrics.csv", "signals.csv"):
        with (run_dir / log).open(newline="") as file:
            contents[log] = [row | {"wall_time": ""} for row in csv.DictReader(file)]
    evaluation = make_agent(run_dir, evaluate=True).evaluate(3, deterministic=False, baselines=["random"])
    baseline = dataclasses.asdict(evaluation.baselines[0])
    contents["evaluation"] = [evaluation.returns, *(baseline[key] for key in ("returns", "low", "high"))]
    return {
        part: hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
        for part, content in contents.items()
    }


def main(file, *names):
    file = Path(file).absolute()
    recorded = json.loads(file.read_text()) if file.exists() else {}
    differences = []
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in names or [*VARIANTS, *AGENTS.names()]:
            found = checksums(train(preset_of(name), name).run_dir)
            expected = recorded.setdefault(name, found)
            differences += [f"{name}: {part}" for part in found if found[part] != expected[part]]
            file.write_text(json.dumps(recorded, indent=2))
    print(*differences or [f"No differences. {file} holds {len(recorded)} runs."], sep="\n")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
