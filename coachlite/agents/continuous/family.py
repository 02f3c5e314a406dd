"""The base class and helper functions of the off-policy agents for continuous control."""

from collections.abc import Callable
from functools import cached_property

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.continuous.specs import DeterministicSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.objectives.continuous_control import squared_error_loss
from coachlite.policy.predictions import DeterministicActor, Prediction


class DeterministicAgent(DeterministicSpec, Agent):
    """An agent with a deterministic policy, which explores by adding noise to its actions."""

    @cached_property
    def prediction(self) -> Prediction:
        return DeterministicActor()


def regression(q: tf.Tensor, target: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, Signals]:
    """Returns the critics' squared-error loss, and signals to log. `q` is [batch, critic]."""
    loss, td_error = squared_error_loss(target=target, values=q, weight=batch.weight)
    return loss, {"critic_loss": loss, "q": q, "td_error": td_error}


def delayed(step: Callable[[], Signals], now: Now, *, every: int, signals: tuple[str, ...]) -> Signals:
    """Calls `step` once in each `every` updates. `signals` names the signals that `step` returns.

    On the updates that skip `step`, those signals are 0. On the rest, they are multiplied by `every`, so that
    their mean over all updates is correct.
    """
    if every == 1:
        return step()
    return tf.cond(
        now.every(every),
        lambda: {name: every * value for name, value in step().items()},
        lambda: dict.fromkeys(signals, tf.zeros(())),
    )
