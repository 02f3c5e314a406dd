"""Baselines for a trained policy: random play, a constant action, a user's rule and another run's policy."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import UNBOUNDED, Actions, Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.policy.policy import Choice, Policy

_LARGEST_GRID = 100  # the most actions that a grid search tries
_GRID_POINTS = 9  # the grid's values along each continuous dimension
# A discrete part of the action with at most this many choices may have no natural order, so all of its
# choices are tried.
_FEW_CHOICES = 9
# The line search tries these fractions of the way from zero to a bound, in this order. Many are small,
# because action bounds are often much wider than the useful actions.
_SHARES = 1 / 2, 1 / 32, 1 / 8, 1, 1 / 256, 1 / 4, 3 / 4
_REFINEMENTS = 8
_LINE_CANDIDATES = 25  # roughly how many actions one line search tries
_SCALE_CANDIDATES = 16
_UNBOUNDED_REACH = 64.0

# A function that takes encoded actions, and returns the mean episode return of each action.
Scores = Callable[[list[np.ndarray]], Sequence[float]]


def repeated(actions: Any, action: np.ndarray, count: int, mask: np.ndarray | None) -> np.ndarray:
    """Returns `count` rows of `action`. A choice that `mask` forbids is replaced by the next allowed one."""
    if mask is None or not actions.discrete:
        return np.array([action] * count)
    return actions.nearest_allowed(action, mask)


def plain_action(actions: Actions, action: np.ndarray) -> Any:
    """Returns the action as the environment takes it, converted to types that JSON can hold."""
    return _plain(actions.decode(action))


def _plain(action: Any) -> Any:
    """Converts an action to dicts, lists and Python numbers."""
    if isinstance(action, dict):
        return {key: _plain(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return list(map(_plain, action))
    values = np.asarray(action)
    # Floats are converted through text, since the float32 nearest to 0.1 would print as 0.10000000149.
    return (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()


def candidates_needed(actions: Actions) -> int:
    """Returns roughly how many actions `best_constant` tries when it is given no limit."""
    sizes = actions.discrete.sizes if actions.discrete else []
    if not actions.continuous and math.prod(sizes) <= _LARGEST_GRID:
        return math.prod(sizes)
    dimensions = len(sizes) + (actions.continuous.size if actions.continuous else 0)
    return _LINE_CANDIDATES * (dimensions + (dimensions > 1))


def typical_action(actions: Actions, taken: np.ndarray) -> np.ndarray:
    """Returns the mode of each discrete part of the `taken` actions, and each continuous part's median."""
    columns = taken.reshape(len(taken), -1).T
    choices = len(actions.discrete.sizes) if actions.discrete else 0
    typical = [np.bincount(column.astype(np.int64)).argmax() for column in columns[:choices]]
    return _as_action(actions, np.append(typical, np.median(columns[choices:], 1)))


def zero_action(actions: Actions) -> np.ndarray:
    """Returns the encoded action that is closest to zero in the environment's units."""
    return best_constant(actions, lambda _: [0.0], most=1)


def _as_action(actions: Actions, point: np.ndarray) -> np.ndarray:
    if actions.continuous:
        return point
    return point.astype(np.int64).reshape(() if actions.kind == "discrete" else -1)


