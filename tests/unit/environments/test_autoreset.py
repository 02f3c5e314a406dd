"""Vector environments that reset otherwise than they say are refused, and odd but healthy ones are not."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from stopping import environment_only

import coachlite
from coachlite.config.objects import PythonObject
from coachlite.environments import probe
from coachlite.environments.factory import EnvFactory
from coachlite.environments.strictness import warn_once
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.wrapper import RunPhase

NEXT, SAME, DISABLED = (mode.value for mode in AutoresetMode)


@pytest.fixture(autouse=True)
def warnings_are_new():
    warn_once.cache_clear()


class Tanks(VectorEnv):
    """It resets as `does` says, whatever it declares. `shows` picks from a clock, a level and noise."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, does, declares, shows=("clock", "level"), lengths=(12, 12), quirks=()):
        self.num_envs, self.does, self.shows, self.lengths, self.quirks = (
            num_envs,
            does,
            shows,
            lengths,
            quirks,
        )
        self.metadata = {"autoreset_mode": AutoresetMode(declares)} if declares else {}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (len(shows),))
        self.clock, self.level, self.length, self.account = np.zeros((4, num_envs))
        self.over, self.buffer = np.zeros(num_envs, bool), np.zeros((num_envs, len(shows)), np.float32)

    def _begin(self, which):
        count = which.sum()
        self.clock[which], self.over[which] = 0, False
        self.length[which] = self.np_random.integers(*self.lengths, count, endpoint=True)
        if "carries on" not in self.quirks:
            self.level[which] = 5 if "fixed start" in self.quirks else self.np_random.random(count)

    def _observe(self):
        parts = {
            "clock": self.clock % 12 if "wraps" in self.quirks else self.clock,
            "level": self.level * ~self.over if "sells out" in self.quirks else self.level,
            "account": self.account,
            "noise": self.np_random.normal(size=self.num_envs),
        }
        self.buffer[:] = np.column_stack([parts[name] for name in self.shows])
        return self.buffer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        options = {**(options or {})} if "copies options" in self.quirks else options
        mask = options.get("reset_mask") if options and "ignores mask" not in self.quirks else None
        everyone = mask is None or "resets all" in self.quirks
        self._begin(np.ones(self.num_envs, bool) if everyone else mask)
        return self._observe(), {}

    def step(self, actions):
        idle = self.over & (self.does == NEXT)
        self.clock += 1
        self.level += actions + 0.1
        if "drains" in self.quirks:  # so that any step may change the level as much as a reset does
            self.level = np.abs(self.level - 10 * self.np_random.random(self.num_envs))
        self._begin(idle)
        over, info = self.clock >= self.length, {}
        self.over = over.copy()
        self.account += over * self.level  # it is settled at each end, and never reset
        rewards = 1.0 * over if "sparse" in self.quirks else 1.0 * (~idle | ("always pays" in self.quirks))
        observations = self._observe()
        if self.does == SAME and over.any():
            final = observations if "overwrites" in self.quirks else observations.copy()
            self._begin(over)
            observations = self._observe()
            if self.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP:
                info["final_obs"] = observations.copy() if "copies late" in self.quirks else final
        flags = (over, over & False) if "terminates" in self.quirks else (over & False, over)
        return observations.copy() if "copies out" in self.quirks else observations, rewards, *flags, info


def play(level, num_envs, steps=160, phase=RunPhase.TRAIN, **env):
    parameters = environment_only(PythonObject(level), batched=True, **env)
    actions, rng, seen = parameters.spaces.actions, np.random.default_rng(0), []
    with contextlib.closing(GymVector(EnvFactory.of(parameters), num_envs, phase)) as vector:
        for _ in range(steps):
            seen.append(vector.step(actions.random(rng, num_envs, vector.observe().action_mask)))
    return seen


