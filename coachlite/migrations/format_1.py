"""Upgrading a checkpoint from format 1 to format 2."""

from pathlib import Path
from typing import Any

import numpy as np

from coachlite.migrations.presets import read_stored_preset

State = dict[str, Any]

_UNDER_WAY = -1  # the end step that is stored for an unfinished episode

_VALUES = ("DQN", "DDQN", "PAL", "MMC", "NStepQ", "PQN", "C51", "Rainbow", "QRDQN")
_ON_POLICY = ("PPO", "KLPenaltyPPO", "ActorCritic", "PolicyGradient")
_SQUASHED, _CLONING = ("SAC", "TQC", "CQL"), ("BC", "IQL")
_DETERMINISTIC = ("DDPG", "TD3", "TD3BC")
_KNOWN = (*_VALUES, *_ON_POLICY, *_SQUASHED, *_CLONING, *_DETERMINISTIC, "NAF")
_ENV_TYPES = ("Gym", "Atari", "Doom", "ControlSuite")


def upgrade_training(saved: State) -> None:
    practice, carried = saved["practice"], saved["evaluator"]
    if "collector" in practice:
        practice = {
            "recurrent_states": [None, None],
            **practice,
            "collector": _collector(practice["collector"]),
        }
    carried = carried and {"simulators": [carried["simulator"]], "kwargs": carried["kwargs"]}
    saved |= {"practice": practice, "evaluator": carried, "evaluation_steps": 0}


def _collector(old: State) -> State:
    """Converts the collector's state to format 2.

    Format 1 stored a separate episode history and latest step for each copy of the environment.
    """
    histories = old["histories"]
    under_way = [
        each["logs"][-1]
        if each["logs"] and not each["logs"][-1]["over"]
        else {"length": 0, "total_reward": 0}
        for each in histories
    ]
    lengths = np.array([log["length"] for log in under_way])
    environments = {
        "simulators": old["simulators"],
        "worker_random": old["worker_random"],
        "episodes_begun": np.array([each["episodes_begun"] for each in histories]),
        "history": _history([each["logs"] for each in histories], old["attributes"]),
        "situation": _inputs(old["latest"], lengths),
    }
    return {key: old[key] for key in ("steps", "attributes", "unsent", "chosen")} | {
        "environments": environments,
        "returns": np.array([log["total_reward"] for log in under_way], np.float64),
        "starts": old["steps"] - lengths * len(histories),
    }


def _inputs(outcomes: list[State], lengths: np.ndarray) -> State | None:
    if not all(outcomes):
        return None
    names = "observation", "action_mask", "measurements"
    lives_lost = np.array([outcome.get("life_lost", False) for outcome in outcomes])
    columns = {
        name: None if outcomes[0][name] is None else np.array([outcome[name] for outcome in outcomes])
        for name in names
    }
    return columns | {"episode_start": lives_lost | (lengths == 0)}


def _history(logs_of_copies: list[list[State]], attributes: State) -> State:
    """Merges the episode logs of all copies of the environment into one history.

    The copies' logs are aligned so that they end at the same step. The log of a very long episode holds no
    actions.
    """
    spans = [sum(log["length"] for log in logs) for logs in logs_of_copies]
    now, longest = max(spans), int(np.argmax(spans))
    episodes, stretches, changes = [], [], []
    for copy, logs in enumerate(logs_of_copies):
        start = now - spans[copy]
        for log in logs:
            stop = start + log["length"]
            episodes.append((copy, log["seed"], start, stop if log["over"] else _UNDER_WAY, log["checksum"]))
            if len(log["actions"]):
                stretches.append((copy, start, log["actions"]))
            if copy == longest:
                changes += [(start, *attribute) for attribute in log["attributes"].items() if not start]
                changes += [(start + position, name, value) for position, name, value in log["changes"]]
            start = stop
    latest = {name: value for _, name, value in changes}
    changes += [
        (now, name, value) for name, value in attributes.items() if repr(latest.get(name)) != repr(value)
    ]
    actions = None
    if stretches:
        first, example = min(start for _, start, _ in stretches), stretches[0][2]
        actions = np.zeros((now - first, len(spans), *example.shape[1:]), example.dtype)
        for copy, start, taken in stretches:
            actions[start - first : start - first + len(taken), copy] = taken
    return {"time": now, "episodes": np.array(episodes, np.int64), "actions": actions, "changes": changes}


