"""Builds one TensorFlow graph that does what `Policy.act` does, from raw observation to action."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.config.env import CropSettings, EnvSettings, FilterSettings
from coachlite.environments.spaces.actions import ContinuousActions, DiscreteActions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import holds_mask, newest_frame
from coachlite.errors import PresetError
from coachlite.experiments.export.formats import PREDICTION
from coachlite.experiments.export.interface import Interface, is_filtered_image
from coachlite.experiments.export.sets import Part
from coachlite.networks.backend import keras_defaults
from coachlite.networks.network import Network
from coachlite.policy.network import NetworkPolicy
from coachlite.policy.predictions import EpisodicValues, Prediction

_CALLS_TO_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# The BT.601 weights of red, green and blue. As multiples of 2**-15, they give exact sums in float32.
_GREY_WEIGHTS = np.array([9798, 19235, 3735]) / 2**15
_LEAST_OVERLAP = 1e-3


class PolicyGraph:
    def __init__(self, agent: Agent, policy: NetworkPolicy) -> None:
        """Traces the graph. The spaces and normaliser come from `policy`, and the layers from `agent`."""
        self._policy, self._prediction = policy, _prediction_of(agent)
        parts = {name: _in_graph(getattr(agent, name)) for name in self._prediction.uses}
        self._parts = SimpleNamespace(**parts)
        self.interface = Interface(
            policy.spaces,
            agent.tuning_parameters.env or EnvSettings(),
            agent.tuning_parameters.visualization.disclose,
            measurements=parts.get("moments"),
            memory_size=self._prediction.memory_size,
        )
        self.signature = [
            tf.TensorSpec(
                [None, *(None if isinstance(axis, str) else axis for axis in port.shape)],
                port.dtype,
                port.name,
            )
            for port in self.interface.inputs
        ]
        self.function = tf.function(self._act, input_signature=self.signature, autograph=False)
        traced = self.function.get_concrete_function()
        self.variables = list(traced.variables)
        _require_no_python(traced.graph.as_graph_def())

    @keras_defaults()
    def _act(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        interface, spaces, normalizer = self.interface, self._policy.spaces, self._policy.normalizer
        inputs = {port.name: tensor for port, tensor in zip(interface.inputs, tensors, strict=True)}
        values, state = self._filtered(inputs), []
        mask = _mask_in(spaces, values) if spaces.mask_in_observation else inputs.get("action_mask")
        if interface.stack_size:
            values, stack = _stacked(values, inputs["state"][:, : interface.stack_size])
            state.append(stack)
        slots, mask = interface.set_inputs.slots(inputs, mask, _encoded)
        x = tf.concat([*map(_encoded, spaces.observations.ordinary, values), *slots], -1)
        x = normalizer.standardize(x, tf) if normalizer else x

        memory = inputs["state"][:, interface.stack_size :] if self._prediction.memory_size else None
        x, memory = self._prediction.step(keras.ops, self._parts, x, inputs.get("measurements"), memory)
        state += [] if memory is None else [memory]
        prediction = self._prediction.preferred(keras.ops, x)

        outputs = {
            port.name: tf.reshape(tf.cast(action, port.dtype), [-1, *port.shape])
            for port, action in zip(
                interface.actions, _by_leaf(spaces.actions, prediction, mask), strict=True
            )
        }
        return outputs | {PREDICTION: prediction} | ({"next_state": tf.concat(state, -1)} if state else {})

    def _filtered(self, inputs: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        """Filters and flattens each part of the observation, in the order that the network expects."""
        interface, by_path = self.interface, {}
        for part, port in zip(interface.parts, interface.observations, strict=True):
            values = tf.cast(inputs[port.name], tf.float32)
            if interface.filters and is_filtered_image(part):
                values = filtered_image(values, interface.filters)
            by_path[tuple(part["path"])] = tf.reshape(values, [-1, math.prod(values.shape[1:])])
        return [by_path[tuple(part["path"])] for part in interface.spaces.observations.ordinary]


def _prediction_of(agent: Any) -> Prediction:
    if predict := agent.own_hooks().get("predict"):
        reason = f"it acts through {predict}, which is Python that the exporter does not know"
    elif isinstance(agent.prediction, EpisodicValues):
        reason = (
            "it averages the nearest entries of its dictionaries, and which are nearest turns on "
            "rounding, so another runtime would not give the same values"
        )
    else:
        return agent.prediction
    raise PresetError(
        f"{agent.settings.type} cannot be exported: {reason}. coachlite.load_policy can run it."
    )


def _in_graph(attribute: Any) -> Any:
    """Wraps a network so that its `predict` takes tensors. Any other attribute is returned unchanged."""
    if not isinstance(attribute, Network):
        return attribute
    return SimpleNamespace(predict=lambda x, part="acting": attribute.run_layers([attribute.part(part)], x))


def _stacked(newest: list[tf.Tensor], state: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Returns the stacked frames for each part of the observation, and the next value of `state`.

    At an episode's first step, the whole stack is filled with the first frame.
    """
    widths, has_begun = [part.shape[1] for part in newest], state[:, -1:]
    count = (state.shape[1] - 1) // sum(widths)
    earlier = tf.split(state[:, :-1], [count * width for width in widths], -1)
    stacks = [
        tf.concat([tf.where(has_begun > 0, frames, tf.tile(part, [1, count])), part], -1)
        for frames, part in zip(earlier, newest, strict=True)
    ]
    kept = [stack[:, width:] for stack, width in zip(stacks, widths, strict=True)]
    return stacks, tf.concat([*kept, tf.ones_like(has_begun)], -1)


