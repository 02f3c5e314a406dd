"""What the dashboard's server reads of runs, and when."""

import fcntl
import json
import math
import threading
from pathlib import Path

from made_runs import make_run

from coachlite.experiments.dashboard import details
from coachlite.experiments.dashboard.runs import Runs
from coachlite.experiments.diagnosis.findings import Diagnosis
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
    monkeypatch.setattr("coachlite.experiments.dashboard.runs._DIAGNOSIS_SECONDS", math.inf)
    make_run("runs/done", [1])
    runs = Runs(Path("runs"))
    with make_run("runs/live", status="running").locked():
        runs.now()
        assert diagnosed == []
        for length in 1, 2:
            make_run("runs/live", [1] * length, status="running")
            details_of(runs)
        assert diagnosed == ["done", "live"]
        monkeypatch.setattr("coachlite.experiments.dashboard.runs._DIAGNOSIS_SECONDS", -1)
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


def test_a_reader_that_is_slow_to_let_go_of_the_lock_does_not_fail_a_trainer(monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_PATIENCE_SECONDS", 0)
    folder = make_run("run")
    with (folder.path / ".lock").open("a") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        threading.Timer(0.1, fcntl.flock, [reader.fileno(), fcntl.LOCK_UN]).start()
        with folder.locked():
            assert folder.is_training()
