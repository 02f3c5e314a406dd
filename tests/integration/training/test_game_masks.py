"""Wherever a game gives its masks, they are obeyed or the game is refused."""

import games
import numpy as np
import pytest
from games import game
from gymnasium import spaces
from pettingzoo.utils.conversions import parallel_to_aec
from running import train

import coachlite
from coachlite.environments.probe import dry_run
from coachlite.environments.strictness import warn_once

FORBIDDEN = []


class Rules:
    """One of three choices is forbidden, by the time and the agent. `via` says where the mask is given."""

    possible_agents = ["a", "b"]

    def __init__(self, via, parts=False, size=3):
        self.via, self.parts, self.size = via, parts, size
        if parts:
            self.done = spaces.Dict(choice=spaces.Discrete(3), amount=spaces.Box(0, 1, (1,)))
        flags = spaces.MultiBinary(size)
        declared = {"action_mask": spaces.Dict(choice=flags) if parts else flags} if via == "declared" else {}
        self.seen = spaces.Dict(time=spaces.Box(0, 99, (1,)), **declared)
        methods = {
            "current": lambda: self.mask(self.agent_selection),
            "by agent": lambda: {agent: self.mask(agent) for agent in self.agents},
            "of agent": self.mask,
            "rows": lambda: np.array([self.mask(agent) for agent in self.agents]),
        }
        if via in methods:
            self.action_masks = methods[via]

    def forbidden(self, agent, time):
        return (time + (agent == "b")) % 3

    def mask(self, agent):
        flags = (np.arange(self.size) != self.forbidden(agent, self.time)).astype(np.int8)
        return {"choice": flags} if self.parts else flags

    def observe(self, agent):
        mask = {"action_mask": self.mask(agent)} if self.via in ("declared", "undeclared") else {}
        return {"time": np.array([self.time], np.float32), **mask}

    def check(self, agent, action):
        if (action["choice"] if self.parts else action) == self.forbidden(agent, self.time - 1):
            FORBIDDEN.append(agent)


class InTurns(Rules, games.Turns):
    def move(self, agent, action):
        self.check(agent, action)
        self.agent_selection = "ab"[self.time % 2]
        if self.time == 6:
            self.end()


class AtOnce(Rules, games.Together):
    length = 6

    def move(self, actions):
        for each in actions.items():
            self.check(*each)
        return dict.fromkeys(actions, 0)


def converted(**kwargs):
    return parallel_to_aec(AtOnce(**kwargs))


def preset(level, kwargs, **overrides):
    FORBIDDEN.clear()
    return game("Nim", env__level=f"{__name__}:{level}", env__kwargs=kwargs, **overrides)


@pytest.mark.parametrize("parts", [False, True])
@pytest.mark.parametrize(
    ("level", "via"),
    [
        ("InTurns", "current"),
        ("converted", "by agent"),
        *(
            (level, via)
            for level in ("InTurns", "AtOnce")
            for via in ("by agent", "of agent", "declared", "undeclared")
        ),
    ],
)
def test_random_play_takes_no_forbidden_action(level, via, parts):
    dry_run(coachlite.load_preset(preset(level, {"via": via, "parts": parts})))
    assert not FORBIDDEN


def test_a_wrapper_that_flattens_the_mask_away_does_not_lose_it():
    declared, flatten = {"via": "declared"}, "pettingzoo.utils.wrappers:FlattenObservation"
    dry_run(coachlite.load_preset(preset("InTurns", declared, env__wrappers=[f"{flatten}V1"])))
    assert not FORBIDDEN
    with pytest.raises(coachlite.PresetError, match="a wrapper takes action_mask out"):
        coachlite.load_preset(preset("AtOnce", declared, env__wrappers=[f"{flatten}ParallelV1"]))


def test_with_masks_only_from_info_the_others_are_not_read():
    dry_run(coachlite.load_preset(preset("InTurns", {"via": "current"}, env__action_mask="info")))
    assert len(FORBIDDEN) > 20


def test_a_policy_learns_and_plays_under_the_masks_of_a_dict_action():
    assert train(preset("InTurns", {"via": "declared", "parts": True}, schedule__total_steps=24)).updates
    assert not FORBIDDEN
    policy = coachlite.load_policy("run")
    for allowed in range(3):
        observation = {"time": np.zeros(1), "action_mask": {"choice": np.arange(3) == allowed}}
        assert policy.act(observation)["choice"] == allowed


@pytest.mark.parametrize(
    ("level", "kwargs", "fault"),
    [
        ("InTurns", {"via": "current", "size": 4}, "4 entries for 3 choices"),
        ("InTurns", {"via": "declared", "size": 2}, "2 entries for 3 choices"),
        ("AtOnce", {"via": "declared", "size": 2, "parts": True}, "2 entries for 3 choices"),
        ("AtOnce", {"via": "rows"}, "must give a dict by agent"),
    ],
)
def test_a_mask_that_cannot_be_read_is_refused(level, kwargs, fault):
    with pytest.raises(coachlite.PresetError, match=f"The action mask cannot be used.*for a, .*{fault}"):
        coachlite.load_preset(preset(level, kwargs))


def test_only_a_run_that_began_without_masks_goes_on_without_them(caplog):
    lenient = coachlite.load_preset(preset("InTurns", {"via": "current"}, env__strict=False))
    assert all(each.masked for each in lenient.spaces.spaces)
    warn_once.cache_clear()
    parameters = coachlite.load_preset(preset("InTurns", {"via": "current"}, env__indirect_masks=False))
    assert not any(each.masked for each in parameters.spaces.spaces)
    assert "forbidden actions are played" in caplog.text
