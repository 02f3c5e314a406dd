"""Off-policy estimates: against numbers worked out by hand, against a known value, and as a command."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import maintenance
import numpy as np
import polars as pl
import pytest
from running import tiny, train
from scipy import stats

from coachlite.config.dataset import DatasetSettings
from coachlite.config.sections import ComputeSettings
from coachlite.datasets.dataset import load_dataset
from coachlite.errors import PresetError, RunError
from coachlite.experiments.estimates import fitted_q
from coachlite.experiments.estimates import report as caveats
from coachlite.experiments.estimates.fitted_q import Features, Fit, FittedQ
from coachlite.experiments.estimates.importance import (
    Estimate,
    ImportanceWeights,
    NoRatios,
    Quantity,
    TargetPolicy,
)
from coachlite.experiments.estimates.report import estimate_policy
from coachlite.policy.exploration.outputs import GaussianAction, PointAction, SquashedGaussianAction

HEADER = "episode,obs,action,reward,terminated"
# Two episodes that terminate, and one that meets the time limit.
THREE = f"{HEADER}\na,0,0,1,0\na,1,1,2,1\nb,0,1,3,1\nc,0,0,0,0\nc,1,0,4,0\n"
RATIOS = np.array([2, 0.5, 1, 1, 2])  # so the weights are 2, 1, 1 at first, and then 1, 1, 2
HALVING = Quantity(discount=0.5, horizon=2)


def load(text, spaces=None, **settings):
    Path("log.csv").write_text(text if isinstance(text, str) else text.write_csv())
    return load_dataset(DatasetSettings(path="log.csv", **settings), spaces)


def recorded(episodes, **options):
    return maintenance.record(episodes, np.random.default_rng(0), **options)


def policy(agent, dataset, stochastic=False):
    return TargetPolicy(agent, dataset, stochastic=stochastic, rng=np.random.default_rng(0))


def report_on(log, stochastic=False):
    agent = maintenance.Mechanic()
    dataset = load(log, agent.spaces)
    quantity = Quantity.of(dataset, maintenance.DISCOUNT)
    return estimate_policy(agent, dataset, quantity, stochastic=stochastic, seed=0)


def test_importance_sampling_by_hand():
    weights = ImportanceWeights(load(THREE), RATIOS, HALVING)
    assert weights.sampling().value == pytest.approx((2 * 1 + 3 + 0) / 4 + 0.5 * (2 + 0 + 2 * 4) / 4)
    assert weights.effective_sample_size == pytest.approx(4**2 / (1 + 1 + 2**2))
    assert ImportanceWeights(load(THREE), RATIOS, Quantity(0.5, 1)).sampling().value == pytest.approx(5 / 4)


def test_doubly_robust_by_hand():
    weights = ImportanceWeights(load(THREE), RATIOS, HALVING)
    estimate = weights.doubly_robust(np.array([1, 2, 3]), np.array([1, -1, 2, 0, 2]), model_margin=0)
    assert estimate.value == pytest.approx(2 + (2 * 1 + 2 + 0) / 4 + 0.5 * (-1 + 0 + 2 * 2) / 4)


def test_with_no_weight_left_doubly_robust_is_the_model_with_its_uncertainty():
    weights = ImportanceWeights(load(THREE), np.zeros(5), HALVING)
    assert weights.doubly_robust(np.full(3, 7), np.ones(5), model_margin=2) == pytest.approx((7, 5, 9))


def test_the_logged_policy_gets_the_mean_return_with_students_interval():
    returns = [1 + 0.5 * 2, 3, 0 + 0.5 * 4]
    interval = stats.t.interval(0.95, 2, np.mean(returns), stats.sem(returns))
    estimate = ImportanceWeights(load(THREE), np.ones(5), HALVING).sampling()
    assert estimate == pytest.approx((np.mean(returns), *interval))


def test_an_episode_that_is_cut_off_early_is_taken_to_go_on_as_the_others_did():
    dataset = load(f"{HEADER}\na,0,0,1,0\na,1,1,2,1\nb,0,1,3,1\nc,0,0,5,0\n")
    assert ImportanceWeights(dataset, np.ones(4), HALVING).sampling().value == pytest.approx(
        np.mean([1 + 0.5 * 2, 3, 5 + 0.5 * 2])
    )
    assert "1 of the 3 episodes were cut off early" in str(list(caveats.about_the_log(dataset, HALVING)))


@pytest.mark.parametrize("ratio", [1e-3, 1e3])
def test_weights_beyond_the_range_of_floats_still_give_the_mean(ratio):
    dataset = load(HEADER + "\na,0,0,1,0" * 500 + "\nb,0,0,3,0" * 500)
    weights = ImportanceWeights(dataset, np.full(1000, ratio), Quantity(1, 500))
    assert (weights.sampling().value, weights.effective_sample_size) == pytest.approx((1000, 2))


def test_the_horizon_is_the_logs_time_limit():
    assert Quantity.of(load(THREE), 0.5) == HALVING
    assert Quantity.of(load(THREE.replace("4,0", "4,1")), 0.5).horizon is None
    with pytest.raises(PresetError, match="cut off after 2"):
        Quantity.of(load(THREE), 0.5, horizon=3)


def test_ratios_of_discrete_actions_by_hand():
    agent = maintenance.Mechanic()
    log = f"{HEADER},action_probability\na,0,0,0,0,0.5\na,2,0,0,0,0.25\na,3,1,0,1,0.1\n"
    assert policy(agent, load(log, agent.spaces)).ratios() == pytest.approx([2, 0, 10])
    assert policy(agent, load(log, agent.spaces), True).ratios() == pytest.approx([1.9, 1.2, 9])


def continuous_policy(output, stochastic=True, bounds=(0, 4)):
    """On a log of one action, 3, which had a density of 0.25."""
    Path("log.csv").write_text(f"{HEADER},action_probability\na,0,3,0,1,0.25\n")
    settings = DatasetSettings(
        path="log.csv", actions="continuous", action_low=bounds[0], action_high=bounds[1]
    )
    dataset = load_dataset(settings, bounded=False)
    agent = SimpleNamespace(spaces=dataset.spaces, choose=lambda seen, how: (how.choose(output, seen), {}))
    return policy(agent, dataset, stochastic)


def test_ratios_of_continuous_actions_are_of_densities_in_the_environments_units():
    mean, log_std = np.array([[0.25]]), np.log([[0.2]])
    plain, squashed = (
        continuous_policy(kind(mean, log_std)) for kind in (GaussianAction, SquashedGaussianAction)
    )
    assert plain.ratios() == pytest.approx([stats.norm(2.5, 0.4).pdf(3) / 0.25])
    below, above = stats.norm(0.25, 0.2).cdf(np.arctanh((np.array([2.999, 3.001]) - 2) / 2))
    assert squashed.ratios() == pytest.approx([(above - below) / 0.002 / 0.25], rel=1e-4)


@pytest.mark.parametrize(
    ("output", "stochastic", "reason"),
    [
        (PointAction(np.zeros((1, 1))), True, "deterministic continuous policy$"),
        (GaussianAction(np.zeros((1, 1)), np.zeros((1, 1))), False, "try --stochastic"),
        (GaussianAction(np.zeros((1, 1)), np.zeros((1, 1))), True, "32% of the policy's actions are clipped"),
    ],
)
def test_a_policy_without_a_density_has_no_ratios(output, stochastic, reason):
    with pytest.raises(NoRatios, match=reason):
        continuous_policy(output, stochastic).ratios()


def test_a_logged_action_beyond_the_policys_bounds_has_no_weight():
    output = SquashedGaussianAction(np.zeros((1, 1)), np.log([[2.0]]))
    assert continuous_policy(output, bounds=(0, 2)).ratios().tolist() == [0]


def test_an_action_that_cannot_vary_has_no_ratios():
    with pytest.raises(NoRatios, match="only one value"):
        continuous_policy(SquashedGaussianAction(*np.zeros((2, 1, 1))), bounds=(3, 3)).ratios()


@pytest.fixture
def plain_graph(monkeypatch):
    """The tests switch off XLA's optimiser, without which a whole fit is slow."""
    monkeypatch.setattr(fitted_q, "ComputeSettings", lambda: ComputeSettings(compile="graph"))


