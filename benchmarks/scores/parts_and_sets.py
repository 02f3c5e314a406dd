"""Scores agents on actions with parts and sets, and on the usual workarounds. Exits 1 if a target is missed.

    python -m benchmarks.scores.parts_and_sets [PART ...] [--seeds 0 1 2]

All the parts take about an hour on one core.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import coachlite
from coachlite.environments.tasks import Milling, PaintShop
from coachlite.experiments.benchmark import Scale

AUTO_SECONDS = 30
SELECTS = {"level": PaintShop, "action_selects": "jobs"}


class BoxedMilling(Milling):
    """The action forced into one Box, whose first entry is rounded down to a mill."""

    action_space = spaces.Box(np.float32([0, 40]), np.float32([4, 280]))

    def step(self, action):
        return super().step({"mill": min(int(action[0]), 3), "rate": action[1]})


class PaddedPaintShop(PaintShop):
    """The jobs padded into a flat vector, with a flag for each place, and a mask for the empty ones."""

    observation_space = spaces.Dict(
        flags=spaces.MultiBinary(3 + 10 * 4),
        numbers=spaces.Box(0, np.inf, (30,)),
        action_mask=spaces.MultiBinary(10),
    )

    def _observation(self):
        flags, numbers, count = np.zeros((10, 4), np.int8), np.zeros((10, 3), np.float32), len(self.jobs)
        flags[np.arange(count), self.jobs[:, 0].astype(int)] = flags[:count, 3] = 1
        numbers[:count] = self.jobs[:, 1:]
        colour = np.arange(3) == self.colour
        return {"flags": np.append(colour, flags), "numbers": numbers.ravel(), "action_mask": flags[:, 3]}


class Van(gymnasium.Env):
    """Park a van to minimise the customers' squared walking distance. It sees a set, and acts in a Box."""

    observation_space = spaces.Sequence(
        spaces.Box(0, np.inf, (3,)), stack=True
    )  # metres east and north, visits
    action_space = spaces.Box(0, 2000, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.customers = self.np_random.uniform(
            (0, 0, 1), (2000, 2000, 9), (self.np_random.integers(1, 11), 3)
        )
        return self.customers, {}

    def step(self, action):
        squares = np.square(self.customers[:, :2] - action).sum(1)
        return self.customers, -np.average(squares, weights=self.customers[:, 2]), True, False, {}

    def reference_action(self):
        return np.average(self.customers[:, :2], 0, self.customers[:, 2])


@functools.cache
def scale(task, **kwargs):
    return Scale(functools.partial(task, **kwargs), steps=2000 if task is Van else 20_000)


def score(run, task, played_as=None, **kwargs):
    """`played_as` is the same task in other spaces, with the same episodes."""
    own, policy = scale(task, **kwargs), coachlite.load_policy(run)
    return own.score(policy, played_as and played_as(**kwargs))


def reference_rule(observation):
    shop, jobs = PaintShop(), observation["jobs"]
    shop.colour = observation["colour"]
    shop.jobs = np.column_stack([jobs[key] for key in ("colour", "minutes", "due", "penalty")])
    return shop.reference_action()


def cloned(seed, folder):
    """Clones the reference rule from a trace of about 6,000 steps."""
    trace, env = folder.with_suffix(".csv"), SELECTS | {"max_items": 10}
    parameters = coachlite.load_preset({"env": env, "agent": {"type": "PPO"}, "seed": seed})
    untrained = coachlite.create_agent(coachlite.create_environment(parameters), parameters)
    untrained.evaluate(300, baselines=[reference_rule], trace=trace)
    dataset = {"path": str(trace), "policy": "reference_rule"}
    return {"env": env, "agent": "BC", "dataset": dataset, "schedule": {"total_steps": 2000}}


def on_paint_shop(run):
    return {"10 jobs": score(run, PaintShop), "30 jobs": score(run, PaintShop, jobs=30)}


def on_milling(run):
    return {"": score(run, Milling)}


# Each part's arguments for `train`, how it is scored, and the least score that each seed must reach.
TIMED = {"agent": "Auto", "schedule": {"budget_seconds": AUTO_SECONDS}}
PARTS = {
    "ppo-milling": ({"env": Milling, "agent": "PPO"}, on_milling, {"": 0.9}),
    "ppo-boxed": (
        {"env": BoxedMilling, "agent": "PPO"},
        lambda run: {"": score(run, Milling, BoxedMilling)},
        {},
    ),
    "ppo-paint": ({"env": SELECTS, "agent": "PPO"}, on_paint_shop, {"10 jobs": 0.9, "30 jobs": 0.85}),
    "ppo-padded": (
        {"env": PaddedPaintShop, "agent": "PPO"},
        lambda run: {"10 jobs": score(run, PaintShop, PaddedPaintShop)},
        {},
    ),
    "dqn-paint": (
        {"env": SELECTS, "agent": "DQN", "schedule": {"total_steps": 10_000}},
        on_paint_shop,
        {"10 jobs": 0.5},
    ),
    "bc-paint": (cloned, on_paint_shop, {"10 jobs": 0.5}),
    "sac-van": (
        {"env": Van, "agent": "SAC", "schedule": {"total_steps": 4000}},
        lambda run: {"": score(run, Van)},
        {"": 0.5},
    ),
    "auto-milling": ({"env": Milling, **TIMED}, on_milling, {}),
    "auto-paint": ({"env": SELECTS, **TIMED}, on_paint_shop, {}),
}


def meets_targets(part, seeds, folder):
    arguments, judge, targets = PARTS[part]
    scores, steps, seconds = [], [], []
    for seed in seeds:
        run = folder / f"{part}-{seed}"
        given, start = arguments(seed, run) if callable(arguments) else arguments, time.monotonic()
        steps.append(coachlite.train(**given, seed=seed, run_dir=run).steps)
        seconds.append(time.monotonic() - start)
        scores.append(judge(run))
    for name in scores[0]:
        each = [own[name] for own in scores]
        cells = [
            f"{part} {name}".strip(),
            f"{statistics.median(each):.2f} ({', '.join(f'{own:.2f}' for own in each)})",
            f"{statistics.median(steps):,.0f} steps",
            f"{statistics.median(seconds):.0f} s",
        ]
        print("|", " | ".join(cells), "|", flush=True)
    return all(own[name] >= least for own in scores for name, least in targets.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        missed = [
            part for part in options.parts or PARTS if not meets_targets(part, options.seeds, Path(folder))
        ]
    print(f"Missed: {', '.join(missed) or 'nothing'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
