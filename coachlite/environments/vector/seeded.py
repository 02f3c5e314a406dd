"""Single environments as one vector environment, which can be saved without pickling any."""

import logging
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments.spaces.description import Situation
from coachlite.environments.vector import history
from coachlite.environments.vector.copies import Copies
from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)


class SeededCopies:
    """Each episode has a seed of its own, so it can be replayed without those before it.

    The state changes only once a call has succeeded, so a run can be saved when an environment fails.
    """

    def __init__(self, copies: Copies, settings: EnvSettings, seed: int) -> None:
        self.copies, self.settings, self.seed = copies, settings, seed
        self.num_envs = settings.num_envs
        self._all = self._to_reset = np.arange(self.num_envs)
        self._episodes_begun = np.zeros(self.num_envs, np.int64)
        self._history = history.History(self.num_envs)
        self._situation: Any = None
        self._is_sound = True  # or some copies are a step ahead of their history

    def observe(self) -> Situation:
        if len(copies := self._to_reset):
            numbers = self._episodes_begun[copies]
            names = zip(copies.tolist(), numbers.tolist(), strict=True)
            seeds = np.array([derive_seed(self.seed, "episode", *name) for name in names])
            self._is_sound = False
            first = self.copies.reset(copies, seeds, numbers)
            self._is_sound, self._to_reset = True, copies[:0]
            self._episodes_begun[copies] += 1
            self._history.begin(copies, seeds, first.observation)
            begun = first.situation(np.ones(len(copies), bool))
            is_whole = len(copies) == self.num_envs
            self._situation = begun if is_whole else self._situation.with_rows(copies, begun)
        return self._situation

    def step(self, actions: np.ndarray) -> TimeStep:
        self._is_sound = False
        step = self.copies.step(self._all, actions)
        self._is_sound, self._to_reset = True, step.ended
        self._history.add(actions, step)
        self._situation = step.situation(step.life_lost)
        return step

    def set_attribute(self, name: str, value: Any) -> None:
        self.copies.call("set_attribute", dict.fromkeys(range(self.num_envs), (name, value)))
        self._history.changes.append((self._history.time, name, value))

    def close(self) -> None:
        self.copies.close()

    def get_state(self) -> dict[str, Any]:
        state = {"simulators": [None] * self.num_envs, "worker_random": []}
        if self._is_sound and self.settings.resume == "auto":
            try:
                if self.settings.num_workers:
                    state["worker_random"] = self._ask_begun("get_global_random")
                state["simulators"] = self._ask_begun("get_state")
            except UserCodeError as error:
                log.warning("Saving without the environments' own state. %s", error)
        return state | {
            "episodes_begun": self._episodes_begun.copy(),
            "history": self._history.get_state(),
            "situation": self._situation and self._situation._asdict(),
        }

    def _ask_begun(self, method: str) -> list[Any]:
        """None stands for a copy that has not been reset yet."""
        begun = {copy: () for copy, logs in enumerate(self._history.logs) if logs}
        answers = dict(zip(begun, self.copies.call(method, begun), strict=True))
        return [answers.get(copy) for copy in range(self.num_envs)]

    def set_state(self, state: dict[str, Any]) -> dict[int, str]:
        self._episodes_begun = state["episodes_begun"]
        self._situation = state["situation"] and Situation(**state["situation"])
        self._history.set_state(state["history"])
        obstacles = {}
        for copy, logs in enumerate(self._history.logs):
            if logs and (obstacle := self._restore(copy, state["simulators"][copy])):
                obstacles[copy] = obstacle
                self._history.forget(copy)
            if not logs:
                self._send_attributes(copy)
        goes_on = [bool(logs) and logs[-1].stop == history.UNDER_WAY for logs in self._history.logs]
        self._to_reset = np.flatnonzero(np.logical_not(goes_on))
        if self.settings.num_workers:
            calls = {copy: (random,) for copy, random in enumerate(state["worker_random"]) if random}
            self.copies.call("set_global_random", calls)
        return obstacles

    def _send_attributes(self, copy: int) -> None:
        for attribute in {name: value for _, name, value in self._history.changes}.items():
            self.copies.call("set_attribute", {copy: attribute})

    def _restore(self, copy: int, simulator: Any) -> str | None:
        """Returns why the copy could not be brought back, if it could not."""
        if self.settings.resume == "restart":
            return "env.resume is restart"
        if simulator is not None:
            try:
                self._send_attributes(copy)  # first, since the environment may have changed them since
                self.copies.call("reset", {copy: (self._history.logs[copy][-1].seed,)})
                if self.copies.call("set_state", {copy: (simulator,)})[0]:
                    return None
            except UserCodeError as error:
                log.warning("Replaying the episode, since its state could not be set. %s", error)
        if self._history.is_too_long(copy):
            return f"the episode is longer than the {history.MAX_REPLAYED_STEPS:,} steps that can be replayed"
        try:
            if self._history.replays(self.copies, copy):
                return None
        except UserCodeError as error:  # an action may be illegal in an episode that went otherwise
            log.debug("Replaying failed. %s", error)
        return (
            "the environment answers the same seed and actions differently, "
            "and the checkpoint has no usable state from its get_state"
        )
