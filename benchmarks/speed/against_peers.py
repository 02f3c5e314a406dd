"""Times coachlite beside Stable-Baselines3, SBX and RL Zoo. Exits 1 if a target is missed.

Usage: python -m benchmarks.speed.against_peers [NAME ...] [--pairs N]. Run it on a quiet Linux machine.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from benchmarks.speed import race
from benchmarks.whole_process import PEERS, measure, peer_python, resolved, train

HERE = Path(__file__).absolute().parent
# How many times faster than each peer coachlite is to be.
TARGETS = {
    "ppo_cartpole_batched": {"sb3": 3, "sbx": 3},
    "ppo_cartpole": {"sb3": 3.5, "sbx": 3},
    "dqn_cartpole": {"sb3": 4.5, "sbx": 2.2},
    "ppo_halfcheetah": {"sb3": 7, "sbx": 7},
    "sac_pendulum": {"sb3": 2.5, "sbx": 1.3},
    "ppo_pong": {"sb3": 1.7},
}
TRIAL_SHARE = 40  # a peer's thread count is chosen in a run this many times shorter
HEADER = ["Workload", "Trainer", "Whole", "Each", "After start-up", "Memory", "Returns", "Ratio", "Target"]


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def cells(runs):
    return [
        f"{median(runs, 'seconds'):.1f} s",
        ", ".join(f"{run['seconds']:.1f}" for run in runs),
        f"{median(runs, 'wall_time'):.1f} s",
        f"{max(run['megabytes'] for run in runs):,.0f} MB",
        ", ".join(f"{run['mean_return']:.0f}" for run in runs),
    ]


def compare(name, python, pairs):
    """The table's rows, and whether the targets hold."""
    workload = HERE / "workloads" / f"{name}.yaml"
    preset = resolved(workload)

    def run_peer(peer, threads, *mode, **changes):
        return measure(
            [python, PEERS / "same_work.py", peer, str(threads), json.dumps(preset | changes), *mode]
        )

    def better_threads(peer):
        short = preset["schedule"] | {"total_steps": preset["schedule"]["total_steps"] // TRIAL_SHARE}
        return min((1, 2), key=lambda count: run_peer(peer, count, "trial", schedule=short)["wall_time"])

    threads = {peer: better_threads(peer) for peer in TARGETS[name]}
    ours, theirs = [], {peer: [] for peer in threads}
    for seed in range(pairs):
        run = train(workload, seed)
        ours.append(run | {"mean_return": run["last_evaluation"]["mean_return"]})
        for peer, runs in theirs.items():
            runs.append(run_peer(peer, threads[peer], seed=seed))
            for count in ("steps", "updates"):
                if run[count] != runs[-1][count]:
                    sys.exit(f"{name}: {run[count]} {count} against {peer}'s {runs[-1][count]}")
        for who, runs in {"coachlite": ours, **theirs}.items():
            print(f"{name}, seed {seed}, {who}:", *cells(runs[-1:]), sep="  ", file=sys.stderr)

    rows, holds = [[f"`{name}`", f"coachlite ({run['threads']})", *cells(ours), "", ""]], True
    for peer, target in TARGETS[name].items():
        ratio = median(theirs[peer], "seconds") / median(ours, "seconds")
        holds &= ratio >= target
        rows.append(["", f"{peer.upper()} ({threads[peer]})", *cells(theirs[peer]), f"{ratio:.2f}", target])
    floor = measure([sys.executable, HERE / "floor.py", json.dumps(preset), str(run["updates"])])
    parts = floor["environment"], floor["products"]
    rows.append(["", "floor", f"{sum(parts):.1f} s", "{:.1f} + {:.1f}".format(*parts), *[""] * 5])
    return rows, holds


def print_rows(*rows):
    print(*(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n", flush=True)


def rival(text):
    agent, threads = text.split(":")
    return agent, int(threads)


def main():
    known = [*TARGETS, *race.RACES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--pairs", type=int, default=3, help="alternating runs of each side of a workload")
    parser.add_argument("--rival", type=rival, metavar="AGENT:THREADS", help="spares a race its trials")
    parser.add_argument("--peer-venv", type=Path, default=HERE.parents[1] / ".venv-peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown name {unknown.pop()}")
    if arguments.rival and len(set(arguments.names) & set(race.RACES)) != 1:
        parser.error("--rival needs the name of one race")
    names, python, all_hold = arguments.names or known, peer_python(arguments.peer_venv.absolute()), True
    if workloads := [name for name in names if name in TARGETS]:
        print_rows(HEADER, ["---"] * len(HEADER))
    for name in workloads:
        rows, holds = compare(name, python, arguments.pairs)
        print_rows(*rows)
        all_hold &= holds
    if races := [name for name in names if name in race.RACES]:
        print()
        print_rows(race.HEADER, ["---"] * len(race.HEADER))
    for name in races:
        row, holds = race.run_race(name, python, arguments.rival)
        print_rows(row)
        all_hold &= holds
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()
