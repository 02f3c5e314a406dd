"""Copies that disturb each other are noticed and kept apart, and those that do not are left alone."""

import json
import multiprocessing
import threading
from pathlib import Path

import pytest
import shared_worlds
import yaml
from marks import slow
from running import make_agent, rows, same_weights, tiny, train

import coachlite
from coachlite.environments import shared_state as trial
from coachlite.environments.factory import EnvFactory
from coachlite.errors import PresetError, UserCodeError
from coachlite.experiments.jobs import require_independent_runs
from coachlite.runs.folder import RunFolder

FINDING = "Copies of the environment share state"


@pytest.fixture(autouse=True)
def trials_are_bounded_by_steps(monkeypatch):
    monkeypatch.setattr(trial, "SECONDS", 1e6)
    monkeypatch.setattr(trial, "_MOST_STEPS", 250)


@pytest.fixture
def few_repeats(monkeypatch):
    """Across processes, each repeat starts a worker."""
    monkeypatch.setattr(trial, "_MOST_REPEATS", 1)


@pytest.fixture
def no_trial(monkeypatch):
    return lambda: monkeypatch.delattr(trial.Trial, "finds_sharing")


def preset(name, agent="PPO", **overrides):
    """Evaluation is left to its default, and so is `env.shared_state`."""
    plain = tiny(agent, f"shared_worlds:{name}", **overrides)
    plain["env"].pop("shared_state", None)
    del plain["schedule"]["evaluate_every"]
    return plain


def load(name, **overrides):
    return coachlite.load_preset(preset(name, **overrides))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        slow("OneWorld", {}),
        slow("OneWorld", {"env.kwargs": {"seeded": False}}),
        slow("ClassClock", {"env.num_workers": 2, "env.step_timeout": 200}),
        slow("HiddenClock", {}),
        slow("SharedOnReset", {}),
        slow("SharedKpi", {"env.kpis": {"cost": "last"}}),
        slow("SharedSetting", {"env.evaluation_kwargs": {"length": 10}}),
        slow("InFileOfProcess", {}),
        slow("same_object", {}),
        slow("Game", {"env.type": "PettingZoo"}),
    ],
)
def test_copies_that_share_within_a_process_each_get_their_own(name, overrides, caplog):
    parameters = load(name, env__num_envs=3, schedule__evaluation_envs=4, **overrides)
    assert (parameters.env.shared_state, parameters.env.num_workers) == ("process", 3)
    assert parameters.schedule.evaluation_envs == 1
    assert FINDING in caplog.text


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *[(name, {}) for name in ("Walk", "IgnoresSeed", "RarelySlips", "DrawsFromNumpy", "SeedsRandom")],
        *[(name, {}) for name in ("DrawsFromModule", "SeedsClassGenerator", "Counts", "CyclesThroughDays")],
        *[(name, {}) for name in ("CarriesOver", "RealTime")],
        ("Counts", {"env.info_keys": ["calls"]}),
        ("InFile", {"env.index_kwarg": "index", "env.kwargs": {"own_file": True}}),
        ("Game", {"env.type": "PettingZoo", "env.kwargs": {"shared": False}}),
    ],
)
def test_independent_copies_raise_no_alarm_and_start_no_process(name, overrides, caplog, monkeypatch):
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    parameters = load(name, env__num_envs=3, **overrides)
    assert (parameters.env.shared_state, parameters.env.num_workers) == ("none", 0)
    assert parameters.schedule.evaluate_every
    assert FINDING not in caplog.text


