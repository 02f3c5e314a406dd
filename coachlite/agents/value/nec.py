"""Pritzel et al. (2017), "Neural episodic control"."""

import hashlib
from functools import cached_property

import numpy as np
import tensorflow as tf

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.specs import NECSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.memories.replay import UniformReplay
from coachlite.networks import dense
from coachlite.networks.dictionary import NeuralDictionaries
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import best_value, td_target, value_of
from coachlite.policy.other_predictions import EpisodicValues
from coachlite.policy.predictions import Prediction


class NECAgent(NECSpec, ValueOptimizationAgent):
    """Neural episodic control: values an action by the returns that it had in the most similar states."""

    acts_with = ("embedding", "dictionaries")

    def build(self) -> None:
        settings = self.settings
        self.embedding = Network(
            dense.mlp(
                "embedding",
                self.network_settings,
                self.observation_shape,
                settings.key_size,
                torso=self.torso_layers(),
            )
        )
        self.dictionaries = NeuralDictionaries(
            actions=self.spaces.actions.size,
            capacity=settings.entries_per_action,
            key_size=settings.key_size,
            neighbors=settings.neighbors,
        )
        self.optimizers = {name: self.make_optimizer(getattr(self, name)) for name in self.acts_with}

    @cached_property
    def prediction(self) -> Prediction:
        return EpisodicValues(self.dictionaries.neighbors)

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None:
        """Writes the steps whose N-step return (equation 3) has just become complete."""
        rows = rows - min((memory.n_step - 1) * memory.num_envs, memory.table.capacity // 2)
        rows = rows[(rows >= memory.table.first) & memory.is_transition(rows)]
        if not len(rows):
            return
        steps = memory.gather(rows)
        next_values = self.dictionaries.lookup(self.keys_of(steps["next_observation"]))
        next_value = next_values.max(-1, where=steps.get("next_action_mask", True), initial=-np.inf)
        self.dictionaries.write(
            action=steps["action"],
            identity=identities(steps["observation"]),
            key=self.keys_of(steps["observation"]),
            value=steps["reward"] + steps["discount"] * next_value,
            rate=self.settings.write_rate,
        )

    def keys_of(self, raw: np.ndarray) -> np.ndarray:
        return self.embedding.predict(self.standardized(raw))

    def update(self, batch: Batch, now: Now) -> Signals:
        """The paper replays stored returns. Here the bootstrap value is looked up again at each update."""
        next_values = self.dictionaries(self.embedding(batch.next_observation))
        next_value = best_value(next_values, batch.next_action_mask)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)
        with tf.GradientTape() as tape:
            q = value_of(self.dictionaries(self.embedding(batch.observation, training=True)), batch.action)
            loss = tf.reduce_mean(batch.weight * tf.square(target - q))
        optimizers = self.optimizers.values()
        gradients = tape.gradient(loss, [optimizer.parameters.flat for optimizer in optimizers])
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.apply(gradient, now.rate("learning_rate"))
        return {"loss": loss, "q": q, "td_error": tf.abs(target - q)}


def identities(observations: np.ndarray) -> np.ndarray:
    """A hash of each observation, to recognise it by. Its key cannot serve, as it drifts with learning."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in observations)
    return np.frombuffer(b"".join(digests), "<u8")
