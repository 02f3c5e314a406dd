"""Checking that a vector environment resets its copies when, and as, its autoreset mode says.

A reset cannot be seen directly. It shows in an entry of the observation that goes back to its initial value,
or that jumps: changes more than at any step within an episode. Each check reads the first few episodes' ends,
takes no step of its own, and stops.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from coachlite.environments.strictness import refuse_if_strict, warn_once

_LEAST_SAMPLES, _MOST_SAMPLES = 8, 32  # episode ends that a check needs, and that it reads at most
_LEAST_RETURNS = 6  # times that an entry must go back to its initial value, to rule out chance
# The most steps, copies and values from which the usual size of a change is learned.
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
_PLAYS_IN_RESETS = (
    "The vector environment declares no metadata['autoreset_mode'], and gives rewards or endings in the step "
    "after an episode ends, which by default only resets. Declare AutoresetMode.SAME_STEP or NEXT_STEP."
)
_OVERWRITES_FINALS = (
    "The vector environment's info['final_obs'] holds the next episode's first observation. "
    "Copy the last observation before the reset overwrites it. If the last step itself clears the state, "
    "as a final sale does, return terminated and not truncated."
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
    """The options of a masked reset, which record whether the environment read the mask."""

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

    def __iter__(self) -> Iterator[str]:
        """Overriding this also makes `dict(options)` and `**options` call `__getitem__`."""
        self.was_read = True
        return super().__iter__()

    def items(self) -> Any:
        self.was_read = True
        return super().items()


class _Samples:
    """Columns of numbers, with a row for each of the first few episodes' ends."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []

    @property
    def are_enough(self) -> bool:
        return len(self._rows) >= _LEAST_SAMPLES

    @property
    def are_full(self) -> bool:
        return len(self._rows) >= _MOST_SAMPLES

    def add(self, which: np.ndarray, *columns: np.ndarray, most: int = _MOST_SAMPLES) -> bool:
        """Returns whether a judgement is due: there are new rows, and enough in all."""
        rows = np.flatnonzero(which)[: min(most, _MOST_SAMPLES - len(self._rows))]
        self._rows += zip(*(column[rows] for column in columns), strict=True)
        return len(rows) > 0 and self.are_enough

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
            self._low = np.minimum(self._low, change.min(0))
            self._high = np.maximum(self._high, change.max(0))
            self._steps, self._rows = self._steps + 1, self._rows + len(rows)
            self._paid += int(np.count_nonzero(reward[rows]))

    @property
    def mostly_pay(self) -> bool:
        return self._paid > self._rows / 2

    @property
    def is_constant(self) -> np.ndarray:
        return (self._low == 0) & (self._high == 0)

    def jumps(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Marks each entry that changed far more than usual, or none before a usual step is seen."""
        change, margin = after - before, np.maximum(-self._low, self._high) / 2
        if not self._steps:
            return np.zeros(change.shape, bool)
        return (change < self._low - margin) | (change > self._high + margin)


class AutoresetCheck:
    """Made after a reset of all copies, from their initial observations. All observations are encoded."""

    def __init__(self, initial: np.ndarray, mode: AutoresetMode, *, is_declared: bool, strict: bool) -> None:
        self._initial, self._mode, self._is_declared, self._strict = initial, mode, is_declared, strict
        self._usual = _UsualSteps(initial.shape[1])
        self._ends, self._lengths, self._finals, self._others = (_Samples() for _ in range(4))
        self._checks_timing, self._checks_finals = mode is not AutoresetMode.DISABLED, True
        # Of the previous step: its observations before and after, and the copies that it ended and truncated.
        self._before: Any = None
        self._after = initial
        self._ended = self._truncated = np.zeros(len(initial), bool)
        self._ages, self._first_lengths = np.zeros((2, len(initial)))
        self._is_final_shared = False  # info['final_obs'] is an array that the environment goes on writing to
        self._has_final_changed: Callable[[], bool] | None = None

    def check_only_masked_resets(self) -> None:
        self._checks_timing = self._checks_finals = False

    def get_state(self) -> dict[str, np.ndarray]:
        """Leaves out the samples. A resumed run takes new ones, so a refused run is refused again."""
        return {"ages": self._ages.copy(), "first_lengths": self._first_lengths.copy()}

    def resume(self, state: dict[str, np.ndarray] | None, ended: np.ndarray) -> None:
        """`ended` marks the copies that are yet to be reset."""
        self._ended = ended
        if state:
            self._ages, self._first_lengths = state["ages"].copy(), state["first_lengths"].copy()
        else:
            self._checks_timing = False

    def step(
        self,
        before: np.ndarray,
        after: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        """Takes the step's results as the environment gave them, even in rows that should only reset."""
        follows_end, over = self._ended, terminated | truncated
        self._usual.add(before, after, reward, ~(follows_end | over))
        if self._has_final_changed:
            self._is_final_shared |= not over.any() and self._has_final_changed()
            self._has_final_changed = None
            if self._finals.are_enough:
                self._judge_finals()
        only_resets = follows_end & (self._mode is AutoresetMode.NEXT_STEP)
        self._note_lengths(over, only_resets)
        if self._checks_timing and follows_end.any() and self._before is not None:
            self._ends.add(follows_end, self._before, self._after, after, self._initial, reward, over)
            if self._ends.are_enough and self._lengths.are_enough:
                self._checks_timing = not self._ends.are_full
                self._judge_timing()
        self._before, self._after = before, after
        self._ended, self._truncated = over & ~only_resets, truncated & ~terminated

    def _note_lengths(self, over: np.ndarray, only_resets: np.ndarray) -> None:
        """A copy's first episode follows `reset`, so its length is true whatever the mode."""
        self._ages += ~only_resets
        if not over.any():
            return
        ends = over & (~only_resets | (self._first_lengths == 1))
        self._lengths.add(ends & (self._first_lengths > 0), self._first_lengths, self._ages)
        self._first_lengths = np.where(ends & (self._first_lengths == 0), self._ages, self._first_lengths)
        self._ages[ends] = 0

    def _judge_timing(self) -> None:
        """`last` came with an episode's end. `following`, `reward` and `over` came a step later."""
        before, last, following, initial, reward, over = self._ends.columns()
        first_lengths, lengths = self._lengths.columns()
        longer_by, pays = lengths - first_lengths, reward.any()
        if not longer_by.any():  # with a wrong mode, later episodes would be a step longer or shorter
            return
        at_end, after_end = self._usual.jumps(before, last), self._usual.jumps(last, following)
        # A clock that wraps, or a last observation of zeros, jumps at the end too, with no reset.
        moves_on = (following != last).any(0) | self._usual.is_constant
        is_a_start = moves_on & (_varies(last) | (last == initial).all(0)) & (following != initial).any(0)
        is_early = _share(at_end & ~after_end & is_a_start) >= 1 / 2 or _go_to(initial, following, last).any()
        is_late = _share(after_end & ~at_end) >= 1 / 4 or _go_to(initial, last, following).any()
        if (lengths == 1).all() and (first_lengths > 2).mean() >= 1 / 2:
            self._refuse(_NEVER_RESETS)
        elif self._mode is AutoresetMode.SAME_STEP:
            is_idle = not pays and not over.any()
            if not is_early and ((is_late and is_idle) or ((longer_by == 1).all() and (is_late or not pays))):
                self._refuse(_RESETS_LATE)
        elif is_early and (longer_by == -1).all():
            self._refuse(_RESETS_EARLY)
        elif not is_late and (pays or not self._usual.mostly_pay):
            if is_early or (longer_by == -1).all() or (lengths == 0).mean() >= 1 / 2:
                self._refuse(_RESETS_EARLY)
            elif (pays or over.any()) and not self._is_declared:
                self._refuse(_PLAYS_IN_RESETS)

    def same_step_finals(self, final: np.ndarray, given: Any, returned: Any) -> None:
        """`given` is info['final_obs'], and `returned` is the step's observations, both unencoded."""
        if not self._checks_finals or self._finals.are_full or not self._truncated.any():
            return
        arrays = list(_arrays(given))[:_MOST_SAMPLES]
        kept = [array.copy() for array in arrays]
        self._has_final_changed = lambda: not all(map(np.array_equal, arrays, kept))
        self._is_final_shared |= any(np.may_share_memory(a, b) for a in arrays for b in _arrays(returned))
        # They are judged at the next step, which shows whether the environment writes to the arrays again.
        self._finals.add(self._truncated, self._before, final, self._after, self._initial)

    def _judge_finals(self) -> None:
        """For truncated episodes: `final` is the last observation, and `first` is the next episode's."""
        before, final, first, initial = self._finals.columns()
        jumps, is_first = self._usual.jumps(before, final).mean(0) >= 1 / 2, (final == first).all(0)
        # In a task that goes on across episodes, these entries rightly have the same value in both.
        carries_on = np.abs(final - before).mean(0) < np.abs(final - initial).mean(0) / 2
        # Two jumps are no reset: a clock that wraps, and a value that only ever changes at the end.
        is_reset = _varies(before) & ((jumps & ~self._usual.is_constant) | _go_to(first[0], before, final))
        is_like_first = is_first | (_varies(first) & _varies(final) & ~carries_on)
        if self._mode is AutoresetMode.DISABLED:  # here `first` comes from a separate reset
            if is_like_first.all() and is_reset.any():
                self._refuse(_RESETS_EARLY)
        elif self._is_final_shared and (is_first & (is_reset | (jumps & _varies(first)))).any():
            self._refuse(_OVERWRITES_FINALS)  # in some part of the observation, at least
        elif is_like_first.all() and (is_first & is_reset).any():
            self._refuse(_OVERWRITES_FINALS)
        elif is_first.all() and jumps.any() and not carries_on.any():
            if self._is_final_shared:
                self._refuse(_OVERWRITES_FINALS)
            else:
                warn_once(_MAY_OVERWRITE_FINALS)

    def masked_reset(
        self, before: np.ndarray, after: np.ndarray, mask: np.ndarray, *, was_read: bool
    ) -> None:
        """Other copies' observations may change with no reset, if each reading draws new noise."""
        truncated = mask & self._truncated
        is_sampled = self._checks_finals and truncated.any()
        if is_sampled and self._finals.add(truncated, self._before, before, after, self._initial):
            self._judge_finals()
        if self._others.are_full:
            return
        has_changed = ~mask & (before != after).any(1)
        self._ended = self._ended | has_changed  # so that their next step is not taken for a usual one
        if has_changed.any() and not was_read:
            self._refuse(_IGNORES_MASK)
        # An environment that has read the mask may leave the other rows empty.
        # Each reset gives only two samples, since all copies may see the same noise.
        if self._others.add(has_changed & after.any(1), before, after, self._initial, most=2):
            was, now, initial = self._others.columns()
            if (self._usual.jumps(was, now).mean(0) >= 3 / 4).any() or _go_to(initial, was, now).any():
                self._refuse(_IGNORES_MASK)

    def _refuse(self, template: str) -> None:
        refuse_if_strict(template.format(mode=self._mode.name), strict=self._strict, may_be_right=True)


def _varies(rows: np.ndarray) -> np.ndarray:
    return (rows != rows[0]).any(0)


def _go_to(start: np.ndarray, others: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each entry: whether all `rows` have the value of `start`, where `others` often have another."""
    return (rows == start).all(0) & ((others != rows).sum(0) >= _LEAST_RETURNS)


def _share(marked: np.ndarray) -> float:
    """The share of rows that have a marked entry."""
    return float(marked.any(1).mean())


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield value
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)
