"""Loose environments work, and those that would spoil learning are refused, by `check` too."""

import json
from pathlib import Path

import as_written
import numpy as np
import pytest
from gymnasium import spaces
from running import make_agent, rows, train
from stopping import assert_same_run, brief, environment_only, resume, train_until

import coachlite
from coachlite.environments.probe import dry_run
from coachlite.experiments.collect import _stacked

IMAGE = spaces.Box(0, 255, (8, 8), np.uint8)
NUMBERS = spaces.Box(-np.inf, np.inf, (2,), np.float64)
STACKED = {"filters": {"frame_stack": 2}}
WRAPPED = {"wrappers": [{"type": "gymnasium.wrappers:RecordEpisodeStatistics"}]}


def play(level, **env):
    dry_run(environment_only(level, **env))


@pytest.fixture
def show(monkeypatch, caplog):
    """Plays an environment with this space and these observations, and returns the warnings."""

    def shown(space, observe, **env):
        monkeypatch.setattr(as_written.Shows, "space", space)
        monkeypatch.setattr(as_written.Shows, "show", observe)
        play("as_written:Shows", **env)
        return caplog.text

    return shown


@pytest.mark.parametrize("env", [{}, STACKED])
@pytest.mark.parametrize(
    ("space", "observe"),
    [
        (IMAGE, lambda step: np.full((8, 8), 100) / 255),
        (IMAGE, lambda step: np.eye(8) * 255 / 255),
        (IMAGE, lambda step: np.eye(8) * step / 255),  # black at the reset
        (IMAGE, lambda step: np.linspace(-2, 2, 64).reshape(8, 8)),
        (spaces.Dict(camera=IMAGE, arm=NUMBERS), lambda step: {"camera": np.eye(8) / 2, "arm": [0, 0]}),
        (spaces.MultiBinary(2), lambda step: [0, 50 * step]),
    ],
)
def test_observations_on_another_scale_than_their_space_are_refused(show, space, observe, env):
    with pytest.raises((coachlite.PresetError, coachlite.RunError), match="do not fit their declared space"):
        show(space, observe, **env)


@pytest.mark.parametrize(
    ("space", "observe"),
    [
        (IMAGE, lambda step: np.eye(8, dtype=np.uint8)),
        (IMAGE, lambda step: np.eye(8) * [200.5, 0.5][step % 2]),  # bytes that were not rounded
        (spaces.Box(0, 1, (2,)), lambda step: [step, -step]),
    ],
)
def test_observations_that_are_only_loose_are_taken(show, space, observe):
    assert not show(space, observe)


def test_the_checks_can_be_turned_off(show):
    assert not show(IMAGE, lambda step: np.eye(8) / 2, check_spaces=False)
    play("as_written:Shrinking", check_spaces=False)


def test_a_dataset_is_not_written_with_values_that_its_space_would_change():
    assert _stacked(spaces.Box(0, 9, (1,), int), [[1.0], [2.0]]).tolist() == [[1], [2]]
    with pytest.raises(coachlite.PresetError, match="cannot hold"):
        _stacked(spaces.Box(0, 9, (1,), int), [[1.5]])


@pytest.mark.parametrize(
    ("level", "how", "env"),
    [
        *(("as_written:Shrinking", how, {}) for how in ("replace", "several", "bounds")),
        ("AsWrittenShrinking-v0", "replace", {}),
        ("AsWrittenShrinking-v0", "replace", WRAPPED | STACKED),
    ],
)
def test_an_action_space_that_changes_is_pointed_to_masks(level, how, env):
    with pytest.raises(coachlite.PresetError, match=r"After 2 steps.*action space has changed.*[Mm]ask"):
        play(level, kwargs={"how": how}, **env)


def test_an_action_space_that_changes_stops_training_but_an_equal_one_does_not():
    with pytest.raises(coachlite.RunError, match="action space has changed"):
        train(brief(level="as_written:Shrinking"))
    assert train(brief(level="as_written:Shrinking", env__kwargs={"how": "equal"}), "equal").steps >= 96


