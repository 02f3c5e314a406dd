"""Initialising an online agent with a policy that was trained offline, so that it can be fine-tuned.

Critics are not copied: an offline agent has none, or has learned its values on another reward scale.
"""

import math
from typing import Any, Self

import numpy as np

from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.system.seeds import stream

State = dict[str, Any]

_UNSQUASHED = ("PPO", "KLPenaltyPPO", "ActorCritic", "PolicyGradient")
_SQUASHED = ("SAC", "TQC", "TD3", "DDPG")
WHAT_FITS = (
    f"A run of BC or IQL, or of CQL with discrete actions, can start {', '.join(_UNSQUASHED)}. "
    f"One of BC, IQL, CQL or TD3BC with continuous actions can start {', '.join(_SQUASHED)}. "
    "Otherwise, a run starts agents with the same networks as its own."
)

# A policy trained to imitate a fixed rule is nearly deterministic. `_LOG_STD` and `_OTHER_CHOICES` add the
# randomness that it needs to explore.
_LOG_STD = math.log(0.1)
# The target probability of sampling a discrete action other than the most likely one.
_OTHER_CHOICES = 0.1
# This is subtracted from the logit of an action that never occurs in the dataset.
_UNSEEN_LOGIT_GAP = 5.0
# If observations contain sets, the random inputs in `_logit_scale` have this many items per set.
_ITEMS = 4

# The new critic must learn quickly, and the trained actor should change slowly.
_OFF_POLICY_RATES = {"learning_rate": 1e-4, "critic_learning_rate": 1e-3, "target_update_rate": 0.02}

_ACTOR_SETTINGS = tuple(
    f"network.{key}" for key in ("torso", "item_hidden", "hidden", "activation", "layer_norm")
)


