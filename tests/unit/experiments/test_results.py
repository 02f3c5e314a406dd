"""`compare` and `plot`, on runs whose numbers are known."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from made_runs import AWKWARD_NAMES, make_run, make_seeds
from running import TESTS

from coachlite.errors import PresetError
from coachlite.experiments.results.curves import (
    MAX_POINTS,
    Line,
    Series,
    interquartile_mean,
    read_episodes,
    read_signals,
    smoothed,
    thinned,
)
from coachlite.experiments.results.groups import Run, find_groups
from coachlite.experiments.results.plot import draw


def compared(cli, *arguments):
    return json.loads(cli("compare", *arguments, "--json").out, parse_constant=pytest.fail)


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def drawn(*sources, signals=(), by="step"):
    figure = draw(find_groups(sources), signals, by, smoothing=0)
    return figure, [line.get_xydata().T.tolist() for line in figure.axes[0].lines]


def texts_in(svg):
    return [element.text for element in ElementTree.parse(svg).iterfind(".//{*}text")]


def logged(path="run"):
    run = Run.at(Path(path), path)
    series = read_episodes(run) | read_signals(run)
    return {name: [column.tolist() for column in each[:3]] for name, each in series.items()}


# Which runs are meant


def test_seeds_are_a_group_and_trials_are_not():
    for path in ["ppo/seed-10", "ppo/seed-2", "tune/trial-10", "tune/trial-9", "tune/best/seed-0", "alone"]:
        make_run(f"runs/{path}", [1])
    Path("runs/circle").symlink_to(".")
    groups = find_groups(["runs", "./runs/ppo/", "runs/alone/preset.yaml"])
    assert {group.name: [run.name for run in group.runs] for group in groups} == {
        "alone": ["alone"],
        "ppo": ["ppo/seed-2", "ppo/seed-10"],
        "tune/best": ["tune/best/seed-0"],
        "tune/trial-9": ["tune/trial-9"],
        "tune/trial-10": ["tune/trial-10"],
    }
    assert len(groups) == 5


def test_a_preset_means_its_newest_run_with_the_other_seeds():
    os.utime(make_run("experiments/cartpole_ppo/old", [1]).preset, (0, 0))
    make_seeds("experiments/cartpole_ppo/new", returns=[[1], [2]])
    (group,) = find_groups(["cartpole_ppo"])
    assert (group.name, group.path.name, len(group.runs)) == ("cartpole_ppo", "new", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare nowhere", "no run at nowhere"),
        ("compare cartpole_ppo", "no run at cartpole_ppo"),
        ("compare run --score nan", "finite"),
        ("plot run -o run/metrics.csv", ".png or .svg"),
        ("plot run -o run/metrics.csv/a.png", "Cannot write"),
        ("plot run -o a.png --signal los", "did you mean 'loss'"),
        ("plot empty -o a.png", "logged nothing"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, arguments, message):
    make_run("run", [1], signals={"loss": [1]})
    make_run("empty")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in cli(*arguments.split(), status=2).err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_the_dashboard_names_bad_input(cli, monkeypatch):
    assert "no run under" in cli("dashboard", ".", "-o", "a.html", status=2).err
    make_run("run", [1])
    assert ".html" in cli("dashboard", ".", "-o", "run/metrics.csv", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("dashboard", ".", "--port", taken.getsockname()[1], status=2).err
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert "the dashboard extra" in cli("dashboard", ".", status=2).err


@pytest.mark.slow
def test_a_real_run_is_read_without_tensorflow_or_its_imports():
    run = Path(shutil.copytree(TESTS / "stored_runs/format-1/ppo", "experiments/cartpole_ppo/run"))
    Path("trap.py").write_text("raise SystemExit('imported')")
    preset = run / "preset.yaml"
    preset.write_text(preset.read_text().replace("imports: []", f"imports: [{Path('trap.py').absolute()}]"))
    script = """if True:
        import sys
        from coachlite.cli.main import exit_status
        for line in "compare cartpole_ppo --score 500", "plot cartpole_ppo -o a.png", "dashboard -o a.html":
            sys.argv[1:] = line.split()
            assert exit_status() == 0
        assert not {"tensorflow", "keras"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "interrupted (SIGTERM), saved at step 3,110, last evaluation 500" in done.stdout
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


# Logs

CLEAN = {
    "episode_return": [[100, 200], [1, 2], [1.5, -2250.25]],
    "episode_length": [[100, 200], [1, 2], [100, 100]],
    "test/episode_return": [[100], [1], [10]],
    "test/episode_length": [[100], [1], [7]],
    "loss": [[100, 400], [1, 4], [1e-5, 0.125]],
}


def sample(status="finished"):
    make_run("run", [1.5, -2250.25], [10], {"loss": [1e-5, math.nan, math.inf, 0.125]}, status)
    return Path("run/metrics.csv"), Path("run/signals.csv")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.rstrip(),
        lambda text: text.replace("loss", " loss ", 1).replace("train", "Train"),
        lambda text: "My run\n\n" + text.replace(",", ";").replace(".", ",").replace("2250", "2.250"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text + ",,,\n\n",
        lambda text: "\n".join([text.splitlines()[0], *reversed(text.splitlines()[1:])]),
        lambda text: "\n".join(f"note,{line}" for line in text.splitlines()),
    ],
)
def test_a_log_saved_by_a_spreadsheet_gives_the_same_series(save):
    for path in sample():
        path.write_bytes(save(path.read_text()).encode())
    assert logged() == CLEAN


