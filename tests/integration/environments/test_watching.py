"""Videos of training and of evaluation, with no display."""

import json
import logging
import os
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image
from running import COMMAND, FIXED_RATES, TESTS, command, rows, same_weights, tiny, train

import coachlite
from coachlite.environments.factory import EnvFactory
from coachlite.environments.rendering.camera import render_frame
from coachlite.environments.rendering.watching import Gif, Mp4
from coachlite.environments.vector.copies import LocalCopies
from coachlite.errors import PresetError, RunError
from coachlite.experiments.run import run
from coachlite.loading.load import load_for_playing

RAMP = pytest.approx([0, 40, 80, 120, 160, 200], abs=3)
NEEDS_OPENGL = pytest.mark.system("libosmesa6")


@pytest.fixture(autouse=True)
def no_display():
    with mock.patch.dict(os.environ):
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
            os.environ.pop(name, None)
        yield
        chosen = {name: os.environ[name] for name in os.environ.keys() & {"MUJOCO_GL", "PYOPENGL_PLATFORM"}}
    os.environ.update(chosen)  # a process cannot take these back


def frames(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def brightness(path):
    return [frame.mean() for frame in frames(path)]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def act_out(env, episodes=1, **visualization):
    """Steps the first training environment as the trainer does, and returns the videos."""
    parameters = load_for_playing({"seed": 0, "env": env}, {})
    settings = type(parameters.visualization)(**{"record_video_every": 1} | visualization)
    parameters = parameters.replace(visualization=settings, evaluate=False, run_dir=Path.cwd())
    batch, actions = LocalCopies(EnvFactory.of(parameters), [0]), parameters.spaces.actions
    for number in range(episodes):
        (outcome,) = batch.call("reset", {0: (number, number)})
        while not (outcome.terminated or outcome.truncated):
            (outcome,) = batch.call("step", {0: (actions.random(np.random.default_rng(0), 1, None)[0],)})
    batch.close()
    return sorted(Path("videos").glob("*"))


def preset(**overrides):
    changes = {"schedule__total_steps": 64, "schedule__heatup_steps": 16, "compute__compile": "eager"}
    return tiny("DQN", "watched:WithMode", **changes | FIXED_RATES | overrides)


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    return train(preset(), tmp_path_factory.mktemp("unwatched") / "run").run_dir


@pytest.mark.parametrize("level", ["WithMode", "NoMode", "Pixels", "Drawn"])
def test_a_video_has_a_frame_for_the_reset_and_each_step(level, caplog):
    (video,) = act_out({"level": f"watched:{level}"})
    assert brightness(video) == RAMP
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("level", ["Pixels", "Drawn"])
def test_a_video_shows_the_simulator_and_not_what_the_filters_leave(level):
    (video,) = act_out({"level": f"watched:{level}", "filters": {"resize": [2, 8], "frame_stack": 2}})
    assert brightness(video) == RAMP and frames(video)[0].shape == (400, 400, 3)


def test_drawing_uses_up_no_random_numbers():
    def next_numbers(between):
        np.random.seed(0)
        env.reset(seed=0)
        between(env)
        return *env.step(0)[0], np.random.random()

    env = coachlite.create_environment(load_for_playing({"env": {"level": "watched:NoMode"}}, {}))
    assert next_numbers(render_frame) == next_numbers(id) != next_numbers(lambda env: env.env.render())


@pytest.mark.parametrize(
    "env",
    [
        {"level": "CartPole-v1"},
        pytest.param(
            {"level": "InvertedPendulum-v5", "kwargs": {"width": 64, "height": 64}}, marks=NEEDS_OPENGL
        ),
        {"type": "Atari", "level": "pong"},
        {"type": "Doom", "level": "health_gathering"},
    ],
    ids=lambda env: env["level"],
)
def test_real_simulators_are_recorded_beside_tensorflow(env, unwatched, caplog):
    (video,) = act_out(env | {"max_episode_steps": 2})
    first, *rest = frames(video)
    assert rest and first.std() > 5 and np.ptp(first, axis=-1).max() > 30  # in colour, whatever the filters
    assert warnings_in(caplog) == []


@NEEDS_OPENGL
@pytest.mark.slow
@pytest.mark.system("control")
def test_the_control_suite_is_recorded_beside_tensorflow():
    """In a new process, since dm_control chooses how to draw when it is first imported."""
    settings = tiny("PPO") | {
        "env": {"type": "ControlSuite", "level": "cartpole:swingup", "max_episode_steps": 2},
        "visualization": {"record_video_every": 1000},
        "compute": {"compile": "eager"},
    }
    Path("preset.yaml").write_text(json.dumps(settings))
    result = command("train", "preset.yaml", "--run-dir", "run")
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    first, *rest = frames(next(Path("run/videos").glob("*")))
    assert rest and first.std() > 5 and np.ptp(first, axis=-1).max() > 30


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ({"level": "watched:WithMode", "kwargs": {"fails_at": 2}}, {}, "the lamp blew"),
        ({"level": "watched:WithMode", "kwargs": {"fails_at": 0, "failure": "no OpenGL"}}, {}, "libosmesa6"),
        ({"level": "watched:Blind"}, {}, "gives no image"),
        ({"level": "watched:WithMode"}, {"video_path": "file/videos"}, "Cannot write"),
        ({"level": "watched:WithMode"}, {"render": True, "record_video_every": 0}, "no display"),
    ],
)
def test_a_failure_is_one_warning_and_the_episodes_go_on(env, settings, cause, caplog):
    Path("file").touch()
    videos = act_out(env, episodes=3, **settings)
    (warning,) = warnings_in(caplog)
    assert cause in warning
    assert [len(frames(video)) for video in videos] == ([2] if "lamp" in cause else [])


