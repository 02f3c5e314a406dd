"""`load_preset` and its variants, which choose the file to read for training, resuming or evaluating."""

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.env import EnvSettings
from coachlite.config.presets import is_level, layered, preset_name
from coachlite.config.sections import SECTIONS, Command, ScheduleSettings, TuningParameters
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import require_single_agent, stored_spaces
from coachlite.environments.strictness import refuse_unsaved_statistics
from coachlite.errors import PresetError
from coachlite.loading import teams
from coachlite.loading.auto.planning import without_auto
from coachlite.loading.policies import open_run
from coachlite.loading.reading import Source, find_run, on_any_device, overridden, read_source
from coachlite.loading.registries import asks_for_auto, same_type
from coachlite.loading.resolve import read_environment, resolve
from coachlite.loading.stored import StartingPoint, check_changes, lift_default_share, over_stored
from coachlite.loading.validation import Validator
from coachlite.migrations.presets import with_moved_classes
from coachlite.runs.checkpoints import NoCheckpointError
from coachlite.runs.folder import RunFolder, explaining_missing_files
from coachlite.system.watchdog import noticing_hangs

# The keys of `env` that decide how the environment behaves.
_DEFINING_KEYS = (
    "level",
    "kwargs",
    "evaluation_kwargs",
    "index_kwarg",
    "wrappers",
    "max_episode_steps",
    "frame_skip",
)


# Overriding one of these keys may change the policy, so evaluation must then build and validate the agent.
_KEYS_FOR_THE_AGENT = (
    "agent",
    "network",
    "exploration",
    "memory",
    "dataset",
    "normalization",
    "search",
    "env.normalize_observation",
)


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
    `run_dir`, the preset's newest run is used. Bad input raises `PresetError`.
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

    base = on_any_device(read_source(source)) if is_stored and evaluate else read_source(source)
    # Overriding `env.type` discards the other keys in `env`, so add `env.level` to the overrides to keep it.
    if is_level(source) and "env.type" in (overrides or {}):
        overrides = {"env.level": base.value("env.level"), **(overrides or {})}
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
        open_run=open_run,
    )
    if not (run and is_stored):
        _drop_stale_measurements(base, document)
        parameters = resolve(document, command)
        if (start := parameters.init_from) and parameters.env:
            refuse_unsaved_statistics(start, StartingPoint(start).wrappers, parameters.env)
        return parameters
    with explaining_missing_files(run.path):
        if evaluate:
            return resolve(document, command, _stored_spaces(run, str(checkpoint)))
        return _resumed(run, document, command)


def _drop_stale_measurements(base: Document, document: Document) -> None:
    """Drops what an earlier run measured about its environment, if `--set` changes that environment."""
    if all(repr(base.value(f"env.{key}")) == repr(document.value(f"env.{key}")) for key in _DEFINING_KEYS):
        return
    # Of the values of `shared_state`, only "none" is dropped, since the others are safe for any environment.
    # `episode_steps` is dropped unless it is 0, which the user may have chosen.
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
        return resolve(document, command)
    stored_document = read_source(run.path)
    document = _continued_from(stored_document, document)
    summary = run.read_summary()
    if summary and summary.stop_reason == "budget_seconds":
        # `stop_at_step` records where the time budget ended the run, so that the run can be reproduced. Clear
        # it, or the resumed run would stop at once.
        document.data["schedule"]["stop_at_step"] = None
    # Check this before making the environment, which may need a port that the other trainer holds.
    if run.is_training():
        raise PresetError(f"Another trainer is using {run.path}.")
    given = resolve(document, command)
    if summary:
        summary.require_same_data(given.data)
    # Resolve the stored preset too. Keys that were added in a later release then get their defaults in both
    # presets, and do not look like changes.
    stored_document.data.update(imports=[], callbacks=[])
    stored = resolve(stored_document, command, given.spaces)
    check_changes(stored.preset, given.preset, document)
    return given


def _failed_before_first_step(run: RunFolder) -> bool:
    """Returns whether the run failed before its first step, in which case Auto must plan again.

    Always False for a run that belongs to a folder of seeds, since all of those runs must use the same plan.
    """
    summary = run.read_summary()
    has_failed = (
        summary is not None and summary.status == "failed" and not (summary.failed_at or summary.steps)
    )
    return has_failed and not (run.checkpoints.newest_first() or RunFolder(run.path.parent).holds_seeds())


