"""Causes that lie in the environment, or in how the preset meets it."""

import numpy as np

from coachlite.experiments.diagnosis.excerpts import LEAST_GAIN, observation_gain, reward_delay
from coachlite.experiments.diagnosis.record import Record
from coachlite.experiments.diagnosis.remedies import novelty_bonus
from coachlite.experiments.diagnosis.verdicts import CannotTell, Fault, number

_RARE_IN_EPISODES, _RARE_IN_STEPS = 0.05, 0.002
_LONG_EPISODE = 1000
_LEAST_WORTH = 0.05  # that the discount should leave of a reward


def _has_fixed_length(record: Record) -> bool:
    return len(lengths := record.training.episode_length) > 1 and not np.ptp(lengths)


def _informative_steps(record: Record) -> int:
    """Where every step pays or costs the same, an ending says as much as another reward does."""
    counts = record.counts
    endings_count = counts.usual_reward and not _has_fixed_length(record)
    return counts.other_rewards + (counts.terminations if endings_count else 0)


def constant_reward(record: Record) -> Fault | None:
    if _informative_steps(record) or record.settings.get("memory.type") == "Hindsight":
        return None
    counts = record.counts
    return Fault(
        "The reward never varies, so there is nothing to learn from.",
        f"It was {number(counts.usual_reward)} at each of {counts.steps:,} steps.",
        "Check the reward that `step` returns, and that a failure is `terminated` and not `truncated`. "
        "If only a goal pays, it was never reached: pay for getting closer, "
        f"start some episodes near it, or {novelty_bonus(record)}.",
    )


def rare_reward(record: Record) -> Fault | None:
    counts, seen = record.counts, _informative_steps(record)
    is_rare = 0 < seen < min(_RARE_IN_EPISODES * counts.episodes, _RARE_IN_STEPS * counts.steps)
    if not is_rare or record.curve.has_improved:
        return None
    return Fault(
        "The reward is almost never seen.",
        f"Only {seen:,} of {counts.steps:,} steps, in {counts.episodes:,} episodes, brought anything but "
        f"the usual reward of {number(counts.usual_reward)}.",
        f"Pay for getting closer to the goal, start some episodes near it, or {novelty_bonus(record)}.",
    )


def uninformative_observation(record: Record) -> Fault | None:
    if record.counts.only_observation is not None:
        return Fault(
            "The observation never varies, so the policy can learn only one fixed action.",
            f"It was the same at each of {record.counts.steps:,} steps.",
            "Check that `step` builds it anew from the present state, and that no cast rounds it away.",
        )
    gain, steps = observation_gain(record.excerpts)
    if gain >= LEAST_GAIN:
        return None
    return Fault(
        "The observation seems to say nothing about the rewards that follow.",
        f"Over {steps:,} steps, a regression with it explained at most {max(gain, 0):.1%} more of the "
        "variance of rewards, returns and endings than one with the action alone.",
        "Add what an expert would look at to decide, and check that it is of the present step.",
    )


def endless_episodes(record: Record) -> Fault | None:
    """An episode that was cut off may only be long, so this claims no more than the run has shown."""
    record.require_online()
    settings, last = record.settings, record.summary.last_evaluation
    steps_each = record.steps // settings["env.num_envs"]
    is_known_to_end = bool(
        len(record.training.step)
        or settings.get("env.max_episode_steps")
        or settings.get("env.episode_steps")
    )
    if last and 2 * last.cut_episodes > last.episodes:
        evidence = (
            f"{last.cut_episodes} of the last evaluation's {last.episodes} episodes were cut off, after "
            f"{last.mean_length:,.0f} steps on average."
        )
        is_known_to_end = is_known_to_end or last.cut_episodes < last.episodes
    elif last or is_known_to_end:
        return None
    elif steps_each >= _LONG_EPISODE:
        evidence = f"None has ended in {steps_each:,} steps of each copy."
    else:
        raise CannotTell("no episode has ended yet, but none is long")
    steps = round(min(max(10 * record.horizon, 100), _LONG_EPISODE))
    if settings.get("schedule.evaluation_step_limit"):
        more = "raise schedule.evaluation_step_limit"
    elif settings.get("schedule.budget_seconds"):
        more = "raise --seconds"
    else:
        more = "set schedule.evaluation_step_limit above their length" if last else "let the run go on"
    if is_known_to_end:
        return Fault(
            "Evaluation cut its episodes off before their end, so its score decides nothing.",
            evidence,
            f"If they are long, {more}. If the policy is stuck in a loop, set env.max_episode_steps.",
        )
    return Fault(
        "No episode has been seen to end.",
        evidence,
        f"If they are only long, {more}. If they have no end, return `terminated` or `truncated` from "
        f"`step`, or try --set env.max_episode_steps={steps}.",
    )


def short_horizon(record: Record) -> Fault | None:
    delay = reward_delay(record.excerpts, fixed_length=_has_fixed_length(record))
    if (discount := record.settings["agent.discount"]) ** delay >= _LEAST_WORTH:
        return None
    shortfall = float(f"{1 / (3 * delay):.1g}")
    return Fault(
        "The reward comes far later than the discount looks ahead.",
        f"A reward typically comes {delay:,} steps after an action, and a discount of {discount:g} leaves "
        f"{discount**delay:.1g} of it.",
        f"Try --set agent.discount={1 - shortfall:g}, or pay sooner.",
    )


def in_sample(record: Record) -> Fault | None:
    if not ((last := record.summary.last_evaluation) and last.in_sample):
        return None
    return Fault(
        "The policy was judged on what it trained on, so its score may be only memory.",
        f"{last.replayed_episodes:,} of the last evaluation's {last.episodes:,} episodes replayed an earlier "
        "one's data, in the environment that it trained in.",
        "If the environment replays recorded data, hold some out: name it in env.evaluation_kwargs, or use "
        "`coachlite evaluate RUN --scenarios`. Let `reset` draw its start from `self.np_random`.",
    )


def unseeded(record: Record) -> Fault | None:
    if not (repeated := record.require_saved(record.seed_check)["repeated"]):
        raise CannotTell("no two evaluations used the same seeds")
    if all(repeated.values()):
        return None
    return Fault(
        "The environment ignores its seed, so policies cannot be compared on the same episodes.",
        "Two evaluations reset it with the same seed, and got different observations.",
        "Call `super().reset(seed=seed)` in `reset`, draw only from `self.np_random`, and carry nothing "
        "over from the episode before.",
    )
