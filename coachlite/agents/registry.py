"""The values that `agent.type` may have, and making an agent from a preset."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from coachlite.agents import continuous, offline, policy, value
from coachlite.config.registry import Class, Registry
from coachlite.config.sections import TuningParameters
from coachlite.environments.probing import require_fit
from coachlite.environments.types import wrap_instance
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError
from coachlite.runs.checkpoints import Checkpoints

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

_FAMILIES = value, policy, continuous, offline
AGENTS = Registry(
    "agent",
    {name: f"{family.__name__}.{where}" for family in _FAMILIES for name, where in family.AGENTS.items()},
    aliases={alias: name for family in _FAMILIES for alias, name in family.ALIASES.items()},
    entry_points="coachlite.agents",
)


def register_agent(name: str) -> Callable[[Class], Class]:
    """A class decorator that makes `name` a value of `agent.type`."""
    return AGENTS.register(name)


def require_playable(env: EnvironmentWrapper, tuning_parameters: TuningParameters) -> None:
    if tuning_parameters.env.human_control:
        raise PresetError("env.human_control is on, so no agent acts. Use `coachlite play`.")
    require_fit(tuning_parameters.spaces, env, "the environment")


def _one(env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> Any:
    return AGENTS.find(tuning_parameters.agent.type)[1](env, tuning_parameters)


def _teams(env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> Any:
    from coachlite.agents.teams import Teams  # only now, since it loads TensorFlow

    members = {name: _one(None, tuning_parameters.of_team(name)) for name in tuning_parameters.learners}
    return Teams(env, tuning_parameters, members)


def create_agent(env: Any, tuning_parameters: TuningParameters) -> "Agent":
    """The preset's agent. With `evaluate` it holds the checkpoint's weights, or this raises.

    `env` is what `create_environment` gave, or a Gymnasium environment that takes that copy's place.
    """
    if env is not None:
        if not isinstance(env, EnvironmentWrapper):
            env = wrap_instance(env, tuning_parameters)
        require_playable(env, tuning_parameters)
    agent: Agent = (
        _teams(env, tuning_parameters) if tuning_parameters.learners else _one(env, tuning_parameters)
    )
    run_dir = tuning_parameters.run_dir
    if tuning_parameters.evaluate:
        if run_dir is None:
            raise PresetError(
                f"There is no run of {tuning_parameters.name} under ./experiments. Train it first."
            )
        agent.load_checkpoint()
    elif tuning_parameters.resume and run_dir and Checkpoints(run_dir).newest_first():
        agent.load_checkpoint()
    elif tuning_parameters.init_from:
        agent.start_from(tuning_parameters.init_from)
    return agent
