"""Scenario files, as people write them and as spreadsheets save them."""

from pathlib import Path

import pytest

from coachlite.errors import PresetError
from coachlite.evaluation.scenarios import Scenario, read_scenarios

CLEAN = """name,seed,options.Start,options.open,kwargs.plant.size,kwargs.city
cold,1200,-2.5,true,3,Oslo
Köln,,0.25,false,,NO
,7,,,4,
"""
EXPECTED = [
    Scenario("cold", 1200, {"Start": -2.5, "open": True}, {"plant": {"size": 3}, "city": "Oslo"}),
    Scenario("Köln", None, {"Start": 0.25, "open": False}, {"city": "NO"}),
    Scenario("3", 7, {}, {"plant": {"size": 4}}),
]
GERMAN_EXCEL = (
    "\ufeffFälle für 2025;;;;;;\r\n;;;;;;\r\n"
    " Name ;SEED;Options.Start;options.open;kwargs.plant.size;kwargs.city;Notes\r\n"
    'cold;1.200;-2,5;WAHR;3;Oslo;"a; b"\r\n;;;;;;\r\n'
    "Köln;;25%;FALSCH;;NO;\r\n;7;;;4;;\r\n;;;;;;\r\n"
)
YAML = """
- {name: cold, seed: 1_200, options: {Start: -2.5, open: true}, kwargs: {plant: {size: 3}, city: Oslo}}
- {name: Köln, options.Start: 0.25, options.open: false, kwargs.city: "NO"}
- seed: 7
  options:
  kwargs.plant.size: 4
"""


def read(text, name="cases.csv"):
    Path(name).write_bytes(text.encode(errors="surrogateescape"))
    return read_scenarios(name)


@pytest.mark.parametrize(("text", "name"), [(CLEAN, "a.csv"), (GERMAN_EXCEL, "a.CSV"), (YAML, "a.yaml")])
def test_every_spelling_gives_the_same_values_of_the_same_types(text, name):
    assert repr(read(text, name)) == repr(EXPECTED)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("3.0", 3.0),
        ("1e3", 1000.0),
        ("12345678901234567890", 12345678901234567890),
        ("yes", True),
        ("'007", "007"),
        ('"[1, 2.5]"', [1, 2.5]),
        ("2024-01-15", "2024-01-15"),
        ("null", None),
    ],
)
def test_a_cell_is_a_number_a_truth_value_a_list_or_text(cell, value):
    assert repr(read(f"options.x\n{cell}\n")[0].options["x"]) == repr(value)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("no yes", [False, True]),
        ("N S E", ["N", "S", "E"]),
        ("NO SE ES", ["NO", "SE", "ES"]),
        ("on off auto", ["on", "off", "auto"]),
        ("'N 'Y", ["N", "Y"]),
        ("'01067 0 0.5", ["01067", 0, 0.5]),
        ("#ff0000 #00ff00", ["#ff0000", "#00ff00"]),
        ("sum mean", ["sum", "mean"]),
        ("3 auto", [3, "auto"]),
    ],
)
def test_a_column_that_can_mean_one_thing_is_read_as_typed(cells, values):
    scenarios = read("\n".join(["options.x", *cells.split()]))
    assert repr([scenario.options["x"] for scenario in scenarios]) == repr(values)


def test_comments_are_no_scenarios_but_names_that_resemble_a_summary_may_be():
    rows = "# winter\nlow,1\nmean,2.5\n#summer,\nhigh,3\n#2,4\nmax,9\n'Total,5\n"
    names = [scenario.name for scenario in read(f"name,options.x\n{rows}")]
    assert names == ["low", "mean", "high", "#2", "max", "Total"]
    for rows in "min,1\nmean,2\nmax,3", "a,1\nb,3\nmax load,3", "a,1\nb,3\naverage day,1.5", ",3\na,1\nb,2":
        assert len(read(f"name,options.x\n{rows}\nSource: the weather service\n")) == 3


def test_a_name_in_yaml_is_as_typed_and_notes_are_ignored():
    text = "- {name: 1.10, notes: no}\n- {name: 007, Comment: x}\n- name: true\n"
    assert read(text, "a.yaml") == [Scenario("1.10"), Scenario("007"), Scenario("true")]