@pytest.mark.parametrize("env", [{}, WRAPPED | STACKED])
@pytest.mark.parametrize("level", ["AsWrittenNoOptions-v0", "as_written:NoOptions"])
def test_a_reset_needs_no_options(level, env):
    environment = coachlite.create_environment(environment_only(level, **env))
    first, second, other = (environment.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("overrides", [{}, {"env__filters": {"frame_stack": 2}, "env__frame_skip": 2}])
def test_a_termination_needs_no_observation(overrides):
    assert train(brief(level="as_written:NoneAtTheEnd", **overrides)).updates
    assert {row["episode_length"] for row in rows("run")} == {"3" if overrides else "5"}


@pytest.mark.parametrize("env", [{}, STACKED])
def test_a_truncation_needs_its_observation(env):
    with pytest.raises(coachlite.PresetError, match="None, which only a step that terminates"):
        play("as_written:NoneAtTheEnd", kwargs={"terminates": False}, **env)


@pytest.mark.parametrize("level", ["as_written:OldSpaces", "AsWrittenOldSpaces-v0"])
@pytest.mark.parametrize("which", ["observation_space", "action_space"])
def test_spaces_of_the_old_gym_are_told_to_use_gymnasiums(level, which):
    with pytest.raises(coachlite.PresetError, match=r"old `gym` package. Use gymnasium\.spaces"):
        coachlite.load_preset(brief(level=level, env__kwargs={"which": which}))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, {"env__filters": {"frame_stack": 2}}])
def test_mujocos_set_state_is_not_taken_for_the_resume_hook(overrides, caplog):
    preset = brief("PPO", "jointed:Pendulum", **overrides)
    train(preset, "whole")
    train_until(37, preset)
    assert resume().exact_resume
    assert_same_run("run", "whole")
    assert "state" not in caplog.text


@pytest.mark.parametrize(
    ("observe", "warns"),
    [
        (lambda step: [step, 1.7e9 + step], True),
        (lambda step: np.float32([step, 1.7e9 + 60 * step]), True),
        (lambda step: [step, 1.7e-3 + 1e-12 * step], True),
        (lambda step: [step, 1.7e9 + 3600 * step], False),
        (lambda step: [step, 1.7e9 + 0.1], False),
        (lambda step: [1e-9 * step, 1e6 + step], False),
        (lambda step: np.float32([step, 1 + 1e-7 * (step % 2)]), False),
    ],
)
def test_check_warns_of_changes_that_float32_cannot_resolve(show, observe, warns):
    warnings = show(NUMBERS, observe)
    assert "Entry 1 of observation is near" in warnings if warns else not warnings


def test_check_warns_of_fractions_in_a_space_of_integers_and_of_undeclared_keys(show):
    warnings = show(spaces.Dict(stock=spaces.Box(0, 9, (1,), int)), lambda step: {"stock": [0.5], "price": 1})
    assert "observation['stock'] holds fractions" in warnings
    assert "does not see them: 'price'" in warnings


def test_check_plays_unless_the_environment_may_be_real_hardware(cli):
    Path("preset.yaml").write_text("env: {level: 'as_written:Shrinking'}\nagent: {type: PPO}")
    refused = cli("check", "preset.yaml", status=2)
    assert "action space has changed" in refused.err
    assert not refused.out
    assert json.loads(cli("check", "preset.yaml", "--set", "env.resume=restart", "--json").out)["agent"]
    assert [path.name for path in Path().iterdir()] == ["preset.yaml"]


def test_check_shows_the_traceback_of_a_step_that_fails(show):
    with pytest.raises(coachlite.PresetError, match=r"(?s)After 2 steps.*as_written.py.*ZeroDivisionError"):
        show(NUMBERS, lambda step: [0, 1 / (3 - step)])


def test_a_run_from_before_the_checks_goes_on_without_them():
    preset = brief(level="as_written:Shrinking")
    train_until(30, preset, overrides={"env.check_spaces": False})
    stored = Path("run/preset.yaml")
    stored.write_text(stored.read_text().replace("  check_spaces: false\n", ""))
    assert "check_spaces" not in stored.read_text()
    assert train(preset, resume=True).status == "finished"
    assert make_agent(None, run_dir="run", evaluate=True).evaluate(1).episodes == 1
