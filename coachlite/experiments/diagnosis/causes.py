"""The checks that look for causes of poor learning, and the statistics that those checks need."""

import math

import numpy as np

from coachlite.config.settings import Schedule, rate_at
from coachlite.experiments.diagnosis.record import (
    CannotTell,
    Fault,
    Record,
    highest_rate,
    novelty_bonus,
    number,
    slower_learning,
)
from coachlite.memories.minibatches import Columns
from coachlite.policy.normalization import CLIP, LARGEST_RETURN

# The observation counts as informative if it explains at least this share of the variance of the rewards or
# terminations that follow.
LEAST_GAIN = 0.01
# `observation_gain` needs at least this many steps that terminate or whose reward is not the median reward.
_LEAST_EVENTS = 100
# `observation_gain` also predicts the total reward over each of these numbers of steps ahead.
_STEPS_AHEAD = 4, 16, 64
_HIDDEN = 64  # the number of random ReLU features in the nonlinear regression
# The largest number of regression features of the form `observation[i] * action[j]`.
_MOST_PRODUCTS = 128
_MOST_CHOICES = 8  # a discrete action with up to this many choices is one-hot encoded
_FOLDS, _BLOCK = 2, 128  # the number of cross-validation folds, and of consecutive rows in one block
_RIDGES = 1e-3, 0.1, 1.0  # the ridge penalties to try. Each is multiplied by the number of rows

# Rewards count as rare if their number is below both 5% of the episodes and 0.2% of the steps.
_RARE_IN_EPISODES, _RARE_IN_STEPS = 0.05, 0.002
_LONG_EPISODE = 1000  # steps
# `short_horizon` is reported if `discount ** delay` is below this, for the typical delay of a reward in
# steps.
_LEAST_DISCOUNTED = 0.05
_DIVERGED_FACTOR = 3  # values have diverged if they exceed the largest possible return by this factor
_EARLY = 0.25  # the share of the run that counts as early
# An action that is scaled to [-1, 1] counts as being at a bound if its magnitude is at least this.
_NEAR_BOUND = 0.95
# Exploration counts as ended if the policy's entropy, epsilon, or the actions' standard deviation falls below
# the matching one of the next three limits.
_LEAST_ENTROPY = 0.05  # as a share of random play's entropy
_LEAST_EPSILON = 0.005
_LEAST_DEVIATION = 0.02


def observation_gain(excerpts: list[Columns]) -> tuple[float, int]:
    """Measures how much the observation helps to predict outcomes, compared with the action alone.

    The outcomes are the reward, sums of later rewards, and termination. Returns the extra share of variance
    that the observation explains, for the outcome where it helps most. Also returns the number of steps used.
    """
    if "observation" not in excerpts[0]:
        raise CannotTell("the observation varies, but has too many entries to be tested against the rewards")
    observation, action, reward, terminated = (
        np.concatenate([each[name] for each in excerpts])
        for name in ("observation", "action", "reward", "terminated")
    )
    usual = np.median(reward)
    is_paid, costly_ending = reward != usual, terminated & (usual != 0)
    events = np.count_nonzero(is_paid | costly_ending)
    if events < _LEAST_EVENTS or len(observation) < max(2000, 100 * observation.shape[1]):
        raise CannotTell("too few steps and rewards are on record to test the observation against")
    outcomes = np.column_stack([np.concatenate([_outcomes(each) for each in excerpts]), costly_ending])
    gain = _gain(observation, action, outcomes)
    # The observation may predict the size of a sparse reward even if it cannot predict the timing.
    if gain < LEAST_GAIN and _LEAST_EVENTS <= is_paid.sum() < len(reward) / 4:
        gain = max(gain, _gain(observation[is_paid], action[is_paid], reward[is_paid, None]))
    return gain, len(observation)


