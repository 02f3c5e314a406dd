"""Playing whole episodes without learning."""

import contextlib
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from coachlite.environments.rendering.camera import is_watched
from coachlite.environments.rendering.watching import EvaluationViewing
from coachlite.environments.rendering.window import WindowClosed
from coachlite.environments.runner import Outcome, Runner, Spectator
from coachlite.environments.spaces.description import Situation
from coachlite.environments.types import evaluation_index
from coachlite.environments.vector.copies import close_or_warn, open_copy
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.policy.exploration.policies import Exploration, Greedy, Sampling
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.seeds import derive_seed, globals_seeded, stream

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

log = logging.getLogger(__name__)

FOREVER = sys.maxsize
RETURNS_KEPT_FOREVER = 10_000


class Abandoned(Exception):
    """A signal arrived during an evaluation, which a resumed run will do again."""


class Tally:
    """The mean and deviation of any number of episodes, in constant memory (Welford, 1962)."""

    def __init__(self, returns_kept: int) -> None:
        self.returns: deque[float] = deque(maxlen=returns_kept)
        self.count, self.steps, self.mean, self.squares = 0, 0, 0.0, 0.0

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.episode_return)
        self.count += 1
        self.steps += episode.episode_length
        surprise = episode.episode_return - self.mean
        self.mean += surprise / self.count
        self.squares += surprise * (episode.episode_return - self.mean)

    def result(self, step: int) -> Evaluation:
        if not self.count:
            return Evaluation(0, None, None, None, [], step)
        # An exact sum where there is one, so that rounding never decides whether a score was reached.
        mean = math.fsum(self.returns) / self.count if self.count == len(self.returns) else self.mean
        deviation = math.sqrt(self.squares / self.count)
        return Evaluation(self.count, mean, deviation, self.steps / self.count, list(self.returns), step)


def situation_of(outcome: Outcome, *, episode_start: bool) -> Situation:
    observation, mask, measurements = (None if part is None else part[None] for part in outcome[:3])
    assert observation is not None
    return Situation(observation, mask, measurements, np.array([episode_start or outcome.life_lost]))


class Evaluator:
    """One environment plays the episodes one after another, so short ones are not over-counted."""

    def __init__(
        self,
        agent: "Agent",
        *,
        beside_training: bool,
        abandon: Callable[[], object] = bool,
        spectators: Sequence[Spectator] = (),
    ) -> None:
        self.agent = agent
        self._spectators = spectators
        self._beside_training = beside_training
        self._abandon = abandon
        self._runner: Runner | None = None
        self._cleanup = contextlib.ExitStack()
        self._has_warned = False
        self.carried: dict[str, Any] | None = None  # what its environment kept from the last evaluation

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def _open(self) -> Runner:
        agent, parameters = self.agent, self.agent.tuning_parameters
        env = agent.env
        suits = parameters.evaluate or not (self._beside_training or parameters.env.evaluation_kwargs)
        if env is None or not suits:
            if (index := evaluation_index(parameters)) == 0:
                close_or_warn(agent.close_env)
            env = open_copy(parameters, index, RunPhase.TEST)
            self._cleanup.callback(close_or_warn, env.close)
        runner = self._runner = Runner(env, agent.spaces, "The evaluation's environment")
        runner.spectators += self._spectators
        if is_watched(parameters, 0, RunPhase.TEST):
            runner.spectators.append(self._cleanup.enter_context(EvaluationViewing(env, parameters)))
        if self._beside_training and self.carried and self.carried["kwargs"] == self._kwargs():
            try:
                runner.call("reset", parameters.seed)
                runner.call("set_state", self.carried["simulator"])
            except UserCodeError as error:
                log.warning("Evaluating in a new environment, since its state could not be set. %s", error)
        return runner

    def remember_environment(self) -> None:
        """Called between evaluations, so that a resumed run's evaluations are those of an unbroken one."""
        if self._runner and self._beside_training and self.agent.tuning_parameters.env.resume == "auto":
            with contextlib.suppress(UserCodeError):  # saving the training environments warns of it
                simulator = self._runner.call("get_state")
                self.carried = simulator and {"simulator": simulator, "kwargs": self._kwargs()}

    def _kwargs(self) -> str:
        return repr(self.agent.tuning_parameters.env.evaluation_kwargs)

    def play(
        self,
        num_episodes: int,
        seed: int,
        *,
        deterministic: bool = True,
        exploration: Exploration | None = None,
        before_episode: Callable[[], None] | None = None,
        on_episode: Callable[[Episode], None] | None = None,
    ) -> Evaluation:
        agent = self.agent
        exploration = exploration or (Greedy if deterministic else Sampling)(
            None, agent.spaces.actions, stream(seed, "actions")
        )
        tally = Tally(RETURNS_KEPT_FOREVER if num_episodes == FOREVER else num_episodes)
        phase, agent.phase = agent.phase, RunPhase.TEST
        try:
            with globals_seeded(seed):
                runner = self._runner or self._open()
            runner.env.phase = RunPhase.TEST
            with globals_seeded(seed):
                for number in range(num_episodes):
                    if before_episode:
                        before_episode()
                    episode = self._episode(runner, derive_seed(seed, number), exploration)
                    tally.add(episode)
                    if on_episode:
                        on_episode(episode)
        except KeyboardInterrupt as interrupt:
            if num_episodes != FOREVER and not isinstance(interrupt, WindowClosed):
                raise
        finally:
            agent.phase = phase
        return tally.result(agent.step)

    def _episode(self, runner: Runner, seed: int, exploration: Exploration) -> Episode:
        agent = self.agent
        limit = (
            math.inf if runner.env.has_time_limit else agent.tuning_parameters.schedule.evaluation_step_limit
        )
        outcome, total_reward, length = runner.call("reset", seed), 0.0, 0
        while not (outcome.terminated or outcome.truncated):
            if self._abandon():
                raise Abandoned
            if length >= limit:
                self._warn_of_cut(length)
                break
            action, _ = agent.act(situation_of(outcome, episode_start=length == 0), exploration)
            outcome = runner.call("step", action[0])
            total_reward += outcome.reward
            length += 1
        return Episode(agent.step, RunPhase.TEST.value, total_reward, length, outcome.info or {})

    def _warn_of_cut(self, length: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "An evaluation episode had not ended after %s steps, and was cut off there. "
                "Set env.max_episode_steps, or raise schedule.evaluation_step_limit.",
                f"{length:,}",
            )
