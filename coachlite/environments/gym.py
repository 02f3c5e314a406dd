"""Environments with Gymnasium's interface, by id or by class."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from coachlite.config import imports
from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.environments.wrapper import EnvironmentWrapper, StepResult, wrong_step_result
from coachlite.errors import PresetError, suggest
from coachlite.system.state import StateSaver, register_saver

# Ids whose simulator is a package of its own, and what to install for it.
_INSTALL = {
    r"LunarLander|BipedalWalker|CarRacing": 'the box2d extra: pip install ".[box2d]" in coachlite\'s folder',
    r"ALE/|.*NoFrameskip": 'the atari extra: pip install "gymnasium[atari]", with `imports: [ale_py]`',
}


class GymSettings(EnvSettings):
    __doc__ = EnvSettings.__doc__
    level: str
    """A Gymnasium id, or `module:Name` for a class or function that makes the environment."""


class GymEnvironmentWrapper(EnvironmentWrapper):
    """Any Gymnasium environment: a registered id, or your own class as module:Name."""

    Settings = GymSettings

    def __init__(self, tuning_parameters: TuningParameters) -> None:
        super().__init__(tuning_parameters)
        self.env = self.make(tuning_parameters.env)
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space
        if self._state_holder():
            self.get_state, self.set_state = self._get_state, self._set_state

    def make(self, settings: EnvSettings) -> gymnasium.Env[Any, Any]:
        assert settings.level is not None
        source = find_level(settings.level)
        env = _make_registered(source, settings) if isinstance(source, EnvSpec) else source(**settings.kwargs)
        if not all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
            raise PresetError(f"{settings.level} must have observation_space, action_space, reset and step")
        reset_parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
        if not any(
            parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in reset_parameters
        ):
            raise PresetError(
                f"the reset of {settings.level} takes no seed, like the old Gym's. Define "
                "`reset(self, *, seed=None, options=None)`, which returns (observation, info), and a step "
                "that returns (observation, reward, terminated, truncated, info)."
            )
        return env

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, **options)

    def step(self, action: Any) -> StepResult:
        try:
            return self.env.step(action)  # type: ignore[return-value]
        except ValueError as error:
            if "expected 5, got 4" in str(error):  # one of Gymnasium's wrappers met the result first
                raise wrong_step_result((None,) * 4) from None
            raise

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def set_attribute(self, name: str, value: Any) -> None:
        holder = next((layer for layer in reversed(list(self._layers())) if hasattr(layer, name)), None)
        if holder is None:
            raise AttributeError(f"{self.tuning_parameters.env.level} has no attribute {name!r}")
        setattr(holder, name, value)

    def _layers(self) -> Iterator[Any]:
        """From the outermost wrapper to the simulator."""
        layer: Any = self.env
        while isinstance(layer, gymnasium.Wrapper):
            yield layer
            layer = layer.env
        yield layer

    def _state_holder(self) -> Any:
        """The layer with `get_state` and `set_state`, unless a wrapper around it may hold state too."""
        for layer in self._layers():
            if hasattr(layer, "get_state") and hasattr(layer, "set_state"):
                return layer
            if type(layer) not in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
                break
        return None

    def _get_state(self) -> dict[str, Any]:
        generator: Any = getattr(self.env, "np_random", None)
        return {
            "simulator": self._state_holder().get_state(),
            "random": generator.bit_generator.state if hasattr(generator, "bit_generator") else None,
            "elapsed": [layer._elapsed_steps for layer in self._layers() if isinstance(layer, TimeLimit)],
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._state_holder().set_state(state["simulator"])
        if state["random"]:
            self.env.np_random.bit_generator.state = state["random"]
        limits = [layer for layer in self._layers() if isinstance(layer, TimeLimit)]
        for limit, elapsed in zip(limits, state["elapsed"], strict=True):
            limit._elapsed_steps = elapsed

    def _ask(self, method: str) -> Any:
        return next((getattr(layer, method)() for layer in self._layers() if hasattr(layer, method)), None)

    @cached_property
    def has_time_limit(self) -> bool:
        return super().has_time_limit or any(isinstance(layer, TimeLimit) for layer in self._layers())

    @cached_property
    def actions_description(self) -> dict[int, str]:
        return dict(enumerate(self._ask("get_action_meanings") or ())) or super().actions_description

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        return self._ask("get_keys_to_action") or super().key_to_action


def find_level(level: str) -> Any:
    """A registered id's spec, or the attribute that `module:Name` stands for."""
    module_name, colon, name = level.rpartition(":")
    if colon:
        if module_name not in sys.modules:
            imports.import_entry(module_name)
        module = sys.modules[module_name]
        if callable(getattr(module, name, None)):
            return getattr(module, name)
        if not _current_id(name):
            raise PresetError(
                f"{module_name} has no {name!r}{suggest(name, [*dir(module), *gymnasium.registry])}"
            )
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    current = _current_id(name)
    if current and not re.search(r"-v\d+$", name):
        return gymnasium.registry[current]
    if current:
        raise PresetError(f"{name} is not available; the current version is {current}")
    if remedy := _remedy(name):
        raise PresetError(f"{name} needs {remedy}")
    raise PresetError(f"Gymnasium knows no environment {name!r}{suggest(name, gymnasium.registry)}")


def _current_id(env_id: str) -> str | None:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    current = get_env_id(namespace, name, find_highest_version(namespace, name))
    return current if current in gymnasium.registry else None


def _remedy(env_id: str) -> str | None:
    return next((remedy for pattern, remedy in _INSTALL.items() if re.match(pattern, env_id)), None)


def _make_registered(spec: EnvSpec, settings: EnvSettings) -> gymnasium.Env[Any, Any]:
    # The checker warns of harmless things, such as float64, and the spaces are checked at every step anyway.
    options: dict[str, Any] = {"disable_env_checker": True}
    if settings.max_episode_steps:
        options["max_episode_steps"] = -1  # the base class keeps the preset's limit
    try:
        return gymnasium.make(spec, **options | settings.kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        remedy = _remedy(spec.id)
        raise PresetError(f"{spec.id} needs {remedy}" if remedy else str(error)) from None


class GymRegistrySaver(StateSaver):
    def collect_state(self) -> dict[str, EnvSpec]:
        return dict(gymnasium.registry)

    def restore_state(self, state: dict[str, EnvSpec]) -> None:
        gymnasium.registry.update(state)


register_saver("Gymnasium's registry", GymRegistrySaver())
