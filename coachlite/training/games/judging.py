"""Holding a game's policy against baselines, each of which takes its seats in the same episodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from coachlite.config.visualization import VisualizationSettings
from coachlite.errors import PresetError
from coachlite.runs.results import BaselineResult, Episode, Evaluation
from coachlite.training.games.evaluator import GameEvaluator, name_of
from coachlite.training.judging.differences import paired_difference


class _Unseen(GameEvaluator):
    @property
    def parameters(self) -> Any:
        return super().parameters.replace(video=None, visualization=VisualizationSettings())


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
    episodes: list[list[Episode]] = [[] for _ in evaluators]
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

    def against(number: int) -> BaselineResult:
        theirs = evaluations[number]
        kpis = {
            kpi: paired_difference(*([each.kpis.get(kpi) for each in episodes[n]] for n in (0, number)))
            for kpi in ours.kpis
        }
        return BaselineResult(
            name_of(baselines[number - 1]),
            theirs.mean_return,
            theirs.kpis,
            **vars(paired_difference(ours.returns, theirs.returns)),
            kpi_differences=kpis,
            returns=theirs.returns,
            paired=all(starts[0].get(seeds, start) == start for seeds, start in starts[number].items()),
        )

    return dataclasses.replace(ours, baselines=[against(number) for number in range(1, len(evaluators))])
