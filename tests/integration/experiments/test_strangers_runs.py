"""A run that was trained elsewhere: the files that it imported are gone, and its `code/` is not to be run."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from games import game
from running import make_agent, tiny, train
from stopping import brief

import coachlite
from coachlite.config import imports
from coachlite.errors import RunError
from coachlite.experiments.estimates.fitted_q import FittedQ
from coachlite.experiments.export.write import export_run
from coachlite.loading.acting import load_for_acting
from coachlite.runs.archive import read_archive, write_archive
from coachlite.training.shareable import shareable_preset, write_uploads

pytestmark = pytest.mark.usefixtures("own_modules_are_forgotten")

THEIRS = """
import gymnasium

def make():
    return gymnasium.make("CartPole-v1")

def wrap(env, key):
    return env

def torso():
    import keras
    return keras.layers.Dense(4)
"""
OBSERVATION = np.zeros(4, np.float32)


@pytest.fixture(autouse=True)
def none_of_their_code_runs():
    yield
    assert not Path("ran").exists()


def received(preset, *, needs_tensorflow=True, **changes):
    """Trains the run `theirs`, and lays `changes` over the sections of its stored preset."""
    Path("project").mkdir()
    Path("project/their_code.py").write_text(THEIRS)
    train(preset | {"imports": ["project/their_code.py"], "schedule.total_steps": 32}, "theirs")
    shutil.rmtree("project")
    imports._forget("their_code")
    Path("theirs/code/their_code.py").write_text(f"open('ran', 'w').close()\n{THEIRS}")
    stored = yaml.safe_load(Path("theirs/preset.yaml").read_text())
    stored |= {
        name: stored[name] | value if isinstance(value, dict) else value for name, value in changes.items()
    }
    Path("theirs/preset.yaml").write_text(yaml.safe_dump(stored))
    for file in Path("theirs").rglob("policy.npz") if needs_tensorflow else ():
        policy = read_archive(file)
        for own in (policy, *policy.get("teams", {}).values()):
            own["description"] = None  # as a CNN's is
        write_archive(file, policy)


def test_an_id_that_their_code_registers_is_not_registered(monkeypatch):
    with monkeypatch.context() as registered:
        registered.setitem(gymnasium.registry, "Theirs-v0", gymnasium.spec("CartPole-v1"))
        received(brief("PPO", "Theirs-v0"), needs_tensorflow=False)
    assert coachlite.load_policy("theirs").act(OBSERVATION) in (0, 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"imports": ["code/their_code.py"]},
        {"env": {"type": "Plant", "level": None, "port": 502}, "exploration": {"type": "Theirs"}},
    ],
    ids=["relative imports", "their own types"],
)
def test_a_bundled_agent_is_built_without_their_code(changes):
    received(brief("PPO", "their_code:make"), **changes)
    assert coachlite.load_policy("theirs").act(OBSERVATION) in (0, 1)


@pytest.mark.slow
def test_their_run_is_exported_without_its_secrets():
    wrappers = [{"type": "their_code:wrap", "kwargs": {"key": "hunter2"}}]
    received(brief("PPO", "their_code:make", env__wrappers=wrappers))
    for name, path in ("onnx", Path("out/policy.onnx")), ("savedmodel", Path("out/policy")):
        assert "their_code:wrap(key=" in json.dumps(export_run("theirs", path, name))
    written = b"".join(file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    assert b"hunter2" not in written and bytes(Path.cwd()) not in written


def test_their_run_is_a_start_and_a_baseline():
    received(brief("PPO", "their_code:make"))
    train(brief("PPO", "CartPole-v1"), init_from="theirs")
    (baseline,) = make_agent(None, run_dir="run", evaluate=True).evaluate(1, baselines=["theirs"]).baselines
    assert baseline.mean_return > 0


@pytest.mark.slow
def test_their_run_is_an_opponent():
    received(game("Nim", "PPO"))
    assert train(game("Nim", "PPO", teams={"player_1": {"policy": "theirs"}})).status == "finished"


@pytest.mark.parametrize(("agent", "level"), [("PPO", "their_code:make"), ("BC", "CartPole-v1")])
def test_a_trackers_copy_opens_where_the_agent_must_be_built(agent, level):
    search = {"env.kwargs.city": {"choices": ["Oslo", "Bergen"]}}
    preset = tiny(agent, level, compute__compile="eager", search=search)
    received(preset, env={"kwargs": {"city": "Oslo"}}, visualization={"mlflow": {"tracking_uri": "/store"}})
    write_uploads(Path("theirs"), Path("download"), [])
    policies = map(coachlite.load_policy, ("download", "theirs"))
    observations = np.random.default_rng(0).normal(size=(20, 4))
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in policies))


def test_their_own_layer_is_run_only_from_the_programs_path():
    received(brief("PPO", "CartPole-v1", network__torso="their_code:torso"))
    with pytest.raises(coachlite.PresetError, match=r"their_code\. The copy in .*code is not run unasked"):
        coachlite.load_policy("theirs")
    assert not Path("ran").exists()
    sys.path.append(str(Path("theirs/code").absolute()))
    assert coachlite.load_policy("theirs").act(OBSERVATION) in (0, 1)
    Path("ran").unlink()


def test_their_own_agent_is_no_baseline_unasked():
    received(brief("PPO", "CartPole-v1"), agent={"type": "Theirs"})
    with pytest.raises(coachlite.PresetError, match="is not run unasked"):
        make_agent(brief("PPO", "CartPole-v1")).evaluate(1, baselines=["theirs"])


def test_their_run_is_estimated_from_a_log(cli, monkeypatch):
    def diverge(self):
        raise RunError("not fitted, to save time")

    monkeypatch.setattr(FittedQ, "fit", diverge)
    received(brief("PPO", "their_code:make"))
    header = "episode,obs_0,obs_1,obs_2,obs_3,action,reward,terminated"
    Path("log.csv").write_text(f"{header}\na,0,0,0,0,0,1,1\nb,0,0,0,1,1,3,1\n")
    done = cli("estimate", "theirs", "--dataset=log.csv", "--json", "--set=agent.discount=0.5")
    assert [json.loads(done.out)[key] for key in ("logged_return", "discount")] == [2, 0.5]


def test_an_agent_is_not_built_with_a_placeholder_for_its_setting():
    Path("download").mkdir()
    preset = {"env": {"level": "CartPole-v1"}, "agent": {"type": "Theirs", "mode": "careful"}}
    Path("download/preset.yaml").write_text(yaml.safe_dump(shareable_preset(preset, [])))
    with pytest.raises(coachlite.PresetError, match=r"line 2: agent\.mode: this value was withheld"):
        load_for_acting(Path("download"), "last", may_run_copies=True)
