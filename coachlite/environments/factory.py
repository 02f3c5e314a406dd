"""Making environments: the registry of environment types, and `EnvFactory`."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from gymnasium.vector import VectorEnv

from coachlite.config.document import dotted
from coachlite.config.env import EnvSettings
from coachlite.config.objects import PythonObject, as_arguments
from coachlite.config.registry import Class, Registry
from coachlite.config.sections import TuningParameters, VisualizationSettings
from coachlite.environments.given import is_environment, missing_objects
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.levels import find_level
from coachlite.environments.rendering.camera import Display, prepare_to_draw
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.environments.wrappers.filtered import filtered
from coachlite.errors import PresetError
from coachlite.runs.folder import RunFolder, explaining_missing_files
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
        """Returns the type's name in lower case and its class. Raises `PresetError` for an unknown name."""
        known, wrapper_class = ENV_TYPES.find(name)
        if not _is_wrapper_class(wrapper_class):
            raise PresetError(f"the environment type {known} is not a subclass of EnvironmentWrapper")
        return known.lower(), wrapper_class

    @staticmethod
    def register(name: str) -> Callable[[Class], Class]:
        return ENV_TYPES.register(name)


def _is_wrapper_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, EnvironmentWrapper)


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """Makes copies of a preset's environment. The factory is pickled and sent to each worker."""

    settings: EnvSettings
    seed: int
    # A `Spaces` or a `Game`. It is None until the preset loader has read the spaces from the environment.
    spaces: Any
    display: Display
    cluster: str | None  # the Ray address at which training's workers run
    # The run's time budget. It also limits the time spent on testing the environment before training.
    budget_seconds: float | None
    evaluates: bool  # True if the current command evaluates a policy instead of training one
    beside_trainer: Path | None  # the evaluated run's folder, if another process is still training that run
    # The index of the first environment copy for evaluation. It is chosen so that no open copy has the same
    # one.
    evaluation_index: int
    needs_final_masks: bool  # whether the learner reads the action mask of an episode's last observation
    # Builds the `tuning_parameters` argument for the constructor of an `EnvironmentWrapper`.
    constructor_argument: Callable[..., TuningParameters]

    @classmethod
    def of(cls, parameters: TuningParameters) -> Self:
        env, schedule, run_dir = parameters.env, parameters.schedule, parameters.run_dir
        require_simulator(env)
        shown, evaluates = parameters.visualization, parameters.evaluate
        beside_trainer = run_dir if evaluates and run_dir and RunFolder(run_dir).is_training() else None
        if beside_trainer:
            index = env.num_envs + (0 if schedule.evaluate_every == 0 else schedule.evaluation_envs or 1)
        else:
            index = 0 if (evaluates and run_dir) or schedule.evaluate_every == 0 else env.num_envs
        # Workers do not get these fields: the agent's sections could import TensorFlow, and callbacks may not
        # be picklable.
        unneeded = dict.fromkeys(
            ("agent", "network", "exploration", "memory", "data", "stopwatch", "open_run")
        )
        return cls(
            settings=env,
            seed=parameters.seed,
            spaces=parameters.spaces,
            display=Display(
                shown.render, parameters.video, shown.record_video_every, shown.video_path, run_dir
            ),
            cluster=parameters.cluster,
            budget_seconds=schedule.budget_seconds,
            evaluates=evaluates,
            beside_trainer=beside_trainer,
            evaluation_index=index,
            needs_final_masks=parameters.agent is not None and parameters.agent.uses_next_action_mask,
            constructor_argument=parameters.replace(callbacks=(), learners={}, **unneeded).replace,
        )

    @property
    def needs_isolation(self) -> bool:
        """Whether the simulator must run in a worker, because the settings say that it may crash or hang."""
        settings = self.settings
        return bool(settings.num_workers and (settings.max_restarts or settings.step_timeout))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_settings(self, **changes: Any) -> Self:
        return self.replace(settings=self.settings.model_copy(update=changes))

    def unwatched(self) -> Self:
        """Returns a factory whose copies get no window and no video."""
        argument = partial(self.constructor_argument, visualization=VisualizationSettings(), video=None)
        return self.replace(display=Display(), constructor_argument=argument)

    def is_watched(self, index: int, phase: RunPhase) -> bool:
        """Returns whether a window or a video shows this copy."""
        display = self.display
        if self.evaluates:
            return display.window or display.video is not None
        return index == 0 and phase is not RunPhase.TEST and (display.window or display.video_every > 0)

    def settings_of_copy(self, index: int, phase: RunPhase, **more_kwargs: Any) -> EnvSettings:
        """Returns the `env` settings for the environment copy at `index`, with its final `kwargs`."""
        settings, is_test = self.settings, phase is RunPhase.TEST
        if problems := list(missing_objects(settings, for_evaluation=is_test)):
            raise PresetError("\n".join(f"{dotted(path)}: {message}" for path, message in problems))
        kwargs = settings.kwargs | (settings.evaluation_kwargs if is_test else {}) | more_kwargs
        if settings.index_kwarg:
            kwargs[settings.index_kwarg] = index
        return settings.model_copy(update={"kwargs": as_arguments(kwargs)})

    def create(self, index: int, phase: RunPhase) -> EnvironmentWrapper:
        settings = self.settings_of_copy(index, phase)
        if self.is_watched(index, phase):
            prepare_to_draw()
            # Switch to "rgb_array" only from these two modes, since observations may depend on any other.
            if settings.kwargs.get("render_mode") in (None, "human"):
                try:
                    drawing = self.settings_of_copy(index, phase, render_mode="rgb_array")
                    return self._create(drawing, index, phase)
                except Exception as error:  # the constructor may take no `render_mode`
                    log.debug("Making the environment without a render_mode, after %r", error)
        return self._create(settings, index, phase)

    def _create(self, settings: EnvSettings, index: int, phase: RunPhase) -> EnvironmentWrapper:
        _, wrapper_class = EnvTypes().verify(settings.type)
        level = find_level(settings.level or "") if wrapper_class is GymEnvironmentWrapper else wrapper_class
        if _is_wrapper_class(level):
            wrapper_class = level
        with globals_seeded(derive_seed(self.seed, "environment", index)):
            env = wrapper_class(self.constructor_argument(env=settings, seed=self.seed))
            if "step" not in vars(env):
                raise PresetError(
                    f"{wrapper_class.__name__}.__init__ must call super().__init__(tuning_parameters)"
                )
            env = filtered(env)
        env.phase = phase
        return env


