"""Opens a run's evaluation environments, and plays the run's policy or a baseline in them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, Self

from coachlite.config.document import merge
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, TuningParameters
from coachlite.environments import runner
from coachlite.environments.factory import EnvFactory
from coachlite.environments.levels import is_bundled
from coachlite.environments.opening import open_for_evaluation
from coachlite.environments.rendering.window import WindowClosed
from coachlite.environments.vector.copies import Borrowed
from coachlite.environments.vector.first_episodes import SingleEpisodes
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import UserCodeError
from coachlite.evaluation.games import match_for
from coachlite.evaluation.loop import Environments, EpisodeLoop, Limits, Observer, Scenario
from coachlite.evaluation.players import Match, Policies
from coachlite.evaluation.repeats import Checksums, SeedCheck
from coachlite.evaluation.scores import RETURNS_KEPT_FOREVER, Tally
from coachlite.policy.exploration.policies import Evaluating
from coachlite.runs.results import SHORTEST_REPEAT, Episode, Evaluation
from coachlite.system.seeds import globals_seeded, stream

log = logging.getLogger(__name__)

# The default number of episodes, and the number that means "until Ctrl-C".
EPISODES, FOREVER = 10, sys.maxsize
# The number of episodes played without random actions, to test whether the environment always repeats the
# same episode.
_GREEDY_EPISODES = 3


class Run(Protocol):
    """What an evaluator needs from an agent or a stored policy."""

    env: EnvironmentWrapper | None  # an existing environment, which the evaluator may borrow
    step: int

    def current_policies(self) -> Policies: ...

    def close_env(self) -> None: ...


class Evaluator:
    """Plays evaluation episodes. Its environments are opened at first use, and reused until `close`."""

    def __init__(
        self,
        parameters: TuningParameters,
        run: Run,
        match: Match | None = None,
        *,
        beside_training: bool = False,
        in_turn: bool = False,
        is_paired: bool = False,
        viewers: Sequence[runner.Observer] = (),
        restarts: Restarts | None = None,
    ) -> None:
        """With `in_turn`, the episodes are played one after another in a single environment.

        `viewers` are shown that environment's raw steps. `is_paired` means that baselines will play the same
        episodes. Each episode's seed then also seeds `random` and `numpy.random`.
        """
        self.run, self.match = run, match or match_for(parameters)
        self._env, self._schedule, self._compute = parameters.env, parameters.schedule, parameters.compute
        # A run that learns from a dataset alone has no environment, and plays no episodes.
        self._factory: Any = self._env and EnvFactory.of(parameters).replace(spaces=self.match.spaces)
        self._is_bundled = bool(self._env) and is_bundled(self._env)
        self._beside_training, self._in_turn, self._viewers = beside_training, in_turn, viewers
        self._seeds_globals = is_paired or self._schedule.evaluation_seeds == "fixed"
        # Do not restart a failed environment while `viewers` are recording, since the recording would include
        # the abandoned episodes.
        self.restarts = restarts or Restarts(self._env.max_restarts if self._env and not viewers else 0)
        self._environments: Environments | None = None
        self._cleanup = contextlib.ExitStack()
        self._kwargs = repr(self._env and self._env.evaluation_kwargs)
        self.scenario = Scenario()  # the scenario being played, or the first if several are played at once
        self.seed_check = SeedCheck(self._kwargs)
        self.step_limit: int | None = None  # every episode is cut at this step, even if it has a time limit
        self.cap: int | None = None  # replaces the default of `schedule.evaluation_step_limit`
        self.warns_of_kpis = self._warns_of_cap = True
        self.carried: dict[str, Any] | None = None  # the environments' saved state after the last evaluation
        self.could_not_get_state = self.could_not_set_state = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def close(self) -> None:
        """Closes the environments. The next evaluation opens new ones."""
        self._environments = None
        self._cleanup.close()

    @property
    def is_watched(self) -> bool:
        return self._factory.is_watched(0, RunPhase.TEST)

    def exploration(self, seed: int, *, stochastic: bool = False, epsilon: float | None = None) -> Evaluating:
        epsilon = self._schedule.evaluation_epsilon if epsilon is None else epsilon
        actions = self.match.spaces.actions
        return Evaluating(actions, stream(seed, "actions"), stochastic=stochastic, epsilon=epsilon)

    def rounds(
        self,
        count: int,
        seed: int,
        *,
        policies: Policies | None = None,
        exploration: Any = None,
        scenarios: Sequence[Scenario] = (),
        observers: Sequence[Observer] = (),
        limits: Limits | None = None,
        before_step: Callable[[int], None] | None = None,
        reload: Callable[[], None] | None = None,
    ) -> Generator[list[Episode]]:
        """Plays `count` episodes, or the given `scenarios`, and yields them one round at a time.

        A round has one episode for each copy of the environment. `policies` defaults to the run's own.
        `before_step` is called with the number of steps played so far. `reload` is called before each round,
        and may load a newer policy into the run.
        """
        exploration, steps = exploration or self.exploration(seed), 0

        def on_step(copies: int) -> None:
            nonlocal steps
            if before_step:
                before_step(steps)
            steps += copies

        given = scenarios or itertools.repeat(Scenario(), count)
        waiting = (self.match.scenario(each, number, seed) for number, each in enumerate(given))
        checksums = None
        with globals_seeded(seed):
            for first in waiting:
                if not are_equal(first.kwargs, self.scenario.kwargs):
                    self.close()
                self.scenario = first
                if not (self._environments and checksums):
                    checksums = Checksums(self.match.spaces.actions, finds_series=not self._is_bundled)
                if not self._environments:
                    with globals_seeded(seed):
                        self._environments = self._open(count, exploration.stochastic)
                if reload:
                    reload()
                if reload or policies is None:
                    policies = self.run.current_policies()
                batch = [first, *itertools.islice(waiting, self._environments.num_envs - 1)]
                loop = EpisodeLoop(
                    self._environments,
                    self.match.spaces,
                    [self.seed_check, checksums, self.match, *observers],
                    limits or self._usual_limits(),
                    self._seeds_globals,
                    on_step,
                    self.run.step,
                )
                yield loop.play(self.match.players(policies, exploration, batch), batch)

    def play(
        self, count: int, seed: int, on_episode: Callable[[Episode], None] | None = None, **options: Any
    ) -> Tally:
        """Plays the episodes through `self.rounds`, and returns their totals.

        If the user closes the render window, play stops early without an error. Ctrl-C does the same if
        `count` is `FOREVER`.
        """
        tally = Tally(RETURNS_KEPT_FOREVER if count == FOREVER else count, self._env.kpis)
        try:
            with contextlib.closing(self.rounds(count, seed, **options)) as rounds:
                for episode in itertools.chain.from_iterable(rounds):
                    tally.add(episode)
                    if on_episode:
                        on_episode(episode)
        except KeyboardInterrupt as interrupt:
            if count != FOREVER and not isinstance(interrupt, WindowClosed):
                raise
        return tally

    def evaluate(
        self, count: int, seed: int, before_step: Callable[[int], None] | None = None, **options: Any
    ) -> Evaluation:
        """Plays the run's policy, and warns of anything that makes its score misleading."""
        exploration = options.setdefault("exploration", self.exploration(seed))
        tally = self.play(count, seed, before_step=before_step, **options)
        evaluation = tally.result(self.run.step)
        if self.warns_of_kpis:
            self.warns_of_kpis = not warn_of_missing_kpis(evaluation.kpis)

        def play_more(count: int, seed: int, **noise: Any) -> Tally:
            """Plays extra episodes for a check. They are not traced, and do not count in the score."""
            own = self.exploration(seed, **noise)
            return self.play(count, seed, exploration=own, before_step=before_step)

        can_add = not (count == FOREVER or self._viewers or options.get("scenarios") or options.get("reload"))
        if (
            can_add
            and (exploration.stochastic or exploration.epsilon)
            and self._may_be_one_episode(tally.first_few)
        ):
            if self.is_watched:  # the extra episodes must not appear in the window or the video
                self.close()
                self._factory, self._in_turn = self._factory.unwatched(), True
            greedy = play_more(_GREEDY_EPISODES, seed, epsilon=0.0)
            if greedy.count == _GREEDY_EPISODES and greedy.distinct_episodes == 1:
                replayed = 0 if greedy.first_few[0].series is None else evaluation.episodes - 1
                evaluation = dataclasses.replace(evaluation, distinct_episodes=1, replayed_episodes=replayed)
        return self.match.reviewed(evaluation, tally, play_more)

    def _may_be_one_episode(self, episodes: Sequence[Episode]) -> bool:
        """Returns whether the episodes all start identically, and so may differ only by random actions."""
        return (
            len({episode.start_checksum for episode in episodes}) == 1
            and len({episode.checksum for episode in episodes}) > 1
            and all(episode.episode_length >= SHORTEST_REPEAT and not episode.cut for episode in episodes)
            and not (self.match.has_other_players or self._is_bundled)
        )

    def signals(
        self, evaluation: Evaluation, seed: int, before_step: Callable[[int], None]
    ) -> dict[str, float]:
        """Returns extra values to log for this evaluation, such as a game's share of wins."""
        return self.match.signals(
            evaluation, functools.partial(self.evaluate, evaluation.episodes, seed, before_step)
        )

    def limits(self, cap: int | None, step_limit: int | None) -> Limits:
        """Returns the steps at which episodes are cut off.

        An episode with no time limit is cut at `schedule.evaluation_step_limit`, or else at `cap`, or else at
        a default.
        """
        env = self._env
        # Standard benchmark environments have short episodes, so a long one means that the policy is stuck.
        is_short = self._is_bundled and not (env.kwargs or env.evaluation_kwargs or self.scenario.kwargs)
        cap = self._schedule.evaluation_step_limit or cap or (SHORT_CAP if is_short else LONGEST_EPISODE)
        return Limits(cap, step_limit or math.inf)

    def _usual_limits(self) -> Limits:
        limits = self.limits(self.cap, self.step_limit)
        # After one episode has been cut off at LONGEST_EPISODE steps, later ones are cut off at SHORT_CAP. To
        # keep them comparable, that first episode is scored on only its first SHORT_CAP steps.
        shortens = limits.cap == LONGEST_EPISODE and not self._schedule.evaluation_step_limit
        return limits._replace(scored_steps=SHORT_CAP if shortens else None, on_cap=self._note_cap)

    def _note_cap(self, length: int) -> None:
        """Warns that an episode was cut off, and lowers the default step limit to save time later."""
        if is_default := not (self._schedule.evaluation_step_limit or self.cap):
            self.cap = SHORT_CAP
        if self._warns_of_cap:
            self._warns_of_cap = False
            log.warning(
                "An evaluation episode had not ended after %s steps, and was cut off there%s. A score "
                "that was cut decides nothing. Set env.max_episode_steps, or raise "
                "schedule.evaluation_step_limit.",
                f"{length:,}",
                f". Cut episodes are scored on their first {SHORT_CAP:,} steps"
                if is_default and length > SHORT_CAP
                else "",
            )

    def _open(self, count: int, stochastic: bool) -> Environments:
        env = self._env
        usual = env.kwargs | env.evaluation_kwargs
        changed = {key: merge(usual.get(key), value) for key, value in self.scenario.kwargs.items()}
        environments = self._cleanup.enter_context(
            open_for_evaluation(
                self._factory.with_settings(evaluation_kwargs=env.evaluation_kwargs | changed),
                self.restarts,
                Borrowed(self.run.env, self.run.close_env),
                num_episodes=count,
                num_envs=self._schedule.evaluation_envs,
                threads=self._compute.threads,
                in_turn=self._in_turn,
                deterministic=not stochastic,
                beside_training=self._beside_training,
                observers=self._viewers,
            )
        )
        carried = self.carried if self._beside_training else None
        if carried and carried["kwargs"] == self._kwargs and isinstance(environments, SingleEpisodes):
            self.could_not_set_state = not environments.set_states(carried["simulators"], self._factory.seed)
        return environments

    def remember_environments(self) -> None:
        """Saves the environments' state, so that a resumed run evaluates like an uninterrupted one."""
        may_save = self._beside_training and self._env.resume == "auto"
        if may_save and isinstance(self._environments, SingleEpisodes):
            self.could_not_get_state = False
            try:
                states = self._environments.get_states()
            except UserCodeError as error:
                log.warning("Saving without the state of the evaluation's environment. %s", error)
                self.could_not_get_state, states = True, []
            self.carried = {"simulators": states, "kwargs": self._kwargs} if any(states) else None


def warn_of_missing_kpis(means: Mapping[str, float | None]) -> bool:
    """Warns of the KPIs whose mean is None, and returns whether there are any."""
    if missing := [name for name, mean in means.items() if mean is None]:
        log.warning("env.kpis has %s, which no step of the evaluation held in its info.", ", ".join(missing))
    return bool(missing)


def are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compares two scenarios' `kwargs`. Arrays count as different, since `==` cannot compare them."""
    with contextlib.suppress(ValueError):
        return first == second
    return False
