"""A run's evaluations: when they are played, what they log, and which checkpoint is the best."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from coachlite.evaluation.evaluator import Evaluator
from coachlite.evaluation.repeats import with_in_sample
from coachlite.evaluation.verdict import Contest
from coachlite.runs.results import CUT_PHASE, Episode, Evaluation
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import StopRequest
from coachlite.training.budget import Budget
from coachlite.training.offline import DatasetLearner, judge
from coachlite.training.reporter import Every, Reporter

log = logging.getLogger(__name__)


class Abandoned(Exception):
    """A stop signal arrived during an evaluation. A resumed run plays that evaluation again."""


class _TooLong(Exception):
    """An evaluation during training has used up `schedule.evaluation_share`."""


class Evaluations:
    """Runs the evaluations and the final comparison with baselines, and saves the best checkpoint.

    In offline training, an evaluation scores the policy on the dataset's held-out episodes. It also plays
    episodes if the preset has an `env`.
    """

    def __init__(
        self,
        reporter: Reporter,
        request: StopRequest,
        budget: Budget | None,
        offline: DatasetLearner | None,
        cleanup: contextlib.ExitStack,
        *,
        has_verdict: bool,
    ) -> None:
        self.reporter, self.request, self.budget, self.offline = reporter, request, budget, offline
        self.agent, self.summary, self.has_verdict = reporter.agent, reporter.summary, has_verdict
        self.parameters, self.schedule = reporter.parameters, reporter.parameters.schedule
        self.cadence = Every(self.schedule.evaluate_every if self.schedule.evaluation_episodes else 0)
        self.steps_played = 0  # environment steps that evaluations have taken during training
        is_beside = self.schedule.evaluate_every != 0 and not offline
        self.evaluator = cleanup.enter_context(
            Evaluator(self.parameters, self.agent, beside_training=is_beside, restarts=reporter.restarts)
        )

    def if_affordable(self) -> None:
        """Evaluates unless that would exceed `schedule.evaluation_share` or the time budget.

        `evaluation_share` is measured in steps rather than seconds, so that a seeded run is reproducible.
        """
        # `evaluation_share` is a fraction of training's environment steps. An offline run takes no such
        # steps, so it has no limit.
        share = math.inf if self.offline else self.schedule.evaluation_share or math.inf
        step, left = self.agent.step, share * self.schedule.total_steps - self.steps_played
        if self.steps_played < share * step and (not self.budget or self.budget.has_time_to_evaluate()):
            try:
                self.evaluate(most_steps=left)
            except _TooLong:
                self.steps_played += math.ceil(left)
                self._remember_environments()
                log.info(
                    "This evaluation is abandoned, since evaluations have already taken %s steps. The next "
                    "one is at the end of the run. To evaluate more often, set schedule.evaluate_every.",
                    f"{self.steps_played:,}",
                )
        self.cadence.done_at(step)

    def at_end(self, close_training_copies: Callable[[], None] | None) -> None:
        """Runs the final evaluation, unless the policy was already evaluated at this step."""
        last, step = self.summary.last_evaluation, self.agent.step
        is_done = self.cadence.last == step if self.offline else last and last.step == step
        if self.schedule.evaluation_episodes and not is_done:
            if close_training_copies:
                close_training_copies()
            if self.summary.episodes:  # training has shown that episodes end, so do not cut off long ones
                self.evaluator.cap = None
            self.evaluate()

    def evaluate(self, most_steps: float | None = None) -> None:
        step, last = self.agent.step, self.summary.last_held_out
        # After an interrupted evaluation, the held-out episodes may have been scored at this step already.
        if self.offline and not (last and last.step == step):
            self._judge_held_out(self.offline)
        if self.parameters.env:
            self._play(most_steps)
        # Mark the evaluation as done before calling callbacks, so that a resume does not repeat it if a
        # callback fails.
        self.cadence.done_at(step)
        self.reporter.callbacks.deliver()

    def _play(self, most_steps: float | None) -> None:
        def before_step(steps: int) -> None:
            self.reporter.refresh(time.monotonic(), steps)
            if self.request.signal_number:
                raise Abandoned
            if most_steps is not None and steps > most_steps:
                raise _TooLong

        episodes: list[Episode] = []  # logged only at the end, since the evaluation may be abandoned
        draw = (self.agent.step,) if self.schedule.evaluation_seeds == "fresh" else ()
        seed = derive_seed(self.parameters.seed, "evaluation", *draw)
        began, count = time.monotonic(), self.schedule.evaluation_episodes
        if self.budget:
            count = self.budget.evaluation_episodes()
            self.evaluator.step_limit = self.budget.step_limit(is_closing=most_steps is None)
        evaluation = self.evaluator.evaluate(count, seed, before_step, on_episode=episodes.append)
        evaluation = with_in_sample(evaluation, self.parameters)
        signals = self.evaluator.signals(evaluation, seed, before_step)
        if self.budget:
            self.budget.note_evaluation(time.monotonic() - began, episodes)
        self._remember_environments()
        if most_steps is not None:
            self.steps_played += sum(episode.episode_length for episode in episodes)
        if evaluation.cut_episodes:
            episodes = [dataclasses.replace(episode, phase=CUT_PHASE) for episode in episodes]
            signals = {name.replace("test/", f"{CUT_PHASE}/", 1): value for name, value in signals.items()}
            signals[f"{CUT_PHASE}/cut_episodes"] = evaluation.cut_episodes
        elif self._is_best(evaluation):
            self.reporter.save_best({"evaluation": dataclasses.asdict(evaluation)})
            self.summary.best_evaluation = evaluation
        if signals:
            self.reporter.recorder.signals(self.agent.step, signals)
        self.reporter.evaluation(evaluation, episodes)

    def play_verdict(self) -> None:
        parameters, seconds_left = self.parameters, math.inf
        if parameters.stopwatch:
            parameters.stopwatch.switch("evaluating")
        if self.budget:
            seconds_left = self.budget.seconds_left() if self.budget.verdict_seconds else 0
        refresh = self.reporter.refresh
        Contest(parameters, self.evaluator, self.summary, self.request, seconds_left, refresh).add_verdict()

    def _is_best(self, evaluation: Evaluation) -> bool:
        best = self.summary.best_evaluation
        if best is None or best.score is None or best.opponent != evaluation.opponent:
            return True
        return evaluation.reaches(best.score)

    def _remember_environments(self) -> None:
        if self.evaluator.could_not_set_state:
            self.evaluator.could_not_set_state = False
            self.reporter.mark_inexact("the state of the evaluation's environment could not be set")
        self.evaluator.remember_environments()

    def _judge_held_out(self, learner: DatasetLearner) -> None:
        held_out = self.summary.last_held_out = judge(self.agent, learner)
        if held_out:
            log.info("Held out: %s", held_out)
            named = {f"held_out/{name}": value for name, value in held_out.signals.items()}
            self.reporter.recorder.signals(self.agent.step, named)
        if not self.parameters.env and self._is_best_yet():
            self.reporter.save_best({"held_out": dataclasses.asdict(held_out)} if held_out else {})
            self.summary.best_held_out = held_out

    def _is_best_yet(self) -> bool:
        """Whether the current policy should become the best checkpoint, judging by held-out episodes.

        An agent that imitates the dataset is ranked by its error in predicting the dataset's actions. Other
        agents aim to improve on those actions, so for them the latest policy always counts as the best.
        """
        last, best = self.summary.last_held_out, self.summary.best_held_out
        if not (getattr(self.agent, "imitates", False) and last and best):
            return True
        return last.signals["action_error"] <= best.signals["action_error"]

    @property
    def lacking(self) -> str | None:
        """A description of any state that an exact resume needs but that could not be saved, or None."""
        return "the state of the evaluation's environment" if self.evaluator.could_not_get_state else None

    def get_state(self) -> dict[str, Any]:
        return {
            "evaluator": self.evaluator.carried,
            "evaluation_steps": self.steps_played,
            "evaluation_cap": self.evaluator.cap,
            "seed_check": self.evaluator.seed_check.get_state(),
        }

    def set_state(self, saved: dict[str, Any]) -> None:
        self.evaluator.carried, self.steps_played = saved["evaluator"], saved["evaluation_steps"]
        self.evaluator.cap = saved["evaluation_cap"]
        if saved["seed_check"]:
            self.evaluator.seed_check.set_state(saved["seed_check"])
