"""`load_preset`: which file to read, for training, resuming or evaluating."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.presets import is_level, layered, preset_name
from coachlite.config.sections import Command, TuningParameters
from coachlite.config.yaml_files import document_from
from coachlite.environments.levels import PETTINGZOO, names_game
from coachlite.environments.running_statistics import refuse_unsaved_statistics
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import stored_spaces
from coachlite.errors import PresetError
from coachlite.loading.auto.planning import asks_for_auto, is_auto_name, without_auto
from coachlite.loading.auto.rules import ON_POLICY
from coachlite.loading.reading import Source, find_run, overridden, read_source
from coachlite.loading.registries import class_named, same_type
from coachlite.loading.resolve import Resolver
from coachlite.loading.stored import (
    StartingPoint,
    check_changes,
    lift_default_share,
    over_stored,
)
from coachlite.migrations.presets import with_moved_classes
from coachlite.runs.checkpoints import NoCheckpointError
from coachlite.runs.folder import RunFolder, explaining_missing_files
from coachlite.system.watchdog import noticing_hangs


@noticing_hangs()
def load_preset(
    source: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    run_dir: str | Path | None = None,
    resume: bool = False,
    evaluate: bool = False,
    checkpoint: str | Path = "last",
    init_from: str | Path | None = None,
    _started_at: float | None = None,
) -> TuningParameters:
    """Reads and validates a preset: a file, a bundled name, a mapping, a run folder, or a level.

    `overrides` maps dotted keys to values, as `--set` does. With `evaluate` or `resume` and no
    `run_dir`, a preset stands for its newest run. Bad input raises `PresetError`.
    """
    run = RunFolder(Path(run_dir)) if run_dir else find_run(source) if evaluate or resume else None
    is_stored = run is not None and run.holds_run() and run.preset.exists()
    if run and not (evaluate or (resume and run.holds_run())):
        run.require_vacant()
    if source is None and not is_stored:
        raise PresetError(
            f"{run.path} holds no run, so a preset is needed." if run else "A preset is needed."
        )
    if run and is_stored and (evaluate or source is None):
        source = run.path

    base = read_source(source)
    if is_level(source) and "env.type" in (overrides or {}):  # another type would inherit no level
        overrides = {"env.level": base.value("env.level"), **(overrides or {})}
    if run and is_stored and evaluate and isinstance(base.data.get("compute"), dict):
        base.data["compute"].pop("device", None)  # a policy that was trained on a GPU plays anywhere
    if run and source == run.path:
        lift_default_share(base, document_from(overrides or {}, "--set"))
    document = overridden(base, overrides or {})
    command = Command(
        name=preset_name(source),
        started_at=_started_at,
        run_dir=run.path if run else None,
        resume=resume,
        evaluate=evaluate,
        checkpoint=str(checkpoint),
        init_from=_starting_point(init_from, run if resume else None),
    )
    if not (run and is_stored):
        _forget_findings_of_another_environment(base, document)
        parameters = Resolver(document, command).resolve()
        if (start := parameters.init_from) and parameters.env:
            refuse_unsaved_statistics(start, StartingPoint(start).wrappers, parameters.env)
        return parameters
    with explaining_missing_files(run.path):
        if evaluate:
            return Resolver(document, command).resolve(_stored_spaces(run, str(checkpoint)))
        return _resumed(run, document, command)


def _forget_findings_of_another_environment(base: Document, document: Document) -> None:
    """A run's preset records what was found of its own environment, and `--set` may have changed that."""
    keys = (
        "level",
        "kwargs",
        "evaluation_kwargs",
        "index_kwarg",
        "wrappers",
        "max_episode_steps",
        "frame_skip",
    )
    if all(repr(base.value(f"env.{key}")) == repr(document.value(f"env.{key}")) for key in keys):
        return
    # The other values are the cautious ones, or the user's own.
    stale = {
        "shared_state": document.value("env.shared_state") == "none",
        "episode_steps": document.value("env.episode_steps"),
    }
    for key, is_stale in stale.items():
        origin = Path(document.origin(("env", key)).source)
        if is_stale and origin.name == "preset.yaml" and RunFolder(origin.parent).holds_run():
            document.data["env"][key] = None


