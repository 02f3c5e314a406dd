"""Stepping a vector environment, and turning its results into transitions and episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE, EpisodesCut, VectorEnvironment
from coachlite.errors import UserCodeError
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episodes

Columns = dict[str, Any]
Choice = tuple[np.ndarray, Columns]  # actions, and `action_info`


class Collector:
    """Changes its state only once a step has succeeded, so a run can be saved when an environment fails."""

    def __init__(self, environments: VectorEnvironment) -> None:
        self.environments = environments
        self.steps = 0
        self.attributes: dict[str, Any] = {}
        self._returns = np.zeros(environments.num_envs)
        self._began_at = np.zeros(environments.num_envs, np.int64)  # `steps` when each current episode began
        self.starts = Starts(environments.num_envs)
        self._chosen: Choice | None = None  # kept until the step succeeds, so that a resume retries it
        self._released: dict[str, Any] | None = None  # the environments' state when they were closed
        self._unsent: dict[str, Any] = {}  # attributes that were set after they were closed

    def step(self, choose: Callable[[PolicyInput], Choice]) -> tuple[Columns, Episodes | None]:
        """Steps every copy once. Returns their transitions (none after a restart) and the ended episodes."""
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
            # A reset row is marked as an episode start, so that no return includes it. It adds to no length.
            transitions.update(
                autoreset=after.autoreset, episode_start=before.episode_start | after.autoreset
            )
            self._began_at[after.autoreset] += len(action)
        return transitions, self._end_episodes(after.ended, after.info) if len(after.ended) else None

    @property
    def ages(self) -> np.ndarray:
        """The steps so far of each copy's episode."""
        return (self.steps - self._began_at) // len(self._began_at)

    def skip(self) -> None:
        """Plays some of `starts.to_skip`. Such steps add only to their episode's length and return."""
        try:
            self.environments.observe()
            skipped = self.environments.skip(np.minimum(self.starts.to_skip, SKIPPED_AT_ONCE))
        except EpisodesCut as cut:
            self._begin_episodes(cut.copies)
            return
        self.starts.to_skip = np.maximum(self.starts.to_skip - SKIPPED_AT_ONCE, 0)
        self._begin_episodes(np.flatnonzero(skipped.is_new))
        self.starts.skipped += skipped.steps
        self._returns += skipped.returns
        self._began_at -= skipped.steps * len(self._began_at)

    def _begin_episodes(self, copies: np.ndarray) -> None:
        self.starts.end(copies, (self.steps - self._began_at[copies]) // len(self._began_at))
        self._returns[copies], self._began_at[copies] = 0, self.steps

    def _end_episodes(self, copies: np.ndarray, info: dict[int, dict[str, float]]) -> Episodes:
        copies = copies[self._began_at[copies] < self.steps]  # a copy may fail before its first step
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
        """Closes the environments, so that evaluation may have their ports. The run can still be saved."""
        self._released = self.environments.get_state()
        self.environments.close()

    def get_state(self) -> dict[str, Any]:
        return {
            "environments": self._released or self.environments.get_state(),
            "steps": self.steps,
            "returns": self._returns.copy(),
            "began_at": self._began_at.copy(),
            "starts": self.starts.get_state(),
            "attributes": self.attributes,
            "unsent": self._unsent,
            "chosen": self._chosen,
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Returns the reason why the resume is not exact, or None if every copy was restored."""
        self.steps, self._returns, self._began_at = state["steps"], state["returns"], state["began_at"]
        self.attributes = state["attributes"]
        why, anew = self.environments.set_state(state["environments"])
        self.starts.set_state(state["starts"])
        copies = np.array(anew, np.intp)
        places = (self.ages + self.starts.to_skip)[copies]
        self._begin_episodes(copies)
        if self.starts.episode_steps:  # restarted copies skip back to their places in a long episode
            self.starts.to_skip[copies] = places
        self._chosen = None if anew else state["chosen"]
        for name, value in state["unsent"].items():
            self.set_attribute(name, value)
        return why and why + ". A new episode begins" * bool(anew)


class Starts:
    """Where in a long episode each copy starts to train, and which of its steps training has covered.

    A copy's age is the number of steps in its current episode, skipped ones included.
    """

    def __init__(self, num_envs: int) -> None:
        self.episode_steps = 0  # the episode length over which the starts are spread, or 0 if they are not
        self.to_skip = np.zeros(num_envs, np.int64)
        self.skipped = np.zeros(num_envs, np.int64)  # steps skipped in each copy's current episode
        self._longest: float = 0  # the length of the longest past episode with no skipped steps
        self._stretches: list[list[int]] = []  # the first and last age trained on in each other past episode

    def end(self, copies: np.ndarray, ages: np.ndarray) -> None:
        """These copies' episodes are over, at these ages."""
        if self.episode_steps:
            skipped, self.skipped[copies], self.to_skip[copies] = self.skipped[copies], 0, 0
            self._stretches += np.column_stack([skipped, ages])[skipped > 0].tolist()
            ages = ages[skipped == 0]
        self._longest = max(self._longest, int(ages.max(initial=0)))

    def steps_met(self, ages: np.ndarray, length: int) -> int:
        """How many of an episode's first `length` steps some copy has trained on."""
        is_met = np.arange(length) < self._longest
        for start, stop in [*self._stretches, *zip(self.skipped, ages, strict=True)]:
            is_met[start:stop] = True
        return int(is_met.sum())

    def get_state(self) -> dict[str, Any]:
        return {
            "episode_steps": self.episode_steps,
            "to_skip": self.to_skip.copy(),
            "skipped": self.skipped.copy(),
            "longest": self._longest,
            "stretches": np.array(self._stretches, np.int64),
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        if state is None:  # not recorded, so every step is assumed to have been covered
            self._longest = np.iinfo(np.int64).max
            return
        self.episode_steps, self._longest = state["episode_steps"], state["longest"]
        self.to_skip, self.skipped = state["to_skip"], state["skipped"]
        self._stretches = state["stretches"].tolist()
