"""Layers written once, as formulas that both TensorFlow and NumPy can run."""

from typing import Any

import keras

LOG_STD_BOUNDS = -20.0, 2.0


class FormulaLayer(keras.layers.Layer):
    """A subclass's `formula` uses only operators and what `xp` (`numpy` or `keras.ops`) has in both."""

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        raise NotImplementedError

    def call(self, x: Any) -> Any:
        return self.formula(keras.ops, x, *map(keras.ops.convert_to_tensor, self.weights))


class SharedLogStd(FormulaLayer):
    """From means to means beside log deviations, which are learned but the same in every state."""

    def __init__(self, initial: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial = initial

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.add_weight(
            name="value", shape=input_shape[-1:], initializer=keras.initializers.Constant(self.initial)
        )

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        return xp.concatenate([x, xp.zeros_like(x) + weights[0]], axis=-1)


class BoundLogStd(FormulaLayer):
    """Keeps the second half of its input, the log deviations, where their exponentials are safe."""

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        half = x.shape[-1] // 2
        return xp.concatenate([x[:, :half], xp.clip(x[:, half:], *LOG_STD_BOUNDS)], axis=-1)
