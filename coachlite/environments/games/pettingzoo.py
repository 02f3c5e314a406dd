"""Environments with several agents, through either of PettingZoo's APIs."""

import copy
import dataclasses
import logging
import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from coachlite.config import imports
from coachlite.config.env import EnvSettings
from coachlite.config.objects import as_arguments
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Level
from coachlite.environments.games.apis import Api, Arrival, InTurns, api_of
from coachlite.environments.given import given_instance
from coachlite.environments.layers import accepts, offers_state, outermost
from coachlite.environments.levels import PETTINGZOO, find_game, is_game
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.game import AFTER_MOVE, ARRIVALS, Game
from coachlite.environments.spaces.masks import KEY, METHOD, MaskFinder, given_mask, holds_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.strictness import warn_once
from coachlite.environments.wrapper import EnvironmentWrapper, StepResult
from coachlite.errors import PresetError, UserCodeError, one_line

log = logging.getLogger(__name__)


class PettingZooSettings(EnvSettings):
    __doc__ = EnvSettings.__doc__
    level: Level
    """An id such as `classic/tictactoe-v3`, or `module:Name` for a class or function that makes a
    `ParallelEnv` or an `AECEnv`. Any `wrappers` must be PettingZoo or SuperSuit wrappers. `frame_skip` and
    all `filters` except the reward filters are unavailable with several agents, so use wrappers for those
    tasks."""

    @model_validator(mode="after")
    def _has_no_filters(self) -> Self:
        filters = self.filters
        if self.frame_skip > 1 or filters.changes_observations or filters.terminal_on_life_loss:
            raise ValueError(
                "with several agents there is no frame_skip, and the only filters are those of rewards; "
                "name SuperSuit's wrappers under `wrappers`, such as supersuit:frame_stack_v1"
            )
        if self.human_control:
            raise ValueError("human_control is for a single agent")
        return self


