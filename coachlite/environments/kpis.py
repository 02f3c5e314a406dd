"""Computes `env.kpis`: numbers from each step's `info`, combined over an episode.

A step has no value for a KPI if `info` lacks the key, or holds None or NaN there. If a summed KPI has no
value in a whole episode, training logs 0. An evaluation omits the KPI instead, so that it can tell the user
when a key never appears in `info`.
"""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.game import AFTER_MOVE, ARRIVALS
from coachlite.errors import UserCodeError
from coachlite.runs.results import KPI

Rules = Mapping[str, str]  # maps each KPI's name to sum, mean, min, max or last
FRAMES = "coachlite.kpis"  # with `frame_skip`, the key in `info` for the KPI values of each frame

# Each rule has two functions: one reduces a list of numbers, and one combines two arrays entry by entry.
_COMBINE: dict[str, tuple[Callable[[list[float]], float], Callable[[Any, Any], np.ndarray]]] = {
    "sum": (sum, np.add),
    "mean": (sum, np.add),
    "min": (min, np.minimum),
    "max": (max, np.maximum),
    "last": (lambda values: values[-1], lambda _, newer: newer),
}


def kpi_values(info: Mapping[str, Any], rules: Rules) -> dict[str, float]:
    return {
        name: number
        for name in rules
        if info.get(name) is not None and not math.isnan(number := _number(name, info[name]))
    }


