"""Restarts environments that fail, up to `env.max_restarts` times."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from coachlite.config.env import EnvSettings
from coachlite.environments.vector.copies import Calls, Copies
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.environments.vector.time_step import CopiesFailed, Restored, Skipped, TimeStep
from coachlite.errors import UserCodeError

log = logging.getLogger(__name__)

# The seconds to wait before a restart. The pause doubles while the simulator keeps failing. It stays short,
# because a stop signal has to wait until the pause is over.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0


class Restarts:
    """Counts the restarts of all environments that one command opens, for both training and evaluation."""

    def __init__(self, limit: int, on_restart: Callable[[], None] | None = None) -> None:
        self.limit, self.count = limit, 0
        self._on_restart = on_restart

    def allow(self, reasons: Sequence[str], *, failures_in_a_row: int = 1) -> None:
        """Counts one restart for each error message in `reasons`. Raises `UserCodeError` beyond the limit."""
        for reason in reasons:
            if self.count >= self.limit:
                spent = f"\nAll {self.limit:,} of env.max_restarts are used up." * bool(self.limit)
                raise UserCodeError(reason + spent)
            self.count += 1
            log.warning("Restart %s of at most %s. %s", f"{self.count:,}", f"{self.limit:,}", reason)
            if self._on_restart:
                self._on_restart()
        if failures_in_a_row > 1:
            time.sleep(min(FIRST_PAUSE * 2 ** min(failures_in_a_row - 2, 30), LONGEST_PAUSE))


class RestartingCopies(SeededCopies):
    """Copies of an environment that are restarted when they fail.

    A failure ends that copy's episode, and the next reset creates the copy again.
    """

    def __init__(self, copies: Copies, settings: EnvSettings, seed: int, restarts: Restarts) -> None:
        super().__init__(copies, settings, seed)
        self._restarts = restarts
        self._reasons: list[str] = []  # the messages of failures that have not been counted yet
        # The step of the latest failure, listed once for each failure at that step. The list's length is
        # therefore the number of failures in a row.
        self._failed_at: list[int] = []
        # Restarted environments that have not yet been given the values from earlier `set_attribute` calls.
        self._new: set[int] = set()

    def _reset(self) -> None:
        copies, self.is_amid_step = self._to_reset, True
        try:
            self._prepare_new(copies.tolist())
            super()._reset()
        except CopiesFailed as failure:
            self._restart(failure)
            # The seed may have caused the failure, so the failed environments skip to their next seed.
            self._episodes_begun[np.intersect1d(copies, failure.copies)] += 1

    def step(self, actions: np.ndarray) -> TimeStep:
        try:
            return super().step(actions)
        except CopiesFailed as failure:
            self._restart(failure)
            if failure.others is None:
                self._raise_cut()
            self._cut.clear()
            others = np.setdiff1d(self._all, failure.copies)
            return self._record(actions, TimeStep.cut_at(self._inputs).with_rows(others, failure.others))

    def _skip(self, copies: list[int], steps: np.ndarray, result: Skipped) -> None:
        # Call one environment at a time, so that a failure does not lose the others' results.
        for copy in copies:
            try:
                if self._history.logs[copy]:  # an environment whose worker just died has no episode log
                    super()._skip([copy], steps, result)
            except UserCodeError as error:
                self._restart(
                    error if isinstance(error, CopiesFailed) else CopiesFailed([str(error)], [copy])
                )
        self._cut.clear()

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a `Runner` method in these environments. If a worker dies, restarts it and tries again."""
        while True:
            try:
                if new := sorted(self._new.intersection(calls)):
                    self._prepare_new(new)
                    # Reset them first, since an environment may not support other calls before a reset.
                    self.copies.reset(np.array(new), np.full(len(new), self.seed))
                return self.copies.call(method, calls)
            except CopiesFailed as failure:
                self._restart(failure)

    def _send_attribute(self, name: str, value: Any) -> None:
        working = set(range(self.num_envs)) - self._new
        try:
            self.copies.call("set_attribute", dict.fromkeys(working, (name, value)))
        except CopiesFailed as failure:
            self._give_up(failure)

    def _ask_begun(self, method: str) -> list[Any]:
        try:
            return super()._ask_begun(method)
        except CopiesFailed as failure:
            self._give_up(failure)
            raise

    def _restore(self, state: dict[str, Any]) -> Restored:
        try:
            return super()._restore(state)
        except UserCodeError as error:
            # Start new episodes instead of retrying, since a simulator that often crashes might never get
            # through a replay.
            log.warning("%s", error)
            for copy in range(self.num_envs):
                self._new.add(copy)
                self._history.forget(copy)
            return Restored("the environment failed while it was being restored", self._all.tolist())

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
        super()._raise_cut()

    def _prepare_new(self, copies: Iterable[int]) -> None:
        for copy in sorted(self._new.intersection(copies)):
            self._history.send_attributes(self.copies, copy)
            self._new.remove(copy)
