"""Finding and making the environment that a `level` names, and loading the simulator that it needs."""

import contextlib
import importlib
import importlib.util
import inspect
import math
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from coachlite.config import imports
from coachlite.config.env import EnvSettings
from coachlite.config.objects import PythonObject
from coachlite.config.sections import LONGEST_EPISODE
from coachlite.environments.given import maker_of
from coachlite.environments.spaces.observations import refuse_old_gym
from coachlite.errors import PresetError, import_extra, install_advice, suggest
from coachlite.system.state import StateSaver, register_saver


def _ignore_missing_display() -> None:
    """Hides GLFW's missing-display warning, which appears whenever the Control Suite is imported.

    The warning appears even if no window is wanted.
    """
    warnings.filterwarnings("ignore", module="glfw")


class DisplayWarningSaver(StateSaver):
    """Hides GLFW's display warning in a subprocess, before `GymRegistrySaver` imports the simulators."""

    def collect_state(self) -> None:
        return None

    def restore_state(self, state: None) -> None:
        _ignore_missing_display()


register_saver("display warning", DisplayWarningSaver())


@dataclass(frozen=True)
class Simulator:
    """An optional simulator, which one of coachlite's extras installs."""

    name: str
    extra: str
    modules: tuple[str, ...]  # importing these modules registers the simulator's Gymnasium ids
    # A regular expression for the simulator's Gymnasium ids. Its groups give the short name of a level, such
    # as `space_invaders`.
    ids: str

    @property
    def is_installed(self) -> bool:
        return all(importlib.util.find_spec(module.partition(".")[0]) for module in self.modules)

    def load(self, purpose: str) -> Any:
        """Imports the simulator's modules, and returns the first."""
        with warnings.catch_warnings():
            _ignore_missing_display()
            modules = [import_extra(module, extra=self.extra, purpose=purpose) for module in self.modules]
        return modules[0]

    def _short_names(self) -> dict[str, EnvSpec]:
        return {
            ":".join(re.sub("(?<=[a-z])(?=[A-Z])", "_", word).lower() for word in match.groups()): spec
            for spec in gymnasium.registry.values()
            if (match := re.fullmatch(self.ids, spec.id)) and all(match.groups())
        }

    def by_short_name(self, level: str) -> EnvSpec | None:
        """Returns the spec for a name such as `space_invaders`, ignoring case and underscores, or None."""
        self.load(level)
        plain = {name.replace("_", ""): spec for name, spec in self._short_names().items()}
        return plain.get(level.lower().replace("_", ""))

    def find(self, level: str) -> EnvSpec:
        """Returns the spec for a short name or an id.

        Raises `PresetError` if this simulator has no such level.
        """
        if named := self.by_short_name(level):
            return named
        if not (re.search(r"-v\d+$", level) or _current_id(level)):
            raise PresetError(f"{self.name} has no level {level!r}{suggest(level, self._short_names())}")
        spec = find_level(level)
        if not (isinstance(spec, EnvSpec) and self._makes(spec)):
            raise PresetError(f"{level} is not a level of {self.name}; use `type: Gym` for it")
        return spec

    def _makes(self, spec: EnvSpec) -> bool:
        source = getattr(spec.entry_point, "__module__", None) or str(spec.entry_point)
        return bool(re.fullmatch(self.ids, spec.id)) or source.startswith(self.modules[0].partition(".")[0])


