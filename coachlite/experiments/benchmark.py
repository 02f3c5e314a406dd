"""Benchmarks presets against their `expect` sections, or an agent's defaults on the task suite."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.objects import PythonObject
from coachlite.config.sections import Preset, TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.gym import GymSettings
from coachlite.environments.probe import read_spaces
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.tasks import HELD_OUT, SUITE
from coachlite.environments.vector.copies import Borrowed, LocalCopies
from coachlite.environments.vector.first_episodes import SingleEpisodes
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, suggest
from coachlite.evaluation.lineup import Player
from coachlite.evaluation.loop import EpisodeLoop, Scenario
from coachlite.experiments.jobs import Slots
from coachlite.experiments.seeds import SeedRun, score_text, score_texts, train_to_score
from coachlite.experiments.study import require_return
from coachlite.loading.auto.rules import ON_POLICY
from coachlite.loading.load import load_preset
from coachlite.loading.policies import load_policy
from coachlite.loading.registries import class_named, is_auto_name
from coachlite.policy.baselines import ConstantPolicy, RandomPolicy, RulePolicy, WithOwnFilters, best_constant
from coachlite.policy.exploration.policies import Greedy
from coachlite.policy.policy import Policy
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Episode

SCORED_STEPS = 20_000  # a policy is scored over this many steps, rounded up to whole episodes
# For speed, a constant action is evaluated in this many copies of the environment at once.
_COPIES = 20
_MARKUP = re.compile(r"[\\|<>\[\]*`$~&]|\b_|_\b")  # the characters that need escaping in Markdown


def _row(cells: dict[str, str], with_header: bool) -> str:
    """Formats a row of a Markdown table. `cells` maps each column's name to its text."""
    header = f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}\n"
    return header * with_header + f"| {' | '.join(cells.values())} |"


