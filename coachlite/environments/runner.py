"""Steps one environment for an agent: decodes the actions, and encodes and checks the results."""

import contextlib
import copy
import math
import traceback
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from coachlite.config.objects import as_arguments
from coachlite.environments.goals import Goals
from coachlite.environments.kpis import Kpis
from coachlite.environments.layers import offers_state
from coachlite.environments.spaces.checks import require_finite, require_observation
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.reader import Reader
from coachlite.environments.wrapper import LIFE_LOST, EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError, RunError, UserCodeError
from coachlite.runs.archive import UnsavableError, savable_copy
from coachlite.system.seeds import get_global_random, seed_globals, set_global_random
from coachlite.system.watchdog import watched


class Outcome(NamedTuple):
    """The result of a reset or a step, encoded and checked."""

    observation: np.ndarray
    action_mask: np.ndarray | None
    measurements: np.ndarray | None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, float] | None = None  # the values to log, given only at an episode's last step
    life_lost: bool = False  # the learner treats this as an episode's end, but the game continues


class Observer(Protocol):
    """Watches a runner's steps, to show a window or to record a video or a dataset."""

    def see(self, runner: "Runner", action: Any, outcome: Outcome) -> None:
        """Receives each step with its decoded action, and each reset with `action=None`."""


class Runner:
    def __init__(self, env: EnvironmentWrapper, spaces: Spaces, name: str, *, trains: bool = False) -> None:
        require_fit(spaces, env, name.lower())
        self._prepare(env, spaces)
        self.env = env
        self.spaces = spaces
        self.name = name
        self._trains = trains
        self.observers: list[Observer] = []
        self.episode_number: int | None = None
        self._reset_arguments: dict[str, Any] = {}
        self._info_keys = ("is_success", *env.env_settings.info_keys)
        rules = env.env_settings.kpis
        self._kpis = Kpis(rules, trains=trains) if rules else None

    def _prepare(self, env: EnvironmentWrapper, spaces: Spaces) -> None:
        if env.env_settings.check_spaces:
            declared = env._declared_spaces().observations
            reader = Reader(spaces, declared=declared, action_space=env._current_action_space)
        else:
            reader = Reader(spaces)
        self._reader, self._read, self._has_measurements = reader, reader.read, bool(spaces.measurements_size)

    @watched
    def call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except (Exception, SystemExit) as error:
            raise_as_users(self.name, error)

    def reset(self, seed: int, episode_number: int | None = None) -> Outcome:
        """Begins an episode.

        `episode_number` is None outside training, and while a resumed run replays its saved actions.
        """
        self.episode_number = episode_number
        if self._kpis:
            self._kpis.begin()
        observation, info = self.env.reset(seed=seed, **self._reset_arguments)
        self._reset_arguments = {}
        if not self._trains and self.env._mask_source():
            self._reader.expect_masks()
        encoded, mask = self._read(require_observation(observation), info, False)
        measurements = self._measurements() if self._has_measurements else None
        return self._notify_observers(None, Outcome(encoded, mask, measurements))

    def step(self, action: np.ndarray) -> Outcome:
        return self.take(self.spaces.actions.decode(action))

    @watched
    def take(self, action: Any) -> Outcome:
        """Takes a step with an action that is already in the environment's form."""
        taken = copy.deepcopy(action) if self.observers else action  # `step` may modify the action in place
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not abs(reward) < 3e38:  # also true for NaN
            raise UserCodeError(f"the reward is {reward}")
        over = terminated or truncated
        if observation is None:
            require_observation(observation)
        encoded, mask = self._read(observation, info, over)
        measurements = self._measurements() if self._has_measurements else None
        logged = logged_numbers(info, self._info_keys) if over else None
        if self._kpis:
            self._kpis.add(info)
            logged = None if logged is None else logged | self._kpis.logged()
        fields = encoded, mask, measurements, reward, terminated, truncated, logged, bool(info.get(LIFE_LOST))
        outcome = tuple.__new__(Outcome, fields)  # three times as fast as `Outcome(*fields)`
        return self._notify_observers(taken, outcome) if self.observers else outcome

    def play_at_random(self, seed: int, steps: int, mask: np.ndarray | None) -> tuple[int, float, Outcome]:
        """Takes up to `steps` random steps, and returns their count, total reward and last outcome.

        `mask` is the action mask for the first step.
        """
        rng, actions, total = np.random.default_rng(seed), self.spaces.actions, 0.0
        drawn = iter(actions.decode_each(actions.random(rng, steps, None))) if mask is None else None
        for taken in range(1, steps + 1):  # noqa: B007
            outcome = self.take(next(drawn)) if drawn else self.step(actions.random(rng, 1, mask[None])[0])  # type: ignore[index]
            total, mask = total + outcome.reward, outcome.action_mask
            if outcome.terminated or outcome.truncated:
                break
        return taken, total, outcome

    def _notify_observers(self, action: Any, outcome: Outcome) -> Outcome:
        for observer in self.observers:
            observer.see(self, action, outcome)
        return outcome

    def _measurements(self) -> np.ndarray:
        return require_finite("measurements", np.array(self.env.measurements, np.float32).ravel())

    def set_options(self, options: dict[str, Any]) -> None:
        """Sets the options of the next reset. They are copied, since `reset` may change them."""
        self._reset_arguments = {"options": as_arguments(options)}

    def raw_observation(self) -> Any:
        """Returns the latest observation as it was after `env.wrappers` and before `env.filters`."""
        return self.env._unfiltered_observation()

    def latest_kpis(self) -> list[float]:
        """Returns each KPI's value at the last step, or NaN if it had none."""
        return self._kpis.latest[:, 0].tolist() if self._kpis else []

    def kpis_so_far(self) -> dict[str, float]:
        return self._kpis.logged() if self._kpis else {}

    def has_time_limit(self) -> bool:
        return self.env.has_time_limit

    def set_attribute(self, name: str, value: Any) -> None:
        if name == "phase":
            self.env.phase = RunPhase(value)
        else:
            # Copy the value, since the environment may modify it, and a resumed run must set the original
            # again.
            self.env.set_attribute(name, copy.deepcopy(value))

    def offers_state(self) -> bool:
        return offers_state(self.env) and not self.unsaved_wrapper()

    def unsaved_wrapper(self) -> str | None:
        return self.env._unsaved_wrapper()

    def get_state(self) -> dict[str, Any] | None:
        """Returns the state to resume from, or None if the environment cannot save its state."""
        env: Any = self.env
        if not self.offers_state():
            return None
        state = {
            "own": savable_copy(env.get_state(), "get_state()"),
            "steps_taken": env.episode_steps_taken,
            "measurements": np.array(env.measurements),
        }
        if self._kpis:
            state["kpis"] = self._kpis.get_state()
        with contextlib.suppress(UnsavableError):
            state["observation"] = savable_copy(env.observation, "observation")
        return state

    def set_state(self, state: dict[str, Any]) -> bool:
        env: Any = self.env
        if not self.offers_state():
            return False
        env.episode_steps_taken, env.measurements = state["steps_taken"], state["measurements"]
        env.observation = state.get("observation", env.observation)
        if self._kpis:
            self._kpis.set_state(state.get("kpis"))
        env.set_state(state["own"])
        return True

    get_global_random = staticmethod(get_global_random)
    set_global_random = staticmethod(set_global_random)
    seed_globals = staticmethod(seed_globals)

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._goals.judge(achieved, desired)

    @cached_property
    def _goals(self) -> Goals:
        return Goals(self.env, self.spaces.observations)


