"""Detects episodes that repeat, either exactly or by replaying one recorded series such as prices."""

import dataclasses
import inspect
import zlib
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import read_document, to_yaml
from coachlite.environments.factory import ENV_TYPES
from coachlite.environments.levels import is_bundled
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.vector.time_step import TimeStep
from coachlite.evaluation.loop import Observer, Round
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import SHORTEST_REPEAT, Evaluation

_KEYS_THAT_CHOOSE_DATA = ("level", "kwargs", "wrappers")
_MOST_RESETS = 16  # the most resets that `SeedCheck` remembers
_MOST_ACTIONS_KEPT = 100_000
# Two actions count as equal if they differ by less than this, once scaled to the range -1 to 1.
_ROUNDING = 1e-4

# `SeriesMatcher` looks at only the first `_STEPS` steps of an episode, and the first `_ENTRIES` entries of
# each observation.
_STEPS, _ENTRIES = 1000, 32
_MOST_REMEMBERED = 200  # the most episodes that are kept to compare later episodes with
# Values look like recorded data, such as prices, if they switch between rising and falling this many times.
_FEWEST_CHANGES = 3
# Two episodes are taken to replay the same recorded data if they share this many consecutive rewards.
_OVERLAP = 24
_STRIDE = 8  # a window of `_OVERLAP` rewards is stored once every this many steps
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.6, 6.0


class SeedCheck(Observer):
    """Watches the resets during evaluations, to check whether equal seeds give equal first observations."""

    def __init__(self, kwargs: str = "") -> None:
        """`kwargs` is the environment's arguments as text. Only resets with equal `kwargs` are compared."""
        self._kwargs = kwargs
        # The checksum of the first observations, keyed by the seeds' checksum.
        self._starts: dict[str, int] = {}
        # For seeds that were used more than once: whether their last two resets gave the same observations.
        self._repeated: dict[str, bool] = {}

    def begin(self, current: Round) -> None:
        self.note(current.seeds, self._kwargs, current.inputs.observation)

    def note(self, seeds: np.ndarray, kwargs: str, observations: np.ndarray) -> None:
        key = f"{zlib.crc32(seeds.tobytes() + kwargs.encode()):08x}"
        start = zlib.crc32(observations.tobytes())
        if key in self._starts:
            self._repeated[key] = start == self._starts[key]
        if key in self._starts or len(self._starts) < _MOST_RESETS:
            self._starts[key] = start

    def get_state(self) -> dict[str, Any]:
        return {"starts": self._starts, "repeated": self._repeated}

    def set_state(self, state: dict[str, Any]) -> None:
        self._starts, self._repeated = state["starts"], state["repeated"]


