"""Validating a preset needs an agent's spec, and none of its TensorFlow code."""

import subprocess
import sys
from pathlib import Path

from coachlite.agents.registry import AGENTS, spec_of

SCRIPT = """
import sys

import coachlite
from coachlite.agents.registry import AGENTS, spec_of
from coachlite.loading.describe import preset_schema

presets = [{"env": {"level": "CartPole-v1"}, "agent": {"type": "Auto"}, "schedule": {"total_steps": 1000}}]
for name in AGENTS.built_in:
    spec = spec_of(name)
    is_discrete = "discrete" in spec.action_kinds
    if spec.learns_offline:
        source = {"dataset": {"path": "log.csv", "actions": "discrete" if is_discrete else "continuous"}}
    else:
        source = {"env": {"level": "CartPole-v1" if is_discrete else "Pendulum-v1"}}
    presets.append(source | {"agent": {"type": name}, "compute": {"precision": "bfloat16"}})
for preset in presets:
    coachlite.load_preset(preset)
    assert not {"tensorflow", "keras"} & sys.modules.keys(), preset
preset_schema()
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_no_bundled_agent_imports_tensorflow_to_load_its_preset():
    rows = [f"{row // 5},{row / 7},{row % 2},{row % 3},{int(row % 5 == 4)}" for row in range(100)]
    Path("log.csv").write_text("\n".join(["episode,observation,action,reward,terminated", *rows]))
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_each_bundled_agent_takes_from_its_spec_all_that_loading_reads():
    for name in AGENTS.built_in:
        spec, agent_class = spec_of(name), AGENTS.find(name)[1]
        assert agent_class.__bases__[0] is spec
        for member in (each for each in dir(spec) if not each.startswith("_")):
            own, given = getattr(agent_class, member), getattr(spec, member)
            assert getattr(own, "__func__", own) == getattr(given, "__func__", given), (name, member)
