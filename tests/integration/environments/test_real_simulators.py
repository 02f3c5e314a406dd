"""Atari, Doom, the Control Suite, MuJoCo, MiniGrid and MinAtar, each on its real simulator."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from arcade import assert_resumes_exactly, collecting, opened, parameters_of
from marks import needing, slow
from processes import as_yaml, is_alive, wait_until
from running import COMMAND, ENVIRON, TESTS, command, train
from stopping import brief, stored_summary

import coachlite
from coachlite.config.document import Document
from coachlite.environments.probe import read_spaces
from coachlite.environments.rendering.window import ARROWS, SPACE
from coachlite.errors import PresetError
from coachlite.migrations.presets import upgrade_preset

RGB = {"render_mode": "rgb_array"}


def load(**env):
    return coachlite.load_preset({"env": env, "agent": {"type": "PPO"}})


@pytest.mark.parametrize(
    ("type", "level"),
    [
        ("Atari", "space_invaders"),
        ("Doom", "health_gathering"),
        needing("control", "ControlSuite", "cartpole:swingup"),
        needing("control", "ControlSuite", "lqr:lqr_2_1"),
        ("Gym", "HalfCheetah-v5"),
        ("Gym", "MiniGrid-DoorKey-5x5-v0"),
    ],
)
def test_each_simulator_steps_and_resumes_exactly(type, level):
    # Six episodes, so the first that is replayed follows one that is not.
    assert len(assert_resumes_exactly(level, type, before=130, max_episode_steps=20)) == 6


@pytest.mark.parametrize(
    ("level", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0), ("Pong-v4", 0), ("Pong", 0.25)]
)
def test_an_atari_step_is_four_frames_and_sticky_actions_are_recorded(level, sticky):
    with opened(level, "Atari") as env:
        observation, first = env.reset(seed=0)
        frames = [env.step(2)[4]["episode_frame_number"] - first["episode_frame_number"] for _ in range(3)]
    assert frames == [4, 8, 12] and (observation.shape, observation.dtype) == ((4, 84, 84), np.uint8)
    assert env.tuning_parameters.to_preset()["env"]["sticky_actions"] == sticky


@pytest.mark.parametrize(
    ("level", "settings"),
    [
        ("pong", {"frame_skip": 1}),
        ("tic_tac_toe_3d", {}),
        slow("tetris", {"max_noops": 0, "press_fire": False}),
    ],
)
def test_atari_resumes_exactly_where_a_snapshot_of_the_emulator_would_not(level, settings):
    assert_resumes_exactly(level, "Atari", before=10, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_a_game_of_minatar_follows_from_its_seed_and_draws(game):
    always_sticky = {"sticky_action_prob": 1, **RGB}  # so that an action left from before would show
    with opened(f"MinAtar/{game}-v0", kwargs=always_sticky) as env:
        grids = []
        for left_over in (0, 1, 2):
            env.env.unwrapped.game.last_action = left_over
            env.reset(seed=3)
            grids.append([env.step(0)[0] for _ in range(5)])
        assert np.array_equal(grids[0], grids[1]) and np.array_equal(grids[0], grids[2])
        image = env.env.render()
    assert (image.shape, image.dtype) == ((240, 240, 3), np.uint8) and image.max() > 1


@pytest.mark.system("control")
def test_lqr_keeps_its_bounds_in_a_run_that_was_stored_with_them():
    stored = upgrade_preset(Document({"env": {"type": "ControlSuite", "level": "lqr:lqr_2_1"}}))
    keeps = stored.data["env"]["infinite_bounds"]
    with opened("lqr:lqr_2_1", "ControlSuite", infinite_bounds=keeps) as environment:
        assert environment.action_space.high == 1e10


@pytest.mark.system("control")
def test_lqr_has_no_bounds_and_the_same_springs_unless_others_are_asked_for():
    def springs(**env):
        with opened("lqr:lqr_2_1", "ControlSuite", **env) as environment:
            assert not read_spaces(environment, 0).actions.is_bounded
            return environment.env.unwrapped.physics.model.jnt_stiffness.tolist()

    assert springs() == springs() != springs(kwargs={"task_kwargs": {"random": 1}})


@pytest.mark.slow
@pytest.mark.system("control")
def test_the_control_suite_needs_no_opengl_and_its_workers_print_nothing():
    env = {"type": "ControlSuite", "level": "quadruped:escape", "num_workers": 1, "max_episode_steps": 8}
    preset = brief("PPO", env=env, schedule__total_steps=16, agent__batch_size=16)
    Path("escape.yaml").write_text(as_yaml(preset))
    hidden = "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"
    environ = {key: value for key, value in (os.environ | ENVIRON).items() if key not in hidden}
    result = command("train", "escape.yaml", "--quiet", env=environ)
    assert (result.returncode, result.stderr) == (0, "")


def test_each_of_ataris_defaults_can_be_changed_alone():
    env = parameters_of("pong", "Atari", filters={"resize": [42, 42]}, sticky_actions=0).to_preset()["env"]
    assert (env["frame_skip"], env["max_noops"], env["max_pool"], env["sticky_actions"]) == (4, 30, True, 0)
    assert env["filters"] == {
        "crop": None,
        "grey": True,
        "resize": (42, 42),
        "frame_stack": 4,
        "reward_scale": 1,
        "reward_clip": 1,
        "terminal_on_life_loss": True,
    }


def test_atari_shows_what_gymnasiums_preprocessing_shows():
    plain = {"sticky_actions": 0, "max_noops": 0, "press_fire": False}
    with opened(
        "SpaceInvadersNoFrameskip-v4", "Atari", filters={"grey": False, "frame_stack": 1}, **plain
    ) as env:
        game = gymnasium.make("SpaceInvadersNoFrameskip-v4")
        reference = gymnasium.wrappers.AtariPreprocessing(game, noop_max=0, grayscale_obs=False)
        env.reset(seed=0), reference.reset(seed=0)
        for action in np.random.default_rng(0).integers(6, size=100):
            np.testing.assert_equal(env.step(action)[:4], reference.step(action)[:4])


def test_actions_stick_as_often_as_the_preset_says(monkeypatch):
    with opened("pong", "Atari", frame_skip=1) as env:
        env.reset(seed=0)
        game, taken = env.env.unwrapped, [1]
        step = game.step
        monkeypatch.setattr(game, "step", lambda action: taken.append(action) or step(action))
        for _ in range(600):
            env.step((taken[-1] + 1) % 6)
    assert np.mean(np.diff(taken) == 0) == pytest.approx(0.25, abs=0.05)


def test_breakout_goes_on_after_a_lost_life_for_an_agent_that_never_fires():
    with collecting("breakout", "Atari") as collector:
        steps = [collector.step(lambda _: (np.array([0]), {})) for _ in range(200)]
    end, episode = next((index, next(iter(ended))) for index, (_, ended) in enumerate(steps) if ended)
    assert episode.episode_length == end + 1
    assert sum(row["terminated"][0] for row, _ in steps[: end + 1]) == 5


@pytest.mark.parametrize(
    ("type", "level", "keys", "meaning", "shape"),
    [
        ("Atari", "pong", (ARROWS["UP"],), "RIGHT", (210, 160, 3)),
        ("Atari", "ms_pacman", (ord("a"), ord("w")), "UPLEFT", (210, 160, 3)),
        ("Doom", "basic", (SPACE,), "ATTACK", (240, 320, 3)),
        ("Doom", "deathmatch", (ARROWS["LEFT"],), "TURN_LEFT", (240, 320, 3)),
    ],
)
def test_games_have_keys_frames_and_a_time_limit(type, level, keys, meaning, shape):
    with opened(level, type, kwargs=RGB) as env:
        env.reset(seed=0), env.step(env.key_to_action[keys])
        assert env.actions_description[env.key_to_action[keys]] == meaning
        assert env.actions_description[env.key_to_action[()]] == "NOOP"
        assert env.env.render().shape == shape and env.has_time_limit


def test_doom_loads_without_filters():
    parameters = load(type="Doom", level="basic", filters={"grey": False, "resize": None})
    assert parameters.spaces.observations.parts[0]["shape"] == [240, 320, 3]


def test_doom_tells_a_timeout_from_a_death_and_leaves_no_files():
    with collecting("basic", "Doom", kwargs={"episode_timeout": 40}) as collector:
        last = [collector.step(lambda _: (np.array([0]), {}))[0] for _ in range(10)][-1]
    assert (last["terminated"][0], last["truncated"][0]) == (False, True)
    assert last["next_observation"][0].any() and last["next_measurements"][0].tolist() == [50]
    with opened("health_gathering", "Doom") as env:
        assert env.reset(seed=0)[0].shape == (60, 80)
        assert env.measurements.tolist() == env.env.unwrapped.state.game_variables.tolist()
        while not any((result := env.step(0))[2:4]):
            pass
        assert result[2:4] == (True, False) and env.measurements[0] <= 0
    assert list(Path().iterdir()) == []


def engines_of(process):
    listed = psutil.process_iter(["ppid", "name"])
    return [each.pid for each in listed if each.info == {"ppid": process.pid, "name": "vizdoom"}]


@pytest.mark.slow
def test_ctrl_c_saves_a_doom_run_whose_policy_takes_vizdooms_own_observation():
    env = {"type": "Doom", "level": "basic", "filters": {"resize": [6, 8]}}
    Path("doom.yaml").write_text(as_yaml(brief("PPO", env=env, schedule__total_steps=1_000_000)))
    options = {
        "env": os.environ | ENVIRON,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen([*COMMAND, "train", "doom.yaml", "--run-dir", "run"], **options) as trainer:
        try:
            metrics = Path("run/metrics.csv")
            wait_until(
                lambda: trainer.poll() is not None or (metrics.exists() and "train" in metrics.read_text())
            )
            (engine,) = engines_of(trainer)
            os.killpg(trainer.pid, signal.SIGINT)
            messages = trainer.communicate(timeout=120)[1]
        finally:
            trainer.kill()
    assert trainer.returncode == 130 and "Traceback" not in messages
    assert stored_summary()["status"] == "interrupted" and not is_alive(engine)
    assert sorted(path.name for path in Path().iterdir()) == ["doom.yaml", "run"]
    observation = {"screen": np.zeros((240, 320, 3), np.uint8), "gamevariables": np.array([50.0])}
    assert coachlite.load_policy("run").act(observation) in range(4)


def test_dooms_engine_ends_with_a_killed_trainer(tmp_path):
    script = "import arcade\nwith arcade.opened('basic', 'Doom'): print(flush=True), input()"
    options = {"env": os.environ | ENVIRON | {"TMPDIR": str(tmp_path)}, "stdin": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **options) as trainer:
        wait_until(lambda: engines_of(trainer) or trainer.poll() is not None)
        (engine,) = engines_of(trainer)
        instance = re.search(r"viz_instance_id\0(\w+)", Path(f"/proc/{engine}/cmdline").read_text())[1]
        trainer.kill()
    wait_until(lambda: not is_alive(engine))
    for queue in Path("/dev/shm").glob(f"ViZDoom*{instance}"):  # which a killed engine cannot remove
        queue.unlink()


def test_minigrids_mission_is_left_out_with_a_warning_or_numbered_by_a_wrapper(caplog):
    wrapper = "minigrid.wrappers:DictObservationSpaceWrapper"
    with opened("MiniGrid-Fetch-5x5-N2-v0", wrappers=[wrapper]) as env:
        assert ["mission"] in [part["path"] for part in read_spaces(env, 0).observations.parts]
    assert not caplog.text
    with opened("MiniGrid-Empty-5x5-v0") as env:
        parts = {part["path"][0]: part["kind"] for part in read_spaces(env, 0).observations.parts}
    assert parts == {"image": "choices", "direction": "choices"} and wrapper in caplog.text


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"type": "Atari", "level": "space_invader"}, "did you mean 'space_invaders'"),
        ({"type": "Atari", "level": "ALE/Pong-v4"}, "the current version is ALE/Pong-v5"),
        ({"type": "Atari", "level": "CartPole-v1"}, "use `type: Gym`"),
        ({"type": "Atari", "level": "pong", "kwargs": {"frameskip": 4}}, "set frame_skip"),
        ({"type": "Atari", "level": "pong", "kwargs": {"repeat_action_probability": 0}}, "sticky_actions"),
        ({"type": "Doom", "level": "helth_gathering"}, "did you mean 'health_gathering'"),
        ({"type": "Doom", "level": "basic", "kwargs": {"frame_skip": 2}}, "beside level"),
        needing(
            "control",
            {"type": "ControlSuite", "level": "cartpole:swing_upp"},
            "did you mean 'cartpole:swingup'",
        ),
        ({"type": "Doom", "level": "basic", "kwargs": {"screen_resolution": "big"}}, "resolution: big"),
        ({"type": "Doom", "level": "basic", "kwargs": {"episode_timout": 9}}, "episode_timout"),
        ({"level": "pong"}, "add `type: Atari`"),
        ({"level": "basic"}, "add `type: Doom`"),
        needing("control", {"level": "cartpole:swingup"}, "add `type: ControlSuite`"),
        ({"level": "LunarLander-v2"}, "the current version is LunarLander-v3"),
    ],
)
def test_a_mistake_gets_one_line_with_the_remedy(env, message):
    with pytest.raises(PresetError, match=re.escape(message)) as raised:
        load(**env)
    assert len(str(raised.value).splitlines()) == 1


@pytest.mark.slow
def test_atari_adds_nothing_to_what_a_command_prints_as_it_ends():
    result = command("play", "pong_ppo", env=os.environ | ENVIRON | {"SDL_VIDEODRIVER": "offscreen"})
    assert result.stderr.startswith("Error: There is no display") and len(result.stderr.splitlines()) == 1


@pytest.mark.slow
def test_atari_workers_print_nothing():
    env = {"type": "Atari", "level": "pong", "num_envs": 2, "num_workers": 2, "filters": {"resize": [6, 8]}}
    preset = brief("PPO", env=env, schedule__evaluation_episodes=0, agent__batch_size=32)
    Path("pong.yaml").write_text(as_yaml(preset))
    result = command("train", "pong.yaml", "--quiet")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.system("control")
def test_ids_need_no_imports_in_a_new_process():
    script = """