class PettingZooEnvironmentWrapper(EnvironmentWrapper):
    """Several agents, which move at once or in turns: a PettingZoo id, or your own class as module:Name.

    Observations and actions are dicts with an entry for each agent whose turn it is. The agents' rewards are
    in `info`.
    """

    Settings: ClassVar[type[EnvSettings]] = PettingZooSettings
    _needed_package = PETTINGZOO
    _applies_wrappers = True

    def __init__(self, tuning_parameters: TuningParameters) -> None:
        super().__init__(tuning_parameters)
        self._settings = settings = tuning_parameters.env
        PETTINGZOO.load("env.type PettingZoo")
        self.api = api_of(_make_game(settings), strict=settings.strict)
        self.env = self.api.env
        self.agents = list(getattr(self.env, "possible_agents", ()))
        if not self.agents:
            raise PresetError(f"{settings.level} must list in possible_agents every agent that may take part")
        self.observation_space, self.action_space = (
            spaces.Dict([(str(agent), _space(self.env, kind, agent)) for agent in self.agents])
            for kind in ("observation", "action")
        )
        self._masks: GameMasks | None = None  # made at the first reset, if `env.action_mask` is auto
        self._step_limit = settings.max_episode_steps or math.inf
        # The outermost class must define `get_state` itself. If a wrapper only forwarded the call to the
        # inner environment, the wrapper's own state would not be saved.
        if offers_state(self.env) and hasattr(type(self.env), "get_state"):
            self.get_state, self.set_state = self._get_state, self._set_state

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        observations, info = self._as_observation(self.api.reset(seed=seed, **options))
        if not self.api.present:
            raise PresetError("After the environment's reset, no agent is to act. It must set self.agents.")
        if self._masks is None and self._settings.action_mask == "auto":
            self._masks = GameMasks(self.api, info[ARRIVALS], self._settings)
        return observations, info

    def step(self, action: Any) -> StepResult:
        arrivals = self.api.step(action)
        if self.episode_steps_taken + 1 >= self._step_limit:
            arrivals = self.api.cut(arrivals)
        observations, info = self._as_observation(arrivals)
        is_over = all(each.terminated or each.truncated for each in arrivals)
        terminated = is_over and all(each.terminated for each in arrivals)
        return observations, 0.0, terminated, is_over and not terminated, info

    def _as_observation(self, arrivals: list[Arrival]) -> tuple[dict[str, Any], dict[str, Any]]:
        info = {ARRIVALS: arrivals, AFTER_MOVE: self.api.after_move}
        return {str(each.agent): each.observation for each in arrivals}, info

    def mask_of(self, arrival: Arrival) -> Any:
        """Returns the agent's mask from its observation or from `action_masks`, or None."""
        return self._masks.read(arrival) if self._masks else None

    def _find_attribute(self, name: str) -> Any:
        """Hides `action_masks` from the base class, because `mask_of` reads each agent's mask separately."""
        return None if name == METHOD else super()._find_attribute(name)

    def close(self) -> None:
        if hasattr(self.env, "close") and given_instance(self._settings.level) is None:
            self.env.close()

    def set_attribute(self, name: str, value: Any) -> None:
        if not hasattr(holder := getattr(self.env, "unwrapped", self.env), name):
            raise AttributeError(f"{self._settings.level} has no attribute {name!r}")
        setattr(holder, name, value)

    def global_state(self) -> Any:
        try:
            return self.env.state()
        except Exception as error:
            if self.api.present:
                raise
            raise UserCodeError(
                f"state() failed after the episode's last step, with {one_line(error)}. A central critic "
                "bootstraps from it at a time limit, so build it from possible_agents, and not from agents."
            ) from error

    @cached_property
    def _game(self) -> Game:
        """The `Game` as built from the declared spaces alone.

        `_read_game` adds the masks and the global state, which are known only after a reset.
        """
        names = list(map(str, self.agents))
        pairs = [(self.observation_space[name], self.action_space[name]) for name in names]  # type: ignore[index]
        each = [self._spaces_of(name, *pair) for name, pair in zip(names, pairs, strict=True)]
        return Game(names, each, [pairs.index(pair) for pair in pairs], None)

    def _declared_spaces(self) -> Game:
        return self._game

    def _spaces_of(self, agent: str, observation_space: Any, action_space: Any) -> Spaces:
        try:
            observations, actions = encodings_of(observation_space, action_space, self._settings)
        except PresetError as error:
            raise PresetError(f"{agent}: {error}") from None
        flags = sum(span.stop - span.start for part, span in observations.spans if holds_mask(part))
        is_sought = self._settings.action_mask == "auto" and actions.discrete and not actions.has_parts
        is_observed = bool(is_sought) and flags == actions.size
        return Spaces(observations, actions, masked=is_observed, mask_in_observation=is_observed)

    def _read_game(self, seed: int) -> Game:
        """Returns the complete `Game`. Resets the environment to find out if it has masks and a `state()`."""
        in_info = _has_masks_in_info(self.api, self.reset(seed=seed)[1][ARRIVALS])
        each = [
            dataclasses.replace(own, masked=self._is_masked(agent, own, in_info=in_info))
            for agent, own in zip(self.agents, self._game.spaces, strict=True)
        ]
        return self._game.replace(spaces=each, state=self._state_observations())

    def _is_masked(self, agent: Any, own: Spaces, *, in_info: bool) -> bool:
        if own.masked or in_info:
            return bool(own.actions.discrete)
        if not (self._masks and self._masks.finders[agent].source):
            return False
        if not (self._settings.indirect_masks or own.has_mask):
            warn_once(
                "With env.indirect_masks off, this game's masks are not read, so forbidden actions are "
                "played. A new run with it on reads them."
            )
        return self._settings.indirect_masks

    def _state_observations(self) -> Observations | None:
        method = getattr(getattr(self.env, "unwrapped", self.env), "state", None)
        is_inherited = getattr(method, "__module__", "") == "pettingzoo.utils.env"
        if is_inherited or not callable(method):
            return None
        try:
            state = self.env.state()
            space = getattr(self.env, "state_space", None) or spaces.Box(-np.inf, np.inf, np.shape(state))
            observations = Observations.of(space)
            observations.encode(state)
        except NotImplementedError:
            return None
        except Exception as error:  # not fatal, since only a central critic needs the state
            log.warning("The environment's state() is not used, since it fails with %s", one_line(error))
            return None
        return observations

    def _unsaved_wrapper(self) -> str | None:
        is_beneath = offers_state(getattr(self.env, "unwrapped", None)) and "get_state" not in vars(self)
        return type(self.env).__name__ if is_beneath else None

    def _get_state(self) -> dict[str, Any]:
        return {"simulator": self.env.get_state(), **self.api.get_state()}

    def _set_state(self, state: dict[str, Any]) -> None:
        self.env.set_state(state["simulator"])
        self.api.set_state(state)


def _make_game(settings: EnvSettings) -> Any:
    assert settings.level is not None
    make = find_game(settings.level)
    try:
        env = make(**settings.kwargs)
    except ModuleNotFoundError as error:
        if not (family := getattr(getattr(make, "__self__", None), "namespace", None)):
            raise
        raise PresetError(
            f'{settings.level} needs {error.name}: pip install "pettingzoo[{family}]"'
        ) from None
    if not is_game(env):
        raise PresetError(
            f"{settings.level} gives {env!r:.60}, which is not a ParallelEnv or an AECEnv. "
            "For a Gymnasium environment, use `type: Gym`."
        )
    for wrapper in settings.wrappers:
        try:
            env = imports.resolve(wrapper.type)(env, **as_arguments(wrapper.kwargs))
        except Exception as error:
            raise PresetError(f"the wrapper {wrapper} failed with {one_line(error)}") from error
        if not is_game(env):
            raise PresetError(f"the wrapper {wrapper} must give a PettingZoo environment, not {env!r:.60}")
    return env


