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
    """An agent's settings models and defaults, and the environments that it can act in.

    A bundled agent inherits these from its class in `specs.py`, which is all that loading imports.
    A user's agent overrides them in its own class.
    """

    Settings: ClassVar[type[AgentSettings]]
    NetworkSettings: ClassVar[type[network.NetworkSettings]] = network.NetworkSettings
    action_kinds: ClassVar[tuple[str, ...]]  # any of discrete, multi-discrete, continuous and hybrid
    selects_items: ClassVar[bool] = False  # it can score each item of a set, for `env.action_selects`
    needs_bounded_actions: ClassVar[bool] = False
    needs_sampled_actions: ClassVar[bool] = False  # it cannot learn from Greedy exploration
    weights_depend_on: ClassVar[tuple[str, ...]] = ()  # its own settings that change what the weights mean
    learns_from_real_returns: ClassVar[bool] = False  # it cannot learn from goals relabelled by Hindsight
    least_rollout_steps: ClassVar[int] = 8  # for each copy; shorter rollouts rely too much on the critic
    learns_offline: ClassVar[bool] = False  # it learns from `dataset` alone
    predicts_returns: ClassVar[bool] = True  # its signal `q` or `value`, if any, is a discounted return

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        """Settings by section, for whatever the preset leaves out."""
        return {}

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        """Settings that override `defaults` when rewards are scaled so that values are near 1."""
        return {}

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        """Settings that are valid one by one, but make no sense together."""
        return iter(())

    @classmethod
    @abstractmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        """What `predict` returns, which decides the exploration policies that fit."""
