"""The verdict at the end of a run: does its policy beat random play and the best constant action?"""

import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import last_line
from coachlite.evaluation.evaluator import Evaluator
from coachlite.evaluation.loop import Observer, Round
from coachlite.evaluation.repeats import with_in_sample
from coachlite.evaluation.scores import clusters_of, episode_difference
from coachlite.policy.baselines import (
    ConstantPolicy,
    RandomPolicy,
    best_constant,
    candidates_needed,
    plain_action,
    typical_action,
    zero_action,
)
from coachlite.policy.policy import Policy
from coachlite.runs.checkpoints import ONLY_TEAM
from coachlite.runs.results import POLICY, Episode, Summary, Verdict, verdict_line
from coachlite.system.seeds import derive_seed
from coachlite.system.signals import StopRequest

log = logging.getLogger(__name__)

# From this length on, an episode's return averages out so much noise that two episodes are enough for a
# verdict.
LONG_EPISODE = 1000
# The verdict compares four players: the policy, random actions, the best constant action found, and the
# policy's typical action held constant.
_PLAYERS = 4
_USUAL_CANDIDATES, _FEWEST_CANDIDATES = 24, 12
_SHORTEST_STRETCH = 100  # the search plays each constant action for at least this many steps
_CHEAP_STEP_SECONDS = 5e-4
_TIMED_STEPS, _ACTIONS_KEPT = 100, 100_000
# A baseline may never finish an episode. If the environment has no time limit, a baseline's episodes are cut
# off at `_LONGER` times the policy's mean episode length, or at `_LEAST_CAP` steps if that is more.
_LONGER, _LEAST_CAP = 5, 1000

_HOW_TO_PLAY = "To play them, use `coachlite evaluate RUN --baseline random --baseline constant`."
_TOO_SLOW = f"its episodes would take more than a small share of this run's time. {_HOW_TO_PLAY}"
_ON_HARDWARE = f"env.resume is restart, as for hardware, where extreme actions may do harm. {_HOW_TO_PLAY}"


class VerdictSize(NamedTuple):
    judged: int  # the number of episodes that the policy and each baseline play
    candidates: int  # the number of constant actions that the search tries
    tries: int  # the number of episodes for each candidate
    # If whole episodes would take too long, the search cuts each episode off after this many steps.
    stretch: int | None = None


def usual_episodes(steps_trained: float, length: float) -> int:
    """Returns the number of episodes for the whole verdict, given the mean episode `length`.

    The number depends on step counts and not on the clock, so that the same seed gives the same verdict.
    """
    steps = max(0.03 * steps_trained, min(0.15 * steps_trained, 15_000))
    return int(np.clip(steps / length, 56, 1000))


def fewest_episodes(length: float) -> int:
    searched = 2 if length >= LONG_EPISODE else _FEWEST_CANDIDATES
    return _PLAYERS * _fewest_judged(length) + searched


def _fewest_judged(length: float) -> int:
    return 2 if length >= LONG_EPISODE else 4


def _usual_seconds(run_seconds: float) -> float:
    return max(0.2 * run_seconds, 4.0)


