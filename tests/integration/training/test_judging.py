"""Baselines and scenarios: every policy meets the same episodes, and the difference has an interval."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from judged import Room, Scripted, steady, track
from marks import slow
from running import train
from stopping import brief
from vectors import MODES

import coachlite
from coachlite.environments.spaces.actions import Actions
from coachlite.evaluation.evaluable import Evaluable
from coachlite.evaluation.scores import paired_difference
from coachlite.policy.baselines import best_constant, repeated

KPIS = {"energy": "sum", "alarms": "sum"}


@pytest.fixture(autouse=True)
def rooms_are_forgotten():
    for record in (Room.made, Room.seeds, Room.taken):
        record.clear()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("judged")):
        train(brief("PPO", "judged:Room", env__kpis=KPIS, imports=["judged"], schedule__total_steps=16))
        return Path("run").absolute()


def against(player, baseline, episodes=6, **arguments):
    return player.evaluate(episodes, baselines=[baseline], **arguments).baselines[0]


def is_zero(result):
    return (result["difference"], result["low"], result["high"]) == (0, 0, 0)


def test_the_interval_is_students_on_the_paired_differences():
    result = paired_difference([11, 22, 33, 7, None], [10, 20, 30, None, 1])
    assert list(vars(result).values()) == pytest.approx(
        [2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5], abs=1e-4
    )


@pytest.mark.slow
def test_for_two_equal_stochastic_policies_the_interval_covers_0_about_95_times_in_100():
    results = [
        against(Scripted("Room", seed=seed, kwargs={"length": 1}), "random", 10) for seed in range(400)
    ]
    assert 0.92 <= np.mean([result.low <= 0 <= result.high for result in results]) <= 0.98  # 2.7 deviations


def test_a_rule_plays_the_policys_episodes_and_the_table_shows_both():
    plain, player = steady(kpis=KPIS).evaluate(6), steady(kpis={"energy": "sum"})
    Room.seeds.clear()
    evaluation = player.evaluate(6, baselines=[track, lambda _: 0.5])
    assert Room.seeds[:6] == Room.seeds[6:12] == Room.seeds[12:18] and len(set(Room.seeds)) == 6
    assert evaluation.returns == plain.returns
    better, same = evaluation.baselines
    assert better.paired and better.low < better.difference < better.high < 0
    assert better.difference == pytest.approx(evaluation.mean_return - better.mean_return)
    assert better.kpi_differences["energy"].difference == pytest.approx(2 - better.kpis["energy"])
    assert is_zero(vars(same))
    assert "|<lambda>|energy|2.000|2.000|0|0to0|" in str(evaluation).replace(" ", "")


@pytest.mark.parametrize("mode", MODES)
def test_in_a_batched_environment_each_copy_has_its_own_rule_and_the_same_start(mode):
    class Counting:
        def reset(self):
            self.steps = 0

        def act(self, observation):
            self.steps += 1
            return observation if self.steps == 1 else 0

    env = {"batched": True, "kwargs": {"mode": mode}, "kpis": {"energy": "sum"}}
    evaluation = steady("rooms", **env).evaluate(5, baselines=[lambda _: [0.5], Counting, Counting(), track])
    same, of_class, of_object, tracking = evaluation.baselines
    assert evaluation.returns == steady("rooms", **env).evaluate(5).returns
    assert is_zero(vars(same)) and same.paired
    assert of_class.returns == of_object.returns and 0 < of_class.kpis["energy"] < tracking.kpis["energy"]
    assert min(tracking.returns) > 0


def test_a_rule_sees_the_observation_before_the_filters_and_its_action_arrives_unrounded():
    def spoiling(observation):
        assert observation.shape == (1,)
        observation[:] = 99
        return 1e-30

    assert against(steady(filters={"frame_stack": 3}, frame_skip=2), spoiling, 1).mean_return > -4
    assert [float(action[0]) for action in Room.taken[4:8]] == [float(np.float32(1e-30))] * 4


@pytest.mark.parametrize("env", [{}, {"batched": True, "kwargs": {"mode": "SameStep"}}])
def test_every_kind_of_baseline_heeds_the_mask_of_a_dict_observation(env):
    def allowed(observation, action_mask):
        assert list(action_mask) == list(observation["action_mask"]) and len(observation["pair"]) == 2
        return [action_mask[:2].argmax(), 1]

    player = Scripted("vectors:shelves" if env else "vectors:Shelf", **env)  # which asserts that they do
    evaluation = player.evaluate(2, baselines=[allowed, "random", "constant"])
    assert [baseline.returns for baseline in evaluation.baselines] == [[3, 3]] * 3


def test_a_rule_that_ignores_the_mask_is_told_so(caplog):
    with pytest.raises(
        coachlite.RunError, match="With baseline <lambda>: The evaluation's environment failed"
    ):
        against(Scripted("vectors:Shelf"), lambda _: [0, 0])
    assert "took action [0 0], which the mask forbids" in caplog.text


def test_the_constant_is_the_best_on_other_episodes():
    scenarios = [{"seed": seed, "options": {"level": 1.3}} for seed in range(3)]
    result = against(steady(), "constant", None, scenarios=scenarios)
    assert result.action == pytest.approx([1.3], abs=0.02)
    assert Room.seeds.count(2) == 2 and len(Room.seeds) > 100


def test_a_constant_of_many_dimensions_is_sought_one_dimension_at_a_time():
    def search(space, target):
        def scores(candidates):
            tried.extend(candidates)
            return [-np.abs(each - target).sum() for each in candidates]

        tried = []
        return best_constant(Actions.of(space), scores), len(tried)

    target = np.linspace(-1, 1, 17)
    best, tried = search(spaces.Box(-1, 1, (17,)), target)
    assert best == pytest.approx(target, abs=0.01) and tried < 18 * 35
    best, tried = search(spaces.MultiDiscrete([9] * 9), np.arange(9))
    assert best.tolist() == list(range(9)) and tried < 10 * 9
    masks = np.array([[1, 0, 0, 1, 1], [0, 1, 1, 1, 0]], bool)
    actions = Actions.of(spaces.MultiDiscrete([3, 2]))
    assert repeated(actions, np.array([1, 1]), 2, masks).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("chance", "is_paired"), [("global", True), ("counter", True), ("nothing", False), ("start only", False)]
)
def test_episodes_are_paired_where_they_can_be_and_otherwise_that_is_said(chance, is_paired, caplog):
    evaluation = steady(kwargs={"chance": chance}).evaluate(4, baselines=lambda _: 0.5)
    assert evaluation.baselines[0].paired == is_zero(vars(evaluation.baselines[0])) == is_paired
    assert ("ignores its seed" in caplog.text) == ("not paired" in str(evaluation)) == (not is_paired)


def test_one_episode_gives_no_interval():
    evaluation = steady().evaluate(1, baselines="random")
    assert evaluation.baselines[0].difference and evaluation.baselines[0].low is None
    assert "One episode gives no interval." in str(evaluation)


def test_an_event_that_only_a_baseline_meets_counts_as_0_for_the_policy(caplog):
    evaluation = steady(kpis=KPIS).evaluate(3, baselines=lambda _: 2)
    assert (evaluation.kpis["alarms"], evaluation.baselines[0].kpis["alarms"]) == (0, 4)
    assert evaluation.baselines[0].kpi_differences["alarms"].difference == -4
    assert not caplog.text


@pytest.mark.parametrize("action", [np.inf, None, np.nan, [0, 0], "up", (np.zeros(1), None)])
def test_an_action_outside_the_space_is_an_error_that_names_the_baseline(action):
    with pytest.raises(
        coachlite.RunError, match=r"baseline <lambda> gave .* outside the action space: contin"
    ):
        against(steady(), lambda _: action)


def test_a_discrete_action_is_a_whole_number_in_range():
    actions = Actions.of(spaces.Discrete(3, start=-1))
    given = [-1, True, 1.0, np.array([0]), 0.5, 2, -2]
    assert [actions.conformed(each) for each in given] == [-1, 1, 1, 0, None, None, None]


def test_a_baseline_that_raises_shows_its_traceback_and_leaves_no_trace():
    with pytest.raises(coachlite.RunError, match=r"(?s)scenario hot: The baseline <lambda> failed.*1 / 0"):
        against(steady(), lambda _: 1 / 0, None, scenarios=[{"name": "hot"}], trace="steps.csv")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ("randm", "There is no baseline randm; did you mean 'random'"),
        ("judged:trak", "did you mean 'track'"),
        ("nowhere:rule", "importing nowhere failed"),
        ("judged:RULES", "must be a function of the observation"),
        (lambda first, second: 0, "must be a function of the observation"),
        (Scripted, "must need no arguments"),
    ],
)
def test_a_baseline_that_cannot_play_is_refused_before_any_episode(baseline, message):
    with pytest.raises(coachlite.PresetError, match=message):
        against(steady(), baseline)
    assert not Room.taken


def test_scenarios_give_seeds_options_and_arguments_to_every_policy():
    player = steady(kpis={"energy": "sum"}, kwargs={"layout": {"doors": 1, "windows": 2}})
    Room.made.clear()
    scenarios = [
        {
            "name": "long",
            "seed": 7,
            "options": {"level": 1.5},
            "kwargs": {"length": 6, "layout": {"doors": 3}},
        },
        {"options": {"level": 0.5}},
        {"seed": 0},
    ]
    evaluation = player.evaluate(scenarios=scenarios, baselines=[track])
    assert [(each.name, each.episode_length, each.kpis) for each in evaluation.scenarios] == [
        ("long", 6, {"energy": 3}),
        ("2", 4, {"energy": 2}),
        ("3", 4, {"energy": 2}),
    ]
    assert [made["layout"] for made in Room.made[:4]] == [{"doors": n, "windows": 2} for n in (3, 1, 3, 1)]
    assert Room.seeds[1:4:2] == [7, 0]
    assert np.subtract(evaluation.returns, evaluation.baselines[0].returns)[:2] == pytest.approx([-6, 0])
    assert re.search(r"Return of track \|\n.*\n\| long +\| +-5.\d+ \| +3.000 \| +0.\d+ \|", str(evaluation))


def test_a_scenario_that_the_environment_cannot_take_is_named():
    with pytest.raises(
        coachlite.RunError, match=r"(?s)With scenario 2: [^.]*failed:.*unexpected keyword argument 'lenght'"
    ):
        steady().evaluate(scenarios=[{}, {"kwargs": {"lenght": 3}}])
    with pytest.raises(coachlite.PresetError, match="There are 2 scenarios"):
        steady().evaluate(5, scenarios=[{}, {}])


def test_the_command_holds_a_run_against_itself_and_a_rule_in_the_working_folder(
    cli, run, own_modules_are_forgotten
):
    Path("house_rules.py").write_text("class Half:\n    def act(self, observation):\n        return 0.5\n")
    Path("cases.csv").write_text("name,options.level\nlow,0\nhigh,1\nusual,\n")
    baselines = [run, run / "checkpoints/best", "house_rules:Half", "house_rules.py:Half"]
    options = [word for baseline in baselines for word in ("--baseline", baseline)]
    result = json.loads(cli("evaluate", run, *options, "--scenarios", "cases.csv", "--json").out)
    assert [each["name"] for each in result["baselines"]] == list(map(str, baselines))
    assert [each["name"] for each in result["scenarios"]] == ["low", "high", "usual"]
    assert [each["episode_return"] for each in result["scenarios"]] == result["returns"]
    itself, best, rule, _ = result["baselines"]
    assert is_zero(itself) and is_zero(best) and is_zero(itself["kpi_differences"]["energy"])
    assert itself["kpis"] == result["kpis"] and rule["kpis"] == {"energy": 2, "alarms": None}
    assert "not both" in cli("evaluate", run, "--scenarios", "cases.csv", "--episodes", 3, status=2).err
    assert "--forever cannot" in cli("evaluate", run, "--baseline", "random", "--forever", status=2).err


def test_a_stochastic_policy_draws_the_same_actions_only_against_its_very_self(cli, run):
    shutil.copytree(run, "twin")
    options = "--stochastic", "--baseline", run, "--baseline", "twin", "--json"
    itself, twin = json.loads(cli("evaluate", run, *options).out)["baselines"]
    assert is_zero(itself) and twin["low"] < twin["high"] and twin["paired"]


@pytest.mark.parametrize(
    ("level", "settings"),
    [
        slow("Pendulum-v1", {"network__recurrent": True, "env__max_episode_steps": 9}),
        slow("CartPole-v1", {"env__filters": {"frame_stack": 3}, "env__frame_skip": 2}),
        slow("CartPole-v1", {"schedule__evaluation_epsilon": 0.5, "env__batched": True}),
        slow("judged:rooms", {"network__recurrent": True, "env__batched": True}),
        slow("vectors:Shelf", {}),
        slow("judged:Room", {"env__num_workers": 1, "env__step_timeout": 60, "env__kpis": KPIS}),
    ],
)
def test_any_policy_against_itself_differs_by_exactly_0(level, settings):
    train(brief("PPO", level, schedule__total_steps=16, imports=["judged", "vectors"], **settings))
    parameters = coachlite.load_preset("run", evaluate=True)
    agent = coachlite.create_agent(None, parameters)
    rule = lambda _, action_mask: [action_mask[1], 0] if "Shelf" in level else 1  # noqa: E731
    evaluation = agent.evaluate(5, baselines=["run", rule], trace="steps.csv")
    itself, bound = evaluation.baselines[0], None if evaluation.distinct_episodes == 1 else 0
    assert (itself.difference, itself.low, itself.high) == (0, bound, bound)
    assert all(each.paired for each in evaluation.baselines)
    assert evaluation.returns == agent.evaluate(5).returns


def test_another_run_keeps_its_own_filters_and_must_fit_the_spaces(run, caplog):
    policy = coachlite.load_policy(run)
    stacked = against(steady(filters={"frame_stack": 2}), policy)
    assert stacked.returns == against(steady(), run).returns and not caplog.text
    with pytest.raises(coachlite.PresetError, match=r"The spaces differ.*the baseline"):
        against(Scripted("Meter"), run)


@pytest.mark.slow
def test_a_video_shows_the_policy_alone_and_its_baselines_meet_the_same_episodes(cli):
    train(brief("PPO", "CartPole-v1", schedule__total_steps=16, env__batched=True, env__max_episode_steps=4))
    options = "evaluate", "run", "--episodes", 2, "--json", "--video"
    cli(*options, "plain.gif")
    (itself,) = json.loads(cli(*options, "judged.gif", "--baseline", "run").out)["baselines"]
    assert itself["paired"] and Path("judged.gif").read_bytes() == Path("plain.gif").read_bytes()


def test_an_evaluate_that_knows_nothing_of_judging_still_serves_the_command(cli, run, monkeypatch):
    def evaluate(self, num_episodes, keep_networks_synced=False, *, deterministic=True, on_episode=None):
        return inherited(self, num_episodes + 1)

    inherited = Evaluable.evaluate
    monkeypatch.setattr(Evaluable, "evaluate", evaluate)
    assert "over 11 episodes" in cli("evaluate", run).out
