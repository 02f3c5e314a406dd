"""Finding an environment's optional methods, whose names it may also use for something else."""

import inspect
from typing import Any


def accepts(method: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether it can be called with these arguments."""
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # a compiled method need not tell
        return True
    return True


def offers_state(env: Any) -> bool:
    """Whether it has `get_state()` and `set_state(state)`. MuJoCo's `set_state(qpos, qvel)` is not that."""
    return accepts(getattr(env, "get_state", None)) and accepts(getattr(env, "set_state", None), None)


def outermost(env: Any, name: str) -> Any:
    """The attribute of the outermost wrapper that has it, or else the simulator's, or None."""
    while not hasattr(env, name):
        inner = getattr(env, "env", None)
        if inner is None or inner is env:
            return None
        env = inner
    return getattr(env, name)
