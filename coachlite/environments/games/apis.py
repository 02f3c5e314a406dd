"""PettingZoo's two APIs as one: after each step, the agents that are to act and those that have left."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, UserCodeError

_ENDS_ON_ILLEGAL_MOVES = "pettingzoo.utils.wrappers.terminate_illegal.TerminateIllegalWrapper"
_CHECKERS = (
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
)


class Arrival(NamedTuple):
    """The result of an agent's last action. The observation may be None if the agent has terminated."""

    agent: Any
    observation: Any
    reward: Any  # the sum since that action
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Api(ABC):
    # In a game of turns: the agent that moved last, and the entries that its move added to its `info`.
    after_move: tuple[Any, dict[str, Any]] | None = None

    def __init__(self, env: Any, *, strict: bool = True) -> None:
        self.env, self._strict = env, strict
        self.present: dict[Any, None] = {}  # the agents that have not left, as an ordered set

    @abstractmethod
    def reset(self, **arguments: Any) -> list[Arrival]: ...

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> list[Arrival]: ...

    @abstractmethod
    def cut(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Truncates the episode at a time limit, and returns the step's arrivals with that ending."""

    def get_state(self) -> dict[str, Any]:
        return {"present": [list(self.env.possible_agents).index(agent) for agent in self.present]}

    def set_state(self, state: dict[str, Any]) -> None:
        """Call this after the environment's own `set_state`."""
        agents = list(self.env.possible_agents)
        self.present = dict.fromkeys(agents[position] for position in state["present"])

    def infos(self, arrivals: list[Arrival]) -> list[dict[str, Any]]:
        """The `info` of every agent that is present."""
        return [arrival.info for arrival in arrivals]


class Simultaneous(Api):
    def reset(self, **arguments: Any) -> list[Arrival]:
        result = self.env.reset(**arguments)
        if not _are_dicts(result, 2):
            raise PresetError(
                "A ParallelEnv's reset must return two dicts by agent, (observations, infos), "
                f"not {result!r:.80}."
            )
        self.present = dict.fromkeys(self.env.agents)
        return self._arrivals(result[0], {}, {}, {}, result[1])

    def step(self, actions: dict[Any, Any]) -> list[Arrival]:
        result = self.env.step(actions)
        if not _are_dicts(result, 5):
            raise PresetError(
                "A ParallelEnv's step must return five dicts by agent, (observations, rewards, terminations, "
                f"truncations, infos), not {result!r:.80}."
            )
        arrivals = self._arrivals(*result)
        self._check_keys(arrivals, *result[1:4])
        return arrivals

    def _check_keys(
        self, arrivals: list[Arrival], rewards: Mapping[Any, Any], *endings: Mapping[Any, Any]
    ) -> None:
        """Refuses a reward or an ending for an agent that is not in the game, since it would be lost."""
        arrived = {each.agent for each in arrivals}
        paid = [key for key in rewards if key not in arrived and np.any(rewards[key])]
        ended = [key for each in endings for key in each if key not in arrived and each[key] and self.present]
        for key in (*paid, *ended):
            if key not in self.env.possible_agents:
                raise UserCodeError(
                    f"step gave a reward or an ending for {key!r}, which is not among possible_agents. "
                    "Give each agent its own."
                )
        if paid:
            refuse_lost_reward(paid[0], strict=self._strict)

    def _arrivals(self, *by_agent: Mapping[Any, Any]) -> list[Arrival]:
        """An agent that disappears from `agents` has terminated. One that ends but stays listed has left."""
        observations, rewards, terminations, truncations, infos = by_agent
        listed, arrivals, before, self.present = dict.fromkeys(self.env.agents), [], self.present, {}
        for agent in before | listed:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in listed)
            if agent not in before and (terminated or truncated or agent not in observations):
                continue  # it left at an earlier step
            if not (terminated or truncated):
                self.present[agent] = None
            observation, reward, info = observations.get(agent), rewards.get(agent, 0.0), infos.get(agent)
            arrivals.append(Arrival(agent, observation, reward, terminated, truncated, info or {}))
        return arrivals

    def cut(self, arrivals: list[Arrival]) -> list[Arrival]:
        self.present = {}
        return [each._replace(truncated=True) for each in arrivals]


