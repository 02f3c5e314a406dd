"""The one dispatch that `train` and `evaluate` both reach."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.agents.registry import create_agent, require_playable
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import create_environment
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import Game
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, one_line
from coachlite.loading.footprint import require_room_for_workers
from coachlite.loading.reading import find_run
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.network import NetworkPolicy
from coachlite.runs.folder import RunFolder
from coachlite.system.watchdog import noticing_hangs, watched
from coachlite.training.player import BasePlayer, team_policies

log = logging.getLogger(__name__)

# How long `--forever` waits for a run that may have been started together with it.
STARTING_SECONDS = 20.0
_POLL_SECONDS = 0.2


class StoredPlayer(BasePlayer):
    """Evaluates a described policy, with no agent and no TensorFlow."""

    def __init__(self, env: EnvironmentWrapper, tuning_parameters: TuningParameters) -> None:
        require_playable(env, tuning_parameters)
        super().__init__(env, tuning_parameters)
        self.load_checkpoint()

    def _load_policy(self, policy: dict[str, Any]) -> None:
        if not policy["description"]:
            raise PresetError("The run's newest checkpoint is of another kind of agent. Evaluate it anew.")
        if isinstance(self.spaces, Game):
            self.members = {
                name: NetworkPolicy.from_state(own)
                for name, own in team_policies(policy, self.spaces).items()
            }
        else:
            self._policy = stored = NetworkPolicy.from_state(policy)
            self.spaces.require_same(stored.spaces.observations, stored.spaces.actions, "the checkpoint")
        self.step = policy["step"]

    def act(self, inputs: PolicyInput, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]:
        return self._policy.choose(inputs, exploration)


def run(tuning_parameters: TuningParameters, **evaluation: Any) -> Any:
    """Returns the summary of training or, with `tuning_parameters.evaluate`, the evaluation."""
    if not tuning_parameters.evaluate:
        require_room_for_workers(tuning_parameters.env, tuning_parameters.cluster)
    with opened_agent(tuning_parameters) as agent:
        return agent.evaluate(**evaluation) if tuning_parameters.evaluate else agent.improve()


@watched
def open_environment(tuning_parameters: TuningParameters) -> EnvironmentWrapper:
    try:
        env = create_environment(tuning_parameters)
    except PresetError:
        raise
    except Exception as error:
        raise PresetError(f"Making the environment failed with {one_line(error)}") from error
    if env is not None:
        env._is_as_preset = True
    return env


@contextlib.contextmanager
def opened_agent(tuning_parameters: TuningParameters) -> Iterator[Any]:
    """The agent in its environment, which is closed afterwards. With no `agent`, the stored policy."""
    with noticing_hangs():
        env, agent = open_environment(tuning_parameters), None
        try:
            agent = (create_agent if tuning_parameters.agent else StoredPlayer)(env, tuning_parameters)
            yield agent
        finally:
            if env is not None and (agent is None or agent.env is env):
                close_or_warn(env.close)


def run_to_evaluate(source: str | None, checkpoint: str, *, wait: bool) -> Path:
    """The folder of the run that is meant. With `wait`, not before it has the checkpoint."""
    if source is None and checkpoint not in ("last", "best"):
        source = next(
            (str(parent) for parent in Path(checkpoint).absolute().parents if RunFolder(parent).holds_run()),
            None,
        )
    deadline = time.monotonic() + STARTING_SECONDS * wait
    if wait and _find(source) is None:
        log.info("There is no run yet. Waiting %.0f s for one to start.", STARTING_SECONDS)
    while (folder := _find(source)) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if folder is None:
        where = (
            "under ./experiments"
            if source is None
            else f"at {source}, nor of such a preset under ./experiments"
        )
        raise PresetError(f"There is no run {where}. Train one first.")
    if source and RunFolder(Path(source)).holds_seeds():
        log.warning(
            "Of the seeds in %s, this takes only %s. `compare` sums up all.", source, folder.path.name
        )
    elif source is None or Path(source).absolute() != folder.path:
        log.info("Using the run %s", folder.path)
    if wait and checkpoint in ("last", "best") and not folder.checkpoints.version(checkpoint):
        log.info("Waiting for the run's first checkpoint.")
        while folder.is_training() and not folder.checkpoints.version(checkpoint):
            time.sleep(_POLL_SECONDS)
    folder.checkpoints.load_policy(checkpoint)  # says what is wrong before anything heavy loads
    return folder.path


def _find(source: str | None) -> RunFolder | None:
    try:
        return find_run(source)
    except PresetError:
        return None
