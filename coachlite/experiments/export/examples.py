"""Made-up episodes to check an export on, since the simulator may not be at hand."""

from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.nesting import nested
from coachlite.experiments.export.interface import Interface, Part
from coachlite.policy.normalization import RunningMoments, SetMoments

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

EPISODES, STEPS = 12, 6
_SLOTS = 5  # of a set, which fills from none to all of them
ALLOWED = "allowed"  # what the action is chosen among


def made_up_step(
    agent: "Agent", interface: Interface, spread: float, rng: np.random.Generator
) -> dict[str, Any]:
    """Each input but the state, and any mask, with a row for each episode.

    Numbers lie `spread` deviations around their mean in training or, where that was not kept, around 0.
    """
    inputs, observations, normalizer = {}, agent.spaces.observations, agent.normalizer
    ordinary = normalizer.ordinary if isinstance(normalizer, SetMoments) else normalizer
    for part, port in zip(interface.parts, interface.observations, strict=True):
        values = _values(observations, ordinary, part, spread, rng)
        inputs[port.name] = values.reshape(-1, *port.shape).astype(port.dtype)
    for number, (each, ports) in enumerate(zip(observations.sets, interface.sets, strict=True)):
        moments = normalizer.items[number] if isinstance(normalizer, SetMoments) else None
        for part, port in zip(each.items.parts, ports.items, strict=True):
            slots = np.stack(
                [_values(each.items, moments, part, spread, rng) for _ in range(_SLOTS + number)], 1
            )
            inputs[port.name] = slots.reshape(EPISODES, -1, *part["shape"]).astype(port.dtype)
        lengths = inputs[ports.length.name] = rng.integers(_SLOTS + number + 1, size=EPISODES)
        if each.part["path"] == agent.spaces.actions.selects:
            inputs |= _item_masks(lengths, _SLOTS + len(observations.sets) - 1, agent.spaces.masked, rng)
    if agent.spaces.masked and agent.spaces.actions.selects is None:
        sizes = agent.spaces.actions.sizes
        draws = [rng.random((EPISODES, size)) for size in sizes]
        allowed = [(draw > 0.4) | (draw == draw.max(-1, keepdims=True)) for draw in draws]
        inputs[ALLOWED] = inputs["action_mask"] = np.concatenate(allowed, -1)
        if agent.spaces.mask_in_observation:
            inputs |= _observed_mask(interface, inputs["action_mask"])
    if moments := interface.measurements:
        inputs["measurements"] = _around(moments, spread, rng).astype(np.float32)
    return inputs


def _item_masks(lengths: np.ndarray, slots: int, has_own: bool, rng: np.random.Generator) -> dict[str, Any]:
    """The environment's own allows some of the padding too."""
    own = (rng.random((EPISODES, slots)) > 0.4 * has_own) | (np.arange(slots) == lengths[:, None] // 2)
    return {"action_mask": own, ALLOWED: own & (np.arange(slots) < np.maximum(lengths, 1)[:, None])}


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


def _values(
    observations: Any, normalizer: RunningMoments | None, part: Part, spread: float, rng: np.random.Generator
) -> np.ndarray:
    size = int(np.prod(part["shape"]))
    if part["kind"] == "choices":
        return part["starts"] + rng.integers(part["sizes"], size=(EPISODES, size))
    if part["kind"] == "image":
        brightness = rng.uniform(0, 255, (EPISODES, 1))
        return np.clip(rng.normal(brightness, 64 * spread, (EPISODES, size)), 0, 255)
    if normalizer is None:
        return rng.normal(0, spread, (EPISODES, size))
    own, span = next(each for each in observations.spans if each[0]["path"] == part["path"])
    newest_frame = _around(normalizer, spread, rng)[:, span][:, -size:]
    # A stack of bytes counts as an image.
    return np.clip(np.rint(255 * newest_frame), 0, 255) if own["kind"] == "image" else newest_frame


def _around(moments: RunningMoments, spread: float, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(moments.mean, spread * np.sqrt(moments.variance), (EPISODES, len(moments.mean)))


def observation_of(inputs: dict[str, Any], agent: "Agent", interface: Interface, row: int) -> Any:
    """One row, nested as the environment gives it. A Tuple is a dict of its positions; a set is stacked."""
    paths = [part["path"] for part in interface.parts]
    values = [inputs[port.name][row] for port in interface.observations]
    for each, ports in zip(agent.spaces.observations.sets, interface.sets, strict=True):
        paths += [each.part["path"] + part["path"] for part in each.items.parts]
        values += [inputs[port.name][row, : inputs[ports.length.name][row]] for port in ports.items]
    return nested(paths, values)
