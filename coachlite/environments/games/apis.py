"""One interface over PettingZoo's parallel and turn-based APIs.

Each reset or step returns an `Arrival` for every agent that is now to act or has just left the game.
"""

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
    """What an agent receives when it is next to act, or when it leaves the game.

    The observation may be None if the agent has terminated.
    """

    agent: Any
    observation: Any
    reward: Any  # the sum since the agent's last action
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Api(ABC):
    # In a turn-based game: the agent that moved last, and the entries that the move added to its `info`.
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
        """Truncates the episode at a time limit, and returns a final `Arrival` for every agent."""

    def get_state(self) -> dict[str, Any]:
        return {"present": [list(self.env.possible_agents).index(agent) for agent in self.present]}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores which agents are present. Call it after the environment's own `set_state`."""
        agents = list(self.env.possible_agents)
        self.present = dict.fromkeys(agents[position] for position in state["present"])

    def infos(self, arrivals: list[Arrival]) -> list[dict[str, Any]]:
        """Returns the `info` of every agent that is present."""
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
        """Raises an error if a step rewards or ends an unknown agent, or rewards an agent that has left.

        Such values would otherwise be lost. Without `env.strict`, a reward for an agent that has left is not
        an error.
        """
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
        """Converts the five dicts that `step` returns into a list of `Arrival`, and updates `present`.

        An agent that disappears from `env.agents` counts as terminated. An agent that is terminated or
        truncated has left, even if `env.agents` still lists it.
        """
        observations, rewards, terminations, truncations, infos = by_agent
        listed, arrivals, before, self.present = dict.fromkeys(self.env.agents), [], self.present, {}
        for agent in before | listed:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in listed)
            if agent not in before and (terminated or truncated or agent not in observations):
                continue  # the agent left at an earlier step
            if not (terminated or truncated):
                self.present[agent] = None
            observation, reward, info = observations.get(agent), rewards.get(agent, 0.0), infos.get(agent)
            arrivals.append(Arrival(agent, observation, reward, terminated, truncated, info or {}))
        return arrivals

    def cut(self, arrivals: list[Arrival]) -> list[Arrival]:
        self.present = {}
        return [each._replace(truncated=True) for each in arrivals]


class InTurns(Api):
    """Steps an `AECEnv`. A departing agent gets one more turn, in which `last()` gives its final reward."""

    def __init__(self, env: Any, *, strict: bool = True) -> None:
        # `TerminateIllegalWrapper` doubles the time that a move takes, so legal moves bypass it.
        self._illegal_wrapper: Any = env if _name_of(env) == _ENDS_ON_ILLEGAL_MOVES else None
        super().__init__(env.env if self._illegal_wrapper else env, strict=strict)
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
        is_illegal = self._illegal_wrapper and not self._is_allowed(action)
        (self._illegal_wrapper if is_illegal else self.env).step(action)
        self._ledger.add_step(self.present)
        info = self._info_of(agent)
        added = info and {key: value for key, value in info.items() if key not in known}
        self.after_move = (agent, added) if added else None
        return self._arrivals()

    def _info_of(self, agent: Any) -> dict[str, Any]:
        return self.env.infos.get(agent) or {}

    def _is_allowed(self, action: Any) -> bool:
        if self._to_act is None:  # the mask is unknown just after `set_state`
            return False
        _, observation, *_, info = self._to_act
        return (observation if isinstance(observation, dict) else info)["action_mask"][action]

    def _arrivals(self) -> list[Arrival]:
        env, arrivals = self.env, {}
        while listed := env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            # If the environment selects the same agent twice, skip its reward: the checks below raise an
            # error.
            if agent not in arrivals:
                reward = self._ledger.settle(agent, reward)
            if not (terminated or truncated):
                self.present[agent] = None
                if len(self.present) != len(listed):  # add agents that have not had a turn yet
                    self.present |= dict.fromkeys(each for each in listed if not self._has_ended(each))
                if agent in arrivals:
                    raise UserCodeError(f"{agent} is selected to act just as it leaves; let it rejoin later")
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
        # These agents were removed from `env.agents` without getting a final turn.
        for agent in [agent for agent in self.present if agent not in listed]:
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


