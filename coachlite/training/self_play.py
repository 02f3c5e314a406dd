"""Self-play against the latest policy and a pool of earlier ones, as in ML-Agents (Juliani et al., 2020)."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coachlite.config.teams import SelfPlaySettings
from coachlite.environments.vector.seats import Seats, Standings
from coachlite.evaluation.lineup import Player
from coachlite.policy.exploration.policies import drawing
from coachlite.policy.network import NetworkPolicy
from coachlite.system.seeds import stream

LATEST = -1  # in `Pool.opponents`: the latest policy takes every seat, and no snapshot plays
FIRST_RATING = 1200.0
_RATING_STEP = 4.0  # Elo's K, which is small since games are many
_STORED = "snapshots", "taken", "rating", "opponents", "own_sides"


class Pool:
    """In an episode against a snapshot, one side learns and the snapshot takes the other seats."""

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
        self.snapshots: list[dict[str, Any]] = []  # a ring buffer. Each has `step`, `rating` and `teams`
        self._policies: dict[int, dict[str, Any]] = {}  # by snapshot and team
        self._copies: dict[tuple[int, str], Any] = {}  # agents for snapshots that NumPy alone cannot play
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
                member = self._members[name]
                agent = self._copies.get((slot, name)) or type(member)(None, member.tuning_parameters)
                agent.weights.load_policy(state)
                self._copies[slot, name], policies[name] = agent, agent.current_policy()

    def begin(self, copies: np.ndarray) -> np.ndarray:
        """Draws these copies' opponents, and returns a [copy, agent] mask of the seats that learn."""
        is_latest = self._rng.random(len(copies)) < self.settings.latest_share
        drawn = self._rng.integers(len(self.snapshots), size=len(copies))
        self.opponents[copies] = np.where(is_latest, LATEST, drawn)
        self.own_sides[copies] = sides = self._rng.integers(len(self._sides), size=len(copies))
        return np.where(is_latest[:, None], self._sides.any(0), self._sides[sides])

    def players(self, to_move: np.ndarray) -> Iterator[Player]:
        """The snapshots that move now. `to_move` marks, as [copy, agent], the seats that do not learn."""
        theirs = to_move & self._sides.any(0)
        for slot in np.unique(self.opponents[theirs.any(1)]).tolist():
            where = theirs & (self.opponents == slot)[:, None]
            for name, policy in self._policies[slot].items():
                yield Player(policy, self._explorations[name], self._seats[name], where)

    def rate(self, copies: np.ndarray, standings: Standings) -> None:
        """Updates the rating (Elo, 1978) by these copies' results. A snapshot's rating never changes."""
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
