"""What loading does differently for an observation that holds sets. Without sets, these do nothing."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from coachlite.config.document import Problem, Sections
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import ItemSet, key_of

_CAPACITY = 100_000  # replay stores the padding too, so it holds fewer steps
_HIDDEN_FOR_EACH_ITEM = [64, 64]  # narrow, since these layers run once for each item


def defaults(spaces: Spaces) -> Sections:
    """Defaults for the keys to which the agent gives none."""
    memory: Sections = {"memory": {"capacity": _CAPACITY}} if spaces.observations.sets else {}
    return (
        memory if spaces.actions.selects is None else memory | {"network": {"hidden": _HIDDEN_FOR_EACH_ITEM}}
    )


def largest_capacity(spaces: Spaces, usual: int) -> int:
    """The most steps that `Auto` lets replay hold."""
    return min(usual, _CAPACITY) if spaces.observations.sets else usual


def flat_torso(spaces: Spaces | None) -> str:
    """The default torso of an observation with no image."""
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
    """Why the agent cannot act, if the action picks an item of a set."""
    if spaces.actions.selects is not None and not spec.selects_items:
        return "has no network that scores each item, which env.action_selects needs"
    return None


def has_parts_after_sets(team: Spaces, agent: Spaces) -> bool:
    """Whether a team's observation adds parts to an agent's own that has sets, which must come last."""
    return bool(team.observations.sets) and team.observations.parts != agent.observations.parts


def _selectable_set(spaces: Spaces) -> ItemSet | None:
    """A set that the action may be an index into, though the preset does not say so."""
    has_choice = any(leaf.kind == "discrete" for _, leaf in spaces.actions.leaves)
    sets = spaces.observations.sets
    return sets[0] if sets and has_choice and spaces.actions.selects is None else None


def selection_advice(spaces: Spaces) -> Iterator[str]:
    """An index into a set cannot be learned without the key, and nothing else would say why."""
    if found := _selectable_set(spaces):
        yield (
            f"The agent does not see the order of {found.name}. If the action is an index into it, set "
            f"env.action_selects to {key_of(found.part['path'])}."
        )


def selection_comment(spaces: Spaces) -> str | None:
    """The same advice, as a line for a starter preset."""
    if found := _selectable_set(spaces):
        return f"# action_selects: {key_of(found.part['path'])}  # if the action is an index into it"
    return None


def unused_keys(spaces: Spaces) -> Iterator[tuple[str, str]]:
    if not spaces.observations.sets:
        yield "env.max_items network.item_hidden", "the observation has no Sequence"


def size_keys(spaces: Spaces) -> tuple[str, ...]:
    return ("env.max_items",) if spaces.observations.sets else ()


def encoder_weights(spaces: Spaces, item_hidden: Sequence[int]) -> int:
    """A lower bound on the weights of the layers that the sets' items go through."""
    return len(spaces.observations.sets) * sum(a * b for a, b in itertools.pairwise(item_hidden))


def choices_scored_at_once(spaces: Spaces) -> int:
    """An action that picks an item gets its scores one item at a time."""
    return spaces.actions.size if spaces.actions.selects is None else 1
