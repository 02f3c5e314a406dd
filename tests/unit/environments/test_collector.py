"""Stepping environments and bringing them back, in this process and in workers, without an agent."""

import contextlib
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import simulators
from collecting import play, through_a_file
from marks import needing, slow
from stopping import environment_only

from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector import restoration
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.errors import UserCodeError


@contextlib.contextmanager
def collecting(level, **env):
    parameters = environment_only(level if "-v" in level else f"simulators:{level}", **env)
    settings = parameters.env
    batch = (
        WorkerCopies(EnvFactory.of(parameters), range(settings.num_envs), settings.num_workers)
        if settings.num_workers
        else LocalCopies(EnvFactory.of(parameters), range(settings.num_envs))
    )
    with contextlib.closing(batch):
        collector = Collector(SeededCopies(batch, settings, parameters.seed))
        collector.actions = parameters.spaces.actions
        collector.set_attribute("phase", "train")
        yield collector


def restored(level, before, prepare=None, **env):
    """Why a new collector could not take over, what it goes on to see, and what the first one sees."""
    with collecting(level, **env) as first:
        play(first, before)
        if prepare:
            prepare(first)
        state = through_a_file(first.get_state())
        expected = play(first, 30)
    with collecting(level, **env) as second:
        return second.set_state(state), play(second, 30), expected


def assert_exact(level, before, prepare=None, **env):
    obstacle, (columns, episodes), (expected, expected_episodes) = restored(level, before, prepare, **env)
    assert obstacle is None
    np.testing.assert_equal(columns, expected)
    assert episodes == expected_episodes


@pytest.mark.parametrize("num_workers", [0, 2])
def test_no_transition_crosses_episodes_and_every_step_is_real(num_workers):
    env = {"num_envs": 2, "num_workers": num_workers, "index_kwarg": "index", "info_keys": ["calls"]}
    with collecting("Counter", **env) as collector:
        columns, episodes = play(collector, 15)
    assert np.all(columns["next_observation"] - columns["observation"] == [0, 0, 1])
    assert np.all(columns["observation"][..., 0] == [0, 1])
    assert np.array_equal(columns["episode_start"], columns["observation"][..., 2] == 0)
    assert np.array_equal(columns["terminated"], columns["next_observation"][..., 2] == [3, 5])
    assert sorted(episode.episode_length for episode in episodes) == [3] * 5 + [5] * 3
    assert collector.steps == sum(episode.info["calls"] for episode in episodes[-2:]) == 30


def test_a_reused_array_gives_the_same_data_as_copies():
    with collecting("Counter", kwargs={"reuse": True}) as reusing, collecting("Counter") as copying:
        np.testing.assert_equal(play(reusing, 10)[0], play(copying, 10)[0])


def test_episodes_and_copies_begin_differently():
    with collecting("Walk", num_envs=2) as collector:
        columns, _ = play(collector, 39)
    assert len(set(columns["observation"][columns["episode_start"]][:, 0])) == 6


@pytest.mark.parametrize(
    ("level", "before", "env"),
    [
        ("Walk", 100, {}),
        ("Walk", 26, {}),  # between two episodes
        ("Walk", 20, {"num_envs": 3, "frame_skip": 2, "max_episode_steps": 6}),
        slow("Walk", 20, {"num_envs": 3, "num_workers": 2}),
        ("Taxi-v4", 250, {}),
        needing("box2d", "LunarLander-v3", 250, {}),
        ("WornWithState", 100, {"num_envs": 2, "max_episode_steps": 9}),
        ("simulators/LimitedWorn-v0", 100, {}),
        ("WornTank", 100, {"max_episode_steps": 9}),
        slow("GloballyRandom", 100, {"num_envs": 3, "num_workers": 2}),
    ],
)
def test_environments_come_back_to_where_they_were(level, before, env):
    assert_exact(level, before, **env)


