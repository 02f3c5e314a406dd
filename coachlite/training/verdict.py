"""Playing a finished run's policy against random and constant play."""

import logging
import math
import statistics
import time
from typing import Any

import numpy as np

from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import last_line
from coachlite.policy.constant import (
    best_constant,
    candidates_needed,
    plain_action,
    repeated,
    typical_action,
    zero_action,
)
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.runs.results import POLICY, Episode
from coachlite.runs.verdict import Verdict, verdict_line
from coachlite.system.seeds import derive_seed, stream
from coachlite.training import verdict_size
from coachlite.training.evaluator import Act
from coachlite.training.in_sample import with_in_sample
from coachlite.training.judging.differences import clusters_of, episode_difference
from coachlite.training.trainer import Trainer
from coachlite.training.verdict_size import VerdictSize

log = logging.getLogger(__name__)

_TIMED_STEPS, _ACTIONS_KEPT = 100, 100_000
# A baseline may never reach the goal, so with no time limit it is cut at this multiple of the policy's steps.
_LONGER, _LEAST_CAP = 5, 1000

_BY_HAND = "To play them, use `coachlite evaluate RUN --baseline random --baseline constant`."
_TOO_DEAR = f"its episodes would take more than a small share of this run's time. {_BY_HAND}"
_ON_HARDWARE = f"env.resume is restart, as for hardware, where extreme actions may do harm. {_BY_HAND}"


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
        summary.why_no_verdict = f"playing the policy failed. {last_line(error)}"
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
        if self._parameters.env.resume == "restart":
            raise _NoVerdict(_ON_HARDWARE)
        if self._budget and not (self._budget.verdict_seconds and self._budget.seconds_left() > 0):
            raise _NoVerdict(_TOO_DEAR)
        self._length, self._in_sample = last.mean_length, last.in_sample
        # Where the policy's episodes were cut off, all players' are cut alike.
        self._own_cap = self._baselines_cap = self._evaluator.cap
        self._step_limit = self._evaluator.step_limit
        if not last.cut_episodes:
            usual = max(self._length, self._parameters.env.episode_steps or 0)
            self._baselines_cap = max(math.ceil(_LONGER * usual), _LEAST_CAP)
            self._own_cap, self._step_limit = 10 * self._baselines_cap, None
        self._reporter.restarts.limit = 0  # an episode that failed halfway must not count
        self._began, self._steps, self._failure = time.monotonic(), 0, ""
        self._taken: list[np.ndarray] = []  # the policy's actions
        self._allow(verdict_size.usual_seconds(self._reporter.summary.wall_time))

    def _allow(self, seconds: float) -> None:
        """With no budget, a verdict that is slower than planned is given up at twice these seconds."""
        left = self._budget.seconds_left() + time.monotonic() - self._began if self._budget else math.inf
        self._seconds, self._deadline = min(seconds, left), self._began + min(2 * seconds, left)
        self._request.deadline = self._deadline  # after which a step that hangs is interrupted

    def play(self) -> Verdict:
        size = self._affordable_size()
        if self._parameters.env.batched:  # whose copies all step in any case
            usual = self._parameters.schedule.evaluation_episodes
            size = size._replace(judged=max(size.judged, usual), tries=usual)
        ours = self._play(None, size.judged, "judged")
        action, constant = self._constant_play(size, _mean(ours))
        baselines = {"constant": constant, "random": self._try(self._at_random, size.judged, "judged")}
        if not any(baselines.values()):
            raise _NoVerdict(f"the environment failed under random and constant play. {self._failure}")
        shown = plain_action(self._actions, action)
        return verdict_of(ours, baselines, in_sample=self._in_sample, action=shown, stretch=size.stretch)

    def _affordable_size(self) -> VerdictSize:
        """The clock matters only where the usual size would take too long."""
        env = self._parameters.env
        side_by_side = env.num_envs if env.batched else max(env.num_workers, 1)
        usual = verdict_size.usual_episodes(self._agent.step / side_by_side, self._length)
        fewest = verdict_size.fewest_episodes(self._length)
        reset_seconds, step_seconds = self._timed()
        episode_seconds = reset_seconds + self._length * step_seconds + 1e-9
        episodes = min(usual, int(0.8 * (self._began + self._seconds - time.monotonic()) / episode_seconds))
        if episodes < fewest:
            self._allow(verdict_size.most_seconds(self._reporter.summary.wall_time, step_seconds))
            # The timing was of the policy, and the baselines are quicker.
            if time.monotonic() + 0.8 * fewest * episode_seconds > self._began + self._seconds:
                raise _NoVerdict(_TOO_DEAR)
        return verdict_size.size_of(max(episodes, fewest), self._length, candidates_needed(self._actions))

    def _timed(self) -> tuple[float, float]:
        """The seconds of a reset and of a step. The first try may compile, or make the environment."""
        times: list[float] = []

        def act(seen: PolicyInput, exploration: Exploration) -> np.ndarray:
            times.append(time.monotonic())
            if times[-1] > self._began + self._seconds / 2:
                raise _NoVerdict(_TOO_DEAR)
            return self._agent.act(seen, exploration)[0]

        for steps in (1, _TIMED_STEPS):
            times[:] = [time.monotonic()]
            self._play(act, 1, "timed", stretch=steps)
        reset, *steps_seconds = np.diff([*times, time.monotonic()]).tolist()
        return reset, statistics.median(steps_seconds)

    def _constant_play(self, size: VerdictSize, policy_return: float) -> tuple[np.ndarray, list[Episode]]:
        """The constant that does best on the policy's episodes, of two or three, and those episodes."""
        typical = typical_action(self._actions, np.concatenate(self._taken))
        finalists: list[tuple[np.ndarray, list[Episode]]] = []

        def play(action: np.ndarray) -> None:
            if not any(np.array_equal(action, other) for other, _ in finalists):
                finalists.append((action, self._try(self._always(action), size.judged, "judged")))

        play(self._search(size, typical))
        if size.stretch:  # what suits January may be worse than doing nothing all year
            play(zero_action(self._actions))
        # A policy that has learned only a constant must not win because the search missed that constant.
        if all(_mean(episodes) < policy_return for _, episodes in finalists):
            play(typical)
        return max(finalists, key=lambda finalist: _mean(finalist[1]))

    def _search(self, size: VerdictSize, guess: np.ndarray) -> np.ndarray:
        means: list[float] = []

        def scores(actions: list[np.ndarray]) -> list[float]:
            for action in actions:
                # A search that is slower than planned leaves time for the rest.
                if means and time.monotonic() > self._began + 0.55 * (self._deadline - self._began):
                    means.append(-math.inf)
                else:
                    means.append(_mean(self._try(self._always(action), size.tries, "search", size.stretch)))
            return means[-len(actions) :]

        return best_constant(self._actions, scores, size.candidates, guess=guess)

    def _always(self, action: np.ndarray) -> Act:
        return lambda seen, _: repeated(self._actions, action, len(seen.observation), seen.action_mask)

    def _at_random(self, seen: PolicyInput, exploration: Exploration) -> np.ndarray:
        return self._actions.random(exploration.rng, len(seen.observation), seen.action_mask)

    def _try(self, act: Act, count: int, episodes: str, stretch: int | None = None) -> list[Episode]:
        """No episodes if the environment fails, as it may under actions that no trained policy takes."""
        try:
            return self._play(act, count, episodes, stretch)
        except _NoVerdict:
            raise
        except Exception as error:
            self._failure = last_line(error)
        close_or_warn(self._evaluator.close)
        if self._agent.env is not None and self._agent.env._is_as_preset:
            close_or_warn(self._agent.close_env)
        return []

    def _play(self, act: Act | None, count: int, episodes: str, stretch: int | None = None) -> list[Episode]:
        """With no `act`, the policy plays. `episodes` names their seeds, and `stretch` cuts them short."""
        schedule, seed = self._parameters.schedule, derive_seed(self._parameters.seed, "verdict", episodes)
        self._evaluator.cap = self._baselines_cap if act else self._own_cap
        self._evaluator.step_limit = min(filter(None, (stretch, self._step_limit)), default=None)
        # The policy that the user gets takes no random actions.
        greedy = Evaluating(self._actions, stream(seed, "actions"), stochastic=False, epsilon=0.0)
        played: list[Episode] = []
        evaluation = self._evaluator.play(
            count,
            seed,
            act=act or self._as_trained,
            exploration=greedy if schedule.evaluation_epsilon else None,
            before_step=self._before_step,
            on_episode=played.append,
        )
        if episodes == "judged":  # these may be more than an evaluation's, and so show more repeats
            self._in_sample |= with_in_sample(evaluation, self._parameters).in_sample
        self._steps += sum(episode.episode_length for episode in played)
        return played

    def _as_trained(self, seen: PolicyInput, exploration: Exploration) -> np.ndarray:
        actions = self._agent.act(seen, exploration)[0]
        if len(self._taken) < _ACTIONS_KEPT:
            self._taken.append(actions.copy())
        return actions

    def _before_step(self, steps: int) -> None:
        now, steps = time.monotonic(), self._steps + steps
        self._reporter.refresh(now, steps)
        if self._request.signal_number:
            raise _NoVerdict("it was interrupted.")
        if now > self._deadline:
            raise _NoVerdict(_TOO_DEAR)


def verdict_of(
    ours: list[Episode],
    baselines: dict[str, list[Episode]],
    *,
    in_sample: bool = False,
    action: Any = None,
    stretch: int | None = None,
) -> Verdict:
    """All have played the same episodes. A baseline under which the environment failed has none.

    `stretch` is the steps on which the constant was chosen, if those were not whole episodes.
    """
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
    is_cut = any(episode.cut for episode in ours)
    if is_cut:
        notes.append("The policy's episodes were cut off before their end, which gives no interval.")
    elif any(episode.cut for episode in theirs):
        notes.append(f"Episodes of {against} play were cut off before their end, which gives no interval.")
    elif interval.low is None:
        notes.append(f"One {'episode' if distinct == 1 else 'series'} was repeated, which gives no interval.")
    if in_sample:
        notes.append("The policy was judged on what it trained on.")
    # A win on one recorded series may be luck. In a deterministic simulator, one episode is the whole task.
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
    """Minus infinity for a player under which the environment failed."""
    return statistics.fmean(episode.episode_return for episode in episodes) if episodes else -math.inf
