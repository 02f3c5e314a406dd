"""The values that a study may try, and drawing a trial's."""

import json
import math
from typing import Any

from coachlite.config.search import Dimension, setting_at, settings_by_key
from coachlite.config.sections import TuningParameters

# By key: `choices`, or `low`, `high`, `log` and `whole`. Studies store this.
Space = dict[str, dict[str, Any]]

# The default space has those of these keys that the agent has. A range reaches this far each way.
_FACTORS = {
    "agent.learning_rate": 10,
    "agent.batch_size": 4,
    "agent.updates_per_target_copy": 4,
    "agent.target_update_rate": 4,
}
_CHOICES: dict[str, list[Any]] = {
    "agent.discount": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "agent.gae_lambda": [0.8, 0.9, 0.95, 0.98],
    "agent.entropy_weight": [0.0, 0.001, 0.01, 0.05],
    "agent.clip_range": [0.1, 0.2, 0.3],
}


def search_space(parameters: TuningParameters) -> tuple[Space, dict[str, Any]]:
    """The space, and those of the preset's own values that lie in it."""
    settings = settings_by_key(parameters)
    space: Space = {}
    own_values = {}
    for key, dimension in (parameters.search or _default_search(settings)).items():
        setting = setting_at(key, settings)
        assert setting
        own = json.loads(json.dumps(setting.value, default=str))  # with lists for tuples
        if dimension.low is None or dimension.high is None:
            choices = list(dimension.choices or ())
            space[key] = {"choices": choices}
            if own in choices:
                own_values[key] = choices[choices.index(own)]  # as it is written there: 0 may be 0.0
            continue
        is_whole = setting.takes_whole_numbers(dimension)
        low, high = dimension.low, dimension.high
        if is_whole:
            low, high = math.ceil(low), math.floor(high)
        space[key] = {"low": low, "high": high, "log": dimension.log, "whole": is_whole}
        if isinstance(own, int | float) and low <= own <= high:
            own_values[key] = own
    return space, own_values


def _default_search(settings: dict[str, Any]) -> dict[str, Dimension]:
    search = {}
    for name in (*_FACTORS, *_CHOICES):
        key = f"{name}.from" if f"{name}.from" in settings else name  # a schedule keeps its shape
        value = settings[key].value if key in settings else None
        if not isinstance(value, int | float):
            continue
        if name in _CHOICES:
            search[key] = Dimension(choices=tuple(sorted({value, *_CHOICES[name]})))
        elif value:
            ceiling = max(value, 1.0) if name.endswith("_rate") else math.inf
            search[key] = Dimension(
                low=value / _FACTORS[name], high=min(value * _FACTORS[name], ceiling), log=True
            )
    if hidden := getattr(settings.get("network.hidden"), "value", None):
        widths = ([math.ceil(width * factor) for width in hidden] for factor in (0.5, 1, 2))
        search["network.hidden"] = Dimension(choices=tuple(widths))
    return search


def as_stored(space: Space, values: dict[str, Any]) -> dict[str, Any]:
    """Optuna stores no lists, so a choice is its JSON."""
    return {key: json.dumps(value) if "choices" in space[key] else value for key, value in values.items()}


def from_stored(space: Space, stored: dict[str, Any]) -> dict[str, Any]:
    return {key: json.loads(stored[key]) if "choices" in space[key] else stored[key] for key in space}


def draw(trial: Any, space: Space) -> dict[str, Any]:
    """A trial that was begun earlier keeps the values that it has."""
    for key, dimension in space.items():
        if "choices" in dimension:
            trial.suggest_categorical(key, list(dict.fromkeys(map(json.dumps, dimension["choices"]))))
        else:
            suggest = trial.suggest_int if dimension["whole"] else trial.suggest_float
            suggest(key, dimension["low"], dimension["high"], log=dimension["log"])
    return from_stored(space, trial.params)
