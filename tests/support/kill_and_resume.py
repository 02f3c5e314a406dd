"""Kills DQN, PPO and SAC runs by SIGKILL at random moments, resumes them, and compares with unbroken runs.

    python tests/support/kill_and_resume.py [--kills 20] [--agents DQN PPO SAC] [--seed 0]

Every launch is the same `coachlite train --resume` command. The kills are spread over the run, and aim in
turn at a save, at training, at training again, and at the resume itself. Exits 1 if anything differs.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from run_contents import differences

from coachlite.runs.folder import RunFolder
from coachlite.system.process import prepare_for_libraries

CHECKPOINT_EVERY = 250  # no multiple of a collection period, so checkpoints fall inside them
CHECKPOINTS_PER_KILL, CHECKPOINTS_TO_SPARE = 4, 8
NORMALIZED = {"normalize_observation": True, "normalize_reward": True}
REPLAYED = {"batch_size": 16, "train_every": 16, "updates_per_train": 2}
PRESETS: dict[str, dict[str, Any]] = {
    "DQN": {
        "env": {"level": "CartPole-v1"},
        "agent": {**REPLAYED, "n_step": 3, "updates_per_target_copy": 20},
        "memory": {"type": "Prioritized", "capacity": 2000},
        "schedule": {"heatup_steps": 300},
    },
    "PPO": {
        "env": {"level": "CartPole-v1", "num_envs": 3, **NORMALIZED},
        "agent": {"rollout_steps_per_env": 32, "batch_size": 32, "learning_rate": {"from": 1e-3, "to": 0}},
    },
    "SAC": {
        "env": {"level": "Pendulum-v1", "num_envs": 2, **NORMALIZED},
        "agent": REPLAYED,
        "memory": {"capacity": 2000},
        "schedule": {"heatup_steps": 300},
    },
}
AIMS = ("saving", "training", "training", "resuming")


def preset_for(agent: str, kills: int) -> dict[str, Any]:
    preset = PRESETS[agent]
    schedule = {
        "total_steps": (kills * CHECKPOINTS_PER_KILL + CHECKPOINTS_TO_SPARE) * CHECKPOINT_EVERY,
        "checkpoint_every": CHECKPOINT_EVERY,
        "evaluate_every": 600,
        "evaluation_episodes": 1,
        "log_every": 100,
    }
    return preset | {
        "seed": 0,
        "agent": {"type": agent, **preset["agent"]},
        "network": {"hidden": [16]},
        "compute": {"threads": 1},
        "schedule": schedule | preset.get("schedule", {}),
    }


def arguments_for(preset: Path, run: Path) -> list[str]:
    return ["train", str(preset), "--run-dir", str(run), "--resume", "--quiet"]


def run_command(arguments: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv[1:] = arguments
    runpy.run_module("coachlite", run_name="__main__")


def launch(preset: Path, run: Path) -> Any:
    """A new process, from a server that has imported TensorFlow but never run it, which saves seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras"])
    process = context.Process(target=run_command, args=(arguments_for(preset, run),))
    process.start()
    return process


def saved_step(run: Path) -> int:
    return max((int(path.name.split("-")[1]) for path in run.glob("checkpoints/step-*")), default=0)


def drafts(run: Path) -> set[Path]:
    """What a save or a pruning leaves while it is under way."""
    return set(run.glob("checkpoints/.*.unfinished"))


def kill_once(preset: Path, run: Path, aim: str, after_step: int, rng: random.Random) -> str:
    """Returns where the kill fell, as the folder shows it afterwards."""
    step_before, drafts_before = saved_step(run), drafts(run)
    process = launch(preset, run)

    def wait_until(condition: Callable[[], object]) -> None:
        while process.is_alive() and not condition():
            time.sleep(0.002)

    try:
        wait_until(RunFolder(run).is_training)
        if aim != "resuming":
            wait_until(lambda: saved_step(run) > max(step_before, after_step))
            wait_until(lambda: not drafts(run))
        if aim == "saving":
            wait_until(lambda: drafts(run))
        time.sleep(rng.uniform(0, {"saving": 0.004, "training": 0.04, "resuming": 0.05}[aim]))
    finally:
        process.kill()
        process.join()
    if process.exitcode != -signal.SIGKILL:
        sys.exit(f"{run.name} ended by itself, with exit status {process.exitcode}, before it was killed")
    if drafts(run) - drafts_before:
        return "saving"
    return "training" if saved_step(run) > step_before else "resuming"


def trial(agent: str, kills: int, folder: Path, rng: random.Random) -> tuple[Counter[str], list[str]]:
    """Where the kills fell, and what differs from the unbroken run."""
    preset, unbroken, killed = folder / f"{agent}.yaml", folder / f"{agent} unbroken", folder / agent
    preset.write_text(json.dumps(preset_for(agent, kills)))
    command = [sys.executable, "-m", "coachlite", *arguments_for(preset, unbroken)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    moments: Counter[str] = Counter()
    for number in range(kills):
        after_step = int((number * CHECKPOINTS_PER_KILL + rng.uniform(0, 3)) * CHECKPOINT_EVERY)
        moments[kill_once(preset, killed, AIMS[number % len(AIMS)], after_step, rng)] += 1
    last = launch(preset, killed)
    last.join()
    if last.exitcode:
        sys.exit(f"{killed.name} ended with exit status {last.exitcode}")
    return moments, differences(unbroken, killed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20, help="for each agent")
    parser.add_argument("--agents", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    options = parser.parse_args()
    prepare_for_libraries(verbose=False)
    rng, failed = random.Random(options.seed), False
    print("| Agent | Kills in training | In saving | In resuming | Against the unbroken run |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for agent in options.agents:
            moments, differing = trial(agent, options.kills, Path(folder), rng)
            counts = " | ".join(str(moments[moment]) for moment in ("training", "saving", "resuming"))
            verdict = f"differs in {', '.join(differing)}" if differing else "identical"
            print(f"| {agent} | {counts} | {verdict} |", flush=True)
            failed |= bool(differing)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
