"""Base classes for the `agent` section, with the keys that many agents share."""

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
    # Whether the agent's learning targets need the action mask of the next observation.
    uses_next_action_mask: ClassVar[bool] = False

    learning_rate: Rate = 3e-4
    """Adam's learning rate."""
    discount: Fraction = 0.99
    """The discount factor, gamma: how much a reward one step later is worth."""
    max_gradient_norm: NonNegative | None = None
    """A gradient with a larger norm is scaled down to this norm. `null` for no limit."""
    adam_epsilon: Positive = 1e-8
    """Adam's epsilon. Weights whose gradients are much smaller than this are updated more slowly."""
    weight_decay: NonNegative = 0.0
    """Weight decay, as in AdamW: each update shrinks the weights by a fraction that equals this value times
    the learning rate. Biases do not decay."""
    batch_transform: Reference | None = None
    """A NumPy function `f(batch, rng) -> batch` to apply to each minibatch, given as `module:function`."""


class ActorCriticSettings(AgentSettings):
    """For agents that learn an actor and a critic."""

    critic_learning_rate: Rate | None = None
    """The critics' learning rate. Defaults to `learning_rate`. Layers that are shared with the actor always
    use `learning_rate`."""


class ReplayAgentSettings(AgentSettings):
    """For agents that learn from replay."""

    uses_next_action_mask: ClassVar[bool] = True

    batch_size: PositiveCount = 256
    """Transitions in an update."""
    train_every: PositiveCount = 1
    """The number of environment steps between rounds of updates."""
    updates_per_train: PositiveCount = 1
    """The number of updates to run after every `train_every` environment steps."""
    n_step: PositiveCount = 1
    """The n of n-step returns: how many rewards are summed before bootstrapping."""


class RolloutAgentSettings(AgentSettings):
    """For agents that learn from the latest rollout only."""

    rollout_steps_per_env: PositiveCount = 2048
    """The number of steps that each copy of the environment takes in one rollout."""
    epochs: PositiveCount = 1
    """Passes over each rollout."""
    batch_size: PositiveCount | None = None
    """The largest number of transitions in a minibatch. With `null`, each update uses the whole rollout."""


class OfflineAgentSettings(AgentSettings):
    """For agents that learn from a dataset alone."""

    batch_size: PositiveCount = 256
    """Transitions in an update."""
    normalize_observation: bool = True
    """Standardise observations by the dataset's mean and standard deviation, and clip them to plus or minus
    10. Off for images."""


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
    """Returns the number of steps of random play before learning begins.

    For an agent without replay, `asked_for` is rounded up to whole rollouts, so that no update uses random
    actions.
    """
    period = 1 if isinstance(settings, ReplayAgentSettings) else collection_period(settings, num_envs)
    return math.ceil(asked_for / period) * period
