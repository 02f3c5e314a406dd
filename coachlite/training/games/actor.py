"""Acting in the training copies of a game, and turning its steps into each team's transitions."""

import dataclasses
from typing import Any

import numpy as np

from coachlite.environments.games.kpis import mean_over_seats
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import Game
from coachlite.environments.vector.collector import Choice
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.seats import Seats
from coachlite.evaluation.lineup import Decisions, GameLineup, Player
from coachlite.memories.minibatches import AUTORESET, Columns
from coachlite.memories.seats import OpenTransitions
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy, drawing
from coachlite.runs.results import Episodes
from coachlite.system.seeds import stream
from coachlite.training.actor import BaseActor, Explorer
from coachlite.training.games.opponents import keep_other_runs, trained_teams
from coachlite.training.games.self_play import Pool
from coachlite.training.games.updates import by_team


class _Learners:
    """A team that learns. A seat's transition runs from its action to its own next turn, or its leaving."""

    def __init__(self, agent: Any, seats: Seats, num_envs: int) -> None:
        self.agent, self.seats, self.explorer = agent, seats, Explorer(agent)
        self._open = OpenTransitions(num_envs * len(seats.agents))

    def forget(self, copies: np.ndarray) -> None:
        """A restart may have left their transitions open."""
        self._open.is_open.reshape(-1, len(self.seats.agents))[copies] = False

    def open(self, decisions: Decisions | None) -> None:
        if decisions:
            rows, before, actions, action_info = decisions
            columns = {"observation": before.observation, "episode_start": before.episode_start}
            masks = {} if before.action_mask is None else {"action_mask": before.action_mask}
            self._open.open(rows, action_info | columns | masks | {"action": actions})

    def transitions(self, records: np.ndarray) -> Columns | None:
        """Those that these records complete."""
        seats = self.seats
        terminated, truncated = seats.column(records["terminated"]), seats.column(records["truncated"])
        has_arrived = seats.column(records["acts"]) | terminated | truncated
        if not len(rows := np.flatnonzero(self._open.is_open & has_arrived)):
            return None
        masks = seats.masks(records)
        return self._open.close(rows) | {
            "reward": seats.column(records["reward"])[rows].astype(np.float32),
            "terminated": terminated[rows],
            "truncated": truncated[rows],
            "next_observation": seats.observations(records)[rows],
            **({} if masks is None else {"next_action_mask": masks[rows]}),
        }

    def get_state(self) -> dict[str, Any]:
        return self.explorer.get_state() | {"open": vars(self._open)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.explorer.set_state(state)
        vars(self._open).update(state["open"])


class GameActor(BaseActor):
    def __init__(self, agent: Any, restarts: Restarts) -> None:
        parameters = agent.tuning_parameters
        self._game: Game = parameters.spaces
        game, num_envs = self._game, parameters.env.num_envs
        seats = {
            name: Seats(game, game.teams[name].agents, each.spaces) for name, each in agent.members.items()
        }
        self._teams = {name: _Learners(each, seats[name], num_envs) for name, each in agent.members.items()}
        self._pool = Pool(agent, seats) if parameters.self_play else None
        keep_other_runs(parameters)
        self._rng = stream(parameters.seed, "fixed teams")
        self._fixed = [
            Player(policy, self._drawing(policy), Seats(game, [seat], policy.spaces))
            for trained in trained_teams(parameters, num_envs)
            for seat, policy in trained.policies.items()
        ]
        self._copies, self._lineup = np.arange(num_envs), GameLineup(game, num_envs)
        self._standings = self._lineup.standings
        self._members = {name: game.among(team.agents) for name, team in game.teams.items()}
        self._learns = np.tile(np.any([self._members[name] for name in self._teams], 0), (num_envs, 1))
        self._team_returns = np.zeros((len(game.teams), 2))  # since the last signals: their sum and count
        super().__init__(agent, restarts)

    def step(self, *, heating_up: bool) -> tuple[dict[str, Columns], Episodes | None]:
        """Steps every copy once. Returns the transitions that this completes, by team."""
        if self._pool:
            self._pool.add_if_due()
        joint, episodes = super().step(heating_up=heating_up)
        transitions = {}
        if joint:
            after = joint["next_observation"]
            if AUTORESET in joint:  # these copies failed, and took no step
                after = after.copy()
                after[joint[AUTORESET]] = 0
            self._lineup.see(slice(None), after)
            records = self._game.records(after)
            for name, team in self._teams.items():
                if rows := team.transitions(records):
                    transitions[name] = rows
        if episodes and self._pool and joint:
            has_failed = joint.get(AUTORESET, np.zeros(len(self._copies), bool))
            self._pool.rate(episodes.copies[~has_failed[episodes.copies]], self._standings)
        return transitions, self._scored(episodes) if episodes else None

    def choose(self, inputs: PolicyInput) -> Choice:
        if len(begun := np.flatnonzero(inputs.episode_start)):
            for team in self._teams.values():
                team.forget(begun)
            if self._pool:
                self._learns[begun] = self._pool.begin(begun)
        teams = self._teams.values()
        players = [Player(team.agent, team.explorer.now(), team.seats, self._learns) for team in teams]
        if self._pool:
            players += self._pool.players(self._game.records(inputs.observation)["acts"] & ~self._learns)
        actions, decisions = self._lineup.act(self._copies, inputs, players + self._fixed)
        for team, own in zip(teams, decisions, strict=False):
            team.open(own)
        return actions, {}

    def _drawing(self, policy: Policy) -> Exploration:
        """A fixed policy that never varied could be beaten by one line of play."""
        return drawing(policy.settings.has_values, policy.spaces.actions, self._rng)

    def _scored(self, episodes: Episodes) -> Episodes:
        """An episode's return and KPIs are means over the agents that learned in it."""
        copies, standings = episodes.copies, self._standings
        learns = self._learns[copies]
        for row, (name, members) in enumerate(self._members.items()):
            returns = standings.mean_returns(copies, members & learns if name in self._teams else members)
            self._team_returns[row] += np.nansum(returns), np.count_nonzero(~np.isnan(returns))
        counted, rules = self._learns & standings.took_part, self.agent.tuning_parameters.env.kpis
        info = {copy: mean_over_seats(logged, counted[copy], rules) for copy, logged in episodes.info.items()}
        returns = np.nan_to_num(standings.mean_returns(copies, learns))
        return dataclasses.replace(episodes, returns=returns, info=info)

    def signals(self) -> dict[str, float]:
        signals = by_team({name: team.explorer.rates() for name, team in self._teams.items()})
        for name, (total, count) in zip(self._members, self._team_returns.tolist(), strict=True):
            if count:
                signals[f"{name}/episode_return"] = total / count
        self._team_returns[:] = 0
        return signals | ({"rating": self._pool.rating} if self._pool else {})

    def get_state(self) -> dict[str, Any]:
        return {
            "collector": self.collector.get_state(),
            "seats": {name: team.get_state() for name, team in self._teams.items()},
            "pool": self._pool and self._pool.get_state(),
            "standings": vars(self._standings),
            "learns": self._learns,
            "team_returns": self._team_returns,
            "fixed_random": self._rng.bit_generator.state,
            "fixed_recurrent_states": [player.exploration.recurrent_state for player in self._fixed],
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        for name, team in self._teams.items():
            team.set_state(state["seats"][name])
        if self._pool:
            self._pool.set_state(state["pool"])
        vars(self._standings).update(state["standings"])
        self._learns, self._team_returns = state["learns"], state["team_returns"]
        self._rng.bit_generator.state = state["fixed_random"]
        for player, memory in zip(self._fixed, state["fixed_recurrent_states"], strict=True):
            player.exploration.recurrent_state = memory
        return self.collector.set_state(state["collector"])
