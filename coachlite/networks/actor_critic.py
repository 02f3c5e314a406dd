"""Actor-critic networks: two separate networks, one shared body, or a shared body with an LSTM."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.config.network import NetworkSettings, RecurrentNetworkSettings
from coachlite.environments.spaces.observations import FLAT_TORSOS
from coachlite.networks.dense import FormulaLayer, SideBySide, hidden_layers, orthogonal, stack
from coachlite.networks.network import Network, Parameters
from coachlite.networks.sets import item_scorer
from coachlite.policy.formulas import lstm_step


class SharedBody(keras.Model):
    def __init__(self, body: keras.Model, actor: keras.Model, critic: keras.Model) -> None:
        super().__init__()
        self.body, self.actor, self.critic = body, actor, critic
        self.built = True

    def call(self, x: Any, training: bool = False) -> list[Any]:
        features = self.body(x, training=training)
        return [self.actor(features), self.critic(features)]


class LSTMStep(FormulaLayer):
    """One step of an LSTM. The forget gate's bias starts at 1, so an untrained LSTM keeps its state."""

    def __init__(self, features: int, units: int) -> None:
        super().__init__(lstm_step, name="lstm")
        self.units = units
        self.add_weight(name="kernel", shape=(features + units, 4 * units), initializer=orthogonal(1.0))
        self.add_weight(
            name="bias",
            shape=(4 * units,),
            initializer=lambda shape, dtype=None: np.repeat([0.0, 1.0, 0.0, 0.0], units),
        )
        self.built = True


