"""Policies that learn nothing, against which a trained one is scored on a task of the suite."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.policy.constant import best_constant, repeated

# From the raw observation and the mask, if there is one, to the environment's action.
Act = Callable[[Any, Any], Any]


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


def _allowed(env: Any, observation: Any, mask: Any) -> np.ndarray | None:
    """A task that has `action_selects` has a stacked set of Dicts, and no mask of its own."""
    if key := getattr(env, "action_selects", None):
        return np.ones((1, len(next(iter(observation[key].values())))), bool)
    return None if mask is None else np.array([mask])


def random_policy(env: Any) -> Act:
    actions, rng = Actions.of(env.action_space), np.random.default_rng(0)
    return lambda observation, mask: actions.decode(
        actions.random(rng, 1, _allowed(env, observation, mask))[0]
    )


def constant_policy(env: Any, action: np.ndarray) -> Act:
    actions = Actions.of(env.action_space)
    return lambda observation, mask: actions.decode(
        repeated(actions, action, 1, _allowed(env, observation, mask))[0]
    )


def best_constant_policy(env: Any, seeds: Sequence[int]) -> Act:
    def scores(candidates: list[np.ndarray]) -> list[float]:
        return [mean_return(env, constant_policy(env, each), seeds) for each in candidates]

    return constant_policy(env, best_constant(Actions.of(env.action_space), scores))
