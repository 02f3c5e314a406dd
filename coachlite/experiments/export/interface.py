"""Describes the inputs and outputs of an exported policy."""

import math
import re
from typing import Any, NamedTuple

from coachlite.config.env import CropSettings, EnvSettings, FilterSettings
from coachlite.config.withholding import shareable_wrappers
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.nesting import subscripts
from coachlite.environments.wrappers.filters import steps_before_the_network
from coachlite.experiments.export.sets import Part, SetInputs
from coachlite.policy.normalization import RunningMoments

_DTYPES = {"numbers": "float32", "choices": "int64", "image": "uint8"}


class Port(NamedTuple):
    """One input or output of the exported file."""

    name: str
    dtype: str
    # The shape without the batch axis. An axis of variable length appears as a name instead of a number.
    shape: list[Any]
    meaning: str


class Interface:
    def __init__(
        self,
        spaces: Spaces,
        settings: EnvSettings,
        disclose: Any,
        *,
        measurements: RunningMoments | None,
        memory_size: int,
    ) -> None:
        """`disclose` names the wrapper arguments whose values may appear in the exported file's metadata."""
        self.spaces = spaces
        self.filters: FilterSettings | None = None  # the filters that the exported graph applies itself
        self.parts: list[Part] = spaces.observations.parts
        if spaces.unfiltered and not any(_enlarges(settings.filters, part) for part in spaces.unfiltered):
            self.filters, self.parts = settings.filters, spaces.unfiltered
        outside = settings.model_copy(update={"filters": FilterSettings()}) if self.filters else settings
        wrappers = shareable_wrappers(settings.wrappers, disclose)
        self.applied_by_caller = steps_before_the_network(outside.model_copy(update={"wrappers": wrappers}))
        self.notes = _notes(settings, self.applied_by_caller)

        self.parts, self._names = [part for part in self.parts if part["kind"] != "set"], set[str]()
        self.observations = [self._observation_port(part["path"], part) for part in self.parts]
        self.set_inputs = SetInputs(spaces, self._observation_port)
        self.inputs = [*self.observations, *self.set_inputs.ports]
        actions = spaces.actions
        self.actions = [
            Port(self._name("action", path), leaf.description["dtype"], leaf.description["shape"], str(leaf))
            for path, leaf in actions.leaves
        ]
        self.outputs = list(self.actions)
        if spaces.masked and not spaces.mask_in_observation:
            self.inputs.append(
                Port("action_mask", "bool", [self.set_inputs.choices], "true for each allowed choice")
            )
        self.measurements = measurements  # the measurements' statistics, or None if the agent uses none
        if measurements:
            self.inputs.append(Port("measurements", "float32", [spaces.measurements_size], "unscaled"))

        # The `state` input holds the earlier frames of the frame stack, a flag that is 0 only at an episode's
        # first step, and the LSTM's memory.
        frames = self.filters.frame_stack if self.filters else 1
        stacked = sum(math.prod(part["shape"]) for part in spaces.observations.ordinary)
        self.stack_size = stacked // frames * (frames - 1) + 1 if frames > 1 else 0
        if size := self.stack_size + memory_size:
            meaning = "zeros as an episode begins, and then the last next_state"
            self.inputs.append(Port("state", "float32", [size], meaning))
            self.outputs.append(Port("next_state", "float32", [size], "the next step's state"))

    def _name(self, first: str, path: list[Any]) -> str:
        # Only lower-case letters, digits and underscores are kept, as TensorFlow would rename the rest.
        name = re.sub("[^a-z0-9]", "_", "_".join([first, *map(str, path)]).lower())
        while name in self._names or name == "action_mask":
            name += "_"
        self._names.add(name)
        return name

    def _observation_port(self, path: list[Any], part: Part) -> Port:
        meaning = f"the environment's observation{subscripts(path)}"
        return Port(self._name("observation", path), _DTYPES[part["kind"]], part["shape"], meaning)

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": [port._asdict() for port in self.inputs],
            "outputs": [port._asdict() for port in self.outputs],
            "applied_by_caller": self.applied_by_caller,
            "notes": self.notes,
        }


def is_filtered_image(part: Part) -> bool:
    shape = part["shape"]
    return part["kind"] == "image" and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4))


def _enlarges(filters: FilterSettings, part: Part) -> bool:
    """Returns whether the filters enlarge this image, which the exported graph cannot do as OpenCV does."""
    if not (filters.resize and is_filtered_image(part)):
        return False
    crop, (height, width, *_) = filters.crop or CropSettings(), part["shape"]
    return (
        filters.resize[0] > height - crop.top - crop.bottom
        or filters.resize[1] > width - crop.left - crop.right
    )


def _notes(settings: EnvSettings, applied_by_caller: list[str]) -> list[str]:
    notes = []
    if applied_by_caller:
        notes.append(
            "In training, steps that are not in this file stood between the environment and the policy. "
            f"The caller must apply them to observations and actions: {'; '.join(applied_by_caller)}."
        )
    if settings.frame_skip > 1:
        notes.append(f"In training, each action was held for {settings.frame_skip} frames.")
    if getattr(settings, "max_pool", False):
        notes.append("In training, each observation was the maximum of its step's last two screens.")
    if getattr(settings, "press_fire", False):
        notes.append("In training, FIRE was pressed for the policy as each life began, if the game has it.")
    return notes