def test_recording_video_changes_neither_learning_nor_resuming(unwatched):
    recorded = {"visualization__record_video_every": 3}
    train(preset(**recorded, schedule__total_steps=32, schedule__evaluation_episodes=0))
    before = {video: video.stat().st_mtime_ns for video in Path("run/videos").iterdir()}
    summary = train(preset(**recorded), resume=True)

    assert summary.exact_resume and same_weights("run", unwatched) and rows("run") == rows(unwatched)
    assert len(before) == 3 and before == {video: video.stat().st_mtime_ns for video in before}
    assert {video.name: len(frames(video)) for video in Path("run/videos").iterdir()} == {
        f"seed-0-episode-{number:06}.mp4": length
        for number, length in {0: 6, 3: 6, 6: 3, 9: 6, 12: 5}.items()  # 6 and 12 were cut by an end
    }


def test_an_episode_that_is_played_again_keeps_its_video():
    (video,) = act_out({"level": "watched:WithMode"})
    video.write_bytes(b"the first")
    assert len(act_out({"level": "watched:WithMode"}, episodes=2)) == 2
    assert video.read_bytes() == b"the first"


@pytest.mark.slow
def test_a_worker_records_the_first_environment():
    train(preset(env__num_envs=2, env__num_workers=1, visualization__record_video_every=4))
    assert [brightness(video) for video in Path("run/videos").iterdir()] == [RAMP, RAMP]


def evaluate(run_dir, video, **overrides):
    parameters = coachlite.load_preset(None, run_dir=run_dir, evaluate=True, overrides=overrides)
    return run(parameters.replace(video=video and Path(video)), num_episodes=2)


def test_a_recorded_evaluation_has_the_same_result(unwatched):
    assert evaluate(unwatched, "new/a.mp4") == evaluate(unwatched, None)
    assert brightness("new/a.mp4")[6:] == RAMP
    evaluate(unwatched, "a.GIF")
    with Image.open("a.GIF") as gif:
        assert (gif.n_frames, gif.height, gif.info["duration"]) == (12, 320, 50)


@pytest.mark.parametrize("name", ["old.mp4", "old.gif"])
@pytest.mark.parametrize(
    ("overrides", "error", "cause"),
    [
        ({"env.kwargs.fails_at": 3}, RunError, "the lamp blew"),
        ({"env.level": "watched:Blind"}, PresetError, "gives no image"),
    ],
)
def test_a_failed_video_leaves_the_earlier_file(unwatched, name, overrides, error, cause):
    Path(name).write_bytes(b"precious")
    with pytest.raises(error, match=cause):
        evaluate(unwatched, name, **overrides)
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {name: b"precious"}


@pytest.mark.parametrize(("kind", "seconds"), [(Mp4, 20), (Gif, 15)])
def test_a_video_keeps_real_time_and_a_gif_ends(kind, seconds):
    path = Path(f"a.{kind.__name__}")
    video = kind(path, 100)
    for step in range(2000):
        if video.wants_step():
            video.show(np.full((2, 400, 3), step % 7 * 40, np.uint8))
    video.close()
    with av.open(str(path)) as file:
        assert file.duration / av.time_base == pytest.approx(seconds, abs=0.1)


def test_a_gif_in_which_everything_moves_is_cut_to_a_small_file():
    video, rng = Gif(Path("a.gif"), 25), np.random.default_rng(0)
    for _ in range(60):
        video.show(rng.integers(256, size=(400, 400, 3), dtype=np.uint8))
    video.close()
    assert 2_500_000 < Path("a.gif").stat().st_size <= 3_000_000 and len(frames("a.gif")) < 60


def test_the_end_of_a_doom_episode_is_not_black():
    (video,) = act_out({"type": "Doom", "level": "basic", "kwargs": {"episode_timeout": 24}})
    assert len(brightness(video)) > 2 and min(brightness(video)) > 20


@pytest.mark.slow
def test_ctrl_c_leaves_a_playable_video():
    shutil.copytree(TESTS / "stored_runs/format-1/dqn", "run")
    arguments = ["evaluate", "run", "--forever", "--video", "a.mp4", "--set", "env.max_episode_steps=5"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"episode 1")
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, b"") and b"mean return 5.00" in out
    assert len(frames("a.mp4")) >= 6


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--render"], "no display"), (["--video", "a.avi"], ".mp4 or .gif")]
)
def test_what_cannot_be_shown_is_refused(arguments, cause):
    result = command("evaluate", TESTS / "stored_runs/format-1/dqn", *arguments)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr
