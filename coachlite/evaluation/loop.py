"""The episode loop: it runs the given players through the given episodes, and shows each step to observers.

Episodes are played in rounds. In a round, each copy of the environment plays one episode and then waits for
the others. If it started another episode at once, short episodes would be over-represented.
"""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments import runner
from coachlite.environments.factory import EnvFactory
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.copies import Borrowed, LocalCopies
from coachlite.environments.vector.first_episodes import BatchedEpisodes, SingleEpisodes
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.time_step import EpisodesCut, TimeStep
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.evaluation.lineup import Player, lineup_for
from coachlite.policy.exploration.policies import Greedy
from coachlite.policy.policy import Policy
from coachlite.runs.results import Episode
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

_TEST = RunPhase.TEST.value
_MOST_TRIES = 3  # the most times that an episode is attempted, if the simulator keeps failing

Environments = SingleEpisodes | BatchedEpisodes


class Scenario(NamedTuple):
    """One episode to play."""

    name: str = ""
    seed: Any = None  # None until it has been derived from the evaluation's seed
    options: dict[str, Any] = {}  # for `reset`
    kwargs: dict[str, Any] = {}  # for the environment's constructor
    number: int = 0  # the episode's position in the evaluation, from 0
    side: int = 0  # in a game, the side that the evaluated policy plays


class Limits(NamedTuple):
    """The numbers of steps after which an episode is cut off."""

    cap: float = math.inf  # applies only if the environment has no time limit
    step_limit: float = math.inf  # applies even if the environment has a time limit
    # If an episode reaches `cap`, its score covers only this many steps from its start.
    scored_steps: int | None = None
    on_cap: Callable[[int], None] | None = None  # called with the length of an episode that reaches `cap`


class Observer:
    """Receives calls from the episode loop. A subclass overrides the methods that it needs."""

    def begin(self, current: "Round") -> None:
        """Called after the environments have been reset."""

    def before_step(self, current: "Round", actions: np.ndarray) -> np.ndarray:
        """Called before a step. Returns the actions to take, which an observer may have changed."""
        return actions

    def after_step(self, current: "Round", actions: np.ndarray, step: TimeStep) -> None:
        """Called after a step. `current.inputs` still holds the observations from before the step."""

    def scored(self, current: "Round", copy: int, fields: dict[str, Any]) -> None:
        """Called when the episode in environment `copy` ends.

        An observer may edit `fields`, from which the `Episode` is then built. If the simulator failed, the
        episode may be played again and this result discarded.
        """

    def add(self, scenario: Scenario, episode: Episode) -> None:
        """Called with each episode's final result, in order, once all episodes of a `Round` have ended."""


@dataclasses.dataclass
class EpisodeLoop:
    environments: Environments
    spaces: Any  # `Spaces` or a `Game`
    observers: Sequence[Observer] = ()
    limits: Limits = dataclasses.field(default_factory=Limits)
    seeds_globals: bool = False  # whether an episode's seed also seeds `random` and `numpy.random`
    # Called before each step, with the number of environments that are about to step.
    on_step: Callable[[int], None] = lambda copies: None
    training_step: int = 0  # recorded in each episode

    def play(self, players: Sequence[Player], scenarios: Sequence[Scenario]) -> list[Episode]:
        """Plays one episode for each of `scenarios`, in parallel.

        If the simulator fails and is restarted during an episode, that episode is played again, since its
        score is incomplete.
        """
        scenarios, episodes, failures = list(scenarios), dict[int, Episode](), Counter[int]()
        while pending := [index for index in range(len(scenarios)) if index not in episodes]:
            if self.environments.has_one_seed:
                pending = list(range(len(scenarios)))
            seated = [player.rows(np.array(pending)) for player in players]
            attempt = Round(self, seated, [scenarios[index] for index in pending])
            for copy, episode, has_failed in attempt.play():
                index = pending[copy]
                if episode is None:  # the simulator failed before the first step, so try another seed
                    seed = derive_seed(scenarios[index].seed, "again")
                    scenarios[index] = scenarios[index]._replace(seed=seed)
                    continue
                failures[index] += has_failed
                if has_failed and failures[index] < _MOST_TRIES:
                    continue
                episodes[index] = episode
                if has_failed:
                    log.warning("An evaluation episode failed %d times, and counts as cut off.", _MOST_TRIES)
        for index, scenario in enumerate(scenarios):
            for observer in self.observers:
                observer.add(scenario, episodes[index])
        return [episodes[index] for index in range(len(scenarios))]