def _gain(observation: np.ndarray, action: np.ndarray, outcomes: np.ndarray) -> float:
    """Returns the extra share of an outcome's variance that is explained by adding the observation.

    Linear regression is tried first. If its result is below `LEAST_GAIN`, nonlinear features are added.
    """
    seen, done, outcomes = _standardized(observation), _action_features(action), _standardized(outcomes)
    without = np.minimum(_unexplained(done, outcomes), np.square(outcomes).mean(0))
    if (gain := (without - _unexplained(np.hstack([done, seen]), outcomes)).max()) >= LEAST_GAIN:
        return float(gain)
    rng = np.random.default_rng(0)
    by_action = np.hstack([done, _hidden(done, rng)])
    products = seen[:, :, None] * done[:, None, : max(_MOST_PRODUCTS // seen.shape[1], 1)]
    added = seen, np.abs(seen), products.reshape(len(seen), -1), _hidden(np.hstack([seen, done]), rng)
    without = np.minimum(without, _unexplained(by_action, outcomes))
    return float((without - _unexplained(np.hstack([by_action, *added]), outcomes)).max())


def _outcomes(steps: Columns) -> np.ndarray:
    """Returns each step's reward, and the sums of the next `_STEPS_AHEAD` rewards in the same episode."""
    time = np.arange(len(steps["reward"]))
    stop = np.minimum(_next_of(steps["terminated"] | steps["truncated"]) + 1, len(time))
    sums = np.append(0, np.cumsum(steps["reward"], dtype=np.float64))
    later = (sums[np.minimum(time + ahead, stop)] - sums[time] for ahead in _STEPS_AHEAD)
    return np.stack([steps["reward"], *later], 1)


def _next_of(flags: np.ndarray) -> np.ndarray:
    """Returns, for each index i, the smallest j >= i where `flags[j]` is true, or `len(flags)` if none is."""
    return np.minimum.accumulate(np.where(flags, np.arange(len(flags)), len(flags))[::-1])[::-1]


def _standardized(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(0, dtype=np.float64)
    return (centred / np.where(np.ptp(columns, axis=0) > 0, centred.std(0), np.inf)).clip(-10, 10)


def _action_features(action: np.ndarray) -> np.ndarray:
    if action.dtype.kind != "f" and action.shape[1] == 1 and action.max() < _MOST_CHOICES:
        return _standardized(np.eye(action.max() + 1)[action[:, 0]])
    return _standardized(action)


def _hidden(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    weights = rng.standard_normal((inputs.shape[1], _HIDDEN)) / np.sqrt(inputs.shape[1])
    return np.maximum(inputs @ weights + rng.uniform(-1, 1, _HIDDEN), 0)


def _unexplained(features: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Returns each outcome's cross-validated mean squared error under ridge regression.

    The folds are made of blocks of consecutive rows, since adjacent rows are correlated.
    """
    features = features - features.mean(0)
    folds = np.arange(len(features)) // min(_BLOCK, len(features) // 16) % _FOLDS
    errors = np.zeros((len(_RIDGES), outcomes.shape[1]))
    for fold in range(_FOLDS):
        known, unseen = features[folds != fold], features[folds == fold]
        gram, moments = known.T @ known, known.T @ outcomes[folds != fold]
        for row, ridge in enumerate(_RIDGES):
            weights = np.linalg.solve(gram + ridge * len(known) * np.eye(len(gram)), moments)
            errors[row] += np.square(unseen @ weights - outcomes[folds == fold]).sum(0)
    return errors.min(0) / len(features)


def reward_delay(excerpts: list[Columns], *, fixed_length: bool) -> int:
    """Estimates the number of steps between an action and its reward. Returns 0 if no delay shows."""
    return max(_wait_for_reward(excerpts, fixed_length), _lag_of_reward(excerpts))


def _wait_for_reward(excerpts: list[Columns], fixed_length: bool) -> int:
    """Returns the median number of steps until the next reward that differs from the median reward."""
    rewards = np.concatenate([each["reward"] for each in excerpts]).astype(np.float64)
    ends = [each["terminated"] | each["truncated"] for each in excerpts]
    usual = np.median(rewards)
    sizes = np.abs(rewards - usual)
    # Penalties do not count as delayed, since a long wait for a penalty means that the policy avoids it.
    # The exception is a penalty at the end of an episode of fixed length.
    is_awaited = (rewards > usual) | (np.concatenate(ends) & fixed_length)
    if np.count_nonzero(sizes) < 3 or sizes[is_awaited].sum() < sizes.sum() / 3:
        return 0
    sizes.sort()
    # If over a quarter of the steps are rewarded, the smallest rewards are ignored, since they would hide the
    # wait for the large ones. Together, the ignored rewards make up at most a fifth of the total.
    ignored = 0.2 * sizes.sum() if np.count_nonzero(sizes) > len(sizes) / 4 else 0
    least = sizes[np.searchsorted(np.cumsum(sizes), ignored, side="right")]
    waits = []
    for steps, is_end in zip(excerpts, ends, strict=True):
        # If the saved steps end before the next reward, the wait is counted only up to their end, which
        # underestimates it.
        paid = _next_of(np.abs(steps["reward"] - usual) >= least)
        waits.append((paid - np.arange(len(paid))) * (paid <= _next_of(is_end)))
    return int(np.median(np.concatenate(waits)))


def _lag_of_reward(excerpts: list[Columns]) -> int:
    """Returns the first lag, in steps, at which rewards clearly correlate with actions, or else 0."""
    steps = [each for each in excerpts if len(each["reward"]) >= 256]
    if not steps:
        return 0
    lengths = [len(each["reward"]) for each in steps]
    lags, size = min(lengths) // 2, 2 * max(lengths)
    spectrum = np.zeros((), complex)
    for each in steps:
        action, reward = _standardized(each["action"]), _standardized(each["reward"][:, None])
        spectrum = spectrum + np.fft.rfft(action, size, 0).conj() * np.fft.rfft(reward, size, 0)
    correlation = np.abs(np.fft.irfft(spectrum, size, 0)[:lags]).max(1) / sum(lengths)
    if correlation.max() < max(0.1, 8 * np.median(correlation)):
        return 0
    return int(np.argmax(correlation >= correlation.max() / 4))


def _has_fixed_length(record: Record) -> bool:
    return len(lengths := record.training.episode_length) > 1 and not np.ptp(lengths)


def _informative_steps(record: Record) -> int:
    """Counts the steps whose reward differs from the usual reward.

    Terminations count too if the usual reward is not 0 and episodes vary in length, since ending an episode
    then changes its return.
    """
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
        "If only a goal is rewarded, it was never reached: reward getting closer, "
        f"start some episodes near it, or {novelty_bonus(record)}.",
    )


def rare_reward(record: Record) -> Fault | None:
    counts, seen = record.counts, _informative_steps(record)
    is_rare = 0 < seen < min(_RARE_IN_EPISODES * counts.episodes, _RARE_IN_STEPS * counts.steps)
    if not is_rare or record.curve.has_improved:
        return None
    return Fault(
        "The reward is almost never seen.",
        f"Only {seen:,} of {counts.steps:,} steps, in {counts.episodes:,} episodes, gave anything but "
        f"the usual reward of {number(counts.usual_reward)}.",
        f"Reward getting closer to the goal, start some episodes near it, or {novelty_bonus(record)}.",
    )


def uninformative_observation(record: Record) -> Fault | None:
    if record.counts.only_observation is not None:
        return Fault(
            "The observation never varies, so the policy can learn only one fixed action.",
            f"It was the same at each of {record.counts.steps:,} steps.",
            "Check that `step` rebuilds it from the current state, and that no cast rounds it away.",
        )
    gain, steps = observation_gain(record.excerpts)
    if gain >= LEAST_GAIN:
        return None
    return Fault(
        "The observation seems to say nothing about the rewards that follow.",
        f"Over {steps:,} steps, a regression with it explained at most {max(gain, 0):.1%} more of the "
        "variance of rewards, returns and endings than one with the action alone.",
        "Add what an expert would look at to decide, and check that it is up to date.",
    )


def endless_episodes(record: Record) -> Fault | None:
    """Reports episodes that did not end. The advice covers both endless episodes and merely long ones."""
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
        more = "set schedule.evaluation_step_limit above their length" if last else "let the run continue"
    if is_known_to_end:
        return Fault(
            "Evaluation cut its episodes off before their end, so its score is not used.",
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
    if (discount := record.settings["agent.discount"]) ** delay >= _LEAST_DISCOUNTED:
        return None
    shortfall = float(f"{1 / (3 * delay):.1g}")
    return Fault(
        "The reward comes far later than the discount looks ahead.",
        f"A reward typically comes {delay:,} steps after an action, and a discount of {discount:g} leaves "
        f"{discount**delay:.1g} of it.",
        f"Try --set agent.discount={1 - shortfall:g}, or give the reward sooner.",
    )


def in_sample(record: Record) -> Fault | None:
    if not ((last := record.summary.last_evaluation) and last.in_sample):
        return None
    return Fault(
        "The policy was judged on what it trained on, so it may only have memorised that data.",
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


def diverging(record: Record) -> Fault | None:
    settings, reason = record.settings, record.summary.stop_reason or ""
    remedy = f"Try {slower_learning(record)}"
    if not record.is_offline and not _scales_rewards(record):
        remedy += " --set env.normalize_reward=true"
    if settings["agent.discount"] == 1:
        remedy += " --set agent.discount=0.99"
    if settings.get("agent.updates_per_target_copy", math.inf) < 32:
        remedy += " --set agent.updates_per_target_copy=128"
    if record.summary.status == "failed" and reason.startswith("Learning diverged"):
        return Fault("Learning diverged, and the run failed.", f"{reason.partition('. ')[0]}.", f"{remedy}.")
    values = record.signals.get("value") or record.signals.get("q")
    if values is None or (record.evidence and "predicted_value" not in record.signals):
        raise CannotTell("the agent logged no predictions of the return")
    last, bound = values.value[-1], _largest_value(record)
    if not 0 < _DIVERGED_FACTOR * bound < abs(last):
        return None
    return Fault(
        "The predicted values are far beyond anything that the rewards allow.",
        f"Their mean is {number(last)} at step {values.step[-1]:,.0f}, where {number(bound)} would be a lot, "
        "in the units that the agent learns in.",
        f"{remedy}.",
    )


def _scales_rewards(record: Record) -> bool:
    return bool(record.settings.get("env.normalize_reward") or record.settings.get("agent.normalize_reward"))


def _largest_value(record: Record) -> float:
    """Returns the largest discounted return that is possible, after any scaling of the rewards."""
    settings, signals, steps = record.settings, record.signals, record.horizon
    if not math.isfinite(steps):
        if not len(lengths := record.training.episode_length):
            raise CannotTell("with a discount of 1 and no finished episode, any value is possible")
        steps = lengths.max()
    if not _scales_rewards(record):
        scale = settings.get("env.filters", {}).get("reward_scale", 1)
        value = steps * record.counts.largest_reward * abs(scale)
    elif settings.get("normalization") == "relative" and not record.is_offline:
        # The limit is doubled because the reward scale changes during training, so old transitions in the
        # replay memory may exceed `LARGEST_RETURN` on the current scale.
        value = 2 * LARGEST_RETURN
    else:
        value = steps * CLIP
    if bonus := signals.get("distillation_bonus"):
        value += steps * bonus.value.max()
    if "temperature" in signals and "entropy" in signals:
        value += steps * signals["temperature"].value[0] * np.abs(signals["entropy"].value).max()
    return value


def actions_at_bounds(record: Record) -> Fault | None:
    record.require_online()
    if record.actions and not getattr(record.actions, "is_bounded", False):
        return None
    actions, settings = record.latest_actions, record.settings
    choices = len(getattr(record.actions, "sizes", ()))  # a hybrid action begins with its discrete choices
    actions = actions[:, choices:]
    # If the policy is stuck at a bound, additive noise still moves half of its actions away from that bound.
    least = 0.45 if "exploration.std" in settings else 0.9
    for side, sign in (("upper", 1), ("lower", -1)):
        shares = (sign * actions >= _NEAR_BOUND).mean(0)
        is_stuck = (shares >= least) & ((sign * actions > 0).mean(0) >= 0.95)
        if is_stuck.any():
            entry = int(np.argmax(shares * is_stuck))
            whole = "the action's continuous parts" if record.actions.discrete else "the action"
            which = (
                f"Entry {entry} of {whole}" if len(shares) > 1 or record.actions.discrete else "The action"
            )
            return Fault(
                "An action is stuck at its bound.",
                f"{which} was at its {side} bound in {shares[entry]:.0%} of {len(actions):,} late steps.",
                "If the best action lies there or beyond, widen the action space, or check that the reward "
                f"penalises it. If not, try {_off_the_bounds(record)}.",
            )
    return None


def _off_the_bounds(record: Record) -> str:
    change = slower_learning(record)
    if record.settings.get("agent.bound_weight") == 0:
        change += " --set agent.bound_weight=0.1"
    if (
        not record.settings.get("env.normalize_observation")
        and record.settings.get("network.torso", "dense") == "dense"
    ):
        change += " --set env.normalize_observation=true"
    return change


def exploration_collapsed(record: Record) -> Fault | None:
    """Reports exploration that ended early, but only if the policy also seems poor.

    A policy that learns quickly stops exploring early too, and that is no fault.
    """
    record.require_online()
    if not (collapse := _collapse(record)):
        return None
    (evidence, change), curve = collapse, record.curve
    early, late = curve.between(0, _EARLY), curve.between(0.5, 1)
    better = int(np.count_nonzero(early.returns > late.returns.max() + 0.1 * np.ptp(early.returns)))
    if not curve.has_improved:
        evidence += " The return is not clearly better than at the start."
    elif better >= 3 + 3 * len(early.returns) / len(late.returns):
        evidence += f" Yet {better:,} early episodes did better than any in the run's second half."
    elif _takes_one_action(record):
        evidence += " It ended by taking one action, whatever it observed."
    else:
        return None
    return Fault("Exploration ended early, with no sign of a good policy.", evidence, f"Try {change}.")


def _takes_one_action(record: Record) -> bool:
    if record.counts.only_observation is not None:
        return False
    actions = record.latest_actions
    return (actions != np.median(actions, 0)).any(1).mean() < 0.001


def _collapse(record: Record) -> tuple[str, str] | None:
    """If exploration ended early, returns a sentence that shows it and `--set` options that would fix it."""
    settings, early = record.settings, int(_EARLY * record.steps)
    kind = settings.get("exploration.type")
    if settings.get("network.noisy") or settings.get("exploration.distillation"):
        raise CannotTell("the agent explores by noisy layers or by RND")
    if kind == "Greedy":
        other = "AdditiveNoise" if record.actions and record.actions.kind == "continuous" else "EGreedy"
        return "exploration.type is Greedy.", f"--set exploration.type={other}"
    if kind == "EGreedy":
        epsilon = _highest_from(record, "exploration.epsilon", early)
        evidence = f"The chance of a random action was at most {number(epsilon)} from step {early:,} on."
        change = f"--set 'exploration.epsilon={{from: 1, to: 0.05, steps: {2 * early}}}'"
        return (evidence, change) if epsilon < _LEAST_EPSILON else None
    if "exploration.std" in settings:
        std = _highest_from(record, "exploration.std", early)
        evidence = f"The noise's deviation was at most {number(std)} from step {early:,} on."
        return (evidence, "--set exploration.std=0.2") if std < _LEAST_DEVIATION else None
    if kind not in ("Categorical", "Gaussian"):
        raise CannotTell(f"there is no measure of how much {kind} explores")
    return _entropy_collapse(record, early)


def _highest_from(record: Record, key: str, step: int) -> float:
    rate = record.settings[key]
    rate = Schedule.model_validate(rate) if isinstance(rate, dict) else rate
    return max(rate_at(rate, each, record.settings["schedule.total_steps"]) for each in (step, record.steps))


def _entropy_collapse(record: Record, early: int) -> tuple[str, str] | None:
    actions, settings, logged = record.actions, record.settings, record.signals.get("entropy")
    if not (logged and actions and logged.step[-1] >= early):
        raise CannotTell("the run has no checkpoint, or logged no entropy")
    if actions.selects is not None:
        raise CannotTell("the number of choices varies, so the entropy of random play is not known")
    entropy = float(np.quantile(logged.value[logged.step >= early], 0.9))
    if actions.kind == "continuous":
        deviation = math.exp(min(entropy / actions.size, 10)) / math.sqrt(2 * math.pi * math.e)
        is_gone = deviation < _LEAST_DEVIATION
        measure = f"deviation stayed below {deviation:.2g}, where [-1, 1] spans the action's bounds"
    else:
        uniform = float(np.log(actions.sizes).sum())
        is_gone = entropy < _LEAST_ENTROPY * uniform
        measure = f"entropy stayed below {entropy:.2g}, where random play has {uniform:.2g}"
    if "agent.target_entropy_per_dimension" in settings:
        change = "--set agent.learn_temperature=true --set agent.target_entropy_per_dimension=-0.5"
    elif not {"agent.entropy_weight", "agent.initial_log_std"} <= settings.keys():
        change = slower_learning(record)
    elif settings["agent.initial_log_std"] < -2 and actions.kind == "continuous":
        change = "--set agent.initial_log_std=-0.7"
    else:
        weight = max(5 * highest_rate(settings["agent.entropy_weight"]), 0.02)
        change = f"--set agent.entropy_weight={weight:.2g} {slower_learning(record)}"
    return (f"From step {early:,} on, the policy's {measure}.", change) if is_gone else None
