"""Steps a multi-agent environment as if it had a single agent.

The joint action is split into an action for each agent. All agents' results are packed into one joint
observation, whose dtype is `Game.record`.
"""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config import imports
from coachlite.environments.games.apis import Arrival
from coachlite.environments.kpis import SeatKpis
from coachlite.environments.rules import Rule
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.spaces.checks import ObservationCheck, require_finite, require_observation
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import ARRIVALS, CHANCE, FIRST_RULE, GIVEN, Game, compact
from coachlite.environments.spaces.masks import KEY
from coachlite.environments.spaces.reader import Reader
from coachlite.environments.wrapper import EnvironmentWrapper, one_number
from coachlite.errors import UserCodeError
from coachlite.system.seeds import stream

# The range of an agent's observations is checked only once in this many, since a check takes as long as a
# move. A scaling error affects every observation, so it is still caught.
_CHECK_EVERY = 16


def runner_for(env: EnvironmentWrapper, spaces: Any, name: str, *, trains: bool = False) -> Runner:
    return (GameRunner if isinstance(spaces, Game) else Runner)(env, spaces, name, trains=trains)


class _Seat:
    """Writes one agent's observation and action mask into the joint observation (see `Game.record`)."""

    def __init__(self, game: Game, agent: int, record: np.ndarray, *, checks: bool) -> None:
        self.spaces = spaces = game.spaces[agent]
        observations = compact(spaces.observations)
        self._reader = Reader(dataclasses.replace(spaces, observations=observations))
        self._check = check if checks and (check := ObservationCheck(observations)).has_work else None
        self._until_check = 0
        self.observation = record[f"observation_{agent}"]
        self.mask = record[f"mask_{agent}"] if spaces.has_mask else None
        is_plain = all(part["kind"] == "numbers" and len(part["path"]) == 1 for part in observations.parts)
        self._by_key = {
            part["path"][0]: self.observation[span].reshape(part["shape"])
            for part, span in observations.spans
            if is_plain
        }
        is_observed = spaces.mask_in_observation and len(spaces.actions.sizes) == 1 and KEY in self._by_key
        # A view of the action mask within this agent's stored observation, if the observation has one.
        self._observed_flags = self._by_key[KEY].ravel() if is_observed else None

    def write(self, arrival: Arrival, mask_of: Callable[[Arrival], Any]) -> None:
        """Stores the agent's new observation and mask. `mask_of` is called if `info` holds no mask."""
        observation = arrival.observation
        if observation is None and arrival.terminated:  # a terminal observation is never learned from
            return
        if not self._copy_integers(require_observation(observation)):
            self.observation[:] = self._reader.observation(observation)
        if self._check and not self._until_check:
            self._check(observation)
        self._until_check = (self._until_check - 1) % _CHECK_EVERY
        given = arrival.info.get(KEY)
        if self.mask is None:
            if given is not None:
                self._reader.refuse_late_mask()
            return
        if given is None and self._observed_flags is not None:
            self.mask[:] = self._observed_flags
            if np.count_nonzero(self.mask):
                return
        given = mask_of(arrival) if given is None else given
        self.mask[:] = self._reader.mask(given, self.observation, arrival.terminated or arrival.truncated)

    def _copy_integers(self, observation: Any) -> bool:
        """Copies a dict of integer arrays, such as a board and its mask, directly into `self.observation`.

        Returns False for any other kind of observation, which then needs the slower general encoder.
        """
        if not (self._by_key and type(observation) is dict):
            return False
        for key, field in self._by_key.items():
            values = observation.get(key)
            if (
                type(values) is not np.ndarray
                or values.shape != field.shape
                or values.dtype.kind not in "biu"
            ):
                return False
            field[...] = values
        return True


