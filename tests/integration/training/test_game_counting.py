"""What a game's returns, KPIs, wins and intervals come to, on games with known answers."""

import games
import numpy as np
import pytest
from games import game
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec
from running import make_agent, rows, train
from stopping import assert_same_run, resume, train_until

import coachlite
from coachlite.environments.games.apis import api_of

KPIS = {"env__kpis": {"cost": "sum", "round": "mean"}}


def playing(level, **overrides):
    """A preset for a class or a function of this file."""
    return game("Nim", env__level=f"{__name__}:{level.__name__}", **overrides)


class Rounds(games.Together):
    """Three agents each get 1, and report a cost of 1, for ten rounds."""

    possible_agents, length = ["a", "b", "c"], 10

    def move(self, actions):
        return dict.fromkeys(self.agents, 1)

    def report(self, agent):
        return {"cost": 1, "round": self.time}

    def reset(self, seed=None, options=None):
        observations, _ = super().reset(seed)
        return observations, {agent: self.report(agent) for agent in observations}

    def step(self, actions):
        *rest, infos = super().step(actions)
        return *rest, {agent: self.report(agent) for agent in infos}


def rounds_in_turns():
    return parallel_to_aec(Rounds())


class RoundsByMove(games.Turns):
    """The same in turns, where only the agent that has just moved has an `info`."""

    possible_agents = ["a", "b", "c"]
    metadata = {"is_parallelizable": True}

    def observe(self, agent):
        return np.zeros(2, np.float32)

    def move(self, agent, action):
        self.rewards[agent] = 1
        self.infos = {each: {} for each in self.agents} | {agent: {"cost": 1, "round": (self.time + 2) // 3}}
        self.agent_selection = self.agents[self.time % 3]
        if self.time == 30:
            self.end()


class RunningTotals(RoundsByMove):
    """It never zeroes `_cumulative_rewards`, and cannot be replayed."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        super().reset(seed)

    def observe(self, agent):
        return np.array([self.episodes, 0], np.float32)

    def move(self, agent, action):
        self._cumulative_rewards[agent] = (self.time - 1) // 3
        super().move(agent, action)

    get_state, set_state = games.SavedNim.get_state, games.SavedNim.set_state


class Foe(Rounds):
    def report(self, agent):
        return {"cost": 10 * (agent == "c"), "is_success": agent != "c"}


class OnlyTheFoeReports(Rounds):
    def report(self, agent):
        return {"cost": 10, "is_success": False} if agent == "c" else {"is_success": True}


def finished(level, **overrides):
    """The training episodes' KPIs as they are logged, and the evaluation's episode."""
    episodes = []
    preset = playing(level, schedule__total_steps=30, agent__rollout_steps_per_env=64, **overrides)
    train(preset)
    make_agent(None, run_dir="run", evaluate=True).evaluate(1, on_episode=episodes.append)
    logged = {(row["name"], float(row["value"])) for row in rows("run", "signals.csv")}
    return {each for each in logged if each[0] in ("kpi/cost", "info/is_success")}, episodes[0]


@pytest.mark.parametrize("level", [Rounds, rounds_in_turns, RoundsByMove, RunningTotals])
def test_returns_and_kpis_are_the_same_in_every_form(level):
    logged, episode = finished(level, **KPIS)
    assert logged == {("kpi/cost", 10)}
    assert (episode.episode_return, episode.kpis) == (10, {"cost": 10, "round": 5.5})


@pytest.mark.parametrize("level", [Foe, OnlyTheFoeReports])
def test_a_fixed_team_counts_in_no_kpi(level):
    logged, episode = finished(level, teams={"c": {"policy": "random"}}, env__kpis={"cost": "sum"})
    assert logged == {("kpi/cost", 0), ("info/is_success", 1)}
    assert episode.info == {"kpi/cost": 0, "is_success": 1}


def test_against_an_opponent_the_kpis_are_of_the_policys_seat():
    episodes = []
    agent = make_agent(playing(Foe, env__kpis={"cost": "sum"}))
    agent.evaluate(3, opponent="random", on_episode=episodes.append)
    assert [(each.kpis["cost"], each.info["is_success"]) for each in episodes] == [(0, 1), (0, 1), (100, 0)]


def test_running_totals_are_right_at_a_time_limit():
    assert make_agent(playing(RunningTotals, env__max_episode_steps=12)).evaluate(1).mean_return == 4


@pytest.mark.slow
def test_running_totals_and_kpis_resume_within_an_episode():
    preset = playing(RunningTotals, schedule__total_steps=60, **KPIS)
    train(preset, "whole")
    train_until(44, preset)
    assert resume().exact_resume
    assert_same_run("whole", "run")
    assert {float(row["episode_return"]) for row in rows("run")} == {10}
    assert {float(row["value"]) for row in rows("run", "signals.csv") if row["name"] == "kpi/cost"} == {10}


class LateBonus(games.Together):
    """`c` leaves at once, and all three are paid at the end."""

    possible_agents, length, leaving = ["a", "b", "c"], 3, ["c"]

    def move(self, actions):
        return dict.fromkeys(self.possible_agents, 10 * (self.time == 3))


class PaysInLastTurns(games.Scripted):
    def _was_dead_step(self, action):
        super()._was_dead_step(action)
        self.rewards = dict.fromkeys(self.agents, 7)
        self._accumulate_rewards()


def returns_of(env):
    api, returns = api_of(env), {}
    arrivals = api.reset(seed=0)
    while True:
        for each in arrivals:
            returns[each.agent] = returns.get(each.agent, 0) + each.reward
        if not api.present:
            return returns
        arrivals = api.step({each.agent: 0 for each in arrivals if each.agent in api.present})


@pytest.mark.parametrize(
    "make",
    [LateBonus, lambda: parallel_to_aec(LateBonus()), lambda: aec_to_parallel(parallel_to_aec(LateBonus()))],
)
def test_paying_an_agent_that_has_left_is_refused(make):
    with pytest.raises(coachlite.PresetError, match="c was paid while it was not in the game"):
        returns_of(make())


def test_a_game_may_pay_in_a_last_turn():
    assert returns_of(PaysInLastTurns()) == {"a": 15, "b": 150 + 7}


class Crossed(games.Doubles):
    """The names suggest the wrong sides."""

    possible_agents = ["striker_0", "keeper_0", "striker_1", "keeper_1"]


class Shaped(games.Together):
    """Seats 0 and 2 play against 1 and 3, and each pays a little for its own action."""

    possible_agents = ["player_0", "player_1", "player_2", "player_3"]

    def move(self, actions):
        outcome = self.rng.choice([-1, 1]) * np.array([1, -1, 1, -1])
        return {agent: outcome[seat] - 0.01 * actions[agent] for seat, agent in enumerate(self.agents)}


class OneAgainstTwo(games.Together):
    possible_agents = ["player_0", "player_1", "player_2"]

    def move(self, actions):
        return dict(zip(self.agents, np.array([[1, 0, 0], [0, 1, 1]])[self.rng.integers(2)], strict=True))


class HighestWins(games.Together):
    """Everyone for itself, with many ties."""

    possible_agents = ["north", "south", "east", "west"]

    def move(self, actions):
        return {agent: float(action == max(actions.values())) for agent, action in actions.items()}


@pytest.mark.parametrize(
    ("level", "sides"),
    [
        (Crossed, (("striker_0", "keeper_0"), ("striker_1", "keeper_1"))),
        (Shaped, (("player_0", "player_2"), ("player_1", "player_3"))),
        (OneAgainstTwo, (("player_0",), ("player_1", "player_2"))),
        (HighestWins, None),
        (Rounds, None),
    ],
)
def test_self_play_finds_the_partners(level, sides):
    assert coachlite.load_preset(playing(level, self_play={})).self_play.sides == sides


@pytest.mark.parametrize("self_play", [{}, True])
def test_a_run_resumes_with_the_sides_that_were_found(self_play):
    preset = game("Bridge", self_play=self_play, schedule__total_steps=6)
    train_until(3, preset)
    assert train(preset, resume=True).steps == 6


def test_without_self_play_unnamed_partners_are_refused_and_rivals_are_not():
    advice = r"self_play.sides=\[\[north, south\], \[east, west\]\]"
    with pytest.raises(coachlite.PresetError, match=advice):
        coachlite.load_preset(game("Bridge", expect__opponent="random"))
    with pytest.raises(coachlite.PresetError, match=advice):
        make_agent(game("Bridge")).evaluate(4, opponent="random")
    assert make_agent(playing(HighestWins)).evaluate(20, opponent="random").episodes == 20


class Counting(games.Turns):
    """Two players take five turns each. Action 0 earns 1, and each sees the latest action."""

    possible_agents = ["a", "b"]

    def observe(self, agent):
        return np.array([self.time, self.latest if self.time else 0], np.float32)

    def move(self, agent, action):
        self.latest, self.rewards[agent] = action, float(action == 0)
        self.agent_selection = self.agents[self.time % 2]
        if self.time == 10:
            self.end()


def first(observation):
    return 0


def test_greedy_games_that_repeat_give_no_interval(caplog):
    agent = make_agent(playing(Counting))
    evaluation = agent.evaluate(12, opponent=lambda seen: int(seen[0]) % 3, baselines=["random"])
    assert (evaluation.distinct_episodes, evaluation.baselines[0].low) == (2, None)
    assert "one game was repeated" in caplog.text
    assert agent.evaluate(12, opponent="random", baselines=["random"]).baselines[0].low is not None


def test_a_cut_game_is_no_win_draw_or_loss():
    agent = make_agent(playing(Counting, schedule__evaluation_step_limit=4))
    evaluation = agent.evaluate(6, opponent="random", baselines=["random"])
    assert (evaluation.cut_episodes, evaluation.wins, evaluation.draws, evaluation.losses) == (6, 0, 0, 0)
    assert (evaluation.baselines[0].cut_episodes, evaluation.baselines[0].low) == (6, None)


def test_policy_baseline_and_opponent_take_random_actions_alike():
    train(playing(Counting, schedule__total_steps=10, schedule__evaluation_epsilon=0.5))
    policy = coachlite.load_policy("run")
    agent = make_agent(None, run_dir="run", evaluate=True)
    evaluation = agent.evaluate(10, opponent="random", baselines=["run", lambda seen: policy.act(seen)])
    assert [each.returns for each in evaluation.baselines] == [evaluation.returns] * 2
    assert len(set(evaluation.returns)) > 1
    # Without random actions, this opponent would get all five in every game, and never lose.
    assert agent.evaluate(100, opponent=first).wins > 0


def test_a_run_that_was_trained_behind_other_wrappers_is_refused():
    skipping = {"type": "pettingzoo.utils.wrappers:FrameSkipV1", "kwargs": {"num_frames": 2}}
    train(playing(Counting, schedule__total_steps=10, env__wrappers=[skipping]))
    agent = make_agent(playing(Counting))
    for role, players in {"opponent": {"opponent": "run"}, "baseline": {"baselines": ["run"]}}.items():
        with pytest.raises(coachlite.PresetError, match=f"The {role} run was trained with other"):
            agent.evaluate(2, **players)
    with pytest.raises(coachlite.PresetError, match=r"The opponent .*run was trained with other"):
        train(playing(Counting, schedule__total_steps=10, expect__opponent="run"), run_dir="next")
    assert make_agent(None, run_dir="run", evaluate=True).evaluate(2, opponent="run").episodes == 2
