"""What each seat of a game learns from."""

import logging
from unittest import mock

import numpy as np
import pettingzoo
import pytest
from games import game
from running import rows, train

import coachlite
from coachlite.environments.games.apis import Simultaneous, api_of
from coachlite.training.game_seating import GameSeating


def diverted_to(note):
    """Gives each step's transitions to `note`, by team, and none to the learners."""
    split = GameSeating.split

    def diverted(seating, *arguments):
        transitions, episodes = split(seating, *arguments)
        if transitions:
            note(dict(transitions))
        return (), episodes

    return mock.patch.object(GameSeating, "split", diverted)


def transitions(preset):
    """Those of the first copy, as (seat, time, reward, next time, ending). It learns nothing."""
    seen = []

    def note(by_team):
        for team in by_team.values():
            for row, observation in enumerate(team["observation"]):
                ending = (
                    "terminated" if team["terminated"][row] else "truncated" * int(team["truncated"][row])
                )
                after = None if ending == "terminated" else team["next_observation"][row, 0]
                if team["seat"][row] < 2:
                    seen.append((observation[1], observation[0], team["reward"][row], after, ending))

    with diverted_to(note):
        train(preset)
    return sorted(seen, key=lambda each: each[:2])


def returns():
    return {float(row["episode_return"]) for row in rows("run")}


@pytest.mark.parametrize("level", ["Scripted", "WithNoLastTurns", "NeverForgets"])
def test_a_transition_runs_to_the_agents_own_next_turn_and_holds_all_reward_since(level):
    assert transitions(game(level, schedule__total_steps=5)) == [
        (0, 0, 1 + 2 + 3, 3, ""),
        (0, 3, 4 + 5, None, "terminated"),  # it learns of the other's last move
        (1, 1, 20, 2, ""),  # the 10 before its first move is no action's doing
        (1, 2, 30 + 40, 4, ""),
        (1, 4, 50, None, "terminated"),
    ]
    assert returns() == {(15 + 150) / 2}


def test_a_time_limit_truncates_the_agents_that_wait_too():
    assert transitions(game("Scripted", env__max_episode_steps=2, schedule__total_steps=2)) == [
        (0, 0, 1 + 2, 2, "truncated"),
        (1, 1, 20, 2, "truncated"),
    ]


@pytest.mark.parametrize(
    ("level", "workers"),
    [("ComeAndGo", 0), ("NeverClears", 0), pytest.param("ComeAndGo", 2, marks=pytest.mark.slow)],
)
def test_an_agent_that_leaves_early_gets_its_last_reward_and_no_bootstrap(level, workers):
    seen = transitions(game(level, env__num_envs=2, env__num_workers=workers, schedule__total_steps=12))
    host = [(0, time, 1, time + 1, "truncated" * (time == 5)) for time in range(6)]
    assert seen == [*host, (1, 2, 0, 3, ""), (1, 3, 5, None, "terminated")]
    assert returns() == {(6 + 5) / 2}


def test_the_return_is_of_the_agents_that_learn_and_each_teams_is_a_signal():
    summary = train(game("Scripted", teams={"b": {"policy": "random"}}, schedule__total_steps=20))
    signals = {row["name"]: float(row["value"]) for row in rows("run", "signals.csv")}
    assert (returns(), signals["a/episode_return"], signals["b/episode_return"]) == ({15}, 15, 150)
    assert (summary.steps, summary.episodes) == (20, 4)
    assert summary.last_evaluation.teams == {"a": 15, "b": 150}


def test_the_loser_of_pettingzoos_own_game_learns_of_the_last_move():
    ends = []

    def note(by_team):
        (team,) = by_team.values()
        assert team["action_mask"][np.arange(len(team["action"])), team["action"]].all()
        if team["terminated"].any():
            ends.append(sorted(team["reward"].tolist()))

    with diverted_to(note):
        train(game("classic/tictactoe_v3"))
    assert [-1, 1] in ends
    assert all(each in ([-1, 1], [0, 0]) for each in ends)


def test_a_converted_environment_gives_what_its_own_conversion_does():
    pytest.importorskip("mpe2")
    made = [pettingzoo.make("parallel", "mpe/simple_tag-v4", max_cycles=4) for _ in range(2)]
    ours, theirs = api_of(made[0]), Simultaneous(made[1])
    assert ours.env is made[0].unwrapped
    np.testing.assert_equal(ours.reset(seed=3), theirs.reset(seed=3))
    for action in range(4):
        actions = dict.fromkeys(theirs.present, action)
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))
    assert not (ours.present or ours.env.agents)


def test_an_illegal_move_still_loses_pettingzoos_own_game():
    api = api_of(pettingzoo.make("aec", "classic/tictactoe-v3"))
    api.reset(seed=0)
    api.step({"player_1": 4})
    assert {each.agent: (each.reward, each.terminated) for each in api.step({"player_2": 4})} == {
        "player_1": (0, True),
        "player_2": (-1, True),
    }


def test_kpis_are_averaged_over_the_agents_and_wrappers_apply():
    wrappers = [{"type": "games:doubled", "kwargs": {"factor": 4}}]
    preset = game("ComeAndGo", env__kpis={"time": "sum"}, env__wrappers=wrappers, schedule__total_steps=6)
    evaluation = train(preset).last_evaluation
    assert (evaluation.mean_return, evaluation.kpis) == (22, {"time": (21 + 2 + 3 + 4) / 2})


@pytest.mark.parametrize(
    ("level", "message"),
    [
        ("NeverRemoves", "a has left, but is still selected"),
        ("Uninvited", "'guest' is not among possible_agents"),
        ("Spoiled", "for guest, the observation holds nan"),
    ],
)
def test_a_breach_of_the_api_is_named(level, message):
    with pytest.raises(coachlite.RunError, match=message):
        train(game(level))


def test_a_run_that_ends_before_its_first_update_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        train(game("Scripted", schedule__total_steps=10))
    assert "has learned nothing" in caplog.text
