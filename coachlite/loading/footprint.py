"""Checks that a run fits into memory, since sizes that are each allowed can multiply to a huge total.

Every estimate is a lower bound, so a run that would fit is never refused.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from coachlite.config.agent import ReplayAgentSettings, RolloutAgentSettings, collection_period
from coachlite.config.document import Document, Problem
from coachlite.config.limits import MAX_SINGLE_COPIES
from coachlite.config.sections import LearnerSettings, ScheduleSettings
from coachlite.errors import PresetError
from coachlite.loading import sets
from coachlite.system.resources import shortage, spare_memory, usable_memory

log = logging.getLogger(__name__)

# Actual memory use may be this many times the estimate, because of targets, gradients and compiler buffers.
_OVERHEAD_FACTOR = 5
# Sizes in bytes.
_FLOAT = 4
_WEIGHT = 6 * _FLOAT  # one weight and its two Adam moments, plus a checkpoint's copy of all three
_COPY = 4000  # one copy of the smallest environment, with its wrappers and random generators
_WORKER = 20_000_000  # a worker process that has imported NumPy and Gymnasium


class _Need(NamedTuple):
    what: str
    size: float  # bytes
    keys: tuple[str, ...]  # the preset's keys that increase `size`


def footprint_problems(
    learner: LearnerSettings, schedule: ScheduleSettings, document: Document
) -> Iterator[Problem]:
    if learner.env and not learner.env.batched and learner.env.num_envs > MAX_SINGLE_COPIES:
        message = f"{learner.env.num_envs:,} is past the limit of {MAX_SINGLE_COPIES:,} without env.batched"
        yield Problem.at("env.num_envs", message)
        return
    slots = sets.size_keys(learner.spaces)
    needs = [
        *_networks(learner),
        *(need._replace(keys=need.keys + slots) for need in _data(learner, schedule)),
    ]
    total, spare = sum(need.size for need in needs), spare_memory()
    largest = max(needs, key=lambda need: need.size)
    keys = [key for key in largest.keys if document.value(key) is not None] or [largest.keys[0]]
    needing = f"mostly for {largest.what}, this needs {shortage(total, spare)}"
    if total > spare:
        yield Problem.at(keys[0], f"{needing}; lower {' or '.join(keys)}")
    elif total * _OVERHEAD_FACTOR > spare:
        log.warning("Memory may run out: %s. If it does, lower %s.", needing, " or ".join(keys))


def require_room_for_workers(env: Any, cluster: str | None) -> None:
    """Raises if the worker processes would not fit into this machine's memory.

    This is separate from loading, since only the command knows whether the workers run on a cluster.
    """
    workers = env.num_workers if env and not cluster else 0
    if workers * _WORKER > usable_memory():
        raise PresetError(
            f"env.num_workers: {workers:,} processes need {shortage(workers * _WORKER, usable_memory())}. "
            "Each can step many copies, so there is no use in more workers than cores."
        )


def _count(settings: Any, key: str, otherwise: int = 1) -> int:
    """Returns the key's value if it is an int, else `otherwise`. A user's agent may give it another type."""
    return value if type(value := getattr(settings, key, None)) is int else otherwise


def _batch_rows(learner: LearnerSettings) -> int:
    agent = learner.agent
    if isinstance(agent, RolloutAgentSettings) and learner.env:
        rollout = collection_period(agent, learner.env.num_envs)
        return rollout // -(-rollout // _count(agent, "batch_size", rollout))  # split into equal minibatches
    return _count(agent, "batch_size")


def _networks(learner: LearnerSettings) -> Iterator[_Need]:
    agent, network, actions = learner.agent, learner.network, learner.spaces.actions
    is_continuous, rows = actions.kind == "continuous", _batch_rows(learner)
    inputs = learner.spaces.observations.shape[0] if network.torso == "dense" else 1
    per_action = _count(agent, "atoms") * _count(agent, "quantiles") * _count(agent, "heads")
    choices = 1 if is_continuous else sets.choices_scored_at_once(learner.spaces)
    outputs = _count(agent, "key_size", per_action * choices)
    memory = _count(network, "recurrent_size") if getattr(network, "recurrent", False) else 0
    names_critics = hasattr(network, "critic_dropout") or hasattr(network, "critic_hidden")
    has_critic = is_continuous if names_critics else hasattr(agent, "gae_lambda")
    critics = _count(agent, "critics", int(has_critic and not memory))
    critic_hidden = getattr(network, "critic_hidden", None) or network.hidden

    def weights(hidden: tuple[int, ...], outputs: int) -> int:
        return sum(a * b for a, b in itertools.pairwise([inputs, *hidden, memory or outputs])) + 4 * memory**2

    sizes = ("agent.atoms", "agent.quantiles", "agent.heads", "agent.critics", "agent.key_size")
    widths = (
        "network.hidden",
        "network.critic_hidden",
        "network.item_hidden",
        "network.recurrent_size",
        *sizes,
    )
    own, each_critic = (1, outputs) if critics else (outputs, 1)
    count = weights(network.hidden, own) + critics * weights(critic_hidden, each_critic)
    count += sets.encoder_weights(learner.spaces, network.item_hidden)
    yield _Need(f"{count:,} weights", count * _WEIGHT, widths)

    # Backpropagation keeps every layer's output for every row of the minibatch.
    passes = max(critics, 1) * (_count(agent, "action_samples") if is_continuous else 1)
    values = rows * passes * (sum(critic_hidden) + 4 * memory + outputs)
    batch = ("agent.batch_size", "agent.rollout_steps_per_env", "agent.action_samples")
    yield _Need(f"an update on {rows:,} transitions", values * _FLOAT, batch + widths)

    if entries := _count(agent, "entries_per_action", 0) * actions.size:
        # NEC stores a key for each entry, and computes its distance to every row of a minibatch.
        size = entries * (outputs + rows) * _FLOAT
        keys = ("agent.entries_per_action", "agent.key_size", "agent.batch_size")
        yield _Need(f"searching {entries:,} entries", size, keys)


def _data(learner: LearnerSettings, schedule: ScheduleSettings) -> Iterator[_Need]:
    agent, env, observations = learner.agent, learner.env, learner.spaces.observations
    observation = observations.shape[0] * observations.dtype().itemsize
    transition = 2 * observation + 4 * _FLOAT
    if not (env and isinstance(agent, ReplayAgentSettings | RolloutAgentSettings)):
        rows = _batch_rows(learner)
        yield _Need(f"a minibatch of {rows:,} transitions", rows * transition, ("agent.batch_size",))
        return
    each_copy = observation + (0 if env.batched else _COPY)
    yield _Need(f"{env.num_envs:,} copies", env.num_envs * each_copy, ("env.num_envs",))
    evaluating = min(schedule.evaluation_envs or 1, schedule.evaluation_episodes)
    yield _Need(f"{evaluating:,} copies that evaluate", evaluating * each_copy, ("schedule.evaluation_envs",))
    steps = collection_period(agent, env.num_envs)
    if isinstance(agent, RolloutAgentSettings):
        keys = ("agent.rollout_steps_per_env", "env.num_envs")
        yield _Need(f"a rollout of {steps:,} steps", steps * transition, keys)
        orders = steps * agent.epochs
        yield _Need(f"{agent.epochs:,} orders of the rollout", 2 * orders * _FLOAT, ("agent.epochs", *keys))
    else:
        yield _Need(f"the {steps:,} steps between updates", steps * transition, ("agent.train_every",))
        rows = agent.updates_per_train * agent.batch_size
        keys = ("agent.batch_size", "agent.updates_per_train")
        yield _Need(f"the {rows:,} transitions of a round of updates", rows * transition, keys)
        if isinstance(offsets := getattr(agent, "offsets", None), tuple) and offsets:
            ahead = rows * offsets[-1]
            yield _Need(f"looking at {ahead:,} later steps", ahead * 4 * _FLOAT, ("agent.offsets", *keys))
