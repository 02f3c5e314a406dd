"""Recognising episodes that replay one recorded series, such as prices, even if they are not identical."""

import numpy as np

from coachlite.environments.vector.time_step import TimeStep

_STEPS, _ENTRIES = 1000, 32  # that are kept of an episode, and of its observation
_MOST_REMEMBERED = 200  # episodes, against which each later one is matched
_FEWEST_TURNS = 3
_OVERLAP, _STRIDE = 24, 8  # steps that two stretches of a series must share, and between those remembered
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.6, 6.0


class SeriesMatcher:
    """For one evaluation. Irregular rewards agree between two episodes only if both replay the same data."""

    def __init__(self) -> None:
        self._by_directions: list[tuple[np.ndarray, int]] = []
        self._by_stretch: dict[bytes, int] = {}
        self._found: set[int] = set()
        self._episodes, self._has_matched = 0, False

    def begin(self, copies: int) -> None:
        self._steps, self._copies = 0, copies
        self._table = np.empty((copies, 0, 0))  # by copy and step: the reward, and then the observation

    def add(self, playing: np.ndarray, step: TimeStep) -> None:
        is_game = step.reward.ndim != 1 or step.observation.ndim != 2
        is_futile = self._episodes >= _MOST_REMEMBERED and not self._has_matched
        if self._steps == _STEPS or is_game or is_futile:
            return
        entries = step.observation[:, :_ENTRIES]
        if not self._steps:
            self._table = np.empty((self._copies, _STEPS, 1 + entries.shape[1]), np.float32)
        self._table[playing, self._steps, 0], self._table[playing, self._steps, 1:] = step.reward, entries
        self._steps += 1

    def series_of(self, copy: int, checksum: int) -> int | None:
        """The checksum of the first episode that replayed the data of this one, which has just ended.

        None if nothing in it rises and falls as recorded data does.
        """
        table = self._table[copy, : self._steps]
        self._episodes += 1
        if len(table) <= _FEWEST_TURNS or not _fluctuates(table[:, 0], table[:, 1:]):
            return None
        rewards = np.ascontiguousarray(table[:, 0]) + 0  # without negative zeros
        directions = _directions(rewards)
        is_irregular = _is_irregular(directions)
        stretches = [rewards[first : first + _OVERLAP] for first in range(len(rewards) - _OVERLAP + 1)]
        series = self._overlapping(stretches)
        if series is None and is_irregular:
            series = next((each for other, each in self._by_directions if _agree(directions, other)), None)
        series = checksum if series is None else series
        self._has_matched |= series in self._found
        if self._episodes > _MOST_REMEMBERED:
            return series
        self._found.add(series)
        if is_irregular:
            self._by_directions.append((directions, series))
            for stretch in stretches[::_STRIDE]:
                if len(set(stretch.tolist())) > _OVERLAP / 2:  # a few values would also recur by chance
                    self._by_stretch.setdefault(stretch.tobytes(), series)
        return series

    def _overlapping(self, stretches: list[np.ndarray]) -> int | None:
        known = self._by_stretch
        return next((known[key] for each in stretches if (key := each.tobytes()) in known), None)


def _directions(values: np.ndarray) -> np.ndarray:
    """1 for each rise, -1 for each fall, and 0 for no change."""
    return np.sign(np.diff(values))


def _turns(values: np.ndarray) -> int:
    directions = _directions(values)
    return int(np.count_nonzero(np.diff(directions[directions != 0])))


def _fluctuates(rewards: np.ndarray, observations: np.ndarray) -> bool:
    """An observation must turn more often, since a position in a maze turns now and then."""
    fewest = max(_FEWEST_TURNS, len(rewards) / 10)
    return _turns(rewards) >= _FEWEST_TURNS or any(
        _turns(entry) >= fewest and len(np.unique(entry)) > _FEWEST_TURNS for entry in observations.T
    )


def _is_irregular(directions: np.ndarray) -> bool:
    """Neither mostly flat, nor smooth, nor periodic, as a simulator's rewards may be in every episode."""
    changes = np.count_nonzero(directions)
    if changes < max(len(directions) / 2, _OVERLAP - 1):
        return False
    autocorrelation = np.correlate(directions, directions, "full")[len(directions) :] / changes
    return bool(autocorrelation.max() < 0.5)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two episodes' rewards rise and fall together, far more often than chance explains."""
    steps = min(len(first), len(second))
    first, second = first[:steps], second[:steps]
    changes = max(np.count_nonzero(first), np.count_nonzero(second))
    return bool(first @ second > max(_LEAST_CORRELATION * changes, _STANDARD_ERRORS * changes**0.5))
