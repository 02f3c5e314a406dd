"""The DeepMind Control Suite (Tassa et al., 2018), through Shimmy."""

from typing import Any

import gymnasium
import numpy as np

from coachlite.config.env import EnvSettings
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.levels import CONTROL_SUITE, make_registered


class ControlSuiteSettings(EnvSettings):
    """A task of the DeepMind Control Suite."""

    level: str
    """`domain:task` such as `cartpole:swingup`, or an id such as `dm_control/cartpole-swingup-v0`."""
    infinite_bounds: bool = True
    """Treat the `lqr` domain's action bounds of 1e10 as infinite."""


class ControlSuiteEnvironmentWrapper(GymEnvironmentWrapper):
    """Tasks of the DeepMind Control Suite, as domain:task."""

    Settings = ControlSuiteSettings
    _needed_package = CONTROL_SUITE

    def make(self, settings: Any) -> gymnasium.Env[Any, Any]:
        spec, overrides = CONTROL_SUITE.find(settings.level), {}
        if is_lqr := spec.name.startswith("lqr-"):
            # The task draws its spring constants at random. Fix the seed, so that they are the same in every
            # copy of the environment and after a resume.
            overrides["task_kwargs"] = {"random": 0} | (settings.kwargs.get("task_kwargs") or {})
        env: Any = make_registered(spec, settings, **overrides)
        simulator = env.unwrapped
        if is_lqr and settings.infinite_bounds:
            shape = simulator.action_space.shape
            simulator.action_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)
        if spec.name == "quadruped-escape":
            initialize = simulator.task.initialize_episode
            simulator.task.initialize_episode = lambda physics: initialize(_WithoutNewContexts(physics))
        env.metadata = env.metadata | {"render_fps": 1 / (simulator.dt * settings.frame_skip)}
        return env


class _WithoutNewContexts:
    """A proxy for MuJoCo's `physics` object that avoids creating OpenGL contexts.

    The `quadruped-escape` task uploads new terrain to OpenGL if `physics.contexts` is set. But on the real
    object, merely reading that property creates the contexts.
    """

    def __init__(self, physics: Any) -> None:
        self._physics, self.contexts = physics, physics._contexts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._physics, name)
