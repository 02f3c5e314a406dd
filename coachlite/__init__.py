"""A preset-driven trainer for reinforcement learning. The names in `__all__` are the public API."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each name is imported at first use, so that `import coachlite` and `coachlite --help` are fast.
_MODULE_OF = {
    "train": "experiments.run",
    "load_preset": "loading.load",
    "load_policy": "loading.policies",
    "create_environment": "environments.factory",
    "EnvTypes": "environments.factory",
    "EnvironmentWrapper": "environments.wrapper",
    "GymEnvironmentWrapper": "environments.gym",
    "RunPhase": "environments.wrapper",
    "create_agent": "agents.registry",
    "register_agent": "agents.registry",
    "Agent": "agents.agent",
    "ValueOptimizationAgent": "agents.value.family",
    "PolicyOptimizationAgent": "agents.policy.family",
    "DQNAgent": "agents.value.dqn",
    "PPOAgent": "agents.policy.ppo",
    "SACAgent": "agents.continuous.sac",
    "ReplayAgentSettings": "config.agent",
    "RolloutAgentSettings": "config.agent",
    "Network": "networks.network",
    "Adam": "learning.optimizer",
    "handle_main": "system.state",
    "handle_test_main": "system.state",
    "enable_interactive_mode": "system.state",
    "StateSaver": "system.state",
    "get_context": "system.context",
    "np_function": "system.np_function",
    "PresetError": "errors",
    "RunError": "errors",
    "TrainingInterrupted": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'coachlite' has no attribute {name!r}")
    # Skip the import below for `load_policy`, which starts no subprocess and must import quickly.
    if name != "load_policy":
        # This import registers each `StateSaver`, which passes global state on to subprocesses. It does not
        # load TensorFlow.
        importlib.import_module("coachlite.loading.load")
    if name.endswith("Agent") or name in ("Network", "Adam"):  # these import Keras
        importlib.import_module("coachlite.system.process").refuse_other_backend()
    return getattr(importlib.import_module(f"coachlite.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
