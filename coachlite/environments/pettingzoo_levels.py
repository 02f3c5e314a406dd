"""Finding what the `level` of a PettingZoo environment stands for."""

import contextlib
import importlib
import operator
import re
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from coachlite.config import imports
from coachlite.config.objects import PythonObject
from coachlite.environments.given import maker_of
from coachlite.errors import PresetError, import_extra, suggest

EXTRA = "pettingzoo"
IS_GAME = (
    "is a PettingZoo environment, with several agents. Write `type: PettingZoo` in the preset's env, "
    "or add --set env.type=PettingZoo."
)


def is_game(env: Any) -> bool:
    """An environment or its class, told without importing PettingZoo."""
    kinds = (env if isinstance(env, type) else type(env)).__mro__
    is_derived = any(kind.__module__.partition(".")[0] == "pettingzoo" for kind in kinds)
    return is_derived or (hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None)))


def wrong_type(level: object) -> PresetError:
    return PresetError(f"{level} {IS_GAME}")


def is_registered(level: str) -> bool:
    with contextlib.suppress(PresetError):  # PettingZoo is missing, or too old to have ids
        return _plain(level) in _registered()
    return False


def names_game(level: str) -> bool:
    """As far as can be told without making it."""
    return is_registered(level) or is_game_class(level)


def is_game_class(level: Any) -> bool:
    """Or an instance. It imports nothing but the level's own module."""
    if isinstance(level, PythonObject):
        return is_game(level.value)
    module_name, _, name = str(level).rpartition(":")
    with contextlib.suppress(PresetError, AttributeError):
        return bool(module_name) and is_game(operator.attrgetter(name)(_module(module_name)))
    return False


def _module(name: str) -> ModuleType:
    return sys.modules.get(name) or imports.import_entry(name)


def not_registered(package: str, name: str, known: Iterable[str]) -> PresetError:
    """An id exists only once the package that registers it is imported."""
    namespace = name.rpartition("/")[0]
    is_package = namespace.isidentifier() and namespace not in sys.modules and find_spec(namespace)
    return PresetError(
        f"{package} knows no environment {name!r}{suggest(name, known)} If a package registers this id when "
        f"it is imported, name that too, as in {namespace if is_package else 'my_package'}:{name}"
    )


def find_game(level: str) -> Callable[..., Any]:
    """What makes the environment. One that offers both APIs is made with simultaneous moves."""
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
    """By id, with and without its namespace and its version."""
    pettingzoo = import_extra("pettingzoo", extra=EXTRA, purpose="env.type PettingZoo")
    if not hasattr(pettingzoo, "aec_registry"):
        raise PresetError('Finding a game by its id needs pip install "pettingzoo>=1.28".')
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("mpe2")  # which registers its own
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
    """PettingZoo takes `_v3` for `-v3`."""
    return re.sub(r"_v(?=\d+$)", "-v", level)
