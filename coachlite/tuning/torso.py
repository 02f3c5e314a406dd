"""Choosing `network.torso` by the observation, and what follows from the choice."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from coachlite.config import imports
from coachlite.config.document import Problem
from coachlite.environments.observations import Observations
from coachlite.environments.pictures import LEAST_SIDE, is_picture
from coachlite.environments.spaces import Spaces
from coachlite.errors import PresetError

# The dense layer that follows the convolutions in each one's paper.
_HIDDEN = {"nature": 512, "impala": 256}


def _has_large_pictures(spaces: Spaces | None) -> bool:
    parts = spaces.observations.parts if spaces else ()
    return any(part["kind"] == "image" and is_picture(part, LEAST_SIDE["nature"]) for part in parts)


def chosen_torso(network: Any, spaces: Spaces | None, default: str | None = None) -> str:
    """What the `network` section asks for, before it is validated."""
    torso = str((isinstance(network, dict) and network.get("torso")) or default or "auto")
    torso = torso if ":" in torso else torso.lower()
    if torso == "auto":
        return "nature" if _has_large_pictures(spaces) else "dense"
    return torso


def torso_defaults(torso: str, agent_class: Any) -> dict[str, Any]:
    if torso not in _HIDDEN:
        return {}
    # A critic meets its action only after the torso, so it keeps its usual layers.
    return {"activation": "relu"} | (
        {} if agent_class.needs_bounded_actions else {"hidden": [_HIDDEN[torso]]}
    )


def torso_misfits(torso: str, observations: Observations) -> Iterator[Problem]:
    if ":" in torso:
        try:
            imports.resolve(torso)
        except PresetError as error:
            yield Problem.at("network.torso", str(error))
    elif torso in LEAST_SIDE and not any(is_picture(part, LEAST_SIDE[torso]) for part in observations.parts):
        size = f" of at least {LEAST_SIDE[torso]} by {LEAST_SIDE[torso]}" if LEAST_SIDE[torso] > 1 else ""
        smaller = "impala takes smaller ones, and " if size else ""
        yield Problem.at(
            "network.torso",
            f"{torso} needs a picture{size}, but there is {observations}; {smaller}dense takes anything",
        )


def with_frames(spaces: Spaces, torso: str, memory: Any) -> Spaces:
    """With a torso, pictures are kept as bytes. Hindsight needs its goals as numbers."""
    kinds = {part["kind"] for part in spaces.observations.parts}
    relabels = isinstance(memory, dict) and "hindsight" in str(memory.get("type")).lower()
    framed = torso != "dense" and "image" in kinds and not (relabels and len(kinds) == 1)
    observations = Observations(spaces.observations.parts, framed=framed, flags=spaces.observations.flags)
    return dataclasses.replace(spaces, observations=observations)
