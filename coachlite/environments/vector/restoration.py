"""Bringing single environments back to where a checkpoint left them: by their own state, or by replaying."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import ne
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments.runner import Outcome
from coachlite.environments.vector import history
from coachlite.environments.vector.copies import Copies
from coachlite.environments.vector.history import UNDER_WAY, EpisodeLog, History, checksum_of
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE, Restored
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
                if obstacle := self._replay(copy, state["amid_step"]):
                    obstacles[copy] = obstacle
                    self.history.forget(copy)
            if not logs:
                self.history.send_attributes(self.copies, copy)
        if self.settings.num_workers:
            calls = {copy: (random,) for copy, random in enumerate(state["worker_random"]) if random}
            self.copies.call("set_global_random", calls)
        why = next(iter(obstacles.values()), None)
        if is_replayed and self.settings.resume == "auto":
            # An environment with `get_state` has hidden state, which even a matching replay may not restore.
            unused = "the checkpoint has no usable state from the environment's get_state"
            why = why_state_is_unsaved(self.copies) or (unused if offers_state else why)
        return Restored(why, list(obstacles))

    def _takes_state(self, copy: int, simulator: Any) -> bool:
        if simulator is None or self.settings.resume == "restart":
            return False
        self.history.send_attributes(self.copies, copy)  # first, so that the saved state overrides them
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
        """Plays the copy's recorded episodes again. Returns whether it answered as it did before."""
        copies, now, logs = self.copies, self.history.time, self.history.logs[copy]
        changes = deque(self.history.changes)
        latest_only = self.settings.has_independent_episodes and not self.settings.wrappers

        def change_attributes(time: int) -> None:
            due = {}
            while changes and changes[0][0] <= time:
                _, name, due[name] = changes.popleft()
            for attribute in due.items():
                copies.call("set_attribute", {copy: attribute})

        def checksums(episode: EpisodeLog) -> Iterator[int | None]:
            """The checksum after each step, or None if the episode cannot go on as it did."""
            change_attributes(episode.start)
            outcome: Outcome = copies.call("reset", {copy: (episode.seed,)})[0]
            if after_reset:
                after_reset()
            for done in range(0, episode.skipped, SKIPPED_AT_ONCE):
                arguments = episode.random_play(
                    done, min(episode.skipped - done, SKIPPED_AT_ONCE), outcome.action_mask
                )
                *_, outcome = copies.call("play_at_random", {copy: arguments})[0]
                if outcome.terminated or outcome.truncated:
                    yield None
                    return
            yield (checksum := checksum_of(outcome.observation))
            for time in range(episode.start, now if episode.stop == UNDER_WAY else episode.stop):
                action = self.history.action_at(time, copy)
                if outcome.terminated or outcome.truncated or not _allows(outcome.action_mask, action):
                    yield None
                    return
                change_attributes(time)
                (outcome,) = copies.call("step", {copy: (action,)})
                scalars = outcome.reward, outcome.terminated, outcome.truncated
                yield (checksum := checksum_of(outcome.observation, scalars, checksum))

        for episode in [logs[-1]] if latest_only else logs:
            answers: list[int | None] = []
            is_unchanged = all(time <= episode.start for time, *_ in changes)  # or a retry would differ
            try:
                answers.extend(checksums(episode))
            except UserCodeError:
                # A recorded action can be illegal if the episode took another course. A second try that
                # gives other answers shows that, and otherwise the error is the environment's own.
                with contextlib.suppress(UserCodeError):
                    if is_unchanged and any(map(ne, answers, checksums(episode))):
                        return False
                raise
            if answers[-1] != episode.checksum:
                return False
        change_attributes(now)
        return True

    def _replay_with_streams(self, copy: int) -> str | None:
        """A failed step may have advanced the global generators. Replay restores any that `reset` seeds."""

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


def _allows(mask: np.ndarray | None, action: np.ndarray) -> bool:
    return mask is None or action.ndim > 0 or bool(mask[action])
