"""CSV logs whose order, headers or quotation marks would lose or spoil data without a word."""

import logging
from pathlib import Path

import pytest
from running import tiny

import coachlite
from coachlite.config.dataset import DatasetSettings
from coachlite.config.yaml_files import to_yaml
from coachlite.datasets.dataset import load_dataset
from coachlite.errors import PresetError
from coachlite.runs import spreadsheet


def load(text, **settings):
    Path("log.csv").write_bytes(text.encode())
    return load_dataset(DatasetSettings(path="log.csv", **settings))


def observed(text, **settings):
    return load(text, **settings).steps["observation"].tolist()


def log_with(name, cells, order=None, *, ends=True, first=False):
    """One episode, whose observation counts its rows, with a further column."""
    rows = [f"a,{n},{n % 2},1,{int(ends and n == len(cells) - 1)}" for n in range(len(cells))]
    lines = [("episode,obs,action,reward,terminated", name)]
    lines += [(rows[n], cells[n]) for n in order or range(len(cells))]
    return "".join(",".join(line[::-1] if first else line) + "\n" for line in lines)


FOUR = [[0], [1], [2], [3]]
CLOCKS = [
    ("step", ["0", "1", "2", "3"]),
    ("Step #", ["0", "1", "2", "3"]),
    ("time_s", ["0.0", "0.1", "0.2", "0.3"]),
    ("Time (s)", ["8.5", "9", "10", "10.25"]),
    (
        "timestamp",
        ["2026-01-31T23:59:58.5Z", "2026-01-31T23:59:59Z", "2026-02-01T00:00:00Z", "2026-02-01T01:00:00Z"],
    ),
    (
        "datetime",
        [f"2026-10-25 {time}" for time in ("01:30+02:00", "02:30+02:00", "02:10+01:00", "03:00+01:00")],
    ),
    ("date", ["30.01.2026", "31.01.2026", "01.02.2026", "02.02.2026"]),
    ("time", ["1/31/2026 9:00 AM", "1/31/2026 11:30 AM", "1/31/2026 1:00 PM", "2/1/2026 12:10 AM"]),
    (
        "time",
        [
            "Sat 31 January 2026 9:00",
            "Sat 31 January 2026 23:00",
            "Sun 1 February 2026 8:00",
            "Mon 2 February 2026 7:00",
        ],
    ),
    ("time", ["0 days 23:00:00", "0 days 23:30:00", "1 days 00:00:00", "10 days 00:00:00"]),
    ("time", ["22:00", "23:30", "0:15", "9:05"]),
    ("time", ["11 AM", "12 PM", "1 PM", "2 PM"]),
    ("time", ["-1.5 s", "-1.25 s", "0 s", "1 s"]),
]


@pytest.mark.parametrize(("name", "cells"), CLOCKS, ids=lambda value: f"{value!s:.16}")
@pytest.mark.parametrize("reused_ids", [None, True])
@pytest.mark.parametrize("ends", [True, False])
def test_rows_that_go_back_in_time_are_refused_for_their_order(name, cells, reused_ids, ends, caplog):
    assert observed(log_with(name, cells, ends=ends), reused_ids=reused_ids) == FOUR
    assert not caplog.text
    for order, message in (([3, 2, 1, 0], "in reverse order"), ([1, 3, 0, 2], "out of order")):
        with pytest.raises(PresetError, match=f"comes after .* {message}.* Sort the rows by") as refusal:
            load(log_with(name, cells, order, ends=ends), reused_ids=reused_ids)
        assert "reused_ids" not in str(refusal.value)


@pytest.mark.parametrize(
    "cells",
    ["22,23,0,1", "30.01.,31.01.,01.02.,02.02.", "Q3 2025,Q4 2025,Q1 2026,Q2 2026", "11/25,12/25,1/26,2/26"],
)
def test_the_first_number_of_a_time_may_begin_anew(cells):
    assert observed(log_with("time", cells.split(","))) == FOUR
    with pytest.raises(PresetError, match="out of order"):
        load(log_with("time", cells.split(","), [1, 0, 2, 3]))


