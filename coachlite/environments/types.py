"""The registry of environment types, and making an environment from a preset."""

import logging
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from coachlite.config.document import dotted
from coachlite.config.objects import PythonObject, as_arguments
from coachlite.config.registry import Class, Registry
from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.environments.given import is_environment, missing_objects
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.levels import find_level
from coachlite.environments.rendering.camera import drawing, is_watched
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.environments.wrappers.filtered import filtered
from coachlite.errors import PresetError
from coachlite.runs.folder import RunFolder
from coachlite.runs.working_dir import explaining_missing_files
from coachlite.system.seeds import derive_seed, globals_seeded

log = logging.getLogger(__name__)

ENV_TYPES = Registry(
    "environment type",
    {
        "Gym": "coachlite.environments.gym:GymEnvironmentWrapper",
        "Atari": "coachlite.environments.simulators.atari:AtariEnvironmentWrapper",
        "Doom": "coachlite.environments.simulators.doom:DoomEnvironmentWrapper",
        "PettingZoo": "coachlite.environments.games.pettingzoo:PettingZooEnvironmentWrapper",
        "ControlSuite": "coachlite.environments.simulators.control_suite:ControlSuiteEnvironmentWrapper",
    },
    entry_points="coachlite.envs",
)


class EnvTypes:
    """The values that `env.type` may have."""

    def verify(self, name: str) -> tuple[str, type[EnvironmentWrapper]]:
        """The name in lower case and its wrapper class. An unknown name raises `PresetError`."""
        known, wrapper_class = ENV_TYPES.find(name)
        if not _is_wrapper_class(wrapper_class):
            raise PresetError(f"the environment type {known} is not a subclass of EnvironmentWrapper")
        return known.lower(), wrapper_class

    @staticmethod
    def register(name: str) -> Callable[[Class], Class]:
        return ENV_TYPES.register(name)


def _is_wrapper_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, EnvironmentWrapper)


def create_environment(tuning_parameters: TuningParameters) -> Any:
    """The preset's `EnvironmentWrapper`: the first copy for training or, with `evaluate`, the one for that.

    It is None for a preset that trains on a dataset alone.
    """
    if tuning_parameters.env is None and not tuning_parameters.evaluate:
        return None
    with explaining_missing_files(tuning_parameters.run_dir):
        if tuning_parameters.evaluate:
            return create_copy(tuning_parameters, evaluation_index(tuning_parameters), RunPhase.TEST)
        return create_copy(tuning_parameters, 0, RunPhase.TRAIN)


def wrap_instance(env: Any, tuning_parameters: TuningParameters) -> EnvironmentWrapper:
    """As `create_environment`, with a Gymnasium environment that is already made in place of `level`."""
    if not is_environment(env):
        raise PresetError(
            f"Expected a Gymnasium environment or what create_environment returns, not {env!r:.60}. "
            "coachlite.train takes ids, classes and functions too."
        )
    require_simulator(tuning_parameters)
    settings = tuning_parameters.env
    if settings.batched or isinstance(env, VectorEnv):
        raise PresetError("Give a vector environment as env.level, to coachlite.train or in a preset.")
    if settings.type not in ("Gym", "PettingZoo"):
        raise PresetError(f"env.type {settings.type} makes its own environment. Use create_environment.")
    settings = settings.model_copy(update={"level": PythonObject(env)})
    return create_environment(tuning_parameters.replace(env=settings))


def require_simulator(tuning_parameters: TuningParameters) -> None:
    if tuning_parameters.env is None:
        raise PresetError(
            "There is no simulator to play in: the run has a dataset and no env. `coachlite estimate` judges "
            "its policy by recorded episodes. If you do have a simulator, name it with --set env.level=..."
        )


def evaluation_index(tuning_parameters: TuningParameters) -> int:
    """An index that no live copy has. A run that evaluates only at its end needs no extra one."""
    require_simulator(tuning_parameters)
    schedule = tuning_parameters.schedule
    beside_training = schedule.evaluate_every != 0
    if tuning_parameters.evaluate and tuning_parameters.run_dir:
        in_use = tuning_parameters.env.num_envs + beside_training * (schedule.evaluation_envs or 1)
        return in_use if _is_training(tuning_parameters) else 0
    return tuning_parameters.env.num_envs if beside_training else 0


def _is_training(tuning_parameters: TuningParameters) -> bool:
    assert tuning_parameters.run_dir
    return RunFolder(tuning_parameters.run_dir).is_training()


def for_environments(tuning_parameters: TuningParameters) -> TuningParameters:
    """Without the agent's sections, whose models would bring TensorFlow into a worker, or the data."""
    unneeded = "agent", "network", "exploration", "memory", "data", "stopwatch"
    # A callback object may hold what cannot be pickled, such as an open file.
    return tuning_parameters.replace(callbacks=(), learners={}, **dict.fromkeys(unneeded))


def _kwargs_of_copy(settings: EnvSettings, index: int, phase: RunPhase) -> dict[str, Any]:
    if problems := list(missing_objects(settings, for_evaluation=phase is RunPhase.TEST)):
        raise PresetError("\n".join(f"{dotted(path)}: {message}" for path, message in problems))
    kwargs = settings.kwargs | (settings.evaluation_kwargs if phase is RunPhase.TEST else {})
    return kwargs | {settings.index_kwarg: index} if settings.index_kwarg else kwargs


def settings_of_copy(settings: EnvSettings, index: int, phase: RunPhase) -> EnvSettings:
    return settings.model_copy(update={"kwargs": as_arguments(_kwargs_of_copy(settings, index, phase))})


def create_copy(tuning_parameters: TuningParameters, index: int, phase: RunPhase) -> EnvironmentWrapper:
    kwargs = _kwargs_of_copy(tuning_parameters.env, index, phase)
    if is_watched(tuning_parameters, index, phase):
        try:
            return _create(tuning_parameters, index, phase, drawing(kwargs))
        except Exception as error:  # it may draw without being told to, and it can train without drawing
            log.debug("Making the environment without a render_mode, after %r", error)
    return _create(tuning_parameters, index, phase, kwargs)


def _create(
    tuning_parameters: TuningParameters, index: int, phase: RunPhase, kwargs: dict[str, Any]
) -> EnvironmentWrapper:
    settings = tuning_parameters.env
    _, wrapper_class = EnvTypes().verify(settings.type)
    if wrapper_class is GymEnvironmentWrapper and _is_wrapper_class(
        level := find_level(settings.level or "")
    ):
        wrapper_class = level
    own_settings = settings.model_copy(update={"kwargs": as_arguments(kwargs)})
    with globals_seeded(derive_seed(tuning_parameters.seed, "environment", index)):
        env = wrapper_class(for_environments(tuning_parameters).replace(env=own_settings))
        if "step" not in vars(env):
            raise PresetError(
                f"{wrapper_class.__name__}.__init__ must call super().__init__(tuning_parameters)"
            )
        env = filtered(env)
    env.phase = phase
    return env
