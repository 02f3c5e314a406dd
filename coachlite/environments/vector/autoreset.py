"""Checking that a vector environment resets its copies when, and as, its autoreset mode says.

Nothing tells of a reset directly. It shows as a jump: a change in an entry of the observation that is unlike
any within an episode. The checks read the first episodes of training, take no step of their own, and stop.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from coachlite.errors import PresetError

log = logging.getLogger(__name__)

_LEAST_SAMPLES, _MOST_SAMPLES = 8, 32  # of episodes' ends, for a judgement
# The usual changes are learned from no more than this.
_WATCHED_STEPS, _WATCHED_COPIES, _WATCHED_VALUES = 2000, 64, 50_000_000

_RESETS_EARLY = (
    "The vector environment resets a copy in the step that ends its episode, but its autoreset mode is "
    "{mode}. Declare `metadata = {{'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}}`, and give "
    "the last observations in info['final_obs']."
)
_RESETS_LATE = (
    "The vector environment resets a copy in the step after its episode ends, but its autoreset mode is "
    "SAME_STEP. Declare AutoresetMode.NEXT_STEP."
)
_NEVER_RESETS = (
    "The vector environment does not reset a copy whose episode has ended, but its autoreset mode is {mode}. "
    "Reset it in `step`, or declare AutoresetMode.DISABLED and honour options['reset_mask'] in `reset`."
)
_PAYS_FOR_RESETS = (
    "The vector environment declares no metadata['autoreset_mode'], and pays rewards in the step after an "
    "episode ends, which by default only resets. Declare AutoresetMode.SAME_STEP or NEXT_STEP."
)
_OVERWRITES_FINALS = (
    "The vector environment's info['final_obs'] holds the next episode's first observation. "
    "Copy the last observation before the reset overwrites it."
)
_MAY_OVERWRITE_FINALS = (
    "info['final_obs'] has so far been the next episode's first observation. That is right if an episode "
    "ends where the next begins, as on a clock. Otherwise copy the last observation before the reset."
)
_IGNORES_MASK = (
    "The vector environment's reset also resets copies that are not in options['reset_mask']. "
    "Reset only those, or reset copies in `step` and declare that in metadata['autoreset_mode']."
)


class ResetOptions(dict[str, Any]):
    """The options of a masked reset, which note whether the environment took the mask out of them."""

    was_read = False

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask.copy())

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == "reset_mask"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read |= key == "reset_mask"
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read |= key == "reset_mask"
        return super().pop(key, *default)


class _Samples:
    """Columns of numbers, with a row for each of the first few episodes' ends."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self.is_closed = False

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, which: np.ndarray, *columns: np.ndarray) -> bool:
        """Returns True once: when there are enough for a judgement."""
        if self.is_closed:
            return False
        rows = np.flatnonzero(which)[: _MOST_SAMPLES - len(self)]
        self._rows += zip(*(column[rows] for column in columns), strict=True)
        self.is_closed = len(self) >= _LEAST_SAMPLES
        return self.is_closed

    def columns(self) -> list[np.ndarray]:
        return [np.array(column, float) for column in zip(*self._rows, strict=True)]


