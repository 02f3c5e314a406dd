"""Dict and Tuple actions, between the agent's flat arrays and the environment's structure."""

import json

import numpy as np
import pytest
from drawn_spaces import nests
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from structured import ACTIONS, box

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.checks import ActionSpaceCheck
from coachlite.environments.spaces.masks import encode_mask
from coachlite.environments.spaces.nesting import at, leaves
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, UserCodeError
from coachlite.policy.baselines import best_constant, repeated


def assert_like_a_sample(space, action):
    assert space.contains(action)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(action) is type(space.sample())
        for path, leaf in leaves(space):
            assert (type(at(action, path)), at(action, path).dtype) == (type(leaf.sample()), leaf.dtype)


@given(nests)
def test_every_action_is_in_its_space_for_single_and_vector_environments(space):
    actions = Actions.described(json.loads(json.dumps(Actions.of(space).description)))
    drawn = actions.random(np.random.default_rng(0), 6, None)
    if actions.continuous:
        drawn[3:, -actions.continuous.size :] *= 50
    decoded = actions.decode_batch(drawn)
    batch = iterate(batch_space(space, 6), actions.for_vector(decoded))
    ways = zip(
        map(actions.decode, drawn), actions.decode_each(drawn), actions.for_each(decoded), batch, strict=True
    )
    for row, (one, *others) in zip(decoded, ways, strict=True):
        assert_like_a_sample(space, one)
        assert np.array_equal(actions.conformed(one), row)
        for other in others:
            assert np.array_equal(spaces.flatten(space, other), spaces.flatten(space, one))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("one", "discrete"), ("choices", "multi-discrete"), ("boxes", "continuous"), ("nested", "hybrid")],
)
def test_the_kind_is_that_of_the_parts(name, kind):
    assert Actions.of(ACTIONS[name]()).kind == kind


def test_choices_come_first_for_the_agent_whatever_their_place_in_the_space():
    action = Actions.of(ACTIONS["pair"]()).decode(np.float32([2, -1, 0]))
    assert (action["machine"], action["speed"].tolist()) == (3, [0, 2.5])


def test_continuous_parts_encode_as_they_decode():
    actions = Actions.of(ACTIONS["boxes"]())
    assert actions.decode_batch(actions.encode(np.array([[2.25, 0, 4]]))).tolist() == [[2.25, 0, 4]]


ALL = [1] * 5


@pytest.mark.parametrize(
    ("mask", "flags"),
    [
        ({"machine": [0, 1, 1]}, [*ALL, 0, 1, 1, 1, 1, 1, 1]),
        ({"valves": (None, ([1, 0], [0, 0, 1])), "machine": None}, [1, 0, 0, 0, 1, 1, 1, *ALL]),
        ({"valves": (None, [1, 0, 0, 0, 1])}, [1, 0, 0, 0, 1, 1, 1, *ALL]),
        ({"lamps": np.int8([2, 0])}, [*ALL, *ALL, 1, 0]),
        ({"lamps": [0, 1, 1, 1]}, [*ALL, 1, 1, 1, 0, 1, 1, 1]),
        (np.arange(12) != 3, np.arange(12) != 3),
    ],
)
def test_a_mask_has_the_structure_of_the_action(mask, flags):
    actions = Actions.of(ACTIONS["nested"]())
    assert encode_mask(actions, mask).tolist() == list(map(bool, flags))


def test_a_tuple_of_masks_may_leave_out_the_boxes():
    actions = Actions.of(spaces.Tuple([box(1), spaces.Discrete(2), box(1)]))
    for mask in ((None, [0, 1], None), ([0, 1],), (None, [0, 1])):
        assert encode_mask(actions, mask).tolist() == [False, True]


def test_a_mask_means_what_it_means_to_gymnasium():
    space, rng = ACTIONS["nested"](), np.random.default_rng(0)
    mask = {
        "valves": (None, (np.int8([0, 1]), np.int8([1, 0, 1]))),
        "machine": np.int8([1, 1, 0]),
        "lamps": np.int8([1, 2]),
    }
    actions, _ = Actions.of(space), space.seed(0)
    flags = encode_mask(actions, mask)
    ours = actions.decode_batch(actions.random(rng, 200, flags[None]))
    theirs = np.array([actions.conformed(space.sample(mask)) for _ in range(200)])
    assert np.array_equal(*(np.unique(rows[:, actions.is_choice], axis=0) for rows in (ours, theirs)))
    assert all(actions.allows(row, flags) for row in theirs)
    assert not actions.allows(space.sample(mask) | {"machine": 3}, flags)
    assert np.array_equal(encode_mask(actions, actions.decode_mask(flags)), flags)


def test_a_vector_environment_gives_a_row_in_each_part_of_the_mask():
    actions, idle = Actions.of(ACTIONS["pair"]()), np.array([False, True])
    masks = encode_mask(
        actions, {"machine": np.array([[0, 1, 1], [0, 0, 0]]), "speed": None}, episode_over=idle
    )
    assert masks.tolist() == [[False, True, True], [True, True, True]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"machines": [1, 1, 1]}, "it has 'machines', where the space has 'speed', 'machine'"),
        ({"machine": [1, 1]}, r"action_mask\['machine'\] has 2 entries for 3 choices"),
        ({"machine": [0, 0, 0]}, "allows no action"),
        (([1, 1, 1], None), "is no dict"),
    ],
)
def test_a_faulty_mask_is_named(mask, message):
    with pytest.raises(UserCodeError, match=message):
        encode_mask(Actions.of(ACTIONS["pair"]()), mask)


@pytest.mark.parametrize("action", [{"machine": 1}, {"machine": 4, "speed": [1, 1]}, (1, [1, 1]), 1, None])
def test_an_action_outside_the_space_does_not_conform(action):
    assert Actions.of(ACTIONS["pair"]()).conformed(action) is None


def test_a_part_that_changes_is_noticed():
    check = ActionSpaceCheck(Actions.of(ACTIONS["pair"]()))
    check(ACTIONS["pair"]())
    with pytest.raises(UserCodeError, match="action space has changed"):
        check(ACTIONS["pair"](2))


def test_the_best_constant_has_both_parts_and_heeds_a_mask():
    actions = Actions.of(ACTIONS["pair"]())
    best = best_constant(actions, lambda all_: [-np.abs(each - [2, 0.5, -0.25]).sum() for each in all_])
    assert best.tolist() == [2, 0.5, -0.25]
    assert repeated(actions, best, 1, np.array([[True, True, False]])).tolist() == [[0, 0.5, -0.25]]


@pytest.mark.parametrize(
    ("space", "as_observation", "as_action"),
    [
        (spaces.Graph(box(1), None), "each as a Sequence", "one node or edge"),
        (spaces.Text(4), "embedding", "Discrete over the texts"),
        (spaces.OneOf([box(1), box(2)]), "Dict with a Discrete", "Dict with a Discrete"),
        (spaces.Sequence(spaces.Sequence(box(1))), "a set of its own", "env.action_selects"),
    ],
)
def test_other_spaces_are_refused_with_what_to_do_instead(space, as_observation, as_action):
    for encoding, advice in ((Observations, as_observation), (Actions, as_action)):
        with pytest.raises(PresetError, match=advice):
            encoding.of(spaces.Dict(inner=space))
