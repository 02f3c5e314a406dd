"""Trying an environment before training: reading its spaces, random play, and `coachlite check`."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from coachlite.config.document import Problem
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.runner import Outcome, Runner, require_fit
from coachlite.environments.spaces.checks import ObservationCheck, require_no_dates, require_observation
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.game import Game
from coachlite.environments.spaces.masks import KEY, holds_mask
from coachlite.environments.spaces.observations import part_name, part_of
from coachlite.environments.spaces.reader import warn_of_choices_beyond_the_set
from coachlite.environments.strictness import refuse_running_statistics
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.time_step import EpisodesCut
from coachlite.environments.vector.workers import open_copies
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.environments.wrappers.filtered import FilteredEnvironment
from coachlite.environments.wrappers.minigrid import MISSION_NOTICE
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.seeds import ModuleGenerators, derive_seed, globals_kept, globals_seeded, stream
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)

# Random actions are drawn in batches, since drawing a single one can take longer than an environment step.
_ACTIONS_AT_ONCE = 256
_STEPS_AFTER_END = 32  # enough steps for `AutoresetCheck` to notice a copy that is never reset

DRY_RUN_STEPS, DRY_RUN_SECONDS = 300, 3  # the dry run stops at whichever limit comes first
# Limits for `_play_batch`. They allow enough episodes for `AutoresetCheck` to notice faulty resets.
_BATCH_STEPS, _BATCH_COPIES, _BATCH_EPISODES = 5000, 16, 100
# An observation entry is too coarse in float32 if its largest change is less than this many times the gap
# between adjacent float32 values.
_FEWEST_FLOAT32_STEPS = 8
_FLOAT64_NOISE = 1e-13  # a relative change below this is treated as rounding error in a constant
# If an observation entry is already float32 and barely changes, warn only if its magnitude exceeds this. A
# smaller entry is probably a constant, such as a sum of probabilities.
_LARGE_VALUE = 1000


@watched
def try_environment(factory: EnvFactory) -> tuple[Spaces | Game | None, list[Problem]]:
    """Makes one copy of the environment. Returns its spaces (None on failure) and the problems found."""
    phase, seed = RunPhase.TEST if factory.evaluates else RunPhase.TRAIN, derive_seed(factory.seed, "spaces")
    key = "level" if factory.settings.level else "type"
    try:
        with globals_seeded(seed), contextlib.closing(factory.create(0, phase)) as env:
            spaces = read_spaces(env, seed, grows=factory.evaluates)
    except PresetError as error:
        message = str(error)
        key = "action_selects" if message.startswith("env.action_selects") else key
    except UserCodeError as error:
        message = f"at the first reset, {error}"
    except (Exception, SystemExit) as error:
        key = "kwargs" if isinstance(error, TypeError) and factory.settings.kwargs else "level"
        message = _not_made(error)
    else:
        has_own_evaluation = factory.settings.evaluation_kwargs and not factory.evaluates
        return spaces, _evaluation_problems(factory, spaces, seed) if has_own_evaluation else []
    return None, [Problem(("env", key), message)]


def _evaluation_problems(factory: EnvFactory, spaces: Spaces, seed: int) -> list[Problem]:
    """Makes the environment with `evaluation_kwargs`, so that its problems are reported before training."""
    try:
        with globals_seeded(seed), contextlib.closing(factory.create(0, RunPhase.TEST)) as env:
            require_fit(spaces, env, "the evaluation's environment")
    except Exception as error:
        message = str(error) if isinstance(error, PresetError) else _not_made(error)
        return [Problem(("env", "evaluation_kwargs"), message)]
    return []


def _not_made(error: BaseException) -> str:
    reason = one_line(error).partition(" was raised from the environment creator")[0]
    return f"making the environment failed with {reason}"


def read_spaces(env: EnvironmentWrapper, seed: int, *, grows: bool = False) -> Spaces:
    """Returns the environment's `Spaces`, or its `Game` if it has several agents.

    This resets the environment, since only a reset reveals its action masks and measurements.
    """
    if env._game:
        return env._read_game(seed)  # type: ignore[attr-defined]
    declared = env._declared_spaces()
    observations, actions = declared.observations, declared.actions
    observation, info = env.reset(seed=seed)
    refuse_running_statistics(env, strict=env.env_settings.strict)  # `reset` may have added wrappers
    require_observation(observation)
    encoded = observations.replace(grows=grows).encode(observation)
    if env.env_settings.strict:
        require_no_dates(observations, observation)
    warn_of_choices_beyond_the_set(declared, encoded, info.get(KEY))
    if env.env_settings.check_spaces:
        ObservationCheck(observations)(observation)
    source = env._mask_source()
    masked = bool(actions.discrete) and (bool(source) or info.get(KEY) is not None)
    is_observed = (
        source == "observation" and any(map(holds_mask, observations.parts)) and not actions.has_parts
    )
    unfiltered = None
    if isinstance(env, FilteredEnvironment):
        if env.hides_mission:
            log.warning(MISSION_NOTICE)
        if env.env_settings.filters.changes_observations:
            unfiltered = encodings_of(env.unfiltered_space, env.action_space, env.env_settings)[0].parts
    return Spaces(observations, actions, masked, int(np.size(env.measurements)), unfiltered, is_observed)


class CopyId(NamedTuple):
    number: int = 0  # the index of the environment copy; training and evaluation each count from 0
    phase: RunPhase = RunPhase.TRAIN


FIRST_COPY = CopyId()


class Probe:
    """One copy of the environment for random play, with no window, video or restarts.

    If the environment fails, `UserCodeError` is raised.
    """

    outcome: Outcome  # the result of the latest reset or step

    def __init__(
        self, factory: EnvFactory, seed: int, which: CopyId = FIRST_COPY, *, in_worker: bool = False
    ) -> None:
        factory = factory.unwatched().with_settings(max_restarts=0)
        self._number, self._actions = which.number, factory.spaces.actions
        self._copies = open_copies(factory, [which.number], which.phase, workers=int(in_worker))
        self.runner = None  # stays None if the copy is in a worker
        if isinstance(self._copies, LocalCopies):
            self.runner = self._copies.runners[which.number]
            self.runner.name = "The environment"
        else:
            self._copies.limits_called_steps = True
            try:
                # Wait until the worker has created its environment. Any call would do; the result is unused.
                self._call("has_time_limit")
            except BaseException:
                self.close()
                raise
        self.is_over = True  # while True, the next call must be a reset
        self.seed_actions(seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def close(self) -> None:
        self._copies.close()

    def seed_actions(self, seed: int) -> None:
        self._rng = stream(seed, "actions")
        self._drawn: list[Any] = []

    def random_action(self) -> Any:
        if (mask := self.outcome.action_mask) is not None:
            return self._actions.random(self._rng, 1, mask[None])[0]
        self._drawn = self._drawn or list(self._actions.random(self._rng, _ACTIONS_AT_ONCE, None))
        return self._drawn.pop()

    def reset(self, seed: int) -> Outcome:
        return self._advance("reset", seed)

    def step(self, action: Any = None) -> Outcome:
        """Steps with the given encoded action, or with a random action if none is given."""
        return self._advance("step", self.random_action() if action is None else action)

    def skip(self, seed: int, steps: int) -> int:
        """Plays up to `steps` random steps, faster than `step` would, and returns how many it played."""
        taken, _, self.outcome = self._call("play_at_random", seed, steps, self.outcome.action_mask)
        self.is_over = self.outcome.terminated or self.outcome.truncated
        return taken

    def _advance(self, method: str, argument: Any) -> Outcome:
        self.is_over = True  # stays True if the call raises
        self.outcome = outcome = self._call(method, argument)
        self.is_over = outcome.terminated or outcome.truncated
        return outcome

    def _call(self, method: str, *arguments: Any) -> Any:
        if self.runner:
            return self.runner.call(method, *arguments)
        return self._copies.call(method, {self._number: arguments})[0]


class BatchProbe:
    """Like `Probe`, but for a batched environment, and with only `reset` and `skip`.

    It also checks that the environment resets its copies correctly when their episodes end.
    """

    def __init__(self, factory: EnvFactory) -> None:
        self._vector = GymVector(factory.with_settings(max_restarts=0), 1)
        self.close, self.is_over = self._vector.close, True

    def reset(self, seed: int) -> None:
        self._vector.reset(seed)
        self.is_over = False

    def skip(self, seed: int, steps: int) -> int:
        """Plays up to `steps` random steps of the first copy's episode, and returns how many it played."""
        rng = stream(seed, "actions")
        for taken in range(1, steps + 1):
            if 0 in self._vector.random_step(rng).ended:
                self.is_over = True
                for _ in range(_STEPS_AFTER_END):
                    self._vector.random_step(rng)
                return taken
        return steps


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Hides warnings in the block, and then restores the global and module-level random generators."""
    with globals_kept(), ModuleGenerators().kept(), warnings.catch_warnings(action="ignore"):
        yield


def dry_run(parameters: TuningParameters) -> None:
    """Plays a few random steps. Raises `PresetError` for faults that stop training, and warns of others."""
    # An environment with `resume: restart` may be real hardware, which must not get random actions.
    if parameters.env is None or parameters.env.resume == "restart":
        return
    factory, seed = EnvFactory.of(parameters), derive_seed(parameters.seed, "dry run")
    record = _ObservationLog(factory.spaces.fixed_parts)
    try:
        with globals_seeded(seed), Probe(factory, seed) as probe:
            assert probe.runner
            probe.runner.observers.append(record)
            deadline = time.monotonic() + DRY_RUN_SECONDS
            while record.steps < DRY_RUN_STEPS and not (record.steps and time.monotonic() > deadline):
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
    """Plays several episodes in a batched environment, to check how it resets its copies."""
    with contextlib.closing(GymVector(factory, min(factory.settings.num_envs, _BATCH_COPIES))) as vector:
        rng, deadline, episodes = stream(seed, "actions"), time.monotonic() + DRY_RUN_SECONDS, 0
        for step in range(_BATCH_STEPS):
            try:
                episodes += len(vector.random_step(rng).ended)
            except EpisodesCut:  # a failure that `env.max_restarts` permits
                return
            except UserCodeError as error:
                raise PresetError(f"After {step:,} steps of random play in all copies: {error}") from error
            if episodes >= _BATCH_EPISODES or time.monotonic() > deadline:
                return


class _ObservationLog:
    """An observer that records the raw observations of the dry run, and warns of their faults."""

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
            if len(lost := _lost_in_float32(values, np.array(self._follows_step), is_cast)):
                yield (
                    f"Entry {lost[0]} of {name} is near {values[0, lost[0]]:.3g}, and changes too little "
                    "for float32, in which the agent sees it. Subtract a fixed offset in the environment, "
                    "such as the time at which the episode began."
                    + (f" The same holds for {len(lost) - 1} more entries." if len(lost) > 1 else "")
                )


def _lost_in_float32(values: np.ndarray, follows_step: np.ndarray, is_cast: bool) -> np.ndarray:
    """Returns the indices of the observation entries whose changes are too small for float32.

    `values` has one observation in each row. For an entry that is constant within episodes, the change
    between episodes is used.
    """
    within = np.abs(np.diff(values, axis=0))[follows_step[1:]].max(0)
    change, size = np.where(within > 0, within, np.ptp(values, axis=0)), np.abs(values).max(0)
    is_rounded = size > _LARGE_VALUE if is_cast else (values.astype(np.float32) != values).any(0)
    is_small = change < _FEWEST_FLOAT32_STEPS * np.spacing(size.astype(np.float32))
    return np.flatnonzero(is_rounded & is_small & (change > _FLOAT64_NOISE * size))