class Round:
    """One attempt at playing a batch of scenarios, each in its own copy of the environment.

    `playing` holds the indices of the copies whose episodes have not ended. A step's arrays have a row for
    each of those copies.
    """

    inputs: PolicyInput

    def __init__(self, loop: EpisodeLoop, players: list[Player], scenarios: list[Scenario]) -> None:
        self._loop, self._players, self.scenarios = loop, players, scenarios
        self.environments, self.lineup = loop.environments, lineup_for(loop.spaces, len(scenarios))
        self.seeds = np.array([scenario.seed for scenario in scenarios])
        self.playing, self.length = np.arange(len(scenarios)), 0
        self._returns = np.zeros(len(scenarios))
        self._raw = self.lineup.raw_policies(players)

    def play(self) -> Iterator[tuple[int, Episode | None, bool]]:
        """Yields `(copy, episode, has_failed)` as each episode ends, where `copy` is the environment's index.

        If one environment fails, the unfinished episodes of the others are abandoned too.
        """
        try:
            self._begin()
            cap, step_limit, scored_steps, on_cap = self._loop.limits
            if self.environments.has_time_limit or step_limit < cap:
                cap, scored_steps, on_cap = step_limit, None, None
            shortened: dict[int, Episode] = {}
            while len(self.playing):
                step = self._step()
                if self.length == scored_steps:
                    shortened = self._cut_off(step)
                if not (len(step.ended) or self.length >= cap):
                    continue
                copies = self.playing.tolist()
                ended = {
                    copies[row]: self._episode(copies[row], step.info.get(row, {}))
                    for row in step.ended.tolist()
                }
                if self.length >= cap and (cut := self._cut_off(step)):
                    ended |= {copy: shortened.get(copy, episode) for copy, episode in cut.items()}
                    if on_cap:
                        on_cap(self.length)
                yield from ((copy, episode, False) for copy, episode in ended.items())
                self._keep(np.array([row for row, copy in enumerate(copies) if copy not in ended], np.intp))
        except EpisodesCut as failure:
            self._loop.on_step(0)  # so that a signal is noticed while the simulator is down
            for copy in np.intersect1d(self.playing, failure.copies).tolist():
                yield copy, self._episode(copy, {}, cut=True) if self.length else None, True

    def _begin(self) -> None:
        self.inputs = self.environments.reset(
            self.seeds, with_globals=self._loop.seeds_globals, options=self.scenarios[0].options
        )
        for player in self._players:
            player.exploration.recurrent_state = None
        for policy in self._raw:
            policy.begin(len(self.scenarios))
        for observer in self._loop.observers:
            observer.begin(self)

    def _step(self) -> TimeStep:
        playing, observers = self.playing, self._loop.observers
        self._loop.on_step(len(playing))
        for policy in self._raw:
            policy.show(playing, self.environments.raw_observations(playing))
        actions, _ = self.lineup.act(playing, self.inputs, self._players)
        for observer in observers:
            actions = observer.before_step(self, actions)
        # The actions are copied, since an environment may change them in place.
        step = self.environments.step(playing, actions.copy())
        self.lineup.see(playing, self.inputs.observation, step.observation)
        for observer in observers:
            observer.after_step(self, actions, step)
        self.inputs = step.inputs(step.life_lost)
        self._returns[playing] += step.reward
        self.length += 1
        return step

    def _cut_off(self, step: TimeStep) -> dict[int, Episode]:
        """Returns the episodes still running after `step`, marked as cut off, by environment index."""
        copies = np.delete(self.playing, step.ended).tolist()
        return {copy: self._episode(copy, self.environments.kpis_so_far(copy), cut=True) for copy in copies}

    def _episode(self, copy: int, info: dict[str, float], *, cut: bool = False) -> Episode:
        fields: dict[str, Any] = {"episode_return": float(self._returns[copy]), "info": info, "cut": cut}
        for observer in self._loop.observers:
            observer.scored(self, copy, fields)
        return Episode(self._loop.training_step, _TEST, episode_length=self.length, **fields)

    def _keep(self, rows: np.ndarray) -> None:
        self.playing, self.inputs = self.playing[rows], self.inputs.rows(rows)
        self._players = [player.rows(rows) for player in self._players]


def play_in_one_copy(
    factory: EnvFactory,
    env: EnvironmentWrapper,
    policy: Policy,
    seeds: Iterable[int],
    viewers: Sequence[runner.Observer] = (),
) -> Iterator[Episode]:
    """Plays a single agent's episodes in `env`, with no step limit or restarts. `env` stays open."""
    factory = factory.unwatched().with_settings(max_restarts=0)
    copies = LocalCopies(factory, [0], RunPhase.TEST, Borrowed(env))
    player = Player(policy, Greedy(None, factory.spaces.actions, np.random.default_rng(0)))
    with SingleEpisodes(copies, 1, Restarts(0)) as environments:
        environments.show_to(viewers)
        loop = EpisodeLoop(environments, factory.spaces)
        for seed in seeds:
            yield from loop.play([player], [Scenario(seed=seed)])
