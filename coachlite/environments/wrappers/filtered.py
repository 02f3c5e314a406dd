"""Applying the preset's wrappers and filters to an environment of any type."""

import contextlib
import itertools
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from coachlite.config import imports
from coachlite.config.env import EnvSettings, WrapperSettings
from coachlite.config.objects import as_arguments
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.layers import layers_of, offers_state
from coachlite.environments.spaces.masks import METHOD, given_mask
from coachlite.environments.strictness import refuse_running_statistics
from coachlite.environments.wrapper import LIFE_LOST, EnvironmentWrapper, RunPhase, StepResult, require_spaces
from coachlite.environments.wrappers.filters import Env, steps_before_the_network, with_filters
from coachlite.environments.wrappers.minigrid import has_mission, without_mission
from coachlite.errors import PresetError, one_line


def filtered(simulator: EnvironmentWrapper) -> EnvironmentWrapper:
    """Wraps the simulator in the preset's wrappers and filters, if there are any, and returns the result.

    Closes the simulator on failure.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(simulator.close)
        env = FilteredEnvironment(simulator) if _needs_filtering(simulator) else simulator
        refuse_running_statistics(env, strict=simulator.env_settings.strict)
        on_failure.pop_all()
    return env


def _needs_filtering(simulator: EnvironmentWrapper) -> bool:
    settings = simulator.env_settings
    if settings.batched or simulator._applies_wrappers:  # these types apply `env.wrappers` themselves
        return False
    is_asked_for = steps_before_the_network(settings) or settings.filters.terminal_on_life_loss
    return bool(is_asked_for or has_mission(getattr(simulator, "observation_space", None)))


class FilteredEnvironment(GymEnvironmentWrapper):
    """Applies `env.wrappers` and `env.filters`, and forwards unknown attributes to the simulator."""

    _skips_frames = True

    def __init__(self, simulator: EnvironmentWrapper) -> None:
        self.simulator = simulator
        simulator._is_behind_filters = True
        super().__init__(simulator.tuning_parameters)
        if self.action_space == simulator.action_space:
            for name in ("actions_description", "key_to_action", "default_action"):
                setattr(self, name, getattr(simulator, name))

    def make(self, settings: EnvSettings) -> Env:
        env: Env = _AsGymnasium(self.simulator)
        self._simulator_actions = env.action_space
        for wrapper in settings.wrappers:
            env = _wrapped(env, wrapper)
        self.hides_mission = has_mission(env.observation_space)
        if self.hides_mission:
            env = without_mission(env)
        self.unfiltered_space = env.observation_space
        if settings.filters.changes_observations:
            # A lambda, because Gymnasium deep-copies its arguments, and a bound method would copy `self`.
            env = TransformObservation(env, lambda seen: self._note_unfiltered(seen), env.observation_space)
        env = with_filters(env, settings.filters, check_spaces=settings.check_spaces)
        return _MarkLostLives(env) if settings.filters.terminal_on_life_loss else env

    def _note_unfiltered(self, observation: Any) -> Any:
        self._unfiltered = observation
        return observation

    def _unfiltered_observation(self) -> Any:
        return vars(self).get("_unfiltered", self.observation)

    def __getattr__(self, name: str) -> Any:
        # Do not forward `get_state` and `set_state`, since the simulator's state leaves out the wrappers'.
        if name in ("simulator", "get_state", "set_state"):
            raise AttributeError(name)
        return getattr(self.simulator, name)

    @property
    def phase(self) -> RunPhase:
        return self.simulator.phase

    @phase.setter
    def phase(self, phase: RunPhase) -> None:
        self.simulator.phase = phase

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, **options)
        self.measurements = self.simulator.measurements
        return result

    def step(self, action: Any) -> StepResult:
        result = super().step(action)
        self.measurements = self.simulator.measurements
        return result

    def set_attribute(self, name: str, value: Any) -> None:
        try:
            self.simulator.set_attribute(name, value)
        except AttributeError:
            super().set_attribute(name, value)

    def _find_attribute(self, name: str) -> Any:
        for layer in layers_of(self.env):
            if isinstance(layer, _AsGymnasium):
                break
            if hasattr(layer, name):
                return getattr(layer, name)
        if name == METHOD and self._hides_mask():
            return lambda: given_mask(self.simulator.observation)
        return self.simulator._find_attribute(name)

    def _hides_mask(self) -> bool:
        """Returns whether a wrapper such as `FlattenObservation` removes the mask from the observation."""
        is_lost = self.simulator._mask_source() == "observation" and given_mask(self.observation) is None
        return is_lost and self.env_settings.indirect_masks

    def _current_action_space(self) -> Any:
        space = self.env.action_space
        return self.simulator._current_action_space() if space is self._simulator_actions else space

    def _stacked_frames(self) -> int:
        return self.env_settings.filters.frame_stack

    @cached_property
    def has_time_limit(self) -> bool:
        return self.simulator.has_time_limit or super().has_time_limit

    def _is_saved(self, layer: Any) -> bool:
        return type(layer) in (FrameStackObservation, _MarkLostLives) or super()._is_saved(layer)

    def _unsaved_wrapper(self) -> str | None:
        own = itertools.takewhile(lambda layer: not isinstance(layer, _AsGymnasium), layers_of(self.env))
        if any(map(offers_state, own)):
            return super()._unsaved_wrapper()
        outer = super()._unsaved_wrapper() if offers_state(self.simulator) else None
        return outer or self.simulator._unsaved_wrapper()

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {
            "stacks": [list(stack.obs_queue) for stack in self._wrappers_of(FrameStackObservation)],
            "lives": [marker.lives for marker in self._wrappers_of(_MarkLostLives)],
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        for stack, frames in zip(self._wrappers_of(FrameStackObservation), state["stacks"], strict=True):
            stack.obs_queue.extend(frames)
        for marker, lives in zip(self._wrappers_of(_MarkLostLives), state["lives"], strict=True):
            marker.lives = lives


def _wrapped(env: Env, wrapper: WrapperSettings) -> Env:
    wrap = imports.resolve(wrapper.type)
    # Gymnasium's wrappers want shapes as tuples, which YAML cannot write.
    wants_tuples = getattr(wrap, "__module__", "").startswith("gymnasium.")
    kwargs = {
        key: tuple(value) if wants_tuples and isinstance(value, list) else value
        for key, value in as_arguments(wrapper.kwargs).items()
    }
    try:
        wrapped = wrap(env, **kwargs)
    except Exception as error:
        raise PresetError(f"the wrapper {wrapper} failed with {one_line(error)}") from error
    if not isinstance(wrapped, gymnasium.Env):
        raise PresetError(f"the wrapper {wrapper} must give a Gymnasium environment, not {wrapped!r:.60}")
    return wrapped


class _AsGymnasium(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Presents an `EnvironmentWrapper` as a Gymnasium environment, so that Gymnasium wrappers can wrap it."""

    def __init__(self, simulator: Any) -> None:
        require_spaces(simulator)
        beneath = getattr(simulator, "env", None)
        super().__init__(beneath if isinstance(beneath, gymnasium.Env) else _Unwrapped(simulator))
        self.simulator = simulator
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space
        if offers_state(simulator):
            self.get_state, self.set_state = self._get_state, self._set_state

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(self.env, _Unwrapped):
            self.env.reset(seed=seed)  # seeds `np_random`, from which wrappers draw
        return self.simulator.reset(seed=seed, **({"options": options} if options else {}))

    def step(self, action: Any) -> StepResult:
        return self.simulator.step(action)

    def close(self) -> None:
        self.simulator.close()

    def _get_state(self) -> dict[str, Any]:
        simulator = self.simulator
        return {
            "own": simulator.get_state(),
            "steps_taken": simulator.episode_steps_taken,
            "measurements": np.array(simulator.measurements),
            "observation": simulator.observation,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        simulator = self.simulator
        simulator.episode_steps_taken, simulator.measurements = state["steps_taken"], state["measurements"]
        simulator.observation = state["observation"]
        simulator.set_state(state["own"])


class _Unwrapped(gymnasium.Env[Any, Any]):
    """Serves as `env.unwrapped` for a simulator that is not a Gymnasium environment."""

    def __init__(self, simulator: Any) -> None:
        self._source = simulator.env if isinstance(simulator, GymEnvironmentWrapper) else simulator
        self.render_mode = getattr(self._source, "render_mode", None)
        self.metadata = getattr(self._source, "metadata", self.metadata)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)

    def render(self) -> Any:
        return self._source.render() if hasattr(self._source, "render") else super().render()


class _MarkLostLives(gymnasium.Wrapper[Any, Any, Any, Any]):
    lives = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if "lives" not in info:
            raise PresetError("filters.terminal_on_life_loss needs info['lives'], from reset and from step")
        self.lives = int(info["lives"])
        return observation, info

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        before, self.lives = self.lives, int(info.get("lives", self.lives))
        # The last life is not marked, since the game then terminates by itself, sometimes a few steps later.
        return *result, info | {LIFE_LOST: 0 < self.lives < before}
