"""The checks that look for symptoms of poor learning in a run's returns."""

import numpy as np

from coachlite.experiments.diagnosis.record import (
    LEAST_EPISODES,
    LEAST_STEPS,
    CannotTell,
    Fault,
    Record,
    Stretch,
    highest_rate,
    longer_run,
    slower_learning,
)

# The next four limits are shares of the gain, which is how far the return has risen since the run began.
_LOST_SHARE = 1 / 3  # losing this share of the gain counts as `forgetting`
# A fall in the training return is not `forgetting` if the last evaluation is below the best evaluation by
# less than this share of the gain.
_KEPT_WITHIN = 0.1
# `evaluation_gap` needs evaluation to be worse than training by more than this share of the gain.
_GAP_SHARE = 0.5
# `still_improving` needs the return to rise by more than this share of the gain in the run's last quarter.
_RECENT_SHARE = 0.05

# The highest return of a run is partly luck, so it counts as a peak only if it exceeds the first and last
# returns by this many standard errors.
_PEAK_ERRORS = 4.0
# A return counts as far below a reference return if the gap exceeds this share of `abs(reference)`.
_FAR_SHARE = 0.25
_FEW_STEPS = 5000  # a run with few episodes counts as too short only if it has fewer steps than this


def too_short(record: Record) -> Fault | None:
    summary, ended = record.summary, len(record.training.step)
    if summary.status == "failed" or summary.stop_reason == "stop_at_return":
        return None
    unit = "updates" if record.is_offline else "steps"
    is_decided = summary.verdict and summary.verdict.outcome != "undecided"
    if record.steps < LEAST_STEPS:
        evidence = f"It has {record.steps:,} {unit}."
    elif summary.status == "finished" and record.evidence and not summary.updates:
        evidence = f"It ended after {record.steps:,} steps, before its first update."
    elif not (record.is_offline or ended >= 2 * LEAST_EPISODES or is_decided) and record.steps < _FEW_STEPS:
        evidence = f"It has {record.steps:,} steps, in which {ended} episode{'s' * (ended != 1)} ended."
    else:
        return None
    times = max(4, 2 * _FEW_STEPS // max(record.steps, 1)) if summary.stop_reason != "budget_seconds" else 4
    return Fault("Too short to judge.", evidence, f"To learn more, {longer_run(record, times)}.")


def worse_than_baseline(record: Record) -> Fault | None:
    record.require_online()
    summary = record.summary
    if summary.status != "finished":
        return None
    if not (verdict := summary.verdict):
        raise CannotTell("the run has no verdict")
    if verdict.outcome != "worse":
        return None
    if verdict.against == "random":
        what, remedy = "random play", "Check the reward's sign, and that the observation is up to date."
    else:
        what = "a constant action"
        remedy = "If the useful actions are a small part of the action space, narrow its bounds to them."
    return Fault(
        f"The policy is worse than {what}.",
        f"The policy and {verdict.opponent}: {verdict.figures}.",
        f"{remedy} Otherwise, {longer_run(record, 4)}.",
    )


def worse_than_start(record: Record) -> Fault | None:
    """Reports a policy that ended far worse than it began.

    The start and the end are both measured in training or both in evaluation, since exploration lowers only
    the training returns.
    """
    curve = record.curve
    if record.inherited and curve.evaluations:
        what, start, end = "evaluation", record.inherited, curve.evaluations[-1]
    elif record.is_offline:
        return None
    else:
        what, start, end = "training", curve.start, curve.end
        # Check the evaluations too: if the task gets harder during training, as in a curriculum, training
        # returns fall even though the policy improves.
        has_risen = curve.evaluations and curve.evaluations[-1].is_above(curve.evaluations[0])
        if curve.has_improved or (has_risen and not record.summary.init_from):
            return None
    # A run that did not start from another run's weights must fall further to be reported. Its first returns
    # come from the random actions of heat-up, and an untrained policy often does worse than those.
    if not _is_far_below(end, start, _FAR_SHARE if record.inherited or record.summary.init_from else 1):
        return None
    kept = "The run that it started from has the better policy. " if record.summary.init_from else ""
    return Fault(
        "The policy is far worse than it began.",
        f"The mean return in {what} was {start} at first, and {end} at the end.{curve.caveat}",
        f"{kept}For steadier learning, try {slower_learning(record)}.",
    )


def below_teacher(record: Record) -> Fault | None:
    if not record.is_offline:
        return None
    logged, played = record.require_saved(record.logged), record.evaluations
    if not record.curve.evaluations or record.settings.get("env.evaluation_kwargs"):
        raise CannotTell("the policy was not evaluated on the task of its log")
    last, returns = record.curve.evaluations[-1], logged["returns"]
    lengths = played.episode_length[played.step == last.step]
    if not (logged["has_terminations"] or np.ptp(lengths)) and len(lengths) > 1:
        # Scale the dataset's returns to the evaluation's episode length, as the time limits may differ.
        returns = returns * lengths[0] / logged["lengths"]
    if not _is_far_below(last, teacher := Stretch(returns, 0)):
        return None
    return Fault(
        "The policy is far below its teacher, the policy that made the log.",
        f"The mean return was {teacher} in the log, and {last} in the last evaluation.",
        "Check that the observation holds all that the teacher looked at, and that the log is of this "
        "environment. Record more varied episodes, so that the log shows how to recover from errors, or "
        f"{longer_run(record, 4)}.",
    )


def _is_far_below(ours: Stretch, reference: Stretch, share: float = _FAR_SHARE) -> bool:
    return reference.is_far_above(ours, max(share * abs(reference.mean), float(reference.returns.std())))


def no_progress(record: Record) -> Fault | None:
    record.require_online()
    _require_under_way(record)
    if (curve := record.curve).has_improved:
        return None
    if highest_rate(record.settings["agent.learning_rate"]) < 1e-5:
        remedy = "The learning rate is very low: try --set agent.learning_rate=0.0003."
    elif verdict := record.summary.verdict:
        remedy = (
            f"The verdict against {verdict.opponent} is {verdict.outcome}. If a rule of your own does "
            f"better, {longer_run(record, 4)}."
        )
    else:
        remedy = (
            "See whether there is anything to gain, with `coachlite evaluate RUN --baseline random "
            f"--baseline constant` and a rule of your own. If so, {longer_run(record, 4)}."
        )
    return Fault(
        f"The policy is not clearly better than {curve.improves_on}.", curve.describe_progress(), remedy
    )


def forgetting(record: Record) -> Fault | None:
    curve, evaluations = record.curve, record.curve.evaluations
    if record.is_offline and len(evaluations) < 2:
        raise CannotTell("the run was evaluated fewer than two times")
    best = max(evaluations, key=lambda each: each.mean, default=None)
    start = evaluations[0] if record.is_offline else curve.start
    if best and _has_fallen(start, best, evaluations[-1]):
        what, peak, end = "evaluations", best, evaluations[-1]
    elif record.is_offline or not _has_fallen(start, curve.peak, curve.end):
        return None
    elif best and best.mean - evaluations[-1].mean < _KEPT_WITHIN * (best.mean - start.mean):
        # The last evaluation is still near the best one, so the fall in training is due to exploration.
        return None
    else:
        what, peak, end = "training", curve.peak, curve.end
    kept = best and best.mean > (peak.mean + end.mean) / 2
    return Fault(
        "The policy learned, and then lost much of it.",
        f"The mean return in {what} was {peak} at step {peak.step:,}, and {end} at the end." + curve.caveat,
        ("The best policy is kept: use --checkpoint best. " if kept else "")
        + f"For steadier learning, try {slower_learning(record)}.",
    )


def _has_fallen(start: Stretch, peak: Stretch, end: Stretch) -> bool:
    gain = peak.mean - start.mean
    return peak.is_above(start, errors=_PEAK_ERRORS) and peak.is_above(end, _LOST_SHARE * gain, _PEAK_ERRORS)


def evaluation_gap(record: Record) -> Fault | None:
    record.require_online()
    curve, settings = record.curve, record.settings
    last = curve.last_evaluation()
    until = min(last.step / curve.steps[-1], 1) if curve.is_long_enough else 1
    training = curve.between(0.9 * until, until)
    far = max(_GAP_SHARE * (training.mean - curve.start.mean), float(training.returns.std()))
    is_another_task = bool(settings.get("env.evaluation_kwargs"))
    # Until the policy has improved, it is normal for evaluation to be worse than training, since an untrained
    # policy's greedy actions are often worse than random ones.
    if not (training.is_above(last, far) and (is_another_task or curve.has_improved)):
        return None
    if is_another_task:
        remedy = (
            "env.evaluation_kwargs makes evaluation a different task. Train on cases like those, or "
            "train once without that key to see how much of the gap it causes."
        )
    elif settings.get("exploration.type") in ("Categorical", "Gaussian"):
        remedy = (
            "Evaluation takes the likeliest action, while training samples one. If `coachlite evaluate RUN "
            "--stochastic` closes the gap, the policy relies on randomness, often because the observation "
            "lacks something."
        )
    else:
        remedy = (
            "Without exploration the policy may be stuck in a loop. Try "
            "--set schedule.evaluation_epsilon=0.05 to check, and penalise steps that lead nowhere."
        )
    return Fault(
        "The policy does far worse in evaluation than in training.",
        f"At step {last.step:,} the mean return was {training} in training, and {last} in evaluation.",
        remedy,
    )


def still_improving(record: Record) -> Fault | None:
    record.require_online()
    if record.summary.status in ("running", "failed") or record.summary.stop_reason == "stop_at_return":
        return None
    curve = record.curve
    before, last = curve.between(0.5, 0.75), curve.between(0.75, 1)
    gain = last.mean - curve.start.mean
    if not (curve.has_improved and last.is_above(before, _RECENT_SHARE * gain, errors=2)):
        return None
    return Fault(
        "The policy was still improving at the end.",
        f"The mean return was {before} in the run's third quarter, and {last} in its last.",
        f"To gain more, {longer_run(record, 2)}.",
    )


def _require_under_way(record: Record) -> None:
    summary, settings = record.summary, record.settings
    # A run with a time budget may never approach `total_steps`, so its progress is also measured in time.
    seconds = settings.get("schedule.budget_seconds") or float("inf")
    done = max(record.steps / settings["schedule.total_steps"], summary.wall_time / seconds)
    if summary.status != "finished" and done < 0.25:
        raise CannotTell("less than a quarter of the run is done")
