"""What teams learn in games with known answers, and their policies on their own."""

from pathlib import Path

import numpy as np
import pytest
from games import game
from running import RAW_UNITS, make_agent, tiny, train

import coachlite
from coachlite.environments.spaces.description import PolicyInput
from coachlite.experiments.export.write import export_run
from coachlite.policy.exploration.policies import drawing
from coachlite.policy.network import NetworkPolicy
from coachlite.runs.checkpoints import Checkpoints

pytestmark = pytest.mark.slow
ZEROS = np.zeros(2, np.float32)


def learning(level, agent="PPO", steps=4000, **overrides):
    sizes = {"agent__epochs": 4, "agent__batch_size": 128} if agent == "PPO" else {"agent__batch_size": 64}
    settings = {"compute__compile": "xla", "env__num_envs": 16, "agent__learning_rate": 0.01}
    return game(level, agent, schedule__total_steps=steps, **sizes | settings | overrides)


@pytest.mark.parametrize("agent", ["PPO", "DQN"])
def test_a_speaker_and_a_listener_with_different_spaces_learn_a_code(agent):
    entropy = {"agent__entropy_weight": {"from": 0.3, "to": 0}} if agent == "PPO" else {}
    train(learning("Signals", agent, steps=6000, **entropy))
    speaker, listener = (coachlite.load_policy("run", team=name) for name in ("speaker", "listener_0"))
    assert [listener.act(speaker.act(thing)) for thing in range(3)] == [0, 1, 2]
    with pytest.raises(coachlite.PresetError, match=r"several policies.*speaker, listener"):
        coachlite.load_policy("run")
    with pytest.raises(coachlite.PresetError, match="did you mean 'speaker'"):
        coachlite.load_policy("run", team="speakr")


def test_rock_paper_scissors_stays_near_a_third_each_over_the_pool():
    preset = {
        "seed": 0,
        "env": {"type": "PettingZoo", "level": "games:RockPaperScissors", "num_envs": 32},
        "agent": {"type": "PPO"},
        "self_play": {"snapshot_every": 2000},
        "schedule": {"total_steps": 30_000, "evaluation_episodes": 0},
    }
    train(preset)
    snapshots = Checkpoints(Path("run")).load_to_resume()[1]["actor"]["seating"]["pool"]["snapshots"]
    inputs, shares = PolicyInput(np.zeros((3000, 2), np.float32), None, None, np.ones(3000, bool)), []
    for snapshot in snapshots:
        policy = NetworkPolicy.from_state(snapshot["teams"]["player"])
        sampling = drawing(False, policy.spaces.actions, np.random.default_rng(0))
        shares.append(np.bincount(policy.choose(inputs, sampling)[0], minlength=3) / 3000)
    assert len(shares) == 10
    assert np.mean(shares, 0) == pytest.approx([1 / 3] * 3, abs=0.07)


def test_values_of_an_agent_that_leaves_have_no_bootstrap_and_those_at_a_time_limit_have_one():
    settings = {"agent.discount": 0.5, "agent.updates_per_target_copy": 20, "exploration.epsilon": 1}
    settings |= RAW_UNITS | {"network.hidden": [32, 32], "agent.learning_rate": {"from": 0.01, "to": 0}}
    agent = make_agent(learning("ComeAndGo", "DQN", steps=6000) | settings, run_dir="run")
    agent.improve()
    (member,) = agent.members.values()
    values = member.q.predict(np.array([[3, 1], [2, 1], [5, 0]], np.float32)).mean(1)
    assert values[:2] == pytest.approx([5, 2.5], abs=0.15)
    assert values[2] > 1.4


@pytest.mark.parametrize("central_critic", [False, True])
def test_a_shared_policy_that_is_told_its_agent_takes_each_ones_role(central_critic):
    onnxruntime = pytest.importorskip("onnxruntime")
    preset = learning("Roles", steps=1500, teams={"all": {"agents": "*", "identify": True}})
    assert train(preset | {"agent.central_critic": central_critic}).last_evaluation.mean_return == 1
    assert [coachlite.load_policy("run", team=agent).act(ZEROS) for agent in range(3)] == [0, 1, 2]
    with pytest.raises(coachlite.PresetError, match=r"told which agent it acts for.*0, 1, 2"):
        coachlite.load_policy("run", team="all")
    export_run("run", Path("policy.onnx"), "onnx", team="2")
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": ZEROS[None]})
    assert action.tolist() == [2]


@pytest.mark.parametrize("level", ["Secret", "SecretInState"])
def test_a_central_critic_sees_what_the_agent_does_not_and_the_actor_never_does(level):
    agent = make_agent(learning(level, steps=1500, agent__central_critic=True), run_dir="run")
    agent.improve()
    (member,) = agent.members.values()
    states = [[0, 0, 1, secret] if level == "Secret" else [secret, 7, 7] for secret in (-1, 1)]
    observations = np.array([[0, 0, *state] for state in states], np.float32)
    logits, values = member.policy(member.standardized(observations))
    assert np.ravel(values) == pytest.approx([-1, 1], abs=0.15)
    assert np.array_equal(*logits)
    assert coachlite.load_policy("run").act(ZEROS) == np.argmax(logits[0])


def test_a_team_behind_a_cnn_loads_and_exports_beside_a_central_critic():
    train(game("Unlike", agent__central_critic=True, schedule__total_steps=16))
    assert coachlite.load_policy("run", team="lookout").act(np.ones((36, 36, 1), np.uint8)) in (-1, 0, 1)
    result = export_run("run", Path("policy"), "savedmodel", team="lookout")
    assert [port["shape"] for port in result["inputs"]] == [[36, 36, 1]]


def test_a_single_agents_run_has_no_teams():
    train(tiny("PPO", compute__compile="eager", schedule__total_steps=32))
    with pytest.raises(coachlite.PresetError, match="several agents"):
        coachlite.load_policy("run", team="a")
    with pytest.raises(coachlite.PresetError, match="several agents"):
        make_agent(None, run_dir="run", evaluate=True).evaluate(opponent="random")
