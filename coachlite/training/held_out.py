"""Judging a policy by recorded episodes that it has not learned from."""

from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.environments.spaces.description import PolicyInput
from coachlite.memories.minibatches import Columns
from coachlite.policy.exploration.policies import Greedy
from coachlite.runs.results import HeldOut
from coachlite.training.dataset_source import DatasetSource


def judge(agent: Any, source: DatasetSource) -> HeldOut | None:
    """None if nothing is held out. Values are in the units of the log's rewards."""
    data, rows = source.data, source.held_out_rows
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for piece in source.pieces(rows):
        figures = _figures(agent, source.transitions(piece), data.steps["episode_start"][piece])
        for name, values in figures.items():
            unit = 1.0 if name == "action_error" else source.reward_unit
            sums.update({name: unit * float(values.sum(dtype=np.float64))})
            counts[name] += len(values)
    means = {name: total / counts[name] for name, total in sums.items()}
    return HeldOut(len(np.unique(data.episode[rows])), means, agent.step) if means else None


def _figures(agent: Any, batch: Columns, is_first: np.ndarray) -> Columns:
    def greedy(prefix: str = "") -> np.ndarray:
        inputs = PolicyInput(
            batch[f"{prefix}observation"],
            batch.get(f"{prefix}action_mask"),
            batch.get(f"{prefix}measurements"),
            is_first & (not prefix),
        )
        action = agent.act(inputs, Greedy(None, actions, np.random.default_rng(0)))[0]
        if not getattr(actions, "is_bounded", False):
            return action
        return np.hstack([action[:, :choices], np.clip(action[:, choices:], -1, 1)])

    def value(action: np.ndarray, prefix: str = "") -> tf.Tensor | None:
        observation = agent.standardized(batch[f"{prefix}observation"])
        return agent.action_value(tf.constant(observation), tf.constant(action))

    actions = agent.spaces.actions
    choices = len(actions.sizes) if actions.discrete else 0  # which come before any continuous values
    chosen = greedy()
    distance = (chosen - batch["action"]).reshape(len(chosen), -1)
    error = distance[:, :choices].any(1)
    figures = {
        "action_error": error + np.square(distance[:, choices:]).mean(1) if actions.continuous else error
    }
    if (logged := value(batch["action"])) is not None:
        target = batch["reward"] + batch["discount"] * np.asarray(value(greedy("next_"), "next_"))
        figures["td_error"] = np.abs(target - np.asarray(logged))
        figures["start_value"] = np.asarray(value(chosen))[is_first]
    return figures
