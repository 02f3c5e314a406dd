"""Combines unbatched environments into one vector environment, which can be saved without pickling them."""

import logging
from typing import Any, NoReturn

import numpy as np

from coachlite.config.env import EnvSettings
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.copies import Calls, Copies
from coachlite.environments.vector.restoration import UNDER_WAY, History, Restoration, why_state_is_unsaved
from coachlite.environments.vector.time_step import EpisodesCut, Restored, Skipped, TimeStep
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import Stuck

log = logging.getLogger(__name__)


class SeededCopies:
    """Copies of an environment in which each episode gets its own seed, so that it can be replayed alone.

    This object updates its own state only after a call has succeeded, so the run can still be saved when an
    environment fails.
    """

    def __init__(self, copies: Copies, settings: EnvSettings, seed: int) -> None:
        self.copies, self.settings, self.seed = copies, settings, seed
        self.num_envs = settings.num_envs
        # While this is True, some environments may have taken a step that `_history` has not recorded.
        self.is_amid_step = False
        self.lacks_own_state = False
        self._all = self._to_reset = np.arange(self.num_envs)
        self._episodes_begun = np.zeros(self.num_envs, np.int64)
        self._history = History(self.num_envs)
        self._inputs: Any = None
        # Whether the environment has `get_state`. Cached, because a crashed environment cannot be queried.
        self._offers_state: bool | None = None
        self._has_warned = False
        # The environments that have failed, until `EpisodesCut` is raised to report their lost episodes. A
        # checkpoint can list some, so this is needed even if the run resumes without `env.max_restarts`.
        self._cut: set[int] = set()

    def observe(self) -> PolicyInput:
        if len(self._to_reset):
            if not self._cut:
                self._reset()
            if self._cut:
                self._raise_cut()
        return self._inputs

    def _raise_cut(self) -> NoReturn:
        cut, self._cut, self.is_amid_step = self._cut, set(), False
        raise EpisodesCut(cut)

    def _reset(self) -> None:
        copies, numbers = self._to_reset, self._episodes_begun[self._to_reset]
        names = zip(copies.tolist(), numbers.tolist(), strict=True)
        seeds = np.array([derive_seed(self.seed, "episode", *name) for name in names])
        self.is_amid_step = True
        if self._offers_state is None:
            self._offers_state = self.copies.call("offers_state", {0: ()})[0]
        first = self.copies.reset(copies, seeds, numbers)
        self.is_amid_step, self._to_reset = False, copies[:0]
        self._episodes_begun[copies] += 1
        self._history.begin(copies, seeds, first.observation)
        begun = first.inputs(np.ones(len(copies), bool))
        is_whole = len(copies) == self.num_envs
        self._inputs = begun if is_whole else self._inputs.with_rows(copies, begun)

    def step(self, actions: np.ndarray) -> TimeStep:
        self.is_amid_step = True
        return self._record(actions, self.copies.step(self._all, actions))

    def _record(self, actions: np.ndarray, step: TimeStep) -> TimeStep:
        self.is_amid_step, self._to_reset = False, step.ended
        self._history.add(actions, step)
        self._inputs = step.inputs(step.life_lost)
        return step

    def skip(self, steps: np.ndarray) -> Skipped:
        result, self.is_amid_step = Skipped.nothing(self.num_envs), True
        self._skip(np.flatnonzero(steps).tolist(), steps, result)
        result.is_new[self._to_reset] = True
        self.is_amid_step = False
        return result

    def _skip(self, copies: list[int], steps: np.ndarray, result: Skipped) -> None:
        masks, calls = self._inputs.action_mask, {}
        for copy in copies:
            episode, mask = self._history.logs[copy][-1], None if masks is None else masks[copy]
            calls[copy] = episode.random_play(episode.skipped, int(steps[copy]), mask)
        for copy, (taken, total, last) in zip(copies, self.copies.call("play_at_random", calls), strict=True):
            if last.terminated or last.truncated:
                self._history.forget(copy)
                self._to_reset = np.union1d(self._to_reset, [copy])
            else:
                result.steps[copy], result.returns[copy] = taken, total
                self._history.skip(copy, taken, last.observation)
                inputs = TimeStep.of([last]).inputs(np.ones(1, bool))
                self._inputs = self._inputs.with_rows(np.array([copy]), inputs)

    def call(self, method: str, calls: Calls) -> list[Any]:
        return self.copies.call(method, calls)

    def set_attribute(self, name: str, value: Any) -> None:
        self._send_attribute(name, value)
        self._history.changes.append((self._history.time, name, value))

    def _send_attribute(self, name: str, value: Any) -> None:
        self.copies.call("set_attribute", dict.fromkeys(range(self.num_envs), (name, value)))

    def close(self) -> None:
        self.copies.close()

    def get_state(self) -> dict[str, Any]:
        state = {"simulators": [None] * self.num_envs, "worker_random": []}
        is_wanted = self.settings.resume == "auto" and any(self._history.logs)
        self.lacks_own_state = is_wanted and bool(self._offers_state)
        if is_wanted and not self.is_amid_step:
            try:
                if self.settings.num_workers:
                    state["worker_random"] = self._ask_begun("get_global_random")
                state["simulators"] = self._ask_begun("get_state")
                self.lacks_own_state = False
                self._warn_of_wrapper()
            except (UserCodeError, Stuck) as error:
                log.warning("Saving without the environments' own state. %s", error)
        return state | {
            "episodes_begun": self._episodes_begun.copy(),
            "history": self._history.get_state(),
            "inputs": self._inputs and self._inputs._asdict(),
            "cut": sorted(self._cut),
            "amid_step": self.is_amid_step,
        }

    def _ask_begun(self, method: str) -> list[Any]:
        """Calls a `Runner` method in each environment. The result is None for any that is not yet reset."""
        begun = {copy: () for copy, logs in enumerate(self._history.logs) if logs}
        answers = dict(zip(begun, self.copies.call(method, begun), strict=True))
        return [answers.get(copy) for copy in range(self.num_envs)]

    def _warn_of_wrapper(self) -> None:
        if not self._has_warned and (why := why_state_is_unsaved(self.copies)):
            self._has_warned = True
            log.warning("A resume will not be exact: %s.", why)

    def set_state(self, state: dict[str, Any]) -> Restored:
        self._episodes_begun, self._cut = state["episodes_begun"], set(state["cut"])
        self._inputs = state["inputs"] and PolicyInput(**state["inputs"])
        self._history.set_state(state["history"])
        restored = self._restore(state)
        goes_on = [bool(logs) and logs[-1].stop == UNDER_WAY for logs in self._history.logs]
        self._to_reset = np.flatnonzero(np.logical_not(goes_on))
        return restored

    def _restore(self, state: dict[str, Any]) -> Restored:
        self._offers_state = bool(self.copies.call("offers_state", {0: ()})[0])
        restoration = Restoration(self.copies, self._history, self.settings)
        return restoration.run(state, offers_state=self._offers_state)
