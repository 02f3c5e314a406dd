"""The verdict that a run ends with."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from fake_jobs import save
from running import rows, same_weights, tiny, train

from coachlite.evaluation import verdict
from coachlite.policy.network import NetworkPolicy

pytestmark = pytest.mark.slow


class Shop(gymnasium.Env):
    """Orders may be 0 to 3,100, where the demand is about 30."""

    observation_space = gymnasium.spaces.Box(0, 60, (1,))
    action_space = gymnasium.spaces.Box(0, 3100, (1,))
    steps = 0
    after_step = staticmethod(lambda order: None)

    def __init__(self, fixed=False):
        self.fixed = fixed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self.fixed else seed)
        self.demands = self.np_random.uniform(20, 40, (11, 1)).astype(np.float32)
        return self.demands[0], {}

    def step(self, action):
        cost, self.demands = abs(action[0] - self.demands[0, 0]), self.demands[1:]
        Shop.steps += 1
        Shop.after_step(action[0])
        return self.demands[0], -float(cost), False, len(self.demands) == 1, {}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves only where a test moves it."""
    clock = SimpleNamespace(now=1e12, monotonic=lambda: clock.now)
    monkeypatch.setattr(verdict, "time", clock)
    monkeypatch.setattr(Shop, "steps", 0)
    return clock


def shop(**overrides):
    usual = {"schedule__total_steps": 64, "schedule__verdict": True, "compute__compile": "graph"}
    return tiny("PPO", f"{__name__}:Shop", **usual | overrides)


def once_finished(monkeypatch, action):
    """Calls `action` with the order, at each step of the verdict."""

    def after_step(order):
        if (file := Path("run/summary.json")).exists() and '"finished"' in file.read_text():
            action(order)

    monkeypatch.setattr(Shop, "after_step", after_step)


def test_train_says_that_the_policy_is_worse_than_a_constant_and_changes_no_training(cli):
    told = cli("train", save(shop()), "--run-dir", "run").out
    stored = json.loads(Path("run/summary.json").read_text())["verdict"]
    assert (stored["against"], stored["outcome"]) == ("constant", "worse")
    assert stored["low"] < stored["difference"] < stored["high"] < -10_000
    assert stored["action"] == pytest.approx([30], abs=6)
    assert "\nVerdict: worse than the constant action [" in told

    diagnosis = cli("diagnose", "run").out
    assert diagnosis.startswith("too_short: Too short to judge.")
    assert "worse than a constant action" in diagnosis

    resumed = json.loads(cli("train", "--run-dir", "run", "--resume", "--json").out)
    assert resumed["verdict"] == stored
    assert train(shop(schedule__verdict=False), "without").verdict is None
    assert same_weights("run", "without") and rows("run") == rows("without")
    assert vars(train(shop(), "again").verdict) == stored


def test_one_episode_repeated_gives_no_interval_and_advice_to_hold_data_out(cli):
    preset = shop(env__kwargs={"fixed": True}, schedule__evaluation_episodes=4)
    assert "hold some out" in cli("train", save(preset), "--run-dir", "run").out
    stored = json.loads(Path("run/summary.json").read_text())["verdict"]
    assert (stored["low"], stored["high"], stored["distinct_episodes"]) == (None, None, 1)
    assert "in_sample: The policy was judged on what it trained on" in cli("diagnose", "run").out


