"""How each kind of agent runs its networks on standardised observations, and what the outputs mean.

`parts` is an object with an attribute for each name in `Prediction.uses`. The attributes are NumPy networks
in a policy, the agent's `Network`s in a user's hook, and Keras layers in an export. `xp` is `keras.ops` in
an export, and `numpy` otherwise.
"""

from collections.abc import Callable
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
from coachlite.policy.normalization import running_moments
from coachlite.policy.policy import Choice

DELTA = 1e-3  # the delta in NEC's kernel (equation 5 of its paper)
FAR = np.float32(1e30)  # the distance given to the unused entries of NEC's dictionaries


@dataclass
class Prediction:
    """Runs an agent's networks for acting. A checkpoint stores the class's name and its dataclass fields."""

    uses: ClassVar[tuple[str, ...]] = ("q",)  # the names of the agent's attributes that acting reads

    @property
    def memory_size(self) -> int:
        return 0

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        """Returns the networks' outputs, and the next hidden state (None unless the policy is recurrent)."""
        return getattr(parts, self.uses[0]).predict(x), None

    def other_parts(self, states: dict[str, Any], normalization: str) -> dict[str, Any]:
        """Rebuilds the attributes in `uses` that are not networks, from their states in a checkpoint."""
        return {}

    def preferred(self, xp: Any, outputs: Any) -> Any:
        """Returns what an exported model acts on: the scores of discrete actions, or a continuous action."""
        return outputs

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return ActionValues(outputs, actions, mask)

    def predict(self, parts: Any, inputs: PolicyInput) -> Output:
        outputs, _ = self.step(np, parts, inputs.observation, inputs.measurements, None)
        return self.output(outputs, parts.spaces.actions, inputs.action_mask)

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """Returns the actions, and a dict of extra arrays to store with the transitions for learning."""
        return exploration.choose(self.predict(parts, inputs), inputs), {}


class Values(Prediction):
    """Action values, read directly from the network `q`."""


class DeterministicActor(Prediction):
    uses = ("policy",)

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return PointAction(outputs)


@dataclass
class StochasticPolicy(Prediction):
    """A distribution over actions, read from the network `policy`.

    For discrete actions, the network outputs logits. For continuous actions, it outputs `size` means followed
    by `size` log standard deviations. For actions with both kinds of part, see `HybridAction`.
    """

    size: int
    distribution: str  # logits, gaussian, squashed or hybrid

    uses = ("policy",)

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
class Ensemble(Prediction):
    """The action values of Bootstrapped DQN's heads, as [batch, head, action]."""

    heads: int
    has_prior: bool
    mask_probability: float = 1.0  # the probability that a given head learns from a given transition

    uses = ("q", "prior")

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        values = parts.q.predict(x)
        return xp.swapaxes(values + parts.prior.predict(x) if self.has_prior else values, 1, 2), None

    def output(self, outputs: np.ndarray, actions: Any, mask: np.ndarray | None) -> Output:
        return EnsembleValues(outputs, actions, mask)

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        action, _ = super().choose(parts, inputs, exploration)
        return action, self.drawn_columns(len(action), exploration.rng)

    def drawn_columns(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"bootstrap_mask": rng.random((count, self.heads)) < self.mask_probability}


@dataclass
class FutureMeasurements(Prediction):
    """DFP's action scores: each action's predicted future measurements, weighted by the goal."""

    goal: list[float]
    offset_weights: list[float]

    uses = ("predictor", "moments")

    def __post_init__(self) -> None:
        weights = np.array(self.offset_weights, np.float32)
        self._goal, self._weights = np.array(self.goal, np.float32), weights / weights.sum()

    def worth(self, moments: Any) -> np.ndarray:
        """Returns the weight of each entry of a flattened prediction (the vector g in the DFP paper).

        Predictions are in standard deviations of each measurement, so the goal is converted to those units.
        """
        goal = self._goal * moments.deviation.astype(np.float32) if moments else self._goal
        return (self._weights[:, None] * goal).ravel()

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        if parts.moments:
            if measurements is None:
                raise ValueError(
                    "This DFP agent acts on the environment's measurements: pass `measurements`."
                )
            x = xp.concatenate([x, parts.moments.standardize(measurements, xp)], axis=-1)
        return xp.matmul(parts.predictor.predict(x), self.worth(parts.moments)), None

    def other_parts(self, states: dict[str, Any], normalization: str) -> dict[str, Any]:
        if not (state := states.get("moments")):
            return {}
        moments = running_moments(normalization, state["mean"].shape)
        moments.set_state(state)
        return {"moments": moments}


