"""Measures a new process that loads a dense policy and acts once, beside one that imports Gymnasium.

Usage: python -m benchmarks.speed.policy_start [RUN]. By default it trains PPO on CartPole for a moment first.
Exits 1 if the process peaks at 150 MB or more, or takes three times as long as that import.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS, MOST_MEGABYTES, MOST_RATIO = 11, 150, 3
ACT_ONCE = """
import sys
import numpy as np
from coachlite import load_policy

policy = load_policy(sys.argv[1])
policy.act(np.zeros(int(sys.argv[2]), np.float32))
"""
SIZE = """
import sys, pathlib
from coachlite.environments.spaces.description import Spaces
from coachlite.runs.checkpoints import Checkpoints

print(Spaces.from_state(Checkpoints(pathlib.Path(sys.argv[1])).load_policy()["spaces"]).observations.shape[0])
"""


def measure(*arguments):
    """Seconds and peak megabytes. A child's peak starts at its parent's, so this process imports little."""
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", *arguments])
    _, status, usage = os.wait4(child.pid, 0)
    seconds, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(child.returncode)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main(run=None):
    with tempfile.TemporaryDirectory() as scratch:
        if run is None:
            run = str(Path(scratch, "run"))
            train = [
                "train",
                "cartpole_ppo",
                "--run-dir",
                run,
                "--set",
                "schedule.total_steps=2048",
                "--quiet",
            ]
            subprocess.run([sys.executable, "-m", "coachlite", *train], check=True, stdout=subprocess.DEVNULL)
        size = subprocess.check_output([sys.executable, "-c", SIZE, run], text=True)
        pairs = [(measure("import gymnasium"), measure(ACT_ONCE, run, size)) for _ in range(PAIRS)]
    floor, seconds = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    megabytes = max(acting[1] for _, acting in pairs)
    print(f"import gymnasium: {floor:.2f} s")
    print(f"load and act:     {seconds:.2f} s, {seconds / floor:.1f} times that (target: under {MOST_RATIO})")
    print(f"peak memory:      {megabytes:.0f} MB (target: under {MOST_MEGABYTES})")
    return megabytes >= MOST_MEGABYTES or seconds >= MOST_RATIO * floor


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
