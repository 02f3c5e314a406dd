"""Fitting a run to an environment whose copies share state, or of which only a few can be open at once."""

import logging
from typing import Any, NamedTuple

from coachlite.config.document import Document, Problem
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import CopyId
from coachlite.environments.shared_state import (
    can_be_tried,
    can_have_workers,
    count_copies,
    find_shared_state,
    finding,
    rows_share_state,
)
from coachlite.environments.wrapper import RunPhase
from coachlite.system.resources import usable_cores

log = logging.getLogger(__name__)

_COUNTING_SECONDS = 1.0  # where copies are slow to make, training itself finds the limit
_GIVE_EACH_ITS_OWN = "give each copy its own state (env.index_kwarg passes it an index for a file's name)"


class CopyLimits(NamedTuple):
    shared_state: str | None
    most: int  # in use at once, evaluation's included


def copy_limits(draft: TuningParameters, spaces: Any, num_envs: int) -> CopyLimits:
    """For `Auto`, which would like `num_envs` training copies and one for evaluation."""
    env = draft.env.model_copy(update={"num_envs": num_envs})
    schedule = draft.schedule.model_copy(update={"evaluate_every": 1})
    parameters = draft.replace(env=env, schedule=schedule, spaces=spaces)
    ids, shared_state, most = _open_together(parameters, trains=True), env.shared_state, num_envs + 1
    if can_be_tried(env):
        shared_state = shared_state or find_shared_state(EnvFactory.of(parameters), _to_try(parameters, ids))
    if _allows_one_copy(env, shared_state):
        assert shared_state
        log.warning("%s Auto takes one copy, and evaluates only at the end.", finding(shared_state))
        return CopyLimits(shared_state, 1)
    if shared_state == "process":
        most = min(most, usable_cores() + 1)
    if can_be_tried(env) and (limit := count_copies(EnvFactory.of(parameters), ids[:most])):
        log.warning("%s Auto plans for that many, evaluation's included.", _only(*limit))
        most = limit[0]
    return CopyLimits(shared_state, most)


def with_safe_copies(parameters: TuningParameters, document: Document, *, trains: bool) -> TuningParameters:
    """Records `env.shared_state`, and keeps the copies apart. `trains` is false for an offline agent."""
    env, ids = parameters.env, _open_together(parameters, trains=trains)
    if len(ids) == 1 and not (env.batched and env.num_envs > 1):
        return parameters
    shared_state = env.shared_state
    if shared_state is None and env.resume == "restart":
        return _for_one_real_system(parameters, document) if trains else parameters
    if shared_state is None and can_be_tried(env):
        shared_state = find_shared_state(EnvFactory.of(parameters), _to_try(parameters, ids))
        may_be_limited = shared_state is None or (shared_state == "none" and len(ids) > 2)
        # A limit in this process says nothing about workers, and restarts are for failures that pass.
        is_counted = may_be_limited and not (env.num_workers or env.max_restarts)
        if is_counted and (limit := count_copies(EnvFactory.of(parameters), ids, _COUNTING_SECONDS)):
            # Nothing is recorded, so that a resumed run counts again.
            remedy = "free the licence or port that is lacking"
            return _within(parameters, document, limit[0], _only(*limit), remedy, trains=trains)
        parameters = changed(parameters, "env", shared_state=shared_state)
    if shared_state in (None, "none"):
        return parameters
    if env.batched and env.strict and can_be_tried(env) and rows_share_state(EnvFactory.of(parameters)):
        advice = (
            f"{finding(shared_state)} So do the copies inside this vector environment. Give the single "
            f"environment as env.level, without env.batched, or {_GIVE_EACH_ITS_OWN}."
        )
        raise document.error([Problem.at("env.level", advice)])
    if trains and not _allows_one_copy(env, shared_state):
        return _in_own_processes(parameters)
    return _within(parameters, document, 1, finding(shared_state), _GIVE_EACH_ITS_OWN, trains=trains)


def _open_together(parameters: TuningParameters, *, trains: bool) -> list[CopyId]:
    """The most copies that the run has at one time. A batched environment counts as one."""
    env, schedule = parameters.env, parameters.schedule
    episodes = min(1 if env.batched else schedule.evaluation_envs or 1, schedule.evaluation_episodes)
    training = [CopyId(n, RunPhase.TRAIN) for n in range(1 if env.batched or not trains else env.num_envs)]
    evaluating = [CopyId(n, RunPhase.TEST) for n in range(episodes)]
    return training + evaluating if trains and schedule.evaluate_every else max(training, evaluating, key=len)


