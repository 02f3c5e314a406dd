"""Slips in a user's own game, which must not change what is learned unnoticed."""

import contextlib
import re

import games
import pettingzoo
import pytest
from games import game
from running import command, rows, train

import coachlite
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import dry_run
from coachlite.environments.runner import Runner
from coachlite.environments.strictness import warn_once


@pytest.fixture
def warnings_of(caplog):
    def check(level, **overrides):
        warn_once.cache_clear()
        dry_run(coachlite.load_preset(game(level, agent__batch_size=8, **overrides)))
        return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

    return check


@pytest.mark.parametrize(
    ("level", "advice"),
    [
        ("NeverAccumulates", "_accumulate_rewards()"),
        ("PaysTheDeparted", "Pay it as it leaves"),
    ],
)
def test_rewards_that_go_astray_are_refused_unless_the_run_is_not_strict(warnings_of, level, advice):
    with pytest.raises(coachlite.PresetError, match=re.escape(advice)):
        warnings_of(level)
    (warning,) = warnings_of(level, env__strict=False)
    assert advice in warning


@pytest.mark.parametrize(
    "level", ["Scripted", "WithNoLastTurns", "Resigns", "NeverClears", "Signals", "classic/connect_four-v3"]
)
def test_a_sound_game_gets_no_warning(warnings_of, level):
    assert warnings_of(level) == []


def test_a_game_needs_no_metadata(warnings_of, monkeypatch):
    monkeypatch.delattr(games.Spaced, "metadata")
    assert warnings_of("Nim") == []


@pytest.mark.parametrize(("level", "key"), [("PaysStrangers", "'0'"), ("EndsForAll", "'__all__'")])
def test_a_reward_or_an_ending_for_no_agent_is_refused(warnings_of, level, key):
    with pytest.raises(coachlite.PresetError, match=f"{key}, which is not among possible_agents"):
        warnings_of(level)


def test_a_state_that_fails_at_the_time_limit_is_explained(warnings_of):
    with pytest.raises(coachlite.PresetError, match="build it from possible_agents"):
        warnings_of("StateOfThePresent", agent__central_critic=True)


def test_a_player_that_never_moved_shares_in_the_result():
    train(game("Resigns", schedule__total_steps=4))
    assert {float(row["episode_return"]) for row in rows("run")} == {0}


def test_an_older_pettingzoo_spoils_no_other_error(monkeypatch):
    monkeypatch.delattr(pettingzoo, "aec_registry")
    with pytest.raises(coachlite.PresetError, match="did you mean 'CartPole-v1'"):
        coachlite.load_preset({"env": {"level": "CartPol-v1"}, "agent": {"type": "PPO"}})
    with pytest.raises(coachlite.PresetError, match=r"pettingzoo>=1\.28"):
        coachlite.load_preset(game("classic/tictactoe-v3"))


@pytest.mark.slow
@pytest.mark.parametrize(("level", "agent"), [("games:Nim", "PPO"), ("classic/tictactoe-v3", "Auto")])
def test_init_writes_a_games_type(level, agent):
    command("init", "--level", level, "--agent", agent, "-o", "game.yaml")
    assert coachlite.load_preset("game.yaml", overrides={"agent.type": "PPO"}).env.type == "PettingZoo"


@pytest.mark.parametrize(
    ("run", "other", "message"),
    [
        (0, 1, "this run has a single agent, but the copy has several agents"),
        (1, 0, "this run has several agents, but the copy has a single agent"),
    ],
)
def test_a_game_and_a_single_environment_do_not_pass_for_each_other(run, other, message):
    presets = [
        coachlite.load_preset({"agent": {"type": "DQN"}, "env": {"level": level}})
        for level in ("CartPole-v1", "classic/tictactoe-v3")
    ]
    env = EnvFactory.of(presets[other]).create(0, coachlite.RunPhase.TRAIN)
    with contextlib.closing(env), pytest.raises(coachlite.PresetError, match=message):
        Runner(env, presets[run].spaces, "The copy")
