"""Training in multi-agent games: which policy controls each agent, and which team gets each transition.

A seat is one agent in one of the parallel copies of the game.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.sections import LearnerSettings, TuningParameters
from coachlite.config.teams import SelfPlaySettings
from coachlite.environments.kpis import mean_over_seats
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import Game
from coachlite.environments.vector.collector import Choice
from coachlite.evaluation.games import GamePlayers
from coachlite.evaluation.lineup import Decisions, GameLineup, Player, Seats, Standings
from coachlite.evaluation.sides import sides_of
from coachlite.memories.minibatches import AUTORESET, Columns
from coachlite.memories.rollout import SEAT, SeatEpisodes, SeatRollouts
from coachlite.policy.exploration.policies import drawing
from coachlite.policy.network import NetworkPolicy
from coachlite.runs.results import Episodes
from coachlite.system.seeds import stream
from coachlite.training.actor import Explorations, Policies, Seating, State, TeamTransitions

log = logging.getLogger(__name__)

# In `Pool.opponents`, this marks a game in which the latest policy plays itself instead of a snapshot.
LATEST = -1
FIRST_RATING = 1200.0
_RATING_STEP = 4.0  # Elo's K factor. It is small because training plays so many games
_STORED = "snapshots", "taken", "rating", "opponents", "own_sides"


class Pool:
    """Self-play's snapshots of earlier policies, as in ML-Agents (Juliani et al., 2020).

    In an episode against a snapshot, the learning policy plays one side and the snapshot plays the rest.
    """

    def __init__(
        self,
        settings: SelfPlaySettings,
        members: Mapping[str, Any],
        seats: dict[str, Seats],
        sides: np.ndarray,
        num_envs: int,
        seed: int,
    ) -> None:
        self.settings, self._members, self._seats, self._sides = settings, members, seats, sides
        self._rng = stream(seed, "pool")
        self._explorations = {
            name: drawing(member.policy_settings.has_values, member.spaces.actions, self._rng)
            for name, member in members.items()
        }
        # A ring buffer of snapshots. Each is a dict with the keys `step`, `rating` and `teams`.
        self.snapshots: list[dict[str, Any]] = []
        # The snapshots' policies, keyed by the index in `snapshots` and then by team.
        self._policies: dict[int, dict[str, Any]] = {}
        # Extra agents, keyed by snapshot index and team, to run the policies that need TensorFlow.
        self._copies: dict[tuple[int, str], Any] = {}
        self.taken, self.rating = 0, FIRST_RATING
        self.opponents, self.own_sides = np.full(num_envs, LATEST), np.zeros(num_envs, np.int64)

    def add_if_due(self, step: int) -> None:
        last = self.snapshots[(self.taken - 1) % self.settings.pool]["step"] if self.snapshots else None
        every = self.settings.snapshot_every
        if last is None or step // every > last // every:
            teams = {name: member.weights.policy_state() for name, member in self._members.items()}
            slot, self.taken = self.taken % self.settings.pool, self.taken + 1
            self.snapshots[slot : slot + 1] = [
                {"step": step, "rating": self.rating, "teams": copy.deepcopy(teams)}
            ]
            self._load(slot)

    def _load(self, slot: int) -> None:
        policies = self._policies.setdefault(slot, {})
        for name, state in self.snapshots[slot]["teams"].items():
            if state["description"]:
                policies[name] = NetworkPolicy.from_state(state)
            else:
                agent = self._copies.get((slot, name)) or self._members[name].weights.untrained_agent()
                agent.weights.load_policy(state)
                self._copies[slot, name], policies[name] = agent, agent.current_policy()

    def begin(self, copies: np.ndarray) -> np.ndarray:
        """Draws an opponent for the new episode in each of these copies of the game.

        Returns a [copy, agent] mask of the agents whose transitions will be used for learning.
        """
        is_latest = self._rng.random(len(copies)) < self.settings.latest_share
        drawn = self._rng.integers(len(self.snapshots), size=len(copies))
        self.opponents[copies] = np.where(is_latest, LATEST, drawn)
        self.own_sides[copies] = sides = self._rng.integers(len(self._sides), size=len(copies))
        return np.where(is_latest[:, None], self._sides.any(0), self._sides[sides])

    def players(self, to_move: np.ndarray) -> Iterator[Player]:
        """Yields a `Player` for each team of each snapshot that has a move to make.

        `to_move` is a [game copy, agent] mask of the opponents whose turn it is.
        """
        theirs = to_move & self._sides.any(0)
        for slot in np.unique(self.opponents[theirs.any(1)]).tolist():
            where = theirs & (self.opponents == slot)[:, None]
            for name, policy in self._policies[slot].items():
                yield Player(policy, self._explorations[name], self._seats[name], where)

    def rate(self, copies: np.ndarray, standings: Standings) -> None:
        """Updates the learning policy's rating (Elo, 1978) with the results of the games that just ended.

        `copies` holds the indices of those games. A snapshot's rating never changes.
        """
        if not len(copies := copies[self.opponents[copies] != LATEST]):
            return
        results = standings.results(copies, self._sides, self.own_sides[copies])
        for slot, result in zip(self.opponents[copies].tolist(), results.tolist(), strict=True):
            expected = 1 / (1 + 10 ** ((self.snapshots[slot]["rating"] - self.rating) / 400))
            self.rating += _RATING_STEP * ((result + 1) / 2 - expected)

    def get_state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _STORED},
            "random": self._rng.bit_generator.state,
            "recurrent_states": {name: each.recurrent_state for name, each in self._explorations.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _STORED})
        self._rng.bit_generator.state = state["random"]
        for name, exploration in self._explorations.items():
            exploration.recurrent_state = state["recurrent_states"][name]
        for slot in range(len(self.snapshots)):
            self._load(slot)


def seat_buffer(team: LearnerSettings, heatup_steps: int) -> SeatRollouts:
    """Makes the buffer that holds a team's transitions until there are enough for an update."""
    if isinstance(team.agent, ReplayAgentSettings):
        return SeatEpisodes(team.agent.train_every, heatup_steps)
    return SeatRollouts(team.agent.rollout_steps_per_env, team.env.num_envs, heatup_steps)


