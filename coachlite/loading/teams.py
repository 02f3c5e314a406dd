"""Assigns a game's agents to teams, and resolves each team's settings.

A single agent counts as one team. A game's team is resolved like a single agent whose `env.num_envs` is the
number of agents in the team times the number of copies of the game.
"""

import copy
import dataclasses
import fnmatch
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.agents.policy.specs import AdvantageSettings
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Document, Problem, Sections
from coachlite.config.limits import MAX_SINGLE_COPIES
from coachlite.config.presets import layered
from coachlite.config.sections import LearnerSettings, TuningParameters
from coachlite.config.settings import Settings, keys_of, validate
from coachlite.config.teams import (
    RANDOM,
    TEAM_ENV_KEYS,
    TEAM_SECTIONS,
    SelfPlay,
    TeamSettings,
    is_rule,
    stem_of,
)
from coachlite.config.yaml_files import document_from
from coachlite.environments.factory import EnvFactory
from coachlite.environments.levels import IS_GAME, PETTINGZOO, is_game_class
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import STATE, Game, Team, without
from coachlite.errors import PresetError, UserCodeError, suggest
from coachlite.evaluation.games import GamePlayers
from coachlite.evaluation.sides import (
    refuse_unnamed_sides,
    sides_against_opponent,
    sides_in_random_play,
    written,
)
from coachlite.loading import sets
from coachlite.loading.checks import length_notices
from coachlite.loading.defaults import with_frames
from coachlite.loading.learner import resolve_learner
from coachlite.loading.registries import same_type
from coachlite.loading.validation import Validator
from coachlite.memories.hindsight import HindsightSettings
from coachlite.runs.folder import RunFolder
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

_ONLY_FOR_GAMES = "this is for an environment with several agents, of `type: PettingZoo`"


def retyped_as_game(validator: Validator, problems: Sequence[Problem] | None = None) -> bool:
    """Sets `env.type` to PettingZoo if the preset names no type and the level is a game. Returns True if so.

    Without `problems`, only a level that is a class can be recognised as a game. If the level is an id or a
    function, try to make it first, and pass the resulting `problems`.
    """
    env = validator.document.data.get("env")
    if not isinstance(env, dict) or env.get("type") is not None:
        return False
    if problems is None:
        is_game = is_game_class(env.get("level"))
    else:
        is_game = any(IS_GAME in problem.message for problem in problems)
    if is_game:
        data = validator.document.data | {"env": env | {"type": PETTINGZOO.name}}
        validator.document = Document(data, validator.document.origins)
        validator.problems, validator.defaults["env"] = [], {"type": "Gym"}
    return is_game


def assign_teams(validator: Validator, draft: TuningParameters) -> TuningParameters:
    """Puts every agent of a game into a team. For a single agent, refuses the keys meant for games."""
    game, document = draft.spaces, validator.document
    if not game and document.data.get("env") is not None:  # making the environment failed
        return draft
    if not isinstance(game, Game):
        return _as_single_agent(validator, draft)
    validator.raise_problems()
    problems = validator.problems
    teams = {
        name: _with_named_agents(name, team, game, document, problems) for name, team in draft.teams.items()
    }
    problems += _overlaps(teams)
    teams |= _default_teams(game, teams)
    if not problems and all(team.policy for team in teams.values()):
        problems.append(Problem(("teams",), "every team has a fixed policy, so none is left to learn"))
    members = {
        name: Team([game.agents.index(agent) for agent in team.agents or ()], team.policy)
        for name, team in teams.items()
    }
    rules = list(dict.fromkeys(team.policy for team in teams.values() if is_rule(team.policy)))
    game = game.replace(teams=members, rules=rules)
    problems += _team_problems(game, draft.self_play) if not problems else ()
    self_play = _with_named_sides(draft.self_play, game, problems)
    if document.data.get("dataset") is not None:
        problems.append(Problem(("dataset",), "a dataset holds a single agent's steps, and this has several"))
    validator.raise_problems()
    opponent = _with_absolute_path(draft.expect.opponent, document, "expect", "opponent")
    expect = draft.expect.model_copy(update={"opponent": opponent})
    return draft.replace(teams=teams, spaces=game, expect=expect, self_play=self_play)


