"""Torsos: the layers between an observation and the hidden layers, such as a CNN or a user's own layer."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras import layers, ops

from coachlite.config import imports
from coachlite.config.network import NetworkSettings
from coachlite.environments.spaces.observations import FLAT_TORSOS, Layout, Observations, is_image, layout_for
from coachlite.errors import PresetError, one_line
from coachlite.networks.backend import in_bfloat16, is_reduced, on_two_rows_or_more
from coachlite.networks.dense import FormulaLayer, orthogonal, stack, uniform
from coachlite.networks.sets import set_layers
from coachlite.policy.formulas import DIRECTIONS, board_lines, lines_of, places_in_context

_PATTERNS, _FEATURES, _CONTEXT = 24, 16, 32
_BIAS = keras.initializers.Constant(0.01)
_LONGEST_SMALL_SIDE = 16  # the `small` CNN halves larger grids, to keep the following dense layer small


class BoardLines(FormulaLayer):
    """Encodes the first grid in the observation as a game board.

    `places` is the number of columns if the actions pick a column, and otherwise the number of cells.
    """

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
    """Outputs features for each column or cell of a board, so that one shared network can score them all."""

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


class Conv2D(layers.Conv2D):
    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        convolve = super().convolution_op
        return in_bfloat16(convolve, inputs, kernel) if is_reduced() else convolve(inputs, kernel)


def nature_cnn(layout: Layout) -> list[keras.Layer]:
    """Returns the convolutions of Mnih et al. (2015). `network.hidden` gives the dense layer after them."""
    start = orthogonal(math.sqrt(2))
    return [
        Conv2D(32, 8, strides=4, activation="relu", kernel_initializer=start, name="convolution_1"),
        Conv2D(64, 4, strides=2, activation="relu", kernel_initializer=start, name="convolution_2"),
        Conv2D(64, 3, strides=1, activation="relu", kernel_initializer=start, name="convolution_3"),
    ]


def impala_cnn(layout: Layout) -> list[keras.Layer]:
    """Returns the large network in figure 3 of Espeholt et al. (2018), without its dense layer."""
    sequence = []
    for stage, channels in enumerate((16, 32, 32), 1):
        sequence += [
            _three_by_three(channels, f"convolution_{stage}"),
            layers.MaxPooling2D(3, strides=2, padding="same"),
            Residual(channels, name=f"residual_{stage}a"),
            Residual(channels, name=f"residual_{stage}b"),
        ]
    return [*sequence, layers.ReLU()]


def small_cnn(layout: Layout) -> list[keras.Layer]:
    """Returns MinAtar's single convolution (Young and Tian, 2019), padded so that any size of grid fits.

    For a large grid, further convolutions are added, each of which halves the grid's height and width.
    """
    halvings = max(math.ceil(math.log2(max(layout.height, layout.width) / _LONGEST_SMALL_SIDE)), 0)
    return [
        Conv2D(
            16,
            3,
            strides=stride,
            padding="same",
            activation="relu",
            kernel_initializer=orthogonal(math.sqrt(2)),
            name=f"convolution_{depth}",
        )
        for depth, stride in enumerate([1] + [2] * halvings, 1)
    ]


def _with_layer_norm(cnn: list[keras.Layer]) -> Iterator[keras.Layer]:
    """Inserts layer normalisation between each convolution and its activation (Gallici et al., 2025)."""
    for layer in cnn:
        yield layer
        if isinstance(layer, Conv2D):
            yield layers.LayerNormalization(epsilon=1e-5, name=f"{layer.name}_norm")
            yield layers.Activation(layer.activation)
            layer.activation = keras.activations.linear


def _three_by_three(channels: int, name: str) -> keras.Layer:
    return Conv2D(channels, 3, padding="same", kernel_initializer=uniform, name=name)


class Residual(keras.layers.Layer):
    def __init__(self, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers = [_three_by_three(channels, name) for name in ("first", "second")]

    def build(self, input_shape: tuple[int, ...]) -> None:
        for layer in self.layers:
            layer.build(input_shape)

    def call(self, x: Any) -> Any:
        first, second = self.layers
        return x + second(ops.relu(first(ops.relu(x))))


_CNNS = {"nature": nature_cnn, "impala": impala_cnn, "small": small_cnn}


def _channels_last(x: Any, layout: Layout) -> Any:
    """Reshapes flat images to [batch, height, width, channels]. Stacked frames become channels."""
    planes, height, width, channels, _ = layout
    if planes > 1:
        x = ops.transpose(ops.reshape(x, (-1, planes, height * width, channels)), (0, 2, 1, 3))
    return ops.reshape(x, (-1, *layout.channels_last))


def _shape(part: dict[str, Any], span: slice) -> tuple[int, ...]:
    if is_image(part):
        return Layout.of(part["shape"]).channels_last
    return tuple(part["shape"]) if part["kind"] == "numbers" and part["shape"] else (span.stop - span.start,)


def _shaped(x: Any, part: dict[str, Any], span: slice) -> Any:
    """Returns one part of the flat observations `x`, restored to that part's shape."""
    if is_image(part):
        return _channels_last(x[:, span], Layout.of(part["shape"]))
    return ops.reshape(x[:, span], (-1, *_shape(part, span)))


