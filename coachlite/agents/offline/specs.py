"""Settings, defaults and checks of settings for the agents that learn from a dataset alone."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from coachlite.agents.continuous.specs import SACSpec, TD3Spec, TemperatureSettings
from coachlite.agents.policy.specs import PolicySpec
from coachlite.agents.spec import AgentSpec
from coachlite.agents.value.specs import ValueSpec
from coachlite.config.agent import ActorCriticSettings, OfflineAgentSettings, OfflineValueSettings
from coachlite.config.document import Problem, Sections, merge
from coachlite.config.network import CriticNetworkSettings, NetworkSettings
from coachlite.config.sections import LearnerSettings
from coachlite.config.settings import Fraction, NonNegative, PositiveCount, Rate
from coachlite.environments.spaces.description import Spaces
from coachlite.policy.exploration.outputs import ActionLogits, Output, SquashedGaussianAction


class OfflineSpec(AgentSpec):
    """Agents that learn only from a dataset.

    `defaults` does not call `super()`, so an offline agent inherits no defaults from its other base classes.
    """

    learns_offline = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return {
            "agent": {"normalize_observation": not spaces.observations.framed},
            "schedule": {"total_steps": 30_000},
        }


class BCSpec(OfflineSpec, PolicySpec):
    """Behavioural cloning: maximises the likelihood of the dataset's actions, and ignores the rewards."""

    Settings = OfflineAgentSettings
    selects_items = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own: dict[str, Any] = {"agent": {"learning_rate": 1e-3}, "schedule": {"total_steps": 10_000}}
        return merge(super().defaults(spaces), own)


class BCQSettings(OfflineValueSettings):
    threshold: Fraction = 0.3
    """BCQ estimates how likely the logging policy was to take each action in a state. An action may be chosen
    only if its probability is at least this fraction of the most likely action's probability. 0 gives
    Q-learning, and 1 gives behavioural cloning."""


class BCQSpec(OfflineSpec, ValueSpec):
    """Batch-constrained Q-learning: Double DQN among the actions that are likely in the dataset."""

    Settings = BCQSettings
    NetworkSettings = NetworkSettings
    selects_items = False


class CQLSettings(TemperatureSettings, OfflineValueSettings):
    conservative_weight: NonNegative = 1.0
    """The weight of the penalty on the values of actions outside the dataset. It is the paper's alpha,
    applied to scaled rewards. To match a value of `min_q_weight` in the authors' code, set this key to half
    that value, since coachlite halves the squared error and their code does not."""
    action_samples: PositiveCount = 10
    """For continuous actions, the penalty is estimated from this many uniformly random actions, plus the same
    number sampled from the policy."""


class CQLSpec(OfflineSpec, SACSpec):
    """Conservative Q-learning: lowers the values of actions that the dataset does not contain."""

    Settings = CQLSettings
    action_kinds = ("discrete", "continuous")

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return SquashedGaussianAction if spaces.actions.kind == "continuous" else ActionLogits

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        if learner.spaces.actions.kind != "discrete":
            return
        agent, network = learner.agent, learner.network
        is_given = {
            "network.critic_layer_norm": network.critic_layer_norm,
            "network.critic_dropout": network.critic_dropout > 0,
            "network.critic_hidden": network.critic_hidden is not None,
            "agent.critic_learning_rate": agent.critic_learning_rate is not None,
        }
        for key in filter(is_given.get, is_given):
            yield Problem.at(key, "for discrete actions, CQL has no separate critics")
        if not agent.learn_temperature:
            yield Problem.at("agent.learn_temperature", "for discrete actions, CQL has no temperature")
        if not network.squash_mean:
            yield Problem.at("network.squash_mean", "for discrete actions, CQL has no mean")


class TD3BCSettings(ActorCriticSettings, OfflineValueSettings):
    value_weight: NonNegative = 2.5
    """How much the actor maximises the critic's value, relative to imitating the dataset (the paper's alpha).
    0 gives behavioural cloning."""
    updates_per_policy_update: PositiveCount = 2
    """The number of critic updates for each actor update."""
    target_noise_std: Rate = 0.2
    """The standard deviation of the noise that is added to the next action in the critics' target. Actions
    are scaled to [-1, 1]."""
    target_noise_limit: NonNegative = 0.5
    """The noise from `target_noise_std` is clipped to plus or minus this limit."""


class TD3BCSpec(OfflineSpec, TD3Spec):
    """TD3 whose actor also stays near the logged actions."""

    Settings = TD3BCSettings


class IQLSettings(ActorCriticSettings, OfflineValueSettings):
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.7
    """The expectile of the action values that is learned as a state's value. At 0.5, a state's value is the
    mean value of the actions that were logged in that state. Near 1, it approaches the value of the best
    logged action."""
    inverse_temperature: NonNegative = 3.0
    """How strongly the policy prefers the better actions in the dataset. 0 gives behavioural cloning."""


class IQLSpec(OfflineSpec, PolicySpec):
    """Implicit Q-learning: learns the values of logged actions only, and imitates the better actions."""

    Settings = IQLSettings
    NetworkSettings = CriticNetworkSettings
    action_kinds = ("continuous",)
