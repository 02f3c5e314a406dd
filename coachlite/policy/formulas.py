"""Layers as formulas, which training, acting and an exported graph all run.

`xp` is `numpy` or `keras.ops`, so a formula uses only operators and what both of those have, and names
the axis of each reduction. Its positional arguments are the input and then the layer's weights. A checkpoint
stores the formula's name and its keywords, so these must not change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coachlite.policy.set_formulas import item_outputs, items_in_context, pooled_sets

REACH = 3  # cells in each direction, so that a cell sees every four in a row that it is part of
DIRECTIONS = [(0, 1), (1, 0), (1, 1), (1, -1)]


LOG_STD_BOUNDS = -20.0, 2.0
RENORM_EPSILON = 1e-3
_NEARLY_ONE = 0.999
_RULED_OUT = 20.0  # a score this far below the others is never drawn from their softmax


@functools.cache
def lines_of(planes: int, height: int, width: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The lines through each cell: along its row, its column and its diagonals.

    Returns [value, line] of positions in the flat board, where the one past its end stands for nothing,
    and [neighbour, line] with a 1 for those that are off the board. The lines are by direction, then by cell.
    """
    size, reach = planes * height * width * channels, min(REACH, max(height, width) - 1)
    cells = (
        np.arange(size)
        .reshape(planes, height, width, channels)
        .transpose(0, 3, 1, 2)
        .reshape(-1, height, width)
    )
    padded = np.pad(cells, ((0, 0), (reach, reach), (reach, reach)), constant_values=size)
    seen = np.array(
        [
            [
                padded[:, reach + far * down :, reach + far * right :][:, :height, :width]
                for down, right in DIRECTIONS
            ]
            for far in range(-reach, reach + 1)
        ]
    ).swapaxes(1, 2)
    lines = len(DIRECTIONS) * height * width
    return seen.reshape(-1, lines).astype(np.int32), (seen[:, 0] == size).reshape(-1, lines).astype(
        np.float32
    )