def test_without_strict_a_log_is_refused_once_over_a_quarter_of_its_times_go_back(caplog):
    cells = list("01234")
    one_of_four = log_with("time", cells, [0, 2, 1, 3, 4])
    assert observed(one_of_four, strict=False) == [[0], [2], [1], [3], [4]]
    assert "They are read as they stand" in caplog.text
    with pytest.raises(PresetError, match="out of order"):
        load(one_of_four)
    with pytest.raises(PresetError, match=r"out of order.* set dataset\.check_order to false"):
        load(log_with("time", cells, [1, 0, 3, 2, 4]), strict=False)


@pytest.mark.parametrize(("name", "cells"), [("sim_time", "0,1,2,3"), ("time", "0 s,1 s,2 s,3 s")])
def test_without_strict_times_that_older_releases_did_not_read_refuse_no_log(name, cells):
    shuffled = log_with(name, cells.split(","), [2, 1, 0, 3])
    assert observed(shuffled, strict=False) == [[2], [1], [0], [3]]
    with pytest.raises(PresetError, match="out of order"):
        load(shuffled)


def test_a_temperature_is_not_taken_for_a_time():
    assert observed(log_with("T", ["21", "20", "19", "18"])) == FOUR


def test_a_log_of_two_days_is_refused_in_reverse():
    with pytest.raises(PresetError, match="in reverse order"):
        load(log_with("date", ["2026-03-01"] * 2 + ["2026-03-02"] * 2, [3, 2, 1, 0], ends=False))


def test_a_date_and_a_time_are_read_together_under_any_names():
    cells = ["2026-03-01,9:00", "2026-03-02,8:00", "2026-03-03,7:00", "2026-03-04,6:00"]
    assert observed(log_with("date,time", cells)) == FOUR
    with pytest.raises(PresetError, match="column Uhr: 7:00 comes after 6:00"):
        load(log_with("Tag,Uhr", cells, [3, 2, 1, 0]), columns={"time": ["Tag", "Uhr"]})


def test_a_clock_may_go_back_only_where_summer_time_ends(caplog):
    times = ["1:30", "2:00", "2:30", "2:00", "2:30", "3:00"]
    assert len(observed(log_with("time", [f"2026-10-25 {time}" for time in times]))) == 6
    assert not caplog.text
    with pytest.raises(PresetError, match=r"row 5, column time: .* 2:00 comes after .* 2:30 in row 4"):
        load(log_with("time", [f"2026-10-26 {time}" for time in times]))


def test_a_time_that_counts_down_on_purpose_can_be_kept():
    assert observed(log_with("time", ["3", "2", "1", "0"]), check_order=False) == FOUR


@pytest.mark.parametrize(
    "cells", ["early,noon,late,night", "Dec 30,Dec 31,Jan 1,Jan 2", "58s,59s,1m 0s,1m 1s"]
)
def test_times_that_cannot_be_read_are_said_to_be_unchecked(cells, caplog):
    assert observed(log_with("time", cells.split(","))) == FOUR
    assert "the order is not checked" in caplog.text


def test_time_may_begin_anew_with_an_id_that_is_used_again():
    text = "episode,time,obs,action,reward,terminated\n" + "a,0,0,0,1,0\na,1,1,1,1,1\n" * 3
    assert load(text, reused_ids=True).num_episodes == 3


@pytest.mark.parametrize("spelling", ["Mon", "mon.", "\N{FULLWIDTH LATIN SMALL LETTER M}on"])
@pytest.mark.parametrize("row", range(3))
def test_an_id_that_is_mistyped_in_one_row_is_refused(spelling, row):
    rows = [f"{spelling if n == row else 'mon'},{n},0,1,{int(n == 2)}" for n in range(3)]
    with pytest.raises(PresetError, match=f"row {row + 2}, column episode: only this row has the id"):
        load("\n".join(["episode,obs,action,reward,terminated", *rows]))


def test_an_accent_may_be_saved_either_way():
    assert load("episode,obs,action,reward,terminated\n\xe9,0,0,1,0\ne\u0301,0,1,1,1\n").num_episodes == 1


def test_ids_that_differ_in_case_may_be_two_episodes():
    assert load("episode,obs,action,reward,terminated\naB,0,0,1,1\nAb,0,1,1,1\n").num_episodes == 2


