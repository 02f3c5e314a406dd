"""The policy that always takes one action, and the search for the best such action."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions

_POINTS, _REFINEMENTS = 9, 3  # of the grid over a continuous action
_LARGEST_GRID = 100  # of which every point is tried

# The mean return of each of these actions, which are written as agents write them.
Scores = Callable[[list[np.ndarray]], Sequence[float]]


def repeated(actions: Any, action: np.ndarray, count: int, mask: np.ndarray | None) -> np.ndarray:
    """A row for each environment. Where the mask forbids a choice, it takes the next one that is allowed."""
    if mask is None or not actions.discrete:
        return np.array([action] * count)
    return actions.nearest_allowed(action, mask)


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

    sizes = actions.discrete.sizes if actions.discrete else []
    choices, best = [range(size) for size in sizes], np.array(sizes, int) // 2
    if not actions.continuous:
        return best_on_grid(choices, best)
    best, reach = np.append(best, np.zeros(actions.continuous.size)), 1.0
    for _ in range(_REFINEMENTS):
        grid = [centre + np.linspace(-reach, reach, _POINTS) for centre in best[len(sizes) :]]
        best = best_on_grid([*choices, *grid], best)
        reach *= 2 / (_POINTS - 1)
    return best
