"""How sets of items are stored in logs, traces and Minari datasets. The functions also work without sets.

A row of a log starts with the parts of the observation that are not sets. Any number of slots follow, where
slot i holds item i of every set. Each item is written as a 1 followed by its values. If a set has no item i,
it has a 0 followed by padding.

A Minari dataset cannot hold a Sequence. It stores each set as a Dict of the padded `items` and their
`length`, and its metadata lists those Dicts.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from coachlite.datasets.log import Log, observation_names, value_names
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import KEY, encode_mask, item_flags
from coachlite.environments.spaces.nesting import Path, at, leaves, nested
from coachlite.environments.spaces.observations import Observations, decoded
from coachlite.environments.spaces.sets import MAX_ITEMS, ItemSet, too_many_items, widened
from coachlite.errors import PresetError

SETS, SELECTS = "coachlite_sets", "coachlite_action_selects"  # keys of Minari's metadata

_Texts = Callable[[np.ndarray], np.ndarray]


def encoded_observations(log: Log, observations: Observations) -> np.ndarray:
    if not observations.sets:
        return log.encoded_parts(observations)
    first, places = observations.value_count, [1 + each.items.value_count for each in observations.sets]
    given = log.fields["observation"]
    if not (slots := observations.slots_in_log(given.shape[1])):
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {given.shape[1]} values for a step's observation, "
            f"where {first} are needed, and then {sum(places)} for each slot: a 1 if it holds an item, and "
            "the item."
        )
    encoded = np.zeros((len(given), observations.shape[0]), np.float32)
    if first:
        ordinary = log.with_components("observation", range(first))
        encoded[:, : observations.ordinary_size] = ordinary.encoded_parts(observations)
    for number, each in enumerate(observations.sets):
        markers = first + sum(places[:number]) + sum(places) * np.arange(slots)
        present = given[:, markers]
        is_valid = ((present == 0) | (present == 1)) & (present <= np.minimum.accumulate(present, 1))
        log.with_components("observation", markers).require(
            "observation", is_valid, lambda _: "a 1 for an item, or 0 once there are no more"
        )
        if (count := int(present.any(0).sum())) > observations.max_items:
            raise PresetError(f"In {log.name}, {too_many_items(each.name, count, observations.max_items)}")
        for slot, marker in enumerate(markers[:count]):
            rows, target = present[:, slot] == 1, observations.slots(encoded)[:, slot]
            own = log.with_components("observation", range(marker + 1, marker + places[number]))
            values = own.fields["observation"]
            # The padding need not be valid for the item's space, so overwrite it with a real item before the
            # values are checked.
            values[~rows] = values[rows.argmax()]
            target[rows, each.marker], target[rows, each.values] = 1, own.encoded_parts(each.items)[rows]
    return encoded


def existing_choices(log: Log, given: Spaces, observations: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Returns flags of shape [row, choice] for the discrete choices that exist in each row.

    If the action selects an item of a set, a choice exists only if the set has that item. Otherwise all
    choices exist. Raises if a logged action selects an item that is not there.
    """
    actions = given.actions
    if actions.selects is None:
        return np.ones((len(taken), actions.size), bool)
    present = given.observations.present(observations, actions.selects)
    present[:, 0] = True
    is_valid = np.take_along_axis(present, taken, 1) | ~getattr(actions, "is_choice", np.ones(1, bool))
    log.require("action", is_valid, lambda _: "the index of one of this step's items")
    return present


def mask_fits(actions: Actions, found: int, needed: int, *, is_checked: bool) -> bool:
    """Returns whether a mask of length `found` is acceptable for an action with `needed` choices.

    The two must be equal, unless the action selects an item of a set. The mask may then be longer, or of any
    length if `is_checked` is false.
    """
    return found == needed if actions.selects is None else found >= needed or not is_checked


def logged_values(observations: Observations, encoded: np.ndarray, texts: _Texts) -> Iterator[np.ndarray]:
    """Yields each part of the `encoded` observations, decoded to the values that a log holds.

    Any sets come last, as text. `texts` is the function that converts an array of their values to text.
    """
    yield from (decoded(part, encoded[:, span]) for part, span in observations.spans)
    if observations.sets:
        yield _slot_texts(observations, encoded, texts)


