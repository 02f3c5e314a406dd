"""A checkpoint's policy acts as its agent does, without it."""

import subprocess
import sys
from pathlib import Path

import exported
import numpy as np
import pytest
from exporting import scrambled
from linear_agents import set_weights
from running import make_agent, tiny

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.environments.spaces.description import PolicyInput
from coachlite.migrations import format_1, format_2
from coachlite.policy.exploration.policies import Greedy, Sampling
from coachlite.policy.network import NetworkPolicy, population
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.folder import RunFolder
from coachlite.training.actor import Actor

KINDS = {"discrete": "CartPole-v1", "continuous": "Pendulum-v1"}
CASES = [
    (name, level, {})
    for name in AGENTS.built_in
    for kind, level in KINDS.items()
    if kind in AGENTS.find(name)[1].action_kinds
] + [
    ("DQN", "Taxi-v4", {"network__dueling": False, "network__noisy": True, "network__layer_norm": True}),
    ("DQN", "CartPole-v1", {"normalization": "absolute", "env__normalize_observation": True}),
    ("QRDQN", "CartPole-v1", {"network__dueling": False, "network__activation": "silu"}),
    ("BootstrappedDQN", "CartPole-v1", {"agent__prior_scale": 1}),
    ("PPO", "CartPole-v1", {"network__recurrent": True}),
    ("PPO", "Pendulum-v1", {"network__recurrent": True, "network__hidden": []}),
    ("SAC", "Pendulum-v1", {"network__hidden": [8, 8], "network__activation": "elu"}),
]
ONLY_IN_THIS_FORMAT = ("BootstrappedDQN", "NEC", "DFP", "CrossQ", "BCQ")


def saved(agent):
    run = RunFolder(Path("run"))
    run.checkpoints.save(0, agent.weights.policy_state(), {}, keep=1)
    run.write_preset(agent.tuning_parameters.to_preset())
    return run.checkpoints.load_policy()


def actions_of(player, choose):
    spaces, rng = player.spaces, np.random.default_rng(0)
    exploration, actions = choose(None, spaces.actions, np.random.default_rng(1)), []
    for step in range(6):
        observation = rng.normal(0, 2, (20, *spaces.observations.shape)).astype(np.float32)
        mask = rng.random((20, spaces.actions.size)) < 0.7 if spaces.masked else None
        measurements = rng.normal(size=(20, spaces.measurements_size)).astype(np.float32)
        inputs = PolicyInput(observation, mask, measurements, rng.random(20) < (0.3 if step else 1))
        actions.append(player.choose(inputs, exploration)[0])
    return actions


class Outputs(Greedy):
    """Gives the network's scores, or its mean action, in place of an action."""

    def choose(self, output, inputs):
        return getattr(output, "scores", output.greedy())


def outputs_of(policy):
    return np.array(actions_of(policy, Outputs))


def assert_acts_alike(agent, checkpoint):
    for choose in (Greedy, Sampling):
        np.testing.assert_array_equal(
            actions_of(NetworkPolicy.from_state(checkpoint), choose),
            actions_of(agent.current_policy(), choose),
        )


@pytest.mark.parametrize(("name", "level", "settings"), CASES)
def test_the_stored_policy_takes_the_agents_actions(name, level, settings):
    agent = scrambled(name, level, **settings)
    if name == "NEC":
        rng = np.random.default_rng(0)
        keys, values = rng.normal(size=(150, 16)), rng.normal(size=150)
        agent.dictionaries.write(
            action=rng.integers(2, size=150), identity=np.arange(150), key=keys, value=values, rate=1
        )
    checkpoint = saved(agent)
    assert_acts_alike(agent, checkpoint)

    derived = format_1.describe(checkpoint, Path("run"))
    if derived:
        format_2.upgrade_policy(checkpoint | {"description": derived}, Path("run"))
    assert derived == (None if name in ONLY_IN_THIS_FORMAT else checkpoint["description"])


def test_dfp_keeps_its_goal_and_the_statistics_of_its_measurements():
    agent = scrambled("DFP", "goal_tasks:Shop", agent__goal=[1, -2])
    agent.moments.update(np.random.default_rng(0).normal(3, [1, 5], (50, 2)))
    assert_acts_alike(agent, saved(agent))


@pytest.mark.parametrize(("level", "torso"), [("images:Lamp", "nature"), ("images:Lamp", "images:pooled")])
def test_a_torso_falls_back_to_the_agent(level, torso):
    agent = make_agent(tiny("PPO", level, network__torso=torso))
    assert saved(agent)["description"] is None
    observation, _ = agent.env.reset(seed=0)
    assert coachlite.load_policy("run").act(observation) in agent.env.action_space


