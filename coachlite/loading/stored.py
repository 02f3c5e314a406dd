"""Merges a stored run's settings into a preset that resumes the run or starts from its weights."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coachlite.config.document import Document, KeyPath, Problem, Sections, changes_type, dotted
from coachlite.config.objects import may_be_same
from coachlite.config.presets import layered
from coachlite.config.sections import EVALUATION_SHARE, Preset
from coachlite.config.settings import Schedule, Settings
from coachlite.config.teams import stored_for_team
from coachlite.config.yaml_files import read_document
from coachlite.loading.registries import same_type
from coachlite.migrations.presets import read_stored_preset
from coachlite.runs.folder import RunFolder
from coachlite.training.fine_tuning import OfflinePolicy

log = logging.getLogger(__name__)

# These keys may be changed when a run is resumed. If the new preset omits one, its stored value is kept.
_KEPT_UNLESS_GIVEN = (
    "schedule.total_steps",
    "schedule.budget_seconds",
    "schedule.evaluation_epsilon",
    "schedule.evaluation_envs",
    "schedule.evaluation_share",
    "schedule.evaluation_step_limit",
    "schedule.verdict",
    "env.check_spaces",
    "env.strict",
    "env.shared_state",
    "memory.check_rewards",
)
# All the keys that may be changed when a run is resumed. None of them changes the meaning of the saved state.
MAY_CHANGE = (
    *_KEPT_UNLESS_GIVEN,
    "imports",
    "callbacks",
    "expect",
    "search",
    "visualization",
    "compute",
    # The next three keys may change, since a checksum separately verifies that the data is the same.
    "dataset.path",
    "dataset.columns",
    "dataset.decimal",
    "env.num_workers",
    "env.resume",
    "env.max_restarts",
    "env.step_timeout",
    "env.info_keys",
    "env.kpis",
    "env.evaluation_kwargs",
    "schedule.evaluate_every",
    "schedule.evaluation_episodes",
    "schedule.checkpoint_every",
    "schedule.keep_checkpoints",
    "schedule.log_every",
    "schedule.stop_at_return",
    "schedule.max_seconds",
    "schedule.stop_at_step",
)


def _conflicts(stored: dict[str, Any], given: dict[str, Any]) -> Iterator[Problem]:
    for path, was, now in _differences(stored, given, ()):
        if path == ("schedule", "total_steps") and now < was:
            yield Problem(
                path, f"the run has {was:,}, and resuming can raise that but not lower it to {now:,}"
            )
        elif not any(dotted(path[:depth]) in MAY_CHANGE for depth in (1, 2)):
            yield Problem(
                path,
                f"the run has {was!r}, and resuming cannot change that to {now!r}. "
                "To go on from its weights with other settings, start a new run with --init-from.",
            )


def check_changes(stored: Preset, given: Preset, document: Document) -> None:
    """Raises if `given` changes a key that a resumed run must keep, and logs changes with side effects."""
    if problems := list(_conflicts(stored.to_data(), given.to_data())):
        raise document.error(problems)
    if given.compute != stored.compute:
        log.warning(
            "The run had compute: %s. With %s, sums may round differently.", stored.compute, given.compute
        )
    total = given.schedule.total_steps
    if total > stored.schedule.total_steps:
        stretched = [
            name
            for section in ("agent", "exploration", "memory")
            for name in _whole_run_schedules(section, getattr(given, section))
        ]
        effect = (
            "These schedules now stretch over all of them, so they step back towards their start: "
            f"{', '.join(stretched)}."
        )
        log.info(
            "Extending the run to %s steps. %s", f"{total:,}", effect if stretched else "No schedule changes."
        )


def _whole_run_schedules(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Schedule):
        if value.steps is None:
            yield name
    elif isinstance(value, Settings):
        for key, inner in value:
            yield from _whole_run_schedules(f"{name}.{key}", inner)


def _differences(stored: Any, given: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(stored, dict) and isinstance(given, dict):
        if len(path) == 1 and stored.get("type") != given.get("type"):
            yield (*path, "type"), stored.get("type"), given.get("type")
            return
        for key in stored | given:
            yield from _differences(stored.get(key), given.get(key), (*path, key))
    elif not may_be_same(stored, given):
        yield path, stored, given


def read_preset_file(path: Path, *, as_base: bool = False) -> Document:
    """Reads a preset file.

    If a run or a study wrote the file, it is migrated so that it behaves as in the release that wrote it.
    """
    folder = RunFolder(path.parent)
    is_stored = (path.name == "preset.yaml" and folder.holds_run()) or (
        path.name in ("base.yaml", "best.yaml") and folder.holds_study()
    )
    return read_stored_preset(path, as_base=as_base) if is_stored else read_document(path)


def read_as_base(path: Path) -> Document:
    """Reads the file that a preset `extends`."""
    return read_preset_file(path, as_base=True)


def lift_default_share(stored: Document, changes: Document) -> None:
    """Removes a stored run's default limit on evaluation (`evaluation_share`), if `changes` ask to evaluate.

    This matches a new run, which has no such limit if it sets `evaluate_every` or `stop_at_return`.
    """
    schedule, given = stored.data.get("schedule"), changes.data.get("schedule")
    if isinstance(schedule, dict) and isinstance(given, dict) and "evaluation_share" not in given:
        asks = any(given.get(key) is not None for key in ("evaluate_every", "stop_at_return"))
        if asks and schedule.get("evaluation_share") == EVALUATION_SHARE:
            schedule["evaluation_share"] = None


def over_stored(document: Document, stored: Document) -> Document:
    """Fills in missing keys from the run being resumed, so that a newer default cannot change that run."""
    given = {key: value for key, value in document.data.items() if value is not None}
    # Treat `self_play: true` as an empty section, so that merging keeps the stored `self_play` keys.
    if given.get("self_play") is True:
        given["self_play"] = {}
    # If a section's `type` has changed, skip the merge. The change is refused later, and the old type's keys
    # would cause other errors that hide that one.
    for name in ("agent", "env"):
        if changes_type(name, stored.data.get(name), given.get(name), same_type):
            return document

    lift_default_share(stored, document)

    def is_kept(*path: Any) -> bool:
        return dotted(path) not in MAY_CHANGE or dotted(path) in _KEPT_UNLESS_GIVEN

    kept = {
        name: {key: item for key, item in value.items() if is_kept(name, key)}
        if isinstance(value, dict)
        else value
        for name, value in stored.data.items()
        if is_kept(name) and (name in given or name not in ("env", "dataset"))
    }
    return layered(Document(kept, stored.origins), Document(given, document.origins), same_type)


class StartingPoint:
    """The settings of the `--init-from` run that a new run must share in order to use its weights."""

    def __init__(self, run_dir: Path, team: str | None = None) -> None:
        preset = RunFolder(run_dir).preset
        self._data = stored_for_team(read_stored_preset(preset).data, team) if preset.is_file() else {}
        self._run_dir = run_dir
        self.normalization = self._data.get("normalization")
        self.wrappers = self._section("env").get("wrappers")
        self.agent_type = self._section("agent").get("type")
        self.torso: Any = self._section("network").get("torso")

    def _section(self, name: str) -> dict[str, Any]:
        section = self._data.get(name)
        return section if isinstance(section, dict) else {}

    def offline_policy(self, agent_name: str) -> OfflinePolicy | None:
        """Returns the run's policy if it was learned offline and this agent can fine-tune it, else None."""
        if "normalize_observation" not in self._section("agent"):
            return None
        return OfflinePolicy.for_agent(agent_name, *RunFolder(self._run_dir).checkpoints.load_weights())

    def normalizes(self) -> dict[str, bool]:
        """Returns the run's `normalize_*` keys. They are in `env` or, for an offline agent, in `agent`."""
        sections = self._section("env"), self._section("agent")
        keys = [
            key for key in ("normalize_observation", "normalize_reward") if any(key in s for s in sections)
        ]
        return {key: any(section.get(key) for section in sections) for key in keys}

    def normalizes_in_env(self) -> dict[str, bool]:
        """Returns the `env.normalize_*` keys that the new run inherits.

        With `normalization: absolute`, an offline run's reward scaling is not inherited.
        """
        if self.normalization != "absolute":
            return self.normalizes()
        return self.normalizes() | {"normalize_reward": bool(self._section("env").get("normalize_reward"))}

    def defaults(self, agent_class: Any) -> Sections:
        network, agent = self._section("network"), self._section("agent")
        own = {key: agent[key] for key in agent_class.weights_depend_on if key in agent}
        if agent_class.learns_offline:
            own |= {
                key: on for key, on in self.normalizes().items() if key in agent_class.Settings.model_fields
            }
        shape = {key: network[key] for key in agent_class.NetworkSettings.model_fields if key in network}
        return {"agent": own, "network": shape}
