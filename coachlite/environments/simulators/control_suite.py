"""The DeepMind Control Suite (Tassa et al., 2018), through Shimmy."""

from typing import Any

import gymnasium

from coachlite.config.sections import EnvSettings
from coachlite.environments.gym import GymEnvironmentWrapper, make_registered
from coachlite.environments.levels import CONTROL_SUITE


class ControlSuiteSettings(EnvSettings):
    """A task of the DeepMind Control Suite."""

    level: str
    """`domain:task` such as `cartpole:swingup`, or an id such as `dm_control/cartpole-swingup-v0`."""


class ControlSuiteEnvironmentWrapper(GymEnvironmentWrapper):
    """Tasks of the DeepMind Control Suite, as domain:task."""

    Settings = ControlSuiteSettings
    _needed_package = CONTROL_SUITE

    def make(self, settings: Any) -> gymnasium.Env[Any, Any]:
        env: Any = make_registered(CONTROL_SUITE.find(settings.level), settings)
        env.metadata = env.metadata | {"render_fps": 1 / (env.unwrapped.dt * settings.frame_skip)}
        return env
