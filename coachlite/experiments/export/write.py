"""Exports a run's policy. The file is written to a temporary folder, checked, and then moved into place."""

import os
import tempfile
from pathlib import Path
from typing import Any

import coachlite
from coachlite.agents.registry import create_agent
from coachlite.errors import PresetError
from coachlite.experiments.export.formats import FORMATS, Format
from coachlite.loading.acting import load_for_acting
from coachlite.loading.reading import run_to_evaluate
from coachlite.policy.teams import acting_for, chosen_team, team_agent
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.files import UNFINISHED, rename, writing_to


def export_run(
    run: str, path: Path, format_name: str, checkpoint: str = "last", team: str | None = None
) -> dict[str, Any]:
    """Exports a run's policy to `path`. Returns the file's metadata, with the result of the check."""
    file_format = FORMATS[format_name]()
    run_dir = run_to_evaluate(run, checkpoint, wait=False)
    path = Path(os.path.realpath(path))
    with writing_to(path):
        _require_replaceable(path, file_format)
    team, seat = chosen_team(Checkpoints(run_dir).load_policy(checkpoint), team, "--team")
    parameters = load_for_acting(run_dir, checkpoint, may_run_copies=True)
    on_cpu = parameters.compute.model_copy(update={"device": "cpu"})
    agent = create_agent(None, parameters.replace(compute=on_cpu, configures_tensorflow=True))
    with writing_to(path):
        written = write(team_agent(agent, team), path, file_format, seat)
    return {"run_dir": str(run_dir), "path": str(path), "format": format_name} | written


def write(agent: Any, path: Path, file_format: Format, seat: str = "") -> dict[str, Any]:
    """Exports the agent's policy to `path`, checks the file, and returns the file's metadata.

    In a game of several players, `seat` names the player whose policy is exported.
    """
    # These modules import TensorFlow, so they are imported only after TensorFlow has been configured.
    from coachlite.experiments.export.check import check
    from coachlite.experiments.export.graph import PolicyGraph
    from coachlite.networks.backend import padding_single_rows

    with padding_single_rows(file_format.runs_in_tensorflow):
        graph = PolicyGraph(agent, acting_for(agent.current_policy(), seat))
    graph.interface.notes += [
        f"{method} is not in this file. It changed no action in the check, but may on other observations."
        for method in agent.own_hooks().values()
    ]
    metadata = {
        "coachlite": coachlite.__version__,
        "agent": agent.settings.type,
        "step": agent.step,
        **graph.interface.to_json(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(UNFINISHED, ".export-", path.parent) as folder,
        tempfile.TemporaryDirectory() as scratch,
    ):
        # TensorFlow treats brackets in a path as a glob pattern, so it is given a symlink with a plain name.
        (link := Path(scratch, "link")).symlink_to(Path(folder).absolute())
        file_format.write(graph, metadata, link / "draft")
        agreement = check(agent, seat, graph.interface, file_format.load(link / "draft"))
        _require_replaceable(path, file_format)
        _put_in_place(Path(folder, "draft"), path)
    return metadata | {"check": agreement._asdict()}


def _require_replaceable(path: Path, file_format: Format) -> None:
    if path.exists() and not file_format.may_replace(path):
        raise PresetError(
            f"{path} holds something other than an earlier export to {file_format.title}, so it is left "
            "as it is. Give another path, or remove it."
        )


def _put_in_place(draft: Path, path: Path) -> None:
    earlier = draft.with_name("earlier")
    try:
        if path.is_dir():  # a rename cannot replace a folder, so move the old folder aside first
            path.rename(earlier)
        rename(draft, path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
