"""The arguments of an agent's `update`: `Batch`, which is a minibatch, and `Now`."""

import itertools
from typing import Any

import tensorflow as tf

from coachlite.system.seeds import derive_seed


class Batch(dict[str, tf.Tensor]):
    """Transitions as a dict of columns, which can also be read as attributes.

    The attributes `action_mask` and `next_action_mask` are None if the environment has no action masks.
    """

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in ("action_mask", "next_action_mask"):
            return None
        raise AttributeError(f"The batch has no column {name!r}. It has {', '.join(self)}.")

    # The following methods are for rollouts, whose columns are [time, environment, ...].

    def flattened(self) -> "Batch":
        return Batch({name: tf.reshape(column, [-1, *column.shape[2:]]) for name, column in self.items()})

    def unflatten(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows, [*self.observation.shape[:2], *rows.shape[1:]])

    def rows(self, positions: tf.Tensor) -> "Batch":
        return Batch({name: tf.gather(column, positions) for name, column in self.items()})

    def decisions(self, **targets: tf.Tensor) -> "Batch":
        """Returns the rollout with the columns in `targets` added.

        The columns that served only to compute the targets are removed: `reward`, `discount`, `continues` and
        `next_*`.
        """
        spent = ("reward", "discount", "continues")
        kept = {
            name: column
            for name, column in self.items()
            if name not in spent and not name.startswith("next_")
        }
        return Batch(kept | targets)


class Now:
    """Gives an update its number, the current values of scheduled settings, and repeatable random seeds."""

    def __init__(self, update: tf.Tensor, rates: dict[str, Any], seed: int) -> None:
        self.update = update  # the number of this update, counted from 1
        self._rates = rates
        self._seeds = (derive_seed(seed, "draw", draw) for draw in itertools.count())

    def rate(self, name: str) -> tf.Tensor:
        """Returns the current value of the agent's setting `name`, which may be a schedule."""
        return tf.convert_to_tensor(self._rates[name], tf.float32)

    def critic_rate(self) -> tf.Tensor:
        is_own = self._rates.get("critic_learning_rate") is not None
        return self.rate("critic_learning_rate" if is_own else "learning_rate")

    def every(self, updates: int) -> tf.Tensor:
        return tf.equal(self.update % updates, 0)

    def seed(self) -> tf.Tensor:
        """Returns a seed for a stateless random operation. Each call returns a different seed."""
        return tf.stack([next(self._seeds), tf.cast(self.update, tf.int32)])

    def normal(self, shape: Any) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self.seed(), alg="philox")
