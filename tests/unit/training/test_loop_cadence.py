"""When the loop learns, logs, evaluates and saves, seen through fakes that only count."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import train
from stopping import brief

from coachlite.config.sections import ScheduleSettings
from coachlite.environments.wrapper import RunPhase
from coachlite.training.reporter import Every
from coachlite.training.trainer import Trainer


class CountingLearner:
    """It updates once for each `batch` transitions, or else in every period. Its policy is that count."""

    def __init__(self, note, batch):
        self.note, self.batch = note, batch
        self.updates = self.transitions = 0

    def add(self, rows):
        self.transitions += rows

    def learn(self, start, end):
        is_due = self.transitions >= (self.updates + 1) * self.batch
        if is_due:
            self.updates += 1
            self.note()
        return is_due

    def policy(self, phase):
        return self.updates

    def update_signals(self):
        return {"updates": self.updates}

    def data_signals(self):
        return {}

    def get_state(self):
        return {"updates": self.updates}


class Counting:
    """The real trainer, for which this is the actor, the evaluations and the reporter.

    `teams` has the `batch` of each team's learner. Each step gives every team a transition for each copy.
    """

    lacking = None

    def __init__(
        self, num_envs, period=4, stop_at=None, total_steps=240, every=(100, 50, 70), teams=None, heatup=0
    ):
        self.num_envs, self.stop_at = num_envs, stop_at
        self.events, self.handed_over, self.logged, self.saved = [], [], [], []
        self.agent, self.cadence = SimpleNamespace(step=0), Every(every[1])
        self.collector = SimpleNamespace(steps=0, environments=None)
        self.recorder = SimpleNamespace(signals=self.log)
        self.callbacks = SimpleNamespace(deliver=lambda: None)
        self.learners = {
            team: CountingLearner(lambda team=team: self.note(f"{team} learn" if teams else "learn"), batch)
            for team, batch in (teams or {"agent": 0}).items()
        }
        schedule = ScheduleSettings(total_steps=total_steps, log_every=every[0], checkpoint_every=every[2])
        request = SimpleNamespace(signal_number=None, deadline=math.inf)
        self.train = Trainer(
            self.learners, self, self, self, request, schedule, None, period=period, heatup_steps=heatup
        ).train

    def note(self, event):
        self.events.append((event, self.agent.step))

    def steps_of(self, kind):
        return [step for event, step in self.events if event == kind]

    def use(self, policies, phase):
        self.handed_over.append((self.agent.step, phase, policies))

    def step(self):
        self.collector.steps += self.num_envs
        self.events.append(("act", self.collector.steps))
        return [(team, self.num_envs) for team in self.learners], None

    def signals(self):
        return {}

    def get_state(self):
        return {}

    def if_affordable(self):
        self.note("evaluate")
        self.cadence.done_at(self.agent.step)

    def log(self, step, signals):
        self.note("log")
        self.logged.append(signals)

    def save(self, training, *, updates, lacking):
        self.note("save")
        self.saved.append((training["learners"], updates))

    def refresh(self, now):
        pass

    def stop_reason(self):
        return "asked" if self.stop_at is not None and self.agent.step >= self.stop_at else None


def test_the_loop_imports_no_tensorflow():
    check = "import sys, coachlite.training.trainer; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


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


def test_the_actor_gets_a_policy_after_learning_and_at_the_end_of_heat_up():
    loop = Counting(1, total_steps=12, heatup=6)
    loop.train()
    assert loop.handed_over == [
        (0, RunPhase.HEATUP, {"agent": 0}),
        (4, RunPhase.HEATUP, {"agent": 1}),
        (6, RunPhase.TRAIN, {"agent": 1}),
        (8, RunPhase.TRAIN, {"agent": 2}),
    ]


def test_two_teams_learn_at_their_own_pace_and_share_logs_and_checkpoints():
    loop = Counting(2, period=2, total_steps=24, every=(12, 0, 12), teams={"cats": 6, "mice": 8})
    loop.train()
    assert (loop.steps_of("cats learn"), loop.steps_of("mice learn")) == ([6, 12, 18, 24], [8, 16, 24])
    handed_over = [(step, policies["cats"], policies["mice"]) for step, _, policies in loop.handed_over]
    assert handed_over == [(0, 0, 0), (6, 1, 0), (8, 1, 1), (12, 2, 1), (16, 2, 2), (18, 3, 2)]
    assert loop.logged == [{"cats/updates": 2, "mice/updates": 1}]
    assert loop.saved == [({"cats": {"updates": 2}, "mice": {"updates": 1}}, 3)]


def test_a_single_teams_signals_have_no_prefix():
    loop = Counting(1, total_steps=120)
    loop.train()
    assert loop.logged == [{"updates": 25}]


@given(
    num_envs=st.integers(1, 9),
    period=st.integers(1, 40),
    stop_at=st.integers(0, 239),
    teams=st.sampled_from([None, {"cats": 6, "mice": 50}]),
)
def test_a_stopped_loop_takes_up_what_was_left_undone(num_envs, period, stop_at, teams):
    unbroken = Counting(num_envs, period, teams=teams)
    stopped = Counting(num_envs, period, stop_at=stop_at, teams=teams)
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
