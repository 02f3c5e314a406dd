"""The base class of everything that acts."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.policy.exploration.policies import Exploration, Greedy, Sampling, drawing
from coachlite.policy.raw_inputs import Frames, RawInputs, Row
from coachlite.system.seeds import stream

Choice = tuple[np.ndarray, dict[str, Any]]


class PolicyState(NamedTuple):
    """What `predict` remembers of the episodes under way. Each field has an entry for each environment."""

    recurrent: np.ndarray | None
    frames: list[Frames]


class PolicySettings(NamedTuple):
    """All that a `Policy` needs of the preset, in plain data."""

    seed: int = 0
    has_values: bool = False  # its network gives action values, not probabilities
    reads_masks: bool = False  # it takes the mask from the observation, if none is passed
    filters: dict[str, Any] | None = None
    wrappers: tuple[str, ...] = ()
    is_doom: bool = False
    gymnasium_id: str | None = None  # set if the preset's `imports` may be what registers this id
    frame_skip: int | None = None  # None where it was not recorded
    fixed_width: bool = False  # a user's network may need a set's empty slots too

    def with_env(self, env: Any, spaces: Spaces, *, has_imports: bool) -> "PolicySettings":
        """With the settings that come from the preset's `env` section, if it has one."""
        from coachlite.environments.simulators.doom import DoomSettings

        if env is None:
            return self
        is_id = env.type == "Gym" and ":" not in (env.level or ":")
        return self._replace(
            reads_masks=env.action_mask == "auto" and spaces.masked,
            filters=env.filters.model_dump() if spaces.unfiltered else None,
            wrappers=tuple(map(str, env.wrappers)),
            is_doom=isinstance(env, DoomSettings),
            gymnasium_id=str(env.level) if is_id and has_imports else None,
            frame_skip=env.frame_skip,
        )


class Policy(ABC):
    """The one thing that acts. A subclass defines `choose`, on which `act` and `predict` are built."""

    _state: PolicyState | None = None

    def __init__(self, spaces: Spaces, settings: PolicySettings | None = None) -> None:
        self.spaces, self.settings = spaces, settings or PolicySettings()

    @abstractmethod
    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """For a batch of encoded observations, the encoded actions and any columns that learning needs."""

    @cached_property
    def raw_inputs(self) -> RawInputs:
        return RawInputs(self.spaces, self.settings)

    @cached_property
    def greedy(self) -> Exploration:
        """How `act` chooses by default. Its random stream also serves the other ways."""
        return Greedy(None, self.spaces.actions, stream(self.settings.seed, "policy"))

    def reset(self) -> None:
        """Begins an episode of `act`, with an empty memory and stack of frames."""
        self._state = None

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool = True,
        *,
        measurements: Any = None,
    ) -> Any:
        """From one observation, as the environment gives it, to the action that the environment takes."""
        rows = [self.raw_inputs.row(observation, action_mask, measurements)]
        exploration = self.greedy if deterministic else Sampling(None, self.spaces.actions, self.greedy.rng)
        (action,), self._state = self._choose(rows, self._state, np.array([False]), exploration)
        return self.spaces.actions.decode(action)

    def predict(
        self,
        observation: Any,
        state: PolicyState | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        measurements: Any = None,
    ) -> tuple[Any, PolicyState | None]:
        """Stable-Baselines3's convention: for one observation or a batch, the actions and the next state.

        The state is None unless the policy is recurrent or stacks frames. Without one, every episode begins.
        """
        row, space = self.raw_inputs.row(observation, action_masks, measurements), self.spaces.actions
        rows = self.raw_inputs.split(*row) or [row]
        is_batch = rows[0] is not row
        starts = np.ravel(False if episode_start is None else episode_start).astype(bool)
        if len(starts) not in (1, len(rows)):
            raise ValueError(f"episode_start has {len(starts)} entries for {len(rows)} observations")
        if state is not None and not (isinstance(state, PolicyState) and len(state.frames) == len(rows)):
            raise ValueError(f"state must be None, or what predict gave for {len(rows)} observations")
        exploration = (
            self.greedy if deterministic else drawing(self.settings.has_values, space, self.greedy.rng)
        )
        # A vector environment that resets at its next step asks for an action at an episode's end too.
        actions, state = self._choose(
            rows, state, np.resize(starts, len(rows)), exploration, may_be_over=is_batch
        )
        kept = state if state.recurrent is not None or any(state.frames) else None
        if space.has_parts:
            chosen = space.for_vector(space.decode_batch(actions)) if is_batch else space.decode(actions[0])
            return chosen, kept
        batch = np.array([space.decode(action) for action in actions])
        return batch if is_batch else batch[0], kept

    def _choose(
        self,
        rows: list[Row],
        state: PolicyState | None,
        starts: Any,
        exploration: Exploration,
        *,
        may_be_over: bool = False,
    ) -> tuple[np.ndarray, PolicyState]:
        """The encoded actions, and the next state."""
        if state is None:
            state, starts = PolicyState(None, [()] * len(rows)), np.ones(len(rows), bool)
        inputs, frames = self.raw_inputs.read(rows, state.frames, starts, may_be_over)
        exploration.recurrent_state = state.recurrent
        actions, _ = self.choose(inputs, exploration)
        return actions, PolicyState(exploration.recurrent_state, frames)