class _UsualSteps:
    """How far each entry of the observation moves within an episode, and how often a step pays."""

    def __init__(self, width: int) -> None:
        self._low, self._high = np.zeros((2, width))
        self._steps = self._rows = self._paid = 0

    def add(self, before: np.ndarray, after: np.ndarray, reward: np.ndarray, which: np.ndarray) -> None:
        is_watching = self._steps < _WATCHED_STEPS and self._rows * len(self._low) < _WATCHED_VALUES
        if is_watching and len(rows := np.flatnonzero(which)[:_WATCHED_COPIES]):
            change = after[rows].astype(np.float32) - before[rows]
            self._low, self._high = (
                np.minimum(self._low, change.min(0)),
                np.maximum(self._high, change.max(0)),
            )
            self._steps, self._rows = self._steps + 1, self._rows + len(rows)
            self._paid += int(np.count_nonzero(reward[rows]))

    @property
    def mostly_pay(self) -> bool:
        return self._paid > self._rows / 2

    @property
    def is_constant(self) -> np.ndarray:
        return (self._low == 0) & (self._high == 0)

    def jumps(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each row and entry. With no usual step to compare with, nothing is a jump."""
        change, margin = after - before, np.maximum(-self._low, self._high) / 2
        if not self._steps:
            return np.zeros(change.shape, bool)
        return (change < self._low - margin) | (change > self._high + margin)


class AutoresetCheck:
    """It begins at a reset of all copies, with their first observations. All observations are encoded."""

    def __init__(self, first: np.ndarray, mode: AutoresetMode, *, is_declared: bool, strict: bool) -> None:
        self._first, self._mode, self._is_declared, self._strict = first, mode, is_declared, strict
        self._usual = _UsualSteps(first.shape[1])
        self._ends, self._lengths, self._finals, self._others = (_Samples() for _ in range(4))
        # Of the previous step: its observations before and after, and the copies that it ended and truncated.
        self._before = self._after = first
        self._ended = self._truncated = np.zeros(len(first), bool)
        self._ages, self._first_lengths = np.zeros(len(first)), np.zeros(len(first))
        self._is_final_live = False  # info['final_obs'] is an array that the environment goes on writing to
        self._has_final_changed: Callable[[], bool] | None = None
        self._said: set[str] = set()

    def resume(self, observations: np.ndarray, ended: np.ndarray) -> None:
        """After the copies were moved to somewhere within their episodes, whose lengths are then unknown."""
        self._before, self._after, self._ended = observations, observations, ended
        self._lengths.is_closed = True

    def step(
        self,
        before: np.ndarray,
        after: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        """With the step's results as the environment gave them, even in rows that should only reset."""
        follows_end, over = self._ended, terminated | truncated
        self._usual.add(before, after, reward, ~(follows_end | over))
        if self._has_final_changed:
            self._is_final_live |= not over.any() and self._has_final_changed()
            self._has_final_changed = None
            if self._finals.is_closed:
                self._judge_finals()
        only_resets = follows_end & (self._mode is AutoresetMode.NEXT_STEP)
        if self._mode is not AutoresetMode.DISABLED and not (
            self._ends.is_closed and self._lengths.is_closed
        ):
            has_ends = self._ends.add(follows_end, self._before, self._after, after, self._first, reward)
            if (self._note_lengths(over, only_resets) or has_ends) and self._ends.is_closed:
                self._judge_timing()
        self._before, self._after = before, after
        self._ended, self._truncated = over & ~only_resets, truncated & ~terminated

    def _note_lengths(self, over: np.ndarray, only_resets: np.ndarray) -> bool:
        """A copy's first episode follows `reset`, so its length is true whatever the mode."""
        self._ages += ~only_resets
        ends = over & (~only_resets | (self._first_lengths == 1))
        has_enough = self._lengths.add(ends & (self._first_lengths > 0), self._first_lengths, self._ages)
        self._first_lengths = np.where(ends & (self._first_lengths == 0), self._ages, self._first_lengths)
        self._ages[ends] = 0
        return has_enough

    def _judge_timing(self) -> None:
        before, last, following, first, reward = self._ends.columns()
        at_end, after_end = self._usual.jumps(before, last), self._usual.jumps(last, following)
        # A clock that wraps, or a last observation of zeros, jumps at the end too, with no reset.
        moves_on = (following != last).any(0) | self._usual.is_constant
        is_a_start = moves_on & (_varies(last) | (last == first).all(0))
        is_early = (at_end & ~after_end & is_a_start).any(1).mean() >= 1 / 2
        is_late = (after_end & ~at_end).any(1).mean() >= 1 / 4
        has_lengths = len(self._lengths) >= _LEAST_SAMPLES
        first_lengths, lengths = self._lengths.columns() if has_lengths else np.full((2, 1), np.nan)
        longer_by, pays = lengths - first_lengths, reward.any()
        if (lengths == 1).all() and (first_lengths > 2).all():
            self._report(_NEVER_RESETS)
        elif self._mode is AutoresetMode.SAME_STEP:
            is_idle = not pays and not at_end.any()
            if not is_early and ((is_late and is_idle) or ((longer_by == 1).all() and (is_late or not pays))):
                self._report(_RESETS_LATE)
        elif not is_late and (pays or not self._usual.mostly_pay):
            if is_early or (longer_by == -1).all() or (lengths == 0).mean() >= 1 / 2:
                self._report(_RESETS_EARLY)
            elif pays and not self._is_declared and has_lengths and longer_by.any():
                self._report(_PAYS_FOR_RESETS)

    def same_step_finals(self, final: np.ndarray, given: Any, returned: Any) -> None:
        """`given` is info['final_obs'], and `returned` is the step's observations, both unencoded."""
        if self._finals.is_closed or not self._truncated.any():
            return
        arrays = list(_arrays(given))[:_MOST_SAMPLES]
        kept = [array.copy() for array in arrays]
        self._has_final_changed = lambda: not all(map(np.array_equal, arrays, kept))
        self._is_final_live |= any(np.may_share_memory(a, b) for a in arrays for b in _arrays(returned))
        self._finals.add(self._truncated, self._before, final, self._after)  # judged at the next step

    def _judge_finals(self) -> None:
        before, final, first = self._finals.columns()
        jumps, is_first = self._usual.jumps(before, final), (final == first).all(0)
        if _mostly(jumps & is_first & _varies(first)):  # in some part of the observation, at least
            self._report(_OVERWRITES_FINALS)
        elif is_first.all() and _mostly(jumps):
            is_certain = self._is_final_live or _mostly(jumps & _varies(before))
            self._report(_OVERWRITES_FINALS if is_certain else _MAY_OVERWRITE_FINALS)

    def _are_first_observations(self, before: np.ndarray, final: np.ndarray, first: np.ndarray) -> bool:
        """Whether `final` is like `first` in every entry, after a jump in one that is no clock."""
        starts = np.concatenate([first, self._first[:_WATCHED_COPIES]])
        margin = np.ptp(starts, axis=0) / 2
        is_like = ((final >= starts.min(0) - margin) & (final <= starts.max(0) + margin)).all()
        return bool(is_like) and _mostly(
            self._usual.jumps(before, final) & (_varies(before) | _varies(final))
        )

    def masked_reset(
        self, before: np.ndarray, after: np.ndarray, mask: np.ndarray, *, was_read: bool
    ) -> None:
        """Other copies' observations may change with no reset, if each reading draws new noise."""
        if self._finals.add(
            mask & self._truncated, self._before, before, after
        ) and self._are_first_observations(*self._finals.columns()):
            self._report(_RESETS_EARLY)
        if self._others.is_closed:
            return
        has_changed = ~mask & (before != after).any(1)
        self._ended = self._ended | has_changed  # so that their next step is not taken for a usual one
        # An environment that has read the mask may leave the other rows empty.
        if self._others.add(has_changed & (after.any(1) | (not was_read)), before, after) and _mostly(
            self._usual.jumps(*self._others.columns())
        ):
            self._report(_IGNORES_MASK)
        if has_changed.any() and not was_read:
            self._report(_IGNORES_MASK)

    def _report(self, template: str) -> None:
        message = template.format(mode=self._mode.name)
        if self._strict and template is not _MAY_OVERWRITE_FINALS:
            raise PresetError(f"{message} If the environment is right as it is, set env.strict to false.")
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def _varies(rows: np.ndarray) -> np.ndarray:
    return (rows != rows[0]).any(0)


def _mostly(marked: np.ndarray) -> bool:
    """Whether at least half of the rows have a marked entry."""
    return bool(marked.any(1).mean() >= 1 / 2)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield value
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)
