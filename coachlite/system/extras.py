"""Libraries that an extra installs."""

import importlib
from typing import Any

from coachlite.errors import PresetError


def install_advice(extra: str) -> str:
    return f'the {extra} extra: pip install ".[{extra}]" in coachlite\'s folder'


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """The module, or one line that says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise PresetError(f"{purpose} needs {install_advice(extra)}.") from None
