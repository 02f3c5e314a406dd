import multiprocessing

import pytest
from stopping import environment_only

from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import Probe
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
