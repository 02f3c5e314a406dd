"""Runs with several agents: resuming, evaluating, loading and exporting."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import games
import numpy as np
import pytest
from games import game
from running import COMMAND, ENVIRON, command, flatten, make_agent, rows, train
from stopping import assert_same_run, at_step, resume, train_until

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.yaml_files import to_yaml
from coachlite.errors import UserCodeError
from coachlite.experiments.diagnosis.findings import diagnose
from coachlite.experiments.export.write import export_run
from coachlite.runs.checkpoints import Checkpoints

slow = pytest.mark.slow
SELF_PLAY = {"self_play": {"pool": 2, "snapshot_every": 20}, "schedule__evaluation_episodes": 4}


def assert_same_teams(first, second):
    assert_same_run(first, second)
    ours, theirs = (flatten(Checkpoints(Path(run)).load_policy()["teams"]) for run in (first, second))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("level", "agent", "overrides"),
    [
        ("Nim", "PPO", SELF_PLAY | {"env__num_envs": 3, "schedule__evaluate_every": 30}),
        ("Nim", "DQN", SELF_PLAY | {"agent__n_step": 2}),
        ("SavedNim", "PPO", {"teams": {"player_1": {"policy": "games:perfect_nim"}}}),
        pytest.param("Nim", "PPO", {"teams": {"player_1": {"policy": "games:Alternating"}}}, marks=slow),
        pytest.param("Nim", "PPO", SELF_PLAY | {"network__recurrent": True, "env__num_envs": 2}, marks=slow),
        pytest.param("Nim", "PPO", SELF_PLAY | {"env__num_envs": 2, "env__num_workers": 2}, marks=slow),
        pytest.param("Nim", "BootstrappedDQN", SELF_PLAY | {"env__num_envs": 2}, marks=slow),
        pytest.param("Signals", "PPO", SELF_PLAY | {"agent__central_critic": True}, marks=slow),
        pytest.param("ComeAndGo", "PPO", {"agent__central_critic": True, "env__num_envs": 2}, marks=slow),
        pytest.param("Unlike", "PPO", SELF_PLAY | {"schedule__total_steps": 64}, marks=slow),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights(level, agent, overrides):
    preset = game(level, agent, **overrides)
    assert train(preset, "whole").updates
    train_until(23, preset)
    train_until(51, preset)
    assert resume().exact_resume
    assert_same_teams("whole", "run")


@slow
def test_a_killed_self_play_run_resumes_to_the_same_weights():
    steps = {"schedule__total_steps": 6000, "schedule__checkpoint_every": 500, "compute__compile": "xla"}
    preset = game(
        "classic/tictactoe-v3", env__num_envs=4, **steps | SELF_PLAY | {"self_play": {"snapshot_every": 300}}
    )
    Path("preset.yaml").write_text(to_yaml(coachlite.load_preset(preset).to_preset()))
    process = subprocess.Popen(
        [*COMMAND, "train", "preset.yaml", "--run-dir", "run"], stderr=subprocess.DEVNULL
    )
    while process.poll() is None and len(Checkpoints(Path("run")).newest_first()) < 2:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert resume().exact_resume
    train(preset, "whole")
    assert_same_teams("whole", "run")


@slow
@pytest.mark.parametrize(
    "agent", [name for name in AGENTS.built_in if not AGENTS.find(name)[1].learns_offline]
)
def test_every_agent_that_learns_online_plays_a_game(agent):
    is_discrete = "discrete" in AGENTS.find(agent)[1].action_kinds
    level, teams = ("Nim", {}) if is_discrete else ("Unlike", {"lookout": {"policy": "random"}})
    summary = train(game(level, agent, teams=teams, self_play=is_discrete, schedule__total_steps=80))
    assert summary.updates
    assert summary.last_evaluation.episodes == 1


def test_a_game_may_have_sets_and_actions_with_parts():
    teams = {"b": {"policy": "games:bids_for_the_last"}}
    summary = train(game("Auction", env__action_selects="lots", teams=teams, schedule__total_steps=24))
    assert (summary.updates, summary.last_evaluation.teams["b"]) == (3, 0 + 1 + 2 - 3)
    assert coachlite.load_policy("run").act({"lots": np.ones((1, 1), np.float32)})["lot"] == 0


@slow
@pytest.mark.parametrize(
    ("level", "agent", "keys"),
    [
        ("connect_four", "PPO", {}),
        ("connect_four", "Rainbow", {}),
        ("tictactoe", "PPO", {"agent__central_critic": True}),
        ("tictactoe", "PPO", {"network__recurrent": True}),
        ("tictactoe", "PolicyGradient", {}),
    ],
)
def test_the_board_torso_trains_and_exports_and_plays_in_numpy(level, agent, keys):
    pytest.importorskip("onnxruntime")
    preset = game(f"classic/{level}-v3", agent, network__torso="board", self_play={}, **keys)
    assert train(preset).updates
    assert Checkpoints(Path("run")).load_policy()["description"]
    assert export_run("run", Path("policy.onnx"), "onnx")["check"]["largest_difference"] < 1e-4


def test_a_run_that_failed_in_a_step_resumes_with_the_moves_that_it_had_chosen(monkeypatch):
    preset = game("SavedNimWithOutage", "DQN", **SELF_PLAY)
    train(preset, "whole")
    outage = at_step(31, lambda: monkeypatch.setattr(games.SavedNimWithOutage, "is_down", True))
    with outage, pytest.raises(UserCodeError, match="saved at step"):
        train(preset)
    games.SavedNimWithOutage.is_down = False
    assert resume().exact_resume
    assert_same_teams("whole", "run")


def test_a_copy_that_fails_is_made_anew():
    summary = train(game("FailingNim", env__num_envs=2, env__max_restarts=100, **SELF_PLAY))
    assert summary.restarts
    assert summary.updates


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    """It has learned to play perfectly."""
    run = tmp_path_factory.mktemp("nim") / "run"
    preset = {
        "seed": 0,
        "env": {"type": "PettingZoo", "level": "games:Nim", "num_envs": 16},
        "agent": {"type": "PPO", "learning_rate": 0.01, "rollout_steps_per_env": 8, "epochs": 4},
        "self_play": {"snapshot_every": 500},
        "schedule": {"total_steps": 6000, "evaluate_every": 3000},
        "expect": {"opponent": "games:takes_one"},
    }
    train(preset, run)
    return run


def evaluate(run, episodes=40, overrides=None, **options):
    return make_agent(None, run_dir=run, evaluate=True, overrides=overrides).evaluate(episodes, **options)


def test_self_play_learns_the_game_and_logs_what_shows_it(nim):
    policy = coachlite.load_policy(nim)
    assert [policy.act(stones, np.arange(3) < stones) for stones in (1, 2, 3, 5, 6, 7)] == [0, 1, 2, 0, 1, 2]
    signals = {row["name"]: float(row["value"]) for row in rows(nim, "signals.csv")}
    assert signals["rating"] > 1250
    assert signals["against_random/wins"] > 0.85
    assert signals["against_opponent/wins"] + signals["against_opponent/losses"] == pytest.approx(1)
    assert Checkpoints(nim).load_policy("best")["evaluation"]["opponent"] == "games:takes_one"
    assert not diagnose(nim).findings


def test_self_play_that_learns_nothing_is_diagnosed():
    train(
        game("RockPaperScissors", self_play={}, schedule__evaluation_episodes=50, schedule__total_steps=512)
    )
    assert diagnose(Path("run")).findings[-1].summary == "The policy is not clearly better than random play."


def test_the_policy_takes_turns_at_the_seats():
    train(game("Scripted", schedule__total_steps=20))
    evaluation = evaluate("run", 5, opponent="random")
    assert evaluation.returns == [15, 150, 15, 150, 15]
    assert (evaluation.wins, evaluation.draws, evaluation.losses) == (2, 0, 3)


def test_an_opponent_takes_the_seats_of_the_fixed_team():
    train(game("Nim", teams={"player_1": {"policy": "games:takes_one"}}, schedule__total_steps=40))
    moves = []
    evaluation = evaluate("run", 6, opponent=lambda stones: moves.append(stones) or 0)
    assert moves
    assert evaluation.returns == evaluate("run", 6).returns


def test_an_opponent_may_be_a_rule_a_run_or_a_policy(nim):
    # Between perfect players, whoever begins wins unless there are eight stones.
    returns = evaluate(nim, opponent=games.perfect_nim).returns
    assert 5 < returns.count(1) < 35
    assert evaluate(nim, opponent=nim).returns == returns
    assert evaluate(nim, opponent=coachlite.load_policy(nim)).returns == returns


def test_a_baseline_takes_the_policys_seats_in_the_same_episodes(nim):
    itself, random = evaluate(nim, opponent="random", baselines=[nim, "random"]).baselines
    assert (itself.difference, itself.paired) == (0, True)
    assert random.low > 0


def test_a_zero_sum_game_without_self_play_is_told_of_it(caplog):
    with caplog.at_level(logging.WARNING):
        train(game("Nim", schedule__total_steps=40))
    assert "self_play: {}" in caplog.text


def test_an_earlier_run_plays_on_for_its_team_though_it_is_gone(nim):
    shutil.copytree(nim, "earlier")
    preset = game("Nim", teams={"player_0": {"policy": "earlier"}}, schedule__evaluation_episodes=30)
    assert train(preset, "whole").last_evaluation.teams["player_0"] > 0.5
    train_until(40, preset)
    shutil.rmtree("earlier")
    resume()
    assert_same_teams("whole", "run")


def test_a_run_starts_from_anothers_weights(nim):
    agent = make_agent(
        {"env": {"type": "PettingZoo", "level": "games:Nim"}, "agent": {"type": "PPO"}}, init_from=nim
    )
    assert agent.evaluate(40, opponent="random").wins > 32


def test_the_commands(nim):
    result = command(
        "evaluate", nim, "--opponent", "random", "--episodes", 20, "--video", "game.gif", "--json"
    )
    evaluation = json.loads(result.stdout)
    assert evaluation["wins"] + evaluation["draws"] + evaluation["losses"] == 20
    assert evaluation["wins"] > 15
    assert Path("game.gif").stat().st_size


@slow
def test_forever_and_loading_need_no_tensorflow(nim):
    arguments = ["coachlite", "evaluate", str(nim), "--forever", "--opponent", "games:perfect_nim"]
    code = (
        f"import sys, coachlite; from coachlite.cli.main import main; coachlite.load_policy({str(nim)!r})\n"
        f"sys.argv = {arguments}\ntry: main()\nfinally: print('tensorflow' in sys.modules, file=sys.stderr)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-uc", code], env=os.environ | ENVIRON, **pipes)
    assert process.stdout.readline().startswith("episode 1: return")
    process.send_signal(signal.SIGINT)
    out, errors = process.communicate()
    assert "against games:perfect_nim: won" in out.splitlines()[-1]
    assert errors.split()[-1] == "False"


@slow
def test_seeds_and_compare():
    Path("preset.yaml").write_text(to_yaml(coachlite.load_preset(game("Nim", **SELF_PLAY)).to_preset()))
    assert command("train", "preset.yaml", "--seeds", "0,1", "--run-dir", "both").returncode == 0
    result = command("compare", "both", "both/seed-0")
    assert result.returncode == 0, result.stderr
    assert "both" in result.stdout
