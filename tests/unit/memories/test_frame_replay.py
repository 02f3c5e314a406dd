"""Replay that stores each frame once."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coachlite
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations, scaled
from coachlite.memories import replay
from coachlite.memories import tables as frames_module
from coachlite.memories.replay import UniformReplay, row_bytes
from coachlite.runs.checkpoints import Checkpoints

STACK = gymnasium.spaces.Box(0, 255, (4, 5, 5), np.uint8)
MIXED = gymnasium.spaces.Dict(
    a=gymnasium.spaces.Box(0, 1e3, (2,)), b=STACK, c=gymnasium.spaces.Box(0, 255, (5, 5), np.uint8)
)


def spaces_of(space, framed=True):
    return Spaces(
        Observations(Observations.of(space).parts, framed=framed), Actions.of(gymnasium.spaces.Discrete(2))
    )


def make(space, *, num_envs, capacity, framed=True, n_step=3):
    return UniformReplay(
        UniformReplay.Settings(type="Uniform", capacity=capacity),
        spaces=spaces_of(space, framed),
        num_envs=num_envs,
        discount=0.5,
        n_step=n_step,
        total_steps=1000,
        rewards=lambda rewards, intrinsic: rewards,
    )


def steps_of(memory, lengths, count, shuffles=False):
    """Each frame shows its environment, episode and time. With `shuffles`, the planes are no stack."""
    observations = memory.spaces.observations

    def seen(env, episode, t):
        stack = np.zeros(STACK.shape, np.uint8)
        stack[:, 0, :3] = [(env, episode, max(0, t - back)) for back in (3, 2, 1, 0)]
        stack = np.roll(stack, t, axis=0) if shuffles else stack
        return observations.encode(
            {"a": [t + 0.5, 300], "b": stack, "c": stack[-1]} if len(observations.parts) > 1 else stack
        )

    for step in range(count):
        places = [(env, *divmod(step, length)) for env, length in enumerate(lengths)]
        columns = {
            "observation": [seen(*place) for place in places],
            "next_observation": [seen(env, episode, t + 1) for env, episode, t in places],
            "episode_start": [t == 0 for *_, t in places],
            "terminated": [False for _ in places],
            "reward": [np.float32(step) for _ in places],
        }
        yield {name: np.array(column)[None] for name, column in columns.items()}


def everything(memory):
    batch = memory.gather(np.arange(memory.table.first, memory.table.stop))
    return {name: scaled(column).tolist() for name, column in batch.items()}


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    capacity=st.sampled_from([1, 2, 7, 30]),
    period=st.integers(1, 5),
    space=st.sampled_from([STACK, MIXED]),
    shuffles=st.booleans(),
)
def test_frames_give_what_whole_observations_give(lengths, capacity, period, space, shuffles):
    framed, whole = (
        make(space, num_envs=len(lengths), capacity=capacity, framed=each) for each in (True, False)
    )
    for memory in framed, whole:
        steps = list(steps_of(memory, lengths, 4 * period, shuffles))
        for start in range(0, len(steps), period):
            memory.add(
                {name: np.concatenate([s[name] for s in steps[start : start + period]]) for name in steps[0]}
            )
    assert everything(framed) == everything(whole)


def test_after_wrapping_around_no_sample_mixes_episodes_or_environments():
    memory = make(STACK, num_envs=2, capacity=7)
    for steps in steps_of(memory, [3, 5], 23):
        memory.add(steps)
    batch = memory.sample((1, 64), np.random.default_rng(0)).columns
    before, after = (
        batch[name].reshape(64, 4, 25).astype(int) for name in ("observation", "next_observation")
    )
    assert (np.concatenate([before, after], 1)[..., :2] == before[:, :1, :2]).all()
    assert set(after[:, -1, 2] - before[:, -1, 2]) == {1, 2, 3}


def test_a_frame_is_stored_once_and_dropped_with_its_rows():
    memory = make(STACK, num_envs=2, capacity=40)
    (frames,) = memory.table.images.values()
    for step, steps in enumerate(steps_of(memory, [10, 10], 100), 1):
        memory.add(steps)
        assert frames.stop == 2 * (step + (step + 9) // 10), "one for each step, and one for each reset"
    assert frames.stop - frames.first == 40 + 4


def test_a_checkpoint_writes_only_new_frames_and_brings_all_back(tmp_path):
    memory, checkpoints = make(STACK, num_envs=2, capacity=60), Checkpoints(tmp_path)
    steps = list(steps_of(memory, [50, 50], 45))

    def frames_on_disk():
        files = (np.load(path) for path in tmp_path.rglob("*.npz"))
        return sorted(len(file["frame"]) for file in files if "frame" in file)

    for start, stop in (0, 30), (30, 35):
        for step in steps[start:stop]:
            memory.add(step)
        checkpoints.save(stop, {}, memory.get_state(), 3)
    assert frames_on_disk() == [10, 62]
    restored = make(STACK, num_envs=2, capacity=60)
    restored.set_state(Checkpoints(tmp_path).load_to_resume()[1])
    for step in steps[35:]:
        memory.add(step)
        restored.add(step)
    assert everything(restored) == everything(memory)


@pytest.mark.parametrize("is_stack", [True, False])
def test_planes_that_are_no_stack_bring_one_early_warning_if_they_cannot_fit(is_stack, monkeypatch, caplog):
    memory = make(STACK, num_envs=2, capacity=10_000)
    monkeypatch.setattr(frames_module, "usable_memory", lambda: 10_000 * row_bytes(memory.spaces))
    for steps in steps_of(memory, [50, 50], 110, shuffles=not is_stack):
        memory.add(steps)
    assert caplog.text.count("run out of memory") == (0 if is_stack else 1)


def test_a_million_atari_transitions_take_about_seven_gigabytes():
    assert 7056 < row_bytes(spaces_of(gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8))) < 7400


@pytest.mark.parametrize(("capacity", "fits"), [(900_000, True), (1_000_000, False)])
def test_a_capacity_that_cannot_fit_is_refused_before_training(capacity, fits, monkeypatch):
    monkeypatch.setattr(replay, "spare_memory", lambda: 7_000_000_000)
    env = {"level": "images:Lamp", "kwargs": {"shape": [84, 84]}, "filters": {"frame_stack": 4}}
    preset = {"env": env, "agent": {"type": "DQN"}, "memory": {"capacity": capacity}}
    if fits:
        assert coachlite.load_preset(preset).memory.capacity == capacity
    else:
        with pytest.raises(
            coachlite.PresetError, match=r"memory.capacity: 1,000,000 transitions need 7.3 GB"
        ):
            coachlite.load_preset(preset)
