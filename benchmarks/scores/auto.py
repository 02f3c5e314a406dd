"""Scores `coachlite train LEVEL --seconds N`, with nothing else set. Exits 1 if a target is missed.

    python -m benchmarks.scores.auto [PART ...] [--seeds 0 1 2]

Run it on a quiet machine. All the parts take three to four hours.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import coachlite
from benchmarks.whole_process import COACHLITE, PEERS, measure, peer_python, train
from coachlite.environments.tasks import HELD_OUT, TUNING
from coachlite.experiments.benchmark import Scale

SUITE_SECONDS = 30
HIDES_ITS_STATE = "Gearbox"
LANDER = "LunarLander-v3"
RETURNS = {
    LANDER: 200,
    "HalfCheetah-v5": 9535,
    "Hopper-v5": 2326,
    "Walker2d-v5": 3863,
    "Ant-v5": 4616,
    "MinAtar/Breakout-v1": 28,
    "MinAtar/SpaceInvaders-v1": 131,
}
# These have no target, and get the default time. They show whether the rules serve other simulators.
OTHERS = ["BipedalWalker-v3", "InvertedDoublePendulum-v5", "Pusher-v5", "Reacher-v5", "Swimmer-v5"]
PARTS = ["suite", "few-steps", *RETURNS, *OTHERS, "peer"]


def trained(level, seeds, options, judge, folder):
    """Prints a row, and returns the median score and the longest time."""
    name, runs, scores = level.rpartition(":")[2], [], []
    for seed in seeds:
        run_dir = folder / f"{name.replace('/', '-')}-{seed}"
        runs.append(train(level, seed, "--run-dir", run_dir, *options))
        scores.append(judge(run_dir))
    steps, seconds = statistics.median(run["steps"] for run in runs), max(run["seconds"] for run in runs)
    print_row(name, scores, f"{steps:,.0f} steps", f"{seconds:.1f} s")
    return statistics.median(scores), seconds


def print_row(name, scores, *others):
    each = ", ".join(f"{score:,.2f}" for score in scores)
    print("|", " | ".join([name, f"{statistics.median(scores):,.2f} ({each})", *others]), "|", flush=True)


def suite(seeds, folder, *options):
    """The median score of each task, and the longest time."""
    results = {}
    for task in (*TUNING, *HELD_OUT):
        scale, level = Scale(task), f"coachlite.environments.tasks:{task.__name__}"
        results[task.__name__] = trained(
            level, seeds, options, lambda run, s=scale: s.score(coachlite.load_policy(run)), folder
        )
    scores = {name: score for name, (score, _) in results.items()}
    print(f"Median: {statistics.median(scores.values()):.2f}")
    return scores, max(seconds for _, seconds in results.values())


def mean_return(run):
    command = [*COACHLITE, "evaluate", run, "--episodes", "20", "--json", "--quiet"]
    return json.loads(subprocess.check_output(command))["mean_return"]


def peer(python, seeds):
    for normalized in (False, True):
        print("With VecNormalize and rescaled actions:" if normalized else "With its defaults:")
        for task in (*TUNING, *HELD_OUT):
            scale = Scale(task)
            job = {"task": task.__name__, "seconds": SUITE_SECONDS, "normalized": normalized}
            jobs = (json.dumps(job | {"seed": seed, "episodes": len(scale.seeds)}) for seed in seeds)
            runs = [measure([python, PEERS / "in_time.py", each]) for each in jobs]
            print_row(task.__name__, [scale.of_return(run["mean_return"]) for run in runs])


def meets_targets(part, options, folder):
    if part == "suite":
        scores, seconds = suite(options.seeds, folder, "--seconds", str(SUITE_SECONDS))
        least = min(score for name, score in scores.items() if name != HIDES_ITS_STATE)
        return statistics.median(scores.values()) >= 0.95 and least >= 0.85 and seconds <= 1.1 * SUITE_SECONDS
    if part == "few-steps":
        scores, _ = suite(options.seeds, folder, "--set", "schedule.total_steps=10_000")
        return statistics.median(scores.values()) >= 0.85
    if part in OTHERS:
        trained(part, options.seeds, [], mean_return, folder)
        return True
    if part == "peer":
        peer(peer_python(options.peer_venv), options.seeds)
        return True
    if part != LANDER and not options.long_seconds:
        clock = measure([peer_python(options.peer_venv), PEERS / "in_time.py", "clock"])
        options.long_seconds = round(clock["seconds"])
    budget = SUITE_SECONDS if part == LANDER else options.long_seconds
    score, seconds = trained(part, options.seeds, ["--seconds", str(budget)], mean_return, folder)
    return score >= RETURNS[part] and seconds <= 1.1 * budget


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer-venv", type=Path, default=PEERS.parents[1] / ".venv-peers")
    parser.add_argument(
        "--long-seconds",
        type=int,
        help="by default, Stable-Baselines3's for 30,000 steps of SAC on HalfCheetah",
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    missed = []
    for part in options.parts or PARTS:
        print(f"\n{part}", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(options.keep or temporary).absolute() / part
            missed += [] if meets_targets(part, options, folder) else [part]
    print(f"\nMissed: {', '.join(missed) or 'nothing'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
