"""A policy with different weights for each row of its batch."""

from collections.abc import Mapping

import numpy as np

from coachlite.policy.forward import ACTIVATIONS, Layer, PlainNetwork, Step, step_of
from coachlite.policy.network import NetworkPolicy


def population(policy: NetworkPolicy, weights: Mapping[str, Mapping[str, np.ndarray]]) -> NetworkPolicy:
    """A policy whose row i acts as `policy` would with member i's weights.

    `weights` has arrays of [member, ...], by the network's name and then their own. The members share
    whatever it leaves out, and the statistics of observations.
    """
    counts = {len(array) for arrays in weights.values() for array in arrays.values()}
    if len(counts) != 1:
        raise ValueError(f"each array needs one row for each member, but their lengths are {sorted(counts)}")
    (count,), parts = counts, dict(policy.parts)
    for name, own in weights.items():
        if not isinstance(network := parts.get(name), PlainNetwork) or network.torsos:
            raise ValueError(f"{name} is not a network that acts in NumPy alone")
        arrays = {key: np.broadcast_to(each, (count, *each.shape)) for key, each in network.arrays.items()}
        for key, array in own.items():
            if key not in arrays or array.shape != arrays[key].shape:
                raise ValueError(f"{name} acts with no weights {key} of shape {array.shape[1:]}")
            arrays[key] = np.array(array, np.float32)
        parts[name] = PlainNetwork(network.parts, arrays, make_step=_step_for_each_row)
    return NetworkPolicy(policy.spaces, policy.settings, policy.prediction, parts, policy.normalizer)


def _step_for_each_row(layer: Layer, weights: list[np.ndarray]) -> Step:
    if not weights:
        return step_of(layer, weights)
    count = len(weights[0])
    members = [step_of(layer, list(own)) for own in zip(*weights, strict=True)]

    def step(x: np.ndarray) -> np.ndarray:
        if len(x) != count:
            raise ValueError(f"a population of {count} members was given {len(x)} rows")
        if layer["kind"] == "dense" and x.ndim == 2:  # most of the work, so it is one batched product
            kernel, bias = weights
            return ACTIVATIONS[layer["activation"]]((x[:, None] @ kernel)[:, 0] + bias)
        return np.concatenate([member(row[None]) for member, row in zip(members, x, strict=True)])

    return step
