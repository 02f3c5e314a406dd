"""Experience replay (Lin, 1992), with n-step returns."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from coachlite.config.document import Problem
from coachlite.config.registry import Registry
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import PositiveCount, TypedSettings
from coachlite.environments.spaces.description import Spaces
from coachlite.memories.minibatches import (
    AUTORESET,
    FOLDED,
    INTRINSIC_REWARD,
    Columns,
    Minibatches,
    RewardRule,
)
from coachlite.memories.tables import FrameTable, RingTable
from coachlite.runs.folder import RunFolder
from coachlite.system.resources import spare_memory

MEMORIES = Registry(
    "memory",
    {
        "Uniform": "coachlite.memories.replay:UniformReplay",
        "Prioritized": "coachlite.memories.prioritized:PrioritizedReplay",
        "Hindsight": "coachlite.memories.hindsight:HindsightReplay",
    },
    aliases={
        "ExperienceReplay": "Uniform",
        "PrioritizedExperienceReplay": "Prioritized",
        "HindsightExperienceReplay": "Hindsight",
    },
)


# `rest_of_episode` looks at most this many steps ahead, in case an episode never ends.
MAX_STEPS = 1024
_STEPS_AT_ONCE = 64


class ReplaySettings(TypedSettings):
    capacity: PositiveCount = 1_000_000
    """The number of transitions that are kept, in total over all copies of the environment."""


def row_bytes(spaces: Spaces) -> int:
    """Estimates the bytes that a stored transition takes."""
    observations = spaces.observations
    both = (
        FrameTable(1, observations, 1).observation_bytes if observations.framed else 8 * observations.shape[0]
    )
    return both + 8 * (spaces.measurements_size + 2) + 4 * spaces.actions.size


class UniformReplay:
    """Keeps the newest transitions, and samples each with the same chance.

    Each step adds a row for every copy of the environment, so a transition's successor is `num_envs` rows
    later.
    """

    Settings: ClassVar[type[ReplaySettings]] = ReplaySettings

    def __init__(
        self,
        settings: Any,
        *,
        spaces: Spaces,
        num_envs: int,
        discount: float,
        n_step: int,
        total_steps: int,
        rewards: RewardRule,
    ) -> None:
        self.settings = settings
        self.spaces = spaces
        self.num_envs = num_envs
        self.discount = discount
        self.n_step = n_step
        self.total_steps = total_steps
        self.rewards = rewards
        self.recorded_rows = 0  # rows that came from a dataset, before the run's first step
        self.table = (
            FrameTable(settings.capacity, spaces.observations, num_envs)
            if spaces.observations.framed
            else RingTable(settings.capacity)
        )

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        capacity, size = tuning_parameters.memory.capacity, row_bytes(tuning_parameters.spaces)
        env = tuning_parameters.env
        # A copy of a batched environment can spend a step on resetting. With room for only one step of each
        # copy, replay might hold nothing but such steps.
        if env and env.batched and capacity < 2 * env.num_envs:
            yield Problem.at(
                "memory.capacity", f"this must hold two steps of each of {env.num_envs:,} copies"
            )
        run, data, available = tuning_parameters.run_dir, tuning_parameters.data, spare_memory()
        # When a run resumes, count only the rows that it will fill, which may be fewer than the capacity.
        if run and RunFolder(run).holds_run():
            capacity = min(capacity, tuning_parameters.schedule.total_steps + (len(data.time) if data else 0))
        if capacity * size > available and not tuning_parameters.evaluate:
            yield Problem.at(
                "memory.capacity",
                f"{capacity:,} transitions need {capacity * size / 1e9:,.1f} GB, and this run has "
                f"{available / 1e9:.1f} GB to spare; try {available // size // 2:,} or fewer",
            )

    def add(self, steps: Columns) -> None:
        """Stores newly collected steps. Each column is [time, environment, ...]."""
        self.table.append({name: column.reshape(-1, *column.shape[2:]) for name, column in steps.items()})

    def sample(self, shape: tuple[int, int], rng: np.random.Generator) -> Minibatches:
        """Draws transitions uniformly. `shape` is (number of updates, batch size)."""
        rows = rng.integers(self.table.first, self.table.stop, shape)
        while AUTORESET in self.table.columns and (again := ~self.is_transition(rows)).any():
            rows[again] = rng.integers(self.table.first, self.table.stop, np.count_nonzero(again))
        return Minibatches(self.gather(rows), rows=rows)

    def is_transition(self, rows: np.ndarray) -> np.ndarray:
        has_resets = AUTORESET in self.table.columns
        return ~self.table.read(AUTORESET, rows) if has_resets else np.ones(rows.shape, bool)

    def successors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row that follows each of `rows` in its episode, and flags for whether there is one.

        A row that has no successor is returned unchanged.
        """
        following = rows + self.num_envs
        goes_on = (following < self.table.stop) & ~self.table.read("episode_start", following)
        return np.where(goes_on, following, rows), goes_on

    def gather(self, rows: np.ndarray) -> Columns:
        """Returns the n-step transition that starts at each of `rows`.

        A transition spans fewer than `n_step` steps if its episode or the stored data ends sooner.
        Observations that consist only of images are returned as bytes.
        """
        table, last = self.table, rows
        reward = self.learned_reward(rows)
        discount = np.full(rows.shape, self.discount, np.float32)
        for _ in range(self.n_step - 1):
            last, goes_on = self.successors(last)
            reward = reward + goes_on * discount * self.learned_reward(last)
            discount = np.where(goes_on, discount * self.discount, discount)
        batch = {
            name: table.read_compact(name, last if name.startswith("next_") else rows)
            for name in table.columns
            if name not in FOLDED
        }
        batch["reward"] = reward
        batch["discount"] = discount * ~table.read("terminated", last)
        batch["weight"] = np.ones(rows.shape, np.float32)
        return batch

    def learned_reward(self, rows: np.ndarray) -> np.ndarray:
        intrinsic = (
            self.table.read(INTRINSIC_REWARD, rows) if INTRINSIC_REWARD in self.table.columns else None
        )
        return self.rewards(self.table.read("reward", rows), intrinsic)

    def get_state(self) -> dict[str, Any]:
        return {"transitions": self.table.get_state(), "recorded_rows": self.recorded_rows}

    def set_state(self, state: dict[str, Any]) -> None:
        self.table.set_state(state["transitions"])
        self.recorded_rows = state["recorded_rows"]