class Dictionaries:
    """NEC's dictionaries in NumPy, one for each action. `counts[action]` is the number of entries in use."""

    def __init__(
        self,
        *,
        keys: np.ndarray,
        values: np.ndarray,
        counts: np.ndarray,
        neighbors: int,
        on_use: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        """During training, `on_use` is called with the indices of the entries that each lookup has read."""
        width, self._on_use = max(counts.max(), neighbors), on_use
        self._keys, self._values, self._counts, self._neighbors = keys[:, :width], values, counts, neighbors
        free = np.arange(width) >= counts[:, None]
        self._squares = np.where(free, FAR, np.einsum("ack,ack->ac", self._keys, self._keys))
        self._each_action = np.arange(len(counts))[:, None]

    def nearest(self, key: np.ndarray) -> np.ndarray:
        """Returns the indices of the stored keys that are nearest to `key`, as [batch, action, neighbor]."""
        farness = self._squares - 2 * (self._keys @ key.T).transpose(2, 0, 1)
        return farness.argpartition(self._neighbors - 1)[..., : self._neighbors]

    def mean_value(self, key: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Returns the kernel-weighted mean of the values at the indices `slots`.

        See equations 1 and 2 of the NEC paper. An action whose dictionary is empty gets 0.
        """
        entries, filled = (self._each_action, slots), slots < self._counts[:, None]
        offsets = key[:, None, None] - self._keys[entries]
        kernel = filled / (np.einsum("bank,bank->ban", offsets, offsets) + np.float32(DELTA))
        return (kernel * self._values[entries]).sum(-1) / np.maximum(kernel.sum(-1), 1 / FAR)

    def lookup(self, key: np.ndarray, *, counts_as_use: bool = False) -> np.ndarray:
        slots = self.nearest(key)
        if counts_as_use and self._on_use:
            self._on_use(slots)
        return self.mean_value(key, slots)


@dataclass
class EpisodicValues(Prediction):
    """NEC's action values, looked up in its dictionaries. This prediction cannot be exported."""

    neighbors: int

    uses = ("embedding", "dictionaries")

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        key = parts.embedding.predict(x)
        return parts.dictionaries.lookup(key, counts_as_use=parts.phase != "test"), None

    def other_parts(self, states: dict[str, Any], normalization: str) -> dict[str, Any]:
        state = states["dictionaries"]
        counts = np.count_nonzero(state["last_used"], -1)
        return {"dictionaries": Dictionaries(**state["weights"], counts=counts, neighbors=self.neighbors)}


@dataclass
class QuadraticPeak(DeterministicActor):
    """NAF's best action, which is the tanh of the first `size` outputs of its network."""

    size: int

    uses = ("q",)

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        return xp.tanh(parts.q.predict(x)[:, : self.size]), None


@dataclass
class RecurrentPolicy(StochasticPolicy):
    """A policy with an LSTM. Its hidden state is the LSTM's output, followed by the LSTM's cell state.

    Between steps, the hidden state is kept in `Exploration.recurrent_state`.
    """

    units: int

    @property
    def memory_size(self) -> int:
        return 2 * self.units

    def step(self, xp: Any, parts: Any, x: Any, measurements: Any, memory: Any) -> tuple[Any, Any]:
        predict = parts.policy.predict
        memory = predict(xp.concatenate([predict(x, "body"), memory], axis=-1), "lstm")
        return predict(self.actor_inputs(xp, x, memory[:, : self.units]), "actor"), memory

    def actor_inputs(self, xp: Any, x: Any, memory: Any) -> Any:
        return memory

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        remembers = (~inputs.episode_start).astype(np.float32)
        if (state := exploration.recurrent_state) is None:
            state = np.zeros((len(remembers), self.memory_size), np.float32)
        outputs, exploration.recurrent_state = self.step(
            np, parts, inputs.observation, None, state * remembers[:, None]
        )
        output = self.output(outputs, parts.spaces.actions, inputs.action_mask)
        return exploration.choose(output, inputs), {"recurrent_state": state, "remembers": remembers}


class RecurrentSelection(RecurrentPolicy):
    """A recurrent policy that selects an item of a set.

    The LSTM holds only a summary of the set, so the actor also gets the observation with the items.
    """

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
