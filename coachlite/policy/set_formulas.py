"""The layer formulas and the observation statistics for sets of items.

A set is padded to a number of slots, each of which holds one item or is empty. The code here works with any
number of slots.

The layers follow Zaheer et al. (2017), "Deep sets", and Qi et al. (2017), "PointNet". See `formulas.py` for
what a formula may use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.observations import Observations
from coachlite.policy.normalization import RunningMoments, ordinary_moments, standardized


def pooled_sets(xp: Any, x: Any, *weights: Any, before: int, after: int, places: Sequence[int]) -> Any:
    """Returns the features outside the sets, followed by a pooled summary of each set.

    A row of `x` holds `before` ordinary features, then the sets' padded items, and then `after` more ordinary
    features. The items are grouped into slots: slot i holds item i of every set. `places[n]` is the number of
    values that set n has in each slot.
    """
    return _encoded(xp, x, weights, before, after, places)[0]


def items_in_context(
    xp: Any, x: Any, *weights: Any, before: int, after: int, places: Sequence[int], selects: int
) -> Any:
    """Returns features for each item of set number `selects`, as [batch, item, feature].

    An item's features are a flag (1 for a real item, 0 for padding), the item's encoding, and a summary of
    the whole observation. The first item's flag is always 1, because action 0 is allowed even if the set is
    empty.
    """
    *encoders, kernel, bias = weights
    pooled, sets = _encoded(xp, x, encoders, before, after, places)
    present, items = sets[selects]
    counts = xp.concatenate([xp.ones_like(present[:, :1]), present[:, 1:]], axis=1)
    context = xp.maximum(pooled @ kernel + bias, 0.0)[:, None] * counts
    return xp.concatenate([counts, items, context], axis=-1)


def each_item(xp: Any, x: Any, *, network: Callable[[Any], Any]) -> Any:
    """Runs `network` on each item's features. The first feature, which is 0 for padding, passes through."""
    return xp.concatenate([x[:, :, :1], _on_slots(xp, x[:, :, 1:], network)], axis=-1)


def item_outputs(xp: Any, x: Any, *, dueling: bool, flat: bool) -> Any:
    """Returns each item's outputs as [batch, item, output] or, if `flat`, as [batch, item * output].

    Each item in `x` starts with a flag that is 0 for padding, and this flag is dropped.

    With `dueling`, the first half of an item's outputs is averaged over the items to give the state's value.
    The second half is the item's advantage.
    """
    counts, outputs = x[:, :, :1], x[:, :, 1:]
    if dueling:
        half = outputs.shape[-1] // 2
        mean = xp.sum(outputs * counts, axis=1, keepdims=True) / xp.sum(counts, axis=1, keepdims=True)
        outputs = mean[:, :, :half] + outputs[:, :, half:] - mean[:, :, half:]
    return xp.reshape(outputs, (-1, xp.shape(outputs)[1] * outputs.shape[-1])) if flat else outputs


def _encoded(
    xp: Any, x: Any, weights: Sequence[Any], before: int, after: int, places: Sequence[int]
) -> tuple[Any, list[tuple[Any, Any]]]:
    """Returns the result of `pooled_sets`, and a pair (flags, encoded items) for each set.

    A flag is 1 for a real item, and 0 for padding.
    """
    count = (xp.shape(x)[1] - before - after) // sum(places)
    slots = xp.reshape(x[:, before : -after or None], (-1, count, sum(places)))
    others = [x[:, span] for span, size in ((slice(before), before), (slice(-after, None), after)) if size]
    rest = others[0] if len(others) == 1 else xp.concatenate(others, axis=-1) if others else None
    features, sets, start, each = others, [], 0, len(weights) // len(places)
    for number, place in enumerate(places):
        present, items = slots[:, :, start : start + 1], slots[:, :, start + 1 : start + place]
        items = present * _item_encoder(xp, items, rest, weights[number * each : (number + 1) * each])
        size = xp.sum(present, axis=1)
        # Pooling uses the mean and the maximum because, unlike a sum, they do not grow with the set's size.
        # Encodings are non-negative after the ReLU, so the zeros of the padding do not affect the maximum.
        features += [xp.sum(items, axis=1) / xp.maximum(size, 1.0), xp.max(items, axis=1), xp.log(1 + size)]
        sets.append((present, items))
        start += place
    return xp.concatenate(features, axis=-1), sets


