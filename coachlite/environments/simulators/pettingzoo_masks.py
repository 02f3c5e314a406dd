"""The masks that a game gives by a method or in its observations, with a `MaskReader` for each agent."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium import spaces

from coachlite.environments.methods import accepts, outermost
from coachlite.environments.simulators.pettingzoo_apis import Api, Arrival, InTurns
from coachlite.environments.spaces.masks import KEY, METHOD, MaskReader, given_mask
from coachlite.errors import UserCodeError


class GameMasks:
    """Made after a reset, from its arrivals. The observation is tried first, since it is there already."""

    def __init__(self, api: Api, arrivals: list[Arrival], *, selects: bool) -> None:
        self._api, env = api, api.env
        inner = getattr(env, "unwrapped", env)
        self._method = outermost(env, METHOD)
        if self._method is None:
            self._method = getattr(inner, METHOD, None)
        if self._method is None and inner is not env and _observes_masks(inner):
            self._method = partial(_mask_beneath_wrappers, inner)
        self._takes_agent, self._is_ready = accepts(self._method, None), False
        seen = {each.agent: each.observation for each in arrivals}
        self.readers: dict[Any, MaskReader] = {}
        for agent in env.possible_agents:
            reader_of = partial(MaskReader, env.action_space(agent), info={}, selects=selects)
            observation = seen[agent] if agent in seen else self._example(agent, seen)
            reader = reader_of(None, observation)
            if not reader.source and self._method is not None:
                reader = reader_of(self._method_of(agent, has_arrived=agent in seen), observation)
            self.readers[agent] = reader
        self._is_ready = True

    def _example(self, agent: Any, seen: dict[Any, Any]) -> Any:
        """An observation for an agent that has none yet: that of one with its spaces, or a sample."""
        env = self._api.env
        space = env.observation_space(agent)
        for other, observation in seen.items():
            if (env.observation_space(other), env.action_space(other)) == (space, env.action_space(agent)):
                return observation
        return {KEY: copy.deepcopy(space[KEY]).sample()} if _declares_mask(space) else None

    def _method_of(self, agent: Any, *, has_arrived: bool) -> Any:
        if not (self._takes_agent or accepts(self._method)):
            return self._method  # which the reader rejects
        # The game may have no mask for an agent before its first turn.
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
        reader, has_left = self.readers[arrival.agent], arrival.terminated or arrival.truncated
        return reader.read(arrival.observation, {}, episode_over=has_left)


def _declares_mask(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces


def _observes_masks(env: Any) -> bool:
    return any(_declares_mask(env.observation_space(agent)) for agent in getattr(env, "possible_agents", ()))


def _mask_beneath_wrappers(inner: Any, agent: Any) -> Any:
    """For a wrapper that takes the mask's key out of the observation, as flattening does."""
    if not hasattr(inner, "agent_iter"):  # only an `AECEnv` can be asked for an observation
        raise UserCodeError(f"a wrapper takes {KEY} out of the observation; give it in `info` too")
    return given_mask(inner.observe(agent))
