"""The torso for games in which pieces count in lines, and networks that score each place on the board."""

import math
from typing import Any

import keras

from coachlite.environments.spaces.images import layout_for
from coachlite.environments.spaces.observations import Observations
from coachlite.networks.dense import orthogonal
from coachlite.networks.layers import FormulaLayer
from coachlite.policy.board_formulas import DIRECTIONS, board_lines, lines_of, places_in_context

_PATTERNS, _FEATURES, _CONTEXT = 24, 16, 32
_BIAS = keras.initializers.Constant(0.01)


class BoardLines(FormulaLayer):
    """Encodes the observation's first grid. `places` counts its cells, or its columns if actions pick one."""

    def __init__(self, observations: Observations, frame_stack: int, choices: int | None) -> None:
        layouts = ((layout_for("board", part, frame_stack), span) for part, span in observations.spans)
        (planes, height, width, channels, _), span = next(
            (layout, span) for layout, span in layouts if layout
        )
        sizes = {"planes": planes, "height": height, "width": width, "channels": channels}
        super().__init__(board_lines, name="board", start=span.start, by_column=choices == width, **sizes)
        self.places = width if choices == width else height * width
        self._growth = _FEATURES * self.places - (span.stop - span.start)
        self.features = observations.ordinary_size + self._growth
        values, neighbours = map(len, lines_of(planes, height, width, channels))
        self.add_weight(name="lines_kernel", shape=(_PATTERNS, values), initializer=orthogonal(1.0))
        self.add_weight(name="edges_kernel", shape=(_PATTERNS, neighbours), initializer=orthogonal(1.0))
        self.add_weight(name="lines_bias", shape=(_PATTERNS,), initializer=_BIAS)
        self.add_weight(
            name="cells_kernel", shape=(_FEATURES, len(DIRECTIONS) * _PATTERNS), initializer=orthogonal(1.0)
        )
        self.add_weight(name="cells_bias", shape=(_FEATURES,), initializer=_BIAS)
        self.built = True

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], input_shape[1] + self._growth


class PlacesInContext(FormulaLayer):
    """Features for each action that is a column or a cell, so that one shared network can score them all."""

    scores_items = True

    def __init__(self, count: int) -> None:
        super().__init__(places_in_context, name="places", count=count, features=_FEATURES)
        self._count = count

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.add_weight(
            name="kernel", shape=(input_shape[-1], _CONTEXT), initializer=orthogonal(math.sqrt(2))
        )
        self.add_weight(name="bias", shape=(_CONTEXT,), initializer=_BIAS)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], self._count, 1 + _FEATURES + _CONTEXT
