"""Atari 2600 games, played as in Mnih et al. (2015) and Machado et al. (2018)."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import gymnasium
import numpy as np
from pydantic import Field, model_validator

from coachlite.config.env import EnvSettings, FilterSettings, with_defaults
from coachlite.config.settings import Count, Fraction, PositiveCount
from coachlite.environments.gym import GymEnvironmentWrapper
from coachlite.environments.levels import ATARI, make_registered
from coachlite.environments.rendering.window import ARROWS, LETTERS, SPACE, key_map
from coachlite.environments.wrapper import StepResult
from coachlite.errors import PresetError

_NOOP, _FIRE = 0, 1
_STICKY = "repeat_action_probability"
# Fixed emulator options. `obs_type` is "ram" because that is cheap: `_Console` reads the screen itself, only
# when needed.
_EMULATOR = {"frameskip": 1, _STICKY: 0.0, "obs_type": "ram", "continuous": False, "sound_obs": False}


class AtariSettings(EnvSettings):
    """An Atari game and its preprocessing."""

    gains_from_workers: ClassVar[bool] = True
    has_independent_episodes: ClassVar[bool] = True
    level: str
    """A game such as `pong` or `space_invaders`, or a Gymnasium id such as `ALE/Pong-v5`."""
    frame_skip: PositiveCount = 4
    """The number of emulator frames in a step. It overrides the frame skip of the Gymnasium id."""
    filters: Annotated[
        FilterSettings,
        with_defaults(grey=True, resize=(84, 84), frame_stack=4, reward_clip=1, terminal_on_life_loss=True),
    ] = Field(default={})  # type: ignore[assignment]
    """By default, four grey frames of 84 by 84 pixels are stacked, rewards are clipped to ±1, and learning
    treats a lost life as the end of an episode.
    """
    normalize_observation: bool | None = False
    """Works as for any other environment, but is off by default to match the Atari papers."""
    normalize_reward: bool | None = False
    """Works as for any other environment, but is off by default to match the Atari papers."""
    max_noops: Annotated[Count, Field(le=1000)] = 30
    """Each game begins with a random number of frames, from 1 to this, in which no button is pressed."""
    max_pool: bool = True
    """Take each pixel's maximum over a step's last two frames, since some sprites flicker."""
    sticky_actions: Fraction | None = None
    """The probability that a frame repeats the previous action. The default comes from the Gymnasium id: 0
    for v4 ids, and otherwise 0.25.
    """
    press_fire: bool = True
    """Press FIRE at the start and for one step after a lost life, since games like Breakout wait for it."""

    @model_validator(mode="after")
    def _record_sticky_actions(self) -> Self:
        for name in _EMULATOR.keys() - {_STICKY}:
            if name in self.kwargs | self.evaluation_kwargs:
                advice = "set frame_skip" if name == "frameskip" else "use `type: Gym` for the bare game"
                raise ValueError(f"the Atari type decides {name} itself; {advice}")
        if _STICKY in self.kwargs:
            raise ValueError(f"write kwargs.{_STICKY} as sticky_actions")
        if self.sticky_actions is None:
            try:
                vars(self)["sticky_actions"] = ATARI.find(self.level).kwargs.get(_STICKY, 0.25)
            except PresetError:
                return self  # a bad level is reported when the environment is made
        return self


class AtariEnvironmentWrapper(GymEnvironmentWrapper):
    """Atari 2600 games from ale-py, with the standard preprocessing."""

    Settings = AtariSettings
    _needed_package = ATARI
    _skips_frames = True

    def make(self, settings: Any) -> gymnasium.Env[Any, Any]:
        spec, ale_py = ATARI.find(settings.level), ATARI.load(settings.level)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # hides the emulator's banner
        return _Console(make_registered(spec, settings, **_EMULATOR).unwrapped, settings)

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        buttons = [re.findall("UP|DOWN|LEFT|RIGHT|FIRE", name) for name in self.actions_description.values()]
        layouts = [ARROWS, LETTERS]
        # In a game with no UP action, such as Pong, RIGHT moves the paddle up. Bind the up and down keys too.
        if ["UP"] not in buttons:
            layouts += [{"RIGHT": keys["UP"], "LEFT": keys["DOWN"]} for keys in layouts]
        return key_map(buttons, *(keys | {"FIRE": SPACE} for keys in layouts))


class _Console(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Atari's frame skipping, sticky actions and random starts.

    Gymnasium's `AtariPreprocessing` is not used, since it cannot crop, and seeds a game by slowly reloading
    the ROM. The emulator's seed decides only which actions stick. So this class draws the sticky actions
    itself, and starts each game from a snapshot of the console. A game then depends only on its seed and
    actions.

    A run resumes by replaying the actions, since a snapshot in mid-game is incomplete: after restoring one,
    TicTacToe3D can show a different screen, and Qbert and Tetris can play differently.
    """

    def __init__(self, env: Any, settings: AtariSettings) -> None:
        super().__init__(env)
        self._settings = settings
        # `evaluation_kwargs` may override `sticky_actions`.
        self._stickiness = settings.kwargs.get(_STICKY, settings.sticky_actions)
        self._ale = env.ale
        self._switched_on = env.ale.cloneState(include_rng=True)
        meanings = env.get_action_meanings()
        self._max_noops = settings.max_noops if meanings[_NOOP] == "NOOP" else 0
        self._fires = settings.press_fire and meanings[_FIRE] == "FIRE"
        self._held, self._fire_is_due = _NOOP, False
        self.observation_space = gymnasium.spaces.Box(0, 255, (*env.ale.getScreenDims(), 3), np.uint8)
        self.metadata = env.metadata | {"render_fps": 60 / settings.frame_skip}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self.env, seed=seed)  # seeds `np_random` without reloading the ROM
        self._ale.restoreState(self._switched_on)
        _, info = self.env.reset()
        for _ in range(self.np_random.integers(1, self._max_noops + 1) if self._max_noops else 0):
            *_, info = self.env.step(_NOOP)
        self._held, self._fire_is_due = _NOOP, self._fires
        if self._fires:
            screen, *_, info = self.step(_FIRE)
            return screen, info
        return self._ale.getScreenRGB(), info

    def step(self, action: Any) -> StepResult:
        if self._fire_is_due:
            action = self._held = _FIRE
        frames, lives = self._settings.frame_skip, self._ale.lives()
        total_reward, earlier_screen = 0.0, None
        for frame, draw in enumerate(self.np_random.random(frames), 1):
            if frame == frames and self._settings.max_pool:
                earlier_screen = self._ale.getScreenRGB()
            if draw >= self._stickiness:
                self._held = action
            _, reward, terminated, truncated, info = self.env.step(self._held)
            total_reward += float(reward)
            if terminated or truncated:
                break
        self._fire_is_due = self._fires and info["lives"] < lives
        screen = self._ale.getScreenRGB()
        if earlier_screen is not None:
            np.maximum(screen, earlier_screen, out=screen)
        return screen, total_reward, terminated, truncated, info
