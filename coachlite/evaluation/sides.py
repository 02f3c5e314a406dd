"""Finds a game's sides: the groups of agents that win or lose together.

Sides are stored as a boolean array of shape [side, agent].
"""

import contextlib
import time
from typing import Any

import numpy as np

from coachlite.config.teams import stem_of
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import Probe
from coachlite.environments.spaces.game import Game
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded

MOST_GAMES = 300
_MOST_SECONDS = 2.0
# Two agents count as partners once they have won together this many times and lost together this many times.
# For unrelated agents, the chance of that is less than one in a million.
_ENOUGH = 10


def sides_of(game: Game, self_play: Any) -> np.ndarray:
    """Groups the agents that learn into sides, which play against each other.

    The sides are `self_play.sides` if that is set, and otherwise the teams. If there is only one team, it is
    split by the prefix of its agents' names (`red_0`, `blue_0`). If all prefixes are equal, each agent is a
    side of its own.
    """
    sides = [team.agents for team in game.learners.values()]
    if self_play and self_play.sides:
        sides = [[game.agents.index(agent) for agent in side] for side in self_play.sides]
    elif len(sides) == 1:
        by_stem: dict[str, list[int]] = {}
        for agent in sides[0]:
            by_stem.setdefault(stem_of(game.agents[agent]), []).append(agent)
        sides = list(by_stem.values()) if len(by_stem) > 1 else [[agent] for agent in sides[0]]
    return np.array([game.among(side) for side in sides])


def sides_against_opponent(game: Game, self_play: Any) -> tuple[np.ndarray, int]:
    """Returns the game's sides, and a count n. The evaluated policy rotates through the first n sides.

    If a single team was trained against teams that do not learn, n is 1: the trained team keeps its side, and
    the opponent replaces the other teams.
    """
    if len(game.learners) == 1 < len(game.teams) and not self_play:
        (team,) = game.learners.values()
        return np.array([own := game.among(team.agents), ~own]), 1
    if len(sides := sides_of(game, self_play)) < 2:
        raise PresetError(f"An opponent needs a seat, but {game.agents[0]} is the only agent.")
    return sides, len(sides)


class Partners:
    """Finds agents that have been put on different sides but always win and lose together.

    If such partners stayed on different sides, their wins would count as draws. Two agents have the same
    result in a game if their returns are equal. If the game has both positive and negative returns, only the
    signs are compared.
    """

    def __init__(self, game: Game, sides: np.ndarray) -> None:
        self._agents = np.flatnonzero(sides.any(0))
        self._names = [game.agents[agent] for agent in self._agents]
        side_of = sides[:, self._agents].argmax(0)
        self._are_rivals = side_of[:, None] != side_of
        # Entry [i, j] is True if agents i and j have had the same result in every game so far.
        self._fared_alike = np.ones_like(self._are_rivals)
        self._wins, self._losses = np.zeros((2, len(self._agents)), int)

    @classmethod
    def if_in_doubt(cls, game: Game, self_play: Any) -> "Partners | None":
        """Returns a `Partners`, or None if the preset names the sides or only one grouping is possible."""
        sides, own_sides = sides_against_opponent(game, self_play)
        is_named = self_play and self_play.sides
        return None if is_named or own_sides == 1 or sides.sum() < 3 else cls(game, sides)

    def add(self, returns: np.ndarray) -> None:
        """Records one game, given every agent's return."""
        own = returns[self._agents]
        ranks = np.sign(own) if own.min() < 0 < own.max() else own
        self._fared_alike &= ranks[:, None] == ranks
        if ranks.min() < ranks.max():
            self._wins += ranks == ranks.max()
            self._losses += ranks < ranks.max()

    @property
    def _candidates(self) -> np.ndarray:
        return (self._fared_alike & self._are_rivals).any(1)

    @property
    def _proven(self) -> np.ndarray:
        return self._candidates & (np.minimum(self._wins, self._losses) >= _ENOUGH)

    @property
    def are_suspected(self) -> bool:
        return bool((self._candidates & (self._wins > 0)).any())

    @property
    def are_settled(self) -> bool:
        """Whether all agents suspected of being partners are proven to be, so no more games are needed."""
        return bool((self._candidates == self._proven).all())

    def sides(self) -> tuple[tuple[str, ...], ...] | None:
        """Returns the right value for `self_play.sides`, or None if no partners were on different sides."""
        if not self._proven.any():
            return None
        together = self._fared_alike & (self._wins > 0) | np.eye(len(self._names), dtype=bool)
        return tuple(
            dict.fromkeys(tuple(self._names[each] for each in np.flatnonzero(row)) for row in together)
        )


def written(sides: tuple[tuple[str, ...], ...]) -> str:
    return "[" + ", ".join(f"[{', '.join(side)}]" for side in sides) + "]"


def refuse_unnamed_sides(sides: tuple[tuple[str, ...], ...], *, strict: bool) -> None:
    refuse_if_strict(
        "Some agents win and lose together but are on different sides, so their wins would count as draws. "
        f'Name the sides: --set "self_play.sides={written(sides)}"',
        strict=strict,
    )


def sides_in_random_play(factory: EnvFactory, self_play: Any) -> tuple[tuple[str, ...], ...] | None:
    """Plays random games to find which agents win and lose together.

    Returns the right value for `self_play.sides`, or None if the games show no fault in the default sides.
    """
    game: Game = factory.spaces
    is_unsafe = factory.settings.resume == "restart" or factory.needs_isolation
    if is_unsafe or not (partners := Partners.if_in_doubt(game, self_play)):
        return None
    seed, by_chance = derive_seed(factory.seed, "sides"), game.actions.defaults(1)[0]
    # Ignore a failure of the environment here. It will fail again in training, which reports the error.
    with globals_seeded(seed), contextlib.suppress(UserCodeError), Probe(factory, seed) as probe:
        deadline = time.monotonic() + _MOST_SECONDS
        for number in range(MOST_GAMES):
            outcome = probe.reset(derive_seed(seed, number))
            returns = game.records(outcome.observation[None])["reward"][0].copy()
            while not (outcome.terminated or outcome.truncated):
                if time.monotonic() > deadline:
                    return partners.sides()
                outcome = probe.step(by_chance)
                returns += game.records(outcome.observation[None])["reward"][0]
            partners.add(returns)
            if partners.are_settled:
                break
    return partners.sides()
