"""Picks one team's policy from a multi-agent run, and lets it act on a single agent's observation."""

import dataclasses
from typing import Any

import numpy as np

from coachlite.environments.spaces.game import IDENTITY, STATE, identity_of, is_identified, without
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, suggest
from coachlite.policy.network import NetworkPolicy


def chosen_team(checkpoint: dict[str, Any], name: object, argument: str) -> tuple[str | None, str]:
    """Returns the (team, agent) that `name` refers to, or (None, "") for a single-agent run.

    `argument` is the name of the option or parameter that `name` came from, for error messages.
    """
    if "teams" not in checkpoint:
        if name is None:
            return None, ""
        raise PresetError(f"{argument} is for a run with several agents, and this has one.")
    teams: dict[str, list[str]] = checkpoint["agents"]
    team_of = {agent: team for team, agents in teams.items() for agent in agents}
    if name is None and len(teams) > 1:
        raise PresetError(f"The run has several policies. Name one with {argument}: {', '.join(teams)}.")
    name = next(iter(teams)) if name is None else str(name)
    if name in teams:
        if not is_identified(Observations(checkpoint["teams"][name]["spaces"]["observations"])):
            return name, teams[name][0]
        if name not in team_of:
            raise PresetError(
                f"The policy of {name} is told which agent it acts for. Name one with {argument}: "
                f"{', '.join(teams[name])}."
            )
    if name not in team_of:
        known = list(dict.fromkeys([*teams, *team_of]))
        raise PresetError(
            f"The run learned no policy for {name!r}{suggest(name, known)} It has {', '.join(known)}."
        )
    return team_of[name], name


def team_agent(agent: Any, team: str | None) -> Any:
    """Returns the `Agent` that learns for `team`, or `agent` itself in a single-agent run."""
    return agent.members[team] if team else agent


class _AddingIdentity:
    """Appends the agent's identity to an observation, as its team's network expects, and then normalises."""

    def __init__(self, normalizer: Any, identity: np.ndarray, size: int) -> None:
        self._normalizer, self._identity = normalizer, identity
        self.mean = normalizer.mean if normalizer else np.zeros(size)
        self.variance = normalizer.variance if normalizer else np.ones(size)

    def standardize(self, values: Any, xp: Any = np) -> Any:
        whole = xp.concat([values, xp.zeros_like(values[:, :1]) + self._identity], axis=-1)
        return self._normalizer.standardize(whole, xp) if self._normalizer else whole


def acting_for(policy: NetworkPolicy, agent: str) -> NetworkPolicy:
    """Returns a version of a team's policy that takes `agent`'s own observation.

    In training, an observation may also hold the agent's identity and the global state for a central critic.
    The caller of the returned policy passes neither.
    """
    observations = policy.spaces.observations
    if (own := without(observations, IDENTITY, STATE)) is observations:
        return policy
    spaces = dataclasses.replace(policy.spaces, observations=own)
    adding: Any = _AddingIdentity(policy.normalizer, identity_of(observations, agent), observations.shape[0])
    return NetworkPolicy(spaces, policy.settings, policy.prediction, policy.parts, adding)
