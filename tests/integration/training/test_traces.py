"""A trace: what it holds, learning from it, and drawing it."""

import csv
from pathlib import Path

import numpy as np
import pytest
from judged import RULES, Room, Scripted, steady, track
from running import train
from stopping import resume

import coachlite
from coachlite.config.dataset import DatasetSettings
from coachlite.config.yaml_files import read_document, to_yaml
from coachlite.datasets.dataset import load_dataset
from coachlite.experiments.results.plot import draw_trace
from coachlite.runs.spreadsheet import as_text


def table(path="steps.csv"):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read(spaces=None, **settings):
    return load_dataset(DatasetSettings(path="steps.csv", **settings), spaces)


def cloning(**dataset):
    return {
        "seed": 0,
        "imports": ["judged"],
        "env": {"level": "judged:Room"},
        "dataset": {"path": "steps.csv", **dataset},
        "agent": {"type": "BC", "batch_size": 32, "learning_rate": 1e-2},
        "network": {"hidden": [16]},
        "schedule": {"total_steps": 300, "evaluate_every": 0},
    }


def test_a_trace_has_a_row_for_each_step_with_its_kpis():
    player = Scripted("Meter", lambda seen: np.ones(len(seen), int), kpis=RULES, frame_skip=2)
    player.evaluate(1, baselines=lambda _: 0, trace="new/steps.csv")
    assert Path("new/steps.csv").read_text().splitlines()[:5] == [
        "policy,episode,step,obs_0,action,reward,total,usual,least,most,final,terminated,truncated",
        "policy,0,0,0.0,1,2.0,12.0,6.0,3.0,9.0,9.0,0,0",
        "policy,0,1,2.0,1,2.0,5.0,2.5,1.0,4.0,4.0,0,0",
        "policy,0,2,4.0,1,1.0,8.0,8.0,8.0,8.0,8.0,1,0",
        "<lambda>,0,0,0.0,0,2.0,12.0,6.0,3.0,9.0,9.0,0,0",
    ]


@pytest.mark.parametrize("env", [{"kwargs": {"chance": "global"}}, {"batched": True}])
def test_a_trace_changes_no_episode_and_adds_up_to_the_evaluation(env):
    def player():
        return Scripted("rooms" if "batched" in env else "Room", kpis={"energy": "sum"}, **env)

    evaluation = player().evaluate(4, trace="steps.csv")
    assert evaluation == player().evaluate(4)
    returns = [sum(float(row["reward"]) for row in table() if row["episode"] == str(n)) for n in range(4)]
    assert returns == pytest.approx(evaluation.returns)
    assert sum(float(row["energy"]) for row in table()) / 4 == pytest.approx(evaluation.kpis["energy"])


def test_a_dataset_reads_every_kind_of_observation_as_the_policy_saw_it(caplog):
    def choose(observations):
        seen.extend(observations)
        return np.array([[observations[0, 1], 1]], int)  # the mask comes first

    seen, kpis = [], dict.fromkeys(["reward", "obs_error", "Policy", "is_success"], "last")
    player = Scripted("vectors:Shelf", choose, kpis=kpis)
    player.evaluate(2, trace="steps.csv")
    caplog.clear()
    steps = read(player.spaces).steps
    assert np.array_equal(steps["observation"], seen) and not caplog.text
    assert steps["action"].tolist() == [[1, 1], [0, 1], [1, 1]] * 2
    assert np.array_equal(steps["action_mask"], np.array(seen)[:, :4])
    assert {"obs_8 (pair 0)", "kpi_reward", "kpi_obs_error", "kpi_Policy", "is_success"} < table()[0].keys()


def test_text_stays_text_in_a_spreadsheet_and_reads_back_as_it_was():
    def rule(observation):
        return 0

    names = ["=1+1", "@SUM(A1)", "-5 degrees", "3-4", "007", "TRUE", "'s", "12", "Köln, 2", 'a "b"\nc']
    rule.__name__ = "+cmd"
    steady(kpis={"=x": "sum"}).evaluate(
        scenarios=[{"name": n} for n in names], baselines=rule, trace="steps.csv"
    )
    assert [row["scenario"] for row in table()[:40:4]] == [*(f"'{name}" for name in names[:7]), *names[7:]]
    assert table()[-1]["policy"] == "'+cmd" and "'=x" in table()[0]
    assert Path("steps.csv").read_bytes().startswith("\ufeffpolicy,".encode())
    assert read(policy="+cmd", actions="continuous").num_episodes == len(names)
    assert as_text("\t=1") == "'\t=1"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("old.csv", "already exists"),
        ("old.csv/new.csv", "Cannot write to"),
        ("steps.txt", "must end in .csv"),
    ],
)
def test_a_path_that_will_not_do_is_refused_before_playing(path, message):
    Path("old.csv").write_text("precious")
    Room.taken.clear()
    with pytest.raises(coachlite.PresetError, match=message):
        steady().evaluate(1, trace=path)
    assert not Room.taken and Path("old.csv").read_text() == "precious"


