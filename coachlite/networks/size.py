"""How large an update is, which decides its threads and its device."""

import itertools
import math

from coachlite.config.sections import TuningParameters

# Multiplications for each value of an image: the Nature CNN has about 9 million for 84 x 84 x 4.
CONVOLUTION_WORK = 300
# Below this, launching kernels is likely to cost more than a GPU saves.
_WORK_FOR_A_GPU = 100_000_000


def work_of(parameters: TuningParameters) -> int:
    """About the multiplications in the largest network's forward pass over a minibatch."""
    (inputs,) = parameters.spaces.observations.shape
    shapes = parameters.network.hidden, getattr(parameters.network, "critic_hidden", None) or ()
    work = max(sum(map(math.prod, itertools.pairwise([inputs, *hidden]))) for hidden in shapes)
    rows = getattr(parameters.agent, "batch_size", None)
    if parameters.network.torso != "dense":
        work = max(work, CONVOLUTION_WORK * inputs)
        if not rows and hasattr(parameters.agent, "rollout_steps_per_env"):  # the rollout is one minibatch
            rows = parameters.agent.rollout_steps_per_env * parameters.env.num_envs
    return work * (rows or 1)


def wants_gpu(parameters: TuningParameters) -> bool:
    device = parameters.compute.device
    return device == "gpu" or (device == "auto" and work_of(parameters) >= _WORK_FOR_A_GPU)