def test_a_half_written_line_is_left_out_wherever_it_ends():
    metrics, signals = sample("running")
    for path, line in (metrics, b"300,3.0,train,123,100"), (signals, b"500,5.0,loss,1e-05"):
        whole = path.read_bytes()
        for length in range(1, len(line) + 1, 2):
            path.write_bytes(whole + line[:length])
            assert logged() == CLEAN
        path.write_bytes(whole[:7])
        assert logged().keys() < CLEAN.keys()
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("old", "new"),
    [("-2250.25", "#VALUE!"), ("-2250.25", ""), ("train", "trian"), ("200,", "2.5,"), ("phase", "p")],
)
def test_a_spoiled_log_is_an_error_that_names_it(old, new):
    metrics, _ = sample()
    metrics.write_text(metrics.read_text().replace(old, new))
    with pytest.raises(PresetError, match=r"metrics\.csv"):
        logged()


def test_rows_that_were_set_aside_are_mentioned(cli):
    sample()[0].rename("run/metrics-edited-1.csv")
    warnings = cli("compare", "run", "--score=1").err
    assert "metrics-edited-1.csv was set aside" in warnings
    assert "run reached the score but is not counted" in warnings


# Statistics and curves


def test_the_interquartile_mean_ignores_the_outer_quarters_and_repeats():
    scores = np.array([1000.0, 2, 3, 4, 7, -1000, 1, 8])
    value, low, high = interquartile_mean(scores)
    assert value == 4
    assert low < value < high
    assert interquartile_mean(scores[::-1]) == (value, low, high)
    assert interquartile_mean(np.array([5.0, 5.0])) == (5, 5, 5)


@pytest.mark.parametrize("seeds", [2, 3, 5, 20])
def test_the_interval_covers_the_truth_about_as_often_as_it_says(seeds):
    _, low, high = interquartile_mean(np.random.default_rng(0).normal(size=(400, seeds)))
    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.99


def test_thinning_and_smoothing_leave_a_straight_line_straight_to_its_ends():
    steps = np.cumsum(np.random.default_rng(0).integers(1, 100, 10_000))
    series = thinned(Series(steps, steps / 10, 3.0 * steps, np.ones(len(steps))))
    assert len(series.step) == MAX_POINTS
    (line,) = smoothed([Line(series.step, series.value)], 0.2)
    np.testing.assert_allclose(line.y, 3 * line.x)
    (line,) = smoothed([Line(np.arange(5.0), np.array([0, 0, 9, 0, 0.0]))], 0.5)
    assert line.y.tolist() == [0, 3, 3, 3, 0]


# compare


def test_compare_scores_finished_seeds_and_counts_those_that_never_get_there(cli):
    make_seeds(
        "good",
        evaluations=[[0, 60, 10], [60, 0, 20], [0, 0, 90], [40], [0]],
        status=["finished"] * 3 + ["failed", "running"],
        reason=[None] * 3 + ["loss is nan", None],
    )
    make_seeds("poor", evaluations=[[50], [1], [3]], schedule=[{"evaluate_every": 0}] * 3)
    make_run("one", evaluations=[7], reason="stop_at_return")
    good, poor, one = compared(cli, "good", "poor", "one", "--score=50")["groups"]
    assert [good[key] for key in ("seeds", "scored", "iqm")] == [5, 3, 40]
    assert (good["low"], good["high"]) == pytest.approx((40 - 108.28, 40 + 108.28), abs=0.01)  # Student's
    assert [run["steps_to_score"] for run in good["runs"]] == [200, 100, 300, None, None]
    assert (poor["reached"], poor["steps_to_score"], poor["seconds_to_score"]) == (1, None, None)
    assert (one["iqm"], one["low"], one["high"]) == (7, None, None)

    table = cli("compare", "good", "poor", "one", "--score=50").out
    assert ["good", "3 of 5", "40.0", "-68.3 to 148.3", "3 of 5", "300", "3"] in cells(table)
    assert ["one", "1 of 1", "7", "none", "0 of 1", "-", "-"] in cells(table)
    for note in (
        "good/seed-3: failed (loss is nan)",
        "good/seed-4: unfinished",
        "one: one seed gives no interval",
    ):
        assert note in table
    assert "poor: evaluated only at the end" in table
    assert "optimistic" in table


