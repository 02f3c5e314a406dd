"""`metrics.csv` across resumes, and in the hands of other programs."""

from pathlib import Path

import pytest
from running import rows

from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode

HERE, METRICS = Path(), Path("metrics.csv")


def record(recorder, *steps):
    for step in steps:
        recorder.episode(Episode(step, "train", 0.5, 3))
    recorder.flush()
    return recorder


def steps():
    return [int(row["step"]) for row in rows(HERE)]


def as_a_spreadsheet_saves():
    return b"\xef\xbb\xbf" + METRICS.read_bytes().replace(b",", b";").replace(b"\n", b"\r\n")


def killed_after_a_checkpoint():
    recorder = record(Recorder(HERE), 1, 2)
    state = recorder.get_state()
    record(recorder, 3).close()
    return state


def test_resuming_cuts_later_rows_and_half_a_row_and_sums_the_clock():
    state = killed_after_a_checkpoint()
    METRICS.write_bytes(METRICS.read_bytes() + b"4,0.0")
    recorder = Recorder(HERE, state | {"wall_time": 100.0})
    record(recorder, 3, 4).close()
    assert steps() == [1, 2, 3, 4]
    assert recorder.wall_time >= 100


@pytest.mark.parametrize("edit", [as_a_spreadsheet_saves, lambda: METRICS.read_bytes()[:-30]])
def test_a_log_edited_between_runs_is_set_aside_whole(edit, caplog):
    state = killed_after_a_checkpoint()
    METRICS.write_bytes(edited := edit())
    record(Recorder(HERE, state), 3).close()
    record(Recorder(HERE, state), 3).close()  # killed again before a newer checkpoint
    assert Path("metrics-edited-1.csv").read_bytes() == edited
    assert steps() == [3]
    assert "changed by another program" in caplog.text


def test_a_log_deleted_between_runs_is_mentioned(caplog):
    state = killed_after_a_checkpoint()
    METRICS.unlink()
    record(Recorder(HERE, state), 3).close()
    assert steps() == [3]
    assert "metrics.csv is gone" in caplog.text


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_log_replaced_or_deleted_during_training_loses_no_row(is_replaced):
    recorder = record(Recorder(HERE), 1, 2)
    edited = as_a_spreadsheet_saves()
    METRICS.unlink()
    if is_replaced:
        METRICS.write_bytes(edited)
    state = record(recorder, 3).get_state()
    record(recorder, 4).close()
    assert steps() == [1, 2, 3, 4]
    record(Recorder(HERE, state), 5).close()
    assert steps() == [1, 2, 3, 5]
    assert [path.read_bytes() for path in HERE.glob("*edited*")] == [edited] * is_replaced


def test_a_log_overwritten_during_training_is_not_continued_in_another_dialect(caplog):
    recorder = record(Recorder(HERE), 1, 2)
    METRICS.write_bytes(edited := as_a_spreadsheet_saves())
    recorder.get_state()
    record(recorder, 3).close()
    assert steps() == [3]
    assert Path("metrics-edited-1.csv").read_bytes() == edited
    assert "changed by another program" in caplog.text
