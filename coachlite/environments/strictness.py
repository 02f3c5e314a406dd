"""Checks for faults that silently give wrong results. They raise with `env.strict`, and otherwise warn."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AsyncVectorEnv

from coachlite.errors import PresetError

if TYPE_CHECKING:  # `load_policy` imports this module, and must not import pydantic
    from coachlite.config.env import EnvSettings

log = logging.getLogger(__name__)


def refuse_if_strict(message: str, *, strict: bool, may_be_right: bool = False) -> None:
    """Raises `PresetError` if `strict`, and otherwise warns.

    Set `may_be_right` if the fault is only suspected. The error then says how to turn the check off.
    """
    if strict:
        raise PresetError(message + " If the environment is correct, set env.strict to false." * may_be_right)
    warn_once(message)


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning once per process, however many copies of the environment cause it."""
    log.warning(message)


# The attributes in which Gymnasium, Gym and Stable-Baselines3 keep their normalisation statistics.
_STATISTICS = {"obs_rms": "observation", "ob_rms": "observation", "return_rms": "reward", "ret_rms": "reward"}
# Setting any of these attributes to False freezes the statistics. Frozen statistics are harmless.
_SWITCHES = {
    "observation": ("update_running_mean", "training", "norm_obs"),
    "reward": ("update_running_mean", "training", "norm_reward"),
}
# If a wrapper has none of those attributes, its statistics are assumed frozen once they cover this many
# samples.
_COUNT_OF_FITTED_STATISTICS = 100
_ITEMS_OF_A_CONTAINER = 8


def refuse_running_statistics(env: Any, *, strict: bool) -> None:
    """Refuses an environment that normalises its own observations or rewards by running statistics."""
    if not (found := dict(_running_statistics(env))):
        return
    holders = " and ".join(dict.fromkeys(found.values()))
    keys = " and ".join(f"env.normalize_{kind}" for kind in sorted(found))
    refuse_if_strict(
        f"The environment normalises by running statistics, in {holders}. "
        "Each copy builds its own and none is saved, so evaluation and the trained policy get other numbers "
        f"than training did. Remove that, with any clipping after it, and set {keys} to true, the usual "
        "default. Those statistics are saved with the policy.",
        strict=strict,
    )


def refuse_unsaved_statistics(run: Path, its_wrappers: Any, settings: "EnvSettings") -> None:
    """Refuses `--init-from` if the earlier run used `NormalizeObservation`, whose statistics are not saved.

    If the new environment has that wrapper too, `refuse_running_statistics` reports the fault instead.
    """
    if "NormalizeObservation" in str(its_wrappers) and "NormalizeObservation" not in str(settings.wrappers):
        refuse_if_strict(
            f"--init-from: {run} was trained behind NormalizeObservation, whose statistics it did not save. "
            "Its weights would get inputs on another scale here. Train without --init-from.",
            strict=settings.strict,
        )


def _running_statistics(env: Any) -> Iterator[tuple[str, str]]:
    """Yields ("observation" or "reward", class name) for each wrapper whose statistics still change."""
    waiting, seen = [env], set()
    while waiting:
        if id(layer := waiting.pop()) in seen:
            continue
        seen.add(id(layer))
        held = [(name, each) for name, value in _attributes(layer).items() for each in _items(value)]
        for name, value in [("", layer), *held]:
            if (kind := _kind_of(layer, name)) and _is_running(layer, value, kind):
                yield kind, type(layer).__name__
        if isinstance(layer, AsyncVectorEnv):
            yield from _in_processes(layer)
        waiting += (value for _, value in held if _is_environment(value))


def _kind_of(layer: Any, attribute: str) -> str | None:
    """Returns what statistics in `layer`'s `attribute` would normalise: "observation", "reward" or None."""
    class_name = type(layer).__name__.lower()
    if attribute in _STATISTICS or not re.search("normali[sz]|standardi[sz]", class_name):
        return _STATISTICS.get(attribute)
    return "reward" if "reward" in class_name else "observation"


def _is_running(layer: Any, statistics: Any, kind: str) -> bool:
    attributes = {name.lstrip("_"): value for name, value in _attributes(statistics).items()}
    count = attributes.get("count", attributes.get("n"))
    if not (isinstance(count, Real) and any(name.endswith(("mean", "var")) for name in attributes)):
        return False
    switches = [getattr(layer, name) for name in _SWITCHES[kind] if hasattr(layer, name)]
    return all(switches) if switches else float(count) < _COUNT_OF_FITTED_STATISTICS


def _in_processes(vector: AsyncVectorEnv) -> Iterator[tuple[str, str]]:
    def copies_have(name: str) -> bool:
        return all(vector.call("has_wrapper_attr", name))

    for name, kind in _STATISTICS.items():
        if copies_have(name) and all(
            any(vector.get_attr(key)) for key in _SWITCHES[kind] if copies_have(key)
        ):
            yield kind, f"Normalize{kind.title()}"


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _items(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return itertools.islice(value.values() if type(value) is dict else value, _ITEMS_OF_A_CONTAINER)
    return [value]


def _is_environment(value: Any) -> bool:
    """Returns whether `value` has `reset` and `step`.

    Only its class is inspected, since reading an attribute of a remote simulator may have side effects.
    """
    return hasattr(type(value), "reset") and hasattr(type(value), "step")
