"""Whether several runs of a preset, such as seeds or a study's trials, can train on one machine at once."""

from collections.abc import Mapping
from typing import Any

from coachlite.config.sections import EnvSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import CopyId
from coachlite.environments.shared_state import can_be_tried, find_shared_state, finding
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError
from coachlite.loading.load import load_environment
from coachlite.loading.reading import Source


def require_independent_runs(source: Source, overrides: Mapping[str, Any], jobs: int) -> None:
    """Such runs have processes of their own, but their copies have the same indices and arguments."""
    if jobs < 2:
        return
    try:
        draft = load_environment(source, overrides, only_if=_needs_trial)
    except PresetError:  # the first run reports all of a preset's faults together
        return
    shared_state = draft.env and draft.env.shared_state
    if draft.spaces:
        shared_state = find_shared_state(EnvFactory.of(draft), [CopyId(0, RunPhase.TRAIN)] * 2)
    if shared_state == "machine":
        raise PresetError(
            f"{finding(shared_state)} So {jobs} runs cannot train at once. Use --jobs 1, or give each copy "
            "its own state, such as a folder from tempfile.mkdtemp()."
        )


def _needs_trial(env: EnvSettings) -> bool:
    """What a run has found holds for its own copies, which may differ in their arguments."""
    has_own_arguments = env.shared_state != "machine" and (env.index_kwarg or env.evaluation_kwargs)
    return bool(env.shared_state is None or has_own_arguments) and can_be_tried(env)