def describe(policy: State, run_dir: Path) -> State | None:
    """Returns the policy's `description`: the layers and settings needed to run the policy in NumPy.

    Returns None if the policy can run only through its agent's code.
    """
    file = run_dir / "preset.yaml"
    preset = read_stored_preset(file).data if file.is_file() else {}
    agent, env, trained = preset.get("agent", {}).get("type"), preset.get("env") or {}, policy["settings"]
    name = "q" if agent in (*_VALUES, "NAF") else "policy"
    is_known = agent in _KNOWN and env.get("type", "Gym") in _ENV_TYPES and "extends" not in preset
    if not is_known or trained.get("network.torso", "dense") != "dense" or list(policy["parts"]) != [name]:
        return None
    prediction, layers = _network(agent, policy, policy["parts"][name]["weights"])
    is_gymnasium_id = env.get("type") == "Gym" and ":" not in (env.get("level") or ":")
    return {
        "prediction": prediction,
        "networks": {name: layers},
        "normalization": trained.get("normalization", "absolute"),
        "settings": {
            "seed": preset["seed"],
            "has_values": agent in _VALUES,
            "reads_masks": env.get("action_mask") == "auto" and policy["spaces"]["masked"],
            "filters": env.get("filters") if policy["spaces"].get("unfiltered") else None,
            "wrappers": tuple(map(_wrapper_text, env.get("wrappers", ()))),
            "is_doom": env.get("type") == "Doom",
            "gymnasium_id": env["level"] if is_gymnasium_id and preset.get("imports") else None,
            "frame_skip": env.get("frame_skip"),
        },
    }


def _wrapper_text(wrapper: State) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in wrapper["kwargs"].items())
    return f"{wrapper['type']}({arguments})" if arguments else wrapper["type"]


def _network(agent: str, policy: State, weights: State) -> tuple[State, State]:
    """Describes the policy's `Prediction` and its layers, using its settings and the names of its weights."""
    trained, own, actions = policy["settings"], policy.get("agent_settings", {}), policy["spaces"]["actions"]
    is_continuous = "low" in actions
    size = int(np.size(actions["low"])) if is_continuous else sum(actions["sizes"])

    def layer(kind: str, path: str, **options: Any) -> State:
        return {"kind": kind, **options, "weights": [name for name in weights if name.startswith(f"{path}/")]}

    def stateless(kind: str, **options: Any) -> State:
        return {"kind": kind, **options, "weights": []}

    def linear(path: str, activation: str = "linear") -> State:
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
        return {"kind": "Values"}, {"acting": hidden + head}
    if agent in (*_DETERMINISTIC, "NAF"):
        prediction = (
            {"kind": "QuadraticPeak", "size": size} if agent == "NAF" else {"kind": "DeterministicActor"}
        )
        return prediction, {"acting": hidden + head}

    distribution = "logits"
    if is_continuous:
        distribution = "squashed" if agent in _SQUASHED else "gaussian"
        head += [] if agent in _SQUASHED else [layer("shared_log_std", f"{actor}log_std")]
        head += [] if agent in _ON_POLICY else [stateless("bound_log_std")]
    fields = {"size": size, "distribution": distribution}
    if "lstm/kernel" not in weights:
        return {"kind": "StochasticPolicy", **fields}, {"acting": hidden + head}
    hidden = hidden or [stateless("activation", activation="linear")]
    parts = {"body": hidden, "lstm": [layer("lstm_step", "lstm")], "actor": head}
    return {"kind": "RecurrentPolicy", **fields, "units": trained["network.recurrent_size"]}, parts
