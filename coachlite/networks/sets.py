"""The torso for sets of items, and networks that score each item of a set."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from coachlite.environments.spaces.observations import Observations
from coachlite.networks.dense import FormulaLayer, describe, orthogonal, stack
from coachlite.policy import set_formulas
from coachlite.policy.forward import Layer

log = logging.getLogger(__name__)


class SetEncoder(FormulaLayer):
    """Encodes the items of each set, and pools them into one vector.

    If `selects` is the path of a set, the layer instead outputs features for each item of that set. The layer
    is built for sets that are padded to `max_items` items, but then accepts any padded length.
    """

    takes_any_width = True

    def __init__(
        self, observations: Observations, hidden: Sequence[int], *, before: int, selects: list[Any] | None
    ) -> None:
        """`before` is the number of ordinary features at the start of the input, ahead of the sets' items."""
        self.observations, self.hidden = observations, tuple(hidden)
        self.before, self.selects = before, selects
        self.scores_items = selects is not None
        if selects is None:
            super().__init__(set_formulas.pooled_sets, name="sets")
        else:
            number = observations.sets.index(observations.set_at(selects))
            super().__init__(set_formulas.items_in_context, name="sets", selects=number)

    def build(self, input_shape: tuple[int, ...]) -> None:
        sets, width = self.observations.sets, self.hidden[-1]
        others = input_shape[-1] - self.observations.max_items * self.observations.slot_size
        places = [1 + each.items.shape[0] for each in sets]
        self.formula.keywords.update(before=self.before, after=others - self.before, places=places)
        for number, each in enumerate(sets, 1):
            inputs = each.items.shape[0] + others
            for depth, units in enumerate(self.hidden, 1):
                self._add_linear(f"set_{number}_{depth}", inputs, units)
                inputs = units
        self.features = others + len(sets) * (2 * width + 1)
        if self.selects is not None:
            self._add_linear("context", self.features, width)

    def _add_linear(self, name: str, inputs: int, units: int) -> None:
        self.add_weight(name=f"{name}_kernel", shape=(inputs, units), initializer=orthogonal(math.sqrt(2)))
        self.add_weight(name=f"{name}_bias", shape=(units,), initializer=keras.initializers.Constant(0.01))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.selects is None:
            return input_shape[0], self.features
        return input_shape[0], self.observations.max_items, 1 + 2 * self.hidden[-1]


class EachItem(FormulaLayer):
    def __init__(self, layers: list[keras.Layer]) -> None:
        super().__init__(set_formulas.each_item, name="items")
        self.layers = layers

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.outputs = stack("items", (input_shape[-1] - 1,), self.layers).output_shape[-1]

    def call(self, x: Any) -> Any:
        def network(rows: Any) -> Any:
            for layer in self.layers:
                rows = layer(rows)
            return rows

        return self.formula(keras.ops, x, network=network)

    def describe(self) -> Layer | None:
        inner = [(each := describe(own)) and each | {"weights": len(own.weights)} for own in self.layers]
        return {"kind": "each_item", "layers": inner} if all(inner) else None

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return *input_shape[:2], 1 + self.outputs


def set_layers(
    observations: Observations, hidden: Sequence[int], before: int, actions: Any
) -> list[keras.Layer]:
    """Returns a list with a `SetEncoder`, or an empty list if the observations have no sets.

    If `actions` select an item of a set, the encoder outputs features for each item.
    """
    if not observations.sets:
        return []
    return [SetEncoder(observations, hidden, before=before, selects=actions.selects if actions else None)]


def warn_if_sets_are_flat(agent: str, observations: Observations, models: list[keras.Layer]) -> None:
    if observations.sets and not any(map(_has_set_encoder, models)):
        log.warning(
            "%s builds its own model, which gets a set as env.max_items padded slots. So it depends on "
            "the items' order, and takes no larger set. Build on the preset's network instead.",
            agent,
        )


def _has_set_encoder(layer: keras.Layer) -> bool:
    return isinstance(layer, SetEncoder) or any(map(_has_set_encoder, getattr(layer, "layers", ())))


def scores_items(torso: Sequence[keras.Layer]) -> bool:
    """Returns whether the torso outputs features for each action (a set's item or a board's cell)."""
    return bool(torso) and getattr(torso[-1], "scores_items", False)


def item_scorer(layers: list[keras.Layer], *, dueling: bool = False, flat: bool = True) -> list[keras.Layer]:
    """Returns layers that apply `layers` to each item's features.

    They must follow a torso for which `scores_items` is true.
    """
    return [EachItem(layers), FormulaLayer(set_formulas.item_outputs, dueling=dueling, flat=flat)]


def layers_for_actions(
    torso: Sequence[keras.Layer],
    hidden: list[keras.Layer],
    output: Callable[[int], keras.Layer],
    *,
    actions: int,
    per_action: int | None,
) -> list[keras.Layer]:
    """Returns layers whose output is [batch, actions], with a last axis of size `per_action` if given.

    `output(width)` must build the last layer.
    """
    if scores_items(torso):
        return [*torso, *item_scorer([*hidden, output(per_action or 1)], flat=not per_action)]
    layers = [*torso, *hidden, output(actions * (per_action or 1))]
    return [*layers, keras.layers.Reshape((actions, per_action))] if per_action else layers
