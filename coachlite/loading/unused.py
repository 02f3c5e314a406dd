"""Keys that a preset sets, and that the rest of it leaves with no effect."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coachlite.config.agent import RolloutAgentSettings, collection_period
from coachlite.config.document import Document
from coachlite.config.network import LEAST_WIDTH_TO_REDUCE
from coachlite.config.registry import is_bundled
from coachlite.config.sections import TuningParameters
from coachlite.loading.stored import Sections

log = logging.getLogger(__name__)

Reasons = Iterator[tuple[str, str]]  # keys, with spaces between them, and why they do nothing


def warn_of_unused_keys(
    agent_class: type, parameters: TuningParameters, document: Document, defaults: Sections
) -> None:
    """Not of a key at its default, since a resolved preset names them all."""
    of_algorithm = (_of_agent, _of_precision) if is_bundled(agent_class) else ()  # another may use any key
    for reasons in (*of_algorithm, _of_normalization, _of_sets, _of_dataset, _of_schedule):
        for keys, reason in reasons(parameters):
            for key in keys.split():
                if document.value(key) is not None and not _is_default(parameters, key, defaults):
                    log.warning("%s has no effect, since %s.", key, reason)


def _is_default(parameters: TuningParameters, key: str, defaults: Sections) -> bool:
    section, name = key.split(".")
    settings = getattr(parameters, section)
    if settings is None or name not in type(settings).model_fields:
        return True
    usual = defaults.get(section, {}).get(name, type(settings).model_fields[name].default)
    return getattr(settings, name) == usual or settings.model_dump()[name] == usual


def _of_agent(parameters: TuningParameters) -> Reasons:
    agent, network, memory = parameters.agent, parameters.network, parameters.memory
    if not parameters.spaces.actions.continuous:
        keys = "initial_log_std bound_weight action_samples initial_temperature target_entropy_per_dimension"
        yield " ".join(f"agent.{key}" for key in keys.split()), "the actions are discrete"
    elif not parameters.spaces.actions.is_bounded:
        yield "agent.bound_weight", "not all of the actions are bounded"
    if not getattr(network, "recurrent", True):
        yield "network.recurrent_size network.sequence_steps", "network.recurrent is false"
    if not (network.hidden or getattr(network, "critic_hidden", None)) and network.torso == "dense":
        keys = "network.activation network.layer_norm network.critic_layer_norm network.critic_dropout"
        yield keys, "there is no hidden layer"
    elif network.layer_norm:
        yield "network.critic_layer_norm", "network.layer_norm covers the critics too"
    if isinstance(agent, RolloutAgentSettings) and agent.batch_size:
        rollout = collection_period(agent, parameters.env.num_envs)
        if agent.batch_size > rollout:
            yield "agent.batch_size", f"a whole rollout has only {rollout:,} steps"
    if getattr(agent, "neighbors", 0) > getattr(agent, "entries_per_action", 0):
        yield "agent.neighbors", "there are fewer entries_per_action"
    if getattr(memory, "priority_exponent", None) == 0:
        yield "memory.importance_exponent", "memory.priority_exponent is 0"
    if getattr(memory, "relabel_probability", None) == 0:
        yield "memory.strategy", "memory.relabel_probability is 0"


def _of_precision(parameters: TuningParameters) -> Reasons:
    agent, network, spaces = parameters.agent, parameters.network, parameters.spaces
    if network.torso != "dense":
        return
    if getattr(network, "noisy", False):
        yield "compute.precision", "noisy layers always work in float32"
        return
    # No narrower than any first layer's input or last layer's output, so that the warning is never wrong.
    inputs = spaces.observations.shape[0] + spaces.actions.size + spaces.measurements_size
    for_each_action = [getattr(agent, key, 2) for key in ("atoms", "quantiles", "heads", "key_size")]
    for_each_action.append(len(getattr(agent, "offsets", ())) * max(spaces.measurements_size, 1))
    outputs = spaces.actions.size * max(*for_each_action, spaces.actions.size)
    stacks: list[Any] = [list(network.hidden), list(getattr(network, "critic_hidden", None) or ())]
    if getattr(network, "dueling", False) or hasattr(agent, "offsets"):
        stacks[0][-1] *= 2  # one layer holds both streams
    layers = (pair for hidden in stacks for pair in itertools.pairwise([inputs, *hidden, outputs]))
    if all(min(pair) < LEAST_WIDTH_TO_REDUCE for pair in layers):
        yield "compute.precision", f"no layer has {LEAST_WIDTH_TO_REDUCE} inputs and as many outputs"


def _of_normalization(parameters: TuningParameters) -> Reasons:
    if parameters.normalization == "absolute":
        yield "env.sparse_observation", "normalization is absolute"


def _of_sets(parameters: TuningParameters) -> Reasons:
    if not parameters.spaces.observations.sets:
        yield "env.max_items network.item_hidden", "the observation has no Sequence"


def _of_dataset(parameters: TuningParameters) -> Reasons:
    if parameters.dataset and parameters.env:
        yield "dataset.actions dataset.action_low dataset.action_high", "env decides the actions"
    if parameters.dataset and Path(parameters.dataset.path).is_dir():
        yield "dataset.columns dataset.decimal dataset.ending dataset.reused_ids", "the data is no CSV file"


def _of_schedule(parameters: TuningParameters) -> Reasons:
    if parameters.env is None:
        keys = "schedule.evaluation_episodes schedule.evaluation_step_limit visualization.record_video_every"
        yield f"{keys} visualization.render", "there is no env"
    elif not parameters.schedule.evaluation_episodes:
        yield "expect.min_return", "schedule.evaluation_episodes is 0"
    if not parameters.visualization.record_video_every:
        yield "visualization.video_path", "visualization.record_video_every is 0"
