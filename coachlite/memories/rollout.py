"""Buffers for newly collected transitions, and the minibatches that an on-policy agent makes of them.

A collection period is the steps that are collected between two rounds of learning. A seat is one agent in one
copy of a multi-agent environment.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from coachlite.memories.minibatches import (
    AUTORESET,
    FOLDED,
    INTRINSIC_REWARD,
    Columns,
    Minibatches,
    RewardRule,
    joined,
)

# This column says which seat (one agent in one copy of the environment) each transition belongs to.
SEAT = "seat"
_LONGEST_WAIT = 256  # an unfinished episode goes to replay once it has this many transitions


class RecentSteps:
    """Holds a single-agent run's transitions until the current collection period ends."""

    def __init__(self, heatup_steps: int = 0) -> None:
        self._heatup_steps = heatup_steps
        self._steps: list[dict[str, Any]] = []

    def add(self, transitions: dict[str, Any]) -> None:
        self._steps.append(transitions)

    def periods(self, end: int) -> Iterator[tuple[Columns, bool]]:
        """Yields the steps of the collection period that ends at step `end`, and whether it is in heat-up.

        With many copies of the environment, one step of them all can complete several periods. The first of
        those periods then gets all the steps, and the others get none.
        """
        yield self.take(), end <= self._heatup_steps

    def take(self) -> Columns:
        """Removes the steps and returns them as columns of [time, environment, ...]."""
        columns, self._steps = self.get_state(), []
        return columns

    def get_state(self) -> Columns:
        examples: dict[str, Any] = {}
        for step in self._steps:
            examples |= step
        columns = {}
        for name, example in examples.items():
            # The extra arrays that an agent returns with its actions may be missing at some steps.
            column = np.array(
                [step[name] if name in step else np.zeros_like(example) for step in self._steps]
            )
            columns[name] = column.astype(np.float32) if column.dtype == np.float64 else column
        return columns

    def set_state(self, state: Columns) -> None:
        self._steps = [dict(zip(state, rows, strict=True)) for rows in zip(*state.values(), strict=True)]


def rollout_minibatches(
    steps: Columns,
    *,
    discount: float,
    rewards: RewardRule,
    epochs: int,
    batch_size: int | None,
    rng: np.random.Generator,
    sequence_steps: int = 1,
) -> Minibatches:
    """Turns a rollout into shuffled minibatches for all epochs.

    It adds the column `continues`: 1 where the next row belongs to the same episode, and otherwise 0.
    """
    starts = steps["episode_start"]
    columns = {name: column for name, column in steps.items() if name not in FOLDED}
    columns["reward"] = rewards(steps["reward"], steps.get(INTRINSIC_REWARD))
    columns["discount"] = np.where(steps["terminated"], 0, discount).astype(np.float32)
    columns["continues"] = np.concatenate([~starts[1:], np.zeros_like(starts[:1])]).astype(np.float32)
    columns["weight"] = np.ones(starts.shape, np.float32)
    sequences, per_batch = starts.size // sequence_steps, (batch_size or starts.size) // sequence_steps
    among = None
    if (resets := steps.get(AUTORESET)) is not None:
        # Steps that were spent on resetting are left out of the minibatches. A recurrent network's sequences
        # cannot skip a step, so these steps also get a weight of 0.
        columns["weight"][resets], columns["reward"][resets], columns["discount"][resets] = 0, 0, 1
        among = np.flatnonzero(~resets) if sequence_steps == 1 and not resets.all() else None
    chosen = shuffled_minibatches(sequences, per_batch, epochs, rng, among)
    return Minibatches(columns, rows_of_sequences(chosen, sequence_steps, num_envs=starts.shape[1]))


def rows_of_sequences(sequences: np.ndarray, steps: int, *, num_envs: int) -> np.ndarray:
    """Converts the sequences that each update trains on to row indices in the flattened rollout.

    A sequence is `steps` consecutive steps of one environment. An update's rows are ordered by time.
    """
    if steps == 1:
        return sequences
    stretch, environment = np.divmod(sequences[:, None], num_envs)
    time = stretch * steps + np.arange(steps, dtype=np.int32)[:, None]
    return (time * num_envs + environment).reshape(len(sequences), -1)


def shuffled_minibatches(
    rows: int, batch_size: int, epochs: int, rng: np.random.Generator, among: np.ndarray | None = None
) -> np.ndarray:
    """Splits each epoch's shuffled rows into minibatches of equal size.

    For example, 65 rows with a batch size of 64 make two minibatches of 33, and one row is used twice. If
    `among` is given, only the rows that it lists are used. They are repeated as needed, so that the result
    has the same shape as without `among`.
    """
    count = math.ceil(rows / batch_size)
    size = math.ceil(rows / count)
    orders = np.array([rng.permutation(rows if among is None else among) for _ in range(epochs)], np.int32)
    return orders.take(np.arange(count * size), axis=1, mode="wrap").reshape(-1, size)


class SeatRollouts:
    """Collects a team's transitions into rollouts with the axes [time, column].

    A seat is one agent in one copy of the environment. The transitions of each seat stay consecutive in the
    rollout. If all seats act at every step, each seat fills one column.
    """

    def __init__(self, steps: int, columns: int, heatup_steps: int = 0) -> None:
        self._shape, self.size = (columns, steps), steps * columns
        self._ready: list[Columns] = []
        self._count = 0
        self._heatup_steps, self._period_began = heatup_steps, 0  # both count environment steps

    def add(self, transitions: Columns) -> None:
        self._ready.append(transitions)
        self._count += len(transitions[SEAT])

    def periods(self, end: int) -> Iterator[tuple[Columns, bool]]:
        """Yields the steps of each complete collection period, and whether the period began in heat-up.

        `end` is the number of environment steps so far.
        """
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
        # Where a column changes from one player's transitions to another's, reset the recurrent state.
        if "remembers" in steps:
            steps["remembers"][1:][changes] = 0
        return steps

    def get_state(self) -> dict[str, Any]:
        return {"ready": [joined(self._ready)] if self._ready else [], "period_began": self._period_began}

    def set_state(self, state: dict[str, Any]) -> None:
        self._ready, self._period_began = state["ready"], state["period_began"]
        self._count = sum(len(rows[SEAT]) for rows in self._ready)


class SeatEpisodes(SeatRollouts):
    """Collects a team's transitions for replay, as one episode after another.

    Replay needs the steps of an episode in consecutive rows to compute n-step returns.
    """

    def __init__(self, steps: int, heatup_steps: int = 0) -> None:
        super().__init__(steps, 1, heatup_steps)
        self._under_way: dict[int, list[Columns]] = defaultdict(list)

    def add(self, transitions: Columns) -> None:
        ends = transitions["terminated"] | transitions["truncated"]
        flags = transitions[SEAT].tolist(), transitions["episode_start"].tolist(), ends.tolist()
        for row, (seat, starts, is_over) in enumerate(zip(*flags, strict=True)):
            # If the environment was restarted, this player's previous episode may be unfinished.
            if starts:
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
