"""From standardised observations, through an agent's networks, to what it says about the actions.

`parts` holds the networks by the names in `uses`. They are plain networks in a policy, the agent's own in a
user's hook, and Keras layers in an export. `xp` is `numpy`, or `keras.ops` in an export.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    ActionLogits,
    ActionValues,
    GaussianAction,
    HybridAction,
    Output,
    PointAction,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Choice


@dataclass
class Prediction:
    """Its fields are plain data, which a checkpoint stores with the name of its class."""

    uses: ClassVar[tuple[str, ...]] = ("q",)  # the agent's attributes that it reads

    @property
    def memory_size(self) -> int:
        return 0

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        raise NotImplementedError

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        """The outputs, and a recurrent policy's memory after them."""
        return self.formula(xp, parts, x), None

    def other_parts(self, states: dict[str, Any], normalization: str) -> dict[str, Any]:
        """The parts that are not networks, from their states in a checkpoint."""
        return {}

    def preferred(self, xp: Any, outputs: Any) -> Any:
        """What a greedy action is chosen from: scores, an ensemble's [batch, head, action], or the action."""
        return outputs

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return ActionValues(outputs, actions, mask)

    def predict(self, parts: Any, inputs: PolicyInput) -> Output:
        outputs, _ = self.step(np, parts, inputs.observation, inputs.measurements, None)
        return self.output(outputs, parts.spaces.actions, inputs.action_mask)

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """The actions, and any columns that learning needs."""
        return exploration.choose(self.predict(parts, inputs), inputs), {}


class Values(Prediction):
    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.q.predict(x)


class DeterministicActor(Prediction):
    uses = ("policy",)

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.policy.predict(x)

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return PointAction(outputs)


@dataclass
class StochasticPolicy(Prediction):
    """Logits, or `size` means followed by as many log deviations, or the layout of a `HybridAction`."""

    size: int
    distribution: str  # logits, gaussian, squashed or hybrid

    uses = ("policy",)

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.policy.predict(x)

    def preferred(self, xp: Any, outputs: Any) -> Any:
        if self.distribution == "logits":
            return outputs
        means = outputs[:, : -self.size]
        return xp.tanh(means) if self.distribution == "squashed" else means

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        if self.distribution == "logits":
            return ActionLogits(outputs, actions, mask)
        if self.distribution == "hybrid":
            return HybridAction(outputs[:, : -self.size], outputs[:, -self.size :], actions, mask)
        gaussian = SquashedGaussianAction if self.distribution == "squashed" else GaussianAction
        return gaussian(outputs[:, : self.size], outputs[:, self.size :])
