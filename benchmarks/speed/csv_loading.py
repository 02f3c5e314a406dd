"""How long a CSV log of a million rows and ten observation columns takes to load, as a whole process.

    python -m benchmarks.speed.csv_loading [--repeats 3]

It loads a program's file, and the same as a German spreadsheet saves it. Exits 1 at 10 s or 1 GB.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROWS, LIMIT_SECONDS, LIMIT_BYTES = 1_000_000, 10.0, 1e9
LOAD = f"""
import sys
from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.dataset import load_dataset
assert load_dataset(DatasetSettings(path=sys.argv[1])).steps["observation"].shape == ({ROWS}, 10)
"""


def write_logs(folder: Path) -> None:
    import numpy as np
    import polars as pl

    rng, row = np.random.default_rng(0), np.arange(ROWS)
    log = pl.DataFrame(
        {
            "episode": row // 200,
            **{f"obs_{index}": rng.normal(size=ROWS) for index in range(10)},
            "action": rng.integers(4, size=ROWS),
            "reward": rng.normal(size=ROWS),
            "terminated": row % 200 == 199,
            "action_probability": rng.uniform(0.1, 1, ROWS),
        }
    )
    log.write_csv(folder / "program.csv")
    words = pl.col("terminated").replace_strict({True: "WAHR", False: "FALSCH"})
    log.with_columns(words).write_csv(
        folder / "spreadsheet.csv",
        include_bom=True,
        separator=";",
        decimal_comma=True,
        line_terminator="\r\n",
        float_precision=9,
    )


def cost_of_loading(path: Path) -> tuple[float, float, float]:
    """Seconds by the clock and of CPU, and the peak of resident bytes."""
    began = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, "-c", LOAD, str(path)], os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"Loading {path.name} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, is_short = parser.parse_args().repeats, False
    with tempfile.TemporaryDirectory() as scratch:
        # The logs are written in another process, since a child's peak memory includes its parent's.
        writer = multiprocessing.Process(target=write_logs, args=(Path(scratch),))
        writer.start()
        writer.join()
        for path in (Path(scratch, "program.csv"), Path(scratch, "spreadsheet.csv")):
            costs = [cost_of_loading(path) for _ in range(repeats)]
            clock, cpu, peak = map(statistics.median, zip(*costs, strict=True))
            print(
                f"{path.name}, {path.stat().st_size / 1e6:.0f} MB: {clock:.1f} s ({cpu:.1f} s of CPU), "
                f"peak memory {peak / 1e6:.0f} MB"
            )
            is_short |= clock >= LIMIT_SECONDS or peak >= LIMIT_BYTES
    return int(is_short)


if __name__ == "__main__":
    sys.exit(main())
