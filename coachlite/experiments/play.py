"""A person plays the environment with the keyboard."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.rendering.camera import render_frame
from coachlite.environments.rendering.watching import window_on
from coachlite.environments.rendering.window import Keyboard
from coachlite.environments.rules import Rule
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.evaluation.loop import play_in_one_copy
from coachlite.evaluation.scores import RETURNS_KEPT_FOREVER, Tally
from coachlite.experiments.collect import DatasetWriter
from coachlite.experiments.run import open_environment
from coachlite.policy.baselines import RulePolicy
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.seeds import derive_seed, globals_seeded

SECONDS_TO_GET_READY = 0.5


class Person:
    """Shows each step in a window, and turns key presses into actions.

    If `fps` is 0, the environment takes a step only when a key is pressed.
    """

    def __init__(self, env: EnvironmentWrapper, fps: float | None) -> None:
        self.takes_turns = fps == 0
        self.keyboard, self.window = Keyboard(env), window_on(env, fps)

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        self._mask = outcome.action_mask
        if self.window.wants_step() or action is None:
            self.window.show(render_frame(runner.env))
        if action is None and not self.takes_turns:
            time.sleep(SECONDS_TO_GET_READY)

    def act(self, observation: Any) -> Any:
        while True:
            pressed = self.window.wait_for_keys() if self.takes_turns else self.window.take_keys()
            if (action := self.keyboard.action_for(pressed, self._mask)) is not None:
                return action
            if not self.takes_turns:
                return self.keyboard.idle(self._mask)


def play(
    tuning_parameters: TuningParameters,
    num_episodes: int,
    *,
    fps: float | None,
    dataset: DatasetWriter | None,
    on_start: Callable[[str], None],
    on_episode: Callable[[Episode], None],
) -> Evaluation:
    """Lets a person play `num_episodes` episodes. Closing the window or pressing Ctrl-C ends play early.

    `on_start` is called with a text that lists the keys.
    """
    factory = EnvFactory.of(tuning_parameters)
    tally, seed = Tally(RETURNS_KEPT_FOREVER, factory.settings.kpis), derive_seed(factory.seed, "play")
    with contextlib.closing(open_environment(tuning_parameters)) as env, globals_seeded(seed):
        person = Person(env, fps)
        policy = RulePolicy(Rule("The keyboard", person, factory.spaces))
        seeds = (derive_seed(seed, number) for number in range(num_episodes))
        with contextlib.closing(person.window), contextlib.suppress(KeyboardInterrupt):
            on_start(person.keyboard.legend(with_idle=not person.takes_turns))
            for episode in play_in_one_copy(
                factory, env, policy, seeds, [person, dataset] if dataset else [person]
            ):
                if dataset:
                    dataset.end_episode()
                tally.add(episode)
                on_episode(episode)
    return tally.result(0)
