"""The base class of agents and stored policies, both of which can load a checkpoint and be evaluated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import require_simulator
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError
from coachlite.evaluation.comparison import Comparison
from coachlite.evaluation.players import Policies
from coachlite.evaluation.repeats import with_in_sample
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.folder import explaining_missing_files
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.signals import StopRequest


class Evaluable(ABC):
    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        self.env = env
        self.tuning_parameters = tuning_parameters
        self.spaces: Spaces = tuning_parameters.spaces
        self.phase = RunPhase.TEST
        self.step = 0
        self._loaded_version: object = None
        self._trains_here = False

    @abstractmethod
    def current_policies(self) -> Policies:
        """Returns the current policy of each team that learns."""

    @abstractmethod
    def _load_policy(self, policy: dict[str, Any]) -> None: ...

    def evaluate(
        self,
        num_episodes: int | None = None,
        keep_networks_synced: bool = False,
        *,
        deterministic: bool = True,
        on_episode: Callable[[Episode], None] | None = None,
        baselines: Any = (),
        scenarios: str | Path | Sequence[Mapping[str, Any]] | None = None,
        trace: str | Path | None = None,
        opponent: Any = None,
    ) -> Evaluation:
        """Plays episodes without learning, and returns their scores.

        By default the policy plays 10 episodes, or one for each of `scenarios`. Each of `baselines` then
        plays the same episodes. `trace` names a new CSV file, which gets a row for each step. In a game,
        `opponent` plays against the policy.

        If `num_episodes` is `sys.maxsize`, the policy plays until Ctrl-C, and the scores so far are returned.
        """
        parameters = self.tuning_parameters
        require_simulator(parameters.env)
        follows = keep_networks_synced and parameters.run_dir and not self._trains_here
        if not isinstance(baselines, list | tuple):
            baselines = [] if baselines is None else [baselines]
        if follows and (baselines or scenarios is not None or trace):
            raise PresetError("Baselines, scenarios and a trace need a policy that stays the same.")
        # If the caller gave a loaded agent its own environment, we cannot tell whether that environment holds
        # the training data.
        is_known = self._trains_here or self.env is None or self.env._is_as_preset
        with explaining_missing_files(parameters.run_dir), StopRequest().watching():
            comparison = Comparison(
                parameters,
                self,
                num_episodes,
                stochastic=not deterministic,
                baselines=baselines,
                scenarios=scenarios,
                trace=Path(trace) if trace else None,
                opponent=opponent,
            )
            evaluation = comparison.play(on_episode, reload=self.load_checkpoint if follows else None)
        return with_in_sample(evaluation, parameters) if is_known else evaluation

    def load_checkpoint(self) -> None:
        """Loads the policy from the run folder, unless that checkpoint is loaded already."""
        assert self.tuning_parameters.run_dir
        checkpoints, which = Checkpoints(self.tuning_parameters.run_dir), self.tuning_parameters.checkpoint
        version = checkpoints.version(which)
        if self._loaded_version is None or version not in (None, self._loaded_version):
            self._load_policy(checkpoints.load_policy(which))
            self._loaded_version = version

    def close_env(self) -> None:
        """Closes the environment that the agent was given, to free any network port or licence it holds."""
        if self.env is not None:
            env, self.env = self.env, None
            env.close()
