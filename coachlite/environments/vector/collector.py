"""Stepping a vector environment, and turning its results into transitions and episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.time_step import EpisodesCut, VectorEnvironment
from coachlite.errors import UserCodeError
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episodes

Columns = dict[str, Any]
Choice = tuple[np.ndarray, Columns]  # the actions that a policy chose, and its `action_info`


class Collector:
    """Collects transitions and episodes from a vector environment.

    The collector updates its own state only after a step has succeeded, so the run can still be saved when an
    environment fails.
    """

    def __init__(self, environments: VectorEnvironment) -> None:
        self.environments = environments
        self.steps = 0
        self.attributes: dict[str, Any] = {}
        self._returns = np.zeros(environments.num_envs)
        # For each environment, the value of `self.steps` when its current episode began.
        self._began_at = np.zeros(environments.num_envs, np.int64)
        # The chosen actions are kept until the step succeeds, so that a resumed run can retry the same step.
        self._chosen: Choice | None = None
        self._released: dict[str, Any] | None = None  # the environments' state when they were closed
        self._unsent: dict[str, Any] = {}  # attributes that were set after the environments were closed

    def step(self, choose: Callable[[PolicyInput], Choice]) -> tuple[Columns, Episodes | None]:
        """Steps every environment once, and returns the transitions and the episodes that ended.

        If the step is abandoned because an environment had to be restarted, there are no transitions.
        """
        try:
            before = self.environments.observe()
            action, action_info = self._chosen = self._chosen or choose(before)
            after = self.environments.step(action)
        except EpisodesCut as cut:
            self._chosen = None
            return {}, self._end_episodes(cut.copies, {})
        except UserCodeError as error:
            raise UserCodeError(f"At step {self.steps + len(self._returns):,}: {error}") from error
        self._chosen = None
        self.steps += len(action)
        self._returns += after.reward
        transitions = {
            **action_info,
            "observation": before.observation,
            "episode_start": before.episode_start,
            "action": action,
            "reward": after.reward,
            "terminated": after.terminated | after.life_lost,
            "truncated": after.truncated,
            "next_observation": after.observation,
        }
        if before.action_mask is not None:
            transitions.update(action_mask=before.action_mask, next_action_mask=after.action_mask)
        if before.measurements is not None:
            transitions.update(measurements=before.measurements, next_measurements=after.measurements)
        if after.autoreset is not None:
            # Where an environment only reset instead of stepping, mark the transition as an episode start, so
            # that no return includes it. That transition does not count towards the episode's length either.
            transitions.update(
                autoreset=after.autoreset, episode_start=before.episode_start | after.autoreset
            )
            self._began_at[after.autoreset] += len(action)
        return transitions, self._end_episodes(after.ended, after.info) if len(after.ended) else None

    def _begin_episodes(self, copies: np.ndarray) -> None:
        self._returns[copies], self._began_at[copies] = 0, self.steps

    def _restart_episodes(self, copies: np.ndarray) -> None:
        """Begins new episodes in the environments that could not be restored from a checkpoint."""
        self._begin_episodes(copies)

    def _end_episodes(self, copies: np.ndarray, info: dict[int, dict[str, float]]) -> Episodes:
        # Leave out episodes with no steps, which occur if an environment fails before its first step.
        copies = copies[self._began_at[copies] < self.steps]
        lengths = (self.steps - self._began_at[copies]) // len(self._began_at)
        ended = Episodes(self.steps, self.attributes["phase"], self._returns[copies], lengths, copies, info)
        self._begin_episodes(copies)
        return ended

    def set_attribute(self, name: str, value: Any) -> None:
        value = savable_copy(value, name)
        if self._released:
            self._unsent[name] = value
        else:
            self.environments.set_attribute(name, value)
            self.attributes[name] = value

    def release(self) -> None:
        """Closes the environments, and keeps their state for later checkpoints.

        Closing them frees any network ports that the evaluation's environments need.
        """
        self._released = self.environments.get_state()
        self.environments.close()

    def get_state(self) -> dict[str, Any]:
        return {
            "environments": self._released or self.environments.get_state(),
            "steps": self.steps,
            "returns": self._returns.copy(),
            "began_at": self._began_at.copy(),
            "attributes": self.attributes,
            "unsent": self._unsent,
            "chosen": self._chosen,
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Restores the state. Returns the reason why the resume is not exact, or None if it is exact."""
        self.steps, self._returns, self._began_at = state["steps"], state["returns"], state["began_at"]
        self.attributes = state["attributes"]
        why, anew = self.environments.set_state(state["environments"])
        self._restart_episodes(np.array(anew, np.intp))
        self._chosen = None if anew else state["chosen"]
        for name, value in state["unsent"].items():
            self.set_attribute(name, value)
        return why and why + ". A new episode begins" * bool(anew)