def _number(name: str, value: Any) -> float:
    try:
        number = float(value if isinstance(value, (float, int)) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise _refusal(name, value, "one finite number") from None
    if math.isinf(number):
        raise _refusal(name, value, "one finite number")
    return number


def _refusal(name: str, value: Any, expected: str) -> UserCodeError:
    return UserCodeError(f"info[{name!r}] is {value!r:.60}, but env.kpis needs {expected}")


def empty_sums(rules: Rules) -> dict[str, float]:
    """Returns 0 for each KPI whose rule is `sum`. That is logged if an episode has no value for the KPI."""
    return {KPI + name: 0.0 for name, rule in rules.items() if rule == "sum"}


def _result(rule: str, total: float, count: int) -> float:
    return total / count if rule == "mean" else total


class Kpis:
    """Accumulates the KPIs of `count` running episodes: one per environment copy, or per agent of a game.

    Each array is indexed by [KPI, episode].
    """

    def __init__(self, rules: Rules, count: int = 1, *, trains: bool) -> None:
        self._rules, self._trains = rules, trains
        # A total is NaN if its KPI was added to the preset in mid-episode, when the run was resumed.
        self._totals = np.zeros((len(rules), count))
        self._counts = np.zeros(self._totals.shape, np.int64)
        self.latest = np.full(self._totals.shape, np.nan)  # the last step's values

    def begin(self, episodes: Any = slice(None)) -> None:
        self._totals[:, episodes] = self._counts[:, episodes] = 0

    def add(self, info: Mapping[str, Any], episode: int = 0) -> None:
        """Adds one step of one episode. It uses Python floats, which are quicker than NumPy for one value."""
        own, frames = kpi_values(info, self._rules), info.get(FRAMES)
        for row, (name, rule) in enumerate(self._rules.items()):
            # With `frame_skip`, use the value from every frame. But if a wrapper changed the value in `info`
            # afterwards, use the wrapper's value alone.
            if frames and frames[-1].get(name) == own.get(name):
                values = [frame[name] for frame in frames if name in frame]
            else:
                values = [own[name]] if name in own else []
            place = row, episode
            if not values or math.isnan(earlier := self._totals.item(place)):
                self.latest[place] = math.nan
                continue
            combine, count = _COMBINE[rule][0], self._counts.item(place)
            total = combine(values)
            self.latest[place] = _result(rule, total, len(values))
            self._totals[place] = combine([earlier, total]) if count else total
            self._counts[place] = count + len(values)

    def add_batch(self, info: Any, final_info: Any, over: np.ndarray, autoreset: np.ndarray | None) -> None:
        """Adds one step of a vector environment.

        For the environment copies marked in `over`, the values are read from `final_info`. The copies marked
        in `autoreset` were reset and took no step, so they add no value.
        """
        for row, (name, rule) in enumerate(self._rules.items()):
            values = _column(info, name, len(over))
            if final_info is not info:
                values = np.where(over, _column(final_info, name, len(over)), values)
            if autoreset is not None:
                values = np.where(autoreset, np.nan, values)
            totals, is_given = self._totals[row], ~np.isnan(values)
            combined = np.where(self._counts[row], _COMBINE[rule][1](totals, values), values)
            np.copyto(totals, combined, where=is_given & ~np.isnan(totals))
            self._counts[row] += is_given
            self.latest[row] = values

    def logged(self, episode: int = 0) -> dict[str, float]:
        """Returns the KPIs of the episode so far, under the names that are logged."""
        totals, counts = self._totals[:, episode].tolist(), self._counts[:, episode].tolist()
        return {
            KPI + name: _result(rule, total, count)
            for (name, rule), total, count in zip(self._rules.items(), totals, counts, strict=True)
            if (count or (self._trains and rule == "sum")) and not math.isnan(total)
        }

    def get_state(self) -> dict[str, Any]:
        rows = zip(self._rules.items(), self._totals.copy(), self._counts.copy(), strict=True)
        return {
            name: {"rule": rule, "totals": totals, "counts": counts} for (name, rule), totals, counts in rows
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Restores the totals.

        If a KPI was added or its rule was changed since the checkpoint, it gets no value for the episodes
        that are already running.
        """
        for row, (name, rule) in enumerate(self._rules.items()):
            saved = (state or {}).get(name, {})
            is_same = saved.get("rule") == rule
            self._totals[row], self._counts[row] = (
                (saved["totals"], saved["counts"]) if is_same else (np.nan, 0)
            )


def _column(info: Any, name: str, count: int) -> np.ndarray:
    """Returns `info[name]` for each copy in a vector environment, with NaN for a copy that has no value.

    By Gymnasium's convention, `info["_" + name]` marks the copies that have a value.
    """
    if not isinstance(info, Mapping):  # `info` is a list with a dict for each copy
        info = {name: [(each or {}).get(name) for each in info]}
    try:
        values = np.broadcast_to(np.asarray(info.get(name), float).ravel(), count)
    except (TypeError, ValueError):
        raise _refusal(name, info[name], "a finite number for each copy") from None
    values = np.where(info.get(f"_{name}", True), values, np.nan)
    if np.isinf(values).any():
        raise _refusal(name, info[name], "a finite number for each copy")
    return values


class SeatKpis:
    """Accumulates a game's KPIs, `is_success` and `env.info_keys` separately for each agent.

    A seat is an agent's index in `agents`. Each agent gets one value for each of its moves, whether agents
    take turns or move at once. Averaging with `mean_over_seats` is left to the trainer or the evaluation,
    since only they know which agents count in an episode.
    """

    def __init__(
        self, agents: Sequence[Any], rules: Rules, info_keys: Iterable[str], *, trains: bool
    ) -> None:
        self._seats = {agent: seat for seat, agent in enumerate(agents)}
        self._rules, self._info_keys = rules, dict.fromkeys(info_keys, "last")
        self._kpis = Kpis(rules, len(agents), trains=trains)
        self.latest = self._kpis.latest  # the KPI values at each agent's last move
        self.begin()

    def begin(self) -> None:
        self._kpis.begin()
        # For each agent, the values of `info_keys` at the step when that agent left the game.
        self._final: list[dict[str, float]] = [{} for _ in self._seats]
        self._after_move: list[dict[str, float]] = [{} for _ in self._seats]
        self._waiting: list[int] = []

    def skip_first_turns(self, agents: Iterable[Any]) -> None:
        """Ignores the `info` of each of these agents' first turn, since the agent has not yet made a move."""
        self._waiting = [self._seats[agent] for agent in agents if agent in self._seats]

    def add(self, info: Mapping[str, Any]) -> None:
        if info[AFTER_MOVE]:
            agent, entries = info[AFTER_MOVE]
            self._after_move[self._seats[agent]] = kpi_values(entries, {**self._rules, **self._info_keys})
        for arrival in info[ARRIVALS]:
            seat, has_left = self._seats[arrival.agent], arrival.terminated or arrival.truncated
            own = arrival.info
            if self._after_move[seat]:  # some games clear an agent's `info` before its next turn
                own, self._after_move[seat] = {**self._after_move[seat], **own}, {}
            if is_first_turn := seat in self._waiting:
                self._waiting.remove(seat)
            if self._rules and (has_left or not is_first_turn):
                self._kpis.add(own, seat)
            if has_left:
                self._final[seat] = kpi_values(own, self._info_keys)

    def logged(self) -> dict[str, float]:
        """Returns the episode's values so far. A key is the agent's index, a slash, and the value's name."""
        return {
            f"{seat}/{name}": value
            for seat, final in enumerate(self._final)
            for name, value in (final | self._kpis.logged(seat) if self._rules else final).items()
        }

    def get_state(self) -> dict[str, Any]:
        lists = {"final": self._final, "after_move": self._after_move, "waiting": self._waiting}
        return {"seats": self._kpis.get_state()} | copy.deepcopy(lists)

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Restores the totals. If `state` is None, the KPIs get no value for the running episode."""
        self.begin()
        self._kpis.set_state(state and state["seats"])
        if state:
            self._final, self._after_move = list(state["final"]), list(state["after_move"])
            self._waiting = list(state["waiting"])


def mean_over_seats(logged: Mapping[str, float], counted: np.ndarray, rules: Rules) -> dict[str, float]:
    """Averages each value from `SeatKpis.logged` over the agents that are marked in `counted`.

    An agent that has no value is skipped, except that it counts as 0 for a KPI whose rule is `sum`.
    """
    values: dict[str, list[float]] = defaultdict(list)
    for key, value in logged.items():
        seat, _, name = key.partition("/")
        values[name] += [value] if counted[int(seat)] else []
    sums, seats = empty_sums(rules), max(int(counted.sum()), 1)
    return {
        name: sum(own) / seats if name in sums else statistics.fmean(own)
        for name, own in values.items()
        if own or name in sums
    }
