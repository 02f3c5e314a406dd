"""Environments with Gymnasium's interface, by id or by class."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.config.settings import Level
from coachlite.environments.batched import FirstCopy, is_vector_class
from coachlite.environments.given import given_instance
from coachlite.environments.levels import find_level, is_game, simulator_of, wrong_type
from coachlite.environments.methods import accepts, offers_state
from coachlite.environments.spaces.observations import refuse_old_gym
from coachlite.environments.wrapper import EnvironmentWrapper, StepResult, wrong_step_result
from coachlite.errors import PresetError, install_advice
from coachlite.system.state import StateSaver, register_saver

# What these hold never reaches an agent, but for the time limit's count, which is saved.
_SAVED_WRAPPERS = (
    *(f"gymnasium.wrappers.{module}" for module in ("transform_", "rendering", "array_conversion")),
    *(
        f"gymnasium.wrappers.common.{name}"
        for name in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics")
    ),
    "stable_baselines3.common.monitor.Monitor",
    "sb3_contrib.common.wrappers.action_masker.ActionMasker",
)
_WRAPPER_ATTRIBUTES = {*vars(gymnasium.Wrapper(gymnasium.Env())), "_saved_kwargs"}


class GymSettings(EnvSettings):
    __doc__ = EnvSettings.__doc__
    level: Level
    """A Gymnasium id, or `module:Name` for a class or function that makes the environment."""


class GymEnvironmentWrapper(EnvironmentWrapper):
    """Any Gymnasium environment: a registered id, or your own class as module:Name."""

    Settings: ClassVar[type[EnvSettings]] = GymSettings

    def __init__(self, tuning_parameters: TuningParameters) -> None:
        super().__init__(tuning_parameters)
        self.env = self.make(tuning_parameters.env)
        for layer in list(self._layers())[1:]:
            # Gymnasium's wrappers always pass `options` on, and making an id adds such wrappers.
            if accepts(layer.reset, seed=None) and not accepts(layer.reset, seed=None, options=None):
                layer.reset = partial(_reset_without_options, layer.reset)
        self.observation_space = self.env.observation_space
        self.action_space = self._first_action_space = self.env.action_space
        if self._state_holder():
            self.get_state, self.set_state = self._get_state, self._set_state

    def make(self, settings: EnvSettings) -> gymnasium.Env[Any, Any]:
        assert settings.level is not None
        if settings.batched:
            return FirstCopy(settings)
        source = find_level(settings.level)
        if is_vector_class(source) or (isinstance(source, EnvSpec) and source.entry_point is None):
            raise PresetError(f"{settings.level} is a vector environment; set env.batched to true")
        env = make_registered(source, settings) if isinstance(source, EnvSpec) else source(**settings.kwargs)
        if is_game(env):
            raise wrong_type(settings.level)
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise PresetError(
                f"{settings.level} gives a vector environment. Set env.batched to true, "
                "and have it take the argument num_envs."
            )
        if not all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
            raise PresetError(f"{settings.level} must have observation_space, action_space, reset and step")
        reset_parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
        if not any(
            parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in reset_parameters
        ):
            refuse_old_gym(env.action_space)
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
        if hasattr(self.env, "close") and self.env is not given_instance(self.tuning_parameters.env.level):
            self.env.close()

    def set_attribute(self, name: str, value: Any) -> None:
        holder = next((layer for layer in reversed(list(self._layers())) if hasattr(layer, name)), None)
        if holder is None:
            raise AttributeError(f"{self.tuning_parameters.env.level} has no attribute {name!r}")
        setattr(holder, name, value)

    def _current_action_space(self) -> Any:
        # A subclass that declares actions of its own translates them for the environment.
        return self.env.action_space if self.action_space is self._first_action_space else self.action_space

    def _layers(self) -> Iterator[Any]:
        """From the outermost wrapper to the simulator."""
        layer: Any = self.env
        while isinstance(layer, gymnasium.Wrapper):
            yield layer
            layer = layer.env
        yield layer

    def _layers_of(self, kind: type) -> list[Any]:
        return [layer for layer in self._layers() if isinstance(layer, kind)]

    def _is_saved(self, layer: Any) -> bool:
        """Whether `_get_state` covers all that this wrapper holds."""
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        holds_nothing = isinstance(layer, gymnasium.Wrapper) and vars(layer).keys() <= _WRAPPER_ATTRIBUTES
        return holds_nothing or name.startswith(_SAVED_WRAPPERS)

    def _unsaved_wrapper(self) -> str | None:
        layers = list(self._layers())
        is_subclasses = offers_state(self) and "get_state" not in vars(self)
        if is_subclasses or not any(map(offers_state, layers)):
            return None
        around = itertools.takewhile(lambda layer: not offers_state(layer), layers)
        return next((type(layer).__name__ for layer in around if not self._is_saved(layer)), None)

    def _state_holder(self) -> Any:
        """The layer with `get_state` and `set_state`, unless a wrapper around it may hold state too."""
        for layer in self._layers():
            if offers_state(layer):
                return layer
            if not self._is_saved(layer):
                break
        return None

    def _get_state(self) -> dict[str, Any]:
        generator: Any = getattr(self.env, "np_random", None)
        return {
            "simulator": self._state_holder().get_state(),
            "random": generator.bit_generator.state if hasattr(generator, "bit_generator") else None,
            "elapsed": [layer._elapsed_steps for layer in self._layers_of(TimeLimit)],
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._state_holder().set_state(state["simulator"])
        if state["random"]:
            self.env.np_random.bit_generator.state = state["random"]
        for limit, elapsed in zip(self._layers_of(TimeLimit), state["elapsed"], strict=True):
            limit._elapsed_steps = elapsed

    def _ask(self, method: str) -> Any:
        return next((getattr(layer, method)() for layer in self._layers() if hasattr(layer, method)), None)

    @cached_property
    def has_time_limit(self) -> bool:
        spec = getattr(getattr(self.env, "unwrapped", None), "spec", None)
        emulator_limit = isinstance(spec, EnvSpec) and spec.kwargs.get("max_num_frames_per_episode")
        return bool(super().has_time_limit or self._layers_of(TimeLimit) or emulator_limit)

    @cached_property
    def actions_description(self) -> dict[int, str]:
        return dict(enumerate(self._ask("get_action_meanings") or ())) or super().actions_description

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        return self._ask("get_keys_to_action") or super().key_to_action


def _reset_without_options(reset: Callable[..., Any], *args: Any, options: Any = None, **kwargs: Any) -> Any:
    if options:
        raise PresetError(f"the environment's reset takes no options, but was given {options!r:.60}")
    return reset(*args, **kwargs)


def make_registered(spec: EnvSpec, settings: EnvSettings, **overrides: Any) -> gymnasium.Env[Any, Any]:
    # The checker warns of harmless things, such as float64, and the spaces are checked at every step anyway.
    options: dict[str, Any] = {"disable_env_checker": True}
    if settings.max_episode_steps:
        options["max_episode_steps"] = -1  # the base class keeps the preset's limit
    try:
        return gymnasium.make(spec, **options | settings.kwargs | overrides)
    except gymnasium.error.DependencyNotInstalled as error:
        simulator = simulator_of(spec.id)
        raise PresetError(
            f"{spec.id} needs {install_advice(simulator.extra)}." if simulator else str(error)
        ) from None
    except TypeError as error:
        if "Gym is incompatible with Gymnasium" not in str(error):
            raise
        raise PresetError(
            f"{spec.id} is built on the old `gym` package. Inherit from gymnasium.Env, and use "
            "gymnasium.spaces: write `import gymnasium as gym` and `from gymnasium import spaces`."
        ) from None


class GymRegistrySaver(StateSaver):
    def collect_state(self) -> dict[str, EnvSpec]:
        return dict(gymnasium.registry)

    def restore_state(self, state: dict[str, EnvSpec]) -> None:
        gymnasium.registry.update(state)
        # A simulator's package is imported here later, and then registers the same ids once more.
        warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")


register_saver("Gymnasium's registry", GymRegistrySaver())
