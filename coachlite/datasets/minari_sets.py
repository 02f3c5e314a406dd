"""Sets in a Minari dataset, which cannot hold a Sequence.

Each is stored as a Dict of its padded `items` and its `length`, and the metadata says which Dicts those are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.masks import encode_mask, item_flags
from coachlite.environments.spaces.nesting import Path, at, leaves, nested
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import MAX_ITEMS, ItemSet, too_many_items
from coachlite.errors import PresetError

SETS, SELECTS = "coachlite_sets", "coachlite_action_selects"  # keys of the metadata


def padded_space(space: Any, slots: int) -> tuple[Any, list[dict[str, Any]]]:
    """The space to store, and what to store under `SETS`."""
    from minari.serialization import serialize_space

    def padded(_: Path, leaf: Any) -> Any:
        return spaces.Dict(items=batch_space(leaf.feature_space, slots), length=spaces.Discrete(slots + 1))

    sets = [
        {"path": path, "item": serialize_space(leaf.feature_space), "stack": leaf.stack}
        for path, leaf in leaves(space)
        if isinstance(leaf, spaces.Sequence)
    ]
    return _replaced(space, [each["path"] for each in sets], padded), sets


def declared_spaces(
    space: Any, action_space: Any, metadata: dict[str, Any], wanted: Observations | None
) -> tuple[Observations, Actions]:
    """A dataset's spaces, with each padded Dict as a set again, in as many slots as `wanted` has."""
    from minari.serialization import deserialize_space

    sets = metadata.get(SETS, [])

    def sequence(path: Path, _: Any) -> Any:
        own = next(each for each in sets if each["path"] == path)
        return spaces.Sequence(deserialize_space(own["item"]), stack=own["stack"])

    stored = max((int(at(space, each["path"])["length"].n) - 1 for each in sets), default=MAX_ITEMS)
    slots = wanted.max_items if wanted else stored
    return (
        Observations.of(_replaced(space, [each["path"] for each in sets], sequence), max_items=slots),
        Actions.of(action_space, selects=metadata.get(SELECTS), max_items=slots),
    )


def mask_flags(masks: Any, actions: Actions, rows: int) -> Any:
    """An episode's masks as flags. A mask over a set's items may have any length."""
    if actions.selects is not None:
        return item_flags(actions, masks, (rows,))
    return encode_mask(actions, masks, episode_over=np.ones(rows, bool))


def _replaced(space: Any, paths: list[Path], change: Callable[[Path, Any], Any], *path: Any) -> Any:
    if list(path) in paths:
        return change(list(path), space)
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, _replaced(inner, paths, change, *path, key)) for key, inner in space.items()]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_replaced(inner, paths, change, *path, key) for key, inner in enumerate(space)])
    return space


def padded_value(item_set: ItemSet, sequence: Any, slots: int) -> dict[str, Any]:
    columns, filled = item_set.columns(sequence), []
    if (length := len(columns[0])) > slots:
        raise PresetError(too_many_items(item_set.name, length, slots))
    for column, part in zip(columns, item_set.items.parts, strict=True):
        filling = np.reshape(part["starts"], part["shape"]) if "starts" in part else np.zeros(part["shape"])
        filled.append(
            np.concatenate(
                [column.reshape(length, *part["shape"]), np.repeat(filling[None], slots - length, 0)]
            )
        )
    return {"items": nested((part["path"] for part in item_set.items.parts), filled), "length": length}


def slot_values(observations: Observations, stored: Any) -> list[np.ndarray]:
    """An episode's sets as a log has them: one array of [row, slot, value], or none if there is no set."""
    places = []
    for each in observations.sets:
        own = at(stored, each.part["path"])
        columns = [np.asarray(at(own["items"], part["path"])) for part in each.items.parts]
        rows, slots = columns[0].shape[:2]
        present = np.arange(slots) < np.reshape(own["length"], (rows, 1))
        places += [values.reshape(rows, slots, -1) for values in (present, *columns)]
    return [np.concatenate(places, -1, dtype=np.float32)] if places else []
