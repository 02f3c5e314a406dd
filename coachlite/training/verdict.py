"""Playing a finished run's policy against random and constant play.

The verdict's size follows from step counts, so a seeded run repeats it. Without `--seconds`, the clock
decides only whether it is given up.
"""

import logging
import math
import statistics
import time
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import Situation
from coachlite.environments.vector.copies import close_or_warn
from coachlite.policy.constant import best_constant, candidates_needed, plain_action, repeated
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.runs.results import POLICY, Episode
from coachlite.runs.verdict import Verdict, verdict_line
from coachlite.system.seeds import derive_seed, stream
from coachlite.training.evaluator import Act
from coachlite.training.judging.differences import episode_difference
from coachlite.training.trainer import Trainer

log = logging.getLogger(__name__)

# Sizes are in episodes. Half go to the search for a constant, and a sixth to each of the three players.
_STEP_SHARE = 0.03  # of the steps trained
_SMALLEST, _LARGEST, _SMALLEST_IN_A_BUDGET = 48, 600, 24
_TIME_SHARE, _LEAST_SECONDS = 0.2, 4.0  # it may take this share of the run's time, and at least so long
# A baseline may never reach the goal, so with no time limit it is cut at this multiple of the policy's steps.
_LONGER, _LEAST_CAP = 5, 1000

_TOO_DEAR = (
    "its episodes would take more than a small share of this run's time. To play them, use "
    "`coachlite evaluate RUN --baseline random --baseline constant`."
)


class _NoVerdict(Exception):
    """Its text says why."""


def add_verdict(trainer: Trainer) -> None:
    """Adds it to the summary of a run that is saved already. Nothing that happens here fails that run."""
    summary, began = trainer.reporter.summary, time.monotonic()
    try:
        summary.verdict = _Contest(trainer).play()
    except _NoVerdict as reason:
        summary.why_no_verdict = str(reason)
    except KeyboardInterrupt as interrupt:  # also raised in a simulator that hangs
        summary.why_no_verdict = f"it was interrupted. {interrupt}".rstrip()
    except Exception as error:
        summary.why_no_verdict = f"playing the policy failed. {_last_line(error)}"
    summary.wall_time = round(summary.wall_time + time.monotonic() - began, 3)
    log.info("%s", verdict_line(summary.verdict, summary.why_no_verdict))