class InTurns(Api):
    """An `AECEnv`. An agent that has left gets one more turn, in which `last()` gives its final reward."""

    def __init__(self, env: Any, *, strict: bool = True) -> None:
        # The wrapper that punishes illegal moves takes as long as a move, so legal moves bypass it.
        self._referee = env if _name_of(env) == _ENDS_ON_ILLEGAL_MOVES else None
        super().__init__(env.env if self._referee else env, strict=strict)
        self._to_act: Arrival | None = None
        self._ledger = RewardLedger(self.env, strict=strict)

    def reset(self, **arguments: Any) -> list[Arrival]:
        self.env.reset(**arguments)
        self.present, self.after_move = {}, None
        self._ledger.begin()
        return self._arrivals()

    def step(self, actions: dict[Any, Any]) -> list[Arrival]:
        ((agent, action),) = actions.items()
        known = set(self._info_of(agent))
        (self._referee if self._referee and not self._is_allowed(action) else self.env).step(action)
        self._ledger.add_step(self.present)
        info = self._info_of(agent)
        added = info and {key: value for key, value in info.items() if key not in known}
        self.after_move = (agent, added) if added else None
        return self._arrivals()

    def _info_of(self, agent: Any) -> dict[str, Any]:
        return self.env.infos.get(agent) or {}

    def _is_allowed(self, action: Any) -> bool:
        if self._to_act is None:  # after `set_state`
            return False
        _, observation, *_, info = self._to_act
        return (observation if isinstance(observation, dict) else info)["action_mask"][action]

    def _arrivals(self) -> list[Arrival]:
        env, arrivals = self.env, {}
        while listed := env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent not in arrivals:  # otherwise one of the errors below is raised
                reward = self._ledger.settle(agent, reward)
            if not (terminated or truncated):
                self.present[agent] = None
                if len(self.present) != len(listed):  # add agents that have not had a turn yet
                    self.present |= dict.fromkeys(each for each in listed if not self._has_ended(each))
                if agent in arrivals:
                    raise UserCodeError(f"{agent} is to act at the step at which it left; let it join later")
                arrivals[agent] = self._to_act = Arrival(agent, observation, reward, False, False, info or {})
                break
            if agent in arrivals:
                raise UserCodeError(
                    f"{agent} has left, but is still selected after step(None). For such an agent, begin "
                    "step with `return self._was_dead_step(action)`."
                )
            arrivals[agent] = Arrival(
                agent, observation, reward, bool(terminated), bool(truncated), info or {}
            )
            self.present.pop(agent, None)
            with self._ledger.last_turn():
                env.step(None)
        for agent in [agent for agent in self.present if agent not in listed]:  # left with no last turn
            truncated = bool(env.truncations.get(agent))
            arrivals[agent] = self._out_of_turn(agent, bool(env.terminations.get(agent)) or not truncated)
            del self.present[agent]
        return list(arrivals.values())

    def _has_ended(self, agent: Any) -> bool:
        return self.env.terminations.get(agent) or self.env.truncations.get(agent)

    def _out_of_turn(self, agent: Any, terminated: bool) -> Arrival:
        env = self.env
        observation = None if terminated else env.observe(agent)
        reward = self._ledger.settle(agent, env._cumulative_rewards.get(agent, 0.0))
        return Arrival(agent, observation, reward, terminated, not terminated, self._info_of(agent))

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"ledger": self._ledger.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._to_act = None
        self._ledger.set_state(state["ledger"])

    def cut(self, arrivals: list[Arrival]) -> list[Arrival]:
        arrived, self.present = {each.agent for each in arrivals}, {}
        waiting = [agent for agent in self.env.agents if agent not in arrived]
        return [each._replace(truncated=True) for each in arrivals] + [
            self._out_of_turn(agent, bool(self.env.terminations.get(agent))) for agent in waiting
        ]

    def infos(self, arrivals: list[Arrival]) -> list[dict[str, Any]]:
        return [info or {} for info in self.env.infos.values()]


class _InCycles(Simultaneous):
    """An `AECEnv` converted to parallel. It is stepped directly, since the converter observes twice."""

    def __init__(self, env: Any, *, strict: bool = True) -> None:
        super().__init__(_unchecked(env.aec_env), strict=strict)

    def reset(self, **arguments: Any) -> list[Arrival]:
        self.env.reset(**arguments)
        self.present = dict.fromkeys(self.env.agents)
        return self._after_cycle({})

    def step(self, actions: dict[Any, Any]) -> list[Arrival]:
        env, rewards = self.env, defaultdict[Any, float](float)
        for _ in actions:
            env.step(actions[env.agent_selection])
            for agent, reward in env.rewards.items():
                rewards[agent] += reward
        return self._after_cycle(rewards)

    def _after_cycle(self, rewards: Mapping[Any, float]) -> list[Arrival]:
        env = self.env
        observations = {agent: env.observe(agent) for agent in env.agents}
        arrivals = self._arrivals(observations, rewards, env.terminations, env.truncations, env.infos)
        self._check_keys(arrivals, rewards)
        while env.agents and env.agent_selection not in self.present:
            env.step(None)
        return arrivals


def api_of(env: Any, *, strict: bool = True) -> Api:
    """`strict` is `env.strict`."""
    if _name_of(env) == "pettingzoo.utils.conversions.aec_to_parallel_wrapper":
        return _InCycles(env, strict=strict)
    if hasattr(env, "agent_iter"):
        return InTurns(_unchecked(env), strict=strict)
    return Simultaneous(env, strict=strict)


def _unchecked(env: Any) -> Any:
    """Removes PettingZoo's checking wrappers, which can be slower than the game and are not needed here."""
    while _name_of(env) in _CHECKERS:
        env = env.env
    return env


def _name_of(env: Any) -> str:
    """The full name of its exact class. `isinstance` would also match a subclass, which may do more."""
    return f"{type(env).__module__}.{type(env).__name__}"


def _are_dicts(result: Any, count: int) -> bool:
    return (
        isinstance(result, tuple | list)
        and len(result) == count
        and all(type(each) is dict or isinstance(each, Mapping) for each in result)
    )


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
        self._owed: dict[Any, float] = {}  # each agent's sum of `rewards` since its last turn
        self._paid: dict[Any, float] = {}  # the return so far of each agent that has had a turn
        self._largest, self._is_on = 0.0, False

    def begin(self) -> None:
        self._owed, self._paid, self._is_on = self._cumulative(), {}, True

    def add_step(self, present: Container[Any]) -> None:
        """Adds the `rewards` of a move. `present` holds the agents that had not left before it."""
        for agent, reward in _nonzero(getattr(self._env, "rewards", {})).items():
            if agent in self._paid and agent not in present and agent not in self._env.agents:
                refuse_lost_reward(agent, strict=self._strict)
            self._owed[agent] = self._owed.get(agent, 0.0) + reward
            self._largest = max(self._largest, abs(reward))

    @contextlib.contextmanager
    def last_turn(self) -> Iterator[None]:
        """Wraps `step(None)`. A game may pay others there but leave `rewards` stale, so totals are used."""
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
    """The reward as a number, or None if it is no finite number, which the runner then refuses."""
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
