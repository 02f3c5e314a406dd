"""Finding things out about an environment at loading: its spaces, and what random play shows."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from coachlite.config.document import Problem
from coachlite.environments.factory import EnvFactory
from coachlite.environments.runner import Outcome, declared_spaces, require_fit
from coachlite.environments.spaces.checks import ObservationCheck, require_no_dates, require_observation
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.game import Game
from coachlite.environments.spaces.masks import KEY, holds_mask
from coachlite.environments.spaces.reader import warn_of_choices_beyond_the_set
from coachlite.environments.strictness import refuse_running_statistics
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.workers import open_copies
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.environments.wrappers.filtered import FilteredEnvironment
from coachlite.environments.wrappers.minigrid import MISSION_NOTICE
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.seeds import ModuleGenerators, derive_seed, globals_kept, globals_seeded, stream
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)


_ACTIONS_AT_ONCE = 256  # drawing one action at a time can cost more than a step


@watched
def try_environment(factory: EnvFactory) -> tuple[Spaces | Game | None, list[Problem]]:
    """Makes one copy. Returns its spaces, or None if that fails, and the problems found."""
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
    """Makes evaluation's copy too, so that its faults show at loading and not at the first evaluation."""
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
    """Resets the environment, since only a reset shows masks and measurements. A game gives its `Game`."""
    if env._game:
        return env._read_game(seed)  # type: ignore[attr-defined]
    observations, actions = declared_spaces(env)
    observation, info = env.reset(seed=seed)
    refuse_running_statistics(env, strict=env.env_settings.strict)  # again, for wrappers that `reset` builds
    require_observation(observation)
    encoded = observations.replace(grows=grows).encode(observation)
    if env.env_settings.strict:
        require_no_dates(observations, observation)
    warn_of_choices_beyond_the_set(Spaces(observations, actions), encoded, info.get(KEY))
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
    number: int = 0  # among the copies of its phase
    phase: RunPhase = RunPhase.TRAIN


FIRST_COPY = CopyId()


class Probe:
    """A copy that is neither shown nor restarted. A failure of the environment raises `UserCodeError`."""

    outcome: Outcome  # of the latest reset or step

    def __init__(
        self, factory: EnvFactory, seed: int, which: CopyId = FIRST_COPY, *, in_worker: bool = False
    ) -> None:
        factory = factory.unwatched().with_settings(max_restarts=0)
        self._number, self._actions = which.number, factory.spaces.actions
        self._copies = open_copies(factory, [which.number], which.phase, workers=int(in_worker))
        self.runner = None  # only a copy in this process has one
        if isinstance(self._copies, LocalCopies):
            self.runner = self._copies.runners[which.number]
            self.runner.name = "The environment"
        else:
            try:
                self._call("has_time_limit")  # any call waits until the worker has made its copy
            except BaseException:
                self.close()
                raise
        self.is_over = True  # the next call must be a reset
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
        """Takes the encoded action, or else a random one."""
        return self._advance("step", self.random_action() if action is None else action)

    def skip(self, seed: int, steps: int) -> int:
        """Plays up to `steps` random steps in one call, which is faster. Returns how many it took."""
        taken, _, self.outcome = self._call("play_at_random", seed, steps, self.outcome.action_mask)
        self.is_over = self.outcome.terminated or self.outcome.truncated
        return taken

    def _advance(self, method: str, argument: Any) -> Outcome:
        self.is_over = True  # in case the call fails
        self.outcome = outcome = self._call(method, argument)
        self.is_over = outcome.terminated or outcome.truncated
        return outcome

    def _call(self, method: str, *arguments: Any) -> Any:
        if self.runner:
            return self.runner.call(method, *arguments)
        return self._copies.call(method, {self._number: arguments})[0]


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Hides warnings, and afterwards restores the random generators that all copies share."""
    with globals_kept(), ModuleGenerators().kept(), warnings.catch_warnings(action="ignore"):
        yield
