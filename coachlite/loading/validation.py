"""Validates a preset's document one section at a time."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coachlite.config import imports
from coachlite.config.document import Document, KeyPath, Problem, Sections, changes_type
from coachlite.config.limits import past_limits
from coachlite.config.sections import SECTIONS, Command, GeneralSettings
from coachlite.config.settings import Model, unknown_key, unknown_key_problems, validate
from coachlite.errors import PresetError
from coachlite.loading.registries import REGISTRIES, class_named, is_auto_name, same_type
from coachlite.loading.stored import StartingPoint
from coachlite.runs.folder import RunFolder
from coachlite.training.callbacks import check_callback

TOP_LEVEL_KEYS = ["extends", *GeneralSettings.model_fields, *SECTIONS]


class Validator:
    """Collects problems and continues where it can, so that all of a file's errors are reported at once."""

    def __init__(self, document: Document, command: Command, team: str | None = None) -> None:
        self.document, self.command = document, command
        self.start = StartingPoint(command.init_from, team) if command.init_from else None
        self.defaults: Sections = {"env": {"type": "Gym"}}  # the agent's defaults are added later
        # Pairs of log level and message. They are logged only if the preset is loaded for training.
        self.notices: list[tuple[int, str]] = []
        # Huge sizes are refused first, since making the environment with them might hang.
        self.problems = [problem for problem in past_limits(document) if not self.is_stored(problem.path)]
        self.raise_problems()

    def _stored_run(self) -> RunFolder | None:
        run = RunFolder(self.command.run_dir) if self.command.run_dir else None
        return run if run and run.holds_run() else None

    def is_stored(self, key: KeyPath) -> bool:
        """Returns whether the key comes from the run's own preset.yaml.

        Such a key is exempt from checks that were added in later releases, so that old runs still load.
        """
        if not (run := self._stored_run()):
            return False
        return Path(self.document.origin(key).source).resolve() == run.preset.resolve()

    def raise_problems(self) -> None:
        if self.problems:
            raise self.document.error(self.problems)

    @contextlib.contextmanager
    def reporting_at(self, *path: Any) -> Iterator[None]:
        """Records a `PresetError` as a problem with the key at `path`."""
        try:
            yield
        except PresetError as error:
            self.problems.append(Problem(path, str(error)))

    def top_level(self) -> dict[str, Any]:
        """Validates and returns the top-level keys that are not sections, and runs the preset's `imports`."""
        for key, value in self.document.data.items():
            if key not in TOP_LEVEL_KEYS:
                self.problems += unknown_key_problems((key,), value, TOP_LEVEL_KEYS)
        values = {key: self.top_level_value(key) for key in GeneralSettings.model_fields}
        known = len(self.problems)
        for index, entry in enumerate(values["imports"]):
            with self.reporting_at("imports", index):
                imports.import_entry(entry)
        # Stop after a failed import. Otherwise every name that it would have registered is reported as
        # unknown.
        if len(self.problems) > known:
            self.raise_problems()
        for index, callback in enumerate(() if self.command.evaluate else values["callbacks"]):
            with self.reporting_at("callbacks", index):
                check_callback(callback, is_resuming=self.command.resume and self._stored_run() is not None)
        seed = secrets.randbelow(1_000_000) if values["seed"] is None else values["seed"]
        return values | {"seed": seed, "imports": tuple(dict.fromkeys(values["imports"]))}

    def top_level_value(self, key: str) -> Any:
        given = self.document.data.get(key)
        if given is None and key == "normalization" and self.start:
            given = self.start.normalization
        checked = validate(GeneralSettings, {} if given is None else {key: given}, (), self.problems)
        return getattr(checked or GeneralSettings(), key)

    def section(self, name: str) -> Any:
        """Returns the preset's section merged over its defaults.

        If the section names a different `type` from the defaults, the defaults are ignored.
        """
        given, defaults = self.document.data.get(name), self.defaults.get(name, {})
        if not isinstance(given, dict):
            return defaults if given is None else given
        return given if changes_type(name, defaults, given, same_type) else defaults | given

    def settings(self, name: str, model: type[Model], **decided: Any) -> Model | None:
        """Returns the validated section, or None if it has problems.

        The values in `decided` replace those that the preset gives.
        """
        section = self.section(name)
        section = section | decided if isinstance(section, dict) else section
        return validate(model, section, (name,), self.problems)

    def typed_settings(self, name: str) -> Any:
        """Validates the section with the `Settings` of the class that its `type` names. None on failure."""
        if (cls := self.class_of(name)) is None:
            return None
        return self.settings(name, cls.Settings, type=self.type_of(name))

    def type_of(self, name: str) -> str:
        """Returns the section's `type` as the registry spells it, such as `PPO` for `ppo`."""
        return str(REGISTRIES[name].canonical(self.section(name)["type"]))

    def class_of(self, name: str) -> Any:
        """Returns the class that the section's `type` names. Otherwise records a problem and returns None."""
        section, registry = self.section(name), REGISTRIES[name]
        if not isinstance(section, dict):
            known = registry.canonical(section) or registry.names()[0]
            example = "{level: CartPole-v1}" if name == "env" else f"{{type: {known}}}"
            message = f"expected keys and values, such as {example}, not {section!r}"
            self.problems.append(Problem((name,), message))
        elif section.get("type") is None:
            self.problems.append(_missing_type(name, section))
        elif name == "agent" and is_auto_name(section["type"]):
            message = "Auto needs an env. To learn from a dataset alone, name an agent, such as IQL or BC."
            if self.document.data.get("env") is not None:
                message = "Auto plans for all the teams, so it belongs in the preset's own agent section."
            self.problems.append(Problem((name, "type"), message))
        else:
            with self.reporting_at(name, "type"):
                return class_named(name, section["type"])
        return None


def _missing_type(name: str, section: dict[Any, Any]) -> Problem:
    for key in (key for key in section if key != "type"):
        if "did you mean" in (message := unknown_key(key, ["type"])) or "lower case" in message:
            return Problem((name, key), message.partition(" The keys")[0])
    choices = ", ".join(REGISTRIES[name].names())
    return Problem((name, "type"), f"this key is required. The choices are {choices}.")
