"""Libraries that an extra installs."""

import importlib.util
import sys
from typing import Any

from coachlite.errors import PresetError


def install_advice(extra: str) -> str:
    advice = f'the {extra} extra: pip install ".[{extra}]" in coachlite\'s folder'
    if extra == "control" and sys.version_info >= (3, 13):  # where it installs nothing
        return f"{advice}, with Python 3.11 or 3.12"
    return advice


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """The module, or one line that says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise PresetError(f"{purpose} needs {install_advice(extra)}.") from None


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    """As `import_extra`, for a library that only another process imports."""
    found = importlib.util.find_spec(module)
    if not (found and found.origin):  # a mere folder of that name has none
        raise PresetError(f"{purpose} needs {install_advice(extra)}.")
