"""How an actor and a critic are joined: apart, on one body, or on one body with a memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.config.document import Problem
from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import Situation
from coachlite.learning.batch import Batch
from coachlite.networks.dense import SideBySide, stack
from coachlite.networks.network import Network
from coachlite.networks.shared_body import LSTMStep, RecurrentBody, SharedBody
from coachlite.policy.exploration.policies import Exploration


class FeedForward:
    sequence_steps = 1

    def __init__(self, network: Network, *, sparing: bool) -> None:
        """`sparing` values only those next observations that no later row holds, which XLA cannot count."""
        self.network = network
        self.sparing = sparing

    def __call__(self, batch: Batch, *, steps: int | None = None, training: bool = False) -> list[tf.Tensor]:
        """The actor's outputs and the critic's. `batch` holds sequences of `steps`, time first."""
        return self.network(batch.observation, training=training)

    def over_rollout(self, rollout: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The actor's flat outputs, and the values before and after each step as [time, environment]."""
        outputs, value, arrivals = self.follow(rollout)
        value = rollout.unflatten(value[:, 0])
        if not self.sparing:
            return outputs, value, rollout.unflatten(self.value_on_arrival(arrivals))
        ends = tf.where(tf.reshape(rollout.continues, [-1]) == 0)
        following = tf.reshape(tf.roll(value, -1, axis=0), [-1])
        at_ends = self.value_on_arrival(arrivals.rows(ends[:, 0]))
        return outputs, value, rollout.unflatten(tf.tensor_scatter_nd_update(following, ends, at_ends))

    def follow(self, rollout: Batch) -> tuple[tf.Tensor, tf.Tensor, Batch]:
        steps = rollout.flattened()
        outputs, value = self(steps)
        return outputs, value, Batch(observation=steps.next_observation)

    def value_on_arrival(self, arrivals: Batch) -> tf.Tensor:
        return self(arrivals, steps=1)[1][:, 0]


class Recurrent(FeedForward):
    """Each sequence starts from the state that acting had there, and forgets where an episode begins."""

    def __init__(self, network: Network, *, sparing: bool, sequence_steps: int) -> None:
        super().__init__(network, sparing=sparing)
        self.sequence_steps = sequence_steps
        self.state_size = 2 * network.model.lstm.units

    def act(self, situation: Situation, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]:
        """The actor's outputs, and the columns that learning needs."""
        predict, model = self.network.predict, self.network.model
        remembers = (~situation.episode_start).astype(np.float32)
        if (state := exploration.recurrent_state) is None:
            state = np.zeros((len(remembers), self.state_size), np.float32)
        features = predict(situation.observation, model.body)
        after = predict(np.concatenate([features, state * remembers[:, None]], -1), model.lstm)
        exploration.recurrent_state = after
        outputs = predict(after[:, : model.lstm.units], model.actor)
        return outputs, {"recurrent_state": state, "remembers": remembers}

    def unroll(self, batch: Batch, steps: int, training: bool = False) -> list[tf.Tensor]:
        remembers = tf.reshape(batch.remembers, [steps, -1])
        first_state = tf.reshape(batch.recurrent_state, [steps, -1, self.state_size])[0]
        return self.network((batch.observation, first_state, remembers), training=training)

    def __call__(self, batch: Batch, *, steps: int | None = None, training: bool = False) -> list[tf.Tensor]:
        return self.unroll(batch, steps or self.sequence_steps, training)[:2]

    def follow(self, rollout: Batch) -> tuple[tf.Tensor, tf.Tensor, Batch]:
        steps = rollout.flattened()
        outputs, value, after = self.unroll(steps, rollout.reward.shape[0])
        # The observations' statistics have moved since acting, so the stored states are brought up to date.
        rollout["recurrent_state"] = tf.concat(
            [rollout.recurrent_state[:1], rollout.unflatten(after)[:-1]], 0
        )
        remembers = tf.ones_like(steps.remembers)
        return (
            outputs,
            value,
            Batch(observation=steps.next_observation, recurrent_state=after, remembers=remembers),
        )


def actor_and_critic(agent: PolicyOptimizationAgent) -> Network:
    network, log_std = agent.network_settings, agent.settings.initial_log_std
    is_recurrent = getattr(network, "recurrent", False)
    if network.torso == "dense" and not is_recurrent:
        actor = agent.actor_model(log_std)
        return Network(SideBySide(actor, agent.critic_model()), acting=actor)
    body = agent.body_model("body")
    features = body.output_shape[-1]
    width = network.recurrent_size if is_recurrent else features
    actor = stack("actor", (width,), agent.actor_head(log_std))
    critic = stack("critic", (width,), agent.critic_head())
    if is_recurrent:
        return Network(RecurrentBody(body, LSTMStep(features, width), actor, critic))
    acting = stack("acting", agent.observation_shape, [body, actor])
    return Network(SharedBody(body, actor, critic), acting=acting)


def wiring_of(network: Network, tuning_parameters: TuningParameters) -> FeedForward:
    sparing = tuning_parameters.network.torso != "dense" and tuning_parameters.compute.compile != "xla"
    if isinstance(network.model, RecurrentBody):
        return Recurrent(network, sparing=sparing, sequence_steps=_sequence_steps(tuning_parameters))
    return FeedForward(network, sparing=sparing)


def _sequence_steps(tuning_parameters: TuningParameters) -> int:
    return min(tuning_parameters.network.sequence_steps, tuning_parameters.agent.rollout_steps_per_env)


def recurrence_objections(tuning_parameters: TuningParameters) -> Iterator[Problem]:
    if not getattr(tuning_parameters.network, "recurrent", False):
        return
    agent, steps = tuning_parameters.agent, _sequence_steps(tuning_parameters)
    if agent.rollout_steps_per_env % steps:
        yield Problem.at(
            "network.sequence_steps",
            f"{steps} must divide agent.rollout_steps_per_env, which is {agent.rollout_steps_per_env}",
        )
    if agent.batch_size is not None and agent.batch_size < steps:
        yield Problem.at(
            "agent.batch_size", f"a minibatch holds whole sequences, so this must be at least {steps}"
        )
    if agent.batch_transform:
        yield Problem.at(
            "agent.batch_transform", "a recurrent policy needs its steps in order, so this must be null"
        )
