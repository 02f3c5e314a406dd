"""Choosing `network.torso` by the observation, and what follows from the choice."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from coachlite.config import imports
from coachlite.config.document import Problem
from coachlite.environments.levels import MINATAR, simulator_of
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.images import FLAT_TORSOS, LEAST_SIDE, is_image, layout_for
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

# The dense layer that follows the convolutions in each one's paper.
_HIDDEN = {"nature": 512, "impala": 256, "small": 128, "board": 64}
_NEEDS = {
    "nature": "an image of at least {0} by {0}".format(LEAST_SIDE["nature"]),
    "impala": "an image",
    "small": "a grid, such as a Box of two or three axes",
    "board": "a grid, such as a Box of two or three axes",
}


def _has_large_images(spaces: Spaces | None) -> bool:
    parts = spaces.observations.parts if spaces else ()
    return any(part["kind"] == "image" and is_image(part, LEAST_SIDE["nature"]) for part in parts)


def has_grid(spaces: Spaces) -> bool:
    return any(layout_for("small", part) for part in spaces.observations.parts)


def chosen_torso(network: Any, spaces: Spaces | None, default: str | None = None, level: Any = None) -> str:
    """What the `network` section asks for, before it is validated."""
    torso = str((isinstance(network, dict) and network.get("torso")) or default or "auto")
    torso = torso if ":" in torso else torso.lower()
    if torso == "auto":
        if spaces and isinstance(level, str) and simulator_of(level) is MINATAR and has_grid(spaces):
            return "small"
        if _has_large_images(spaces):
            return "nature"
        return "set" if spaces and spaces.observations.sets else "dense"
    return torso


def torso_defaults(torso: str, agent_class: Any) -> dict[str, Any]:
    if torso not in _HIDDEN:
        return {}
    # A critic meets its action only after the torso, so it keeps its usual layers.
    return {"activation": "relu"} | (
        {} if agent_class.needs_bounded_actions else {"hidden": [_HIDDEN[torso]]}
    )


def torso_misfits(torso: str, observations: Observations, env: Any) -> Iterator[Problem]:
    if torso == "set" and not observations.sets:
        yield Problem.at("network.torso", f"set needs a Sequence, but there is {observations}")
    elif observations.sets and (torso == "dense" or (":" in torso and not observations.ordinary)):
        yield Problem.at(
            "network.torso",
            f"{observations.sets[0].name} is a set, which {torso} does not take; use set, or leave this out",
        )
    elif ":" in torso:
        try:
            imports.resolve(torso)
        except PresetError as error:
            yield Problem.at("network.torso", str(error))
    elif torso in LEAST_SIDE:
        frame_stack = env.filters.frame_stack if env else 1
        fitting = [
            name
            for name in LEAST_SIDE
            if any(layout_for(name, part, frame_stack) for part in observations.parts)
        ]
        if torso not in fitting:
            stacked = ", whose first axis is the stack of frames" if frame_stack > 1 else ""
            others = f"{' or '.join(fitting)} takes that, and " if fitting else ""
            yield Problem.at(
                "network.torso",
                f"{torso} needs {_NEEDS[torso]}, but there is {observations}{stacked}; "
                f"{others}{'set' if observations.sets else 'dense'} takes anything",
            )


def with_frames(spaces: Spaces, torso: str, memory: Any) -> Spaces:
    """With a torso, images are kept as bytes. Hindsight needs its goals as numbers."""
    kinds = {part["kind"] for part in spaces.observations.parts}
    relabels = isinstance(memory, dict) and "hindsight" in str(memory.get("type")).lower()
    # Small grids of bytes are often counts or codes, far below 255, which need normalising as numbers do.
    has_images = (
        _has_large_images(spaces)
        if torso in ("small", "board")
        else torso not in FLAT_TORSOS and "image" in kinds
    )
    framed = has_images and not (relabels and len(kinds) == 1)
    return dataclasses.replace(spaces, observations=spaces.observations.replace(framed=framed))