import sys, arcade
for level in "Pong-v4", "ALE/Pong-v5", "MiniGrid-Empty-5x5-v0", "dm_control/cartpole-swingup-v0":
    with arcade.opened(level) as env:
        env.reset(seed=0), env.step(env.default_action)
        assert env.has_time_limit or "ALE" not in level
assert "tensorflow" not in sys.modules
"""
    environ = {key: value for key, value in (os.environ | ENVIRON).items() if key != "DISPLAY"}
    result = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True)
    assert result.returncode == 0 and "Warning" not in result.stderr + result.stdout, result.stderr


WITHOUT_SIMULATORS = """
import sys
sys.modules.update(dict.fromkeys(["ale_py", "vizdoom", "dm_control", "shimmy", "minigrid", "mujoco", "cv2"]))
sys.modules["minatar"] = None
"""


def test_a_missing_simulator_is_one_line_that_names_its_extra():
    wanted = {
        ("ALE/Pong-v5", "Gym"): "atari",
        ("pong", "Atari"): "atari",
        ("basic", "Doom"): "doom",
        ("cartpole:swingup", "ControlSuite"): "control",
        ("MiniGrid-Empty-5x5-v0", "Gym"): "minigrid",
        ("MinAtar/Breakout-v1", "Gym"): "minatar",
        ("Hopper-v5", "Gym"): "mujoco",
    }
    script = f"""{WITHOUT_SIMULATORS}
