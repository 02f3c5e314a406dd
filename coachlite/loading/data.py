"""Reading a preset's dataset, and whether the rest of the preset makes sense with it."""

from collections.abc import Callable, Iterator
from typing import Any

from coachlite.config import imports
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Document, Problem
from coachlite.config.sections import TuningParameters
from coachlite.datasets.dataset import Dataset
from coachlite.datasets.load import load_dataset, locate
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.loading.registries import usable_classes


def read_data(
    settings: DatasetSettings, document: Document, spaces: Spaces | None, framed: Callable[[Spaces], Spaces]
) -> tuple[DatasetSettings, Dataset]:
    """The settings with an absolute path, so that the stored preset works from anywhere, and the data."""
    folder = document.origin(("dataset", "path")).folder
    path = (folder / settings.path).absolute()
    readable = imports.located(path)  # on another machine, the copy that was sent
    if not readable.exists():
        path = readable = locate(settings.path, folder)
    dataset = load_dataset(settings.model_copy(update={"path": str(readable)}), spaces, adapt=framed)
    if not len(dataset.transition_rows(settings.held_out)[0]):
        raise PresetError(f"with held_out at {settings.held_out}, no transition is left to learn from")
    found: dict[str, Any] = {"path": str(path.resolve())}
    if dataset.observation_columns:  # stored, so that `estimate` reads another log's columns in this order
        found["columns"] = settings.columns.model_copy(update={"observation": dataset.observation_columns})
    return settings.model_copy(update=found), dataset


def source_misfits(name: str, agent_class: Any, preset: dict[str, Any]) -> Iterator[Problem]:
    """Sections that the agent lacks, or has no use for."""
    has_dataset = preset.get("dataset") is not None
    if agent_class.learns_offline:
        if not has_dataset:
            yield Problem.at("dataset.path", f"{name} learns from recorded episodes, so this is required")
        for section in ("exploration", "memory"):
            if preset.get(section):
                yield Problem.at(
                    section, f"{name} learns from the dataset alone; remove this, or set it to null"
                )
    elif has_dataset and not issubclass(agent_class.Settings, ReplayAgentSettings):
        yield Problem.at("dataset", f"{name} keeps no replay that a dataset could fill. {_offline_agents()}")
    elif has_dataset and preset.get("env") is None:
        yield Problem.at("env", f"{name} learns by acting, so this is required. {_offline_agents()}")


def _offline_agents() -> str:
    names = [name for name, cls in usable_classes("agent").items() if cls.learns_offline]
    return f"Agents that learn from a dataset alone: {', '.join(names)}."


def data_misfits(agent_class: Any, parameters: TuningParameters) -> Iterator[Problem]:
    schedule = parameters.schedule
    if agent_class.learns_offline:
        if schedule.heatup_steps:
            yield Problem.at(
                "schedule.heatup_steps", f"{parameters.agent.type} never acts, so this must be 0"
            )
        if parameters.env is None and schedule.stop_at_return is not None:
            yield Problem.at("schedule.stop_at_return", "there is no env, and so no return to stop at")
    elif parameters.dataset and parameters.data:
        needed = len(parameters.data.transition_rows(parameters.dataset.held_out)[0])
        if needed > parameters.memory.capacity:
            yield Problem.at(
                "memory.capacity",
                f"the dataset's {needed:,} transitions do not fit into {parameters.memory.capacity:,}",
            )