def _median(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.median(known) if known else None


@dataclass(frozen=True)
class _Cost:
    """The cost of training. `steps` and `seconds` are medians over the seeds that finished."""

    seeds: list[int]
    steps: int
    seconds: float
    run_dir: str

    @staticmethod
    def of(runs: list[SeedRun], folder: Path) -> dict[str, Any]:
        finished = [(run.summary.steps, run.seconds) for run in runs if run.summary] or [(0, 0.0)]
        steps, seconds = map(statistics.median_low, zip(*finished, strict=True))
        seeds = [run.seed for run in runs]
        return {"seeds": seeds, "steps": steps, "seconds": round(seconds, 1), "run_dir": str(folder)}

    def cells(self) -> dict[str, str]:
        return {"Steps": f"{self.steps:,}", "Seconds": f"{self.seconds:.0f}"}


@dataclass(frozen=True)
class PresetResult(_Cost):
    preset: str
    # Each seed's final return. It is None if the seed failed or its evaluation was cut off.
    returns: list[float | None]
    median_return: float | None
    min_return: float | None
    passed: bool
    cut_seeds: list[int]

    def as_row(self, with_header: bool) -> str:
        cells = {
            "Preset": _MARKUP.sub(r"\\\g<0>", self.preset),
            "Median return": score_text(self.median_return),
            "Each seed": ", ".join(score_texts(self.seeds, self.returns, self.cut_seeds)),
            "Expected": score_text(self.min_return),
            **self.cells(),
            "Result": "short" if not self.passed else "met" if self.min_return is not None else "no expect",
        }
        return _row(cells, with_header)


def run_presets(
    presets: Sequence[str], slots: Slots, overrides: Mapping[str, Any], seeds: Sequence[int]
) -> Iterator[PresetResult]:
    if "seed" in overrides:
        raise PresetError("--set: one seed cannot be set for a benchmark. Name them with --seeds.")
    # Every preset is validated before the first one trains.
    loaded = [load_preset(preset, overrides=overrides) for preset in presets]
    for preset, parameters in zip(presets, loaded, strict=True):
        require_return(preset, parameters.env, parameters.schedule)
    for parameters in loaded:
        folder = RunFolder.new(parameters.name).path
        runs = train_to_score(parameters.to_preset(), seeds, folder, slots)
        returns = [run.evaluation.score if run.evaluation else None for run in runs]
        median, expected = _median(returns), parameters.expect.min_return
        yield PresetResult(
            **_Cost.of(runs, folder),
            preset=parameters.name,
            returns=returns,
            median_return=median,
            min_return=expected,
            passed=median is not None and None not in returns and (expected is None or median >= expected),
            cut_seeds=sorted(run.seed for run in runs if run.is_cut),
        )


@dataclass(frozen=True)
class TaskResult(_Cost):
    task: str
    held_out: bool
    scores: list[float | None]  # None for a seed that failed
    median_score: float | None
    baseline_return: float
    reference_return: float

    @property
    def passed(self) -> bool:
        return None not in self.scores

    def as_row(self, with_header: bool) -> str:
        cells = {
            "Task": self.task,
            "Half": "held out" if self.held_out else "tuning",
            "Median score": score_text(self.median_score),
            "Each seed": ", ".join(score_texts(self.seeds, self.scores, [])),
        }
        return _row(cells | self.cells(), with_header)


def suite_medians(results: list[TaskResult]) -> str:
    medians = {
        name: _median([result.median_score for result in results if result.held_out in halves])
        for name, halves in {"all tasks": (False, True), "tuning": (False,), "held out": (True,)}.items()
    }
    known = [f"{name} {median:.2f}" for name, median in medians.items() if median is not None]
    return f"Median score: {', '.join(known) or 'none'}"


class _Unpadded(Policy):
    """Wraps a baseline policy, and strips the padding from observed sets so that it cannot affect actions."""

    def __init__(self, baseline: Policy) -> None:
        super().__init__(baseline.spaces)
        self._baseline = baseline

    def choose(self, inputs: Any, exploration: Any) -> Any:
        return self._baseline.choose(self.spaces.trimmed(inputs), exploration)


class _Task:
    """Plays episodes in `count` copies of a task's environment, with the default `env` settings."""

    def __init__(self, level: Any, action_selects: str | None, count: int = 1) -> None:
        """`level` is an environment, or a function that makes each of the `count` copies."""
        settings = GymSettings(level=PythonObject(level), action_selects=action_selects, check_spaces=False)
        factory = EnvFactory.of(TuningParameters(Preset(seed=0, env=settings)).replace(evaluate=True))
        first = factory.create(0, RunPhase.TEST)
        self.spaces, self._count = read_spaces(first, 0), count
        copies = LocalCopies(
            factory.replace(spaces=self.spaces), range(count), RunPhase.TEST, Borrowed(first)
        )
        self._loop = EpisodeLoop(SingleEpisodes(copies, count, Restarts(0)), self.spaces)

    def play(self, policy: Any, seeds: Iterable[int]) -> Iterator[Episode]:
        """Yields an episode for each seed. `policy` is a `Policy`, or a function of the observation."""
        if not isinstance(policy, Policy):
            policy = RulePolicy(Rule("The rule", policy, self.spaces))
        player = Player(policy, Greedy(None, self.spaces.actions, np.random.default_rng(0)))
        scenarios = (Scenario(seed=seed) for seed in seeds)
        while batch := list(itertools.islice(scenarios, self._count)):
            yield from self._loop.play([player], batch)

    def mean_return(self, policy: Any, seeds: Iterable[int]) -> float:
        return statistics.fmean(episode.episode_return for episode in self.play(policy, seeds))


class Scale:
    """Converts a task's returns to scores.

    The task's reference policy scores 1. Random play or the best constant action, whichever is better, scores
    0. Every policy is scored on the same episodes. The constant action is chosen on other episodes.
    """

    def __init__(self, task: Callable[[], Any], steps: int = SCORED_STEPS) -> None:
        self.env = task()
        selects = getattr(self.env, "action_selects", None)
        self._task = _Task(self.env, selects)
        spaces, returns, played = self._task.spaces, list[float](), 0
        for episode in self._task.play(lambda _: self.env.reference_action(), itertools.count()):
            returns.append(episode.episode_return)
            if (played := played + episode.episode_length) >= steps:
                break
        count = len(returns)
        self.seeds, others = range(count), range(count, count + max(count // 10, 2))
        self.reference_return = statistics.fmean(returns)

        # If the action selects an item of a set, episodes are played one at a time. In a batch, the smaller
        # sets are padded, which would change the item that a constant action selects.
        batched = self._task if selects else _Task(task, None, _COPIES)

        def constant_return(action: np.ndarray, seeds: range) -> float:
            return batched.mean_return(_Unpadded(ConstantPolicy(spaces, action)), seeds)

        self.constant = best_constant(
            Actions.of(self.env.action_space),
            lambda actions: [constant_return(each, others) for each in actions],
        )
        random_return = self._task.mean_return(_Unpadded(RandomPolicy(spaces)), self.seeds)
        self.baseline_return = max(random_return, constant_return(self.constant, self.seeds))

    def score(self, policy: Any, env: Any = None) -> float:
        """Scores a trained policy, or a function from observation to action.

        Pass `env` to play a variant of the task that has different observation or action spaces.
        """
        task = _Task(env, getattr(env, "action_selects", None)) if env else self._task
        player = WithOwnFilters(policy) if isinstance(policy, Policy) else policy
        return self.of_return(task.mean_return(player, self.seeds))

    def of_return(self, mean: float) -> float:
        return (mean - self.baseline_return) / (self.reference_return - self.baseline_return)


def run_suite(
    agent: str, names: Sequence[str], slots: Slots, overrides: Mapping[str, Any], seeds: Sequence[int]
) -> Iterator[TaskResult]:
    """Trains the agent with its defaults on the named tasks, or else on every task that it supports."""
    if fixed := [key for key in ("seed", "env.level", "agent.type") if key in overrides]:
        raise PresetError(f"--set: the suite sets {fixed[0]} itself, from --seeds, --suite and the tasks.")
    # `Auto` has no agent class, so the class of `ON_POLICY` stands in for it. Both take every kind of action.
    agent_class = class_named("agent", ON_POLICY if is_auto_name(agent) else agent)
    if agent_class.learns_offline:
        raise PresetError(f"--suite: {agent} learns from a dataset, and the suite's tasks have none.")
    tasks = [_task_named(name) for name in names] or [task for task in SUITE if _fits(task, agent_class)]
    # Every preset is validated before the first one trains.
    presets = [load_preset(_preset_for(task, agent), overrides=overrides).to_preset() for task in tasks]
    folder = RunFolder.new("suite").path
    for task, preset in zip(tasks, presets, strict=True):
        runs, scale = train_to_score(preset, seeds, folder / task.__name__, slots), Scale(task)
        scores = [scale.score(load_policy(run.summary.run_dir)) if run.summary else None for run in runs]
        yield TaskResult(
            **_Cost.of(runs, folder / task.__name__),
            task=task.__name__,
            held_out=task in HELD_OUT,
            scores=scores,
            median_score=_median(scores),
            baseline_return=scale.baseline_return,
            reference_return=scale.reference_return,
        )


def _fits(task: Any, agent_class: Any) -> bool:
    can_select = agent_class.selects_items or not hasattr(task, "action_selects")
    return can_select and Actions.of(task.action_space).kind in agent_class.action_kinds


def _preset_for(task: type, agent: str) -> dict[str, Any]:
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
            f"{name} is not a task of the suite{suggest(name, known)}. They are {', '.join(known)}."
        )
    return tasks[name.lower()]
