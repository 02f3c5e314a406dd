"""Who wins or loses together in a game. Sides are [side, agent], and mark their agents."""

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.teams import stem_of
from coachlite.environments.spaces.game import Game
from coachlite.errors import PresetError


def sides_of(parameters: TuningParameters) -> np.ndarray:
    """Among the agents that learn, as `self_play.sides` describes."""
    game: Game = parameters.spaces
    sides = [team.agents for team in game.learners.values()]
    if parameters.self_play and parameters.self_play.sides:
        sides = [[game.agents.index(agent) for agent in side] for side in parameters.self_play.sides]
    elif len(sides) == 1:
        namesakes: dict[str, list[int]] = {}
        for agent in sides[0]:
            namesakes.setdefault(stem_of(game.agents[agent]), []).append(agent)
        sides = list(namesakes.values()) if len(namesakes) > 1 else [[agent] for agent in sides[0]]
    return np.array([game.among(side) for side in sides])


def seating(parameters: TuningParameters) -> tuple[np.ndarray, int]:
    """The sides against an opponent, and how many of the first the policy plays in turn.

    A single team that trained against fixed ones keeps its seats, and the opponent takes theirs.
    """
    game: Game = parameters.spaces
    if len(game.learners) == 1 < len(game.teams) and not parameters.self_play:
        (team,) = game.learners.values()
        return np.array([own := game.among(team.agents), ~own]), 1
    if len(sides := sides_of(parameters)) < 2:
        raise PresetError(f"An opponent needs a seat, but {game.agents[0]} is the only agent.")
    return sides, len(sides)
