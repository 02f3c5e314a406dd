"""Which episodes a run's evaluations play, and which the commands that judge it afterwards."""

import shutil
from pathlib import Path

import pytest
from marks import slow
from running import TESTS, make_agent, rows, train
from stopping import brief, resume, train_until

import coachlite
from coachlite.experiments.seeds import final_evaluation
from coachlite.system.seeds import derive_seed

GLOBALS = {"env__kwargs": {"from_globals": True}}


def lottery(level="lotteries:Lottery", **overrides):
    schedule = {"schedule__evaluate_every": 32, "schedule__evaluation_episodes": 6}
    return brief(level=level, agent__train_every=96, **schedule | overrides)


def draws(run_dir="run"):
    """Each evaluation's returns."""
    by_step = {}
    for row in rows(run_dir):
        if row["phase"] == "test":
            by_step.setdefault(row["step"], []).append(round(float(row["episode_return"]), 5))
    return list(by_step.values())


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"schedule__evaluation_envs": 4},
        GLOBALS,
        slow(GLOBALS | {"env__num_workers": 1, "env__max_restarts": 1}),
        {"level": "lotteries:Lotteries"},
        GLOBALS | {"level": "lotteries:Lotteries", "schedule__evaluation_envs": 2},
    ],
)
def test_every_evaluation_plays_the_same_episodes(overrides):
    summary = train(lottery(**overrides))
    first, *others = draws()
    assert len(set(first)) == 6 and others == [first, first]
    assert summary.best_evaluation == summary.last_evaluation


def test_they_last_through_a_resume_and_differ_between_seeds():
    train_until(40, lottery())
    resume(schedule__evaluation_envs=3)
    train(lottery(seed=1), "other")
    assert draws() == [draws()[0]] * 3
    assert not set(draws()[0]) & set(draws("other")[0])


@pytest.mark.parametrize("level", ["lotteries:Lottery", "lotteries:Lotteries"])
def test_a_restart_changes_none_of_them(level):
    agent = make_agent(lottery(level, env__max_restarts=1, schedule__evaluation_envs=6))
    unbroken = agent.evaluate(6).returns
    assert min(unbroken) < 0.5 < max(unbroken)  # so the crash comes when some are over, and some are not
    Path("crash").touch()
    assert agent.evaluate(6).returns == unbroken and not Path("crash").exists()


def test_a_run_is_judged_on_episodes_that_neither_chose_its_best_nor_stopped_it():
    summary = train(lottery(schedule__stop_at_return=0))
    assert summary.stop_reason == "stop_at_return"
    best = make_agent(None, run_dir="run", evaluate=True, checkpoint="best")
    for judged in (best.evaluate(20), final_evaluation(summary)):
        assert not set(judged.returns) & set(summary.best_evaluation.returns)


def test_fresh_seeds_are_those_of_the_first_release():
    train(lottery(schedule__evaluation_seeds="fresh"))
    env = make_agent(lottery()).env
    for step, returns in zip((32, 64, 96), draws(), strict=True):
        env.reset(seed=derive_seed(derive_seed(0, "evaluation", step), 0))
        assert returns[0] == pytest.approx(env.env.unwrapped.prize, abs=1e-5)


def test_a_stored_run_keeps_drawing_fresh_ones():
    short = TESTS / "stored_runs/format-1-short"
    shutil.copytree(short / "defaults", "run")
    for source in (None, short / "defaults.yaml"):
        assert coachlite.load_preset(source, run_dir="run", resume=True).schedule.evaluation_seeds == "fresh"
    with pytest.raises(coachlite.PresetError, match="the run has 'fresh'"):
        resume(schedule__evaluation_seeds="fixed")
