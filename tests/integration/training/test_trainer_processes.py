"""Signals, kills and workers, with the trainer in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from marks import slow
from processes import as_yaml, is_alive, wait_until
from running import COMMAND, ENVIRON, SUPPORT, command, rows, train
from stopping import assert_same_run, brief, resume, stored_summary

from coachlite.runs.folder import RunFolder

# Each copy waits at its 30th step for as long as the test keeps a file named `hold`.
HELD = """
import os, time, pathlib, simulators

class Held(simulators.Walk):
    calls = 0

    def step(self, action):
        self.calls += 1
        if self.calls == 30:
            pathlib.Path(f"pid-{os.getpid()}").touch()
            while os.path.exists("hold"):
                time.sleep(0.01)
        return super().step(action)
"""
IN_WORKERS = brief(level="held:Held", env__num_envs=2, env__num_workers=2, imports=["held.py"])
IN_PROCESS = IN_WORKERS | {"env.num_workers": 0}


@contextlib.contextmanager
def held_trainer():
    """The trainer, in a process group of its own, and its two workers' ids."""
    Path("held.py").write_text(HELD)
    Path("preset.yaml").write_text(as_yaml(IN_WORKERS))
    Path("hold").touch()
    arguments = [*COMMAND, "train", "preset.yaml", "--run-dir", "run"]
    options = {
        "env": os.environ | ENVIRON,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(arguments, **options) as trainer:
        try:
            wait_until(lambda: len(list(Path().glob("pid-*"))) == 2 or trainer.poll() is not None)
            assert trainer.poll() is None, trainer.stderr.read()
            yield trainer, [int(path.name[4:]) for path in Path().glob("pid-*")]
        finally:
            trainer.kill()
            Path("hold").unlink(missing_ok=True)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), slow(signal.SIGTERM, 143)])
def test_a_signal_to_the_process_group_saves_first_and_leaves_no_process(number, status):
    with held_trainer() as (trainer, workers):
        os.killpg(trainer.pid, number)
        Path("hold").unlink()
        messages = trainer.communicate(timeout=120)[1]
    assert trainer.returncode == status
    assert "Stopped and saved at step 60" in messages
    assert "Traceback" not in messages and "Warning" not in messages
    assert (stored_summary()["status"], stored_summary()["stop_reason"]) == ("interrupted", number.name)
    assert not any(map(is_alive, workers))
    resume(env__num_workers=0)
    train(IN_PROCESS, "unbroken")  # one seed in two processes
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_worker_and_no_lock_though_its_simulators_hang():
    with held_trainer() as (trainer, workers):
        assert RunFolder(Path("run")).is_training()
        trainer.kill()
        wait_until(lambda: not any(map(is_alive, workers)))
    assert not RunFolder(Path("run")).is_training()
    assert resume(env__num_workers=0).status == "finished"


TALKATIVE = """
import os, gymnasium, simulators
print("loading")

class Talkative(simulators.Walk):
    def step(self, action):
        print("from Python")
        os.write(1, b"from C\\n")
        return super().step(action)

gymnasium.register("Talkative-v0", Talkative)
"""


@pytest.mark.slow
def test_a_talkative_environment_beside_the_preset_trains_in_workers_and_evaluates_from_elsewhere():
    for folder in ("project", "elsewhere"):
        Path(folder).mkdir()
    Path("project/talkative.py").write_text(TALKATIVE)
    preset = brief(level="Talkative-v0", env__num_envs=2, env__num_workers=2, imports=["talkative.py"])
    Path("project/preset.yaml").write_text(as_yaml(preset))
    trained = command("train", "project/preset.yaml", "--run-dir", "run", "--json")
    assert json.loads(trained.stdout)["steps"] == 96, trained.stderr
    assert "from Python" in trained.stderr and "from C" in trained.stderr

    Path("project/talkative.py").unlink()
    Path("run").rename("moved")
    evaluated = command("evaluate", "../moved", "--episodes", "2", "--json", cwd="elsewhere")
    assert json.loads(evaluated.stdout)["mean_length"] == 13, evaluated.stderr


@pytest.mark.slow
def test_a_users_file_that_imports_tensorflow_works_in_a_worker(monkeypatch):
    monkeypatch.setattr("coachlite.config.imports._imported", {})  # later workers need not import it
    Path("heavy.py").write_text("import tensorflow\nfrom simulators import Spy")
    train(brief(level="heavy:Spy", imports=["heavy.py"], env__num_workers=1, schedule__total_steps=24))
    assert {row["value"] for row in rows("run", "signals.csv") if row["name"] == "info/is_success"} == {"1"}


@pytest.mark.slow
def test_killed_runs_equal_unbroken_ones():
    arguments = [sys.executable, SUPPORT / "kill_and_resume.py", "--kills", "2"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("identical") == 3


@pytest.mark.slow
def test_runs_with_drawn_faults_are_exact_or_say_why_not():
    arguments = [sys.executable, SUPPORT / "random_faults.py", "--cases", "8"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "identical, after going back" in result.stdout
