"""A Keras model whose weights live in one flat variable.

One buffer makes an optimiser step, a target update and the copy out to NumPy one operation each,
however many layers there are.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from coachlite.errors import PresetError
from coachlite.networks.backend import deterministic, keras_defaults
from coachlite.networks.compiling import direct_call
from coachlite.networks.numpy_forward import described_layers, numpy_steps, takes_any_width
from coachlite.policy.forward import Layer, Step


class OtherNetworksError(PresetError):
    """Stored weights are those of other networks than an agent's."""


class Parameters:
    """Named arrays of trainable numbers, in one flat variable."""

    def __init__(self, **initial: Any) -> None:
        self.shapes = {name: np.shape(value) for name, value in initial.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self._ends = np.cumsum(self._sizes).tolist()
        self.flat = tf.Variable(self.join(initial))

    def tensors(self) -> list[tf.Tensor]:
        parts = tf.split(self.flat, self._sizes)
        return [tf.reshape(part, shape) for part, shape in zip(parts, self.shapes.values(), strict=True)]

    def __getitem__(self, name: str) -> tf.Tensor:
        return self.tensors()[list(self.shapes).index(name)]

    def split(self, flat: Any) -> dict[str, Any]:
        reshape: Any = np.reshape if isinstance(flat, np.ndarray) else tf.reshape
        return {
            name: reshape(flat[end - size : end], shape)
            for (name, shape), size, end in zip(self.shapes.items(), self._sizes, self._ends, strict=True)
        }

    def join(self, arrays: dict[str, Any]) -> np.ndarray:
        for name in sorted({*arrays, *self.shapes}):
            stored = np.shape(arrays[name]) if name in arrays else None
            if stored != self.shapes.get(name):
                raise OtherNetworksError(
                    f"The stored weights do not fit this network: {name} has shape {stored} there, "
                    f"and {self.shapes.get(name)} here."
                )
        return np.concatenate([np.ravel(arrays[name]) for name in self.shapes], dtype=np.float32)

    def mask(self, chosen: Callable[[str, tuple[int, ...]], bool]) -> np.ndarray:
        """Laid out as `flat`: 1 in the arrays that are chosen by name and shape, and 0 in the others."""
        return self.join({name: np.full(shape, chosen(name, shape)) for name, shape in self.shapes.items()})

    def forget_copy(self) -> None:
        """Called whenever the weights have changed."""

    def get_state(self) -> dict[str, Any]:
        return {"weights": self.split(self.flat.numpy())}

    def set_state(self, state: dict[str, Any]) -> None:
        self.flat.assign(self.join(state["weights"]))
        self.forget_copy()


class _ForwardPass(NamedTuple):
    concrete: Any  # for the layers that NumPy cannot follow
    steps: list[Step]


class Network(Parameters):
    def __init__(self, model: keras.Model, *, acting: keras.Model | None = None) -> None:
        """`model` must be built. `acting` is the part of it that `predict` runs; by default, all of it."""
        self.model = model
        self.acting = acting or model
        self._names = {id(variable): name for name, variable in _named_variables(model)}
        super().__init__(
            **{self._names[id(variable)]: variable.numpy() for variable in model.trainable_variables}
        )
        # Such as batch normalisation's statistics and dropout's seeds.
        self.statistics = {
            self._names[id(variable)]: tf.Variable(variable.numpy(), trainable=False)
            for variable in model.non_trainable_variables
        }
        self._passes: dict[str, _ForwardPass] = {}
        self._copy: dict[str, np.ndarray] = {}  # only what the NumPy steps read, refreshed in place
        self._copy_is_stale = True

    def __call__(self, inputs: Any, *, training: bool = False) -> Any:
        with self._holding(self.tensors()) as scope:
            outputs = self.model(inputs, training=training)
        if training:
            for variable, kept in zip(
                self.model.non_trainable_variables, self.statistics.values(), strict=True
            ):
                kept.assign(scope.get_current_value(variable))
        return outputs

    @contextlib.contextmanager
    def _holding(self, weights: list[tf.Tensor]) -> Iterator[keras.StatelessScope]:
        values = [*weights, *self.statistics.values()]
        variables = [*self.model.trainable_variables, *self.model.non_trainable_variables]
        with keras_defaults(), keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            yield scope

    def run_layers(self, layers: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
        """Some of the model's layers in turn, for acting. Slices spare copying the others' weights."""
        with self._holding(list(self.split(self.flat).values())):
            for layer in layers:
                x = layer(x, training=False)
        return x

    def part(self, name: str) -> keras.Layer:
        """`acting`, or an attribute of the model."""
        return self.acting if name == "acting" else getattr(self.model, name)

    def describe(self, part: str) -> list[Layer] | None:
        """The part in plain data, unless some of it needs TensorFlow."""
        left, described = described_layers(self.part(part))
        if left:
            return None
        return [
            description | {"weights": [self._names[id(weight)] for weight in layer.weights]}
            for layer, description in described
        ]

    def predict(self, inputs: np.ndarray, part: str = "acting") -> np.ndarray:
        """The forward pass for acting: in NumPy, after a concrete function for any layers that need one."""
        if (forward := self._passes.get(part)) is None:
            forward = self._passes[part] = self._forward_pass(self.part(part), inputs)
        if forward.concrete:
            inputs = forward.concrete(inputs).numpy()
        if self._copy_is_stale and forward.steps:
            self._refresh_copy()
        for step in forward.steps:
            inputs = step(inputs)
        return inputs

    def _copy_of(self, variable: keras.Variable) -> np.ndarray:
        self._copy_is_stale = True
        return self._copy.setdefault(self._names[id(variable)], np.empty(variable.shape, variable.dtype))

    def _refresh_copy(self) -> None:
        weights = self.split(np.asarray(memoryview(self.flat.value())))  # `numpy()` would copy them all
        for name, copy in self._copy.items():
            copy[...] = weights[name] if name in weights else self.statistics[name].numpy()
        self._copy_is_stale = False

    def _forward_pass(self, part: keras.Layer, example: np.ndarray) -> _ForwardPass:
        layers, steps = numpy_steps(part, self._copy_of)
        if not layers:
            return _ForwardPass(None, steps)
        shape = [None] if takes_any_width(part) else example.shape[1:]
        signature = tf.TensorSpec((None, *shape), example.dtype)
        function = tf.function(lambda x: self.run_layers(layers, x))
        call = deterministic(direct_call(deterministic(function.get_concrete_function)(signature)))
        return _ForwardPass(lambda x: call(tf.constant(x)), steps)

    def forget_copy(self) -> None:
        self._copy_is_stale = True

    def target(self) -> "Network":
        """A network of the same layers and weights, which changes only through `track` and `copy`."""
        target = Network(self.model, acting=self.acting)
        target.set_state(self.get_state())
        return target

    def track(self, source: "Network", rate: Any) -> None:
        """Polyak averaging: moves `rate` of the way towards `source`."""
        for own, other in self._beside(source):
            own.assign_add(rate * (other - own))

    def copy(self, source: "Network", when: tf.Tensor) -> None:
        for own, other in self._beside(source):
            own.assign(tf.where(when, other, own))

    def _beside(self, source: "Network") -> Iterator[tuple[tf.Variable, tf.Variable]]:
        yield self.flat, source.flat
        yield from (
            (own, source.statistics[name]) for name, own in self.statistics.items() if own.dtype.is_floating
        )

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "statistics": {name: kept.numpy() for name, kept in self.statistics.items()}
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for name, kept in self.statistics.items():
            kept.assign(state["statistics"][name])


def _named_variables(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Variable]]:
    """Names from the layers' own names or else their positions: Keras's automatic ones vary by process."""
    inner_layers = [inner for inner in getattr(layer, "layers", ()) if inner.variables]
    for position, inner in enumerate(inner_layers, 1):
        automatic = re.sub(r"_\d+$", "", inner.name).replace("_", "") == type(inner).__name__.lower().strip(
            "_"
        )
        yield from _named_variables(inner, f"{prefix}{f'layer_{position}' if automatic else inner.name}/")
    nested = {id(variable) for inner in inner_layers for variable in inner.variables}
    own = [variable for variable in layer.variables if id(variable) not in nested]
    names = [re.sub(r"^variable_\d+$", "variable", variable.name) for variable in own]
    for position, (name, variable) in enumerate(zip(names, own, strict=True), 1):
        yield f"{prefix}{name}" + (f"_{position}" if names.count(name) > 1 else ""), variable
