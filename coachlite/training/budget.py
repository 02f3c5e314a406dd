"""Deciding when to stop training, so that the command ends within `schedule.budget_seconds`."""

import logging
import math
import statistics
import time
from collections import deque
from typing import Any

from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, ScheduleSettings
from coachlite.environments.levels import declared_time_limit
from coachlite.evaluation.verdict import LONG_EPISODE, fewest_episodes
from coachlite.runs.results import Episode, Episodes

log = logging.getLogger(__name__)

LEAVING_SECONDS = 1.3  # reserved for the last save, the diagnosis and the process's exit
# The share of the time budget that an evaluation gets if its episodes may never end.
_ENDLESS_SHARE = 0.05
# The largest share of the time budget that an evaluation of several episodes may use.
_MOST_EVALUATION_SHARE = 0.3
_ACTING_SECONDS = 5e-5  # the estimated time of one forward pass of the policy
_SAVING_SHARE, _MOST_UNSAVED_SECONDS = 0.2, 600.0
_FORECAST_EVERY_SECONDS = 1.0

# The commands that have already warned about their budget, identified by their start times.
_warned_commands: set[float] = set()


def seconds_for_verdict(budget_seconds: float) -> float:
    """Returns the seconds to reserve for the verdict, the final comparison of the policy with baselines.

    That is 5% of the budget. A short budget gives up to 10%, since 5% would be too little for any verdict.
    """
    return max(0.05 * budget_seconds, min(1.2, 0.1 * budget_seconds))


def _tolerance(budget_seconds: float) -> float:
    """Returns the seconds by which a command may overrun its budget without a warning."""
    return max(0.1 * budget_seconds, 1.0)


def warn_if_over_budget(started_at: float | None, budget_seconds: float, costs: dict[str, float]) -> bool:
    """Returns whether the unavoidable tasks will overrun the budget, and warns if they will.

    `costs` maps each task to its seconds. Both `Auto` and the trainer call this function, but the warning
    appears only once per command.
    """
    total = sum(costs.values())
    if total <= budget_seconds + _tolerance(budget_seconds):
        return False
    if started_at not in _warned_commands:
        log.warning(
            "The budget of %g s cannot be met. The run needs about %.0f s: %s. Raise --seconds.",
            budget_seconds,
            total,
            ", ".join(f"{seconds:.0f} s {use}" for use, seconds in costs.items() if seconds >= 1),
        )
    if started_at:
        _warned_commands.add(started_at)
    return True


