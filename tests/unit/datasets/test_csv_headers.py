"""Columns that are matched by name, next observations, masks, and the files of `numpy.savetxt`."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Document
from coachlite.datasets.dataset import load_dataset
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError
from coachlite.loading.learner import load_data

STORED = {"strict": False, "check_masks": False}
STEP = "action,reward,terminated"


def load(text, spaces=None, **settings):
    if text:
        Path("log.csv").write_text(text)
    return load_dataset(DatasetSettings(path="log.csv", **settings), spaces)


def with_parts(masked=False, **sizes):
    parts = Dict({name: Box(-99, 99, (size,)) for name, size in sizes.items()})
    return Spaces(Observations.of(parts), Actions.of(Discrete(2)), masked)


def one_step(header):
    """The header's columns hold 1, 2, 3 and so on."""
    values = ",".join(str(number + 1) for number in range(header.count(",") + 1))
    return f"episode,{header},{STEP}\na,{values},0,1,1\n"


@pytest.mark.parametrize(
    ("header", "sizes", "expected"),
    [
        ("obs_temp,obs_flow", {"flow": 1, "temp": 1}, [2, 1]),
        ("Obs Temp (K),obs.flow [l/s]", {"flow": 1, "temp": 1}, [2, 1]),
        ("obs_temperature,obs_flow", {"flow": 1, "temp": 1}, [2, 1]),
        ("obs_0 (temp),obs_1 (flow)", {"flow": 1, "temp": 1}, [2, 1]),
        ("obs_0,obs_1", {"flow": 1, "temp": 1}, [1, 2]),
        ("obs_0,obs_1", {"goal": 1, "obs": 1}, [1, 2]),
        ("obs_room_temp,obs_flow_in", {"flow": 1, "roomTemp": 1}, [2, 1]),
        ("obs_temp_out,obs_temp", {"temp": 1, "temp_out": 1}, [2, 1]),
        ("obs_pos_2,obs_pos_1,obs_angle", {"angle": 1, "pos": 2}, [3, 2, 1]),
        ("obs_pos[1],obs_angle,obs_pos[0]", {"angle": 1, "pos": 2}, [2, 3, 1]),
        ("obs_pos_x,obs_pos_y,obs_angle", {"angle": 1, "pos": 2}, [3, 1, 2]),
        ("obs_zone2,obs_zone10,obs_zone1", {"zone1": 1, "zone10": 1, "zone2": 1}, [3, 2, 1]),
        ("obs_price,obs_next_price", {"next_price": 1, "price": 1}, [2, 1]),
    ],
)
def test_observation_columns_go_to_the_parts_that_they_name(header, sizes, expected):
    assert load(one_step(header), with_parts(**sizes)).steps["observation"].tolist() == [expected]


def test_columns_that_name_no_part_need_their_order_given():
    spaces = with_parts(flow=1, temp=1)
    with pytest.raises(
        PresetError, match="does not say which columns hold the observation's parts flow, temp"
    ):
        load(one_step("obs_t,obs_q"), spaces)
    listed = load(None, spaces, columns={"observation": ["obs_q", "obs_t"]})
    assert listed.steps["observation"].tolist() == [[2, 1]]


def test_a_run_keeps_the_order_of_its_named_columns_for_other_logs():
    Path("log.csv").write_text(one_step("obs_temp,obs_flow"))
    settings, _ = load_data(DatasetSettings(path="log.csv"), Document(), None, lambda spaces: spaces)
    Path("log.csv").write_text(one_step("obs_flow,obs_temp"))
    assert load_dataset(settings).steps["observation"].tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("header", "unread"),
    [
        ("obs_0,obs_temp", "obs_temp"),
        ("obs,obs_temp", "obs_temp"),
        ("obs_0,obs_1 (F),obs_1", r"obs_1 \(F\)"),
        ("obs_0,obs_1,next_obs_0", "next_obs_0"),
        ("obs_0,action_mask_left,action_mask_right", "action_mask_left, action_mask_right"),
    ],
)
def test_a_column_that_would_be_dropped_is_refused(header, unread):
    with pytest.raises(PresetError, match=rf"not clear where {unread} belongs.*dataset\.columns\."):
        load(one_step(header))


@pytest.mark.parametrize("name", ["step", "time"])
def test_two_rows_swapped_in_each_episode_are_refused(name):
    rows = [f"{episode},{t},{t},0,1,0" for episode in "ab" for t in (0, 1, 2, 4, 3, 5, 6, 7, 8, 9)]
    with pytest.raises(PresetError, match=f"row 6, column {name}: 3 comes after 4 in row 5"):
        load("\n".join([f"episode,{name},obs,{STEP}", *rows]))


def transitions(now, following, rows="a,1,2,0,1,0\na,2,3,1,1,0\nb,7,8,0,1,0\n"):
    return f"episode,{now},{following},{STEP}\n{rows}"