class _Contest:
    """It plays in the environments of the run's evaluations, on episodes that they did not play."""

    def __init__(self, trainer: Trainer) -> None:
        self._agent, self._reporter, self._request = trainer.agent, trainer.reporter, trainer.request
        self._evaluator, self._budget = trainer.evaluations.evaluator, trainer.budget
        self._parameters, self._actions = self._agent.tuning_parameters, self._agent.spaces.actions
        last = self._reporter.summary.last_evaluation
        if not (self._parameters.schedule.evaluation_episodes and last and last.mean_length):
            raise _NoVerdict("schedule.evaluation_episodes is 0.")
        self._length, self._in_sample = last.mean_length, last.in_sample
        # Where the policy's episodes were cut off, all players' are cut alike.
        self._own_cap = self._baselines_cap = self._evaluator.cap
        if not last.cut_episodes:
            usual = max(self._length, self._parameters.env.episode_steps or 0)
            self._baselines_cap = max(math.ceil(_LONGER * usual), _LEAST_CAP)
            self._own_cap, self._evaluator.step_limit = 10 * self._baselines_cap, None
        self._began = time.monotonic()
        self._seconds = max(_TIME_SHARE * self._reporter.summary.wall_time, _LEAST_SECONDS)
        self._deadline = self._began + 2 * self._seconds
        if self._budget:
            self._seconds = min(self._seconds, self._budget.seconds_left())
            self._deadline = self._began + self._seconds
        self._request.deadline = self._deadline  # after which a step that hangs is interrupted
        self._reporter.restarts.limit = 0  # an episode that failed halfway must not count
        self._size = self._steps = self._episodes = 0
        self._failure = ""

    def play(self) -> Verdict:
        self._size = self._affordable_size()
        count = self._size // 6
        if self._parameters.env.batched:  # whose copies all step in any case
            count = max(count, self._parameters.schedule.evaluation_episodes)
        action = self._best_constant(self._size // 2, count)
        ours = self._play(None, count, "judged")
        baselines = {
            "constant": [] if action is None else self._try(self._always(action), count, "judged"),
            "random": self._try(self._at_random, count, "judged"),
        }
        if not any(baselines.values()):
            raise _NoVerdict(f"the environment failed under random and constant play. {self._failure}")
        shown = None if action is None else plain_action(self._actions, action)
        return verdict_of(ours, baselines, in_sample=self._in_sample, action=shown)

    def _affordable_size(self) -> int:
        env = self._parameters.env
        side_by_side = env.num_envs if env.batched else max(env.num_workers, 1)
        by_steps = _STEP_SHARE * self._agent.step / side_by_side / self._length
        size = int(np.clip(by_steps, _SMALLEST, _LARGEST))
        if not self._budget:
            return size
        if not self._budget.verdict_seconds or self._seconds <= 0:
            raise _NoVerdict(_TOO_DEAR)
        deadline, self._deadline = self._deadline, self._began + self._seconds / 4
        seconds = min(self._time_an_episode(number) for number in range(2))  # the first may compile
        self._deadline = deadline
        size = min(size, int(0.8 * (deadline - time.monotonic()) / seconds))
        if size < _SMALLEST_IN_A_BUDGET:
            raise _NoVerdict(_TOO_DEAR)
        return size

    def _time_an_episode(self, number: int) -> float:
        began = time.monotonic()
        length = self._play(None, 1, f"timed {number}")[0].episode_length
        return (time.monotonic() - began) * max(self._length / length, 1) + 1e-9

    def _best_constant(self, episodes: int, most_each: int) -> np.ndarray | None:
        """None if every candidate made the environment fail."""
        candidates = min(candidates_needed(self._actions), max(episodes // 3, _SMALLEST // 2), episodes)
        each = min(episodes // candidates, most_each)
        if self._parameters.env.batched:
            each = self._parameters.schedule.evaluation_episodes
        means: list[float] = []

        def scores(actions: list[np.ndarray]) -> list[float]:
            for action in actions:
                # Under --seconds, a search that is slower than planned leaves time for the rest.
                is_late = self._budget and time.monotonic() > self._began + 0.55 * self._seconds
                played = [] if is_late and means else self._try(self._always(action), each, "search")
                means.append(_mean(played) if played else -math.inf)
            return means[-len(actions) :]

        best = best_constant(self._actions, scores, candidates)
        return best if max(means) > -math.inf else None

    def _always(self, action: np.ndarray) -> Act:
        return lambda seen, _: repeated(self._actions, action, len(seen.observation), seen.action_mask)

    def _at_random(self, seen: Situation, exploration: Exploration) -> np.ndarray:
        return self._actions.random(exploration.rng, len(seen.observation), seen.action_mask)

    def _try(self, act: Act, count: int, episodes: str) -> list[Episode]:
        """No episodes if the environment fails, as it may under actions that no trained policy takes."""
        try:
            return self._play(act, count, episodes)
        except _NoVerdict:
            raise
        except Exception as error:
            self._failure = _last_line(error)
        close_or_warn(self._evaluator.close)
        if self._agent.env is not None and self._agent.env._is_as_preset:
            close_or_warn(self._agent.close_env)
        return []

    def _play(self, act: Act | None, count: int, episodes: str) -> list[Episode]:
        """With no `act`, the policy plays. `episodes` names their seeds."""
        schedule, seed = self._parameters.schedule, derive_seed(self._parameters.seed, "verdict", episodes)
        self._evaluator.cap = self._baselines_cap if act else self._own_cap
        # The policy that the user gets takes no random actions.
        greedy = Evaluating(self._actions, stream(seed, "actions"), stochastic=False, epsilon=0.0)
        played: list[Episode] = []
        self._evaluator.play(
            count,
            seed,
            act=act or self._as_trained,
            exploration=greedy if schedule.evaluation_epsilon else None,
            before_step=self._before_step,
            on_episode=played.append,
        )
        self._episodes += count
        self._steps += sum(episode.episode_length for episode in played)
        return played

    def _as_trained(self, seen: Situation, exploration: Exploration) -> np.ndarray:
        return self._agent.act(seen, exploration)[0]

    def _before_step(self, steps: int) -> None:
        now, steps = time.monotonic(), self._steps + steps
        self._reporter.refresh(now, steps)
        if self._request.signal_number:
            raise _NoVerdict("it was interrupted.")
        if now > self._deadline:
            raise _NoVerdict(_TOO_DEAR)
        if not self._budget and (spent := (now - self._began) / self._seconds) > 0.2:
            done = max(steps / self._length, self._episodes) / self._size
            if done < min(spent, 0.5):  # at this pace, it would not end in time
                raise _NoVerdict(_TOO_DEAR)


def verdict_of(
    ours: list[Episode],
    baselines: dict[str, list[Episode]],
    *,
    in_sample: bool = False,
    action: Any = None,
) -> Verdict:
    """All have played the same episodes. A baseline under which the environment failed has none."""
    means = {name: _mean(episodes) for name, episodes in baselines.items() if episodes}
    against = max(means, key=means.__getitem__)
    theirs = baselines[against]
    gaps = np.subtract([each.episode_return for each in ours], [each.episode_return for each in theirs])
    interval = episode_difference(ours, theirs, lambda episode: episode.episode_return)
    if interval.low is None or interval.high is None:  # then every single episode must agree
        is_better, is_worse = (gaps > 0).all(), (gaps < 0).all()
    else:
        is_better, is_worse = interval.low > 0, interval.high < 0
    distinct, notes = len({episode.checksum for episode in ours}), []
    if distinct == 1:
        notes.append("One episode was repeated, which gives no interval.")
    if in_sample:
        notes.append("The policy was judged on what it trained on.")
    if any(episode.cut for episode in ours):
        notes.append("The policy's episodes were cut off before their end, which gives no interval.")
    if notes:  # each of these may flatter the policy
        is_better = False
    elif any(episode.cut for episode in theirs):
        notes.append(f"Episodes of {against} play were cut off before their end, which gives no interval.")
    notes += [f"The environment failed under {name} play." for name in baselines if name not in means]
    return Verdict(
        against,
        float(gaps.mean()),
        interval.low,
        interval.high,
        "better" if is_better else "worse" if is_worse else "undecided",
        len(ours),
        distinct,
        {POLICY: _mean(ours), **means},
        action if "constant" in means else None,
        " ".join(notes) or None,
    )


def _mean(episodes: list[Episode]) -> float:
    return statistics.fmean(episode.episode_return for episode in episodes)


def _last_line(error: Exception) -> str:
    """Of a traceback, that is the error itself."""
    return (str(error).splitlines() or [type(error).__name__])[-1]
