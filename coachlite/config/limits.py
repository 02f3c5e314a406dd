"""The upper limits on the sizes in a preset. `docs/limits.md` lists them.

The limits are listed by key, so they hold for every agent and can be checked before anything is imported.
A count that allocates no memory, such as `schedule.total_steps`, needs no limit.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from coachlite.config.document import Document, Problem

MAX_EPISODES = 10_000_000
MAX_ENTRIES = 1024  # the most entries in a list of sizes, such as `network.hidden`
MAX_PIXELS = 100_000_000  # in one observed image, after resizing and frame stacking
MAX_SINGLE_COPIES = 131_072
_WIDTH = 131_072
_INT64 = 2**63 - 1  # the limit for counts that are stored in TensorFlow integers

LIMITS = {
    "env.num_envs": 1_048_576,
    "env.num_workers": 4096,
    "env.frame_skip": 10_000_000,
    "env.max_buttons_pressed": 100,
    "env.max_items": 100_000,
    "network.hidden": _WIDTH,
    "network.critic_hidden": _WIDTH,
    "network.item_hidden": _WIDTH,
    "network.recurrent_size": _WIDTH,
    "agent.key_size": _WIDTH,
    "agent.batch_size": 100_000_000,
    "agent.train_every": 100_000_000,
    "agent.rollout_steps_per_env": 100_000_000,
    "agent.entries_per_action": 100_000_000,
    "agent.updates_per_train": 1_000_000,
    "agent.epochs": 100_000,
    "agent.n_step": 100_000,
    "agent.offsets": 100_000,
    "agent.action_samples": 100_000,
    "agent.atoms": 10_000,
    "agent.quantiles": 10_000,
    "agent.heads": 10_000,
    "agent.critics": 1000,
    "agent.updates_per_target_copy": _INT64,
    "agent.updates_per_policy_update": _INT64,
    "agent.renorm_warmup_updates": _INT64,
    "schedule.evaluation_episodes": MAX_EPISODES,
    "self_play.pool": 10_000,
    "compute.threads": 1024,
}


def past_limits(document: Document) -> Iterator[Problem]:
    for key, limit in LIMITS.items():
        sizes = _sizes(document.value(key))
        if len(sizes) > MAX_ENTRIES:
            yield Problem.at(key, f"this has {len(sizes):,} entries, and the limit is {MAX_ENTRIES:,}")
        elif (largest := max(sizes, default=0)) > limit:
            yield Problem.at(key, f"{_shown(largest)} is past the limit of {limit:,}")
    sides = _sizes(document.value("env.filters.resize"))
    pixels = math.prod(sides + _sizes(document.value("env.filters.frame_stack")))
    if sides and pixels > MAX_PIXELS:
        yield Problem.at(
            "env.filters.resize",
            f"with frame_stack, this is {_shown(pixels)} pixels, and the limit is {MAX_PIXELS:,}",
        )


def _sizes(value: Any) -> list[float]:
    """Returns the numbers in a value or a list. Skips anything else, which validation reports later."""
    sizes = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            sizes.append(entry if type(entry) is int and entry < 1e30 else float(entry))
    return sizes


def _shown(size: float) -> str:
    return f"{size:,.0f}" if size < 1e15 else f"{size:g}"
