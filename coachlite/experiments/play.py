"""A person plays the environment with the keyboard."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.rendering.camera import render_frame
from coachlite.environments.rendering.watching import window_on
from coachlite.environments.rendering.window import Keyboard
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.wrapper import RunPhase
from coachlite.experiments.recording import DatasetWriter
from coachlite.experiments.run import open_environment
from coachlite.runs.results import Episode, Evaluation
from coachlite.runs.tally import RETURNS_KEPT_FOREVER, Tally
from coachlite.system.seeds import derive_seed, globals_seeded

SECONDS_TO_GET_READY = 0.5


class Player:
    """With `fps` 0, each step waits for a key."""

    def __init__(self, runner: Runner, fps: float | None) -> None:
        self.runner = runner
        self.takes_turns = fps == 0
        self.keyboard = Keyboard(runner.env)
        self.window = window_on(runner.env, fps)
        runner.observers.append(self)

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        if self.window.wants_step() or action is None:
            self.window.show(render_frame(runner.env))

    def episode(self, seed: int) -> Episode:
        outcome, total_reward, length = self.runner.call("reset", seed), 0.0, 0
        if not self.takes_turns:
            time.sleep(SECONDS_TO_GET_READY)
        while not (outcome.terminated or outcome.truncated):
            outcome = self.runner.call("take", copy.copy(self._action(outcome)))
            total_reward += outcome.reward
            length += 1
        return Episode(0, RunPhase.TEST.value, total_reward, length, outcome.info or {})

    def _action(self, outcome: Outcome) -> Any:
        while True:
            pressed = self.window.wait_for_keys() if self.takes_turns else self.window.take_keys()
            if (action := self.keyboard.action_for(pressed, outcome.action_mask)) is not None:
                return action
            if not self.takes_turns:
                return self.keyboard.idle(outcome.action_mask)


def play(
    tuning_parameters: TuningParameters,
    num_episodes: int,
    *,
    fps: float | None,
    dataset: DatasetWriter | None,
    on_start: Callable[[str], None],
    on_episode: Callable[[Episode], None],
) -> Evaluation:
    """Until the episodes are played, the window is closed, or Ctrl-C. `on_start` gets the list of keys."""
    tally = Tally(RETURNS_KEPT_FOREVER, tuning_parameters.env.kpis)
    seed = derive_seed(tuning_parameters.seed, "play")
    with contextlib.closing(open_environment(tuning_parameters)) as env, globals_seeded(seed):
        player = Player(Runner(env, tuning_parameters.spaces, "The environment"), fps)
        if dataset:
            player.runner.observers.append(dataset)
        with contextlib.closing(player.window), contextlib.suppress(KeyboardInterrupt):
            on_start(player.keyboard.legend(with_idle=not player.takes_turns))
            for number in range(num_episodes):
                episode = player.episode(derive_seed(seed, number))
                if dataset:
                    dataset.end_episode()
                tally.add(episode)
                on_episode(episode)
    return tally.result(0)
