"""The default of `compute.threads`."""

import itertools
import os

from coachlite.config.sections import TuningParameters

# Multiplications in one network's forward pass over a minibatch, from which more threads pay.
_WORK_FOR_THREADS = 12_000_000
_MOST_THREADS = 4


def with_threads(parameters: TuningParameters) -> TuningParameters:
    if parameters.compute.threads:
        return parameters
    widths = [*parameters.spaces.observations.shape, *parameters.network.hidden]
    batch_size = getattr(parameters.agent, "batch_size", None) or 1
    work = batch_size * sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS) if work >= _WORK_FOR_THREADS else 1
    return parameters.replace(compute=parameters.compute.model_copy(update={"threads": threads}))
