"""CSV logs: the layout, the forms in which spreadsheets save it, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.dataset import load_dataset
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

LOG = """\
episode,obs_0,obs_1,action,reward,terminated,truncated,action_probability
a,0.5,1200.25,0,1.5,false,false,0.25
a,-0.75,3,1,-2,true,false,0.75
b,1.5,4,1,0.5,false,false,0.5
b,2.5,5,0,4,false,true,1
"""
HEADER, *ROWS = LOG.splitlines()
SHORT = "episode,obs,action,reward,terminated\n"
NUMBERED = "episode,step,obs,action,reward,terminated\n"
COACH = """\
action,all_action_probabilities,episode_id,episode_name,reward,transition_number,state_feature_0
0,"[0.25, 0.5, 0.25]",7,acrobot,-1,0,0.5
1,"[0.125, 0.75, 0.125]",7,acrobot,0,1,1.5
1,"[0.5, 0.5, 0.0]",8,acrobot,2,0,2.5
"""


def load(text, spaces=None, **settings):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset(DatasetSettings(path="log.csv", **settings), spaces)


def listed(columns):
    return {name: values.tolist() for name, values in columns.items()}


def episodes(dataset):
    """Each episode's first observation values."""
    values = dataset.steps["observation"][:, 0]
    return [values[dataset.episode == index].tolist() for index in range(dataset.num_episodes)]


def spaces(observations, actions, **others):
    return Spaces(Observations.of(observations), Actions.of(actions), **others)


def continental(text):
    return text.replace(",", ";").replace(".", ",")


def test_the_next_observation_is_the_episodes_next_row():
    dataset = load(LOG)
    assert listed(dataset.steps) == {
        "observation": [[0.5, 1200.25], [-0.75, 3], [1.5, 4], [2.5, 5]],
        "next_observation": [[-0.75, 3], [-0.75, 3], [2.5, 5], [2.5, 5]],
        "action": [0, 1, 1, 0],
        "reward": [1.5, -2, 0.5, 4],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
        "episode_start": [True, False, True, False],
        "action_probability": [0.25, 0.75, 0.5, 1],
    }
    assert str(dataset.spaces.actions) == "discrete from 0 to 1"


def test_a_last_row_that_did_not_terminate_counts_in_returns_but_is_no_transition():
    dataset = load(LOG)
    assert dataset.returns().tolist() == [-0.5, 4.5]
    assert dataset.returns(0.5).tolist() == [0.5, 2.5]
    transitions = listed(dataset.transitions())
    assert transitions["reward"] == [1.5, -2, 0.5]
    assert transitions["terminated"] == [False, True, False]
    assert transitions["truncated"] == [False, False, True]


@pytest.mark.parametrize(("flag", "terminated"), [("", False), ("false", False), ("true", True)])
def test_a_row_without_action_and_reward_is_the_final_observation(flag, terminated):
    transitions = listed(load(f"{SHORT}a,1,0,1,false\na,2,1,1,false\na,3,,,{flag}\n").transitions())
    assert transitions["next_observation"] == [[2], [3]]
    assert transitions["terminated"] == [False, terminated]
    assert transitions["truncated"] == [False, not terminated]


