"""`Log` holds recorded episodes before they are encoded. This module also infers and checks their spaces."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from coachlite.config.dataset import DatasetSettings
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns

# Integer actions with more values than this may be a quantity, such as a motor's speed, so the user must say
# whether they are discrete.
MAX_GUESSED_CHOICES = 32
MAX_CHOICES = 10_000


@dataclass(frozen=True)
class Log:
    """Raw recorded data, with a row for each observation, in order of episode.

    `fields` holds `observation` and `action`, as [row, component], and `reward` and `terminated`. It may also
    hold `action_probability`, `action_mask` and `measurements`. An episode's last row may hold only the final
    observation, and then `is_step` is false for that row.
    """

    name: str
    fields: Columns
    episode_start: np.ndarray
    is_step: np.ndarray
    # Given a row, a field and a component, says where that value is in the file, for error messages.
    place: Callable[[int, str, int], str]
    # `observations` and `actions` are None unless the file declares its spaces.
    observations: Observations | None = None
    actions: Actions | None = None
    layout: str = ""  # a message that tells the user which columns were read as which field
    added_rows: int = 0  # the number of final observations that were taken from `next_obs` columns
    # The names of the observation's CSV columns. Empty if they are numbered, or listed in `dataset.columns`.
    observation_columns: tuple[str, ...] = ()

    def require(self, field: str, valid: np.ndarray, expected: Callable[[int], str]) -> None:
        """Raises for the field's first value that is not `valid`.

        `expected(component)` returns the words for a valid value in the error message, such as "a number".
        """
        valid = valid.reshape(len(valid), -1)
        if field in ("action", "reward", "action_probability"):
            valid = valid | ~self.is_step[:, None]
        if not valid.all():
            row, component = divmod(int(valid.argmin()), valid.shape[1])
            value = np.ravel(self.fields[field][row])[component]
            raise PresetError(
                f"{self.place(row, field, component)}: expected {expected(component)}, not {value:g}."
            )

    def require_whole(self, field: str, low: np.ndarray, high: np.ndarray, checked: Any = True) -> None:
        """Raises unless the components that `checked` marks are whole numbers from `low` to `high`."""
        values = self.fields[field]
        valid = ((values >= low) & (values <= high) & (values == np.rint(values))) | np.logical_not(checked)
        self.require(field, valid, lambda index: f"a whole number from {low[index]:g} to {high[index]:g}")

    def encoded_parts(self, observations: Observations) -> np.ndarray:
        """Checks and encodes the field `observation`, which must not include any set."""
        count = observations.value_count
        values = self.of_width("observation", count)
        low, high, checked = np.zeros(count), np.full(count, 255), np.zeros(count, bool)
        for part, span in observations.value_spans:
            checked[span] = part["kind"] == "choices" or (part["kind"] == "image" and not self.observations)
            if part["kind"] == "choices":
                low[span], high[span] = part["starts"], np.add(part["starts"], part["sizes"]) - 1
        if checked.any():
            self.require_whole("observation", low, high, checked)
        return observations.encode_values(values)

    def of_width(self, field: str, width: int) -> np.ndarray:
        """Returns the field's values, or raises unless each row has `width` of them."""
        if (found := self.fields[field].shape[1] if field in self.fields else 0) != width:
            raise PresetError(
                f"{self.name} does not fit the spaces: it has {found} values for a step's {field}, "
                f"where {width} are needed."
            )
        return self.fields[field]

    def with_components(self, field: str, components: Any) -> "Log":
        """Returns a log in which `field` holds a copy of only these components."""
        return dataclasses.replace(
            self,
            fields=self.fields | {field: self.fields[field][:, components]},
            place=lambda row, name, index: self.place(row, name, components[index]),
        )

    def checksum(self) -> str:
        """Hashes the parsed values and not the text, so that re-saving the file keeps the checksum."""
        digest = hashlib.sha256()
        for name, values in sorted(
            (self.fields | {"start": self.episode_start, "step": self.is_step}).items()
        ):
            digest.update(f"{name}{values.shape}".encode())
            # Adding zero makes -0.0 into 0.0.
            digest.update(np.ascontiguousarray(values + 0 if values.dtype.kind == "f" else values).data)
        return digest.hexdigest()


