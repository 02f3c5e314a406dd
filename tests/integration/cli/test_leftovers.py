"""A command ends though the environment leaves threads or processes running."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from running import ENVIRON, command

SCRIPT = """
import atexit, multiprocessing, pathlib, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from coachlite.system import exiting

exiting.GRACE_SECONDS, exiting._EXIT_HANDLER_SECONDS = {grace}, {handler}

def wait_for_orders():
    threading.Event().wait()

def note(process):
    pathlib.Path("pid").write_text(str(process.pid))

{before}
with exiting.exiting_afterwards():
    atexit.register(pathlib.Path("cleaned").touch)
    {work}
    print("result")
    sys.exit(3)
"""
SLEEP = "['sleep', '600']"
DEAF = "trap '' TERM; sleep 600 & echo; wait"  # with a child of its own
QUIETLY = "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL"


def ended(work, before="", grace=0.2, handler=60):
    script = SCRIPT.format(work=work, before=before, grace=grace, handler=handler)
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=os.environ | ENVIRON
    )
    assert (result.returncode, result.stdout) == (3, "result\n"), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("work", "named"),
    [
        ("threading.Thread(target=wait_for_orders, name='solver').start()", "The thread 'solver'"),
        ("ThreadPoolExecutor(1, 'pool').submit(wait_for_orders)", "in wait_for_orders"),
        ("multiprocessing.get_context('fork').Process(target=wait_for_orders).start()", "The process"),
        (f"subprocess.Popen({SLEEP})", "(sleep 600) was left running"),
        (f"subprocess.Popen({DEAF!r}, shell=True, stdout=-1).stdout.readline()", "sleep 600"),
    ],
)
def test_what_is_left_running_is_named_and_the_process_ends_with_its_status(work, named):
    assert named in ended(work) and Path("cleaned").exists()


@pytest.mark.slow
def test_a_thread_that_only_waits_to_be_woken_does_not_get_the_whole_grace():
    assert "was left running" in ended("threading.Thread(target=wait_for_orders).start()", grace=1000)


def test_an_exit_handler_that_hangs_is_given_up():
    assert "An exit handler has not returned" in ended("atexit.register(wait_for_orders)", handler=0.2)


def test_what_ends_by_itself_is_awaited_and_not_named():
    work = (
        "pool = ThreadPoolExecutor(); pool.submit(int); "
        "threading.Timer(0.2, pathlib.Path('late').touch).start(); "
        f"atexit.register(subprocess.Popen({SLEEP}).kill); "
        "multiprocessing.get_context('spawn').Lock()"  # which starts the resource tracker
    )
    assert ended(work, grace=100) == "" and Path("late").exists()


@pytest.mark.parametrize(
    "code",
    [
        {"work": f"note(subprocess.Popen({SLEEP}, start_new_session=True, {QUIETLY}))"},
        {"work": "pass", "before": f"note(subprocess.Popen({SLEEP}, {QUIETLY}))"},
    ],
)
def test_a_process_that_is_detached_or_older_than_the_command_lives_on(code):
    assert ended(**code) == ""
    process = psutil.Process(int(Path("pid").read_text()))
    assert process.status() != psutil.STATUS_ZOMBIE
    process.kill()


@pytest.mark.slow
def test_a_command_ends_and_names_the_simulators_thread():
    Path("mine.py").write_text(
        "import threading, simulators\n"
        "class Mine(simulators.Walk):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        threading.Thread(target=threading.Event().wait, name='solver').start()\n"
    )
    result = command("check", "mine.py:Mine", "--set", "agent.type=PPO")
    assert result.returncode == 0 and result.stderr.count("The thread 'solver' was left running") == 1


@pytest.mark.slow
def test_compiled_code_that_hangs_in_autos_random_play_is_shown():
    script = (
        "import ctypes; from coachlite.system import signals\n"
        "signals.allow_ending_process(); signals.SILENT_SECONDS = 2\n"
        "def step(): ctypes.PyDLL(None).sleep(4)\n"  # which keeps Python's lock
        "with signals.noticing_compiled_hangs(): step()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "in step" in result.stderr