def best_constant(
    actions: Actions, scores: Scores, most: float = math.inf, *, guess: np.ndarray | None = None
) -> np.ndarray:
    """Searches for the constant action with the highest score, trying at most `most` actions.

    The action closest to zero is tried first, and wins ties. The search then has three stages:
    1. If a grid over all the dimensions is small, try every point of the grid.
    2. Move all the dimensions away from zero together.
    3. Move one dimension at a time, starting from the best action so far, which may be `guess`.
    """
    search = _Search(actions, scores, most)
    sizes, dimensions = search.sizes, range(len(search.zero))
    search.score([search.zero])
    axes: list[Any] = [range(size) for size in sizes]
    axes += [np.linspace(-1, 1, _GRID_POINTS)] * (len(dimensions) - len(sizes))
    if math.prod(map(len, axes)) <= min(_LARGEST_GRID, most / 3 if actions.continuous else most):
        search.score(map(np.array, itertools.product(*axes)))
        if not actions.continuous:
            return _as_action(actions, search.best)
    if guess is not None:
        search.score([search.within_bounds(guess)])

    # A discrete choice (whether to buy) may matter only together with an amount (how much to buy). So each
    # combination of discrete choices gets a separate line search.
    few = [each for each, size in enumerate(sizes) if size <= _FEW_CHOICES]
    held = few if len(few) < len(dimensions) and math.prod(sizes[each] for each in few) <= 4 else []
    combinations = list(itertools.product(*(axes[each] for each in held)))
    for combination in combinations:
        start = search.zero.copy()
        start[held] = combination
        # If `most` leaves a few tries for each dimension in stage 3, stage 2 only has to find the rough size
        # of a good action, so it gets fewer tries.
        tries = most / len(combinations)
        if 1 < len(dimensions) <= most / 4:
            tries = min(0.4 * tries, _SCALE_CANDIDATES)
        search.along([each for each in dimensions if each not in held], start, tries)

    for _ in range(2 if 1 < len(dimensions) <= 8 else 1):
        for dimension in dimensions:
            if dimension in few:
                is_moved = np.array(dimensions) == dimension
                search.score([np.where(is_moved, choice, search.best) for choice in axes[dimension]])
            else:
                search.along([dimension], search.best, max(search.left / (len(dimensions) - dimension), 2))
    return _as_action(actions, search.best)


class _Search:
    """Remembers the scores of the points that were tried, and the best point.

    A point is an action as a vector: an entry for each discrete part, followed by an entry for each
    continuous dimension.
    """

    def __init__(self, actions: Actions, scores: Scores, most: float) -> None:
        self._actions, self._scores, self.left = actions, scores, most
        self.sizes = actions.discrete.sizes if actions.discrete else []
        starts = actions.discrete.starts if actions.discrete else []
        zero, low, high = -np.array(starts, float), np.zeros(len(starts)), np.array(self.sizes, float) - 1
        if box := actions.continuous:
            ends = np.array([np.ravel(box.low), np.ravel(box.high)], float)
            encoded = (ends - box.centre) / np.where(box.half_range, box.half_range, 1)
            encoded = np.where(np.abs(ends) < UNBOUNDED, encoded, np.sign(ends) * _UNBOUNDED_REACH)
            zero = np.append(zero, -box.centre / np.where(box.half_range, box.half_range, 1))
            low, high = np.append(low, encoded[0]), np.append(high, encoded[1])
        self.zero, self._low, self._high = zero.clip(low, high), low, high
        self.best, self._best_score = self.zero, -math.inf
        self._known: dict[bytes, float] = {}

    def within_bounds(self, action: np.ndarray) -> np.ndarray:
        return np.ravel(action).clip(self._low, self._high)

    def score(self, points: Iterable[np.ndarray]) -> list[float]:
        """Returns the score of each point. An action that was scored before is not played again.

        Once the limit on the number of tries is reached, new points get a score of -inf.
        """
        points, actions = list(points), self._actions
        keys = [(actions.decode_batch(_as_action(actions, each)[None]) + 0).tobytes() for each in points]
        new = {key: point for key, point in zip(keys, points, strict=True) if key not in self._known}
        if tried := list(new)[: int(min(self.left, len(new)))]:
            self.left -= len(tried)
            scores = self._scores([_as_action(actions, new[key]) for key in tried])
            for key, score in zip(tried, scores, strict=True):
                self._known[key] = score
                if score > self._best_score:
                    self.best, self._best_score = new[key].astype(float), score
        return [self._known.get(key, -math.inf) for key in keys]

    def along(self, moved: list[int], start: np.ndarray, most: float) -> None:
        """Runs a line search from `start`, in which all the `moved` dimensions change together.

        A position on the line is called a `share`. It is the fraction of the way from zero to the upper
        bounds of the actions. A negative share goes towards the lower bounds.
        """
        up, down = (self._high - self.zero)[moved], (self.zero - self._low)[moved]

        def point_at(share: float) -> np.ndarray:
            point = start.copy()
            point[moved] = self.zero[moved] + share * (up if share > 0 else down)
            point[: len(self.sizes)] = np.rint(point[: len(self.sizes)])
            return point

        signs = [sign for sign, room in ((1, up), (-1, down)) if room.any()]
        coarse = [sign * share for share in _SHARES for sign in signs]
        offset = (start - self.zero)[moved[0]]
        if present := offset and offset / (up if offset > 0 else down)[0]:
            coarse = [present / 2, float(np.clip(2 * present, -1, 1)), 0, *coarse]
        shares = [present, *coarse[: math.ceil(min(0.6 * most, len(coarse)))]]
        left_at_end, scores = self.left - most if most < math.inf else 0, dict[float, float]()
        for _ in range(1 + _REFINEMENTS):
            scores |= zip(shares, self.score(map(point_at, shares)), strict=True)
            if self.left <= left_at_end:
                return
            best = max(scores, key=lambda share: (scores[share], -abs(share)))
            below, above = [each for each in scores if each < best], [each for each in scores if each > best]
            neighbours = sorted(below)[-1:] + sorted(above)[:1]
            # Next, try halfway between the best share and each neighbour. If zero is best, good actions may
            # be far smaller than any tried so far, so go only an eighth of the way.
            shares = [(best + other) / (2 if best else 8) for other in neighbours]
            if 0 < abs(best) < 1 and not (above if best > 0 else below):  # the optimum may lie further out
                shares.insert(0, float(np.clip(3 * best, -1, 1)))


