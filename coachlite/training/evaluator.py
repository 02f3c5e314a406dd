"""Playing whole episodes without learning."""

import contextlib
import dataclasses
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.levels import is_bundled
from coachlite.environments.opening import open_for_evaluation
from coachlite.environments.rendering.window import WindowClosed
from coachlite.environments.runner import Observer
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.copies import Borrowed
from coachlite.environments.vector.first_episodes import BatchedEpisodes, SingleEpisodes
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.time_step import EpisodesCut, TimeStep
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.runs.results import Episode, Evaluation
from coachlite.runs.tally import RETURNS_KEPT_FOREVER, Tally
from coachlite.system.seeds import derive_seed, globals_seeded, stream
from coachlite.training.algorithm import Player
from coachlite.training.checksums import Checksums
from coachlite.training.in_sample import GREEDY_EPISODES, may_differ_by_draws_alone, only_episode
from coachlite.training.seed_check import SeedCheck
from coachlite.training.series import SeriesMatcher

log = logging.getLogger(__name__)

EPISODES, FOREVER = 10, sys.maxsize  # by default, and until Ctrl-C
_MOST_TRIES = 3  # at an episode in which the simulator fails

Environments = SingleEpisodes | BatchedEpisodes
Act = Callable[[PolicyInput, Exploration], np.ndarray]


def warn_of_missing_kpis(means: Mapping[str, float | None]) -> bool:
    """Returns whether any is missing."""
    if missing := [name for name, mean in means.items() if mean is None]:
        log.warning("env.kpis has %s, which no step of the evaluation held in its info.", ", ".join(missing))
    return bool(missing)


