"""Fortunato et al. (2018), "Noisy networks for exploration", with factorised Gaussian noise."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from coachlite.networks.layers import FormulaLayer
from coachlite.policy.formulas import linear

_INITIAL_SIGMA = 0.5


class Noise:
    """Where one model's noisy layers get their noise. Outside `drawn_by` they have none."""

    def __init__(self) -> None:
        self.size = 0
        self.draw: Callable[[], Any] | None = None
        self._factors: Any = None

    def reserve(self, count: int) -> slice:
        """A layer's part of each draw. Layers reserve in the order in which they run."""
        self.size += count
        return slice(self.size - count, self.size)

    @contextlib.contextmanager
    def drawn_by(self, normal: Callable[[tuple[int, int]], Any], rows: int = 1) -> Iterator[None]:
        """Each forward pass inside draws anew: for each of its `rows` or, with 1, once for the batch."""
        self.draw = lambda: normal((rows, self.size))
        try:
            yield
        finally:
            self.draw = self._factors = None

    def factors(self, xp: Any, part: slice) -> Any:
        # The first layer draws for all, since each draw is slow to compile.
        if self.draw and part.start == 0:
            normal = self.draw()
            self._factors = xp.sign(normal) * xp.sqrt(xp.abs(normal))
        return self._factors[:, part]


class Linear(FormulaLayer):
    """A linear layer. Given `noise`, each weight has a learned deviation beside its mean."""

    def __init__(self, units: int, noise: Noise | None, *, name: str) -> None:
        super().__init__(linear, name=name)
        self.units = units
        self.noise = noise

    def build(self, input_shape: tuple[Any, ...]) -> None:
        bound = 1 / math.sqrt(input_shape[-1])
        shapes = {"kernel": (input_shape[-1], self.units), "bias": (self.units,)}
        for name, shape in shapes.items():
            self.add_weight(
                name=name,
                shape=shape,
                initializer=lambda shape, dtype=None: np.random.uniform(-bound, bound, shape),
            )
        if self.noise:
            self.part = self.noise.reserve(input_shape[-1] + self.units)
            sigma = keras.initializers.Constant(_INITIAL_SIGMA * bound)
            for name, shape in shapes.items():
                self.add_weight(name=f"{name}_sigma", shape=shape, initializer=sigma)

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        mean = linear(xp, x, *weights)
        if not (self.noise and self.noise.draw):
            return mean
        inputs, factors = x.shape[-1], self.noise.factors(xp, self.part)
        if factors.shape[0] not in (
            1,
            x.shape[0],
        ):  # each item of a set is a row, with its environment's noise
            factors = xp.repeat(factors, x.shape[0] // factors.shape[0], axis=0)
        # Equations 10 and 11, without forming the outer product of the two factors.
        return mean + ((x * factors[:, :inputs]) @ weights[2] + weights[3]) * factors[:, inputs:]
