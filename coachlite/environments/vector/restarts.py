"""Riding out a simulator that fails: `env.max_restarts`."""

import logging
import time
from collections.abc import Callable, Sequence

from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import UserCodeError

log = logging.getLogger(__name__)

# In seconds, doubling while the simulator stays down. Signals wait for a pause to end.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0


class CopiesFailed(UserCodeError):
    """These copies are closed, and are made anew at their next use. A worker may take several with it."""

    def __init__(self, reasons: Sequence[str], copies: Sequence[int], others: TimeStep | None = None) -> None:
        super().__init__(reasons, copies, others)
        self.reasons, self.copies = reasons, copies
        self.others = others  # of a step: the rows of the copies that took it

    def __str__(self) -> str:
        return self.reasons[0]


class Restarts:
    """Counts them over all of a command's environments, those that evaluate too."""

    def __init__(self, limit: int, on_restart: Callable[[], None] | None = None) -> None:
        self.limit, self.count = limit, 0
        self._on_restart = on_restart

    def allow(self, reasons: Sequence[str], *, failures_in_a_row: int = 1) -> None:
        """Raises once there have been too many."""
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
