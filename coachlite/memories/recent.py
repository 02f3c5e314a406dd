"""The transitions of the collection period under way."""

from typing import Any

import numpy as np

from coachlite.memories.minibatches import Columns


class RecentSteps:
    def __init__(self) -> None:
        self._steps: list[dict[str, Any]] = []

    def add(self, transitions: dict[str, Any]) -> None:
        self._steps.append(transitions)

    def take(self) -> Columns:
        """Empties this into columns of [time, environment, ...], or into none if it is empty."""
        columns, self._steps = self.get_state(), []
        return columns

    def get_state(self) -> Columns:
        examples: dict[str, Any] = {}
        for step in self._steps:
            examples |= step
        columns = {}
        for name, example in examples.items():
            # `action_info` may hold a key at some steps only.
            column = np.array(
                [step[name] if name in step else np.zeros_like(example) for step in self._steps]
            )
            columns[name] = column.astype(np.float32) if column.dtype == np.float64 else column
        return columns

    def set_state(self, state: Columns) -> None:
        self._steps = [dict(zip(state, rows, strict=True)) for rows in zip(*state.values(), strict=True)]
