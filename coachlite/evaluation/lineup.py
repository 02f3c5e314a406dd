"""Asks the players for their actions at one step, for a single agent or a game. Training uses this too."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.game import CHANCE, GIVEN, IDENTITY, STATE, Game, identity_of, without
from coachlite.environments.spaces.observations import scaled
from coachlite.policy.baselines import RandomPolicy, RawPolicy, RulePolicy
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy


class Seats:
    """Converts between a game's observations and actions and those of one policy.

    The policy controls `agents` in every copy of the environment. A "seat" is one such agent in one copy. The
    policy's input has a row for each seat, ordered by copy and then by agent. `spaces` are the policy's
    observation and action spaces.
    """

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
        """Selects this policy's agents from an [environment, agent] array, and flattens the result."""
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
        """Returns the action masks for the policy. An agent waiting for its turn may have no legal action."""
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
        """Writes the policy's `actions` into `joint`, which holds all agents' actions in each environment.

        `rows` says which row of the policy's input each action belongs to.
        """
        copies, seats = np.divmod(rows, len(self.agents))
        joint[copies, self.agents[seats]] = GIVEN
        joint[copies[:, None], self._action_columns[seats]] = actions.reshape(len(rows), -1)


class Standings:
    """Each agent's return so far in the current episode, for every copy of the environment.

    The attributes have the shape [copy, agent]. Their names are also their keys in a checkpoint.
    """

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
        """Returns each environment's mean return over the `agents` that took part, or NaN if none did."""
        counted = self.took_part[copies] & agents
        count = counted.sum(-1)
        return (self.returns[copies] * counted).sum(-1) / np.where(count, count, np.nan)

    def results(self, copies: np.ndarray, sides: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Returns each game's result for the side `own`: 1 for a win, 0 for a draw and -1 for a loss.

        The side's mean return is compared with that of the best other side.
        """
        returns = np.nan_to_num(np.stack([self.mean_returns(copies, side) for side in sides], 1), nan=-np.inf)
        is_own = np.arange(len(sides)) == own[:, None]
        ours, theirs = returns[is_own], np.where(is_own, -np.inf, returns).max(1)
        return np.where(np.isclose(ours, theirs, rtol=1e-9, atol=0), 0, np.where(ours > theirs, 1, -1))


class Player(NamedTuple):
    """A policy with its exploration. The exploration also holds the policy's recurrent state."""

    policy: Policy
    exploration: Exploration
    seats: Any = None  # in a game, the `Seats` object for the agents that this player can control
    # A mask of the agents that this player controls in the current episodes. Its shape is [agent], or
    # [environment, agent] if that differs between the copies of the environment.
    where: Any = True

    def rows(self, which: np.ndarray) -> "Player":
        """Returns this player restricted to the copies of the environment that `which` selects."""
        return self._replace(where=self.where[which]) if getattr(self.where, "ndim", 0) == 2 else self


class Decisions(NamedTuple):
    """What one player saw and did at a step. Each field has a row for each action that it chose."""

    rows: np.ndarray
    inputs: PolicyInput
    actions: np.ndarray
    action_info: dict[str, Any]


class Lineup:
    """Chooses actions for a single agent: one player acts in every copy of the environment."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def raw_policies(self, players: Iterable[Player]) -> list[RawPolicy]:
        """Returns the policies that must be shown unfiltered observations before each step."""
        return [player.policy for player in players if isinstance(player.policy, RawPolicy)]

    def act(
        self, copies: np.ndarray, inputs: PolicyInput, players: Iterable[Player]
    ) -> tuple[np.ndarray, list[Decisions | None]]:
        """Returns an action for each of the environments in `copies`, and each player's `Decisions`.

        `inputs` has a row for each of those environments.
        """
        ((policy, exploration, _, _),) = players
        if len(copies) == self.num_envs or (memory := exploration.recurrent_state) is None:
            actions, action_info = policy.choose(inputs, exploration)
        else:
            exploration.recurrent_state = memory[copies]
            actions, action_info = policy.choose(inputs, exploration)
            memory = memory.copy()
            memory[copies] = exploration.recurrent_state
            exploration.recurrent_state = memory
        return actions, [Decisions(copies, inputs, actions, action_info)]

    def see(self, copies: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
        """Records a step of the environments in `copies`, given the observations before and after it."""


class GameLineup(Lineup):
    """Chooses actions in a game.

    An agent that no `Player` controls follows its team's hand-written rule, or plays at random if there is
    none.
    """

    def __init__(self, game: Game, num_envs: int) -> None:
        super().__init__(num_envs)
        self.game, self.standings = game, Standings(num_envs, len(game.agents))

    def raw_policies(self, players: Iterable[Player]) -> list[RawPolicy]:
        return []  # in a game, hand-written rules run inside the environment and get observations there

    def act(
        self, copies: np.ndarray, inputs: PolicyInput, players: Iterable[Player]
    ) -> tuple[np.ndarray, list[Decisions | None]]:
        records = self.game.records(inputs.observation)
        if len(begun := np.flatnonzero(inputs.episode_start)):
            self.standings.begin(copies[begun], records[begun])
        joint, acts = self.game.actions.defaults(len(copies)), records["acts"]
        first_turns = self.standings.is_new[copies] & acts
        # Caches the policy inputs, since a team's current policy and its self-play snapshots share one
        # `Seats`.
        seen: dict[Seats, PolicyInput] = {}
        decisions: list[Any] = [None] * len(players := list(players))
        for number, player in enumerate(players):
            seats = player.seats
            if not len(rows := np.flatnonzero(seats.column(acts & player.where))):
                continue
            if (chooser := self._chooser(player.policy)) is not None:
                joint[rows // len(seats.agents), seats.agents[rows % len(seats.agents)]] = chooser
                continue
            if seats not in seen:
                seen[seats] = seats.inputs(records, first_turns)
            decisions[number] = self._decide(player, copies, rows, seen[seats])
            seats.place(joint, rows, decisions[number].actions)
        return joint, decisions

    def _chooser(self, policy: Policy) -> int | None:
        """Returns the special action value that tells the environment to run a rule or to act at random.

        Returns None for any other policy. Rules and random players choose their actions inside the
        environment, so that replaying an episode repeats their moves.
        """
        if type(policy) is RulePolicy:
            return self.game.chooser(policy.source)
        return CHANCE if type(policy) is RandomPolicy else None

    def _decide(self, player: Player, copies: np.ndarray, rows: np.ndarray, seen: PolicyInput) -> Decisions:
        """Asks the player's policy for actions in the given `rows` of `seen`.

        `seen` has a row for each of the player's agents in each environment, including agents that are
        waiting for their turn.
        """
        policy, exploration, seats, _ = player
        is_whole, count = len(rows) == len(seen.observation), len(seats.agents)
        inputs = asked_inputs = seen if is_whole else seen.rows(rows)
        asked: np.ndarray = rows
        kept: Any = slice(None)
        if not (is_whole or exploration.treats_rows_alike):
            # This exploration keeps state for each row, so it must be given all rows, even those of waiting
            # agents. Their actions are discarded.
            asked, kept, asked_inputs = np.arange(len(seen.observation)), rows, seen
            if seen.action_mask is not None:
                asked_inputs = seen._replace(action_mask=seen.action_mask | ~np.isin(asked, rows)[:, None])

        def slots(rows: np.ndarray) -> np.ndarray:
            return copies[rows // count] * count + rows % count

        if (memory := exploration.recurrent_state) is not None:
            exploration.recurrent_state = memory[slots(asked)]
        actions, action_info = policy.choose(asked_inputs, exploration)
        if (after := exploration.recurrent_state) is not None:
            if memory is None:
                memory = np.zeros((self.num_envs * count, after.shape[1]), after.dtype)
            memory[slots(rows)] = after[kept]
            exploration.recurrent_state = memory
        action_info = {name: np.asarray(column)[kept] for name, column in action_info.items()}
        return Decisions(rows, inputs, actions[kept], action_info)

    def see(self, copies: Any, before: np.ndarray, after: np.ndarray) -> None:
        self.standings.add(copies, self.game.records(before), self.game.records(after))


def lineup_for(spaces: Any, num_envs: int) -> Lineup:
    """Returns a `GameLineup` if `spaces` is a `Game`, and otherwise a single agent's `Lineup`."""
    return GameLineup(spaces, num_envs) if isinstance(spaces, Game) else Lineup(num_envs)
