"""What loading does differently for an observation that holds sets. Without sets, these do nothing."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from coachlite.config.document import Problem, Sections
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import key_of

_CAPACITY = 100_000  # replay stores the padding too, so it holds fewer steps
_HIDDEN_FOR_EACH_ITEM = [64, 64]  # narrow, since these layers run once for each item


def set_defaults(spaces: Spaces) -> Sections:
    """Defaults for the keys to which the agent gives none."""
    memory: Sections = {"memory": {"capacity": _CAPACITY}} if spaces.observations.sets else {}
    return (
        memory if spaces.actions.selects is None else memory | {"network": {"hidden": _HIDDEN_FOR_EACH_ITEM}}
    )


def flat_torso(spaces: Spaces | None) -> str:
    """The default torso of an observation with no image."""
    return "set" if spaces and spaces.observations.sets else "dense"


def set_torso_problem(torso: str, observations: Observations) -> Problem | None:
    if torso == "set" and not observations.sets:
        return Problem.at("network.torso", f"set needs a Sequence, but there is {observations}")
    if observations.sets and (torso == "dense" or (":" in torso and not observations.ordinary)):
        return Problem.at(
            "network.torso",
            f"{observations.sets[0].name} is a set, which {torso} does not take; use set, or leave this out",
        )
    return None


def cannot_select(spec: Any, spaces: Spaces) -> bool:
    """Whether the action picks an item of a set, and the agent has no network that scores items."""
    return spaces.actions.selects is not None and not spec.selects_items


def selectable_set(spaces: Spaces) -> tuple[str, str] | None:
    """The name and key of a set that the action may be an index into, if `env.action_selects` is not set."""
    has_choice = any(leaf.kind == "discrete" for _, leaf in spaces.actions.leaves)
    sets = spaces.observations.sets
    if sets and has_choice and spaces.actions.selects is None:
        return sets[0].name, key_of(sets[0].part["path"])
    return None


def unused_set_keys(spaces: Spaces) -> Iterator[tuple[str, str]]:
    if not spaces.observations.sets:
        yield "env.max_items network.item_hidden", "the observation has no Sequence"


def keys_that_size_sets(spaces: Spaces) -> tuple[str, ...]:
    return ("env.max_items",) if spaces.observations.sets else ()


def encoder_weights(spaces: Spaces, item_hidden: Sequence[int]) -> int:
    """A lower bound on the weights of the layers that the sets' items go through."""
    return len(spaces.observations.sets) * sum(a * b for a, b in itertools.pairwise(item_hidden))


def choices_scored_at_once(spaces: Spaces) -> int:
    """An action that picks an item gets its scores one item at a time."""
    return spaces.actions.size if spaces.actions.selects is None else 1
