"""The JSON file that says what a folder of seeds or trials is to hold."""

import json
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError
from coachlite.runs.files import write_bytes


def read_record(path: Path, newest_format: int, *keys: str) -> dict[str, Any]:
    """It must have these keys."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] <= newest_format:
            return record | {key: record[key] for key in keys}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise PresetError(f"{path} cannot be read ({type(error).__name__}: {error}).") from None
    raise PresetError(f"{path} has format {record['format']}, which needs a newer coachlite.")


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_bytes(path, f"{json.dumps(record, indent=2)}\n".encode())
