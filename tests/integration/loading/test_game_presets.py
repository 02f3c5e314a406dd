"""Teams and self-play in a preset, and what is refused."""

import logging
import shutil
from pathlib import Path

import games
import pytest
from games import game
from running import tiny

import coachlite
from coachlite.environments.probe import dry_run
from coachlite.loading.load import load_for_evaluating


def teams_of(level, **overrides):
    parameters = coachlite.load_preset(game(level, **overrides))
    return {name: list(team.agents) for name, team in parameters.teams.items()}


def test_agents_with_equal_spaces_share_a_policy_and_unlike_ones_get_one_each():
    assert teams_of("Nim") == {"player": ["player_0", "player_1"]}
    assert teams_of("Signals") == {"speaker": ["speaker_0"], "listener": ["listener_0"]}
    assert teams_of("Roles") == {"agents": ["0", "1", "2"]}


def test_teams_take_patterns_and_the_rest_are_grouped():
    assert teams_of("Roles", teams={"pair": {"agents": [2, 0]}}) == {"pair": ["0", "2"], "agents": ["1"]}
    assert teams_of(
        "mpe/simple_tag_v4", teams={"chasers": {"agents": "adversary_*"}, "agent": {"policy": "random"}}
    ) == {
        "chasers": ["adversary_0", "adversary_1", "adversary_2"],
        "agent": ["agent_0"],
    }


@pytest.mark.parametrize(
    "level",
    [
        "simple_spread_v4",
        "mpe/simple_spread-v4",
        "mpe/simple_spread",
        "mpe2:simple_spread_v4",
        "mpe2.simple_spread_v4",
        "mpe2.simple_spread_v4:env",
    ],
)
def test_an_id_is_found_however_it_is_written(level):
    parameters = coachlite.load_preset(game("Nim") | {"env": {"level": level}})
    assert len(parameters.teams["agent"].agents) == 3
    first, _ = coachlite.create_environment(parameters).reset(seed=0)
    assert len(first) == (1 if level.endswith(":env") else 3)


def test_each_team_gets_the_defaults_of_its_own_spaces_and_the_resolved_preset_keeps_them():
    preset = game("Unlike", teams={"pilot": {}, "lookout": {"agent": {"type": "DQN"}}})
    parameters = coachlite.load_preset(preset)
    pilot, lookout = map(parameters.of_team, ("pilot", "lookout"))
    assert (pilot.exploration.type, pilot.network.torso, pilot.env.normalize_observation) == (
        "Gaussian",
        "dense",
        True,
    )
    assert (lookout.exploration.type, lookout.network.torso) == ("EGreedy", "nature")
    assert not lookout.env.normalize_observation
    again = coachlite.load_preset(parameters.to_preset())
    assert again.to_preset() == parameters.to_preset()
    assert again.of_team("lookout").agent == lookout.agent


def test_a_change_at_the_top_of_a_resolved_preset_reaches_every_team():
    resolved = coachlite.load_preset(game("Signals")).to_preset()
    parameters = coachlite.load_preset(resolved, overrides={"agent.discount": 0.5})
    assert [parameters.of_team(name).agent.discount for name in parameters.teams] == [0.5, 0.5]


@pytest.mark.parametrize(
    "level", ["games:Nim", "games:Roles", "classic/tictactoe_v3", "simple_spread_v4", games.Nim]
)
def test_a_game_given_as_gym_is_told_which_type_to_use(level):
    with pytest.raises(coachlite.PresetError, match="`type: PettingZoo`"):
        coachlite.load_preset({"env": {"type": "Gym", "level": level}, "agent": {"type": "PPO"}})


def test_a_level_in_place_of_a_preset_takes_that_type():
    overrides = {"env.type": "PettingZoo", "agent.type": "PPO"}
    assert list(coachlite.load_preset("games:Nim", overrides=overrides).teams) == ["player"]


