"""The columns of transitions, and the minibatches that a memory gives for learning."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Columns = dict[str, np.ndarray]
# Maps stored rewards, and any intrinsic rewards, to the rewards that the agent learns from.
RewardRule = Callable[[np.ndarray, np.ndarray | None], np.ndarray]

INTRINSIC_REWARD = "action_intrinsic_reward"
# True where a copy spent the step on resetting. The row is stored to keep the layout, but never learned from.
AUTORESET = "autoreset"
# Stored columns that an agent does not see, since they are combined into a batch's `reward` and `discount`.
FOLDED = ("reward", INTRINSIC_REWARD, "terminated", "truncated", "episode_start", AUTORESET)


class Minibatches(NamedTuple):
    """The minibatches for a series of updates, which run in one compiled TensorFlow call.

    From replay, each column is [update, batch, ...]. From a rollout each is [time, environment, ...],
    and `positions` is [update, batch] of rows in the flattened rollout.
    """

    columns: Columns
    positions: np.ndarray | None = None
    rows: np.ndarray | None = None  # from replay: each transition's row in the table
    updates: int | None = None  # run only the first this many updates; None runs them all
    on_errors: Callable[[np.ndarray], None] | None = None  # is called with each transition's `td_error`


def transitions_of(column: np.ndarray, steps: Columns) -> np.ndarray:
    """Flattens a column of [time, environment, ...] to a row for each transition, without reset rows."""
    return column[~steps[AUTORESET]] if AUTORESET in steps else column.reshape(-1, *column.shape[2:])


def joined(parts: list[Columns]) -> Columns:
    """Concatenates along the first axis. A column that a part lacks is filled with zeros."""
    if len(parts) == 1:
        return parts[0]
    examples = max(parts, key=len)

    def column(part: Columns, name: str) -> np.ndarray:
        if name in part:
            return part[name]
        return np.zeros((len(part["terminated"]), *examples[name].shape[1:]), examples[name].dtype)

    return {name: np.concatenate([column(part, name) for part in parts]) for name in examples}
