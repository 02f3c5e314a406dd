"""`coachlite.train`, and classes, functions, instances and arrays in place of names."""

import collections
import functools
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import simulators
from gymnasium.envs.classic_control import CartPoleEnv
from running import ENVIRON, make_agent, random_log, rows, same_weights, train
from stopping import assert_same_run, brief, resume

import coachlite
from coachlite import PresetError, create_agent, load_policy, load_preset
from coachlite.config.yaml_files import read_document

pytestmark = pytest.mark.usefixtures("own_modules_are_forgotten")

PPO = {"type": "PPO", "rollout_steps_per_env": 16, "epochs": 1, "batch_size": 64}
PRICES = np.array([1.0, 2.0, 4.0])


def fit(env, run_dir="run", steps=32, agent=PPO, schedule=None, **more):
    small = {"seed": 0, "network": {"hidden": [16]}, "compute": {"compile": "eager"}}
    schedule = {"total_steps": steps, "evaluation_episodes": 1} | (schedule or {})
    return coachlite.train(env, agent, run_dir=run_dir, schedule=schedule, **small | more)


def stored(run_dir="run"):
    return read_document(Path(run_dir, "preset.yaml")).data


def played(run_dir="run", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return make_agent(run_dir, evaluate=True, overrides=overrides).evaluate(1).mean_return


class Market(gymnasium.Env):
    """Pays each price in turn."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    closings = 0

    def __init__(self, prices=PRICES, **others):
        self.prices, self.others = prices, others

    @classmethod
    def usual(cls):
        return cls()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.np_random.random(1), {}

    def step(self, action):
        self.day += 1
        return self.np_random.random(1), self.prices[self.day - 1], self.day == len(self.prices), False, {}

    def close(self):
        self.closings += 1


def local_class():
    class Local(Market):
        pass

    return Local


def test_train_gives_the_run_that_the_preset_does():
    train(brief("PPO", "CartPole-v1", imports=[], schedule__total_steps=32), "preset")
    summary = fit("CartPole-v1", schedule={"evaluate_every": 0, "verdict": False})
    assert (summary.status, summary.steps, summary.run_dir) == ("finished", 32, Path("run").absolute())
    assert_same_run("preset", "run")


@pytest.mark.parametrize(
    ("make", "level"),
    [
        (lambda: Market, f"{__name__}:Market"),
        (lambda: Market.usual, f"{__name__}:Market.usual"),
        (local_class, "<missing: class Local>"),
        (lambda: lambda: Market(PRICES), "<missing: lambda>"),
        (lambda: functools.partial(Market, PRICES), "<missing: partial object>"),
        (Market, "<missing: Market object>"),
    ],
)
def test_every_kind_of_level_trains_and_is_recorded(make, level):
    assert fit(make()).last_evaluation.mean_return == 7
    assert stored()["env"]["level"] == level
    assert load_policy("run").act([0.5]) in (0, 1)


@pytest.mark.slow
def test_a_class_with_a_name_brings_its_file_unless_it_is_installed():
    fit(simulators.Walk)
    assert stored()["imports"] == [simulators.__file__] and Path("run/code/simulators.py").is_file()
    assert resume(schedule__total_steps=48).steps == 48
    installed = {"level": CartPoleEnv}
    installed["wrappers"] = [{"type": gymnasium.wrappers.ClipReward, "kwargs": {"max_reward": 1}}]
    preset = load_preset({"env": installed, "agent": PPO}).to_preset()
    assert (preset["env"]["level"], preset["imports"]) == (
        "gymnasium.envs.classic_control.cartpole:CartPoleEnv",
        [],
    )
    assert preset["env"]["wrappers"][0]["type"] == "gymnasium.wrappers.transform_reward:ClipReward"


def test_a_module_that_trains_as_it_is_imported_is_never_imported_again():
    code = f"from {__name__} import Market, fit\nclass Own(Market): pass\nfit(Own)"
    Path("eager.py").write_text(code)
    sys.path.append(str(Path.cwd()))
    __import__("eager")
    assert (stored()["env"]["level"], stored()["imports"]) == ("<missing: class Own>", [])


def test_a_name_in_the_main_module_stands_for_its_object(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Own", local_class(), raising=False)
    assert fit("__main__:Own").last_evaluation.mean_return == 7
    assert stored()["env"]["level"] == "<missing: class Local>"


def test_an_environment_wrapper_class_needs_no_name():
    class Constant(coachlite.EnvironmentWrapper):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, seed=None):
            return 0, {}

        def step(self, action):
            return 0, self.tuning_parameters.env.kwargs["prices"].sum(), True, False, {}

    assert fit({"level": Constant, "kwargs": {"prices": PRICES}}).last_evaluation.mean_return == 7


def test_arguments_arrive_as_they_were_given():
    made = []
    given = {
        "size": (3, 4),
        "space": gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(2)),
        "counts": collections.Counter("aab"),
        "by_cell": {(0, 1): 2.5},
        "nested": {"rate": 0.5, "lock": threading.Lock()},
        "scalar": np.float32(0.5),
        "long": list(range(50_000)),
    }
    fit({"level": lambda **kwargs: made.append(Market(**kwargs)) or made[-1], "kwargs": given})
    assert all(env.others == given for env in made)
    assert {key: type(value) for key, value in made[-1].others.items()} == {
        key: type(value) for key, value in given.items()
    }
    records = stored()["env"]["kwargs"]
    assert records.pop("long").startswith("<missing: list, checksum")
    assert records == {
        "size": [3, 4],
        "space": "<missing: Dict object>",
        "counts": "<missing: Counter object>",
        "by_cell": "<missing: dict object>",
        "nested": {"rate": 0.5, "lock": "<missing: lock object>"},
        "scalar": 0.5,
    }


def test_each_copy_may_change_its_small_array_and_a_large_one_is_shared():
    stock, history, seen = np.ones(3), np.zeros(2_000_000), []

    def make(stock, history):
        seen.append((stock.sum(), history))
        stock -= 1
        return Market()

    fit({"level": make, "kwargs": {"stock": stock, "history": history}, "num_envs": 2})
    assert stock.sum() == 3 and all(total == 3 and shared is history for total, shared in seen)


@pytest.mark.slow
def test_wrappers_take_objects_too():
    doubled = {"type": gymnasium.wrappers.TransformReward, "kwargs": {"func": lambda reward: 2 * reward}}
    wrappers = [doubled, lambda env: gymnasium.wrappers.TimeLimit(env, 2)]
    assert fit({"level": Market, "wrappers": wrappers}).last_evaluation.mean_return == 6
    with pytest.raises(PresetError, match=r"(?s)env.wrappers.0.kwargs.func: <missing.*env.wrappers.1.type"):
        played()
    assert played(env__wrappers=wrappers) == 6
    assert fit({"level": Market, "wrappers": wrappers}, steps=48, resume=True).steps == 48


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{}, {"frame_stack": 2}])
def test_an_instance_is_evaluated_only_at_the_end_and_left_open(filters):
    env = Market()
    fit({"level": env, "filters": filters}, steps=1200, agent=PPO | {"rollout_steps_per_env": 600})
    assert [row["step"] for row in rows("run") if row["phase"] == "test"] == ["1200"]
    assert env.closings == 0


def test_what_a_function_makes_is_closed():
    made = []
    fit(lambda: made.append(Market()) or made[-1])
    assert {env.closings for env in made} == {1}


@pytest.mark.parametrize(
    ("env", "schedule", "key"),
    [
        ({"num_envs": 2}, {}, "env.num_envs"),
        ({"num_workers": 1}, {}, "env.num_workers"),
        ({"kwargs": {"prices": PRICES}}, {}, "env.kwargs"),
        ({"evaluation_kwargs": {"prices": [1]}}, {}, "env.evaluation_kwargs"),
        ({}, {"evaluate_every": 16}, "schedule.evaluate_every"),
        ({}, {"stop_at_return": 7}, "schedule.stop_at_return"),
    ],
)
def test_what_needs_a_second_copy_of_an_instance_is_refused(env, schedule, key):
    with pytest.raises(PresetError, match=rf"^preset: {key}: an instance .* Give its class.*$"):
        fit({"level": Market()} | env, schedule=schedule)


SHARED = Market()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"env": lambda: SHARED}, "the same environment at every call"),
        ({"env": lambda: None}, "must have observation_space"),
        ({"env": lambda prices: Market(prices)}, "missing 1 required positional argument: 'prices'"),
        ({"env": PRICES}, "expected an id, module:Name, a class, a function or an environment"),
        ({"env": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "gives a vector environment"),
        ({"env": {"type": "Doom", "level": local_class()}}, "env.type Doom takes a name"),
        (
            {"env": {"level": Market, "kwargs": {"lock": threading.Lock()}, "num_workers": 1}},
            "env.kwargs.lock cannot",
        ),
        ({"env": Market, "agent": dict}, "agent: expected a name"),
        ({"env": Market, "shedule": {}}, "did you mean 'schedule'"),
        ({"env": Market, "callbacks": [print]}, "must be a class with on_episode_end"),
        ({"env": Market, "callbacks": simulators.Curriculum()}, "callbacks: expected a list"),
    ],
)
def test_bad_arguments_are_explained_and_leave_no_run(arguments, told):
    with pytest.raises(PresetError, match=re.escape(told)):
        fit(**arguments)
    assert not Path("run").exists()


def test_evaluating_and_resuming_ask_for_each_object_again():
    fit({"level": local_class(), "kwargs": {"prices": PRICES}}, callbacks=[simulators.StopAt(999)])
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    asked = r"(?s)env.level: <missing: class Local>.*--set env.level=module:Name.*env.kwargs.prices: <miss"
    with pytest.raises(PresetError, match=asked):
        played()
    with pytest.raises(PresetError, match=asked) as raised:
        resume(schedule__total_steps=48)
    assert "callbacks.0: <missing: StopAt object>" in str(raised.value)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    assert played(env__level=Market(PRICES * 2)) == 14
    assert played(env__level=local_class(), env__kwargs__prices=PRICES * 3) == 21
    by_name = {"env__level": f"{__name__}:Market", "env__kwargs__prices": [1, 2, 4], "callbacks": []}
    assert resume(schedule__total_steps=48, **by_name).steps == 48
    assert played() == 7


@pytest.mark.parametrize("make", [lambda: lambda: simulators.Gusty(), simulators.Gusty])
def test_a_run_with_objects_resumes_exactly(make):
    def go(run_dir, stop):
        callbacks = [simulators.Curriculum(), simulators.StopAt(stop)]
        return fit(make(), run_dir, 96, resume=True, callbacks=callbacks, schedule={"evaluation_episodes": 0})

    go("whole", 999)
    assert go("broken", 30).steps < 96
    assert go("broken", 999).exact_resume
    assert same_weights("whole", "broken") and rows("whole") == rows("broken")


@pytest.mark.slow
def test_resuming_keeps_the_stored_settings_and_refuses_others():
    env = {"level": local_class(), "kwargs": {"prices": PRICES}}
    fit(env | {"normalize_observation": False}, agent=PPO | {"discount": 0.5})
    with pytest.raises(PresetError, match="already holds a run"):
        fit(env)
    with pytest.raises(PresetError, match=r"agent\.discount: the run has 0\.5"):
        fit(env, agent=PPO | {"discount": 0.9}, resume=True)
    with pytest.raises(PresetError, match=r"env\.kwargs\.prices: the run has .*checksum"):
        fit(env | {"kwargs": {"prices": PRICES + 1}}, resume=True)
    assert coachlite.train(env, "PPO", run_dir="run", resume=True, schedule={"total_steps": 48}).steps == 48
    assert (stored()["agent"]["discount"], stored()["env"]["normalize_observation"]) == (0.5, False)


def test_init_from_takes_what_the_weights_depend_on():
    fit({"level": local_class(), "normalize_observation": False}, "first")
    summary = fit(Market(), network={}, init_from="first")
    assert summary.init_from == str(Path("first").absolute())
    assert (stored()["network"]["hidden"], stored()["env"]["normalize_observation"]) == ([16], False)


@pytest.mark.slow
def test_without_a_run_dir_a_run_is_named_after_its_level_and_agent():
    first = fit(local_class(), None, resume=True)
    assert first.run_dir.parent == Path("experiments/Local_PPO").absolute()
    assert fit("CartPole-v1", None, resume=True).run_dir.parent.name == "CartPole-v1_PPO"
    again = fit(local_class(), None, 48, resume=True)
    assert (again.run_dir, again.steps) == (first.run_dir, 48)


def test_an_offline_agent_needs_no_env():
    path = random_log({"env": {"level": "CartPole-v1"}})
    assert fit(None, steps=4, agent="BC", dataset={"path": path}).updates == 4


def test_create_agent_takes_a_gymnasium_environment():
    preset, env = brief("PPO", f"{__name__}:Market", schedule__total_steps=32), Market(PRICES * 2)
    agent = create_agent(env, load_preset(preset, run_dir="run"))
    assert agent.improve().last_evaluation.mean_return == 14
    evaluating = load_preset("run", evaluate=True)
    assert create_agent(Market(PRICES * 3), evaluating).evaluate(1).mean_return == 21
    with pytest.raises(PresetError, match="The spaces differ"):
        create_agent(gymnasium.make("CartPole-v1"), evaluating)
    with pytest.raises(PresetError, match=r"coachlite\.train takes ids, classes and functions"):
        create_agent(Market, evaluating)


NOTEBOOK = """
import gymnasium, numpy as np, coachlite

BONUS = 100

class Market(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prices):
        self.prices = prices

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, BONUS + self.prices.sum(), True, False, {}

class Notes:
    def __init__(self):
        self.file, self.returns = open("notes.txt", "w"), set()

    def on_episode_end(self, run, episode):
        self.returns.add(episode.episode_return)

notes = Notes()
env = {"level": lambda prices: Market(prices), "kwargs": {"prices": np.arange(4.0)}}
env |= {"num_envs": 2, "num_workers": 1}
coachlite.train(
    env, "PPO", run_dir="run", callbacks=[notes], schedule={"total_steps": 32}, compute={"compile": "eager"}
)
assert notes.returns == {106}
"""


@pytest.mark.slow
def test_a_notebook_trains_in_workers_and_its_run_serves_without_it(cli):
    options = {"input": NOTEBOOK, "text": True, "capture_output": True, "timeout": 300}
    result = subprocess.run([sys.executable, "-", "-f", "kernel.json"], env=os.environ | ENVIRON, **options)
    assert result.returncode == 0, result.stderr
    assert not any(b"BONUS" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert load_policy("run").act(0) in (0, 1)
    cli("export", "run", "-o", "policy.onnx")
    cli("plot", "run", "-o", "curve.png")
    assert Path("policy.onnx").stat().st_size and Path("curve.png").stat().st_size
    assert "106" in cli("compare", "run").out
    for asking in (["evaluate", "run"], ["train", "--resume", "--run-dir", "run"]):
        assert "env.level: <missing: lambda> was given from Python" in cli(*asking, status=2).err
    Path("market.py").write_text(
        NOTEBOOK.partition("class Notes")[0] + "make = lambda prices: Market(np.array(prices))"
    )
    again = "--set", "env.level=market.py:make", "--set", "env.kwargs.prices=[1, 2]"
    assert json.loads(cli("evaluate", "run", *again, "--json").out)["mean_return"] == 103


def test_a_lambdas_run_is_not_guessed():
    sections = {
        key: value for key, value in brief("PPO", "CartPole-v1").items() if key not in ("env", "imports")
    }
    coachlite.train(lambda: gymnasium.make("CartPole-v1"), **sections)
    with pytest.raises(coachlite.PresetError, match="resume=True needs run_dir"):
        coachlite.train(lambda: gymnasium.make("CartPole-v0"), resume=True, **sections)
