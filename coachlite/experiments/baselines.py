"""Policies that learn nothing, against which a trained one is scored on a task of the suite."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions, DiscreteActions

# From the raw observation and the mask, if there is one, to the environment's action.
Act = Callable[[Any, Any], Any]

_POINTS, _REFINEMENTS = 9, 3  # of the grid over a continuous action


def play(env: Any, act: Act, seed: int) -> list[float]:
    """The rewards of one episode."""
    (observation, info), rewards, is_over = env.reset(seed=seed), [], False
    while not is_over:
        observation, reward, terminated, truncated, info = env.step(act(observation, info.get("action_mask")))
        rewards.append(float(reward))
        is_over = terminated or truncated
    return rewards


def mean_return(env: Any, act: Act, seeds: Iterable[int], begin: Callable[[], object] | None = None) -> float:
    """`begin` is called before each episode."""
    returns = []
    for seed in seeds:
        if begin:
            begin()
        returns.append(sum(play(env, act, seed)))
    return statistics.fmean(returns)


def random_policy(actions: Actions) -> Act:
    rng = np.random.default_rng(0)
    return lambda _, mask: actions.decode(actions.random(rng, 1, mask)[0])


def constant_policy(actions: Actions, action: np.ndarray) -> Act:
    """Where the mask forbids `action`, it takes the next one that is allowed."""

    def act(_: Any, mask: Any) -> Any:
        return actions.decode(
            action if mask is None else (action + np.roll(mask, -action).argmax()) % len(mask)
        )

    return act


def best_constant_policy(env: Any, seeds: Sequence[int]) -> Act:
    """Of every discrete action, or of a grid that is refined around its best point."""
    actions = Actions.of(env.action_space)

    def best_of(axes: Iterable[Iterable[Any]]) -> np.ndarray:
        shape = env.action_space.shape
        candidates = (np.reshape(each, shape) for each in itertools.product(*axes))
        return max(candidates, key=lambda each: mean_return(env, constant_policy(actions, each), seeds))

    if isinstance(actions, DiscreteActions):
        return constant_policy(actions, best_of(map(range, actions.sizes)))
    best, reach = np.zeros(actions.size), 1.0
    for _ in range(_REFINEMENTS):
        best = best_of(centre + np.linspace(-reach, reach, _POINTS) for centre in best)
        reach *= 2 / (_POINTS - 1)
    return constant_policy(actions, best)
