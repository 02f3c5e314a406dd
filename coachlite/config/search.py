"""The `search` section."""

from typing import Any

from coachlite.config.settings import Number, Settings


class Dimension(Settings):
    """The values that `coachlite tune` may give one key."""

    low: Number | None = None
    """The least value."""
    high: Number | None = None
    """The greatest value."""
    log: bool = False
    """Draw evenly on a logarithmic scale."""
    choices: tuple[Any, ...] | None = None
    """The values themselves, in place of a range."""
