"""What `load_policy` and `evaluate` import, and what they leave as it was. Each check is a new process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from running import ENVIRON, TESTS, make_agent, tiny, train

import coachlite
from coachlite.experiments.run import opened_agent
from coachlite.loading.load import load_for_evaluating
from coachlite.runs.checkpoints import Checkpoints

STORED = TESTS / "stored_runs"
# A user's program has none of the variables that coachlite and TensorFlow set. The machine's own must stay:
# OPENBLAS_CORETYPE, for one, selects the matrix kernels, and each kernel rounds its sums differently.
HOST = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("TF", "KERAS")) and name != "OPENBLAS_NUM_THREADS"
}

LOAD = """
import ctypes, gc, json, logging, os, random, sys
import gymnasium, numpy as np

calls = []
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and "mallopt" in given and calls.append(1))
for name in ("dup2", "sched_setscheduler"):
    setattr(os, name, lambda *given, name=name: calls.append(name))

def host():
    logger = logging.getLogger("coachlite")
    return {
        "environ": dict(os.environ),
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "random": hash((random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2])),
        "path": list(sys.path),
        "logging": repr([logging.root.level, logging.root.handlers, logger.level, logger.handlers]),
        "calls": list(calls),
    }

before = host()
from coachlite import load_policy
load_policy("run").act(np.zeros(json.loads(sys.argv[1]), sys.argv[2]))
report = {"before": before, "after": host(), "modules": list(sys.modules), "ids": list(gymnasium.registry)}
if tf := sys.modules.get("tensorflow"):
    pools = tf.config.threading
    report["threads"] = [pools.get_intra_op_parallelism_threads(), pools.get_inter_op_parallelism_threads()]
print(json.dumps(report))
"""
EVALUATE = """
import sys
from coachlite.cli.main import exit_status
status = exit_status()
sys.exit(status or ("tensorflow" in sys.modules and "TensorFlow was imported"))
"""


def python(script, *arguments, status=0, **variables):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(
        command, env=HOST | ENVIRON | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == status, done.stderr
    return done


def loaded(shape=(4,), dtype="float32"):
    report = json.loads(python(LOAD, json.dumps(shape), dtype).stdout)
    return report | {"packages": {name.partition(".")[0] for name in report["modules"]}}


def untrained(preset):
    train(preset | {"schedule.total_steps": 32, "agent.epochs": 1, "compute.compile": "eager"})


def test_a_dense_policy_loads_without_tensorflow_or_the_presets_imports(own_modules_are_forgotten):
    Path("heavy.py").write_text("import tensorflow\n")
    untrained(tiny("PPO", network__recurrent=True, env__filters__frame_stack=2, imports=["heavy.py"]))
    report = loaded()
    assert not {"tensorflow", "keras", "heavy"} & report["packages"]
    assert report["after"] == report["before"]


def test_a_policy_without_filters_needs_only_its_checkpoint():
    untrained(tiny("PPO"))
    Path("run/preset.yaml").unlink()
    assert not {"pydantic", "yaml", "polars", "scipy"} & loaded()["packages"]


@pytest.mark.slow
def test_an_id_that_the_imports_register_can_still_be_made(own_modules_are_forgotten, monkeypatch):
    Path("own.py").write_text(
        "import gymnasium\ngymnasium.register('Own-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
    )
    monkeypatch.setitem(sys.modules["gymnasium"].registry, "Own-v0", None)  # so that it is removed afterwards
    del sys.modules["gymnasium"].registry["Own-v0"]
    untrained(tiny("PPO", "Own-v0", imports=["own.py"]))
    assert "Own-v0" in loaded()["ids"]
    for file in ("own.py", "run/code/own.py"):
        Path(file).write_text("import a_simulator_that_is_absent\n")
    assert "Own-v0" not in loaded()["ids"]


def test_a_run_of_an_earlier_release_loads_without_tensorflow():
    shutil.copytree(STORED / "format-1/dqn", "run")
    assert "tensorflow" not in loaded()["packages"]


@pytest.mark.slow
def test_falling_back_to_tensorflow_leaves_the_host_alone():
    untrained(tiny("PPO", "images:Lamp"))
    report = loaded((36, 36), "uint8")
    assert report["threads"] == [0, 0]
    assert report["after"] == report["before"]


def test_evaluate_gives_the_agents_returns_without_tensorflow():
    untrained(tiny("PPO", "Pendulum-v1", network__recurrent=True))
    arguments = [
        "evaluate",
        "run",
        "--episodes",
        "2",
        "--stochastic",
        "--set",
        "env.max_episode_steps=7",
        "--json",
    ]
    agent = make_agent(None, run_dir="run", evaluate=True, overrides={"env.max_episode_steps": 7})
    expected = agent.evaluate(2, deterministic=False).returns
    assert json.loads(python(EVALUATE, *arguments).stdout)["returns"] == expected


@pytest.mark.parametrize("name", ["defaults", "normalized", "offline", "prioritized", "recurrent"])
def test_a_run_of_an_earlier_release_evaluates_as_its_agent_does(name):
    shutil.copytree(STORED / "format-1-short" / name, "run")
    parameters = load_for_evaluating(Path("run").absolute(), {}, "last")
    assert parameters.agent is None
    agent = make_agent(None, run_dir="run", evaluate=True)
    with opened_agent(parameters) as player:
        assert player.evaluate(2, deterministic=False) == agent.evaluate(2, deterministic=False)


@pytest.mark.parametrize("override", [{"agent.discount": 0.5}, {"network.activation": "elu"}])
def test_an_override_of_the_agents_sections_is_left_to_the_agent(override):
    shutil.copytree(STORED / "format-1/ppo", "run")
    assert load_for_evaluating(Path("run").absolute(), override, "last").agent.type == "PPO"


def test_a_stored_policy_takes_up_newer_checkpoints():
    untrained(tiny("PPO"))
    checkpoints, steps = Checkpoints(Path("run")), []

    def save_newer(episode):
        steps.append(episode.step)
        checkpoints.save(episode.step + 1, checkpoints.load_policy() | {"step": episode.step + 1}, {}, keep=1)

    with opened_agent(load_for_evaluating(Path("run").absolute(), {}, "last")) as player:
        player.evaluate(3, keep_networks_synced=True, on_episode=save_newer)
    assert steps == [32, 33, 34]


@pytest.mark.slow
def test_training_from_python_honours_compute_and_leaves_the_rest_alone():
    Path("preset.yaml").write_text(yaml.safe_dump(tiny("PPO", compute={"threads": 2})))
    script = (
        "import gc, os, gymnasium, coachlite\n"
        "before = dict(os.environ), gc.get_threshold()\n"
        "agent = coachlite.create_agent(None, coachlite.load_preset('preset.yaml'))\n"
        "print(agent.threads, before == (dict(os.environ), gc.get_threshold()))"
    )
    assert python(script).stdout.split() == ["2", "True"]


def test_another_keras_backend_is_refused(monkeypatch):
    script = "import coachlite; coachlite.load_preset('cartpole_ppo')"
    assert "PresetError: Keras's backend is jax" in python(script, status=1, KERAS_BACKEND="jax").stderr
    monkeypatch.setattr("keras.backend.backend", lambda: "torch")
    with pytest.raises(coachlite.PresetError, match="backend is torch"):
        coachlite.load_preset("cartpole_ppo")
