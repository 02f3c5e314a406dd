"""Phases, evaluation, logs, callbacks and resources in whole runs."""

import gc
import itertools
import multiprocessing
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import simulators
from running import make_agent, rows, same_weights, tiny, train
from stopping import at_step, brief, resume, train_until, training_rows

import coachlite
from coachlite.runs.checkpoints import Checkpoints
from coachlite.training.trainer import Trainer


def signal_values(name):
    return [float(row["value"]) for row in rows("run", "signals.csv") if row["name"] == name]


def test_the_environment_knows_its_phase_and_heat_up_learns_nothing(monkeypatch):
    phases, step = [], simulators.WornTank.step
    monkeypatch.setattr(simulators.WornTank, "step", lambda env, a: phases.append(env.phase) or step(env, a))
    summary = train(brief(env={"type": "WornTank", "max_episode_steps": 12}, schedule__heatup_steps=48))
    runs = [(phase.name, len(list(steps))) for phase, steps in itertools.groupby(phases)]
    assert runs == [("HEATUP", 48), ("TRAIN", 48), ("TEST", 12)]
    assert [row["phase"] for row in rows("run")] == ["heatup"] * 4 + ["train"] * 4 + ["test"]
    assert (summary.updates, summary.episodes) == (2, 8)


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_the_number_of_environments_changes_no_count(num_envs):
    schedule = {"evaluate_every": 28, "checkpoint_every": 20, "keep_checkpoints": 9, "heatup_steps": 72}
    preset = brief(env__num_envs=num_envs, agent__train_every=6)
    summary = train(preset | {f"schedule.{key}": value for key, value in schedule.items()})
    evaluations = len(rows("run")) - len(training_rows("run"))
    assert (summary.updates, evaluations, len(Checkpoints(Path("run")).newest_first())) == (4, 4, 5)


