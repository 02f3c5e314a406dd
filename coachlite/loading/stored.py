"""What a preset takes from a stored run, so that a changed default never changes that run."""

from pathlib import Path
from typing import Any

from coachlite.config.document import Document, dotted
from coachlite.config.presets import layered
from coachlite.config.sections import EVALUATION_SHARE
from coachlite.config.teams import TEAM_ENV_KEYS
from coachlite.config.yaml_files import read_document
from coachlite.loading.registries import same_type
from coachlite.loading.resuming import MAY_CHANGE
from coachlite.migrations.presets import read_stored_preset
from coachlite.runs.folder import RunFolder
from coachlite.training.fine_tuning import OfflinePolicy

Sections = dict[str, dict[str, Any]]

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


def read_with_newer_keys(path: Path, *, as_base: bool = False) -> Document:
    """Reads any preset's file. One that a run or a study wrote keeps the rules of its release."""
    folder = RunFolder(path.parent)
    is_stored = (path.name == "preset.yaml" and folder.holds_run()) or (
        path.name in ("base.yaml", "best.yaml") and folder.holds_study()
    )
    return read_stored_preset(path, as_base=as_base) if is_stored else read_document(path)


def read_as_base(path: Path) -> Document:
    """Reads the file that a preset `extends`."""
    return read_with_newer_keys(path, as_base=True)


def lift_default_share(stored: Document, changes: Document) -> None:
    """A run stores the default `evaluation_share`, which asking for evaluations lifts, then as at first."""
    schedule, given = stored.data.get("schedule"), changes.data.get("schedule")
    if isinstance(schedule, dict) and isinstance(given, dict) and "evaluation_share" not in given:
        asks = any(given.get(key) is not None for key in ("evaluate_every", "stop_at_return"))
        if asks and schedule.get("evaluation_share") == EVALUATION_SHARE:
            schedule["evaluation_share"] = None


def over_stored(document: Document, stored: Document) -> Document:
    """`document`, with the stored values of the keys that it leaves out and that cannot change."""
    given = {key: value for key, value in document.data.items() if value is not None}
    if given.get("self_play") is True:  # the same as an empty section, which keeps the stored keys
        given["self_play"] = {}
    for name in ("agent", "env"):  # resuming refuses this, and other sections' errors would hide why
        own, theirs = given.get(name), stored.data.get(name)
        if isinstance(own, dict) and isinstance(theirs, dict) and not _is_same_type(name, own, theirs):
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


def _is_same_type(name: str, own: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return "type" not in own or same_type(name, theirs.get("type"), own["type"])


class StartingPoint:
    """The settings that the weights of the run behind `--init-from` depend on."""

    def __init__(self, run_dir: Path, team: str | None = None) -> None:
        preset = RunFolder(run_dir).preset
        self._data = read_stored_preset(preset).data if preset.is_file() else {}
        if own := self._section("teams").get(team or ""):
            inherits = "type" not in own.get("agent", {})
            for name in ("agent", "network"):
                self._data[name] = (self._section(name) if inherits else {}) | own.get(name, {})
            self._data["env"] |= {key: own[key] for key in TEAM_ENV_KEYS if key in own}
        self._run_dir = run_dir
        self.normalization = self._data.get("normalization")
        self.wrappers = self._section("env").get("wrappers")
        self.agent_type = self._section("agent").get("type")
        self.torso: Any = self._section("network").get("torso")

    def _section(self, name: str) -> dict[str, Any]:
        section = self._data.get(name)
        return section if isinstance(section, dict) else {}

    def offline_policy(self, agent_name: str) -> OfflinePolicy | None:
        """The run's, if it learned from a dataset alone and the agent so named can go on from there."""
        if "normalize_observation" not in self._section("agent"):
            return None
        return OfflinePolicy.for_agent(agent_name, *RunFolder(self._run_dir).checkpoints.load_weights())

    def normalizes(self) -> dict[str, bool]:
        """An offline agent has these keys in its own section."""
        sections = self._section("env"), self._section("agent")
        keys = [
            key for key in ("normalize_observation", "normalize_reward") if any(key in s for s in sections)
        ]
        return {key: any(section.get(key) for section in sections) for key in keys}

    def normalizes_in_env(self) -> dict[str, bool]:
        """An older offline run never passed its scaling of rewards on to an online one."""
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
