"""What the off-policy agents for continuous control have in common."""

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
    """Gives one action in each state, and explores by adding noise to it."""

    @cached_property
    def prediction(self) -> Prediction:
        return DeterministicActor()


def regression(q: tf.Tensor, target: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, Signals]:
    """The loss and signals of critics whose values `q` [batch, critic] should be `target`."""
    loss, td_error = squared_error_loss(target=target, values=q, weight=batch.weight)
    return loss, {"critic_loss": loss, "q": q, "td_error": td_error}


def delayed(step: Callable[[], Signals], now: Now, *, every: int, signals: tuple[str, ...]) -> Signals:
    """Calls `step` at one update in `every`, and scales its `signals` so that their mean stays right."""
    if every == 1:
        return step()
    return tf.cond(
        now.every(every),
        lambda: {name: every * value for name, value in step().items()},
        lambda: dict.fromkeys(signals, tf.zeros(())),
    )
