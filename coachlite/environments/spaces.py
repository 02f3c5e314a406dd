"""All that an agent knows of its environment."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.actions import Actions, DiscreteActions
from coachlite.environments.filtered import FilteredEnvironment
from coachlite.environments.masks import KEY, holds_mask
from coachlite.environments.minigrid import MISSION_NOTICE
from coachlite.environments.observations import Observations
from coachlite.environments.space_checks import ObservationCheck, require_observation
from coachlite.environments.wrapper import EnvironmentWrapper, require_spaces
from coachlite.errors import PresetError

log = logging.getLogger(__name__)


class Situation(NamedTuple):
    """What an agent acts on. Each array has a row for each environment."""

    observation: np.ndarray
    action_mask: np.ndarray | None
    measurements: np.ndarray | None
    episode_start: np.ndarray


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    actions: Any  # DiscreteActions or ContinuousActions
    masked: bool = False
    measurements_size: int = 0
    unfiltered: list[dict[str, Any]] | None = None  # the observation's parts before `env.filters` change them
    mask_in_observation: bool = False  # so that a policy needs no other input for it

    @classmethod
    def of(cls, env: EnvironmentWrapper, seed: int) -> "Spaces":
        """Resets the environment, since only that tells of masks and measurements."""
        observations, actions = declared_spaces(env)
        observation, info = env.reset(seed=seed)
        observations.encode(require_observation(observation))
        if env.tuning_parameters.env.check_spaces:
            ObservationCheck(observations)(observation)
        for warning in env._mask_reader.warnings if env._mask_reader else ():
            log.warning(warning)
        source = env._mask_source()
        masked = isinstance(actions, DiscreteActions) and (bool(source) or info.get(KEY) is not None)
        is_observed = source == "observation" and any(map(holds_mask, observations.parts))
        unfiltered = None
        if isinstance(env, FilteredEnvironment):
            if env.hides_mission:
                log.warning(MISSION_NOTICE)
            if env.tuning_parameters.env.filters.changes_observations:
                unfiltered = Observations.of(env.unfiltered_space).parts
        return cls(observations, actions, masked, int(np.size(env.measurements)), unfiltered, is_observed)

    def get_state(self) -> dict[str, Any]:
        return {
            "observations": self.observations.parts,
            "actions": self.actions.description,
            "masked": self.masked,
            "measurements_size": self.measurements_size,
            "unfiltered": self.unfiltered,
            "mask_in_observation": self.mask_in_observation,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Spaces":
        observations, actions = Observations(state["observations"]), Actions.described(state["actions"])
        return cls(
            observations,
            actions,
            state["masked"],
            state["measurements_size"],
            state.get("unfiltered"),
            state.get("mask_in_observation", False),
        )

    def require_same(self, observations: Observations, actions: Actions, other: str) -> None:
        if observations.parts != self.observations.parts:
            raise PresetError(
                f"The spaces differ: this agent has {self.observations}, but {other} has {observations}."
            )
        if actions.description != self.actions.description:
            raise PresetError(
                f"The spaces differ: this agent's actions are {self.actions}, "
                f"but those of {other} are {actions}."
            )


def declared_spaces(env: EnvironmentWrapper) -> tuple[Observations, Actions]:
    require_spaces(env)
    return Observations.of(env.observation_space), Actions.of(env.action_space)
