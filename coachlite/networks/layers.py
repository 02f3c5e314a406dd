"""Keras layers that run the formulas of `policy/`, and so need no second form for acting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from coachlite.policy import formulas


class FormulaLayer(keras.layers.Layer):
    def __init__(self, function: Callable[..., Any], *, name: str | None = None, **options: Any) -> None:
        """`function` is one of `policy.formulas`, and `options` are its keywords."""
        super().__init__(name=name)
        self.function = partial(function, **options)

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        """A subclass may add what only training has, such as noise."""
        return self.function(xp, x, *weights)

    def call(self, x: Any) -> Any:
        return self.formula(keras.ops, x, *map(keras.ops.convert_to_tensor, self.weights))


class SharedLogStd(FormulaLayer):
    def __init__(self, initial: float, *, size: int | None = None, name: str | None = None) -> None:
        """By default there is one for each input."""
        super().__init__(formulas.shared_log_std, name=name)
        self.initial, self.size = initial, size

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.add_weight(
            name="value",
            shape=(self.size or input_shape[-1],),
            initializer=keras.initializers.Constant(self.initial),
        )


class BoundLogStd(FormulaLayer):
    def __init__(self, size: int | None = None) -> None:
        options: dict[str, Any] = {"size": size} if size else {}
        super().__init__(formulas.bound_log_std, **options)
