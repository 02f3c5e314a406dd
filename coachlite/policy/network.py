"""A policy that acts from a checkpoint's `policy.npz` alone.

The checkpoint's `description` is plain data: the `prediction` with its fields, the layers of the `networks`
that it runs, the rules of `normalization`, and the `settings` of a `Policy`. It is None for a policy that
needs TensorFlow, or code of the user's.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.observations import Observations, scaled
from coachlite.policy.dictionaries import Dictionaries
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.forward import StoredNetwork
from coachlite.policy.normalization import RunningMoments, observation_moments, running_moments
from coachlite.policy.policy import Policy, PolicySettings
from coachlite.policy.predictions import PREDICTIONS, EpisodicValues, Prediction

State = dict[str, Any]


def description_of(
    prediction: Prediction, networks: State, normalization: str, settings: PolicySettings
) -> State:
    return {
        "prediction": {"kind": type(prediction).__name__, **dataclasses.asdict(prediction)},
        "networks": networks,
        "normalization": normalization,
        "settings": settings._asdict(),
    }


class NetworkPolicy(Policy):
    """Acts as the agent did in evaluation, number for number."""

    @classmethod
    def from_state(cls, checkpoint: State) -> "NetworkPolicy":
        return cls(checkpoint)

    def __init__(self, checkpoint: State) -> None:
        description, states = checkpoint["description"], checkpoint["parts"]
        super().__init__(Spaces.from_state(checkpoint["spaces"]), PolicySettings(**description["settings"]))
        fields = dict(description["prediction"])
        self._prediction = PREDICTIONS[fields.pop("kind")](**fields)
        self.normalizer = _moments(description, checkpoint["normalizer"], self.spaces.observations)
        self._parts = SimpleNamespace(
            spaces=self.spaces,
            phase="test",
            moments=_moments(description, states.get("moments")),
            **{name: StoredNetwork(parts, states[name]) for name, parts in description["networks"].items()},
        )
        if isinstance(self._prediction, EpisodicValues):
            stored = states["dictionaries"]
            self._parts.dictionaries = Dictionaries(
                **stored["weights"],
                counts=np.count_nonzero(stored["last_used"], -1),
                neighbors=self._prediction.neighbors,
            )

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]:
        if self.spaces.observations.sets:
            inputs = self.spaces.trimmed(inputs)
        observation = scaled(inputs.observation)
        if self.normalizer:
            observation = self.normalizer.standardize(observation)
        return self._prediction.choose(self._parts, inputs._replace(observation=observation), exploration)


def _moments(
    description: State, state: State | None, observations: Observations | None = None
) -> RunningMoments | None:
    if not state:
        return None
    if observations and observations.sets:
        moments = observation_moments(description["normalization"], observations)
    else:
        moments = running_moments(description["normalization"], state["mean"].shape)
    moments.set_state(state)
    return moments
