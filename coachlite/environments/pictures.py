"""How to read the axes of an observation that is a picture."""

import math
from typing import Any, NamedTuple

# The shortest side of a picture that each convolutional torso can take.
LEAST_SIDE = {"nature": 36, "impala": 1}


class Layout(NamedTuple):
    """A picture's values, in the order in which they stand: [planes, height, width, channels]."""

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
    def shorter_side(self) -> int:
        return min(self.height, self.width)


def is_picture(part: dict[str, Any], least_side: int = 1) -> bool:
    """Bytes, or numbers with three or four axes."""
    ranks = {"image": (2, 3, 4), "numbers": (3, 4)}.get(part["kind"], ())
    return len(part["shape"]) in ranks and Layout.of(part["shape"]).shorter_side >= least_side
