"""How long `coachlite plot` takes over a million rows of metrics, as a whole process.

    python -m benchmarks.speed.plotting

It times one run with all the rows, and five seeds that share them. Exits 1 if a median is 5 s or more.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

ROWS, LIMIT_SECONDS, REPEATS = 1_000_000, 5.0, 3


def write_run(folder: Path, rows: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    lengths = rng.integers(10, 500, rows)
    columns = {
        "step": lengths.cumsum(),
        "wall_time": (lengths.cumsum() / 9000).round(3),
        "phase": np.where(np.arange(rows) % 1000 < 10, "test", "train"),
        "episode_return": rng.normal(np.linspace(0, 300, rows), 50).round(7),
        "episode_length": lengths,
    }
    folder.mkdir(parents=True)
    pl.DataFrame(columns).write_csv(folder / "metrics.csv")


def seconds_to_plot(folder: Path) -> tuple[float, float]:
    """Wall-clock seconds and CPU seconds."""
    command = [sys.executable, "-m", "coachlite", "plot", folder, "-o", folder.with_suffix(".png"), "--quiet"]
    used, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main() -> int:
    medians = []
    for seeds in (1, 5):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "runs")
            for seed in range(seeds):
                write_run(folder / f"seed-{seed}", ROWS // seeds, seed)
            clock, cpu = map(
                statistics.median, zip(*(seconds_to_plot(folder) for _ in range(REPEATS)), strict=True)
            )
        print(f"{seeds} x {ROWS // seeds:,} rows: {clock:.1f} s ({cpu:.1f} s of CPU)")
        medians.append(clock)
    return int(max(medians) >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
