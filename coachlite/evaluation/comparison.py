"""What `evaluate` does: the run's policy plays its episodes, and then each baseline plays the same ones."""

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
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.games.runner import name_of
from coachlite.environments.given import given_instance
from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import PresetError, UserCodeError
from coachlite.evaluation.evaluator import EPISODES, FOREVER, Evaluator, Run, are_equal, warn_of_missing_kpis
from coachlite.evaluation.games import match_for
from coachlite.evaluation.loop import Scenario
from coachlite.evaluation.players import Baseline
from coachlite.evaluation.scores import episode_difference
from coachlite.policy.baselines import ConstantPolicy, RulePolicy
from coachlite.policy.constant import best_constant, plain_action
from coachlite.runs.results import POLICY, BaselineResult, Difference, Episode, Evaluation, ScenarioResult
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

_FEWEST_TRIED, _MOST_TRIED = 5, 10  # episodes on which each constant action is tried


class Comparison:
    """The constructor raises for whatever can be refused before any episode is played."""

    def __init__(
        self,
        parameters: TuningParameters,
        run: Run,
        count: int | None,
        *,
        stochastic: bool,
        baselines: Sequence[Any],
        scenarios: Any,
        trace: Path | None,
        opponent: Any,
    ) -> None:
        is_bounded = baselines or trace or scenarios is not None
        if is_bounded and count is not None and not 1 <= count <= MAX_EPISODES:
            raise PresetError(f"Baselines, scenarios and a trace need from 1 to {MAX_EPISODES:,} episodes.")
        self._parameters, self._run, self._stochastic, self._trace_path = parameters, run, stochastic, trace
        self._seed, self._match = derive_seed(parameters.seed, "evaluate"), match_for(parameters, opponent)
        self._scenarios = [] if scenarios is None else self._read(scenarios, count)
        self._count = len(self._scenarios) or (EPISODES if count is None else count)
        self._baselines: list[Baseline] = []
        for source in baselines:
            name, taken = name_of(source), {POLICY, *(each.name for each in self._baselines)}
            names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
            baseline = self._match.baseline(
                source, next(each for each in names if each not in taken), self._seed
            )
            if baseline.env_changes and run.env and not run.env._is_as_preset:
                raise PresetError(
                    f"The baseline {baseline.name} has another env.frame_skip, but the environment is "
                    "already made. Give create_agent None in its place."
                )
            self._baselines.append(baseline)
        self._in_turn = bool(self._scenarios) or self._count == FOREVER

    def _read(self, source: Any, count: int | None) -> list[Scenario]:
        from coachlite.evaluation.scenarios import read_scenarios  # which imports Polars

        scenarios = read_scenarios(source)
        if count not in (None, len(scenarios)):
            raise PresetError(f"There are {len(scenarios)} scenarios, each an episode, so not {count}.")
        level = (self._run.env.env_settings if self._run.env else self._parameters.env).level
        if any(each.kwargs for each in scenarios) and given_instance(level) is not None:
            raise PresetError(
                "The scenarios have kwargs, but the environment is already made. Give its class, or a "
                "function that makes it."
            )
        if self._parameters.video and not all(
            are_equal(each.kwargs, scenarios[0].kwargs) for each in scenarios
        ):
            raise PresetError(
                "A video shows one environment, so its scenarios must all have the same kwargs."
            )
        return scenarios

    def play(
        self, on_episode: Callable[[Episode], None] | None, reload: Callable[[], None] | None
    ) -> Evaluation:
        """`reload` loads the run's newest policy, and is called before each episode."""
        ours: list[Episode] = []

        def note(episode: Episode) -> None:
            if self._baselines or self._scenarios:  # otherwise the episodes may be too many to keep
                ours.append(episode)
            if on_episode:
                on_episode(episode)

        self._in_turn |= bool(reload)
        with self._tracing() as observers_for:
            with self._evaluator(is_shown=True) as (evaluator, options):
                self._in_turn |= evaluator.is_watched  # so that the baselines get the same episodes
                evaluator.warns_of_kpis = (
                    not self._baselines
                )  # a baseline may report what the policy does not
                evaluation = evaluator.evaluate(
                    self._count,
                    self._seed,
                    on_episode=note,
                    observers=observers_for(POLICY),
                    reload=reload,
                    **options,
                )
            if not ours:
                return evaluation
            self._count, self._scenarios = len(ours), self._scenarios[: len(ours)]  # a window may have closed
            for baseline in self._baselines:
                self._choose_constants(baseline, ours)
            theirs = [self._play_baseline(each, observers_for(each.name)) for each in self._baselines]
            is_reproducible = not theirs or ours[0].cut or self._is_reproducible(ours)
        return self._compared(evaluation, ours, theirs, is_reproducible)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[Callable[[str], list[Any]]]:
        """Gives a function from a player's name to the observers of its episodes."""
        if not self._trace_path:
            yield lambda name: []
            return
        from coachlite.evaluation.trace import writing_trace  # which imports Polars

        names = [POLICY, *(each.name for each in self._baselines), *(each.name for each in self._scenarios)]
        with writing_trace(
            self._trace_path, self._match, self._parameters.env, names, has_scenarios=bool(self._scenarios)
        ) as trace:
            yield lambda name: [trace.of(name)]

    @contextlib.contextmanager
    def _evaluator(
        self, baseline: Baseline | None = None, *, is_shown: bool = False
    ) -> Iterator[tuple[Evaluator, dict[str, Any]]]:
        """An evaluator for a baseline or else for the run's policy, and the arguments for playing in it."""
        run, parameters = self._run, self._parameters
        if not is_shown:
            parameters = parameters.replace(video=None, visualization=VisualizationSettings())
        if baseline:
            parameters = parameters.replace(env=parameters.env.model_copy(update=baseline.env_changes))
        # An environment may carry state from one episode to the next, so each player gets a new one.
        if any(each.kwargs for each in self._scenarios) or (
            self._baselines and run.env and run.env._is_as_preset
        ):
            close_or_warn(run.close_env)
        in_turn = self._in_turn or bool(baseline and baseline.in_turn)
        is_paired = bool(self._scenarios or self._baselines)
        with Evaluator(parameters, run, self._match, in_turn=in_turn, is_paired=is_paired) as evaluator:
            seed = baseline.seed if baseline else self._seed
            options = {
                "policies": baseline and baseline.policies,
                "exploration": evaluator.exploration(seed, stochastic=self._stochastic),
                "scenarios": self._scenarios,
            }
            try:
                yield evaluator, options
            except (PresetError, UserCodeError) as error:
                where = (
                    [f"baseline {baseline.name}"]
                    if baseline and not str(error).startswith("The baseline")
                    else []
                )
                where += [f"scenario {evaluator.scenario.name}"] if evaluator.scenario.name else []
                if not where:
                    raise
                kind = PresetError if isinstance(error, PresetError) else UserCodeError
                raise kind(f"With {' and '.join(where)}: {error}") from error

    def _play_baseline(self, baseline: Baseline, observers: list[Any]) -> tuple[Evaluation, list[Episode]]:
        episodes: list[Episode] = []
        with self._evaluator(baseline) as (evaluator, options):
            tally = evaluator.play(self._count, self._seed, episodes.append, observers=observers, **options)
        return tally.result(self._run.step), episodes

    def _choose_constants(self, baseline: Baseline, ours: list[Episode]) -> None:
        """Searches on other episodes, since the best of many would be flattered by those that chose it."""
        if not (
            constants := [each for each in baseline.policies.values() if isinstance(each, ConstantPolicy)]
        ):
            return
        given = self._scenarios or [Scenario()] * self._count
        sample = (given * math.ceil(_FEWEST_TRIED / len(given)))[:: math.ceil(len(given) / _MOST_TRIED)]
        others = [each._replace(seed=derive_seed(self._seed, "constant", n)) for n, each in enumerate(sample)]
        log.info("Searching for the best constant action, on %d other episodes.", len(others))
        # A scenario with kwargs needs its own environment, so all candidates play it before the next one.
        groups = [[each] for each in others] if any(each.kwargs for each in others) else [others]

        def scores(candidates: list[np.ndarray]) -> list[float]:
            returns: list[list[float]] = [[] for _ in candidates]
            for group in groups:
                for constant.action, own in zip(candidates, returns, strict=True):
                    exploration = evaluator.exploration(self._seed, stochastic=self._stochastic)
                    same_draws: Any = options | {"scenarios": group, "exploration": exploration}
                    own += evaluator.play(len(group), self._seed, **same_draws).returns
            return list(map(statistics.fmean, returns))

        with self._evaluator(baseline) as (evaluator, options):
            # A constant may never end an episode, and the search tries many.
            whole = (min(2 * each.episode_length, LONGEST_EPISODE) for each in ours if not each.cut)
            evaluator.cap = max([SHORT_CAP, *whole])
            for constant in constants:
                constant.action = best_constant(constant.spaces.actions, scores)

    def _is_reproducible(self, ours: list[Episode]) -> bool:
        """Whether the policy's first round goes as it did. Equal first observations would not prove that."""
        with (
            self._evaluator() as (evaluator, options),
            contextlib.closing(evaluator.rounds(self._count, self._seed, **options)) as rounds,
        ):
            return all(
                again.checksum == first.checksum for again, first in zip(next(rounds), ours, strict=False)
            )

    def _compared(
        self,
        evaluation: Evaluation,
        ours: list[Episode],
        theirs: list[tuple[Evaluation, list[Episode]]],
        is_reproducible: bool,
    ) -> Evaluation:
        everyones = [evaluation, *(own for own, _ in theirs)]
        # A KPI that is summed, and that any episode reported, is 0 in the episodes that did not.
        seen = {kpi for each in everyones for kpi, mean in each.kpis.items() if mean is not None}
        zeros = {kpi: 0.0 for kpi, rule in self._parameters.env.kpis.items() if rule == "sum" and kpi in seen}

        def kpis_of(own: Evaluation) -> dict[str, float | None]:
            return {kpi: zeros.get(kpi) if mean is None else mean for kpi, mean in own.kpis.items()}

        def difference(episodes: list[Episode], kpi: str | None = None) -> Difference:
            result = episode_difference(
                ours,
                episodes,
                lambda each: each.kpis.get(kpi, zeros.get(kpi)) if kpi else each.episode_return,
            )
            return Difference(result.difference) if evaluation.distinct_episodes == 1 else result

        def against(baseline: Baseline, own: Evaluation, episodes: list[Episode]) -> BaselineResult:
            policies = baseline.policies.values()
            have_same_starts = all(
                a.start_checksum == b.start_checksum for a, b in zip(ours, episodes, strict=True)
            )
            return BaselineResult(
                baseline.name,
                own.mean_return,
                kpis_of(own),
                **vars(difference(episodes)),
                kpi_differences={kpi: difference(episodes, kpi) for kpi in own.kpis},
                returns=own.returns,
                paired=is_reproducible and have_same_starts,
                action=self._constant_action(baseline),
                cut_episodes=own.cut_episodes,
                clipped_actions=sum(
                    each.rule.clipped_actions for each in policies if isinstance(each, RulePolicy)
                ),
            )

        results = [
            against(baseline, *played) for baseline, played in zip(self._baselines, theirs, strict=True)
        ]
        if results:
            warn_of_missing_kpis({kpi: None for kpi in evaluation.kpis if kpi not in seen})
        if not all(result.paired for result in results):
            log.warning(
                "The environment ignores its seed, so the baselines met other episodes than the policy, and "
                "the differences are not paired. Call super().reset(seed=seed), and draw from self.np_random."
            )
        scenarios = [
            ScenarioResult(
                scenario.name, each.episode_return, each.episode_length, zeros | each.kpis, each.cut
            )
            for scenario, each in zip(self._scenarios, ours, strict=False)
        ]
        return dataclasses.replace(
            evaluation, kpis=kpis_of(evaluation), scenarios=scenarios, baselines=results
        )

    def _constant_action(self, baseline: Baseline) -> Any:
        """None for other baselines. If a game's agents have different spaces, an action for each agent."""
        actions = {
            seats: plain_action(policy.spaces.actions, policy.action)
            for seats, policy in baseline.policies.items()
            if isinstance(policy, ConstantPolicy)
        }
        if len(actions) < 2:
            return next(iter(actions.values()), None)
        return {
            self._match.spaces.agents[agent]: action for seats, action in actions.items() for agent in seats
        }