class OfflinePolicy:
    def __init__(self, policy: State) -> None:
        self.policy, self.actor = policy, policy["parts"]["policy"]
        self.spaces = Spaces.from_state(policy["spaces"])
        self.has_tanh = (
            self.spaces.actions.kind == "continuous" and "log_std/value" not in self.actor["weights"]
        )
        self.squashes_mean = self.has_tanh and policy["settings"].get("network.squash_mean", True)

    @classmethod
    def for_agent(cls, name: str, policy: State, training: State) -> Self | None:
        """Returns the checkpoint's policy if it was trained offline and suits the agent type `name`."""
        weights = policy["parts"].get("policy", {}).get("weights", ())
        is_offline = "reward_unit" in training
        if not (is_offline and {"output/kernel", "items/output/kernel"} & set(weights)):
            return None
        found = cls(policy)
        return found if name in _SQUASHED or (name in _UNSQUASHED and not found.squashes_mean) else None

    def defaults(self, name: str, total_steps: int, critic_hidden: Any) -> dict[str, State]:
        agent: State = {}
        network: State = {"squash_mean": self.squashes_mean} if name in _SQUASHED else {}
        has_critic = name != "PolicyGradient"
        if name in _SQUASHED:
            agent = _OFF_POLICY_RATES
        elif self.spaces.actions.continuous:  # a narrow Gaussian needs a small learning rate
            agent = {"initial_log_std": _LOG_STD, "learning_rate": {"from": 3e-4, "to": 0}}
        if has_critic:
            network["critic_hidden"] = critic_hidden
        schedule = {"heatup_steps": 0, "critic_warmup_steps": total_steps // 10 if has_critic else 0}
        return {"agent": agent, "network": network, "schedule": schedule}

    def give_to(self, agent: Any) -> None:
        self._require_fit(agent)
        theirs = self.actor["weights"] | self._head(agent)
        if agent.normalizer:
            agent.normalizer.set_state(self.policy["normalizer"])
            agent.normalizer.freeze()
            # A feature that was constant in the dataset was always standardised to 0, so its weights were
            # never trained. Set them to zero, since the feature may vary in the environment.
            has_varied = agent.normalizer.scale != 0
            first = "hidden_1" if agent.network_settings.hidden else "output"
            if agent.network_settings.torso == "dense":
                theirs[f"{first}/kernel"] = theirs[f"{first}/kernel"] * has_varied[:, None]
        self._load(agent, theirs)
        if (actions := agent.spaces.actions).discrete:
            output = "output" if actions.selects is None else "items/output"
            is_logit = np.arange(len(theirs[f"{output}/bias"])) % _outputs_for_a_choice(actions) == 0
            factors = np.where(is_logit, _logit_scale(agent), 1)
            self._load(
                agent, {name: factors * theirs[name] for name in (f"{output}/kernel", f"{output}/bias")}
            )

    def _require_fit(self, agent: Any) -> None:
        network, spaces = agent.network_settings, agent.spaces
        if getattr(network, "recurrent", False):
            raise PresetError("network.recurrent is true, but the policy to start from has no memory.")
        if getattr(network, "squash_mean", self.squashes_mean) != self.squashes_mean:
            raise PresetError(f"network.squash_mean must be {self.squashes_mean} to start from this policy.")
        agent.weights.require_same_meaning(self.policy, network_keys=_ACTOR_SETTINGS)
        # An offline run without an environment infers its spaces from the dataset: its observations are flat,
        # and its actions span only the range that occurred. Accept such spaces if they are compatible with
        # the environment's.
        observations, actions = self.spaces.observations, self.spaces.actions
        kinds = {part["kind"] for part in (*observations.parts, *spaces.observations.parts)}
        if (
            kinds == {"numbers"}
            and observations.shape == spaces.observations.shape
            and not observations.parts[0]["path"]
        ):
            observations = spaces.observations
        if not self.squashes_mean and _can_convert(actions, spaces.actions):
            actions = spaces.actions
        try:
            spaces.require_same(Spaces(observations, actions), "the checkpoint")
        except PresetError as error:
            raise PresetError(f"{error} Train that run with this one's env section.") from None

    def _head(self, agent: Any) -> State:
        """Returns the output layer's weights for the agent's action space, and any log standard deviation."""
        theirs, own = self.spaces.actions, agent.spaces.actions
        if _must_be_same(own):
            return {"log_std/value": np.full(_outputs_for_a_choice(own) - 1, agent.settings.initial_log_std)}
        kernel, bias = (
            self.actor["weights"][f"output/{name}"][..., : theirs.size] for name in ("kernel", "bias")
        )
        if own.kind != "continuous":
            return _with_choices(kernel, bias, theirs, own)
        ratio = theirs.half_range / np.where(own.half_range, own.half_range, 1)
        kernel, bias = kernel * ratio, bias * ratio + own.encode(theirs.centre)
        log_std = np.full(own.size, getattr(agent.settings, "initial_log_std", _LOG_STD))
        if agent.policy.shapes.get("output/bias") == (2 * own.size,):  # the network outputs a log std too
            kernel, bias = np.hstack([kernel, np.zeros_like(kernel)]), np.hstack([bias, log_std])
        return {"output/kernel": kernel, "output/bias": bias, "log_std/value": log_std}

    def _load(self, agent: Any, weights: State) -> None:
        state = agent.policy.get_state()
        for kind, theirs in (("weights", weights), ("statistics", self.actor["statistics"])):
            for path, own in state[kind].items():
                state[kind][path] = theirs.get(path.removeprefix("actor/").removeprefix("body/"), own)
        agent.policy.set_state(state)
        if hasattr(agent, "target_policy"):
            agent.target_policy.set_state(state)


def _choices(actions: Any) -> list[tuple[int, int]]:
    """Returns a pair for each logit: the action dimension that it belongs to, and the value it selects."""
    ranges = zip(actions.starts, actions.sizes, strict=True)
    return [
        (dimension, start + step) for dimension, (start, size) in enumerate(ranges) for step in range(size)
    ]


def _outputs_for_a_choice(actions: Any) -> int:
    """Returns the number of network outputs for each discrete action.

    There is one logit, plus a mean for each continuous dimension if the action is hybrid.
    """
    return 1 + (actions.continuous.size if actions.continuous else 0)


def _must_be_same(actions: Any) -> bool:
    return actions.kind == "hybrid" or actions.selects is not None


def _can_convert(theirs: Any, own: Any) -> bool:
    if _must_be_same(theirs) or _must_be_same(own):
        return False
    if "continuous" in (theirs.kind, own.kind):
        return (theirs.kind, theirs.size) == (own.kind, own.size)
    return len(theirs.sizes) == len(own.sizes) and set(_choices(theirs)) <= set(_choices(own))


def _with_choices(kernel: np.ndarray, bias: np.ndarray, theirs: Any, own: Any) -> State:
    """Extends the output layer to the agent's discrete actions.

    An action that the dataset never had gets the weights of the nearest known action, and a lower logit.
    """
    known = {choice: position for position, choice in enumerate(_choices(theirs))}
    low, high, wanted = np.ravel(theirs.low).astype(int), np.ravel(theirs.high).astype(int), _choices(own)
    nearest = [
        known[dimension, np.clip(value, low[dimension], high[dimension])] for dimension, value in wanted
    ]
    gaps = [0 if choice in known else _UNSEEN_LOGIT_GAP for choice in wanted]
    return {"output/kernel": kernel[:, nearest], "output/bias": bias[nearest] - gaps}


def _logit_scale(agent: Any) -> float:
    """Returns a factor that shrinks the logits enough to explore, without changing the most likely action.

    The dataset may no longer exist, so the factor is tuned on random inputs with the dataset's statistics.
    """
    rng, shape = stream(agent.policy_settings.seed, "softening"), (256, *agent.observation_shape)
    inputs = rng.random(shape)
    if normalizer := agent.normalizer:
        inputs = np.where(normalizer.unchanged, inputs < normalizer.mean, rng.standard_normal(shape))
    observations, actions = agent.spaces.observations, agent.spaces.actions
    inputs = inputs[:, : observations.width(_ITEMS)]
    observations.mark_all_present(inputs)
    outputs, stride = agent.policy.predict(inputs.astype(np.float32)), _outputs_for_a_choice(actions)
    parts = np.split(outputs[:, : 1 - stride or None : stride], actions.discrete.offsets[1:], -1)
    gaps = [part - part.max(-1, keepdims=True) for part in parts]
    for factor in 0.9 ** np.arange(100):
        if np.mean([1 - 1 / np.exp(factor * gap).sum(-1) for gap in gaps]) >= _OTHER_CHOICES:
            return factor
    # No factor is small enough if there is only one action to choose from.
    return 1.0
