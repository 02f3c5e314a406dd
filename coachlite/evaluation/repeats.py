"""Noticing when episodes repeat: exactly, or by replaying one recorded series such as prices."""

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
_MOST_RESETS = 16  # that `SeedCheck` remembers
_MOST_ACTIONS_KEPT = 100_000
_ROUNDING = 1e-4  # in encoded actions, which are from -1 to 1

_STEPS, _ENTRIES = 1000, 32  # the first steps of an episode that are kept, and entries of its observation
_MOST_REMEMBERED = 200  # episodes, against which each later one is matched
_FEWEST_TURNS = 3
_OVERLAP = 24  # steps that two stretches of one series must share
_STRIDE = 8  # steps between the starts of the stretches that are remembered
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.6, 6.0


class SeedCheck(Observer):
    """Finds out whether an environment follows its seed, from resets that evaluations make in any case."""

    def __init__(self, kwargs: str = "") -> None:
        """`kwargs` tells apart environments that were made with different arguments."""
        self._kwargs = kwargs
        self._starts: dict[str, int] = {}  # the checksum of the first observations, by that of the seeds
        self._repeated: dict[str, bool] = {}  # the latest result only, since the user may have fixed it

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
    """Gives each episode of one evaluation a checksum of its observations and rewards, and its series."""

    def __init__(self, actions: Any, *, finds_series: bool) -> None:
        self._has_amounts = bool(getattr(actions, "continuous", None))
        self._matcher = SeriesMatcher() if finds_series else None
        self._actions: dict[int, np.ndarray] = {}  # by a checksum that several copies have had at once

    def begin(self, current: Round) -> None:
        self._starts = [zlib.crc32(row.tobytes()) for row in current.inputs.observation]
        self._running = list(self._starts)
        if self._matcher:
            self._matcher.begin(len(self._starts))

    def before_step(self, current: Round, actions: np.ndarray) -> np.ndarray:
        """Gives copies that have the same history the same action, where theirs differ only by rounding.

        A matrix product rounds equal rows differently, which would make one episode look like several.
        """
        if not self._has_amounts or isinstance(actions, Decoded):
            return actions
        running, kept = [self._running[copy] for copy in current.playing.tolist()], self._actions
        has_twins = len(set(running)) < len(running)
        if not (has_twins or any(checksum in kept for checksum in running)):
            return actions
        firsts: dict[int, np.ndarray] = {}
        rows = zip(running, actions, strict=True)
        wanted = np.array([firsts.setdefault(checksum, kept.get(checksum, own)) for checksum, own in rows])
        if has_twins and len(kept) < _MOST_ACTIONS_KEPT:  # for later rounds, which may have fewer copies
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
    """Finds episodes that replay the same data, by irregular rewards that rise and fall together."""

    def __init__(self) -> None:
        self._by_directions: list[tuple[np.ndarray, int]] = []
        self._by_stretch: dict[bytes, int] = {}
        self._found: set[int] = set()
        self._episodes, self._has_matched = 0, False

    def begin(self, copies: int) -> None:
        self._steps, self._copies = 0, copies
        self._table = np.empty((copies, 0, 0))  # by copy and step: the reward, and then the observation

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
        """Labels the copy's episode with the checksum of the first episode that had the same data.

        Returns None if nothing in the episode rises and falls as recorded data does.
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
    """An observation must change direction more often than a reward, since a walk in a maze does so too."""
    fewest = max(_FEWEST_TURNS, len(rewards) / 10)
    return _turns(rewards) >= _FEWEST_TURNS or any(
        _turns(entry) >= fewest and len(np.unique(entry)) > _FEWEST_TURNS for entry in observations.T
    )


def _is_irregular(directions: np.ndarray) -> bool:
    """False for flat, smooth or periodic rewards, which a simulator may give in every episode."""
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


def with_in_sample(evaluation: Evaluation, parameters: TuningParameters) -> Evaluation:
    """Marks an evaluation whose episodes seem to be the very ones that the policy trained on."""
    env, run_dir = parameters.env, parameters.run_dir
    in_sample = (
        _repeats(evaluation)
        and evaluation.step > 0
        and not (evaluation.scenarios or evaluation.opponent or parameters.dataset)
        and not is_bundled(env)  # a bundled simulator replays no data
        and _evaluates_as_it_trains(env)
    )
    if in_sample and parameters.evaluate and run_dir and (preset := RunFolder(run_dir).preset).is_file():
        # `evaluate --set env.kwargs...` may have named other data.
        trained, played = read_document(preset).value("env") or {}, env.model_dump()
        in_sample = all(
            to_yaml({key: trained.get(key)}) == to_yaml({key: played.get(key)})
            for key in _KEYS_THAT_CHOOSE_DATA
        )
    return dataclasses.replace(evaluation, in_sample=in_sample)


def _repeats(evaluation: Evaluation) -> bool:
    """Whether the environment seems to replay one series, or only a few."""
    if evaluation.cut_episodes or 2 * evaluation.replayed_episodes < max(evaluation.episodes, 1):
        return False
    return evaluation.distinct_episodes == 1 or (evaluation.mean_length or 0) >= SHORTEST_REPEAT


def _evaluates_as_it_trains(env: Any) -> bool:
    own = {key: value for key, value in env.evaluation_kwargs.items() if key != "render_mode"}
    if any(repr(value) != repr(env.kwargs.get(key)) for key, value in own.items()):
        return False
    return not (env.index_kwarg or _may_read_phase(env.type))  # either could tell a copy that it evaluates


def _may_read_phase(env_type: str) -> bool:
    """Whether the user's own `EnvironmentWrapper` could choose its data by `self.phase`."""
    classes = ENV_TYPES.find(env_type)[1].__mro__
    own = [
        each for each in classes if each.__module__.partition(".")[0] not in ("coachlite", "abc", "builtins")
    ]
    try:
        return any(".phase" in inspect.getsource(each) for each in own)
    except (OSError, TypeError):  # a notebook's class has no source
        return True
