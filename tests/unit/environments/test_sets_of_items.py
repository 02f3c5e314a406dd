"""Sequence observations: their slots, their statistics, and the mask of an action that selects an item."""

import json

import numpy as np
import pytest
from drawn_spaces import nests
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from structured import ACTIONS, ITEMS, box

from coachlite.config.env import EnvSettings
from coachlite.environments.spaces.description import Spaces, encodings_of
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.reader import Reader
from coachlite.errors import PresetError, UserCodeError
from coachlite.policy.set_formulas import observation_moments

JOBS = spaces.Dict(jobs=spaces.Sequence(box(1)), clock=box(1))


def seen(*jobs, clock=7):
    return {"jobs": [[job] for job in jobs], "clock": [clock]}


def selecting(observations=JOBS, actions="discrete", **settings):
    settings = EnvSettings(**{"action_selects": "jobs", "max_items": 4} | settings)
    return Spaces(*encodings_of(observations, ACTIONS[actions](), settings))


@given(nests, st.booleans(), st.integers(1, 3))
def test_each_item_is_flattened_as_gymnasium_does_whether_or_not_they_are_stacked(item, stack, count):
    space = spaces.Sequence(item, stack=stack, seed=0)
    observations = Observations(json.loads(json.dumps(Observations.of(space).parts)), max_items=3)
    sequence = space.sample(mask=(count, None))
    slots = observations.slots(observations.encode(sequence))
    assert slots[:count, 1:] == pytest.approx(np.array(spaces.flatten(space, sequence), float), rel=1e-3)
    assert slots[:, 0].tolist() == [1] * count + [0] * (3 - count)
    assert not slots[count:].any()


@pytest.mark.parametrize(
    ("item", "stack", "empty"),
    [
        ("box", False, ()),
        ("box", True, np.zeros((0, 2))),
        ("box", True, np.array([])),
        ("dict", False, []),
        ("dict", True, {"size": [], "kind": [], "seen": []}),
        ("tuple", True, (np.zeros((0, 2)), np.zeros((0, 2)))),
    ],
)
def test_a_set_may_be_empty(item, stack, empty):
    assert not Observations.of(spaces.Sequence(ITEMS[item](), stack=stack)).encode(empty).any()


def test_sets_share_the_slots_after_the_ordinary_parts():
    observations = Observations.of(
        spaces.Dict(**JOBS, crews=spaces.Sequence(spaces.Discrete(2))), max_items=2
    )
    encoded = observations.encode(seen(5, 6) | {"crews": (1,)})
    assert encoded.tolist() == [7, 1, 5, 1, 0, 1, 1, 6, 0, 0, 0]
    batch = {"jobs": ([[5], [6]], []), "clock": [[7], [8]], "crews": ((1,), ())}
    assert observations.encode_batch(batch, 2).tolist() == [encoded.tolist(), [8] + [0] * 10]


def test_too_many_items_name_the_key_unless_the_array_may_grow():
    observations = Observations.of(JOBS, max_items=2)
    with pytest.raises(UserCodeError, match=r"observation\['jobs'\] has 3 items, but env.max_items is 2"):
        observations.encode(seen(1, 2, 3))
    assert observations.replace(grows=True).encode(seen(1, 2, 3)).tolist() == [7, 1, 1, 1, 2, 1, 3]


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (None, "is no sequence"),
        ([{"size": 0}], "KeyError"),
        (
            [{"size": 0, "kind": 0, "seen": [0, 0]}],
            r"observation\[:\]\['kind'\] holds 0, but its space says 1 to 3",
        ),
        ({"size": [0], "kind": [1, 1], "seen": [[0, 0]]}, r"\['size'\] has shape \(1,\)"),
    ],
)
def test_an_item_outside_its_space_is_named(sequence, message):
    with pytest.raises(UserCodeError, match=message):
        Observations.of(spaces.Sequence(ITEMS["dict"]())).encode(sequence)


def test_statistics_are_shared_between_items_and_count_only_real_ones():
    small, large = (Observations.of(JOBS, max_items=count) for count in (3, 9))
    moments, restored = (observation_moments("relative", each) for each in (small, large))
    moments.update(
        np.array([small.encode(each) for each in (seen(990, 1010), seen(clock=9), seen(1010, 990))])
    )
    restored.set_state(moments.get_state())
    for each in (moments, restored):
        standardized = large.slots(each.standardize(large.encode(seen(*[1000] * 4, 1020))))
        assert standardized[:5] == pytest.approx(np.array([[1, 0]] * 4 + [[1, 2]]))
        assert not standardized[5:, 0].any()


def test_the_flags_of_items_stay_0_and_1():
    observations = Observations.of(spaces.Sequence(ITEMS["dict"]()), max_items=2)
    items = [{"size": size, "kind": kind, "seen": [1, 0]} for size, kind in ((1e-4, 1), (3e-4, 3))]
    moments, encoded = observation_moments("relative", observations), observations.encode(items)
    moments.update(encoded[None])
    assert moments.standardize(encoded)[:7] == pytest.approx([1, -1, 1, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("jobs", "own", "allowed"),
    [
        (2, None, [0, 1]),
        (3, [1, 0, 1], [0, 2]),
        (2, [0, 1, 1, 1, 1, 1], [1]),
        (0, None, [0]),
        (0, [], [0]),
        (0, [0, 0, 0], [0]),
    ],
)
def test_the_mask_allows_the_items_that_the_environments_own_does(jobs, own, allowed):
    for actions, mask in (("discrete", own), ("pair", {"machine": own})):
        spaces_ = selecting(actions=actions)
        encoded = spaces_.observations.encode(seen(*range(jobs)))
        assert np.flatnonzero(Reader(spaces_).mask(mask, encoded)).tolist() == allowed


@pytest.mark.parametrize(
    ("own", "message"), [([1], "1 entries for 2 items"), ([0, 0, 1], "none of the 2 items")]
)
def test_a_mask_must_cover_the_items_and_allow_one_until_the_episode_ends(own, message):
    encoded = selecting().observations.encode(seen(1, 2))
    with pytest.raises(UserCodeError, match=message):
        Reader(selecting()).mask(own, encoded)
    assert Reader(selecting()).mask(own, encoded, episode_over=True).tolist() == [True, True, False, False]


def test_neither_the_spaces_n_nor_max_items_is_compared():
    settings = EnvSettings(action_selects=True, max_items=50)
    masked = spaces.Dict(**JOBS, action_mask=spaces.MultiBinary(30))
    selecting().require_same(Spaces(*encodings_of(masked, ACTIONS["discrete"](30), settings)), "the other")
    with pytest.raises(PresetError, match=r"an index into observation\['jobs'\]"):
        selecting().require_same(Spaces(*encodings_of(JOBS, ACTIONS["discrete"](), EnvSettings())), "other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_selects": "job"}, "did you mean 'jobs'"),
        ({"action_selects": "clock"}, "not the name of a set. Give jobs"),
        ({"observations": box(2)}, "needs a Sequence"),
        ({"actions": "box"}, "needs one Discrete action"),
        ({"actions": "choices"}, "needs one Discrete action"),
        ({"observations": spaces.Tuple([JOBS, JOBS]), "action_selects": True}, "Give 0/jobs or 1/jobs"),
    ],
)
def test_action_selects_is_refused_where_it_names_no_set_or_no_index(changes, message):
    with pytest.raises(PresetError, match=message):
        selecting(**changes)