def create_environment(tuning_parameters: TuningParameters) -> Any:
    """Makes one copy of the preset's environment, for evaluation if `evaluate` is set and else for training.

    Returns None for a preset that trains on a dataset alone.
    """
    if tuning_parameters.env is None and not tuning_parameters.evaluate:
        return None
    factory = EnvFactory.of(tuning_parameters)
    with explaining_missing_files(tuning_parameters.run_dir):
        if factory.evaluates:
            return factory.create(factory.evaluation_index, RunPhase.TEST)
        return factory.create(0, RunPhase.TRAIN)


def wrap_instance(env: Any, tuning_parameters: TuningParameters) -> EnvironmentWrapper:
    """Works like `create_environment`, but wraps the existing Gymnasium `env` instead of making `level`."""
    if not is_environment(env):
        raise PresetError(
            f"Expected a Gymnasium environment or what create_environment returns, not {env!r:.60}. "
            "coachlite.train takes ids, classes and functions too."
        )
    settings = tuning_parameters.env
    require_simulator(settings)
    if settings.batched or isinstance(env, VectorEnv):
        raise PresetError("Give a vector environment as env.level, to coachlite.train or in a preset.")
    if settings.type not in ("Gym", "PettingZoo"):
        raise PresetError(f"env.type {settings.type} makes its own environment. Use create_environment.")
    settings = settings.model_copy(update={"level": PythonObject(env)})
    return create_environment(tuning_parameters.replace(env=settings))


def require_simulator(settings: EnvSettings | None) -> None:
    if settings is None:
        raise PresetError(
            "There is no simulator to play in: the run has a dataset and no env. `coachlite estimate` judges "
            "its policy by recorded episodes. If you do have a simulator, name it with --set env.level=..."
        )
