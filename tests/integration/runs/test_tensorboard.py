"""`visualization.tensorboard`, read back by TensorBoard's own code."""

import sys
from pathlib import Path

import pytest
from running import tiny, train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from coachlite.errors import PresetError
from coachlite.experiments.results.curves import read_episodes, read_signals
from coachlite.experiments.results.groups import Run
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode


def reader(run_dir=".", **options):
    return EventAccumulator(f"{run_dir}/tensorboard", size_guidance={"tensors": 0}, **options)


def scalars(reader):
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        for tag in reader.Reload().Tags()["tensors"]
    }


def record(state, *points, tensorboard=True):
    recorder = Recorder(Path(), state, tensorboard=tensorboard)
    for step, value in points:
        recorder.episode(Episode(step, "train", value, 1))
    return recorder


def test_a_resume_doubles_no_step_for_a_new_reader_or_one_that_was_watching():
    recorder = record(None, (1, 10), (2, 20))
    state = recorder.get_state()
    for step in 3, 4, 5:
        recorder.episode(Episode(step, "train", -1, 1))
    recorder.close()
    watching = reader()
    assert len(scalars(watching)["episode_return"]) == 5
    record(state, (3, -2), (4, -2)).close()  # killed again before a newer checkpoint
    scalars(watching)
    record(state, (2, 30), (4, 40)).close()
    for each in watching, reader(purge_orphaned_data=False):
        assert scalars(each)["episode_return"] == [(1, 10), (2, 25), (4, 40)]


def test_turning_it_off_for_a_while_keeps_what_was_written():
    state = None
    for step, is_on in enumerate([False, True, False, True]):
        recorder = record(state, (step, step), tensorboard=is_on)
        state = recorder.get_state()
        recorder.close()
    assert scalars(reader())["episode_return"] == [(1, 1), (3, 3)]


def test_a_resumed_run_has_the_same_curves_as_its_logs():
    preset = tiny("PPO", visualization={"tensorboard": True}, compute={"compile": "eager"}, env__num_envs=2)
    for steps in 64, 128:
        preset["schedule"] |= {"total_steps": steps, "log_every": 64, "evaluation_episodes": 2}
        train(preset, resume=True)
    run = Run.at(Path("run"), "run")
    logged, events = read_episodes(run) | read_signals(run), scalars(reader("run", purge_orphaned_data=False))
    assert events.keys() == logged.keys() >= {"episode_return", "test/episode_return", "policy_loss"}
    for name, series in logged.items():
        steps, values = zip(*events[name], strict=True)
        assert (list(steps), list(values)) == (series.step.tolist(), pytest.approx(series.value, rel=1e-5))


def test_a_missing_extra_is_said_before_anything_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(PresetError, match="the tensorboard extra"):
        train(tiny("PPO", visualization={"tensorboard": True}))
    assert not Path("run").exists()