import arcade, coachlite
for level, type in {list(wanted)}:
    try:
        arcade.opened(level, type)
    except coachlite.PresetError as error:
        print(error)
sys.argv[1:] = "list", "envs", "--json"
from coachlite.cli.main import main
main()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | ENVIRON, capture_output=True, text=True
    )
    *lines, listed = result.stdout.splitlines()
    assert [re.search(r'needs the (\w+) extra: pip install "\.\[\1\]"', line)[1] for line in lines] == [
        *wanted.values()
    ]
    installed = {entry["name"]: entry["installed"] for entry in json.loads(listed)}
    assert [installed[name] for name in ("Gym", "Atari", "Doom", "ControlSuite")] == [
        True,
        False,
        False,
        False,
    ]


def test_an_atari_policy_and_the_schema_need_no_simulator(monkeypatch):
    from coachlite.loading.describe import preset_schema

    env = {"type": "Atari", "level": "pong", "filters": {"resize": [8, 8]}, "max_episode_steps": 8}
    train(brief("PPO", env=env, schedule__total_steps=16))
    screen, _ = gymnasium.make("ALE/Pong-v5").reset()
    for module in ("ale_py", "vizdoom", "shimmy"):
        monkeypatch.setitem(sys.modules, module, None)
    assert coachlite.load_policy("run").act(screen) in range(6)
    assert "sticky_actions" in preset_schema()["$defs"]["AtariSettings"]["properties"]


@pytest.mark.parametrize("name", ["ppo_pong", "ppo_halfcheetah"])
def test_the_workloads_load(name):
    parameters = coachlite.load_preset(TESTS.parent / f"benchmarks/speed/workloads/{name}.yaml")
    assert parameters.spaces.observations.shape == ((4 * 84 * 84,) if "pong" in name else (17,))