class Evaluator:
    """Episodes play in rounds, each copy one to its end, so that short ones are not over-counted."""

    def __init__(
        self,
        player: Player,
        *,
        beside_training: bool,
        observers: Sequence[Observer] = (),
        restarts: Restarts | None = None,
    ) -> None:
        self.player = player
        env = player.tuning_parameters.env
        # A recording would hold the episodes that were given up.
        self._restarts = restarts or Restarts(env.max_restarts if env and not observers else 0)
        self._observers = observers
        self._beside_training = beside_training
        self._environments: Environments | None = None
        self._cleanup = contextlib.ExitStack()
        self._has_warned = self._has_missed_kpis = False
        self._act: Act | None = None  # in the player's place
        self.seed_check = SeedCheck()
        self.step_limit: int | None = None  # cuts every episode, even one that has a time limit
        self.cap: int | None = None  # in place of the default `schedule.evaluation_step_limit`
        self._steps = 0  # of the evaluation under way
        self.carried: dict[str, Any] | None = None  # what its environments kept from the last evaluation
        self.could_not_get_state = self.could_not_set_state = False

    @property
    def parameters(self) -> TuningParameters:
        return self.player.tuning_parameters

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def close(self) -> None:
        """The next evaluation makes new environments."""
        self._environments = None
        self._cleanup.close()

    def play(
        self,
        num_episodes: int,
        seed: int,
        *,
        deterministic: bool = True,
        exploration: Exploration | None = None,
        before_episode: Callable[[], None] | None = None,
        before_step: Callable[[int], None] | None = None,
        on_episode: Callable[[Episode], None] | None = None,
        act: Act | None = None,
    ) -> Evaluation:
        """`before_step` is given the steps played so far.

        `act` plays in the player's place. It draws no warnings, and leaves `cap` as it is.
        """
        self._act = act
        kept = RETURNS_KEPT_FOREVER if num_episodes == FOREVER else num_episodes
        tally = Tally(kept, self.parameters.env.kpis)
        in_turn = bool(num_episodes == FOREVER or exploration or before_episode or self._observers)
        first_few: list[Episode] = []
        episodes = self._episodes(
            num_episodes,
            seed,
            deterministic=deterministic,
            in_turn=in_turn,
            exploration=exploration,
            before_episode=before_episode,
            before_step=before_step,
        )
        try:
            with contextlib.closing(episodes):
                for episode in episodes:
                    tally.add(episode)
                    if len(first_few) < EPISODES:
                        first_few.append(episode)
                    if on_episode:
                        on_episode(episode)
        except KeyboardInterrupt as interrupt:
            if num_episodes != FOREVER and not isinstance(interrupt, WindowClosed):
                raise
        evaluation = tally.result(self.player.step)
        if not (act or self._has_missed_kpis):
            self._has_missed_kpis = warn_of_missing_kpis(evaluation.kpis)
        is_seen = in_turn or EnvFactory.of(self.parameters).is_watched(0, RunPhase.TEST)  # so add no episode
        if (
            not (act or is_seen)
            and may_differ_by_draws_alone(first_few, self.parameters, deterministic=deterministic)
            and (only := only_episode(self._greedy_episodes(seed, before_step)))
        ):
            replayed = 0 if only.series is None else evaluation.episodes - 1
            return dataclasses.replace(evaluation, distinct_episodes=1, replayed_episodes=replayed)
        return evaluation

    def _greedy_episodes(self, seed: int, before_step: Callable[[int], None] | None) -> list[Episode]:
        greedy = Evaluating(self.player.spaces.actions, stream(seed, "actions"), stochastic=False, epsilon=0)
        options: Any = {"exploration": greedy, "before_step": before_step}
        return list(self._episodes(GREEDY_EPISODES, seed, deterministic=True, in_turn=False, **options))

    def signals(
        self, evaluation: Evaluation, seed: int, before_step: Callable[[int], None]
    ) -> dict[str, float]:
        """What a run logs of this evaluation, beside its episodes."""
        return {}

    def _episodes(
        self,
        num_episodes: int,
        seed: int,
        *,
        deterministic: bool,
        in_turn: bool,
        exploration: Exploration | None = None,
        before_episode: Callable[[], None] | None = None,
        before_step: Callable[[int], None] | None = None,
    ) -> Generator[Episode]:
        player, self._steps, self._checksums = self.player, 0, Checksums()
        self._matcher = None if is_bundled(self.parameters.env) else SeriesMatcher()
        exploration = exploration or Evaluating(
            player.spaces.actions,
            stream(seed, "actions"),
            stochastic=not deterministic,
            epsilon=self.parameters.schedule.evaluation_epsilon,
        )
        phase, player.phase = player.phase, RunPhase.TEST
        try:
            with globals_seeded(seed):
                environments = self._environments = self._environments or self._open(
                    num_episodes, in_turn, deterministic
                )
            with globals_seeded(seed):
                for first in range(0, num_episodes, environments.num_envs):
                    if before_episode:
                        before_episode()
                    numbers = range(first, min(first + environments.num_envs, num_episodes))
                    seeds = np.array([self._seed_of(number, seed) for number in numbers])
                    yield from self._round(environments, seeds, exploration, before_step)
        finally:
            player.phase = phase

    def _seed_of(self, number: int, seed: int) -> int:
        return derive_seed(seed, number)

    def _reset(self, environments: Environments, seeds: np.ndarray, *, with_globals: bool) -> PolicyInput:
        return environments.reset(seeds, with_globals=with_globals)

    def _step(
        self, environments: Environments, playing: np.ndarray, inputs: PolicyInput, exploration: Exploration
    ) -> TimeStep:
        if self._act:
            return environments.step(playing, self._act(inputs, exploration))
        actions = self.player.act(inputs, exploration)[0]
        return environments.step(playing, self._checksums.without_rounding_differences(actions))

    def _round(
        self,
        environments: Environments,
        seeds: np.ndarray,
        exploration: Exploration,
        before_step: Callable[[int], None] | None,
    ) -> list[Episode]:
        """An episode for each seed. One that a restart cut short would misstate the score, and is redone."""
        episodes: dict[int, Episode] = {}
        failures: Counter[int] = Counter()
        while numbers := [number for number in range(len(seeds)) if number not in episodes]:
            if isinstance(environments, BatchedEpisodes):  # its one seed gives these episodes only together
                numbers = list(range(len(seeds)))
            for row, episode, has_failed in self._side_by_side(
                environments, seeds[numbers], exploration, before_step
            ):
                number = numbers[row]
                if not episode.episode_length:  # its seed may be the cause
                    seeds[number] = derive_seed(seeds[number], "again")
                    continue
                failures[number] += has_failed
                if not has_failed:
                    episodes[number] = episode
                elif failures[number] >= _MOST_TRIES:
                    episodes[number] = dataclasses.replace(episode, cut=True)
                    log.warning("An evaluation episode failed %d times, and counts as cut off.", _MOST_TRIES)
        return [episodes[number] for number in range(len(seeds))]

    def _side_by_side(
        self,
        environments: Environments,
        seeds: np.ndarray,
        exploration: Exploration,
        before_step: Callable[[int], None] | None,
    ) -> Iterator[tuple[int, Episode, bool]]:
        """Each copy with its episode, and whether it failed. When one does, the others' are given up."""
        player, schedule = self.player, self.parameters.schedule
        playing, returns, length = np.arange(len(seeds)), np.zeros(len(seeds)), 0
        checksums, matcher = self._checksums, self._matcher
        exploration.recurrent_state = None

        def episode_in(row: int, info: dict[str, float], *, cut: bool = False) -> Episode:
            totals = player.step, RunPhase.TEST.value, float(returns[row]), length, info
            start, whole = (checksums.starts[row], checksums.running[row]) if length else (None, None)
            series = None
            if matcher and whole is not None and not cut:
                series = matcher.series_of(playing[row], whole)
            return Episode(*totals, cut=cut, start_checksum=start, checksum=whole, series=series)

        try:
            inputs = self._reset(environments, seeds, with_globals=schedule.evaluation_seeds == "fixed")
            self.seed_check.note(seeds, self._kwargs(), inputs.observation)
            checksums.begin(inputs.observation)
            if matcher:
                matcher.begin(len(seeds))
            cap = math.inf if environments.has_time_limit else self._current_cap()
            limit = min(cap, self.step_limit or math.inf)
            shortens = limit == cap == LONGEST_EPISODE and not (self._act or schedule.evaluation_step_limit)
            beginnings: dict[int, Episode] = {}  # by copy, so that all episodes which are cut have one length
            while len(playing):
                if before_step:
                    before_step(self._steps)
                step = self._step(environments, playing, inputs, exploration)
                inputs, ended = step.inputs(step.life_lost), step.ended
                returns += step.reward
                length, self._steps = length + 1, self._steps + len(playing)
                checksums.add(step)
                if matcher:
                    matcher.add(playing, step)
                if shortens and length == SHORT_CAP:
                    for row in np.delete(np.arange(len(playing)), ended).tolist():
                        kpis = environments.kpis_so_far(playing[row])
                        beginnings[playing[row]] = episode_in(row, kpis, cut=True)
                cut = []
                if length >= limit and len(ended) < len(playing):
                    if length >= cap and not self._act:
                        self._note_cap(length)
                    for row in (cut := np.delete(np.arange(len(playing)), ended).tolist()):
                        step.info[row] = environments.kpis_so_far(playing[row])
                    ended = np.arange(len(playing))
                if len(ended):
                    for row in ended.tolist():
                        episode = episode_in(row, step.info.get(row, {}), cut=row in cut)
                        yield (
                            playing[row],
                            beginnings.get(playing[row], episode) if episode.cut else episode,
                            False,
                        )
                    rest = np.delete(np.arange(len(playing)), ended)
                    playing, returns, inputs = playing[rest], returns[rest], inputs.rows(rest)
                    checksums.keep(rest)
                    if exploration.recurrent_state is not None:
                        exploration.recurrent_state = exploration.recurrent_state[rest]
        except EpisodesCut as cut:
            if before_step:  # a signal must be heard while the simulator is down
                before_step(self._steps)
            for row in np.flatnonzero(np.isin(playing, cut.copies)).tolist():
                yield playing[row], episode_in(row, {}), True

    def _open(self, num_episodes: int, in_turn: bool, deterministic: bool) -> Environments:
        player, parameters = self.player, self.parameters
        environments: Any = self._cleanup.enter_context(
            open_for_evaluation(
                EnvFactory.of(parameters),
                self._restarts,
                Borrowed(player.env, player.close_env),
                num_episodes=num_episodes,
                num_envs=parameters.schedule.evaluation_envs,
                threads=parameters.compute.threads,
                in_turn=in_turn,
                deterministic=deterministic,
                beside_training=self._beside_training,
                observers=self._observers,
            )
        )
        if environments.has_one_seed:
            return environments
        if self._beside_training and self.carried and self.carried["kwargs"] == self._kwargs():
            self.could_not_set_state = not environments.set_states(
                self.carried["simulators"], parameters.seed
            )
        return environments

    def remember_environments(self) -> None:
        """Called between evaluations, so that a resumed run's evaluations are those of an unbroken one."""
        may_save = self._beside_training and self.parameters.env.resume == "auto"
        if may_save and isinstance(self._environments, SingleEpisodes):
            self.could_not_get_state = False
            try:
                states = self._environments.get_states()
            except UserCodeError as error:
                log.warning("Saving without the state of the evaluation's environment. %s", error)
                self.could_not_get_state, states = True, []
            self.carried = {"simulators": states, "kwargs": self._kwargs()} if any(states) else None

    def _kwargs(self) -> str:
        return repr(self.parameters.env.evaluation_kwargs)

    def _current_cap(self) -> int:
        """For an episode with no time limit. In a bundled simulator, only a stuck policy plays for long."""
        env = self.parameters.env
        is_short = is_bundled(env) and not (env.kwargs or env.evaluation_kwargs)
        default = SHORT_CAP if is_short else LONGEST_EPISODE
        return self.parameters.schedule.evaluation_step_limit or self.cap or default

    def _note_cap(self, length: int) -> None:
        """The score is cut in any case now, so further episodes need not take as long."""
        is_default = not (self.parameters.schedule.evaluation_step_limit or self.cap)
        if is_default:
            self.cap = SHORT_CAP
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "An evaluation episode had not ended after %s steps, and was cut off there%s. A score "
                "that was cut decides nothing. Set env.max_episode_steps, or raise "
                "schedule.evaluation_step_limit.",
                f"{length:,}",
                f". Cut episodes are scored on their first {SHORT_CAP:,} steps"
                if is_default and length > SHORT_CAP
                else "",
            )
