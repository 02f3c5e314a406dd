"""Pritzel et al. (2017), "Neural episodic control"."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.specs import NECSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.memories.replay import UniformReplay
from coachlite.networks.network import Network, Parameters
from coachlite.objectives.temporal_difference import best_value, td_target, value_of
from coachlite.policy.predictions import DELTA, FAR, Dictionaries, EpisodicValues, Prediction


class NeuralDictionaries(Parameters):
    """A dictionary of keys and values for each action. A lookup averages the values of the nearest keys.

    Updates do lookups in TensorFlow, so that gradients reach the keys and values. Acting and writing use a
    NumPy copy. Each lookup searches all the keys, which is fast enough for a few thousand entries.
    """

    def __init__(self, *, actions: int, capacity: int, key_size: int, neighbors: int) -> None:
        super().__init__(keys=np.zeros((actions, capacity, key_size)), values=np.zeros((actions, capacity)))
        self.capacity = capacity
        self.neighbors = min(neighbors, capacity)
        self.identities = np.zeros((actions, capacity), np.uint64)  # a hash of each entry's observation
        # The value of `clock` when each entry was last used, or 0 for an empty entry.
        self.last_used = np.zeros((actions, capacity), np.int64)
        self.clock = 0
        self._counts = np.zeros(actions, np.int32)
        # This variable must be int64: TensorFlow keeps int32 variables on the CPU, where code that XLA
        # compiled for a GPU cannot read them.
        self._counts_in_graph = tf.Variable(self._counts.astype(np.int64))
        self._each_action = np.arange(actions)[:, None]
        self._copy: Dictionaries | None = None

    def __call__(self, key: tf.Tensor) -> tf.Tensor:
        """Returns the action values (equations 1 and 2) as [batch, action]. An empty dictionary gives 0."""
        keys, values = self.tensors()
        counts = tf.cast(self._counts_in_graph, tf.int32)[:, None]
        filled = tf.range(self.capacity) < counts
        # This is minus the squared distance, leaving out a term that is the same for every entry.
        nearness = 2 * tf.einsum("bk,ack->bac", key, keys) - tf.reduce_sum(tf.square(keys), -1)
        nearness = tf.stop_gradient(tf.where(filled, nearness, -FAR))
        slots = tf.math.top_k(tf.reshape(nearness, [-1, self.capacity]), self.neighbors).indices
        slots = tf.reshape(slots, [-1, len(self._counts), self.neighbors])
        entries = slots + self.capacity * self._each_action
        near_keys = tf.gather(tf.reshape(keys, [-1, keys.shape[-1]]), entries)
        kernel = 1 / (tf.reduce_sum(tf.square(key[:, None, None] - near_keys), -1) + DELTA)
        kernel = tf.where(slots < counts, kernel, 0)
        total = tf.reduce_sum(kernel * tf.gather(tf.reshape(values, [-1]), entries), -1)
        return tf.math.divide_no_nan(total, tf.reduce_sum(kernel, -1))

    def lookup(self, key: np.ndarray, *, counts_as_use: bool = False) -> np.ndarray:
        """Returns the action values for `key`, computed in NumPy."""
        return self.snapshot().lookup(key, counts_as_use=counts_as_use)

    def snapshot(self) -> Dictionaries:
        if self._copy is None:
            arrays, counts = self.split(self.flat.numpy()), self._counts.copy()
            self._copy = Dictionaries(
                **arrays, counts=counts, neighbors=self.neighbors, on_use=self._mark_used
            )
        return self._copy

    def _mark_used(self, slots: np.ndarray) -> None:
        # The clock must stay at 0 while the dictionaries are empty, because `set_state` restores it as the
        # maximum of `last_used`.
        if self._counts.any():
            self.clock += 1
            self.last_used[self._each_action, slots] = self.clock * (slots < self._counts[:, None])

    def write(
        self, *, action: np.ndarray, identity: np.ndarray, key: np.ndarray, value: np.ndarray, rate: float
    ) -> None:
        """Writes each row to the dictionary of its action.

        If the observation is already stored, its value moves towards `value` (equation 4). Otherwise the row
        fills an empty entry, or replaces the least recently used one.
        """
        flat = self.flat.numpy()
        keys, values = self.split(flat).values()
        for row, own in enumerate(action.tolist()):
            same = np.flatnonzero(self.identities[own, : self._counts[own]] == identity[row])
            if len(same):
                slot = same[0]
                values[own, slot] += rate * (value[row] - values[own, slot])
            else:
                slot = self.last_used[own].argmin()
                values[own, slot], self.identities[own, slot] = value[row], identity[row]
                self._counts[own] = max(self._counts[own], slot + 1)
            self.clock += 1
            keys[own, slot], self.last_used[own, slot] = key[row], self.clock
        self.flat.assign(flat)
        self._counts_in_graph.assign(self._counts.astype(np.int64))
        self.drop_snapshot()

    def drop_snapshot(self) -> None:
        self._copy = None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "identities": self.identities.copy(),
            "last_used": self.last_used.copy(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.identities, self.last_used = state["identities"].copy(), state["last_used"].copy()
        self.clock = int(self.last_used.max())
        self._counts = (self.last_used > 0).sum(-1, np.int32)
        self._counts_in_graph.assign(self._counts.astype(np.int64))


class NECAgent(NECSpec, ValueOptimizationAgent):
    """Neural episodic control: values an action by the returns that it had in the most similar states."""

    acts_with = ("embedding", "dictionaries")

    def build(self) -> None:
        settings = self.settings
        self.embedding = Network(self.dense_model("embedding", settings.key_size))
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
        """Adds a transition to the dictionaries once its N-step return (equation 3) is known."""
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
        """Fits the values to N-step targets.

        The paper stores each target in replay. Here, each update looks up the bootstrap value again.
        """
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
    """Returns a hash that identifies each observation.

    An observation's key cannot identify it, because the key changes as the embedding network learns.
    """
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in observations)
    return np.frombuffer(b"".join(digests), "<u8")
