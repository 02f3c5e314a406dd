"""Sparing the updates the slots that no set fills."""

from coachlite.environments.spaces.description import Spaces
from coachlite.memories.minibatches import Columns


def without_padding(spaces: Spaces, columns: Columns) -> Columns:
    """As narrow as the largest set allows. This follows from the columns alone, so a resume does the same."""
    observations = spaces.observations
    encoded = [name for name in columns if name.endswith("observation")]
    slots = _rounded_up(max(observations.most_items(columns[name]) for name in encoded))
    trimmed = {name: columns[name][..., : observations.width(slots)] for name in encoded}
    if spaces.actions.selects is not None:
        trimmed |= {
            name: masks[..., :slots] for name, masks in columns.items() if name.endswith("action_mask")
        }
    return columns | trimmed


def _rounded_up(items: int) -> int:
    """To 4, 8, 12, 16, 24, 32, 48 and so on, since each width is compiled anew."""
    step = max(2 ** (items - 1).bit_length() // 4, 4)
    return max(-(-items // step), 1) * step
