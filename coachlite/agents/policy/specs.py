"""Settings, defaults and checks of settings for the agents that learn a policy from fresh rollouts."""

from collections.abc import Iterator
from typing import Any, ClassVar

from coachlite.agents.spec import AgentSpec
from coachlite.config.agent import ActorCriticSettings, AgentSettings, RolloutAgentSettings
from coachlite.config.document import Problem, Sections, merge
from coachlite.config.network import RecurrentNetworkSettings
from coachlite.config.sections import LearnerSettings
from coachlite.config.settings import Fraction, NonNegative, Number, Positive, Rate
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import FLAT_TORSOS
from coachlite.policy.exploration.outputs import ActionLogits, GaussianAction, HybridAction, Output

# For each kind of action: the default exploration type, and the class of the policy's output. The kinds that
# are not listed use `_CATEGORICAL`.
_DRAWN_BY: dict[str, tuple[str, type[Output]]] = {
    "continuous": ("Gaussian", GaussianAction),
    "hybrid": ("Hybrid", HybridAction),
}
_CATEGORICAL = "Categorical", ActionLogits


class PolicySpec(AgentSpec):
    """Agents whose network gives a distribution over actions."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "multi-discrete", "continuous", "hybrid")

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return {"exploration": {"type": _DRAWN_BY.get(spaces.actions.kind, _CATEGORICAL)[0]}}

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return _DRAWN_BY.get(spaces.actions.kind, _CATEGORICAL)[1]


class OnPolicySettings(RolloutAgentSettings):
    adam_epsilon: Positive = 1e-5
    """Adam's epsilon. Weights whose gradients are much smaller than this take smaller steps."""
    entropy_weight: Rate = 0.0
    """The weight of the entropy bonus, which keeps the policy exploring."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""
    initial_log_std: Number = 0.0
    """The initial log standard deviation of continuous actions, in units where their bounds are -1 and 1."""


class OnPolicySpec(PolicySpec):
    """Follows a policy gradient over fresh rollouts."""

    Settings: ClassVar[type[AgentSettings]] = OnPolicySettings
    selects_items = True
    needs_sampled_actions = True
    # True if the objective stays valid after the policy has changed, so that the agent can train on a rollout
    # for several epochs.
    reuses_rollouts: ClassVar[bool] = False

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {"agent": {"max_gradient_norm": 0.5}, "network": {"hidden": [64, 64], "activation": "tanh"}}
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        agent = learner.agent
        if agent.epochs > 1 and not cls.reuses_rollouts:
            yield Problem.at(
                "agent.epochs",
                f"{agent.type}'s gradient holds only for the policy that collected the rollout, "
                "so it makes one pass; set this to 1, or use PPO, which can make several",
            )
        rollout_steps = agent.rollout_steps_per_env * learner.env.num_envs
        if agent.normalize_advantage and 1 in (agent.batch_size, rollout_steps):
            yield Problem.at(
                "agent.normalize_advantage",
                "a minibatch of one transition standardises to 0, so the policy would learn nothing; "
                "set this to false, or use larger minibatches",
            )
        yield from _sharing_conflicts(learner)
        yield from _recurrence_conflicts(learner)


class AdvantageSettings(OnPolicySettings, ActorCriticSettings):
    gae_lambda: Fraction = 0.95
    """The lambda of GAE. 0 gives one-step advantages, and 1 gives whole returns."""
    advantage_spread_floor: NonNegative = 0.01
    """A lower limit on the standard deviation by which advantages are divided when they are standardised. The
    limit is this number times the mean magnitude of the critic's targets. The papers use 0."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's loss."""
    bound_weight: NonNegative = 0.0
    """The weight of a penalty that applies when the policy's mean action lies outside the action bounds. If
    the mean is far outside them, every sampled action is clipped to the same value, so only this penalty
    pulls the mean back. The penalty needs all continuous actions to be bounded."""
    central_critic: bool = False
    """With several agents, the critic also sees the environment's `state()`, or every agent's observation if
    there is no `state()`. Each actor still sees only its own agent's observation. With PPO, this is MAPPO (Yu
    et al., 2022)."""


class AdvantageSpec(OnPolicySpec):
    """An actor and a critic in one network, with one optimiser."""

    NetworkSettings = RecurrentNetworkSettings


class PolicyGradientSpec(OnPolicySpec):
    """REINFORCE: the policy gradient from Monte Carlo returns, with no critic."""

    # Rollouts must be long: with no critic, an action gets no credit for rewards after the rollout's end.
    least_rollout_steps = 128

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        # Start with a small standard deviation, because REINFORCE makes too few updates to reduce it quickly.
        own = {"learning_rate": 3e-3, "rollout_steps_per_env": 128, "initial_log_std": -0.7}
        return merge(super().defaults(spaces), {"agent": own})


class ActorCriticSpec(AdvantageSpec):
    """Advantage actor-critic (A2C): one update from each short rollout."""

    Settings = AdvantageSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {
            "learning_rate": 1e-3,
            "rollout_steps_per_env": 16,
            "gae_lambda": 1.0,  # the paper's n-step returns
            "normalize_advantage": False,
            # A Gaussian's entropy has no upper limit, so a bonus could make the Gaussian ever wider.
            "entropy_weight": 0.0 if spaces.actions.continuous else 0.01,
        }
        return merge(super().defaults(spaces), {"agent": own})


class PPOSettings(AdvantageSettings):
    clip_range: Rate = 0.2
    """The objective is clipped where an action's probability ratio is further than this from 1."""
    target_kl: Rate | None = None
    """Skip the remaining updates on a rollout once the policy has changed too much, that is, once the KL
    divergence on a minibatch exceeds 1.5 times this value. The signal `updates_taken` counts the updates
    made."""


