"""Defaults that depend on other settings: reward units, environment copies, run length and network size."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from coachlite.config import imports
from coachlite.config.agent import ReplayAgentSettings, RolloutAgentSettings
from coachlite.config.document import Document, Problem, Sections, merge
from coachlite.config.registry import is_bundled
from coachlite.config.sections import ComputeSettings, LearnerSettings, ScheduleSettings
from coachlite.config.settings import schedules_in, validate
from coachlite.environments.levels import ATARI, MINATAR, simulator_of
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import FLAT_TORSOS, LEAST_SIDE, is_image, layout_for
from coachlite.errors import PresetError
from coachlite.loading import sets
from coachlite.loading.registries import AUTO, asks_for_auto
from coachlite.loading.stored import StartingPoint
from coachlite.loading.validation import Validator
from coachlite.networks.size import work_of
from coachlite.system.resources import usable_cores

# For each torso, the width of the dense layer after the convolutions, as in the paper that describes it.
_HIDDEN = {"nature": 512, "impala": 256, "small": 128, "board": 64}
_TORSO_INPUTS = {
    "nature": "an image of at least {0} by {0}".format(LEAST_SIDE["nature"]),
    "impala": "an image",
    "small": "a grid, such as a Box of two or three axes",
    "board": "a grid, such as a Box of two or three axes",
}


# A run has at least this many rollouts, so that the last one overshoots `total_steps` by at most a tenth.
_LEAST_ROLLOUTS = 10
# A default rollout is shortened to about this many steps, summed over all copies of the environment. If the
# agent's default `rollout_steps_per_env` is larger, that number is the limit instead.
_ROLLOUT_STEPS = 1024
# Extra threads speed up an update once a minibatch's forward pass has this many multiplications.
_WORK_FOR_THREADS = 8_000_000
_MOST_THREADS = 4
# These keys have values in the reward's units, so setting one of them turns normalisation off by default.
# Each key maps to the values that leave normalisation on, because they mean the same in any unit.
_KEYS_IN_REWARD_UNITS: dict[str, tuple[Any, ...]] = {
    "env.filters.reward_scale": (1,),
    "env.filters.reward_clip": (),
    "agent.v_min": (),
    "agent.v_max": (),
    "agent.initial_temperature": (),
    "agent.prior_scale": (0,),
    "exploration.temperature": (),
    "exploration.distillation.weight": (0, 1),  # 0 and 1 only switch the bonus off and on
}


def _has_large_images(spaces: Spaces | None) -> bool:
    parts = spaces.observations.parts if spaces else ()
    return any(part["kind"] == "image" and is_image(part, LEAST_SIDE["nature"]) for part in parts)


def has_grid(spaces: Spaces) -> bool:
    return any(layout_for("small", part) for part in spaces.observations.parts)


def chosen_torso(document: Document, spaces: Spaces | None, start: StartingPoint | None) -> str:
    """Returns the preset's torso, or else the `--init-from` run's, or else one that suits the observation."""
    torso = str(document.value("network.torso") or (start and start.torso) or "auto")
    torso = torso if ":" in torso else torso.lower()
    if torso != "auto":
        return torso
    is_auto = asks_for_auto(document) or document.origin(("agent", "type")).source == AUTO
    # Auto chooses the torso from the spaces alone, and never from the environment's name.
    level = None if is_auto else document.value("env.level")
    if spaces and isinstance(level, str) and simulator_of(level) is MINATAR and has_grid(spaces):
        return "small"
    return "nature" if _has_large_images(spaces) else sets.flat_torso(spaces)


def torso_defaults(torso: str, spec: Any) -> dict[str, Any]:
    if torso not in _HIDDEN:
        return {}
    # With continuous actions, a Q-network joins the action to the torso's output. It needs its usual hidden
    # layers to combine the two, so `hidden` is left alone.
    return {"activation": "relu"} | ({} if spec.needs_bounded_actions else {"hidden": [_HIDDEN[torso]]})


def torso_problems(torso: str, spaces: Spaces, env: Any) -> Iterator[Problem]:
    observations = spaces.observations
    if problem := sets.torso_problem(torso, observations):
        yield problem
    elif ":" in torso:
        try:
            imports.resolve(torso)
        except PresetError as error:
            yield Problem.at("network.torso", str(error))
    elif torso in LEAST_SIDE:
        frame_stack = env.filters.frame_stack if env else 1
        fitting = [
            name
            for name in LEAST_SIDE
            if any(layout_for(name, part, frame_stack) for part in observations.parts)
        ]
        if torso not in fitting:
            stacked = ", whose first axis is the stack of frames" if frame_stack > 1 else ""
            others = f"{' or '.join(fitting)} takes that, and " if fitting else ""
            yield Problem.at(
                "network.torso",
                f"{torso} needs {_TORSO_INPUTS[torso]}, but there is {observations}{stacked}; "
                f"{others}{sets.flat_torso(spaces)} takes anything",
            )


def with_frames(document: Document, spaces: Spaces, start: StartingPoint | None) -> Spaces:
    """Returns the spaces with `framed` set if a CNN reads their images, so that replay stores them as bytes.

    The exception is Hindsight replay on an observation of only images, since its goals must be floats.
    """
    torso = chosen_torso(document, spaces, start)
    kinds = {part["kind"] for part in spaces.observations.parts}
    relabels = "hindsight" in str(document.value("memory.type")).lower()
    # A small grid of bytes often holds counts or codes far below 255, so it is standardised like a vector.
    has_images = (
        _has_large_images(spaces)
        if torso in ("small", "board")
        else torso not in FLAT_TORSOS and "image" in kinds
    )
    framed = has_images and not (relabels and len(kinds) == 1)
    return dataclasses.replace(spaces, observations=spaces.observations.replace(framed=framed))


class Defaults:
    """Works out an agent's defaults.

    `sections` holds the default values by section. `env` is the `env` section with `normalize_*` filled in.
    """

    def __init__(
        self, validator: Validator, spec: Any, env: Any, spaces: Spaces, torso: str, normalization: str
    ) -> None:
        document, start, name = validator.document, validator.start, validator.type_of("agent")
        self.env = env
        self.sections: Sections = spec.defaults(spaces)
        self.scales_rewards = False  # whether rewards are normalised, so that returns are near 1
        offline_policy = start and start.offline_policy(name)
        is_bytes = spaces.observations.dtype is np.uint8
        if spec.learns_offline:  # an offline agent has its `normalize_*` keys in `agent`, not in `env`
            self._normalize(normalize_observation=False, normalize_reward=False)
            if is_bundled(spec) and ":" not in torso:
                self._add({"agent": {"normalize_observation": not is_bytes}})
        elif env:
            inherited = start.normalizes_in_env() if start else {}
            if offline_policy:  # the critics start untrained, so they need not keep the old reward scale
                inherited.pop("normalize_reward", None)
            self._normalize(**inherited)
            reasons = list(_reasons_for_raw_units(document, spec, self.sections, torso))
            on_by_default = {"normalize_observation": not is_bytes, "normalize_reward": True}
            if reasons and (off := [key for key, on in on_by_default.items() if on and self._is_unset(key)]):
                validator.notices.append((logging.INFO, _raw_units_notice(off, reasons)))
            self._normalize(**{key: on and not reasons for key, on in on_by_default.items()})
            self.scales_rewards = self.env.normalize_reward and normalization == "relative"
        if env and env.type == ATARI.name:
            self._add_atari(atari_defaults(name, self._checked_schedule(document).total_steps))
        if self.scales_rewards:
            scaled = _without_conflicts(document, spec.normalized_defaults(spaces))
            # A user's agent takes only those defaults in `scaled` that are in reward units, and the defaults
            # that it declares itself take precedence.
            self._add(scaled if is_bundled(spec) else merge(_only_in_reward_units(scaled), self.sections))
        # Self-play adds defaults of its own. Each applies only if this agent has the key.
        for_team = validator.defaults.get("agent", {})
        self._add(
            {"agent": {key: for_team[key] for key in for_team.keys() & spec.Settings.model_fields.keys()}}
        )
        self._add({"schedule": validator.defaults.get("schedule", {})})
        self._add({"network": torso_defaults(torso, spec)})
        self.sections = merge(sets.defaults(spaces), self.sections)
        usual_hidden = document.value("network.hidden") or self._default_of(
            "network", "hidden", spec.NetworkSettings
        )
        if start:
            self._add(start.defaults(spec))

        checked = self._checked_schedule(document)
        self.total_steps = checked.total_steps
        self._add({"schedule": {"heatup_steps": min(checked.heatup_steps, self.total_steps // 4)}})
        if offline_policy:
            # If the critic shares no layers with the actor, it keeps its usual layer widths. Only the actor
            # must match the offline policy.
            is_apart = torso in FLAT_TORSOS and not document.value("network.recurrent")
            self._add(offline_policy.defaults(name, self.total_steps, usual_hidden if is_apart else None))
        # The dataset fills replay, so no heat-up steps of random play are needed.
        if document.data.get("dataset") is not None:
            self._add({"schedule": {"heatup_steps": 0}})
        if issubclass(spec.Settings, ReplayAgentSettings):
            self.sections = merge({"memory": {"type": "Uniform"}}, self.sections)
        if env and issubclass(spec.Settings, RolloutAgentSettings):
            key, num_envs = "rollout_steps_per_env", self.env.num_envs
            if isinstance(usual := self._default_of("agent", key, spec.Settings), int):
                least = max(spec.least_rollout_steps, steps_needed(document, num_envs))
                self._add({"agent": {key: _rollout_steps(usual, least, num_envs, self.total_steps)}})

    def _default_of(self, section: str, key: str, model: Any) -> Any:
        return self.sections.get(section, {}).get(key, model.model_fields[key].default)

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

    def _is_unset(self, key: str) -> bool:
        return self.env is not None and getattr(self.env, key) is None

    def _normalize(self, **values: bool) -> None:
        if settled := {key: value for key, value in values.items() if self._is_unset(key)}:
            self.env = self.env.model_copy(update=settled)

    def fitted_exploration(self, exploration: Any) -> Any:
        """Returns the exploration settings, with each default decay shortened to at most half of the run."""
        values = dict(exploration) | (
            getattr(exploration, "for_scaled_rewards", {}) if self.scales_rewards else {}
        )
        half = max(self.total_steps // 2, 1)
        for key, schedule in schedules_in(values.items()).items():
            values[key] = schedule.model_copy(update={"steps": schedule.steps and min(schedule.steps, half)})
        left_out = values.keys() - exploration.model_fields_set
        return exploration.model_copy(update={key: values[key] for key in left_out})


def _without_conflicts(document: Document, defaults: Sections) -> Sections:
    """Drops the defaults that would conflict with keys that the preset sets or searches."""
    widths, search = [document.value("network.hidden")], document.data.get("search")
    if isinstance(search, dict) and isinstance(searched := search.get("network.hidden"), dict):
        widths += choices if isinstance(choices := searched.get("choices"), list) else []
    if [] in widths or () in widths:
        defaults.get("network", {}).pop("dueling", None)  # dueling needs a hidden layer to split
    # These two defaults are tuned as a pair, so both are dropped if the user sets or searches either key.
    ratio = "train_every", "updates_per_train"
    if any(
        document.value(f"agent.{key}") is not None or _is_searched(document, f"agent.{key}") for key in ratio
    ):
        defaults["agent"] = {
            key: value for key, value in defaults.get("agent", {}).items() if key not in ratio
        }
    rate = defaults.get("agent", {}).get("learning_rate")
    if isinstance(search, dict) and "agent.learning_rate" in search and isinstance(rate, dict):
        # A study's first trial uses the default, so the default must be a number and not a schedule.
        defaults["agent"]["learning_rate"] = rate["from"]
    return defaults


def steps_needed(document: Document, num_envs: int) -> int:
    """Returns the least `rollout_steps_per_env` that the preset's `sequence_steps` and `batch_size` need."""
    sequence, batch = (document.value(key) for key in ("network.sequence_steps", "agent.batch_size"))
    return max(
        sequence if type(sequence) is int else 0, math.ceil(batch / num_envs) if type(batch) is int else 0
    )


