"""The registry of the values of `agent.type`, and the function that creates an agent from a preset."""

import importlib
from collections.abc import Callable
from typing import Any

from coachlite.agents.spec import AgentSpec
from coachlite.config import imports
from coachlite.config.env import EnvSettings
from coachlite.config.network import LARGE_CNNS
from coachlite.config.registry import Class, Registry
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import wrap_instance
from coachlite.environments.runner import require_fit
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError
from coachlite.runs.checkpoints import Checkpoints
from coachlite.system.process import load_tensorflow

# The module of each bundled agent. The module defines the class `<name>Agent`, and the `specs.py` beside it
# defines `<name>Spec`.
_MODULES = {
    "DQN": "value.dqn",
    "DDQN": "value.ddqn",
    "C51": "value.c51",
    "QRDQN": "value.qrdqn",
    "Rainbow": "value.rainbow",
    "PAL": "value.pal",
    "MMC": "value.mmc",
    "NStepQ": "value.nstep_q",
    "PQN": "value.pqn",
    "BootstrappedDQN": "value.bootstrapped",
    "NEC": "value.nec",
    "DFP": "value.dfp",
    "PPO": "policy.ppo",
    "KLPenaltyPPO": "policy.kl_penalty_ppo",
    "ActorCritic": "policy.actor_critic",
    "PolicyGradient": "policy.policy_gradient",
    "SAC": "continuous.sac",
    "TQC": "continuous.tqc",
    "CrossQ": "continuous.crossq",
    "DDPG": "continuous.ddpg",
    "TD3": "continuous.td3",
    "NAF": "continuous.naf",
    "BC": "offline.bc",
    "BCQ": "offline.bcq",
    "CQL": "offline.cql",
    "TD3BC": "offline.td3bc",
    "IQL": "offline.iql",
}
AGENTS = Registry(
    "agent",
    {name: f"coachlite.agents.{module}:{name}Agent" for name, module in _MODULES.items()},
    aliases={
        "DoubleDQN": "DDQN",
        "CategoricalDQN": "C51",
        "QuantileRegressionDQN": "QRDQN",
        "MixedMonteCarlo": "MMC",
        "ClippedPPO": "PPO",
        "A2C": "ActorCritic",
        "PolicyGradients": "PolicyGradient",
        "SoftActorCritic": "SAC",
    },
    entry_points="coachlite.agents",
)


def register_agent(name: str) -> Callable[[Class], Class]:
    """Returns a class decorator that registers an agent, so that a preset can set `agent.type` to `name`."""
    return AGENTS.register(name)


def spec_of(name: object) -> type[AgentSpec]:
    """Returns the `AgentSpec` subclass for the agent called `name`.

    For a bundled agent, this does not import TensorFlow. For a user's agent, it is the agent class itself.
    """
    if (known := AGENTS.canonical(name)) in _MODULES:
        family = _MODULES[known].partition(".")[0]
        return getattr(importlib.import_module(f"coachlite.agents.{family}.specs"), f"{known}Spec")
    known, cls = AGENTS.find(name)
    if not (isinstance(cls, type) and issubclass(cls, AgentSpec)):
        raise PresetError(f"the agent {known} is not a subclass of Agent")
    attributes = [each for each in ("Settings", "action_kinds", "acts_with") if not hasattr(cls, each)]
    if missing := [*attributes, *sorted(cls.__abstractmethods__)]:
        raise PresetError(f"the agent {known} must define {', '.join(missing)}")
    return cls


def require_playable(env: EnvironmentWrapper, settings: EnvSettings, spaces: Any) -> None:
    if settings.human_control:
        raise PresetError("env.human_control is on, so no agent acts. Use `coachlite play`.")
    require_fit(spaces, env, "the environment")


def create_agent(env: Any, tuning_parameters: TuningParameters) -> Any:
    """Returns the preset's `Agent` or, for a multi-agent game, its `Teams`.

    `env` is the result of `create_environment`, or a Gymnasium environment to use instead. If
    `tuning_parameters.evaluate` is set, the agent is loaded from the run's checkpoint.
    """
    if env is not None:
        if not isinstance(env, EnvironmentWrapper):
            env = wrap_instance(env, tuning_parameters)
        require_playable(env, tuning_parameters.env, tuning_parameters.spaces)
    load_tensorflow(for_convolutions=tuning_parameters.network.torso in LARGE_CNNS)
    # The agent classes and `Teams` are imported by name here, so that this module loads without TensorFlow.
    teams = {name: tuning_parameters.of_team(name) for name in tuning_parameters.learners}
    if members := {name: AGENTS.find(team.agent.type)[1](None, team) for name, team in teams.items()}:
        agent = imports.resolve("coachlite.agents.teams:Teams")(env, tuning_parameters, members)
    else:
        agent = AGENTS.find(tuning_parameters.agent.type)[1](env, tuning_parameters)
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
