"""Holding a game's policy against baselines, each of which takes its seats in the same episodes."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from coachlite.config.visualization import VisualizationSettings
from coachlite.errors import PresetError
from coachlite.runs.results import BaselineResult, Difference, Episode, Evaluation
from coachlite.training.games.evaluator import GameEvaluator, name_of
from coachlite.training.judging.differences import Values, episode_difference


class _Unseen(GameEvaluator):
    @property
    def parameters(self) -> Any:
        return super().parameters.replace(video=None, visualization=VisualizationSettings())


def _kpi(name: str, episode: Episode) -> float | None:
    return episode.kpis.get(name)


def judge_game(
    player: Any,
    num_episodes: int,
    seed: int,
    *,
    deterministic: bool,
    opponent: Any,
    baselines: Sequence[Any],
    on_episode: Callable[[Episode], None] | None,
) -> Evaluation:
    if "constant" in [each for each in baselines if isinstance(each, str)]:
        raise PresetError(
            "With several agents, a baseline is random, a run or module:Name, and not constant."
        )
    evaluators = [
        GameEvaluator(player, opponent=opponent, beside_training=False),
        *(_Unseen(player, opponent=opponent, baseline=each, beside_training=False) for each in baselines),
    ]
    episodes: list[list[Any]] = [[] for _ in evaluators]
    evaluations = []
    for evaluator, played in zip(evaluators, episodes, strict=True):
        with evaluator:
            evaluations.append(
                evaluator.play(num_episodes, seed, deterministic=deterministic, on_episode=played.append)
            )
        num_episodes = evaluations[0].episodes  # closing the window may have ended them
    for episode in episodes[0] if on_episode else ():
        on_episode(episode)  # type: ignore[misc]
    ours, starts = evaluations[0], [each.seed_check.get_state()["starts"] for each in evaluators]

    # One game on each side, over and over, is no sample of anything.
    games = {(match.side, match.checksum) for match in episodes[0]}
    is_repeated = len(games) == len({side for side, _ in games})

    def difference(number: int, values: Values) -> Difference:
        result = episode_difference(episodes[0], episodes[number], values)
        return Difference(result.difference) if is_repeated else result

    def against(number: int) -> BaselineResult:
        theirs = evaluations[number]
        kpis = {kpi: difference(number, partial(_kpi, kpi)) for kpi in ours.kpis}
        return BaselineResult(
            name_of(baselines[number - 1]),
            theirs.mean_return,
            theirs.kpis,
            **vars(difference(number, lambda episode: episode.episode_return)),
            kpi_differences=kpis,
            returns=theirs.returns,
            cut_episodes=theirs.cut_episodes,
            paired=all(starts[0].get(seeds, start) == start for seeds, start in starts[number].items()),
        )

    return dataclasses.replace(ours, baselines=[against(number) for number in range(1, len(evaluators))])
