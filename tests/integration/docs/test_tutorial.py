"""The tutorial's files and commands, in their order, with fewer and shorter runs."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from running import TESTS

import coachlite

SMALLER = {
    "total_steps: 10000": "total_steps: 64\n  evaluation_episodes: 1\ncompute: {compile: eager}",
    "  type: PPO": "  type: PPO\n  rollout_steps_per_env: 64\n  epochs: 2",
    "--seeds 0,1,2": "--seeds 0,1",
    "--episodes 100": "--episodes 2",
    "--trials 6": "--trials 1 --confirm 1",
}
WITHOUT_COACHLITE = """
import runpy, sys
sys.modules.update(coachlite=None, tensorflow=None, gymnasium=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def expanded(word):
    return [str(path) for path in Path().glob(word)] if "*" in word else [word]


@pytest.mark.slow
def test_the_tutorial_gives_a_file_that_acts_alike_without_coachlite_and_ends_against_a_rule(cli):
    page = (TESTS.parent / "docs/tutorial.md").read_text("utf-8")
    for written, smaller in SMALLER.items():
        assert written in page
        page = page.replace(written, smaller)

    printed = {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language != "sh":
            Path(re.match(r"# file: (\S+)", text)[1]).write_text(text, "utf-8")
            continue
        for program, *words in map(shlex.split, text.splitlines()):
            arguments = [argument for word in words for argument in expanded(word)]
            if program == "python":
                command = [sys.executable, "-I", "-c", WITHOUT_COACHLITE, *arguments]
                printed[program] = subprocess.check_output(command, timeout=300)
            else:
                printed[arguments[0]] = cli(*arguments).out

    assert list(printed) == ["init", "train", "compare", "tune", "export", "python", "evaluate"]
    assert re.search(r"rules:on_off +\| return .* to .*\n\| rules:on_off +\| watts ", printed["evaluate"])
    assert re.search(r"runs/default +2 of 2.*\nstudy/confirmation\S* +1 of 1", printed["compare"])
    (watts,) = coachlite.load_policy("study/confirmation/trial-0/seed-101").act([21, 5])
    assert float(printed["python"]) == pytest.approx(watts, abs=1e-2)
    assert abs(watts - 1500) > 0.1, "the middle of the range would say nothing of the network"
