"""How large an update is, which decides its threads and its device."""

import itertools
import math
from collections.abc import Sequence

from coachlite.config.sections import ComputeSettings, LearnerSettings
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import FLAT_TORSOS

# Multiplications for each value of an image: the Nature CNN has about 9 million for 84 x 84 x 4.
CONVOLUTION_WORK = 300
# Below this, launching kernels is likely to cost more than a GPU saves.
_WORK_FOR_A_GPU = 100_000_000
_USUAL_ITEMS = 16  # in a set, since padding costs nothing


def dense_work(
    spaces: Spaces, hidden: Sequence[int], item_hidden: Sequence[int], items: int = _USUAL_ITEMS
) -> int:
    """About the multiplications for one observation, whose sets have so many `items`."""

    def through(*widths: int) -> int:
        return sum(map(math.prod, itertools.pairwise(widths)))

    observations = spaces.observations
    work = through(observations.ordinary_size + 2 * item_hidden[-1] * len(observations.item_sizes), *hidden)
    encoders = sum(through(size, *item_hidden) for size in observations.item_sizes)
    return items * encoders + work * spaces.hidden_passes(items)


def work_of(learner: LearnerSettings) -> int:
    """About the multiplications in the largest network's forward pass over a minibatch."""
    inputs = learner.spaces.observations.ordinary_size
    shapes = learner.network.hidden, getattr(learner.network, "critic_hidden", None) or ()
    work = max(dense_work(learner.spaces, hidden, learner.network.item_hidden) for hidden in shapes)
    rows = getattr(learner.agent, "batch_size", None)
    if learner.network.torso not in FLAT_TORSOS:
        work = max(work, CONVOLUTION_WORK * inputs)
        if not rows and hasattr(learner.agent, "rollout_steps_per_env"):  # the rollout is one minibatch
            rows = learner.agent.rollout_steps_per_env * learner.env.num_envs
    return work * (rows or 1)


def wants_gpu(compute: ComputeSettings, learner: LearnerSettings) -> bool:
    return compute.device == "gpu" or (compute.device == "auto" and work_of(learner) >= _WORK_FOR_A_GPU)
