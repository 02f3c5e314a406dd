"""The `search` section and `tune`. Most trials here are scripted, so that their right order is known."""

import json
import math
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from fake_jobs import cloning, jobs_by, save, scripted, trained
from marks import slow
from running import TESTS, train
from stopping import assert_same_run, brief, stored_summary

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.search import settings_by_key
from coachlite.config.sections import Command
from coachlite.config.yaml_files import document_from
from coachlite.experiments.study import search_space
from coachlite.loading.describe import load_starter
from coachlite.loading.resolve import resolve

RATES = {"agent.learning_rate": {"low": 1e-5, "high": 1e-1, "log": True}}
# Best at a rate of 1e-3, and each further seed is worth 100.
hill = scripted(lambda run: [100 * run.seed - abs(math.log10(run.agent.learning_rate) + 3)] * 4)


def searching(search, **changes):
    return save(brief(search=search, agent__learning_rate=3e-4, schedule__evaluate_every=24, **changes))


def tune(cli, *arguments, folder="study", status=0):
    return json.loads(cli("tune", *arguments, "--run-dir", folder, "--json", status=status).out)


def space_of(parameters):
    return search_space(parameters.search, settings_by_key(parameters))


def load_search(text, **overrides):
    Path("p.yaml").write_text(f"env: {{level: CartPole-v1}}\nagent: {{type: PPO}}\nsearch:\n  {text}\n")
    return coachlite.load_preset("p.yaml", overrides=overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agent.learnig_rate: {low: 1, high: 2}", "did you mean 'agent.learning_rate'"),
        ("discount: {low: 0, high: 1}", "did you mean 'agent.discount'"),
        ("seed: {choices: [1, 2]}", "no such key"),
        ("agent.discount: {low: 0.9, hihg: 1}", "did you mean 'high'"),
        ("agent.discount: {low: 0.9}", "give both low and high"),
        ("agent.discount: {low: 1, high: 0.9}", "must be below high"),
        ("agent.discount: {low: 0, high: 1, log: true}", "low must be above 0"),
        ("agent.discount: {low: 0, high: 1, choices: [1]}", "not both"),
        ("agent.discount: {low: -1e308, high: 1e308}", "too far apart"),
        ("agent.discount: {choices: []}", "choices is empty"),
        ("agent.discount: [0.9, 0.99]", r"expected \{low"),
        ("agent.discount: {low: 0,9, high: 1}", "holds a comma"),
        ("agent.epochs: {low: 1.2, high: 1.8}", "takes whole numbers"),
        ("network.hidden: {low: 16, high: 64}", "takes no number"),
        ("network.layer_norm: {choices: [yes, no]}", "ambiguous"),
        ("agent: {epohcs: {low: 1, high: 2}}", "did you mean 'agent.epochs'"),
        ("{env.kwargs: {choices: [{}]}, env.kwargs.a: {choices: [1]}}", "searched as a whole"),
    ],
)
def test_a_fault_in_the_search_names_its_line(text, message):
    with pytest.raises(coachlite.PresetError, match=f"p.yaml, line 4: search.*{message}"):
        load_search(text)


def test_a_dimension_may_be_nested_or_set():
    nested = load_search("agent: {discount: {low: 0.5, high: 1}}", **{"search.agent.discount.low": 0.9})
    assert nested.search == load_search("agent.discount: {low: 0.9, high: 1}").search


@pytest.mark.parametrize(
    ("text", "is_whole"),
    [
        ("agent.epochs: {low: 1e0, high: 1e1}", True),
        ("env.max_episode_steps: {low: 10, high: 20}", True),  # though it is null in the preset
        ("agent.discount: {low: 0, high: 1}", False),
        ("agent.learning_rate: {low: 1, high: 2}", False),
        ("env.kwargs.size: {low: 1, high: 5}", True),
        ("env.kwargs.mass: {low: 1.0, high: 5}", False),
    ],
)
def test_whole_number_keys_get_whole_numbers(text, is_whole):
    (dimension,) = space_of(load_search(text))[0].values()
    assert dimension["whole"] is is_whole


