"""Network layers as plain functions ("formulas"), shared by training, acting and exported graphs.

A formula's arguments are `xp`, the input, the layer's weights, and then options as keywords. `xp` is either
`numpy` or `keras.ops`, so a formula may use only what both provide, and must name each reduction's axis.
Checkpoints store the names of formulas and of their keywords, so do not rename them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coachlite.policy.set_formulas import item_outputs, items_in_context, pooled_sets

# A line through a board's cell extends this many cells each way, enough to cover any four in a row.
REACH = 3
DIRECTIONS = [(0, 1), (1, 0), (1, 1), (1, -1)]
LOG_STD_BOUNDS = -20.0, 2.0
RENORM_EPSILON = 1e-3
_NEARLY_ONE = 0.999
_RULED_OUT = 20.0  # a softmax practically never picks a score that is this far below the others


@functools.cache
def lines_of(planes: int, height: int, width: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the lines (row, column and two diagonals) through each cell of a board.

    The first array has the axes [value, line], and holds indices into the flattened board. A cell that is off
    the board gets the index one past the board's end. The second array has the axes [cell of the line, line],
    and is 1 where that cell is off the board. Lines are ordered by direction, and then by their central cell.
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
    is_outside = (seen[:, 0] == size).astype(np.float32)
    return seen.reshape(-1, lines).astype(np.int32), is_outside.reshape(-1, lines)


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
    """Encodes a game board with two layers.

    The first layer runs on the four lines through each cell: its row, its column and two diagonals. The
    second layer combines those four results into the cell's features.

    Returns each cell's features (summed over each column if `by_column`), followed by the rest of `x`.
    Intermediate arrays have the batch as their last axis, so that `take` copies contiguous rows.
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
    """Splits the output of `board_lines` into [batch, place, feature]. A place is a cell or a column.

    A place's output is a constant 1, the place's own features, and a summary of all of `x`. The 1 is there
    because `each_item` expects every item to start with a flag that marks it as present.
    """
    own = xp.reshape(x[:, : count * features], (-1, count, features))
    ones = xp.ones_like(own[:, :, :1])
    return xp.concatenate([ones, own, ones * xp.maximum(x @ kernel + bias, 0.0)[:, None]], axis=-1)


def linear(xp: Any, x: Any, kernel: Any, bias: Any, *deviations: Any, noise: Any = None) -> Any:
    """Applies a linear layer, which may be noisy.

    In a noisy layer, `noise(xp)` returns a random factor for each input, followed by one for each output.
    """
    mean = x @ kernel + bias
    if noise is None or (factors := noise(xp)) is None:
        return mean
    # `factors` has a row for each environment, but `x` may have a row for each item of a set. All the items
    # of one environment then get the same noise.
    if factors.shape[0] not in (1, x.shape[0]):
        factors = xp.repeat(factors, x.shape[0] // factors.shape[0], axis=0)
    # Equations 10 and 11 of Fortunato et al. (2018), without forming the outer product of the factors.
    (kernel_sigma, bias_sigma), inputs = deviations, x.shape[-1]
    return mean + ((x * factors[:, :inputs]) @ kernel_sigma + bias_sigma) * factors[:, inputs:]


def batch_renorm(xp: Any, x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, batches: Any) -> Any:
    return (x - mean) * (gamma / xp.sqrt(variance + RENORM_EPSILON)) + beta


def first_entries(xp: Any, x: Any, *, count: int) -> Any:
    """Keeps the first `count` entries, which hides a central critic's extra inputs from the actor."""
    return x[:, :count]


def shared_log_std(xp: Any, x: Any, log_std: Any) -> Any:
    """Appends the log standard deviations, which do not depend on the state, to each row."""
    return xp.concatenate([x, xp.zeros_like(x[:, : log_std.shape[0]]) + log_std], axis=-1)


def bound_log_std(xp: Any, x: Any, *, size: int | None = None) -> Any:
    """Clips the log standard deviations. They are the last `size` entries or, by default, the second half."""
    first = -size if size else x.shape[-1] // 2
    return xp.concatenate([x[:, :first], xp.clip(x[:, first:], *LOG_STD_BOUNDS)], axis=-1)


def inverse_tanh(xp: Any, x: Any, *, actions: int) -> Any:
    """Applies atanh to the first `actions` entries. Beyond ±0.999, the function continues with slope 1."""
    mean = x[:, :actions]
    within = xp.clip(mean, -_NEARLY_ONE, _NEARLY_ONE)
    inverse = 0.5 * xp.log((1 + within) / (1 - within)) + mean - within
    return inverse if x.shape[-1] == actions else xp.concatenate([inverse, x[:, actions:]], axis=-1)


def dueling(
    xp: Any, x: Any, *weights: Any, actions: int, per_action: int, noise: Sequence[Any] = (None, None)
) -> Any:
    """Combines the value and advantage streams of a dueling network (Wang et al., 2016, equation 9).

    The first halves of `x` and `weights` belong to the value stream, and the rest to the advantage stream.
    """
    half, each = x.shape[-1] // 2, len(weights) // 2
    value = linear(xp, x[:, :half], *weights[:each], noise=noise[0])
    advantage = linear(xp, x[:, half:], *weights[each:], noise=noise[1])
    advantage = xp.reshape(advantage, (-1, actions, per_action))
    centred = advantage - xp.sum(advantage, axis=1, keepdims=True) / actions
    return xp.reshape(value[:, None] + centred, (-1, actions * per_action))


def mean_of_atoms(xp: Any, x: Any, *, support: Any) -> Any:
    """Returns the mean of a distribution over the values in `support`. `x`'s last axis holds the logits."""
    odds = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return xp.sum(odds * support, axis=-1) / xp.sum(odds, axis=-1)


def mean_of_quantiles(xp: Any, x: Any) -> Any:
    return xp.sum(x, axis=-1) / x.shape[-1]


def constrained_values(xp: Any, x: Any, *, threshold: float) -> Any:
    """Returns BCQ's action scores. `x` holds the action values, followed by the logged policy's logits.

    An action keeps its value if it is at least `threshold` times as likely as the most likely action. The
    other actions get lower scores, ordered by likelihood, in case a mask allows only such actions.
    """
    half = x.shape[-1] // 2
    values, logits = x[:, :half], x[:, half:]
    log_ratio = logits - xp.max(logits, axis=-1, keepdims=True)
    below_all = xp.min(values, axis=-1, keepdims=True) - _RULED_OUT + log_ratio
    return xp.where(xp.exp(log_ratio) >= threshold, values, below_all)


def lstm_step(xp: Any, x: Any, kernel: Any, bias: Any) -> Any:
    """Runs one LSTM step. `x` is [features, output, cell], concatenated, and the result is [output, cell].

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
