"""When the loop learns, logs, evaluates and saves, seen through a fake that only counts."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import train
from stopping import brief

from coachlite.training.reporter import Every
from coachlite.training.trainer import Trainer


class Counting(Trainer):
    """The real loop over parts that only note when they are called."""

    def __init__(self, num_envs, period=4, stop_at=None, total_steps=240, every=(100, 50, 70)):
        self.num_envs, self.stop_at, self.total_steps, self.events = num_envs, stop_at, total_steps, []
        self.agent, self.budget, self.actor = SimpleNamespace(step=0), None, None
        self.source = SimpleNamespace(period=period, period_start=0)
        self.logs, evaluations, self.saves = map(Every, every)
        self.evaluations = SimpleNamespace(
            cadence=evaluations, if_affordable=lambda: self.note("evaluate", evaluations)
        )

    def note(self, event, cadence=None):
        self.events.append((event, self.agent.step))
        if cadence:
            cadence.done_at(self.agent.step)

    def collect(self):
        self.agent.step += self.num_envs
        self.note("act")

    def learn(self):
        self.source.period_start += self.source.period
        self.note("learn")

    def log(self):
        self.note("log", self.logs)

    def save(self):
        self.note("save", self.saves)

    def stop_reason(self):
        return "asked" if self.stop_at is not None and self.agent.step >= self.stop_at else None

    def steps_of(self, kind):
        return [step for event, step in self.events if event == kind]


@pytest.mark.parametrize("period", [1, 4, 16])
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_the_number_of_environments_changes_no_count(num_envs, period):
    loop = Counting(num_envs, period)
    assert loop.train() == "total_steps"
    assert (loop.agent.step, len(loop.steps_of("learn"))) == (240, 240 // period)
    for kind, every, count in [("evaluate", 50, 4), ("save", 70, 3), ("log", 100, 2)]:
        lateness = [step - every * number for number, step in enumerate(loop.steps_of(kind), 1)]
        assert len(lateness) == count
        assert all(0 <= late < num_envs for late in lateness)


def test_stepping_past_the_end_learns_no_more():
    loop = Counting(8, period=1, total_steps=10)
    loop.train()
    assert (loop.agent.step, len(loop.steps_of("learn"))) == (16, 10)


def test_a_checkpoint_follows_the_learning_and_evaluation_of_its_step():
    loop = Counting(1, every=(100, 100, 100))
    loop.train()
    assert [event for event, step in loop.events if step == 100] == [
        "act",
        "learn",
        "log",
        "evaluate",
        "save",
    ]


def test_zero_means_never():
    loop = Counting(1, every=(100, 0, 0))
    loop.train()
    assert loop.steps_of("evaluate") == loop.steps_of("save") == []


@given(num_envs=st.integers(1, 9), period=st.integers(1, 40), stop_at=st.integers(0, 239))
def test_a_stopped_loop_takes_up_what_was_left_undone(num_envs, period, stop_at):
    unbroken, stopped = Counting(num_envs, period), Counting(num_envs, period, stop_at=stop_at)
    unbroken.train()
    stopped.train()
    stopped.stop_at = None
    stopped.train()
    assert stopped.events == unbroken.events


@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_run_is_whole_periods_and_heat_up_learns_nothing(num_envs):
    preset = brief(agent__train_every=32, schedule__heatup_steps=40, schedule__total_steps=100)
    summary = train(preset | {"env.num_envs": num_envs})
    assert (summary.steps, summary.updates) == (128, 3)