class _ConvertedToParallel(Simultaneous):
    """Steps an `AECEnv` that PettingZoo has wrapped as a `ParallelEnv`.

    The wrapper is bypassed, because it computes each observation twice.
    """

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
    """Returns the `Api` that fits the environment. `strict` is the setting `env.strict`."""
    if _name_of(env) == "pettingzoo.utils.conversions.aec_to_parallel_wrapper":
        return _ConvertedToParallel(env, strict=strict)
    if hasattr(env, "agent_iter"):
        return InTurns(_unchecked(env), strict=strict)
    return Simultaneous(env, strict=strict)


def _unchecked(env: Any) -> Any:
    """Removes PettingZoo's checking wrappers, which can be slower than the game and are not needed here."""
    while _name_of(env) in _CHECKERS:
        env = env.env
    return env


def _name_of(env: Any) -> str:
    """Returns the full name of the environment's class.

    Callers compare names because `isinstance` would also match subclasses, which may add behaviour.
    """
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
    """Checks that the reward from an `AECEnv`'s `last()` agrees with its `rewards` dict.

    PettingZoo's `api_test` makes the same check. If a game never resets `_cumulative_rewards`, `last()`
    reports running totals. This class converts those totals to the reward since the agent's last action.
    """

    def __init__(self, env: Any, *, strict: bool) -> None:
        self._env, self._strict = env, strict
        self._owed: dict[Any, float] = {}  # each agent's sum of `rewards` since its last turn
        self._paid: dict[Any, float] = {}  # the return so far of each agent that has had a turn
        self._largest, self._is_on = 0.0, False

    def begin(self) -> None:
        self._owed, self._paid, self._is_on = self._cumulative(), {}, True

    def add_step(self, present: Container[Any]) -> None:
        """Adds the `rewards` of one move to each agent's sum.

        `present` holds the agents that were in the game before the move.
        """
        for agent, reward in _nonzero(getattr(self._env, "rewards", {})).items():
            if agent in self._paid and agent not in present and agent not in self._env.agents:
                refuse_lost_reward(agent, strict=self._strict)
            self._owed[agent] = self._owed.get(agent, 0.0) + reward
            self._largest = max(self._largest, abs(reward))

    @contextlib.contextmanager
    def last_turn(self) -> Iterator[None]:
        """Records the rewards that other agents get during the `step(None)` of an agent that is leaving.

        The rewards are taken from the change in `_cumulative_rewards`, because a game may not update
        `rewards` in that step.
        """
        before = self._cumulative()
        yield
        for agent, total in self._cumulative().items():
            self._owed[agent] = self._owed.get(agent, 0.0) + total - before.get(agent, 0.0)

    def settle(self, agent: Any, reported: Any) -> Any:
        """Returns the agent's reward since its last action. `reported` is the reward that `last()` gave."""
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
        """Compares two rewards, with enough tolerance for a game that sums in float32."""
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
        """Restores each agent's reward sums. With None, `last()` is not checked until the next episode."""
        self._is_on, self._largest = bool(state), state["largest"] if state else 0.0
        self._owed, self._paid = (self._by_agent(state[name]) if state else {} for name in ("owed", "paid"))

    def _by_agent(self, sums: list[float | None]) -> dict[Any, float]:
        pairs = zip(self._env.possible_agents, sums, strict=True)
        return {agent: each for agent, each in pairs if each is not None}


def _nonzero(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    numbers = {}
    for agent, reward in rewards.items():
        # The first test is a fast path that skips a plain 0 without converting it.
        if (type(reward) not in (int, float) or reward) and (number := _finite(reward)):
            numbers[agent] = number
    return numbers


def _finite(reward: Any) -> float | None:
    """Returns the reward as a float, or None if it is not a finite number.

    This does not raise an error, because `GameRunner` reports invalid rewards.
    """
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
