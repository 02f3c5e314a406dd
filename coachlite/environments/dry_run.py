"""A few random steps for `coachlite check`, so that an environment's faults show before training."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import Probe
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.spaces.observations import part_name, part_of
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.time_step import EpisodesCut
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded, stream

log = logging.getLogger(__name__)

STEPS, SECONDS = 300, 3  # the dry run ends at whichever comes first
_BATCH_STEPS, _BATCH_COPIES, _BATCH_EPISODES = 5000, 16, 100  # enough episodes for `AutoresetCheck`
_LEAST_LEVELS = 8  # an entry's largest change should span this many steps of float32's precision
_FLOAT64_NOISE = 1e-13  # a relative change this small is a constant's rounding error
# Below this, a value that comes as float32 and barely moves is taken for a constant, such as a sum of shares.
_FAR = 1000


def dry_run(parameters: TuningParameters) -> None:
    """Raises `PresetError` for what would stop training, and warns of what would only harm it."""
    if parameters.env is None or parameters.env.resume == "restart":  # `restart` may mean real hardware
        return
    factory, seed = EnvFactory.of(parameters), derive_seed(parameters.seed, "dry run")
    record = _Record(factory.spaces.fixed_parts)
    try:
        with globals_seeded(seed), Probe(factory, seed) as probe:
            assert probe.runner
            probe.runner.observers.append(record)
            deadline = time.monotonic() + SECONDS
            while record.steps < STEPS and not (record.steps and time.monotonic() > deadline):
                if probe.is_over:
                    probe.reset(derive_seed(seed, record.steps))
                probe.step()
    except UserCodeError as error:
        raise PresetError(f"After {record.steps:,} steps of random play: {error}") from error
    for warning in record.warnings(probe.runner.env.observation_space):
        log.warning(warning)
    if factory.settings.batched:
        with globals_seeded(seed):
            _play_batch(factory, seed)


def _play_batch(factory: EnvFactory, seed: int) -> None:
    """Plays several episodes in several copies, so that the environment resets them as in training."""
    with contextlib.closing(GymVector(factory, min(factory.settings.num_envs, _BATCH_COPIES))) as vector:
        rng, deadline, episodes = stream(seed, "actions"), time.monotonic() + SECONDS, 0
        for step in range(_BATCH_STEPS):
            try:
                actions = vector.spaces.actions.random(rng, vector.num_envs, vector.observe().action_mask)
                episodes += len(vector.step(actions).ended)
            except EpisodesCut:  # a failure that `env.max_restarts` permits
                return
            except UserCodeError as error:
                raise PresetError(f"After {step:,} steps of random play in all copies: {error}") from error
            if episodes >= _BATCH_EPISODES or time.monotonic() > deadline:
                return


class _Record:
    """An observer that keeps the observations' numbers as the environment gave them."""

    def __init__(self, parts: list[dict[str, Any]]) -> None:
        self.steps = 0
        self._parts = [(part, list[np.ndarray]()) for part in parts if part["kind"] == "numbers"]
        self._follows_step: list[bool] = []
        self._keys: set[Any] = set()

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        observation = runner.env.observation
        self.steps += action is not None
        self._follows_step.append(action is not None)
        self._keys.update(observation if isinstance(observation, Mapping) else ())
        for part, rows in self._parts:
            rows.append(part_of(observation, part).flatten())

    def warnings(self, space: Any) -> Iterator[str]:
        if isinstance(space, gymnasium.spaces.Dict) and (extra := self._keys - set(space.keys())):
            names = ", ".join(sorted(map(repr, extra)))
            yield f"The observation has keys that its space lacks, and the agent does not see them: {names}."
        for part, rows in self._parts:
            values, name = np.array(rows, np.float64), part_name(part)
            dtype = reduce(getitem, part["path"], space).dtype
            if dtype.kind != "f" and (values != np.rint(values)).any():
                yield (
                    f"{name} holds fractions, but its space says {dtype}. Training takes them as they are, "
                    "but filters and `collect` refuse them. Declare a Box of float32."
                )
            is_cast = rows[-1].dtype == np.float32
            if len(lost := _unresolved(values, np.array(self._follows_step), is_cast)):
                yield (
                    f"Entry {lost[0]} of {name} is near {values[0, lost[0]]:.3g}, and changes too little "
                    "for float32, in which the agent sees it. Subtract a fixed offset in the environment, "
                    "such as the time at which the episode began."
                    + (f" The same holds for {len(lost) - 1} more entries." if len(lost) > 1 else "")
                )


def _unresolved(values: np.ndarray, follows_step: np.ndarray, is_cast: bool) -> np.ndarray:
    """The columns whose changes float32 loses. One that no step changes is compared across episodes."""
    within = np.abs(np.diff(values, axis=0))[follows_step[1:]].max(0)
    change, size = np.where(within > 0, within, np.ptp(values, axis=0)), np.abs(values).max(0)
    is_rounded = size > _FAR if is_cast else (values.astype(np.float32) != values).any(0)
    is_small = change < _LEAST_LEVELS * np.spacing(size.astype(np.float32))
    return np.flatnonzero(is_rounded & is_small & (change > _FLOAT64_NOISE * size))
