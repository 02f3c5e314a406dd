"""Resolving the preset of a game: each team that learns is resolved as a single agent with many copies."""

import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Document, Problem
from coachlite.config.presets import layered
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Settings, validate
from coachlite.config.teams import TEAM_ENV_KEYS, TEAM_SECTIONS, is_rule
from coachlite.config.yaml_files import document_from
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import STATE, Game, without
from coachlite.errors import PresetError, UserCodeError
from coachlite.loading.registries import same_type
from coachlite.memories.hindsight import HindsightSettings
from coachlite.runs.folder import RunFolder
from coachlite.system.seeds import derive_seed
from coachlite.training.games.opponents import expected_opponent, open_opponent, trained_teams
from coachlite.training.games.partners import refuse_unnamed_sides, sides_in_random_play, written
from coachlite.training.games.sides import seating

log = logging.getLogger(__name__)

ResolveTeam = Callable[[Document, str, Spaces], TuningParameters]


class _CentralCritic(Settings):
    central_critic: bool = False


def single_agent_misfits(document: Document) -> Iterator[Problem]:
    """Keys that only a game can have."""
    for key in ("teams", "self_play", "expect.opponent"):
        if (value := document.value(key)) or (key == "self_play" and value == {}):
            yield Problem.at(key, "this is for an environment with several agents, of `type: PettingZoo`")


def resolve_game(
    document: Document, draft: TuningParameters, resolve_team: ResolveTeam, is_to_train: bool
) -> TuningParameters:
    """`draft` has its teams. The result has the first one's sections, and the others say what differs."""
    game: Game = draft.spaces
    if document.data.get("dataset") is not None:
        raise document.error(
            [Problem(("dataset",), "a dataset holds a single agent's steps, and this has several")]
        )
    learners = {name: _resolved(name, document, draft, resolve_team) for name in game.learners}
    if len(lengths := {each.schedule.total_steps for each in learners.values()}) > 1:  # the agents' defaults
        longest = document_from({"schedule.total_steps": max(lengths)}, "the default")
        return resolve_game(layered(document, longest, same_type), draft, resolve_team, is_to_train)
    first = next(iter(learners.values()))
    heatup_steps = max(each.schedule.heatup_steps for each in learners.values())
    teams = {
        name: team.model_copy(update=_differences(learners[name], first)) if name in learners else team
        for name, team in draft.teams.items()
    }
    has_central_critic = any(
        without(each.spaces.observations, STATE) is not each.spaces.observations for each in learners.values()
    )
    normalizes = {key: getattr(first.env, key) for key in TEAM_ENV_KEYS}
    parameters = draft.replace(
        **{name: getattr(first, name) for name in (*TEAM_SECTIONS, "compute")},
        schedule=first.schedule.model_copy(update={"heatup_steps": heatup_steps}),
        env=draft.env.model_copy(update=normalizes),
        teams=teams,
        spaces=game.replace(reads_state=has_central_critic),
        learners={name: _own_parameters(name, each, draft.seed) for name, each in learners.items()},
    )
    if is_to_train:
        _try_opponents(parameters, document)
        parameters = _with_found_sides(parameters)
        if has_central_critic:
            log.info(
                "The central critic sees %s.", "state()" if game.state else "all the agents' observations"
            )
    return parameters


def _resolved(
    name: str, document: Document, draft: TuningParameters, resolve_team: ResolveTeam
) -> TuningParameters:
    game, team = draft.spaces, draft.teams[name]
    agents, own = game.teams[name].agents, _document_of(name, document)
    own.data["seed"] = draft.seed
    own.data["env"] |= {"num_envs": draft.env.num_envs * len(agents)}
    own.data["env"] |= team.model_dump(include=set(TEAM_ENV_KEYS), exclude_none=True)
    asked = validate(_CentralCritic, {"central_critic": own.value("agent.central_critic")}, (), [])
    spaces = game.team_spaces(agents, identify=team.identify, with_state=bool(asked and asked.central_critic))
    if spaces.observations.sets and spaces.observations.parts != game.spaces[agents[0]].observations.parts:
        key = ("teams", name, "identify") if team.identify else ("agent", "central_critic")
        raise document.error([Problem(key, "this cannot be had where an observation holds a Sequence")])
    try:
        parameters = resolve_team(own, name, spaces)
        if isinstance(parameters.memory, HindsightSettings):
            raise own.error([Problem(("memory", "type"), "Hindsight is for a single agent")])
    except PresetError as error:
        if len(game.learners) == 1:
            raise
        raise PresetError(f"For the team {name}:\n{error}") from error
    return parameters


def _document_of(name: str, document: Document) -> Document:
    """The preset with the team's own sections over the others, and no `teams`."""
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


def _keys_of(parameters: TuningParameters, name: str) -> dict[str, Any]:
    return section.model_dump() if (section := getattr(parameters, name)) else {}


def _differences(own: TuningParameters, first: TuningParameters) -> dict[str, Any]:
    """So that the run's preset has every team's settings, and a change at its top still reaches them all."""
    inherits, differences = own.agent.type == first.agent.type, {}
    for name in TEAM_SECTIONS:
        values, usual = _keys_of(own, name), _keys_of(first, name)
        if inherits and values.get("type") == usual.get("type"):
            values = {key: value for key, value in values.items() if value != usual[key]}
        differences[name] = values or None
    normalizes: dict[str, Any] = {key: getattr(own.env, key) for key in TEAM_ENV_KEYS}
    return differences | {
        key: None if on == getattr(first.env, key) else on for key, on in normalizes.items()
    }


def _own_parameters(name: str, team: TuningParameters, seed: int) -> dict[str, Any]:
    """Replay takes the seats' episodes one after another, as if from a single copy."""
    has_replay = isinstance(team.agent, ReplayAgentSettings)
    env = team.env.model_copy(update={"num_envs": 1}) if has_replay else team.env
    sections = {section: getattr(team, section) for section in TEAM_SECTIONS}
    return sections | {"env": env, "spaces": team.spaces, "seed": derive_seed(seed, "team", name)}


def _with_found_sides(parameters: TuningParameters) -> TuningParameters:
    """With partners on one side, if random play shows any. A resumed run keeps the sides that it has."""
    is_resumed = parameters.resume and parameters.run_dir and RunFolder(parameters.run_dir).holds_run()
    if is_resumed or not (parameters.self_play or parameters.expect.opponent):
        return parameters
    if not (sides := sides_in_random_play(parameters)):
        return parameters
    if not parameters.self_play:
        refuse_unnamed_sides(sides, strict=parameters.env.strict)
        return parameters
    log.info("In random play some agents win and lose together, so self_play.sides is %s.", written(sides))
    return parameters.replace(self_play=parameters.self_play.model_copy(update={"sides": sides}))


def _try_opponents(parameters: TuningParameters, document: Document) -> None:
    """So that one which does not fit is refused now, and not at its first move."""
    game, opponent = parameters.spaces, parameters.expect.opponent
    key: tuple[str, ...] = ()
    try:
        for name, team in game.teams.items():
            key = ("teams", name, "policy")
            if is_rule(team.policy):
                open_opponent(team.policy, game, team.agents, 1)
            else:
                trained_teams(parameters.replace(spaces=game.replace(teams={name: team})), 1)
        if opponent:
            key = ("expect", "opponent")
            seats = np.flatnonzero(seating(parameters)[0][1]).tolist()
            with_rule = game.replace(rules=[opponent] * is_rule(opponent))
            expected_opponent(parameters.replace(spaces=with_rule), seats, 1)
    except (PresetError, UserCodeError) as error:
        raise document.error([Problem(key, str(error))]) from error
