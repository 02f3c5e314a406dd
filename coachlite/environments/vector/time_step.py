"""The interface of a vector environment, and its results: arrays with a row for each sub-environment."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from coachlite.environments.runner import Outcome
from coachlite.environments.spaces.description import PolicyInput, concatenate, stack
from coachlite.errors import UserCodeError

SKIPPED_AT_ONCE = 256  # the most random steps in one call, so that a stop signal is noticed soon

_NO_ROWS = np.zeros(0, np.intp)


class TimeStep(NamedTuple):
    """The result of a step. Where an episode ended, `observation` is its last one, from before the reset."""

    observation: np.ndarray
    action_mask: np.ndarray | None
    measurements: np.ndarray | None
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray  # the learner treats a lost life as a termination, but the episode continues
    ended: np.ndarray  # the indices of the rows whose episode is over
    info: dict[int, dict[str, float]]  # by row, the values to log for an episode that ended
    # True where an environment was reset, or failed, instead of taking a step.
    autoreset: np.ndarray | None = None

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "TimeStep":
        observations, masks, measurements, rewards, terminated, truncated, infos, lives_lost = zip(
            *outcomes, strict=True
        )
        seen = (
            observations[0][None] if len(infos) == 1 else stack(observations),
            stack(masks),
            stack(measurements),
        )
        if infos.count(None) == len(infos) and True not in lives_lost:  # the usual case: no episode ended
            none = _all_false(len(infos))
            return cls._make((*seen, np.array(rewards), none, none, none, _NO_ROWS, {}, None))
        ended = [row for row, info in enumerate(infos) if info is not None]
        arrays = map(np.array, (rewards, terminated, truncated, lives_lost))
        logged = {row: infos[row] for row in ended if infos[row]}
        return cls._make((*seen, *arrays, np.array(ended, np.intp), logged, None))

    @classmethod
    def joined(cls, parts: Sequence["TimeStep"]) -> "TimeStep":
        """Concatenates several `TimeStep`s into one, along the batch axis."""
        offsets = np.cumsum([0, *(len(part.reward) for part in parts[:-1])]).tolist()
        placed = list(zip(offsets, parts, strict=True))
        columns: Any = zip(*(part[: cls._fields.index("ended")] for part in parts), strict=True)
        arrays: Any = list(map(concatenate, columns))
        arrays.append(np.concatenate([offset + part.ended for offset, part in placed]))
        arrays.append({offset + row: info for offset, part in placed for row, info in part.info.items()})
        return cls(*arrays)

    def rows(self, which: np.ndarray) -> "TimeStep":
        """Returns the rows whose indices are in `which`, which must be sorted."""
        columns: Any = self[: self._fields.index("ended")]
        arrays: Any = [None if column is None else column[which] for column in columns]
        ended = np.flatnonzero(np.isin(which, self.ended))
        info = {row: self.info[which[row]] for row in ended.tolist() if which[row] in self.info}
        return TimeStep._make([*arrays, ended, info, None])

    @classmethod
    def cut_at(cls, inputs: PolicyInput) -> "TimeStep":
        """Returns a time step in which no environment moves, and every episode is truncated.

        Its observations are those in `inputs`.
        """
        count = len(inputs.observation)
        none, every = _all_false(count), np.ones(count, bool)
        return cls._make((*inputs[:3], np.zeros(count), none, every, none, np.arange(count), {}, every))

    def with_rows(self, which: np.ndarray, others: "TimeStep") -> "TimeStep":
        """Returns a new `TimeStep` whose rows at the sorted indices `which` are taken from `others`.

        All remaining rows are marked as `autoreset`.
        """
        columns: Any = self[: self._fields.index("ended")]
        arrays: Any = [None if column is None else column.copy() for column in columns]
        for column, rows in zip(arrays, others, strict=False):
            if column is not None:
                column[which] = rows
        ended = np.union1d(np.setdiff1d(self.ended, which), which[others.ended])
        info = {int(which[row]): logged for row, logged in others.info.items()}
        return TimeStep._make([*arrays, ended, info, ~np.isin(np.arange(len(self.reward)), which)])

    def inputs(self, episode_start: np.ndarray) -> PolicyInput:
        return PolicyInput(self.observation, self.action_mask, self.measurements, episode_start)


@functools.cache
def _all_false(count: int) -> np.ndarray:
    flags = np.zeros(count, bool)
    flags.flags.writeable = False  # many time steps share this array
    return flags


class EpisodesCut(Exception):
    """Raised instead of a step when the environments in `copies` are restarted, which ends their episodes."""

    def __init__(self, copies: Iterable[int]) -> None:
        self.copies = np.array(sorted(copies), np.intp)


class CopiesFailed(UserCodeError):
    """Raised when the environments with the indices `copies` have failed.

    They have been closed, and are created again at their next use.
    """

    def __init__(self, reasons: Sequence[str], copies: Sequence[int], others: TimeStep | None = None) -> None:
        super().__init__(reasons, copies, others)
        self.reasons, self.copies = reasons, copies
        self.others = others  # if a step failed, the results of the environments that did not fail

    def __str__(self) -> str:
        return self.reasons[0]


class Restored(NamedTuple):
    why_inexact: str | None = None
    begun_anew: Sequence[int] = ()  # the indices of the environments whose episode could not be continued


class Skipped(NamedTuple):
    """The result of the random steps that `skip` plays, with an entry for each environment."""

    steps: np.ndarray  # `steps` and `returns` count only the environment's current episode
    returns: np.ndarray
    is_new: np.ndarray  # True where the episode ended, or the environment failed

    @classmethod
    def nothing(cls, count: int) -> "Skipped":
        return cls(np.zeros(count, np.int64), np.zeros(count), np.zeros(count, bool))


class VectorEnvironment(Protocol):
    """Copies of an environment that step together.

    When an episode ends, its environment is not reset until the next `observe`, so that a callback can change
    the task between two episodes.
    """

    num_envs: int

    @property
    def is_amid_step(self) -> bool:
        """Whether a step or a reset was interrupted."""

    @property
    def lacks_own_state(self) -> bool:
        """Whether the last `get_state` could not include the result of the environment's own `get_state`."""

    def observe(self) -> PolicyInput:
        """Resets the environments whose episodes have ended, and returns the policy's input.

        Like `step`, it may raise `EpisodesCut`.
        """

    def step(self, actions: np.ndarray) -> TimeStep: ...

    def skip(self, steps: np.ndarray) -> Skipped:
        """Plays `steps[i]` random steps in environment i.

        Call it between `observe` and an episode's first `step`.
        """

    def set_attribute(self, name: str, value: Any) -> None: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any]) -> Restored: ...

    def close(self) -> None: ...
