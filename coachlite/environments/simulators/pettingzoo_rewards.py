"""Checking that every reward of a game reaches its agent exactly once."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from coachlite.environments.strictness import refuse_if_strict

_REWARDS_DISAGREE = (
    "The reward that last() gives is not the sum of `rewards` since the agent's action, so its return is "
    "unknown. In step, set `self._cumulative_rewards[agent] = 0` for the agent that acts, set every agent's "
    "`self.rewards` for this step alone, and then call `self._accumulate_rewards()`."
)


def refuse_lost_reward(agent: Any, *, strict: bool) -> None:
    refuse_if_strict(
        f"A reward would be lost: {agent} was paid while it was not in the game. Pay it as it leaves, or "
        "keep it in `agents`, not terminated, until the end.",
        strict=strict,
    )


class RewardLedger:
    """Compares an `AECEnv`'s `last()` with its `rewards`, as PettingZoo's `api_test` does.

    A game that never zeroes `_cumulative_rewards` reports running totals, which are turned back into rewards.
    """

    def __init__(self, env: Any, *, strict: bool) -> None:
        self._env, self._strict = env, strict
        self._owed: dict[Any, float] = {}  # by `rewards`, since each agent's last turn
        self._paid: dict[Any, float] = {}  # in this episode, to each agent that has had a turn
        self._largest, self._is_on = 0.0, False

    def begin(self) -> None:
        self._owed, self._paid, self._is_on = self._cumulative(), {}, True

    def add_step(self, present: Container[Any]) -> None:
        """After a move. `present` holds the agents that had not left before it."""
        for agent, reward in _nonzero(getattr(self._env, "rewards", {})).items():
            if agent in self._paid and agent not in present and agent not in self._env.agents:
                refuse_lost_reward(agent, strict=self._strict)
            self._owed[agent] = self._owed.get(agent, 0.0) + reward
            self._largest = max(self._largest, abs(reward))

    @contextlib.contextmanager
    def last_turn(self) -> Iterator[None]:
        """Around `step(None)`, in which a game may pay the others, or may leave `rewards` as they were."""
        before = self._cumulative()
        yield
        for agent, total in self._cumulative().items():
            self._owed[agent] = self._owed.get(agent, 0.0) + total - before.get(agent, 0.0)

    def settle(self, agent: Any, reported: Any) -> Any:
        """The agent's reward since its last action, given what `last()` has `reported`."""
        owed = self._owed.pop(agent, 0.0)
        total = self._paid[agent] = self._paid.get(agent, 0.0) + owed
        if not self._is_on or (number := _finite(reported)) is None or self._agrees(number, owed):
            return reported
        if self._agrees(number, total):
            return owed
        self._is_on = False
        refuse_if_strict(_REWARDS_DISAGREE, strict=self._strict)
        return reported

    def _agrees(self, first: float, second: float) -> bool:
        """The tolerance allows for a game that adds up in float32."""
        return math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-5 * self._largest)

    def _cumulative(self) -> dict[Any, float]:
        return _nonzero(getattr(self._env, "_cumulative_rewards", {}))

    def get_state(self) -> dict[str, Any] | None:
        if not self._is_on:
            return None
        agents = self._env.possible_agents
        owed, paid = ([sums.get(agent) for agent in agents] for sums in (self._owed, self._paid))
        return {"owed": owed, "paid": paid, "largest": self._largest}

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Without a state, `last()` is trusted until the next episode."""
        self._is_on, self._largest = bool(state), state["largest"] if state else 0.0
        self._owed, self._paid = (self._by_agent(state[name]) if state else {} for name in ("owed", "paid"))

    def _by_agent(self, sums: list[float | None]) -> dict[Any, float]:
        pairs = zip(self._env.possible_agents, sums, strict=True)
        return {agent: each for agent, each in pairs if each is not None}


def _nonzero(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    numbers = {}
    for agent, reward in rewards.items():
        if (type(reward) not in (int, float) or reward) and (number := _finite(reward)):  # most are a plain 0
            numbers[agent] = number
    return numbers


def _finite(reward: Any) -> float | None:
    """None for a reward that the runner will refuse with its own message."""
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
