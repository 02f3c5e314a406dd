"""Networks with an output for each discrete action: plain, dueling or noisy."""

from collections.abc import Sequence
from typing import Any

import keras

from coachlite.config.network import (
    ValueNetworkSettings,
)
from coachlite.networks.dense import Dense, hidden_layers, stack
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.noisy import Linear, Noise
from coachlite.networks.sets import item_scorer, layers_for_actions, scores_items
from coachlite.policy.formulas import dueling


class DuelingHead(FormulaLayer):
    """The first half of the input is the value's stream, and the second half the advantages'."""

    def __init__(self, actions: int, per_action: int, noise: Noise | None, *, name: str) -> None:
        super().__init__(dueling, name=name, actions=actions, per_action=per_action)
        self.layers = [
            Linear(per_action, noise, name="value"),
            Linear(actions * per_action, noise, name="advantage"),
        ]

    def build(self, input_shape: tuple[int, ...]) -> None:
        for layer in self.layers:
            layer.build((None, input_shape[-1] // 2))

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        value, advantage = self.layers
        return self.function(xp, x, *weights, streams=(value.formula, advantage.formula))


def action_value_model(
    settings: ValueNetworkSettings,
    input_shape: tuple[int, ...],
    *,
    actions: int,
    per_action: int | None,
    noise: Noise,
    torso: Sequence[keras.Layer] = (),
) -> keras.Sequential:
    """Gives [batch, actions] or, with `per_action`, [batch, actions, per_action]."""

    def linear(units: int, name: str) -> keras.Layer:
        return Linear(units, noise, name=name) if settings.noisy else Dense(units, name=name)

    def output(units: int) -> keras.Layer:
        return linear(units, "output")

    if settings.dueling and scores_items(torso):
        # The streams part only at the last layer, since every hidden one runs for each item.
        scorer = [*hidden_layers(settings, linear=linear), output(2 * (per_action or 1))]
        return stack("q", input_shape, [*torso, *item_scorer(scorer, dueling=True, flat=not per_action)])

    def dueling_output(units: int) -> keras.Layer:
        return DuelingHead(actions, units // actions, noise if settings.noisy else None, name="output")

    if settings.dueling:
        # One layer of twice the width holds both streams' hidden layers, for a single product.
        settings = settings.model_copy(update={"hidden": (*settings.hidden[:-1], 2 * settings.hidden[-1])})
    hidden, head = hidden_layers(settings, linear=linear), dueling_output if settings.dueling else output
    return stack(
        "q", input_shape, layers_for_actions(torso, hidden, head, actions=actions, per_action=per_action)
    )
