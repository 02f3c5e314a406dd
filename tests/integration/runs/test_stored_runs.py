"""Run folders that earlier releases wrote. See stored_runs/README.md."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from running import TESTS, make_agent, rows, weights
from stopping import resume, stored_summary, train_until
from stored_behaviour import behaviour_of, returns_of, some_weights

import coachlite
from coachlite.config.yaml_files import to_yaml
from coachlite.experiments.jobs import Slots
from coachlite.experiments.seeds import train_seeds
from coachlite.migrations import FORMAT
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary

STORED = [f"format-{number}/{name}" for number in range(1, FORMAT + 1) for name in ("dqn", "ppo", "sac")]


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


SHORT = TESTS / "stored_runs/format-1-short"
PRESETS = {
    f"{path.parent.name}/{path.stem}": path for path in sorted(TESTS.glob("stored_runs/*-short/*.yaml"))
}
# Gymnasium's normalising wrappers start afresh in each copy, so that run's returns depend on the copies.
NOT_WRAPPED = pytest.mark.parametrize(
    "short", [name for name in PRESETS if "wrapped" not in name], indirect=True
)


@pytest.fixture(params=PRESETS)
def short(request):
    """The preset, which leaves most keys to the defaults of its release, and what its run did then."""
    preset = PRESETS[request.param]
    shutil.copytree(preset.with_suffix(""), "run")
    return preset, json.loads(preset.with_suffix(".json").read_text())


def test_a_run_of_a_short_preset_evaluates_as_it_did(short):
    for name, returns in behaviour_of("run").items():
        assert returns == pytest.approx(short[1][name], rel=1e-3, abs=0)


@NOT_WRAPPED
def test_a_run_of_a_short_preset_plays_as_it_did_on_the_command_line(short, cli):
    played = json.loads(cli("evaluate", "run", "--episodes", 3, "--json").out)
    assert played["returns"] == pytest.approx(short[1]["returns"], rel=1e-3, abs=0)


def test_a_run_resumes_by_its_short_preset_under_the_rules_that_it_began_with(short):
    preset, known = short
    before, stored = some_weights("run"), yaml.safe_load(Path("run/preset.yaml").read_text())
    summary = train_until(known["later_step"], preset, overrides={"compute.compile": "graph"})
    assert summary.exact_resume == (preset.stem != "wrapped")  # whose wrappers' statistics were never stored
    now = yaml.safe_load(Path("run/preset.yaml").read_text())
    stored["schedule"]["evaluation_step_limit"] = None  # the earlier default gave wrong scores
    for section in ("env", "agent", "network", "exploration", "memory", "schedule"):
        assert stored.get(section, {}).items() <= now.get(section, {}).items()
    error, change = (np.linalg.norm(known["later_weights"] - each) for each in (some_weights("run"), before))
    assert error < 0.02 * change


@NOT_WRAPPED
def test_a_run_of_a_short_preset_serves_as_a_start(short):
    preset, known = short
    overrides = {"seed": 0, "schedule.total_steps": 8, "compute.compile": "eager", "agent.batch_size": 64}
    agent = make_agent(preset, init_from="run", overrides=overrides)
    assert agent.evaluate(3, deterministic=False).returns == pytest.approx(
        known["stochastic_returns"], rel=1e-3, abs=0
    )
    assert agent.improve().status == "finished"


def test_a_preset_that_extends_a_stored_one_keeps_its_rules():
    shutil.copytree(SHORT / "normalized", "run")
    as_new = {"seed": 1, "env.strict": True, "env.indirect_masks": True}
    stored = coachlite.load_preset("run/preset.yaml", overrides=as_new)
    extending = coachlite.load_preset({"extends": "run/preset.yaml", "seed": 1})
    assert extending.normalization == "absolute"
    assert extending.to_preset() == stored.to_preset()


def test_an_older_studys_best_preset_keeps_its_rules():
    shutil.copytree(next((TESTS / "stored_studies").glob("*/study.json")).parent, "study")
    shutil.copy("study/base.yaml", "study/best.yaml")
    assert coachlite.load_preset("study/best.yaml").normalization == "absolute"


def test_seeds_that_join_an_older_run_side_by_side_get_its_rules():
    shutil.copytree(SHORT / "defaults", "seeds/seed-0")
    Path("seeds/seeds.json").write_text('{"format": 1, "seeds": [0], "init_from": null}')
    with mock.patch("coachlite.experiments.seeds.JobPool") as pool:
        jobs = []
        pool().__enter__().events = lambda coming: jobs.extend(coming) or []
        preset = str(SHORT / "defaults.yaml")
        list(train_seeds(preset, {}, [0, 1], Path("seeds"), Slots(jobs=2), resume=True))
    stored = coachlite.load_preset("seeds/seed-0/preset.yaml", overrides={"seed": 1})
    assert jobs[-1].run_dir.name == "seed-1"
    assert (jobs[-1].load().normalization, jobs[-1].load().network) == ("absolute", stored.network)


def test_a_moved_class_is_followed_in_a_stored_run_and_in_the_preset_that_resumes_it():
    old, new = "coachlite.environments.chain:Chain", "coachlite.environments.tasks:Chain"
    preset = {"env": {"level": new}, "agent": {"type": "DQN"}, "seed": 0}
    run = RunFolder(Path("run"))
    run.write_summary(Summary(run.path))
    run.preset.write_text(to_yaml(coachlite.load_preset(preset).to_preset()).replace(new, old))
    preset["env"]["level"] = old
    for source in (None, preset):
        assert coachlite.load_preset(source, run_dir="run", resume=True).env.level == new
    with pytest.raises(coachlite.PresetError, match="No module named"):
        coachlite.load_preset(preset)
