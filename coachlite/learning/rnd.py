"""Burda et al. (2019), "Exploration by random network distillation"."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.config.sections import ComputeSettings, LearnerSettings
from coachlite.config.settings import rate_at
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.learning.updater import Updater
from coachlite.memories.minibatches import AUTORESET, Minibatches
from coachlite.networks.backend import keras_defaults
from coachlite.networks.dense import Dense, stack
from coachlite.networks.network import Network
from coachlite.networks.torsos import torso_layers
from coachlite.policy.normalization import AbsoluteRewardScaler, running_moments
from coachlite.policy.set_formulas import observation_moments
from coachlite.system.seeds import derive_seed, globals_seeded, stream

WIDTH, FEATURES = 64, 32
BATCH_SIZE, EPOCHS = 64, 4
CLIP = 5.0


class RND:
    """Trains a predictor to imitate a fixed random network, and uses the prediction error as a reward bonus.

    The error is large for unfamiliar observations. The predictor trains once per `BATCH_SIZE` observations.
    """

    def __init__(self, team: LearnerSettings, compute: ComputeSettings, total_steps: int) -> None:
        self.settings, self.total_steps = team.exploration.distillation, total_steps
        self.seed = derive_seed(team.seed, "distillation")
        observations, normalization = team.spaces.observations, team.normalization
        shape = observations.shape
        with globals_seeded(self.seed):
            self.target, self.predictor = _network("target", team, 1), _network("predictor", team, 2)
        self.optimizer = Adam(self.predictor)
        self.moments = (
            observation_moments(normalization, observations)
            if observations.sets
            else running_moments(normalization, shape)
        )
        # The errors come from standardised observations, so they do not depend on the environment's units.
        # `AbsoluteRewardScaler` is therefore right whatever the preset's `normalization` is.
        self.scaler = AbsoluteRewardScaler(team.env.num_envs, team.agent.discount)
        self.updater = Updater(self, [self.predictor], compute=compute, seed=self.seed)
        self.mean_bonus = 0.0  # the mean of the bonuses that `bonus` last returned
        self._waiting = np.zeros((0, *shape), np.float32)

    def bonus(self, next_observation: np.ndarray, step: int, resets: np.ndarray | None = None) -> np.ndarray:
        """Returns the bonuses for [time, environment] observations, and then trains the predictor on them.

        `resets` marks the rows in which the environment only reset. They get no bonus and are not trained on.
        """
        bonus = np.zeros(next_observation.shape[:2], np.float32)
        is_step = np.ones(bonus.shape, bool) if resets is None else ~resets
        if not len(observations := next_observation[is_step]):
            return bonus
        self.moments.update(observations)
        # Give no bonus until the statistics include `BATCH_SIZE` observations, because noisy statistics would
        # inflate the bonus.
        if self.moments.count >= BATCH_SIZE:
            error = np.zeros_like(bonus)
            error[is_step] = self.error(observations)
            # As in the paper, the bonuses' discounted return is not reset between episodes.
            self.scaler.update(error, {"episode_start": np.zeros(bonus.shape, bool), AUTORESET: ~is_step})
            if self.scaler.moments.count >= BATCH_SIZE:
                bonus = rate_at(self.settings.weight, step, self.total_steps) * self.scaler(error)
        self.mean_bonus = float(bonus[is_step].mean())
        self._learn(observations, step)
        return bonus

    def error(self, observations: np.ndarray) -> np.ndarray:
        whitened = self._whiten(observations)
        return np.square(self.predictor.predict(whitened) - self.target.predict(whitened)).mean(-1)

    def _whiten(self, observations: np.ndarray) -> np.ndarray:
        return np.clip(self.moments.standardize(observations), -CLIP, CLIP)

    def _learn(self, observations: np.ndarray, step: int) -> None:
        self._waiting = np.concatenate([self._waiting, observations])
        if len(self._waiting) > BATCH_SIZE:
            self._waiting = stream(self.seed, self.updater.updates).permutation(self._waiting)
        while len(self._waiting) >= BATCH_SIZE:
            batch, self._waiting = np.split(self._waiting, [BATCH_SIZE])
            # `reward` is a placeholder, because the updater reads the minibatches' shape from that column.
            reward = np.zeros((EPOCHS, BATCH_SIZE), np.float32)
            columns = {"observation": np.stack([self._whiten(batch)] * EPOCHS), "reward": reward}
            self.updater.learn(Minibatches(columns), step, self.total_steps)

    def update(self, batch: Batch, now: Now) -> Signals:
        target = self.target(batch.observation)

        def loss() -> tuple[tf.Tensor, Signals]:
            value = tf.reduce_mean(tf.square(self.predictor(batch.observation) - target))
            return value, {"distillation_loss": value}

        return self.optimizer.minimize(loss, now.rate("learning_rate"))

    def _parts(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("target", "predictor", "optimizer", "moments", "scaler")
        }

    def get_state(self) -> dict[str, Any]:
        own = {"updates": self.updater.updates, "mean_bonus": self.mean_bonus, "waiting": self._waiting}
        return own | {name: part.get_state() for name, part in self._parts().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.updater.updates = state["updates"]
        self.mean_bonus, self._waiting = state["mean_bonus"], state["waiting"]
        for name, part in self._parts().items():
            part.set_state(state[name])


@keras_defaults()
def _network(name: str, team: LearnerSettings, depth: int) -> Network:
    network, observations = team.network, team.spaces.observations
    convolves = team.exploration.distillation.convolutional and ":" not in network.torso
    own = {"torso": network.torso if convolves else "dense", "torso_layer_norm": False}
    first = torso_layers(network.model_copy(update=own), observations, team.env.filters.frame_stack)
    hidden = [
        Dense(WIDTH, gain=math.sqrt(2), activation="relu", name=f"hidden_{level + 1}")
        for level in range(depth)
    ]
    return Network(stack(name, observations.shape, [*first, *hidden, Dense(FEATURES, gain=1, name="output")]))
