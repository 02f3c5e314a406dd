"""Evaluating a run's policy, which an agent and a stored policy do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import Situation, Spaces
from coachlite.environments.types import require_simulator
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError
from coachlite.policy.exploration.policies import Exploration
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.results import Episode, Evaluation
from coachlite.runs.working_dir import explaining_missing_files
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import StopRequest
from coachlite.training.evaluator import EPISODES, Evaluator


class BasePlayer(ABC):
    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        self.env = env
        self.tuning_parameters = tuning_parameters
        self.spaces: Spaces = tuning_parameters.spaces
        self.phase = RunPhase.TEST
        self.step = 0
        self._loaded_version: object = None
        self._trains_here = False

    @abstractmethod
    def act(self, situation: Situation, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]: ...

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
    ) -> Evaluation:
        """Plays without learning or storing. With `sys.maxsize` episodes, Ctrl-C returns the result.

        Each of `baselines` plays the same episodes: by default 10, or one for each of `scenarios`.
        `trace` is a new CSV file, which gets a row for each step.
        """
        require_simulator(self.tuning_parameters)
        follows = keep_networks_synced and self.tuning_parameters.run_dir and not self._trains_here
        seed = derive_seed(self.tuning_parameters.seed, "evaluate")
        if not isinstance(baselines, list | tuple):
            baselines = [] if baselines is None else [baselines]
        with explaining_missing_files(self.tuning_parameters.run_dir), StopRequest().watching():
            if baselines or scenarios is not None or trace:
                from coachlite.training.judging.judge import Judge  # which imports Polars

                if follows:
                    raise PresetError("Baselines, scenarios and a trace need a policy that stays the same.")
                judge = Judge(
                    self,
                    num_episodes,
                    seed,
                    deterministic=deterministic,
                    baselines=baselines,
                    scenarios=scenarios,
                )
                return judge.run(Path(trace) if trace else None, on_episode)
            with Evaluator(self, beside_training=False) as evaluator:
                return evaluator.play(
                    EPISODES if num_episodes is None else num_episodes,
                    seed,
                    deterministic=deterministic,
                    before_episode=self.load_checkpoint if follows else None,
                    on_episode=on_episode,
                )

    def load_checkpoint(self) -> None:
        """Takes the policy from the run folder, unless it holds that very one already."""
        assert self.tuning_parameters.run_dir
        checkpoints, which = Checkpoints(self.tuning_parameters.run_dir), self.tuning_parameters.checkpoint
        version = checkpoints.version(which)
        if self._loaded_version is None or version not in (None, self._loaded_version):
            self._load_policy(checkpoints.load_policy(which))
            self._loaded_version = version

    def close_env(self) -> None:
        """Frees the port or licence of the environment that the agent was given."""
        if self.env is not None:
            env, self.env = self.env, None
            env.close()
