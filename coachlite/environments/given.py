"""Environments, classes and functions that the user passes as Python objects instead of by name."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import gymnasium

from coachlite.config.document import KeyPath, Problem, dotted
from coachlite.config.env import EnvSettings
from coachlite.config.objects import PythonObject, missing_in
from coachlite.config.withholding import is_withheld
from coachlite.errors import PresetError

_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_environment(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "reset") and hasattr(value, "step")


def given_instance(level: str | None) -> Any:
    """Returns the environment if `level` is an existing instance, and otherwise None."""
    return level.value if isinstance(level, PythonObject) and is_environment(level.value) else None


def maker_of(given: Any) -> Any:
    """Takes a `level` that was given as a Python object. Returns a function, class or spec that makes it."""
    if is_environment(given):
        return lambda **_: given
    if isinstance(given, type | gymnasium.envs.registration.EnvSpec):
        return given
    if not callable(given):
        raise PresetError(
            f"expected an id, module:Name, a class, a function or an environment, not {given!r:.60}"
        )
    return wraps(given, updated=())(partial(_make_new, given))  # keeps the function's signature


def _make_new(make: Callable[..., Any], /, **kwargs: Any) -> Any:
    """Calls `make`, and refuses a function like `lambda: env` that returns the same instance twice.

    With a shared instance, evaluation would reset training's episode.
    """
    env = make(**kwargs)
    simulator = getattr(env, "unwrapped", env)
    if _made.get(id(simulator)) is simulator and simulator is not None:
        raise PresetError(
            "the function gives the same environment at every call. Have it make a new one, "
            "or give that environment itself in place of the function"
        )
    if hasattr(simulator, "__weakref__"):
        _made[id(simulator)] = simulator
    return env


def missing_objects(settings: EnvSettings, *, for_evaluation: bool) -> Iterator[Problem]:
    """Yields a problem for each Python object that the environment needs but that is missing.

    Such objects are missing from a preset that was read back from a run folder, which cannot store them.
    """
    needed: dict[KeyPath, Any] = {("level",): settings.level}
    if given_instance(settings.level) is None:
        replacing = settings.evaluation_kwargs if for_evaluation else {}
        needed[("kwargs",)] = {key: value for key, value in settings.kwargs.items() if key not in replacing}
        needed[("evaluation_kwargs",)] = replacing
    needed[("wrappers",)] = [dict(wrapper) for wrapper in settings.wrappers]
    for section, value in needed.items():
        for path, record in missing_in(value, ("env", *section)):
            # The suggested key ends before any list index, since `--set` replaces a list as a whole.
            key = dotted(path[: next((i for i, part in enumerate(path) if isinstance(part, int)), None)])
            yield Problem(path, ask_again(record, f"{key}={'module:Name' if key == 'env.level' else '...'}"))


def ask_again(record: str, assignment: str) -> str:
    if is_withheld(record):
        return f"this value was withheld when the run was shared. Give it with --set {assignment}"
    return (
        f"{record} was given from Python, and a run does not keep objects. Give it again, to coachlite.train "
        f"or in the overrides of load_preset, or use --set {assignment}"
    )


def instance_problems(settings: EnvSettings, schedule: dict[str, Any]) -> Iterator[Problem]:
    """Yields a problem for each setting that cannot work if `level` is a single existing instance."""
    remedy = "Give its class, or a function that makes it"
    instance = given_instance(settings.level)
    copies = instance.num_envs if isinstance(instance, gymnasium.vector.VectorEnv) else 1
    if settings.num_envs != copies:
        count = "is one copy" if copies == 1 else f"has {copies} copies"
        yield Problem(("env", "num_envs"), f"an instance {count}, already made in this process. {remedy}")
    if schedule.get("evaluation_envs") not in (None, 1):
        yield Problem(("schedule", "evaluation_envs"), f"an instance has no copies to evaluate in. {remedy}")
    for key in ("num_workers", "kwargs", "evaluation_kwargs", "index_kwarg"):
        if getattr(settings, key) != EnvSettings.model_fields[key].default:
            yield Problem(("env", key), f"an instance is one copy, already made in this process. {remedy}")
    for key, idle in (("evaluate_every", (None, 0)), ("stop_at_return", (None,))):
        if schedule.get(key) not in idle:
            yield Problem(("schedule", key), f"an instance is evaluated only at the end. {remedy}")
