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


def random_policy(actions: Actions) -> Act:
    rng = np.random.default_rng(0)
    return lambda _, mask: actions.decode(actions.random(rng, 1, mask)[0])


def constant_policy(actions: Actions, action: np.ndarray) -> Act:
    def act(_: Any, mask: Any) -> Any:
        return actions.decode(repeated(actions, action, 1, None if mask is None else np.array([mask]))[0])

    return act


def best_constant_policy(env: Any, seeds: Sequence[int]) -> Act:
    actions = Actions.of(env.action_space)

    def scores(candidates: list[np.ndarray]) -> list[float]:
        return [mean_return(env, constant_policy(actions, each), seeds) for each in candidates]

    return constant_policy(actions, best_constant(actions, scores))