def with_header(names):
    return f"episode,{names},action,reward (EUR),terminated\na,1,2,3,0,1,1\n"


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("obs_0,obs_2 [m/s],obs_1 (K)", [1, 3, 2]),
        ("obs[1],obs[0] (K),obs.2", [2, 1, 3]),
        ("obs_temp,obs_flow (l/s),obstacle", [1, 2]),
        ("obs_price,obs_next_price,obs_stock", [1, 2, 3]),
    ],
)
def test_every_observation_column_is_read(names, values, caplog):
    assert observed(with_header(names)) == [values]
    assert not caplog.text


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "notes",
    [
        ['12" pipe', "", "", ""],
        ['12" pipe', "", '3" valve', '"a, b"'],
        ['"big" pipe', "", "", 'the "big" one'],
        ['"cold, wet, dark, loud, late, slow\nand 1, 2, more"', "", '"12"" pipe"', ""],
        ['"[1, 2, 3, 4, 5, 6, 7,\n 1, 2, 3, 4, 5, 6, 7,\n 8]"', "", "", ""],
    ],
    ids=lambda notes: notes[0][:8],
)
def test_a_quotation_mark_inside_a_cell_is_part_of_it(notes, line_end, first):
    assert observed(log_with("note", notes, first=first).replace("\n", line_end)) == FOUR


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("later", [["", ""], ['x"', ""], ["", 'x"'], ["", '"x"']])
def test_a_stray_quotation_mark_swallows_no_rows(later, first):
    with pytest.raises(PresetError, match="row 3, column note: a quotation mark is left open"):
        load(log_with("note", ["", '"pipe', *later], first=first))


def test_a_stray_quotation_mark_is_found_in_a_long_file():
    with pytest.raises(PresetError, match=r"row 3.*: a quotation mark is left open"):
        load(log_with("note", ["", '"pipe', *[""] * 20_000]))


def test_every_row_and_column_is_accounted_for(caplog):
    caplog.set_level(logging.INFO, "coachlite")
    rows = "a,0,1,0,1,0,x\na,0,1,,,,\nb,0,1,1,1,1,\nc,0,1,1,1,0,\nc,0,1,1,1,0,\n"
    dataset = load(f"Pump 3\nepisode,obs_0,obs_1 (K),action,reward,terminated,note\n{rows}")
    assert caplog.messages == [
        f"Read 5 rows in 3 episodes from {dataset.name}. Transitions: 3; final observations: 1; last steps "
        "with no next observation: 1. The header is row 2. Columns read: episode; obs_0, obs_1 (K) as the "
        "observation; action; reward; terminated. Not read: note."
    ]


def test_a_log_that_is_too_large_is_refused_before_it_is_read(monkeypatch):
    with pytest.raises(PresetError, match="more columns than the limit of 50,000"):
        load("episode,obs,action,reward" + ",x" * 49_997 + "\n")
    monkeypatch.setattr(spreadsheet, "spare_memory", lambda: 300_000)
    with pytest.raises(PresetError, match="has about 1,001 rows, which need at least"):
        load(log_with("note", [""] * 1000))


@pytest.mark.slow
def test_a_stored_run_reads_its_log_as_it_did():
    rows = ['a,3,0,5,0,1,0,"x', "a,2,1,5,1,1,0,", 'a,1,2,5,0,1,0,y"', "a,0,3,5,1,1,1,"]
    Path("log.csv").write_text(
        "\n".join(["episode,time,obs_0,obs_1 (K),action,reward,terminated,note", *rows])
    )
    preset = {key: tiny()[key] for key in ("seed", "network")}
    preset |= {"agent": {"type": "BC"}, "dataset": {"path": str(Path("log.csv").absolute())}}
    with pytest.raises(PresetError, match="quotation mark"):
        coachlite.load_preset(preset)
    Path("run").mkdir()
    Path("run/preset.yaml").write_text(to_yaml(preset))
    Path("run/summary.json").write_text("{}")
    for source in (None, preset):
        data = coachlite.load_preset(source, run_dir="run", resume=True).data
        assert data.steps["observation"].tolist() == [[0], [3]]
