"""The observation filters, as Gymnasium wrappers."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from coachlite.config.env import CropSettings, EnvSettings, FilterSettings
from coachlite.environments.spaces.checks import ObservationCheck
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import refuse_stacking
from coachlite.errors import PresetError, UserCodeError, import_extra

Env = gymnasium.Env[Any, Any]
Transform = Callable[[Any], Any]


def steps_before_the_network(settings: EnvSettings) -> list[str]:
    """Returns a description of each wrapper and observation filter, in the order that they apply."""
    changed = settings.filters.model_dump(mode="json", include={"crop", "grey", "resize", "frame_stack"})
    idle = FilterSettings()
    return [
        *(f"wrapper {wrapper}" for wrapper in settings.wrappers),
        *(f"{name}: {json.dumps(value)}" for name, value in changed.items() if value != getattr(idle, name)),
    ]


def with_filters(env: Env, settings: FilterSettings, *, check_spaces: bool = False) -> Env:
    if not settings.changes_observations:
        return env
    if settings.changes_images and not _holds_image(env.observation_space):
        raise PresetError(
            "filters.crop, grey and resize need an image: a Box of uint8 up to 255, shaped (height, width) "
            f"or (height, width, 1 to 4 channels). The observation is {env.observation_space!r:.200}."
        )
    observations = Observations.of(env.observation_space)  # raises for an unsupported space
    if settings.frame_stack > 1:
        refuse_stacking(observations)
    if check_spaces:  # check before the filters, since their casts could hide a fault
        env = TransformObservation(env, ObservationCheck(observations), env.observation_space)
    env = TransformObservation(env, *_transform(env.observation_space, settings, check_spaces))
    return FrameStackObservation(env, settings.frame_stack) if settings.frame_stack > 1 else env


def _holds_image(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_holds_image, space.values() if isinstance(space, spaces.Dict) else space))
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and np.all(space.high == 255)
    return bool(is_bytes and (len(space.shape) == 2 or (len(space.shape) == 3 and space.shape[2] <= 4)))


def _transform(
    space: Any, settings: FilterSettings, check_flags: bool
) -> tuple[Transform, spaces.Space[Any]]:
    """Returns the function that filters values of this space, and the space of its results."""
    if isinstance(space, spaces.Dict):
        named = {key: _transform(inner, settings, check_flags) for key, inner in space.items()}
        return (
            lambda value: {key: function(value[key]) for key, (function, _) in named.items()},
            spaces.Dict([(key, inner) for key, (_, inner) in named.items()]),
        )
    if isinstance(space, spaces.Tuple):
        functions, inners = zip(*(_transform(inner, settings, check_flags) for inner in space), strict=True)
        return (
            lambda value: tuple(function(item) for function, item in zip(functions, value, strict=True)),
            spaces.Tuple(inners),
        )
    if isinstance(space, spaces.Sequence):
        return lambda value: value, space
    if settings.changes_images and _holds_image(space):
        function = _image_transform(space.shape, settings)
        filtered_space = spaces.Box(0, 255, function(space.low).shape, np.uint8)
        return lambda value: function(_copy_in(space, value)), filtered_space
    return lambda value: _copy_in(space, value, check_flags), space


def _copy_in(space: Any, value: Any, check_flags: bool = False) -> np.ndarray:
    """Returns a copy of the value with the space's shape and dtype. A simulator may reuse its own array."""
    value = np.asarray(value)
    if value.squeeze().shape != tuple(length for length in space.shape if length != 1):
        raise UserCodeError(f"the observation has shape {value.shape}, but its space says {space.shape}")
    copy = value.astype(space.dtype)
    exact_kinds = "iub" if check_flags else "iu"
    if copy.dtype != value.dtype and copy.dtype.kind in exact_kinds and not np.array_equal(copy, value):
        raise UserCodeError(
            f"the observations do not fit their declared space: they hold values that are not {space.dtype}"
        )
    return copy.reshape(space.shape)


def _image_transform(shape: tuple[int, ...], settings: FilterSettings) -> Transform:
    """Returns a function that crops an image, turns it grey (BT.601, as in Atari) and resizes it.

    Gymnasium's image wrappers are not used, since they are slow and do not accept a Dict.
    """
    crop, (height, width, *channels) = settings.crop or CropSettings(), shape
    if crop.top + crop.bottom >= height or crop.left + crop.right >= width:
        raise PresetError(f"filters.crop leaves nothing of an image {height} high and {width} wide")
    turns_grey = settings.grey and channels in ([3], [4])
    if turns_grey or settings.resize:
        cv2 = import_extra("cv2", extra="video", purpose="Resizing an image or turning it grey")

    def transform(image: np.ndarray) -> np.ndarray:
        image = image[crop.top : height - crop.bottom, crop.left : width - crop.right]
        if turns_grey:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        if settings.resize:
            resized = cv2.resize(image, settings.resize[::-1], interpolation=cv2.INTER_AREA)
            image = resized.reshape(settings.resize + image.shape[2:])
        return image

    return transform


class DetachedFilters:
    """Applies the filters to observations that a program passes in one at a time, with no environment."""

    def __init__(self, unfiltered: list[dict[str, Any]], settings: FilterSettings) -> None:
        self._source = _ObservationSource(_space_of(unfiltered))
        self._env = with_filters(self._source, settings)

    def __call__(self, observation: Any, *, episode_start: bool) -> Any:
        self._source.observation = observation
        return (self._env.reset() if episode_start else self._env.step(None))[0]

    @property
    def frames(self) -> tuple[Any, ...]:
        """The stacked frames. A caller can save and restore them to switch between several episodes."""
        return tuple(self._env.obs_queue) if isinstance(self._env, FrameStackObservation) else ()

    @frames.setter
    def frames(self, frames: tuple[Any, ...]) -> None:
        if isinstance(self._env, FrameStackObservation):
            self._env.obs_queue.extend(frames)


class _ObservationSource(gymnasium.Env[Any, Any]):
    observation: Any

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.observation_space = space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        return self.observation, 0.0, False, False, {}


def _space_of(parts: list[dict[str, Any]], depth: int = 0) -> spaces.Space[Any]:
    """Rebuilds the observation space from the descriptions in `parts`, in enough detail for the filters.

    A `Tuple` space is rebuilt as a `Dict`.
    """
    if len(parts[0]["path"]) > depth:
        groups = itertools.groupby(parts, lambda part: part["path"][depth])
        return spaces.Dict([(key, _space_of(list(group), depth + 1)) for key, group in groups])
    if parts[0]["kind"] == "set":
        return spaces.Sequence(_space_of(parts[0]["items"]))
    if parts[0]["kind"] == "image":
        return spaces.Box(0, 255, parts[0]["shape"], np.uint8)
    return spaces.Box(-np.inf, np.inf, parts[0]["shape"], np.float64)
