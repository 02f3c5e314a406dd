"""Adding the keys that earlier releases left out of formats 1 and 2, so that later steps find them all."""

import contextlib
from pathlib import Path
from typing import Any

from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.migrations.summaries import upgrade_evaluation, upgrade_summary

State = dict[str, Any]


def complete_policy(policy: State, run_dir: Path) -> None:
    upgrade_evaluation(policy.get("evaluation"), run_dir)
    for own in policy["teams"].values() if "teams" in policy else [policy]:
        _add(own, agent_settings={})
        _add(own["spaces"], unfiltered=None, mask_in_observation=False)
        if own["normalizer"]:
            _add(own["settings"], normalization="absolute")
        if own["description"] and "frame_skip" not in own["description"]["settings"]:
            own["description"]["settings"]["frame_skip"] = None
            with contextlib.suppress(PresetError):  # a policy also plays without its preset
                frame_skip = read_document(run_dir / "preset.yaml").value("env.frame_skip")
                own["description"]["settings"]["frame_skip"] = frame_skip


def complete_training(training: State, run_dir: Path) -> None:
    upgrade_summary(training["summary"], run_dir)
    _add(training, lacking=None, follows=None, amid_step=False, amid_callback=False)
    _add(training, budget_seconds=None, evaluation_cap=None, seed_check=None)
    practice = training["practice"]
    for learner in practice["teams"].values() if "teams" in practice else [practice]:
        if experience := learner.get("experience"):
            _add(learner, evidence=None)
            _add(experience["reward_scaler"], least_unit=0.0)
            if "memory" in experience:
                _add(experience, recorded_rows=0)
                _add(experience["memory"], success_ends=None)
    if collector := practice.get("collector"):
        _add(collector, spread=None)
        for vector in collector["environments"].get("groups", [collector["environments"]]):
            if "simulators" in vector:
                _add(vector, cut=[], amid_step=False)
            else:
                _add(vector, check=None)


def _add(state: Any, **defaults: Any) -> None:
    if isinstance(state, dict):
        state |= {key: value for key, value in defaults.items() if key not in state}
