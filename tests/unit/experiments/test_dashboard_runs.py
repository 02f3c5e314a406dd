"""What the dashboard's server reads of runs, and when."""

import dataclasses
import fcntl
import json
import math
import threading
import time
from pathlib import Path

from made_runs import make_run

from coachlite.experiments import dashboard as details
from coachlite.experiments.dashboard import Runs, snapshot
from coachlite.experiments.diagnosis.findings import Diagnosis
from coachlite.experiments.results.groups import Run, compared_settings, differing
from coachlite.runs import folder as run_folder


def details_of(runs):
    return {run["name"]: runs.details(run["id"]) for run in runs.now()}


def test_a_run_is_read_again_only_when_it_has_changed():
    for name in "ab":
        make_run(f"runs/{name}", [1])
    runs = Runs(Path("runs"))
    before = details_of(runs)
    with Path("runs/b/metrics.csv").open("a") as log:
        log.write("200,2.0,train,5,100\n")
    after = details_of(runs)
    assert after["a"] is before["a"]
    assert after["b"]["signals"][0]["logged"]["value"] == [1, 5]
    assert runs.details("unknown") is None


def test_diagnosing_waits_to_be_asked_and_is_seldom_repeated_in_training(monkeypatch):
    diagnosed = []
    monkeypatch.setattr(details, "diagnose", lambda path: diagnosed.append(path.name) or Diagnosis([], []))
    monkeypatch.setattr("coachlite.experiments.dashboard._DIAGNOSIS_SECONDS", math.inf)
    make_run("runs/done", [1])
    runs = Runs(Path("runs"))
    with make_run("runs/live", status="running").locked():
        runs.now()
        assert diagnosed == []
        for length in 1, 2:
            make_run("runs/live", [1] * length, status="running")
            details_of(runs)
        assert diagnosed == ["done", "live"]
        monkeypatch.setattr("coachlite.experiments.dashboard._DIAGNOSIS_SECONDS", -1)
        make_run("runs/live", [1] * 3, status="running")
        details_of(runs)
    details_of(runs)  # it has been killed
    assert diagnosed == ["done", "live", "live", "live"]


def test_spoiled_files_and_huge_numbers_cost_no_other_part_and_give_strict_json():
    preset = make_run("runs/diverged", [1e308] * 900, [math.nan]).preset
    preset.write_text("env: {kwargs: {since: 2020-01-01, 1: .inf}}")
    make_run("runs/spoiled", [1]).preset.write_text("env: [")
    runs = Runs(Path("runs"))
    listing, read = json.loads(json.dumps([runs.now(), details_of(runs)], allow_nan=False))
    assert [run["score"] for run in listing] == [None, None]
    assert set(read["diverged"]["signals"][0]["logged"]["value"]) == {1e308}
    assert read["spoiled"]["signals"][0]["logged"]["value"] == [1]
    (problem,) = read["spoiled"]["problems"]
    assert "preset.yaml" in problem
    assert read["spoiled"]["diagnosis"] == {"findings": [], "unchecked": [f"anything: {problem}"]}


def test_the_order_that_gives_the_colours_outlasts_a_restart():
    def arrivals(runs):
        return {run["name"]: run["arrival"] for run in runs.now()}

    with make_run("runs/b").locked():
        runs = Runs(Path("runs"))
        assert arrivals(runs) == {"b": 0}
        time.sleep(0.02)  # a file's time may be this coarse
        make_run("runs/a")
        make_run("runs/b", [1, 2])
    assert arrivals(runs) == arrivals(Runs(Path("runs"))) == {"b": 0, "a": 1}


def test_a_saved_page_holds_no_secret_and_no_absolute_path(tmp_path):
    preset = {
        "env": {"level": "plant:Plant", "kwargs": {"key": "hunter2", "city": "Oslo"}},
        "imports": [str(tmp_path / "plant.py")],
        "visualization": {"disclose": ["env.kwargs.city"]},
    }
    reason = f"hunter2 was refused by https://me:swordfish@example.org ({tmp_path}/plant.py, line 3)"
    make_run("runs/a", [1], status="failed", reason=reason, **preset)
    make_run("runs/b", dataset={"path": str(tmp_path / "log.csv")}).path.joinpath("metrics.csv").write_text(
        "x\n"
    )
    text = json.dumps(snapshot(Runs(Path("runs"))))
    assert not [secret for secret in ("hunter2", "swordfish", str(tmp_path)) if secret in text]
    assert "Oslo" in text and "<withheld> was refused by <withheld> (.../plant.py, line 3)" in text


def test_runs_differ_in_their_start_their_code_and_what_only_one_has():
    def differences(*names):
        return differing([compared_settings(Run.at(Path(name), name)) for name in names])

    make_run("ppo", agent={"type": "PPO", "epochs": 4})
    make_run("older")
    make_run("dqn", agent={"type": "DQN", "n_step": 3}, memory={"capacity": 9})
    tuned = make_run("tuned")
    tuned.write_summary(dataclasses.replace(tuned.read_summary(), init_from="/runs/first"))
    for name in ("edited", "unedited"):
        (code := make_run(name).path / "code").mkdir()
        (code / "plant.py").write_text(f"# {name}")
    assert differences("ppo", "older") == []
    assert differences("ppo", "dqn") == ["agent.type", "agent.epochs", "agent.n_step", "memory.capacity"]
    assert differences("older", "tuned") == ["init_from"]
    assert differences("edited", "unedited") == ["code_checksum"]


def test_a_reader_that_is_slow_to_let_go_of_the_lock_does_not_fail_a_trainer(monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_PATIENCE_SECONDS", 0)
    folder = make_run("run")
    with (folder.path / ".lock").open("a") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        threading.Timer(0.1, fcntl.flock, [reader.fileno(), fcntl.LOCK_UN]).start()
        with folder.locked():
            assert folder.is_training()
