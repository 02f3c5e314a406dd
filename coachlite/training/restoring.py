"""Resuming a run from its newest checkpoint, or from the previous one if the newest is incomplete."""

import importlib.metadata
import logging
import math
import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

from coachlite.config import imports
from coachlite.config.sections import ScheduleSettings
from coachlite.environments.given import given_instance
from coachlite.errors import PresetError
from coachlite.networks.backend import device_in_use
from coachlite.runs.checkpoints import NoCheckpointError, policies_by_team
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation, HeldOut, Summary
from coachlite.training.algorithm import Algorithm

log = logging.getLogger(__name__)

State = dict[str, Any]

_PACKAGES = ("coachlite", "tensorflow", "keras", "gymnasium", "numpy")


class StartingState(NamedTuple):
    summary: Summary
    saved: dict[str, Any] | None = None  # the checkpoint's training state, or None to start at step 0
    gone_back_from: Summary | None = None  # the summary of a newer, incomplete checkpoint that was skipped


def restore(agent: Algorithm, members: Mapping[str, Algorithm], folder: RunFolder) -> StartingState:
    """Chooses the checkpoint to resume from, and loads its weights into each learning team's agent."""
    try:
        policy, saved = folder.checkpoints.load_to_resume()
    except NoCheckpointError:
        if (earlier := folder.read_summary()) and earlier.steps:
            raise PresetError(
                f"{folder.path} reached step {earlier.steps:,}, but its checkpoints are gone."
            ) from None
        if agent.step:
            raise PresetError(
                f"This agent has trained, but {folder.path} has no checkpoint to continue from. "
                "Make a new agent."
            ) from None
        return StartingState(Summary(folder.path))
    if _is_worth_going_back(agent, saved) and (
        before := folder.checkpoints.go_back(saved["follows"], lambda older: not older["lacking"])
    ):
        log.warning(
            "The checkpoint at step %s lacks %s. To stay exact, the run goes back to step %s. "
            "--set env.resume=restart would keep those steps, and begin a new episode.",
            f"{policy['step']:,}",
            saved["lacking"],
            f"{saved['follows'] or 0:,}",
        )
        newer = Summary.from_json(folder.path, saved["summary"])
        if before[0]:
            return _load(agent, members, folder, *before)._replace(gone_back_from=newer)
        newer.require_same_data(agent.tuning_parameters.data)
        for member in members.values():
            member.weights.reinitialize()
        agent.step = 0
        return StartingState(_with_best(Summary(folder.path), folder), gone_back_from=newer)
    return _load(agent, members, folder, policy, saved)


def _is_worth_going_back(agent: Algorithm, saved: dict[str, Any]) -> bool:
    summary, env = saved["summary"], agent.tuning_parameters.env
    if not (saved["lacking"] and summary["exact_resume"] and summary["status"] != "finished"):
        return False
    # With no earlier checkpoint, restart from step 0 only if an environment step or a callback failed. If the
    # checkpoint is incomplete because `get_state` is broken, the same would just happen again.
    may_begin_anew = (saved["amid_step"] or saved["amid_callback"]) and _can_repeat_from_start(agent, summary)
    return (env is None or env.resume == "auto") and (saved["follows"] is not None or may_begin_anew)


def _can_repeat_from_start(agent: Algorithm, summary: dict[str, Any]) -> bool:
    """Whether starting again from step 0 would repeat the run exactly.

    It might not if the environment or a callback was passed as an instance, which cannot be made afresh. The
    same goes for an agent that has already trained in this process, or that used `--init-from`.
    """
    parameters = agent.tuning_parameters
    callbacks = [imports.resolve(entry.type) for entry in parameters.callbacks]
    is_instance = parameters.env and given_instance(parameters.env.level) is not None
    has_objects = is_instance or not all(isinstance(callback, type) for callback in callbacks)
    return not (has_objects or agent._trains_here or summary["init_from"])


def _load(
    agent: Algorithm, members: Mapping[str, Algorithm], folder: RunFolder, policy: State, saved: State
) -> StartingState:
    summary = Summary.from_json(folder.path, saved["summary"])
    summary.require_same_data(agent.tuning_parameters.data)
    agent._load_policy(policy)  # this checks that the checkpoint has the agent's teams
    for team, member in members.items():
        member.weights.load_everything(policies_by_team(policy)[team], saved["learners"][team])
    return StartingState(_with_best(summary, folder), saved)


def _with_best(summary: Summary, folder: RunFolder) -> Summary:
    """Updates the summary's best scores from the `best` checkpoint, which may be newer than the summary."""
    try:
        best = folder.checkpoints.load_policy("best")
    except PresetError:
        best = {}
        if summary.best_evaluation or summary.best_held_out:
            log.warning("The best checkpoint is damaged or gone. The next evaluation takes its place.")
    summary.best_evaluation = Evaluation(**best["evaluation"]) if "evaluation" in best else None
    summary.best_held_out = HeldOut(**best["held_out"]) if "held_out" in best else None
    return summary


def advice_for_finished_run(
    summary: Summary, saved: dict[str, Any], schedule: ScheduleSettings
) -> str | None:
    """Returns advice on how to train a completed run further, or None if the run has training left to do."""
    if summary.status != "finished":
        return None
    if summary.last_reaches(schedule.stop_at_return):
        return "To continue, raise or remove schedule.stop_at_return."
    if saved["loop"]["period_start"] >= schedule.last_step:
        key = "total_steps" if schedule.last_step == schedule.total_steps else "stop_at_step"
        return f"To continue, raise schedule.{key}."
    if (
        summary.stop_reason == "budget_seconds"
        and (schedule.budget_seconds or math.inf) <= saved["budget_seconds"]
    ):
        return "To continue, raise --seconds."
    return None


def versions_since(earlier: dict[str, str]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    if changed := [f"{name} {was}" for name, was in earlier.items() if versions.get(name) != was]:
        log.warning("This run last used %s. Other versions may round differently.", ", ".join(changed))
    return versions


def device_since(earlier: str | None) -> str:
    device = device_in_use()
    if earlier and (earlier == "CPU") != (device == "CPU"):
        log.warning("This run last used %s and now uses %s, which rounds differently.", earlier, device)
    return device
