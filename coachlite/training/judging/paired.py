"""Playing given episodes, so that one policy after another can meet the very same ones."""

import contextlib
import itertools
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from coachlite.config.document import merge
from coachlite.config.sections import TuningParameters
from coachlite.datasets.trace import Trace
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.time_step import TimeStep
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.runs.results import Episode
from coachlite.system.seeds import derive_seed, stream
from coachlite.training.algorithm import Player
from coachlite.training.evaluator import Environments, Evaluator
from coachlite.training.judging.baselines import Baseline, Turn
from coachlite.training.judging.scenarios import Scenario


@dataclass(frozen=True)
class Played(Episode):
    round_checksum: int = 0  # of the observations and rewards of all copies, up to its end
    terminated: bool = False
    rows: list[str] = field(default_factory=list)  # for the trace


class PairedEvaluator(Evaluator):
    def __init__(
        self,
        player: Player,
        parameters: TuningParameters,
        *,
        deterministic: bool,
        in_turn: bool,
        seeds_globals: bool,
        trace: Trace | None = None,
    ) -> None:
        """With `seeds_globals`, an episode's seed decides `random` and `numpy.random` in an older run too."""
        super().__init__(player, beside_training=False)
        self._parameters, self._deterministic, self._in_turn = parameters, deterministic, in_turn
        self._seeds_globals, self._trace = seeds_globals, trace
        self._group: Sequence[Scenario] = [Scenario("")]  # those that the open environments were made for
        self.scenario: Scenario | None = None  # the one that was begun last

    @property
    def parameters(self) -> TuningParameters:
        env = self._parameters.env
        given = self._group[0].kwargs
        changed = {key: merge((env.kwargs | env.evaluation_kwargs).get(key), given[key]) for key in given}
        settings = env.model_copy(update={"evaluation_kwargs": env.evaluation_kwargs | changed})
        return self._parameters.replace(env=settings)

    def episodes(self, baseline: Baseline, scenarios: Sequence[Scenario], seed: int) -> Generator[Played]:
        """Every scenario has its seed. `seed` is the judged policy's, and decides only what players draw."""
        self._baseline, policy_seed = baseline, seed
        if not baseline.is_the_policy:
            seed = derive_seed(seed, "baseline", baseline.name)
        in_turn = self._in_turn or (baseline.plays_in_turn and not self._parameters.env.batched)
        for number, group in enumerate(by_kwargs(scenarios)):
            if not _are_equal(group[0].kwargs, self._group[0].kwargs):
                self.close()
            self._group, self.scenario = group, group[0]
            own_seed, epsilon_seed = (
                derive_seed(each, "group", number) if number else each for each in (seed, policy_seed)
            )
            # With the policy's stream, a rule takes the same random actions at the same steps.
            self._epsilon = Evaluating(
                baseline.spaces.actions,
                stream(epsilon_seed, "actions"),
                stochastic=False,
                epsilon=self._parameters.schedule.evaluation_epsilon,
            )
            played: Any = self._episodes(
                len(group), own_seed, deterministic=self._deterministic, in_turn=in_turn
            )
            yield from played

    def _seed_of(self, number: int, seed: int) -> int:
        self.scenario = self._group[number]
        assert self.scenario.seed is not None
        return self.scenario.seed

    def _reset(self, environments: Environments, seeds: np.ndarray, *, with_globals: bool) -> PolicyInput:
        assert self.scenario
        with_globals = with_globals or self._seeds_globals
        inputs = environments.reset(seeds, with_globals=with_globals, options=self.scenario.options)
        self._baseline.begin(len(seeds))
        self._round_checksum = 0
        self._terminated = np.zeros(len(seeds), bool)
        self._rows: list[list[str]] = [[] for _ in seeds]
        return inputs

    def _step(
        self, environments: Environments, playing: np.ndarray, inputs: PolicyInput, exploration: Exploration
    ) -> TimeStep:
        turn = Turn(playing, inputs, partial(environments.raw_observations, playing), exploration)
        actions = self._baseline.act(turn)
        if self._baseline.needs_epsilon:
            actions = self._epsilon.with_random_actions(actions, inputs)
        else:
            actions = self._checksums.without_rounding_differences(actions)
        step = environments.step(playing, actions.copy())  # an environment may change them in place
        answers = step.observation.tobytes() + step.reward.tobytes()
        self._round_checksum = zlib.crc32(answers, self._round_checksum)
        self._terminated[playing] = step.terminated
        if self._trace:
            rows = self._trace.rows(inputs, actions, step.reward, environments.latest_kpis(playing))
            for copy, row in zip(playing, rows, strict=True):
                self._rows[copy].append(row)
        return step

    def _side_by_side(self, *arguments: Any) -> Iterator[tuple[int, Episode, bool]]:
        for copy, episode, has_failed in super()._side_by_side(*arguments):
            if episode.episode_length:
                episode = Played(
                    **vars(episode),
                    round_checksum=self._round_checksum,
                    terminated=bool(self._terminated[copy]),
                    rows=self._rows[copy],
                )
            yield copy, episode, has_failed


def by_kwargs(scenarios: Sequence[Scenario]) -> list[Sequence[Scenario]]:
    """Stretches of scenarios that one environment can play."""
    pairs = enumerate(itertools.pairwise(scenarios), 1)
    edges = [number for number, (before, after) in pairs if not _are_equal(before.kwargs, after.kwargs)]
    return [scenarios[start:stop] for start, stop in itertools.pairwise([0, *edges, len(scenarios)])]


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    with contextlib.suppress(ValueError):  # two arrays
        return first == second
    return False