def test_a_subclass_of_a_bundled_agent_acts_through_its_own_code(monkeypatch):
    monkeypatch.setitem(AGENTS._added, "Contrary", exported.Contrary)
    agent = make_agent(tiny("Contrary"))
    saved(agent)
    assert Checkpoints(Path("run")).load_policy()["description"] is None
    assert type(coachlite.load_policy("run").prediction.agent) is exported.Contrary


def test_an_agent_that_cannot_act_is_refused(monkeypatch):
    monkeypatch.setitem(AGENTS._added, "Mute", type("Mute", (coachlite.DQNAgent,), {"prediction": None}))
    with pytest.raises(coachlite.PresetError, match="Mute cannot act"):
        make_agent(tiny("Mute"))


def test_a_subclass_that_only_learns_differently_loads_without_tensorflow_or_its_code(monkeypatch):
    monkeypatch.setitem(AGENTS._added, "Patient", exported.Patient)
    agent = scrambled("Patient", "CartPole-v1")
    assert_acts_alike(agent, saved(agent))
    program = (
        "import coachlite, sys; coachlite.load_policy('run').act([0] * 4); print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("name", "level", "settings"),
    [
        ("DQN", "CartPole-v1", {}),
        ("NEC", "CartPole-v1", {}),
        ("DFP", "goal_tasks:Shop", {}),
        ("CrossQ", "Pendulum-v1", {}),
        ("PPO", "CartPole-v1", {"network__recurrent": True}),
        ("PPO", "images:Lamp", {"network__torso": "nature"}),
    ],
)
def test_a_policy_stays_the_same_while_its_agent_learns(name, level, settings):
    agent = make_agent(tiny(name, level, **settings), run_dir="run")
    policy = agent.current_policy()
    before = outputs_of(policy)
    agent.improve()
    np.testing.assert_array_equal(outputs_of(policy), before)
    assert not np.array_equal(outputs_of(agent.current_policy()), before)


@pytest.mark.parametrize(
    ("name", "level", "settings"),
    [
        ("DQN", "CartPole-v1", {"network__noisy": True}),  # the statistics move during heat-up too
        ("NEC", "CartPole-v1", {"agent__n_step": 2}),
        ("DFP", "goal_tasks:Shop", {}),
        ("CrossQ", "Pendulum-v1", {}),
        ("PPO", "CartPole-v1", {}),
    ],
)
def test_every_training_step_acts_on_the_latest_weights_and_statistics(name, level, settings, monkeypatch):
    preset = tiny(name, level, schedule__total_steps=64, env__normalize_observation=True, **settings)
    agent, choose, seen = make_agent(preset, run_dir="run"), Actor.choose, set()

    def checked(actor, inputs):
        for network in agent.weights.networks().values():
            network.drop_snapshot()
        (policy,), latest = actor._policies.values(), outputs_of(agent.current_policy(agent.phase))
        np.testing.assert_array_equal(outputs_of(policy), latest)
        seen.add(latest.tobytes())
        return choose(actor, inputs)

    monkeypatch.setattr(Actor, "choose", checked)
    agent.improve()
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("name", "level", "settings"),
    [
        ("PPO", "Pendulum-v1", {"network__layer_norm": True}),
        ("PPO", "CartPole-v1", {"network__recurrent": True}),
        ("Rainbow", "CartPole-v1", {}),
    ],
)
def test_each_row_of_a_population_acts_as_its_member_does_alone(name, level, settings):
    agent, rng = scrambled(name, level, **settings), np.random.default_rng(0)
    policy, (network,) = agent.current_policy(), agent.acts_with
    weights = {
        key: (array + rng.normal(0, 0.3, (20, *array.shape))).astype(np.float32)
        for key, array in policy.parts[network].arrays.items()
    }
    together = outputs_of(population(policy, {network: weights}))
    for member in range(20):
        set_weights(getattr(agent, network), {key: rows[member] for key, rows in weights.items()})
        alone = outputs_of(agent.current_policy())
        np.testing.assert_allclose(together[:, member], alone[:, member], rtol=1e-4, atol=1e-4)
    assert not np.allclose(together, alone, atol=1e-2)


def test_a_population_refuses_weights_and_batches_that_do_not_fit():
    policy = scrambled("PPO", "CartPole-v1").current_policy()
    with pytest.raises(ValueError, match=r"no weights actor/output/bias of shape \(5,\)"):
        population(policy, {"policy": {"actor/output/bias": np.zeros((3, 5))}})
    with pytest.raises(ValueError, match="3 members was given 20 rows"):
        outputs_of(population(policy, {"policy": {"actor/output/bias": np.zeros((3, 2))}}))