class GameRunner(Runner):
    """Steps a game with a joint action, and returns a joint observation of all agents (see `Game.record`).

    Agents that play at random or by a user's rule choose their actions here. Their random numbers come from
    the episode's seed, so they repeat their moves when an episode is replayed.
    """

    _kpis: Any

    def __init__(self, env: Any, spaces: Any, name: str, *, trains: bool = False) -> None:
        super().__init__(env, spaces, name, trains=trains)
        self._kpis = SeatKpis(env.agents, env.env_settings.kpis, self._info_keys, trains=trains)

    def _prepare(self, env: Any, game: Any) -> None:
        self._game: Game = game
        self._read, self._has_measurements = self._read_record, False
        self._api, self._mask_of, self._names = env.api, env.mask_of, env.agents
        self._taken: dict[Any, Any] = {}
        self._positions = {agent: position for position, agent in enumerate(env.agents)}
        self._bytes = np.zeros(game.record.itemsize, np.uint8)
        record = self._record = self._bytes.view(game.record).reshape(())
        self._columns = [record[name] for name in ("reward", "acts", "terminated", "truncated")]
        end = game.record.fields["truncated"][1] + len(game.agents)
        self._column_bytes = self._bytes[:end]  # the bytes of `_columns`, which are cleared at every step
        checks = env.env_settings.check_spaces
        self._seats = [_Seat(game, agent, record, checks=checks) for agent in range(len(game.agents))]
        self._state = compact(game.state) if game.reads_state and game.state else None
        # Each `Rule` is made at first use. The key is (the rule's number in the joint action, agent number).
        self._rules: dict[tuple[int, int], Rule] = {}
        self._begun: set[Rule] = set()
        self._acting: list[int] = []
        self._leaving: list[int] = []
        self._seed = 0
        self._rng: np.random.Generator | None = None

    def reset(self, seed: int, episode_number: int | None = None) -> Outcome:
        self._bytes[:] = 0
        self._seed, self._rng, self._begun = seed, None, set()
        outcome = super().reset(seed, episode_number)
        waiting = [agent for agent in self._api.present if self._positions.get(agent) not in self._acting]
        self._kpis.skip_first_turns(waiting)
        return outcome

    def take(self, action: Any) -> Outcome:
        self._taken = {self._names[agent]: self._action_of(agent, action) for agent in self._acting}
        return super().take(self._taken)

    def latest_actions(self) -> dict[int, Any]:
        """Returns the last step's actions as they were passed to the environment, keyed by agent number."""
        return {self._positions[name]: action for name, action in self._taken.items()}

    def latest_kpis(self) -> list[Any]:
        """Returns a list for each agent, with each KPI's value at that agent's last move, or NaN."""
        return self._kpis.latest.T.tolist()

    def _action_of(self, agent: int, joint: np.ndarray) -> Any:
        chooser, seat = int(joint[agent]), self._seats[agent]
        actions = seat.spaces.actions
        if chooser == GIVEN:
            return actions.decode(self._game.actions.of_agent(joint, agent))
        self._rng = self._rng or stream(self._seed, "stand-ins")
        if chooser == CHANCE:
            return actions.decode(
                actions.random(self._rng, 1, None if seat.mask is None else seat.mask[None])[0]
            )
        observation = self.env.observation[self._game.agents[agent]]
        chosen = self._rule(chooser, agent).act(0, observation, seat.observation, seat.mask, self._rng)
        return actions.for_each(np.array([chosen]))[0]

    def _rule(self, chooser: int, agent: int) -> Rule:
        if (rule := self._rules.get((chooser, agent))) is None:
            source = self._game.rules[chooser - FIRST_RULE]
            rule = self._rules[chooser, agent] = rule_of(source, self._seats[agent].spaces)
        if rule not in self._begun:
            self._begun.add(rule)
            rule.begin(1)
        return rule

    def _read_record(self, observation: Any, info: dict[str, Any], episode_over: bool) -> tuple[Any, None]:
        for gone in self._leaving:
            self._seats[gone].observation[:] = 0
        self._column_bytes[:] = 0
        self._acting, self._leaving = [], []
        rewards, acts, terminated, truncated = self._columns
        for arrival in info[ARRIVALS]:
            if (agent := self._positions.get(arrival.agent)) is None:
                raise UserCodeError(f"the agent {arrival.agent!r} is not among possible_agents")
            try:
                self._seats[agent].write(arrival, self._mask_of)
                rewards[agent] = reward = one_number(arrival.reward)
                if not abs(reward) < 3e38:  # also true for NaN
                    raise UserCodeError(f"the reward is {reward}")
            except UserCodeError as error:
                raise UserCodeError(f"for {arrival.agent}, {error}") from None
            if arrival.terminated or arrival.truncated:
                terminated[agent], truncated[agent] = arrival.terminated, arrival.truncated
                self._leaving.append(agent)
            else:
                acts[agent] = True
                self._acting.append(agent)
        if self._state and (self._acting or (truncated & ~terminated).any()):
            state = self.env.global_state()  # type: ignore[attr-defined]
            self._record["state"] = require_finite("state", self._state.encode(state))
        return self._bytes.copy(), None

    def offers_state(self) -> bool:
        """Returns whether the game can be saved and restored in the middle of an episode.

        It cannot if a user's rule may keep state, because only replaying the episode restores that state.
        """
        return super().offers_state() and not any(map(_has_state, self._game.rules))

    def get_state(self) -> dict[str, Any] | None:
        if (state := super().get_state()) is None:
            return None
        random = self._rng and self._rng.bit_generator.state
        return state | {"record": self._bytes.copy(), "seed": self._seed, "random": random}

    def set_state(self, state: dict[str, Any]) -> bool:
        if not super().set_state(state):
            return False
        self._bytes[:], self._seed, self._rng = state["record"], state["seed"], None
        if state["random"]:
            self._rng = stream(self._seed, "stand-ins")
            self._rng.bit_generator.state = state["random"]
        _, acts, terminated, truncated = self._columns
        self._acting, self._leaving = (
            np.flatnonzero(each).tolist() for each in (acts, terminated | truncated)
        )
        return True


def name_of(player: Any) -> str:
    return (
        str(player) if isinstance(player, str | Path) else getattr(player, "__name__", type(player).__name__)
    )


def rule_of(source: Any, spaces: Spaces) -> Rule:
    """Builds a `Rule` from a deep copy of the user's policy, given as `module:Name` or as an object."""
    return Rule(f"The rule {name_of(source)}", copy.deepcopy(_resolved(source)), spaces)


def _resolved(source: Any) -> Any:
    return imports.resolve(source) if isinstance(source, str) else source


def _has_state(source: Any) -> bool:
    return hasattr(_resolved(source), "act")
