"""What the agents that follow a policy gradient over fresh rollouts have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.config.agent import AgentSettings, RolloutAgentSettings
from coachlite.config.document import Problem, merge
from coachlite.config.schedules import Rate
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Number
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch
from coachlite.networks.rescaling import preserve_outputs
from coachlite.objectives.policy_gradient import standardized


class OnPolicySettings(RolloutAgentSettings):
    entropy_weight: Rate = 0.0
    """The bonus for a policy that stays undecided."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch. A spread below 1% of the values is divided by that 1%."""
    initial_log_std: Number = 0.0
    """The log deviation that continuous actions start with, where [-1, 1] spans their bounds."""


class OnPolicyAgent(PolicyOptimizationAgent):
    Settings: ClassVar[type[AgentSettings]] = OnPolicySettings
    # Whether the objective allows for the policy having moved since it collected the rollout.
    reuses_rollouts: ClassVar[bool] = False

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {"agent": {"max_gradient_norm": 0.5}, "network": {"hidden": [64, 64], "activation": "tanh"}}
        return merge(super().defaults(spaces), own)

    @classmethod
    def objections(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().objections(tuning_parameters)
        agent = tuning_parameters.agent
        if agent.epochs > 1 and not cls.reuses_rollouts:
            yield Problem.at(
                "agent.epochs",
                f"{agent.type}'s gradient holds only for the policy that collected the rollout, "
                "so it makes one pass; set this to 1, or use PPO, which can make several",
            )
        rollout_steps = agent.rollout_steps_per_env * tuning_parameters.env.num_envs
        if agent.normalize_advantage and 1 in (agent.batch_size, rollout_steps):
            yield Problem.at(
                "agent.normalize_advantage",
                "a minibatch of one transition standardises to 0, so the policy would learn nothing; "
                "set this to false, or use larger minibatches",
            )
        if tuning_parameters.exploration.type == "Greedy" and not tuning_parameters.evaluate:
            yield Problem.at(
                "exploration.type",
                f"{agent.type} learns from actions that are drawn from its policy, and Greedy draws none; "
                f"use {cls.defaults(tuning_parameters.spaces)['exploration']['type']}",
            )

    def update_normalizer(self, observations: np.ndarray) -> None:
        """A policy that may move only a little with each rollout could not keep up with the statistics."""
        assert self.normalizer
        centre, scale = self.normalizer.centre, self.normalizer.scale
        super().update_normalizer(observations)
        is_relative = self.tuning_parameters.normalization == "relative"
        if self.reuses_rollouts and is_relative and self.network_settings.torso == "dense":
            shift = self.normalizer.centre - centre
            preserve_outputs(self.policy, old_scale=scale, scale=self.normalizer.scale, centre_shift=shift)

    def least_deviation(self, batch: Batch) -> tf.Tensor:
        """Advantages that spread less than this are not scaled up any further."""
        return tf.zeros(())

    def advantage(self, batch: Batch) -> tf.Tensor:
        if not self.settings.normalize_advantage:
            return batch.advantage
        return standardized(batch.advantage, least_deviation=self.least_deviation(batch))
