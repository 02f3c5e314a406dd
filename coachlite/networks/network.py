"""A Keras model whose weights live in one flat variable.

With one buffer, an optimiser step, a target update and a copy to NumPy each take a single operation,
however many layers the model has.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.errors import PresetError
from coachlite.networks.backend import deterministic, direct_call, keras_defaults
from coachlite.networks.dense import described_layers, in_order
from coachlite.policy.forward import Layer, PlainNetwork


class OtherNetworksError(PresetError):
    """The stored weights do not fit the agent's networks."""


class Parameters:
    """Named arrays of trainable numbers, in one flat variable."""

    def __init__(self, **initial: Any) -> None:
        self.shapes = {name: np.shape(value) for name, value in initial.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        edges = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        self._spans = dict(zip(self.shapes, itertools.starmap(slice, edges), strict=True))
        self.flat = tf.Variable(self.join(initial))

    def tensors(self) -> list[tf.Tensor]:
        parts = tf.split(self.flat, self._sizes)
        return [tf.reshape(part, shape) for part, shape in zip(parts, self.shapes.values(), strict=True)]

    def __getitem__(self, name: str) -> tf.Tensor:
        return self.tensors()[list(self.shapes).index(name)]

    def split(self, flat: Any) -> dict[str, Any]:
        reshape: Any = np.reshape if isinstance(flat, np.ndarray) else tf.reshape
        return {name: reshape(flat[span], self.shapes[name]) for name, span in self._spans.items()}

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
        """Returns a vector like `flat`, with 1 where `chosen(name, shape)` is true and 0 elsewhere."""
        return self.join({name: np.full(shape, chosen(name, shape)) for name, shape in self.shapes.items()})

    def drop_snapshot(self) -> None:
        """Discards any cached NumPy copy of the weights. Call this whenever the weights have changed."""

    def get_state(self) -> dict[str, Any]:
        return {"weights": self.split(self.flat.numpy())}

    def set_state(self, state: dict[str, Any]) -> None:
        self.flat.assign(self.join(state["weights"]))
        self.drop_snapshot()


class Network(Parameters):
    def __init__(self, model: keras.Model, *, acting: keras.Model | None = None) -> None:
        """`model` must be built. `acting` is the submodel that `predict` runs, and defaults to `model`."""
        self.model = model
        self.acting = acting or model
        self._names = {id(variable): name for name, variable in _named_variables(model)}
        super().__init__(
            **{self._names[id(variable)]: variable.numpy() for variable in model.trainable_variables}
        )
        # The non-trainable variables, such as batch normalisation's statistics and dropout's seeds.
        self.statistics = {
            self._names[id(variable)]: tf.Variable(variable.numpy(), trainable=False)
            for variable in model.non_trainable_variables
        }
        self._torsos: dict[str, Callable[..., tf.Tensor]] = {}
        self._snapshot: PlainNetwork | None = None

    def __call__(self, inputs: Any, *, training: bool = False) -> Any:
        with self._using([*self.tensors(), *self.statistics.values()]) as scope:
            outputs = self.model(inputs, training=training)
        if training:
            for variable, kept in zip(
                self.model.non_trainable_variables, self.statistics.values(), strict=True
            ):
                kept.assign(scope.get_current_value(variable))
        return outputs

    @contextlib.contextmanager
    def _using(self, values: list[tf.Tensor]) -> Iterator[keras.StatelessScope]:
        """Makes the model's layers read `values` in place of their Keras variables."""
        variables = [*self.model.trainable_variables, *self.model.non_trainable_variables]
        with keras_defaults(), keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            yield scope

    def run_layers(self, layers: list[keras.Layer], x: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
        """Applies some of the model's layers in order.

        `values`, if given, are the tensors to use in place of `self.flat` and `self.statistics`.
        """
        flat, *statistics = values or (self.flat, *self.statistics.values())
        # `split` is used because `tensors()` would copy all the weights, even those of the other layers.
        with self._using([*self.split(flat).values(), *statistics]):
            for layer in layers:
                x = layer(x, training=False)
        return x

    def part(self, name: str) -> keras.Layer:
        """Returns the submodel `name`, which is "acting" or one of a recurrent model's `acting_parts`."""
        return self.acting if name == "acting" else getattr(self.model, name)

    def predict(self, inputs: np.ndarray, part: str = "acting") -> np.ndarray:
        """Runs the network on a NumPy batch, for acting."""
        return (self._snapshot or self.snapshot()).predict(inputs, part)

    def snapshot(self) -> PlainNetwork:
        """Returns a copy of the network for acting. The copy is cached until the weights change."""
        if self._snapshot is None:
            parts, spans, torsos = self._layout
            values = [_value_of(self.flat), *(_value_of(each) for each in self.statistics.values() if torsos)]
            # A view, because `numpy()` would copy all the weights, even those that acting does not use.
            flat = np.asarray(memoryview(values[0]))
            arrays = {name: flat[span].reshape(self.shapes[name]).copy() for name, span in spans.items()}
            arrays |= {name: each.numpy() for name, each in self.statistics.items()}
            runs = {part: partial(self._run_torso, part, values) for part in torsos}
            self._snapshot = PlainNetwork(parts, arrays, runs)
        return self._snapshot

    @cached_property
    def _layout(self) -> tuple[dict[str, list[Layer]], dict[str, slice], dict[str, list[keras.Layer]]]:
        """The three dicts that `snapshot` needs.

        The first maps each submodel's name to the layers that NumPy runs. The second maps the names of those
        layers' weights to slices of `flat`. The third maps a submodel's name to the layers that need
        TensorFlow.
        """
        parts, torsos = {}, {}
        for part in getattr(self.model, "acting_parts", ["acting"]):
            torso, described = described_layers(self.part(part))
            if torso:
                torsos[part] = torso
            parts[part] = [
                description | {"weights": [self._names[id(weight)] for weight in layer.weights]}
                for layer, description in described
            ]
        names = [name for layers in parts.values() for layer in layers for name in layer["weights"]]
        return parts, {name: self._spans[name] for name in names if name in self._spans}, torsos

    def _run_torso(self, part: str, values: list[tf.Tensor], x: np.ndarray) -> np.ndarray:
        if part not in self._torsos:
            is_open = any(hasattr(layer, "takes_any_width") for layer in in_order(self.part(part)))
            signature = [tf.TensorSpec((None, *([None] if is_open else x.shape[1:])), x.dtype)]
            signature += [tf.TensorSpec(value.shape, value.dtype) for value in values]
            function = tf.function(lambda *tensors: self.run_layers(self._layout[2][part], *tensors))
            concrete = deterministic(function.get_concrete_function)(*signature)
            self._torsos[part] = deterministic(direct_call(concrete))
        return self._torsos[part](tf.constant(x), *values).numpy()

    def drop_snapshot(self) -> None:
        self._snapshot = None

    def target(self) -> "Network":
        """Returns a copy to use as a target network. It changes only through `track` and `copy`."""
        target = Network(self.model, acting=self.acting)
        target.set_state(self.get_state())
        return target

    def track(self, source: "Network", rate: Any) -> None:
        """Moves the weights a fraction `rate` of the way towards those of `source` (Polyak averaging)."""
        for own, other in self._paired_with(source):
            own.assign_add(rate * (other - own))

    def copy(self, source: "Network", when: tf.Tensor) -> None:
        for own, other in self._paired_with(source):
            own.assign(tf.where(when, other, own))

    def _paired_with(self, source: "Network") -> Iterator[tuple[tf.Variable, tf.Variable]]:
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


def _value_of(variable: tf.Variable) -> tf.Tensor:
    """Returns `variable.value()`, but faster. Later writes to the variable do not change the result."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _named_variables(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Variable]]:
    """Yields each variable with a stable name, made from the names of the layers that contain it.

    The names that Keras generates can differ between runs, so such layers are named by position instead.
    """
    inner_layers = [inner for inner in getattr(layer, "layers", ()) if inner.variables]
    for position, inner in enumerate(inner_layers, 1):
        stem = re.sub(r"_\d+$", "", inner.name).replace("_", "")
        automatic = stem == type(inner).__name__.lower().strip("_")
        yield from _named_variables(inner, f"{prefix}{f'layer_{position}' if automatic else inner.name}/")
    nested = {id(variable) for inner in inner_layers for variable in inner.variables}
    own = [variable for variable in layer.variables if id(variable) not in nested]
    names = [re.sub(r"^variable_\d+$", "variable", variable.name) for variable in own]
    for position, (name, variable) in enumerate(zip(names, own, strict=True), 1):
        yield f"{prefix}{name}" + (f"_{position}" if names.count(name) > 1 else ""), variable
