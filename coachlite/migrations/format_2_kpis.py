"""Upgrading the KPIs of single environments and games, which format 3 stores as a batch's are."""

from typing import Any

import numpy as np

State = dict[str, Any]


def upgrade(state: State) -> None:
    """Changes `training.npz` in place. Training and evaluation each keep their copies under `simulators`."""
    for key, value in state.items():
        if key == "simulators":
            for copy in filter(None, value or ()):
                _upgrade_copy(copy)
        elif isinstance(value, dict) and key != "simulator":  # a batched environment's own state
            upgrade(value)


def _upgrade_copy(copy: State) -> None:
    old = copy.get("kpis") or {}
    if "record" in copy:  # a game, whose oldest states kept no KPIs for each seat
        copy["kpis"] = old | {"seats": _as_batch(old["seats"])} if "seats" in old else None
    elif old:
        copy["kpis"] = _as_batch([old])


def _as_batch(episodes: list[State]) -> State:
    batch = {}
    for name, rule in episodes[0]["rules"].items():
        totals, counts = zip(*(each["totals"].get(name, (0.0, 0)) for each in episodes), strict=True)
        batch[name] = {"rule": rule, "totals": np.array(totals, float), "counts": np.array(counts)}
    return batch
