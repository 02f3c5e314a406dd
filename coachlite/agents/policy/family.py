"""Agents whose network gives a distribution over actions, and the base classes of the on-policy ones."""

import math
from functools import cached_property

import keras
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.policy.specs import AdvantageSpec, OnPolicySpec, PolicySpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks import actor_critic
from coachlite.networks.dense import Dense, hidden_layers, of_critic, stack
from coachlite.networks.distributions import (
    BoundLogStd,
    Categorical,
    DiagonalGaussian,
    Distribution,
    Hybrid,
    SharedLogStd,
)
from coachlite.networks.network import Network
from coachlite.networks.sets import item_scorer, scores_items
from coachlite.objectives.policy_gradient import bound_loss, explained_variance, standardized, weighted_mean
from coachlite.policy.exploration.outputs import SquashedGaussianAction
from coachlite.policy.predictions import Prediction, RecurrentPolicy, RecurrentSelection, StochasticPolicy


class PolicyOptimizationAgent(PolicySpec, Agent):
    """An agent that chooses actions with the network `self.policy`.

    That network outputs logits for discrete actions, and means and log standard deviations for continuous
    actions.
    """

    acts_with = ("policy",)
    policy: Network

    def actor_head(self, initial_log_std: float, *, bounds_log_std: bool = False) -> list[keras.Layer]:
        actions = self.spaces.actions
        values = actions.continuous.size if actions.continuous else 0
        choices = 1 if self._scores_each_choice() else actions.size
        outputs = choices * (1 + values) if actions.discrete else values
        # Small weights in the last layer make the initial policy nearly uniform (Andrychowicz et al., 2021).
        head: list[keras.Layer] = [Dense(outputs, gain=0.01, name="output")]
        if values:
            head.append(SharedLogStd(initial_log_std, size=values, name="log_std"))
        if values and bounds_log_std:
            head.append(BoundLogStd(size=values if actions.discrete else None))
        return head

    def _scores_each_choice(self) -> bool:
        """Returns whether the actor scores every discrete action with the same shared layers.

        It does if each action selects an item of a set, or a cell of a board.
        """
        if self.spaces.actions.selects is not None:
            return True
        network = self.network_settings
        is_plain = network.torso == "board" and not getattr(network, "recurrent", False)
        return is_plain and scores_items(self.torso_layers(for_actions=True))

    def body_model(self, name: str, *head: keras.Layer, memory: int = 0) -> keras.Model:
        """Builds a model from the torso, the hidden layers and `head`.

        The model's input is the observation, followed by `memory` more features for an LSTM's output.
        """
        settings = of_critic(self.network_settings) if name == "critic" else self.network_settings
        torso = self.torso_layers(for_actions=name == "actor")
        hidden = hidden_layers(settings, gain=math.sqrt(2))
        if scores_items(torso):
            layers = [*torso, *item_scorer([*hidden, head[0]]), *head[1:]]
        else:
            layers = [*torso, *hidden, *head]
        inputs = self.observation_shape[0] + memory
        return stack(name, (inputs,), layers or [keras.layers.Activation("linear")])

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> Distribution:
        """Returns the action distribution, in TensorFlow, that the actor's `outputs` describe."""
        actions = self.spaces.actions
        if actions.kind == "continuous":
            return DiagonalGaussian(*tf.split(outputs, 2, axis=-1))
        values = actions.continuous.size if actions.continuous else 0
        sizes = actions.sizes if actions.selects is None else [(outputs.shape[-1] - values) // (1 + values)]
        return Hybrid(outputs, sizes, values, mask) if values else Categorical(outputs, sizes, mask)

    @cached_property
    def prediction(self) -> Prediction:
        actions = self.spaces.actions
        is_squashed = issubclass(self.output_kind(self.spaces), SquashedGaussianAction)
        unsquashed = {"continuous": "gaussian", "hybrid": "hybrid"}.get(actions.kind, "logits")
        size, distribution = (actions.continuous or actions).size, "squashed" if is_squashed else unsquashed
        # A user's agent may name its network differently, and then has no `policy`.
        model = getattr(getattr(self, "policy", None), "model", None)
        if isinstance(model, actor_critic.RecurrentBody):
            kind = RecurrentPolicy if actions.selects is None else RecurrentSelection
            return kind(size, distribution, model.lstm.units)
        return StochasticPolicy(size, distribution)


class OnPolicyAgent(OnPolicySpec, PolicyOptimizationAgent):
    """Follows a policy gradient over fresh rollouts."""

    def row_weights(self, batch: Batch) -> tf.Tensor | None:
        """Returns each row's weight, or None if every row is sure to be a real transition.

        A row in which the environment only resets is not a transition, and has weight 0.
        """
        env = self.tuning_parameters.env
        return batch.weight if env.batched or (env.max_restarts and self.sequence_steps > 1) else None

    def least_deviation(self, batch: Batch) -> tf.Tensor:
        """Returns the minimum standard deviation to divide by when standardising the advantages."""
        return tf.zeros(())

    def advantage(self, batch: Batch) -> tf.Tensor:
        if not self.settings.normalize_advantage:
            return batch.advantage
        return standardized(batch.advantage, self.least_deviation(batch), self.row_weights(batch))

    def deviation(self, policy: Distribution) -> Signals:
        return {"policy_std": tf.exp(policy.log_std)} if isinstance(policy, DiagonalGaussian | Hybrid) else {}


class AdvantageAgent(AdvantageSpec, OnPolicyAgent):
    """An actor and a critic in one network, with one optimiser."""

    def build(self) -> None:
        actor_head = self.actor_head(self.settings.initial_log_std)
        critic_head: list[keras.Layer] = [Dense(1, gain=1.0, name="output")]
        selects = self.spaces.actions.selects is not None
        is_central = getattr(self.settings, "central_critic", False)
        if self._scores_each_choice() and not (selects or is_central):
            torso = self.torso_layers(for_actions=True)
            self.policy = actor_critic.on_one_board(
                self.network_settings, self.observation_shape, torso, actor_head, critic_head
            )
        else:
            self.policy = actor_critic.network_of(
                self.network_settings,
                self.body_model,
                actor_head,
                critic_head,
                selects=selects,
                central_critic=is_central,
            )
        self.optimizer = self.make_optimizer(self.policy)

    def learning_rates(self, now: Now) -> tf.Tensor:
        """Returns the learning rate or, if the critic has a separate rate, a vector of per-weight rates."""
        if self.settings.critic_learning_rate is None:
            return now.rate("learning_rate")
        is_critic = self.policy.mask(lambda name, shape: name.startswith("critic/"))
        return is_critic * now.critic_rate() + (1 - is_critic) * now.rate("learning_rate")

    @cached_property
    def actor_critic(self) -> actor_critic.FeedForward:
        """The object that runs `self.policy` on a minibatch, or over a whole rollout."""
        steps, compile = self.settings.rollout_steps_per_env, self.tuning_parameters.compute.compile
        return actor_critic.passes_of(self.policy, self.network_settings, steps, compile)

    @property
    def sequence_steps(self) -> int:
        return self.actor_critic.sequence_steps

    def least_deviation(self, batch: Batch) -> tf.Tensor:
        # Once every action does equally well, the advantages are only the critic's error. Scaling that
        # noise up to unit variance could push a good policy away from the solution.
        value = weighted_mean(tf.abs(batch.value_target), self.row_weights(batch))
        return self.settings.advantage_spread_floor * value

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        """Returns signals for how well the critic predicted the rollout's returns before the updates."""
        if not {"advantage", "value_target"} <= rollout.keys():  # a subclass's `prepare` may omit these
            return {}
        target, weight = rollout.value_target, self.row_weights(rollout)
        return {
            "value": weighted_mean(target - rollout.advantage, weight),
            "explained_variance": explained_variance(target=target, error=rollout.advantage, weight=weight),
        }

    def bound_penalty(self, policy: Distribution) -> tf.Tensor | float:
        weight = self.settings.bound_weight
        if isinstance(policy, DiagonalGaussian | Hybrid) and weight and self.spaces.actions.is_bounded:
            return weight * policy.over_means(bound_loss)
        return 0.0
