"""KPIs in `compare`, and as the objective of `tune`."""

import json
import re

import pytest
from fake_jobs import jobs_by, save, scripted
from made_runs import make_run, set_kpis
from stopping import brief

from coachlite.runs.results import Evaluation

SEARCH = {"agent.learning_rate": {"low": 1e-5, "high": 1e-1, "log": True}}


def test_compare_sums_up_the_kpis_of_finished_seeds(cli):
    for seed, energy in enumerate([10, 20, 30, 400, None]):
        set_kpis(make_run(f"new/seed-{seed}", evaluations=[1]), {"energy": energy})
    set_kpis(make_run("new/seed-5", evaluations=[1], status="failed"), {"energy": 9999})
    make_run("old", evaluations=[1])
    new, old = json.loads(cli("compare", "new", "old", "--json").out)["groups"]
    assert new["kpis"]["energy"]["low"] < new["kpis"]["energy"]["iqm"] == 25 and old["kpis"] == {}
    assert re.search(r"energy +new +25.0 +\S+ to ", cli("compare", "new", "old").out)


def test_compare_counts_a_seed_without_the_event_as_0_if_any_run_has_met_it(cli):
    env = {"kpis": {"alarms": "sum", "peak": "max", "misspelt": "sum"}}
    for name, value in {"a/seed-0": 6, "a/seed-1": None, "b": None}.items():
        set_kpis(make_run(name, evaluations=[1], env=env), {"alarms": value, "peak": value, "misspelt": None})
    groups = json.loads(cli("compare", "a", "b", "--json").out)["groups"]
    assert [{name: each["iqm"] for name, each in group["kpis"].items()} for group in groups] == [
        {"alarms": 3, "peak": 6},
        {"alarms": 0},
    ]


def thirsty(job):
    """The return is the learning rate, and the energy a thousand times that."""
    for event in scripted(lambda run: [run.agent.learning_rate] * 4)(job):
        if isinstance(event, Evaluation):
            event.kpis["energy"] = 1000 * event.mean_return
        yield event


@pytest.mark.slow
@pytest.mark.parametrize(("option", "best_of"), [("--minimize", min), ("--maximize", max)])
def test_tune_ranks_and_prunes_by_a_kpi_and_keeps_to_it(cli, option, best_of):
    preset = save(brief(search=SEARCH, env__kpis={"energy": "sum"}, schedule__evaluate_every=24))
    with jobs_by(thirsty):
        cli("tune", preset, "--trials", 1, "--confirm", 1, option, "energy", "--run-dir", "study")
        result = json.loads(cli("tune", "--resume", "--trials", 9, "--run-dir", "study", "--json").out)
        assert "Confirmed energy: " in cli("tune", "--resume", "--run-dir", "study").out
    rates = [trial["values"]["agent.learning_rate"] for trial in result["trials"]]
    assert "pruned" in [trial["status"] for trial in result["trials"]]
    assert (result["objective"], result["direction"]) == ("energy", option[2:])
    assert result["search_return"] == result["confirmed_return"] == best_of(rates)
    assert result["search_score"] == result["confirmed_score"] == 1000 * best_of(rates)
    other = "--maximize" if option == "--minimize" else "--minimize"
    assert "cannot change" in cli("tune", "--resume", other, "energy", "--run-dir", "study", status=2).err


@pytest.mark.slow
def test_tune_scores_a_trial_without_the_event_as_0_and_prints_small_kpis_whole(cli):
    def leaky(job):
        for event in scripted(lambda run: [1])(job):
            if isinstance(event, Evaluation):
                event.kpis["kWh"] = 0.00123 if "trial-0" in job.run_dir.parts else None
            yield event

    preset = save(brief(search=SEARCH, env__kpis={"kWh": "sum"}, schedule__evaluate_every=96))
    with jobs_by(leaky):
        options = "tune", preset, "--trials", 2, "--confirm", 1
        least = json.loads(cli(*options, "--minimize", "kWh", "--run-dir", "least", "--json").out)
        most = cli(*options, "--maximize", "kWh", "--run-dir", "most").out
    assert (least["best_trial"], least["search_score"], least["confirmed_score"]) == (1, 0, 0)
    assert "kWh in the search: 0.001230" in most and "Confirmed kWh: 0.001230" in most


@pytest.mark.slow
def test_tune_says_so_if_the_kpi_never_comes(cli):
    preset = save(brief(search=SEARCH, env__kpis={"enrgy": "sum"}, schedule__evaluate_every=96))
    with jobs_by(scripted(lambda run: [1])):
        told = cli("tune", preset, "--trials", 2, "--confirm", 1, "--minimize", "enrgy", "--run-dir", "study")
    assert "Every trial's enrgy is 0" in told.err


def test_tune_refuses_a_kpi_that_the_preset_lacks(cli):
    preset = save(brief(env__kpis={"energy": "sum"}))
    refusal = cli("tune", preset, "--trials", 1, "--minimize", "enrgy", "--run-dir", "study", status=2)
    assert "env.kpis has no 'enrgy'; did you mean 'energy'?" in refusal.err
