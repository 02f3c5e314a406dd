"""Run folders that earlier releases wrote. See stored_runs/README.md."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stopping import resume, stored_summary
from support import TESTS, make_agent, rows, weights

import coachlite
from coachlite.runs.archive import FORMAT

STORED = [f"format-{number}/{name}" for number in range(1, FORMAT + 1) for name in ("dqn", "ppo", "sac")]


def returns_of(policy, level):
    env, returns = gymnasium.make(level), []
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        total, over = 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
    return returns


@pytest.fixture(params=STORED)
def stored(request):
    shutil.copytree(TESTS / "stored_runs" / request.param, "run")
    return TESTS / "stored_runs" / request.param


def test_a_stored_run_acts_as_it_did(stored):
    known, policy = json.loads(stored.with_suffix(".json").read_text()), coachlite.load_policy("run")
    actions = [policy.act(observation) for observation in known["observations"]]
    np.testing.assert_allclose(actions, known["actions"], atol=1e-4)
    assert returns_of(policy, known["level"]) == pytest.approx(known["returns"], rel=0.1)
    best = make_agent(None, run_dir="run", evaluate=True, checkpoint="best").evaluate(1)
    assert (best.episodes, best.step) == (1, stored_summary()["best_evaluation"]["step"])


def test_a_stored_run_resumes(stored):
    before, summary = stored_summary(), resume(compute__compile="graph")
    updates = {"dqn": 48, "ppo": 20, "sac": 48}[stored.name]
    assert (summary.status, summary.steps, summary.updates) == ("finished", 3200, before["updates"] + updates)
    for name in ("metrics.csv", "signals.csv"):
        assert rows("run", name)[: len(rows(stored, name))] == rows(stored, name)
    assert not list(Path("run").glob("*edited*"))
    earlier, now = weights(stored), weights("run")
    kernels = [name for name in earlier if "kernel" in name and "optimizer" not in name]
    was, has_become = (np.concatenate([side[name].ravel() for name in kernels]) for side in (earlier, now))
    assert 0 < np.linalg.norm(has_become - was) < 0.2 * np.linalg.norm(was)
