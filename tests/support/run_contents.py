"""Comparing two run folders."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.runs.checkpoints import Checkpoints


def same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    return np.array_equal(first, second)


def contents(run: Path) -> dict[str, Any]:
    """The weights, the logs and the summary, without their clock times."""
    checkpoints = Checkpoints(run)
    policy, training = checkpoints.load_weights()
    found = {"weights": policy | {"training": training["parts"]}, "best": checkpoints.load_policy("best")}
    for name in ("metrics", "signals"):
        with (run / f"{name}.csv").open(newline="") as file:
            found[name] = [row[:1] + row[2:] for row in csv.reader(file)]
    return found | {"summary": json.loads((run / "summary.json").read_text()) | {"wall_time": 0}}


def differences(first_run, second_run):
    first, second = contents(first_run), contents(second_run)
    return [name for name in first if not same(first[name], second[name])]
