"""Policies that a trained one is compared with: random play, a constant, a user's rule and another run."""

from abc import abstractmethod
from typing import Any

import numpy as np

from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.policy.constant import repeated, zero_action
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.policy.policy import Choice, Policy


class RandomPolicy(Policy):
    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        return self.spaces.actions.random(exploration.rng, len(inputs.observation), inputs.action_mask), {}


class ConstantPolicy(Policy):
    """Always takes one encoded action, which by default is the one nearest to doing nothing."""

    def __init__(self, spaces: Spaces, action: np.ndarray | None = None) -> None:
        super().__init__(spaces)
        self.action = zero_action(spaces.actions) if action is None else action

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        actions = repeated(self.spaces.actions, self.action, len(inputs.observation), inputs.action_mask)
        return _with_epsilon(actions, inputs, exploration), {}


class RawPolicy(Policy):
    """Acts on observations before `env.filters`, which it must be shown before each `choose`."""

    @abstractmethod
    def begin(self, count: int) -> None:
        """Begins an episode in each of so many copies."""

    def show(self, copies: np.ndarray, observations: list[Any]) -> None:
        self._shown = list(zip(copies.tolist(), observations, strict=True))


class RulePolicy(RawPolicy):
    """A user's function or class. Its actions are already in the environment's terms."""

    def __init__(self, rule: Rule, rng: Any = None, source: Any = None) -> None:
        """`rng` is for a rule that asks for one. In a game, each copy makes its own rule from `source`."""
        super().__init__(rule.spaces)
        self.rule, self.rng, self.source = rule, rng, source

    def begin(self, count: int) -> None:
        self.rule.begin(count)

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        masks = [None] * len(self._shown) if inputs.action_mask is None else inputs.action_mask
        actions = [
            self.rule.act(copy, observation, encoded, mask, self.rng)
            for (copy, observation), encoded, mask in zip(self._shown, inputs.observation, masks, strict=True)
        ]
        return _with_epsilon(np.array(actions).view(Decoded), inputs, exploration), {}


class WithOwnFilters(RawPolicy):
    """Another run's policy, which sees observations through the filters that it was trained with."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.spaces, policy.settings)
        self._policy = policy

    def begin(self, count: int) -> None:
        self._frames: list[tuple[Any, ...]] = [()] * count

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        rows = []
        for copy, observation in self._shown:
            row, self._frames[copy], _ = self._policy.raw_inputs.encode(
                observation, self._frames[copy], False
            )
            rows.append(row)
        return self._policy.choose(inputs._replace(observation=stack(rows)), exploration)


def _with_epsilon(actions: np.ndarray, inputs: PolicyInput, exploration: Exploration) -> np.ndarray:
    """Applies `schedule.evaluation_epsilon`, so that a baseline plays on the same terms as a network."""
    return (
        exploration.with_random_actions(actions, inputs) if isinstance(exploration, Evaluating) else actions
    )
