import sys
from pathlib import Path

import pytest

from coachlite import EnvTypes, GymEnvironmentWrapper, PresetError, load_preset, register_agent
from coachlite.agents.registry import AGENTS
from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.environments.factory import ENV_TYPES
from coachlite.loading.registries import usable_classes

PLUGIN = """
from coachlite import GymEnvironmentWrapper, register_agent
from coachlite.agents.value.dqn import DQNAgent

class Rig(GymEnvironmentWrapper):
    pass

@register_agent("Plugged")
class Plugged(DQNAgent):
    pass
"""


@pytest.fixture(autouse=True)
def registries_are_restored(monkeypatch):
    for registry, group in ((AGENTS, "coachlite.agents"), (ENV_TYPES, "coachlite.envs")):
        monkeypatch.setattr(registry, "_added", {})
        monkeypatch.setattr(registry, "_entry_points", group)
    yield
    for module in ("plugin", "plugin.parts"):
        sys.modules.pop(module, None)


@pytest.fixture
def install(monkeypatch):
    def install(entry_points):
        files = {
            "plugin/__init__.py": "from plugin.parts import *",
            "plugin/parts.py": PLUGIN,
            "plugin-1.0.dist-info/METADATA": "Name: plugin\nVersion: 1.0\n",
            "plugin-1.0.dist-info/entry_points.txt": entry_points,
        }
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        monkeypatch.syspath_prepend(Path.cwd())

    return install


def load(agent, env="Gym"):
    return load_preset({"env": {"type": env, "level": "CartPole-v1"}, "agent": {"type": agent}})


def test_verify_ignores_case_and_lists_the_choices():
    assert EnvTypes().verify("GYM") == ("gym", GymEnvironmentWrapper)
    with pytest.raises(PresetError, match=r"did you mean 'Gym'\? The choices are .*Gym"):
        EnvTypes().verify("Gyn")


def test_registered_classes_are_found_by_presets():
    @EnvTypes.register("Rig")
    class Rig(GymEnvironmentWrapper):
        pass

    @register_agent("Mine")
    class Mine(DQNAgent):
        pass

    loaded = load("mineagent", "RIG")
    assert (loaded.agent.type, loaded.env.type) == ("Mine", "Rig")
    assert EnvTypes().verify("rig") == ("rig", Rig)
    assert register_agent("Mine")(Mine) is AGENTS.find("mine")[1] is Mine


@pytest.mark.parametrize("name", ["DQN", "dqnAgent", "ClippedPPO"])
def test_a_taken_name_is_an_error(name):
    with pytest.raises(PresetError, match="is taken by coachlite"):
        register_agent(name)(type("Other", (DQNAgent,), {}))


def test_a_decorator_without_a_name_is_an_error():
    with pytest.raises(TypeError, match="needs a name"):
        register_agent(DQNAgent)


def test_a_class_that_is_no_whole_agent_is_refused():
    register_agent("Plain")(type("Plain", (), {}))
    register_agent("Half")(type("Half", (ValueOptimizationAgent,), {}))
    with pytest.raises(PresetError, match="not a subclass of Agent"):
        load("Plain")
    with pytest.raises(PresetError, match=r"must define .*update"):
        load("Half")


def test_entry_points_load_on_first_use(install):
    install("[coachlite.agents]\nPlugged = plugin:Plugged\n[coachlite.envs]\nRig = plugin.parts:Rig\n")
    assert "Plugged" in AGENTS.names() and "plugin" not in sys.modules
    loaded = load("plugged", "rig")
    assert (loaded.agent.type, loaded.env.type) == ("Plugged", "Rig")


def test_a_broken_entry_point_spoils_only_itself(install, caplog):
    install("[coachlite.agents]\nBroken = absent_package:Agent\n")
    assert "DQN" in usable_classes("agent")
    assert "Broken cannot be used" in caplog.text
    with pytest.raises(PresetError, match=r"agent\.type: importing absent_package failed"):
        load("Broken")


def test_an_entry_point_with_a_taken_name_is_an_error_every_time(install):
    install("[coachlite.agents]\ndqn = plugin:Plugged\n")
    for _ in range(2):
        with pytest.raises(PresetError, match=r"plugin:Plugged in coachlite\.agents.*is taken"):
            AGENTS.find("DQN")