def test_every_column_is_optional_and_names_are_text():
    assert read("seed\n0\n5\n") == [Scenario("1", 0), Scenario("2", 5)]
    assert read(",name\n0,007\n1,'=a\n") == [Scenario("007"), Scenario("=a")]
    assert read("- name: 2024\n- {}\n", "a.yml") == [Scenario("2024"), Scenario("2")]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (
            "name,option.x\na,1\n",
            "a.csv",
            "row 1: 'option.x' is not a column of a scenario; did you mean 'options.x'",
        ),
        ("name,demand\na,1\n", "a.csv", "'demand' is not a column"),
        ("name,\na,1\n", "a.csv", "column 2 is not a column"),
        ("seed,Seed\n1,2\n", "a.csv", "two columns are called seed"),
        ("name,seed\na,1\nb,-1\n", "a.csv", "row 3: seed: expected greater than or equal to 0"),
        ("name,seed\na,1.5\n", "a.csv", "row 2: seed: expected a valid integer"),
        ("name,options.x\na,3\nb,12 kW\n", "a.csv", "row 3, column options.x: expected a number"),
        ("name,options.x\na,#DIV/0!\n", "a.csv", "row 2, column options.x: expected a number"),
        ("name;options.x\na;0,5\nb;0,25\nc;1.5\n", "a.csv", "row 4, column options.x: expected a number"),
        ("name;options.x\na;1.200\n", "a.csv", "1.200 is ambiguous"),
        ("name,options.x\na,off\n", "a.csv", "expected true or false"),
        ("name,options.x\na,3\nb,n/a\n", "a.csv", "row 3, column options.x: expected a number"),
        ("name,options.x\na,3\nTotal,3\n", "a.csv", "row 3: 'Total' looks like a summary"),
        ("options.city\nK\udcf6ln\n", "a.csv", "row 2, column options.city: this is not UTF-8"),
        ('options.x,options.y\n"1,2",1.125\n', "a.csv", "row 2, column options.y: 1.125 is ambiguous"),
        ("options.x;options.y\n1,2;1.125\n", "a.csv", "row 2, column options.y: 1.125 is ambiguous"),
        ("options.x\nno\nyes\nys\n", "a.csv", "row 4, column options.x: expected true or false.*'ys'"),
        ("options.x\nlow\nno\nhigh\n", "a.csv", "row 3, column options.x: expected true or false.*'no'"),
        ("options.x\nNO\nYS\n", "a.csv", "row 3, column options.x: expected true or false"),
        ("options.x\ntrue\nflase\n", "a.csv", "row 3, column options.x: expected true or false"),
        ("options.x\nN\nY\n", "a.csv", "row 2, column options.x: expected true or false.*'N'"),
        ("options.x\nja\nnein\n", "a.csv", "row 2, column options.x: expected true or false"),
        ("options.x\n10115\n01067\n", "a.csv", "row 3, column options.x: .* no leading zero.*'01067'"),
        ("options.x\n[01067]\n", "a.csv", "row 2, column options.x.*01067 is ambiguous"),
        ("name,seed,notes\na,1,\n,,ask Jo\n", "a.csv", "row 3, column notes: this row holds only 'ask Jo'"),
        ("name,seed\na,1\n# b,2\n", "a.csv", "row 3, column name: '# b' begins like a comment"),
        ("name,options.x\na,3\nMean,\n", "a.csv", "row 3: 'Mean' looks like a summary"),
        ("name,options.x\na,1\nb,3\nMean:,2\nc,7\n", "a.csv", "row 4: 'Mean:' looks like a summary"),
        ("name,options.x\na,1\nb,3\nMax,3\n", "a.csv", "row 4: 'Max' looks like a summary"),
        ("name,options.x\na,1\nb,3\nMean of all,2\n", "a.csv", "row 4: 'Mean of all' looks like a"),
        ("name,options.x\na,1\nb,3\nTotal (kW),4\n", "a.csv", "row 4: 'Total .kW.' looks like a"),
        ("name,options.x\na,1\nname,options.x\nb,3\n", "a.csv", "row 3: this row repeats the header"),
        ("name,options.x\n,kW\na,1\nb,3\n", "a.csv", "row 2: this row looks like units"),
        ("name,options.x,notes\na,1,\nb,3,\n,2,Mean\n", "a.csv", "row 4: 'Mean' looks like a summary"),
        ("options.x,options.y\n1,2\nMean,2\n", "a.csv", "row 3, column options.x: expected a number"),
        ("options.x,options.x.y\n1,2\n", "a.csv", "row 2: options.x is given twice"),
        (
            "- options: {outside:-12}\n",
            "a.yaml",
            "line 1: .*outside:-12: this is read as a key with no value",
        ),
        ("- options: {outside=3}\n", "a.yaml", "line 1: .*outside=3: this is read as a key with no value"),
        ("- kwargs.zip: 01067\n", "a.yaml", "line 1: .*zip: 01067 is ambiguous"),
        ("- name: a\n- notes: summer\n", "a.yaml", "line 2: this entry holds only a note"),
        ("name,seed\n", "a.csv", "there is no scenario"),
        ("PK", "a.xlsx", "is a workbook"),
        ("name: a\n", "a.yaml", "expected a list"),
        ("- name: a\n- cold\n", "a.yaml", "line 2: expected a list with an entry for each scenario"),
        ("- name: a\n- sed: 1\n", "a.yaml", "line 2: sed: unknown key; did you mean 'seed'"),
        ("- options: {heater: off}\n", "a.yaml", "off is ambiguous"),
    ],
)
def test_a_fault_is_named_with_its_place(text, name, message):
    with pytest.raises(PresetError, match=f"{name}.*{message}"):
        read(text, name)
