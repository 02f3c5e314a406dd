"""A machine that wears out, small enough for the value of any policy to be worked out exactly.

Running it earns less as it wears. A repair costs, and makes it new. The most worn machine may break,
which ends the episode, and a time limit ends the others. A policy is its chance of a repair at each wear.
"""

import numpy as np
import polars as pl
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.policy.exploration.outputs import ActionLogits

LEVELS, LIMIT, DISCOUNT = 5, 10, 0.95
WEARS, BREAKS = 0.6, 0.5
EARNINGS, REPAIR, BREAKDOWN = 1 - 0.15 * np.arange(LEVELS), -0.5, -2.0
LOGGED = np.array([0.1, 0.1, 0.5, 0.6, 0.6])
CAREFUL = np.array([0.05, 0.2, 0.7, 0.9, 0.9])  # taken greedily, it repairs from a wear of 2


def true_value(repairs, limit=LIMIT):
    values = np.zeros(LEVELS)
    for _ in range(limit):
        running = EARNINGS + DISCOUNT * (WEARS * np.append(values[1:], values[-1]) + (1 - WEARS) * values)
        running[-1] = BREAKS * BREAKDOWN + (1 - BREAKS) * running[-1]
        values = repairs * (REPAIR + DISCOUNT * values[0]) + (1 - repairs) * running
    return values.mean()


def record(episodes, rng, repairs=LOGGED):
    """A log, as a data frame."""
    episode, wear, steps = np.arange(episodes), rng.integers(LEVELS, size=episodes), []
    for _ in range(LIMIT):
        repair = rng.random(len(wear)) < repairs[wear]
        broken = ~repair & (wear == LEVELS - 1) & (rng.random(len(wear)) < BREAKS)
        step = {
            "episode": episode,
            "obs_0": wear,
            "action": repair.astype(int),
            "reward": np.select([repair, broken], [REPAIR, BREAKDOWN], EARNINGS[wear]),
            "terminated": broken,
            "action_probability": np.where(repair, repairs[wear], 1 - repairs[wear]),
        }
        steps.append(pl.DataFrame(step))
        wear = np.where(repair, 0, np.minimum(wear + (rng.random(len(wear)) < WEARS), LEVELS - 1))
        episode, wear = episode[~broken], wear[~broken]
    return pl.concat(steps).sort("episode", maintain_order=True)


class Mechanic:
    """Stands in for a trained policy."""

    spaces = Spaces(Observations.of(spaces.Box(0, LEVELS, (1,))), Actions.of(spaces.Discrete(2)))

    def choose(self, inputs, exploration):
        repairs = CAREFUL[inputs.observation[:, 0].astype(int)]
        logits = np.log(np.stack([1 - repairs, repairs], 1))
        return exploration.choose(ActionLogits(logits, self.spaces.actions, None), inputs), {}
