"""The state of `random` and `numpy.random`, from which many simulators and callbacks draw."""

import random
from pickle import dumps
from typing import Any

import numpy as np

from coachlite.system.seeds import globals_seeded


def get_global_random() -> dict[str, Any]:
    version, words, spare_normal = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), spare_normal),
        "numpy": np.random.get_state(legacy=False),
    }


def set_global_random(state: dict[str, Any]) -> None:
    version, words, spare_normal = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_normal))
    np.random.set_state(state["numpy"])


def changed_streams(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Those that were drawn from, or seeded, between two calls of `get_global_random`."""
    return {name: after[name] for name in before if dumps(after[name]) != dumps(before[name])}


def marked_streams() -> dict[str, Any]:
    """Each has just made a block of 624 words, which only seeding replaces before they are all drawn."""
    with globals_seeded(0):
        random.random(), np.random.random()
        return get_global_random()


def reseeded_streams(marked: dict[str, Any], now: dict[str, Any]) -> set[str]:
    def blocks(state: dict[str, Any]) -> dict[str, np.ndarray]:
        return {"python": state["python"][1][:-1], "numpy": state["numpy"]["state"]["key"]}

    return {name for name, block in blocks(now).items() if not np.array_equal(block, blocks(marked)[name])}