class Torso(keras.layers.Layer):
    """Maps flat observations to features.

    The input may end with other values, such as the items of sets or a critic's action. Those are appended to
    the features unchanged.
    """

    def __init__(self, observations: Observations, inner: list[keras.Layer], features: int) -> None:
        super().__init__(name="torso")
        self.observations = observations
        self.layers = inner
        self.features = features
        self.built = True

    def features_of(self, x: Any, training: bool) -> list[Any]:
        raise NotImplementedError

    def call(self, x: Any, training: bool = False) -> Any:
        size = self.observations.ordinary_size

        def run(x: Any) -> Any:
            return ops.concatenate(
                [*self.features_of(x, training), *[x[:, size:]] * (x.shape[-1] != size)], -1
            )

        convolves = any(len(weight.shape) > 2 for weight in self.weights)
        return on_two_rows_or_more(run, x) if convolves else run(x)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], self.features + input_shape[1] - self.observations.ordinary_size


class Convolutions(Torso):
    """Runs a separate CNN on each image. The other parts of the observation pass through unchanged."""

    def __init__(self, kind: str, observations: Observations, frame_stack: int, layer_norm: bool) -> None:
        layouts = [(layout_for(kind, part, frame_stack), span) for part, span in observations.spans]
        images = [(layout, span) for layout, span in layouts if layout]
        others = [span for layout, span in layouts if not layout]

        def cnn(layout: Layout) -> Iterable[keras.Layer]:
            return _with_layer_norm(_CNNS[kind](layout)) if layer_norm else _CNNS[kind](layout)

        networks = [
            stack(f"picture_{number}", layout.channels_last, [*cnn(layout), layers.Flatten()])
            for number, (layout, _) in enumerate(images, 1)
        ]
        features = sum(each.output_shape[-1] for each in networks) + sum(s.stop - s.start for s in others)
        super().__init__(observations, networks, features)
        self.images, self.others = images, others

    def features_of(self, x: Any, training: bool) -> list[Any]:
        seen = [
            cnn(_channels_last(x[:, span], layout))
            for cnn, (layout, span) in zip(self.layers, self.images, strict=True)
        ]
        return seen + [x[:, span] for span in self.others]


class OwnTorso(Torso):
    """Runs a user's layer on the observation, which is restored to its original shape.

    An observation with several parts is passed as a dict, with keys such as `arm/angle`.
    """

    def __init__(self, reference: str, observations: Observations) -> None:
        examples = _by_path(observations, [keras.Input(_shape(*each)) for each in observations.spans])
        try:
            layer = imports.resolve(reference)()
            if not isinstance(layer, keras.Layer):
                raise TypeError(f"it must return a Keras layer or model, not {type(layer).__name__}")
            features = math.prod(layer(examples).shape[1:])
        except Exception as error:
            shapes = keras.tree.map_structure(lambda example: str(example.shape), examples)
            raise PresetError(
                f"network.torso: {reference} fails on inputs of shape {shapes}. {one_line(error)}"
            ) from error
        layer.name = "own"  # checkpoints store the layer's weights under this name
        super().__init__(observations, [layer], features)

    def features_of(self, x: Any, training: bool) -> list[Any]:
        inputs = _by_path(self.observations, [_shaped(x, *each) for each in self.observations.spans])
        return [ops.reshape(self.layers[0](inputs, training=training), (-1, self.features))]


def _by_path(observations: Observations, values: list[Any]) -> Any:
    named = {
        "/".join(map(str, part["path"])): value
        for part, value in zip(observations.ordinary, values, strict=True)
    }
    return named.get("", named)


def torso_layers(
    network: NetworkSettings,
    observations: Observations,
    frame_stack: int = 1,
    actions: Any = None,
    *,
    scores_each_choice: bool = False,
) -> list[keras.Layer]:
    """Builds the layers for `network.torso` (none for `dense`), followed by an encoder for any sets.

    With `scores_each_choice`, the layers output separate features for each action. This applies only if an
    action picks an item of a set, or a cell or column of a board.
    """
    torso, sequence, places = network.torso, list[Any](), list[Any]()
    if torso in _CNNS:
        sequence.append(Convolutions(torso, observations, frame_stack, network.torso_layer_norm))
    elif torso == "board":
        choices = actions.size if actions and actions.kind == "discrete" else None
        sequence.append(board := BoardLines(observations, frame_stack, choices))
        if scores_each_choice and board.places == choices:
            places.append(PlacesInContext(board.places))
    elif torso not in FLAT_TORSOS:
        sequence.append(OwnTorso(torso, observations))
    before = sequence[0].features if sequence else observations.ordinary_size
    sets = set_layers(observations, network.item_hidden, before, actions if scores_each_choice else None)
    return sequence + (sets or places)
