"""A simulator that hangs and a terminal that closes, with the trainer in a process of its own."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from processes import as_yaml, is_alive, wait_for, wait_until
from running import COMMAND, ENVIRON
from stopping import brief, stored_summary

from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.folder import RunFolder

pytestmark = pytest.mark.slow

IMPATIENT = """
from coachlite.system import guardian, signals, watchdog
watchdog.WARNING_SECONDS = signals.RETURNING_SECONDS = 1
guardian.SILENT_SECONDS = 4
"""


@pytest.fixture
def hung(start, monkeypatch):
    """Starts a run that hangs in its 30th step."""
    monkeypatch.setenv("PYTHONPATH", ENVIRON["PYTHONPATH"])

    def hung(how, *arguments, patience="", **overrides):
        Path("impatient.py").write_text(IMPATIENT + patience)
        overrides = {"env__index_kwarg": "index", "schedule__checkpoint_every": 20} | overrides
        kwargs = {"how": how, "life": 30, "culprit": overrides.get("env__num_envs", 1) - 1}
        preset = brief(level="crashing:Crashing", imports=["impatient.py"], env__kwargs=kwargs, **overrides)
        Path("preset.yaml").write_text(as_yaml(preset))
        trainer = start("train", "train", "preset.yaml", "--run-dir", "run", *arguments)
        wait_until(lambda: Path("reached").exists() or trainer.poll() is not None)
        return trainer, [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]

    return hung


@pytest.mark.parametrize(
    ("how", "workers", "told", "status", "step"),
    [
        ("hangs", 1, "Environment 1 has not answered", 143, 58),
        ("hangs stubbornly", 0, "Environment 1 has not answered", 143, 40),
        ("hangs in C", 0, "Compiled code", -signal.SIGKILL, 40),
    ],
)
def test_a_hang_is_located_and_a_signal_ends_every_process(hung, how, workers, told, status, step):
    patience = "signals.ENDING_SECONDS = 1" * (how == "hangs stubbornly")
    trainer, others = hung(how, env__num_envs=2, env__num_workers=workers, patience=patience)
    wait_for("in reach", "train.err", trainer)
    assert told in Path("train.err").read_text()
    trainer.terminate()
    assert trainer.wait(120) == status
    wait_until(lambda: not any(map(is_alive, others)))
    assert Checkpoints(Path("run")).load_policy()["step"] == step


def test_max_seconds_ends_a_hang_and_saves(hung):
    trainer, _ = hung("hangs", schedule__max_seconds=5, schedule__heatup_steps=48)
    assert trainer.wait(120) == 1
    assert "Environment 0 did not answer, and schedule.max_seconds is over" in Path("train.err").read_text()
    assert (stored_summary()["status"], stored_summary()["steps"]) == ("failed", 29)


def test_a_job_that_hangs_does_not_outlive_its_parent(hung):
    parent, others = hung("hangs in C", "--seeds", "0")
    parent.kill()
    wait_until(lambda: not any(map(is_alive, others)))
    assert not RunFolder(Path("run/seed-0")).is_training()


def talking(launcher, workers=0, **options):
    preset = brief(level="crashing:Talking", schedule__total_steps=240, env__num_workers=workers)
    Path("preset.yaml").write_text(as_yaml(preset))
    arguments = [*launcher, *COMMAND, "train", "preset.yaml", "--run-dir", "run"]
    trainer = subprocess.Popen(arguments, env=os.environ | ENVIRON, start_new_session=True, **options)
    wait_until(lambda: Path("reached").exists() or trainer.poll() is not None)
    return trainer


@pytest.mark.parametrize("workers", [0, 1])
def test_closing_the_terminal_saves_the_run(workers):
    window, terminal = pty.openpty()
    trainer = talking([], workers, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    trainer.send_signal(signal.SIGHUP)  # as the shell does
    os.close(window)
    assert trainer.wait(120) == 129
    assert (stored_summary()["status"], stored_summary()["stop_reason"]) == ("interrupted", "SIGHUP")
    assert Checkpoints(Path("run")).load_policy()["step"] == stored_summary()["steps"] > 0


def test_under_nohup_the_run_goes_on():
    trainer = talking(["nohup"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    trainer.send_signal(signal.SIGHUP)
    assert trainer.wait(120) == 0
    assert stored_summary()["steps"] == 240