def _to_try(parameters: TuningParameters, ids: list[CopyId]) -> list[CopyId]:
    """Two are enough, unless evaluation's copy has other arguments than both."""
    if len(ids) == 1:  # of a batched environment, whose own copies may share state
        return [*ids, CopyId(1, RunPhase.TRAIN)]
    return ids[:2] + ids[2:][-1:] if parameters.env.evaluation_kwargs else ids[:2]


def _allows_one_copy(env: Any, shared_state: str | None) -> bool:
    return shared_state == "machine" or (shared_state == "process" and not can_have_workers(env))


def _only(count: int, error: str) -> str:
    copies = "1 copy" if count == 1 else f"{count} copies"
    return f"Only {copies} of the environment can be open at once, since one more failed with `{error}`."


def changed(parameters: TuningParameters, section: str, **values: Any) -> TuningParameters:
    learners = {
        name: own | {section: own[section].model_copy(update=values)} if section in own else own
        for name, own in parameters.learners.items()  # a game's teams each hold a copy of `env`
    }
    changed = {section: getattr(parameters, section).model_copy(update=values)}
    return parameters.replace(**changed, learners=learners)


def _in_own_processes(parameters: TuningParameters) -> TuningParameters:
    """With every training copy in a worker, the trainer's process is left to evaluation's one copy."""
    num_envs = parameters.env.num_envs
    log.warning(
        "%s Each copy gets a process of its own (env.num_workers: %d), and evaluation plays one episode at a "
        "time.",
        finding("process"),
        num_envs,
    )
    return changed(changed(parameters, "env", num_workers=num_envs), "schedule", evaluation_envs=1)


def _asks_for_evaluations(parameters: TuningParameters, document: Document) -> str | None:
    """The key by which the user asks for evaluations during training."""
    if parameters.schedule.stop_at_return is not None:
        return "schedule.stop_at_return"
    is_planned = document.origin(("schedule", "evaluate_every")).source == "Auto"
    return "schedule.evaluate_every" if document.value("schedule.evaluate_every") and not is_planned else None


def _within(
    parameters: TuningParameters, document: Document, most: int, reason: str, remedy: str, *, trains: bool
) -> TuningParameters:
    """Evaluation gives way unless it was asked for. A run of an older release goes on as well as it can."""
    env, schedule = parameters.env, parameters.schedule
    training = 0 if not trains else 1 if env.batched else env.num_envs
    if training > most:
        if env.strict:
            advice = f"{reason} Set this to {most}, or {remedy}."
            raise document.error([Problem.at("env.num_envs", advice)])
        log.warning("%s With env.num_envs: %d, what this run learns is wrong. Train anew.", reason, training)
    if trains and schedule.evaluate_every and training >= most:
        if env.strict and (key := _asks_for_evaluations(parameters, document)):
            advice = f"{reason} Evaluating during training needs one copy more. Remove this key, or {remedy}."
            raise document.error([Problem.at(key, advice)])
        log.warning("%s The run evaluates only at its end.", reason)
        parameters = changed(parameters, "schedule", evaluate_every=0, stop_at_return=None)
    spare = most - training if parameters.schedule.evaluate_every else most
    if not env.batched and (schedule.evaluation_envs or 1) > spare:
        log.warning("%s Evaluation takes %d in place of schedule.evaluation_envs.", reason, spare)
        parameters = changed(parameters, "schedule", evaluation_envs=spare)
    return parameters


def _for_one_real_system(parameters: TuningParameters, document: Document) -> TuningParameters:
    """Copies with the same arguments would drive the same hardware, and no trial may find that out."""
    env = parameters.env
    has_others = env.num_envs > 1 or env.index_kwarg or env.evaluation_kwargs
    if has_others or not parameters.schedule.evaluate_every or _asks_for_evaluations(parameters, document):
        return parameters
    log.info(
        "With env.resume: restart, a second copy might drive the same real system, so the run evaluates "
        "only at its end. If copies are independent, set env.shared_state: none."
    )
    return changed(parameters, "schedule", evaluate_every=0)
