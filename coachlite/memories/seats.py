"""Lays out a team's transitions, which its seats complete at uneven times, as [time, copy, ...] columns.

A seat is one agent in one copy of a game.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from coachlite.memories.minibatches import Columns, joined

SEAT = "seat"  # the column that holds the number of each transition's seat
_LONGEST_WAIT = 256  # an unfinished episode goes to replay once it has this many transitions


class SeatRollouts:
    """Gives rollouts of [time, column], in which each seat's transitions are consecutive.

    If all seats act at every step, each seat fills one column.
    """

    def __init__(self, steps: int, columns: int, heatup_steps: int = 0) -> None:
        self._shape, self.size = (columns, steps), steps * columns
        self._ready: list[Columns] = []
        self._count = 0
        self._heatup_steps, self._period_began = heatup_steps, 0  # in the environment's steps

    def add(self, transitions: Columns) -> None:
        self._ready.append(transitions)
        self._count += len(transitions[SEAT])

    def periods(self, end: int) -> Iterator[tuple[Columns, bool]]:
        """The steps of each period that is complete at step `end`, and whether it began during heat-up."""
        while self._count >= self.size:
            began, self._period_began = self._period_began, end
            yield self.take(), began < self._heatup_steps

    def _take_oldest(self) -> Columns:
        rows, self._count = joined(self._ready), self._count - self.size
        self._ready = [{name: column[self.size :] for name, column in rows.items()}] if self._count else []
        return {name: column[: self.size] for name, column in rows.items()}

    def take(self) -> Columns:
        rows = self._take_oldest()
        order = np.argsort(rows[SEAT], kind="stable").reshape(self._shape).T
        steps = {name: column[order] for name, column in rows.items()}
        seats = steps.pop(SEAT)
        changes = seats[1:] != seats[:-1]
        steps["truncated"][:-1] |= changes & ~steps["terminated"][:-1]
        steps["episode_start"][1:] |= changes
        if "remembers" in steps:  # a recurrent policy must not carry its state from one seat to another
            steps["remembers"][1:][changes] = 0
        return steps

    def get_state(self) -> dict[str, Any]:
        return {"ready": [joined(self._ready)] if self._ready else [], "period_began": self._period_began}

    def set_state(self, state: dict[str, Any]) -> None:
        self._ready, self._period_began = state["ready"], state["period_began"]
        self._count = sum(len(rows[SEAT]) for rows in self._ready)


class SeatEpisodes(SeatRollouts):
    """Gives one column of whole episodes, one after another, so that replay can find n-step successors."""

    def __init__(self, steps: int, heatup_steps: int = 0) -> None:
        super().__init__(steps, 1, heatup_steps)
        self._under_way: dict[int, list[Columns]] = defaultdict(list)

    def add(self, transitions: Columns) -> None:
        ends = transitions["terminated"] | transitions["truncated"]
        flags = transitions[SEAT].tolist(), transitions["episode_start"].tolist(), ends.tolist()
        for row, (seat, starts, is_over) in enumerate(zip(*flags, strict=True)):
            if starts:  # a restart may have left the seat's previous episode unfinished
                self._release(seat)
            self._under_way[seat].append(
                {name: column[row : row + 1] for name, column in transitions.items()}
            )
            if is_over or len(self._under_way[seat]) == _LONGEST_WAIT:
                self._release(seat)

    def _release(self, seat: int) -> None:
        if rows := self._under_way.pop(seat, None):
            episode = {name: column.copy() for name, column in joined(rows).items()}
            episode["episode_start"][0] = True
            episode["truncated"][-1] |= ~episode["terminated"][-1]
            super().add(episode)

    def take(self) -> Columns:
        return {name: column[:, None].copy() for name, column in self._take_oldest().items() if name != SEAT}

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"under_way": [joined(rows) for rows in self._under_way.values()]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for episode in state["under_way"]:
            self.add(episode)
