"""Trains PPO on `Inventory`, and on one whose process dies every few thousand steps, and scores both.

    python -m benchmarks.scores.restarts [--seeds 0 1 2] [--steps 100000]

Exits 1 if a process is left behind.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import psutil

import coachlite
from coachlite.environments.tasks import Inventory
from coachlite.experiments.benchmark import Scale
from coachlite.system.process import prepare_for_libraries


class Dying(Inventory):
    def __init__(self) -> None:
        super().__init__()
        self.life = random.SystemRandom().randint(2000, 6000)

    def step(self, action: Any) -> Any:
        self.life -= 1
        if not self.life:
            os._exit(1)
        return super().step(action)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    prepare_for_libraries(verbose=False)
    scale = Scale(Inventory)
    print("| Simulator | Seed | Score | Restarts |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for level in (Inventory, Dying):
            for seed in options.seeds:
                summary = coachlite.train(
                    {"level": level, "num_envs": 4, "num_workers": 1, "max_restarts": 1000},
                    "PPO",
                    seed=seed,
                    schedule={"total_steps": options.steps},
                    run_dir=Path(folder, f"{level.__name__}-{seed}"),
                )
                score = scale.score(coachlite.load_policy(summary.run_dir))
                print(f"| {level.__name__} | {seed} | {score:.3f} | {summary.restarts} |", flush=True)
    children = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    left = [command for command in children if "resource_tracker" not in command]
    print(f"Processes left: {left or 'none'}")
    return int(bool(left))


if __name__ == "__main__":
    raise SystemExit(main())