def value_names(path: list[Any], shape: Sequence[int]) -> list[str]:
    """Returns a name for each value in one part of a space, such as `speed 0` and `speed 1`.

    If `path` is empty, the names are empty strings.
    """
    name, size = " ".join(" ".join(map(str, path)).split()), math.prod(shape)
    return [name] * size if size == 1 or not name else [f"{name} {index}" for index in range(size)]


def action_names(actions: Actions) -> list[str]:
    return [name for path, leaf in actions.leaves for name in value_names(path, np.shape(leaf.low))]


def observation_names(observations: Observations) -> list[str]:
    return [name for part in observations.ordinary for name in value_names(part["path"], part["shape"])]


def spaces_of(log: Log, settings: DatasetSettings) -> Spaces:
    """Infers the spaces from a log, for a run that has no environment."""
    fields = log.fields
    observations = log.observations or Observations.of(Box(-np.inf, np.inf, fields["observation"].shape[1:]))
    actions = _actions(log, settings)
    measurements = fields["measurements"].shape[1] if "measurements" in fields else 0
    spaces = Spaces(observations, actions, "action_mask" in fields and bool(actions.discrete), measurements)
    has_observed_masks = actions.discrete and any(map(holds_mask, observations.ordinary))
    if has_observed_masks and not spaces.has_mask and settings.strict and settings.check_masks:
        return dataclasses.replace(spaces, masked=True, mask_in_observation=not actions.has_parts)
    return spaces


def _actions(log: Log, settings: DatasetSettings) -> Actions:
    declared = log.actions and log.actions.kind.removeprefix("multi-")
    if log.actions and settings.action_low is None and settings.actions in (None, declared):
        return log.actions
    if log.actions and not log.actions.is_one_array:
        raise PresetError(
            f"{log.name} declares its actions, {log.actions}. Leave out dataset.actions, action_low and "
            "action_high."
        )
    taken = log.fields["action"][log.is_step]
    low, high = _bounds(taken, settings)
    choices = high.astype(np.float64) - low + 1
    is_whole = all(np.array_equal(values, np.rint(values)) for values in (taken, low, high))
    kind = settings.actions or declared
    if kind is None and is_whole and choices.max() > MAX_GUESSED_CHOICES:
        raise PresetError(
            f"The actions of {log.name} are whole numbers from {low.min():g} to {high.max():g}, which may be "
            "choices or a quantity. Set dataset.actions to discrete or continuous."
        )
    if kind == "continuous" or (kind is None and not is_whole):
        return Actions.of(Box(low, high))
    if choices.sum() > MAX_CHOICES:
        raise PresetError(
            f"The actions of {log.name} go from {low.min():g} to {high.max():g}, "
            f"which is over {MAX_CHOICES:,} "
            "choices. Number them from 0, or set dataset.actions to continuous."
        )
    starts = np.floor(low).astype(int)
    sizes = np.ceil(high).astype(int) - starts + 1
    return Actions.of(
        Discrete(sizes[0], start=starts[0]) if len(sizes) == 1 else MultiDiscrete(sizes, start=starts)
    )


def _bounds(taken: np.ndarray, settings: DatasetSettings) -> tuple[np.ndarray, np.ndarray]:
    if settings.action_low is None or settings.action_high is None:
        return taken.min(0), taken.max(0)
    size = taken.shape[1]
    if {len(settings.action_low), len(settings.action_high)} - {1, size}:
        raise PresetError(
            f"dataset.action_low and action_high must each be one number, "
            f"or one for each of the action's {size} dimensions."
        )
    low, high = (np.full(size, bound, np.float32) for bound in (settings.action_low, settings.action_high))
    if (low > high).any():
        raise PresetError("dataset.action_low must not be above action_high.")
    return low, high


def require_fit(log: Log, spaces: Spaces, *, bounded: bool) -> None:
    """Raises if the log declares spaces other than `spaces`, since its values would then be misread."""
    if log.observations and log.observations.parts != spaces.observations.parts:
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {log.observations}, not {spaces.observations}."
        )
    theirs, ours = log.actions, spaces.actions
    if theirs and not theirs.means_same_as(ours, bounded=bounded):
        raise PresetError(f"{log.name} does not fit the spaces: its actions are {theirs}, not {ours}.")
