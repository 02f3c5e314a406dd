"""Seats' transitions come at uneven times, and no return may run from one seat or episode into another."""

import copy

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from coachlite.memories import rollout
from coachlite.memories.rollout import SeatEpisodes, SeatRollouts

# At each step, the seats that complete a transition, and whether it ends their episode.
SCRIPTS = st.lists(st.dictionaries(st.integers(0, 3), st.booleans(), min_size=1), min_size=4, max_size=40)
MAKERS = st.sampled_from([lambda: SeatRollouts(3, 2), lambda: SeatEpisodes(4)])


def steps_of(script):
    """An observation is the seat, its episode and the time within that."""
    clocks = {seat: [0, 0] for seat in range(4)}
    for ends in script:
        observations = np.array([[seat, *clocks[seat]] for seat in ends])
        yield {
            "seat": np.array(list(ends)),
            "observation": observations,
            "episode_start": observations[:, 2] == 0,
            "terminated": np.array(list(ends.values())),
            "truncated": np.zeros(len(ends), bool),
        }
        for seat, is_over in ends.items():
            clocks[seat] = [clocks[seat][0] + 1, 0] if is_over else [clocks[seat][0], clocks[seat][1] + 1]


def taken(memory, steps):
    blocks = []
    for step in steps:
        memory.add(step)
        blocks += [block for block, _ in memory.periods(0)]
    return blocks


@given(SCRIPTS, MAKERS)
def test_a_row_goes_on_from_the_one_before_unless_it_is_marked_as_a_start(script, make):
    blocks = taken(make(), steps_of(script))
    for block in blocks:
        observations = block["observation"]
        follows = (observations[1:] - observations[:-1] == [0, 0, 1]).all(-1)
        assert (follows == ~block["episode_start"][1:]).all()
    seen = [tuple(row) for block in blocks for row in block["observation"].reshape(-1, 3).tolist()]
    assert len(set(seen)) == len(seen)


@given(SCRIPTS)
def test_a_rollout_takes_the_oldest_transitions_and_loses_none(script):
    given = [row for step in steps_of(script) for row in step["observation"].tolist()]
    blocks = taken(SeatRollouts(3, 2), steps_of(script))
    assert len(blocks) == len(given) // 6
    for number, block in enumerate(blocks):
        assert sorted(block["observation"].reshape(6, 3).tolist()) == sorted(
            given[6 * number : 6 * number + 6]
        )


@given(SCRIPTS, MAKERS, st.integers(0, 40))
def test_going_on_from_a_state_changes_nothing(script, make, stop):
    steps, first, second = list(steps_of(script)), make(), make()
    blocks = taken(first, copy.deepcopy(steps[:stop]))
    second.set_state(copy.deepcopy(first.get_state()))
    blocks += taken(second, copy.deepcopy(steps[stop:]))
    np.testing.assert_equal(blocks, taken(make(), steps))


def test_an_endless_episode_reaches_replay_in_truncated_pieces(monkeypatch):
    monkeypatch.setattr(rollout, "_LONGEST_WAIT", 2)
    (block,) = taken(SeatEpisodes(4), steps_of([{0: False}] * 5))
    assert block["episode_start"].ravel().tolist() == [True, False, True, False]
    assert block["truncated"].ravel().tolist() == [False, True, False, True]


def test_a_column_that_comes_late_is_zeros_before():
    first, second = steps_of([{0: False}] * 2)
    (block,) = taken(SeatRollouts(2, 1), [first, second | {"bonus": np.ones(1)}])
    assert block["bonus"].ravel().tolist() == [0, 1]
