"""Dosovitskiy and Koltun (2017), "Learning to act by predicting the future"."""

import logging
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tensorflow as tf

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.specs import DFPSpec
from coachlite.config.network import ValueNetworkSettings
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay, future_of
from coachlite.networks.action_values import action_value_model
from coachlite.networks.network import Network
from coachlite.objectives.distributional import distribution_of
from coachlite.objectives.temporal_difference import greedy_action
from coachlite.policy.normalization import running_moments
from coachlite.policy.predictions import FutureMeasurements

log = logging.getLogger(__name__)


class DFPAgent(DFPSpec, ValueOptimizationAgent):
    """Direct future prediction: takes the action whose predicted measurements, or rewards, best suit a goal.

    The goal is fixed during a run, so it is not an input of the network. It only weights the predictions.
    """

    acts_with = ("predictor", "moments")

    def build(self) -> None:
        settings, measured = self.settings, self.spaces.measurements_size
        if measured:
            log.info("DFP predicts the environment's measurements (%d), and not its reward.", measured)
        else:
            log.info("DFP predicts the reward, since the environment's reset gave no measurements.")
        normalization = self.tuning_parameters.normalization
        self.moments = running_moments(normalization, (measured,)) if measured else None
        # The paper's expectation stream and normalised action stream are equivalent to a dueling head.
        model = action_value_model(
            ValueNetworkSettings(**dict(self.network_settings), dueling=True),
            (self.observation_shape[0] + measured,),
            actions=self.spaces.actions.size,
            per_action=len(settings.offsets) * (measured or 1),
            noise=self.noise,
            torso=self.torso_layers(for_actions=True),
        )
        self.predictor = Network(model)
        self.optimizer = self.make_optimizer(self.predictor)

    @cached_property
    def prediction(self) -> FutureMeasurements:
        settings = self.settings
        return FutureMeasurements(
            goal=list(settings.goal or [1] * (self.spaces.measurements_size or 1)),
            offset_weights=list(settings.offset_weights or [1] * len(settings.offsets)),
        )

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None:
        if self.moments and len(rows := rows[memory.is_transition(rows)]):
            # Also count `next_measurements`, because some measurements change only on an episode's last step.
            for name in ("measurements", "next_measurements"):
                self.moments.update(memory.table.read(name, rows))

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns:
        """Returns columns that describe how the measurements changed after each sampled transition.

        They look ahead as far as the largest offset, or to the episode's last stored step if that is sooner.
        """
        table, future = memory.table, future_of(memory, rows, np.array(self.settings.offsets))
        columns = {name: table.read(name, future.last) for name in table.columns if name.startswith("next_")}
        columns["change"] = future.change
        columns["steps_missing"] = future.steps_missing.astype(np.float32)
        columns["worth"] = np.tile(self.prediction.worth(self.moments), (*rows.shape, 1))
        if self.moments:
            columns["change"] = future.change * self.moments.scale
            columns["measurements"] = self.moments.standardize(table.read("measurements", rows))
            columns["next_measurements"] = self.moments.standardize(columns["next_measurements"])
        return columns

    def predictions(self, batch: Batch, prefix: str = "", *, training: bool = False) -> tf.Tensor:
        names = ("observation", "measurements") if self.moments else ("observation",)
        return self.predictor(tf.concat([batch[prefix + name] for name in names], -1), training=training)

    def update(self, batch: Batch, now: Now) -> Signals:
        shape = -1, *batch.change.shape[1:]
        # If the episode's stored steps end before an offset, as at a time limit, the best action's prediction
        # fills in the rest. The paper does not bootstrap in this way.
        later = self.predictions(batch, "next_")
        best = greedy_action(tf.reduce_sum(later * batch.worth[:, None], -1), batch.next_action_mask)
        target = future_target(
            change=batch.change,
            steps_missing=batch.steps_missing,
            next_prediction=tf.reshape(distribution_of(later, best), shape),
            offsets=self.settings.offsets,
        )

        def loss() -> tuple[tf.Tensor, Signals]:
            prediction = distribution_of(self.predictions(batch, training=True), batch.action)
            error = target - tf.reshape(prediction, shape)
            value = tf.reduce_mean(batch.weight * tf.reduce_sum(tf.square(error), [1, 2]))
            q = tf.reduce_sum(prediction * batch.worth, -1)
            return value, {"loss": value, "q": q, "td_error": tf.reduce_mean(tf.abs(error), [1, 2])}

        return self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)


def future_target(
    *, change: tf.Tensor, steps_missing: tf.Tensor, next_prediction: tf.Tensor, offsets: Sequence[int]
) -> tf.Tensor:
    """Returns the observed change in the measurements, plus a prediction for the steps not observed.

    `steps_missing` is the number of steps by which the stored episode falls short of each offset. The change
    over those steps is interpolated linearly from `next_prediction`, and is 0 if no step is missing. `change`
    and `next_prediction` are [batch, offset, measurement], and `steps_missing` is [batch, offset].
    """
    known = np.array([0, *offsets], np.float32)
    # Without a discount, bootstrapped predictions could grow forever. So clip each prediction to keep its
    # change per step between the lowest and the highest that were observed in this batch.
    pace = change / (known[1:] - steps_missing)[..., None]
    lowest, highest = (known[1:, None] * bound(pace, [0, 1]) for bound in (tf.reduce_min, tf.reduce_max))
    next_prediction = tf.minimum(tf.maximum(next_prediction, lowest), highest)
    # Interpolate: `stretches` is the predicted change from each offset to the next, and `covered` is the
    # fraction of that interval that lies within the first `steps_missing` steps.
    covered = tf.clip_by_value((steps_missing[..., None] - known[:-1]) / np.diff(known), 0, 1)
    stretches = next_prediction - tf.pad(next_prediction[:, :-1], [[0, 0], [1, 0], [0, 0]])
    return tf.stop_gradient(change + covered @ stretches)