def _as_single_agent(validator: Validator, draft: TuningParameters) -> TuningParameters:
    """Refuses the keys that are only for games, or drops them if they come from a stored run."""
    for key in ("teams", "self_play", "expect.opponent"):
        value, problem = validator.document.value(key), Problem.at(key, _ONLY_FOR_GAMES)
        if (value or (key == "self_play" and value == {})) and not validator.is_stored(problem.path):
            validator.problems.append(problem)
    spaces = draft.spaces and with_frames(validator.document, draft.spaces, validator.start)
    expect = draft.expect.model_copy(update={"opponent": None})
    return draft.replace(spaces=spaces, teams={}, self_play=None, expect=expect)


def _with_named_agents(
    name: str, team: TeamSettings, game: Game, document: Document, problems: list[Problem]
) -> TeamSettings:
    patterns = [(name, f"{name}_*")] if team.agents is None else [(each,) for each in team.agents]
    agents = _matching_agents(patterns, game.agents, ("teams", name, "agents"), problems)
    if team.policy:
        keys = [key for key in ("identify", *TEAM_ENV_KEYS, *TEAM_SECTIONS) if getattr(team, key)]
        problems += [
            Problem(("teams", name, key), "a team with a fixed policy does not learn") for key in keys
        ]
    policy = _with_absolute_path(team.policy, document, "teams", name, "policy")
    return team.model_copy(update={"agents": agents, "policy": policy})


def _matching_agents(
    alternatives: Sequence[tuple[str, ...]], agents: list[str], key: tuple[str, ...], problems: list[Problem]
) -> tuple[str, ...]:
    """Returns the agents whose names match any of the patterns, in the game's order.

    Adds a problem for each tuple in `alternatives` whose patterns match no agent.
    """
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
        _matching_agents([(each,) for each in side], game.agents, key, problems) for side in settings.sides
    )
    if not problems and (len(sides) < 2 or sorted(sum(sides, ())) != sorted(learners)):
        problems.append(Problem(key, f"give two or more sides, with each of {', '.join(learners)} on one"))
    return settings.model_copy(update={"sides": sides})


def _with_absolute_path(player: str | None, document: Document, *key: str) -> str | None:
    """If `player` is the path of a run, makes it absolute, relative to the preset file that names it."""
    if player is None or player == RANDOM or is_rule(player):
        return player
    return os.path.abspath(document.origin(key).folder / Path(player).expanduser())  # noqa: PTH100 (keep links)


def _overlaps(teams: Mapping[str, TeamSettings]) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for name, team in teams.items():
        if taken := [agent for agent in team.agents or () if first.setdefault(agent, name) != name]:
            yield Problem(("teams", name, "agents"), f"{taken[0]} is in the team {first[taken[0]]} already")


def _default_teams(game: Game, teams: Mapping[str, TeamSettings]) -> dict[str, TeamSettings]:
    """Groups the agents that are in no team yet into teams with equal spaces.

    A team is named after its agents where possible: `player` for `player_1` and `player_2`.
    """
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


def _team_problems(game: Game, self_play: SelfPlay) -> Iterator[Problem]:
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
    if self_play and sum(len(team.agents) for team in game.learners.values()) < 2:
        yield Problem(("self_play",), "this needs at least two agents that learn, to play each other")


