"""Types and helpers for transitions that are stored as named columns, and for minibatches of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Columns = dict[str, np.ndarray]
# Maps stored rewards, and any intrinsic rewards, to the rewards that the agent learns from.
RewardRule = Callable[[np.ndarray, np.ndarray | None], np.ndarray]

INTRINSIC_REWARD = "action_intrinsic_reward"
# This column is true where a copy of the environment spent the step on resetting. Such a row is stored so
# that every step has a row for each copy, but it is never learned from.
AUTORESET = "autoreset"
# Stored columns that an agent does not see, since they are combined into a batch's `reward` and `discount`.
FOLDED = ("reward", INTRINSIC_REWARD, "terminated", "truncated", "episode_start", AUTORESET)


class Minibatches(NamedTuple):
    """The minibatches for a series of updates, which run in one compiled TensorFlow call.

    If they come from replay, each column has the axes [update, batch, ...]. If they come from a rollout, each
    column holds the whole rollout as [time, environment, ...]. `positions` then has the axes [update, batch],
    and holds indices into the flattened rollout.
    """

    columns: Columns
    positions: np.ndarray | None = None
    rows: np.ndarray | None = None  # from replay: each transition's row in the table
    updates: int | None = None  # if set, only this many of the updates are run
    on_errors: Callable[[np.ndarray], None] | None = None  # is called with each transition's `td_error`


def transitions_of(column: np.ndarray, steps: Columns) -> np.ndarray:
    """Flattens a column of [time, environment, ...] to one row per transition, dropping `AUTORESET` rows."""
    return column[~steps[AUTORESET]] if AUTORESET in steps else column.reshape(-1, *column.shape[2:])


def joined(parts: list[Columns]) -> Columns:
    """Concatenates several dicts of columns along the first axis. A missing column is filled with zeros."""
    if len(parts) == 1:
        return parts[0]
    examples = max(parts, key=len)

    def column(part: Columns, name: str) -> np.ndarray:
        if name in part:
            return part[name]
        return np.zeros((len(part["terminated"]), *examples[name].shape[1:]), examples[name].dtype)

    return {name: np.concatenate([column(part, name) for part in parts]) for name in examples}
