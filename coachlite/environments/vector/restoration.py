"""Restores unbatched environments from a checkpoint, through their `set_state` or by replaying actions.

All copies of the environment step together, and `time` counts those joint steps. The recorded actions
therefore form one array of shape [time, copy, ...].
"""

import contextlib
import logging
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter, ne
from typing import Any

import numpy as np

from coachlite.config.env import EnvSettings
from coachlite.environments.runner import Outcome
from coachlite.environments.vector.copies import Copies
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE, Restored, TimeStep
from coachlite.errors import UserCodeError
from coachlite.system.seeds import changed_streams, derive_seed, marked_streams, reseeded_streams

log = logging.getLogger(__name__)

MAX_REPLAYED_STEPS = 100_000
# A simulator that keeps state across resets may still replay one episode correctly by chance. So a resume
# counts as exact only if a few earlier episodes replay correctly too.
EARLIER_EPISODES, EARLIER_STEPS = 4, 10_000
UNDER_WAY = -1

# Steps are buffered, and added to the checksums once the buffer reaches either of these limits.
_STEPS_AT_ONCE, _BYTES_AT_ONCE = 256, 2_000_000
_fields_of = attrgetter("copy", "seed", "start", "stop", "checksum", "skipped")
_SCALARS = struct.Struct("d??")  # reward, terminated and truncated
_DIFFERS = "the environment answers the same seed and actions differently, and has no get_state"


@dataclass(slots=True)
class EpisodeLog:
    copy: int
    seed: int
    start: int
    stop: int
    checksum: int  # of all observations, rewards, and terminated and truncated flags since `start`
    # The number of random steps that were played before `start`. Their actions are not stored, since `seed`
    # determines them.
    skipped: int = 0

    def random_play(self, done: int, steps: int, mask: np.ndarray | None) -> tuple[Any, ...]:
        """Returns the arguments with which `Runner.play_at_random` plays this episode's next `steps` steps.

        `done` is the number of random steps that the episode has already played.
        """
        return derive_seed(self.seed, "skip", done), steps, mask


def checksum_of(
    observation: np.ndarray, scalars: tuple[Any, ...] = (0, False, False), so_far: int = 0
) -> int:
    return zlib.crc32(observation.tobytes() + _SCALARS.pack(*scalars), so_far)


