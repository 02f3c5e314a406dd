"""Checkpoints under kills, damage, full disks and readers, without an agent."""

import contextlib
import errno
import json
import shutil
import sys
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coachlite.errors import PresetError
from coachlite.memories.tables import RingTable
from coachlite.runs import archive
from coachlite.runs.archive import DamagedError, read_archive, write_archive
from coachlite.runs.checkpoints import Checkpoints


class Saver:
    """Saves at every tenth step, with a table that holds the numbers of the last 25 steps."""

    def __init__(self, keep=2):
        self.checkpoints, self.table, self.keep = Checkpoints(Path("run")), RingTable(25), keep

    def save(self, times=1):
        for _ in range(times):
            self.table.append({"number": np.arange(self.table.stop, self.table.stop + 10)})
            step = self.table.stop
            training = {"table": self.table.get_state(), "learners": {"agent": {}}}
            self.checkpoints.save(step, {"step": step}, training, self.keep)
        return self


def resumed_step(run_dir="run"):
    policy, training = Checkpoints(Path(run_dir)).load_to_resume()
    numbers = np.concatenate([chunk["number"] for chunk in training["table"]])
    assert numbers.tolist() == list(range(max(0, policy["step"] - 25), policy["step"]))
    return policy["step"]


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def chunks():
    return sorted(Path("run/checkpoints/replay").iterdir())


@contextlib.contextmanager
def between_statements(action):
    """Calls `action` before each line that `coachlite.runs` executes."""

    def trace(frame, event, argument):
        if frame.f_globals["__name__"].startswith("coachlite.runs."):
            action()
            return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["$", "value", "a", "a/0", "", "\0", "é", 1, (1, 2)]), inner)
    ),
    max_leaves=12,
)


@given(state=plain_data)
def test_plain_data_comes_back_as_it_was(state):
    write_archive(Path("state.npz"), state)
    assert repr(read_archive(Path("state.npz"))) == repr(state)


def test_arrays_keep_their_types_and_their_names():
    state = {"a": {"b": np.eye(2, dtype=np.float16)}, "a/b": np.arange(3), "c": np.float32(0.1)}
    state |= {"d\0e": np.zeros(1), "d\0f": np.ones(1)}
    write_archive(Path("state.npz"), state)
    assert repr(read_archive(Path("state.npz"))) == repr(state)
    assert np.load("state.npz")["a/b"].dtype == np.float16


def test_a_save_lets_go_of_its_arrays_without_the_garbage_collector():
    rows = np.zeros(3)
    watched = weakref.ref(rows)
    write_archive(Path("state.npz"), {"rows": rows})
    del rows
    assert watched() is None


def test_an_object_is_refused_by_its_path():
    with pytest.raises(archive.UnsavableError, match="parts/0 is a ndarray"):
        write_archive(Path("state.npz"), {"parts": [np.array([object()])]})


def test_no_changed_byte_goes_unnoticed():
    state, path = {"step": 7, "weights": np.arange(4.0)}, Path("state.npz")
    write_archive(path, state)
    whole = path.read_bytes()
    for position in range(len(whole)):
        for flipped_bits in (1, 8, 12):
            altered = bytearray(whole)
            altered[position] ^= flipped_bits
            path.write_bytes(altered)
            with contextlib.suppress(DamagedError):
                assert repr(read_archive(path)) == repr(state)


@pytest.mark.parametrize("keep", [1, 2])
def test_a_kill_between_any_two_statements_leaves_a_whole_checkpoint(keep, caplog):
    saver, seen, steps = Saver(keep).save(4), [], []

    def resume_a_copy():
        if (now := files()) not in seen:
            seen.append(now)
            steps.append(resumed_step(shutil.copytree("run", f"killed-{len(seen)}")))

    with between_statements(resume_a_copy):
        saver.save()
    assert len(steps) > 10
    assert steps == sorted(steps) and set(steps) == {40, 50}
    assert not caplog.records


def test_a_reader_survives_a_save_and_pruning_between_any_two_of_its_statements(caplog):
    saver, lines = Saver(keep=1).save(), []
    with between_statements(lambda: lines.append(None)):
        Checkpoints(Path("run")).load_weights()
    for moment in range(len(lines)):
        countdown = iter(range(moment, -10_000, -1))
        with between_statements(lambda countdown=countdown: next(countdown) or saver.save()):
            policy, training = Checkpoints(Path("run")).load_weights()
        assert policy["step"] == training["table"]["stop"] >= saver.table.stop - 10
    assert not caplog.records


@pytest.mark.parametrize("victim", ["policy.npz", "training.npz", "chunk"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-40])])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(victim, harm, caplog):
    Saver().save(4)
    harm(chunks()[-1] if victim == "chunk" else Path("run/checkpoints/step-000000040") / victim)
    before = sorted(files().values())
    assert resumed_step() == 30
    assert "using step-000000030 instead" in caplog.text
    assert sorted(files().values()) == before


def test_saving_after_a_fallback_does_not_prune_the_good_for_the_damaged():
    Saver(keep=3).save(5)
    for step in (40, 50):
        Path(f"run/checkpoints/step-{step:09d}/training.npz").write_bytes(b"")
    saver = Saver(keep=2)
    saver.table.set_state(saver.checkpoints.load_to_resume()[1]["table"])
    saver.save()
    assert [path.name for path in saver.checkpoints.newest_first()] == ["step-000000040", "step-000000030"]
    assert resumed_step() == 40


def test_a_full_disk_at_any_write_deletes_nothing_good(monkeypatch):
    for failing_write in range(9):
        shutil.rmtree("run", ignore_errors=True)
        saver, countdown = Saver(keep=1).save(4), iter(range(failing_write, -100, -1))
        before = files()

        def fsync(descriptor, countdown=countdown):
            if not next(countdown):
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr("os.fsync", fsync)
            saver.save()
        assert before.items() <= files().items()
        assert resumed_step() in (40, 50)


def test_a_save_writes_only_new_rows_and_drops_chunks_that_nothing_needs():
    saver = Saver().save(6)
    before = files("run/checkpoints/replay")
    saver.save()
    (new,) = set(chunks()) - set(before)
    assert read_archive(new)["number"].tolist() == list(range(60, 70))
    assert [int(path.name[:12]) for path in chunks()] == [30, 40, 50, 60]


def test_chunks_deleted_during_training_are_written_again():
    saver = Saver().save(4)
    chunks()[-2].unlink()
    saver.save()
    assert resumed_step() == 50


def test_when_only_replay_is_lost_the_message_points_to_the_weights():
    Saver().save(4)
    shutil.rmtree("run/checkpoints/replay")
    with pytest.raises(PresetError, match=r"(?s)No checkpoint.*--init-from"):
        resumed_step()
    assert len(Checkpoints(Path("run")).newest_first()) == 2


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    Saver().save(2)
    with zipfile.ZipFile("run/checkpoints/step-000000020/policy.npz", "w") as file:
        file.writestr("state.json", json.dumps({"format": archive.FORMAT + 1}))
    before = files()
    for load in (resumed_step, Checkpoints(Path("run")).load_policy):
        with pytest.raises(PresetError, match=f"has format {archive.FORMAT + 1}.*Upgrade"):
            load()
    assert files() == before
