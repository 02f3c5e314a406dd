"""Whether a long run keeps its speed and memory, and how fast a large replay saves and resumes.

    python -m benchmarks.speed.scale [--steps 1000000]

Both parts run DQN on CartPole. It reads memory from /proc, so it needs Linux. Exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from coachlite.system.process import prepare_for_libraries

SAVE_SECONDS, RESUME_SECONDS = 2.0, 5.0
SLOWDOWN, GROWTH_MB = 1.25, 10.0


def train(run_dir: Path, steps: int, capacity: int, **schedule: int) -> None:
    import coachlite

    preset = {
        "seed": 0,
        "env": {"level": "CartPole-v1", "num_envs": 8},
        "agent": {"type": "DQN", "batch_size": 32, "train_every": 200, "updates_per_train": 8},
        "network": {"hidden": [32, 32]},
        # Constant, so that episodes stay short and every tenth of the run has about as many resets.
        "exploration": {"epsilon": 0.9},
        "memory": {"capacity": capacity},
        "schedule": {"total_steps": steps, "evaluate_every": 0, "evaluation_episodes": 0, **schedule},
        "compute": {"threads": 1},
    }
    parameters = coachlite.load_preset(preset, run_dir=run_dir, resume=True)
    coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve()


def watching(method: str, times: list[tuple[float, float, float]]) -> Any:
    """Notes when each call of a method of the trainer began and ended, and the memory after it."""
    from coachlite.training.trainer import Trainer

    original = getattr(Trainer, method)

    def watched(trainer: Trainer) -> Any:
        began = time.perf_counter()
        result = original(trainer)
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        times.append((began, time.perf_counter(), resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6))
        return result

    return mock.patch.object(Trainer, method, watched)


def report(what: str, value: float, limit: float, unit: str) -> bool:
    print(f"{what}: {value:.2f}{unit} (at most {limit:g}{unit}): {'met' if value <= limit else 'MISSED'}")
    return value <= limit


def stays_level(folder: Path, steps: int) -> list[bool]:
    """Replay is full after the first tenth, which includes compiling and so is not judged."""
    tenth, saves = steps // 10, []
    with watching("save", saves):
        began = time.perf_counter()
        train(folder, steps, tenth, checkpoint_every=tenth)
    _, ends, memory = zip(*saves, strict=True)
    costs = [(end - start) / tenth * 1e6 for start, end in zip((began, *ends), ends, strict=False)]
    print("| Steps | Microseconds a step | Memory, MB |\n|---|---|---|")
    for number, (cost, megabytes) in enumerate(zip(costs, memory, strict=True), 1):
        print(f"| {number * tenth:,} | {cost:.1f} | {megabytes:.0f} |")
    slowdown = statistics.median(costs[-3:]) / statistics.median(costs[1:4])
    return [
        report("Time a step, last three tenths against the second to fourth", slowdown, SLOWDOWN, "x"),
        report("Memory gained after the second tenth", max(memory[1:]) - memory[1], GROWTH_MB, " MB"),
    ]


def saves_and_resumes(folder: Path, steps: int) -> list[bool]:
    """The worst case: the run's only save, which has all of replay to write."""
    saves, loops = [], []
    with watching("save", saves):
        train(folder, steps, steps, checkpoint_every=0, heatup_steps=steps - 200)
    megabytes = sum(path.stat().st_size for path in folder.glob("checkpoints/**/*.npz")) / 1e6
    with watching("train", loops):
        began = time.perf_counter()
        train(folder, steps + 200, steps, checkpoint_every=0, heatup_steps=steps - 200)
    ((save_began, save_ended, _),), ((loop_began, _, _),) = saves, loops
    return [
        report(
            f"Saving {steps:,} transitions ({megabytes:.0f} MB)", save_ended - save_began, SAVE_SECONDS, " s"
        ),
        report(
            "Resuming, from reading the preset to the first step", loop_began - began, RESUME_SECONDS, " s"
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000, help="a multiple of 2,000")
    steps = parser.parse_args().steps
    if steps <= 0 or steps % 2000:
        parser.error("--steps must be a multiple of 2,000")
    prepare_for_libraries(verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        met = stays_level(Path(folder, "long"), steps) + saves_and_resumes(Path(folder, "large"), steps)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
