"""The policy plays its episodes, and then each baseline plays the same."""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.limits import MAX_EPISODES
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP
from coachlite.config.visualization import VisualizationSettings
from coachlite.datasets.trace import Trace, writing_trace
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.rendering.window import WindowClosed
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.policy.constant import best_constant, plain_action
from coachlite.runs.results import BaselineResult, Episode, Evaluation, ScenarioResult
from coachlite.runs.tally import Tally
from coachlite.system.seeds import derive_seed
from coachlite.training.algorithm import Player
from coachlite.training.evaluator import EPISODES, warn_of_missing_kpis
from coachlite.training.in_sample import GREEDY_EPISODES, may_differ_by_draws_alone, only_episode
from coachlite.training.judging.baselines import Baseline, Constant, Judged, make_baselines
from coachlite.training.judging.differences import Values, episode_difference
from coachlite.training.judging.paired import PairedEvaluator, Played, by_kwargs
from coachlite.training.judging.scenarios import Scenario, read_scenarios

log = logging.getLogger(__name__)

_FEWEST_TRIED, _MOST_TRIED = 5, 10  # episodes on which each constant action is tried


class Judge:
    """Whatever can be refused is refused as this is made, before any episode."""

    def __init__(
        self,
        player: Player,
        num_episodes: int | None,
        seed: int,
        *,
        deterministic: bool,
        baselines: Sequence[Any],
        scenarios: Any,
    ) -> None:
        if num_episodes is not None and not 1 <= num_episodes <= MAX_EPISODES:
            raise PresetError(f"Baselines, scenarios and a trace need from 1 to {MAX_EPISODES:,} episodes.")
        self._player, self._seed, self._deterministic = player, seed, deterministic
        self._parameters = parameters = player.tuning_parameters
        self._has_scenarios = scenarios is not None
        listed = (
            read_scenarios(scenarios) if self._has_scenarios else [Scenario("")] * (num_episodes or EPISODES)
        )
        if num_episodes not in (None, len(listed)):
            raise PresetError(f"There are {len(listed)} scenarios, each an episode, so not {num_episodes}.")
        self._scenarios = [
            each._replace(seed=derive_seed(seed, number)) if each.seed is None else each
            for number, each in enumerate(listed)
        ]
        self._has_kwargs = any(each.kwargs for each in listed)
        if (
            self._has_kwargs
            and given_instance((player.env or player).tuning_parameters.env.level) is not None
        ):
            raise PresetError(
                "The scenarios have kwargs, but the environment is already made. Give its class, or a "
                "function that makes it."
            )
        if parameters.video and len(by_kwargs(listed)) > 1:
            raise PresetError(
                "A video shows one environment, so its scenarios must all have the same kwargs."
            )
        self._judged, self._baselines = Judged(player), make_baselines(baselines, parameters)
        if player.env and not player.env._is_as_preset:
            for baseline in self._baselines:
                if baseline.env_changes:
                    raise PresetError(
                        f"The baseline {baseline.name} has another env.frame_skip, but the environment is "
                        "already made. Give create_agent None in its place."
                    )

    def run(self, trace_path: Path | None, on_episode: Callable[[Episode], None] | None) -> Evaluation:
        policies = [each.name for each in (self._judged, *self._baselines)]
        names = [each.name for each in self._scenarios] if self._has_scenarios else []
        spaces = self._player.spaces.with_max_items(self._parameters.env.max_items)
        with (
            writing_trace(trace_path, spaces, list(self._parameters.env.kpis), policies, names)
            if trace_path
            else contextlib.nullcontext()
        ) as trace:
            ours = self._play(self._judged, trace, on_episode)
            self._scenarios = self._scenarios[: len(ours)]  # closing the window may have ended them
            if not self._has_scenarios and (only := self._only_episode(ours)):
                ours = [dataclasses.replace(each, checksum=0, series=only.series) for each in ours]
            # A constant may never end an episode, and the search tries many.
            cap = max(
                [SHORT_CAP, *(min(2 * each.episode_length, LONGEST_EPISODE) for each in ours if not each.cut)]
            )
            for baseline in self._baselines:
                if ours and isinstance(baseline, Constant):
                    self._choose(baseline, cap)
            theirs = [self._play(baseline, trace) for baseline in self._baselines if ours]
            repeats = not theirs or ours[0].cut or self._repeats(ours[0])
        return self._evaluation(ours, theirs, repeats=repeats)

    @contextlib.contextmanager
    def _evaluator(
        self,
        baseline: Baseline,
        trace: Trace | None = None,
        *,
        is_shown: bool = False,
        is_greedy: bool = False,
    ) -> Iterator[PairedEvaluator]:
        """With a new environment where there can be one, since it may carry something from reset to reset."""
        player = self._player
        parameters = self._parameters.replace(
            env=self._parameters.env.model_copy(update=baseline.env_changes)
        )
        if is_greedy:
            schedule = parameters.schedule.model_copy(update={"evaluation_epsilon": 0.0})
            parameters = parameters.replace(schedule=schedule)
        if self._has_kwargs or (self._baselines and player.env and player.env._is_as_preset):
            close_or_warn(player.close_env)
        unseen = parameters.replace(video=None, visualization=VisualizationSettings())
        with PairedEvaluator(
            player,
            parameters if is_shown else unseen,
            deterministic=self._deterministic or is_greedy,
            in_turn=self._has_scenarios or EnvFactory.of(parameters).is_watched(0, RunPhase.TEST),
            seeds_globals=bool(self._has_scenarios or self._baselines),
            trace=trace,
        ) as evaluator:
            try:
                yield evaluator
            except (PresetError, UserCodeError) as error:
                is_named = baseline is self._judged or str(error).startswith("The baseline")
                where = [] if is_named else [f"baseline {baseline.name}"]
                if evaluator.scenario and evaluator.scenario.name:
                    where.append(f"scenario {evaluator.scenario.name}")
                if not where:
                    raise
                kind = PresetError if isinstance(error, PresetError) else UserCodeError
                raise kind(f"With {' and '.join(where)}: {error}") from error

    def _play(
        self, baseline: Baseline, trace: Trace | None, on_episode: Callable[[Episode], None] | None = None
    ) -> list[Played]:
        played: list[Played] = []
        with (
            self._evaluator(baseline, trace, is_shown=baseline is self._judged) as evaluator,
            contextlib.closing(evaluator.episodes(baseline, self._scenarios, self._seed)) as episodes,
            contextlib.suppress(WindowClosed),
        ):
            for number, episode in enumerate(episodes):
                if trace:
                    trace.write(baseline.name, number, episode.rows, terminated=episode.terminated)
                    episode.rows.clear()
                played.append(episode)
                if on_episode:
                    on_episode(episode)
        return played

    def _choose(self, constant: Constant, cap: int) -> None:
        """On other episodes, since the best of many on the same ones would be flattered."""
        count = len(self._scenarios)
        sample = (self._scenarios * math.ceil(_FEWEST_TRIED / count))[:: math.ceil(count / _MOST_TRIED)]
        others = [each._replace(seed=derive_seed(self._seed, "constant", n)) for n, each in enumerate(sample)]
        log.info("Searching for the best constant action, on %d other episodes.", len(others))

        def scores(candidates: list[np.ndarray]) -> list[float]:
            returns: list[list[float]] = [[] for _ in candidates]
            for group in by_kwargs(others):  # outermost, so that each environment is made seldom
                for constant.action, own in zip(candidates, returns, strict=True):
                    own += [each.episode_return for each in evaluator.episodes(constant, group, self._seed)]
            return list(map(statistics.fmean, returns))

        with self._evaluator(constant) as evaluator:
            evaluator.cap = cap
            constant.action = best_constant(constant.spaces.actions, scores)

    def _only_episode(self, ours: list[Played]) -> Episode | None:
        """The environment's one episode, if only the policy's random actions make `ours` differ."""
        if not may_differ_by_draws_alone(ours, self._parameters, deterministic=self._deterministic):
            return None
        scenarios = [Scenario("")._replace(seed=derive_seed(self._seed, n)) for n in range(GREEDY_EPISODES)]
        with self._evaluator(self._judged, is_greedy=True) as evaluator:
            return only_episode(list(evaluator.episodes(self._judged, scenarios, self._seed)))

    def _repeats(self, first: Played) -> bool:
        """Whether the policy's first episode goes as it did. Equal starts alone would not show that."""
        with (
            self._evaluator(self._judged) as evaluator,
            contextlib.closing(evaluator.episodes(self._judged, self._scenarios, self._seed)) as episodes,
        ):
            return next(episodes).round_checksum == first.round_checksum

    def _evaluation(self, ours: list[Played], theirs: list[list[Played]], *, repeats: bool) -> Evaluation:
        rules, everyones = self._parameters.env.kpis, [ours, *theirs]
        # An event that only some episodes report has a sum of 0 in the others.
        seen = {kpi for episodes in everyones for episode in episodes for kpi in episode.kpis}
        zeros = {kpi: 0.0 for kpi, rule in rules.items() if rule == "sum" and kpi in seen}

        def summed_up(episodes: list[Played]) -> Evaluation:
            tally = Tally(len(episodes), rules)
            for episode in episodes:
                tally.add(episode)
            result = tally.result(self._player.step)
            means = {kpi: zeros.get(kpi) if mean is None else mean for kpi, mean in result.kpis.items()}
            return dataclasses.replace(result, kpis=means)

        def kpi_of(kpi: str) -> Values:
            return lambda episode: episode.kpis.get(kpi, zeros.get(kpi))

        def starts(episodes: list[Played]) -> list[int | None]:
            return [episode.start_checksum for episode in episodes]

        def against(baseline: Baseline, episodes: list[Played]) -> BaselineResult:
            own, actions = summed_up(episodes), baseline.spaces.actions
            return BaselineResult(
                baseline.name,
                own.mean_return,
                own.kpis,
                **vars(episode_difference(ours, episodes, lambda each: each.episode_return)),
                kpi_differences={kpi: episode_difference(ours, episodes, kpi_of(kpi)) for kpi in rules},
                returns=own.returns,
                paired=repeats and starts(episodes) == starts(ours),
                action=plain_action(actions, baseline.action) if isinstance(baseline, Constant) else None,
                cut_episodes=own.cut_episodes,
                clipped_actions=baseline.clipped_actions,
            )

        evaluation = summed_up(ours)
        results = [against(*pair) for pair in zip(self._baselines, theirs, strict=False)]
        warn_of_missing_kpis({kpi: mean for kpi, mean in evaluation.kpis.items() if kpi not in seen})
        if not all(result.paired for result in results):
            log.warning(
                "The environment ignores its seed, so the baselines met other episodes than the policy, and "
                "the differences are not paired. Call super().reset(seed=seed), and draw from self.np_random."
            )
        scenarios = [
            ScenarioResult(
                scenario.name, each.episode_return, each.episode_length, zeros | each.kpis, each.cut
            )
            for scenario, each in zip(self._scenarios, ours, strict=True)
            if self._has_scenarios
        ]
        return dataclasses.replace(evaluation, scenarios=scenarios, baselines=results)
