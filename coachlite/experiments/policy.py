"""A trained policy, for use in another program."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.agents.evaluation import situation_of
from coachlite.agents.registry import create_agent
from coachlite.environments.actions import DiscreteActions
from coachlite.environments.runner import Outcome
from coachlite.errors import UserCodeError
from coachlite.experiments.run import run_to_evaluate
from coachlite.exploration.policies import Greedy, Sampling
from coachlite.system.seeds import stream
from coachlite.tuning.load import load_preset

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent


class Policy:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        actions, rng = agent.spaces.actions, stream(agent.tuning_parameters.seed, "policy")
        self._greedy, self._sampling = Greedy(None, actions, rng), Sampling(None, actions, rng)
        self.reset()

    def reset(self) -> None:
        """Begins an episode."""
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
        try:
            encoded = spaces.observations.encode(observation)
            masks = action_mask is not None and isinstance(spaces.actions, DiscreteActions)
            mask = spaces.actions.encode_mask(action_mask) if masks else None
        except UserCodeError as error:
            raise ValueError(str(error)) from None
        if not np.isfinite(encoded).all():
            raise ValueError("the observation holds a value that is not finite")
        if measurements is not None:
            measurements = np.array(measurements, np.float32).ravel()
            if measurements.size != spaces.measurements_size or not np.isfinite(measurements).all():
                raise ValueError(
                    f"measurements must be {spaces.measurements_size} finite numbers, as in training, "
                    f"not {measurements}"
                )
        situation = situation_of(Outcome(encoded, mask, measurements), episode_start=self._episode_start)
        self._episode_start = False
        action, _ = self._agent.act(situation, self._greedy if deterministic else self._sampling)
        return spaces.actions.decode(action[0])


def load_policy(run: str | Path, checkpoint: str | Path = "last") -> Policy:
    """The policy of a run folder, or of a preset's newest run. It makes no environment."""
    run_dir = run_to_evaluate(str(run), str(checkpoint), wait=False)
    return Policy(
        create_agent(None, load_preset(None, run_dir=run_dir, evaluate=True, checkpoint=checkpoint))
    )