ATARI = Simulator("Atari", "atari", ("ale_py",), r"ALE/(\w+)-v5|ALE/.*|\w+NoFrameskip.*")
DOOM = Simulator("Doom", "doom", ("vizdoom.gymnasium_wrapper",), r"Vizdoom([A-Za-z]+)-v1|Vizdoom.*")
CONTROL_SUITE = Simulator(
    "ControlSuite", "control", ("shimmy", "dm_control"), r"dm_control/(\w+)-(\w+)-v0|dm_control/.*"
)
MINATAR = Simulator(
    "MinAtar", "minatar", ("minatar", "coachlite.environments.simulators.minatar"), r"MinAtar/.*"
)
PETTINGZOO = Simulator("PettingZoo", "pettingzoo", ("pettingzoo",), "")  # no Gymnasium ids
_SIMULATORS = (
    ATARI,
    MINATAR,
    DOOM,
    CONTROL_SUITE,
    Simulator("MiniGrid", "minigrid", ("minigrid",), r"(?:MiniGrid|BabyAI)-.*"),
    Simulator("Box2D", "box2d", ("Box2D",), r"(?:LunarLander|BipedalWalker|CarRacing).*"),
    Simulator(
        "MuJoCo",
        "mujoco",
        ("mujoco",),
        r"(?:Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w*Pendulum|Pusher|Reacher|Swimmer|Walker2d)-v\d+",
    ),
)


_KNOWN_MODULES = (
    *("gymnasium.envs.", "gymnasium.wrappers", "ale_py.", "vizdoom.", "shimmy.", "minigrid."),
    *("pettingzoo.classic.", "pettingzoo.butterfly.", "pettingzoo.sisl.", "pettingzoo.atari.", "mpe2."),
    *("coachlite.environments.tasks", "coachlite.environments.wrappers"),
    "coachlite.environments.simulators.minatar",
)


def simulator_of(env_id: str) -> Simulator | None:
    return next((simulator for simulator in _SIMULATORS if re.fullmatch(simulator.ids, env_id)), None)


def is_bundled(settings: EnvSettings) -> bool:
    """Returns whether the environment and its wrappers all come from packages that coachlite knows.

    It is safe to run many copies of such an environment. Any other may need a port or a licence for each
    copy, or share state between copies.
    """
    if settings.index_kwarg or not all(_is_known(wrapper.type) for wrapper in settings.wrappers):
        return False
    if settings.type == PETTINGZOO.name:
        make = find_game(settings.level or "")
        return _is_known(getattr(getattr(make, "__self__", None), "entry_point", make))
    if settings.type != "Gym":
        return settings.type in (ATARI.name, DOOM.name, CONTROL_SUITE.name)
    source = find_level(settings.level or "")
    return _is_known(source.entry_point if isinstance(source, EnvSpec) else source)


def declared_time_limit(settings: EnvSettings) -> int | None:
    """Returns the time limit in steps, from the preset or from the Gymnasium id's registration, or None."""
    name = settings.level.rpartition(":")[2] if type(settings.level) is str and settings.type == "Gym" else ""
    frames = settings.kwargs.get("max_episode_steps") or getattr(
        gymnasium.registry.get(name), "max_episode_steps", None
    )
    registered = math.ceil(frames / settings.frame_skip) if name in gymnasium.registry and frames else None
    limit = settings.max_episode_steps or registered
    return limit if limit and 0 < limit <= LONGEST_EPISODE else None


def _is_known(source: Any) -> bool:
    module = source if type(source) is str else getattr(source, "__module__", None) or ""
    return module.startswith(_KNOWN_MODULES)


def find_level(level: str) -> Any:
    """Returns the spec of a registered id, or the class or function that `module:Name` names."""
    if isinstance(level, PythonObject):
        return maker_of(level.value)
    module_name, colon, name = level.rpartition(":")
    if level.endswith(".py") or "/" in module_name:
        file = (module_name or level).removesuffix(".py")
        raise PresetError(f"name the file and the class in it, as in {file}.py:{name if colon else 'MyEnv'}")
    if colon:
        try:
            module = _module(module_name)
        except PresetError:
            _refuse_short_name(level, CONTROL_SUITE)
            raise
        with contextlib.suppress(AttributeError):
            if callable(found := operator.attrgetter(name)(module)):
                return found
        if not _current_id(name):
            if is_registered(name):
                raise wrong_type(level)
            raise PresetError(
                f"{module_name} has no {name!r}{suggest(name, [*dir(module), *gymnasium.registry])}"
            )
    if not _current_id(name) and (simulator := simulator_of(name)):
        simulator.load(name)
    if name not in gymnasium.registry and re.search(r"-v[04]$", name) and ATARI.is_installed:
        ATARI.load(name)  # older Atari ids, such as Pong-v4, have no prefix that identifies them
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    current = _current_id(name)
    if current and not re.search(r"-v\d+$", name):
        return gymnasium.registry[current]
    if current:
        raise PresetError(f"{name} is not available; the current version is {current}")
    _refuse_short_name(level, ATARI, DOOM)
    if is_registered(name):
        raise wrong_type(level)
    raise not_registered("Gymnasium", name, gymnasium.registry)


