"""The defaults that depend on the rest of the preset: its units, its copies and its length."""

import math
from typing import Any

import numpy as np

from coachlite.agents.registry import AGENTS
from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import Document, merge
from coachlite.config.registry import is_bundled
from coachlite.config.schedules import schedules_in
from coachlite.config.sections import ScheduleSettings, TuningParameters
from coachlite.config.settings import validate
from coachlite.environments.levels import ATARI
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.images import FLAT_TORSOS
from coachlite.loading.atari import atari_defaults
from coachlite.loading.stored import Sections, StartingPoint
from coachlite.loading.torso import torso_defaults
from coachlite.loading.units import (
    is_chosen,
    only_in_reward_units,
    reasons_for_raw_units,
)

_LEAST_ROLLOUTS = 10  # so that whole rollouts end within a tenth of `total_steps`
_ROLLOUT_STEPS = 1024  # over all copies, unless the agent wants more of a single one
_CAPACITY_WITH_SETS = 100_000


class Defaults:
    """`sections` are for what the preset leaves out, and `env` is its settings with normalisation settled."""

    def __init__(
        self,
        document: Document,
        agent_class: Any,
        draft: TuningParameters,
        *,
        spaces: Spaces,
        torso: str,
        start: StartingPoint | None,
    ) -> None:
        env = self.env = draft.env
        self.notice: str | None = None
        self.sections: Sections = agent_class.defaults(spaces)
        self.scales_rewards = False  # so that values are near 1
        name = str(AGENTS.canonical(document.data["agent"]["type"]))
        offline_policy = start and start.offline_policy(name)
        is_bytes = spaces.observations.dtype is np.uint8
        if agent_class.learns_offline:  # its own section normalises
            self._normalize(normalize_observation=False, normalize_reward=False)
            if is_bundled(agent_class) and ":" not in torso:
                self._add({"agent": {"normalize_observation": not is_bytes}})
        elif env:
            inherited = start.normalizes_in_env() if start else {}
            if offline_policy:  # the critics begin anew
                inherited.pop("normalize_reward", None)
            self._normalize(**inherited)
            reasons = list(reasons_for_raw_units(document, agent_class, self.sections, torso))
            on_by_default = {"normalize_observation": not is_bytes, "normalize_reward": True}
            if reasons and (off := [key for key, on in on_by_default.items() if on and self._is_open(key)]):
                self.notice = _raw_units_notice(off, reasons)
            self._normalize(**{key: on and not reasons for key, on in on_by_default.items()})
            self.scales_rewards = self.env.normalize_reward and draft.normalization == "relative"
        if env and env.type == ATARI.name:
            self._add_atari(atari_defaults(name, self._checked_schedule(document).total_steps))
        if self.scales_rewards:
            scaled = _suiting(document, agent_class.normalized_defaults(spaces))
            if not is_bundled(agent_class):  # what its author chose stands
                scaled = merge(only_in_reward_units(scaled), self.sections)
            self._add(scaled)
        if draft.self_play:
            self._add(_for_self_play(agent_class, spaces))
        self._add({"network": torso_defaults(torso, agent_class)})
        if spaces.observations.sets:  # replay holds their padding too
            self._add({"memory": {"capacity": _CAPACITY_WITH_SETS} | self.sections.get("memory", {})})
        if spaces.actions.selects is not None:  # the hidden layers run once for each item
            self._add({"network": {"hidden": [64, 64]} | self.sections["network"]})
        usual_hidden = document.value("network.hidden") or self.sections["network"].get(
            "hidden", agent_class.NetworkSettings.model_fields["hidden"].default
        )
        if start:
            self._add(start.defaults(agent_class))

        checked = self._checked_schedule(document)
        self.total_steps = checked.total_steps
        self._add({"schedule": {"heatup_steps": min(checked.heatup_steps, self.total_steps // 4)}})
        if offline_policy:
            # A critic with layers of its own has no need of the offline policy's sizes.
            is_apart = torso in FLAT_TORSOS and not document.value("network.recurrent")
            self._add(offline_policy.defaults(name, self.total_steps, usual_hidden if is_apart else None))
        if (env := self.env) and issubclass(agent_class.Settings, RolloutAgentSettings):
            key = "rollout_steps_per_env"
            usual = self.sections.get("agent", {}).get(key, agent_class.Settings.model_fields[key].default)
            if isinstance(usual, int):
                least = max(agent_class.least_rollout_steps, steps_needed(document, env.num_envs))
                self._add({"agent": {key: _rollout_steps(usual, least, env.num_envs, self.total_steps)}})

    def _checked_schedule(self, document: Document) -> ScheduleSettings:
        given = document.data.get("schedule")
        schedule = self.sections.get("schedule", {}) | (given if isinstance(given, dict) else {})
        return validate(ScheduleSettings, schedule, (), []) or ScheduleSettings()

    def _add_atari(self, sections: Sections) -> None:
        left_out = {
            key: value
            for key, value in sections.pop("env", {}).items()
            if key not in self.env.model_fields_set
        }
        self.env = self.env.model_copy(update=left_out)
        self._add(sections)

    def _add(self, sections: Sections) -> None:
        self.sections |= {name: self.sections.get(name, {}) | values for name, values in sections.items()}

    def _is_open(self, key: str) -> bool:
        return self.env is not None and getattr(self.env, key) is None

    def _normalize(self, **values: bool) -> None:
        if settled := {key: value for key, value in values.items() if self._is_open(key)}:
            self.env = self.env.model_copy(update=settled)

    def fitted_exploration(self, exploration: Any) -> Any:
        """With default schedules that leave half of the run for using what was found."""
        values = dict(exploration) | (
            getattr(exploration, "for_scaled_rewards", {}) if self.scales_rewards else {}
        )
        half = max(self.total_steps // 2, 1)
        for key, schedule in schedules_in(values.items()).items():
            values[key] = schedule.model_copy(update={"steps": schedule.steps and min(schedule.steps, half)})
        left_out = values.keys() - exploration.model_fields_set
        return exploration.model_copy(update={key: values[key] for key in left_out})


def _for_self_play(agent_class: Any, spaces: Spaces) -> Sections:
    """Entropy damps a policy's cycling (Rudolph et al., 2025), and one game's result says little."""
    is_mixed = "entropy_weight" in agent_class.Settings.model_fields and spaces.actions.kind != "continuous"
    return {"agent": {"entropy_weight": 0.2} if is_mixed else {}, "schedule": {"evaluation_episodes": 100}}


def _suiting(document: Document, defaults: Sections) -> Sections:
    """Without what the preset's own keys rule out."""
    widths, search = [document.value("network.hidden")], document.data.get("search")
    if isinstance(search, dict) and isinstance(searched := search.get("network.hidden"), dict):
        widths += choices if isinstance(choices := searched.get("choices"), list) else []
    if [] in widths or () in widths:
        defaults.get("network", {}).pop("dueling", None)  # there is no layer to split
    ratio = "train_every", "updates_per_train"  # one of them alone is meant against the other's plain default
    if any(is_chosen(document, f"agent.{key}") for key in ratio):
        defaults["agent"] = {
            key: value for key, value in defaults.get("agent", {}).items() if key not in ratio
        }
    rate = defaults.get("agent", {}).get("learning_rate")
    if isinstance(search, dict) and "agent.learning_rate" in search and isinstance(rate, dict):
        defaults["agent"]["learning_rate"] = rate["from"]  # a number, so that the first trial can have it
    return defaults


def steps_needed(document: Document, num_envs: int) -> int:
    """Of each copy, for the sequences and the minibatches that the preset asks for."""
    sequence, batch = (document.value(key) for key in ("network.sequence_steps", "agent.batch_size"))
    return max(
        sequence if type(sequence) is int else 0, math.ceil(batch / num_envs) if type(batch) is int else 0
    )


def _rollout_steps(usual: int, least: int, num_envs: int, total_steps: int) -> int:
    """A shortened rollout is a power of two, which a recurrent policy's sequences divide."""
    for_copies = max(max(usual, _ROLLOUT_STEPS) // num_envs, 2 ** (least - 1).bit_length())
    most = min(for_copies, total_steps // (_LEAST_ROLLOUTS * num_envs))
    return usual if usual <= most else max(2 ** max(most.bit_length() - 1, 0), 2 // num_envs)


def _raw_units_notice(keys: list[str], reasons: list[str]) -> str:
    names = " and ".join(f"env.{key}" for key in keys)
    return (
        f"This preset works in the environment's own units, since {' and '.join(reasons)}. So {names} "
        f"{'are' if keys[1:] else 'is'} off. Unless observations and rewards are near 1, set "
        f"{'them' if keys[1:] else 'it'} to true."
    )