def _rollout_steps(usual: int, least: int, num_envs: int, total_steps: int) -> int:
    """Returns the default `rollout_steps_per_env`: `usual`, or less if `num_envs` is large or the run short.

    A shortened rollout is a power of two, so that an LSTM's training sequences divide it evenly.
    """
    for_copies = max(max(usual, _ROLLOUT_STEPS) // num_envs, 2 ** (least - 1).bit_length())
    most = min(for_copies, total_steps // (_LEAST_ROLLOUTS * num_envs))
    return usual if usual <= most else max(2 ** max(most.bit_length() - 1, 0), 2 // num_envs)


def _only_in_reward_units(defaults: Sections) -> Sections:
    return {
        name: {key: value for key, value in section.items() if f"{name}.{key}" in _KEYS_IN_REWARD_UNITS}
        for name, section in defaults.items()
    }


def _reasons_for_raw_units(document: Document, spec: type, defaults: Sections, torso: str) -> Iterator[str]:
    if not is_bundled(spec):
        yield "the agent is your own"
    if ":" in torso:
        yield "network.torso is your own"
    if document.value("agent.batch_transform") is not None:
        yield "agent.batch_transform works on raw values"
    keys = _KEYS_IN_REWARD_UNITS
    standardizes = document.value("agent.normalize_advantage")
    if not (
        defaults.get("agent", {}).get("normalize_advantage", True) if standardizes is None else standardizes
    ):
        # If advantages are not normalised, the entropy weight is in reward units too.
        keys = keys | {"agent.entropy_weight": (0,)}
    for key, neutral in keys.items():
        if document.value(key) not in (None, *neutral) or _is_searched(document, key):
            yield f"{key} is in the reward's units"


def _is_searched(document: Document, key: str) -> bool:
    search = document.data.get("search")
    return isinstance(search, dict) and any(f"{name}.".startswith(f"{key}.") for name in search)


def _raw_units_notice(keys: list[str], reasons: list[str]) -> str:
    names = " and ".join(f"env.{key}" for key in keys)
    return (
        f"This preset works in the environment's own units, since {' and '.join(reasons)}. So {names} "
        f"{'are' if keys[1:] else 'is'} off. Unless observations and rewards are near 1, set "
        f"{'them' if keys[1:] else 'it'} to true."
    )


def compute_defaults(learner: LearnerSettings, compute: ComputeSettings) -> dict[str, Any]:
    """Returns the `compute` and `env` sections, with default threads, compiler and workers filled in."""
    defaults: dict[str, Any] = {}
    if not compute.threads:
        is_large = work_of(learner) >= _WORK_FOR_THREADS
        defaults["threads"] = min(usable_cores(), _MOST_THREADS) if is_large else 1
    has_images = any(len(part["shape"]) > 1 for part in learner.spaces.observations.parts)
    has_convolutions = has_images and learner.network.torso not in (*FLAT_TORSOS, "board")
    if has_convolutions and "compile" not in compute.model_fields_set:
        defaults["compile"] = "graph"  # on a CPU, XLA's convolutions take twice as long
    compute, env = compute.model_copy(update=defaults), learner.env
    if env and "num_workers" not in env.model_fields_set:
        env = env.model_copy(update={"num_workers": env.useful_workers(env.num_envs, compute.threads)})
    return {"compute": compute, "env": env}


# The Atari settings from each agent's paper. One step is four frames.

_EXPLORING_STEPS = 1_000_000

_DQN: Sections = {
    "agent": {"updates_per_target_copy": 2500},
    "memory": {"capacity": 1_000_000},
    "schedule": {"heatup_steps": 50_000},
}
_C51 = merge(_DQN, {"agent": {"learning_rate": 2.5e-4, "adam_epsilon": 0.01 / 32, "v_min": -10, "v_max": 10}})
_RAINBOW = {"learning_rate": 6.25e-5, "adam_epsilon": 1.5e-4, "updates_per_target_copy": 2000}
_PPO: Sections = {
    "env": {"num_envs": 8},
    "agent": {
        "learning_rate": {"from": 2.5e-4, "to": 0},
        "rollout_steps_per_env": 128,
        "epochs": 3,
        "batch_size": 256,
        "value_weight": 1.0,
        "entropy_weight": 0.01,
    },
}
_PQN = {"learning_rate": 2.5e-4, "rollout_steps_per_env": 32, "epochs": 2, "batch_size": 128}

# Maps an agent's name to the settings from its paper and its final epsilon (None if it does not use EGreedy).
_PAPERS: dict[str, tuple[Sections, float | None]] = {
    **dict.fromkeys(("DQN", "DDQN", "PAL", "MMC"), (_DQN, 0.1)),
    "BootstrappedDQN": (_DQN, None),
    "C51": (_C51, 0.01),
    "QRDQN": (
        merge(_DQN, {"agent": {"learning_rate": 5e-5, "adam_epsilon": 0.01 / 32, "quantiles": 200}}),
        0.01,
    ),
    "Rainbow": (merge(_C51, {"agent": _RAINBOW, "schedule": {"heatup_steps": 20_000}}), None),
    "NEC": ({"agent": {"n_step": 100, "updates_per_train": 16}, "memory": {"capacity": 100_000}}, None),
    "PQN": ({"env": {"num_envs": 32}, "agent": _PQN}, 0.001),
    "NStepQ": (
        {"env": {"num_envs": 16}, "agent": {"learning_rate": 7e-4, "updates_per_target_copy": 125}},
        0.1,
    ),
    "ActorCritic": (
        {"env": {"num_envs": 16}, "agent": {"learning_rate": 7e-4, "rollout_steps_per_env": 5}},
        None,
    ),
    "PPO": (merge(_PPO, {"agent": {"clip_range": {"from": 0.1, "to": 0}}}), None),
    "KLPenaltyPPO": (_PPO, None),
}


def atari_defaults(agent: str, total_steps: int) -> Sections:
    """Returns the Atari settings of the agent's paper. In a short run, epsilon decays over half the steps."""
    sections, epsilon = _PAPERS.get(agent, ({}, None))
    if epsilon is None:
        return dict(sections)
    steps = min(_EXPLORING_STEPS, max(total_steps // 2, 1))
    return sections | {"exploration": {"epsilon": {"from": 1, "to": epsilon, "steps": steps}}}
