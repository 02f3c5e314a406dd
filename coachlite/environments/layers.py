"""Looking through an environment's wrappers for its optional methods and attributes."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import VectorWrapper


def layers_of(env: Any) -> list[Any]:
    """Returns the environment's wrappers, outermost first, followed by the simulator."""
    layers = [env]
    while isinstance(layers[-1], Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def innermost_with(env: Any, name: str) -> Any:
    """Returns the innermost wrapper or simulator that has the attribute, or None."""
    return next((layer for layer in reversed(layers_of(env)) if hasattr(layer, name)), None)


def outermost(env: Any, name: str) -> Any:
    """Returns the attribute's value from the outermost wrapper or simulator that has it, or None."""
    while not hasattr(env, name):
        inner = getattr(env, "env", None)
        if inner is None or inner is env:
            return None
        env = inner
    return getattr(env, name)


def accepts(method: Any, *args: Any, **kwargs: Any) -> bool:
    """Returns whether the method can be called with these arguments."""
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # a compiled method may have no signature
        return True
    return True


def offers_state(env: Any) -> bool:
    """Returns whether `env` has `get_state()` and `set_state(state)`.

    MuJoCo's `set_state(qpos, qvel)` does not count.
    """
    return accepts(getattr(env, "get_state", None)) and accepts(getattr(env, "set_state", None), None)


def state_holder(env: Any, is_saved: Callable[[Any], bool]) -> Any:
    """Returns the outermost wrapper or simulator that has `get_state` and `set_state`.

    Returns None if there is none, or if `is_saved` is False for a wrapper around it.
    """
    layer = next((layer for layer in layers_of(env) if offers_state(layer) or not is_saved(layer)), None)
    return layer if offers_state(layer) else None


def unsaved_wrapper(env: Any, is_saved: Callable[[Any], bool]) -> str | None:
    """Returns the name of the outermost wrapper that prevents saving the environment's state, or None.

    Such a wrapper has unsaved state of its own, and wraps an environment that has `get_state`.
    """
    layers = layers_of(env)
    if state_holder(env, is_saved) is not None or not any(map(offers_state, layers)):
        return None
    return next(type(layer).__name__ for layer in layers if not is_saved(layer))
