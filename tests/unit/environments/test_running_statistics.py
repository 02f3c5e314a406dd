"""Environments that normalise by running statistics are refused, and those with a fixed scaling are not."""

import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from marks import slow
from running import TESTS
from stopping import environment_only

import coachlite
from coachlite.config.objects import PythonObject
from coachlite.environments.strictness import warn_once


def cartpole():
    return gymnasium.make("CartPole-v1")


def normalized(wrapper=wrappers.NormalizeObservation, *, frozen=False):
    env = wrapper(cartpole())
    if frozen:
        env.update_running_mean = False
    return wrappers.TimeLimit(env, 50)


class Subclass(wrappers.NormalizeReward):
    pass


class Holder(gymnasium.Env):
    """The user's own class, with attributes of any kind."""

    observation_space, action_space = cartpole().observation_space, cartpole().action_space

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return np.zeros(4, np.float32), 0.0, True, False, {}


class NormalizeObservation(gymnasium.ObservationWrapper):
    """By fixed numbers."""

    def __init__(self, env, **more):
        super().__init__(env)
        vars(self).update(mean=1.0, **more)

    def observation(self, observation):
        return observation - self.mean


def fitted():
    statistics = RunningMeanStd()
    statistics.update(np.arange(1000))
    return statistics


def in_processes(num_envs):
    make = partial(wrappers.NormalizeReward, cartpole())
    return AsyncVectorEnv([make] * num_envs, context="spawn")


def load(level, **env):
    return environment_only(PythonObject(level) if callable(level) else level, **env)


@pytest.mark.parametrize(
    ("level", "env", "key"),
    [
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}, "observation"),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:NormalizeReward"]}, "reward"),
        *(
            (
                "CartPole-v1",
                {"batched": True, "wrappers": [f"gymnasium.wrappers.vector:Normalize{name}"]},
                key,
            )
            for name, key in [("Observation", "observation"), ("Reward", "reward")]
        ),
        (normalized, {}, "observation"),
        (lambda: normalized(Subclass), {}, "reward"),
        (lambda: Holder(sites={"north": normalized()}), {}, "observation"),
        (lambda: Holder(ret_rms=RunningMeanStd()), {}, "reward"),
        (lambda: NormalizeObservation(cartpole(), count=0), {}, "observation"),
        (lambda num_envs: SyncVectorEnv([normalized] * num_envs), {"batched": True}, "observation"),
        slow(in_processes, {"batched": True}, "reward"),
    ],
)
def test_running_statistics_are_refused_with_the_remedy(level, env, key):
    with pytest.raises(coachlite.PresetError, match=f"running statistics.* set env.normalize_{key} to true"):
        load(level, **env)


@pytest.mark.parametrize(
    "level",
    [
        lambda: normalized(frozen=True),
        lambda: NormalizeObservation(cartpole()),
        lambda: Holder(obs_rms=fitted()),
        lambda: Holder(obs_rms=0.3, logged=RunningMeanStd()),
    ],
)
def test_a_fixed_scaling_is_accepted(level, caplog):
    assert load(level).spaces.observations.shape == (4,) and not caplog.messages


def test_without_strict_it_is_made_with_one_warning(caplog):
    warn_once.cache_clear()
    load(normalized, strict=False)
    assert ["Each copy builds its own" in message for message in caplog.messages] == [True]


def test_a_stored_run_that_normalised_so_is_no_start_for_a_new_one():
    shutil.copytree(TESTS / "stored_runs/format-2-short/wrapped", "run")
    with pytest.raises(coachlite.PresetError, match="Each copy builds its own"):
        coachlite.load_preset({"extends": "run/preset.yaml"})
    unwrapped = {"extends": "run/preset.yaml", "env": {"wrappers": [], "shared_state": "none"}}
    env = coachlite.load_preset(unwrapped).env
    assert env.strict and env.indirect_masks
    with pytest.raises(coachlite.PresetError, match="trained behind NormalizeObservation"):
        coachlite.load_preset(unwrapped, init_from="run")
