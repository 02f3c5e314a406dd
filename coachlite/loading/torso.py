"""Choosing `network.torso` by the observation, and what follows from the choice."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from coachlite.config import imports
from coachlite.config.document import Document, Problem
from coachlite.environments.levels import MINATAR, simulator_of
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.images import FLAT_TORSOS, LEAST_SIDE, is_image, layout_for
from coachlite.errors import PresetError
from coachlite.loading import sets
from coachlite.loading.registries import AUTO, asks_for_auto
from coachlite.loading.stored import StartingPoint

# The width of the dense layer that follows the convolutions in each torso's paper.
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


def chosen_torso(document: Document, spaces: Spaces | None, start: StartingPoint | None) -> str:
    """The torso that the preset names, or that the `--init-from` run has, or that suits the observation."""
    torso = str(document.value("network.torso") or (start and start.torso) or "auto")
    torso = torso if ":" in torso else torso.lower()
    if torso != "auto":
        return torso
    is_auto = asks_for_auto(document) or document.origin(("agent", "type")).source == AUTO
    level = None if is_auto else document.value("env.level")  # Auto treats no level specially
    if spaces and isinstance(level, str) and simulator_of(level) is MINATAR and has_grid(spaces):
        return "small"
    return "nature" if _has_large_images(spaces) else sets.flat_torso(spaces)


def torso_defaults(torso: str, spec: Any) -> dict[str, Any]:
    if torso not in _HIDDEN:
        return {}
    # A critic of continuous actions gets the action after the torso, so it keeps its usual hidden layers.
    return {"activation": "relu"} | ({} if spec.needs_bounded_actions else {"hidden": [_HIDDEN[torso]]})


def torso_problems(torso: str, spaces: Spaces, env: Any) -> Iterator[Problem]:
    observations = spaces.observations
    if problem := sets.torso_problem(torso, observations):
        yield problem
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
                f"{others}{sets.flat_torso(spaces)} takes anything",
            )


def with_frames(document: Document, spaces: Spaces, start: StartingPoint | None) -> Spaces:
    """Images that go to a torso are kept as bytes, unless Hindsight needs them as numbers for its goals."""
    torso = chosen_torso(document, spaces, start)
    kinds = {part["kind"] for part in spaces.observations.parts}
    relabels = "hindsight" in str(document.value("memory.type")).lower()
    # Small grids of bytes are often counts or codes, far below 255, which need normalising as numbers do.
    has_images = (
        _has_large_images(spaces)
        if torso in ("small", "board")
        else torso not in FLAT_TORSOS and "image" in kinds
    )
    framed = has_images and not (relabels and len(kinds) == 1)
    return dataclasses.replace(spaces, observations=spaces.observations.replace(framed=framed))