def board_lines(
    xp: Any,
    x: Any,
    *weights: Any,
    start: int,
    planes: int,
    height: int,
    width: int,
    channels: int,
    by_column: bool,
) -> Any:
    """Two layers: one finds the same patterns in every line, and one joins the four lines through a cell.

    Gives each cell's features or, with `by_column`, their sums down each column, and then the rest of `x`.
    The batch is the last axis on the way, so that gathering copies whole rows.
    """
    kernel, edges, bias, mixing, mixing_bias = weights
    (positions, is_outside), (features, joined) = lines_of(planes, height, width, channels), mixing.shape
    stop = start + planes * height * width * channels
    board = xp.transpose(xp.concatenate([x[:, start:stop], xp.zeros_like(x[:, :1])], axis=-1))
    seen = xp.reshape(xp.take(board, positions.ravel(), axis=0), (len(positions), -1))
    sums = (
        xp.reshape(kernel @ seen, (kernel.shape[0], positions.shape[1], -1))
        + (edges @ is_outside + bias[:, None])[..., None]
    )
    cells = xp.maximum(mixing @ xp.reshape(xp.maximum(sums, 0.0), (joined, -1)) + mixing_bias[:, None], 0.0)
    places = width if by_column else height * width
    summed = xp.sum(xp.reshape(cells, (features, height * width // places, places, -1)), axis=1)
    by_place = xp.reshape(xp.transpose(summed, (2, 1, 0)), (-1, places * features))
    return xp.concatenate([by_place, x[:, :start], x[:, stop:]], axis=-1)


def places_in_context(xp: Any, x: Any, kernel: Any, bias: Any, *, count: int, features: int) -> Any:
    """From what `board_lines` gave to [batch, place, ...]: a 1, its features, and a summary of all of `x`."""
    own = xp.reshape(x[:, : count * features], (-1, count, features))
    ones = xp.ones_like(own[:, :, :1])
    return xp.concatenate([ones, own, ones * xp.maximum(x @ kernel + bias, 0.0)[:, None]], axis=-1)


def linear(xp: Any, x: Any, kernel: Any, bias: Any, *deviations: Any, noise: Any = None) -> Any:
    """In training, a noisy layer's `noise(xp)` gives a factor for each input and then for each output."""
    mean = x @ kernel + bias
    if noise is None or (factors := noise(xp)) is None:
        return mean
    if factors.shape[0] not in (1, x.shape[0]):  # each item of a set is a row, with its environment's noise
        factors = xp.repeat(factors, x.shape[0] // factors.shape[0], axis=0)
    # Equations 10 and 11 of Fortunato et al. (2018), without forming the outer product of the factors.
    (kernel_sigma, bias_sigma), inputs = deviations, x.shape[-1]
    return mean + ((x * factors[:, :inputs]) @ kernel_sigma + bias_sigma) * factors[:, inputs:]


def batch_renorm(xp: Any, x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, batches: Any) -> Any:
    return (x - mean) * (gamma / xp.sqrt(variance + RENORM_EPSILON)) + beta


def first_entries(xp: Any, x: Any, *, count: int) -> Any:
    """An actor's own observation, without what only a central critic may see."""
    return x[:, :count]


def shared_log_std(xp: Any, x: Any, log_std: Any) -> Any:
    """Puts log deviations, which are the same in every state, after the means and any logits."""
    return xp.concatenate([x, xp.zeros_like(x[:, : log_std.shape[0]]) + log_std], axis=-1)


def bound_log_std(xp: Any, x: Any, *, size: int | None = None) -> Any:
    """Keeps the log deviations, the last `size` inputs or else half, where their exponentials are safe."""
    first = -size if size else x.shape[-1] // 2
    return xp.concatenate([x[:, :first], xp.clip(x[:, first:], *LOG_STD_BOUNDS)], axis=-1)


def inverse_tanh(xp: Any, x: Any, *, actions: int) -> Any:
    """Applies atanh to the first `actions` entries. Outside the range of tanh, it goes on with slope 1."""
    mean = x[:, :actions]
    within = xp.clip(mean, -_NEARLY_ONE, _NEARLY_ONE)
    inverse = 0.5 * xp.log((1 + within) / (1 - within)) + mean - within
    return inverse if x.shape[-1] == actions else xp.concatenate([inverse, x[:, actions:]], axis=-1)


def dueling(
    xp: Any, x: Any, *weights: Any, actions: int, per_action: int, noise: Sequence[Any] = (None, None)
) -> Any:
    """Equation 9 of Wang et al. (2016), "Dueling network architectures for deep reinforcement learning".

    The first half of the input and of the weights is the value's stream, and the second the advantages'.
    """
    half, each = x.shape[-1] // 2, len(weights) // 2
    value = linear(xp, x[:, :half], *weights[:each], noise=noise[0])
    advantage = linear(xp, x[:, half:], *weights[each:], noise=noise[1])
    advantage = xp.reshape(advantage, (-1, actions, per_action))
    centred = advantage - xp.sum(advantage, axis=1, keepdims=True) / actions
    return xp.reshape(value[:, None] + centred, (-1, actions * per_action))


def mean_of_atoms(xp: Any, x: Any, *, support: Any) -> Any:
    """From logits over `support`, along the last axis, to the distribution's mean."""
    odds = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return xp.sum(odds * support, axis=-1) / xp.sum(odds, axis=-1)


def mean_of_quantiles(xp: Any, x: Any) -> Any:
    return xp.sum(x, axis=-1) / x.shape[-1]


def constrained_values(xp: Any, x: Any, *, threshold: float) -> Any:
    """BCQ's scores, from action values followed by the logits of the logged policy.

    An action at least `threshold` times as likely as the likeliest keeps its value. The others rank below all
    of those, by their likelihood, in case a mask allows nothing else.
    """
    half = x.shape[-1] // 2
    values, logits = x[:, :half], x[:, half:]
    log_ratio = logits - xp.max(logits, axis=-1, keepdims=True)
    below_all = xp.min(values, axis=-1, keepdims=True) - _RULED_OUT + log_ratio
    return xp.where(xp.exp(log_ratio) >= threshold, values, below_all)


def lstm_step(xp: Any, x: Any, kernel: Any, bias: Any) -> Any:
    """From [features, output, cell] to the next [output, cell].

    Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000).
    """
    n = bias.shape[0] // 4
    sums, cell = x[:, :-n] @ kernel + bias, x[:, -n:]
    gates = 0.5 + 0.5 * xp.tanh(0.5 * sums[:, : 3 * n])  # the sigmoid
    write, forget, read = gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]
    cell = forget * cell + write * xp.tanh(sums[:, 3 * n :])
    return xp.concatenate([read * xp.tanh(cell), cell], axis=-1)


FORMULAS: dict[str, Callable[..., Any]] = {
    formula.__name__: formula
    for formula in (
        linear,
        batch_renorm,
        first_entries,
        shared_log_std,
        bound_log_std,
        inverse_tanh,
        dueling,
        mean_of_atoms,
        mean_of_quantiles,
        constrained_values,
        lstm_step,
        board_lines,
        places_in_context,
        pooled_sets,
        items_in_context,
        item_outputs,
    )
}
