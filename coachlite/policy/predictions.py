"""From standardised observations, through an agent's networks, to what it says about the actions.

These are the only definitions of that. `parts` has the networks under the names in the agent's `acts_with`,
each with a `predict`: it is the agent in training, a checkpoint's arrays in a stored policy, and the graph's
layers in an export. `xp` is `numpy`, or `keras.ops` for an export.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    ActionLogits,
    ActionValues,
    EnsembleValues,
    GaussianAction,
    HybridAction,
    Output,
    PointAction,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration


@dataclass
class Prediction:
    """Its fields are plain data, which a checkpoint stores with the name of its class."""

    network_parts: ClassVar[tuple[str, ...]] = ("acting",)  # what it runs of each network

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        raise NotImplementedError

    def preferred(self, xp: Any, outputs: Any) -> Any:
        """From what `formula` gave to scores, an ensemble's [batch, head, action], or the best action."""
        return outputs

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return ActionValues(outputs, actions, mask)

    def predict(self, parts: Any, inputs: PolicyInput) -> Output:
        outputs = self.formula(np, parts, inputs.observation)
        return self.output(outputs, parts.spaces.actions, inputs.action_mask)

    def choose(
        self, parts: Any, inputs: PolicyInput, exploration: Exploration
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The actions, and any columns that learning needs."""
        return exploration.choose(self.predict(parts, inputs), inputs), {}


class Values(Prediction):
    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.q.predict(x)


@dataclass
class Ensemble(Prediction):
    """Bootstrapped DQN's heads."""

    heads: int
    has_prior: bool

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        values = parts.q.predict(x)
        return xp.swapaxes(values + parts.prior.predict(x) if self.has_prior else values, 1, 2)

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return EnsembleValues(outputs, actions, mask)

    def choose(
        self, parts: Any, inputs: PolicyInput, exploration: Exploration
    ) -> tuple[np.ndarray, dict[str, Any]]:
        action, action_info = super().choose(parts, inputs, exploration)
        exploration.rng.random((len(action), self.heads))  # the agent draws masks here, and both play alike
        return action, action_info


@dataclass
class FutureMeasurements(Prediction):
    """DFP's: how well the predicted measurements suit the goal. `x` ends in the present ones, if any."""

    goal: list[float]
    offset_weights: list[float]

    def __post_init__(self) -> None:
        weights = np.array(self.offset_weights, np.float32)
        self._goal, self._weights = np.array(self.goal, np.float32), weights / weights.sum()

    def worth(self, moments: Any) -> np.ndarray:
        """The paper's g, for a flat prediction. Predictions are in each measurement's standard deviations."""
        goal = self._goal * moments.deviation.astype(np.float32) if moments else self._goal
        return (self._weights[:, None] * goal).ravel()

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return xp.matmul(parts.predictor.predict(x), self.worth(parts.moments))

    def predict(self, parts: Any, inputs: PolicyInput) -> Output:
        if parts.moments:
            if inputs.measurements is None:
                raise ValueError(
                    "This DFP agent acts on the environment's measurements: pass `measurements`."
                )
            both = [inputs.observation, parts.moments.standardize(inputs.measurements)]
            inputs = inputs._replace(observation=np.concatenate(both, -1))
        return super().predict(parts, inputs)


@dataclass
class EpisodicValues(Prediction):
    """NEC's, in NumPy only."""

    neighbors: int

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.dictionaries.lookup(parts.embedding.predict(x), counts_as_use=parts.phase != "test")


class DeterministicActor(Prediction):
    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return parts.policy.predict(x)

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return PointAction(outputs)


@dataclass
class QuadraticPeak(DeterministicActor):
    """NAF's best action, which comes first among its network's outputs."""

    size: int

    def formula(self, xp: Any, parts: Any, x: Any) -> Any:
        return xp.tanh(parts.q.predict(x)[:, : self.size])


@dataclass
class StochasticPolicy(Prediction):
    """Logits, or `size` means followed by as many log deviations. `HybridAction` tells of that one."""

    size: int
    distribution: str  # logits, gaussian, squashed or hybrid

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


@dataclass
class RecurrentPolicy(StochasticPolicy):
    """Its state is the LSTM's output beside its cell, and is kept by the exploration."""

    units: int

    network_parts = ("body", "lstm", "actor")

    def step(self, xp: Any, parts: Any, x: Any, state: Any) -> tuple[Any, Any]:
        """The actor's outputs, and the state after them."""
        predict = parts.policy.predict
        state = predict(xp.concatenate([predict(x, "body"), state], axis=-1), "lstm")
        return predict(self.actor_inputs(xp, x, state[:, : self.units]), "actor"), state

    def actor_inputs(self, xp: Any, x: Any, memory: Any) -> Any:
        return memory

    def choose(
        self, parts: Any, inputs: PolicyInput, exploration: Exploration
    ) -> tuple[np.ndarray, dict[str, Any]]:
        remembers = (~inputs.episode_start).astype(np.float32)
        if (state := exploration.recurrent_state) is None:
            state = np.zeros((len(remembers), 2 * self.units), np.float32)
        outputs, exploration.recurrent_state = self.step(
            np, parts, inputs.observation, state * remembers[:, None]
        )
        output = self.output(outputs, parts.spaces.actions, inputs.action_mask)
        return exploration.choose(output, inputs), {"recurrent_state": state, "remembers": remembers}


class RecurrentSelection(RecurrentPolicy):
    """The memory holds only a summary of the set, so the actor is shown the items too."""

    def actor_inputs(self, xp: Any, x: Any, memory: Any) -> Any:
        return xp.concatenate([x, memory], axis=-1)


PREDICTIONS: dict[str, type[Prediction]] = {
    kind.__name__: kind
    for kind in (
        Values,
        Ensemble,
        FutureMeasurements,
        EpisodicValues,
        DeterministicActor,
        QuadraticPeak,
        StochasticPolicy,
        RecurrentPolicy,
        RecurrentSelection,
    )
}
