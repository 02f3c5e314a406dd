"""`Spaces` describes an environment to an agent, and `PolicyInput` holds what the agent sees at a step."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import MAX_ITEMS, equally_wide, selected_path, widened
from coachlite.errors import PresetError


class PolicyInput(NamedTuple):
    """The inputs from which a policy chooses actions. Each array has a row for each environment."""

    observation: np.ndarray
    action_mask: np.ndarray | None
    measurements: np.ndarray | None
    episode_start: np.ndarray

    def rows(self, which: np.ndarray) -> "PolicyInput":
        return PolicyInput._make(None if column is None else column[which] for column in self)

    def with_rows(self, which: np.ndarray, others: "PolicyInput") -> "PolicyInput":
        """Returns a copy in which `others` replace the rows `which`.

        The arrays are not changed in place, because a rollout may still refer to them.
        """
        columns: Any = [None if column is None else column.copy() for column in self]
        for position, (column, rows) in enumerate(zip(columns, others, strict=True)):
            if column is not None and rows is not None:
                if column.shape[1:] != rows.shape[1:]:
                    columns[position], rows = equally_wide([column, rows])
                columns[position][which] = rows
        return PolicyInput._make(columns)


def stack(rows: Any) -> Any:
    """Stacks rows into one field of a `PolicyInput`. Returns None if the rows are None."""
    try:
        return None if rows[0] is None else np.array(rows)
    except ValueError:
        return np.array(equally_wide(rows))


def concatenate(pieces: Sequence[Any]) -> Any:
    """Joins batches into one field of a `PolicyInput`. Returns None if the batches are None."""
    if pieces[0] is None:
        return None
    return np.concatenate(equally_wide(pieces) if pieces[0].ndim > 1 else pieces)


@dataclass(frozen=True)
class Spaces:
    kind: ClassVar[str] = "a single agent"
    observations: Observations
    actions: Any  # DiscreteActions, ContinuousActions or HybridActions
    masked: bool = False  # whether the environment gives masks; see also `has_mask`
    measurements_size: int = 0
    unfiltered: list[dict[str, Any]] | None = None  # the observation's parts before `env.filters` change them
    mask_in_observation: bool = False  # if true, a policy needs no separate input for the mask

    @property
    def has_mask(self) -> bool:
        """Whether a `PolicyInput` has action masks.

        It does if the environment gives masks, or if the action selects an item of a set, since a mask must
        then rule out the set's padding.
        """
        return self.masked or self.actions.selects is not None

    def get_state(self) -> dict[str, Any]:
        return {
            "observations": self.observations.parts,
            "actions": self.actions.description,
            "masked": self.masked,
            "measurements_size": self.measurements_size,
            "unfiltered": self.unfiltered,
            "mask_in_observation": self.mask_in_observation,
            **({"max_items": self.observations.max_items} if self.observations.sets else {}),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Spaces":
        max_items = state.get("max_items", MAX_ITEMS)
        observations = Observations(state["observations"], max_items=max_items)
        actions = Actions.described(state["actions"], max_items)
        names = "masked", "measurements_size", "unfiltered", "mask_in_observation"
        return cls(observations, actions, **{name: state[name] for name in names})

    def with_max_items(self, max_items: int) -> "Spaces":
        observations = self.observations.replace(max_items=max_items)
        actions = Actions.described(self.actions.description, max_items)
        return dataclasses.replace(self, observations=observations, actions=actions)

    def growing(self) -> "Spaces":
        """Returns spaces in which a set may exceed `env.max_items`, for playing without learning."""
        if not self.observations.sets:
            return self
        return dataclasses.replace(self, observations=self.observations.replace(grows=True))

    def trimmed(self, inputs: PolicyInput) -> PolicyInput:
        """Pads the sets only to the size of the largest set in the batch, which saves the network work."""
        if not self.observations.sets:
            return inputs
        observation, mask = inputs.observation, inputs.action_mask
        slots = max(self.observations.most_items(observation), 1)
        if self.actions.selects is not None and mask is not None:
            mask = widened(mask[:, :slots], slots)
        return PolicyInput(observation[:, : self.observations.width(slots)], mask, *inputs[2:])

    def mask_width(self, slots: int) -> int:
        """Returns the length of the action mask when the observation's sets are padded to `slots` items."""
        return self.actions.size if self.actions.selects is None else slots

    def hidden_passes(self, items: int) -> int:
        """Returns how often the hidden layers run per observation: once, or once per selectable item."""
        return 1 if self.actions.selects is None else items

    def decode_mask(self, encoded: np.ndarray, mask: np.ndarray | None) -> Any:
        """Returns one observation's action mask in the environment's form, or None for continuous actions."""
        if not (actions := self.actions).discrete:
            return None
        if mask is not None and actions.selects is not None:
            mask = mask[: self.observations.present(encoded, actions.selects).sum()]
        return actions.decode_mask(np.ones(actions.size, bool) if mask is None else mask)

    @property
    def fixed_parts(self) -> list[dict[str, Any]]:
        """The parts that every observation has. For a single agent, that is all of the parts."""
        return self.observations.parts

    def note(self, encoded: np.ndarray) -> int:
        """Extracts from one observation what `summary` needs: the size of its largest set."""
        return self.observations.most_items(encoded)

    def summary(self, notes: Sequence[int], ends: Sequence[bool]) -> dict[str, Any]:
        """Summarises the results of `note` over some steps. `ends` marks each episode's last step."""
        return {"most_items": max(1, *notes)}

    def require_same(self, other: Any, name: str) -> None:
        """Raises `PresetError` unless `other`, called `name`, has the same observations and actions."""
        require_same_kind(self, other, name)
        if other.observations.parts != self.observations.parts:
            raise PresetError(
                f"The spaces differ: this agent has {self.observations}, but {name} has {other.observations}."
            )
        if other.actions.description != self.actions.description:
            raise PresetError(
                f"The spaces differ: this agent's actions are {self.actions}, "
                f"but those of {name} are {other.actions}."
            )


def require_same_kind(own: Any, other: Any, name: str) -> None:
    """Raises `PresetError` if one argument is a `Spaces` and the other is a `Game`."""
    if own.kind != other.kind:
        raise PresetError(f"The spaces differ: this run has {own.kind}, but {name} has {other.kind}.")


def encodings_of(observation_space: Any, action_space: Any, settings: Any) -> tuple[Observations, Actions]:
    """Builds the observation and action encoders from Gymnasium spaces and the preset's `env` section."""
    observations = Observations.of(observation_space, max_items=settings.max_items)
    if settings.action_selects is None:
        return observations, Actions.of(action_space)
    # Drop the mask from the observation. As an input, it would make the network depend on the order and
    # the number of the items.
    observations = observations.replace(parts=[part for part in observations.parts if not holds_mask(part)])
    path = selected_path(observations, settings.action_selects)
    return observations, Actions.of(action_space, selects=path, max_items=settings.max_items)
