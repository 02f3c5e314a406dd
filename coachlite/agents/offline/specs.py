"""The settings, defaults and conflicts of the agents that learn from a dataset alone."""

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
    """Agents that learn from a dataset alone. Its `defaults` replace those of any base after it."""

    learns_offline = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return {
            "agent": {"normalize_observation": not spaces.observations.framed},
            "schedule": {"total_steps": 30_000},
        }


class BCSpec(OfflineSpec, PolicySpec):
    """Behavioural cloning: makes the dataset's actions likely, and ignores its rewards."""

    Settings = OfflineAgentSettings
    selects_items = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own: dict[str, Any] = {"agent": {"learning_rate": 1e-3}, "schedule": {"total_steps": 10_000}}
        return merge(super().defaults(spaces), own)


class BCQSettings(OfflineValueSettings):
    threshold: Fraction = 0.3
    """The least probability of an action in the dataset, relative to the likeliest action, for it to be
    chosen. 0 is Q-learning; 1 is cloning."""


class BCQSpec(OfflineSpec, ValueSpec):
    """Batch-constrained Q-learning: Double DQN among the actions that are likely in the dataset."""

    Settings = BCQSettings
    NetworkSettings = NetworkSettings
    selects_items = False


class CQLSettings(TemperatureSettings, OfflineValueSettings):
    conservative_weight: NonNegative = 1.0
    """The weight of the penalty on the values of actions that the dataset did not take. It is the paper's
    alpha, applied to scaled rewards. The authors' code does not halve its squared error, so its
    `min_q_weight` is twice this."""
    action_samples: PositiveCount = 10
    """For continuous actions: how many actions the penalty draws uniformly. It draws as many from the
    policy."""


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
    """The paper's alpha: the weight of the critic's value against imitating the dataset. 0 is cloning."""
    updates_per_policy_update: PositiveCount = 2
    """Updates of the critics for each one of the actor."""
    target_noise_std: Rate = 0.2
    """The deviation of the noise on the target's action, where [-1, 1] spans the action's bounds."""
    target_noise_limit: NonNegative = 0.5
    """That noise is clipped to plus or minus this."""


class TD3BCSpec(OfflineSpec, TD3Spec):
    """TD3 whose actor also stays near the logged actions."""

    Settings = TD3BCSettings


class IQLSettings(ActorCriticSettings, OfflineValueSettings):
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.7
    """At 0.5, a state's value is the mean over its actions in the dataset. Towards 1, it approaches their
    maximum."""
    inverse_temperature: NonNegative = 3.0
    """How strongly the policy prefers the better logged actions. 0 is cloning."""


class IQLSpec(OfflineSpec, PolicySpec):
    """Implicit Q-learning: values only the logged actions, and clones the better ones."""

    Settings = IQLSettings
    NetworkSettings = CriticNetworkSettings
    action_kinds = ("continuous",)
