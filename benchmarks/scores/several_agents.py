"""Trains the presets with several agents, and judges each on episodes that no run has seen.

Usage: python -m benchmarks.scores.several_agents [PART ...] [--seeds 0,1,2] [--keep DIR] [--peer-seconds N]

The parts are tictactoe, connect_four, spread, spread_central and spread_sb3. Prints a line for each run.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.whole_process import COACHLITE, PEERS, measure, peer_python, train

RULES = "coachlite.environments.tasks.board_games"
GAMES, EPISODES = 1000, 200
OPPONENTS = {"tictactoe": f"{RULES}:perfect_tic_tac_toe", "connect_four": f"{RULES}:win_or_block"}
# Fewer steps, since `state()` and the wider critic make each one slower.
CENTRAL = ["--set", "agent.central_critic=true", "--set", "schedule.total_steps=350_000"]
PARTS = [*OPPONENTS, "spread", "spread_central", "spread_sb3"]


def board_game(name, seed, folder):
    run = train(f"{name}_ppo", seed, "--run-dir", folder)
    results = []
    for opponent in ("random", OPPONENTS[name]):
        options = ["--opponent", opponent, "--episodes", str(GAMES), "--json", "--quiet"]
        games = json.loads(subprocess.check_output([*COACHLITE, "evaluate", folder, *options]))
        results.append(f"{opponent.rpartition(':')[2]} {games['wins']}-{games['draws']}-{games['losses']}")
    return run, f"won, drew and lost: {', '.join(results)}"


def spread(part, seed, folder, arguments):
    if part == "spread_sb3":
        script = [peer_python(arguments.peer_venv), PEERS / "supersuit_spread.py"]
        run = measure([*script, *map(str, (seed, arguments.peer_seconds, EPISODES))])
        return run, f"return {run['mean_return']:.2f}"
    run = train("simple_spread_ppo", seed, "--run-dir", folder, *CENTRAL * (part == "spread_central"))
    return run, f"return {run['last_evaluation']['mean_return']:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--peer-venv", type=Path, default=PEERS.parents[1] / ".venv-peers")
    parser.add_argument("--peer-seconds", type=float, default=600, help="give it what `spread` took")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {min(unknown)}; there are {', '.join(PARTS)}")
    arguments.peer_venv = arguments.peer_venv.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts or PARTS:
            for seed in arguments.seeds.split(","):
                folder = (arguments.keep or Path(scratch)).absolute() / f"{part}-{seed}"
                run, result = (
                    board_game(part, seed, folder)
                    if part in OPPONENTS
                    else spread(part, seed, folder, arguments)
                )
                print(
                    f"{part}, seed {seed}: {run['steps']:,} steps, {run['seconds']:.0f} s, {result}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
