"""All that an agent knows of its environment."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError


class Situation(NamedTuple):
    """What an agent acts on. Each array has a row for each environment."""

    observation: np.ndarray
    action_mask: np.ndarray | None
    measurements: np.ndarray | None
    episode_start: np.ndarray

    def rows(self, which: np.ndarray) -> "Situation":
        return Situation._make(None if column is None else column[which] for column in self)

    def with_rows(self, which: np.ndarray, others: "Situation") -> "Situation":
        """A copy, since a rollout may hold these arrays."""
        columns: Any = [None if column is None else column.copy() for column in self]
        for column, rows in zip(columns, others, strict=True):
            if column is not None:
                column[which] = rows
        return Situation._make(columns)


def stack(rows: tuple[np.ndarray | None, ...]) -> Any:
    """A column of a `Situation` from its rows, or None for one that the environment lacks."""
    return None if rows[0] is None else np.array(rows)


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    actions: Any  # DiscreteActions or ContinuousActions
    masked: bool = False
    measurements_size: int = 0
    unfiltered: list[dict[str, Any]] | None = None  # the observation's parts before `env.filters` change them
    mask_in_observation: bool = False  # so that a policy needs no other input for it

    def get_state(self) -> dict[str, Any]:
        return {
            "observations": self.observations.parts,
            "actions": self.actions.description,
            "masked": self.masked,
            "measurements_size": self.measurements_size,
            "unfiltered": self.unfiltered,
            "mask_in_observation": self.mask_in_observation,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Spaces":
        observations, actions = Observations(state["observations"]), Actions.described(state["actions"])
        return cls(
            observations,
            actions,
            state["masked"],
            state["measurements_size"],
            state.get("unfiltered"),
            state.get("mask_in_observation", False),
        )

    def require_same(self, observations: Observations, actions: Actions, other: str) -> None:
        if observations.parts != self.observations.parts:
            raise PresetError(
                f"The spaces differ: this agent has {self.observations}, but {other} has {observations}."
            )
        if actions.description != self.actions.description:
            raise PresetError(
                f"The spaces differ: this agent's actions are {self.actions}, "
                f"but those of {other} are {actions}."
            )
