"""How to read the axes of an observation that is an image or a grid."""

import math
from typing import Any, NamedTuple

# The shortest side of an image that each convolutional torso can take.
LEAST_SIDE = {"nature": 36, "impala": 1, "board": 1, "small": 1}
FLAT_TORSOS = "dense", "set"  # which take the ordinary parts of an observation as flat numbers


class Layout(NamedTuple):
    """The axes of an image's flat values, which are ordered as [planes, height, width, channels]."""

    planes: int  # stacked frames, and colours that come first
    height: int
    width: int
    channels: int
    frames: int  # the length of a leading axis that may be a stack

    @classmethod
    def of(cls, shape: list[int]) -> "Layout":
        """From (H, W), (H, W, C) or (C, H, W), with or without a stack's axis before it."""
        if len(shape) == 2 or shape[-3] < min(shape[-2:]):
            *leading, height, width = shape
            channels = 1
        else:
            *leading, height, width, channels = shape
        return cls(math.prod(leading), height, width, channels, leading[0] if leading else 1)

    @property
    def channels_last(self) -> tuple[int, int, int]:
        """The shape that a convolution takes, in which planes are channels too."""
        return self.height, self.width, self.planes * self.channels

    @property
    def shorter_side(self) -> int:
        return min(self.height, self.width)


def is_image(part: dict[str, Any], least_side: int = 1) -> bool:
    """Whether the part is bytes with two to four axes, or other numbers with three or four."""
    ranks = {"image": (2, 3, 4), "numbers": (3, 4)}.get(part["kind"], ())
    return len(part["shape"]) in ranks and Layout.of(part["shape"]).shorter_side >= least_side


def layout_for(torso: str, part: dict[str, Any], frame_stack: int = 1) -> Layout | None:
    """How a bundled torso convolves this part of the observation, or None if it does not convolve it."""
    if torso in ("small", "board"):
        return _grid_layout(part, frame_stack)
    return Layout.of(part["shape"]) if is_image(part, LEAST_SIDE[torso]) else None


def _grid_layout(part: dict[str, Any], frame_stack: int) -> Layout | None:
    """The axis of stacked frames is removed first, since its length may equal a side of the grid."""
    shape = part["shape"][1:] if frame_stack > 1 else part["shape"]
    if len(shape) not in (2, 3, 4):
        return None
    if part["kind"] != "choices":
        layout = Layout.of(shape)
        return layout._replace(planes=frame_stack * layout.planes)
    height, width, *per_cell = shape
    cell = part["sizes"][: math.prod(per_cell)]
    is_uniform = part["sizes"] == cell * (frame_stack * height * width)
    return Layout(frame_stack, height, width, sum(cell), frame_stack) if is_uniform else None
