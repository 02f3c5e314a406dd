"""Which agents of a game make up which team."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from coachlite.config.document import Document, Problem
from coachlite.config.sections import TuningParameters
from coachlite.config.teams import (
    RANDOM,
    TEAM_ENV_KEYS,
    TEAM_SECTIONS,
    SelfPlay,
    TeamSettings,
    is_rule,
    stem_of,
)
from coachlite.environments.spaces.game import Game, Team
from coachlite.errors import suggest


def with_teams(parameters: TuningParameters, game: Game, document: Document) -> TuningParameters:
    """With every agent named in one of `teams`, and the game that follows from them as `spaces`."""
    problems: list[Problem] = []
    teams = {name: _named(name, team, game, document, problems) for name, team in parameters.teams.items()}
    problems += _overlaps(teams)
    teams |= _teams_of_the_rest(game, teams)
    if not problems and all(team.policy for team in teams.values()):
        problems.append(Problem(("teams",), "every team has a fixed policy, so none is left to learn"))
    members = {
        name: Team([game.agents.index(agent) for agent in team.agents or ()], team.policy)
        for name, team in teams.items()
    }
    rules = list(dict.fromkeys(team.policy for team in teams.values() if is_rule(team.policy)))
    game = game.replace(teams=members, rules=rules)
    problems += _misfits(game, parameters) if not problems else ()
    self_play = _with_named_sides(parameters.self_play, game, problems)
    if problems:
        raise document.error(problems)
    opponent = _anchored(parameters.expect.opponent, document, "expect", "opponent")
    expect = parameters.expect.model_copy(update={"opponent": opponent})
    return parameters.replace(teams=teams, spaces=game, expect=expect, self_play=self_play)


def _named(
    name: str, team: TeamSettings, game: Game, document: Document, problems: list[Problem]
) -> TeamSettings:
    patterns = [(name, f"{name}_*")] if team.agents is None else [(each,) for each in team.agents]
    agents = _matching(patterns, game.agents, ("teams", name, "agents"), problems)
    if team.policy:
        keys = [key for key in ("identify", *TEAM_ENV_KEYS, *TEAM_SECTIONS) if getattr(team, key)]
        problems += [
            Problem(("teams", name, key), "a team with a fixed policy does not learn") for key in keys
        ]
    policy = _anchored(team.policy, document, "teams", name, "policy")
    return team.model_copy(update={"agents": agents, "policy": policy})


def _matching(
    alternatives: Sequence[tuple[str, ...]], agents: list[str], key: tuple[str, ...], problems: list[Problem]
) -> tuple[str, ...]:
    """In the game's order. Each of the `alternatives` must match some agent."""
    matched: list[str] = []
    for patterns in alternatives or [("",)]:
        found = [agent for agent in agents if agent in patterns] or [
            agent for pattern in patterns for agent in agents if fnmatch.fnmatchcase(agent, pattern)
        ]
        if not found:
            message = f"no agent is named {' or '.join(map(repr, patterns))}{suggest(patterns[0], agents)}"
            problems.append(Problem(key, f"{message} The agents are {', '.join(agents)}."))
        matched += found
    return tuple(agent for agent in agents if agent in matched)


def _with_named_sides(settings: SelfPlay, game: Game, problems: list[Problem]) -> SelfPlay:
    if not settings or settings.sides is None:
        return settings
    key, learners = (
        ("self_play", "sides"),
        [game.agents[each] for team in game.learners.values() for each in team.agents],
    )
    sides = tuple(
        _matching([(each,) for each in side], game.agents, key, problems) for side in settings.sides
    )
    if not problems and (len(sides) < 2 or sorted(sum(sides, ())) != sorted(learners)):
        problems.append(Problem(key, f"give two or more sides, with each of {', '.join(learners)} on one"))
    return settings.model_copy(update={"sides": sides})


def _anchored(player: str | None, document: Document, *key: str) -> str | None:
    """A run's path is relative to the preset that names it."""
    if player is None or player == RANDOM or is_rule(player):
        return player
    return os.path.abspath(document.origin(key).folder / Path(player).expanduser())  # noqa: PTH100 (links stay)


def _overlaps(teams: Mapping[str, TeamSettings]) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for name, team in teams.items():
        if taken := [agent for agent in team.agents or () if first.setdefault(agent, name) != name]:
            yield Problem(("teams", name, "agents"), f"{taken[0]} is in the team {first[taken[0]]} already")


def _teams_of_the_rest(game: Game, teams: Mapping[str, TeamSettings]) -> dict[str, TeamSettings]:
    """Agents with equal spaces, under the name that they share: `player` for `player_1` and `player_2`."""
    named = {agent for team in teams.values() for agent in team.agents or ()}
    groups: dict[int, list[str]] = {}
    for agent, alike in zip(game.agents, game.alike, strict=True):
        if agent not in named:
            groups.setdefault(alike, []).append(agent)
    stems = [set(map(stem_of, agents)) for agents in groups.values()]
    rest: dict[str, TeamSettings] = {}
    for agents, own in zip(groups.values(), stems, strict=True):
        is_theirs = len(own) == 1 and stems.count(own) == 1 and own.isdisjoint(teams)
        name = min(own) if is_theirs else "" if len(groups) == 1 and len(agents) > 1 else agents[0]
        name = re.sub(r"[^\w-]+", "_", name) or "agents"
        while name in teams or name in rest:
            name += "_"
        rest[name] = TeamSettings(agents=tuple(agents))
    return rest


def _misfits(game: Game, parameters: TuningParameters) -> Iterator[Problem]:
    for name, team in game.learners.items():
        first, *others = team.agents
        for agent in others:
            own, theirs = game.spaces[first], game.spaces[agent]
            if (own.observations.parts, own.actions.description) != (
                theirs.observations.parts,
                theirs.actions.description,
            ):
                yield Problem(
                    ("teams", name, "agents"),
                    f"one policy cannot serve both {game.agents[first]} ({own.observations}; actions "
                    f"{own.actions}) and {game.agents[agent]} ({theirs.observations}; actions "
                    f"{theirs.actions}). Give each a team.",
                )
                break
    if parameters.self_play and sum(len(team.agents) for team in game.learners.values()) < 2:
        yield Problem(("self_play",), "this needs at least two agents that learn, to play each other")
