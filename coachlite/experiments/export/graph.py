"""All that `Policy.act` does, from raw observations to the environment's action, as one graph."""

import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.environments.spaces.actions import ContinuousActions, DiscreteActions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import holds_mask
from coachlite.errors import PresetError
from coachlite.experiments.export.images import filtered_image
from coachlite.experiments.export.interface import PREDICTION, Interface, Part, is_filtered_image
from coachlite.networks.backend import keras_defaults
from coachlite.networks.network import Network
from coachlite.policy.normalization import SetMoments
from coachlite.policy.predictions import EpisodicValues, FutureMeasurements, Prediction, RecurrentPolicy

_CALLS_TO_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class PolicyGraph:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        prediction = self._prediction = _prediction_of(agent)
        self._parts = SimpleNamespace(**{name: _in_graph(part) for name, part in vars(agent).items()})
        self.interface = Interface(
            agent,
            measurements=self._parts.moments if isinstance(prediction, FutureMeasurements) else None,
            memory_size=2 * prediction.units if isinstance(prediction, RecurrentPolicy) else 0,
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
        agent, interface, actions = self.agent, self.interface, self.agent.spaces.actions
        inputs = {port.name: tensor for port, tensor in zip(interface.inputs, tensors, strict=True)}
        values, state = self._filtered(inputs), []
        mask = (
            _mask_in(agent.spaces, values) if agent.spaces.mask_in_observation else inputs.get("action_mask")
        )
        if interface.stack_size:
            values, stack = _stacked(values, inputs["state"][:, : interface.stack_size])
            state.append(stack)
        observations, normalizer = agent.spaces.observations, agent.normalizer
        if values:
            x = tf.concat(list(map(_encoded, observations.ordinary, values)), -1)
            if normalizer:
                moments = normalizer.ordinary if isinstance(normalizer, SetMoments) else normalizer
                x = moments.standardize(x, tf)
        if observations.sets:
            slots, mask = self._sets(inputs, mask)
            x = tf.concat([x, slots], -1) if values else slots
        if interface.measurements:
            x = tf.concat([x, interface.measurements.standardize(inputs["measurements"], tf)], -1)

        if isinstance(self._prediction, RecurrentPolicy):
            memory = inputs["state"][:, interface.stack_size :]
            x, memory = self._prediction.step(keras.ops, self._parts, x, memory)
            state.append(memory)
        else:
            x = self._prediction.formula(keras.ops, self._parts, x)
        prediction = self._prediction.preferred(keras.ops, x)

        outputs = {
            port.name: tf.reshape(tf.cast(action, port.dtype), [-1, *port.shape])
            for port, action in zip(interface.actions, _by_leaf(actions, prediction, mask), strict=True)
        }
        return outputs | {PREDICTION: prediction} | ({"next_state": tf.concat(state, -1)} if state else {})

    def _sets(self, inputs: dict[str, tf.Tensor], mask: Any) -> tuple[tf.Tensor, Any]:
        """The flat, standardised slots, of which there is at least one, and the mask that goes with them."""
        spaces, normalizer, places = self.agent.spaces, self.agent.normalizer, []
        count = functools.reduce(
            tf.maximum, [tf.shape(inputs[each.items[0].name])[1] for each in self.interface.sets], 1
        )
        for number, (each, ports) in enumerate(
            zip(spaces.observations.sets, self.interface.sets, strict=True)
        ):
            columns = [
                tf.reshape(_padded(inputs[port.name], count), [-1, math.prod(port.shape[1:])])
                for port in ports.items
            ]
            items = tf.concat(list(map(_encoded, each.items.parts, columns)), -1)
            if isinstance(normalizer, SetMoments):
                items = normalizer.items[number].standardize(items, tf)
            present = tf.range(count) < tf.cast(inputs[ports.length.name], tf.int32)[:, None]
            items = tf.reshape(
                tf.concat([tf.ones_like(items[:, :1]), items], -1), [-1, count, 1 + items.shape[1]]
            )
            places.append(tf.where(present[..., None], items, 0.0))
            if each.part["path"] == spaces.actions.selects:  # where nothing is allowed, the first index wins
                mask = present if mask is None else present & (_padded(mask[:, :count], count) > 0)
        return tf.reshape(tf.concat(places, -1), [-1, count * spaces.observations.slot_size]), mask

    def _filtered(self, inputs: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        """The flat values of each part, in the order in which the network takes them."""
        interface, by_path = self.interface, {}
        for part, port in zip(interface.parts, interface.observations, strict=True):
            values = tf.cast(inputs[port.name], tf.float32)
            if interface.filters and is_filtered_image(part):
                values = filtered_image(values, interface.filters)
            by_path[tuple(part["path"])] = tf.reshape(values, [-1, math.prod(values.shape[1:])])
        return [by_path[tuple(part["path"])] for part in self.agent.spaces.observations.ordinary]


def _prediction_of(agent: Any) -> Prediction:
    predict = type(agent).predict
    if not predict.__module__.startswith("coachlite."):
        reason = f"it acts through {predict.__qualname__}, which is Python that the exporter does not know"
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
    """A network, as one whose `predict` takes tensors."""
    if not isinstance(attribute, Network):
        return attribute
    return SimpleNamespace(predict=lambda x, part="acting": attribute.run_layers([attribute.part(part)], x))


def _stacked(newest: list[tf.Tensor], state: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Each part's stack, and the next state. An episode's first observation fills the whole stack."""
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
    """From the parts' flat values. Of frames that the caller stacked, the newest counts."""
    flags = [
        each for part, each in zip(spaces.observations.ordinary, values, strict=True) if holds_mask(part)
    ]
    frames = sum(each.shape[1] for each in flags) // spaces.actions.size
    return tf.not_equal(tf.concat([each[:, -each.shape[1] // frames :] for each in flags], -1), 0)


def _encoded(part: Part, values: tf.Tensor) -> tf.Tensor:
    if part["kind"] != "choices":
        return values / 255 if part["kind"] == "image" else values
    sizes = part["sizes"]
    choices = np.concatenate([start + np.arange(n) for start, n in zip(part["starts"], sizes, strict=True)])
    repeated = tf.gather(values, np.repeat(np.arange(len(sizes)), sizes), axis=1)
    return tf.cast(tf.equal(repeated, choices.astype(np.float32)), tf.float32)


def _padded(items: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """As float32, with zeros added along the second axis."""
    paddings = [[0, 0], [0, count - tf.shape(items)[1]], *[[0, 0]] * (items.shape.rank - 2)]
    return tf.pad(tf.cast(items, tf.float32), paddings)


def _by_leaf(actions: Any, prediction: tf.Tensor, mask: tf.Tensor | None) -> Iterator[tf.Tensor]:
    """Each leaf's flat values, in the environment's terms."""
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
    """Along the second axis."""
    return tf.range(tf.cast(tf.shape(scores)[1], tf.int64))


def _best(actions: DiscreteActions, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if scores.shape.rank == 3:
        scores, mask = _vote(scores, mask)
    allowed = _allowed(scores, mask)
    parts = tf.split(allowed, actions.sizes, -1) if len(actions.sizes) > 1 else [allowed]
    return tf.stack([tf.argmax(part, -1) for part in parts], -1)


def _vote(heads: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """The heads' mean values, and a mask of the actions that most of them choose."""
    choices = tf.argmax(_allowed(heads, None if mask is None else mask[:, None]), -1)
    votes = tf.reduce_sum(tf.cast(tf.equal(choices[..., None], _positions(heads[:, 0])), tf.float32), 1)
    return tf.reduce_mean(heads, 1), tf.equal(votes, tf.reduce_max(votes, -1, keepdims=True))


def _allowed(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return scores if mask is None else tf.where(mask, scores, tf.float32.min)


def _scaled(actions: ContinuousActions, action: tf.Tensor) -> tf.Tensor:
    # Some runtimes have no float64, so only the actions that need it get it.
    dtype = np.float32 if actions.low.dtype == np.float32 else np.float64
    centre, half_range, low, high = (
        np.ravel(each).astype(dtype)
        for each in (actions.centre, actions.half_range, actions.low, actions.high)
    )
    scaled = tf.cast(action, dtype) * half_range + centre
    return tf.minimum(tf.maximum(scaled if actions.low.dtype.kind == "f" else tf.round(scaled), low), high)


def _require_no_python(graph: Any) -> None:
    """Such a graph would pass the check, since the function that it calls lives in this process."""
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    if any(node.op in _CALLS_TO_PYTHON for node in nodes):
        raise PresetError(
            "The policy cannot be exported: one of its layers calls Python, through np_function, "
            "tf.numpy_function or tf.py_function. Write that layer with keras.ops."
        )
