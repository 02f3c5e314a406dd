"""Doom, through ViZDoom (Kempka et al., 2016)."""

import shlex
import sys
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import gymnasium
import numpy as np
from pydantic import Field, model_validator

from coachlite.config.env import EnvSettings, FilterSettings, with_defaults
from coachlite.config.settings import PositiveCount
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.levels import DOOM, make_registered
from coachlite.environments.rendering.window import ARROWS, LETTERS, SPACE, key_map
from coachlite.environments.wrapper import StepResult
from coachlite.errors import PresetError

_TICS_A_SECOND = 35
_NOT_CONFIGURATION = {
    "config_file",
    "max_episode_steps",
    "render_mode",
    "scenario_config_file",
    "treat_episode_timeout_as_truncation",
    "use_multi_binary_action_space",
}


class DoomSettings(EnvSettings):
    """A Doom scenario and its preprocessing."""

    level: str
    """A scenario such as `basic` or `health_gathering`, or a Gymnasium id such as `VizdoomBasic-v1`."""
    frame_skip: PositiveCount = 4
    """The number of game tics in a step. One second has 35 tics."""
    filters: Annotated[FilterSettings, with_defaults(grey=True, resize=(60, 80))] = Field(default={})  # type: ignore[assignment]
    """By default the screen is turned grey, and resized to 60 high and 80 wide."""
    max_buttons_pressed: PositiveCount = 1
    """There is an action for each combination of at most this many buttons."""

    @model_validator(mode="after")
    def _no_second_spelling(self) -> Self:
        for name in ("frame_skip", "max_buttons_pressed"):
            if name in self.kwargs | self.evaluation_kwargs:
                raise ValueError(f"write {name} beside level, not among the kwargs")
        return self


class DoomEnvironmentWrapper(GymEnvironmentWrapper):
    """Doom scenarios from ViZDoom: the screen as the observation, the game's variables as measurements."""

    Settings = DoomSettings
    _needed_package = DOOM
    _skips_frames = True

    def make(self, settings: Any) -> gymnasium.Env[Any, Any]:
        options = {"frame_skip": settings.frame_skip, "max_buttons_pressed": settings.max_buttons_pressed}
        spec, trial = DOOM.find(settings.level), sys.modules["vizdoom"].DoomGame()
        for key, value in settings.kwargs.items():  # ViZDoom would silently ignore an unknown setting
            if key not in _NOT_CONFIGURATION and not trial.set_config({key: value}):
                raise PresetError(f"kwargs has `{key}: {value}`, which is not a setting that ViZDoom knows")
        self._scenario = _Scenario(make_registered(spec, settings, **options).unwrapped)
        self.has_time_limit = bool(settings.max_episode_steps or self._scenario.game.get_episode_timeout())
        return self._scenario

    @cached_property
    def actions_description(self) -> dict[int, str]:
        return {action: "+".join(buttons) or "NOOP" for action, buttons in enumerate(self._scenario.buttons)}

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        common = {
            "ATTACK": SPACE,
            "USE": ord("e"),
            "MOVE_LEFT": LETTERS["LEFT"],
            "MOVE_RIGHT": LETTERS["RIGHT"],
        }
        # The left and right arrow keys turn the player. If the scenario has no turning, they move sideways.
        sideways = "TURN" if ["TURN_LEFT"] in self._scenario.buttons else "MOVE"
        arrows = {f"{sideways}_{side}": ARROWS[side] for side in ("LEFT", "RIGHT")}
        forwards = [{"MOVE_FORWARD": keys["UP"], "MOVE_BACKWARD": keys["DOWN"]} for keys in (ARROWS, LETTERS)]
        return key_map(self._scenario.buttons, common, *(common | arrows | keys for keys in forwards))


def split_observation(observation: Mapping[str, Any]) -> tuple[Any, Any]:
    """Splits ViZDoom's observation, or its space, into what the agent sees and the game variables."""
    seen = {key: part for key, part in observation.items() if key not in ("gamevariables", "notifications")}
    return seen["screen"] if list(seen) == ["screen"] else seen, observation.get("gamevariables")


class _Scenario(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.game = env.game
        names = [button.name for button in self.game.get_available_buttons()[env.num_delta_buttons :]]
        self.buttons = [[names[index] for index in np.flatnonzero(pressed)] for pressed in env.button_map]
        self.action_space = gymnasium.spaces.Discrete(len(self.buttons))
        self._still_mouse = np.zeros(env.num_delta_buttons, np.float32)
        seen, _ = split_observation(env.observation_space.spaces)
        self.observation_space = gymnasium.spaces.Dict(seen) if isinstance(seen, dict) else seen
        self.metadata = env.metadata | {"render_fps": _TICS_A_SECOND / env.frame_skip}
        self._image: Any = None
        self._folder = tempfile.TemporaryDirectory(prefix="coachlite-doom-")
        self._start_engine(Path(self._folder.name))

    def _start_engine(self, folder: Path) -> None:
        script, launcher = Path(__file__).with_name("doom_engine.py"), folder / "vizdoom"
        engine = self.game.get_vizdoom_path() or Path(sys.modules["vizdoom"].__path__[0], "vizdoom")
        command = shlex.join(map(str, [sys.executable, "-IS", script, folder, Path(engine).absolute()]))
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        self.game.set_vizdoom_path(str(launcher))
        self.game.init()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._seen, _ = split_observation(self.env.reset(seed=seed)[0])
        return self._seen, self._info()

    def step(self, action: Any) -> StepResult:
        if self._still_mouse.size:
            action = {"binary": action, "continuous": self._still_mouse}
        observation, reward, finished, timed_out, _ = self.env.step(action)
        # The screen is black once the episode has ended, which is useless for bootstrapping. Keep the
        # previous observation instead.
        if not finished:
            self._seen, _ = split_observation(observation)
        terminated = finished and (self.game.is_player_dead() or not timed_out)
        return self._seen, float(reward), terminated, timed_out, self._info()

    def render(self) -> Any:
        if not self.game.is_episode_finished():  # the last screen is black, and would flash in a video
            self._image = self.env.render()
        return self._image

    def _info(self) -> dict[str, Any]:
        # Read the variables from the game, since they are all zero in an episode's last observation.
        variables = self.game.get_available_game_variables()
        return {
            "measurements": np.array([self.game.get_game_variable(each) for each in variables], np.float32)
        }

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
