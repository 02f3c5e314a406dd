"""Checks that a vector environment resets its sub-environments in the way that its autoreset mode declares.

A reset cannot be observed directly, so it is inferred from the observation. Either an entry returns to its
initial value, or it "jumps", which means that it changes more than at any step within an episode. The checks
look only at the ends of the first few episodes. They never step the environment themselves.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from coachlite.environments.strictness import refuse_if_strict, warn_once

# A check needs to see at least `_LEAST_SAMPLES` episodes end, and looks at no more than `_MOST_SAMPLES`.
_LEAST_SAMPLES, _MOST_SAMPLES = 8, 32
# An observation entry must return to its initial value this many times before that counts as a sign of
# resets.
_LEAST_RETURNS = 6
# Limits on the data from which `_UsualSteps` estimates how much a step changes the observation.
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
    """The `options` for resetting only some sub-environments. Records whether `reset_mask` was read."""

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
        """Counts iterating over the options as reading `reset_mask`.

        Overriding this method also makes `**options` go through `__getitem__`.
        """
        self.was_read = True
        return super().__iter__()

    def items(self) -> Any:
        self.was_read = True
        return super().items()


class _Samples:
    """Data from the ends of the first few episodes, as a table with a row for each episode."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []

    @property
    def are_enough(self) -> bool:
        return len(self._rows) >= _LEAST_SAMPLES

    @property
    def are_full(self) -> bool:
        return len(self._rows) >= _MOST_SAMPLES

    def add(self, which: np.ndarray, *columns: np.ndarray, most: int = _MOST_SAMPLES) -> bool:
        """Appends the rows of `columns` that the mask `which` selects.

        Returns True if any were added and the table now has enough rows for a check.
        """
        rows = np.flatnonzero(which)[: min(most, _MOST_SAMPLES - len(self._rows))]
        self._rows += zip(*(column[rows] for column in columns), strict=True)
        return len(rows) > 0 and self.are_enough

    def columns(self) -> list[np.ndarray]:
        return [np.array(column, float) for column in zip(*self._rows, strict=True)]


class _UsualSteps:
    """Tracks how much each observation entry changes in a step, and how often the reward is not zero."""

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
        """Returns a mask of the observation entries that changed far more than they do within an episode.

        The mask is all False until at least one step within an episode has been recorded.
        """
        change, margin = after - before, np.maximum(-self._low, self._high) / 2
        if not self._steps:
            return np.zeros(change.shape, bool)
        return (change < self._low - margin) | (change > self._high + margin)