def _space(env: Any, kind: str, agent: Any) -> Any:
    method = getattr(env, f"{kind}_space", None)
    if not callable(method):
        raise PresetError(
            f"In PettingZoo, {kind}_space is a method that takes the agent, not {method!r:.60}."
        )
    return method(agent)


class GameMasks:
    """Reads the action masks that a game gives in its observations or through its `action_masks` method.

    At the first reset, one of those two sources is chosen for each agent. The observation is preferred, since
    reading it needs no extra call.
    """

    def __init__(self, api: Api, arrivals: list[Arrival], settings: EnvSettings) -> None:
        self._api, env = api, api.env
        inner = getattr(env, "unwrapped", env)
        self._method = outermost(env, METHOD)
        if self._method is None:
            self._method = getattr(inner, METHOD, None)
        if self._method is None and inner is not env and _observes_masks(inner):
            self._method = partial(_mask_beneath_wrappers, inner)
        self._takes_agent, self._is_ready = accepts(self._method, None), False
        seen = {each.agent: each.observation for each in arrivals}
        self.finders: dict[Any, MaskFinder] = {}
        for agent in env.possible_agents:
            space = env.action_space(agent)
            observation = seen[agent] if agent in seen else self._example(agent, seen)
            finder = MaskFinder(settings, space, None, observation, {})
            if not finder.source and self._method is not None:
                method = self._method_of(agent, has_arrived=agent in seen)
                finder = MaskFinder(settings, space, method, observation, {})
            if not _has_masks_in_info(api, arrivals):
                finder.refuse_unread(strict=settings.strict, whose=f"for {agent}, ")
            self.finders[agent] = finder
        self._is_ready = True

    def _example(self, agent: Any, seen: dict[Any, Any]) -> Any:
        """Returns an example observation for an agent that has not had a turn yet.

        This is the observation of an agent with the same spaces, if there is one. Otherwise it is a dict with
        a random mask, or None if the observation space declares no mask.
        """
        env = self._api.env
        space = env.observation_space(agent)
        for other, observation in seen.items():
            if (env.observation_space(other), env.action_space(other)) == (space, env.action_space(agent)):
                return observation
        return {KEY: copy.deepcopy(space[KEY]).sample()} if _declares_mask(space) else None

    def _method_of(self, agent: Any, *, has_arrived: bool) -> Any:
        if not (self._takes_agent or accepts(self._method)):
            return self._method  # `MaskFinder` will report that it cannot be called
        # The game may have no mask for an agent before its first turn, so skip such agents during `__init__`.
        return lambda: self._ask(agent) if has_arrived or self._is_ready else None

    def _ask(self, agent: Any) -> Any:
        env = self._api.env
        if self._takes_agent:
            return self._method(agent)
        masks = self._method()
        if masks is None:
            return None
        if isinstance(masks, Mapping) and all(key in env.possible_agents for key in masks):
            return masks.get(agent)
        if not isinstance(self._api, InTurns):
            raise UserCodeError(f"where agents move at once, {METHOD}() must give a dict by agent")
        return masks if agent == env.agent_selection else None

    def read(self, arrival: Arrival) -> Any:
        finder, has_left = self.finders[arrival.agent], arrival.terminated or arrival.truncated
        return finder.read(arrival.observation, {}, episode_over=has_left)


def _has_masks_in_info(api: Api, arrivals: list[Arrival]) -> bool:
    """Returns whether any agent has an action mask in its `info`.

    One agent is enough, since in a turn-based game the others may get masks only when their turns come.
    """
    return any(info.get(KEY) is not None for info in api.infos(arrivals))


def _declares_mask(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces


def _observes_masks(env: Any) -> bool:
    return any(_declares_mask(env.observation_space(agent)) for agent in getattr(env, "possible_agents", ()))


def _mask_beneath_wrappers(inner: Any, agent: Any) -> Any:
    """Reads the mask from the unwrapped game, for when a wrapper removes it from the observation."""
    if not hasattr(inner, "agent_iter"):  # only an `AECEnv` has `observe`
        raise UserCodeError(f"a wrapper takes {KEY} out of the observation; give it in `info` too")
    return given_mask(inner.observe(agent))
