"""Made-up episodes to check an export on, since the simulator may not be at hand."""

from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.environments.spaces.masks import holds_mask
from coachlite.experiments.export.interface import Interface, Part
from coachlite.policy.normalization import RunningMoments

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

EPISODES, STEPS = 12, 6


def made_up_step(
    agent: "Agent", interface: Interface, spread: float, rng: np.random.Generator
) -> dict[str, Any]:
    """Each input but the state, and any mask, with a row for each episode.

    Numbers lie `spread` deviations around their mean in training or, where that was not kept, around 0.
    """
    inputs = {}
    for part, port in zip(interface.parts, interface.observations, strict=True):
        inputs[port.name] = _values(agent, part, spread, rng).reshape(-1, *port.shape).astype(port.dtype)
    if agent.spaces.masked:
        sizes = agent.spaces.actions.sizes
        draws = [rng.random((EPISODES, size)) for size in sizes]
        allowed = [(draw > 0.4) | (draw == draw.max(-1, keepdims=True)) for draw in draws]
        inputs["action_mask"] = np.concatenate(allowed, -1)
        if agent.spaces.mask_in_observation:
            inputs |= _observed_mask(interface, inputs["action_mask"])
    if moments := interface.measurements:
        inputs["measurements"] = _around(moments, spread, rng).astype(np.float32)
    return inputs


def _observed_mask(interface: Interface, mask: np.ndarray) -> dict[str, np.ndarray]:
    """The mask as the inputs that hold it. Earlier frames, if the caller stacks them, get its opposite."""
    ports = [
        port for part, port in zip(interface.parts, interface.observations, strict=True) if holds_mask(part)
    ]
    sizes = np.array([np.prod(port.shape, dtype=int) for port in ports])
    frames = sizes.sum() // mask.shape[1]
    newest = np.split(mask, np.cumsum(sizes // frames)[:-1], -1)
    return {
        port.name: np.hstack([*[~flags] * (frames - 1), flags]).reshape(-1, *port.shape).astype(port.dtype)
        for port, flags in zip(ports, newest, strict=True)
    }


def _values(agent: "Agent", part: Part, spread: float, rng: np.random.Generator) -> np.ndarray:
    size = int(np.prod(part["shape"]))
    if part["kind"] == "choices":
        return part["starts"] + rng.integers(part["sizes"], size=(EPISODES, size))
    if part["kind"] == "image":
        brightness = rng.uniform(0, 255, (EPISODES, 1))
        return np.clip(rng.normal(brightness, 64 * spread, (EPISODES, size)), 0, 255)
    if agent.normalizer is None:
        return rng.normal(0, spread, (EPISODES, size))
    own, span = next(each for each in agent.spaces.observations.spans if each[0]["path"] == part["path"])
    newest_frame = _around(agent.normalizer, spread, rng)[:, span][:, -size:]
    # A stack of bytes counts as an image.
    return np.clip(np.rint(255 * newest_frame), 0, 255) if own["kind"] == "image" else newest_frame


def _around(moments: RunningMoments, spread: float, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(moments.mean, spread * np.sqrt(moments.variance), (EPISODES, len(moments.mean)))


def observation_of(inputs: dict[str, Any], interface: Interface, row: int) -> Any:
    """One row, nested as the environment gives it. A Tuple is a dict of its positions."""
    root: dict[Any, Any] = {}
    for part, port in zip(interface.parts, interface.observations, strict=True):
        path: list[Any] = [None, *part["path"]]
        *parents, last = path
        inner = root
        for key in parents:
            inner = inner.setdefault(key, {})
        inner[last] = inputs[port.name][row]
    return root[None]