@pytest.mark.slow
def test_a_shared_world_trains_as_independent_copies_do_and_resumes_with_no_trial(no_trial):
    sizes = {"env.num_envs": 2, "schedule.evaluate_every": 100, "agent.learning_rate": 1e-3}
    train(preset("Walk", **sizes), "independent")
    train(preset("ClassClock", **sizes), "shared")
    assert {row["episode_length"] for row in rows("shared")} == {"30"}
    assert rows("shared") == rows("independent")
    no_trial()
    resumed = coachlite.load_preset(preset("ClassClock", **sizes), run_dir="shared", resume=True)
    assert (resumed.env.shared_state, resumed.env.num_workers) == ("process", 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DrawsFromNumpy", "DrawsFromModule"])
def test_the_trial_changes_no_training(name):
    for run_dir, shared_state in (("untried", "none"), ("tried", None)):
        shared_worlds.GENERATOR = shared_worlds.np.random.default_rng(0)
        train(preset(name, env__num_envs=2, env__shared_state=shared_state), run_dir)
    assert same_weights("untried", "tried")


def test_slow_steps_get_a_short_trial(monkeypatch):
    steps, step = [], shared_worlds.Walk.step
    monkeypatch.setattr(shared_worlds.Walk, "step", lambda *given: steps.append(1) or step(*given))
    monkeypatch.setattr(trial, "SECONDS", -1)  # as if the first step had used up the time
    assert load("Walk", env__num_envs=2).env.shared_state == "none"
    assert len(steps) == 9


@pytest.mark.parametrize("overrides", [{"schedule.evaluate_every": 0}, {"env.resume": "restart"}])
def test_one_copy_and_a_real_system_get_no_trial(overrides, no_trial):
    no_trial()
    parameters = load("ClassClock", **overrides)
    assert (parameters.env.shared_state, parameters.schedule.evaluate_every) == (None, 0)


@pytest.mark.slow
def test_a_file_of_a_fixed_name_moves_evaluation_to_the_end(few_repeats, caplog):
    parameters = load("InFile")
    assert (parameters.env.shared_state, parameters.schedule.evaluate_every) == ("machine", 0)
    assert f"{FINDING} across processes" in caplog.text


@pytest.mark.parametrize("key", ["env.num_envs", "schedule.evaluate_every", "schedule.stop_at_return"])
def test_a_second_copy_is_refused_where_the_machine_has_one_state(key):
    with pytest.raises(PresetError, match=f"{key}: {FINDING} across processes.*env.index_kwarg"):
        load("InFile", env__shared_state="machine", **{key: 2})


def test_an_environment_that_cannot_go_to_a_worker_is_evaluated_at_the_end():
    lock = threading.Lock()
    parameters = load("Walk", env__level=lambda: lock and shared_worlds.ClassClock())
    assert (parameters.env.shared_state, parameters.env.num_workers) == ("process", 0)
    assert parameters.schedule.evaluate_every == 0


@pytest.mark.slow
def test_a_batched_environment_with_one_array_is_evaluated_at_the_end():
    parameters = load("OneArray", env__num_envs=4)
    assert (parameters.env.shared_state, parameters.env.num_envs) == ("process", 4)
    assert parameters.schedule.evaluate_every == 0


@pytest.mark.parametrize("name", ["shared_batch", "LoopOverOneWorld"])
def test_a_vector_of_copies_that_share_is_refused(name):
    with pytest.raises(PresetError, match="So do the copies inside this vector environment"):
        load(name, env__batched=True, env__num_envs=4, env__shared_state="process")


@pytest.mark.slow
def test_runs_that_would_use_the_same_file_cannot_train_at_once(few_repeats):
    own_files = {"env.index_kwarg": "index", "env.kwargs": {"own_file": True}, "env.shared_state": "none"}
    in_file = EnvFactory.of(coachlite.load_preset(preset("InFile"), overrides=own_files))
    require_independent_runs(in_file, 1)
    require_independent_runs(EnvFactory.of(load("Walk")), 2)
    with pytest.raises(PresetError, match=r"2 runs cannot train at once. Use --jobs 1"):
        require_independent_runs(in_file, 2)


def test_more_copies_than_a_licence_has_are_refused(monkeypatch):
    monkeypatch.setattr("coachlite.loading.environment_limits._COUNTING_SECONDS", 1e6)
    with pytest.raises(
        PresetError, match=r"env.num_envs: Only 2 copies .* no licence is free.* Set this to 2"
    ):
        load("Licensed", env__num_envs=3)
    with pytest.raises(PresetError, match=r"schedule.evaluate_every: Only 2 copies"):
        load("Licensed", env__num_envs=2, schedule__evaluate_every=100)
    assert load("Licensed", env__num_envs=2).schedule.evaluate_every == 0
    assert load("Licensed", env__kwargs={"seats": 1}).schedule.evaluate_every == 0
    side_by_side = load("Licensed", schedule__evaluation_envs=4, schedule__evaluation_episodes=4)
    assert side_by_side.schedule.evaluation_envs == 1
    assert shared_worlds.Licensed.in_use == 0


def test_a_copy_that_fails_only_in_training_names_the_remedy():
    agent = make_agent(preset("Licensed", env__num_envs=3, env__shared_state="none"), run_dir="run")
    with pytest.raises(UserCodeError, match=r"(?s)Making copy 2 .* lower env.num_envs.*no licence is free"):
        agent.improve()
    agent.close_env()


def auto(name, **env):
    return {"seed": 0, "env": {"level": f"shared_worlds:{name}", **env}, "schedule": {"total_steps": 50_000}}


@pytest.mark.slow
def test_auto_keeps_the_copies_of_one_world_apart():
    parameters = coachlite.load_preset(auto("OneWorld"))
    env, is_evaluated_beside = parameters.env, bool(parameters.schedule.evaluate_every)
    assert env.shared_state == "process"
    assert env.num_workers == env.num_envs or (env.num_envs, is_evaluated_beside) == (1, False)


@pytest.mark.parametrize(
    ("name", "env", "evaluates"),
    [
        ("Licensed", {}, True),
        ("Licensed", {"kwargs": {"seats": 1}}, False),
        ("InFile", {"shared_state": "machine"}, False),
    ],
)
def test_auto_plans_for_the_copies_that_it_can_have(name, env, evaluates):
    parameters = coachlite.load_preset(auto(name, **env))
    assert (parameters.env.num_envs, bool(parameters.schedule.evaluate_every)) == (1, evaluates)


@pytest.mark.slow
def test_what_a_run_found_is_not_taken_for_another_environment():
    train(preset("Walk"))
    other = coachlite.load_preset("run/preset.yaml", overrides={"env.level": "shared_worlds:ClassClock"})
    assert other.env.shared_state == "process"


@pytest.mark.slow
def test_evaluate_keeps_copies_apart_in_a_run_that_never_had_two(cli, monkeypatch):
    train(preset("ClassClock", schedule__evaluate_every=0))
    side_by_side = "--episodes", 3, "--set", "schedule.evaluation_envs=3", "--baseline", "random", "--json"
    result = json.loads(cli("evaluate", "run", *side_by_side).out)
    assert result["returns"] == result["baselines"][0]["returns"] == [30, 30, 30]
    monkeypatch.setattr(RunFolder, "is_training", lambda _: True)
    refusal = cli("evaluate", "run", "--set", "env.shared_state=machine", status=2)
    assert "Evaluating now would disturb the trainer" in refusal.err


@pytest.mark.parametrize("command", [("train", "--seeds", "0,1"), ("tune", "--trials", 2)])
def test_seeds_and_trials_do_not_share_a_machine_wide_state(command, cli):
    search = {"agent.learning_rate": {"low": 1e-4, "high": 1e-2}}
    env = {"level": "shared_worlds:InFile", "shared_state": "machine"}
    Path("p.yaml").write_text(yaml.safe_dump(preset("InFile", search=search) | {"env": env}))
    refusal = cli(command[0], "p.yaml", *command[1:], "--jobs", 2, "--run-dir", "runs", status=2)
    assert "2 runs cannot train at once" in refusal.err
    assert not Path("runs").exists()
