"""Time to a score: a bundled preset against RL Zoo's tuned settings for its quickest agent."""

import json
import math
import statistics
import sys
from typing import NamedTuple

from benchmarks.whole_process import PEERS, measure, resolved, train

SEEDS = 501, 502, 503, 504, 505  # none was used in tuning
TRIAL_SEED = 500
EPISODES = 20
GIVE_UP_SECONDS = 300
TARGET = 5
HEADER = ["Race", "coachlite", "Each seed", "RL Zoo", "Each seed", "Its agent (threads)", "Times sooner"]


class Race(NamedTuple):
    preset: str
    level: str
    score: float
    every: int  # steps of the simulator between tests
    zoo_agents: str  # all that RL Zoo has settings for. The likely winner is first, as its time caps the rest


RACES = {
    "lunarlander": Race("lunarlander_skip_ppo", "LunarLander-v3", 200, 10_000, "dqn ppo trpo a2c qrdqn ars"),
    "pendulum": Race("pendulum_ddpg", "Pendulum-v1", -200, 1000, "trpo ppo sac crossq tqc a2c td3 ddpg ars"),
}


def log(who, seed, seconds, frames):
    print(f"{who}, seed {seed}: {seconds:.1f} s, {frames:,} frames", file=sys.stderr)


def our_seconds(race, seed):
    frame_skip = resolved(race.preset)["env"]["frame_skip"]
    every = race.every // frame_skip
    test = {"stop_at_return": race.score, "evaluate_every": every, "evaluation_episodes": EPISODES}
    test["evaluation_seeds"] = "fresh"  # RL Zoo's side also tests on fresh seeds
    run = train(race.preset, seed, "--profile", *(f"--set=schedule.{key}={test[key]}" for key in test))
    passed = run["last_evaluation"]["mean_return"] >= race.score
    seconds = run["seconds"] - run["profile"]["evaluating"] if passed else math.inf
    log(race.preset, seed, seconds, run["steps"] * frame_skip)
    return seconds


def zoo_seconds(python, race, agent, threads, seed, give_up_after=GIVE_UP_SECONDS):
    test = {"score": race.score, "every": race.every, "episodes": EPISODES, "give_up_after": give_up_after}
    settings = {"agent": agent, "level": race.level, "seed": seed, "threads": threads} | test
    run = measure([python, PEERS / "zoo_to_score.py", json.dumps(settings)])
    seconds = run["seconds"] - run["testing"] if run["passed"] else math.inf
    log(f"{race.level}, {agent} ({threads})", seed, seconds, run["steps"])
    return seconds


def quickest_in_zoo(python, race):
    """The agent and its threads, from one run of each. A run gives up once it cannot win."""
    trials = {}

    def trial(agent, threads):
        patience = min([GIVE_UP_SECONDS, *trials.values()])
        trials[agent, threads] = zoo_seconds(python, race, agent, threads, TRIAL_SEED, patience)

    for agent in race.zoo_agents.split():
        trial(agent, 1)
    trial(min(trials, key=trials.get)[0], 2)
    return min(trials, key=trials.get)


def run_race(name, python, rival=None):
    """The table's row, and whether the target holds. `rival` is an earlier trial's agent and threads."""
    race = RACES[name]
    agent, threads = rival or quickest_in_zoo(python, race)
    pairs = [(our_seconds(race, seed), zoo_seconds(python, race, agent, threads, seed)) for seed in SEEDS]
    row, medians = [f"`{race.preset}` to {race.score}"], []
    for side in zip(*pairs, strict=True):
        medians.append(statistics.median(side))
        row += [
            f"{medians[-1]:.1f} s",
            ", ".join(f"{seconds:.1f}" for seconds in side).replace("inf", "never"),
        ]
    ratio = medians[1] / medians[0]
    # A rival that mostly fails was not the quickest, so beating it shows nothing.
    return [*row, f"{agent.upper()} ({threads})", f"{ratio:.1f}"], TARGET <= ratio < math.inf