class PPOSpec(AdvantageSpec):
    """Proximal policy optimisation with the clipped objective."""

    Settings: ClassVar[type[AgentSettings]] = PPOSettings
    reuses_rollouts = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = (
            {"epochs": 4, "batch_size": 256}
            if spaces.observations.framed
            else {"epochs": 10, "batch_size": 64}
        )
        return merge(super().defaults(spaces), {"agent": own})

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        if spaces.observations.framed:
            return {}
        own: dict[str, Any] = {
            "learning_rate": {"from": 1e-3, "to": 0},
            "rollout_steps_per_env": 1024,
            "batch_size": 128,
        }
        if spaces.actions.kind != "continuous":
            own["entropy_weight"] = 0.01
        if getattr(spaces.actions, "is_bounded", False):
            own |= {"initial_log_std": -0.7, "bound_weight": 0.1}
        return {"agent": own, "network": {"activation": "relu"}, "schedule": {"total_steps": 200_000}}


class KLPenaltyPPOSettings(AdvantageSettings):
    target_kl: Rate = 0.01
    """How far the policy should move with each rollout, as a KL divergence."""
    initial_kl_penalty: Positive = 1.0
    """The initial weight of the KL penalty. The weight doubles or halves after each rollout whose KL
    divergence is far from `target_kl`."""


class KLPenaltyPPOSpec(PPOSpec):
    """Proximal policy optimisation with an adaptive penalty on the KL divergence."""

    Settings = KLPenaltyPPOSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return merge(super().defaults(spaces), {"agent": {"epochs": 10, "batch_size": 64}})


def _sharing_conflicts(learner: LearnerSettings) -> Iterator[Problem]:
    network = learner.network
    is_shared = network.torso not in FLAT_TORSOS or getattr(network, "recurrent", False)
    if getattr(learner.agent, "central_critic", False):
        if getattr(network, "recurrent", False):
            yield Problem.at(
                "agent.central_critic", "a recurrent actor shares its memory with the critic; turn one off"
            )
    elif is_shared and getattr(network, "critic_hidden", None) is not None:
        yield Problem.at(
            "network.critic_hidden",
            "with a torso or a memory, the critic shares the actor's hidden layers; set this to null",
        )


def _recurrence_conflicts(learner: LearnerSettings) -> Iterator[Problem]:
    if not getattr(learner.network, "recurrent", False):
        return
    agent = learner.agent
    steps = min(learner.network.sequence_steps, agent.rollout_steps_per_env)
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
