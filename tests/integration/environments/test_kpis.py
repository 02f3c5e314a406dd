"""`env.kpis`, from each step's `info` to evaluations, logs and resumed runs."""

import math

import numpy as np
import pytest
from judged import RULES, Scripted
from marks import slow
from running import rows, train
from stopping import assert_same_run, brief, resume, stored_summary, train_until
from vectors import MODES

import coachlite

LONG = {"total": 25, "usual": 5, "least": 1, "most": 9, "final": 8}  # of 3, 9, 1, 4, 8
SHORT = {"total": 8, "usual": 4, "least": 2, "most": 6, "final": 6}  # of 2, 6


def logged(name, run_dir="run"):
    return [float(row["value"]) for row in rows(run_dir, "signals.csv") if row["name"] == name]


@pytest.mark.parametrize("env", [{}, {"frame_skip": 2}, {"frame_skip": 3, "filters": {"frame_stack": 2}}])
def test_every_frame_of_an_episode_counts_once(env):
    evaluation = Scripted("Meter", kpis=RULES, **env).evaluate(2)
    assert evaluation.kpis == LONG
    assert str(evaluation).endswith("; total 25.00, usual 5.000, least 1.000, most 9.000, final 8.000")


def test_a_wrapper_may_add_a_kpi_or_change_one():
    kpis = {"total": "sum", "added": "sum", "most": "max"}
    player = Scripted("Meter", kpis=kpis, frame_skip=2, wrappers=["judged:InTens"])
    assert player.evaluate(1).kpis == {"total": 90 + 40 + 80, "added": 3, "most": 9}


def test_a_step_may_have_no_value_and_a_value_may_be_any_kind_of_number():
    readings = ["absent", 2, None, 6, "absent"]
    assert Scripted("Meter", kpis=RULES, kwargs={"readings": readings}).evaluate(1).kpis == SHORT
    player = Scripted("Meter", kpis={"total": "sum"})
    player.env.env.readings = [True, np.float32(0.5), np.array([2]), math.nan]
    assert player.evaluate(1).kpis == {"total": 3.5}


def test_a_kpi_that_never_comes_is_named_and_has_no_mean(caplog):
    evaluation = Scripted("Meter", kpis={"totl": "sum", "most": "max"}).evaluate(2)
    assert evaluation.kpis == {"totl": None, "most": 9}
    assert "env.kpis has totl, which no step" in caplog.text


@pytest.mark.parametrize("reading", ["high", [1, 2], math.inf, {"a": 1}])
def test_a_kpi_that_is_no_number_is_an_error_that_names_it(reading):
    player = Scripted("Meter", kpis={"most": "max"})
    player.env.env.readings = [1, reading]
    with pytest.raises(coachlite.RunError, match=r"info\['most'\] is .*env.kpis needs one finite number"):
        player.evaluate(1)


def test_an_episode_that_is_cut_off_has_its_kpis_so_far():
    player = Scripted("Meter", kpis=RULES, kwargs={"ends": False})
    schedule = player.tuning_parameters.schedule.model_copy(update={"evaluation_step_limit": 5})
    player.tuning_parameters = player.tuning_parameters.replace(schedule=schedule)
    assert player.evaluate(2).kpis == LONG


@pytest.mark.parametrize("mode", MODES)
def test_each_copy_of_a_batched_environment_has_its_own(mode):
    episodes = []
    player = Scripted("SavedMeters", kpis=RULES, batched=True, kwargs={"mode": mode})
    player.evaluate(4, on_episode=episodes.append)
    assert [episode.kpis for episode in episodes] == [LONG, SHORT, LONG, SHORT]


def test_an_unknown_way_to_combine_is_refused():
    with pytest.raises(coachlite.PresetError, match=r"env.kpis.energy: expected 'sum', 'mean'"):
        coachlite.load_preset(brief(env__kpis={"energy": "total"}))


@pytest.mark.parametrize("level", ["SavedMeter", slow("Meter"), slow("SavedMeters")])
def test_kpis_reach_the_logs_and_the_summary_and_resume_inside_an_episode(level):
    preset = brief(level=f"judged:{level}", env__kpis=RULES, imports=["judged"])
    train(preset, "whole")
    train_until(33, preset)
    resume()
    assert_same_run("whole", "run")
    assert logged("kpi/total") == [25] * 19
    assert logged("test/kpi/usual") == [5]
    assert stored_summary()["last_evaluation"]["kpis"] == LONG


@pytest.mark.slow
@pytest.mark.parametrize("level", ["SavedMeter", "SavedMeters"])
def test_kpis_may_change_on_resuming_and_skip_an_episode_whose_start_they_missed(level):
    train_until(33, brief(level=f"judged:{level}", env__kpis={"most": "max"}, imports=["judged"]))
    summary = resume(env__kpis__total="sum")
    assert summary.exact_resume
    assert (logged("kpi/most"), logged("kpi/total")) == ([9] * 19, [25] * 12)


@pytest.mark.parametrize("batched", [False, slow(True)])
def test_an_episode_without_the_event_is_logged_with_a_sum_of_0(batched):
    kpis, level = {"total": "sum", "most": "max"}, "judged:meters" if batched else "judged:Meter"
    env = {"env__kpis": kpis, "env__kwargs": {"readings": ["absent"] * 6}, "env__batched": batched}
    summary = train(brief(level=level, imports=["judged"], env__num_envs=1, **env))
    assert (logged("kpi/total"), logged("test/kpi/total"), logged("kpi/most")) == ([0] * 16, [0], [])
    assert summary.last_evaluation.kpis == {"total": None, "most": None}  # they may be misspelt