def _mask_in(spaces: Spaces, values: list[tf.Tensor]) -> tf.Tensor:
    """Extracts the action mask from the observation. If frames are stacked, the newest frame is used."""
    flags = [
        each for part, each in zip(spaces.observations.ordinary, values, strict=True) if holds_mask(part)
    ]
    return tf.not_equal(tf.concat(newest_frame(flags, spaces.actions.size), -1), 0)


def _encoded(part: Part, values: tf.Tensor) -> tf.Tensor:
    if part["kind"] != "choices":
        return values / 255 if part["kind"] == "image" else values
    sizes = part["sizes"]
    choices = np.concatenate([start + np.arange(n) for start, n in zip(part["starts"], sizes, strict=True)])
    repeated = tf.gather(values, np.repeat(np.arange(len(sizes)), sizes), axis=1)
    return tf.cast(tf.equal(repeated, choices.astype(np.float32)), tf.float32)


def _by_leaf(actions: Any, prediction: tf.Tensor, mask: tf.Tensor | None) -> Iterator[tf.Tensor]:
    """Yields the greedy action for each leaf of a nested action space.

    Each action is flattened, and is in the environment's units.
    """
    scores = values = prediction
    if actions.kind == "hybrid":
        each = 1 + actions.continuous.size
        by_choice = tf.reshape(prediction, [-1, tf.shape(prediction)[1] // each, each])
        scores = by_choice[..., 0]
    chosen: Any = _best(actions.discrete, scores, mask) if actions.discrete else None
    if actions.kind == "hybrid":
        picked = tf.equal((chosen + actions.discrete.offsets)[..., None], _positions(by_choice))
        values = tf.cast(picked, tf.float32) @ by_choice[..., 1:]
        values = tf.reduce_mean(values, 1)
    choices_used = values_used = 0
    for _, leaf in actions.leaves:
        if leaf.discrete:
            yield chosen[:, choices_used : (choices_used := choices_used + len(leaf.sizes))] + leaf.starts
        else:
            yield _scaled(leaf, values[:, values_used : (values_used := values_used + leaf.size)])


def _positions(scores: tf.Tensor) -> tf.Tensor:
    """Returns 0, 1, ..., n - 1, where n is the length of the second axis."""
    return tf.range(tf.cast(tf.shape(scores)[1], tf.int64))


def _best(actions: DiscreteActions, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if scores.shape.rank == 3:
        scores, mask = _vote(scores, mask)
    allowed = _allowed(scores, mask)
    parts = tf.split(allowed, actions.sizes, -1) if len(actions.sizes) > 1 else [allowed]
    return tf.stack([tf.argmax(part, -1) for part in parts], -1)


def _vote(heads: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean value over an ensemble's heads, and a mask of the actions with the most votes."""
    choices = tf.argmax(_allowed(heads, None if mask is None else mask[:, None]), -1)
    votes = tf.reduce_sum(tf.cast(tf.equal(choices[..., None], _positions(heads[:, 0])), tf.float32), 1)
    return tf.reduce_mean(heads, 1), tf.equal(votes, tf.reduce_max(votes, -1, keepdims=True))


def _allowed(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return scores if mask is None else tf.where(mask, scores, tf.float32.min)


def _scaled(actions: ContinuousActions, action: tf.Tensor) -> tf.Tensor:
    # Some runtimes lack float64, so float64 is used only if the action space is not float32.
    dtype = np.float32 if actions.low.dtype == np.float32 else np.float64
    centre, half_range, low, high = (
        np.ravel(each).astype(dtype)
        for each in (actions.centre, actions.half_range, actions.low, actions.high)
    )
    scaled = tf.cast(action, dtype) * half_range + centre
    return tf.minimum(tf.maximum(scaled if actions.low.dtype.kind == "f" else tf.round(scaled), low), high)


def _require_no_python(graph: Any) -> None:
    """Refuses a graph that calls Python. Such a graph works in this process, but fails in any other."""
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    if any(node.op in _CALLS_TO_PYTHON for node in nodes):
        raise PresetError(
            "The policy cannot be exported: one of its layers calls Python, through np_function, "
            "tf.numpy_function or tf.py_function. Write that layer with keras.ops."
        )


def filtered_image(image: tf.Tensor, settings: FilterSettings) -> tf.Tensor:
    """Applies `env.filters`, giving [batch, height, width, channels]. Rounding matches OpenCV exactly."""
    crop, (_, height, width, *channels) = settings.crop or CropSettings(), image.shape
    image = tf.reshape(image, [-1, height, width, math.prod(channels)])
    image = image[:, crop.top : height - crop.bottom, crop.left : width - crop.right]
    if settings.grey and channels in ([3], [4]):
        image = tf.floor(tf.reduce_sum(image[..., :3] * _GREY_WEIGHTS, -1, keepdims=True) + 0.5)
    return _shrunk(image, *settings.resize) if settings.resize else image


def _shrunk(image: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Shrinks an image. Each new pixel is the mean of the area that it covers."""
    _, old_height, old_width, channels = image.shape
    if old_height % height or old_width % width:
        return tf.round(_averaged(_averaged(image, width, axis=2), height, axis=1))
    rows, columns = old_height // height, old_width // width
    sums = tf.reduce_sum(tf.reshape(image, [-1, height, rows, width, columns, channels]), [2, 4])
    means = sums * (1 / (rows * columns))
    rounds_halves_up = rows == columns == 2 and channels != 2
    return tf.floor(means + 0.5) if rounds_halves_up else tf.round(means)


def _averaged(image: tf.Tensor, length: int, *, axis: int) -> tf.Tensor:
    """Shrinks one axis by averaging. Pixels are added in OpenCV's order, to match OpenCV's rounding."""
    old_length = image.shape[axis]
    span = old_length / length
    start, total = span * np.arange(length), 0.0
    for offset in range(math.ceil(span) + 1):
        source = start.astype(int) + offset
        overlap = np.minimum(source + 1, start + span) - np.maximum(source, start)
        share = np.where(overlap > _LEAST_OVERLAP, overlap / span, 0).reshape(-1, *[1] * (3 - axis))
        total += tf.gather(image, np.minimum(source, old_length - 1), axis=axis) * share
    return total