@pytest.fixture
def short_fit(monkeypatch):
    monkeypatch.setattr(fitted_q, "MAX_UPDATES", 400)


@pytest.mark.usefixtures("plain_graph", "short_fit")
def test_fitted_q_by_hand_joins_steps_that_no_episode_took_together():
    """The policy always takes action 1, which earns 2 and then 4. Each episode took it only once."""
    dataset = load(
        HEADER + "".join(f"\na{n},0,1,2,0\na{n},1,0,0,1\nb{n},0,0,0,0\nb{n},1,1,4,1" for n in range(20))
    )
    always, rng = np.ones((1, 80), int), np.random.default_rng(0)
    fit = FittedQ(dataset, Features(dataset, always, always, rng), Quantity.of(dataset, 0.5), rng).fit()
    assert fit.estimate == pytest.approx([2 + 0.5 * 4] * 3, abs=0.05)
    assert fit.errors == pytest.approx(np.zeros(80), abs=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("plain_graph")
@pytest.mark.parametrize(("stochastic", "episodes"), [(False, 4000), (True, 2000)])
def test_on_a_large_log_each_estimator_is_near_the_known_value(stochastic, episodes):
    report = report_on(recorded(episodes), stochastic)
    truth = maintenance.true_value(maintenance.CAREFUL if stochastic else maintenance.CAREFUL.round())
    logged = maintenance.true_value(maintenance.LOGGED)
    assert truth - logged > 0.3
    assert report.logged_return == pytest.approx(logged, abs=0.1)
    for name in ("wis", "fqe", "dr"):
        assert report.estimates[name].value == pytest.approx(truth, abs=0.1), name
        assert 0 < report.estimates[name].margin < 0.15, name
    assert report.warnings == []


@pytest.mark.slow
def test_the_interval_of_importance_sampling_covers_the_known_value():
    agent, truth = maintenance.Mechanic(), maintenance.true_value(maintenance.CAREFUL.round())
    logs, covered = load(recorded(100 * 400), agent.spaces), 0
    ratios, edges = policy(agent, logs).ratios(), np.searchsorted(logs.episode, np.arange(101) * 400)
    for rows in map(slice, edges, edges[1:]):
        steps = {name: values[rows] for name, values in logs.steps.items()}
        dataset = dataclasses.replace(logs, steps=steps, unfinished=logs.unfinished[rows])
        estimate = ImportanceWeights(
            dataset, ratios[rows], Quantity.of(dataset, maintenance.DISCOUNT)
        ).sampling()
        covered += estimate.low <= truth <= estimate.high
    assert 88 <= covered < 100


@pytest.fixture
def diverging(monkeypatch):
    """Also spares a test the fit."""

    def fit(self):
        raise RunError("Learning diverged")

    monkeypatch.setattr(FittedQ, "fit", fit)


@pytest.mark.usefixtures("diverging")
@pytest.mark.parametrize(
    ("make_log", "expected"),
    [
        (lambda: recorded(2000), []),
        (lambda: recorded(20), ["With only 20 episodes", "The effective sample size is", "Left out"]),
        (
            lambda: recorded(2000).with_columns(action_probability=pl.col("action_probability") / 2),
            ["instead of 1. Either the logged probabilities are wrong", "Left out for these reasons: wis."],
        ),
        (
            lambda: recorded(2000, repairs=np.zeros(5)),
            ["an action that the log never took", "The effective sample size is", "instead of 1", "Left out"],
        ),
        (
            lambda: recorded(2000, repairs=np.ones(5)),
            ["never took", "sample size is 0.0 of 2,000", "instead of 1", "There is no wis: by step 2,"],
        ),
        (lambda: recorded(2000).drop("action_probability"), ["the log has no action_probability"]),
    ],
    ids=[
        "sound",
        "few episodes",
        "wrong probabilities",
        "never repairs",
        "always repairs",
        "no probabilities",
    ],
)
def test_a_log_that_cannot_support_an_estimate_draws_warnings(make_log, expected):
    report = report_on(make_log())
    assert report.estimates["fqe"] is report.estimates["dr"] is None
    assert (report.estimates["wis"] is None) == bool(expected)
    others = [warning for warning in report.warnings if "the fit diverged" not in warning]
    assert len(others) == len(report.warnings) - 1 == len(expected), others
    assert all(part in warning for part, warning in zip(expected, others, strict=True)), others


@pytest.mark.parametrize(
    ("value", "earlier", "expected"),
    [(3, 3.1, []), (3, 2, ["fqe has not settled"]), (7, 7, ["fqe diverged"]), (-1, -1, ["fqe diverged"])],
)
def test_a_fit_is_doubted_if_it_still_moves_or_no_rewards_could_give_it(value, earlier, expected):
    fit = Fit(Estimate.around(value, 0), earlier, np.zeros(3), np.zeros(5))
    assert [
        doubt.text.partition(":")[0] for doubt in caveats.about_the_fit(fit, load(THREE), HALVING)
    ] == expected


@pytest.mark.parametrize(
    ("spoiled", "has_wis", "expected"),
    [
        (["fqe"], True, {"fqe"}),
        (["wis"], True, {"wis"}),
        (["fqe"], False, {"fqe", "dr"}),
        (["fqe", "wis"], True, {"wis", "fqe", "dr"}),
    ],
)
def test_doubly_robust_stands_if_either_the_weights_or_the_model_do(spoiled, has_wis, expected):
    found = [caveats.Caveat("", (name,)) for name in spoiled]
    assert caveats.untrusted(found, has_wis=has_wis) == expected


def cloned(log, folder, **dataset):
    """A run with no env."""
    log.write_csv(folder / "log.csv")
    preset = {
        "seed": 0,
        "dataset": {"path": str(folder / "log.csv"), "held_out": 0.5, **dataset},
        "agent": {"type": "BC", "discount": 0.9, "batch_size": 16},
        "network": {"hidden": [8]},
        "schedule": {"total_steps": 4, "evaluate_every": 0},
        "compute": {"compile": "eager"},
    }
    train(preset, folder / "run")
    return SimpleNamespace(run=folder / "run", log=folder / "log.csv")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    log = recorded(200).rename({"obs_0": "wear"})
    return cloned(log, tmp_path_factory.mktemp("clone"), columns={"observation": "wear"})


@pytest.mark.usefixtures("short_fit")
def test_json_of_a_run_without_an_environment(cli, clone):
    result = cli("estimate", clone.run, "--dataset", clone.log, "--stochastic", "--unreliable", "--json")
    report = json.loads(result.out)
    assert report["logged_return"] == pytest.approx(load(recorded(200)).returns(0.9).mean())
    assert 1 <= report["effective_sample_size"] < report["episodes"] == 200
    assert list(report["estimates"]) == ["wis", "fqe", "dr"]
    assert all(found["low"] < found["value"] < found["high"] for found in report["estimates"].values())
    assert "The policy learned from these episodes" in report["warnings"][-1]
    assert all(warning in result.err for warning in report["warnings"])


@pytest.mark.usefixtures("diverging")
def test_options_choose_the_episodes_and_the_quantity(cli, clone):
    options = "--discount=0", "--horizon=3", "--json"
    report = json.loads(cli("estimate", clone.run, "--dataset", clone.log, *options).out)
    assert (report["episodes"], report["discount"], report["horizon"]) == (100, 0, 3)
    assert report["logged_return"] == pytest.approx(load(recorded(200)).split(0.5)[1].returns(0).mean())
    assert report["estimates"]["fqe"] is None
    assert "learned from" not in str(report["warnings"])


@pytest.mark.slow
@pytest.mark.usefixtures("plain_graph", "short_fit")
def test_without_probabilities_there_is_fqe_even_where_actions_exceed_those_trained_on(cli, tmp_path):
    """Every episode is two rewards of 1, whatever the actions."""
    rng, row = np.random.default_rng(0), np.arange(200)
    log = pl.DataFrame(
        {
            "episode": row // 2,
            "obs": row % 2,
            "action": rng.uniform(-1, 1, 200),
            "reward": 1,
            "terminated": row % 2,
        }
    )
    run = cloned(log, tmp_path).run
    log.with_columns(lever=1.5 * pl.col("action")).drop("action").write_csv("wider.csv")
    result = cli("estimate", run, "--dataset", "wider.csv", "--set", "dataset.columns.action=lever")
    heading, logged, wis, fqe, dr, size = (line.split() for line in result.out.splitlines())
    assert " ".join(heading).startswith("Return of a whole episode at discount 0.9, from 100 episodes")
    assert (float(logged[-1]), float(fqe[4])) == pytest.approx((1.9, 1.9), abs=0.05)
    assert wis[-1] == dr[-1] == size[-1] == "none"
    assert "There is no wis or dr: they need each logged action's probability" in result.err


@pytest.mark.usefixtures("diverging")
def test_a_log_that_has_grown_is_not_taken_for_unseen_episodes(cli, tmp_path):
    run = cloned(recorded(10), tmp_path).run
    recorded(20).write_csv("log.csv")
    assert "not known which episodes are new" in cli("estimate", run, "--dataset=log.csv", status=2).err
    assert "may be too high" in cli("estimate", run, "--dataset=log.csv", "--unreliable").err
    assert "has since changed" in cli("estimate", run, "--dataset=log.csv", "--held-out", status=2).err
    recorded(20).write_csv("other.csv")
    assert "too high" not in cli("estimate", run, "--dataset=other.csv").err


def barely_trained(agent, **overrides):
    settings = {"env__normalize_observation": True, "schedule__total_steps": 32, "compute__compile": "eager"}
    train(tiny(agent, "probes:Wander", **settings, **overrides))


@pytest.mark.slow
@pytest.mark.usefixtures("diverging")
@pytest.mark.parametrize(("agent", "continuous"), [("DQN", False), ("SAC", True)])
def test_on_a_policys_own_episodes_all_weights_are_equal(cli, agent, continuous):
    """So `collect` and `estimate` agree on masks, normalisation and the units of densities."""
    barely_trained(agent, env__kwargs={"continuous": continuous})
    cli("collect", "run", "--episodes=6", "--stochastic", "-o", "own")
    report = json.loads(cli("estimate", "run", "--dataset=own", "--stochastic", "--json").out)
    assert report["effective_sample_size"] == pytest.approx(6, rel=1e-4)
    assert report["estimates"]["wis"]["value"] == pytest.approx(report["logged_return"], rel=1e-3)
    assert "ratios average" not in str(report["warnings"])


@pytest.mark.slow
def test_a_recurrent_policy_is_refused(cli, clone):
    barely_trained("PPO", network__recurrent=True, agent__rollout_steps_per_env=16, agent__epochs=1)
    assert "A recurrent policy cannot" in cli("estimate", "run", "--dataset", clone.log, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset=nowhere.csv"], "There is no dataset nowhere.csv"),
        (["--dataset=other.csv", "--held-out"], "The run did not learn from"),
        (["--dataset=other.csv", "--set=dataset.held_out=0.2"], "the run decides what is held out"),
        (["--dataset=one.csv"], "needs at least 2 episodes"),
        (["--dataset=same.csv"], "are the same, which gives no interval"),
        (["--dataset=other.csv", "--horizon=11"], "cut off after 10"),
        (["--dataset=other.csv", "--discount=nan"], "--discount"),
        (["--dataset=other.csv", "--set=dataset.decimel=comma"], "decimal"),
        (
            ["--dataset=other.csv", "--set=dataset.columns.observation=[wear, action_probability]"],
            "where 1 are needed",
        ),
    ],
)
def test_bad_input_is_refused(cli, clone, arguments, message):
    recorded(9).rename({"obs_0": "wear"}).write_csv("other.csv")
    recorded(1).rename({"obs_0": "wear"}).write_csv("one.csv")
    Path("same.csv").write_text("episode,wear,action,reward,terminated\na,0,1,2,1\nb,0,1,2,1\n")
    assert message in cli("estimate", clone.run, *arguments, status=2).err


@pytest.mark.usefixtures("diverging")
def test_an_earlier_releases_rules_read_only_the_runs_own_log(cli, tmp_path):
    log = recorded(8).with_columns(obs_unread=0)
    run = cloned(log, tmp_path, strict=False).run
    log.write_csv("moved.csv")
    for arguments in ["--dataset=log.csv"], ["--dataset=moved.csv", "--held-out"]:
        assert json.loads(cli("estimate", run, *arguments, "--json").out)["episodes"] == 4
    recorded(9).with_columns(obs_unread=0).write_csv("new.csv")
    assert "not clear where obs_unread belongs" in cli("estimate", run, "--dataset=new.csv", status=2).err