def test_of_several_policies_one_must_be_chosen():
    player = steady()
    player.evaluate(3, baselines="judged:track", trace="steps.csv")
    with pytest.raises(coachlite.PresetError, match=r"policies: 'policy', 'judged:track'.*dataset.policy"):
        read()
    with pytest.raises(coachlite.PresetError, match="did you mean 'judged:track'"):
        read(policy="judged:trak")
    steps = read(player.spaces, policy="judged:track").steps
    assert player.spaces.actions.decode_batch(steps["action"]) == pytest.approx(
        steps["observation"], abs=1e-6
    )
    assert len(steps["action"]) == 12 and not read(player.spaces, policy="policy").steps["action"].any()


def test_a_column_of_that_name_in_another_log_is_ignored_unless_it_is_asked_for():
    Path("steps.csv").write_text("policy,episode,obs_0,action,reward,terminated\na,0,1,0,1,1\nb,1,2,1,1,1\n")
    assert (read().num_episodes, read(policy="b").num_episodes) == (2, 1)
    Path("steps.csv").write_text("episode,obs_0,action,reward,terminated\n0,1,0,1,1\n")
    with pytest.raises(coachlite.PresetError, match="has no column policy"):
        read(policy="b")


@pytest.mark.slow
def test_bc_trains_from_a_trace_as_it_is_and_learns_the_chosen_policy():
    Scripted("Room", lambda seen: (seen - 0.5) / 1.5).evaluate(50, trace="steps.csv")
    train(cloning(), "alone")
    Path("steps.csv").unlink()
    Path("mirror.py").write_text("def rule(observation):\n    return 1 - observation\n")
    steady().evaluate(50, baselines=["mirror.py:rule", track], trace="steps.csv")
    with pytest.raises(coachlite.PresetError, match=r"Choose one with dataset\.policy"):
        train(cloning())
    train(cloning(policy="mirror.py:rule"), "mirrored")
    for run, expected in (("alone", [0.2, 0.8]), ("mirrored", [0.8, 0.2])):
        assert [coachlite.load_policy(run).act([x])[0] for x in (0.2, 0.8)] == pytest.approx(
            expected, abs=0.1
        )


@pytest.mark.slow
def test_a_stored_run_that_read_all_policies_still_does():
    lines = (f"{'ab'[n % 2]},{n},0.5,0.{n},1,1\n" for n in range(10))
    Path("steps.csv").write_text("policy,episode,obs_0,action,reward,terminated\n" + "".join(lines))
    train(cloning(policy="*") | {"schedule.total_steps": 2, "compute.compile": "eager"})
    preset = read_document(Path("run/preset.yaml")).data
    del preset["dataset"]["policy"]
    Path("run/preset.yaml").write_text(to_yaml(preset))
    assert resume(schedule__total_steps=4).steps == 4


def test_plot_draws_one_episode_with_the_policy_beside_its_baseline(cli):
    scenarios = [{"name": "low", "options": {"level": 0}}, {"name": "$high$", "options": {"level": 1}}]
    steady(kpis={"energy": "sum"}).evaluate(scenarios=scenarios, baselines=track, trace="steps.csv")

    def drawn(episode, *columns):
        panels = draw_trace(Path("steps.csv"), episode, columns).axes
        return {each.get_title("left"): [list(line.get_ydata()) for line in each.lines] for each in panels}

    assert list(drawn(None)) == ["obs_0", "action", "reward", "energy"]
    assert drawn(None, "action") == {"action": [[0.5] * 4, [0] * 4]}
    assert drawn("$high$", "Action") == drawn("1", "action") == {"action": [[0.5] * 4, [1] * 4]}
    cli("plot", "steps.csv", "--episode", 1, "--signal", "reward", "-o", "episode.svg")
    assert all(text in Path("episode.svg").read_text() for text in ("scenario $high$", ">track<", ">policy<"))
    for arguments, message in [
        (["steps.csv", "--episode", "lo"], "did you mean 'low'"),
        (["steps.csv", "--signal", "enrgy"], "did you mean 'energy'"),
        (["steps.csv", "runs"], "drawn alone"),
        (["gone.csv"], "cannot be read"),
    ]:
        assert message in cli("plot", *arguments, "-o", "episode.svg", status=2).err
