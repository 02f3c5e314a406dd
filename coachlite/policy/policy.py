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
    """The state that `predict` carries between steps. Each field has an entry for each environment."""

    recurrent: np.ndarray | None
    frames: list[Frames]


class PolicySettings(NamedTuple):
    """The settings from the preset that a `Policy` needs, as plain data."""

    seed: int = 0
    has_values: bool = False  # the network outputs action values, and not probabilities
    reads_masks: bool = False  # if the caller passes no action mask, read the mask from the observation
    filters: dict[str, Any] | None = None
    wrappers: tuple[str, ...] = ()
    is_doom: bool = False
    # The environment's Gymnasium id. It is set only if the preset has `imports`, which may register the id.
    gymnasium_id: str | None = None
    frame_skip: int | None = None  # None if the checkpoint did not record it
    # If true, each set stays padded to `env.max_items` items, since a user's network may expect that width.
    fixed_width: bool = False

    def with_env(self, env: Any, spaces: Spaces, *, has_imports: bool) -> "PolicySettings":
        """Returns a copy with the settings from `env`, which is the preset's `env` section or None."""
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
    """Chooses actions. A subclass defines `choose`, and inherits `act` and `predict`, which call it."""

    _state: PolicyState | None = None

    def __init__(self, spaces: Spaces, settings: PolicySettings | None = None) -> None:
        self.spaces, self.settings = spaces, settings or PolicySettings()

    @abstractmethod
    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """Returns encoded actions for a batch of encoded observations, and a dict of extra arrays.

        In training, the extra arrays are stored with the transitions for the agent to learn from.
        """

    @cached_property
    def raw_inputs(self) -> RawInputs:
        return RawInputs(self.spaces, self.settings)

    @cached_property
    def greedy(self) -> Exploration:
        """The exploration that `act` uses by default. Its random generator also draws stochastic actions."""
        return Greedy(None, self.spaces.actions, stream(self.settings.seed, "policy"))

    def reset(self) -> None:
        """Starts a new episode for `act`, by clearing the recurrent state and the stacked frames."""
        self._state = None

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool = True,
        *,
        measurements: Any = None,
    ) -> Any:
        """Returns the action to pass to the environment, for one observation from the environment."""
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
        """Returns the actions and the next state for one observation or a batch, as in Stable-Baselines3.

        The returned state is None unless the policy is recurrent or stacks frames. Passing `state=None`
        starts a new episode in every environment.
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
        # A vector environment that resets on the step after an episode ends also needs an action for the
        # final observation. That observation's mask may forbid every action, hence `may_be_over`.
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
        """Returns the encoded actions and the next state."""
        if state is None:
            state, starts = PolicyState(None, [()] * len(rows)), np.ones(len(rows), bool)
        inputs, frames = self.raw_inputs.read(rows, state.frames, starts, may_be_over)
        exploration.recurrent_state = state.recurrent
        actions, _ = self.choose(inputs, exploration)
        return actions, PolicyState(exploration.recurrent_state, frames)
