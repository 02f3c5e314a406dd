"""Putting together the joint action of a step, from all the policies that sit at the game."""

from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import Game
from coachlite.environments.vector.seats import Seats, Standings
from coachlite.memories.minibatches import Columns
from coachlite.policy.exploration.policies import Exploration


class Turn:
    """The copies that are to step. `actions` begin as those of the teams that chance or a rule plays for."""

    def __init__(self, game: Game, copies: np.ndarray, records: np.ndarray, standings: Standings) -> None:
        self.copies, self.records, self.acts = copies, records, records["acts"]
        self.actions = game.actions.by_stand_ins(len(copies))
        self._first_turns = standings.is_new[copies] & self.acts
        self._inputs: dict[Seats, PolicyInput] = {}

    def inputs(self, seats: Seats) -> PolicyInput:
        if seats not in self._inputs:
            self._inputs[seats] = seats.inputs(self.records, self._first_turns)
        return self._inputs[seats]


class Decisions(NamedTuple):
    rows: np.ndarray
    inputs: PolicyInput
    actions: np.ndarray
    action_info: Columns


class Seated:
    """Lets a policy act for some of its seats in one batch, and keeps each seat's recurrent state."""

    def __init__(self, seats: Seats, num_envs: int) -> None:
        self.seats, self._num_envs = seats, num_envs
        self.recurrent_state: np.ndarray | None = None

    def act(self, policy: Any, exploration: Exploration, turn: Turn, which: np.ndarray) -> Decisions | None:
        """`which` marks its agents, in all the copies or as [copy, agent]."""
        seats, count = self.seats, len(self.seats.agents)
        if not len(rows := np.flatnonzero(seats.column(turn.acts & which))):
            return None
        everyones = turn.inputs(seats)
        is_whole = len(rows) == len(everyones.observation)
        inputs = everyones if is_whole else everyones.rows(rows)
        asked, pads = rows, not (is_whole or exploration.treats_rows_alike)
        if pads:  # it keeps something for each row, so the seats that wait are asked too
            asked = np.arange(len(everyones.observation))
            if (masks := everyones.action_mask) is not None:
                everyones = everyones._replace(action_mask=masks | ~np.isin(asked, rows)[:, None])

        def slots(rows: np.ndarray) -> np.ndarray:
            return turn.copies[rows // count] * count + rows % count

        memory = self.recurrent_state
        exploration.recurrent_state = None if memory is None else memory[slots(asked)]
        actions, action_info = policy.choose(everyones if pads else inputs, exploration)
        kept: Any = rows if pads else slice(None)
        if (after := exploration.recurrent_state) is not None:
            if memory is None:
                memory = self.recurrent_state = np.zeros(
                    (self._num_envs * count, after.shape[1]), after.dtype
                )
            memory[slots(rows)] = after[kept]
        seats.place(turn.actions, rows, actions[kept])
        return Decisions(
            rows,
            inputs,
            actions[kept],
            {name: np.asarray(each)[kept] for name, each in action_info.items()},
        )
