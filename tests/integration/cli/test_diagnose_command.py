"""`coachlite diagnose`, and the line that `train` ends with."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from fake_jobs import save
from games import Together, game
from running import TESTS, rows, tiny, train
from stopping import brief

import coachlite
from coachlite.cli.common import overrides_from
from coachlite.config.yaml_files import to_yaml
from coachlite.runs.checkpoints import Checkpoints

STORED = TESTS / "stored_runs"


class Unpaid(gymnasium.Env):
    """It pays nothing, and ignores its seed."""

    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), 0.0, self.np_random.random() < 0.1, False, {}


class HalfPaid(Together):
    """`guesser` is paid for naming what it sees. `idler` is never paid. `blind` is paid, but sees nothing."""

    possible_agents = ["guesser", "idler", "blind", "fixed"]

    def begin(self):
        self.thing = int(self.rng.integers(3))

    def observe(self, agent):
        return np.array([0 if agent == "blind" else self.thing - 1, 0], np.float32)

    def move(self, actions):
        return {agent: float(agent != "idler" and action == self.thing) for agent, action in actions.items()}


@pytest.mark.slow
def test_each_team_that_learns_is_diagnosed_by_its_own_rewards_returns_and_settings(cli):
    teams = {
        "guesser": {},
        "idler": {},
        "blind": {"agent": {"type": "DQN", "train_every": 64}, "exploration": {"type": "Greedy"}},
        "fixed": {"policy": "random"},
    }
    sizes = {"schedule__total_steps": 2048, "schedule__log_every": 32, "env__num_envs": 8}
    preset = game("x", teams=teams, agent__learning_rate=0.03, compute__compile="graph", **sizes)
    preset["env"]["level"] = f"{__name__}:HalfPaid"
    last_line = cli("train", save(preset), "--run-dir", "run").err.splitlines()[-1]
    assert last_line.startswith("Finding, team idler: The reward never varies")
    answer = json.loads(cli("diagnose", "run", "--json").out)
    findings = {(each["team"], each["kind"]): each for each in answer["findings"]}
    assert findings.keys() - {("guesser", "still_improving")} == {
        ("idler", "constant_reward"),
        ("idler", "no_progress"),
        ("blind", "uninformative_observation"),
        ("blind", "exploration_collapsed"),
        ("blind", "no_progress"),
    }
    assert "log periods" in findings["idler", "no_progress"]["evidence"]
    assert (
        "evaluation_gap: a team's return in each evaluation episode is not on record." in answer["unchecked"]
    )
    assert "\nexploration_collapsed, team blind: " in cli("diagnose", "run").out

    remedies = " ".join(each["remedy"] for each in answer["findings"])
    assignments = tuple(text.rstrip(".") for text in re.findall(r"--set (teams\S+)", remedies))
    assert assignments == (
        "teams.idler.exploration.distillation.weight=1",
        "teams.blind.exploration.type=EGreedy",
    )
    coachlite.load_preset(preset, overrides=overrides_from(assignments))


def test_what_holds_for_every_team_is_said_once(cli):
    (finding,) = json.loads(cli("diagnose", STORED / "format-2-short/teams", "--json").out)["findings"]
    assert (finding["kind"], finding["team"]) == ("too_short", None)


@pytest.mark.parametrize("run", sorted(STORED.glob("*/*/summary.json")), ids=lambda path: path.parent.name)
def test_an_older_run_lists_what_could_not_be_checked(cli, run):
    answer = json.loads(cli("diagnose", run.parent, "--json").out)
    kinds = {finding["kind"] for finding in answer["findings"]}
    assert kinds <= {"too_short", "no_progress", "still_improving"}
    assert "too_short" in kinds or json.loads(run.read_text())["steps"] >= 500
    if "seed_check" not in Checkpoints(run.parent).load_weights()[1]:
        assert any("unseeded" in line and "recorded no evidence" in line for line in answer["unchecked"])


def test_a_folder_of_seeds_says_which_of_them_have_a_fault(cli):
    for seed, name in enumerate(["sac", "ppo"]):
        shutil.copytree(STORED / "format-2" / name, f"seeds/seed-{seed}")
    Path("seeds/seeds.json").write_text('{"format": 1, "seeds": [0, 1, 2]}')
    text = cli("diagnose", "seeds").out
    assert text.startswith("no_progress, in 1 of 3 seeds: ")
    assert "\n  seed-0: The mean return was" in text
    assert "has not begun, or has lost its preset.yaml. (seeds/seed-2)" in text
    (finding,) = json.loads(cli("diagnose", "seeds", "--json").out)["findings"]
    assert (finding["run"], finding["remedy"] in text) == ("seeds/seed-0", True)


def test_a_run_without_its_checkpoints_is_judged_by_its_logs_and_bad_input_is_named(cli):
    shutil.copytree(STORED / "format-2/sac", "run", ignore=shutil.ignore_patterns("checkpoints"))
    text = cli("diagnose", "run").out
    assert (text.startswith("no_progress: "), "no checkpoint" in text) == (True, True)
    Path("run/preset.yaml").write_text("agent: {type: SAC}")
    assert "lacks agent.discount" in cli("diagnose", "run", status=2).err
    assert "There is no run at nowhere" in cli("diagnose", "nowhere", status=2).err


@pytest.mark.slow
def test_diagnosing_loads_no_tensorflow():
    script = (
        "import sys; from coachlite.cli.main import exit_status;"
        "sys.exit(exit_status() or 'tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "diagnose", STORED / "format-2/ppo"], check=True)


@pytest.mark.slow
def test_training_records_the_evidence_and_ends_with_the_gravest_finding(cli):
    schedule = {"schedule__total_steps": 640, "schedule__evaluate_every": 320, "compute__compile": "graph"}
    preset = tiny("PPO", f"{__name__}:Unpaid", **schedule)
    Path("unpaid.yaml").write_text(to_yaml(coachlite.load_preset(preset).to_preset()))
    last_line = cli("train", "unpaid.yaml", "--run-dir", "run").err.splitlines()[-1]
    assert last_line.startswith("Finding: The reward never varies")
    findings = json.loads(cli("diagnose", "run", "--json").out)["findings"]
    assert [finding["kind"] for finding in findings] == ["constant_reward", "no_progress", "unseeded"]
    assert findings[0]["evidence"] == "It was 0 at each of 640 steps."
    assert {row["name"] for row in rows("run", "signals.csv")} >= {
        *("explained_variance", "clip_fraction", "policy_std", "gradient_norm", "actions_at_bounds"),
        *("predicted_value", "discounted_return"),
    }


@pytest.mark.slow
def test_a_diagnosis_that_fails_does_not_fail_training(cli, monkeypatch):
    monkeypatch.setattr("coachlite.experiments.diagnosis.findings.diagnosis_of", lambda record: 1 / 0)
    told = cli("train", save(brief(schedule__total_steps=8)), "--run-dir", "run")
    assert "Finished after" in told.out and "not diagnosed. ZeroDivisionError" in told.err


@pytest.mark.slow
def test_a_resumed_run_has_the_same_evidence():
    schedule = {"total_steps": 2048, "checkpoint_every": 1300, "evaluate_every": 1000, "log_every": 900}
    preset = tiny(
        "PPO",
        env__num_envs=8,
        compute__compile="graph",
        **{f"schedule__{key}": value for key, value in schedule.items()},
    )
    train(preset, "whole")
    shutil.copytree("whole", "cut")
    shutil.rmtree("cut/checkpoints/step-000002048")
    train(preset, "cut", resume=True)
    whole, cut = (Checkpoints(Path(run)).load_weights()[1] for run in ("whole", "cut"))
    assert whole["evidence"]["counts"]["steps"] == 2048
    np.testing.assert_equal(cut["evidence"], whole["evidence"])
    assert (cut["seed_check"], list(cut["seed_check"]["repeated"].values())) == (whole["seed_check"], [True])
