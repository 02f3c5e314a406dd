import contextlib
import multiprocessing

import numpy as np
import pytest
from stopping import environment_only

from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import Probe
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.errors import UserCodeError


def episode(factory, seed, *, in_worker=False):
    with Probe(factory, seed, in_worker=in_worker) as probe:
        probe.reset(0)
        rewards = []
        while not probe.is_over:
            rewards.append(probe.step().reward)
    return rewards


def test_the_seed_decides_the_actions_here_and_in_a_worker():
    factory = EnvFactory.of(environment_only("coachlite.environments.tasks:Inventory"))
    assert episode(factory, 1) == episode(factory, 1, in_worker=True) != episode(factory, 2)
    assert not multiprocessing.active_children()


def test_it_obeys_masks():
    factory = EnvFactory.of(environment_only("coachlite.environments.tasks:Courier"))
    assert len(episode(factory, 0)) == 6  # no customer is visited twice


def test_a_failure_is_raised_even_where_training_would_restart():
    factory = EnvFactory.of(environment_only("crashing:Crashing", kwargs={"life": 2}, max_restarts=9))
    with pytest.raises(UserCodeError, match=r"(?s)The environment failed.*the simulator crashed"):
        episode(factory, 0)


def test_step_timeout_limits_a_probes_step_but_not_a_replayed_one():
    env = {"kwargs": {"how": "is slow", "life": 1}, "num_workers": 1, "step_timeout": 0.5}
    factory = EnvFactory.of(environment_only("crashing:Crashing", **env))
    with pytest.raises(UserCodeError, match=r"passed env\.step_timeout, with no answer in 0\.5 s"):
        episode(factory, 0, in_worker=True)
    with contextlib.closing(WorkerCopies(factory, [0], 1)) as copies:  # a resume replays through `call`
        copies.call("reset", {0: (0,)})
        assert not copies.call("step", {0: (np.array(0),)})[0].terminated