def _refuse_short_name(level: str, *simulators: Simulator) -> None:
    for simulator in simulators:
        if re.fullmatch(r"[\w:]+", level) and simulator.is_installed and simulator.by_short_name(level):
            raise PresetError(f"{level} is a level of {simulator.name}; add `type: {simulator.name}` for it")


def _current_id(env_id: str) -> str | None:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    current = get_env_id(namespace, name, find_highest_version(namespace, name))
    return current if current in gymnasium.registry else None


IS_GAME = (
    "is a PettingZoo environment, with several agents. Write `type: PettingZoo` in the preset's env, "
    "or add --set env.type=PettingZoo."
)


def is_game(env: Any) -> bool:
    """Returns whether `env` is a PettingZoo environment or class, without importing PettingZoo."""
    kinds = (env if isinstance(env, type) else type(env)).__mro__
    is_derived = any(kind.__module__.partition(".")[0] == "pettingzoo" for kind in kinds)
    return is_derived or (hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None)))


def wrong_type(level: object) -> PresetError:
    return PresetError(f"{level} {IS_GAME}")


def is_registered(level: str) -> bool:
    with contextlib.suppress(PresetError):  # PettingZoo is missing, or too old to have ids
        return _plain(level) in _registered()
    return False


def is_game_class(level: Any) -> bool:
    """Returns whether the level is a PettingZoo class or instance. Imports only the level's module."""
    if isinstance(level, PythonObject):
        return is_game(level.value)
    module_name, _, name = str(level).rpartition(":")
    with contextlib.suppress(PresetError, AttributeError):
        return bool(module_name) and is_game(operator.attrgetter(name)(_module(module_name)))
    return False


def _module(name: str) -> ModuleType:
    return sys.modules.get(name) or imports.import_entry(name)


def not_registered(package: str, name: str, known: Iterable[str]) -> PresetError:
    """Returns the error for an unknown id, with the hint that its package may need importing."""
    namespace = name.rpartition("/")[0]
    is_package = (
        namespace.isidentifier() and namespace not in sys.modules and importlib.util.find_spec(namespace)
    )
    return PresetError(
        f"{package} knows no environment {name!r}{suggest(name, known)} If a package registers this id when "
        f"it is imported, name that too, as in {namespace if is_package else 'my_package'}:{name}"
    )


def find_game(level: str) -> Callable[..., Any]:
    """Returns the function or class that makes a game. The parallel API is preferred to the AEC API."""
    if isinstance(level, PythonObject):
        return maker_of(level.value)
    module_name, colon, name = level.rpartition(":")
    if colon or ("." in level and "/" not in level):
        found = imports.import_entry(module_name or level)
        with contextlib.suppress(AttributeError):
            found = operator.attrgetter(name)(found) if colon else found
            if isinstance(found, ModuleType):
                return getattr(found, "parallel_env", None) or found.env
            if callable(found):
                return found
        if not colon:
            raise PresetError(f"name the class or function in {level}, as in {level}:MyGame")
    specs = _registered()
    if spec := specs.get(_plain(name)):
        return spec.make
    if colon:
        raise PresetError(f"{module_name} has no {name!r}{suggest(name, dir(found))}")
    ids = {spec.id for spec in specs.values()}
    if current := specs.get(_plain(name).rpartition("-v")[0]):
        raise PresetError(f"{name} is not available; the current version is {current.id}")
    raise not_registered("PettingZoo", name, [*ids, *specs])


