import contextlib
from pathlib import Path

import numpy as np
import pytest
from stopping import environment_only

import coachlite
from coachlite.config.sections import VisualizationSettings
from coachlite.config.yaml_files import to_yaml
from coachlite.environments import tasks
from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.restarts import RestartingCopies, Restarts
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.environments.vector.time_step import CopiesFailed, EpisodesCut
from coachlite.environments.wrapper import RunPhase
from coachlite.migrations.presets import read_stored_preset


def test_each_copy_gets_its_own_arguments():
    arguments = {"kwargs": {"lengths": [3]}, "evaluation_kwargs": {"lengths": [7]}, "index_kwarg": "index"}
    factory = EnvFactory.of(environment_only("simulators:Counter", **arguments))
    training, evaluating = factory.create(2, RunPhase.TRAIN), factory.create(5, RunPhase.TEST)
    assert training.env_settings.kwargs == {"lengths": [3], "index": 2}
    assert evaluating.env_settings.kwargs == {"lengths": [7], "index": 5}
    assert factory.settings.kwargs == {"lengths": [3]}


def test_an_environment_is_not_given_the_agent():
    parameters = coachlite.load_preset({"env": {"level": "CartPole-v1"}, "agent": {"type": "DQN"}, "seed": 3})
    given = coachlite.create_environment(parameters).tuning_parameters
    assert (given.seed, given.schedule, given.agent) == (3, parameters.schedule, None)


def test_only_the_first_training_copy_is_watched():
    shown = VisualizationSettings(render=True)
    factory = EnvFactory.of(environment_only("simulators:Counter").replace(visualization=shown))
    assert factory.is_watched(0, RunPhase.TRAIN)
    assert not (factory.is_watched(1, RunPhase.TRAIN) or factory.is_watched(0, RunPhase.TEST))
    unwatched = factory.unwatched()
    assert not unwatched.is_watched(0, RunPhase.TRAIN)
    assert not unwatched.create(0, RunPhase.TRAIN).tuning_parameters.visualization.render


def test_a_copy_that_failed_reports_its_cut_episode_in_a_run_that_resumes_without_restarts():
    factory = EnvFactory.of(environment_only("simulators:Walk", num_envs=2, max_restarts=1))
    first = RestartingCopies(LocalCopies(factory, range(2)), factory.settings, 0, Restarts(1))
    with contextlib.closing(first):
        first.observe()
        first.step(factory.spaces.actions.random(np.random.default_rng(0), 2, None))
        first._give_up(CopiesFailed(["its worker died"], [1]))
        state = first.get_state()
    with contextlib.closing(SeededCopies(LocalCopies(factory, range(2)), factory.settings, 0)) as second:
        assert second.set_state(state) == (None, [])
        with pytest.raises(EpisodesCut) as cut:  # which makes the collector log the episode
            second.observe()
        assert cut.value.copies.tolist() == [1]
        assert second.observe().episode_start.tolist() == [False, True]


@pytest.mark.parametrize(
    "old",
    [
        "energy:Battery",
        "inventory:BatchedInventory",
        "maintenance:Bearing",
        "pricing:Tickets",
        "process_control:Reactor",
        "queueing:Dispatch",
        "routing:Courier",
    ],
)
def test_a_stored_preset_still_finds_a_task_by_its_earlier_module(old):
    Path("preset.yaml").write_text(to_yaml({"env": {"level": f"coachlite.environments.tasks.{old}"}}))
    module, name = read_stored_preset(Path("preset.yaml")).value("env.level").split(":")
    assert module == tasks.__name__ and hasattr(tasks, name)