SAVED = {
    "byte-order mark": "\ufeff" + LOG,
    "Windows line ends": LOG.replace("\n", "\r\n"),
    "old Mac line ends": LOG.replace("\n", "\r"),
    "no last line end": LOG.strip(),
    "semicolons": LOG.replace(",", ";"),
    "tabs": LOG.replace(",", "\t"),
    "decimal commas": continental(LOG),
    "points between thousands": continental(LOG).replace("1200", "1.200"),
    "spaces between thousands": continental(LOG).replace("1200", "1\N{NO-BREAK SPACE}200"),
    "commas between thousands": LOG.replace("1200.25", '"1,200.25"'),
    "capitals": LOG.upper(),
    "German truth values": continental(LOG).replace("true", "WAHR").replace("false", "FALSCH"),
    "flags as numbers": LOG.replace("true", "1").replace("false", "0.0"),
    "minus signs": LOG.replace("-", "\N{MINUS SIGN}"),
    "per cent": LOG.replace(",0.25", ",25%").replace(",0.75", ",75.0 %"),
    "exponents": LOG.replace("1200.25", "1.20025E+03"),
    "empty rows": LOG.replace("\nb", "\n\n,,,,,,,\n  \nb") + "\n\n",
    "a title": 'Pump 3,,,\n"The reward, by episode"\n\n' + LOG,
    "a title in a Windows code page": ("Kühlung\n" + LOG).encode("cp1252"),
    "a line that names the separator": "sep=;\n" + continental(LOG),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in LOG.splitlines()),
    "spaces": LOG.replace(",", ", ").replace("obs_", "Obs "),
    "trailing separators": LOG.replace("\n", ",\n"),
    "a column of notes": "\n".join([f"note,{HEADER}", *(f'"a, b\nc",{row}' for row in ROWS)]),
    "columns in another order": "\n".join(",".join(line.split(",")[::-1]) for line in LOG.splitlines()),
    "episodes side by side": "\n".join([HEADER, ROWS[0], ROWS[2], ROWS[1], ROWS[3]]),
    "all at once": "\ufeffPump 3;;\r\n;;\r\n" + continental(LOG).upper().replace("\n", "\r\n;;\r\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_data(form):
    clean, saved = load(LOG), load(SAVED[form])
    assert listed(saved.steps) == listed(clean.steps)
    assert saved.checksum == clean.checksum


@pytest.mark.parametrize("change", [("1200.25", "1200.5"), ("-2,true", "-2,false"), ("b,2.5", "c,2.5")])
def test_other_data_has_another_checksum(change):
    assert load(LOG.replace(*change)).checksum != load(LOG).checksum


@pytest.mark.parametrize(("cell", "sign"), [("1,234", 1), ("\N{MINUS SIGN}1,234", -1)])
def test_an_open_decimal_mark_must_be_given(cell, sign):
    text = SHORT.replace(",", ";") + f"a;{cell};0;1;1\n"
    with pytest.raises(PresetError, match=rf"row 2, column obs: {cell} is ambiguous.*dataset\.decimal"):
        load(text)
    assert episodes(load(text, decimal="point")) == [[sign * 1234]]
    assert episodes(load(text, decimal="comma")) == [[pytest.approx(sign * 1.234)]]


def test_a_number_far_down_settles_the_decimal_mark():
    text = SHORT.replace(",", ";") + "a;1,250;0;1;0\n" * 1500 + "a;0,5;0;1;1\n"
    assert episodes(load(text)) == [[1.25] * 1500 + [0.5]]


def test_numbered_columns_are_read_in_the_order_of_their_numbers():
    numbers = sorted(map(str, range(1, 12)))
    header = ",".join(f"obs_{number}" for number in numbers)
    dataset = load(f"episode,{header},action,reward,terminated\na,{','.join(numbers)},0,0,1\n")
    assert dataset.steps["observation"].tolist() == [list(range(1, 12))]


def test_columns_can_be_mapped():
    text = "Batch,Temp (°C),Flow,reward,Valve,Yield,Done\n7,20,1.5,99,0,2,no\n7,21,2.5,99,1,3,yes\n"
    columns = {"episode": "batch", "observation": ["Flow", "Temp (°C)"], "action": "Valve"}
    steps = listed(load(text, columns=columns | {"reward": "Yield", "terminated": "Done"}).steps)
    assert steps["observation"] == [[1.5, 20], [2.5, 21]]
    assert (steps["action"], steps["reward"], steps["terminated"]) == ([0, 1], [2, 3], [False, True])
    with pytest.raises(PresetError, match=r"no column Yeild.*Yield.*dataset\.columns\.reward"):
        load(text, columns=columns | {"reward": "Yeild"})
    with pytest.raises(PresetError, match=r"no column for the reward, since .* gives reward another use"):
        load(text, columns=columns | {"observation": "reward"})


def test_coachs_layout_loads_as_it_is():
    dataset = load(COACH)
    assert episodes(dataset) == [[0.5, 1.5], [2.5]]
    assert dataset.steps["action_probability"].tolist() == [0.25, 0.75, 0.5]
    assert dataset.steps["terminated"].tolist() == [False, True, True]
    assert str(dataset.spaces.actions) == "discrete from 0 to 2"  # though the log never took the last
    assert not load(COACH, ending="truncated").steps["terminated"].any()


def test_placeholders_for_coachs_probabilities_are_ignored_with_a_warning(caplog):
    assert "action_probability" not in load(COACH.replace("0.125, 0.75, 0.125", "0, 0, 0")).steps
    assert "row 3, column all_action_probabilities" in caplog.text


def test_an_empty_column_of_probabilities_is_none():
    text = "\n".join([HEADER, *(row.rpartition(",")[0] + "," for row in ROWS)])
    assert "action_probability" not in load(text).steps


def test_an_id_that_comes_again_after_a_block_of_rows_is_open():
    text = SHORT + "".join(f"{name},{row},0,1,0\n" for row, name in enumerate("aabbaa"))
    with pytest.raises(PresetError, match=r"row 6, column episode: episode a broke off in row 3.*reused_ids"):
        load(text)
    assert episodes(load(text, reused_ids=False)) == [[0, 1, 4, 5], [2, 3]]
    assert episodes(load(text, reused_ids=True)) == [[0, 1], [2, 3], [4, 5]]


def test_ids_may_be_used_again_after_an_ending_or_where_the_steps_begin_again():
    assert episodes(load(f"{SHORT}a,1,0,1,1\na,2,0,1,0\na,3,0,1,1\n", reused_ids=True)) == [[1], [2, 3]]
    text = f"{NUMBERED}a,0,1,0,1,0\na,1,2,0,1,0\na,0,3,0,1,1\n"
    assert episodes(load(text, reused_ids=True)) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("-0.75", "#DIV/0!"), r"row 3, column obs_0: expected a number, not '#DIV/0!'"),
        ("Title\n\n" + LOG.replace("\nb,1.5", "\n\nb,"), r"row 7, column obs_0: .* the cell is empty"),
        (LOG.replace("-2", "NaN"), r"row 3, column reward: expected a number, not 'NaN'"),
        (LOG.replace("-2", "1e39"), r"row 3, column reward: expected a number, not '1e39'"),
        (LOG.replace("-2", "(2)"), r"row 3, column reward: expected a number, not '\(2\)'"),
        (LOG.replace("-2", '"2,5"'), r"row 3, column reward: expected a number, not '2,5'"),
        (LOG.replace("-2", "2,5"), r"row 3: there are more cells than the header's 8"),
        (LOG.replace("-2,true", "-2,maybe"), r"row 3, column terminated: expected true or false"),
        (LOG.replace("true,1\n", "true,0\n"), r"row 5, column action_probability: .* above 0"),
        (LOG.replace("true,1\n", "true,25\n"), r"row 5, column action_probability: .* at most 1, not 25"),
        (LOG.replace("b,1.5", ",1.5"), r"row 4, column episode: expected the episode's id"),
        (LOG.replace("b,", "a,"), r"row 4, column episode: episode a has ended, in row 3"),
        (LOG.replace("4,1,0.5", "4,,"), r"row 4, column action: expected an action, since the episode goes"),
        (LOG.replace("4,1,0.5", "4,left,0.5"), r"row 4, column action: expected a number, not 'left'"),
        (LOG.replace("\na,0.5", "\n,m,kg,,,,,\na,0.5"), r"row 2, column obs_0: expected a number, not 'm'"),
        (LOG.replace("obs_1", "obs_2"), r"row 1: there is a column obs_2, but no obs_1"),
        (LOG.replace("obs_1", "obs_0"), r"row 1: columns 2 and 3 are both called obs_0"),
        (LOG.replace("obs_1", "state_feature_1"), r"both obs_0 and state_feature_1 could hold"),
        (LOG.replace("reward", "rewards"), r"no column reward.*dataset\.columns\.reward"),
        (LOG.replace("terminated", "done"), r"no column terminated.*dataset\.ending"),
        (f"{NUMBERED}a,1,0,0,1,0\na,0,0,0,1,0\n", r"row 3, column step: .* Sort the rows by step"),
        (f"{NUMBERED}a,9:05,0,0,1,0\na,9:00,0,0,1,0\n", r"row 2, column step: .* number, not '9:05'"),
        (NUMBERED + "".join(f"a,{n},0,0,1,0\n" for n in (0, 1, 2, 4)), r"row 5, column step: .* missing"),
        (f"{SHORT}a,1,0,1,0\nb,1,0,1,0\n", r"holds no transition"),
        (f"{SHORT}a,1,0,1,0\na,1,900,1,1\n", r"from 0 to 900.*Set dataset\.actions"),
        (HEADER, r"no rows below its header"),
        ("", r"is empty"),
        (LOG.encode("utf-16"), r"Save it as CSV UTF-8"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(PresetError, match=message):
        load(text)


def test_a_missing_file_is_named():
    with pytest.raises(PresetError, match=r"There is no dataset nowhere\.csv"):
        load_dataset(DatasetSettings(path="nowhere.csv"))


@pytest.mark.parametrize(
    ("taken", "settings", "space", "encoded"),
    [
        ((-1, 1), {}, "discrete from -1 to 1", [0, 2]),
        ((1, 2), {"action_low": 0, "action_high": 3}, "discrete from 0 to 3", [1, 2]),
        ((0.5, 2), {}, "continuous from [0.5] to [2.]", [[-1], [1]]),
        ((0.5, 2), {"action_low": 0, "action_high": 2}, "continuous from [0.] to [2.]", [[-0.5], [1]]),
        ((0, 4), {"actions": "continuous"}, "continuous from [0.] to [4.]", [[-1], [1]]),
    ],
)
def test_without_spaces_the_actions_come_from_the_data(taken, settings, space, encoded):
    dataset = load(SHORT + "a,0,{},1,0\na,0,{},1,1\n".format(*taken), **settings)
    assert (str(dataset.spaces.actions), dataset.steps["action"].tolist()) == (space, encoded)


def test_given_spaces_decide_what_agents_see():
    text = "episode,obs,action_0,action_1,reward,terminated\na,2,0,3,1,0\na,1,1,4,1,1\n"
    steps = load(text, spaces(Discrete(3, start=1), MultiDiscrete([2, 5]))).steps
    assert steps["observation"].tolist() == [[0, 1, 0], [1, 0, 0]]
    assert steps["action"].tolist() == [[0, 3], [1, 4]]
    quantities = Box(np.float32([0, -4]), np.float32([1, 4]))
    assert load(text, spaces(Box(0, 9, (1,)), quantities)).steps["action"].tolist() == [[-1, 0.75], [1, 1]]


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Box(0, 9, (3,)), Discrete(2), "it has 2 values for a step's observation, where 3 are needed"),
        (MultiDiscrete([9, 9]), Discrete(2), "row 2, column obs_0: expected a whole number from 0 to 8"),
        (Box(0, 9, (2,)), Discrete(2, start=1), "row 2, column action: expected a whole number from 1 to 2"),
        (Box(0, 9, (2,)), Box(0, 0.5, (1,)), "row 3, column action: expected an action from 0 to 0.5, not 1"),
    ],
)
def test_data_that_does_not_fit_the_spaces_is_refused(observations, actions, message):
    with pytest.raises(PresetError, match=message):
        load(LOG, spaces(observations, actions))


def test_masks_and_measurements_follow_the_observations():
    header = "episode,obs,action,reward,terminated,action_mask_0,action_mask_1,measurement_0\n"
    dataset = load(f"{header}a,0,0,1,0,1,0,7\na,0,1,1,0,1,1,8\na,0,,,,0,1,9\n")
    assert (dataset.spaces.masked, dataset.spaces.measurements_size) == (True, 1)
    assert dataset.steps["next_action_mask"].tolist() == [[True, True], [False, True]]
    assert dataset.steps["next_measurements"].tolist() == [[8], [9]]


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.01, 1), (0.3, 3), (0.99, 9)])
def test_whole_episodes_are_held_out(share, count):
    dataset = load(SHORT + "".join(f"{n},{n},0,1,0\n{n},{n},1,1,1\n" for n in range(10)))
    kept, held = dataset.split(share)
    assert held.num_episodes == count
    assert sorted(episodes(kept) + episodes(held)) == episodes(dataset)
