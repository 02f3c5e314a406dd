"""The `evaluate` command's work: the run's policy plays episodes, then each baseline plays the same ones."""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.limits import MAX_EPISODES
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, TuningParameters, VisualizationSettings
from coachlite.environments.games.runner import name_of
from coachlite.environments.given import given_instance
from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import PresetError, UserCodeError
from coachlite.evaluation.evaluator import EPISODES, FOREVER, Evaluator, Run, are_equal, warn_of_missing_kpis
from coachlite.evaluation.games import match_for
from coachlite.evaluation.loop import Scenario
from coachlite.evaluation.players import Baseline
from coachlite.evaluation.scores import episode_difference
from coachlite.policy.baselines import ConstantPolicy, best_constant
from coachlite.runs.results import POLICY, BaselineResult, Difference, Episode, Evaluation, ScenarioResult
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

# Bounds on the number of episodes that each constant action plays in the search.
_FEWEST_TRIED, _MOST_TRIED = 5, 10

OnEpisode = Callable[[Episode], None]


class _Played(NamedTuple):
    total: Evaluation
    episodes: list[Episode]

    @property
    def starts(self) -> list[int | None]:
        return [each.start_checksum for each in self.episodes]


class Comparison:
    """Evaluates a policy and compares it with any baselines.

    The constructor checks all arguments, so bad input fails before any episode is played.
    """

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
        self._scenarios = [] if scenarios is None else self._read_scenarios(scenarios, count)
        self._count = len(self._scenarios) or (EPISODES if count is None else count)
        self._in_turn = bool(self._scenarios) or self._count == FOREVER
        self._baselines: list[Baseline] = []
        for source in baselines:
            self._baselines.append(self._open_baseline(source))

    def _read_scenarios(self, source: Any, count: int | None) -> list[Scenario]:
        from coachlite.evaluation.scenarios import read_scenarios  # imported late, since it imports Polars

        scenarios = read_scenarios(source)
        if count not in (None, len(scenarios)):
            raise PresetError(f"There are {len(scenarios)} scenarios, so there cannot be {count} episodes.")
        level = (self._run.env.env_settings if self._run.env else self._parameters.env).level
        if _have_kwargs(scenarios) and given_instance(level) is not None:
            raise PresetError(
                "The scenarios have kwargs, but the environment is already made. Give its class, or a "
                "function that makes it."
            )
        are_alike = all(are_equal(each.kwargs, scenarios[0].kwargs) for each in scenarios[1:])
        if self._parameters.video and not are_alike:
            raise PresetError(
                "A video shows one environment, so its scenarios must all have the same kwargs."
            )
        return scenarios

    def _open_baseline(self, source: Any) -> Baseline:
        """Opens a baseline, and adds a number to its name if another baseline has the same name."""
        stem, taken = name_of(source), {POLICY, *(each.name for each in self._baselines)}
        names = stem, *(f"{stem} ({number})" for number in range(2, len(taken) + 2))
        baseline = self._match.baseline(source, next(name for name in names if name not in taken), self._seed)
        if baseline.env_changes and self._run.env and not self._run.env._is_as_preset:
            raise PresetError(
                f"The baseline {baseline.name} has another env.frame_skip, but the environment is "
                "already made. Pass None as create_agent's environment."
            )
        return baseline

    def play(self, on_episode: OnEpisode | None, reload: Callable[[], None] | None) -> Evaluation:
        """Plays the policy and the baselines, and compares them.

        `reload` is called before each episode, to load the run's newest checkpoint.
        """
        ours: list[Episode] = []

        def note(episode: Episode) -> None:
            # Keep the episodes only if baselines or scenarios need them. Otherwise the evaluation may run
            # until Ctrl-C, and the list would grow without limit.
            if self._baselines or self._scenarios:
                ours.append(episode)
            if on_episode:
                on_episode(episode)

        self._in_turn |= bool(reload)
        with self._tracing() as self._trace:
            with self._evaluator(is_shown=True) as evaluator:
                # If the policy is being watched, it plays one episode at a time, so the baselines must too.
                self._in_turn |= evaluator.is_watched
                # With baselines, the warning about missing KPIs waits until they have played, since a
                # baseline may report a KPI that the policy's episodes lack.
                evaluator.warns_of_kpis = not self._baselines
                options = self._options(evaluator, traces=True)
                evaluation = evaluator.evaluate(on_episode=note, reload=reload, **options)
            if not ours:
                return evaluation
            # If the user closed the window early, the baselines play only the episodes that were finished.
            self._count, self._scenarios = len(ours), self._scenarios[: len(ours)]
            for baseline in self._baselines:
                self._choose_constants(baseline, ours)
            theirs = list(map(self._play_baseline, self._baselines))
            is_reproducible = not theirs or ours[0].cut or self._is_reproducible(ours)
        return self._compared(_Played(evaluation, ours), theirs, is_reproducible)

    def _tracing(self) -> contextlib.AbstractContextManager[Any]:
        if not self._trace_path:
            return contextlib.nullcontext()
        from coachlite.evaluation.trace import writing_trace  # imported late, since it imports Polars

        names = [each.name for each in self._baselines], [each.name for each in self._scenarios]
        return writing_trace(self._trace_path, self._match, list(self._parameters.env.kpis), *names)

    @contextlib.contextmanager
    def _evaluator(self, baseline: Baseline | None = None, *, is_shown: bool = False) -> Iterator[Evaluator]:
        """Yields an evaluator for `baseline`, or for the run's policy if that is None.

        An error inside the block is raised again with the names of the baseline and the scenario.
        """
        run, parameters = self._run, self._parameters
        if not is_shown:
            parameters = parameters.replace(video=None, visualization=VisualizationSettings())
        if baseline:
            parameters = parameters.replace(env=parameters.env.model_copy(update=baseline.env_changes))
        # An environment may carry state from one episode to the next. Close the run's environment, so that
        # the policy and each baseline start with a new one.
        if _have_kwargs(self._scenarios) or (self._baselines and run.env and run.env._is_as_preset):
            close_or_warn(run.close_env)
        in_turn = self._in_turn or bool(baseline and baseline.in_turn)
        is_paired = bool(self._scenarios or self._baselines)
        with Evaluator(parameters, run, self._match, in_turn=in_turn, is_paired=is_paired) as evaluator:
            try:
                yield evaluator
            except (PresetError, UserCodeError) as error:
                where = [f"scenario {evaluator.scenario.name}"] if evaluator.scenario.name else []
                if baseline and not str(error).startswith("The baseline"):
                    where.insert(0, f"baseline {baseline.name}")
                if not where:
                    raise
                kind = PresetError if isinstance(error, PresetError) else UserCodeError
                raise kind(f"With {' and '.join(where)}: {error}") from error

    def _options(
        self, evaluator: Evaluator, baseline: Baseline | None = None, *, traces: bool = False
    ) -> Any:
        """Returns the arguments of `Evaluator.play` for `baseline`, or for the run's policy if None."""
        name, policies, seed = baseline[:3] if baseline else (POLICY, None, self._seed)
        return {
            "count": self._count,
            "seed": self._seed,
            "scenarios": self._scenarios,
            "policies": policies,
            "exploration": evaluator.exploration(seed, stochastic=self._stochastic),
            "observers": [self._trace.of(name)] if traces and self._trace else [],
        }

    def _play_baseline(self, baseline: Baseline) -> _Played:
        episodes: list[Episode] = []
        with self._evaluator(baseline) as evaluator:
            options = self._options(evaluator, baseline, traces=True)
            tally = evaluator.play(on_episode=episodes.append, **options)
        return _Played(tally.result(self._run.step), episodes)

    def _choose_constants(self, baseline: Baseline, ours: list[Episode]) -> None:
        """Searches for the best action of each constant policy in `baseline`.

        The search plays different episodes from the comparison. On the same episodes, picking the best of
        many actions would inflate the baseline's score.
        """
        constants = [each for each in baseline.policies.values() if isinstance(each, ConstantPolicy)]
        if not constants:
            return
        given = self._scenarios or [Scenario()] * self._count
        sample = (given * math.ceil(_FEWEST_TRIED / len(given)))[:: math.ceil(len(given) / _MOST_TRIED)]
        others = [each._replace(seed=derive_seed(self._seed, "constant", n)) for n, each in enumerate(sample)]
        log.info("Searching for the best constant action, on %d other episodes.", len(others))
        # Each scenario with kwargs needs a new environment. All candidates play such a scenario before the
        # next begins, so that fewer environments are created.
        groups = [[each] for each in others] if _have_kwargs(others) else [others]

        def scores(candidates: list[np.ndarray]) -> list[float]:
            returns: list[list[float]] = [[] for _ in candidates]
            for group in groups:
                for constant.action, own in zip(candidates, returns, strict=True):
                    options = self._options(evaluator, baseline) | {"count": len(group), "scenarios": group}
                    own += evaluator.play(**options).returns
            return list(map(statistics.fmean, returns))

        with self._evaluator(baseline) as evaluator:
            # An episode may never end under a constant action, so limit its length to twice that of the
            # policy's longest episode.
            whole = (min(2 * each.episode_length, LONGEST_EPISODE) for each in ours if not each.cut)
            evaluator.cap = max([SHORT_CAP, *whole])
            # In a game, each group of agents with equal spaces has a constant policy.
            for constant in constants:
                constant.action = best_constant(constant.spaces.actions, scores)

    def _is_reproducible(self, ours: list[Episode]) -> bool:
        """Replays the policy's first batch of episodes, and returns whether they come out identical.

        Comparing only the first observations is not enough, since `step` may use an unseeded generator.
        """
        with self._evaluator() as own, contextlib.closing(own.rounds(**self._options(own))) as rounds:
            again = next(rounds)
        return [each.checksum for each in again] == [each.checksum for each in ours[: len(again)]]

    def _compared(self, ours: _Played, theirs: list[_Played], is_reproducible: bool) -> Evaluation:
        rules = self._parameters.env.kpis
        seen = {kpi for _, episodes in (ours, *theirs) for each in episodes for kpi in each.kpis}
        # For a KPI with the rule `sum`, an episode that did not report the KPI counts as 0.
        zeros = {kpi: 0.0 for kpi, rule in rules.items() if rule == "sum" and kpi in seen}

        def kpis_of(played: _Played) -> dict[str, float | None]:
            return {kpi: zeros.get(kpi) if mean is None else mean for kpi, mean in played.total.kpis.items()}

        def difference(played: _Played, kpi: str | None = None) -> Difference:
            def value(episode: Episode) -> float | None:
                return episode.kpis.get(kpi, zeros.get(kpi)) if kpi else episode.episode_return

            result = episode_difference(ours.episodes, played.episodes, value)
            return Difference(result.difference) if ours.total.distinct_episodes == 1 else result

        results = [
            BaselineResult(
                baseline.name,
                played.total.mean_return,
                kpis_of(played),
                **vars(difference(played)),
                kpi_differences={kpi: difference(played, kpi) for kpi in rules},
                returns=played.total.returns,
                paired=is_reproducible and played.starts == ours.starts,
                action=self._constant_action(baseline),
                cut_episodes=played.total.cut_episodes,
                clipped_actions=baseline.clipped_actions,
            )
            for baseline, played in zip(self._baselines, theirs, strict=True)
        ]
        if results:
            warn_of_missing_kpis({kpi: None for kpi in rules if kpi not in seen})
        if not all(result.paired for result in results):
            log.warning(
                "The environment ignores its seed, so the baselines played different episodes from the "
                "policy, and the differences are not paired. Call super().reset(seed=seed), and draw from "
                "self.np_random."
            )
        scenarios = [
            ScenarioResult(given.name, each.episode_return, each.episode_length, zeros | each.kpis, each.cut)
            for given, each in zip(self._scenarios, ours.episodes, strict=False)
        ]
        return dataclasses.replace(ours.total, kpis=kpis_of(ours), scenarios=scenarios, baselines=results)

    def _constant_action(self, baseline: Baseline) -> Any:
        """Returns a constant baseline's action, or None for any other baseline.

        If a game's agents have different spaces, the result is a dict with an action for each agent.
        """
        if len(actions := baseline.constant_actions) < 2:
            return next(iter(actions.values()), None)
        return {
            self._match.spaces.agents[agent]: each for agents, each in actions.items() for agent in agents
        }


def _have_kwargs(scenarios: Sequence[Scenario]) -> bool:
    return any(each.kwargs for each in scenarios)