@pytest.mark.parametrize("agent", list(AGENTS.built_in))
def test_every_agent_has_a_default_space_around_its_own_values(agent):
    parameters = load_starter(agent, None)
    space, own_values = space_of(parameters)
    assert own_values.keys() == space.keys() and any("learning_rate" in key for key in space)
    for end, place in (("low", 0), ("high", -1)):
        values = {key: each[end] if end in each else each["choices"][place] for key, each in space.items()}
        document = document_from(parameters.to_preset() | values, "trial")
        resolve(document, Command(), probes=False)


def test_the_best_trial_is_confirmed_on_other_seeds_and_poor_ones_are_pruned(cli):
    with jobs_by(hill):
        result = tune(cli, searching(RATES), "--trials", 14, "--jobs", 2)
        report = cli("tune", "--resume", "--run-dir", "study").out
    trials = result["trials"]
    assert len(trials) == 14 and trials[0]["values"] == {"agent.learning_rate": 3e-4}  # the preset's own
    distance = [abs(math.log10(trial["values"]["agent.learning_rate"]) + 3) for trial in trials]
    assert result["best_trial"] == distance.index(min(distance))
    assert {trial["status"] for trial in trials[:5]} == {"finished"}
    pruned = [trial["number"] for trial in trials if trial["status"] == "pruned"]
    assert pruned and all(distance[number] > sorted(distance)[2] for number in pruned)
    table = cli("compare", "study/trials").out
    assert (
        re.findall(r"trial-(\d+): pruned", table) == list(map(str, pruned))
        and table.count("no interval") == 1
    )
    assert result["search_return"] == pytest.approx(-min(distance))
    assert result["confirmation_seeds"] == [1, 2, 3]
    assert result["confirmed_return"] == pytest.approx(200 - min(distance))
    assert "optimistic" in report and f"Confirmed return: {result['confirmed_return']:.1f}" in report


@pytest.mark.slow
def test_real_trials_that_diverge_or_are_invalid_fail_and_best_yaml_works_from_anywhere(cli, monkeypatch):
    Path("project").mkdir()
    Path("project/own_task.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Task")
    search = {
        "agent.learning_rate": {"choices": [3e-4, 1e30, -1]},
        "network.hidden": {"choices": [[16], [32]]},
    }
    preset = brief("DQN", "own_task:Task", imports=[], search=search, env__max_episode_steps=20)
    with jobs_by(trained):
        result = tune(cli, save(preset, "project/p.yaml"), "--trials", 6, "--confirm", 1, folder="a?b %20")
    outcomes = {trial["values"]["agent.learning_rate"]: trial for trial in result["trials"]}
    assert [outcomes[rate]["status"] for rate in (3e-4, 1e30, -1)] == ["finished", "failed", "failed"]
    notes = cli("compare", result["run_dir"]).out
    assert f"trial-{outcomes[1e30]['number']}: failed" in notes
    assert "agent.learning_rate" in outcomes[-1]["error"] and "--set" not in outcomes[-1]["error"]

    shutil.rmtree("project")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    study = Path(result["run_dir"]).rename("moved")
    again = train(study / "best.yaml", overrides={"seed": 1})
    assert_same_run(again.run_dir, study / f"confirmation/trial-{result['best_trial']}/seed-1")
    assert again.last_evaluation.mean_return == result["confirmed_return"]


# From trial 10, draws depend on the earlier results.
@pytest.mark.slow
@pytest.mark.parametrize(("how", "number"), [("signal", 10), ("crash", 1)])
def test_a_stopped_study_resumes_to_the_same_trials(cli, how, number):
    def stopping(job):
        for event in hill(job):
            yield event
            if job.name == f"trial-{number}":
                signal.raise_signal(signal.SIGTERM) if how == "signal" else 1 / 0

    with jobs_by(stopping):
        arguments = "tune", searching(RATES), "--trials", number + 2, "--run-dir", "stopped"
        if how == "signal":
            assert shlex.split(cli(*arguments, status=143).err)[-4:-1] == ["tune", "--resume", "--run-dir"]
        else:
            with pytest.raises(ZeroDivisionError):
                cli(*arguments)
    with jobs_by(hill) as started:
        resumed = tune(cli, "--resume", folder="stopped")
        assert [job.name for job in started[:3]] == [f"trial-{number}", f"trial-{number + 1}", "seed-1"]
        assert resumed["trials"] == tune(cli, "preset.yaml", "--trials", number + 2)["trials"]


