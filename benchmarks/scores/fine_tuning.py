"""Clones a rough rule, and improves on it online, with and without training the critic first.

Usage: python -m benchmarks.scores.fine_tuning [TASK:AGENT ...] [--seeds 501,502] [--keep FOLDER].
Prints the task suite's scores: the clone's, the lowest of twenty checkpoints, and the last.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import coachlite
from coachlite.environments import tasks
from coachlite.experiments.benchmark import Scale
from coachlite.runs.checkpoints import Checkpoints
from coachlite.system.process import prepare_for_libraries

RULES = {
    # Covers three days' mean demand, with little to spare.
    "Inventory": lambda observation: np.clip([3200 - observation.sum()], 0, 4000),
    # The fare rises as fewer days are left, and as fewer seats are left per day.
    "Tickets": lambda observation: int(
        np.clip(7 - (observation[1] + observation[0] / observation[1]) / 4, 3, 7)
    ),
}
SMALL_CLONE = {"network": {"hidden": [64, 64]}, "schedule": {"total_steps": 3000}}
STEPS = {"PPO": 50_000, "SAC": 10_000}


def write_log(task: str, path: Path) -> None:
    env, rows = getattr(tasks, task)(), []
    while len(rows) < 5000:
        episode, is_over = len(rows), False
        observation, _ = env.reset(seed=10_000 + episode)
        while not is_over:
            action = RULES[task](observation)
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append([episode, *observation, *np.ravel(action), reward, int(terminated)])
            observation, is_over = after, terminated or truncated
    names = [f"obs_{index}" for index in range(len(observation))]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["episode", *names, "action", "reward", "terminated"], *rows])


def clone(task: str, folder: Path) -> Path:
    """Clones the rule from its log, with no environment."""
    if not (run_dir := folder / task).exists():
        write_log(task, log := folder / f"{task}.csv")
        coachlite.train(None, "BC", dataset={"path": str(log)}, seed=0, run_dir=run_dir, **SMALL_CLONE)
    return run_dir


def scores(task: str, agent: str, start: Path, scale: Scale, seed: int, **schedule: int) -> list[float]:
    steps = STEPS[agent]
    schedule |= {"total_steps": steps, "checkpoint_every": steps // 20, "keep_checkpoints": 30}
    with tempfile.TemporaryDirectory() as run_dir:
        coachlite.train(
            getattr(tasks, task),
            agent,
            init_from=start,
            run_dir=run_dir,
            seed=seed,
            schedule=schedule | {"evaluation_episodes": 0},
        )
        paths = reversed(Checkpoints(Path(run_dir)).newest_first())
        return [scale.score(coachlite.load_policy(run_dir, checkpoint=path)) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["Inventory:PPO", "Inventory:SAC", "Tickets:PPO"])
    parser.add_argument("--seeds", default="501,502")
    parser.add_argument("--keep", type=Path, help="Where the clones are kept for another time.")
    arguments = parser.parse_args()
    prepare_for_libraries(verbose=False)
    seeds = [int(seed) for seed in arguments.seeds.split(",")]
    with tempfile.TemporaryDirectory() as scratch:
        for task, agent in (case.split(":") for case in arguments.cases):
            start, scale = clone(task, arguments.keep or Path(scratch)), Scale(getattr(tasks, task), 2000)
            cloned = scale.score(coachlite.load_policy(start))
            for first, schedule in (("yes", {}), ("no", {"critic_warmup_steps": 0})):
                runs = [scores(task, agent, start, scale, seed, **schedule) for seed in seeds]
                lowest = ", ".join(f"{min(run):.2f}" for run in runs)
                last = ", ".join(f"{run[-1]:.2f}" for run in runs)
                print(f"| `{task}` | {agent} | {first} | {cloned:.2f} | {lowest} | {last} |", flush=True)


if __name__ == "__main__":
    main()
