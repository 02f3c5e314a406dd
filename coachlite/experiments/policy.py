"""A trained policy, for use in another program."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.agents.evaluation import situation_of
from coachlite.agents.registry import create_agent
from coachlite.config.sections import EnvSettings
from coachlite.environments.actions import DiscreteActions
from coachlite.environments.doom import DoomSettings, split_observation
from coachlite.environments.filters import DetachedFilters
from coachlite.environments.observations import Observations
from coachlite.environments.runner import Outcome
from coachlite.errors import UserCodeError
from coachlite.experiments.run import run_to_evaluate
from coachlite.exploration.policies import Greedy, Sampling
from coachlite.system.seeds import stream
from coachlite.tuning.load import load_preset

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

log = logging.getLogger(__name__)


class Policy:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        actions, rng = agent.spaces.actions, stream(agent.tuning_parameters.seed, "policy")
        self._greedy, self._sampling = Greedy(None, actions, rng), Sampling(None, actions, rng)
        self._settings, unfiltered = agent.tuning_parameters.env or EnvSettings(), agent.spaces.unfiltered
        self._unfiltered = Observations(unfiltered, framed=True) if unfiltered else None
        self._filters = DetachedFilters(unfiltered, self._settings.filters) if unfiltered else None
        self.reset()

    def reset(self) -> None:
        """Begins an episode, with an empty memory and stack of frames."""
        self._episode_start = True

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool = True,
        *,
        measurements: Any = None,
    ) -> Any:
        """From one observation, as the environment gives it, to the action that the environment takes."""
        spaces = self._agent.spaces
        if isinstance(self._settings, DoomSettings) and isinstance(observation, Mapping):
            observation, variables = split_observation(observation)
            measurements = variables if measurements is None else measurements
        try:
            masks = action_mask is not None and isinstance(spaces.actions, DiscreteActions)
            mask = spaces.actions.encode_mask(action_mask) if masks else None
        except UserCodeError as error:
            raise ValueError(str(error)) from None
        if measurements is not None:
            measurements = np.array(measurements, np.float32).ravel()
            if measurements.size != spaces.measurements_size or not np.isfinite(measurements).all():
                raise ValueError(
                    f"measurements must be {spaces.measurements_size} finite numbers, as in training, "
                    f"not {measurements}"
                )
        encoded = self._encode(observation)  # last, so that a refused call leaves the stack as it was
        situation = situation_of(Outcome(encoded, mask, measurements), episode_start=self._episode_start)
        self._episode_start = False
        exploration = self._greedy if deterministic else self._sampling
        action, _ = self._agent.act(situation, exploration)
        # An episode has one memory, however each of its actions is chosen.
        self._greedy.recurrent_state = self._sampling.recurrent_state = exploration.recurrent_state
        return spaces.actions.decode(action[0])

    def _encode(self, observation: Any) -> np.ndarray:
        filtered = self._agent.spaces.observations
        try:
            encoded = _finite((self._unfiltered or filtered).encode(observation))
        except UserCodeError as error:
            with contextlib.suppress(UserCodeError):  # `create_environment` gives filtered ones
                return _finite(filtered.encode(observation))
            advice = f". {_wrapper_advice(self._settings)}" if self._settings.wrappers else ""
            raise ValueError(f"{error}{advice}") from None
        if self._filters:
            return filtered.encode(self._filters(observation, episode_start=self._episode_start))
        return encoded


def _finite(encoded: np.ndarray) -> np.ndarray:
    if not np.isfinite(encoded).all():
        raise ValueError("the observation holds a value that is not finite")
    return encoded


def _wrapper_advice(settings: EnvSettings) -> str:
    return (
        "This policy was trained behind wrappers, which it does not apply itself. Put these around the "
        f"environment, the innermost first: {', '.join(map(str, settings.wrappers))}."
    )


def load_policy(run: str | Path, checkpoint: str | Path = "last") -> Policy:
    """The policy of a run folder, or of a preset's newest run. It makes no environment."""
    run_dir = run_to_evaluate(str(run), str(checkpoint), wait=False)
    parameters = load_preset(None, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)
    if parameters.env and parameters.env.wrappers:
        log.warning(_wrapper_advice(parameters.env))
    return Policy(create_agent(None, parameters))
