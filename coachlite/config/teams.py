"""The `teams` and `self_play` sections, for an environment with several agents."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from coachlite.config.settings import Fraction, PositiveCount, Settings

RANDOM = "random"
# The sections in which a team may differ from the rest of the preset.
TEAM_SECTIONS = ("agent", "network", "exploration", "memory")
TEAM_ENV_KEYS = ("normalize_observation", "normalize_reward")


def is_rule(player: Any) -> bool:
    """Returns whether `player` is a `module:Name`, and not `random` or the path of a run."""
    return isinstance(player, str) and bool(re.fullmatch(r"[^\W\d][\w.-]*:[\w.]+", player))


def with_teams(preset: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns every mapping that may hold `TEAM_SECTIONS`: the preset, followed by each entry of `teams`."""
    teams = preset.get("teams")
    entries = teams.values() if isinstance(teams, dict) else ()
    return [preset, *(entry for entry in entries if isinstance(entry, dict))]


def section_of(path: tuple[Any, ...]) -> Any:
    """Returns the section that a key is in, whether at the preset's top level or in a team."""
    return path[2] if path[0] == "teams" and path[2:] else path[0]


def stored_for_team(preset: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Returns a run's stored preset as it applies to one team.

    The team's own `agent`, `network` and normalisation keys override those at the top level.
    """
    if not (own := (preset.get("teams") or {}).get(name)):
        return preset
    # A team with its own `agent.type` inherits neither `agent` nor `network`.
    shared = {} if "type" in own.get("agent", {}) else preset
    sections = {key: shared.get(key, {}) | own.get(key, {}) for key in ("agent", "network")}
    return preset | sections | {"env": preset["env"] | {key: own[key] for key in TEAM_ENV_KEYS if key in own}}


def stem_of(agent: str) -> str:
    """Returns the agent's name without its number: `player` for `player_1`."""
    return re.sub(r"[_-]?\d+$", "", agent)


def _names(value: Any) -> Any:
    """Converts one agent or a list of agents to a list of strings, since PettingZoo's agents may be ints."""
    names = value if isinstance(value, list | tuple) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _team_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"a team's name has only letters, digits, _ and -, not {name!r}")
    return name


TeamName = Annotated[str, AfterValidator(_team_name)]
Agents = Annotated[tuple[str, ...], BeforeValidator(_names)]


class TeamSettings(Settings):
    """Agents that share a policy."""

    agents: Agents | None = None
    """The team's agents: a name, a pattern such as `adversary_*`, or a list of names and patterns. By
    default, the agents named after the team: `red` and `red_*` for the team `red`."""
    policy: str | None = None
    """The fixed policy of a team that does not learn: `random`, a rule as `module:Name`, or the path of an
    earlier run."""
    identify: bool = False
    """Add the agent's identity to each observation, so that the shared policy can tell its agents apart."""
    agent: dict[str, Any] | None = None
    """Overrides keys of the preset's `agent` section for this team. If this sets a different `type`, the team
    inherits nothing from the preset's `agent`, `network`, `exploration` and `memory` sections."""
    network: dict[str, Any] | None = None
    """Overrides keys of the preset's `network` section for this team."""
    exploration: dict[str, Any] | None = None
    """Overrides keys of the preset's `exploration` section for this team."""
    memory: dict[str, Any] | None = None
    """Overrides keys of the preset's `memory` section for this team."""
    normalize_observation: bool | None = None
    """Overrides `env.normalize_observation` for this team."""
    normalize_reward: bool | None = None
    """Overrides `env.normalize_reward` for this team."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class SelfPlaySettings(Settings):
    """Playing against the latest policy, and a pool of earlier ones."""

    pool: PositiveCount = 10
    """How many of the latest snapshots of the policy are kept as opponents."""
    latest_share: Fraction = 0.5
    """The share of the episodes in which the latest policy controls every agent. In the other episodes, it
    plays against a snapshot from the pool."""
    snapshot_every: PositiveCount = 20_000
    """Steps between snapshots of the policy."""
    sides: tuple[Agents, ...] | None = None
    """The sides, which are groups of agents that win or lose together, as in `[[north, south], [east,
    west]]`. By default, each team that learns is a side. If only one team learns, its agents are grouped by
    name, so `red_0` and `red_1` form a side. If that leaves a single group, each agent is its own side. With
    three or more agents, coachlite also [plays random games](several-agents.md), and puts agents that always
    win and lose together on one side."""


def _on_or_off(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


SelfPlay = Annotated[SelfPlaySettings | None, BeforeValidator(_on_or_off)]
