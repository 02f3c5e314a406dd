"""The policy of a trained network: it standardises the observation, runs the network and picks an action.

A checkpoint's `description` is enough to rebuild this policy without the agent or TensorFlow. It is plain
data: the `prediction`, the layers of the `networks`, the `normalization` mode and the policy's `settings`.
"""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.forward import ACTIVATIONS, Layer, PlainNetwork, Step, step_of, without_noise
from coachlite.policy.normalization import RunningMoments, network_input
from coachlite.policy.policy import Choice, Policy, PolicySettings
from coachlite.policy.predictions import PREDICTIONS, Prediction
from coachlite.policy.set_formulas import observation_moments

State = dict[str, Any]


class NetworkPolicy(Policy):
    """Holds copies of an agent's weights and statistics, so it does not change when the agent learns."""

    def __init__(
        self,
        spaces: Spaces,
        settings: PolicySettings,
        prediction: Prediction,
        parts: dict[str, Any],
        normalizer: RunningMoments | None,
        phase: str = "test",
    ) -> None:
        """`parts` maps each name in `prediction.uses` to a network, or to other state that acting reads."""
        super().__init__(spaces, settings)
        self.prediction, self.parts, self.normalizer = prediction, parts, normalizer
        self._parts = SimpleNamespace(spaces=spaces, phase=phase, **parts)

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        if not self.settings.fixed_width:
            inputs = self.spaces.trimmed(inputs)
        if (observation := network_input(inputs.observation, self.normalizer)) is not inputs.observation:
            inputs = PolicyInput(observation, *inputs[1:])
        return self.prediction.choose(self._parts, inputs, exploration)

    def description(self, normalization: str) -> State | None:
        """Describes the policy in plain data. Returns None if acting needs TensorFlow or a user's code."""
        kind = type(self.prediction)
        networks = {name: part for name, part in self.parts.items() if isinstance(part, PlainNetwork)}
        if kind not in PREDICTIONS.values() or any(network.torsos for network in networks.values()):
            return None
        return {
            "prediction": {"kind": kind.__name__, **dataclasses.asdict(self.prediction)},
            "networks": {
                name: {part: list(map(without_noise, layers)) for part, layers in network.parts.items()}
                for name, network in networks.items()
            },
            "normalization": normalization,
            "settings": self.settings._asdict(),
        }

    @classmethod
    def from_state(cls, checkpoint: State) -> "NetworkPolicy":
        """Rebuilds a policy from the contents of `policy.npz`, whose `description` must not be None."""
        description, states = checkpoint["description"], checkpoint["parts"]
        spaces, fields = Spaces.from_state(checkpoint["spaces"]), dict(description["prediction"])
        prediction = PREDICTIONS[fields.pop("kind")](**fields)
        parts = dict.fromkeys(prediction.uses) | prediction.other_parts(states, description["normalization"])
        for name, layers in description["networks"].items():
            parts[name] = PlainNetwork(layers, states[name]["weights"] | states[name]["statistics"])
        normalizer = None
        if checkpoint["normalizer"]:
            normalizer = observation_moments(description["normalization"], spaces.observations)
            normalizer.set_state(checkpoint["normalizer"])
        return cls(spaces, PolicySettings(**description["settings"]), prediction, parts, normalizer)


def population(policy: NetworkPolicy, weights: Mapping[str, Mapping[str, np.ndarray]]) -> NetworkPolicy:
    """Returns a policy for a whole population, in which member i chooses the action for row i of a batch.

    `weights[network][name]` is an array of [member, ...]. All members share the weights that are not listed,
    and the observation statistics, which are taken from `policy`.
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
        if layer["kind"] == "dense" and x.ndim == 2:  # dense layers dominate the cost, so they are batched
            kernel, bias = weights
            return ACTIVATIONS[layer["activation"]]((x[:, None] @ kernel)[:, 0] + bias)
        return np.concatenate([member(row[None]) for member, row in zip(members, x, strict=True)])

    return step