class Checksums(Observer):
    """Labels each episode with a checksum of its observations and rewards.

    With `finds_series`, the label also says which recorded data, if any, the episode replays.
    """

    def __init__(self, actions: Any, *, finds_series: bool) -> None:
        self._is_continuous = bool(getattr(actions, "continuous", None))
        self._matcher = SeriesMatcher() if finds_series else None
        # When several environments have had identical episodes so far, this holds the action that they took
        # next. The key is the checksum of the episode up to that step.
        self._actions: dict[int, np.ndarray] = {}

    def begin(self, current: Round) -> None:
        self._starts = [zlib.crc32(row.tobytes()) for row in current.inputs.observation]
        self._running = list(self._starts)
        if self._matcher:
            self._matcher.begin(len(self._starts))

    def before_step(self, current: Round, actions: np.ndarray) -> np.ndarray:
        """Removes rounding differences between the actions of environments whose episodes match so far.

        A matrix product can round identical rows of a batch differently, which would make one repeated
        episode look like several distinct ones.
        """
        if not self._is_continuous or isinstance(actions, Decoded):
            return actions
        running, kept = [self._running[copy] for copy in current.playing.tolist()], self._actions
        has_duplicates = len(set(running)) < len(running)
        if not (has_duplicates or any(checksum in kept for checksum in running)):
            return actions
        firsts: dict[int, np.ndarray] = {}
        rows = zip(running, actions, strict=True)
        wanted = np.array([firsts.setdefault(checksum, kept.get(checksum, own)) for checksum, own in rows])
        # Remember these actions for later episodes, which may run in a smaller batch and so be rounded
        # differently.
        if has_duplicates and len(kept) < _MOST_ACTIONS_KEPT:
            kept.update((checksum, action.copy()) for checksum, action in firsts.items())
        return np.where(np.abs(actions - wanted) < _ROUNDING, wanted, actions)

    def after_step(self, current: Round, actions: np.ndarray, step: TimeStep) -> None:
        observations, rewards, running = step.observation, step.reward, self._running
        for row, copy in enumerate(current.playing.tolist()):
            running[copy] = zlib.crc32(observations[row].tobytes() + rewards[row].tobytes(), running[copy])
        if self._matcher:
            self._matcher.add(current.playing, step)

    def scored(self, current: Round, copy: int, fields: dict[str, Any]) -> None:
        fields["start_checksum"], fields["checksum"] = self._starts[copy], self._running[copy]
        if self._matcher and not fields["cut"]:
            fields["series"] = self._matcher.series_of(copy, self._running[copy])


class SeriesMatcher:
    """Finds episodes that replay the same recorded data, such as a price series.

    Two episodes match if they share a run of rewards, or if their rewards are irregular and yet rise and fall
    together.
    """

    def __init__(self) -> None:
        self._by_directions: list[tuple[np.ndarray, int]] = []
        self._by_stretch: dict[bytes, int] = {}
        self._found: set[int] = set()
        self._episodes, self._has_matched = 0, False

    def begin(self, copies: int) -> None:
        self._steps, self._copies = 0, copies
        # Indexed by [environment, step, column]. Column 0 is the reward, and the rest are the observation.
        self._table = np.empty((copies, 0, 0))

    def add(self, playing: np.ndarray, step: TimeStep) -> None:
        is_futile = self._episodes >= _MOST_REMEMBERED and not self._has_matched
        if self._steps == _STEPS or is_futile:
            return
        entries = step.observation[:, :_ENTRIES]
        if not self._steps:
            self._table = np.empty((self._copies, _STEPS, 1 + entries.shape[1]), np.float32)
        self._table[playing, self._steps, 0], self._table[playing, self._steps, 1:] = step.reward, entries
        self._steps += 1

    def series_of(self, copy: int, checksum: int) -> int | None:
        """Returns a label for the recorded data that the episode in environment `copy` replayed.

        The label is the checksum of the first episode that had the same data. It is None if neither the
        rewards nor the observations rise and fall as recorded data does.
        """
        table = self._table[copy, : self._steps]
        self._episodes += 1
        if len(table) <= _FEWEST_CHANGES or not _fluctuates(table[:, 0], table[:, 1:]):
            return None
        # Adding 0 turns -0.0 into 0.0, so that equal rewards have equal bytes.
        rewards = np.ascontiguousarray(table[:, 0]) + 0
        directions = _directions(rewards)
        is_irregular = _is_irregular(directions)
        stretches = [rewards[first : first + _OVERLAP] for first in range(len(rewards) - _OVERLAP + 1)]
        keys = (stretch.tobytes() for stretch in stretches)
        series = next((self._by_stretch[key] for key in keys if key in self._by_stretch), None)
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
                # A window with few distinct values could match by chance.
                if len(set(stretch.tolist())) > _OVERLAP / 2:
                    self._by_stretch.setdefault(stretch.tobytes(), series)
        return series


def _directions(values: np.ndarray) -> np.ndarray:
    """Returns 1 for each rise, -1 for each fall, and 0 for no change."""
    return np.sign(np.diff(values))