_BYTES_AT_ONCE = 4_000_000
_ROWS_AT_ONCE = 1024


def interleaved(transitions: Columns, num_envs: int) -> Iterator[Columns]:
    """Rearranges a dataset as if `num_envs` copies of the environment had played it in parallel.

    The dataset is cut into `num_envs` consecutive stretches, one for each copy. If the last stretch is too
    short, it is filled up from the start of the dataset. Yields chunks of [time, environment, ...].
    """
    count = len(transitions["reward"])
    length = math.ceil(count / num_envs)
    rows = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // transitions["observation"][0].nbytes)
    piece = max(1, rows // num_envs)
    for start in range(0, length, piece):
        time = np.arange(start, min(start + piece, length))[:, None]
        positions = (time + length * np.arange(num_envs)) % count
        steps = {name: column[positions] for name, column in transitions.items()}
        steps["episode_start"] |= time == 0
        steps["truncated"] |= (time == length - 1) & ~steps["terminated"]
        yield steps


def rest_of_episode(memory: UniformReplay, rows: np.ndarray) -> Columns:
    """Merges the steps from each row to its episode's end into one transition.

    The result has the columns `reward` and `discount`, and those whose names start with `next_`. `discount`
    is 0 only if the episode terminated. It is not 0 if the episode was truncated, is unfinished, or has more
    than `MAX_STEPS` steps left.
    """
    offsets = np.arange(_STEPS_AT_ONCE)
    discounts = (memory.discount**offsets).astype(np.float32)
    reward, steps = np.zeros(rows.size), np.zeros(rows.size, np.int64)
    unfinished = np.arange(rows.size)
    for taken in range(0, MAX_STEPS, _STEPS_AT_ONCE):
        window = rows.ravel()[unfinished, None] + (taken + offsets) * memory.num_envs
        goes_on = memory.successors(window)[1]
        outlasts = goes_on.all(axis=1)
        length = np.where(outlasts, _STEPS_AT_ONCE, goes_on.argmin(axis=1) + 1)
        rewards = np.where(offsets < length[:, None], memory.learned_reward(window), 0)
        reward[unfinished] += memory.discount**taken * (rewards * discounts).sum(axis=1)
        steps[unfinished] += length
        unfinished = unfinished[outlasts]
        if not unfinished.size:
            break
    lengths = steps.reshape(rows.shape)
    table, last = memory.table, rows + (lengths - 1) * memory.num_envs
    return {
        "reward": reward.reshape(rows.shape).astype(np.float32),
        "discount": (memory.discount**lengths * ~table.read("terminated", last)).astype(np.float32),
        **{name: table.read(name, last) for name in table.columns if name.startswith("next_")},
    }


class Future(NamedTuple):
    # How much each measurement has changed `offset` steps later, as [..., offset, measurement]. If the
    # episode's stored steps end sooner, this is the change up to the last of them.
    change: np.ndarray
    # How many more stored steps would be needed to reach each offset, as [..., offset]. It is 0 if the
    # episode terminated, since nothing changes after that.
    steps_missing: np.ndarray
    last: np.ndarray  # the last row of the episode that was read, for each starting row


def future_of(memory: UniformReplay, rows: np.ndarray, offsets: np.ndarray) -> Future:
    """Returns DFP's targets: how the measurements change from each row to `offsets` steps later.

    `offsets` must be ascending. If the environment has no measurements, the sum of the rewards is used
    instead.
    """
    table, stride = memory.table, memory.num_envs
    ahead = rows[..., None] + stride * np.arange(offsets[-1])
    _, goes_on = memory.successors(ahead[..., :-1])
    stored = 1 + np.logical_and.accumulate(goes_on, -1).sum(-1)
    taken = np.minimum(offsets, stored[..., None])
    if memory.spaces.measurements_size:
        reached = table.read("next_measurements", rows[..., None] + stride * (taken - 1))
        change = reached - table.read("measurements", rows)[..., None, :]
    else:
        change = np.take_along_axis(memory.learned_reward(ahead).cumsum(-1), taken - 1, -1)[..., None]
    last = rows + stride * (stored - 1)
    return Future(change, (offsets - taken) * ~table.read("terminated", last)[..., None], last)