@pytest.mark.parametrize(
    ("now", "following", "columns"),
    [
        ("obs_0", "next_obs_0", {}),
        ("obs_0", "obs_next_0", {}),
        ("obs[0]", "Next Observation [0]", {}),
        ("obs", "next_state", {}),
        ("obs_temp", "obs_temp_next", {}),
        ("Level", "next level", {"observation": "Level"}),
        ("Level", "After", {"observation": "Level", "next_observation": "After"}),
    ],
)
def test_next_observations_complete_each_episodes_last_step(now, following, columns, caplog):
    caplog.set_level("INFO", "coachlite")
    steps = load(transitions(now, following), columns=columns).transitions()
    assert steps["observation"].tolist() == [[1], [2], [7]]
    assert steps["next_observation"].tolist() == [[2], [3], [8]]
    assert steps["truncated"].tolist() == [False, True, True]
    assert "Read 3 rows in 2 episodes" in caplog.text


def test_next_observations_are_matched_to_parts_too():
    text = f"episode,obs_temp,obs_flow,next_obs_flow,next_obs_temp,{STEP}\na,1,2,3,4,0,1,0\n"
    assert load(text, with_parts(flow=1, temp=1)).steps["next_observation"].tolist() == [[3, 4]]


def test_a_next_observation_may_be_blank_but_not_contradict_the_next_row():
    assert len(load(transitions("obs", "next_obs", "a,1,2,0,1,0\na,2,,1,1,1\n")).transitions()["reward"]) == 2
    with pytest.raises(PresetError, match=r"row 2, column next_obs: the next observation is 2, .* has 3"):
        load(transitions("obs", "next_obs", "a,1,2,0,1,0\na,3,4,1,1,0\n"))
    assert load(None, columns={"next_observation": []}).transitions()["next_observation"].tolist() == [[3]]


def test_a_last_step_with_masks_needs_the_next_mask_as_well():
    header = f"episode,obs,next_obs,action_mask_0,action_mask_1,{STEP}"
    rows = ["a,1,2,1,0,0,1,0", "a,2,3,1,1,1,1,0"]
    assert load("\n".join([header, *rows])).unfinished.tolist() == [False, True]
    text = f"{header},next_action_mask_0,next_action_mask_1\n{rows[0]},1,1\n{rows[1]},0,1\n"
    assert load(text).transitions()["next_action_mask"].tolist() == [[True, True], [False, True]]


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"delimiter": ","}, {}),
        ({"delimiter": ","}, {"episode": "# episode"}),
        ({"delimiter": "\t", "comments": "#"}, {}),
        ({"delimiter": " "}, {}),
        ({"delimiter": " ", "fmt": "%8.2f", "comments": ""}, {}),
    ],
)
def test_a_file_of_savetxt_is_read(options, columns):
    header = options["delimiter"].join(["episode", "obs_0", "action", "reward", "terminated"])
    np.savetxt("log.csv", [[0, 0.5, 0, 1, 0], [0, -1.5, 1, 2, 1]], header=f"Pump 3\n{header}", **options)
    dataset = load(None, columns=columns)
    assert (dataset.steps["observation"].tolist(), dataset.returns().tolist()) == ([[0.5], [-1.5]], [3])


def test_a_decimal_comma_in_one_cell_does_not_multiply_another_by_a_thousand():
    with pytest.raises(PresetError, match=r"column obs_1: 1\.125 is ambiguous.*dataset\.decimal"):
        load(f'episode,obs_0,obs_1,{STEP}\na,"1,2",1.125,0,1,1\n')


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("x", "0", "has no action masks, but the environment has"),
        ("action_mask_0,action_mask_1,action_mask_2", "1,1,1", "3 values for a step's action_mask, where 2"),
        ("action_mask_0,action_mask_1", "0,1", "row 2, column action: the mask forbids this action"),
    ],
)
def test_masks_that_are_absent_or_do_not_fit_are_refused(names, flags, message):
    with pytest.raises(PresetError, match=message):
        load(f"episode,obs,{names},{STEP}\na,0,{flags},0,1,1\n", with_parts(masked=True, x=1))


def test_the_keys_of_a_stored_run_read_a_log_as_its_release_did():
    def observed(text, spaces=None):
        return load(text, spaces, **STORED).transitions()["observation"].tolist()

    assert observed(one_step("obs_temp,obs_flow"), with_parts(masked=True, flow=1, temp=1)) == [[1, 2]]
    assert observed(one_step("obs_0,obs_temp")) == [[1]]
    assert observed(transitions("obs_0", "next_obs_0")) == [[1]]
    assert observed(f"# obs_0,obs_1,episode,{STEP}\n1,2,a,0,1,1\n") == [[2]]
    rows = "".join(f"a,{t},{t},0,1,0\n" for t in (0, 1, 3, 2, 4, 5))
    assert observed(f"episode,time,obs,{STEP}\n{rows}") == [[0], [1], [3], [2], [4]]
