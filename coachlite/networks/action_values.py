"""Q-networks for discrete actions (plain, dueling or noisy), and critics for continuous actions.

The noise is the factorised Gaussian noise of Fortunato et al. (2018), "Noisy networks for exploration".
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.config.network import CriticNetworkSettings, NetworkSettings, ValueNetworkSettings
from coachlite.environments.spaces.description import PolicyInput
from coachlite.networks.dense import Dense, FormulaLayer, SideBySide, fan_in, hidden_layers, of_critic, stack
from coachlite.networks.network import Network
from coachlite.networks.sets import item_scorer, layers_for_actions, scores_items
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.formulas import dueling, inverse_tanh, linear
from coachlite.policy.policy import Choice
from coachlite.policy.predictions import Prediction

_INITIAL_SIGMA = 0.5


class Noise:
    """The source of noise for one model's noisy layers. The layers add noise only inside `drawn_by`."""

    def __init__(self) -> None:
        self.size = 0
        self.draw: Callable[[], Any] | None = None
        self._factors: Any = None

    def reserve(self, count: int) -> Callable[[Any], Any]:
        """Reserves `count` of the model's noise values for one layer, and returns a function that reads them.

        Layers must call this in the order in which they run.
        """
        self.size += count
        return partial(self.factors, part=slice(self.size - count, self.size))

    @contextlib.contextmanager
    def drawn_by(self, normal: Callable[[tuple[int, int]], Any], rows: int = 1) -> Iterator[None]:
        """Turns the noise on inside the block. Each forward pass draws new noise by calling `normal`.

        With `rows=1`, the whole batch shares the same noise. Otherwise each row gets separate noise.
        """
        self.draw = lambda: normal((rows, self.size))
        try:
            yield
        finally:
            self.draw = self._factors = None

    def factors(self, xp: Any, part: slice) -> Any:
        if not self.draw:
            return None
        if part.start == 0:  # the first layer draws for all layers, since each random op is slow to compile
            normal = self.draw()
            self._factors = xp.sign(normal) * xp.sqrt(xp.abs(normal))
        return self._factors[:, part]


@dataclass
class WithNoise(Prediction):
    """Acts with noise in the noisy layers. Each environment gets separate noise from `exploration.rng`."""

    inner: Prediction
    noise: Noise

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        normal = partial(exploration.rng.standard_normal, dtype=np.float32)
        with self.noise.drawn_by(normal, len(inputs.observation)):
            return self.inner.choose(parts, inputs, exploration)


class Linear(FormulaLayer):
    """A linear layer. If `noise` is given, each weight has a learned standard deviation as well as a mean."""

    def __init__(self, units: int, noise: Noise | None, *, name: str) -> None:
        super().__init__(linear, name=name)
        self.units = units
        self.noise = noise

    def build(self, input_shape: tuple[Any, ...]) -> None:
        bound = 1 / math.sqrt(input_shape[-1])
        shapes = {"kernel": (input_shape[-1], self.units), "bias": (self.units,)}
        for name, shape in shapes.items():
            self.add_weight(name=name, shape=shape, initializer=fan_in(input_shape[-1]))
        if self.noise:
            self.formula.keywords["noise"] = self.noise.reserve(input_shape[-1] + self.units)
            sigma = keras.initializers.Constant(_INITIAL_SIGMA * bound)
            for name, shape in shapes.items():
                self.add_weight(name=f"{name}_sigma", shape=shape, initializer=sigma)


class DuelingHead(FormulaLayer):
    """Computes the state's value from the first half of its input, and the advantages from the second."""

    def __init__(self, actions: int, per_action: int, noise: Noise | None, *, name: str) -> None:
        super().__init__(dueling, name=name, actions=actions, per_action=per_action)
        self.layers = [
            Linear(per_action, noise, name="value"),
            Linear(actions * per_action, noise, name="advantage"),
        ]

    def build(self, input_shape: tuple[int, ...]) -> None:
        for layer in self.layers:
            layer.build((None, input_shape[-1] // 2))
        self.formula.keywords["noise"] = tuple(layer.formula.keywords.get("noise") for layer in self.layers)


def action_value_model(
    settings: ValueNetworkSettings,
    input_shape: tuple[int, ...],
    *,
    actions: int,
    per_action: int | None,
    noise: Noise,
    torso: Sequence[keras.Layer] = (),
) -> keras.Sequential:
    """Builds a Q-network. Its output is [batch, actions], with a last axis of size `per_action` if given."""

    def linear(units: int, name: str) -> keras.Layer:
        return Linear(units, noise, name=name) if settings.noisy else Dense(units, name=name)

    def output(units: int) -> keras.Layer:
        return linear(units, "output")

    if settings.dueling and scores_items(torso):
        # The hidden layers run once for each item, which is costly. So the value and advantage streams share
        # all layers but the last.
        scorer = [*hidden_layers(settings, linear=linear), output(2 * (per_action or 1))]
        return stack("q", input_shape, [*torso, *item_scorer(scorer, dueling=True, flat=not per_action)])

    def dueling_output(units: int) -> keras.Layer:
        return DuelingHead(actions, units // actions, noise if settings.noisy else None, name="output")

    if settings.dueling:
        # The last hidden layer is doubled in width, with one half for the value stream and the other for the
        # advantage stream. That takes one matrix product instead of two.
        settings = settings.model_copy(update={"hidden": (*settings.hidden[:-1], 2 * settings.hidden[-1])})
    hidden, head = hidden_layers(settings, linear=linear), dueling_output if settings.dueling else output
    return stack(
        "q", input_shape, layers_for_actions(torso, hidden, head, actions=actions, per_action=per_action)
    )


def before_tanh(settings: NetworkSettings, actions: int) -> list[keras.Layer]:
    """Returns an inverse-tanh layer if `network.squash_mean` is off, and otherwise no layer.

    The policy always applies tanh to the actor's mean action, and this layer cancels that tanh.
    """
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
    targets = network()  # `critics.target()` would share the dropout seeds, and so drop the same units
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
        # Dropout comes before layer normalisation, as in Hiraoka et al. (2022).
        if settings.critic_dropout and isinstance(layer, Dense):
            layers.append(keras.layers.Dropout(settings.critic_dropout, seed=np.random.randint(2**30)))
    return stack(name, (inputs,), [*layers, Dense(outputs, name="output")])


def action_values(
    critics: Network, observation: tf.Tensor, action: tf.Tensor, *, training: bool = True
) -> tf.Tensor:
    """Returns the critics' outputs, concatenated on the last axis.

    `training` turns dropout on. It is on by default because target critics use dropout too.
    """
    return tf.concat(critics(tf.concat([observation, action], -1), training=training), -1)
