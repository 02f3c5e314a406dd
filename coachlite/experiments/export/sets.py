"""Exports observations that hold sets of items: the inputs, their encoding, and random test values."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.nesting import subscripts

Part = dict[str, Any]

# In the random test inputs, the first set is padded to this many items, the second to one more, and so on.
_SLOTS = 5


class _Set(NamedTuple):
    layout: Any
    items: list[Any]  # an input `Port` for each field of an item
    length: Any  # the input `Port` for the number of items


class SetInputs:
    """The exported file's inputs for observed sets. Each set has its padded items, and an item count."""

    def __init__(self, spaces: Spaces, port_of: Callable[[list[Any], Part], Any]) -> None:
        """`port_of(path, part)` makes the input `Port` for one part of the observation."""
        self._spaces, self._sets = spaces, list[_Set]()
        # The action mask's length, or the name of its axis if the length varies.
        self.choices = spaces.actions.size if spaces.actions.selects is None else "choices"
        for layout in spaces.observations.sets:
            path, parts = layout.part["path"], layout.part["items"]
            whole = f"observation{subscripts(path)}"
            length = port_of([*path, "length"], {"kind": "choices", "shape": []})
            axis = length.name.replace("_length", "_items")
            items = [
                port_of(path + part["path"], part)._replace(
                    shape=[axis, *part["shape"]],
                    meaning=f"item{subscripts(part['path'])} for each item of {whole}, and any padding",
                )
                for part in parts
            ]
            self._sets.append(_Set(layout, items, length._replace(meaning=f"how many items {whole} has")))
        self.ports = [port for each in self._sets for port in (*each.items, each.length)]

    def slots(self, inputs: dict[str, Any], mask: Any, encode: Callable[..., Any]) -> tuple[list[Any], Any]:
        """Encodes the sets as columns of the flat observation. Returns those columns and the action mask.

        If the action selects an item of a set, the returned mask also forbids selecting the padding.
        """
        if not self._sets:
            return [], mask
        count = functools.reduce(
            tf.maximum, [tf.shape(inputs[each.items[0].name])[1] for each in self._sets], 1
        )
        places = []
        for layout, ports, length in self._sets:
            columns = [
                tf.reshape(_padded(inputs[port.name], count), [-1, math.prod(port.shape[1:])])
                for port in ports
            ]
            items = tf.concat(list(map(encode, layout.items.parts, columns)), -1)
            items = tf.reshape(
                tf.concat([tf.ones_like(items[:, :1]), items], -1), [-1, count, 1 + items.shape[1]]
            )
            present = tf.range(count) < tf.cast(inputs[length.name], tf.int32)[:, None]
            places.append(tf.where(present[..., None], items, 0.0))
            # If the set is empty, the mask forbids every item, and the exported policy returns action 0.
            if layout.part["path"] == self._spaces.actions.selects:
                mask = present if mask is None else present & (_padded(mask[:, :count], count) > 0)
        return [tf.reshape(tf.concat(places, -1), [-1, count * self._spaces.observations.slot_size])], mask

    def random_inputs(
        self, rows: int, normalizer: Any, values: Callable[..., np.ndarray], rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Returns random inputs for the sets, and a mask of allowed items if the action selects an item.

        `values(observations, moments, part)` must return a batch of random values for one field of an item.
        """
        inputs, allowed = {}, None
        for number, (layout, ports, length) in enumerate(self._sets):
            moments, count = normalizer and normalizer.items[number], _SLOTS + number
            for part, port in zip(layout.items.parts, ports, strict=True):
                slots = np.stack([values(layout.items, moments, part) for _ in range(count)], 1)
                inputs[port.name] = slots.reshape(rows, -1, *part["shape"]).astype(port.dtype)
            inputs[length.name] = rng.integers(count + 1, size=rows)
            if layout.part["path"] == self._spaces.actions.selects:
                lengths, slots = inputs[length.name][:, None], np.arange(_SLOTS + len(self._sets) - 1)
                # The mask that is given to the exported file allows some padding on purpose, to test that the
                # file never selects padding.
                own = (rng.random((rows, len(slots))) > 0.4 * self._spaces.masked) | (slots == lengths // 2)
                inputs["action_mask"], allowed = own, own & (slots < np.maximum(lengths, 1))
        return inputs, allowed

    def of_row(self, inputs: dict[str, np.ndarray], row: int) -> Iterator[tuple[list[Any], np.ndarray]]:
        """Yields `(path, values)` for each field of each set's items.

        The values come from one row of `inputs`, with the padding removed.
        """
        for layout, ports, length in self._sets:
            for part, port in zip(layout.items.parts, ports, strict=True):
                yield layout.part["path"] + part["path"], inputs[port.name][row, : inputs[length.name][row]]


def _padded(items: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Casts to float32, and pads the second axis with zeros to length `count`."""
    paddings = [[0, 0], [0, count - tf.shape(items)[1]], *[[0, 0]] * (items.shape.rank - 2)]
    return tf.pad(tf.cast(items, tf.float32), paddings)
