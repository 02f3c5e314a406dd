"""Tests how many copies of the environment can run and how long episodes are, and adjusts the preset."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import Document, Problem, Sections
from coachlite.config.env import EnvSettings
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, ScheduleSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.levels import declared_time_limit, is_bundled
from coachlite.environments.probe import BatchProbe, CopyId, Probe, without_side_effects
from coachlite.environments.shared_state import (
    can_be_sent,
    can_be_tried,
    count_copies,
    find_shared_state,
    finding,
    rows_share_state,
)
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.loading.registries import AUTO
from coachlite.system.resources import usable_cores
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.long_episodes import (
    LONG_EPISODE,
    ORDINARY_EPISODE,
    forgets_earlier_parts,
    is_long,
    is_trial,
)

log = logging.getLogger(__name__)

# The time limit for opening copies of the environment to see how many can be open at once. If the
# environment's limit is not reached in this time, it shows up only in training.
_COUNTING_SECONDS = 1.0
_GIVE_EACH_ITS_OWN = "give each copy its own state (env.index_kwarg passes it an index for a file's name)"


# Measuring an episode may take this many seconds or, if `schedule.budget_seconds` is set, this share of it.
_MEASURING_SECONDS, _MEASURING_SHARE = 30.0, 0.1
_COPY_COUNTS = 4, 2  # `env.num_envs` to try, in order, when episodes are long and the agent has no replay


class _Limit(NamedTuple):
    most: int  # how many copies of the environment can be open at once
    reason: str
    remedy: str


def copy_limits(factory: EnvFactory, schedule: ScheduleSettings, num_envs: int) -> tuple[str | None, int]:
    """Returns `env.shared_state`, and how many copies of the environment can be open at once.

    That number includes the copy for evaluation. `num_envs` is the number that `Auto` wants for training.
    """
    factory = factory.with_settings(num_envs=num_envs)
    env, most = factory.settings, num_envs + 1
    ids = _copies_open_at_once(env, schedule.model_copy(update={"evaluate_every": 1}), trains=True)
    shared_state = env.shared_state or (_test_for_shared_state(factory, ids) if can_be_tried(env) else None)
    if _allows_one_copy(env, shared_state):
        assert shared_state
        log.warning("%s Auto takes one copy, and evaluates only at the end.", finding(shared_state))
        return shared_state, 1
    if shared_state == "process":
        most = min(most, usable_cores() + 1)
    if can_be_tried(env) and (limit := count_copies(factory, ids[:most])):
        log.warning("%s Auto plans for that many, evaluation's included.", _limit_message(*limit))
        most = limit[0]
    return shared_state, most


def safe_copies(
    factory: EnvFactory, schedule: ScheduleSettings, document: Document, *, trains: bool
) -> Sections:
    """Returns changes to the preset that stop copies of the environment from disturbing each other.

    The changes also record `env.shared_state`. `trains` is False for an offline agent, which opens the
    environment only to evaluate.
    """
    env, ids = factory.settings, _copies_open_at_once(factory.settings, schedule, trains=trains)
    if len(ids) == 1 and not (env.batched and env.num_envs > 1):
        return {}
    shared_state = env.shared_state
    if shared_state is None and env.resume == "restart":
        return {"schedule": _schedule_for_hardware(env, schedule, document)} if trains else {}
    if shared_state is None and can_be_tried(env):
        shared_state = _test_for_shared_state(factory, ids)
        may_be_limited = shared_state is None or (shared_state == "none" and len(ids) > 2)
        # Test how many copies of the environment can be open at once, except in two cases. With workers, a
        # limit in this process may not apply to theirs. With `max_restarts`, a failure to open a copy may be
        # temporary.
        is_counted = may_be_limited and not (env.num_workers or env.max_restarts)
        if is_counted and (limit := count_copies(factory, ids, _COUNTING_SECONDS)):
            # `shared_state` is left unset, so that a resumed run counts the copies again.
            cause = _Limit(limit[0], _limit_message(*limit), "free the licence or port that is lacking")
            return {"schedule": _schedule_within(cause, env, schedule, document, trains=trains)}
    found = {"shared_state": shared_state}
    if shared_state in (None, "none"):
        return {"env": found}
    if env.batched and env.strict and can_be_tried(env) and rows_share_state(factory):
        advice = (
            f"{finding(shared_state)} So do the copies inside this vector environment. Give the single "
            f"environment as env.level, without env.batched, or {_GIVE_EACH_ITS_OWN}."
        )
        raise document.error([Problem.at("env.level", advice)])
    if trains and not _allows_one_copy(env, shared_state):
        log.warning(
            "%s Each copy gets a process of its own (env.num_workers: %d), and evaluation plays one episode "
            "at a time.",
            finding("process"),
            env.num_envs,
        )
        return {"env": found | {"num_workers": env.num_envs}, "schedule": {"evaluation_envs": 1}}
    cause = _Limit(1, finding(shared_state), _GIVE_EACH_ITS_OWN)
    return {"env": found, "schedule": _schedule_within(cause, env, schedule, document, trains=trains)}


def _copies_open_at_once(env: EnvSettings, schedule: ScheduleSettings, *, trains: bool) -> list[CopyId]:
    """Returns an id for each copy of the environment that is open when the run has the most of them open.

    A batched environment counts as one copy.
    """
    episodes = min(1 if env.batched else schedule.evaluation_envs or 1, schedule.evaluation_episodes)
    training = [CopyId(n, RunPhase.TRAIN) for n in range(1 if env.batched or not trains else env.num_envs)]
    evaluating = [CopyId(n, RunPhase.TEST) for n in range(episodes)]
    return training + evaluating if trains and schedule.evaluate_every else max(training, evaluating, key=len)


def _test_for_shared_state(factory: EnvFactory, ids: list[CopyId]) -> Any:
    """Finds the value of `env.shared_state` by running two copies of the environment together.

    With `env.evaluation_kwargs`, the test also includes the last of `ids`, which is normally a copy that is
    made for evaluation.
    """
    if len(ids) == 1:  # a batched environment is one instance, and the test needs two
        ids = [*ids, CopyId(1, RunPhase.TRAIN)]
    third = ids[2:][-1:] if factory.settings.evaluation_kwargs else []
    return find_shared_state(factory, ids[:2] + third)


def _allows_one_copy(env: Any, shared_state: str | None) -> bool:
    return shared_state == "machine" or (shared_state == "process" and (env.batched or not can_be_sent(env)))


def _limit_message(count: int, error: str) -> str:
    copies = "1 copy" if count == 1 else f"{count} copies"
    return f"Only {copies} of the environment can be open at once, since one more failed with `{error}`."


def _asks_for_evaluations(schedule: ScheduleSettings, document: Document) -> str | None:
    """Returns the key with which the user asked for evaluations during training, or None."""
    if schedule.stop_at_return is not None:
        return "schedule.stop_at_return"
    is_planned = document.origin(("schedule", "evaluate_every")).source == AUTO
    return "schedule.evaluate_every" if document.value("schedule.evaluate_every") and not is_planned else None


def _schedule_within(
    limit: _Limit, env: EnvSettings, schedule: ScheduleSettings, document: Document, *, trains: bool
) -> dict[str, Any]:
    """Returns the changes to `schedule` that keep the open copies of the environment within `limit`.

    With `env.strict`, raises if the user explicitly asked for more copies than that.
    """
    most, reason, remedy = limit
    changes: dict[str, Any] = {}
    training = 0 if not trains else 1 if env.batched else env.num_envs
    if training > most:
        if env.strict:
            advice = f"{reason} Set this to {most}, or {remedy}."
            raise document.error([Problem.at("env.num_envs", advice)])
        log.warning("%s With env.num_envs: %d, what this run learns is wrong. Train anew.", reason, training)
    if trains and schedule.evaluate_every and training >= most:
        if env.strict and (key := _asks_for_evaluations(schedule, document)):
            advice = f"{reason} Evaluating during training needs one copy more. Remove this key, or {remedy}."
            raise document.error([Problem.at(key, advice)])
        log.warning("%s The run evaluates only at its end.", reason)
        changes = {"evaluate_every": 0, "stop_at_return": None}
    spare = most - training if schedule.evaluate_every and not changes else most
    if not env.batched and (schedule.evaluation_envs or 1) > spare:
        log.warning("%s Evaluation takes %d in place of schedule.evaluation_envs.", reason, spare)
        changes["evaluation_envs"] = spare
    return changes


def _schedule_for_hardware(
    env: EnvSettings, schedule: ScheduleSettings, document: Document
) -> dict[str, Any]:
    """Turns off evaluation during training, since its environment might drive the same hardware."""
    has_others = env.num_envs > 1 or env.index_kwarg or env.evaluation_kwargs
    if has_others or not schedule.evaluate_every or _asks_for_evaluations(schedule, document):
        return {}
    log.info(
        "With env.resume: restart, a second copy might drive the same real system, so the run evaluates "
        "only at its end. If copies are independent, set env.shared_state: none."
    )
    return {"evaluate_every": 0}


class Measured(NamedTuple):
    steps: int
    has_ended: bool


def found_episode_length(factory: EnvFactory, schedule: ScheduleSettings, agent: Any) -> Sections:
    """Measures an episode, and returns the resulting changes to a new run's preset.

    A long episode's length is recorded, so that other seeds and tuning trials need not measure it again.
    """
    env = factory.settings
    if not (_is_worth_measuring(env, schedule) and (measured := measure_episode(factory, schedule, agent))):
        return {}
    length = measured.steps if measured.has_ended else declared_time_limit(env)
    if length is None:
        return defaults_without_end(env, schedule, measured.steps)
    matters = is_long(
        length, schedule.total_steps / env.num_envs, may_stop_early=bool(schedule.budget_seconds)
    )
    return (
        {"env": {"episode_steps": length}} if matters and not is_trial(length, schedule.total_steps) else {}
    )


def defaults_without_end(env: EnvSettings, schedule: ScheduleSettings, steps_played: int) -> Sections:
    """Returns the defaults for when random play never finished an episode, and warns the user what to set."""
    if steps_played < LONGEST_EPISODE:
        if steps_played >= SHORT_CAP:
            log.warning(
                "No episode ended in %s steps of random play. If episodes do end, set env.episode_steps to "
                "their length, so that the run can meet all of one. If they never do, set "
                "env.max_episode_steps, since a score that is cut off decides nothing.",
                f"{steps_played:,}",
            )
        return {}
    # Evaluation needs no step limit if its episodes may end after all, or if it plays no episodes.
    if env.evaluation_kwargs or env.max_episode_steps or not schedule.evaluation_episodes:
        return {"env": {"episode_steps": 0}}
    limit = schedule.evaluation_step_limit or SHORT_CAP
    log.warning(
        "No episode ended in %s steps of random play, so evaluation cuts its episodes off at %s steps "
        "(schedule.evaluation_step_limit). Such a score decides no `best` checkpoint and no trial. To judge "
        "by episodes of that length, set env.max_episode_steps to %d.",
        f"{LONGEST_EPISODE:,}",
        f"{limit:,}",
        limit,
    )
    return {"env": {"episode_steps": 0}, "schedule": {"evaluation_step_limit": limit}}


def copies_to_try(
    factory: EnvFactory, schedule: ScheduleSettings, agent: Any, document: Document
) -> Iterator[dict[str, Any]]:
    """Yields overrides that increase `env.num_envs`, if episodes are too long to learn with one environment.

    The preferred override comes first. Yields nothing if the user has set `env.num_envs`.
    """
    env = factory.settings
    is_fixed = env.batched or env.resume == "restart" or given_instance(env.level) is not None
    is_chosen = document.value("env.num_envs") is not None
    if is_fixed or is_chosen or not forgets_earlier_parts(env, agent, schedule):
        return
    ids = [CopyId(number, RunPhase.TRAIN) for number in range(max(_COPY_COUNTS))] + [CopyId(0, RunPhase.TEST)]
    most = limit[0] if (limit := count_copies(factory, ids)) else len(ids)
    for copies in _COPY_COUNTS:
        if copies < most:
            yield {"env.num_envs": copies}
        elif copies == most and not document.value("schedule.evaluate_every"):
            yield {"env.num_envs": copies, "schedule.evaluate_every": 0}


def _is_worth_measuring(env: EnvSettings, schedule: ScheduleSettings) -> bool:
    if env.episode_steps is not None or env.resume == "restart":
        return False
    if schedule.total_steps <= ORDINARY_EPISODE or is_bundled(env):
        return False
    is_short = (declared_time_limit(env) or math.inf) <= LONG_EPISODE
    return env.num_envs > 1 or not (is_short or given_instance(env.level) is not None)


def _open_probe(factory: EnvFactory, seed: int) -> Probe | BatchProbe:
    if factory.settings.batched:
        return BatchProbe(factory)
    return Probe(factory, seed, in_worker=factory.needs_isolation)


def measure_episode(factory: EnvFactory, schedule: ScheduleSettings, agent: Any) -> Measured | None:
    """Plays one random episode until it ends or time runs out. Returns None if the environment fails."""
    env = factory.settings
    seconds, least_steps = _MEASURING_SECONDS, 0
    if schedule.budget_seconds:
        seconds = _MEASURING_SHARE * schedule.budget_seconds
    elif env.num_envs > 1 or isinstance(agent, RolloutAgentSettings):
        # In these runs the episode length affects learning, so measuring goes on past its time limit, for up
        # to as many steps as each process will take in training.
        least_steps = schedule.total_steps // (env.num_envs if env.batched else env.num_workers or 1)
    seed, steps = derive_seed(factory.seed, "episode length"), 0
    factory = factory.replace(seed=seed)
    with (
        without_side_effects(),
        globals_seeded(seed),
        contextlib.suppress(UserCodeError),  # training will hit the same failure and report it
        contextlib.closing(_open_probe(factory, seed)) as probe,
    ):
        episode_seed = derive_seed(seed, "episode", 0, 0)
        probe.reset(episode_seed)
        deadline = time.monotonic() + seconds
        while (
            not probe.is_over
            and steps < LONGEST_EPISODE
            and (steps < least_steps or time.monotonic() < deadline)
        ):
            # Each call to `skip` plays twice as many steps as the last, starting at 1, so that a slow
            # environment overruns the deadline only a little.
            steps += probe.skip(derive_seed(episode_seed, "skip", steps), min(steps + 1, SKIPPED_AT_ONCE))
        return Measured(steps, has_ended=probe.is_over)
    return None