@pytest.mark.slow
def test_a_finished_study_trains_no_further_when_it_is_resumed(cli):
    with jobs_by(trained) as started:
        first = tune(cli, searching(RATES, schedule__max_seconds=1e-9), "--trials", 1, "--confirm", 1)
        assert stored_summary("study/confirmation/trial-0/seed-1")["stop_reason"] == "max_seconds"
        assert tune(cli, "--resume") == first
        tune(cli, "--resume", "--confirm", 2)
    assert [job.name for job in started] == ["trial-0", "seed-1", "seed-2"]


@pytest.mark.slow
def test_a_setting_that_may_change_holds_for_all_later_trials(cli):
    with jobs_by(hill) as started:
        tune(cli, searching(RATES), "--trials", 1, "--confirm", 1)
        tune(cli, "--resume", "--trials", 2, "--set", "compute.device=cpu")
        tune(cli, "--resume", "--trials", 3)
    devices = [job.preset["compute"]["device"] for job in started if job.name.startswith("trial")]
    assert devices == ["auto", "cpu", "cpu"]


def test_a_trial_is_pruned_by_its_own_length(cli, monkeypatch):
    monkeypatch.setattr("coachlite.experiments.tune.TRIALS_BEFORE_PRUNING", 1)
    scores = iter([1.0, 0.0, 1.0])
    with jobs_by(scripted(lambda run: [next(scores)] * 10)):
        preset = searching({"schedule.total_steps": {"choices": [240]}})
        said = cli("tune", preset, "--trials", 2, "--confirm", 1, "--run-dir", "study").err
    assert "trial-1 was pruned at step 72," in said  # 30% of 240, and not of the preset's 96


def test_an_agent_that_learns_from_a_dataset_is_tuned_only_with_an_env(cli):
    assert "there is no env" in cli("tune", cloning(), "--trials", 1, "--run-dir", "study", status=2).err
    with jobs_by(trained):
        result = tune(cli, cloning("project", env={"level": "CartPole-v1"}), "--trials", 2, "--confirm", 1)
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 2
    assert coachlite.load_preset("study/best.yaml").dataset.path == str(Path("project/log.csv").resolve())


def test_a_study_with_no_finished_trial_fails(cli):
    preset = searching({"agent.discount": {"low": 2, "high": 3}})
    with jobs_by(trained):
        said = cli("tune", preset, "--trials", 2, "--run-dir", "study", status=1).err
    assert "None of the 2 trials finished" in said and not Path("study/best.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune preset.yaml --trials 1 --run-dir study", "already holds a study"),
        slow("train preset.yaml --run-dir study --resume", "already holds a study"),
        (
            "tune preset.yaml --run-dir study --resume --set agent.discount=0.5",
            "agent.discount: the study has",
        ),
        slow("tune --run-dir study --resume --set search.agent.learning_rate.high=1", "the study has"),
        slow("tune preset.yaml --trials 1 --run-dir study/trials/trial-0", "holds a single run"),
        slow("tune preset.yaml --trials 1 --run-dir mine", "has a best.yaml"),
        ("tune preset.yaml --run-dir new", "--trials are needed"),
        slow("tune preset.yaml --trials 1 --run-dir new --set schedule.evaluation_episodes=0", "no return"),
        slow("tune --resume --run-dir newer", "needs a newer coachlite"),
    ],
)
def test_bad_input_changes_nothing(cli, arguments, message):
    with jobs_by(hill):
        tune(cli, searching(RATES), "--trials", 1, "--confirm", 1)
        save({}, "mine/best.yaml")
        Path("newer").mkdir()
        Path("newer/study.json").write_text('{"format": 99}')
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        assert message in cli(*arguments.split(), status=2).err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_a_study_of_format_1_goes_on(cli):
    shutil.copytree(TESTS / "stored_studies/format-1", "study")
    with jobs_by(hill):
        trials = tune(cli, "--resume", "--trials", 3, "--confirm", 1)["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 3
    assert trials[0]["values"] == {
        "agent.learning_rate": 3e-4,
        "agent.batch_size": 16,
        "network.hidden": [16],
    }