def _item_encoder(xp: Any, items: Any, rest: Any, weights: Sequence[Any]) -> Any:
    """Encodes each item together with `rest`, the features outside the sets.

    `rest` is the same for all items, so its product with the first kernel is computed only once.
    """
    (first, shift, *deeper), width = weights, items.shape[-1]
    if rest is not None:
        shift = (rest @ first[width:] + shift)[:, None]

    def further(rows: Any) -> Any:
        for kernel, bias in zip(deeper[::2], deeper[1::2], strict=True):
            rows = xp.maximum(rows @ kernel + bias, 0.0)
        return rows

    sums = _on_slots(xp, items, lambda rows: rows @ first[:width]) + shift
    return _on_slots(xp, xp.maximum(sums, 0.0), further)


def _on_slots(xp: Any, x: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to all items as one 2-D batch, since one matrix product is faster than many."""
    rows = function(xp.reshape(x, (-1, x.shape[-1])))
    return xp.reshape(rows, (-1, xp.shape(x)[1], rows.shape[-1]))


class SetMoments(RunningMoments):
    """Statistics for observations with sets. All items of a set share statistics, and padding is ignored."""

    def __init__(
        self, observations: Observations, ordinary: RunningMoments, items: list[RunningMoments]
    ) -> None:
        self.observations, self.ordinary, self.items = observations, ordinary, items
        self._spread()

    def _spread(self) -> None:
        """Builds statistics as wide as an observation, by repeating each set's statistics `max_items` times.

        The flag that tells a real item from padding is not standardised.
        """
        self.count = self.ordinary.count
        self.centre, self.scale = self._tiled("centre", 0), self._tiled("scale", 1)
        self.mean, self.unchanged = self._tiled("mean", 1), self._tiled("unchanged", True)

    def _tiled(self, name: str, of_marker: Any) -> np.ndarray:
        slot = np.concatenate([np.insert(getattr(each, name), 0, of_marker) for each in self.items])
        return np.append(getattr(self.ordinary, name), np.tile(slot, self.observations.max_items))

    def update(self, rows: np.ndarray, recency: float = 0.0) -> None:
        self.ordinary.update(rows[:, : self.observations.ordinary_size], recency)
        slots = self.observations.slots(rows)
        for item_set, moments in zip(self.observations.sets, self.items, strict=True):
            if len(real := slots[slots[..., item_set.marker] != 0][:, item_set.values]):
                moments.update(real, recency)
        self._spread()

    def freeze(self) -> None:
        for moments in self._parts().values():
            moments.freeze()

    def standardize(self, values: Any, xp: Any = np) -> Any:
        """Standardises observations whose sets are padded to any length.

        An exported graph knows that length only at run time.
        """
        width, first, slot = values.shape[-1], self.observations.ordinary_size, self.observations.slot_size
        if width is not None and width <= len(self.centre):
            return standardized(xp, values, self.centre[:width], self.scale[:width])
        slots = (xp.shape(values)[-1] - first) // slot
        centre, scale = (
            xp.concat([each[:first], xp.tile(each[first : first + slot], [slots])], axis=0)
            for each in (self.centre, self.scale)
        )
        return standardized(xp, values, centre, scale)

    def _parts(self) -> dict[str, RunningMoments]:
        return {"ordinary": self.ordinary} | {f"set_{n}": each for n, each in enumerate(self.items, 1)}

    def get_state(self) -> dict[str, Any]:
        return {name: moments.get_state() for name, moments in self._parts().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, moments in self._parts().items():
            moments.set_state(state[name])
        self._spread()


def observation_moments(
    normalization: str, observations: Observations, *, sparse: bool = False
) -> RunningMoments:
    """Returns new running statistics for these observations, with or without sets."""
    ordinary = ordinary_moments(normalization, observations, sparse)
    items = [ordinary_moments(normalization, each.items, sparse) for each in observations.sets]
    return SetMoments(observations, ordinary, items) if items else ordinary
