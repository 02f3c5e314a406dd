"""One run: make the environment, build the agent, and call its `improve()` or `evaluate()`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from coachlite.agents.registry import create_agent, require_playable
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import create_environment
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, one_line
from coachlite.evaluation.evaluable import Evaluable
from coachlite.evaluation.games import team_policies
from coachlite.evaluation.players import Policies
from coachlite.loading.footprint import require_room_for_workers
from coachlite.policy.network import NetworkPolicy
from coachlite.system.watchdog import noticing_hangs, watched


class StoredRun(Evaluable):
    """Evaluates a checkpoint whose policy runs in NumPy, with no agent and no TensorFlow."""

    def __init__(self, env: EnvironmentWrapper, tuning_parameters: TuningParameters) -> None:
        require_playable(env, tuning_parameters.env, tuning_parameters.spaces)
        super().__init__(env, tuning_parameters)
        self.load_checkpoint()

    def _load_policy(self, policy: dict[str, Any]) -> None:
        if not policy["description"]:
            raise PresetError(
                "The run's newest checkpoint is of another kind of agent. Run `evaluate` again."
            )
        states = team_policies(policy, self.spaces)
        self._policies = {name: NetworkPolicy.from_state(own) for name, own in states.items()}
        self.step = policy["step"]

    def current_policies(self) -> Policies:
        return self._policies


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
    """Yields the agent, or a `StoredRun` if there is no `agent` section. Closes the environment after."""
    with noticing_hangs():
        env, agent = open_environment(tuning_parameters), None
        try:
            agent = (create_agent if tuning_parameters.agent else StoredRun)(env, tuning_parameters)
            yield agent
        finally:
            if env is not None and (agent is None or agent.env is env):
                close_or_warn(env.close)