class AutoresetCheck:
    """Checks the resets of one vector environment.

    `initial` holds the first observation of each sub-environment, in encoded form.
    """

    def __init__(self, initial: np.ndarray, mode: AutoresetMode, *, is_declared: bool, strict: bool) -> None:
        self._initial, self._mode, self._is_declared, self._strict = initial, mode, is_declared, strict
        self._usual = _UsualSteps(initial.shape[1])
        self._ends, self._lengths, self._finals, self._others = (_Samples() for _ in range(4))
        self._checks_timing, self._checks_finals = mode is not AutoresetMode.DISABLED, True
        # The observations before and after the previous step, and masks of the sub-environments whose
        # episodes ended or were truncated at that step.
        self._before: Any = None
        self._after = initial
        self._ended = self._truncated = np.zeros(len(initial), bool)
        self._ages, self._first_lengths = np.zeros((2, len(initial)))
        self._is_final_shared = False  # whether the environment keeps writing to the info['final_obs'] array
        self._has_final_changed: Callable[[], bool] | None = None

    def check_only_masked_resets(self) -> None:
        self._checks_timing = self._checks_finals = False

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns the episode lengths, for a checkpoint. A resumed run collects the other data afresh."""
        return {"ages": self._ages.copy(), "first_lengths": self._first_lengths.copy()}

    def resume(self, state: dict[str, np.ndarray] | None, ended: np.ndarray) -> None:
        """Continues from a saved state. `ended` marks the sub-environments that are waiting to be reset."""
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
        """Records a step.

        Pass the rewards and flags exactly as the environment returned them, even for sub-environments that
        were only supposed to reset in this step.
        """
        follows_end, over = self._ended, terminated | truncated
        if self._checks_timing or self._mode is not AutoresetMode.NEXT_STEP:  # that mode has no other check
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
        """Records episode lengths, to compare each sub-environment's later episodes with its first.

        The first episode is the reference, because no autoreset comes before it to distort its length.
        """
        self._ages += ~only_resets
        if not over.any():
            return
        ends = over & (~only_resets | (self._first_lengths == 1))
        if not self._lengths.are_full:
            self._lengths.add(ends & (self._first_lengths > 0), self._first_lengths, self._ages)
        if not self._first_lengths.all():
            self._first_lengths = np.where(ends & (self._first_lengths == 0), self._ages, self._first_lengths)
        self._ages[ends] = 0

    def _judge_timing(self) -> None:
        """Refuses an environment whose resets come a step early, a step late, or never.

        `last` is the observation of the step that ended an episode. `following`, `reward` and `over` are from
        the step after that.
        """
        before, last, following, initial, reward, over = self._ends.columns()
        first_lengths, lengths = self._lengths.columns()
        longer_by, pays = lengths - first_lengths, reward.any()
        if not longer_by.any():
            # With a wrong autoreset mode, later episodes would be one step longer or shorter than the first.
            return
        at_end, after_end = self._usual.jumps(before, last), self._usual.jumps(last, following)
        # A large change in the observation at an episode's end need not be a reset: a clock may wrap around,
        # or the last observation may be all zeros. `is_a_start` is False for such entries.
        moves_on = (following != last).any(0) | self._usual.is_constant
        is_a_start = moves_on & (_varies(last) | (last == initial).all(0)) & (following != initial).any(0)
        jumps_early = _share(at_end & ~after_end & is_a_start) >= 1 / 2
        is_early = jumps_early or _return_to(initial, following, last).any()
        is_late = _share(after_end & ~at_end) >= 1 / 4 or _return_to(initial, last, following).any()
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
        """Records the last observations of truncated episodes, in SAME_STEP mode.

        `final` holds those observations in encoded form, and `given` is the raw info['final_obs']. `returned`
        holds the raw observations that `step` returned.
        """
        if not self._checks_finals or self._finals.are_full or not self._truncated.any():
            return
        arrays = list(_arrays(given))[:_MOST_SAMPLES]
        kept = [array.copy() for array in arrays]
        self._has_final_changed = lambda: not all(map(np.array_equal, arrays, kept))
        self._is_final_shared |= any(np.may_share_memory(a, b) for a in arrays for b in _arrays(returned))
        # These observations are checked only at the next step, which shows whether the environment overwrites
        # the arrays in info['final_obs'].
        self._finals.add(self._truncated, self._before, final, self._after, self._initial)

    def _judge_finals(self) -> None:
        """Refuses an environment whose last observation of a truncated episode comes from after the reset.

        `final` is the reported last observation, and `first` is the next episode's first observation.
        """
        before, final, first, initial = self._finals.columns()
        jumps, is_first = self._usual.jumps(before, final).mean(0) >= 1 / 2, (final == first).all(0)
        # Some observation entries carry over from one episode to the next, so it is no fault if they are
        # equal in `final` and `first`.
        carries_over = np.abs(final - before).mean(0) < np.abs(final - initial).mean(0) / 2
        # Two kinds of large change do not indicate a reset: a clock that wraps around, and a value that
        # changes only at the last step.
        is_reset = _varies(before) & (
            (jumps & ~self._usual.is_constant) | _return_to(first[0], before, final)
        )
        is_like_first = is_first | (_varies(first) & _varies(final) & ~carries_over)
        if self._mode is AutoresetMode.DISABLED:  # here `first` comes from a separate reset
            if is_like_first.all() and is_reset.any():
                self._refuse(_RESETS_EARLY)
        elif self._is_final_shared and (is_first & (is_reset | (jumps & _varies(first)))).any():
            self._refuse(_OVERWRITES_FINALS)  # at least part of the observation is overwritten
        elif is_like_first.all() and (is_first & is_reset).any():
            self._refuse(_OVERWRITES_FINALS)
        elif is_first.all() and jumps.any() and not carries_over.any():
            if self._is_final_shared:
                self._refuse(_OVERWRITES_FINALS)
            else:
                warn_once(_MAY_OVERWRITE_FINALS)

    def masked_reset(
        self, before: np.ndarray, after: np.ndarray, mask: np.ndarray, *, was_read: bool
    ) -> None:
        """Checks that resetting the sub-environments in `mask` left the others alone.

        A change in the others' observations does not prove that they were reset, since the environment may
        add new noise each time that it returns an observation.
        """
        truncated = mask & self._truncated
        is_sampled = self._checks_finals and truncated.any()
        if is_sampled and self._finals.add(truncated, self._before, before, after, self._initial):
            self._judge_finals()
        if self._others.are_full:
            return
        has_changed = ~mask & (before != after).any(1)
        # Treat the changed sub-environments as ended, so that `_UsualSteps` ignores their next step.
        self._ended = self._ended | has_changed
        if has_changed.any() and not was_read:
            self._refuse(_IGNORES_MASK)
        # Skip all-zero observations: an environment that has read the mask may fill in only the rows that it
        # reset. Take at most two samples from each reset, since all sub-environments may share the same
        # noise.
        if self._others.add(has_changed & after.any(1), before, after, self._initial, most=2):
            was, now, initial = self._others.columns()
            if (self._usual.jumps(was, now).mean(0) >= 3 / 4).any() or _return_to(initial, was, now).any():
                self._refuse(_IGNORES_MASK)

    def _refuse(self, template: str) -> None:
        refuse_if_strict(template.format(mode=self._mode.name), strict=self._strict, may_be_right=True)


def _varies(rows: np.ndarray) -> np.ndarray:
    return (rows != rows[0]).any(0)


def _return_to(start: np.ndarray, others: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a mask of the observation entries that appear to be reset to `start`.

    Such an entry equals `start` in every one of `rows`, but often has another value in `others`.
    """
    return (rows == start).all(0) & ((others != rows).sum(0) >= _LEAST_RETURNS)


def _share(marked: np.ndarray) -> float:
    """Returns the fraction of rows in which at least one entry is True."""
    return float(marked.any(1).mean())


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield value
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)
