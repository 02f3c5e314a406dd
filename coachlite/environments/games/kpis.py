"""A game's KPIs, `is_success` and `env.info_keys`, which are kept for each seat and averaged afterwards.

Only the trainer or the evaluator knows which seats count in an episode.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from coachlite.environments.games.pettingzoo import AFTER_MOVE, ARRIVALS
from coachlite.environments.kpis import EpisodeKpis, Rules, empty_sums, kpi_values


class SeatKpis:
    """A seat has one value for each of its moves, so turns and simultaneous moves count alike."""

    def __init__(
        self, agents: Sequence[Any], rules: Rules, info_keys: Iterable[str], *, trains: bool
    ) -> None:
        self._seats = {agent: seat for seat, agent in enumerate(agents)}
        self._rules, self._info_keys = rules, dict.fromkeys(info_keys, "last")
        self._kpis = [EpisodeKpis(rules, trains=trains) for _ in agents]
        self.begin()

    def begin(self) -> None:
        for each in self._kpis:
            each.begin()
        self._final: list[dict[str, float]] = [{} for _ in self._kpis]  # the `info_keys`, as each seat left
        self._after_move: list[dict[str, float]] = [{} for _ in self._kpis]
        self._waiting: list[int] = []

    def skip_first_turns(self, agents: Iterable[Any]) -> None:
        """These wait for their first turn, whose `info` counts no more than that of a reset."""
        self._waiting = [self._seats[agent] for agent in agents if agent in self._seats]

    def add(self, info: Mapping[str, Any]) -> None:
        if info[AFTER_MOVE]:
            agent, entries = info[AFTER_MOVE]
            self._after_move[self._seats[agent]] = kpi_values(entries, {**self._rules, **self._info_keys})
        for arrival in info[ARRIVALS]:
            seat, has_left = self._seats[arrival.agent], arrival.terminated or arrival.truncated
            own = arrival.info
            if self._after_move[seat]:  # for a game that clears the agent's `info` before its next turn
                own, self._after_move[seat] = {**self._after_move[seat], **own}, {}
            if is_first_turn := seat in self._waiting:
                self._waiting.remove(seat)
            if self._rules and (has_left or not is_first_turn):
                self._kpis[seat].add(own)
            if has_left:
                self._final[seat] = kpi_values(own, self._info_keys)

    def logged(self) -> dict[str, float]:
        """For the episode so far, with the seat before each name, as `mean_over_seats` takes it."""
        return {
            f"{seat}/{name}": value
            for seat, (final, kpis) in enumerate(zip(self._final, self._kpis, strict=True))
            for name, value in (final | kpis.logged()).items()
        }

    def get_state(self) -> dict[str, Any]:
        return {
            "seats": [each.get_state() for each in self._kpis],
            "final": list(self._final),
            "after_move": list(self._after_move),
            "waiting": list(self._waiting),
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Without the seats' state, the KPIs have no value in this episode."""
        self.begin()
        state = state if state and "seats" in state else None
        for seat, each in enumerate(self._kpis):
            each.set_state(state and state["seats"][seat])
        if state:
            self._final, self._after_move = list(state["final"]), list(state["after_move"])
            self._waiting = list(state["waiting"])


def mean_over_seats(logged: Mapping[str, float], counted: np.ndarray, rules: Rules) -> dict[str, float]:
    """Over the seats that `counted` marks. One with no value counts only in a sum, as 0."""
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
