"""Independent random streams, each named and derived from the run's one seed."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np


def derive_seed(seed: int, *names: str | int) -> int:
    """A seed below 2**31, which every simulator accepts."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *names))).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *names: str | int) -> np.random.Generator:
    return np.random.default_rng([seed, derive_seed(seed, *names)])


def seed_globals(seed: int) -> None:
    """Seeds `random` and `numpy.random`, from which Keras and many simulators draw."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """What is drawn inside from `random` and `numpy.random` leaves no mark outside."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """`seed_globals` for a block."""
    with globals_kept():
        seed_globals(seed)
        yield
