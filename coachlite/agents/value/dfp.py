"""Dosovitskiy and Koltun (2017), "Learning to act by predicting the future"."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Problem, merge
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Fraction, NonNegative, Number, PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.memories.futures import future_of
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay
from coachlite.networks import dense
from coachlite.networks.action_values import ValueNetworkSettings, action_value_model
from coachlite.networks.network import Network
from coachlite.objectives.distributional import distribution_of
from coachlite.objectives.future_prediction import future_target
from coachlite.objectives.temporal_difference import greedy_action
from coachlite.policy.normalization import running_moments
from coachlite.policy.predictions import FutureMeasurements

log = logging.getLogger(__name__)


class DFPSettings(ReplayAgentSettings):
    discount: Fraction = 0.99
    """Only for scaling rewards and bonuses. DFP weighs the future by `offset_weights`."""
    offsets: Annotated[tuple[PositiveCount, ...], Field(min_length=1)] = (1, 2, 4, 8, 16, 32)
    """How many steps ahead the predictions look, in rising order."""
    offset_weights: tuple[NonNegative, ...] | None = None
    """How much each offset counts in acting. By default, equally; the paper has [0, 0, 0, 0.5, 0.5, 1]."""
    goal: tuple[Number, ...] | None = None
    """What a unit of each measurement is worth; negative for one to keep low. By default, 1 each."""

    @model_validator(mode="after")
    def _offsets_make_sense(self) -> Self:
        if list(self.offsets) != sorted(set(self.offsets)):
            raise ValueError(f"offsets must rise, but they are {list(self.offsets)}")
        weights = self.offset_weights
        if weights is not None and (len(weights) != len(self.offsets) or not any(weights)):
            raise ValueError(
                f"offset_weights needs {len(self.offsets)} numbers, one for each offset, not all 0"
            )
        return self


class DFPAgent(ValueOptimizationAgent):
    """Direct future prediction: takes the action whose predicted measurements, or rewards, best suit a goal.

    The goal is fixed during a run, so it is no input of the network. It only weighs the predictions.
    """

    Settings = DFPSettings
    NetworkSettings = dense.NetworkSettings
    acts_with = ("predictor", "moments")
    weights_depend_on = ("offsets",)
    learns_from_real_returns = True
    predicts_returns = False

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {
            "agent": {"learning_rate": 1e-3, "batch_size": 64, "train_every": 64, "updates_per_train": 16},
            "network": {"hidden": [128, 64]},
            # Targets are what past policies brought about, so the paper keeps few of them.
            "memory": {"capacity": 20_000},
            "schedule": {"heatup_steps": 1000},
        }
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().conflicts(tuning_parameters)
        settings, measured = tuning_parameters.agent, tuning_parameters.spaces.measurements_size
        if settings.goal is not None and len(settings.goal) != (measured or 1):
            wanted = (
                f"{measured} numbers, one for each measurement" if measured else "one number, for the reward"
            )
            yield Problem.at("agent.goal", f"this environment needs {wanted}")
        if settings.n_step > 1:
            yield Problem.at("agent.n_step", "DFP looks ahead by agent.offsets, so this must be 1")
        if not tuning_parameters.network.hidden:
            yield Problem.at(
                "network.hidden", "DFP's two streams each need a hidden layer, so list at least one"
            )
        if settings.batch_transform:
            yield Problem.at(
                "agent.batch_transform",
                "DFP's targets come from later steps, which this cannot change, so it must be null",
            )
        if measured and getattr(tuning_parameters.exploration, "distillation", None):
            yield Problem.at(
                "exploration.distillation",
                "DFP learns this environment's measurements and no reward, so a bonus would do nothing",
            )

    def build(self) -> None:
        settings, measured = self.settings, self.spaces.measurements_size
        if measured:
            log.info("DFP predicts the environment's measurements (%d), and not its reward.", measured)
        else:
            log.info("DFP predicts the reward, since the environment's reset gave no measurements.")
        self.moments = (
            running_moments(self.tuning_parameters.normalization, (measured,)) if measured else None
        )
        # The expectation stream plus the action stream, less its mean over the actions, is a dueling head.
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
            # Both ends of each step, or a change that comes only as episodes end would have no deviation.
            for name in ("measurements", "next_measurements"):
                self.moments.update(memory.table.read(name, rows))

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns:
        """Each transition is stretched to the furthest offset, or as far as its episode is stored."""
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
        # The paper's future is always on record. Past a time limit, the best action's prediction stands in.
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