def _continued_from(stored: Document, document: Document) -> Document:
    """Merges the document over the stored preset.

    The settings that Auto chose are kept, because Auto depends on timing and might now choose others.
    """
    # Update the names of classes that have moved, as in the stored preset, so that the two can be compared.
    document.data = with_moved_classes(document.data)
    if asks_for_auto(document):
        return layered(stored, without_auto(document), same_type)
    return over_stored(document, stored)


def load_continuing(source: Source, overrides: Mapping[str, Any], stored: Path) -> TuningParameters:
    """Loads a preset that continues a study. Keys that it leaves out take the study's stored values."""
    document = _continued_from(read_source(stored), overridden(read_source(source), overrides))
    return resolve(document, Command(name=preset_name(source), open_run=open_run))


def _stored_spaces(run: RunFolder, checkpoint: str) -> Spaces | None:
    """Reads the spaces from the checkpoint, so that a policy opens even without its simulator installed."""
    with contextlib.suppress(NoCheckpointError):
        return stored_spaces(run.checkpoints.load_policy(checkpoint)["spaces"])
    return None


def _starting_point(init_from: str | Path | None, resumed: RunFolder | None) -> Path | None:
    if resumed and resumed.checkpoints.newest_first():
        return None
    if resumed and (summary := resumed.read_summary()):  # the run was killed before its first checkpoint
        init_from = summary.init_from
    if init_from is None:
        return None
    with contextlib.suppress(PresetError):  # raised if `init_from` is neither a folder nor a preset
        if run := find_run(init_from):
            return run.path
    raise PresetError(f"--init-from: {init_from} has no run.")


def asks_for_keyboard(source: Source, overrides: Mapping[str, Any]) -> bool:
    """Returns whether `env.human_control` is on. A faulty preset is left for `load_preset` to report."""
    try:
        env = overridden(read_source(source), overrides).data.get("env") if source else None
    except PresetError:
        return False
    given = env.get("human_control") if isinstance(env, dict) else None
    settings = validate(EnvSettings, {"human_control": given}, (), [])
    return settings is not None and settings.human_control


def load_for_playing(source: Source, overrides: Mapping[str, Any]) -> TuningParameters:
    """Loads a preset for a person to play at the keyboard. Only its `env` and top-level keys are used."""
    document = overridden(read_source(source), overrides)
    document.data = {
        key: value for key, value in document.data.items() if key == "env" or key not in SECTIONS
    }
    document.data |= {"schedule": {"evaluate_every": 0}, "visualization": {"render": True}}
    validator = Validator(document, Command(evaluate=True))
    parameters = read_environment(validator)
    validator.raise_problems()
    require_single_agent(parameters.spaces, "`play` is for a single agent, and this environment has several.")
    return parameters


def load_for_evaluating(run_dir: Path, overrides: Mapping[str, Any], checkpoint: str) -> TuningParameters:
    """Loads a run's preset for evaluation.

    If the checkpoint describes its own layers, no agent is needed, so the agent's sections are skipped.
    """
    run = RunFolder(run_dir)
    state = run.checkpoints.load_policy(checkpoint)
    if state["description"] and run.preset.is_file():
        stored = on_any_device(read_source(run_dir))
        as_trained = copy.deepcopy(_values_for_the_agent(stored))
        document = overridden(stored, overrides)
        if _values_for_the_agent(document) == as_trained:
            command = Command(
                name=run_dir.resolve().name,
                run_dir=run_dir,
                evaluate=True,
                checkpoint=checkpoint,
                open_run=open_run,
            )
            with explaining_missing_files(run_dir):
                return _without_agent(Validator(document, command), stored_spaces(state["spaces"]))
    return load_preset(None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)


def _values_for_the_agent(document: Document) -> list[Any]:
    wants_gpu = str(document.value("compute.device")).lower() == "gpu"
    return [*map(document.value, _KEYS_FOR_THE_AGENT), wants_gpu]


def _without_agent(validator: Validator, spaces: Any) -> TuningParameters:
    draft = teams.assign_teams(validator, read_environment(validator, spaces))
    schedule = validator.settings("schedule", ScheduleSettings)
    validator.raise_problems()
    assert schedule
    return draft.replace(schedule=schedule.completed(draft.env.num_envs if draft.env else 1))
