"""Networks that value a continuous action in a state."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from coachlite.config.network import (
    CriticNetworkSettings,
    NetworkSettings,
)
from coachlite.networks.dense import (
    Dense,
    SideBySide,
    hidden_layers,
    of_critic,
    stack,
)
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.network import Network
from coachlite.policy.formulas import inverse_tanh


def before_tanh(settings: NetworkSettings, actions: int) -> list[keras.Layer]:
    return [] if getattr(settings, "squash_mean", True) else [FormulaLayer(inverse_tanh, actions=actions)]


def critics_and_targets(
    settings: CriticNetworkSettings,
    *,
    inputs: int,
    count: int,
    outputs: int = 1,
    torso: Callable[[], list[keras.Layer]] = list,
) -> tuple[Network, Network]:
    def network() -> Network:
        members = (_critic(f"critic_{n + 1}", settings, inputs, outputs, torso()) for n in range(count))
        return Network(SideBySide(*members))

    critics = network()
    if not settings.critic_dropout:
        return critics, critics.target()
    targets = network()  # `target()` would share the dropout seeds, and so drop the same units
    targets.flat.assign(critics.flat)
    return critics, targets


def _critic(
    name: str, settings: CriticNetworkSettings, inputs: int, outputs: int, torso: list[keras.Layer]
) -> keras.Model:
    if settings.critic_layer_norm:
        settings = settings.model_copy(update={"layer_norm": True})
    layers = [*torso]
    for layer in hidden_layers(of_critic(settings)):
        layers.append(layer)
        # Before the normalisation, as in Hiraoka et al. (2022).
        if settings.critic_dropout and isinstance(layer, Dense):
            layers.append(keras.layers.Dropout(settings.critic_dropout, seed=np.random.randint(2**30)))
    return stack(name, (inputs,), [*layers, Dense(outputs, name="output")])


def action_values(
    critics: Network, observation: tf.Tensor, action: tf.Tensor, *, training: bool = True
) -> tf.Tensor:
    """The critics' outputs side by side: [batch, critic] if each has one. Dropout applies to targets too."""
    return tf.concat(critics(tf.concat([observation, action], -1), training=training), -1)
