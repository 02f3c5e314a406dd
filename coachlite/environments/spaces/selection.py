"""`env.action_selects`: an action that is an index into a set."""

import logging
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.nesting import Path
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, UserCodeError, suggest

log = logging.getLogger(__name__)


def encodings_of(observation_space: Any, action_space: Any, settings: Any) -> tuple[Observations, Actions]:
    """`settings` is the `env` section."""
    observations = Observations.of(observation_space, max_items=settings.max_items)
    if settings.action_selects is None:
        return observations, Actions.of(action_space)
    observations = without_mask(observations)
    selects = _named_set(observations, settings.action_selects)
    return observations, Actions.of(action_space, selects=selects, max_items=settings.max_items)


def without_mask(observations: Observations) -> Observations:
    """A mask over the items would show the network their order, and tie its weights to their number."""
    return observations.replace(parts=[part for part in observations.parts if not holds_mask(part)])


def key_of(path: Path) -> str:
    """The value of `env.action_selects` that names the set at this path."""
    return "/".join(map(str, path)) or "true"


def _named_set(observations: Observations, name: Any) -> Path:
    paths = {key_of(each.part["path"]): each.part["path"] for each in observations.sets}
    if not paths:
        raise PresetError(
            f"env.action_selects needs a Sequence in the observation space, but there is {observations}."
        )
    if name is True and len(paths) == 1:
        return next(iter(paths.values()))
    if name is True or str(name) not in paths:
        raise PresetError(
            f"env.action_selects is {str(name).lower() if name is True else name}, which is not the name of "
            f"a set{suggest(str(name), paths)} Give {' or '.join(paths)}."
        )
    return paths[str(name)]


def item_mask(spaces: Spaces, observation: np.ndarray, own: Any, *, episode_over: bool = False) -> np.ndarray:
    """A flag for each slot of the encoded observation: whether it has an item that the `own` mask allows.

    An empty set allows the first index, so that there is always an action.
    """
    actions, observations = spaces.actions, spaces.observations
    allowed = observations.present(observation, actions.selects)
    if not (count := np.count_nonzero(allowed)):
        allowed[0] = True
    elif own is not None and (flags := actions.item_flags(own)) is not None:
        if len(flags) >= count and flags[:count].any():
            allowed[:count] = flags[:count]
        elif not episode_over:
            raise UserCodeError(
                f"action_mask has {len(flags)} entries for {count} items"
                if len(flags) < count
                else f"action_mask allows none of the {count} items, yet the episode goes on"
            )
    return allowed


def warn_of_choices_beyond_the_set(spaces: Spaces, observation: np.ndarray, own: Any) -> None:
    count = np.count_nonzero(spaces.observations.present(observation, spaces.actions.selects))
    flags = spaces.actions.item_flags(own)
    if count and flags is not None and flags[count:].any():
        log.warning(
            "action_mask allows more choices than the set's %d items, and those are never made. If one "
            "stands for waiting, add an item for it.",
            count,
        )