class Budget:
    """Times the run's steps and evaluations, and decides what still fits before the deadline.

    `started_at` is the `time.monotonic` value at which the run started. For a resumed run, it is set earlier
    by the time that the run has already used.
    """

    def __init__(
        self,
        schedule: ScheduleSettings,
        env: Any,
        period: int,
        started_at: float,
        command_started_at: float | None,
        *,
        has_verdict: bool,
    ) -> None:
        self.schedule, self.env, self.period = schedule, env, period
        self._command_started_at, self._has_verdict = command_started_at, has_verdict
        self._seconds = schedule.budget_seconds or 0.0
        self.deadline = started_at + self._seconds
        self._long_episode = (env and env.episode_steps) or 0
        self._time_limit = (env and declared_time_limit(env)) or 0
        self._lengths: deque[int] = deque(maxlen=20)  # recent episode lengths, from training or evaluation
        # The length of the longest episode so far, in steps.
        self._longest = 0
        # The durations, in seconds, of recent steps in which no environment was reset.
        self._step_times: deque[float] = deque(maxlen=50)
        # For recent steps that reset environments: the step's seconds divided by the number of resets.
        self._reset_times: deque[float] = deque(maxlen=5)
        # The number of environments that the next step must reset.
        self._resetting = env.num_envs if env else 0
        # The mean seconds per step of the last evaluation, including the time for resets.
        self._evaluation_step_seconds: float | None = None
        self._steps_in_period = 0
        self._period_began = self._saved_at = self._stepped_at = self._next_forecast = time.monotonic()
        self._forecast()

    def note_step(self, episodes: Episodes | None) -> None:
        """Records how long one step of all environments took, and the lengths of any episodes that ended."""
        now = time.monotonic()
        seconds, self._stepped_at = now - self._stepped_at, now
        if self._resetting:
            self._reset_times.append(seconds / self._resetting)
        else:
            self._step_times.append(seconds)
        self._steps_in_period += self.env.num_envs
        self._resetting = len(episodes) if episodes else 0
        if episodes:
            self._note_lengths(episodes.lengths.tolist())
        # Wait for a few steps before forecasting, since the first ones include the time for compiling.
        if now >= self._next_forecast and len(self._step_times) > 2:
            self._forecast()

    def note_evaluation(self, seconds: float, episodes: list[Episode]) -> None:
        self._evaluation_step_seconds = seconds / sum(episode.episode_length for episode in episodes)
        self._note_lengths([episode.episode_length for episode in episodes if not episode.cut])
        self._period_began += seconds
        self._stepped_at = time.monotonic()

    def _note_lengths(self, lengths: list[int]) -> None:
        self._lengths.extend(lengths)
        self._longest = max([self._longest, *lengths])

    def note_skipped(self) -> None:
        """Restarts the timers, so that estimates leave out the one-off time to skip ahead in an episode."""
        self._period_began = self._stepped_at = time.monotonic()
        self._resetting = 0

    def note_saved(self) -> None:
        self._saved_at = self._stepped_at = time.monotonic()

    def is_save_overdue(self) -> bool:
        """Whether to save a checkpoint now, since a slow run might never reach `checkpoint_every` steps."""
        longest = min(_SAVING_SHARE * self._seconds, _MOST_UNSAVED_SECONDS)
        return bool(self.schedule.checkpoint_every) and time.monotonic() - self._saved_at > longest

    def is_spent(self) -> bool:
        """Whether training must stop now to leave time for the final evaluation and the verdict.

        Call this after each round of collecting steps and learning from them, since it also times that round.
        """
        now = self._stepped_at = time.monotonic()
        period_seconds, self._period_began, self._steps_in_period = now - self._period_began, now, 0
        if self._reset_times and not (self._step_times or self._lengths):
            # Every step timed so far included a reset, so an ordinary step's time is still unknown.
            return False
        if period_seconds / 2 + self._evaluation_seconds() + self.verdict_seconds < self.seconds_left():
            return False
        self._forecast(is_closing=True)
        return True

    def seconds_left(self) -> float:
        """Returns the seconds that remain for training, evaluation and the verdict. Negative means late."""
        return self.deadline - LEAVING_SECONDS - time.monotonic()

    @property
    def verdict_seconds(self) -> float:
        """The seconds reserved for the final comparison with baselines, or 0 if there will be none."""
        schedule, seconds = self.schedule, seconds_for_verdict(self._seconds)
        is_online = self._reset_times or self._step_times
        is_wanted = self._has_verdict and is_online and self.env.resume != "restart"
        if not (is_wanted and schedule.evaluation_episodes and self._length()):
            return 0.0
        needed = self._seconds_for(fewest_episodes(self._length()))
        if self._length() < LONG_EPISODE:
            return seconds if needed <= seconds else 0.0
        # With long episodes, the verdict may also use the time that is meant for evaluation. `needed` may
        # exceed that time by 25%, because it is an overestimate: the baselines run no network.
        most = _MOST_EVALUATION_SHARE * self._seconds
        return max(seconds, min(needed, most)) if needed <= 1.25 * most else 0.0

    def has_time_to_evaluate(self) -> bool:
        """Whether there is time both to evaluate now and to evaluate again at the end of the run."""
        return 2 * self._evaluation_seconds() + self.verdict_seconds < self.seconds_left()

    def evaluation_episodes(self) -> int:
        """Returns `schedule.evaluation_episodes`, or fewer if there is not enough time for them all."""
        episodes = self.schedule.evaluation_episodes
        if not self._step_seconds() or (self.env.batched and self._length()):
            return episodes
        if not (self._length() or self.schedule.evaluation_step_limit):
            return min(episodes, 1)
        seconds = max(self.seconds_left(), 0) + _tolerance(self._seconds)
        lent = max(self.verdict_seconds - seconds_for_verdict(self._seconds), 0)
        fitting = (min(seconds, _MOST_EVALUATION_SHARE * self._seconds) - lent) / self._seconds_for(1)
        return min(max(int(fitting), 1), episodes)

    def step_limit(self, *, is_closing: bool) -> int | None:
        """Returns the step at which to cut off evaluation episodes, or None to use the schedule's limit.

        The limit stops endless episodes from overrunning the budget. It exceeds any known episode length.
        """
        if self.schedule.evaluation_step_limit or not self._step_seconds():
            return None
        spare = self.seconds_left() - self.verdict_seconds if is_closing else 0
        seconds = max(spare, _ENDLESS_SHARE * self._seconds)
        affordable = math.ceil(seconds / self._step_seconds() / self.evaluation_episodes())
        longest = max(self._longest, self._long_episode, self._time_limit)
        return max(affordable, 2 * longest, SHORT_CAP) if longest else affordable

    def _length(self) -> float:
        """Returns an evaluation episode's expected length in steps, or 0 if episodes may never end."""
        return max(statistics.fmean(self._lengths or [0]), self._long_episode) or self._time_limit

    def _step_seconds(self) -> float:
        """Returns the seconds per evaluation step, estimated from training until an evaluation has run."""
        if self._evaluation_step_seconds is not None:
            return self._evaluation_step_seconds
        if not self._step_times:
            return 0.0
        env, all_copies = self.env, statistics.median(self._step_times)
        if env.batched:  # a batched environment plays all the evaluation's episodes at once
            return all_copies / (self.schedule.evaluation_episodes or 1)
        return min(all_copies * (env.num_workers or 1) / env.num_envs + _ACTING_SECONDS, all_copies)

    def _reset_seconds(self) -> float:
        step = statistics.median(self._step_times or [0])
        return max(min(self._reset_times, default=0) - step, 0)

    def _seconds_for(self, episodes: int) -> float:
        resetting = self._reset_seconds() if self._evaluation_step_seconds is None else 0
        limit = self.schedule.evaluation_step_limit
        length = min(self._length() or limit or 0, limit or math.inf)
        return episodes * (length * self._step_seconds() + resetting)

    def _evaluation_seconds(self) -> float:
        seconds = self._seconds_for(episodes := self.evaluation_episodes())
        if self._length() or self.schedule.evaluation_step_limit:
            return seconds
        return seconds + min(
            episodes * LONGEST_EPISODE * self._step_seconds(), _ENDLESS_SHARE * self._seconds
        )

    def _forecast(self, *, is_closing: bool = False) -> None:
        """Warns if reaching the next update, evaluating one episode and saving would overrun the budget."""
        if self._next_forecast == math.inf:
            return
        rounds = 0.0
        if self._step_times and not is_closing:
            rounds = max(self.period - self._steps_in_period, 0) / self.env.num_envs
        # The environment's time limit is not used as an estimate here, since episodes may end much sooner.
        is_sure = self._lengths or self._long_episode or is_closing
        episodes = min(self.schedule.evaluation_episodes, 1) if is_sure else 0
        costs = {
            "so far": self._seconds - self.seconds_left() - LEAVING_SECONDS,
            "for the steps up to the next update": rounds * statistics.median(self._step_times or [0]),
            "to evaluate one episode": self._seconds_for(episodes),
            "to save": LEAVING_SECONDS,
        }
        has_warned = warn_if_over_budget(self._command_started_at, self._seconds, costs)
        self._next_forecast = math.inf if has_warned else time.monotonic() + _FORECAST_EVERY_SECONDS
