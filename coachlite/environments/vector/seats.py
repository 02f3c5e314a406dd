"""A team's seats in all the copies of a game, as if each were a copy of a single agent's environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.game import GIVEN, IDENTITY, STATE, Game, identity_of, without
from coachlite.environments.spaces.observations import scaled


class Seats:
    """Rows are ordered by copy, and then by agent. `spaces` are those of the policy in these seats."""

    def __init__(self, game: Game, agents: Sequence[int], spaces: Spaces) -> None:
        self.agents, self.spaces = np.array(agents), spaces
        observations = spaces.observations
        self._own_size = without(observations, IDENTITY, STATE).shape[0]
        self._state_start = without(observations, STATE).shape[0]
        self._identities = np.array([identity_of(observations, game.agents[agent]) for agent in agents])
        self._state_fields: list[str] = []
        if game.reads_state and self._state_start < observations.shape[0]:
            everyones = [f"observation_{agent}" for agent in range(len(game.agents))]
            self._state_fields = ["state"] if game.state else everyones
        self._masks = [f"mask_{agent}" if game.spaces[agent].has_mask else None for agent in agents]
        spans = game.actions.spans
        self._action_columns = np.array(
            [np.arange(spans[agent].start, spans[agent].stop) for agent in agents]
        )

    def column(self, by_agent: np.ndarray) -> np.ndarray:
        """From [copy, agent] to a value for each row."""
        return by_agent[:, self.agents].ravel()

    def observations(self, records: np.ndarray) -> np.ndarray:
        observations = self.spaces.observations
        rows = np.empty((len(records), len(self.agents), *observations.shape), observations.dtype)
        converted: Any = np.asarray if observations.dtype is np.uint8 else scaled
        for seat, agent in enumerate(self.agents.tolist()):
            rows[:, seat, : self._own_size] = converted(records[f"observation_{agent}"])
        if self._identities.size:
            rows[:, :, self._own_size :] = self._identities
        if self._state_fields:
            state = np.concatenate([converted(records[name]) for name in self._state_fields], 1)
            rows[:, :, self._state_start :] = state[:, None]
        return rows.reshape(-1, *observations.shape)

    def masks(self, records: np.ndarray) -> np.ndarray | None:
        """The mask of an agent whose turn it is not may allow no action."""
        if not (self.spaces.masked or any(self._masks)):
            return None
        rows = np.ones((len(records), len(self.agents), self.spaces.actions.size), bool)
        for seat, name in enumerate(self._masks):
            if name:
                rows[:, seat] = records[name]
        return rows.reshape(-1, rows.shape[2])

    def inputs(self, records: np.ndarray, first_turns: np.ndarray) -> PolicyInput:
        return PolicyInput(self.observations(records), self.masks(records), None, self.column(first_turns))

    def place(self, joint: np.ndarray, rows: np.ndarray, actions: np.ndarray) -> None:
        """Writes these rows' actions into the copies' joint actions."""
        copies, seats = np.divmod(rows, len(self.agents))
        joint[copies, self.agents[seats]] = GIVEN
        joint[copies[:, None], self._action_columns[seats]] = actions.reshape(len(rows), -1)


class Standings:
    """Each agent's return in the current episodes. The attributes are [copy, agent], and saved by name."""

    def __init__(self, num_envs: int, agents: int) -> None:
        self.returns = np.zeros((num_envs, agents))
        self.took_part = np.zeros((num_envs, agents), bool)
        self.is_new = np.ones((num_envs, agents), bool)  # the agent has not acted since it joined

    def begin(self, copies: np.ndarray, records: np.ndarray) -> None:
        self.returns[copies], self.took_part[copies] = records["reward"], records["acts"]
        self.is_new[copies] = True

    def add(self, copies: Any, before: np.ndarray, after: np.ndarray) -> None:
        has_left = after["terminated"] | after["truncated"]
        self.returns[copies] += after["reward"]
        self.took_part[copies] |= after["acts"] | has_left
        self.is_new[copies] = (self.is_new[copies] & ~before["acts"]) | has_left

    def mean_returns(self, copies: Any, agents: np.ndarray) -> np.ndarray:
        """The mean over the marked agents that took part, or NaN for a copy in which none did."""
        counted = self.took_part[copies] & agents
        count = counted.sum(-1)
        return (self.returns[copies] * counted).sum(-1) / np.where(count, count, np.nan)

    def results(self, copies: np.ndarray, sides: np.ndarray, own: np.ndarray) -> np.ndarray:
        """For each copy, 1, 0 or -1 as its `own` side beat, tied or lost to the best of the other sides."""
        returns = np.nan_to_num(np.stack([self.mean_returns(copies, side) for side in sides], 1), nan=-np.inf)
        is_own = np.arange(len(sides)) == own[:, None]
        ours, theirs = returns[is_own], np.where(is_own, -np.inf, returns).max(1)
        return np.where(np.isclose(ours, theirs, rtol=1e-9, atol=0), 0, np.where(ours > theirs, 1, -1))
