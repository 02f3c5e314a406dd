"""Defaults and checks for observations that hold sets. Each function also accepts spaces without sets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from coachlite.config.document import Problem, Sections
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import ItemSet, key_of

# The default replay capacity in steps. It is lower than usual, since each set is padded to `env.max_items`.
_CAPACITY = 100_000
_HIDDEN_FOR_EACH_ITEM = [64, 64]  # narrow, since these layers run once for each item


def defaults(spaces: Spaces) -> Sections:
    """Returns the defaults for sets. The agent's own defaults take precedence over these."""
    memory: Sections = {"memory": {"capacity": _CAPACITY}} if spaces.observations.sets else {}
    return (
        memory if spaces.actions.selects is None else memory | {"network": {"hidden": _HIDDEN_FOR_EACH_ITEM}}
    )


def largest_capacity(spaces: Spaces, usual: int) -> int:
    """Returns the largest replay capacity, in steps, that `Auto` may choose."""
    return min(usual, _CAPACITY) if spaces.observations.sets else usual


def flat_torso(spaces: Spaces | None) -> str:
    """Returns the default torso for an observation with no image."""
    return "set" if spaces and spaces.observations.sets else "dense"


def torso_problem(torso: str, observations: Observations) -> Problem | None:
    if torso == "set" and not observations.sets:
        return Problem.at("network.torso", f"set needs a Sequence, but there is {observations}")
    if observations.sets and (torso == "dense" or (":" in torso and not observations.ordinary)):
        return Problem.at(
            "network.torso",
            f"{observations.sets[0].name} is a set, which {torso} does not take; use set, or leave this out",
        )
    return None


def selection_fault(spec: Any, spaces: Spaces) -> str | None:
    """Returns an error message if the action picks an item of a set and the agent cannot do that."""
    if spaces.actions.selects is not None and not spec.selects_items:
        return "has no network that scores each item, which env.action_selects needs"
    return None


def has_parts_after_sets(team: Spaces, agent: Spaces) -> bool:
    """Returns whether a team adds the agent's identity or the global state to an observation that has sets.

    That is not supported, because the sets must come last in the encoded observation.
    """
    return bool(team.observations.sets) and team.observations.parts != agent.observations.parts


def _selectable_set(spaces: Spaces) -> ItemSet | None:
    """Returns a set that the action might index, if the preset leaves `env.action_selects` unset."""
    has_choice = any(leaf.kind == "discrete" for _, leaf in spaces.actions.leaves)
    sets = spaces.observations.sets
    return sets[0] if sets and has_choice and spaces.actions.selects is None else None


def selection_advice(spaces: Spaces) -> Iterator[str]:
    """Suggests `env.action_selects`. Without that key, an action that indexes a set is never learned."""
    if found := _selectable_set(spaces):
        yield (
            f"The agent does not see the order of {found.name}. If the action is an index into it, set "
            f"env.action_selects to {key_of(found.part['path'])}."
        )


def selection_comment(spaces: Spaces) -> str | None:
    """Returns a comment for a starter preset that suggests `env.action_selects`, if the key may apply."""
    if found := _selectable_set(spaces):
        return f"# action_selects: {key_of(found.part['path'])}  # if the action is an index into it"
    return None


def unused_keys(spaces: Spaces) -> Iterator[tuple[str, str]]:
    if not spaces.observations.sets:
        yield "env.max_items network.item_hidden", "the observation has no Sequence"


def size_keys(spaces: Spaces) -> tuple[str, ...]:
    return ("env.max_items",) if spaces.observations.sets else ()


def encoder_weights(spaces: Spaces, item_hidden: Sequence[int]) -> int:
    """Returns a lower bound on the number of weights in the layers that encode the sets' items."""
    return len(spaces.observations.sets) * sum(a * b for a, b in itertools.pairwise(item_hidden))


def choices_scored_at_once(spaces: Spaces) -> int:
    """Returns how many actions the last layer scores in one pass.

    If the action selects an item of a set, this is 1, because the layer runs once for each item.
    """
    return spaces.actions.size if spaces.actions.selects is None else 1
