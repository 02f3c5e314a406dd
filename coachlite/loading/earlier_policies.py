"""Describing the policies of checkpoints in format 1, which hold no description.

The layers follow from the names of the weights. Agents that this does not know play through TensorFlow.
"""

from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.settings import validate
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.types import ENV_TYPES
from coachlite.loading.stored import read_with_newer_keys
from coachlite.policy.forward import Layer
from coachlite.policy.network import State, description_of
from coachlite.policy.policy import PolicySettings
from coachlite.policy.predictions import (
    DeterministicActor,
    Prediction,
    QuadraticPeak,
    RecurrentPolicy,
    StochasticPolicy,
    Values,
)
from coachlite.runs.folder import RunFolder

_VALUES = ("DQN", "DDQN", "PAL", "MMC", "NStepQ", "PQN", "C51", "Rainbow", "QRDQN")
_ON_POLICY = ("PPO", "KLPenaltyPPO", "ActorCritic", "PolicyGradient")
_SQUASHED, _CLONING = ("SAC", "TQC", "CQL"), ("BC", "IQL")
_DETERMINISTIC = ("DDPG", "TD3", "TD3BC")
_KNOWN = (*_VALUES, *_ON_POLICY, *_SQUASHED, *_CLONING, *_DETERMINISTIC, "NAF")


def with_description(checkpoint: State, run_dir: Path) -> State:
    """Its `description` is None if the policy cannot play without its agent."""
    if "description" in checkpoint:
        return checkpoint
    file = RunFolder(run_dir).preset
    return checkpoint | {
        "description": _described(checkpoint, read_with_newer_keys(file).data) if file.is_file() else None
    }


def _described(checkpoint: State, preset: dict[str, Any]) -> State | None:
    agent, trained = preset.get("agent", {}).get("type"), checkpoint["settings"]
    if agent not in _KNOWN or trained.get("network.torso", "dense") != "dense" or "extends" in preset:
        return None
    env = None
    if section := preset.get("env"):
        if (kind := section.get("type", "Gym")) not in ENV_TYPES.built_in:
            return None
        if not (env := validate(ENV_TYPES.find(kind)[1].Settings, section, (), [])):
            return None
    spaces, name = Spaces.from_state(checkpoint["spaces"]), "q" if agent in (*_VALUES, "NAF") else "policy"
    if list(checkpoint["parts"]) != [name]:
        return None
    prediction, parts = _network(agent, checkpoint, checkpoint["parts"][name]["weights"], spaces.actions)
    settings = PolicySettings.of(
        env, spaces, seed=preset["seed"], has_values=agent in _VALUES, has_imports=bool(preset.get("imports"))
    )
    return description_of(prediction, {name: parts}, trained.get("normalization", "absolute"), settings)


def _network(agent: str, checkpoint: State, weights: State, actions: Any) -> tuple[Prediction, State]:
    trained, own, size = checkpoint["settings"], checkpoint.get("agent_settings", {}), actions.size

    def layer(kind: str, path: str, **options: Any) -> Layer:
        return {"kind": kind, **options, "weights": [name for name in weights if name.startswith(f"{path}/")]}

    def stateless(kind: str, **options: Any) -> Layer:
        return {"kind": kind, **options, "weights": []}

    def linear(path: str, activation: str = "linear") -> Layer:
        is_noisy = trained.get("network.noisy")
        return layer("linear", path) if is_noisy else layer("dense", path, activation=activation)

    actor = "actor/" if "actor/output/kernel" in weights else ""
    body, hidden = "body/" if "lstm/kernel" in weights else actor, []
    for depth in range(1, len(trained["network.hidden"]) + 1):
        hidden.append(linear(f"{body}hidden_{depth}"))
        if trained["network.layer_norm"]:
            hidden.append(layer("layer_norm", f"{body}norm_{depth}", epsilon=1e-5))
        hidden.append(stateless("activation", activation=trained["network.activation"]))

    head = [linear(f"{actor}output", "tanh" if agent in _DETERMINISTIC else "linear")]
    if agent in _VALUES:
        per_action = own.get("atoms") or own.get("quantiles")
        if trained.get("network.dueling"):
            head = [layer("dueling", "output", actions=size, per_action=per_action or 1)]
        if per_action:
            head.append(stateless("reshape", shape=[size, per_action]))
        if "atoms" in own:
            support = np.linspace(own["v_min"], own["v_max"], per_action, dtype=np.float32)
            head.append(stateless("mean_of_atoms", support=support.tolist()))
        elif per_action:
            head.append(stateless("mean_of_quantiles"))
        return Values(), {"acting": hidden + head}
    if agent in (*_DETERMINISTIC, "NAF"):
        return QuadraticPeak(size) if agent == "NAF" else DeterministicActor(), {"acting": hidden + head}

    distribution = "logits"
    if actions.kind == "continuous":
        distribution = "squashed" if agent in _SQUASHED else "gaussian"
        head += [] if agent in _SQUASHED else [layer("shared_log_std", f"{actor}log_std")]
        head += [] if agent in _ON_POLICY else [stateless("bound_log_std")]
    if "lstm/kernel" not in weights:
        return StochasticPolicy(size, distribution), {"acting": hidden + head}
    hidden = hidden or [stateless("activation", activation="linear")]
    parts = {"body": hidden, "lstm": [layer("lstm_step", "lstm")], "actor": head}
    return RecurrentPolicy(size, distribution, trained["network.recurrent_size"]), parts
