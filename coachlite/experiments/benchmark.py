"""Scoring presets against their `expect`, and an agent's defaults on the task suite."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.tasks import HELD_OUT, SUITE
from coachlite.errors import PresetError, suggest
from coachlite.experiments.baselines import best_constant_policy, mean_return, play, random_policy
from coachlite.experiments.jobs import Slots
from coachlite.experiments.policy import load_policy
from coachlite.experiments.seeds import train_seeds
from coachlite.experiments.study import final_evaluation, require_return
from coachlite.loading.auto.planning import is_auto_name
from coachlite.loading.auto.rules import ON_POLICY
from coachlite.loading.load import load_preset
from coachlite.loading.registries import class_named
from coachlite.runs.folder import RunFolder


@dataclass(frozen=True)
class Result:
    preset: str
    seeds: list[int]
    returns: list[float | None]  # each seed's final evaluation, or None if it failed or was cut
    median_return: float | None
    min_return: float | None
    passed: bool
    steps: int  # this and the time are medians over the seeds
    seconds: float
    run_dir: str
    cut_seeds: list[int]


def benchmark(
    presets: Sequence[str], overrides: Mapping[str, Any], seeds: Sequence[int], slots: Slots
) -> Iterator[Result]:
    if "seed" in overrides:
        raise PresetError("--set: one seed cannot be set for a benchmark. Name them with --seeds.")
    # All are validated before the first one trains.
    checked = [(preset, load_preset(preset, overrides=overrides)) for preset in presets]
    for preset, parameters in checked:
        require_return(preset, parameters)
    for _, parameters in checked:
        folder, returns, steps, seconds = RunFolder.new(parameters.name).path, dict.fromkeys(seeds), [], []
        cut_seeds = []
        for outcome in list(train_seeds(parameters.to_preset(), {}, seeds, folder, slots)):
            if evaluation := outcome.summary and final_evaluation(outcome.summary):
                returns[outcome.seed] = evaluation.score
                if evaluation.cut_episodes:
                    cut_seeds.append(outcome.seed)
                steps.append(evaluation.step)
                seconds.append(outcome.seconds)
        scores = [score for score in returns.values() if score is not None]
        median, expected = statistics.median(scores) if scores else None, parameters.expect.min_return
        passed = median is not None and len(scores) == len(seeds) and (expected is None or median >= expected)
        typical_steps, typical_seconds = (statistics.median_low(values or [0]) for values in (steps, seconds))
        yield Result(
            parameters.name,
            list(seeds),
            list(returns.values()),
            median,
            expected,
            passed,
            int(typical_steps),
            round(typical_seconds, 1),
            str(folder),
            sorted(cut_seeds),
        )


SCORED_STEPS = 20_000  # in whole episodes


@dataclass(frozen=True)
class TaskResult:
    task: str
    held_out: bool
    seeds: list[int]
    scores: list[float | None]  # None for a seed that failed
    median_score: float | None
    baseline_return: float
    reference_return: float
    steps: int  # this and the time are medians over the seeds
    seconds: float
    run_dir: str


class Scale:
    """0 is the better of random play and the best constant action, and 1 the task's reference policy.

    Every policy plays the same episodes. The constant action is chosen on others.
    """

    def __init__(self, task: Callable[[], Any], steps: int = SCORED_STEPS) -> None:
        env = self.env = task()
        returns: list[float] = []
        played = 0
        while played < steps:
            rewards = play(env, lambda *_: env.reference_action(), seed=len(returns))
            returns.append(sum(rewards))
            played += len(rewards)
        count = len(returns)
        self.seeds, others = range(count), range(count, count + max(count // 10, 2))
        self.reference_return = statistics.fmean(returns)
        baselines = random_policy(env), best_constant_policy(env, others)
        self.baseline_return = max(mean_return(env, act, self.seeds) for act in baselines)

    def score(self, policy: Any) -> float:
        return self.of_return(mean_return(self.env, policy.act, self.seeds, policy.reset))

    def of_return(self, mean: float) -> float:
        return (mean - self.baseline_return) / (self.reference_return - self.baseline_return)


def run_suite(
    agent: str, names: Sequence[str], overrides: Mapping[str, Any], seeds: Sequence[int], slots: Slots
) -> Iterator[TaskResult]:
    """Trains a two-line preset on the tasks named, or on all that the agent can act in."""
    if fixed := [key for key in ("seed", "env.level", "agent.type") if key in overrides]:
        raise PresetError(f"--set: the suite sets {fixed[0]} itself, from --seeds, --suite and the tasks.")
    agent_class = class_named("agent", ON_POLICY if is_auto_name(agent) else agent)  # which takes any actions
    if agent_class.learns_offline:
        raise PresetError(f"--suite: {agent} learns from a dataset, and the suite's tasks have none.")
    tasks = [_task_named(name) for name in names] or [task for task in SUITE if _fits(task, agent_class)]
    # All are validated before the first one trains.
    presets = [load_preset(_two_lines(task, agent), overrides=overrides).to_preset() for task in tasks]
    folder = RunFolder.new("suite").path
    for task, preset in zip(tasks, presets, strict=True):
        runs = list(train_seeds(preset, {}, seeds, folder / task.__name__, slots))
        scale, summaries = Scale(task), {run.seed: run.summary for run in runs if run.summary}
        scores = {seed: scale.score(load_policy(summary.run_dir)) for seed, summary in summaries.items()}
        yield TaskResult(
            task.__name__,
            task in HELD_OUT,
            list(seeds),
            [scores.get(seed) for seed in seeds],
            statistics.median(scores.values()) if scores else None,
            scale.baseline_return,
            scale.reference_return,
            statistics.median_low([summary.steps for summary in summaries.values()] or [0]),
            round(statistics.median_low(run.seconds for run in runs), 1),
            str(folder / task.__name__),
        )


def _fits(task: Any, agent_class: Any) -> bool:
    can_select = agent_class.selects_items or not hasattr(task, "action_selects")
    return can_select and Actions.of(task.action_space).kind in agent_class.action_kinds


def _two_lines(task: type, agent: str) -> dict[str, Any]:
    selects = {"action_selects": task.action_selects} if hasattr(task, "action_selects") else {}
    return {
        "env": {"level": f"coachlite.environments.tasks:{task.__name__}", **selects},
        "agent": {"type": agent},
    }


def _task_named(name: str) -> Any:
    tasks = {task.__name__.lower(): task for task in SUITE}
    if name.lower() not in tasks:
        known = [task.__name__ for task in tasks.values()]
        raise PresetError(
            f"{name} is no task of the suite{suggest(name, known)}. They are {', '.join(known)}."
        )
    return tasks[name.lower()]
