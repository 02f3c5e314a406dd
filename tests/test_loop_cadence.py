"""When the loop learns, logs, evaluates and saves, seen through a fake that only counts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coachlite.agents.loop import Loop
from coachlite.config.sections import ScheduleSettings


class Counting:
    def __init__(self, num_envs, stop_at=None):
        self.num_envs, self.stop_at = num_envs, stop_at
        self.step, self.events = 0, []

    def collect(self, *, heating_up):
        self.step += self.num_envs
        self.events.append(("heat up" if heating_up else "act", self.step))

    def end_period(self, *, learn):
        self.events.append(("learn" if learn else "keep", self.step))

    def log(self):
        self.events.append(("log", self.step))

    def evaluate(self):
        self.events.append(("evaluate", self.step))

    def save(self):
        self.events.append(("save", self.step))

    def stop_reason(self):
        return "asked" if self.stop_at is not None and self.step >= self.stop_at else None

    def steps_of(self, kind):
        return [step for event, step in self.events if event == kind]


def loop_over(work, period=4, heatup_steps=24, **schedule):
    usual = {"total_steps": 240, "evaluate_every": 50, "checkpoint_every": 70, "log_every": 100}
    return Loop(work, ScheduleSettings(**usual | schedule), period=period, heatup_steps=heatup_steps)


@pytest.mark.parametrize("period", [1, 4, 16])
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_the_number_of_environments_changes_no_count(num_envs, period):
    work = Counting(num_envs)
    assert loop_over(work, period, heatup_steps=48).run() == "total_steps"
    assert work.step == 240
    assert len(work.steps_of("heat up")) * num_envs == 48
    assert len(work.steps_of("learn")) == (240 - 48) // period
    for kind, every, count in [("evaluate", 50, 4), ("save", 70, 3), ("log", 100, 2)]:
        lateness = [step - every * number for number, step in enumerate(work.steps_of(kind), 1)]
        assert len(lateness) == count
        assert all(0 <= late < num_envs for late in lateness)


def test_the_run_is_rounded_up_to_a_whole_period():
    work = Counting(1)
    loop_over(work, period=32, heatup_steps=40, total_steps=100).run()
    assert (work.steps_of("keep"), work.steps_of("learn")) == ([32], [64, 96, 128])


def test_stepping_past_the_end_learns_no_more():
    work = Counting(8)
    loop_over(work, period=1, heatup_steps=0, total_steps=10).run()
    assert (work.step, len(work.steps_of("learn"))) == (16, 10)


def test_a_checkpoint_follows_the_learning_and_evaluation_of_its_step():
    work = Counting(1)
    loop_over(work, evaluate_every=100, checkpoint_every=100).run()
    assert [event for event, step in work.events if step == 100] == [
        *("act", "learn", "log", "evaluate", "save")
    ]


@pytest.mark.parametrize("never", [{"evaluate_every": 0}, {"evaluation_episodes": 0}])
def test_zero_means_never(never):
    work = Counting(1)
    loop_over(work, checkpoint_every=0, **never).run()
    assert work.steps_of("evaluate") == work.steps_of("save") == []


@given(num_envs=st.integers(1, 9), period=st.integers(1, 40), stop_at=st.integers(0, 239))
def test_a_stopped_loop_takes_up_what_was_left_undone(num_envs, period, stop_at):
    unbroken, stopped = Counting(num_envs), Counting(num_envs, stop_at)
    loop_over(unbroken, period).run()
    first = loop_over(stopped, period)
    first.run()
    stopped.stop_at = None
    second = loop_over(stopped, period)
    second.set_state(first.get_state())
    second.run()
    assert stopped.events == unbroken.events
