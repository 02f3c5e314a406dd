"""The preset, the command and what was found, and the public object that holds the three."""

import pickle
from pathlib import Path

import pytest

import coachlite
from coachlite.config.sections import Command, Preset, TuningParameters


def test_an_attribute_is_read_from_and_replaced_in_the_part_that_has_it():
    parameters = TuningParameters(Preset(seed=1), Command(resume=True))
    changed = parameters.replace(seed=2, run_dir=Path("run"), spaces="found")
    assert (changed.preset.seed, changed.found.spaces) == (changed.seed, changed.spaces) == (2, "found")
    assert changed.command == Command(resume=True, run_dir=Path("run"))
    assert (parameters.seed, parameters.run_dir) == (1, None)
    assert pickle.loads(pickle.dumps(changed)) == changed  # noqa: S301
    with pytest.raises(AttributeError, match="sead"):
        _ = parameters.sead


def test_a_change_to_a_section_reaches_each_teams_copy_of_it():
    env = {"type": "PettingZoo", "level": "stored_games:Market"}
    parameters = coachlite.load_preset({"env": env, "agent": {"type": "PPO"}})
    changed = parameters.updated({"env": {"max_restarts": 3}, "schedule": {"log_every": 7}})
    assert len(changed.learners) > 1
    for team in (changed, *map(changed.of_team, changed.learners)):
        assert (team.env.max_restarts, team.schedule.log_every) == (3, 7)
