"""Trains each technique and a control without it, on the same budget, and prints a table.

Usage: python -m benchmarks.scores.controls [--seeds 101,102,103] [--runs FILE]
Exits 1 unless every technique's median return beats its control's and reaches its preset's `expect`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import coachlite
from coachlite.system.process import prepare_for_libraries

# The technique, its preset, its control, and the changes to the preset that make the control.
COMPARISONS = [
    ("Hindsight", "bitflip_dqn_hindsight", "Uniform replay", {"memory.type": "Uniform"}),
    (
        "Bootstrapped DQN",
        "chain_bootstrappeddqn",
        "Epsilon-greedy Double DQN",
        {
            "exploration.type": "EGreedy",
            "agent.heads": 1,
            "agent.mask_probability": 1,
            "agent.prior_scale": 0,
        },
    ),
    ("RND", "chain_ppo_distillation", "No bonus", {"exploration.distillation": None}),
]


def train(preset, overrides, seed):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as run_dir:
        overrides = {"seed": seed, "compute.threads": 1, **overrides}
        parameters = coachlite.load_preset(preset, overrides=overrides, run_dir=run_dir)
        summary = coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve()
    return {
        "return": summary.last_evaluation.mean_return,
        "steps": summary.steps,
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def median(runs):
    return statistics.median(run["return"] for run in runs)


def cell(runs):
    each = ", ".join(f"{run['return']:.3g}" for run in runs)
    return f"**{median(runs):.3g}** ({each})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[101, 102, 103])
    parser.add_argument("--runs", type=Path, help="also write every run's figures to this JSON file")
    arguments = parser.parse_args()
    prepare_for_libraries(verbose=False)
    print("| Part | Preset | Steps | Return | Control | Control's return |\n|---|---|---|---|---|---|")
    runs, passed = {}, True
    for part, preset, control, changes in COMPARISONS:
        own, other = ([train(preset, each, seed) for seed in arguments.seeds] for each in ({}, changes))
        runs[preset] = {"seeds": arguments.seeds, "part": own, "control": other}
        print(
            f"| {part} | `{preset}` | {own[0]['steps']:,} | {cell(own)} | {control} | {cell(other)} |",
            flush=True,
        )
        passed &= median(other) < median(own) >= coachlite.load_preset(preset).expect.min_return
    if arguments.runs:
        arguments.runs.write_text(json.dumps(runs))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
