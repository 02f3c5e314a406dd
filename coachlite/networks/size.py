"""Estimates the cost of an update, in order to choose the number of threads and the device."""

import itertools
import math
from collections.abc import Sequence

from coachlite.config.sections import ComputeSettings, LearnerSettings
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import FLAT_TORSOS

# Multiplications per input value of an image. The Nature CNN does about 9 million for 84 x 84 x 4 values.
CONVOLUTION_WORK = 300
# Below this many multiplications per minibatch, a GPU probably loses more time launching kernels than it
# saves.
_WORK_FOR_A_GPU = 100_000_000
# The number of items that a set is assumed to hold. `env.max_items` is not used, since padding is skipped.
_USUAL_ITEMS = 16


def dense_work(
    spaces: Spaces, hidden: Sequence[int], item_hidden: Sequence[int], items: int = _USUAL_ITEMS
) -> int:
    """Estimates the multiplications for one observation, assuming that each set has `items` items."""

    def through(*widths: int) -> int:
        return sum(map(math.prod, itertools.pairwise(widths)))

    observations = spaces.observations
    work = through(observations.ordinary_size + 2 * item_hidden[-1] * len(observations.item_sizes), *hidden)
    encoders = sum(through(size, *item_hidden) for size in observations.item_sizes)
    return items * encoders + work * spaces.hidden_passes(items)


def work_of(learner: LearnerSettings) -> int:
    """Estimates the multiplications in the largest network's forward pass over one minibatch."""
    inputs = learner.spaces.observations.ordinary_size
    shapes = learner.network.hidden, getattr(learner.network, "critic_hidden", None) or ()
    work = max(dense_work(learner.spaces, hidden, learner.network.item_hidden) for hidden in shapes)
    rows = getattr(learner.agent, "batch_size", None)
    if learner.network.torso not in FLAT_TORSOS:
        work = max(work, CONVOLUTION_WORK * inputs)
        # Without a batch size, the whole rollout is one minibatch.
        if not rows and hasattr(learner.agent, "rollout_steps_per_env"):
            rows = learner.agent.rollout_steps_per_env * learner.env.num_envs
    return work * (rows or 1)


def wants_gpu(compute: ComputeSettings, learner: LearnerSettings) -> bool:
    return compute.device == "gpu" or (compute.device == "auto" and work_of(learner) >= _WORK_FOR_A_GPU)
