"""What must hold for every agent. A new one is covered by being registered.

The sweeps that train are slow for all but a few agents, so try yours with `--all -k NAME`.
"""

import shutil

import numpy as np
import pytest
from agent_cases import cases
from marks import slow_except
from running import RAW_UNITS, TESTS, make_agent, rows, same_weights, tiny, train

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.presets import bundled_presets
from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.updater import Updater
from coachlite.loading.checks import example_spaces
from coachlite.policy.exploration.outputs import ActionValues, PointAction


def has_setting(name, key):
    return key in AGENTS.find(name)[1].Settings.model_fields


@pytest.mark.parametrize(
    ("name", "continuous"),
    slow_except(
        cases(), "DQN-discrete", "PQN-discrete", "PPO-continuous", "SAC-continuous", "IQL-continuous"
    ),
)
def test_resumes_exactly_and_loads_the_same_policy(name, continuous, tmp_path, monkeypatch):
    """`Wander` also raises if heat-up, exploration or evaluation leaves its bounds or its mask."""
    preset = tiny(
        name,
        "probes:Wander",
        env__kwargs={"continuous": continuous},
        env__num_envs=2,
        env__normalize_observation=True,
        env__normalize_reward=True,
        agent__learning_rate={"from": 1e-2, "to": 1e-3},
        schedule__checkpoint_every=150,  # inside an episode, and inside a collection period
        schedule__log_every=100,
    )
    if has_setting(name, "train_every"):
        preset["memory.capacity"] = 101  # it wraps around before the checkpoint
    learners = set()
    learn = Updater.learn
    monkeypatch.setattr(Updater, "learn", lambda self, *args: learners.add(self) or learn(self, *args))
    agent = make_agent(preset, run_dir="whole")
    untrained = {key: network.flat.numpy() for key, network in agent.weights.networks().items()}
    agent.improve()
    assert [learner.traces for learner in learners] == [1]
    assert any(
        (network.flat.numpy() != untrained[key]).any() for key, network in agent.weights.networks().items()
    )

    shutil.copytree("whole", "cut")
    shutil.rmtree(tmp_path / "cut/checkpoints/step-000000256")
    summary = train(preset, "cut", resume=True)
    assert (summary.steps, summary.exact_resume, len(learners)) == (256, True, 2)
    assert same_weights("whole", "cut")
    for log in ("metrics.csv", "signals.csv"):
        assert rows("cut", log) == rows("whole", log)

    loaded = make_agent(None, run_dir="whole", evaluate=True)
    assert loaded.evaluate(3) == agent.evaluate(3)
    assert loaded.evaluate(2, deterministic=False) == agent.evaluate(2, deterministic=False)


@pytest.mark.parametrize(
    ("name", "continuous"),
    slow_except(
        cases(offline=False),
        "DQN-discrete",
        "C51-discrete",
        "PQN-discrete",
        "PPO-discrete",
    ),
)
def test_time_limits_bootstrap_and_terminations_do_not(name, continuous):
    """test_offline_agents.py checks the same for the agents that learn from a log."""
    preset = tiny(
        name,
        "probes:StayOrQuit",
        env__kwargs={"continuous": continuous},
        agent__discount=0.9,
        agent__learning_rate={"from": 2e-2, "to": 1e-3},
        schedule__total_steps=3200,
    )
    quick_targets = {
        "updates_per_target_copy": 8,
        "target_update_rate": 0.2,
        "updates_per_train": 8,
        "train_every": 32,
    }
    preset["agent"] |= {key: value for key, value in quick_targets.items() if has_setting(name, key)}
    if AGENTS.find(name)[1].output_kind(example_spaces(AGENTS.find(name)[1])) is PointAction:
        # Quitting looks better at first. A fast actor saturates there, and then never tries staying.
        preset |= {"exploration.std": 1, "agent.learning_rate": 3e-3}
    agent = make_agent(preset | RAW_UNITS, run_dir="run")
    agent.improve()
    observation = np.ones(1, np.float32)
    action = coachlite.load_policy("run").act(observation)
    assert action < -0.3 if continuous else action == 0
    output = agent.predict(PolicyInput(observation[None], None, None, np.array([False])))
    if isinstance(output, ActionValues):
        assert output.scores[0] == pytest.approx([10, 3], rel=0.2)


@pytest.mark.parametrize("name", AGENTS.names())
def test_is_described_for_users(name):
    agent_class = AGENTS.find(name)[1]
    assert agent_class.__doc__, "its first line is what `coachlite list` shows"
    for model in (agent_class.Settings, agent_class.NetworkSettings):
        assert [key for key, field in model.model_fields.items() if not field.description] == []


@pytest.mark.parametrize("name", AGENTS.names())
def test_a_space_it_cannot_use_is_refused_naming_those_that_can(name):
    agent_class = AGENTS.find(name)[1]
    usable = {
        "discrete": "discrete" in agent_class.action_kinds,
        "multi-discrete": "multi-discrete" in agent_class.action_kinds,
        "box": "continuous" in agent_class.action_kinds,
    }
    usable["unbounded"] = usable["float32-max"] = usable["box"] and not agent_class.needs_bounded_actions
    for actions, is_usable in usable.items():
        preset = tiny(name, "probes:Spaced", env__kwargs={"actions": actions})
        if is_usable:
            assert coachlite.load_preset(preset).agent.type == name
        else:
            able = "BC" if agent_class.learns_offline else "PPO"
            with pytest.raises(coachlite.PresetError, match=rf"agent.type: .* Agents that can: .*{able}"):
                coachlite.load_preset(preset)


def test_each_agent_and_alias_is_on_the_page_for_choosing_one_with_a_preset_of_its_own():
    page = (TESTS.parent / "docs/agents.md").read_text()
    assert [name for name in (*AGENTS.names(), *AGENTS.aliases) if f"`{name}`" not in page] == []
    small = [name for name in bundled_presets() if name.startswith(("cartpole_", "pendulum_"))]
    presets = list(map(coachlite.load_preset, small))
    # No dataset is bundled. benchmarks/scores/offline.py records some, with the other agents' settings.
    online = {name for name in AGENTS.names() if not AGENTS.find(name)[1].learns_offline}
    assert {preset.agent.type for preset in presets} == online
    assert None not in [preset.expect.min_return for preset in presets]
