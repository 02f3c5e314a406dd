"""Times the speed workloads with the working tree and with another commit, in turns.

Usage: python -m benchmarks.speed.against_commit COMMIT [NAME ...] [--pairs 3] [--share 1.0]
`--share` shortens each workload to that share of its steps. Run it on a quiet machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.whole_process import resolved, train

ROOT = Path(__file__).absolute().parents[2]
WORKLOADS = Path("benchmarks/speed/workloads")
NAMES = sorted(path.stem for path in (ROOT / WORKLOADS).glob("*.yaml"))


def check_out(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def seconds(tree, name, steps, seed):
    """Each tree runs its own copy of the workload, since an older one may not know today's keys."""
    (preset,) = tree.glob(f"benchmarks/**/{name}.yaml")
    with mock.patch.dict(os.environ, PYTHONPATH=str(tree)):
        return train(preset, seed, "--set", f"schedule.total_steps={steps}")["seconds"]


def compare(name, other, pairs, share):
    steps = round(resolved(ROOT / WORKLOADS / f"{name}.yaml")["schedule"]["total_steps"] * share)
    times = {other: [], ROOT: []}
    for seed in range(pairs):
        for tree in reversed(times) if seed % 2 else times:
            times[tree].append(seconds(tree, name, steps, seed))
    before, after = (statistics.median(each) for each in times.values())
    cells = [", ".join(f"{value:.1f}" for value in each) for each in times.values()]
    print(f"| `{name}` | {steps:,} | {' | '.join(cells)} | {after / before:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown name {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        check_out(arguments.commit, folder)
        for tree in (Path(folder), ROOT):  # so that neither side's first run pays for compiling bytecode
            subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "coachlite"], check=True)
        print(f"| Workload | Steps | Seconds at {arguments.commit} | Seconds now | Ratio of medians |")
        print("|---|---|---|---|---|")
        for name in arguments.names or NAMES:
            compare(name, Path(folder), arguments.pairs, arguments.share)


if __name__ == "__main__":
    main()
