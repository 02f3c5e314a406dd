"""Measures the agents that learn from a dataset, on data that it records first.

Usage: python -m benchmarks.scores.offline [AGENT ...] [--seeds 401,402,403] [--keep FOLDER].
Exits 1 unless cloning an expert reaches the task's score, and every other agent, on mixed data, beats both
cloning and the data's mean return.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import coachlite
from coachlite.experiments.collect import DatasetWriter, collect
from coachlite.experiments.run import run
from coachlite.system.process import prepare_for_libraries


class Share(NamedTuple):
    """One part of a mixed dataset."""

    episodes: int
    flaws: dict[str, float]  # options of `coachlite collect`
    steps: int | None = None  # if set, the teacher stops training at this step


class Task(NamedTuple):
    level: str
    score: float
    teacher: str  # a bundled preset
    mixed: list[Share]
    agents: dict[str, dict[str, float]]  # their settings, over the shared ones


TASKS = [
    Task(
        "CartPole-v1",
        475,
        "cartpole_dqn",
        [Share(10, {"epsilon": 0.3}), Share(90, {"epsilon": 0.3}, steps=1500)],
        {"BCQ": {"threshold": 0.5}, "CQL": {}},
    ),
    Task(
        "Pendulum-v1",
        -200,
        "pendulum_sac",
        [Share(10, {"noise": 0.3}), Share(90, {"epsilon": 1})],
        {
            "CQL": {"conservative_weight": 0.2, "action_samples": 2},
            "TD3BC": {"value_weight": 10},
            "IQL": {"expectile": 0.9},
        },
    ),
]
EXPERT = [Share(50, {})]
SHARED = {"learning_rate": {"from": 2e-3, "to": 0}, "batch_size": 128}
VALUES = {"discount": 0.98, "target_update_rate": 0.02}
UPDATES = 6000


def dataset(task, quality, folder):
    """Trains and records, unless `folder` holds the result already."""
    path = folder / task.level / quality
    if not path.exists():
        with DatasetWriter(path) as writer:
            for episodes, flaws, steps in EXPERT if quality == "expert" else task.mixed:
                run_dir = path.with_name("novice-run" if steps else "expert-run")
                overrides = {"seed": 0} | ({"schedule.total_steps": steps} if steps else {})
                run(coachlite.load_preset(task.teacher, overrides=overrides, run_dir=run_dir, resume=True))
                trained = coachlite.load_preset(None, run_dir=run_dir, evaluate=True)
                played = collect(trained, writer, episodes, **flaws)
                print(f"{task.level}, {quality} data, {flaws}: {played}", file=sys.stderr)
    return path


def final_return(task, path, agent, seed):
    """The last checkpoint's mean return, and the data's."""
    own = {} if agent == "BC" else VALUES | task.agents[agent]
    preset = {
        "seed": seed,
        "env": {"level": task.level},
        "dataset": {"path": str(path)},
        "agent": {"type": agent} | SHARED | own,
        "network": {"hidden": [64, 64]},
        "schedule": {
            "total_steps": UPDATES,
            "evaluate_every": 0,
            "checkpoint_every": 0,
            "evaluation_episodes": 50,
        },
    }
    with tempfile.TemporaryDirectory() as run_dir:
        parameters = coachlite.load_preset(preset, run_dir=run_dir)
        return run(parameters).last_evaluation.mean_return, parameters.data.returns().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", metavar="AGENT", help="Beside BC. By default, all.")
    parser.add_argument("--seeds", default="401,402,403")
    parser.add_argument("--keep", type=Path, help="Where the data is kept for another time.")
    arguments = parser.parse_args()
    prepare_for_libraries(verbose=False)
    seeds, passed = [int(seed) for seed in arguments.seeds.split(",")], []

    def measure(task, quality, agent, cloned=None):
        path = dataset(task, quality, arguments.keep or Path(scratch))
        returns, (logged, *_) = zip(*(final_return(task, path, agent, seed) for seed in seeds), strict=True)
        median = statistics.median(returns)
        if quality == "expert":
            passed.append(median >= task.score)
        elif cloned is not None:
            passed.append(median > max(cloned, logged))
        each = ", ".join(f"{value:.0f}" for value in returns)
        print(f"| {task.level} | {quality} | {logged:.0f} | {agent} | {median:.0f} | {each} |", flush=True)
        return median

    print(
        "| Task | Data | The data's return | Agent | Median return | Each seed |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for task in TASKS:
            measure(task, "expert", "BC")
            cloned = measure(task, "mixed", "BC")
            for agent in task.agents:
                if agent in (arguments.agents or task.agents):
                    measure(task, "mixed", agent, cloned)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