def size_of(episodes: int, length: float, candidates_needed: int) -> VerdictSize:
    """Divides `episodes` between the final comparison and the search for the best constant action.

    `episodes` must be at least `fewest_episodes(length)`.
    """
    judged = int(np.clip(episodes // 7, _fewest_judged(length), 100))
    searched = episodes - _PLAYERS * judged
    candidates = min(candidates_needed, max(searched // 2, _USUAL_CANDIDATES))
    if searched < min(candidates, _FEWEST_CANDIDATES):
        # Reserve `judged` episodes for the zero action, which `_constant_play` then plays in full.
        steps = max(searched - judged, 0.5) * length
        return VerdictSize(judged, candidates, 1, max(int(steps / candidates), _SHORTEST_STRETCH))
    candidates = min(candidates, searched)
    return VerdictSize(judged, candidates, min(searched // candidates, judged))


class _NoVerdict(Exception):
    """No verdict can be given. The message says why."""


class _TakenActions(Observer):
    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []

    def before_step(self, current: Round, actions: np.ndarray) -> np.ndarray:
        if len(self.rows) < _ACTIONS_KEPT:
            self.rows.append(actions)
        return actions


class Contest:
    """Plays the policy and the baselines to reach the verdict.

    The episodes use the evaluation's environments, with new seeds.
    """

    def __init__(
        self,
        parameters: TuningParameters,
        evaluator: Evaluator,
        summary: Summary,
        request: StopRequest,
        seconds_left: float,
        show_progress: Callable[[float, int], None],
    ) -> None:
        """`seconds_left` is what remains of the run's time budget.

        `show_progress` is called with the current time and the number of steps played so far.
        """
        self._parameters, self._spaces, self._evaluator = parameters, parameters.spaces, evaluator
        self._summary, self._request, self._show_progress = summary, request, show_progress
        self._began, self._seconds_left = time.monotonic(), seconds_left
        self._steps, self._failure, self._taken = 0, "", _TakenActions()

    def add_verdict(self) -> None:
        """Adds the verdict to the summary. An error does not fail the run, which is already saved."""
        summary = self._summary
        try:
            self._prepare()
            summary.verdict = self._decide()
        except _NoVerdict as reason:
            summary.why_no_verdict = str(reason)
        except KeyboardInterrupt as interrupt:  # the watchdog also raises this if the simulator hangs
            summary.why_no_verdict = f"it was interrupted. {interrupt}".rstrip()
        except Exception as error:
            summary.why_no_verdict = f"playing the policy failed. {last_line(error)}"
        summary.wall_time = round(summary.wall_time + time.monotonic() - self._began, 3)
        log.info("%s", verdict_line(summary.verdict, summary.why_no_verdict))

    def _prepare(self) -> None:
        env, last = self._parameters.env, self._summary.last_evaluation
        if not (self._parameters.schedule.evaluation_episodes and last and last.mean_length):
            raise _NoVerdict("schedule.evaluation_episodes is 0.")
        if env.resume == "restart":
            raise _NoVerdict(_ON_HARDWARE)
        if self._seconds_left <= 0:
            raise _NoVerdict(_TOO_SLOW)
        self._length, self._in_sample = last.mean_length, last.in_sample
        # If the policy's episodes were cut off, the baselines' episodes are cut at the same step.
        self._own_cap = self._baselines_cap = self._evaluator.cap
        self._step_limit = self._evaluator.step_limit
        if not last.cut_episodes:
            usual = max(self._length, env.episode_steps or 0)
            self._baselines_cap = max(math.ceil(_LONGER * usual), _LEAST_CAP)
            self._own_cap, self._step_limit = 10 * self._baselines_cap, None
        # Do not restart a failed environment, since an episode that failed halfway must not count.
        self._evaluator.restarts.limit = 0
        self._allow(_usual_seconds(self._summary.wall_time))

    def _allow(self, seconds: float) -> None:
        """Sets the time that the verdict should take to `seconds`.

        The verdict is abandoned after twice that time, or when the run's time budget ends.
        """
        self._seconds = min(seconds, self._seconds_left)
        self._deadline = self._began + min(2 * seconds, self._seconds_left)
        self._request.deadline = self._deadline  # a step that hangs past the deadline is interrupted

    def _decide(self) -> Verdict:
        size = self._affordable_size()
        # All copies of a batched environment step together, so playing more episodes takes no extra time.
        if self._parameters.env.batched:
            usual = self._parameters.schedule.evaluation_episodes
            size = size._replace(judged=max(size.judged, usual), tries=usual)
        ours = self._play(None, size.judged, "judged")
        action, constant = self._constant_play(size, _mean(ours))
        baselines = {
            "constant": constant,
            "random": self._try(RandomPolicy(self._spaces), size.judged, "judged"),
        }
        if not any(baselines.values()):
            raise _NoVerdict(f"the environment failed under random and constant play. {self._failure}")
        shown = plain_action(self._spaces.actions, action)
        return verdict_of(ours, baselines, in_sample=self._in_sample, action=shown, stretch=size.stretch)

    def _affordable_size(self) -> VerdictSize:
        """Returns how many episodes to play: `usual_episodes`, or fewer if those would take too long."""
        env = self._parameters.env
        side_by_side = env.num_envs if env.batched else max(env.num_workers, 1)
        usual = usual_episodes(self._evaluator.run.step / side_by_side, self._length)
        fewest = fewest_episodes(self._length)
        reset_seconds, step_seconds = self._timed()
        episode_seconds = reset_seconds + self._length * step_seconds + 1e-9
        episodes = min(usual, int(0.8 * (self._began + self._seconds - time.monotonic()) / episode_seconds))
        if episodes < fewest:
            if step_seconds < _CHEAP_STEP_SECONDS:
                # The episodes are slow because they are long, not because the simulator is. Allow more time.
                self._allow(max(_usual_seconds(self._summary.wall_time), 40.0))
            # `episode_seconds` was measured with the policy. The baselines are faster, hence the 0.8.
            if time.monotonic() + 0.8 * fewest * episode_seconds > self._began + self._seconds:
                raise _NoVerdict(_TOO_SLOW)
        return size_of(max(episodes, fewest), self._length, candidates_needed(self._spaces.actions))

    def _timed(self) -> tuple[float, float]:
        """Measures the seconds that a reset and a step take, after a one-step episode as a warm-up."""
        times: list[float] = []

        def note_time(steps: int) -> None:
            self._before_step(steps)
            times.append(time.monotonic())
            if times[-1] > self._began + self._seconds / 2:
                raise _NoVerdict(_TOO_SLOW)

        for steps in (1, _TIMED_STEPS):
            times[:] = [time.monotonic()]
            self._play(None, 1, "timed", steps, note_time)
        reset, *steps_seconds = np.diff([*times, time.monotonic()]).tolist()
        return reset, statistics.median(steps_seconds)

    def _constant_play(self, size: VerdictSize, policy_return: float) -> tuple[np.ndarray, list[Episode]]:
        """Plays up to three constant actions on the same seeds as the policy.

        Returns the best of those actions, and its episodes.
        """
        typical = typical_action(self._spaces.actions, np.concatenate(self._taken.rows))
        finalists: list[tuple[np.ndarray, list[Episode]]] = []

        def play(action: np.ndarray) -> None:
            if not any(np.array_equal(action, other) for other, _ in finalists):
                episodes = self._try(ConstantPolicy(self._spaces, action), size.judged, "judged")
                finalists.append((action, episodes))

        play(self._search(size, typical))
        if size.stretch:
            # The search saw only the start of each episode. The zero action may do better over whole ones.
            play(zero_action(self._spaces.actions))
        # The policy may have learned nothing but a constant action that the search missed. Try its typical
        # action too, so that such a policy does not win.
        if all(_mean(episodes) < policy_return for _, episodes in finalists):
            play(typical)
        return max(finalists, key=lambda finalist: _mean(finalist[1]))

    def _search(self, size: VerdictSize, guess: np.ndarray) -> np.ndarray:
        means: list[float] = []

        def scores(actions: list[np.ndarray]) -> list[float]:
            for action in actions:
                # If the search is running late, skip the remaining candidates to leave time for the
                # comparison.
                if means and time.monotonic() > self._began + 0.55 * (self._deadline - self._began):
                    means.append(-math.inf)
                else:
                    constant = ConstantPolicy(self._spaces, action)
                    means.append(_mean(self._try(constant, size.tries, "search", size.stretch)))
            return means[-len(actions) :]

        return best_constant(self._spaces.actions, scores, size.candidates, guess=guess)

    def _try(self, baseline: Policy, count: int, purpose: str, stretch: int | None = None) -> list[Episode]:
        """Plays a baseline. Returns no episodes if the environment fails, as it may under unusual actions."""
        try:
            return self._play(baseline, count, purpose, stretch)
        except _NoVerdict:
            raise
        except Exception as error:
            self._failure = last_line(error)
        close_or_warn(self._evaluator.close)
        if (run := self._evaluator.run).env is not None and run.env._is_as_preset:
            close_or_warn(run.close_env)
        return []

    def _play(
        self,
        baseline: Policy | None,
        count: int,
        purpose: str,
        stretch: int | None = None,
        before_step: Callable[[int], None] | None = None,
    ) -> list[Episode]:
        """Plays `baseline`, or the run's policy if that is None.

        Calls with the same `purpose` use the same seeds. If `stretch` is given, every episode is cut off
        after that many steps.
        """
        evaluator, seed = self._evaluator, derive_seed(self._parameters.seed, "verdict", purpose)
        step_limit = min(filter(None, (stretch, self._step_limit)), default=None)
        played: list[Episode] = []
        tally = evaluator.play(
            count,
            seed,
            played.append,
            policies=baseline and {ONLY_TEAM: baseline},
            # Turn off epsilon-greedy actions, so that the policy acts as it would after `load_policy`.
            exploration=evaluator.exploration(seed, epsilon=0.0),
            observers=[self._taken] if purpose == "judged" and not baseline else [],
            limits=evaluator.limits(self._baselines_cap if baseline else self._own_cap, step_limit),
            before_step=before_step or self._before_step,
        )
        # Check again whether these are the training episodes. The verdict may play more episodes than the
        # last evaluation did, and so find repeats that the evaluation missed.
        if purpose == "judged":
            self._in_sample |= with_in_sample(tally.result(evaluator.run.step), self._parameters).in_sample
        self._steps += tally.steps
        return played

    def _before_step(self, steps: int) -> None:
        now, steps = time.monotonic(), self._steps + steps
        self._show_progress(now, steps)
        if self._request.signal_number:
            raise _NoVerdict("it was interrupted.")
        if now > self._deadline:
            raise _NoVerdict(_TOO_SLOW)


def verdict_of(
    ours: list[Episode],
    baselines: dict[str, list[Episode]],
    *,
    in_sample: bool = False,
    action: Any = None,
    stretch: int | None = None,
) -> Verdict:
    """Compares the policy's episodes with the best baseline's episodes on the same seeds.

    A baseline's list is empty if the environment failed while it played. If the best constant action was
    chosen on shortened episodes, `stretch` is their length in steps.
    """
    means = {name: _mean(episodes) for name, episodes in baselines.items() if episodes}
    against = max(means, key=means.__getitem__)
    theirs = baselines[against]
    gaps = np.subtract([each.episode_return for each in ours], [each.episode_return for each in theirs])
    interval = episode_difference(ours, theirs, lambda episode: episode.episode_return)
    if interval.low is None or interval.high is None:
        # Without a confidence interval, the policy must win every episode or lose every episode.
        is_better, is_worse = (gaps > 0).all(), (gaps < 0).all()
    else:
        is_better, is_worse = interval.low > 0, interval.high < 0
    distinct, notes = len({episode.checksum for episode in ours}), []
    is_cut = any(episode.cut for episode in ours)
    if is_cut:
        notes.append("The policy's episodes were cut off before their end, which gives no interval.")
    elif any(episode.cut for episode in theirs):
        notes.append(f"Episodes of {against} play were cut off before their end, which gives no interval.")
    elif interval.low is None:
        notes.append(f"One {'episode' if distinct == 1 else 'series'} was repeated, which gives no interval.")
    if in_sample:
        notes.append("The policy was judged on what it trained on.")
    # If every episode replays the same recorded data, a win may be luck, so it does not count. If a
    # deterministic simulator repeats one episode, a win does count, since that episode is the whole task.
    is_one_series = any(
        played and played[0].series is not None and len(set(clusters_of(played))) == 1
        for played in (ours, baselines.get("constant"))
    )
    is_better = is_better and not (is_cut or in_sample or is_one_series)
    if stretch and "constant" in means:
        notes.append(f"The constant was chosen on an episode's first {stretch:,} steps.")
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
    """Returns the mean return, or minus infinity if there are no episodes because the environment failed."""
    return statistics.fmean(episode.episode_return for episode in episodes) if episodes else -math.inf
