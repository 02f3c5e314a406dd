"""Bringing single environments back to where a checkpoint left them: by their own state, or by replaying."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from coachlite.config.sections import EnvSettings
from coachlite.environments.vector import history
from coachlite.environments.vector.copies import Copies
from coachlite.environments.vector.history import History
from coachlite.environments.vector.time_step import Restored
from coachlite.errors import UserCodeError
from coachlite.system.seeds import changed_streams, marked_streams, reseeded_streams

log = logging.getLogger(__name__)

_DIFFERS = "the environment answers the same seed and actions differently, and has no get_state"


def why_state_is_unsaved(copies: Copies) -> str | None:
    wrapper = copies.call("unsaved_wrapper", {0: ()})[0]
    return wrapper and (
        f"the environment's get_state is not used, since the wrapper {wrapper} has no get_state and "
        "set_state of its own"
    )


@dataclass
class Restoration:
    copies: Copies
    history: History
    settings: EnvSettings

    def run(self, state: dict[str, Any], *, offers_state: bool) -> Restored:
        obstacles, is_replayed = {}, False
        for copy, logs in enumerate(self.history.logs):
            if logs and not self._takes_state(copy, state["simulators"][copy]):
                is_replayed = True
                if obstacle := self._replay(copy, state.get("amid_step", False)):
                    obstacles[copy] = obstacle
                    self.history.forget(copy)
            if not logs:
                self.history.send_attributes(self.copies, copy)
        if self.settings.num_workers:
            calls = {copy: (random,) for copy, random in enumerate(state["worker_random"]) if random}
            self.copies.call("set_global_random", calls)
        why = next(iter(obstacles.values()), None)
        if is_replayed and self.settings.resume == "auto":
            # An environment that offers its state has some, which a replay may match and yet not bring back.
            unused = "the checkpoint has no usable state from the environment's get_state"
            why = why_state_is_unsaved(self.copies) or (unused if offers_state else why)
        return Restored(why, list(obstacles))

    def _takes_state(self, copy: int, simulator: Any) -> bool:
        if simulator is None or self.settings.resume == "restart":
            return False
        self.history.send_attributes(self.copies, copy)  # first, since it may have changed them since
        self.copies.call("reset", {copy: (self.history.logs[copy][-1].seed,)})
        try:
            return self.copies.call("set_state", {copy: (simulator,)})[0]
        except UserCodeError as error:
            log.warning("Replaying the episode, since its state could not be set. %s", error)
            return False

    def _replay(self, copy: int, after_failure: bool) -> str | None:
        """Returns why the copy could not be brought back, if it could not."""
        if self.settings.resume == "restart":
            return "env.resume is restart"
        if self.history.is_too_long(copy):
            return f"the episode is longer than the {history.MAX_REPLAYED_STEPS:,} steps that can be replayed"
        if after_failure:
            return self._replay_with_streams(copy)
        return None if self._replays(copy) else _DIFFERS

    def _replays(self, copy: int, after_reset: Callable[[], None] | None = None) -> bool:
        latest_only = self.settings.has_independent_episodes and not self.settings.wrappers
        return self.history.replays(self.copies, copy, latest_only=latest_only, after_reset=after_reset)

    def _replay_with_streams(self, copy: int) -> str | None:
        """A failed step may have drawn from the global streams. A replay mends those that `reset` seeds."""

        def streams() -> dict[str, Any]:
            return self.copies.call("get_global_random", {copy: ()})[0]

        before, marked, after_resets = streams(), marked_streams(), []
        self.copies.call("set_global_random", {copy: (marked,)})
        matches = self._replays(copy, lambda: after_resets.append(streams()))
        drawn = changed_streams(marked, streams())
        self.copies.call("set_global_random", {copy: (before | drawn,)})
        if drawn.keys() - reseeded_streams(marked, after_resets[0]):
            return "the environment draws from random or numpy.random, and has no get_state"
        return None if matches else _DIFFERS
