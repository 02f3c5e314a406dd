"""`env.kpis`: numbers in each step's `info`, combined over an episode.

A step has no value where its `info` lacks the key, or holds None or NaN there. A sum of no values is 0 in
training. An evaluation's is left out, so that it can tell of a key that never comes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from coachlite.errors import UserCodeError
from coachlite.runs.results import KPI

Rules = Mapping[str, str]  # for each KPI, how its values combine
FRAMES = "coachlite.kpis"  # in `info`, with `frame_skip`: the values at each of the step's frames

_OF_LIST: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": sum,
    "min": min,
    "max": max,
    "last": lambda values: values[-1],
}
_OF_ARRAYS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "last": lambda _, newer: newer,
}


def kpi_values(info: Mapping[str, Any], rules: Rules) -> dict[str, float]:
    values = {name: _number(name, info[name]) for name in rules if info.get(name) is not None}
    return {name: value for name, value in values.items() if not math.isnan(value)}


def _number(name: str, value: Any) -> float:
    try:
        number = float(value if isinstance(value, float | int) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise _refusal(name, value, "one finite number") from None
    if math.isinf(number):
        raise _refusal(name, value, "one finite number")
    return number


def _refusal(name: str, value: Any, expected: str) -> UserCodeError:
    return UserCodeError(f"info[{name!r}] is {value!r:.60}, but env.kpis needs {expected}")


def empty_sums(rules: Rules) -> dict[str, float]:
    """As they are logged for an episode in which an event has not occurred."""
    return {KPI + name: 0.0 for name, rule in rules.items() if rule == "sum"}


def _result(rule: str, total: float, count: int) -> float:
    return total / count if rule == "mean" else total


class EpisodeKpis:
    """Of a single environment."""

    def __init__(self, rules: Rules, *, trains: bool) -> None:
        self._rules, self._trains = rules, trains
        self._latest: dict[str, float] = {}
        self.begin()

    def begin(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # each with the number of its values
        self._followed = dict(self._rules)  # from the episode's start on

    def add(self, info: Mapping[str, Any]) -> None:
        own, frames, self._latest = kpi_values(info, self._rules), info.get(FRAMES), {}
        for name, rule in self._followed.items():
            # A wrapper sees only a step's last frame. If it has changed the value, its own stands.
            sources = frames if frames and frames[-1].get(name) == own.get(name) else [own]
            if values := [source[name] for source in sources if name in source]:
                total, count = _OF_LIST[rule](values), len(values)
                self._latest[name] = _result(rule, total, count)
                if earlier := self._totals.get(name):
                    total, count = _OF_LIST[rule]([earlier[0], total]), earlier[1] + count
                self._totals[name] = total, count

    def latest(self) -> list[float]:
        """The last step's, with NaN for no value."""
        return [self._latest.get(name, math.nan) for name in self._rules]

    def logged(self) -> dict[str, float]:
        """For the episode so far."""
        totals = self._totals
        return (empty_sums(self._followed) if self._trains else {}) | {
            KPI + name: _result(rule, *totals[name]) for name, rule in self._rules.items() if name in totals
        }

    def get_state(self) -> dict[str, Any]:
        return {"rules": dict(self._followed), "totals": dict(self._totals)}

    def set_state(self, state: dict[str, Any] | None) -> None:
        """A KPI that the state lacks has no value in this episode, whose start it missed."""
        state = state or {"rules": {}, "totals": {}}
        self._followed = {
            name: rule for name, rule in self._rules.items() if state["rules"].get(name) == rule
        }
        self._totals = {name: each for name, each in state["totals"].items() if name in self._followed}


class BatchKpis:
    """Of a vector environment. Each array has a row for each KPI, and a column for each copy."""

    def __init__(self, rules: Rules, num_envs: int, *, trains: bool) -> None:
        self._rules, self._num_envs, self._trains = rules, num_envs, trains
        self._totals = np.zeros((len(rules), num_envs))  # NaN in an episode whose start was missed
        self._counts = np.zeros(self._totals.shape, np.int64)
        self.latest = np.full(self._totals.shape, np.nan)  # the last step's

    def begin(self, copies: Any = slice(None)) -> None:
        self._totals[:, copies] = self._counts[:, copies] = 0

    def add(self, info: Any, final_info: Any, over: np.ndarray, autoreset: np.ndarray | None) -> None:
        """`final_info` is that of the copies that are `over`. Those in `autoreset` took no step."""
        for row, (name, rule) in enumerate(self._rules.items()):
            values = self._column(info, name)
            if final_info is not info:
                values = np.where(over, self._column(final_info, name), values)
            if autoreset is not None:
                values = np.where(autoreset, np.nan, values)
            totals, is_given = self._totals[row], ~np.isnan(values)
            combined = np.where(self._counts[row], _OF_ARRAYS[rule](totals, values), values)
            np.copyto(totals, combined, where=is_given & ~np.isnan(totals))
            self._counts[row] += is_given
            self.latest[row] = values

    def _column(self, info: Any, name: str) -> np.ndarray:
        """Gymnasium marks under `_name` which copies have `name`."""
        if not isinstance(info, Mapping):  # a dict for each copy
            info = {name: [(each or {}).get(name) for each in info]}
        try:
            values = np.broadcast_to(np.asarray(info.get(name), float).ravel(), self._num_envs)
        except (TypeError, ValueError):
            raise _refusal(name, info[name], "a finite number for each copy") from None
        values = np.where(info.get(f"_{name}", True), values, np.nan)
        if np.isinf(values).any():
            raise _refusal(name, info[name], "a finite number for each copy")
        return values

    def logged(self, copy: int) -> dict[str, float]:
        """For the copy's episode so far."""
        rows = zip(
            self._rules.items(), self._totals[:, copy].tolist(), self._counts[:, copy].tolist(), strict=True
        )
        return {
            KPI + name: _result(rule, total, count)
            for (name, rule), total, count in rows
            if (count or (self._trains and rule == "sum")) and not math.isnan(total)
        }

    def get_state(self) -> dict[str, Any]:
        rows = zip(self._rules.items(), self._totals.copy(), self._counts.copy(), strict=True)
        return {
            name: {"rule": rule, "totals": totals, "counts": counts} for (name, rule), totals, counts in rows
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        for row, (name, rule) in enumerate(self._rules.items()):
            saved = (state or {}).get(name, {})
            is_same = saved.get("rule") == rule
            self._totals[row], self._counts[row] = (
                (saved["totals"], saved["counts"]) if is_same else (np.nan, 0)
            )
