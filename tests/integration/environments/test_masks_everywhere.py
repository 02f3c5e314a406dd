"""Every kind of environment honours a mask, wherever it gives it, or refuses it."""

import games
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from running import tiny

import coachlite
from coachlite.environments.probe import dry_run
from coachlite.errors import UserCodeError

PLAYED = []  # for each action, whether it was allowed


class Masks:
    """One of three choices is allowed at each step. The mask has `size` flags, and `via` says where it is."""

    possible_agents = ["a", "b"]

    def __init__(self, via, parts, size):
        self.via, self.parts, self.size = via, parts, size
        choice, flags = spaces.Discrete(3), spaces.MultiBinary(size)
        self.done = spaces.Dict(choice=choice, amount=spaces.Box(0, 1, (1,))) if parts else choice
        declared = {"action_mask": spaces.Dict(choice=flags) if parts else flags}
        self.seen = spaces.Dict(time=spaces.Box(0, 99, (1,)), **(declared if via == "observation" else {}))

    def mask(self, agent=None):
        flags = (np.arange(self.size) == self.time % 3).astype(np.int8)
        return {"choice": flags} if self.parts else flags

    def mask_if(self, via):
        return {"action_mask": self.mask()} if self.via == via else {}

    def observe(self, agent=None):
        return {"time": np.array([self.time], np.float32), **self.mask_if("observation")}

    def action_masks(self, agent=None):
        if self.via != "method":
            raise NotImplementedError
        return self.mask()

    def note(self, action):
        PLAYED.append((action["choice"] if self.parts else action) == (self.time - 1) % 3)


class Single(Masks, gymnasium.Env):
    def __init__(self, via, parts, size):
        super().__init__(via, parts, size)
        self.observation_space, self.action_space = self.seen, self.done

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observe(), self.mask_if("info")

    def step(self, action):
        self.time += 1
        self.note(action)
        return self.observe(), 0.0, self.time == 6, False, self.mask_if("info")


def batched(num_envs, **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: Single(**kwargs)] * num_envs)


class InTurns(Masks, games.Turns):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.infos = {agent: self.mask_if("info") for agent in self.agents}

    def move(self, agent, action):
        self.note(action)
        self.agent_selection = "ab"[self.time % 2]
        self.infos = {agent: self.mask_if("info") for agent in self.agents}
        if self.time == 6:
            self.end()


class AtOnce(Masks, games.Together):
    length = 6

    def reset(self, seed=None, options=None):
        observations, _ = super().reset(seed)
        return observations, dict.fromkeys(observations, self.mask_if("info"))

    def step(self, actions):
        *result, _ = super().step(actions)
        return *result, dict.fromkeys(actions, self.mask_if("info"))

    def move(self, actions):
        for action in actions.values():
            self.note(action)
        return dict.fromkeys(actions, 0)


KINDS = {
    "Single": {},
    "batched": {"env__batched": True, "env__num_envs": 3},
    "InTurns": {"env__type": "PettingZoo"},
    "AtOnce": {"env__type": "PettingZoo"},
}
every_form = pytest.mark.parametrize(
    ("kind", "via", "parts"),
    [
        (kind, via, parts)
        for kind in KINDS
        for via in ("info", "method", "observation")
        for parts in (False, True)
    ],
)


def play_at_random(kind, **kwargs):
    PLAYED.clear()
    dry_run(coachlite.load_preset(tiny("PPO", f"{__name__}:{kind}", env__kwargs=kwargs, **KINDS[kind])))


@every_form
def test_a_mask_is_honoured(kind, via, parts):
    play_at_random(kind, via=via, parts=parts, size=3)
    assert len(PLAYED) > 20 and all(PLAYED)


@every_form
def test_a_mask_of_the_wrong_size_is_refused_before_a_forbidden_action(kind, via, parts):
    with pytest.raises((coachlite.PresetError, UserCodeError), match="has 4 entries for 3 choices"):
        play_at_random(kind, via=via, parts=parts, size=4)
    assert all(PLAYED)
