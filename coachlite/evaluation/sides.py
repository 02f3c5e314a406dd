"""Which of a game's agents win or lose together. Sides are arrays of [side, agent] that mark their agents."""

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
_ENOUGH = 10  # shared wins, and as many shared losses. Chance gives those less than once in a million


def sides_of(game: Game, self_play: Any) -> np.ndarray:
    """The sides among the agents that learn: `self_play.sides`, or else by team, by name or one each."""
    sides = [team.agents for team in game.learners.values()]
    if self_play and self_play.sides:
        sides = [[game.agents.index(agent) for agent in side] for side in self_play.sides]
    elif len(sides) == 1:
        namesakes: dict[str, list[int]] = {}
        for agent in sides[0]:
            namesakes.setdefault(stem_of(game.agents[agent]), []).append(agent)
        sides = list(namesakes.values()) if len(namesakes) > 1 else [[agent] for agent in sides[0]]
    return np.array([game.among(side) for side in sides])


def sides_against_opponent(game: Game, self_play: Any) -> tuple[np.ndarray, int]:
    """All sides, and the number of them that the policy takes in turn. Those come first.

    A single team that trained against fixed ones keeps its seats, and the opponent takes theirs.
    """
    if len(game.learners) == 1 < len(game.teams) and not self_play:
        (team,) = game.learners.values()
        return np.array([own := game.among(team.agents), ~own]), 1
    if len(sides := sides_of(game, self_play)) < 2:
        raise PresetError(f"An opponent needs a seat, but {game.agents[0]} is the only agent.")
    return sides, len(sides)


class Partners:
    """Finds agents on different sides that always win and lose together, which makes their wins draws.

    Two agents fare alike in a game if their returns are equal or, where signs differ, have the same sign.
    """

    def __init__(self, game: Game, sides: np.ndarray) -> None:
        self._agents = np.flatnonzero(sides.any(0))
        self._names = [game.agents[agent] for agent in self._agents]
        side_of = sides[:, self._agents].argmax(0)
        self._are_rivals = side_of[:, None] != side_of
        self._fared_alike = np.ones_like(self._are_rivals)  # in every game so far
        self._wins, self._losses = np.zeros((2, len(self._agents)), int)

    @classmethod
    def if_in_doubt(cls, game: Game, self_play: Any) -> "Partners | None":
        """None if the preset names the sides, or if they can be only one way."""
        sides, own_sides = sides_against_opponent(game, self_play)
        is_named = self_play and self_play.sides
        return None if is_named or own_sides == 1 or sides.sum() < 3 else cls(game, sides)

    def add(self, returns: np.ndarray) -> None:
        """Takes every agent's return in one game."""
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
        """Whether more games could change nothing."""
        return bool((self._candidates == self._proven).all())

    def sides(self) -> tuple[tuple[str, ...], ...] | None:
        """The right value for `self_play.sides`, if any partners were found on different sides."""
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
    """The sides that a few random games show, or None if the default ones stand."""
    game: Game = factory.spaces
    is_unsafe = factory.settings.resume == "restart" or factory.needs_isolation
    if is_unsafe or not (partners := Partners.if_in_doubt(game, self_play)):
        return None
    seed, by_chance = derive_seed(factory.seed, "sides"), game.actions.defaults(1)[0]
    # If the environment fails here, it will fail again in training, which reports it.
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
