"""Keeping a network's outputs as they are while the statistics of its inputs move.

This is the output-preserving step of PopArt (van Hasselt et al., 2016), on the first layer.
"""

import numpy as np

from coachlite.networks.network import Parameters

_MOST_GROWTH = 2  # a deviation that leaps was no measure of its entry, so weights that fit it are not kept


def preserve_outputs(
    network: Parameters, *, old_scale: np.ndarray, scale: np.ndarray, centre_shift: np.ndarray
) -> None:
    """Inputs are `(observation - centre) * scale`, and go straight to each layer named `hidden_1`.

    Beside a central critic, the actor takes only the first of them.
    """
    is_kept = (old_scale > 0) & (scale > 0) & (old_scale <= _MOST_GROWTH * scale)
    growth = np.divide(old_scale, scale, out=np.ones_like(scale), where=is_kept)
    shift = np.where(is_kept, centre_shift * old_scale, 0)
    weights = network.split(network.flat.numpy())
    for name, kernel in weights.items():
        if name.endswith("hidden_1/kernel") and len(kernel) <= len(scale):
            bias, own = name.removesuffix("kernel") + "bias", slice(len(kernel))
            weights[name], weights[bias] = kernel * growth[own, None], weights[bias] + shift[own] @ kernel
    network.flat.assign(network.join(weights))
    network.forget_copy()