VARIED = {"lengths": (8, 16)}
NO_JUMP = ["fixed start", "drains"]
EARLY, LATE, FINALS = (
    "in the step that ends",
    "in the step after its episode",
    "holds the next episode's first",
)
FAULTS = [
    (SAME, None, {}, EARLY),
    (SAME, NEXT, VARIED, EARLY),
    (SAME, NEXT, VARIED | {"shows": ["level"]}, EARLY),
    (SAME, None, VARIED | {"quirks": ["sparse", "terminates"]}, EARLY),
    (SAME, NEXT, {"shows": ["noise"]}, EARLY),
    (SAME, None, {"shows": ["noise"], "lengths": (1, 1)}, EARLY),
    (SAME, None, VARIED | {"shows": ["noise"]}, "gives rewards or endings in"),
    (SAME, DISABLED, {}, EARLY),
    (NEXT, SAME, VARIED | {"quirks": ["terminates"]}, LATE),
    (NEXT, SAME, {"shows": ["noise"], "quirks": ["terminates"]}, LATE),
    (DISABLED, None, {}, "does not reset a copy"),
    (DISABLED, SAME, {"quirks": ["terminates"]}, "does not reset a copy"),
    (SAME, SAME, {"quirks": ["overwrites"]}, FINALS),
    (SAME, SAME, {"quirks": ["overwrites"], "shows": ["clock"]}, FINALS),
    (SAME, SAME, {"quirks": ["overwrites", "copies out"], "shows": ["clock", "noise"]}, FINALS),
    (SAME, SAME, VARIED | {"quirks": ["copies late"]}, FINALS),
    (SAME, SAME, {"quirks": ["copies late", *NO_JUMP], "shows": ["level"]}, FINALS),
    (SAME, NEXT, VARIED | {"quirks": NO_JUMP, "shows": ["level"]}, EARLY),
    (SAME, DISABLED, {"quirks": NO_JUMP, "shows": ["level"]}, EARLY),
]


@pytest.mark.parametrize("num_envs", [1, 16])
@pytest.mark.parametrize(("does", "declares", "kwargs", "message"), FAULTS)
def test_resetting_otherwise_than_declared_is_refused(does, declares, kwargs, message, num_envs):
    with pytest.raises(coachlite.PresetError, match=message):
        play(Tanks, num_envs, kwargs={"does": does, "declares": declares} | kwargs)


@pytest.mark.parametrize("quirk", ["ignores mask", "resets all"])
def test_resetting_copies_outside_the_mask_is_refused_or_without_strict_warned_of_once(quirk, caplog):
    kwargs = {"does": DISABLED, "declares": DISABLED, "quirks": [quirk]} | VARIED
    with pytest.raises(coachlite.PresetError, match="also resets copies that are not in"):
        play(Tanks, 4, kwargs=kwargs)
    play(Tanks, 4, kwargs=kwargs, strict=False)
    assert ["also resets copies" in message for message in caplog.messages] == [True]


def test_a_dry_run_finds_what_training_would_refuse(monkeypatch):
    def check(**kwargs):
        parameters = environment_only(PythonObject(Tanks), batched=True, num_envs=64, kwargs=kwargs | VARIED)
        probe.dry_run(parameters)

    monkeypatch.setattr(probe, "DRY_RUN_SECONDS", 600)
    check(does=SAME, declares=SAME)
    with pytest.raises(coachlite.PresetError, match=EARLY):
        check(does=SAME, declares=None)
    with pytest.raises(coachlite.PresetError, match=FINALS):
        check(does=SAME, declares=SAME, quirks=["overwrites"])
    with pytest.raises(coachlite.PresetError, match="also resets copies"):
        check(does=DISABLED, declares=DISABLED, quirks=["ignores mask"])


@pytest.mark.parametrize("length", [30, 100, 250])
def test_measuring_an_episode_finds_a_copy_that_is_never_reset(length):
    def measure(does):
        kwargs = {"does": does, "declares": NEXT, "lengths": (length, length)}
        factory = EnvFactory.of(environment_only(PythonObject(Tanks), batched=True, kwargs=kwargs))
        with contextlib.closing(probe.BatchProbe(factory)) as batch:
            batch.reset(0)
            return batch.skip(0, 20), batch.is_over, batch.skip(1, 256), batch.is_over

    assert measure(NEXT) == (20, False, length - 20, True)
    with pytest.raises(coachlite.PresetError, match="does not reset a copy"):
        measure(DISABLED)