def test_actions_under_which_the_environment_fails_are_passed_over(monkeypatch):
    def refuse_extremes(order):
        if order < 5 or order > 2800:
            raise ValueError("no such order")

    once_finished(monkeypatch, refuse_extremes)
    summary = train(shop(env__max_restarts=5))
    assert (summary.status, summary.restarts, summary.exact_resume) == ("finished", 0, True)
    assert summary.verdict.action == pytest.approx([30], abs=6)
    assert summary.verdict.note == "The environment failed under random play."


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        (lambda clock: signal.raise_signal(signal.SIGINT), "it was interrupted"),
        (lambda clock: 1 / 0, "playing the policy failed. ZeroDivisionError"),
        (lambda clock: setattr(clock, "now", clock.now + 1e3), "would take more than a small share"),
    ],
)
def test_a_verdict_that_is_given_up_leaves_a_finished_run(cli, monkeypatch, clock, trouble, why):
    once_finished(monkeypatch, lambda order: trouble(clock))
    told = cli("train", save(shop()), "--run-dir", "run").out
    stored = json.loads(Path("run/summary.json").read_text())
    assert (stored["status"], stored["steps"], stored["verdict"]) == ("finished", 64, None)
    assert why in stored["why_no_verdict"] and f"No verdict: {stored['why_no_verdict']}" in told
    assert Shop.steps < 150


def test_under_seconds_the_verdict_shrinks_to_the_time_that_is_left(monkeypatch, clock):
    monkeypatch.setattr("coachlite.training.budget.Budget.seconds_left", lambda budget: 4.0)
    once_finished(monkeypatch, lambda order: setattr(clock, "now", clock.now + 0.01))
    began, summary = clock.now, train(shop(schedule__budget_seconds=3600))
    assert (summary.verdict.outcome, summary.verdict.episodes) == ("worse", 4)  # 8 would take 5.6 s
    assert clock.now - began < 4


class Heating(Shop):
    """Only the first 400 of 2,000 steps need any power."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demands = np.float32(
            self.np_random.uniform(20, 40, (2001, 1)) * (np.arange(2001) < 400)[:, None]
        )
        return self.demands[0], {}


def test_long_episodes_of_cheap_steps_get_a_verdict_against_doing_nothing(monkeypatch, clock):
    monkeypatch.setattr(Shop, "after_step", lambda order: setattr(clock, "now", clock.now + 4e-4))
    found = train(shop(env__level=f"{__name__}:Heating", schedule__evaluation_episodes=1)).verdict
    assert (found.outcome, found.episodes, found.action) == ("worse", 2, [0])
    assert found.mean_returns["constant"] == pytest.approx(-400 * 30, rel=0.03)
    assert "first 100 steps" in found.note


def test_a_policy_that_is_a_constant_is_no_better_than_that_constant(monkeypatch):
    orders = np.float32([[0.3, -0.6, 0.1, 0.8, -0.2, 0.5]])
    monkeypatch.setattr(Shop, "action_space", gymnasium.spaces.Box(-1, 1, (6,)))
    step = Shop.step

    def step_with_six_orders(env, action):
        observation, _, *rest = step(env, action)
        return observation, -float(np.abs(action - orders).sum()), *rest

    monkeypatch.setattr(Shop, "step", step_with_six_orders)
    once_finished(
        monkeypatch, lambda _: monkeypatch.setattr(NetworkPolicy, "choose", lambda *_: (orders, {}))
    )
    found = train(shop()).verdict
    assert (found.outcome, found.difference) == ("undecided", 0)


def test_hardware_is_spared_random_and_extreme_actions(monkeypatch):
    once_finished(monkeypatch, lambda order: pytest.fail("a step after the run"))
    summary = train(shop(env__resume="restart"))
    assert summary.verdict is None and "hardware" in summary.why_no_verdict


@pytest.mark.parametrize("level", ["vectors:Shelf", "vectors:shelves"])
def test_baselines_heed_masks_also_in_a_batched_environment(level):
    batched = {"env__batched": True, "env__num_envs": 2, "env__kwargs": {"mode": "SameStep"}}
    overrides = batched if level.endswith("shelves") else {}
    summary = train(tiny("PPO", level, schedule__verdict=True, compute__compile="graph", **overrides))
    assert summary.verdict.mean_returns == {"policy": 3, "constant": 3, "random": 3}
    assert summary.verdict.outcome == "undecided"
