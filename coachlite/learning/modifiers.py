"""Options for any agent's update: critic warm-up, `agent.batch_transform`, and removing sets' padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.environments.runner import failure
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError, RunError
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.memories.minibatches import Columns
from coachlite.networks.network import Parameters
from coachlite.system.np_function import np_function
from coachlite.system.seeds import derive_seed


class CriticWarmup:
    """Trains only the critic at first, so that an untrained critic does not ruin a pretrained policy.

    This class wraps an agent. The agent's update runs as usual, and its change to the policy is then undone.
    """

    def __init__(self, agent: Any, steps: int) -> None:
        self.agent, self.steps = agent, steps
        self.settings, self.prepare = agent.settings, agent.prepare
        self._kept_share = tf.Variable(0.0)
        # SAC's temperature and PPO's KL penalty are frozen along with the policy. Otherwise they would
        # diverge, since the policy could not respond to them.
        parts = vars(agent)
        self._held: list[tuple[tf.Variable, Any]] = [
            (part, False)
            for part in parts.values()
            if isinstance(part, tf.Variable) and part.dtype.is_floating
        ]
        networks = [
            (part.flat, _of_critic(name, part))
            for name, part in parts.items()
            if isinstance(part, Parameters)
        ]
        if not any(of_critic.any() for _, of_critic in networks):
            raise PresetError(
                f"schedule.critic_warmup_steps: {self.settings.type} has no critic, so this must be 0."
            )
        self._held += [(flat, of_critic) for flat, of_critic in networks if not of_critic.all()]

    def move_to(self, step: int) -> None:
        """Sets the fraction of each policy update that is kept at this `step`.

        The fraction is 0 until step `self.steps`, and then rises linearly to 1 at twice that step.
        """
        self._kept_share.assign(min(max(step / self.steps - 1, 0.0), 1.0))

    def update(self, batch: Batch, now: Now) -> Signals:
        return self._limiting_policy_change(lambda: self.agent.update(batch, now))

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        return self._limiting_policy_change(lambda: self.agent.conclude(rollout, now))

    def _limiting_policy_change(self, learn: Callable[[], Signals]) -> Signals:
        earlier = [variable.read_value() for variable, _ in self._held]
        signals = learn()
        for (variable, of_critic), before in zip(self._held, earlier, strict=True):
            variable.assign(tf.where(of_critic, variable, before + self._kept_share * (variable - before)))
        return signals


def _of_critic(name: str, part: Parameters) -> np.ndarray:
    """Returns a mask of the weights in `part` that only the critic uses."""
    return part.mask(lambda path, shape: "critic" in name or path.startswith("critic")).astype(bool)


class BatchTransform:
    """Calls the user's NumPy function from inside the training graph."""

    def __init__(self, function: Callable[..., Any], seed: int) -> None:
        self.function = function
        self.seed = derive_seed(seed, "batch transform")
        self.error: RunError | None = None

    def __call__(self, batch: Batch, update: tf.Tensor) -> Batch:
        dtypes = {name: column.dtype for name, column in batch.items()}
        changed = np_function(self._apply, output_dtypes=dtypes)(dict(batch), update)
        # The function may add rows, for example mirror images, so the number of rows is left unknown.
        return Batch({name: tf.ensure_shape(changed[name], [None, *batch[name].shape[1:]]) for name in batch})

    def _apply(self, batch: dict[str, np.ndarray], update: np.ndarray) -> dict[str, np.ndarray]:
        """Calls the user's function.

        An exception is stored in `self.error` for `Updater` to raise, because TensorFlow would wrap it in an
        error of its own.
        """
        if self.error is None:
            try:
                changed = self.function(dict(batch), np.random.default_rng([self.seed, int(update)]))
                _check(changed, batch)
                return changed
            except Exception as error:
                self.error = RunError(
                    f"{failure('agent.batch_transform', error)}\nThe batch has {', '.join(batch)}."
                )
        return batch


def _check(changed: Any, batch: dict[str, np.ndarray]) -> None:
    if not isinstance(changed, dict) or set(changed) != set(batch):
        returned = ", ".join(changed) if isinstance(changed, dict) else type(changed).__name__
        raise ValueError(f"it must return a dict with the keys that it was given, not {returned}")
    rows = len(changed["observation"])
    for name, column in batch.items():
        if np.shape(changed[name]) != (rows, *column.shape[1:]):
            raise ValueError(
                f"it returned {name} of shape {np.shape(changed[name])}, not {(rows, *column.shape[1:])}"
            )


def errors_by_position(errors: tf.Tensor, position: tf.Tensor, batch_size: int) -> tf.Tensor:
    """Returns a TD error for each row that was sampled, given the errors after `batch_transform`.

    `position` is the index of the sampled row that each transformed row came from. A row that became several
    rows gets their highest error, and a row that was dropped gets the mean error.
    """
    highest = tf.math.unsorted_segment_max(errors, position, batch_size)
    return tf.where(highest >= 0, highest, tf.reduce_mean(errors))


def padding_remover(spaces: Spaces) -> Callable[[Columns], Columns] | None:
    return partial(without_padding, spaces) if spaces.observations.sets else None


def without_padding(spaces: Spaces, columns: Columns) -> Columns:
    """Trims the padding of the observations' sets to fit the largest set in the batch.

    The resulting width depends only on `columns`, so a resumed run gets the same widths.
    """
    observations = spaces.observations
    encoded = [name for name in columns if name.endswith("observation")]
    slots = _rounded_up(max(observations.most_items(columns[name]) for name in encoded))
    trimmed = {name: columns[name][..., : observations.width(slots)] for name in encoded}
    masks = [name for name in columns if name.endswith("action_mask")]
    return columns | trimmed | {name: columns[name][..., : spaces.mask_width(slots)] for name in masks}


def _rounded_up(items: int) -> int:
    """Rounds up to 4, 8, 12, 16, 24, 32, 48 and so on.

    The update is compiled again for each size of set, so there should be few different sizes.
    """
    step = max(2 ** (items - 1).bit_length() // 4, 4)
    return max(-(-items // step), 1) * step