def resolve_teams(validator: Validator, draft: TuningParameters, *, trains: bool) -> TuningParameters:
    """Resolves the agent's sections for every team that learns.

    In a game, the preset's top level gets the first team's sections, and `teams` records how others differ.
    """
    game = draft.spaces
    if not isinstance(game, Game):
        parameters = resolve_learner(validator, draft, trains=trains)
        if isinstance(parameters.agent, AdvantageSettings) and parameters.agent.central_critic:
            raise validator.document.error([Problem.at("agent.central_critic", _ONLY_FOR_GAMES)])
        validator.notices += length_notices(parameters.learner, parameters.schedule)
        return parameters
    validator.raise_problems()
    validator.notices = []
    resolved = {name: _resolve_team(name, validator, draft, trains=trains) for name in game.learners}
    # Different agents may default to different run lengths. All teams then train for the longest.
    if len(lengths := {each.schedule.total_steps for each in resolved.values()}) > 1:
        longest = document_from({"schedule.total_steps": max(lengths)}, "the default")
        validator.document = layered(validator.document, longest, same_type)
        return resolve_teams(validator, draft, trains=trains)

    first, learners = next(iter(resolved.values())), {name: each.learner for name, each in resolved.items()}
    heatup_steps = max(each.schedule.heatup_steps for each in resolved.values())
    teams = {
        name: team.model_copy(update=_differences(learners[name], first.learner))
        if name in learners
        else team
        for name, team in draft.teams.items()
    }
    has_central_critic = any(
        without(each.spaces.observations, STATE) is not each.spaces.observations for each in learners.values()
    )
    parameters = draft.replace(
        **{name: getattr(first, name) for name in (*TEAM_SECTIONS, "compute")},
        schedule=first.schedule.model_copy(update={"heatup_steps": heatup_steps}),
        env=draft.env.model_copy(update={key: getattr(first.env, key) for key in TEAM_ENV_KEYS}),
        teams=teams,
        spaces=game.replace(reads_state=has_central_critic),
        learners={name: _for_training(each) for name, each in learners.items()},
    )
    if trains:
        _try_opponents(parameters.spaces, parameters.env, draft.expect.opponent, draft.self_play, validator)
        parameters = _with_found_sides(parameters)
        if has_central_critic:
            log.info(
                "The central critic sees %s.", "state()" if game.state else "all the agents' observations"
            )
    return parameters


def _resolve_team(
    name: str, validator: Validator, draft: TuningParameters, *, trains: bool
) -> TuningParameters:
    """Resolves one team of a game as if it were a single agent.

    Each of the team's agents, in each copy of the game, counts as one environment in `env.num_envs`.
    """
    game = draft.spaces
    document = _document_of(name, validator.document)
    document.data["env"]["num_envs"] = seats = draft.env.num_envs * len(game.teams[name].agents)
    spaces = _spaces_of(name, game, draft.teams[name].identify, document)
    try:
        own = Validator(document, validator.command, name)
        if trains and seats > MAX_SINGLE_COPIES:
            limit = f"the limit of {MAX_SINGLE_COPIES:,}"
            message = f"the team's agents in all the copies are {seats:,}, past {limit}"
            raise document.error([Problem.at("env.num_envs", message)])
        own.defaults |= _self_play_defaults(spaces) if draft.self_play else {}
        normalizes = draft.teams[name].model_dump(include=set(TEAM_ENV_KEYS), exclude_none=True)
        env = own.settings("env", type(draft.env), type=draft.env.type, **normalizes)
        team = draft.replace(env=env, spaces=with_frames(document, spaces, own.start), team=name)
        resolved = resolve_learner(own, team, trains=trains)
        if isinstance(resolved.memory, HindsightSettings):
            raise document.error([Problem(("memory", "type"), "Hindsight is for a single agent")])
    except PresetError as error:
        if len(game.learners) == 1:
            raise
        raise PresetError(f"For the team {name}:\n{error}") from error
    validator.notices += own.notices
    return resolved


class _CentralCritic(Settings):
    central_critic: bool = False


def _spaces_of(name: str, game: Game, identify: bool, document: Document) -> Spaces:
    """Returns the team's spaces, with the agent's identity and the critic's global state if they are used."""
    agents, asked = game.teams[name].agents, document.value("agent.central_critic")
    checked = validate(_CentralCritic, {"central_critic": asked}, (), [])
    spaces = game.team_spaces(agents, identify=identify, with_state=bool(checked and checked.central_critic))
    if sets.has_parts_after_sets(spaces, game.spaces[agents[0]]):
        key = ("teams", name, "identify") if identify else ("agent", "central_critic")
        raise document.error([Problem(key, "this cannot be had where an observation holds a Sequence")])
    return spaces


