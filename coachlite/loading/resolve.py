"""From a merged document to tuning parameters: the environment first, then what depends on its spaces."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coachlite.agents.registry import AGENTS
from coachlite.config import imports
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Document, KeyPath, Problem
from coachlite.config.limits import past_limits
from coachlite.config.network import LARGE_CNNS
from coachlite.config.objects import PythonObject
from coachlite.config.presets import layered
from coachlite.config.registry import Registry
from coachlite.config.sb3_names import sb3_keys_within
from coachlite.config.search import search_misfits
from coachlite.config.sections import (
    PLAIN_SECTIONS,
    SECTIONS,
    Command,
    Found,
    GeneralSettings,
    Preset,
    ScheduleSettings,
    TuningParameters,
)
from coachlite.config.settings import unknown_key, unknown_key_problems, validate
from coachlite.config.yaml_files import document_from
from coachlite.environments.batched import implied_by
from coachlite.environments.given import given_instance, instance_misfits, missing_objects
from coachlite.environments.levels import PETTINGZOO
from coachlite.environments.pettingzoo_levels import IS_GAME, is_game_class
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import Game
from coachlite.errors import PresetError
from coachlite.loading.auto.planning import asks_for_auto, copies_for_workers, is_auto_name, planned
from coachlite.loading.compute import with_compute_defaults
from coachlite.loading.copy_limits import with_safe_copies
from coachlite.loading.data import data_misfits, read_data, source_misfits
from coachlite.loading.defaults import Defaults
from coachlite.loading.environment import try_environment
from coachlite.loading.episode_length import copies_to_try, with_episode_length
from coachlite.loading.fit import (
    action_misfits,
    can_act,
    example_spaces,
    exploration_misfits,
    greedy_misfits,
    memory_misfits,
    tell_of_unselected_sets,
    warn_if_nothing_explores,
    warn_of_length,
)
from coachlite.loading.footprint import footprint_misfits
from coachlite.loading.games import resolve_game, single_agent_misfits
from coachlite.loading.registries import REGISTRIES, class_named, same_type
from coachlite.loading.stored import StartingPoint
from coachlite.loading.teams import with_teams
from coachlite.loading.torso import (
    chosen_torso,
    torso_misfits,
    with_frames,
)
from coachlite.loading.unused import warn_of_unused_keys
from coachlite.runs.folder import RunFolder
from coachlite.system.process import load_tensorflow, refuse_other_backend
from coachlite.system.signals import noticing_compiled_hangs
from coachlite.training.callbacks import check_callback

log = logging.getLogger(__name__)

TOP_LEVEL_KEYS = ["extends", *GeneralSettings.model_fields, *SECTIONS]


class Resolver:
    """Goes on after a fault wherever it can, so that all of a file's errors come at once."""

    def __init__(
        self, document: Document, command: Command, *, team: str | None = None, reads_data: bool = True
    ) -> None:
        self.reads_data = reads_data
        self.document = document
        self.command, self.team = command, team
        self.problems: list[Problem] = []
        self.defaults: dict[str, dict[str, Any]] = {"env": {"type": "Gym"}}
        self.start = StartingPoint(command.init_from, team) if command.init_from else None
        self.notice: str | None = None
        self._refuse_huge_sizes()

    def read_environment(
        self, spaces: Spaces | Game | None = None, *, only_if: Callable[[Any], bool] = bool
    ) -> tuple[TuningParameters, Any]:
        """The sections that depend on no agent, and the spaces, which are read unless they are given.

        The environment is made only if its settings pass `only_if`.
        """
        data = self.document.data
        self._refuse_unknown_keys()
        general = self._general()
        sections: dict[str, Any] = {
            name: validate(model, data.get(name), (name,), self.problems) or model()
            for name, model in PLAIN_SECTIONS.items()
            if name != "schedule"
        }
        may_be_game = not spaces and isinstance(data.get("env"), dict) and data["env"].get("type") is None
        if may_be_game and is_game_class(data["env"].get("level")):
            return self._read_as_game(only_if)
        if not spaces and isinstance(data.get("env"), dict):
            self.defaults["env"] |= copies_for_workers(self.document) | self._implied_by_level(data["env"])
        env = self._typed("env")[1] if self._has_env() else None
        can_be_made = env and not spaces and self._objects_fit(env) and only_if(env)
        # An environment may read the schedule, which is settled only once the agent's defaults are known.
        schedule = validate(ScheduleSettings, data.get("schedule"), (), []) or ScheduleSettings()
        draft = TuningParameters(
            Preset(**general, **sections, env=env, schedule=schedule.completed()),
            self.command,
            Found(team=self.team),
        )
        if can_be_made:
            with noticing_compiled_hangs():
                spaces, problems = try_environment(draft)
            if may_be_game and any(IS_GAME in problem.message for problem in problems):
                return self._read_as_game(only_if)  # an id, or a function that had to be called to tell
            self.problems += problems
        return draft, spaces

    def _read_as_game(self, only_if: Callable[[Any], bool]) -> tuple[TuningParameters, Any]:
        data = self.document.data
        self.document = Document(
            data | {"env": data["env"] | {"type": PETTINGZOO.name}}, self.document.origins
        )
        self.problems, self.defaults["env"] = [], {"type": "Gym"}
        return self.read_environment(only_if=only_if)

    def _has_env(self) -> bool:
        return self.document.data.get("env") is not None or self.document.data.get("dataset") is None

    def resolve(self, spaces: Spaces | Game | None = None, *, is_to_train: bool = False) -> TuningParameters:
        """Builds the environment and reads its spaces, and the dataset, unless the spaces are given."""
        is_to_train = is_to_train or not (spaces or self.command.evaluate)
        draft, spaces = self.read_environment(spaces)
        data, sections = self.document.data, {"env": draft.env}
        if isinstance(spaces, Game):
            return self._resolve_game(draft, spaces, is_to_train)
        if spaces and not draft.team:
            self.problems += single_agent_misfits(self.document)
        spaces = spaces and self._framed(spaces)
        recorded = None
        if data.get("dataset") is not None:
            dataset = validate(DatasetSettings, data["dataset"], ("dataset",), self.problems)
            # To learn from, or for its spaces.
            is_needed = (is_to_train and spaces) or not (spaces or self._has_env())
            if dataset and is_needed and self.reads_data:
                with self._blaming("dataset", "path"):
                    dataset, recorded = read_data(dataset, self.document, spaces, self._framed)
                    spaces = recorded.spaces
            sections["dataset"] = dataset
        torso, is_auto = self._torso(spaces), asks_for_auto(self.document)
        if data.get("agent") or is_auto:
            refuse_other_backend()
            name = AGENTS.canonical(self.document.value("agent.type"))
            if ":" in torso or (name and name not in AGENTS.built_in):  # the user's code will import Keras
                load_tensorflow(for_convolutions=torso in LARGE_CNNS)
        if is_auto:
            if self.problems or not spaces:
                raise self.document.error(self.problems)
            self.document = planned(self.document, draft, spaces, torso, self.start)
            data, draft = self.document.data, draft.replace(env=self._typed("env")[1] or draft.env)
        if agent_class := self._class_of("agent"):
            sections |= self._agent_sections(agent_class, draft, spaces, torso)
            for name in {"exploration", "memory"} - sections.keys():  # refused whole, if it is given
                self.problems += sb3_keys_within((name,), data.get(name))
        checked = validate(ScheduleSettings, self._section("schedule"), ("schedule",), self.problems)
        if self.problems or not checked:
            raise self.document.error(self.problems)

        parameters = draft.replace(
            **sections,
            schedule=checked.completed(sections["env"].num_envs if sections["env"] else 1),
            spaces=spaces,
            data=recorded,
        )
        self.problems += agent_class.conflicts(parameters.learner)
        if not parameters.evaluate:
            self.problems += greedy_misfits(agent_class, parameters.learner)
        self.problems += memory_misfits(agent_class, parameters)
        self.problems += data_misfits(agent_class, parameters)
        if is_to_train:
            self.problems += search_misfits(parameters)
            self.problems += footprint_misfits(parameters, self.document)
        for name in ("exploration", "memory"):
            if sections.get(name):
                self.problems += self._class_of(name).conflicts(parameters)
        if self.problems:
            raise self.document.error(self.problems)
        if is_to_train:
            if parameters.env and not parameters.team and self.reads_data:
                if not agent_class.learns_offline:
                    parameters = with_episode_length(parameters)
                    if with_more_copies := self._with_more_copies(parameters, spaces):
                        return with_more_copies
                parameters = with_safe_copies(
                    parameters, self.document, trains=not agent_class.learns_offline
                )
            if self.notice:
                log.info(self.notice)
            warn_if_nothing_explores(parameters)
            if not parameters.team:  # whose period is not in the environment's steps
                warn_of_length(parameters)
            tell_of_unselected_sets(parameters)
            warn_of_unused_keys(agent_class, parameters, self.document, self.defaults)
        return with_compute_defaults(parameters)

    def _resolve_game(self, draft: TuningParameters, game: Game, is_to_train: bool) -> TuningParameters:
        def resolve_team(document: Document, team: str, spaces: Spaces) -> TuningParameters:
            return Resolver(document, self.command, team=team).resolve(spaces, is_to_train=is_to_train)

        if self.problems:
            raise self.document.error(self.problems)
        if asks_for_auto(self.document):
            torso = self._torso(game.spaces[0])
            seated = with_teams(draft, game, self.document)
            plan = planned(self.document, seated, seated.spaces, torso, self.start)
            return Resolver(plan, self.command).resolve(game, is_to_train=is_to_train)
        seated = with_teams(draft, game, self.document)
        parameters = resolve_game(self.document, seated, resolve_team, is_to_train)
        if not (is_to_train and self.reads_data):
            return parameters
        parameters = with_episode_length(parameters)
        with_more_copies = self._with_more_copies(parameters, game)
        return with_more_copies or with_safe_copies(parameters, self.document, trains=True)

    def _with_more_copies(self, parameters: TuningParameters, spaces: Any) -> TuningParameters | None:
        """Resolved anew, if a long episode needs several copies and the preset allows them."""
        for values in copies_to_try(parameters, self.document):
            found = {"seed": parameters.seed, "env.episode_steps": parameters.env.episode_steps}
            document = layered(self.document, document_from(values | found, "the default"), same_type)
            with contextlib.suppress(PresetError):
                more = Resolver(document, self.command).resolve(spaces, is_to_train=True)
                log.info(
                    "Episodes are long, so env.num_envs is %d. With one copy, each update would see only "
                    "one part of an episode.",
                    more.env.num_envs,
                )
                return more
        return None

    @contextlib.contextmanager
    def _blaming(self, *path: Any) -> Iterator[None]:
        try:
            yield
        except PresetError as error:
            self.problems.append(Problem(path, str(error)))

    def _refuse_huge_sizes(self) -> None:
        """At once, since making the environment may be what never ends. A stored run keeps its sizes."""
        run = self.command.run_dir
        stored = run and RunFolder(run).holds_run() and RunFolder(run).preset.resolve()
        problems = [
            problem
            for problem in past_limits(self.document)
            if not stored or Path(self.document.origin(problem.path).source).resolve() != stored
        ]
        if problems:
            raise self.document.error(problems)

    def _refuse_unknown_keys(self) -> None:
        for key, value in self.document.data.items():
            if key not in TOP_LEVEL_KEYS:
                self.problems += unknown_key_problems((key,), value, TOP_LEVEL_KEYS)

    def _implied_by_level(self, env: dict[str, Any]) -> dict[str, Any]:
        return implied_by(env.get("level")) if same_type("env", "Gym", env.get("type", "Gym")) else {}

    def _framed(self, spaces: Spaces) -> Spaces:
        return with_frames(spaces, self._torso(spaces), self.document.data.get("memory"))

    def _torso(self, spaces: Spaces | None) -> str:
        network, inherited = self.document.data.get("network"), self.start.torso if self.start else None
        level = None if asks_for_auto(self.document) else self.document.value("env.level")  # it knows no name
        return chosen_torso(network, spaces, inherited, level)

    def _general(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in GeneralSettings.model_fields:
            given = self.document.data.get(key)
            if given is None and key == "normalization" and self.start:
                given = self.start.normalization
            checked = validate(GeneralSettings, {} if given is None else {key: given}, (), self.problems)
            values[key] = getattr(checked or GeneralSettings(), key)
        known = len(self.problems)
        for index, entry in enumerate(values["imports"]):
            with self._blaming("imports", index):
                imports.import_entry(entry)
        if len(self.problems) > known:  # every name that they would have registered is unknown now
            raise self.document.error(self.problems)
        for index, callback in enumerate(() if self.command.evaluate else values["callbacks"]):
            with self._blaming("callbacks", index):
                check_callback(callback)
        seed = secrets.randbelow(1_000_000) if values["seed"] is None else values["seed"]
        return values | {"seed": seed, "imports": tuple(dict.fromkeys(values["imports"]))}

    def _section(self, name: str) -> Any:
        """The section over its defaults. Those of another type do not apply."""
        given, defaults = self.document.data.get(name), self.defaults.get(name, {})
        if not isinstance(given, dict):
            return defaults if given is None else given
        return (
            defaults | given
            if "type" not in given or same_type(name, defaults.get("type"), given["type"])
            else given
        )

    def _class_of(self, name: str) -> Any:
        section, registry = self._section(name), REGISTRIES[name]
        if not isinstance(section, dict):
            example = (
                "{level: CartPole-v1}"
                if name == "env"
                else f"{{type: {registry.canonical(section) or registry.names()[0]}}}"
            )
            self.problems.append(
                Problem((name,), f"expected keys and values, such as {example}, not {section!r}")
            )
        elif section.get("type") is None:
            path, message = _missing_type(name, section, registry)
            self.problems.append(Problem(path, message))
        elif name == "agent" and is_auto_name(section["type"]):
            message = "Auto needs an env. To learn from a dataset alone, name an agent, such as IQL or BC."
            self.problems.append(Problem((name, "type"), message))
        else:
            with self._blaming(name, "type"):
                return class_named(name, section["type"])
        return None

    def _typed(self, name: str) -> tuple[Any, Any]:
        """The class that a section's `type` names, and the section as that class's settings."""
        if (cls := self._class_of(name)) is None:
            return None, None
        section = self._section(name)
        section = section | {"type": REGISTRIES[name].canonical(section["type"])}
        return cls, validate(cls.Settings, section, (name,), self.problems)

    def _objects_fit(self, env: Any) -> bool:
        """Whether the environment can be made of what was given from Python, now or to a stored run."""
        data = self.document.data
        problems = [*missing_objects(env, for_evaluation=False), *missing_objects(env, for_evaluation=True)]
        if isinstance(self._section("env").get("level"), PythonObject) and type(env.level) is str:
            problems = [Problem.at("env.level", f"env.type {env.type} takes a name here, not an object")]
        schedule = data.get("schedule") or {}
        if given_instance(env.level) is not None and isinstance(schedule, dict):
            problems += instance_misfits(env, schedule)
            if not problems:
                data["schedule"] = schedule | {"evaluate_every": 0}
        self.problems += problems
        return not problems

    def _agent_sections(
        self, agent_class: Any, draft: TuningParameters, spaces: Spaces | None, torso: str
    ) -> dict[str, Any]:
        name = str(AGENTS.canonical(self._section("agent")["type"]))
        if spaces:
            whose = "this environment's" if self.document.data.get("env") else "this dataset's"
            self.problems += action_misfits(name, agent_class, spaces, whose)
            self.problems += torso_misfits(torso, spaces.observations, draft.env)
        if not (spaces and can_act(agent_class, spaces)):
            spaces = example_spaces(agent_class)
        defaults = Defaults(self.document, agent_class, draft, spaces=spaces, torso=torso, start=self.start)
        self.defaults |= defaults.sections
        self.notice = defaults.notice
        if isinstance(network := self._section("network"), dict):
            network = network | {"torso": torso}
        sections = {
            "env": defaults.env,
            "agent": self._typed("agent")[1],
            "network": validate(agent_class.NetworkSettings, network, ("network",), self.problems),
        }
        if sections["agent"] and sections["agent"].batch_transform and not self.command.evaluate:
            with self._blaming("agent", "batch_transform"):
                if not callable(imports.resolve(sections["agent"].batch_transform)):
                    raise PresetError("expected a function f(batch, rng)")

        self.problems += source_misfits(name, agent_class, self.document.data)
        if agent_class.learns_offline:
            if self.document.data.get("env") is None:  # it lacks the dataset, and needs no env
                self.problems = [problem for problem in self.problems if problem.path[:1] != ("env",)]
            return sections
        if self.document.data.get("dataset") is not None:  # it stands in for the heat-up
            self.defaults["schedule"] = self.defaults.get("schedule", {}) | {"heatup_steps": 0}

        exploration_class, exploration = self._typed("exploration")
        sections["exploration"] = exploration and defaults.fitted_exploration(exploration)
        if exploration_class:
            self.problems += exploration_misfits(name, agent_class.output_kind(spaces), exploration_class)

        if issubclass(agent_class.Settings, ReplayAgentSettings):
            self.defaults["memory"] = {"type": "Uniform"} | self.defaults.get("memory", {})
            sections["memory"] = self._typed("memory")[1]
        elif self.document.data.get("memory"):
            message = (
                f"{name} learns from its latest rollout and keeps no replay; remove this, or set it to null"
            )
            self.problems.append(Problem(("memory",), message))
        return sections


def _missing_type(name: str, section: dict[Any, Any], registry: Registry) -> tuple[KeyPath, str]:
    for key in (key for key in section if key != "type"):
        if "did you mean" in (message := unknown_key(key, ["type"])) or "lower case" in message:
            return (name, key), message.partition(" The keys")[0]
    return (name, "type"), f"this key is required. The choices are {', '.join(registry.names())}."