def warn_of_idle_teams(learners: Mapping[str, Any]) -> None:
    for team, learner in learners.items():
        if not learner.updates:
            log.warning(
                "The team %s has learned nothing: after heat-up, its agents never made the %s moves "
                "that its first update needs. Train for longer.",
                team,
                f"{learner.pending.size:,}",
            )


class OpenTransitions:
    """A team's transitions that have an observation and an action, but no outcome yet.

    A transition is completed when its agent gets another turn or leaves the game.
    """

    def __init__(self, seats: Seats, num_envs: int) -> None:
        self.seats = seats
        self.is_open = np.zeros(num_envs * len(seats.agents), bool)
        self.columns: Columns = {}

    def forget(self, copies: np.ndarray) -> None:
        """Drops any unfinished transitions in these copies of the game. A crash can leave some behind."""
        self.is_open.reshape(-1, len(self.seats.agents))[copies] = False

    def open(self, decisions: Decisions) -> None:
        rows, before, actions, action_info = decisions
        new = {"observation": before.observation, "episode_start": before.episode_start, "action": actions}
        new = action_info | new | ({} if before.action_mask is None else {"action_mask": before.action_mask})
        for name in new.keys() - self.columns.keys():
            dtype = np.float32 if new[name].dtype == np.float64 else new[name].dtype
            self.columns[name] = np.zeros((len(self.is_open), *new[name].shape[1:]), dtype)
        for name, column in self.columns.items():
            # A key of `action_info` may be absent at some steps. Store 0 for those.
            column[rows] = new.get(name, 0)
        self.is_open[rows] = True

    def close(self, records: np.ndarray) -> Columns | None:
        """Completes and returns the transitions of the agents that have a new turn or have left the game.

        Returns None if there are no such agents.
        """
        seats = self.seats
        terminated, truncated = seats.column(records["terminated"]), seats.column(records["truncated"])
        has_arrived = seats.column(records["acts"]) | terminated | truncated
        if not len(rows := np.flatnonzero(self.is_open & has_arrived)):
            return None
        self.is_open[rows] = False
        masks = seats.masks(records)
        return {name: self.columns[name][rows] for name in sorted(self.columns)} | {
            SEAT: rows,
            "reward": seats.column(records["reward"])[rows].astype(np.float32),
            "terminated": terminated[rows],
            "truncated": truncated[rows],
            "next_observation": seats.observations(records)[rows],
            **({} if masks is None else {"next_action_mask": masks[rows]}),
        }


