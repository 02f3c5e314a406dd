"""Derives named random streams from the run's seed, and saves and restores the global generators.

Keras, many simulators and callbacks draw from the global `random` and `numpy.random`.
"""

import contextlib
import hashlib
import random
import sys
import sysconfig
from collections.abc import Iterator
from pickle import dumps
from typing import Any

import numpy as np

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def derive_seed(seed: int, *names: str | int) -> int:
    """Derives a seed from `seed` and `names`. The result is below 2**31, so every simulator accepts it."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *names))).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *names: str | int) -> np.random.Generator:
    return np.random.default_rng([seed, derive_seed(seed, *names)])


def seed_globals(seed: int) -> None:
    """Seeds `random` and `numpy.random`."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Restores the state of `random` and `numpy.random` after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """Seeds `random` and `numpy.random` for the block, and restores them afterwards."""
    with globals_kept():
        seed_globals(seed)
        yield


def get_global_random() -> dict[str, Any]:
    version, words, spare_normal = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), spare_normal),
        "numpy": np.random.get_state(legacy=False),
    }


def set_global_random(state: dict[str, Any]) -> None:
    version, words, spare_normal = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_normal))
    np.random.set_state(state["numpy"])


def changed_streams(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Returns the new state of each global generator that changed between two `get_global_random` calls."""
    return {name: after[name] for name in before if dumps(after[name]) != dumps(before[name])}


def marked_streams() -> dict[str, Any]:
    """Returns states for the global generators that let `reseeded_streams` detect a later call to `seed`.

    Both generators are Mersenne Twisters, which produce 624 words at a time. In these states, each has just
    produced a new block of words. Until that block is used up, only seeding can change it.
    """
    with globals_seeded(0):
        random.random(), np.random.random()
        return get_global_random()


def reseeded_streams(marked: dict[str, Any], now: dict[str, Any]) -> set[str]:
    def blocks(state: dict[str, Any]) -> dict[str, np.ndarray]:
        return {"python": state["python"][1][:-1], "numpy": state["numpy"]["state"]["key"]}

    return {name for name, block in blocks(now).items() if not np.array_equal(block, blocks(marked)[name])}


class ModuleGenerators:
    """Finds the random generators that the user's code keeps in module globals or class attributes.

    All copies of the environment in a process share these generators.
    """

    def __init__(self) -> None:
        installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        holders: list[Any] = []
        for name, module in sys.modules.copy().items():
            # Lazy modules are skipped, as `vars` would load them.
            attributes = vars(module) if type(module) is type(sys) else {}
            if name == "__main__" or not (attributes.get("__file__") or installed[0]).startswith(installed):
                holders += [module, *(each for each in attributes.values() if issubclass(type(each), type))]
        self._places = [
            (holder, name)
            for holder in holders
            for name, value in vars(holder).items()
            if type(value) in _GENERATORS
        ]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restores the generators after the block, even if the block has drawn from them or replaced them."""
        held = [(holder, name, vars(holder).get(name)) for holder, name in self._places]
        # An environment's `close` may have removed a generator.
        held = [place for place in held if type(place[2]) in _GENERATORS]
        states = [_state_of(generator) for _, _, generator in held]
        try:
            yield
        finally:
            for (holder, name, generator), state in zip(held, states, strict=True):
                setattr(holder, name, generator)
                _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