def test_loading_refuses_a_long_episode_that_is_never_reset():
    kwargs = {"does": DISABLED, "declares": NEXT, "lengths": (250, 250)}
    env = {"level": Tanks, "num_envs": 8, "shared_state": "none", "kwargs": kwargs}
    with pytest.raises(coachlite.PresetError, match="does not reset a copy"):
        coachlite.load_preset({"env": env, "agent": {"type": "PPO"}, "schedule": {"total_steps": 1_000_000}})


class SavedTanks(Tanks):
    def get_state(self):
        return {name: getattr(self, name).copy() for name in ("clock", "level", "length", "over")}

    def set_state(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("stop", [5, 12, 13])
@pytest.mark.parametrize(
    ("does", "declares", "quirks", "message"),
    [
        (SAME, NEXT, [], EARLY),
        (SAME, SAME, ["copies late"], FINALS),
        *((mode, mode, [], None) for mode in (NEXT, SAME, DISABLED)),
    ],
)
def test_the_check_goes_on_after_a_resume(does, declares, quirks, message, stop):
    kwargs = {"does": does, "declares": declares, "quirks": quirks}
    parameters = environment_only(PythonObject(SavedTanks), batched=True, kwargs=kwargs)
    first, second = GymVector(EnvFactory.of(parameters), 4), GymVector(EnvFactory.of(parameters), 4)

    def advance(vector, steps):
        for _ in range(steps):
            vector.observe()
            vector.step(np.ones(4, int))

    advance(first, stop)
    assert not second.set_state(first.get_state()).why_inexact
    with pytest.raises(coachlite.PresetError, match=message) if message else contextlib.nullcontext():
        advance(second, 120)


def test_an_evaluation_whose_episodes_would_be_reset_midway_is_refused():
    kwargs = {"does": DISABLED, "declares": DISABLED, "quirks": ["ignores mask"]} | VARIED
    play(Tanks, 1, kwargs=kwargs)  # one copy trains rightly
    with pytest.raises(coachlite.PresetError, match="also resets copies that are not in"):
        play(Tanks, 4, steps=17, phase=RunPhase.TEST, kwargs=kwargs)


HEALTHY = [
    {"shows": ["account", "noise"], "quirks": ["sparse"]},
    {"quirks": ["wraps", "carries on"]},
    {"shows": ["level"], "quirks": NO_JUMP},
    VARIED | {"shows": ["level", "noise"], "quirks": ["copies options"]},
    {},
    VARIED,
    VARIED | {"shows": ["noise"]},
    VARIED | {"shows": ["clock", "level", "noise"], "quirks": ["sparse", "terminates"]},
    VARIED | {"shows": ["level"], "quirks": ["carries on"]},
    {"shows": ["noise"], "lengths": (1, 1)},
    {"quirks": ["ignores mask", "always pays"]},  # its copies all end together
    {"quirks": ["wraps", "sparse"]},
    {"quirks": ["sells out", "always pays"]},
]


@pytest.mark.parametrize("num_envs", [1, 16])
@pytest.mark.parametrize(
    ("does", "declares"), [(NEXT, None), (NEXT, NEXT), (SAME, SAME), (DISABLED, DISABLED)]
)
def test_a_healthy_one_is_neither_refused_nor_warned_of(does, declares, num_envs, caplog):
    for kwargs in HEALTHY:
        play(Tanks, num_envs, kwargs={"does": does, "declares": declares} | kwargs)
    assert not caplog.messages


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
@pytest.mark.parametrize("level", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4", "Blackjack-v1"])
def test_gymnasiums_own_are_healthy(level, mode, caplog):
    def make(num_envs):
        copies = [lambda: gymnasium.make(level, max_episode_steps=15)] * num_envs
        return SyncVectorEnv(copies, copy=False, autoreset_mode=mode)

    assert sum(len(step.ended) for step in play(make, 4, steps=70)) >= 16 and not caplog.messages


def test_a_last_observation_that_may_rightly_be_the_next_first_is_only_pointed_out(caplog):
    play(Tanks, 4, kwargs={"does": SAME, "declares": SAME, "quirks": ["wraps"], "shows": ["clock"]})
    assert ["That is right if" in message for message in caplog.messages] == [True]


def test_an_array_of_observations_that_the_environment_reuses_is_copied():
    steps = play(Tanks, 2, steps=12, kwargs={"does": SAME, "declares": SAME})
    assert [step.observation[0, 0] for step in steps] == list(range(1, 13))
