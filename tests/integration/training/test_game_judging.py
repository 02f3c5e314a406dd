"""Traces, scenarios and baselines in games, which go through the same code as a single agent's."""

import csv
from pathlib import Path

import games
import numpy as np
import pytest
from games import game
from gymnasium import spaces
from marks import slow
from running import make_agent

import coachlite
from coachlite.experiments.results.plot import draw_trace


class Piles(games.Nim):
    """`options` may set the number of stones, and the constructor the prize."""

    def __init__(self, prize=1):
        super().__init__()
        self.prize = prize

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.stones = (options or {}).get("stones", self.stones)
        self._offer()

    def move(self, agent, action):
        super().move(agent, action)
        self.rewards = {each: self.prize * reward for each, reward in self.rewards.items()}


class Dials(games.Together):
    """Both agents are paid for `fine` turning its dial to 4, and for `coarse` choosing 1."""

    possible_agents, length = ["fine", "coarse"], 3

    def action_space(self, agent):
        return spaces.Box(2, 6, (2,)) if agent == "fine" else spaces.Discrete(3, start=-1)

    def move(self, actions):
        return dict.fromkeys(self.agents, actions["coarse"] - float(np.abs(actions["fine"] - 4).sum()))


def untrained(level, **overrides):
    return make_agent(game("Nim", env__level=f"{__name__}:{level.__name__}", **overrides))


def trace_rows():
    with Path("steps.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "env", [{}, {"schedule__evaluation_envs": 3}, slow({"env__num_workers": 1, "env__step_timeout": 60})]
)
def test_a_trace_has_every_move_of_the_policy_the_baseline_and_the_opponent(env):
    agent = untrained(Piles, env__kpis={"stones": "last"}, **env)
    arguments = {"opponent": games.takes_one, "baselines": ["random"]}
    evaluation = agent.evaluate(4, trace="steps.csv", **arguments)
    assert evaluation == agent.evaluate(4, **arguments)
    rows = trace_rows()
    for name, returns in (("policy", evaluation.returns), ("random", evaluation.baselines[0].returns)):
        for number, episode_return in enumerate(returns):
            moves = [row for row in rows if (row["policy"], row["episode"]) == (name, str(number))]
            assert [row["step"] for row in moves] == list(map(str, range(len(moves))))
            assert [row["agent"] for row in moves] == [f"player_{step % 2}" for step in range(len(moves))]
            stones = [int(row["obs_0"]) for row in moves]
            assert [int(row["action"]) + 1 for row in moves] == list(-np.diff([*stones, 0]))
            assert [int(row["action_mask_2"]) for row in moves] == [each >= 3 for each in stones]
            assert [row["terminated"] for row in moves] == ["0"] * (len(moves) - 2) + ["1", "1"]
            own = [row for row in moves if row["own_side"] == "1"]
            assert {row["agent"] for row in own} == {f"player_{number % 2}"}
            assert sum(float(row["reward"]) for row in own) == episode_return
            assert [float(row["stones"]) for row in moves] == [*stones[2:], 0, 0]
            assert {row["action"] for row in moves if row["own_side"] == "0"} == {"0"}


def test_a_trace_follows_agents_that_join_and_leave():
    make_agent(game("ComeAndGo")).evaluate(1, trace="steps.csv")
    moves = {
        agent: [
            (int(row["step"]), float(row["reward"]), row["terminated"] + row["truncated"])
            for row in trace_rows()
            if row["agent"] == agent
        ]
        for agent in ("host", "guest")
    }
    assert moves["host"] == [(step, 1, "01" if step == 5 else "00") for step in range(6)]
    assert moves["guest"] == [(2, 0, "00"), (3, 5, "10")]
    (panel,) = draw_trace(Path("steps.csv"), None, ["reward"]).axes
    assert [line.get_ydata().tolist() for line in panel.lines] == [[1] * 6, [0, 5]]


def test_a_game_that_is_cut_off_ends_each_agents_rows():
    untrained(Piles, schedule__evaluation_step_limit=2).evaluate(
        scenarios=[{"options": {"stones": 9}}], trace="steps.csv"
    )
    assert [(row["reward"], row["truncated"]) for row in trace_rows()] == [("0.0", "1"), ("", "1")]


def test_agents_with_different_spaces_share_the_traces_columns_and_get_a_constant_each():
    evaluation = untrained(Dials).evaluate(2, baselines=["constant"], trace="steps.csv")
    (constant,) = evaluation.baselines
    assert (constant.action, constant.returns) == ({"fine": [4, 4], "coarse": 1}, [3, 3])
    moves = {
        (row["agent"], row["action_0"], row["action_1"])
        for row in trace_rows()
        if row["policy"] == "constant"
    }
    assert moves == {("fine", "4.0", "4.0"), ("coarse", "1", "")}


def test_scenarios_give_a_game_its_options_its_arguments_and_the_policys_side():
    scenarios = [
        {"name": "first", "seed": 6, "options": {"stones": 1}, "kwargs": {"prize": 7}},
        {"name": "second", "seed": 3, "options": {"stones": 1}},
    ]
    evaluation = untrained(Piles).evaluate(
        scenarios=scenarios, opponent="random", baselines=[games.takes_one]
    )
    assert [(each.name, each.episode_return) for each in evaluation.scenarios] == [
        ("first", 7),
        ("second", -1),
    ]
    assert (evaluation.wins, evaluation.losses) == (1, 1)
    assert evaluation.baselines[0].returns == [7, -1] and evaluation.baselines[0].paired


def test_baselines_of_one_name_are_told_apart_and_a_misspelt_one_is_refused():
    agent = untrained(Piles)
    evaluation = agent.evaluate(2, opponent="random", baselines=["random", "random"])
    assert [each.name for each in evaluation.baselines] == ["random", "random (2)"]
    with pytest.raises(coachlite.PresetError, match="did you mean 'constant'"):
        agent.evaluate(2, baselines=["constnt"])