@pytest.mark.parametrize(
    ("level", "overrides", "message"),
    [
        ("classic/tictactoe_v1", {}, "the current version is classic/tictactoe-v3"),
        ("classic/tictacto_v3", {}, "did you mean 'classic/tictactoe-v3'"),
        ("Nim", {"env__level": "simulators:Walk"}, "use `type: Gym`"),
        ("Nim", {"teams": {"player": {"agent": {"type": "Auto"}}}}, "Auto plans for all the teams"),
        (
            "Nim",
            {"teams": {"x": {"agents": "plyer_0"}}},
            "no agent is named 'plyer_0'; did you mean 'player_0'",
        ),
        ("Nim", {"teams": {"x": {"agents": []}}}, "teams.x.agents: no agent"),
        (
            "Nim",
            {"teams": {"x": {"agents": "*"}, "y": {"agents": "*_1"}}},
            "player_1 is in the team x already",
        ),
        ("Nim", {"teams": {"player": {"policy": "random"}}}, "none is left to learn"),
        ("Nim", {"teams": {"player": {"identifi": True}}}, "did you mean 'identify'"),
        ("Nim", {"teams": {"../x": {"agents": "*"}}}, "only letters"),
        ("Nim", {"teams": {"player": {"agent": {"clip_rang": 1}}}}, "did you mean"),
        (
            "Nim",
            {"teams": {"player_1": {"policy": "randm"}}},
            "teams.player_1.policy: There is no player .*'random'",
        ),
        ("Nim", {"teams": {"player_1": {"policy": "games:perfect"}}}, "teams.player_1.policy: games has no"),
        ("Nim", {"teams": {"player_1": {"policy": "games:doubled", "identify": True}}}, "does not learn"),
        ("Nim", {"teams": {"player_1": {"policy": "random"}}, "self_play": {}}, "at least two agents"),
        ("Nim", {"expect__opponent": "nobody"}, "expect.opponent: There is no player"),
        ("Nim", {"env__filters": {"frame_stack": 2}}, "SuperSuit"),
        ("Nim", {"dataset": {"path": "log.csv"}}, "single agent"),
        ("Nim", {"agent__central_critic": True, "network__recurrent": True}, "turn one off"),
        ("Nim", {"self_play": {"pool": 1e9}}, "past the limit"),
        ("Signals", {"teams": {"all": {"agents": "*"}}}, "one policy cannot serve both speaker_0"),
        ("Unlike", {"agent": "DQN"}, "(?s)For the team pilot.*DQN cannot take .*continuous"),
    ],
)
def test_what_is_refused(level, overrides, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(game(level, **overrides))


@pytest.mark.parametrize(
    "key",
    [
        {"self_play": {}},
        {"teams": {"a": {}}},
        {"expect__opponent": "random"},
        {"agent__central_critic": True},
    ],
)
def test_a_single_agent_cannot_have_a_games_keys(key):
    with pytest.raises(coachlite.PresetError, match="several agents"):
        coachlite.load_preset(tiny("PPO", **key))


def test_a_dataset_alone_cannot_have_a_games_keys():
    with pytest.raises(coachlite.PresetError, match=r"self_play: .*several agents"):
        coachlite.load_preset(tiny("BC") | {"env": None, "self_play": {}})


def test_a_stored_single_agent_run_ignores_a_games_keys():
    """Earlier releases let a run that learned from a dataset alone store such keys."""
    run = Path(shutil.copytree(Path(__file__).parents[2] / "stored_runs/format-2-short/log", "run"))
    stored = (run / "preset.yaml").read_text().replace("opponent: null", "opponent: random")
    (run / "preset.yaml").write_text(f"{stored}self_play: {{}}\nteams: {{a: {{}}}}\n")
    for parameters in (load_for_evaluating(run, {}, "last"), coachlite.load_preset(run, evaluate=True)):
        assert (parameters.expect.opponent, parameters.self_play, parameters.teams) == (None, None, {})
    with pytest.raises(coachlite.PresetError, match=r"--set: expect\.opponent: .*several agents"):
        load_for_evaluating(run, {"expect.opponent": "random"}, "last")


def test_check_plays_the_rules_too():
    Path("far.py").write_text("def take(stones):\n    return 7\n")
    parameters = coachlite.load_preset(game("Nim", teams={"player_1": {"policy": "far:take"}}))
    with pytest.raises(coachlite.PresetError, match=r"The rule far:take gave .*action is 7"):
        dry_run(parameters)


@pytest.mark.parametrize(
    ("level", "competes"), [("Nim", True), ("RockPaperScissors", True), ("Signals", False)]
)
def test_auto_turns_on_self_play_where_one_agents_gain_is_anothers_loss(level, competes, caplog):
    preset = {"env": {"type": "PettingZoo", "level": f"games:{level}"}, "schedule": {"budget_seconds": 10}}
    with caplog.at_level(logging.INFO):
        parameters = coachlite.load_preset(preset)
    assert (parameters.agent.type, bool(parameters.self_play)) == ("PPO", competes)
    assert ("self-play" in caplog.text) == competes
    assert coachlite.load_preset(preset | {"self_play": False}).self_play is None