class History:
    """The seeds, actions and checksums needed to replay each environment's latest few episodes."""

    def __init__(self, num_envs: int) -> None:
        self.time = 0
        self.logs = [deque[EpisodeLog](maxlen=EARLIER_EPISODES + 1) for _ in range(num_envs)]
        self.changes: list[tuple[int, str, Any]] = []  # the time, name and value of each `set_attribute` call
        # The recorded actions, in arrays of shape [time, environment, ...]. The newest are still in
        # `_waiting`.
        self._actions: deque[np.ndarray] = deque()
        self._waiting: list[tuple[np.ndarray, TimeStep]] = []
        self._unsummed: list[EpisodeLog] = []  # the episodes whose checksums are not final yet

    def begin(self, copies: np.ndarray, seeds: np.ndarray, observations: np.ndarray) -> None:
        for copy, seed, observation in zip(copies.tolist(), seeds.tolist(), observations, strict=True):
            logs = self.logs[copy]
            while len(logs) > 1 and self.time - logs[0].start > EARLIER_STEPS:
                logs.popleft()
            if self.is_too_long(copy):
                logs.clear()
            logs.append(EpisodeLog(copy, seed, self.time, UNDER_WAY, checksum_of(observation)))
            self._unsummed.append(logs[-1])

    def skip(self, copy: int, steps: int, observation: np.ndarray) -> None:
        log = self.logs[copy][-1]
        log.skipped, log.checksum = log.skipped + steps, checksum_of(observation)

    def add(self, actions: np.ndarray, step: TimeStep) -> None:
        self.time += 1
        for copy in step.ended.tolist():
            if self.logs[copy]:  # an environment that failed has no episode log
                self.logs[copy][-1].stop = self.time
        self._waiting.append((actions, step))
        count = len(self._waiting)
        if count >= _STEPS_AT_ONCE or count * step.observation.nbytes >= _BYTES_AT_ONCE:
            self._update_checksums()

    def is_too_long(self, copy: int) -> bool:
        return bool(self.logs[copy]) and self.time - self.logs[copy][-1].start > MAX_REPLAYED_STEPS

    def forget(self, copy: int) -> None:
        for log in self.logs[copy]:
            log.stop = log.start
        self.logs[copy].clear()

    def _update_checksums(self) -> None:
        """Adds the buffered steps to their episodes' checksums, and drops actions that no replay needs."""
        if not self._waiting:
            return
        actions, steps = zip(*self._waiting, strict=True)
        first, answers = self.time - len(steps), _packed(steps)
        for log in self._unsummed:
            stop = self.time if log.stop == UNDER_WAY else log.stop
            span = slice(max(log.start - first, 0), max(stop - first, 0))
            log.checksum = zlib.crc32(answers[log.copy, span].view(np.uint8).data, log.checksum)
        self._unsummed = [log for log in self._unsummed if log.stop == UNDER_WAY]
        self._waiting = []
        self._actions.append(_narrowed(np.array(actions)))
        starts = [logs[0].start for copy, logs in enumerate(self.logs) if logs and not self.is_too_long(copy)]
        oldest = min(starts, default=self.time)
        spare = sum(map(len, self._actions)) - (self.time - oldest)
        while self._actions and len(self._actions[0]) <= spare:
            spare -= len(self._actions.popleft())
        settled = {name: (oldest, name, value) for time, name, value in self.changes if time <= oldest}
        self.changes = [*settled.values(), *(change for change in self.changes if change[0] > oldest)]

    def action_at(self, time: int, copy: int) -> np.ndarray:
        """Returns the action that environment `copy` took at `time`.

        This works only right after `set_state`, when all recorded actions are in a single array.
        """
        return self._actions[0][time - self.time, copy]

    def send_attributes(self, copies: Copies, copy: int) -> None:
        """Sets every recorded attribute to its latest value in the environment with the index `copy`."""
        for attribute in {name: value for _, name, value in self.changes}.items():
            copies.call("set_attribute", {copy: attribute})

    def get_state(self) -> dict[str, Any]:
        self._update_checksums()
        episodes = [_fields_of(log) for logs in self.logs for log in logs]
        return {
            "time": self.time,
            "episodes": np.array(episodes, np.int64),
            "actions": np.concatenate(self._actions) if self._actions else None,
            "changes": list(self.changes),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.time, self.changes = state["time"], state["changes"]
        self._actions = deque([] if state["actions"] is None else [state["actions"]])
        self._unsummed = [EpisodeLog(*fields) for fields in state["episodes"].tolist()]
        for log in self._unsummed:
            self.logs[log.copy].append(log)


def _packed(steps: tuple[TimeStep, ...]) -> np.ndarray:
    """Packs the data that `checksum_of` covers into an array of shape [environment, time].

    One CRC call can then cover many steps of an environment.
    """
    observation = steps[0].observation
    layout = [("observation", observation.dtype, observation.shape[1:]), ("reward", "d")]
    answers = np.empty((len(observation), len(steps)), [*layout, ("terminated", "?"), ("truncated", "?")])
    for name in answers.dtype.names or ():
        answers[name] = np.array(list(map(attrgetter(name), steps))).swapaxes(0, 1)
    return answers


def _narrowed(actions: np.ndarray) -> np.ndarray:
    is_small = actions.dtype.kind == "i" and np.abs(actions).max() <= np.iinfo(np.int8).max
    return actions.astype(np.int8) if is_small else actions


def why_state_is_unsaved(copies: Copies) -> str | None:
    wrapper = copies.call("unsaved_wrapper", {0: ()})[0]
    return wrapper and (
        f"the environment's get_state is not used, since the wrapper {wrapper} has no get_state and "
        "set_state of its own"
    )


@dataclass
class Restoration:
    """Restores each environment through its `set_state` if possible, or else by replaying its episodes."""

    copies: Copies
    history: History
    settings: EnvSettings

    def run(self, state: dict[str, Any], *, offers_state: bool) -> Restored:
        reasons, is_replayed = {}, False
        for copy, logs in enumerate(self.history.logs):
            if logs and not self._restore_state(copy, state["simulators"][copy]):
                is_replayed = True
                if reason := self._replay(copy, state["amid_step"]):
                    reasons[copy] = reason
                    self.history.forget(copy)
            if not logs:
                self.history.send_attributes(self.copies, copy)
        if self.settings.num_workers:
            calls = {copy: (random,) for copy, random in enumerate(state["worker_random"]) if random}
            self.copies.call("set_global_random", calls)
        why = next(iter(reasons.values()), None)
        if is_replayed and self.settings.resume == "auto":
            # If an environment defines `get_state`, it probably has hidden state. A replay may fail to
            # restore that state even if all checksums match, so the resume counts as inexact.
            unused = "the checkpoint has no usable state from the environment's get_state"
            why = why_state_is_unsaved(self.copies) or (unused if offers_state else why)
        return Restored(why, list(reasons))

    def _restore_state(self, copy: int, simulator: Any) -> bool:
        if simulator is None or self.settings.resume == "restart":
            return False
        # Send the attributes first, so that the saved state can override them.
        self.history.send_attributes(self.copies, copy)
        self.copies.call("reset", {copy: (self.history.logs[copy][-1].seed,)})
        try:
            return self.copies.call("set_state", {copy: (simulator,)})[0]
        except UserCodeError as error:
            log.warning("Replaying the episode, since its state could not be set. %s", error)
            return False

    def _replay(self, copy: int, after_failure: bool) -> str | None:
        """Replays one environment's episodes. Returns None on success, or else the reason for the failure."""
        if self.settings.resume == "restart":
            return "env.resume is restart"
        if self.history.is_too_long(copy):
            return f"the episode is longer than the {MAX_REPLAYED_STEPS:,} steps that can be replayed"
        if after_failure:
            return self._replay_with_streams(copy)
        return None if self._replays(copy) else _DIFFERS

    def _replays(self, copy: int, after_reset: Callable[[], None] | None = None) -> bool:
        """Replays one environment's recorded episodes, and returns whether every checksum matches."""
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
            """Replays the episode, and yields the checksum after each step.

            Yields None and stops if the episode ends too early, or if a recorded action is not allowed.
            """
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
            # If an attribute was set after this episode began, a second replay would start with the new
            # value. It could then differ from the first even in a deterministic environment.
            is_unchanged = all(time <= episode.start for time, *_ in changes)
            try:
                answers.extend(checksums(episode))
            except UserCodeError:
                # The error may only mean that the replay has diverged, making a recorded action illegal. So
                # replay again: different checksums show that the environment is not deterministic. If they
                # are the same, the error is real and is raised.
                with contextlib.suppress(UserCodeError):
                    if is_unchanged and any(map(ne, answers, checksums(episode))):
                        return False
                raise
            if answers[-1] != episode.checksum:
                return False
        change_attributes(now)
        return True

    def _replay_with_streams(self, copy: int) -> str | None:
        """Replays like `_replay`, for a checkpoint that was saved after a step had failed.

        The failed step may have advanced `random` or `numpy.random`. If the environment draws from one of
        those generators, the replay is exact only if the environment's `reset` also seeds it.
        """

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
