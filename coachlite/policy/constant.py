"""The policy that always takes one action, and the search for the best such action."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions, DiscreteActions

_POINTS, _REFINEMENTS = 9, 3  # of the grid over a continuous action
_LARGEST_GRID = 100  # of which every point is tried

# The mean return of each of these actions, which are written as agents write them.
Scores = Callable[[list[np.ndarray]], Sequence[float]]


def repeated(actions: Actions, action: np.ndarray, count: int, mask: np.ndarray | None) -> np.ndarray:
    """A row for each environment. Where the mask forbids a choice, it takes the next one that is allowed."""
    if mask is None or not isinstance(actions, DiscreteActions):
        return np.array([action] * count)
    choices = zip(actions.sizes, np.ravel(action), strict=True)
    distances = np.concatenate([(np.arange(size) - choice) % size for size, choice in choices])
    return actions.best(-distances, mask)


def best_constant(actions: Actions, scores: Scores) -> np.ndarray:
    """Of the discrete actions, or of a grid that is refined around its best point."""
    shape = () if actions.kind == "discrete" else (-1,)

    def best_of(axes: Sequence[Any]) -> np.ndarray:
        candidates = [np.reshape(each, shape) for each in itertools.product(*axes)]
        return candidates[np.argmax(scores(candidates))]

    def best_on_grid(axes: Sequence[Any], best: np.ndarray) -> np.ndarray:
        if math.prod(map(len, axes)) <= _LARGEST_GRID:
            return best_of(axes)
        for dimension, axis in enumerate(axes):  # one after another, with the others held
            best = best_of([axis if other == dimension else [held] for other, held in enumerate(best)])
        return best

    if isinstance(actions, DiscreteActions):
        return best_on_grid([range(size) for size in actions.sizes], np.array(actions.sizes) // 2)
    best, reach = np.zeros(actions.size), 1.0
    for _ in range(_REFINEMENTS):
        best = best_on_grid([centre + np.linspace(-reach, reach, _POINTS) for centre in best], best)
        reach *= 2 / (_POINTS - 1)
    return best
