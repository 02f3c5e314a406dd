"""The base class of every environment type, and the attributes that it derives from its spaces."""

import enum
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import gymnasium
import numpy as np

from coachlite.config.env import EnvSettings
from coachlite.config.sections import TuningParameters
from coachlite.environments.kpis import FRAMES, kpi_values
from coachlite.environments.layers import outermost
from coachlite.environments.levels import Simulator
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.masks import KEY, METHOD, MaskFinder, encode_mask
from coachlite.environments.spaces.nesting import leaves
from coachlite.errors import PresetError, UserCodeError

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]
LIFE_LOST = "coachlite.life_lost"  # the key in `info` that `filters.terminal_on_life_loss` sets


class SpaceDescriptions:
    """Attributes that describe the spaces. Each is computed on first use, unless a subclass assigns it."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    @cached_property
    def discrete_controls(self) -> bool:
        return not any(isinstance(leaf, gymnasium.spaces.Box) for _, leaf in leaves(self.action_space))

    @cached_property
    def action_space_size(self) -> int:
        """The number of choices of a Discrete space, and otherwise the number of dimensions."""
        if isinstance(self.action_space, gymnasium.spaces.Discrete):
            return int(self.action_space.n)
        return sum(math.prod(leaf.shape or ()) for _, leaf in leaves(self.action_space))

    @cached_property
    def action_space_low(self) -> Any:
        return Actions.of(self.action_space).low

    @cached_property
    def action_space_high(self) -> Any:
        return Actions.of(self.action_space).high

    @cached_property
    def action_space_abs_range(self) -> Any:
        return np.maximum(np.abs(self.action_space_low), np.abs(self.action_space_high))

    @cached_property
    def default_action(self) -> Any:
        """The first choice of a discrete space, or the continuous action nearest to zero."""
        if isinstance(self.action_space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
            actions = Actions.of(self.action_space)
            values = [
                leaf.low if leaf.discrete else np.clip(0, leaf.low, leaf.high) for _, leaf in actions.leaves
            ]
            return actions.for_each(np.concatenate(values, None)[None])[0]
        low, high = self.action_space_low, self.action_space_high
        return low if self.discrete_controls else np.clip(np.zeros_like(low), low, high)

    @cached_property
    def is_state_type_image(self) -> bool:
        space = self.observation_space
        return (
            isinstance(space, gymnasium.spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)
        )

    @cached_property
    def width(self) -> int:
        """The width of an image observation, or else the length of the flattened observation."""
        space: Any = self.observation_space
        return space.shape[1] if self.is_state_type_image else gymnasium.spaces.flatdim(space)

    @cached_property
    def height(self) -> int:
        """The height of an image observation, or else 1."""
        space: Any = self.observation_space
        return space.shape[0] if self.is_state_type_image else 1

    @cached_property
    def actions_description(self) -> dict[int, str]:
        """The name of each action of a Discrete space, or of each dimension of any other action space."""
        space = self.action_space
        first = int(space.start) if isinstance(space, gymnasium.spaces.Discrete) else 0
        return {action: str(action) for action in range(first, first + self.action_space_size)}

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        """Maps each combination of pressed keys, as a tuple of key codes, to an action.

        By default, the digit keys choose the actions.
        """
        if not isinstance(self.action_space, gymnasium.spaces.Discrete):
            return {}
        return {
            (ord(digit),): action
            for digit, action in zip("0123456789", self.actions_description, strict=False)
        }


class RunPhase(enum.StrEnum):
    HEATUP = "heatup"
    TRAIN = "train"
    TEST = "test"


class EnvironmentWrapper(SpaceDescriptions, ABC):
    """The base class for a simulator that has no Gymnasium interface.

    A subclass calls `super().__init__(tuning_parameters)`, sets `observation_space` and `action_space`, and
    implements `reset` and `step`. If it also has `get_state()` and `set_state(state)`, runs resume through
    them.
    """

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    _needed_package: ClassVar[Simulator | None] = None
    _skips_frames: ClassVar[bool] = False  # whether the subclass's `step` applies `frame_skip` itself
    _applies_wrappers: ClassVar[bool] = False  # whether the subclass applies `env.wrappers` itself
    _game: Any = None  # the `Game`, if there are several agents
    # True if a `FilteredEnvironment` wraps this environment. That wrapper then reads the action masks.
    _is_behind_filters = False
    # True if this environment is exactly as the preset describes it, because the user's program never had
    # access to the object.
    _is_as_preset = False
    _mask_reader: MaskFinder | None = None  # created at the first reset, if `env.action_mask` is `auto`

    def __init__(self, tuning_parameters: TuningParameters) -> None:
        self.tuning_parameters = tuning_parameters
        self.phase = RunPhase.TRAIN
        self.observation: Any = None
        self.measurements: Any = np.zeros(0, np.float32)
        self.episode_steps_taken = 0
        self.__frame_skip = 1 if self._skips_frames else tuning_parameters.env.frame_skip
        self.__kpis_of_frames = tuning_parameters.env.kpis if self.__frame_skip > 1 else None
        self.__finds_masks = tuning_parameters.env.action_mask == "auto"
        self.__adds_masks = False  # whether masks from a method or an observation are copied into `info`
        self.__step_limit = tuning_parameters.env.max_episode_steps or math.inf
        # Replace `reset` and `step` on the instance by versions that add frame skipping and the time limit.
        # The class's methods stay unchanged, so `super().step()` in a subclass does not add them twice.
        self.__own_reset, self.__own_step = self.reset, self.step
        vars(self).update(reset=self.__reset, step=self.__step)

    @property
    def env_settings(self) -> Any:
        """The preset's `env` section, with the `kwargs` that this environment instance was made with."""
        return self.tuning_parameters.env

    @abstractmethod
    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Begins an episode, and returns `(observation, info)`."""

    @abstractmethod
    def step(self, action: Any) -> StepResult:
        """Returns `(observation, reward, terminated, truncated, info)`."""

    def close(self) -> None:
        """Releases the simulator."""

    def set_attribute(self, name: str, value: Any) -> None:
        """Sets an attribute of the simulator. A callback's `run.set_attribute` calls this."""
        if not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        setattr(self, name, value)

    def _declared_spaces(self) -> Any:
        """Returns the `Spaces` that are known without a reset. A game returns its `Game`."""
        require_spaces(self)
        return Spaces(*encodings_of(self.observation_space, self.action_space, self.env_settings))

    def _find_attribute(self, name: str) -> Any:
        return outermost(self, name)

    def _current_action_space(self) -> Any:
        return self.action_space

    def _mask_source(self) -> str | None:
        return self._mask_reader.source if self._mask_reader else None

    def _unsaved_wrapper(self) -> str | None:
        """Returns the name of a wrapper whose state cannot be saved, which makes `get_state` unusable."""
        return None

    def _unfiltered_observation(self) -> Any:
        return self.observation

    def _stacked_frames(self) -> int:
        return 1

    def __reset(self, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self.__own_reset(seed=seed, **options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
            raise PresetError(
                "The environment's reset must return two values, as Gymnasium's does: "
                "write `return observation, {}`."
            )
        self.episode_steps_taken = 0
        observation, info = result
        self.observation = observation
        self.measurements = info.get("measurements", self.measurements)
        if self.__finds_masks and self._mask_reader is None:
            settings = self.env_settings
            method, frames = self._find_attribute(METHOD), self._stacked_frames()
            reader = MaskFinder(settings, self.action_space, method, observation, info, frames)
            if not self._is_behind_filters:
                reader.refuse_unread(strict=settings.strict)
            self._mask_reader = reader
            self.__adds_masks = self._mask_reader.source not in (None, "info") and not self._is_behind_filters
        return observation, self.__with_mask(info, episode_over=False) if self.__adds_masks else info

    def __step(self, action: Any) -> StepResult:
        total_reward, repeats = 0.0, self.__frame_skip
        frames: Any = self.__kpis_of_frames and []
        while repeats:
            repeats -= 1
            result = self.__own_step(action)
            if not (isinstance(result, (tuple, list)) and len(result) == 5 and isinstance(result[4], dict)):
                raise wrong_step_result(result)
            observation, reward, terminated, truncated, info = result
            total_reward += reward if type(reward) is float else one_number(reward)
            if self.__kpis_of_frames:
                frames.append(kpi_values(info, self.__kpis_of_frames))
            if terminated or truncated or (repeats and self.__forbids(observation, info, action)):
                break
        if frames:
            info = info | {FRAMES: frames}
        if observation is None and terminated:  # the learner never reads a terminal observation
            observation = self.observation
        # This code runs at every step, so it avoids function calls in the usual case.
        self.episode_steps_taken += 1
        self.observation = observation
        if info and "measurements" in info:
            self.measurements = info["measurements"]
        if terminated is not False or truncated is not False:
            terminated, truncated = bool(terminated), bool(truncated)
        truncated = truncated or self.episode_steps_taken >= self.__step_limit
        if self.__adds_masks:
            info = self.__with_mask(info, episode_over=terminated or truncated)
        return observation, total_reward, terminated, truncated, info

    def __with_mask(self, info: dict[str, Any], episode_over: bool) -> dict[str, Any]:
        assert self._mask_reader
        return info | {KEY: self._mask_reader.read(self.observation, info, episode_over=episode_over)}

    def __forbids(self, observation: Any, info: dict[str, Any], action: Any) -> bool:
        mask = self._mask_reader.read(observation, info) if self._mask_reader else info.get("action_mask")
        if mask is None or not (actions := self.__actions).discrete:
            return False
        return not actions.allows(action, encode_mask(actions, mask))

    @cached_property
    def __actions(self) -> Any:
        return Actions.of(self.action_space)

    @cached_property
    def has_time_limit(self) -> bool:
        return self.env_settings.max_episode_steps is not None

    @cached_property
    def measurements_size(self) -> int:
        """The number of measurements, which is known only after the first reset."""
        return int(np.size(self.measurements))


def require_spaces(env: EnvironmentWrapper) -> None:
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise PresetError(f"{type(env).__name__} must set {name}")


def one_number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise UserCodeError(f"the reward must be one number, not {reward!r:.60}") from None


def wrong_step_result(result: Any) -> PresetError:
    wanted = "(observation, reward, terminated, truncated, info)"
    if isinstance(result, tuple | list) and len(result) == 4:
        return PresetError(
            f"The environment's step returned four values, as the old Gym's did. Return five, {wanted}: "
            "split `done` into terminated (the task ended) and truncated (time ran out)."
        )
    return PresetError(
        f"The environment's step must return {wanted}, with a dict as info, not {result!r:.80}."
    )
