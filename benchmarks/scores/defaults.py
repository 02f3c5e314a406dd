"""Checks that every agent, from its defaults alone, learns an easy task that it was not tuned on.

Usage: python -m benchmarks.scores.defaults [AGENT ...] [--seeds 0,1,2].
Exits 1 if any run does not learn in time.
An agent that learns from a dataset gets a log in which half of the answers are random; `BC` gets a good one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.agent import ReplayAgentSettings

GOAL = 0.9
VALUES, CHOICES = (0.6, -0.6, 0.1), (2, 0, 1)  # the right answers, by cue
STEPS, OFF_POLICY_CONTINUOUS_STEPS = 40_000, 6_000


class DelayedCue(gymnasium.Env):
    """The first step shows one of three cues, and its action is the answer. The reward comes 3 steps later.

    A right answer earns 1 and a wrong one 0. A continuous answer earns 1 minus its distance from the
    cue's own value, so that 0.9 needs an error below a twentieth of the range. Chance earns about 0.35.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (8,))

    def __init__(self, continuous):
        self.continuous = continuous
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,)) if continuous else gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time, self.earned = self.np_random.integers(3), 0, 0.0
        return self._observation(), {}

    def _observation(self):
        cue = np.eye(3)[self.cue] * (self.time == 0)
        return np.concatenate([cue, np.eye(5)[self.time, :4], [self.earned]], dtype=np.float32)

    def step(self, action):
        if self.time == 0 and self.continuous:
            self.earned = max(0.0, 1 - abs(float(action[0]) - VALUES[self.cue]))
        elif self.time == 0:
            self.earned = float(action == CHOICES[self.cue])
        self.time += 1
        over = self.time == 4
        return self._observation(), self.earned * over, over, False, {}


def write_log(continuous, skill, path):
    """A share `skill` of the answers is right, or nearly so. The others are random."""
    env, rng = DelayedCue(continuous), np.random.default_rng(0)
    env.action_space.seed(0)
    with path.open("w") as file:
        print("episode", *(f"obs_{n}" for n in range(8)), "action,reward,terminated", sep=",", file=file)
        for episode in range(1000):
            (observation, _), over = env.reset(seed=episode), False
            while not over:
                action = env.action_space.sample()
                if env.time == 0 and rng.random() < skill:
                    action = [VALUES[env.cue] + rng.normal(0, 0.05)] if continuous else CHOICES[env.cue]
                following, reward, over, *_ = env.step(action)
                print(episode, *observation, *np.ravel(action), reward, over, sep=",", file=file)
                observation = following


def steps_to_learn(name, continuous, limit, seed):
    """The step of the first evaluation that reaches the goal, or the best return if none does."""
    preset = {
        "seed": seed,
        "env": {"level": "__main__:DelayedCue", "kwargs": {"continuous": continuous}},
        "agent": {"type": name},
        "compute": {"threads": 1},  # so that results do not depend on the number of cores
        "schedule": {
            "total_steps": limit,
            "evaluate_every": 500,
            "evaluation_episodes": 60,
            "stop_at_return": GOAL,
        },
    }
    agent_class = AGENTS.find(name)[1]
    with tempfile.TemporaryDirectory() as folder:
        if agent_class.learns_offline:
            log = Path(folder, "log.csv")
            write_log(continuous, 1.0 if agent_class.imitates else 0.5, log)
            preset["dataset"] = {"path": str(log)}
        parameters = coachlite.load_preset(preset, run_dir=Path(folder, "run"))
        summary = coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve()
    learned = summary.last_evaluation.reaches(GOAL) and summary.steps <= limit
    return f"{summary.steps:,}" if learned else f"no ({summary.best_evaluation.mean_return:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", metavar="AGENT")
    parser.add_argument("--seeds", default="0,1,2")
    arguments = parser.parse_args()
    print(f"| Agent | Actions | Steps allowed | Steps to reach {GOAL}, by seed |\n|---|---|---|---|")
    results = []
    for name in arguments.agents or AGENTS.names():
        agent_class = AGENTS.find(name)[1]
        for kind in sorted({"discrete", "continuous"} & set(agent_class.action_kinds), reverse=True):
            continuous, off_policy = (
                kind == "continuous",
                issubclass(agent_class.Settings, ReplayAgentSettings) or agent_class.learns_offline,
            )
            limit = OFF_POLICY_CONTINUOUS_STEPS if continuous and off_policy else STEPS
            found = [
                steps_to_learn(name, continuous, limit, int(seed)) for seed in arguments.seeds.split(",")
            ]
            print(f"| {name} | {kind} | {limit:,} | {'; '.join(found)} |", flush=True)
            results += found
    sys.exit(any(result.startswith("no") for result in results))


if __name__ == "__main__":
    main()
