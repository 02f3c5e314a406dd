"""`on_start`, `on_signals` and `on_end`."""

import random
from pathlib import Path

import numpy as np
import pytest
from running import rows, train
from stopping import assert_same_run, brief, stored_summary, train_until

import coachlite


class Listener:
    def __init__(self, fails_in=None, from_step=0):
        self.starts, self.signals, self.ends = [], [], []
        self.fails_in, self.from_step = fails_in, from_step

    def on_start(self, run):
        self.starts.append((run.start_step, run.preset["agent"]["type"]))
        assert self.fails_in != "on_start"

    def on_signals(self, run, step, signals):
        assert self.fails_in != "on_signals" or step < self.from_step
        self.signals += [(step, name, f"{value:.7g}") for name, value in signals.items()]

    def on_end(self, run, summary):
        self.ends.append(summary)
        assert self.fails_in != "on_end"


def heard_by(*callbacks, **overrides):
    return brief(callbacks=list(callbacks), schedule__log_every=24, **overrides)


def logged():
    return [(int(row["step"]), row["name"], row["value"]) for row in rows("run", "signals.csv")]


def test_the_hooks_hear_of_each_start_every_signal_and_each_end():
    class Logging:
        def on_episode_end(self, run, episode):
            run.log("length", episode.episode_length)

    listener = Listener()
    stopped = train_until(50, heard_by(listener, Logging))
    finished = train(heard_by(listener, Logging), resume=True)
    assert listener.starts == [(0, "DQN"), (50, "DQN")]
    assert listener.signals == logged() and {"loss", "callback/length"} < {name for _, name, _ in logged()}
    assert listener.ends == [stopped, finished] and stopped.status == "interrupted"
    train(heard_by(listener, Logging), resume=True)  # it is finished, and nothing starts
    assert len(listener.starts) == len(listener.ends) == 2


def test_on_signals_may_log_and_stop():
    class Stopper:
        def on_signals(self, run, step, signals):
            run.log("count", len(signals))
            if step == 48:
                run.stop()

    summary = train(heard_by(Stopper))
    assert (summary.steps, summary.stop_reason) == (48, "callback")
    assert [step for step, name, _ in logged() if name == "callback/count"] == [24, 48]


def test_signals_that_a_failure_held_up_come_on_resuming():
    listener = Listener("on_signals", from_step=48)
    with pytest.raises(coachlite.RunError, match=r"Listener\.on_signals failed"):
        train(heard_by(listener))
    assert listener.ends[0].to_json() == stored_summary() and listener.ends[0].status == "failed"
    listener.fails_in = None
    train(heard_by(listener), resume=True)
    train(heard_by(), "whole")
    assert listener.signals == logged()
    assert_same_run("whole", "run")


def test_on_end_follows_a_failure_inside_an_update(monkeypatch):
    monkeypatch.setattr("coachlite.learning.updater.Updater.learn", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(heard_by(listener := Listener()))
    assert [(each.status, each.stop_reason) for each in listener.ends] == [("failed", "division by zero")]


def test_a_failing_on_start_fails_the_run_and_ends_those_that_started():
    first, failing, last = Listener(), Listener("on_start"), Listener()
    with pytest.raises(coachlite.RunError, match=r"on_start failed"):
        train(heard_by(first, failing, last))
    assert [len(each.ends) for each in (first, failing, last)] == [1, 1, 0]
    assert stored_summary()["status"] == "failed" and not Path("run/checkpoints").exists()


def test_a_failing_on_end_is_a_warning(caplog):
    summary = train(heard_by(Listener("on_end"), last := Listener()))
    assert summary.status == stored_summary()["status"] == "finished" and last.ends == [summary]
    assert caplog.text.count("Listener.on_end failed") == 1


def test_what_on_start_draws_leaves_the_runs_streams_alone():
    class Drawing:
        def on_start(self, run):
            random.random(), np.random.rand()

        def on_evaluation(self, run, evaluation):
            run.log("drawn", random.random() + np.random.rand())

    train(heard_by(Drawing), "whole")
    train_until(50, heard_by(Drawing))
    train(heard_by(Drawing), resume=True)
    assert_same_run("whole", "run")


def test_a_failure_in_the_closing_evaluation_does_not_hide_the_warning_about_info_keys(caplog):
    class Failing:
        def on_evaluation(self, run, evaluation):
            raise ValueError

    with pytest.raises(coachlite.RunError, match="on_evaluation failed"):
        train(heard_by(Failing, env__info_keys=["absent"]))
    assert "env.info_keys has absent" in caplog.text


def test_a_run_resumes_with_a_callback_that_a_new_run_would_refuse(caplog):
    class Earlier:
        def __init__(self):
            self.calls = []

        def on_episode_end(self, run, episode):
            self.calls.append("episode")

    train_until(50, heard_by(Earlier))
    # Earlier releases began runs with such methods, and did not call them.
    Earlier.on_start = lambda self: self.calls.append("on_start")
    Earlier.on_eval = lambda self, run, evaluation: self.calls.append("on_eval")
    with pytest.raises(coachlite.PresetError, match="on_eval would never be called"):
        train(heard_by(Earlier), "new", resume=True)
    summary = train(heard_by(callback := Earlier()), resume=True)
    assert (summary.status, set(callback.calls)) == ("finished", {"episode"})
    assert "Earlier.on_start must take the arguments (run)" in caplog.text
    assert "Earlier.on_eval would never be called" in caplog.text
