"""Causes that lie in the agent."""

import math

import numpy as np

from coachlite.config.schedules import Schedule, rate_at
from coachlite.experiments.diagnosis.record import Record
from coachlite.experiments.diagnosis.remedies import slower_learning, starting_rate
from coachlite.experiments.diagnosis.verdicts import CannotTell, Fault, number
from coachlite.policy.normalization import CLIP, LARGEST_RETURN

_BEYOND_REASON = 3  # times the largest value that the rewards allow
_EARLY = 0.25  # of the run
_NEAR_BOUND = 0.95
# Exploration is gone below this share of uniform play's entropy, chance of a random action, or deviation.
_LEAST_ENTROPY, _LEAST_EPSILON, _LEAST_DEVIATION = 0.05, 0.005, 0.02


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
    if not 0 < _BEYOND_REASON * bound < abs(last):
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
    """In the units that are learned."""
    settings, signals, steps = record.settings, record.signals, record.horizon
    if not math.isfinite(steps):
        if not len(lengths := record.training.episode_length):
            raise CannotTell("with a discount of 1 and no finished episode, any value is possible")
        steps = lengths.max()
    if not _scales_rewards(record):
        scale = settings.get("env.filters", {}).get("reward_scale", 1)
        value = steps * record.counts.largest_reward * abs(scale)
    elif settings.get("normalization") == "relative" and not record.is_offline:
        value = 2 * LARGEST_RETURN  # replay holds returns that the scale has since forgotten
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
    actions = actions[
        :, len(getattr(record.actions, "sizes", ())) :
    ]  # a hybrid action begins with its choices
    # Noise that is added to an action at its bound takes every second one off it.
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
                f"charges for it. If not, try {_off_the_bounds(record)}.",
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
    """A policy may also be sure early because it has learned early, so there must be more to gain."""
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
    """What shows that the agent has not explored since early on, and the change that makes it."""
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
        raise CannotTell(
            "the entropy of random play depends on the sizes of the sets, which are not on record"
        )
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
        weight = max(5 * starting_rate(settings["agent.entropy_weight"]), 0.02)
        change = f"--set agent.entropy_weight={weight:.2g} {slower_learning(record)}"
    return (f"From step {early:,} on, the policy's {measure}.", change) if is_gone else None
