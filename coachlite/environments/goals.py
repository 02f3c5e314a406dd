"""Support for goal-conditioned environments: finds the goals in an observation, and scores other goals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.environments.layers import outermost
from coachlite.environments.spaces.observations import Observations, decoded
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, UserCodeError

GOAL_KEYS = ("achieved_goal", "desired_goal")


def goal_slices(observations: Observations) -> tuple[slice, slice]:
    """Returns the slices of the flat observation that hold the achieved and the desired goal."""
    slices, forms = {}, {}
    for part, span in observations.spans:
        if len(part["path"]) == 1:
            slices[part["path"][0]], forms[part["path"][0]] = span, part | {"path": None}
    achieved, desired = GOAL_KEYS
    if achieved not in slices or desired not in slices:
        raise PresetError(
            f"the observation must be a Dict with an array each under {achieved} and {desired}, "
            f"but it is {observations}"
        )
    if forms[achieved] != forms[desired]:
        raise PresetError(f"{achieved} and {desired} must have one shape, but there are {observations}")
    return slices[achieved], slices[desired]


class Goals:
    """Decodes goals, and passes them to the environment's `compute_reward` and `compute_terminated`."""

    def __init__(self, env: EnvironmentWrapper, observations: Observations) -> None:
        goal_slices(observations)
        self._part = next(part for part in observations.parts if part["path"] == [GOAL_KEYS[0]])
        space: Any = env.observation_space
        self._dtype = space[GOAL_KEYS[0]].dtype
        self._methods = {name: outermost(env, name) for name in ("compute_reward", "compute_terminated")}
        if self._methods["compute_reward"] is None:
            raise PresetError("the environment has no compute_reward(achieved_goal, desired_goal, info)")
        self._takes_batches: dict[str, bool] = {}

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the reward and the `terminated` flag for each pair of an achieved and a desired goal."""
        achieved, desired = self._decode(achieved), self._decode(desired)
        reward = self._ask("compute_reward", achieved, desired).astype(np.float32)
        if not np.isfinite(reward).all():
            raise UserCodeError(f"compute_reward gave {reward[~np.isfinite(reward)][0]}")
        if self._methods["compute_terminated"] is None:
            return reward, np.zeros(len(reward), bool)
        return reward, self._ask("compute_terminated", achieved, desired).astype(bool)

    def _decode(self, goals: np.ndarray) -> np.ndarray:
        return decoded(self._part, goals).astype(self._dtype).reshape(len(goals), *self._part["shape"])

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        method = self._methods[name]
        if name not in self._takes_batches:
            self._takes_batches[name] = _takes_batches(method, achieved[0], desired[0])
        if self._takes_batches[name]:
            answers = method(achieved, desired, np.full(len(achieved), {}))
        else:
            answers = [method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        if np.size(answers) != len(achieved):
            raise UserCodeError(f"{name} must give one value for a pair of goals")
        return np.ravel(answers)


def _takes_batches(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> bool:
    """Finds out by a trial call whether `method` accepts a batch of goals.

    An environment has no way to declare this. In Gymnasium-Robotics, some methods do and some do not.
    """
    count = achieved.size + 1  # a batch size that cannot be confused with an axis of the goal
    try:
        answers = method(np.stack([achieved] * count), np.stack([desired] * count), np.full(count, {}))
    except Exception:  # an error unrelated to batching will be raised again by the unbatched call
        return False
    return np.shape(answers) == (count,)