def _resumed(run: RunFolder, document: Document, command: Command) -> TuningParameters:
    if asks_for_auto(document) and _failed_before_first_step(run):
        return Resolver(document, command).resolve()
    stored_document = read_source(run.path)
    document = _going_on_from(stored_document, document)
    summary = run.read_summary()
    if summary and summary.stop_reason == "budget_seconds":
        document.data["schedule"]["stop_at_step"] = None  # that is for repeating the run
    if run.is_training():  # before the environment is made, since the trainer may hold its port
        raise PresetError(f"Another trainer is using {run.path}.")
    given = Resolver(document, command).resolve()
    if summary:
        summary.require_same_data(given.data)
    # Validated too, so that keys newer than the run have their defaults on both sides.
    stored_document.data.update(imports=[], callbacks=[])
    stored = Resolver(stored_document, command).resolve(given.spaces)
    check_changes(stored.preset, given.preset, document)
    return given


def _failed_before_first_step(run: RunFolder) -> bool:
    """Its plan was then made for a broken environment. Seeds must keep the plan that they share."""
    summary = run.read_summary()
    has_failed = (
        summary is not None and summary.status == "failed" and not (summary.failed_at or summary.steps)
    )
    return has_failed and not (run.checkpoints.newest_first() or RunFolder(run.path.parent).holds_seeds())


def _going_on_from(stored: Document, document: Document) -> Document:
    """`Auto` would plan otherwise each time, so all that it chose stands."""
    document.data = with_moved_classes(document.data)  # as in the stored preset, so that they compare equal
    if asks_for_auto(document):
        return layered(stored, without_auto(document), same_type)
    return over_stored(document, stored)


def is_auto(source: Source, overrides: Mapping[str, Any]) -> bool:
    return asks_for_auto(overridden(read_source(source), overrides))


def load_environment(
    source: Source, overrides: Mapping[str, Any], *, only_if: Callable[[Any], bool]
) -> TuningParameters:
    """Without the agent, and so without TensorFlow. It has spaces if `env` passes `only_if` and is sound."""
    document = overridden(read_source(source), overrides)
    document.data["callbacks"] = []  # their modules may import TensorFlow
    draft, spaces = Resolver(document, Command()).read_environment(only_if=only_if)
    return draft.replace(spaces=spaces)


def load_starter(agent: str, level: str | None) -> TuningParameters:
    """The defaults for a preset that is yet to be written, and whose dataset is yet to be named."""
    agent = ON_POLICY if is_auto_name(agent) else agent  # only its environment is used
    agent_class = class_named("agent", agent)
    own_type = {"type": PETTINGZOO.name} if level and names_game(level) else {}
    level = level or ("CartPole-v1" if "discrete" in agent_class.action_kinds else "Pendulum-v1")
    dataset = {"dataset": {"path": "log.csv"}} if agent_class.learns_offline else {}
    document = read_source({"env": own_type | {"level": level}, **dataset, "agent": {"type": agent}})
    return Resolver(document, Command(), reads_data=False).resolve()


def load_continuing(source: Source, overrides: Mapping[str, Any], stored: Path) -> TuningParameters:
    """A preset that goes on from a study's, and takes that one's values for what it leaves out."""
    document = _going_on_from(read_source(stored), overridden(read_source(source), overrides))
    return Resolver(document, Command(name=preset_name(source))).resolve()


def _stored_spaces(run: RunFolder, checkpoint: str) -> Spaces | None:
    """From the checkpoint, so that a policy opens where its simulator is not installed."""
    with contextlib.suppress(NoCheckpointError):
        return stored_spaces(run.checkpoints.load_policy(checkpoint)["spaces"])
    return None


def _starting_point(init_from: str | Path | None, resumed: RunFolder | None) -> Path | None:
    if resumed and resumed.checkpoints.newest_first():
        return None
    if resumed and (summary := resumed.read_summary()):  # it was killed before its first checkpoint
        init_from = summary.init_from
    if init_from is None:
        return None
    with contextlib.suppress(PresetError):  # neither a folder nor a preset
        if run := find_run(init_from):
            return run.path
    raise PresetError(f"--init-from: {init_from} has no run.")
