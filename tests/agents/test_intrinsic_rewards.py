"""Bonuses, from distillation and from an agent's own `choose_action`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from running import rows, same_weights, tiny, train
from stopping import assert_same_run, brief, resume, train_until

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.document import Document
from coachlite.learning.rnd import RND
from coachlite.learning.updater import Updater
from coachlite.loading.stored import check_changes
from coachlite.networks.dense import described_layers

CHAIN = "coachlite.environments.tasks:Chain"
STATES = np.eye(20, dtype=np.float32)


def distillation(compile="eager", **settings):
    preset = tiny("DQN", CHAIN, exploration__distillation=settings, compute__compile=compile)
    parameters = coachlite.load_preset(preset)
    return RND(parameters.learner, parameters.compute, parameters.schedule.total_steps)


def test_rare_observations_earn_more_until_they_are_familiar():
    novelty, rng = distillation("graph"), np.random.default_rng(0)
    target = novelty.target.flat.numpy()
    for _ in range(30):
        novelty.bonus(STATES[rng.integers(5, size=(64, 1))], 0)
    bonus = novelty.bonus(STATES[:10, None], 0)[:, 0]
    assert bonus[5:].min() > 10 * bonus[:5].max() > 0
    for _ in range(30):
        novelty.bonus(STATES[rng.integers(10, size=(64, 1))], 0)
    assert novelty.bonus(STATES[5:10, None], 0).max() < bonus[5:].min() / 10
    assert_array_equal(novelty.target.flat.numpy(), target)
    assert novelty.updater.traces == 1


def test_the_bonus_is_the_weighted_error_over_the_deviation_of_its_return(monkeypatch):
    novelty = distillation(weight={"from": 4, "to": 0, "steps": 100})
    monkeypatch.setattr(novelty.target, "predict", lambda x: np.tile([1.0, 2], (len(x), 1)))
    monkeypatch.setattr(novelty.predictor, "predict", lambda x: np.tile([2.0, -1], (len(x), 1)))
    returns = 5 * np.cumsum(0.99 ** np.arange(64))  # the error is (1² + 3²) / 2
    assert_allclose(novelty.bonus(STATES[np.zeros((64, 1), int)], step=25), 3 * 5 / returns.std(), rtol=1e-5)


def test_single_steps_earn_nothing_at_first_and_share_one_call_into_tensorflow(monkeypatch):
    novelty, calls = distillation(), []
    monkeypatch.setattr(novelty.updater, "learn", lambda *arguments: calls.append(arguments))
    bonuses = np.ravel([novelty.bonus(STATES[None, [step % 20]], step) for step in range(200)])
    assert not bonuses[:126].any() and bonuses[126:].all()
    assert len(calls) == 3
    assert not described_layers(novelty.predictor.model)[0] and not described_layers(novelty.target.model)[0]


@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_bonuses_are_added_after_scaling_and_never_reported(agent, monkeypatch):
    base = AGENTS.find(agent)[1]

    def choose_action(self, inputs, exploration, choose=base.choose_action):
        action, action_info = choose(self, inputs, exploration)
        return action, action_info | {"action_intrinsic_reward": np.full(len(action), 100.0)}

    learned = []
    monkeypatch.setattr(base, "choose_action", choose_action)
    monkeypatch.setattr(RND, "bonus", lambda self, seen, *rest: np.full(seen.shape[:2], 20, "float32"))
    monkeypatch.setattr(
        Updater, "learn", lambda self, sample, *_: learned.append(sample.columns["reward"]) or {}
    )
    preset = brief(agent, "probes:Constant", env__num_envs=2)
    train(preset | {"env.normalize_reward": False}, "plain")
    assert_array_equal(learned, 101)
    learned.clear()
    # Every step terminates, so every return is one reward, which scaling takes from 8 to 1.
    scaled = {
        "env.kwargs.terminates": True,
        "env.filters.reward_scale": 8,
        "env.normalize_reward": True,
        "exploration.distillation.weight": 1,
    }
    train(preset | scaled, "scaled")
    assert learned
    assert_array_equal(learned, 121)
    assert {float(row["episode_return"]) for row in rows("plain")} == {5}
    assert {float(row["episode_return"]) for row in rows("scaled")} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_distillation_resumes_exactly_and_with_no_weight_changes_nothing(agent):
    preset = brief(agent, "CartPole-v1", env__num_envs=2, schedule__total_steps=192)
    distilled = preset | {"exploration.distillation.weight": 1}
    train(distilled, "whole")
    train_until(110, distilled, "cut")
    resume("cut")
    assert_same_run("whole", "cut")
    bonuses = [
        float(row["value"]) for row in rows("whole", "signals.csv") if row["name"] == "distillation_bonus"
    ]
    assert bonuses[-1] > 0
    train(preset, "without")
    train(preset | {"exploration.distillation.weight": 0}, "weightless")
    assert same_weights("without", "weightless")
    assert not same_weights("without", "whole")


def test_extending_a_run_names_the_weights_schedule(caplog):
    preset = tiny("DQN", exploration__epsilon=0.1, exploration__distillation={"weight": {"from": 1, "to": 0}})
    with caplog.at_level("INFO", "coachlite"):
        stored, given = (coachlite.load_preset(preset | {"schedule.total_steps": n}) for n in (500, 900))
        check_changes(stored.preset, given.preset, Document())
    assert "their start: exploration.distillation.weight." in caplog.text


@pytest.mark.parametrize(
    ("overrides", "warns"),
    [({}, True), ({"network__noisy": True}, False), ({"exploration__distillation": {"weight": 1}}, False)],
)
def test_greedy_with_nothing_that_explores_draws_a_warning(overrides, warns, caplog):
    coachlite.load_preset(tiny("DQN", exploration__type="Greedy", **overrides))
    assert ("explores only during heat-up" in caplog.text) == warns
