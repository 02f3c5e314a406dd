"""Ending a run so that the whole command, closing evaluation included, takes `schedule.budget_seconds`."""

import logging
import math
import statistics
import time
from collections import deque

from coachlite.config.sections import ScheduleSettings, TuningParameters
from coachlite.runs.results import Episodes

log = logging.getLogger(__name__)

LEAVING_SECONDS = 1.3  # for the last save, for the diagnosis, and for the process to end
LONGEST_EPISODE = 1_000_000  # steps
_ENDLESS_SHARE = 0.05  # of the time, for an evaluation whose episodes may never end
_LEAST_STEP_LIMIT = 10_000  # where episodes are known to end
_ACTING_SECONDS = 5e-5  # for a forward pass, which an evaluation does not share among copies
_FEWEST_VERDICT_EPISODES = 24
_SAVING_SHARE, _MOST_UNSAVED_SECONDS = 0.2, 600.0
_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.1, 1.0  # by which a command may be late without a warning
_FORECAST_EVERY_SECONDS = 1.0

_warned_commands: set[float] = set()  # by their start, since both `Auto` and the trainer make forecasts


def seconds_for_verdict(budget_seconds: float) -> float:
    """5% of the time. A short run gives up to 10%, so that it can afford the smallest verdict."""
    return max(0.05 * budget_seconds, min(1.2, 0.1 * budget_seconds))


def warn_if_over_budget(parameters: TuningParameters, budget_seconds: float, costs: dict[str, float]) -> bool:
    """`costs` are the seconds that the command cannot do without, by what they are for."""
    total = sum(costs.values())
    if total <= budget_seconds + max(_TOLERATED_SHARE * budget_seconds, _TOLERATED_SECONDS):
        return False
    if parameters.started_at not in _warned_commands:
        log.warning(
            "The budget of %g s cannot be met. The run will take about %.0f s, and train as little as it "
            "can: %s. Raise --seconds.",
            budget_seconds,
            total,
            ", ".join(f"{seconds:.0f} s {use}" for use, seconds in costs.items() if seconds >= 1),
        )
    if parameters.started_at:
        _warned_commands.add(parameters.started_at)
    return True


