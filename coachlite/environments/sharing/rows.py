"""Whether the copies inside one batched environment disturb each other."""

import contextlib

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from coachlite.config.sections import TuningParameters
from coachlite.environments.sharing.limits import unobserved
from coachlite.environments.sharing.trial_copies import FAILURES
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.system.seeds import seed_globals, stream

_STEPS = 16


def rows_share_state(parameters: TuningParameters) -> bool:
    """For an environment of which two instances are known to share state."""
    with (
        unobserved(parameters) as quiet,
        contextlib.suppress(*FAILURES),
        contextlib.closing(GymVector(quiet, 2)) as vector,
    ):
        if isinstance(vector.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return True  # its copies are as separate as those of two instances, and no more
        first, again, other = (_first_row(vector, others_seed) for others_seed in (1, 1, 2))
        return first == again and any(was != now for was, now in zip(first, other, strict=False))
    return False


def _first_row(vector: GymVector, others_seed: int) -> list[bytes]:
    """What the first copy sees while `others_seed` decides the second's actions.

    It stops at any ending, since a reset draws from the generator that independent rows may share.
    """
    seed_globals(0)
    inputs, seen = vector.reset(0), []
    rngs = stream(0, "actions"), stream(others_seed, "actions")
    for _ in range(_STEPS):
        own, others = (vector.spaces.actions.random(rng, 2, inputs.action_mask) for rng in rngs)
        step = vector.step(np.concatenate([own[:1], others[1:]]))
        if len(step.ended):
            break
        seen.append(step.observation[0].tobytes())
        inputs = vector.observe()
    return seen