def test_a_run_is_running_only_while_a_trainer_holds_it(cli):
    with make_run("run", evaluations=[1], status="running").locked():
        (group,) = compared(cli, "run")["groups"]
    assert (group["runs"][0]["status"], group["iqm"]) == ("running", None)


def test_a_seed_without_logs_is_still_counted(cli):
    make_seeds("runs", evaluations=[[1], []], status=["finished", "failed"])
    for log in Path("runs/seed-1").glob("*.csv"):
        log.unlink()
    Path("runs/seeds.json").write_text('{"format": 1, "seeds": [0, 1, 2]}')
    (group,) = compared(cli, "runs", "--score=0")["groups"]
    assert [run["status"] for run in group["runs"]] == ["finished", "failed", "unfinished"]
    assert (group["reached"], group["steps_to_score"]) == (1, None)


def test_settings_that_differ_are_shown_in_strict_json(cli):
    agent, expect = {"type": "PPO", "discount": 0.9}, {"min_return": 5}
    make_run("a", evaluations=[math.nan], agent=agent | {"limit": math.inf, "own": 1}, expect=expect)
    make_seeds("bb", agent=[agent | {"limit": {"from": 1}}] * 2, evaluations=[[6], [6]])
    make_seeds("mixed", agent=[agent | {"limit": 1}, agent | {"limit": 2}])
    comparison = compared(cli, "a", "bb", "mixed")
    assert comparison["score"] == 5
    assert [group["settings"] for group in comparison["groups"]] == [
        {"agent.limit": value} for value in ("Infinity", {"from": 1}, [1, 2])
    ]
    table = cli("compare", "a", "bb", "mixed").out
    assert ["agent.limit", "Infinity", "{from: 1}", "[1, 2]"] in cells(table)
    assert "mixed: its seeds differ in agent.limit" in table
    assert "a: finished without an evaluation" in table


# plot


def test_a_groups_curve_ends_with_its_shortest_seed_and_the_others_go_on_alone():
    make_seeds("runs", returns=[[0] * 2, [30] * 4, [60] * 4])
    figure, (curve, *rests) = drawn("runs")
    assert curve == [[100, 200], [30, 30]]
    assert rests == [[[200, 300, 400], [30] * 3], [[200, 300, 400], [60] * 3]]
    band = figure.axes[0].collections[0].get_paths()[0].get_extents().bounds
    assert band == pytest.approx((100, 30 - 74.52, 100, 2 * 74.52), abs=0.01)


def test_any_signal_by_time_and_runs_without_episodes():
    make_run("offline", signals={"loss": [3, 2], "q": [5, 6]})
    make_run("online", [1, 2], [8, 9], status="failed")
    assert drawn("offline")[1] == [[[100, 200], [3, 2]]]
    assert drawn("offline", signals=["q"], by="time")[1] == [[[1, 2], [5, 6]]]
    figure, lines = drawn("offline", "online", signals=["test/episode_return"])
    assert lines == [[[100, 200], [8, 9]]]
    assert not figure.axes[0].collections
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["offline (no data)", "online (1 seed, no interval, failed)"]


@pytest.mark.slow
def test_names_stay_text_in_tables_and_legends(cli):
    for index, name in enumerate([*AWKWARD_NAMES, "a\x1b[2J"]):
        make_run(f"runs/{name}", evaluations=[1], signals={"$y$": [1]}, env={"level": name, "number": index})
    table = cli("compare", "runs").out
    plotted = cli("plot", "runs", "--signal=$y$", "-o", "new/a.SVG")
    for name in [*AWKWARD_NAMES, "a?[2J"]:
        assert [name, "1 of 1", "1", "none"] in cells(table)
        assert [name, name] in [row[:2] for row in cells(table)]
        assert f"{name} (1 seed, no interval)" in texts_in("new/a.SVG")
        assert f"{name}: one seed gives no interval" in plotted.err
    assert "$y$" in texts_in("new/a.SVG")
