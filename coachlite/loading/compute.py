"""The defaults that depend on the size of the work: threads, the way of compiling, and workers."""

from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.images import FLAT_TORSOS
from coachlite.networks.size import work_of
from coachlite.system.resources import usable_cores

# Multiplications in one network's forward pass over a minibatch, from which more threads pay.
_WORK_FOR_THREADS = 8_000_000
_MOST_THREADS = 4


def with_compute_defaults(parameters: TuningParameters) -> TuningParameters:
    compute = parameters.compute
    defaults: dict[str, Any] = {}
    if not compute.threads:
        is_large = work_of(parameters) >= _WORK_FOR_THREADS
        defaults["threads"] = min(usable_cores(), _MOST_THREADS) if is_large else 1
    has_images = any(len(part["shape"]) > 1 for part in parameters.spaces.observations.parts)
    if (
        parameters.network.torso not in (*FLAT_TORSOS, "board")
        and has_images
        and "compile" not in compute.model_fields_set
    ):
        defaults["compile"] = "graph"  # on a CPU, XLA's convolutions take twice as long
    return _with_workers(parameters.replace(compute=compute.model_copy(update=defaults)))


def _with_workers(parameters: TuningParameters) -> TuningParameters:
    env = parameters.env
    if env is None or "num_workers" in env.model_fields_set:
        return parameters
    workers = env.useful_workers(env.num_envs, parameters.compute.threads)
    return parameters.replace(env=env.model_copy(update={"num_workers": workers}))