def _registered() -> dict[str, Any]:
    """Returns PettingZoo's specs by id. Each is also listed without its namespace, version, or both."""
    pettingzoo = PETTINGZOO.load("env.type PettingZoo")
    if not hasattr(pettingzoo, "aec_registry"):
        raise PresetError('Finding a game by its id needs pip install "pettingzoo>=1.28".')
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("mpe2")  # importing mpe2 registers its ids
    specs = sorted(
        (pettingzoo.aec_registry | pettingzoo.parallel_registry).values(), key=lambda spec: spec.version or 0
    )
    short = {
        name: spec
        for spec in specs
        for name in (spec.name, spec.id.rpartition("/")[2], spec.id.rpartition("-v")[0])
    }
    return short | {spec.id: spec for spec in specs}


def _plain(level: str) -> str:
    """Replaces a suffix like `_v3` by `-v3`, since PettingZoo accepts both."""
    return re.sub(r"_v(?=\d+$)", "-v", level)


def is_vector_class(source: Any) -> bool:
    return isinstance(source, type) and issubclass(source, gymnasium.vector.VectorEnv)


def make_single(settings: EnvSettings) -> gymnasium.Env[Any, Any]:
    """Makes what `level` names, and refuses anything but one environment with Gymnasium's interface."""
    assert settings.level is not None
    source = find_level(settings.level)
    if is_vector_class(source) or (isinstance(source, EnvSpec) and source.entry_point is None):
        raise PresetError(f"{settings.level} is a vector environment; set env.batched to true")
    env = make_registered(source, settings) if isinstance(source, EnvSpec) else source(**settings.kwargs)
    if is_game(env):
        raise wrong_type(settings.level)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise PresetError(
            f"{settings.level} gives a vector environment. Set env.batched to true, "
            "and have it take the argument num_envs."
        )
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
        raise PresetError(f"{settings.level} must have observation_space, action_space, reset and step")
    reset_parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
    if not any(
        parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in reset_parameters
    ):
        refuse_old_gym(env.action_space)
        raise PresetError(
            f"the reset of {settings.level} takes no seed, like the old Gym's. Define "
            "`reset(self, *, seed=None, options=None)`, which returns (observation, info), and a step "
            "that returns (observation, reward, terminated, truncated, info)."
        )
    return env


def make_registered(spec: EnvSpec, settings: EnvSettings, **overrides: Any) -> gymnasium.Env[Any, Any]:
    # Gymnasium's checker warns of harmless things such as float64, and coachlite checks the spaces itself.
    options: dict[str, Any] = {"disable_env_checker": True}
    if settings.max_episode_steps:
        options["max_episode_steps"] = -1  # no `TimeLimit` wrapper: `EnvironmentWrapper` applies the limit
    try:
        return gymnasium.make(spec, **options | settings.kwargs | overrides)
    except gymnasium.error.DependencyNotInstalled as error:
        simulator = simulator_of(spec.id)
        raise PresetError(
            f"{spec.id} needs {install_advice(simulator.extra)}." if simulator else str(error)
        ) from None
    except TypeError as error:
        if "Gym is incompatible with Gymnasium" not in str(error):
            raise
        raise PresetError(
            f"{spec.id} is built on the old `gym` package. Inherit from gymnasium.Env, and use "
            "gymnasium.spaces: write `import gymnasium as gym` and `from gymnasium import spaces`."
        ) from None


class GymRegistrySaver(StateSaver):
    """Copies Gymnasium's registry to a subprocess, so that ids that the user registered work there too."""

    def collect_state(self) -> dict[str, EnvSpec]:
        return dict(gymnasium.registry)

    def restore_state(self, state: dict[str, EnvSpec]) -> None:
        gymnasium.registry.update(state)
        # The subprocess may import a simulator's package later, which registers the same ids again.
        warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")


register_saver("Gymnasium's registry", GymRegistrySaver())
