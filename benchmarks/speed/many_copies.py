"""Times the batched workload on 1,024 plain environments, beside their bare steps and the updates.

Usage: python -m benchmarks.speed.many_copies [--steps N].
Exits 1 if it takes over twice as long as those two.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.whole_process import COACHLITE, resolved

WORKLOAD = Path(__file__).absolute().parent / "workloads" / "ppo_cartpole_batched.yaml"
LIMIT = 2


def bare_seconds(level, copies, steps):
    """A rule balances the pole, so that resets are as rare as under a trained policy."""
    environments = [gymnasium.make(level, disable_env_checker=True) for _ in range(copies)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(environments)]
    seconds = 0.0
    for _ in range(steps // copies):
        actions = (np.array(observations) @ [0.1, 0.5, 5, 1] > 0).astype(int).tolist()
        started, observations = time.perf_counter(), []
        for env, action in zip(environments, actions, strict=True):
            observation, _, terminated, truncated, _ = env.step(action)
            observations.append(env.reset()[0] if terminated or truncated else observation)
        seconds += time.perf_counter() - started
    return seconds


def main():
    preset = resolved(WORKLOAD)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=preset["schedule"]["total_steps"])
    steps = parser.parse_args().steps
    options = ["--set", "env.batched=false", "--set", f"schedule.total_steps={steps}", "--profile", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [*COACHLITE, "train", WORKLOAD, *options]
        said = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
        whole = time.perf_counter() - started
    updates = float(re.search(r"^updates +([\d.]+) s", said, re.MULTILINE)[1])
    bare = bare_seconds(preset["env"]["level"], preset["env"]["num_envs"], steps)
    ratio = whole / (bare + updates)
    print(said, f"Whole {whole:.1f} s, bare steps {bare:.1f} s, updates {updates:.1f} s: {ratio:.2f} times")
    return ratio > LIMIT


if __name__ == "__main__":
    sys.exit(main())
