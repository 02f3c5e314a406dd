"""Environments with Gymnasium's interface, by id or by class."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from coachlite.config.env import EnvSettings
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Level
from coachlite.environments.batched import FirstCopy
from coachlite.environments.given import given_instance
from coachlite.environments.layers import (
    accepts,
    innermost_with,
    layers_of,
    offers_state,
    state_holder,
    unsaved_wrapper,
)
from coachlite.environments.levels import make_single
from coachlite.environments.wrapper import EnvironmentWrapper, StepResult, wrong_step_result
from coachlite.errors import PresetError

# These wrappers do not prevent an exact resume. Of them, only `TimeLimit` has state, which `_get_state`
# saves.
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
        for layer in layers_of(self.env)[1:]:
            # Gymnasium's wrappers always pass `options`, which a user's `reset` may not accept.
            if accepts(layer.reset, seed=None) and not accepts(layer.reset, seed=None, options=None):
                layer.reset = partial(_reset_without_options, layer.reset)
        self.observation_space = self.env.observation_space
        self.action_space = self._first_action_space = self.env.action_space
        if state_holder(self.env, self._is_saved) is not None:
            self.get_state, self.set_state = self._get_state, self._set_state

    def make(self, settings: EnvSettings) -> gymnasium.Env[Any, Any]:
        return FirstCopy(settings) if settings.batched else make_single(settings)

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, **options)

    def step(self, action: Any) -> StepResult:
        try:
            return self.env.step(action)  # type: ignore[return-value]
        except ValueError as error:
            if "expected 5, got 4" in str(error):  # a Gymnasium wrapper failed to unpack the result
                raise wrong_step_result((None,) * 4) from None
            raise

    def close(self) -> None:
        if hasattr(self.env, "close") and self.env is not given_instance(self.env_settings.level):
            self.env.close()

    def set_attribute(self, name: str, value: Any) -> None:
        if (holder := innermost_with(self.env, name)) is None:
            raise AttributeError(f"{self.env_settings.level} has no attribute {name!r}")
        setattr(holder, name, value)

    def _current_action_space(self) -> Any:
        # A subclass may have replaced `action_space`, which then overrides the inner environment's.
        return self.env.action_space if self.action_space is self._first_action_space else self.action_space

    def _wrappers_of(self, kind: type) -> list[Any]:
        return [layer for layer in layers_of(self.env) if isinstance(layer, kind)]

    def _is_saved(self, layer: Any) -> bool:
        """Returns whether `_get_state` saves all of this wrapper's state."""
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        holds_nothing = isinstance(layer, gymnasium.Wrapper) and vars(layer).keys() <= _WRAPPER_ATTRIBUTES
        return holds_nothing or name.startswith(_SAVED_WRAPPERS)

    def _unsaved_wrapper(self) -> str | None:
        has_own_state = offers_state(self) and "get_state" not in vars(self)  # a subclass defines `get_state`
        return None if has_own_state else unsaved_wrapper(self.env, self._is_saved)

    def _get_state(self) -> dict[str, Any]:
        generator: Any = getattr(self.env, "np_random", None)
        return {
            "simulator": state_holder(self.env, self._is_saved).get_state(),
            "random": generator.bit_generator.state if hasattr(generator, "bit_generator") else None,
            "elapsed": [layer._elapsed_steps for layer in self._wrappers_of(TimeLimit)],
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        state_holder(self.env, self._is_saved).set_state(state["simulator"])
        if state["random"]:
            self.env.np_random.bit_generator.state = state["random"]
        for limit, elapsed in zip(self._wrappers_of(TimeLimit), state["elapsed"], strict=True):
            limit._elapsed_steps = elapsed

    def _ask(self, method: str) -> Any:
        return next(
            (getattr(layer, method)() for layer in layers_of(self.env) if hasattr(layer, method)), None
        )

    @cached_property
    def has_time_limit(self) -> bool:
        spec = getattr(getattr(self.env, "unwrapped", None), "spec", None)
        emulator_limit = isinstance(spec, EnvSpec) and spec.kwargs.get("max_num_frames_per_episode")
        return bool(super().has_time_limit or self._wrappers_of(TimeLimit) or emulator_limit)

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
