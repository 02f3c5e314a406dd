"""The base class of everything that acts, and its way from raw observations to the environment's actions.

Pydantic is slow to import, so settings classes are imported only by a policy that has filters.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.checks import require_finite
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.reader import Reader, split_masks, split_observations, split_rows
from coachlite.errors import UserCodeError
from coachlite.policy.exploration.policies import Exploration, Greedy, Sampling, drawing
from coachlite.system.seeds import stream

Choice = tuple[np.ndarray, dict[str, Any]]


class PolicyState(NamedTuple):
    """What `predict` remembers of the episodes under way. Each field has an entry for each environment."""

    recurrent: np.ndarray | None
    frames: list[tuple[Any, ...]]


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
    def _spaces(self) -> Spaces:
        return self.spaces.growing()

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._spaces)

    @cached_property
    def greedy(self) -> Exploration:
        """How `act` chooses by default."""
        return Greedy(None, self.spaces.actions, stream(self.settings.seed, "policy"))

    @cached_property
    def _sampling(self) -> Exploration:
        return Sampling(None, self.spaces.actions, self.greedy.rng)

    @cached_property
    def _predicting(self) -> Exploration:
        return drawing(self.settings.has_values, self.spaces.actions, self.greedy.rng)

    @cached_property
    def _unfiltered(self) -> Observations | None:
        parts = self.spaces.unfiltered
        return Observations(parts, framed=True, grows=True) if parts else None

    @cached_property
    def _filters(self) -> Any:
        if not self.spaces.unfiltered:
            return None
        from coachlite.config.env import FilterSettings
        from coachlite.environments.wrappers.filters import DetachedFilters

        return DetachedFilters(self.spaces.unfiltered, FilterSettings(**self.settings.filters or {}))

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
        observation, measurements = self._without_variables(observation, measurements)
        rows = [(observation, action_mask, measurements)]
        exploration = self.greedy if deterministic else self._sampling
        (action,), self._state = self._choose(rows, self._state, np.array([False]), exploration)
        return self._spaces.actions.decode(action)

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
        observation, measurements = self._without_variables(observation, measurements)
        layouts, space = filter(None, [self._unfiltered, self._spaces.observations]), self._spaces.actions
        if (observations := split_observations(observation, layouts, space)) is None:
            rows = [(observation, action_masks, measurements)]
        else:
            count = len(observations)
            masks = split_masks(action_masks, count, "action_masks", space)
            rows = list(
                zip(observations, masks, split_rows(measurements, count, "measurements"), strict=True)
            )
        starts = np.ravel(False if episode_start is None else episode_start).astype(bool)
        if len(starts) not in (1, len(rows)):
            raise ValueError(f"episode_start has {len(starts)} entries for {len(rows)} observations")
        if state is not None and not (isinstance(state, PolicyState) and len(state.frames) == len(rows)):
            raise ValueError(f"state must be None, or what predict gave for {len(rows)} observations")
        exploration = self.greedy if deterministic else self._predicting
        # A vector environment that resets at its next step asks for an action at an episode's end too.
        is_batch = observations is not None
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
        rows: list[tuple[Any, Any, Any]],
        state: PolicyState | None,
        starts: Any,
        exploration: Exploration,
        *,
        may_be_over: bool = False,
    ) -> tuple[np.ndarray, PolicyState]:
        """Each row is an observation, its mask and its measurements. The actions are yet to be decoded."""
        if state is None:
            state, starts = PolicyState(None, [()] * len(rows)), np.ones(len(rows), bool)
        observations, masks, measurements = zip(*rows, strict=True)
        try:
            encoded, frames, depths = zip(*map(self._encode, observations, state.frames, starts), strict=True)
            allowed = self._masks(list(zip(observations, depths, masks, strict=True)), encoded, may_be_over)
        except UserCodeError as error:
            raise ValueError(str(error)) from None
        inputs = PolicyInput(stack(encoded), allowed, stack(tuple(map(self._measured, measurements))), starts)
        exploration.recurrent_state = state.recurrent
        actions, _ = self.choose(inputs, exploration)
        return actions, PolicyState(exploration.recurrent_state, list(frames))

    def _without_variables(self, observation: Any, measurements: Any) -> tuple[Any, Any]:
        """ViZDoom's observation holds the measurements."""
        if self.settings.is_doom and isinstance(observation, Mapping):
            from coachlite.environments.simulators.doom import split_observation

            observation, variables = split_observation(observation)
            return observation, variables if measurements is None else measurements
        return observation, measurements

    def _masks(self, rows: list[tuple[Any, int, Any]], encoded: Any, may_be_over: bool) -> np.ndarray | None:
        """Each row is a raw observation, its number of stacked frames, and the mask that was passed."""
        reader, observes = self._reader, self.settings.reads_masks
        given = [
            reader.observed_mask(observation, depth) if mask is None and observes else mask
            for observation, depth, mask in rows
        ]
        return reader.masks_if_any(given, encoded, may_be_over)

    def _measured(self, measurements: Any) -> np.ndarray | None:
        if measurements is None:
            return None
        values, size = np.array(measurements, np.float32).ravel(), self.spaces.measurements_size
        if values.size != size or not np.isfinite(values).all():
            raise ValueError(f"measurements must be {size} finite numbers, as in training, not {values}")
        return values

    def _encode(
        self, observation: Any, frames: tuple[Any, ...], episode_start: bool
    ) -> tuple[np.ndarray, tuple[Any, ...], int]:
        """The observation as the agent takes it, the stack of frames with it, and how many it came with."""
        filtered = self._spaces.observations
        try:
            encoded = (self._unfiltered or filtered).encode(observation)
        except UserCodeError as error:
            try:  # `create_environment` gives filtered ones
                encoded = filtered.encode(observation)
            except UserCodeError:
                advice = f". {wrapper_advice(self.settings.wrappers)}" if self.settings.wrappers else ""
                raise UserCodeError(f"{error}{advice}") from None
            depth = (self.settings.filters or {}).get("frame_stack", 1)
            return require_finite("observation", encoded, filtered), frames, depth
        require_finite("observation", encoded, self._unfiltered or filtered)
        if not self._filters:
            return encoded, frames, 1
        self._filters.frames = frames
        stacked = self._filters(observation, episode_start=episode_start or not frames)
        return filtered.encode(stacked), self._filters.frames, 1


def wrapper_advice(wrappers: tuple[str, ...]) -> str:
    return (
        "This policy was trained behind wrappers, which it does not apply itself. Put these around the "
        f"environment, the innermost first: {', '.join(wrappers)}."
    )
