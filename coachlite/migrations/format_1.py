"""Upgrading a checkpoint from format 1 to format 2."""

from typing import Any

import numpy as np

State = dict[str, Any]

_UNDER_WAY = -1  # in place of the step at which an episode ended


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
    """Format 1 held a list of episodes and a latest outcome for each copy."""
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
    """Every copy's episodes run up to the same moment. An episode that was too long kept no actions."""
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