def test_replay_holds_what_the_environments_did_though_they_reuse_an_array():
    train(
        brief(
            level="simulators:Counter", env__num_envs=2, env__index_kwarg="index", env__kwargs={"reuse": True}
        )
    )
    training = Checkpoints(Path("run")).load_to_resume()[1]
    (stored,) = training["learners"]["agent"]["memory"]["transitions"]
    expected = [
        (index, t // length + 1, t % length) for t in range(48) for index, length in enumerate((3, 5))
    ]
    assert np.array_equal(stored["observation"], expected)
    assert np.array_equal(stored["next_observation"], np.add(expected, (0, 0, 1)))


def test_short_episodes_are_not_over_counted_in_evaluation(monkeypatch):
    reset, lengths = simulators.Counter.reset, itertools.cycle([1, 100])

    def alternate(env, **arguments):
        env.length = next(lengths)
        return reset(env, **arguments)

    agent = make_agent(brief(level="simulators:Counter", env__num_envs=4))
    monkeypatch.setattr(simulators.Counter, "reset", alternate)
    evaluation = agent.evaluate(6)
    assert evaluation.returns == [1, 100] * 3
    assert (evaluation.mean_return, evaluation.std_return) == pytest.approx((50.5, 49.5))


@pytest.mark.parametrize(("time_limit", "length"), [(None, 40), (60, 60)])
def test_an_endless_evaluation_episode_is_cut_off_and_said_so_once(time_limit, length, caplog):
    preset = brief(env__kwargs={"length": 500}, env__max_episode_steps=time_limit)
    assert make_agent(preset | {"schedule.evaluation_step_limit": 40}).evaluate(2).mean_length == length
    assert caplog.text.count("had not ended after 40 steps") == (time_limit is None)


@pytest.mark.parametrize(("synced", "steps"), [(True, [30, 96, 96]), (False, [30, 30, 30])])
def test_keep_networks_synced_takes_up_a_newer_checkpoint_between_episodes(synced, steps):
    train_until(30, brief(schedule__keep_checkpoints=1))
    agent, seen = make_agent(None, run_dir="run", evaluate=True), []

    def train_on(episode):
        seen.append(episode.step)
        if len(seen) == 1:
            resume()
        if len(seen) == 3:
            raise KeyboardInterrupt

    assert agent.evaluate(sys.maxsize, keep_networks_synced=synced, on_episode=train_on).episodes == 3
    assert seen == steps


def test_chosen_info_keys_and_success_are_logged_and_a_misspelt_key_is_named(caplog):
    train(brief(level="simulators:Counter", env__info_keys=["calls", "cals"], env__kwargs={"lengths": [30]}))
    assert signal_values("info/calls") == [30, 60, 90]
    assert signal_values("info/is_success") == [0, 1, 0]
    assert len(signal_values("test/info/is_success")) == 1
    assert "env.info_keys has cals," in caplog.text


def test_callbacks_hear_of_every_episode_and_evaluation(monkeypatch):
    heard = []
    monkeypatch.setattr(simulators.Curriculum, "on_evaluation", lambda _, run, result: heard.append(result))
    summary = train(brief(callbacks=["simulators:Curriculum"], schedule__evaluate_every=40))
    assert signal_values("callback/events") == [1, 2, 3, 4, 5, 6, 7]
    assert [evaluation.step for evaluation in heard] == [40, 80, 96]
    assert summary.best_evaluation == max(heard, key=lambda evaluation: evaluation.mean_return)
    assert Checkpoints(Path("run")).load_policy("best")["step"] == summary.best_evaluation.step


@pytest.mark.parametrize("evaluate_every", [0, 50])
def test_a_curriculum_changes_training_and_not_the_task_that_is_scored(evaluate_every, monkeypatch):
    monkeypatch.setattr(
        simulators.Curriculum, "on_episode_end", lambda _, run, e: run.set_attribute("length", 4)
    )
    summary = train(brief(callbacks=["simulators:Curriculum"], schedule__evaluate_every=evaluate_every))
    assert [row["episode_length"] for row in training_rows("run")[:3]] == ["13", "4", "4"]
    assert summary.last_evaluation.mean_length == 13


EVALUATING = {"env.evaluation_kwargs": {"mode": "test"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "uses"),
    [
        ({}, ["0 train"]),
        (EVALUATING, ["0 train", "0 test"]),
        (EVALUATING | {"env.num_workers": 1}, ["0 train", "0 test"]),
        (
            EVALUATING | {"env.index_kwarg": "port", "env.num_envs": 2, "schedule.evaluate_every": 40},
            ["0 train", "1 train", "2 test"],
        ),
    ],
)
def test_no_two_live_copies_share_a_port_and_all_are_closed(settings, uses):
    from coachlite.experiments.run import run

    preset = brief(level="simulators:Seat") | settings
    run(coachlite.load_preset(preset, run_dir="run"))
    assert Path("seats.log").read_text().splitlines() == uses
    run(coachlite.load_preset(preset | {"schedule.total_steps": 100}, run_dir="run", resume=True))
    assert not list(Path().glob("seat-*"))


def test_evaluating_beside_a_trainer_takes_a_port_of_its_own():
    preset = brief(level="simulators:Seat", env__index_kwarg="port", schedule__checkpoint_every=10)
    with at_step(30, lambda: make_agent(None, run_dir="run", evaluate=True).evaluate(1)):
        train(preset)
    assert Path("seats.log").read_text().splitlines() == ["0 train", "1 train"]


@pytest.mark.slow
def test_workers_start_again_and_again_after_tensorflow_has_run_and_do_not_load_it():
    train(brief(level="simulators:Spy", env__num_workers=1, schedule__total_steps=24))
    for total_steps in (48, 72):
        resume(schedule__total_steps=total_steps)
        assert not multiprocessing.active_children()
    assert signal_values("info/is_success") == [0] * 72
    assert signal_values("test/info/is_success") == [1] * 3


def test_another_seed_gives_other_weights():
    for seed in (0, 1):
        train(brief(seed=seed, schedule__total_steps=24), f"{seed}")
    assert not same_weights("0", "1")
    assert rows("0") != rows("1")


def bytes_in_use():
    gc.collect()
    sys._clear_type_cache()  # it is bounded, but fills slowly with attribute names
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.slow
def test_changing_schedules_trace_once_and_memory_is_flat_once_replay_is_full():
    preset = tiny(
        level="simulators:Walk", compute__compile="graph", memory__capacity=200, agent__train_every=40
    )
    preset |= {"agent.learning_rate": {"from": 1e-3, "to": 0}, "schedule.total_steps": 4000}
    preset |= {"schedule.checkpoint_every": 500, "schedule.evaluate_every": 500}
    save, traces, memory = Trainer.save, set(), []

    def save_and_measure(trainer):
        save(trainer)
        traces.add(trainer.learners["agent"].updater.traces)
        if trainer.agent.step == 500:
            tracemalloc.start()
        if trainer.agent.step in (1500, 3500):
            memory.append(bytes_in_use())

    try:
        # Short excerpts for `diagnose` are as full by then as replay is.
        short_excerpts = mock.patch("coachlite.training.evidence.EXCERPT_STEPS", 16)
        with mock.patch.object(Trainer, "save", save_and_measure), short_excerpts:
            train(preset)
    finally:
        tracemalloc.stop()
    assert traces == {1}
    assert memory[1] - memory[0] < 40_000  # keeping one small array a step would take 85,000


@pytest.mark.slow
def test_reloading_checkpoints_leaves_nothing_behind():
    train(brief())
    agent, memory = make_agent(None, run_dir="run", evaluate=True), []
    numbers = itertools.count(1)

    def measure(episode):
        if next(numbers) in (20, 120):
            memory.append(bytes_in_use())

    tracemalloc.start()
    try:
        with mock.patch.object(Checkpoints, "version", lambda *_: object()):
            agent.evaluate(120, keep_networks_synced=True, on_episode=measure)
    finally:
        tracemalloc.stop()
    assert memory[1] - memory[0] < 30_000  # keeping each policy would take 500,000
