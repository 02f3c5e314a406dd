"""Resuming after the simulator itself has failed, and while it is still down."""

import shutil
from pathlib import Path

import pytest
from marks import slow
from running import make_agent, rows, train
from stopping import assert_same_run, brief, resume, stored_summary, train_until

import coachlite


def late(level="LateWithState", **overrides):
    settings = {"imports": ["crashing"], "schedule__checkpoint_every": 20, "schedule__keep_checkpoints": 2}
    return brief(level=f"crashing:{level}", **settings | overrides)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(late(), tmp_path_factory.mktemp("down") / "unbroken").run_dir


def fail(preset, place="step", at=50):
    Path(f"down-{place}").write_text(str(at))
    with pytest.raises(coachlite.RunError, match="the simulator is down"):
        train(preset, resume=True)
    Path(f"down-{place}").unlink()


def files(pattern="**/*"):
    return {path: path.read_bytes() for path in Path("run").glob(pattern) if path.is_file()}


@pytest.mark.parametrize("level", ["LateWithState", slow("Late")])
def test_tries_that_get_nowhere_change_no_checkpoint_and_no_log(level):
    fail(late(level))
    before = files("checkpoints/**/*"), files("*.csv")
    for at in (0, 0, 43 * (level == "LateWithState"), 0):  # that one goes back to step 40
        fail(late(level), at=at)
    assert (files("checkpoints/**/*"), files("*.csv")) == before
    assert (stored_summary()["steps"], stored_summary()["exact_resume"]) == (49, True)


@pytest.mark.parametrize(
    ("place", "at", "back_to"),
    [("step", 50, 40), ("step", 10, 0), slow("reset", 26, 20), slow("step", 90, 80)],
)
def test_a_state_that_a_failure_spoiled_comes_from_the_checkpoint_before(
    place, at, back_to, unbroken, caplog
):
    fail(late(schedule__keep_checkpoints=1), place, at)
    assert resume().exact_resume
    assert f"goes back to step {back_to}." in caplog.text
    assert_same_run("run", unbroken)


@pytest.mark.slow
def test_a_state_that_could_not_be_had_comes_from_the_checkpoint_before(unbroken):
    Path("down-get_state").write_text("50")
    train_until(50, late())
    Path("down-get_state").unlink()
    assert resume().exact_resume
    assert_same_run("run", unbroken)


@pytest.mark.slow
def test_a_simulator_that_dies_more_often_than_the_run_saves_still_gets_there():
    preset = late("ShortLived", schedule__checkpoint_every=0)
    train(preset, "unbroken")
    Path("mortal").touch()
    for _ in range(6):
        with pytest.raises(coachlite.RunError, match="leaks"):
            train(preset, resume=True)
    resume()
    assert_same_run("run", "unbroken")


def test_a_failure_before_the_first_step_saves_nothing(unbroken):
    fail(late(), at=0)
    assert not files("checkpoints/**/*")
    resume()
    assert_same_run("run", unbroken)


def test_an_agent_that_has_used_its_environment_does_not_go_back_to_the_start(caplog):
    agent = make_agent(late(), run_dir="run")
    Path("down-step").write_text("10")
    with pytest.raises(coachlite.RunError):
        agent.improve()
    Path("down-step").unlink()
    assert not agent.improve().exact_resume and "goes back" not in caplog.text


@pytest.mark.parametrize("workers", [0, slow(1)])
def test_a_replay_that_matches_by_luck_is_not_exact_after_a_failure(workers, caplog):
    fail(late("Unlucky", env__num_workers=workers))
    assert not resume().exact_resume
    assert "draws from random or numpy.random" in caplog.text


def test_restart_keeps_the_steps_that_going_back_would_redo(caplog):
    fail(late())
    fail(late(), at=0)
    kept = rows("run")
    assert not resume(env__resume="restart").exact_resume
    assert rows("run")[: len(kept)] == kept and rows("run")[len(kept)]["step"] == str(49 + 13)
    assert "another program" not in caplog.text


@pytest.mark.parametrize("wrapper", ["gymnasium.wrappers:RecordEpisodeStatistics", slow("crashing:Passing")])
def test_state_is_saved_through_a_wrapper_that_holds_nothing_that_matters(wrapper, unbroken):
    train_until(66, late(env__wrappers=[wrapper]))
    assert resume().exact_resume
    assert_same_run("run", unbroken)


def test_a_wrapper_that_may_hold_state_is_named_and_the_resume_is_not_exact(caplog):
    train_until(66, late(env__wrappers=["crashing:Counting"]))
    assert "A resume will not be exact" in caplog.text and "the wrapper Counting" in caplog.text
    caplog.clear()
    assert not resume().exact_resume
    assert "the wrapper Counting" in caplog.text


@pytest.mark.parametrize(("level", "place"), [("Late", "step"), slow("LateWithState", "reset")])
def test_a_failure_while_coming_back_shows_its_traceback_and_changes_nothing(level, place, monkeypatch):
    train_until(30, late(level))
    before, parameters = files(), coachlite.load_preset("run", resume=True)
    Path(f"down-{place}").write_text("0")
    with pytest.raises(coachlite.RunError, match=r"(?s)While resuming.*crashing\.py.*is down.*unchanged"):
        coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve()
    assert files() == before


def test_an_action_that_is_illegal_in_an_episode_that_went_otherwise_is_no_failure(caplog):
    train_until(90, late("Strict"))
    Path("strict").touch()
    assert not resume().exact_resume
    assert "the same seed and actions differently" in caplog.text


@pytest.mark.usefixtures("own_modules_are_forgotten")
def test_a_moved_run_goes_on_with_the_code_that_it_last_used():
    def resume_until(step):
        coachlite.config.imports._forget("paying")
        train_until(step, None)

    code = "import simulators\nclass Pay(simulators.Counter):\n    def step(self, action):\n"
    code += "        observation, _, *rest = super().step(action)\n        return observation, {}, *rest\n"
    Path("project").mkdir()
    Path("project/paying.py").write_text(code.format(1))
    train_until(9, brief(level="paying:Pay", imports=["project/paying.py"]))
    Path("project/paying.py").write_text(code.format(20))
    resume_until(18)
    shutil.move("project", "elsewhere")
    resume_until(27)
    assert [row["episode_return"] for row in rows("run")] == ["3"] * 3 + ["60"] * 6
    assert Path("run/code/earlier-1/paying.py").read_text() == code.format(1)