def require_fit(spaces: Any, env: EnvironmentWrapper, name: str) -> None:
    """Raises `PresetError` unless the environment has the run's `Spaces` or `Game`."""
    spaces.require_same(env._declared_spaces(), name)


def logged_numbers(info: dict[str, Any], keys: tuple[str, ...]) -> dict[str, float]:
    return {key: _number(key, info[key]) for key in keys if key in info}


def _number(key: str, value: Any) -> float:
    try:
        return math.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise UserCodeError(f"info[{key!r}] is {value!r:.60}, but only a number can be logged") from None


def raise_as_users(source: str, error: BaseException) -> NoReturn:
    """Re-raises an environment's exception as an error that a worker process can send to the trainer."""
    if isinstance(error, PresetError):
        raise error
    if isinstance(error, RunError | UnsavableError):
        raise UserCodeError(f"{source}: {error}") from None
    raise failure(source, error) from error


@contextlib.contextmanager
def blamed_on(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise_as_users(source, error)


def failure(source: str, error: BaseException) -> UserCodeError:
    """Returns an error whose message has the traceback, starting at the first frame of the user's code."""
    frames, ours = error.__traceback__, ("coachlite.", "gymnasium.", "contextlib")
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(ours):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return UserCodeError(f"{source} failed:\n{trace}")