def _document_of(name: str, document: Document) -> Document:
    """Returns the preset as one team sees it: with the team's sections merged in, and without `teams`."""
    data = copy.copy(document.data)
    team = (data.pop("teams", None) or {}).get(name) or {}
    data["env"] = dict(data["env"])
    own = {section: team[section] for section in TEAM_SECTIONS if team.get(section) is not None}
    given_type = own.get("agent", {}).get("type")
    if given_type is not None and not same_type("agent", document.value("agent.type"), given_type):
        data = {key: value for key, value in data.items() if key not in TEAM_SECTIONS}
    origins = {
        path[2:]: origin
        for path, origin in document.origins.items()
        if path[:2] == ("teams", name) and path[2:] and path[2] in own
    }
    return layered(Document(data, document.origins), Document(own, origins), same_type)


def _self_play_defaults(spaces: Spaces) -> Sections:
    """Returns the defaults for self-play.

    An entropy bonus damps the cycling of policies (Rudolph et al., 2025). A single game's result is noisy, so
    evaluation plays more episodes.
    """
    agent = {} if spaces.actions.kind == "continuous" else {"entropy_weight": 0.2}
    return {"agent": agent, "schedule": {"evaluation_episodes": 100}}


def _differences(own: LearnerSettings, first: LearnerSettings) -> dict[str, Any]:
    """Returns the keys in which a team differs from the first team.

    Only these are stored, so that a later change at the preset's top level still reaches every team.
    """
    inherits, differences = own.agent.type == first.agent.type, {}
    for name in TEAM_SECTIONS:
        values, usual = keys_of(getattr(own, name)), keys_of(getattr(first, name))
        if inherits and values.get("type") == usual.get("type"):
            values = {key: value for key, value in values.items() if value != usual[key]}
        differences[name] = values or None
    normalizes: dict[str, Any] = {key: getattr(own.env, key) for key in TEAM_ENV_KEYS}
    return differences | {
        key: None if on == getattr(first.env, key) else on for key, on in normalizes.items()
    }


def _for_training(team: LearnerSettings) -> LearnerSettings:
    """Returns the team's settings with a seed of its own.

    A team with replay also gets `num_envs` 1, since its episodes are added to replay one at a time.
    """
    has_replay = isinstance(team.agent, ReplayAgentSettings)
    env = team.env.model_copy(update={"num_envs": 1}) if has_replay else team.env
    return dataclasses.replace(team, env=env, seed=derive_seed(team.seed, "team", str(team.team)))


def _with_found_sides(parameters: TuningParameters) -> TuningParameters:
    """Sets `self_play.sides` by grouping the agents that win and lose together in random play.

    A resumed run keeps its stored value.
    """
    is_resumed = parameters.resume and parameters.run_dir and RunFolder(parameters.run_dir).holds_run()
    if is_resumed or not (parameters.self_play or parameters.expect.opponent):
        return parameters
    if not (sides := sides_in_random_play(EnvFactory.of(parameters), parameters.self_play)):
        return parameters
    if not parameters.self_play:
        refuse_unnamed_sides(sides, strict=parameters.env.strict)
        return parameters
    log.info("In random play some agents win and lose together, so self_play.sides is %s.", written(sides))
    return parameters.replace(self_play=parameters.self_play.model_copy(update={"sides": sides}))


def _try_opponents(
    game: Game, env: Any, opponent: str | None, self_play: SelfPlay, validator: Validator
) -> None:
    """Opens every opponent, so that an unsuitable opponent is refused now and not at its first move."""
    others = GamePlayers(game, env, validator.command, opponent)
    key: tuple[str, ...] = ()
    try:
        for name, team in game.teams.items():
            key = ("teams", name, "policy")
            if team.policy:
                others.named_in_preset(name, team.policy, team.agents)
        if opponent:
            key = ("expect", "opponent")
            sides, _ = sides_against_opponent(game, self_play)
            others.opponent(opponent, np.flatnonzero(sides[1]).tolist())
    except (PresetError, UserCodeError) as error:
        raise validator.document.error([Problem(key, str(error))]) from error
