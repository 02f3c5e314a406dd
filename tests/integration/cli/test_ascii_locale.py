"""Commands where Python's encoding is not UTF-8."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from running import ENVIRON, command

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PLANT = """
import gymnasium

def make(city, unit):
    assert (city, unit) == ("Z\\xfcrich", "\\xb0C")
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.slow
def test_arguments_files_and_results_are_utf8():
    Path("wärme.py").write_text(PLANT, "utf-8")
    preset = (
        "env: {level: 'wärme:make', kwargs: {city: Zürich}}\nagent: {type: PPO}\ncompute: {compile: eager}"
    )
    Path("a.yaml").write_text(f"{preset}\nschedule: {{total_steps: 32, verdict: false}}", "utf-8")
    options = {"env": os.environ | ENVIRON | ASCII, "encoding": "utf-8"}
    trained = command("train", "a.yaml", "--run-dir", "läufe", "--set", "env.kwargs.unit=°C", **options)
    assert trained.returncode == 0 and "läufe" in trained.stdout, trained.stderr
    assert "unit: °C" in Path("läufe/preset.yaml").read_text("utf-8")
    assert " ± " in command("evaluate", "läufe", "--episodes", 2, **options).stdout


def test_a_stream_respells_what_its_encoding_lacks():
    script = (
        "from coachlite.system.process import outlast_readers, reserve_stdout\n"
        "outlast_readers()\n"
        "with reserve_stdout() as out: print('1 \\xb1 2 \\u20ac \\udce4', file=out)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | ASCII, capture_output=True)
    assert done.stdout == b"1 +/- 2 \\u20ac \xe4\n"


def test_a_program_that_calls_the_command_runs_once():
    Path("own.py").write_text("print('start', flush=True)\nfrom coachlite.cli.main import main\nmain()")
    done = subprocess.run(
        [sys.executable, "own.py", "--version"], env=os.environ | ASCII, capture_output=True
    )
    assert done.returncode == 0 and done.stdout.count(b"start") == 1


def test_a_program_can_print_an_evaluation():
    script = "from coachlite.runs.results import Evaluation; print(Evaluation(2, 3, 1, 5, [2, 4], 0))"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | ASCII, capture_output=True)
    assert done.stdout.startswith(b"mean return 3.00 +/- 1.00 over 2 episodes"), done.stderr
