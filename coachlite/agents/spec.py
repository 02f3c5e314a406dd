"""What loading a preset needs to know about an agent. Nothing here imports TensorFlow."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from coachlite.config import network
from coachlite.config.agent import AgentSettings
from coachlite.config.document import Problem, Sections
from coachlite.config.sections import LearnerSettings
from coachlite.environments.spaces.description import Spaces
from coachlite.policy.exploration.outputs import Output


class AgentSpec(ABC):
    """An agent's settings classes, its defaults, and the kinds of environment that it supports.

    Each bundled agent inherits from a subclass in its package's `specs.py`, so a preset can be loaded without
    importing the agent. A user's agent overrides these attributes and methods in its own class.
    """

    Settings: ClassVar[type[AgentSettings]]
    NetworkSettings: ClassVar[type[network.NetworkSettings]] = network.NetworkSettings
    action_kinds: ClassVar[tuple[str, ...]]  # any of discrete, multi-discrete, continuous and hybrid
    selects_items: ClassVar[bool] = False  # the agent can score each item of a set (`env.action_selects`)
    needs_bounded_actions: ClassVar[bool] = False
    needs_sampled_actions: ClassVar[bool] = False  # the agent cannot learn with Greedy exploration
    # The names of the `agent` settings that must have the same values for saved weights to be loaded.
    weights_depend_on: ClassVar[tuple[str, ...]] = ()
    # True if the agent learns from the returns that episodes really had. It then cannot use the Hindsight
    # memory, which relabels goals.
    learns_from_real_returns: ClassVar[bool] = False
    # With many copies of the environment, the default `rollout_steps_per_env` is reduced, but not below this.
    # Shorter rollouts would rely too much on the critic.
    least_rollout_steps: ClassVar[int] = 8
    learns_offline: ClassVar[bool] = False  # the agent learns only from `dataset`
    predicts_returns: ClassVar[bool] = True  # the logged signal `q` or `value` estimates a discounted return

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        """Returns default settings by section, which apply wherever the preset sets nothing."""
        return {}

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        """Returns more defaults, which override `defaults` if rewards are scaled to keep values near 1."""
        return {}

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        """Yields a `Problem` for each combination of settings that are valid alone but not together."""
        return iter(())

    @classmethod
    @abstractmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        """Returns the class of `predict`'s result, which decides the exploration types that can be used."""
