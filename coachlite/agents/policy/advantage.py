"""An actor that learns from a critic's advantages. Subclasses give the actor's objective."""

from abc import abstractmethod

import tensorflow as tf

from coachlite.agents.policy.on_policy import OnPolicyAgent, OnPolicySettings
from coachlite.config.settings import Fraction, NonNegative
from coachlite.networks.batch import Batch, Now
from coachlite.networks.dense import SideBySide
from coachlite.networks.distributions import Distribution
from coachlite.networks.network import Network
from coachlite.networks.optimizer import Adam, Signals
from coachlite.objectives.returns import generalized_advantage


class AdvantageSettings(OnPolicySettings):
    gae_lambda: Fraction = 0.95
    """From one-step advantages (0) to whole returns (1)."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's loss."""


class AdvantageAgent(OnPolicyAgent):
    def build(self) -> None:
        actor = self.actor_model(self.settings.initial_log_std)
        self.policy = Network(SideBySide(actor, self.critic_model()), acting=actor)
        self.optimizer = Adam(self.policy, max_gradient_norm=self.settings.max_gradient_norm, epsilon=1e-5)

    def old_policy(self, outputs: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        """Columns for `surrogate`, from the actor's outputs before it learns from these steps."""
        return {}

    @abstractmethod
    def surrogate(
        self, policy: Distribution, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        """What the actor maximises, for each transition, and any signals."""

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        steps = rollout.flattened()
        outputs, value = self.policy(steps.observation)
        _, next_value = self.policy(steps.next_observation)
        value = rollout.unflatten(value[:, 0])
        advantage = generalized_advantage(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            value=value,
            next_value=rollout.unflatten(next_value[:, 0]),
            gae_lambda=self.settings.gae_lambda,
        )
        old = {name: rollout.unflatten(column) for name, column in self.old_policy(outputs, steps).items()}
        return rollout.decisions(advantage=advantage, value_target=advantage + value, **old)

    def update(self, batch: Batch, now: Now) -> Signals:
        advantage = self.advantage(batch)

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs, value = self.policy(batch.observation, training=True)
            policy = self.distribution(outputs, batch.action_mask)
            surrogate, own_signals = self.surrogate(policy, advantage, batch, now)
            value_loss = tf.square(batch.value_target - value[:, 0])
            entropy = policy.entropy()
            total = (
                -surrogate + self.settings.value_weight * value_loss - now.rate("entropy_weight") * entropy
            )
            signals = {"policy_loss": -surrogate, "value_loss": value_loss, "entropy": entropy}
            return tf.reduce_mean(batch.weight * total), signals | own_signals

        return self.optimizer.minimize(loss, now.rate("learning_rate"))