class Budget:
    """`started_at` is by `time.monotonic`, less the seconds that a resumed run has already taken."""

    def __init__(self, parameters: TuningParameters, started_at: float, period: int) -> None:
        self.parameters, self.schedule, self.period = parameters, parameters.schedule, period
        self._seconds = self.schedule.budget_seconds or 0.0
        self.deadline = started_at + self._seconds
        env = parameters.env
        self._long_episode = (env and env.episode_steps) or 0
        time_limit = (env and env.max_episode_steps) or 0
        self._time_limit = time_limit if time_limit <= LONGEST_EPISODE else 0
        self._lengths: deque[int] = deque(maxlen=20)  # of the latest episodes, in training or evaluation
        self._longest = 0  # of all episodes
        self._limit = 0  # the steps at which the latest evaluation was to be cut
        self._step_times: deque[float] = deque(maxlen=50)  # of all copies together, where none was reset
        self._reset_times: deque[float] = deque(maxlen=5)  # for each copy that was reset, with the step
        self._resetting = env.num_envs if env else 0  # copies that the next step resets first
        self._evaluation_step_seconds: float | None = None  # with its share of the resets
        self._steps_in_period = 0
        self._period_began = self._saved_at = self._stepped_at = self._next_forecast = time.monotonic()
        self._forecast()

    def note_step(self, episodes: Episodes | None) -> None:
        """After each step of all copies, with the episodes that it ended."""
        now = time.monotonic()
        seconds, self._stepped_at = now - self._stepped_at, now
        if self._resetting:
            self._reset_times.append(seconds / self._resetting)
        else:
            self._step_times.append(seconds)
        self._steps_in_period += self.parameters.env.num_envs
        self._resetting = len(episodes) if episodes else 0
        if episodes:
            self._lengths.extend(lengths := episodes.lengths.tolist())
            self._longest = max(self._longest, *lengths)
        if now >= self._next_forecast and len(self._step_times) > 2:  # the first steps may compile
            self._forecast()

    def note_evaluation(self, seconds: float, lengths: list[int]) -> None:
        self._evaluation_step_seconds = seconds / sum(lengths)
        if not self._limit or max(lengths) < self._limit:  # those that were cut tell no length
            self._lengths.extend(lengths)
            self._longest = max(self._longest, *lengths)
        self._period_began += seconds
        self._stepped_at = time.monotonic()

    def note_saved(self) -> None:
        self._saved_at = self._stepped_at = time.monotonic()

    def is_save_overdue(self) -> bool:
        """Steps may be far slower than was planned, so that `checkpoint_every` would never be reached."""
        longest = min(_SAVING_SHARE * self._seconds, _MOST_UNSAVED_SECONDS)
        return bool(self.schedule.checkpoint_every) and time.monotonic() - self._saved_at > longest

    def is_spent(self) -> bool:
        """Asked after each collection period: whether another would leave too little time to close."""
        now = self._stepped_at = time.monotonic()
        period_seconds, self._period_began, self._steps_in_period = now - self._period_began, now, 0
        if self._reset_times and not (self._step_times or self._lengths):
            return False  # only a second step tells what a step costs apart from the reset
        if period_seconds / 2 + self._evaluation_seconds() + self.verdict_seconds < self.seconds_left():
            return False
        self._forecast(is_closing=True)
        return True

    def seconds_left(self) -> float:
        """For training, evaluating and the verdict. It is negative once the run is late."""
        return self.deadline - LEAVING_SECONDS - time.monotonic()

    @property
    def verdict_seconds(self) -> float:
        """The time that is set aside for the verdict, which is 0 where none can be had."""
        schedule, seconds = self.schedule, seconds_for_verdict(self._seconds)
        is_online = self._reset_times and not self.parameters.teams
        if not (schedule.verdict and schedule.evaluation_episodes and is_online and self._length()):
            return 0.0
        return seconds if self._seconds_for(_FEWEST_VERDICT_EPISODES) <= seconds else 0.0

    def closing_step_limit(self) -> int | None:
        return self.step_limit(self.seconds_left() - self.verdict_seconds)

    def step_limit(self, spare_seconds: float = 0.0) -> int | None:
        """Where to cut an evaluation's episodes, so that endless ones do not overrun the time.

        An episode of a length that is known is played to its end. None leaves it to the schedule.
        """
        step_seconds = self._step_seconds()
        if (
            self.schedule.evaluation_step_limit != ScheduleSettings().evaluation_step_limit
            or not step_seconds
        ):
            return None
        seconds = max(spare_seconds, _ENDLESS_SHARE * self._seconds)
        affordable = math.ceil(seconds / step_seconds / self.schedule.evaluation_episodes)
        longest = max(self._longest, self._long_episode, self._time_limit)
        self._limit = max(affordable, 2 * longest, _LEAST_STEP_LIMIT) if longest else affordable
        return self._limit

    def _length(self) -> float:
        """The steps that an evaluation's episode is expected to take, or 0 if none is known to end."""
        return max(statistics.fmean(self._lengths or [0]), self._long_episode) or self._time_limit

    def _step_seconds(self) -> float:
        """For one step of one evaluation episode. Until an evaluation is timed, training tells."""
        if self._evaluation_step_seconds is not None:
            return self._evaluation_step_seconds
        if not self._step_times:
            return 0.0
        env, all_copies = self.parameters.env, statistics.median(self._step_times)
        if env.batched:  # its episodes play side by side
            return all_copies / (self.schedule.evaluation_episodes or 1)
        return min(all_copies * (env.num_workers or 1) / env.num_envs + _ACTING_SECONDS, all_copies)

    def _reset_seconds(self) -> float:
        step = statistics.median(self._step_times or [0])
        return max(min(self._reset_times, default=0) - step, 0)

    def _seconds_for(self, episodes: int) -> float:
        resetting = self._reset_seconds() if self._evaluation_step_seconds is None else 0
        length = min(self._length(), self.schedule.evaluation_step_limit or math.inf)
        return episodes * (length * self._step_seconds() + resetting)

    def _evaluation_seconds(self) -> float:
        episodes, limit = self.schedule.evaluation_episodes, self.schedule.evaluation_step_limit
        if self._length():
            return self._seconds_for(episodes)
        endless = episodes * (limit or LONGEST_EPISODE) * self._step_seconds()
        return self._seconds_for(episodes) + (
            endless if limit else min(endless, _ENDLESS_SHARE * self._seconds)
        )

    def _forecast(self, *, is_closing: bool = False) -> None:
        """A run ends only at the end of a period, so the rest of this one counts too."""
        if self._next_forecast == math.inf:
            return
        rounds = 0.0
        if self._step_times and not is_closing:
            rounds = max(self.period - self._steps_in_period, 0) / self.parameters.env.num_envs
        costs = {
            "so far": self._seconds - self.seconds_left() - LEAVING_SECONDS,
            "for the steps up to the next update": rounds * statistics.median(self._step_times or [0]),
            "for the closing evaluation": self._evaluation_seconds(),
            "to save": LEAVING_SECONDS,
        }
        has_warned = warn_if_over_budget(self.parameters, self._seconds, costs)
        self._next_forecast = math.inf if has_warned else time.monotonic() + _FORECAST_EVERY_SECONDS


def budget_of(parameters: TuningParameters, started_at: float, period: int) -> Budget | None:
    schedule = parameters.schedule
    if schedule.budget_seconds is None or schedule.stop_at_step:
        return None
    return Budget(parameters, started_at, period)
