"""Which settings may differ when a run is resumed."""

import logging
from collections.abc import Iterator
from typing import Any

from coachlite.config.document import KeyPath, Problem, dotted
from coachlite.config.objects import may_be_same
from coachlite.config.schedules import Schedule
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Settings

log = logging.getLogger(__name__)

# None of these makes what is stored mean something else.
MAY_CHANGE = (
    "imports",
    "callbacks",
    "expect",
    "search",
    "visualization",
    "compute",
    # The checksum tells whether these still give the same data.
    "dataset.path",
    "dataset.columns",
    "dataset.decimal",
    "env.num_workers",
    "env.resume",
    "env.max_restarts",
    "env.step_timeout",
    "env.check_spaces",
    "env.strict",
    "env.shared_state",
    "env.info_keys",
    "env.kpis",
    "env.evaluation_kwargs",
    "memory.check_rewards",
    "schedule.total_steps",
    "schedule.evaluate_every",
    "schedule.evaluation_episodes",
    "schedule.evaluation_epsilon",
    "schedule.evaluation_envs",
    "schedule.evaluation_share",
    "schedule.evaluation_step_limit",
    "schedule.verdict",
    "schedule.checkpoint_every",
    "schedule.keep_checkpoints",
    "schedule.log_every",
    "schedule.stop_at_return",
    "schedule.max_seconds",
    "schedule.budget_seconds",
    "schedule.stop_at_step",
)


def conflicts(stored: TuningParameters, given: TuningParameters) -> Iterator[Problem]:
    for path, was, now in _differences(stored.to_preset(), given.to_preset(), ()):
        if path == ("schedule", "total_steps") and now < was:
            yield Problem(
                path, f"the run has {was:,}, and resuming can raise that but not lower it to {now:,}"
            )
        elif not any(dotted(path[:depth]) in MAY_CHANGE for depth in (1, 2)):
            yield Problem(
                path,
                f"the run has {was!r}, and resuming cannot change that to {now!r}. "
                "To go on from its weights with other settings, start a new run with --init-from.",
            )


def announce_changes(stored: TuningParameters, given: TuningParameters) -> None:
    if given.compute != stored.compute:
        log.warning(
            "The run had compute: %s. With %s, sums may round differently.", stored.compute, given.compute
        )
    total = given.schedule.total_steps
    if total > stored.schedule.total_steps:
        stretched = [
            name
            for section in ("agent", "exploration", "memory")
            for name in _whole_run_schedules(section, getattr(given, section))
        ]
        effect = (
            "These schedules now stretch over all of them, so they step back towards their start: "
            f"{', '.join(stretched)}."
        )
        log.info(
            "Extending the run to %s steps. %s", f"{total:,}", effect if stretched else "No schedule changes."
        )


def _whole_run_schedules(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Schedule):
        if value.steps is None:
            yield name
    elif isinstance(value, Settings):
        for key, inner in value:
            yield from _whole_run_schedules(f"{name}.{key}", inner)


def _differences(stored: Any, given: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(stored, dict) and isinstance(given, dict):
        if len(path) == 1 and stored.get("type") != given.get("type"):
            yield (*path, "type"), stored.get("type"), given.get("type")
            return
        for key in stored | given:
            yield from _differences(stored.get(key), given.get(key), (*path, key))
    elif not may_be_same(stored, given):
        yield path, stored, given
