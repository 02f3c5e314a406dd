"""The observation filters, as Gymnasium wrappers."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from coachlite.config.filters import CropSettings, FilterSettings
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.extras import import_extra

Env = gymnasium.Env[Any, Any]
Transform = Callable[[Any], Any]


def with_filters(env: Env, settings: FilterSettings) -> Env:
    if not settings.changes_observations:
        return env
    if settings.changes_pictures and not _holds_picture(env.observation_space):
        raise PresetError(
            "filters.crop, grey and resize need a picture: a Box of uint8 up to 255, shaped (height, width) "
            f"or (height, width, 1 to 4 channels). The observation is {env.observation_space!r:.200}."
        )
    env = TransformObservation(env, *_transform(env.observation_space, settings))
    return FrameStackObservation(env, settings.frame_stack) if settings.frame_stack > 1 else env


def _holds_picture(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_holds_picture, space.values() if isinstance(space, spaces.Dict) else space))
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and np.all(space.high == 255)
    return bool(is_bytes and (len(space.shape) == 2 or (len(space.shape) == 3 and space.shape[2] <= 4)))


def _transform(space: Any, settings: FilterSettings) -> tuple[Transform, spaces.Space[Any]]:
    """A function and the space of its results. It copies, since a simulator may reuse its arrays."""
    if isinstance(space, spaces.Dict):
        named = {key: _transform(inner, settings) for key, inner in space.items()}
        return (
            lambda value: {key: function(value[key]) for key, (function, _) in named.items()},
            spaces.Dict([(key, inner) for key, (_, inner) in named.items()]),
        )
    if isinstance(space, spaces.Tuple):
        functions, inners = zip(*(_transform(inner, settings) for inner in space), strict=True)
        return (
            lambda value: tuple(function(item) for function, item in zip(functions, value, strict=True)),
            spaces.Tuple(inners),
        )
    if settings.changes_pictures and _holds_picture(space):
        function = _picture_transform(space.shape, settings)
        return function, spaces.Box(0, 255, function(space.low).shape, np.uint8)
    return lambda value: np.array(value).reshape(space.shape), space


def _picture_transform(shape: tuple[int, ...], settings: FilterSettings) -> Transform:
    """Gymnasium's own take no Dict, and its grey costs as much as a step of an Atari game."""
    crop, (height, width, *channels) = settings.crop or CropSettings(), shape
    if crop.top + crop.bottom >= height or crop.left + crop.right >= width:
        raise PresetError(f"filters.crop leaves nothing of a picture {height} high and {width} wide")
    turns_grey = settings.grey and channels in ([3], [4])
    if turns_grey or settings.resize:
        cv2 = import_extra("cv2", extra="video", purpose="Resizing a picture or turning it grey")

    def transform(picture: Any) -> np.ndarray:
        picture = np.asarray(picture, np.uint8)
        if picture.shape != shape:
            raise UserCodeError(f"a picture has shape {picture.shape}, but its space says {shape}")
        picture = picture[crop.top : height - crop.bottom, crop.left : width - crop.right]
        if turns_grey:
            picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
        if settings.resize:
            resized = cv2.resize(picture, settings.resize[::-1], interpolation=cv2.INTER_AREA)
            picture = resized.reshape(settings.resize + picture.shape[2:])
        return picture.copy()

    return transform
