"""The `agent` section: the keys that many agents share. An agent's own model extends one of these."""

import math
from typing import Any, ClassVar

from coachlite.config.settings import (
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Rate,
    Reference,
    TypedSettings,
)


class AgentSettings(TypedSettings):
    uses_next_action_mask: ClassVar[bool] = False  # whether targets maximise over the allowed next actions

    learning_rate: Rate = 3e-4
    """Adam's learning rate."""
    discount: Fraction = 0.99
    """The discount factor, gamma: how much a reward one step later is worth."""
    max_gradient_norm: NonNegative | None = None
    """A gradient with a larger norm is scaled down to this norm. `null` for no limit."""
    adam_epsilon: Positive = 1e-8
    """Adam's epsilon. Gradients that are much smaller than this take smaller steps."""
    weight_decay: NonNegative = 0.0
    """As in AdamW: each update shrinks the kernels by this times the learning rate. Biases are left alone."""
    batch_transform: Reference | None = None
    """`module:function`, a NumPy function `f(batch, rng) -> batch` that is applied to each minibatch."""


class ActorCriticSettings(AgentSettings):
    """For agents that learn an actor and a critic."""

    critic_learning_rate: Rate | None = None
    """The critics' learning rate. By default `learning_rate`, which layers shared with the actor always
    use."""


class ReplayAgentSettings(AgentSettings):
    """For agents that learn from replay."""

    uses_next_action_mask: ClassVar[bool] = True

    batch_size: PositiveCount = 256
    """Transitions in an update."""
    train_every: PositiveCount = 1
    """Steps between rounds of updates."""
    updates_per_train: PositiveCount = 1
    """Updates in each round."""
    n_step: PositiveCount = 1
    """Rewards that are summed before bootstrapping."""


class RolloutAgentSettings(AgentSettings):
    """For agents that learn from the latest rollout only."""

    rollout_steps_per_env: PositiveCount = 2048
    """Steps that each environment takes between rounds of updates."""
    epochs: PositiveCount = 1
    """Passes over each rollout."""
    batch_size: PositiveCount | None = None
    """The most transitions in an update. `null` for the whole rollout."""


class OfflineAgentSettings(AgentSettings):
    """For agents that learn from a dataset alone."""

    batch_size: PositiveCount = 256
    """Transitions in an update."""
    normalize_observation: bool = True
    """Standardise observations by the dataset's mean and deviation, and clip them to 10. Off for images."""


class OfflineValueSettings(OfflineAgentSettings):
    """For agents that learn values from a dataset alone."""

    normalize_reward: bool = True
    """Divide rewards by their root mean square in the dataset, so that their unit does not matter."""
    target_update_rate: Fraction = 0.005
    """The fraction by which the target networks move towards the online networks in each target update."""


def collection_period(settings: Any, num_envs: int) -> int:
    """Returns the environment steps from one round of updates to the next."""
    if isinstance(settings, ReplayAgentSettings):
        return settings.train_every
    return settings.rollout_steps_per_env * num_envs


def heatup_steps(settings: Any, num_envs: int, asked_for: int) -> int:
    """Returns the heat-up steps. Without replay they fill whole rollouts, so no update sees random play."""
    period = 1 if isinstance(settings, ReplayAgentSettings) else collection_period(settings, num_envs)
    return math.ceil(asked_for / period) * period
