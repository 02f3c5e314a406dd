"""A command whose reader has gone, as after `| head -1`, ends quietly and loses no work."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from running import command, tiny

from coachlite.config.yaml_files import to_yaml


def unread(*arguments, with_errors=False):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        errors = pipe if with_errors else subprocess.PIPE
        return command(*arguments, capture_output=False, stdout=pipe, stderr=errors)


@pytest.mark.parametrize("arguments", ["--help", "list presets"])
def test_a_command_ends_quietly(arguments):
    done = unread(*arguments.split())
    assert (done.returncode, done.stderr) == (0, "")


def test_an_error_keeps_its_exit_status():
    assert unread("list", "nothing", with_errors=True).returncode == 2


@pytest.mark.slow
def test_training_goes_on_and_endless_evaluating_ends():
    Path("chatty.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Chatty(CartPoleEnv):\n"
        "    def step(self, action):\n"
        "        print('stepping', flush=True)\n"
        "        return super().step(action)\n"
    )
    Path("preset.yaml").write_text(to_yaml(tiny("DQN", "chatty:Chatty")))
    assert unread("train", "preset.yaml", "--run-dir", "run", with_errors=True).returncode == 0
    assert json.loads(Path("run/summary.json").read_text())["status"] == "finished"
    assert unread("evaluate", "run", "--forever").returncode == 0