class RecurrentBody(keras.Model):
    acting_parts = "body", "lstm", "actor"

    def __init__(self, body: keras.Model, lstm: LSTMStep, actor: keras.Model, critic: keras.Model) -> None:
        super().__init__()
        self.body, self.lstm, self.actor, self.critic = body, lstm, actor, critic
        self.built = True

    def call(self, inputs: tuple[Any, Any, Any], training: bool = False) -> list[Any]:
        """Returns the actor's outputs, the critic's value, and the LSTM's state after each step.

        `remembers` is [time, sequence], and is 0 where an episode begins. `observation` and the results have
        those two axes flattened into one. `state` is each sequence's initial LSTM state.
        """
        observation, state, remembers = inputs
        features = self.body(observation, training=training)
        features = tf.reshape(features, [remembers.shape[0], -1, features.shape[-1]])

        def step(state: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            return tf.reshape(self.lstm(tf.concat([now[0], state * now[1][:, None]], -1)), tf.shape(state))

        if remembers.shape[0] == 1:
            states = step(state, (features[0], remembers[0]))
        else:
            states = tf.reshape(tf.scan(step, (features, remembers), state), [-1, 2 * self.lstm.units])
        output = states[:, : self.lstm.units]
        is_shown_items = self.actor.input_shape[-1] != self.lstm.units
        actor_inputs = tf.concat([observation, output], -1) if is_shown_items else output
        return [self.actor(actor_inputs), self.critic(output), states]


def network_of(
    settings: NetworkSettings,
    body_model: Callable[..., keras.Model],
    actor_head: list[keras.Layer],
    critic_head: list[keras.Layer],
    *,
    selects: bool = False,
    central_critic: bool = False,
) -> Network:
    """Builds an actor-critic network.

    `body_model(name, *head)` must return a model that consists of a torso, the hidden layers and `head`.
    `selects` means that the action picks an item of a set. The actor then needs features for every item, so
    it gets a separate torso.
    """
    recurrent = settings if isinstance(settings, RecurrentNetworkSettings) and settings.recurrent else None
    if (settings.torso in FLAT_TORSOS or selects or central_critic) and not recurrent:
        actor = body_model("actor", *actor_head)
        return Network(SideBySide(actor, body_model("critic", *critic_head)), acting=actor)
    body = body_model("body")
    features = body.output_shape[-1]
    width = recurrent.recurrent_size if recurrent else features
    actor = (
        body_model("actor", *actor_head, memory=width) if selects else stack("actor", (width,), actor_head)
    )
    critic = stack("critic", (width,), critic_head)
    if recurrent:
        return Network(RecurrentBody(body, LSTMStep(features, width), actor, critic))
    acting = stack("acting", body.input_shape[1:], [body, actor])
    return Network(SharedBody(body, actor, critic), acting=acting)


def on_one_board(
    settings: NetworkSettings,
    input_shape: tuple[int, ...],
    torso: list[keras.Layer],
    actor_head: list[keras.Layer],
    critic_head: list[keras.Layer],
) -> Network:
    """Builds an actor and a critic that share a board encoder. The actor runs once per cell or column."""
    body = stack("body", input_shape, torso[:-1])
    own, critics = (hidden_layers(settings, gain=math.sqrt(2)) for _ in range(2))
    actor = stack("actor", body.output_shape[1:], [torso[-1], *item_scorer([*own, *actor_head])])
    critic = stack("critic", body.output_shape[1:], [*critics, *critic_head])
    return Network(SharedBody(body, actor, critic), acting=stack("acting", input_shape, [body, actor]))


Columns = dict[str, tf.Tensor]


class FeedForward:
    """Runs a non-recurrent actor-critic network on minibatches and on whole rollouts."""

    sequence_steps = 1

    def __init__(self, network: Network, *, reuses_values: bool) -> None:
        """With `reuses_values`, the value of a step's next observation is copied from the following step.

        The critic then has to evaluate a next observation only where an episode or the rollout ends. The
        number of such steps varies, so XLA cannot compile this.
        """
        self.network = network
        self.reuses_values = reuses_values

    def __call__(
        self, batch: Columns, *, steps: int | None = None, training: bool = False
    ) -> list[tf.Tensor]:
        """Returns the actor's and critic's outputs. Only `Recurrent` uses `steps`, the sequence length."""
        return self.network(batch["observation"], training=training)

    def over_rollout(self, rollout: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the actor's flattened outputs, and the critic's values before and after each step."""
        outputs, value, next_inputs = self._forward(rollout)
        value = rollout.unflatten(value[:, 0])
        if not self.reuses_values:
            return outputs, value, rollout.unflatten(self._value(next_inputs))
        ends = tf.where(tf.reshape(rollout.continues, [-1]) == 0)
        following = tf.reshape(tf.roll(value, -1, axis=0), [-1])
        at_ends = self._value({name: tf.gather(rows, ends[:, 0]) for name, rows in next_inputs.items()})
        return outputs, value, rollout.unflatten(tf.tensor_scatter_nd_update(following, ends, at_ends))

    def _forward(self, rollout: Any) -> tuple[tf.Tensor, tf.Tensor, Columns]:
        """Returns the actor's outputs, the critic's values, and the inputs for computing the next values."""
        steps = rollout.flattened()
        outputs, value = self(steps)
        return outputs, value, {"observation": steps.next_observation}

    def _value(self, inputs: Columns) -> tf.Tensor:
        return self(inputs, steps=1)[1][:, 0]


class Recurrent(FeedForward):
    """Runs a recurrent actor-critic network on sequences of steps.

    Each sequence starts from the LSTM state that was stored while acting. A new episode resets the state.
    """

    def __init__(self, network: Network, *, reuses_values: bool, sequence_steps: int) -> None:
        super().__init__(network, reuses_values=reuses_values)
        self.sequence_steps = sequence_steps
        self.state_size = 2 * network.model.lstm.units

    def unroll(self, batch: Columns, steps: int, training: bool = False) -> list[tf.Tensor]:
        remembers = tf.reshape(batch["remembers"], [steps, -1])
        first_state = tf.reshape(batch["recurrent_state"], [steps, -1, self.state_size])[0]
        return self.network((batch["observation"], first_state, remembers), training=training)

    def __call__(
        self, batch: Columns, *, steps: int | None = None, training: bool = False
    ) -> list[tf.Tensor]:
        return self.unroll(batch, steps or self.sequence_steps, training)[:2]

    def _forward(self, rollout: Any) -> tuple[tf.Tensor, tf.Tensor, Columns]:
        steps = rollout.flattened()
        outputs, value, after = self.unroll(steps, rollout.reward.shape[0])
        # The observation statistics have changed since the rollout was collected, so replace its stored LSTM
        # states with the ones that were just computed.
        rollout["recurrent_state"] = tf.concat(
            [rollout.recurrent_state[:1], rollout.unflatten(after)[:-1]], 0
        )
        remembers = tf.ones_like(steps.remembers)
        inputs = {"observation": steps.next_observation, "recurrent_state": after, "remembers": remembers}
        return outputs, value, inputs


def passes_of(network: Network, settings: Any, rollout_steps: int, compile: str) -> FeedForward:
    """Returns the object that runs `network` in training. `settings` is the preset's `network` section."""
    reuses = settings.torso not in FLAT_TORSOS and compile != "xla"
    if isinstance(network.model, RecurrentBody):
        steps = min(settings.sequence_steps, rollout_steps)
        return Recurrent(network, reuses_values=reuses, sequence_steps=steps)
    return FeedForward(network, reuses_values=reuses)


# If an input's standard deviation grows by more than this factor, its old estimate was poor. The weights for
# that input were fitted to the poor estimate, so `preserve_outputs` does not adjust them.
_MOST_GROWTH = 2


def preserve_outputs(
    network: Parameters, *, old_scale: np.ndarray, scale: np.ndarray, centre_shift: np.ndarray
) -> None:
    """Adjusts a network's first layers so that new observation statistics do not change its outputs.

    This is the output-preserving step of PopArt (van Hasselt et al., 2016). It applies to each layer named
    `hidden_1`, whose inputs are `(observation - centre) * scale`. With a central critic, the actor's layer
    reads only the first entries of the observation.
    """
    is_kept = (old_scale > 0) & (scale > 0) & (old_scale <= _MOST_GROWTH * scale)
    growth = np.divide(old_scale, scale, out=np.ones_like(scale), where=is_kept)
    shift = np.where(is_kept, centre_shift * old_scale, 0)
    weights = network.split(network.flat.numpy())
    for name, kernel in weights.items():
        if name.endswith("hidden_1/kernel") and len(kernel) <= len(scale):
            bias, own = name.removesuffix("kernel") + "bias", slice(len(kernel))
            weights[name], weights[bias] = kernel * growth[own, None], weights[bias] + shift[own] @ kernel
    network.flat.assign(network.join(weights))
    network.drop_snapshot()
