"""Teams that differ from each other, and who plays against whom."""

import shutil
from pathlib import Path

import pytest
from games import game
from running import make_agent, train

import coachlite
from coachlite.evaluation.sides import sides_of
from coachlite.experiments.results.compare import compare
from coachlite.experiments.results.groups import Group, Run

PAIRS = [[True, True, False, False], [False, False, True, True]]
IN_RAW_UNITS = {"agent": {"type": "C51", "v_min": -5, "v_max": 5}}


def sides(level, **self_play):
    parameters = coachlite.load_preset(game(level, self_play=self_play))
    return sides_of(parameters.spaces, parameters.self_play).tolist()


def test_partners_are_known_by_their_names_or_else_are_named():
    assert sides("Doubles") == sides("Bridge", sides=["*th", ["east", "west"]]) == PAIRS
    assert sides("Nim") == sides("Scripted") == [[True, False], [False, True]]
    with pytest.raises(coachlite.PresetError, match="each of north, south, east, west on one"):
        sides("Bridge", sides=["*th", "east"])
    with pytest.raises(coachlite.PresetError, match="did you mean 'west'"):
        sides("Bridge", sides=["*th", ["east", "wezt"]])


@pytest.mark.parametrize("level", ["Doubles", "Bridge"])
def test_partners_win_together_whatever_their_names(level):
    assert sides(level) == PAIRS
    evaluation = make_agent(game(level, self_play={})).evaluate(40)
    assert evaluation.wins == evaluation.returns.count(1) > 0


@pytest.mark.parametrize("raw", ["a", "b"])
def test_unlike_teams_keep_their_own_units_and_the_longer_schedule(raw):
    preset = {
        "seed": 0,
        "env": {"type": "PettingZoo", "level": "games:Scripted", "shared_state": "none"},
        "agent": {"type": "PPO"},
        "teams": {"a": {}, "b": {}} | {raw: IN_RAW_UNITS},
    }
    first = coachlite.load_preset(preset)
    stored = coachlite.load_preset(first.to_preset())
    for name in "ab":
        assert stored.of_team(name).env == first.of_team(name).env
        assert stored.of_team(name).env.normalize_reward == (name != raw)
    assert (first.schedule.total_steps, first.schedule.heatup_steps) == (200_000, 1000)


def test_each_team_starts_from_its_namesakes_weights():
    train(game("Scripted", teams={"a": {}, "b": {"network": {"hidden": [5]}}}, schedule__total_steps=20))
    agent = make_agent(game("Scripted", teams={"a": {}, "b": {}}) | {"network": {}}, init_from="run")
    assert agent.members["b"].tuning_parameters.network.hidden == (5,)
    with pytest.raises(coachlite.PresetError, match=r"no weights for the team left.*a, b"):
        make_agent(game("Scripted", teams={"left": {"agents": "a"}, "b": {}}), init_from="run")


def test_a_run_keeps_the_one_that_it_is_judged_against(caplog):
    train(game("Scripted", schedule__total_steps=20), "rival")
    first = train(game("Scripted", expect__opponent="rival", schedule__total_steps=20))
    groups = [Group(name, Path(name), [Run.at(Path(name), name)]) for name in ("rival", "run")]
    assert "against no opponent" in compare(groups, None).groups[0].notes[-1]
    shutil.rmtree("rival")
    evaluation = coachlite.create_agent(None, coachlite.load_preset("run", evaluate=True)).evaluate(10)
    assert evaluation.opponent == first.last_evaluation.opponent == str(Path("rival").absolute())
    assert "--stochastic" in caplog.text