def _slot_texts(observations: Observations, encoded: np.ndarray, texts: _Texts) -> np.ndarray:
    """Returns the sets' items as text, with the axes [row, item, CSV cell]. Padding is written as zeros."""
    places, count = [], observations.max_items
    slots = observations.slots(widened(encoded, observations.shape[0]))
    for each in observations.sets:
        present = slots[..., each.marker] != 0
        if present[:, count:].any():
            raise PresetError(
                f"A trace has a fixed width. {too_many_items(each.name, present.sum(1).max(), count)}"
            )
        items = slots[present][:, each.values]
        columns = map(texts, logged_values(each.items, items, texts))
        cells = np.hstack([np.full((len(items), 1), "1"), *columns])
        places.append(np.full((len(encoded), count, cells.shape[1]), "0", cells.dtype))
        places[-1][present[:, :count]] = cells
    return np.concatenate(places, -1)


def logged_names(observations: Observations) -> list[str]:
    """Returns a column name for each value that `logged_values` gives."""
    names = observation_names(observations)
    for slot, each in itertools.product(range(observations.max_items), observations.sets):
        path = [*(each.part["path"] or ["item"]), slot]
        names += value_names([*path, "present"], [])
        names += [
            name for part in each.items.parts for name in value_names(path + part["path"], part["shape"])
        ]
    return names


class MinariPadding:
    """Pads the sets in an environment's observations and masks to a fixed size, which Minari can store."""

    def __init__(self, env: Any, given: Spaces) -> None:
        from minari.serialization import serialize_space

        self._spaces, self._slots, space = given, env.env_settings.max_items, env.observation_space
        # Leave the action mask out of the observation space, since the dataset stores masks in `infos`.
        if given.actions.selects is not None and isinstance(space, spaces.Dict):
            space = spaces.Dict([(key, part) for key, part in space.items() if key != KEY])
        sets = [
            {"path": path, "item": serialize_space(leaf.feature_space), "stack": leaf.stack}
            for path, leaf in leaves(space)
            if isinstance(leaf, spaces.Sequence)
        ]
        self.space = _replaced(space, [each["path"] for each in sets], self._padded_space)
        self.metadata = {SETS: sets, SELECTS: given.actions.selects} if sets else {}

    def _padded_space(self, _: Path, sequence: Any) -> spaces.Dict:
        items = batch_space(sequence.feature_space, self._slots)
        return spaces.Dict(items=items, length=spaces.Discrete(self._slots + 1))

    def mask(self, flags: np.ndarray | None) -> np.ndarray | None:
        if flags is None or self._spaces.actions.selects is None:
            return flags
        return widened(flags, self._slots)[: self._slots] if self._spaces.masked else None

    def observation(self, observation: Any) -> Any:
        layout = self._spaces.observations
        observation = copy.deepcopy(observation)  # the environment may reuse its array
        if not layout.sets:
            return observation
        values = [at(observation, part["path"]) for part in layout.ordinary]
        values += [self._padded(each, at(observation, each.part["path"])) for each in layout.sets]
        parts = [*layout.ordinary, *(each.part for each in layout.sets)]
        return nested((part["path"] for part in parts), values)

    def _padded(self, item_set: ItemSet, sequence: Any) -> dict[str, Any]:
        columns, filled = item_set.columns(sequence), []
        if (length := len(columns[0])) > self._slots:
            raise PresetError(too_many_items(item_set.name, length, self._slots))
        for column, part in zip(columns, item_set.items.parts, strict=True):
            shape = part["shape"]
            filling = np.reshape(part["starts"], shape) if "starts" in part else np.zeros(shape)
            padding = np.repeat(filling[None], self._slots - length, 0)
            filled.append(np.concatenate([column.reshape(length, *shape), padding]))
        return {"items": nested((part["path"] for part in item_set.items.parts), filled), "length": length}


def declared_spaces(
    space: Any, action_space: Any, metadata: dict[str, Any], wanted: Observations | None
) -> tuple[Observations, Actions]:
    """Returns the `Observations` and `Actions` for a Minari dataset's spaces.

    Each Dict that stores a padded set is turned back into a set. `max_items` is taken from `wanted` if that
    is given, and otherwise from the dataset.
    """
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
    """Encodes a Minari episode's masks as a boolean array. A mask over a set's items may have any length."""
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


def slot_values(observations: Observations, stored: Any) -> list[np.ndarray]:
    """Converts a Minari episode's sets to the layout of a log, with the axes [row, item, value].

    Returns a list with that one array, or an empty list if the space has no sets.
    """
    places = []
    for each in observations.sets:
        own = at(stored, each.part["path"])
        columns = [np.asarray(at(own["items"], part["path"])) for part in each.items.parts]
        rows, slots = columns[0].shape[:2]
        present = np.arange(slots) < np.reshape(own["length"], (rows, 1))
        places += [values.reshape(rows, slots, -1) for values in (present, *columns)]
    return [np.concatenate(places, -1, dtype=np.float32)] if places else []
