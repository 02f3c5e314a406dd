"""Single environments as one vector environment, which can be saved without pickling any."""

import logging
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments.runner import Outcome
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector import history
from coachlite.environments.vector.copies import Calls, Copies
from coachlite.environments.vector.restarts import CopiesFailed, Restarts
from coachlite.environments.vector.restoration import Restoration, why_state_is_unsaved
from coachlite.environments.vector.time_step import EpisodesCut, Restored, Skipped, TimeStep
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import Stuck

log = logging.getLogger(__name__)


class SeededCopies:
    """Each episode has a seed of its own, so it can be replayed without those before it.

    The state changes only once a call has succeeded, so a run can be saved when an environment fails.
    """

    def __init__(
        self, copies: Copies, settings: EnvSettings, seed: int, restarts: Restarts | None = None
    ) -> None:
        self.copies, self.settings, self.seed = copies, settings, seed
        self.num_envs = settings.num_envs
        self.is_amid_step = False  # so that some copies are a step ahead of their history
        self.lacks_own_state = False
        self._all = self._to_reset = np.arange(self.num_envs)
        self._episodes_begun = np.zeros(self.num_envs, np.int64)
        self._history = history.History(self.num_envs)
        self._inputs: Any = None
        self._offers_state: bool | None = None  # asked while the copies work, for the day that they do not
        self._has_warned = False
        self._restarts = restarts or Restarts(settings.max_restarts)
        self._reasons: list[str] = []  # of failures that are yet to be counted
        self._failed_at: list[int] = []  # the time of the latest failure, once for each that came then
        self._new: set[int] = set()  # restarted, and yet to get their attributes
        self._cut: set[int] = set()  # restarted, and the caller is yet to hear

    def observe(self) -> PolicyInput:
        if len(self._to_reset):
            if not self._cut:
                self._reset()
            if self._cut:
                self._raise_cut()
        return self._inputs

    def _reset(self) -> None:
        copies, numbers = self._to_reset, self._episodes_begun[self._to_reset]
        names = zip(copies.tolist(), numbers.tolist(), strict=True)
        seeds = np.array([derive_seed(self.seed, "episode", *name) for name in names])
        self.is_amid_step = True
        try:
            self._prepare_new(copies.tolist())
            if self._offers_state is None:
                self._offers_state = self.copies.call("offers_state", {0: ()})[0]
            first = self.copies.reset(copies, seeds, numbers)
        except CopiesFailed as failure:
            self._restart(failure)
            self._episodes_begun[np.intersect1d(copies, failure.copies)] += 1  # the seed may be the cause
            return
        self.is_amid_step, self._to_reset = False, copies[:0]
        self._episodes_begun[copies] += 1
        self._history.begin(copies, seeds, first.observation)
        begun = first.inputs(np.ones(len(copies), bool))
        is_whole = len(copies) == self.num_envs
        self._inputs = begun if is_whole else self._inputs.with_rows(copies, begun)

    def step(self, actions: np.ndarray) -> TimeStep:
        self.is_amid_step = True
        try:
            step = self.copies.step(self._all, actions)
        except CopiesFailed as failure:
            return self._step_of_others(actions, failure)
        self._take(actions, step)
        return step

    def _take(self, actions: np.ndarray, step: TimeStep) -> None:
        self.is_amid_step, self._to_reset = False, step.ended
        self._history.add(actions, step)
        self._inputs = step.inputs(step.life_lost)

    def skip(self, steps: np.ndarray) -> Skipped:
        result, moving = Skipped.nothing(self.num_envs), np.flatnonzero(steps).tolist()
        masks, self.is_amid_step = self._inputs.action_mask, True
        # Where copies may fail, each has a call of its own, so that the others' results are not lost.
        for copies in [[copy] for copy in moving] if self.settings.max_restarts else [moving]:
            calls = {}
            for copy in copies:
                if logs := self._history.logs[copy]:  # or its worker was lost
                    mask = None if masks is None else masks[copy]
                    calls[copy] = logs[-1].random_play(logs[-1].skipped, int(steps[copy]), mask)
            try:
                answers = self.copies.call("play_at_random", calls)
            except UserCodeError as error:
                if not self.settings.max_restarts:
                    raise
                self._restart(
                    error if isinstance(error, CopiesFailed) else CopiesFailed([str(error)], copies)
                )
                continue
            for copy, (taken, total, last) in zip(calls, answers, strict=True):
                self._take_skipped(copy, taken, total, last, result)
        result.is_new[self._to_reset] = True
        self._cut.clear()
        self.is_amid_step = False
        return result

    def _take_skipped(self, copy: int, steps: int, total: float, last: Outcome, result: Skipped) -> None:
        if last.terminated or last.truncated:
            result.ended_after[copy] = steps
            self._history.forget(copy)
            self._to_reset = np.union1d(self._to_reset, [copy])
        else:
            result.steps[copy], result.returns[copy] = steps, total
            self._history.skip(copy, steps, last.observation)
            inputs = TimeStep.of([last]).inputs(np.ones(1, bool))
            self._inputs = self._inputs.with_rows(np.array([copy]), inputs)

    def _step_of_others(self, actions: np.ndarray, failure: CopiesFailed) -> TimeStep:
        self._restart(failure)
        if failure.others is None:
            self._raise_cut()
        self._cut.clear()
        others = np.setdiff1d(self._all, failure.copies)
        step = TimeStep.cut_at(self._inputs).with_rows(others, failure.others)
        self._take(actions, step)
        return step

    def _restart(self, failure: CopiesFailed) -> None:
        self._give_up(failure)
        self._count_restarts()

    def _give_up(self, failure: CopiesFailed) -> None:
        for copy in failure.copies:
            self._history.forget(copy)
        self._reasons += failure.reasons
        self._new.update(failure.copies)
        self._cut.update(failure.copies)
        self._to_reset = np.union1d(self._to_reset, failure.copies)

    def _count_restarts(self) -> None:
        if self._reasons:
            reasons, self._reasons, now = self._reasons, [], self._history.time
            self._failed_at = [time for time in self._failed_at if time == now] + [now]
            self._restarts.allow(reasons, failures_in_a_row=len(self._failed_at))

    def _raise_cut(self) -> NoReturn:
        self._count_restarts()
        cut, self._cut, self.is_amid_step = self._cut, set(), False
        raise EpisodesCut(cut)

    def _prepare_new(self, copies: Iterable[int]) -> None:
        for copy in sorted(self._new.intersection(copies)):
            self._history.send_attributes(self.copies, copy)
            self._new.remove(copy)

    def call(self, method: str, calls: Calls) -> list[Any]:
        """As `Copies.call`, but made again if it lost a worker."""
        while True:
            try:
                if new := sorted(self._new.intersection(calls)):
                    self._prepare_new(new)
                    self.copies.reset(np.array(new), np.full(len(new), self.seed))  # it may not answer before
                return self.copies.call(method, calls)
            except CopiesFailed as failure:
                self._restart(failure)

    def set_attribute(self, name: str, value: Any) -> None:
        try:
            self.copies.call(
                "set_attribute", dict.fromkeys(set(range(self.num_envs)) - self._new, (name, value))
            )
        except CopiesFailed as failure:
            self._give_up(failure)
        self._history.changes.append((self._history.time, name, value))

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
                if isinstance(error, CopiesFailed):
                    self._give_up(error)
        return state | {
            "episodes_begun": self._episodes_begun.copy(),
            "history": self._history.get_state(),
            "situation": self._inputs and self._inputs._asdict(),
            "cut": sorted(self._cut),
            "amid_step": self.is_amid_step,
        }

    def _ask_begun(self, method: str) -> list[Any]:
        """None stands for a copy that has not been reset yet."""
        begun = {copy: () for copy, logs in enumerate(self._history.logs) if logs}
        answers = dict(zip(begun, self.copies.call(method, begun), strict=True))
        return [answers.get(copy) for copy in range(self.num_envs)]

    def _warn_of_wrapper(self) -> None:
        if not self._has_warned and (why := why_state_is_unsaved(self.copies)):
            self._has_warned = True
            log.warning("A resume will not be exact: %s.", why)

    def set_state(self, state: dict[str, Any]) -> Restored:
        self._episodes_begun, self._cut = state["episodes_begun"], set(state.get("cut", ()))
        self._inputs = state["situation"] and PolicyInput(**state["situation"])
        self._history.set_state(state["history"])
        try:
            self._offers_state = bool(self.copies.call("offers_state", {0: ()})[0])
            restored = Restoration(self.copies, self._history, self.settings).run(
                state, offers_state=self._offers_state
            )
        except UserCodeError as error:
            if not self.settings.max_restarts:
                raise
            # A simulator that dies every so often might never live through a replay.
            log.warning("%s", error)
            restored = Restored("the environment failed as it was brought back", self._all.tolist())
            self._new.update(restored.begun_anew)
            for copy in restored.begun_anew:
                self._history.forget(copy)
        goes_on = [bool(logs) and logs[-1].stop == history.UNDER_WAY for logs in self._history.logs]
        self._to_reset = np.flatnonzero(np.logical_not(goes_on))
        return restored