class RandomPolicy(Policy):
    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        return self.spaces.actions.random(exploration.rng, len(inputs.observation), inputs.action_mask), {}


class ConstantPolicy(Policy):
    """Always takes the same encoded action. The default is the action closest to zero."""

    def __init__(self, spaces: Spaces, action: np.ndarray | None = None) -> None:
        super().__init__(spaces)
        self.action = zero_action(spaces.actions) if action is None else action

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        actions = repeated(self.spaces.actions, self.action, len(inputs.observation), inputs.action_mask)
        return _with_epsilon(actions, inputs, exploration), {}


class RawPolicy(Policy):
    """A policy that reads unfiltered observations. Pass them to `show` before each call of `choose`."""

    @abstractmethod
    def begin(self, count: int) -> None:
        """Starts a new episode in each of `count` copies of the environment."""

    def show(self, copies: np.ndarray, observations: list[Any]) -> None:
        self._shown = list(zip(copies.tolist(), observations, strict=True))


class RulePolicy(RawPolicy):
    """Acts by calling a user's function or class. The actions that it returns need no decoding."""

    def __init__(self, rule: Rule, rng: Any = None, source: Any = None) -> None:
        """`rng` is passed to the rule, if the rule takes a random generator.

        `source` is the rule as the user gave it. In a multi-agent game, each copy of the environment builds a
        separate rule from `source`.
        """
        super().__init__(rule.spaces)
        self.rule, self.rng, self.source = rule, rng, source

    def begin(self, count: int) -> None:
        self.rule.begin(count)

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        masks = [None] * len(self._shown) if inputs.action_mask is None else inputs.action_mask
        actions = [
            self.rule.act(copy, observation, encoded, mask, self.rng)
            for (copy, observation), encoded, mask in zip(self._shown, inputs.observation, masks, strict=True)
        ]
        return _with_epsilon(np.array(actions).view(Decoded), inputs, exploration), {}


class WithOwnFilters(RawPolicy):
    """Another run's policy. Observations pass through the filters that this other run was trained with."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.spaces, policy.settings)
        self._policy = policy

    def begin(self, count: int) -> None:
        self._frames: list[tuple[Any, ...]] = [()] * count

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        rows = []
        for copy, observation in self._shown:
            row, self._frames[copy], _ = self._policy.raw_inputs.encode(
                observation, self._frames[copy], False
            )
            rows.append(row)
        return self._policy.choose(inputs._replace(observation=stack(rows)), exploration)


def _with_epsilon(actions: np.ndarray, inputs: PolicyInput, exploration: Exploration) -> np.ndarray:
    """Applies `schedule.evaluation_epsilon`, so that a baseline acts at random as often as the agent."""
    return (
        exploration.with_random_actions(actions, inputs) if isinstance(exploration, Evaluating) else actions
    )