class GameSeating(Seating):
    """Assigns each agent in a game to a learning team, a self-play snapshot or an earlier run's policy."""

    def __init__(self, parameters: TuningParameters, members: Mapping[str, Any]) -> None:
        game: Game = parameters.spaces
        self._game, self._kpis, num_envs = game, parameters.env.kpis, parameters.env.num_envs
        seats = {name: Seats(game, game.teams[name].agents, each.spaces) for name, each in members.items()}
        self._open = {name: OpenTransitions(own, num_envs) for name, own in seats.items()}
        self._pool = None
        if parameters.self_play:
            sides = sides_of(game, parameters.self_play)
            self._pool = Pool(parameters.self_play, members, seats, sides, num_envs, parameters.seed)
        others = GamePlayers(game, parameters.env, parameters.command, parameters.expect.opponent)
        others.keep_other_runs()
        # Teams that do not learn still sample their actions. If they were deterministic, a learning team
        # could win by memorising one sequence of moves.
        self._rng = rng = stream(parameters.seed, "fixed teams")
        self._fixed = [
            Player(
                policy,
                drawing(policy.settings.has_values, policy.spaces.actions, rng),
                Seats(game, agents, policy.spaces),
            )
            for agents, policy in others.fixed_teams().items()
        ]
        self._copies, self._lineup = np.arange(num_envs), GameLineup(game, num_envs)
        self._agents = {name: game.among(team.agents) for name, team in game.teams.items()}
        # A [game copy, agent] mask of the agents that are learning in the current episodes.
        self._learns = np.tile(np.any([self._agents[name] for name in members], 0), (num_envs, 1))
        # For each team: the sum of its episode returns since the last log, and the number of those episodes.
        self._team_returns = np.zeros((len(game.teams), 2))

    def choose(
        self, inputs: PolicyInput, policies: Policies, explorations: Explorations, step: int
    ) -> Choice:
        if len(begun := np.flatnonzero(inputs.episode_start)):
            for transitions in self._open.values():
                transitions.forget(begun)
        others = self._fixed
        if self._pool:
            self._pool.add_if_due(step)
            if len(begun):
                self._learns[begun] = self._pool.begin(begun)
            to_move = self._game.records(inputs.observation)["acts"] & ~self._learns
            others = [*self._pool.players(to_move), *others]
        learners = [
            Player(policies[name], explorations[name], own.seats, self._learns)
            for name, own in self._open.items()
        ]
        actions, decisions = self._lineup.act(self._copies, inputs, learners + others)
        for transitions, own in zip(self._open.values(), decisions, strict=False):
            if own:
                transitions.open(own)
        return actions, {}

    def split(self, rows: Columns, episodes: Episodes | None) -> tuple[TeamTransitions, Episodes | None]:
        completed = []
        if rows:
            after, has_failed = rows["next_observation"], rows.get(AUTORESET)
            if has_failed is not None:
                # A copy of the game that crashed took no step. Zero its next observation, which also holds
                # the agents' rewards and turn flags.
                after = after.copy()
                after[has_failed] = 0
            self._lineup.see(slice(None), rows["observation"], after)
            records = self._game.records(after)
            completed = [(name, own) for name, each in self._open.items() if (own := each.close(records))]
            if episodes and self._pool:
                copies = (
                    episodes.copies if has_failed is None else episodes.copies[~has_failed[episodes.copies]]
                )
                self._pool.rate(copies, self._lineup.standings)
        return completed, self._scored(episodes) if episodes else None

    def _scored(self, episodes: Episodes) -> Episodes:
        """Sets each episode's return and KPIs to the means over the agents that learned in it."""
        copies, standings = episodes.copies, self._lineup.standings
        learns = self._learns[copies]
        for row, (name, agents) in enumerate(self._agents.items()):
            returns = standings.mean_returns(copies, agents & learns if name in self._open else agents)
            self._team_returns[row] += np.nansum(returns), np.count_nonzero(~np.isnan(returns))
        counted = self._learns & standings.took_part
        info = {copy: mean_over_seats(own, counted[copy], self._kpis) for copy, own in episodes.info.items()}
        returns = np.nan_to_num(standings.mean_returns(copies, learns))
        return dataclasses.replace(episodes, returns=returns, info=info)

    def signals(self) -> dict[str, float]:
        sums = zip(self._agents, self._team_returns.tolist(), strict=True)
        signals = {f"{name}/episode_return": total / count for name, (total, count) in sums if count}
        self._team_returns[:] = 0
        return signals | ({"rating": self._pool.rating} if self._pool else {})

    def get_state(self) -> State:
        return {
            "open_transitions": {
                name: {"is_open": own.is_open, "columns": own.columns} for name, own in self._open.items()
            },
            "pool": self._pool and self._pool.get_state(),
            "standings": vars(self._lineup.standings),
            "learns": self._learns,
            "team_returns": self._team_returns,
            "fixed_random": self._rng.bit_generator.state,
            "fixed_recurrent_states": [player.exploration.recurrent_state for player in self._fixed],
        }

    def set_state(self, state: State) -> None:
        for name, own in self._open.items():
            vars(own).update(state["open_transitions"][name])
        if self._pool:
            self._pool.set_state(state["pool"])
        vars(self._lineup.standings).update(state["standings"])
        self._learns, self._team_returns = state["learns"], state["team_returns"]
        self._rng.bit_generator.state = state["fixed_random"]
        for player, memory in zip(self._fixed, state["fixed_recurrent_states"], strict=True):
            player.exploration.recurrent_state = memory
