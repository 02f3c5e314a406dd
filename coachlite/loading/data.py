"""Reading a preset's dataset."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from coachlite.config import imports
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Document, Problem
from coachlite.datasets.dataset import Dataset, load_dataset, locate
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.loading.torso import with_frames
from coachlite.loading.validation import Validator


def read_data(validator: Validator, spaces: Spaces | None, *, loads: bool) -> dict[str, Any]:
    """The validated `dataset` section and, if it `loads`, the `data` and its `spaces`."""
    settings = validator.settings("dataset", DatasetSettings)
    if settings and loads:
        with validator.blaming("dataset", "path"):
            framed = partial(with_frames, validator.document, start=validator.start)
            settings, data = load_data(settings, validator.document, spaces, framed)
            return {"dataset": settings, "data": data, "spaces": data.spaces}
    return {"dataset": settings}


def load_data(
    settings: DatasetSettings, document: Document, spaces: Spaces | None, framed: Callable[[Spaces], Spaces]
) -> tuple[DatasetSettings, Dataset]:
    """Also returns the settings with an absolute path, so that the stored preset works from any folder."""
    folder = document.origin(("dataset", "path")).folder
    path = (folder / settings.path).absolute()
    readable = imports.located(path)  # on a cluster's node, this is the copy that was sent there
    if not readable.exists():
        path = readable = locate(settings.path, folder)
    dataset = load_dataset(settings.model_copy(update={"path": str(readable)}), spaces, adapt=framed)
    if not len(dataset.transition_rows(settings.held_out)[0]):
        raise PresetError(f"with held_out at {settings.held_out}, no transition is left to learn from")
    found: dict[str, Any] = {"path": str(path.resolve())}
    if dataset.observation_columns:  # recorded, so that `estimate` reads another log in the same order
        found["columns"] = settings.columns.model_copy(update={"observation": dataset.observation_columns})
    return settings.model_copy(update=found), dataset


def capacity_problems(
    settings: DatasetSettings | None, data: Dataset | None, memory: Any
) -> Iterator[Problem]:
    """Whether the replay that the dataset is to fill can hold it."""
    if settings and data and memory:
        needed = len(data.transition_rows(settings.held_out)[0])
        if needed > memory.capacity:
            message = f"the dataset's {needed:,} transitions do not fit into {memory.capacity:,}"
            yield Problem.at("memory.capacity", message)
