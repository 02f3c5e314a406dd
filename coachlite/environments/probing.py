"""Finding out an environment's spaces."""

import logging
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.checks import ObservationCheck, require_no_dates, require_observation
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.game import Game
from coachlite.environments.spaces.masks import KEY, holds_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.reader import warn_of_choices_beyond_the_set
from coachlite.environments.strictness import refuse_running_statistics
from coachlite.environments.wrapper import EnvironmentWrapper, require_spaces
from coachlite.environments.wrappers.filtered import FilteredEnvironment
from coachlite.environments.wrappers.minigrid import MISSION_NOTICE
from coachlite.errors import PresetError

log = logging.getLogger(__name__)


def read_spaces(env: EnvironmentWrapper, seed: int, *, grows: bool = False) -> Spaces:
    """Resets the environment, since only a reset shows masks and measurements. A game gives its `Game`."""
    if env._game:
        return env._read_game(seed)  # type: ignore[attr-defined]
    observations, actions = declared_spaces(env)
    observation, info = env.reset(seed=seed)
    refuse_running_statistics(env, strict=env.env_settings.strict)  # again, for wrappers that `reset` builds
    require_observation(observation)
    encoded = observations.replace(grows=grows).encode(observation)
    if env.env_settings.strict:
        require_no_dates(observations, observation)
    if actions.selects is not None and info.get(KEY) is not None:
        warn_of_choices_beyond_the_set(Spaces(observations, actions), encoded, info[KEY])
    if env.env_settings.check_spaces:
        ObservationCheck(observations)(observation)
    source = env._mask_source()
    masked = bool(actions.discrete) and (bool(source) or info.get(KEY) is not None)
    is_observed = (
        source == "observation" and any(map(holds_mask, observations.parts)) and not actions.has_parts
    )
    unfiltered = None
    if isinstance(env, FilteredEnvironment):
        if env.hides_mission:
            log.warning(MISSION_NOTICE)
        if env.env_settings.filters.changes_observations:
            unfiltered = encodings_of(env.unfiltered_space, env.action_space, env.env_settings)[0].parts
    return Spaces(observations, actions, masked, int(np.size(env.measurements)), unfiltered, is_observed)


def require_fit(spaces: Any, env: EnvironmentWrapper, name: str) -> None:
    """Raises `PresetError` unless the environment has the run's `Spaces` or `Game`."""
    if isinstance(spaces, Game) != bool(env._game):
        several, one = (name, "this run") if env._game else ("this run", name)
        raise PresetError(f"The spaces differ: {several} has several agents, but {one} has one.")
    spaces.require_same(*([env._game] if env._game else declared_spaces(env)), name)


def declared_spaces(env: EnvironmentWrapper) -> tuple[Observations, Actions]:
    require_spaces(env)
    return encodings_of(env.observation_space, env.action_space, env.env_settings)
