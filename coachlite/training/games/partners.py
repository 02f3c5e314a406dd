"""Finding agents that win and lose together although they are on different sides.

A side wins only if it is ahead of every other, so such partners would turn each win into a draw.
"""

import contextlib
import time

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import Probe
from coachlite.environments.spaces.game import Game
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.games.sides import seating

MOST_GAMES = 300
_MOST_SECONDS = 2.0
_ENOUGH = 10  # shared wins, and as many shared losses: by a coin's toss, less than once in a million


class Partners:
    """Two agents fare alike in a game if their returns are equal, or have one sign and another's has not."""

    def __init__(self, game: Game, sides: np.ndarray) -> None:
        self._agents = np.flatnonzero(sides.any(0))
        self._names = [game.agents[agent] for agent in self._agents]
        side_of = sides[:, self._agents].argmax(0)
        self._are_rivals = side_of[:, None] != side_of
        self._fared_alike = np.ones_like(self._are_rivals)  # in every game so far
        self._wins, self._losses = np.zeros((2, len(self._agents)), int)

    @classmethod
    def if_unnamed(cls, parameters: TuningParameters) -> "Partners | None":
        """None where the sides are not in doubt."""
        sides, own_sides = seating(parameters)
        is_named = parameters.self_play and parameters.self_play.sides
        return None if is_named or own_sides == 1 or sides.sum() < 3 else cls(parameters.spaces, sides)

    def add(self, returns: np.ndarray) -> None:
        """Every agent's, in one game."""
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
        """As `self_play.sides` takes them, if any partners on different sides are proven."""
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


def sides_in_random_play(parameters: TuningParameters) -> tuple[tuple[str, ...], ...] | None:
    """The sides that a few random games show, or None if the default ones stand."""
    factory = EnvFactory.of(parameters)
    is_unsafe = factory.settings.resume == "restart" or factory.needs_isolation
    if is_unsafe or not (partners := Partners.if_unnamed(parameters)):
        return None
    game: Game = parameters.spaces
    seed, by_chance = derive_seed(parameters.seed, "sides"), game.actions.by_stand_ins(1)[0]
    # Training meets a failure again, and reports it.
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