@pytest.mark.parametrize("level", ["Walk", "Gusty", "GustyWithState"])
@pytest.mark.parametrize("steps_since", [0, 2, 6, 20])
def test_attributes_come_back_as_the_environment_had_them(level, steps_since):
    def set_wind(collector):
        collector.set_attribute("wind", 1.0)
        if steps_since:
            play(collector, steps_since)

    assert_exact(level, 20, set_wind)


def test_an_attribute_set_after_closing_reaches_the_resumed_environment():
    with collecting("WornWithState") as first:
        play(first, 5)
        first.release()
        first.set_attribute("wind", 50.0)
        state = through_a_file(first.get_state())
    with collecting("WornWithState") as second:
        assert second.set_state(state) is None
        assert play(second, 1)[0]["next_observation"][0, 0, 0] > 40


@pytest.mark.parametrize(
    ("level", "env", "why"),
    [("Worn", {}, "the same seed and actions differently"), ("Walk", {"resume": "restart"}, "env.resume")],
)
def test_elsewhere_a_new_episode_begins_with_its_attributes(level, env, why):
    obstacle, (columns, episodes), _ = restored(level, 100, lambda c: c.set_attribute("wind", 5.0), **env)
    assert why in obstacle
    assert columns["episode_start"][0, 0]
    assert (episodes[0].step, episodes[0].episode_length) == (113, 13)
    assert columns["next_observation"][12, 0, 0] > 50


def test_restart_sends_no_action_to_the_hardware(monkeypatch):
    with collecting("Walk", resume="restart") as first:
        play(first, 20)
        state = first.get_state()
    with collecting("Walk", resume="restart") as second:
        for method in ("step", "reset"):
            monkeypatch.setattr(simulators.Walk, method, lambda *_, **__: pytest.fail("the hardware moved"))
        second.set_state(state)


def test_an_episode_past_the_cap_is_not_kept(monkeypatch):
    monkeypatch.setattr(restoration, "MAX_REPLAYED_STEPS", 10)
    assert_exact("Walk", 10)
    assert "longer than the 10 steps" in restored("Walk", 11)[0]
    assert_exact("WornWithState", 11)


@pytest.mark.parametrize(
    ("level", "told"),
    [("Unsavable", "lock is a lock, but a checkpoint holds only"), ("Unsettable", "an older layout")],
)
def test_without_its_state_an_episode_is_replayed_but_does_not_count_as_exact(level, told, caplog):
    why, (columns, _), (expected, _) = restored(level, 20)
    np.testing.assert_equal(columns, expected)
    assert why == "the checkpoint has no usable state from the environment's get_state"
    assert told in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("raises", r"(?s)At step 10: Environment 1 failed.*simulators\.py.*the simulator's socket closed"),
        ("dies", "At step 10: The worker of environment 1 died with exit code 7"),
    ],
)
def test_a_failing_worker_is_reported_and_its_step_is_taken_again(fault, told):
    env = {"num_envs": 2, "index_kwarg": "index", "kwargs": {"fault": fault, "at": 5, "culprit": 1}}
    with collecting("Faulty", num_workers=2, **env) as failing:
        play(failing, 4)
        with pytest.raises(UserCodeError, match=told):
            play(failing, 1)
        state = through_a_file(failing.get_state())
    assert not multiprocessing.active_children()
    Path("repaired").touch()
    with collecting("Faulty", **env) as unbroken, collecting("Faulty", **env) as resumed:
        play(unbroken, 4)
        assert resumed.set_state(state) is None
        np.testing.assert_equal(play(resumed, 20)[0], play(unbroken, 20)[0])


@pytest.mark.slow
def test_a_worker_that_hangs_while_closing_is_ended(monkeypatch):
    monkeypatch.setattr("coachlite.environments.vector.workers.CLOSING_SECONDS", 0.1)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("slow_to_close.py").write_text(
        "import time, simulators\nclass Slow(simulators.Walk):\n    def close(self): time.sleep(600)"
    )
    parameters = environment_only("simulators:Walk", num_workers=1)
    batch = WorkerCopies(EnvFactory.of(parameters).with_settings(level="slow_to_close:Slow"), [0], 1)
    batch.call("reset", {0: (0,)})
    batch.close()
    assert not multiprocessing.active_children()
