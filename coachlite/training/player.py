"""Evaluating a run's policy, which an agent and a stored policy do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import require_simulator
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.game import Game, stored_spaces
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError
from coachlite.policy.exploration.policies import Exploration
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.folder import explaining_missing_files
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import StopRequest
from coachlite.training.evaluator import EPISODES
from coachlite.training.games.evaluator import evaluator_for
from coachlite.training.in_sample import with_in_sample


def team_policies(checkpoint: dict[str, Any], game: Game) -> dict[str, dict[str, Any]]:
    """The stored policy of each team that learns in the game."""
    if "teams" not in checkpoint:
        raise PresetError("The checkpoint is of a single agent, but this environment has several.")
    game.require_same(stored_spaces(checkpoint["spaces"]), "the checkpoint")
    for name, team in game.learners.items():
        if not {game.agents[agent] for agent in team.agents} <= set(checkpoint["agents"].get(name, ())):
            stored = "; ".join(
                f"{each} ({', '.join(agents)})" for each, agents in checkpoint["agents"].items()
            )
            raise PresetError(f"The checkpoint has no policy for all of the team {name}. It has {stored}.")
    return {name: checkpoint["teams"][name] for name in game.learners}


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
    def act(self, inputs: PolicyInput, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]: ...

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
        """Plays without learning or storing. With `sys.maxsize` episodes, Ctrl-C returns the result.

        Each of `baselines` plays the same episodes: by default 10, or one for each of `scenarios`.
        `trace` is a new CSV file, which gets a row for each step. `opponent` takes a game's other seats.
        """
        require_simulator(self.tuning_parameters.env)
        follows = keep_networks_synced and self.tuning_parameters.run_dir and not self._trains_here
        seed = derive_seed(self.tuning_parameters.seed, "evaluate")
        if not isinstance(baselines, list | tuple):
            baselines = [] if baselines is None else [baselines]
        is_game, is_scripted = bool(self.tuning_parameters.teams), scenarios is not None or bool(trace)
        if follows and (baselines or is_scripted):
            raise PresetError("Baselines, scenarios and a trace need a policy that stays the same.")
        if is_game and is_scripted:
            raise PresetError("Scenarios and traces are for a single agent, and this run has several.")
        if opponent is not None and not is_game:
            raise PresetError("An opponent needs a run with several agents. For this one, give a baseline.")
        count, against = (
            EPISODES if num_episodes is None else num_episodes,
            {"opponent": opponent} if is_game else {},
        )
        # An environment that the caller gave to a loaded agent may hold other data.
        is_known = self._trains_here or self.env is None or self.env._is_as_preset
        with explaining_missing_files(self.tuning_parameters.run_dir), StopRequest().watching():
            if baselines and is_game:
                from coachlite.training.games.judging import judge_game  # which imports SciPy

                evaluation = judge_game(
                    self,
                    count,
                    seed,
                    deterministic=deterministic,
                    baselines=baselines,
                    on_episode=on_episode,
                    **against,
                )
            elif baselines or is_scripted:
                from coachlite.training.judging.judge import Judge  # which imports Polars

                judge = Judge(
                    self,
                    num_episodes,
                    seed,
                    deterministic=deterministic,
                    baselines=baselines,
                    scenarios=scenarios,
                )
                evaluation = judge.run(Path(trace) if trace else None, on_episode)
            else:
                with evaluator_for(self, beside_training=False, **against) as evaluator:
                    evaluation = evaluator.play(
                        count,
                        seed,
                        deterministic=deterministic,
                        before_episode=self.load_checkpoint if follows else None,
                        on_episode=on_episode,
                    )
        return with_in_sample(evaluation, self.tuning_parameters) if is_known else evaluation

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
