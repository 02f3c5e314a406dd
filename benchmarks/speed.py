"""Times coachlite beside Stable-Baselines3: whole process, same settings, same number of updates.

Usage: python benchmarks/speed.py [WORKLOAD ...] [--pairs N]. Run it on a quiet machine.
Exits 1 if coachlite is less than twice as fast, or needs more than 1 GB, on any workload.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
COACHLITE = [sys.executable, "-m", "coachlite"]
PEER_PACKAGES = ["torch==2.13.0", "stable-baselines3==2.9.2"]
MIN_RATIO, MAX_MEGABYTES = 2, 1000
TRIAL_SHARE = 20  # the peer's thread count is chosen on this fraction of the steps


def peer_python(folder):
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True, stdout=sys.stderr)
    return python


def measure(command):
    """The JSON that the command prints, with its seconds and peak megabytes."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{command[:4]} failed")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(output) | {"seconds": seconds, "megabytes": megabytes}


def compare(workload, python, pairs):
    preset = json.loads(subprocess.check_output([*COACHLITE, "check", workload, "--json"]))

    def peer(threads, share=1):
        schedule = preset["schedule"] | {"total_steps": preset["schedule"]["total_steps"] // share}
        return measure(
            [python, HERE / "sb3_train.py", json.dumps(preset | {"schedule": schedule}), str(threads)]
        )

    threads = min((1, 2), key=lambda count: peer(count, TRIAL_SHARE)["learning_seconds"])
    ours, theirs = [], []
    for _ in range(pairs):
        with tempfile.TemporaryDirectory() as run_dir:
            ours.append(measure([*COACHLITE, "train", workload, "--run-dir", run_dir, "--json", "--quiet"]))
        theirs.append(peer(threads))
        for count in ("steps", "updates"):
            if ours[-1][count] != theirs[-1][count]:
                sys.exit(f"{workload.stem}: {ours[-1][count]} {count} against the peer's {theirs[-1][count]}")

    our_seconds, their_seconds = (
        statistics.median(run["seconds"] for run in runs) for runs in (ours, theirs)
    )
    ratio, megabytes = their_seconds / our_seconds, max(run["megabytes"] for run in ours)
    returns = f"{ours[0]['last_evaluation']['mean_return']:.0f}, {theirs[0]['mean_return']:.0f}"
    print(
        f"| `{workload.stem}` | {ours[0]['updates']:,} | {our_seconds:.1f} s "
        f"| {their_seconds:.1f} s ({threads}) | {ratio:.1f} | {megabytes:.0f} MB | {returns} |",
        flush=True,
    )
    return ratio >= MIN_RATIO and megabytes <= MAX_MEGABYTES


def main():
    workloads = {path.stem: path for path in sorted((HERE / "workloads").glob("*.yaml"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    parser.add_argument("--pairs", type=int, default=3, help="alternating runs of each side")
    parser.add_argument("--peer-venv", type=Path, default=HERE.parent / ".venv-peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(workloads):
        parser.error(f"unknown workload {unknown.pop()}")
    python = peer_python(arguments.peer_venv)
    print("| Workload | Updates | coachlite | SB3 (threads) | Times faster | Peak memory | Returns |")
    print("|---|---|---|---|---|---|---|")
    passed = [compare(workloads[name], python, arguments.pairs) for name in arguments.workloads or workloads]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
