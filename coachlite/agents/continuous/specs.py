"""Settings, defaults and checks of settings for the off-policy agents for continuous control."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from coachlite.agents.policy.specs import PolicySpec
from coachlite.agents.spec import AgentSpec
from coachlite.config import network
from coachlite.config.agent import ActorCriticSettings, AgentSettings, ReplayAgentSettings
from coachlite.config.document import Problem, Sections, merge
from coachlite.config.network import ActorCriticNetworkSettings, SquashingNetworkSettings
from coachlite.config.sections import LearnerSettings
from coachlite.config.settings import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Rate,
)
from coachlite.environments.spaces.description import Spaces
from coachlite.policy.exploration.outputs import Output, PointAction, SquashedGaussianAction


class TargetSettings(ReplayAgentSettings):
    target_update_rate: Fraction = 0.005
    """The fraction by which the target networks move towards the online networks in each target update."""


class DelaySettings(ActorCriticSettings, ReplayAgentSettings):
    updates_per_policy_update: PositiveCount = 1
    """The number of critic updates for each actor update."""


class DeterministicSpec(AgentSpec):
    """Agents with a deterministic policy, which explore by adding noise to their actions."""

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return {
            "exploration": {"type": "OUProcess"},
            "schedule": {"total_steps": 30_000, "heatup_steps": 1000},
        }

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return PointAction


class DDPGSettings(ActorCriticSettings, TargetSettings):
    pass


class DDPGSpec(DeterministicSpec):
    """Deep deterministic policy gradient: an actor that follows its critic's gradient."""

    Settings: ClassVar[type[AgentSettings]] = DDPGSettings
    NetworkSettings = SquashingNetworkSettings


class TD3Settings(DelaySettings, TargetSettings):
    target_noise_std: Rate = 0.2
    """The standard deviation of the noise that is added to the next action in the critics' target. Actions
    are scaled to [-1, 1]."""
    target_noise_limit: NonNegative = 0.5
    """The noise from `target_noise_std` is clipped to plus or minus this limit."""


class TD3Spec(DDPGSpec):
    """Twin delayed DDPG: DDPG with two critics, noise on the target action, and fewer actor updates."""

    Settings: ClassVar[type[AgentSettings]] = TD3Settings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {"agent": {"updates_per_policy_update": 2}, "exploration": {"type": "AdditiveNoise"}}
        return merge(super().defaults(spaces), own)


class NAFSpec(DeterministicSpec):
    """Normalised advantage functions: Q-learning with values that are quadratic in the action."""

    Settings = TargetSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return merge(super().defaults(spaces), {"agent": {"learning_rate": 1e-3}})

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        # An untrained network's values are large compared with scaled rewards. Updating the target network
        # faster corrects those values sooner.
        return {"agent": {"target_update_rate": 0.02}}


# The initial temperature to use if rewards are scaled to keep values near 1. It is roughly one step's reward.
SCALED_TEMPERATURE = 0.01
_FEW_INPUTS = 16  # with at most this many inputs, narrow critics learn as well and run several times faster


class TemperatureSettings(ActorCriticSettings):
    initial_temperature: Positive = 1.0
    """The initial temperature, which is the weight of the entropy bonus."""
    learn_temperature: bool = True
    """Adjust the temperature to reach the target entropy. Otherwise it stays at `initial_temperature`."""
    target_entropy_per_dimension: Number = -1.0
    """The target entropy, for each dimension of the action."""


class SoftActorSettings(TemperatureSettings, DelaySettings):
    pass


class SACSettings(SoftActorSettings, TargetSettings):
    policy_value: Annotated[Literal["min", "mean"], AnyCase] = "min"
    """Whether the actor maximises the minimum or the mean of the two critics' values. DroQ takes the mean."""


class SACSpec(PolicySpec):
    """Soft actor-critic, with twin critics and a learned temperature."""

    Settings: ClassVar[type[AgentSettings]] = SACSettings
    NetworkSettings: ClassVar[type[network.NetworkSettings]] = SquashingNetworkSettings
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_bounded_actions = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return merge(super().defaults(spaces), {"schedule": {"total_steps": 30_000, "heatup_steps": 100}})

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        if spaces.observations.framed:
            return {"agent": {"initial_temperature": SCALED_TEMPERATURE}}
        inputs = spaces.observations.width(1) + spaces.actions.size
        return {
            "agent": {
                "learning_rate": {"from": 1e-3, "to": 0},
                "batch_size": 128,
                "train_every": 8,  # run 8 updates after every 8 steps
                "updates_per_train": 8,
                "initial_temperature": SCALED_TEMPERATURE,
            },
            "network": {"hidden": [64, 64]} if inputs <= _FEW_INPUTS else {},
            "schedule": {"total_steps": 50_000, "heatup_steps": 1000},
        }

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return SquashedGaussianAction


class TQCSettings(SoftActorSettings, TargetSettings):
    critics: PositiveCount = 2
    """The number of critics, whose quantiles are pooled for the target. The paper uses 5."""
    quantiles: PositiveCount = 25
    """How many quantiles of the return each critic learns."""
    dropped_quantiles_per_critic: Count = 2
    """The target pools all the critics' quantiles, and drops the highest ones. The number dropped is this
    value times `critics`. Dropping more lowers the value estimates."""


class TQCSpec(SACSpec):
    """Truncated quantile critics: SAC whose target drops the top of the return's distribution."""

    Settings = TQCSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return merge(super().defaults(spaces), {"agent": {"batch_size": 128}})

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        agent = learner.agent
        if agent.dropped_quantiles_per_critic >= agent.quantiles:
            yield Problem.at(
                "agent.dropped_quantiles_per_critic",
                f"dropping {agent.dropped_quantiles_per_critic} of {agent.quantiles} quantiles leaves "
                "no target; drop fewer, or raise agent.quantiles",
            )


class CrossQSettings(SoftActorSettings):
    renorm_warmup_updates: Count = 100_000
    """The number of updates with plain batch normalisation, before batch renormalisation begins."""


class CrossQSpec(SACSpec):
    """SAC with batch renormalisation in place of target networks."""

    Settings = CrossQSettings
    NetworkSettings = ActorCriticNetworkSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {"learning_rate": 1e-3, "batch_size": 128, "updates_per_policy_update": 3}
        return merge(super().defaults(spaces), {"agent": own})

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        if learner.network.layer_norm:
            yield Problem.at(
                "network.layer_norm", "CrossQ normalises each layer over the batch already; set this to false"
            )
        if learner.agent.batch_size == 1:
            yield Problem.at(
                "agent.batch_size", "CrossQ normalises over the batch, which turns a batch of one into zeros"
            )
