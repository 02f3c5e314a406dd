"""Times two CartPole seeds with --jobs 2 against one run alone, and compares their weights.

Usage: python -m benchmarks.speed.parallel_seeds [--pairs 6]. Run it on a quiet machine.
Exits 1 above 1.3 times as long, or on any difference.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run_contents import differences

LIMIT = 1.3


def seconds(*arguments):
    started = time.monotonic()
    command = [sys.executable, "-m", "coachlite", "train", "cartpole_ppo", "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=6)
    alone, together, faults = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        for pair in range(parser.parse_args().pairs):
            one, two, seed = Path(scratch, f"one-{pair}"), Path(scratch, f"two-{pair}"), pair % 2
            alone.append(seconds("--seed", seed, "--run-dir", one))
            together.append(seconds("--seeds", "0,1", "--jobs", 2, "--run-dir", two))
            faults += differences(one, two / f"seed-{seed}")
            print(f"seed {seed} alone {alone[-1]:.1f} s, both together {together[-1]:.1f} s")
    ratio = statistics.median(together) / statistics.median(alone)
    print(f"Ratio of the medians: {ratio:.2f}. Differences from the runs alone: {faults or 'none'}")
    return int(ratio > LIMIT or bool(faults))


if __name__ == "__main__":
    sys.exit(main())
