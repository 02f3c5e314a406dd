"""The window and its keys, on a virtual screen."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import minari
import pytest
from PIL import ImageGrab
from running import COMMAND, ENVIRON, TESTS, command, make_agent, tiny

from coachlite.errors import PresetError

ENV = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
ENV |= ENVIRON


@pytest.fixture(scope="module")
def screen():
    """The variables that lead to it."""
    arguments = ["Xvfb", "-displayfd", "1", "-screen", "0", "800x600x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        yield ENV | {"DISPLAY": f":{server.stdout.readline().strip()}", "SDL_VIDEODRIVER": "x11"}
        server.terminate()


def xdotool(screen, *arguments):
    done = subprocess.run(["xdotool", *arguments], env=screen, check=True, timeout=60, capture_output=True)
    return done.stdout.decode().strip()


@contextlib.contextmanager
def window_of(screen, *arguments):
    """The process, once its window has the keyboard."""
    with subprocess.Popen(arguments, env=screen, stdout=subprocess.PIPE, text=True) as process:
        try:
            window = xdotool(screen, "search", "--sync", "--onlyvisible", "--pid", str(process.pid))
            xdotool(screen, "windowfocus", "--sync", window, "sleep", "0.3")
            yield process
            assert process.wait(60) == 0
        finally:
            process.kill()


def write_preset(level, **env):
    Path("preset.yaml").write_text(json.dumps({"env": {"level": level, **env}}))
    return "preset.yaml"


def read_until(process, start):
    lines = []
    for line in process.stdout:
        lines.append(" ".join(line.split()))
        if line.startswith(start):
            break
    return lines


@pytest.mark.system("xvfb", "xdotool")
def test_keys_become_a_dataset_of_the_finished_episodes(screen):
    arguments = ["play", write_preset("watched:Masked"), "--fps", "0", "-o", "mine"]
    with window_of(screen, *COMMAND, *arguments) as process:
        xdotool(screen, "key", "--delay", "400", *"210x21")  # 0 is forbidden, and x means nothing
        xdotool(screen, "sleep", "0.3")
        assert ImageGrab.grab(xdisplay=screen["DISPLAY"]).getpixel((400, 300)) == (160, 160, 160)
        xdotool(screen, "key", "2")
        assert read_until(process, "episode")[-2:] == ["escape quit", "episode 1: return 8.00, length 5"]
        xdotool(screen, "key", "--delay", "200", "1", "Escape")
        assert "Wrote 1 episode, 5 steps" in process.stdout.read()
    (episode,) = minari.MinariDataset(Path("mine/data"))
    assert episode.actions.tolist() == [2, 1, 2, 1, 2]
    assert episode.infos.keys() == {"action_mask", "measurements"}


@pytest.mark.slow
@pytest.mark.system("xvfb", "xdotool")
def test_human_control_hands_training_to_the_keys_that_are_held(screen):
    preset = write_preset("watched:Keyed", human_control="yes")
    with window_of(screen, *COMMAND, "train", preset, "--run-dir", "run") as process:
        legend = ["Keys:", "a action 1", "a+left action 2", "no key action 0", "escape quit"]
        assert read_until(process, "episode") == [*legend, "episode 1: return 0.00, length 5"]
        for key, score in [("a", "5.00"), ("Left", "10.00")]:
            xdotool(screen, "keydown", key)
            assert any(f"return {score}" in process.stdout.readline() for _ in range(20))
        xdotool(screen, "keyup", "a", "keyup", "Left", "key", "Escape")
        assert "mean return" in process.stdout.read()
    assert [path.name for path in Path().iterdir()] == [preset]


@pytest.mark.slow
@pytest.mark.system("xvfb")
def test_evaluate_hands_over_too_and_loads_no_tensorflow(screen):
    script = "import sys, coachlite.cli.main as m; sys.exit(m.exit_status() or 'tensorflow' in sys.modules)"
    arguments = [
        "evaluate",
        "mountaincar_ddqn",
        "--episodes",
        "1",
        "--json",
        "--set",
        "env.human_control=true",
    ]
    arguments += ["--set", "env.max_episode_steps=2"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], env=screen, capture_output=True)
    assert result.returncode == 0 and json.loads(result.stdout)["returns"] == [-2]
    assert b"left action 0 right action 2" in b" ".join(result.stderr.split())


@pytest.mark.slow
@pytest.mark.system("xvfb", "xdotool")
def test_escape_ends_a_rendered_evaluation(screen):
    shutil.copytree(TESTS / "stored_runs/format-1/dqn", "run")
    with window_of(screen, *COMMAND, "evaluate", "run", "--render", "--episodes", "1000") as process:
        xdotool(screen, "sleep", "0.5")
        colours = ImageGrab.grab(xdisplay=screen["DISPLAY"]).getcolors(100_000)
        assert (202, 152, 101) in [colour for _, colour in colours]  # the pole
        xdotool(screen, "key", "Escape")
        assert "episode" in process.stdout.read()


TRAINING = """
import numpy as np
from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.copies import LocalCopies
from coachlite.loading.load import load_for_playing
parameters = load_for_playing({"env": {"level": "watched:WithMode"}}, {}).replace(evaluate=False)
batch = LocalCopies(EnvFactory.of(parameters), [0])
for number in range(2000):  # ten minutes at the window's pace
    batch.call("reset", {0: (0, number)})
    for _ in range(5):
        batch.call("step", {0: (np.array(0),)})
"""


@pytest.mark.slow
@pytest.mark.system("xvfb", "xdotool")
def test_training_goes_on_at_full_speed_once_its_window_is_closed(screen):
    with window_of(screen, sys.executable, "-c", TRAINING):
        xdotool(screen, "key", "Escape")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "has_screen", "cause"),
    [
        ("CartPole-v1", False, "no display"),
        pytest.param("Pendulum-v1", True, "No keys are known", marks=pytest.mark.system("xvfb")),
        pytest.param("watched:Blind", True, "gives no image", marks=pytest.mark.system("xvfb")),
    ],
)
def test_what_cannot_be_played_is_refused(request, level, has_screen, cause):
    env = request.getfixturevalue("screen") if has_screen else ENV | {"SDL_VIDEODRIVER": ""}
    result = command("play", write_preset(level), "-o", "mine", env=env)
    assert result.returncode == 2 and cause in result.stderr and not Path("mine").exists()


def test_no_agent_acts_under_human_control():
    with pytest.raises(PresetError, match="coachlite play"):
        make_agent(tiny(env__human_control=True))