def _direction_changes(values: np.ndarray) -> int:
    directions = _directions(values)
    return int(np.count_nonzero(np.diff(directions[directions != 0])))


def _fluctuates(rewards: np.ndarray, observations: np.ndarray) -> bool:
    """Returns whether the reward, or an entry of the observation, rises and falls like recorded data.

    The threshold is higher for observations than for rewards, because ordinary observations, such as a
    position in a maze, also rise and fall.
    """
    fewest = max(_FEWEST_CHANGES, len(rewards) / 10)
    return _direction_changes(rewards) >= _FEWEST_CHANGES or any(
        _direction_changes(entry) >= fewest and len(np.unique(entry)) > _FEWEST_CHANGES
        for entry in observations.T
    )


def _is_irregular(directions: np.ndarray) -> bool:
    """Returns whether the rewards are irregular, that is, not flat, smooth or periodic.

    Regular rewards are no sign of recorded data, since a simulator may give them in every episode.
    """
    changes = np.count_nonzero(directions)
    if changes < max(len(directions) / 2, _OVERLAP - 1):
        return False
    autocorrelation = np.correlate(directions, directions, "full")[len(directions) :] / changes
    return bool(autocorrelation.max() < 0.5)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two episodes' rewards rise and fall together far more often than by chance."""
    steps = min(len(first), len(second))
    first, second = first[:steps], second[:steps]
    changes = max(np.count_nonzero(first), np.count_nonzero(second))
    return bool(first @ second > max(_LEAST_CORRELATION * changes, _STANDARD_ERRORS * changes**0.5))


def with_in_sample(evaluation: Evaluation, parameters: TuningParameters) -> Evaluation:
    """Returns `evaluation` with `in_sample` set if its episodes seem to be the training episodes."""
    env, run_dir = parameters.env, parameters.run_dir
    in_sample = (
        _repeats(evaluation)
        and evaluation.step > 0
        and not (evaluation.scenarios or evaluation.opponent or parameters.dataset)
        and not is_bundled(env)  # standard benchmark environments replay no recorded data
        and _evaluates_as_it_trains(env)
    )
    if in_sample and parameters.evaluate and run_dir and (preset := RunFolder(run_dir).preset).is_file():
        # If `evaluate --set` changed a key that selects the data, the evaluation did not use the training
        # data.
        trained, played = read_document(preset).value("env") or {}, env.model_dump()
        in_sample = all(
            to_yaml({key: trained.get(key)}) == to_yaml({key: played.get(key)})
            for key in _KEYS_THAT_CHOOSE_DATA
        )
    return dataclasses.replace(evaluation, in_sample=in_sample)


def _repeats(evaluation: Evaluation) -> bool:
    """Returns whether the environment seems to replay one or a few recorded series, such as prices."""
    if evaluation.cut_episodes or 2 * evaluation.replayed_episodes < max(evaluation.episodes, 1):
        return False
    return evaluation.distinct_episodes == 1 or (evaluation.mean_length or 0) >= SHORTEST_REPEAT


def _evaluates_as_it_trains(env: Any) -> bool:
    own = {key: value for key, value in env.evaluation_kwargs.items() if key != "render_mode"}
    if any(repr(value) != repr(env.kwargs.get(key)) for key, value in own.items()):
        return False
    # An environment can choose different data for evaluation if it receives its index through
    # `env.index_kwarg`, or if it reads `self.phase`.
    return not (env.index_kwarg or _may_read_phase(env.type))


def _may_read_phase(env_type: str) -> bool:
    """Returns whether a user's `EnvironmentWrapper` subclass might choose its data by `self.phase`."""
    classes = ENV_TYPES.find(env_type)[1].__mro__
    own = [
        each for each in classes if each.__module__.partition(".")[0] not in ("coachlite", "abc", "builtins")
    ]
    try:
        return any(".phase" in inspect.getsource(each) for each in own)
    except (OSError, TypeError):  # a notebook's class has no source
        return True
