"""Online agents that start from an offline agent's policy."""

from pathlib import Path

import numpy as np
import pytest
from exporting import assert_plays_alike
from running import make_agent, tiny, train, weights
from stopping import assert_same_run, resume, train_until

import coachlite
from coachlite.runs.checkpoints import Checkpoints
from coachlite.training.fine_tuning import OfflinePolicy

slow = pytest.mark.slow
INVENTORY, TICKETS, PHARMACY = (
    f"coachlite.environments.tasks:{name}" for name in ("Inventory", "Tickets", "Pharmacy")
)
EAGER = {"compute.compile": "eager", "schedule.evaluation_episodes": 0}
OBSERVATIONS = {
    INVENTORY: np.random.default_rng(0).uniform(0, 4000, (50, 3)),
    TICKETS: np.random.default_rng(0).uniform([0, 0], [120, 14], (50, 2)),
    PHARMACY: np.random.default_rng(0).uniform(0, 200, (50, 3)),
}


def offline_run(preset):
    """One update, with steps so large that the policy is far from any untrained one."""
    quick = {"schedule.total_steps": 1, "agent.learning_rate": 0.2, "network.hidden": [12]}
    train(preset | EAGER | quick, "clone")
    return coachlite.load_policy("clone")


def clone_of(level, agent="BC", **overrides):
    return offline_run(tiny(agent, level, **overrides))


def clone_of_log(observations, actions):
    """With no environment, so that the spaces are guessed."""
    names = [f"obs_{index}" for index in range(observations.shape[1])]
    rows = np.column_stack([np.arange(len(actions)), observations, actions, np.ones((len(actions), 2))])
    header = ",".join(["episode", *names, "action", "reward", "terminated"])
    np.savetxt("log.csv", rows, fmt="%g", delimiter=",", header=header, comments="")
    return offline_run({"seed": 0, "dataset": {"path": "log.csv"}, "agent": {"type": "BC"}})


def online(agent, level, **overrides):
    return {"seed": 1, "env": {"level": level}, "agent": {"type": agent}} | EAGER | overrides


def started(agent, level, **overrides):
    return make_agent(online(agent, level, **overrides), init_from="clone")


def actions_of(policy, observations):
    return np.array([policy.act(row) for row in observations.astype(np.float32)])


def assert_acts_alike(policy, clone, observations):
    expected = actions_of(clone, observations)
    assert len(np.unique(expected)) > 1
    tolerance = 2.1 if expected.dtype.kind == "f" else 0  # tanh stops a thousandth short of the bounds
    np.testing.assert_allclose(actions_of(policy, observations), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("source", "level", "agents"),
    [
        ("BC", INVENTORY, ["PPO", "SAC", "TD3"]),
        ("BC", TICKETS, ["PPO"]),
        pytest.param("BC", INVENTORY, ["KLPenaltyPPO", "A2C", "PolicyGradient", "TQC", "DDPG"], marks=slow),
        pytest.param("BC", PHARMACY, ["PPO"], marks=slow),
        pytest.param("IQL", INVENTORY, ["PPO", "SAC"], marks=slow),
        pytest.param("CQL", TICKETS, ["PPO"], marks=slow),
        pytest.param("CQL", INVENTORY, ["SAC", "TD3"], marks=slow),
        pytest.param("TD3BC", INVENTORY, ["SAC", "TD3"], marks=slow),
    ],
)
def test_the_agent_begins_by_acting_as_the_offline_policy(source, level, agents):
    clone = clone_of(level, source)
    for name in agents:
        agent = started(name, level)
        assert_acts_alike(agent.current_policy(), clone, OBSERVATIONS[level])
        assert agent.tuning_parameters.schedule.heatup_steps == 0
        assert agent.tuning_parameters.env.normalize_reward


@slow
def test_a_torso_is_taken_too():
    clone = clone_of("images:Lamp", env__kwargs={"continuous": True}, network__torso="small")
    for name in ("PPO", "SAC"):
        agent = started(name, "images:Lamp", **{"env.kwargs": {"continuous": True}})
        image = agent.env.reset(seed=0)[0]
        assert agent.current_policy().act(image) == pytest.approx(clone.act(image), abs=2e-3)


def test_actions_are_rescaled_from_the_logs_range_to_the_environments():
    seen = OBSERVATIONS[INVENTORY]
    clone = clone_of_log(seen, 500.5 + seen[:, 0] / 4)
    expected = actions_of(clone, seen)[:, 0]
    unclipped = seen[(expected > expected.min()) & (expected < expected.max())]
    for name in ("PPO", "SAC"):
        assert_acts_alike(started(name, INVENTORY).current_policy(), clone, unclipped)


def test_choices_that_the_log_lacks_are_tried_but_not_preferred():
    seen = OBSERVATIONS[TICKETS]
    clone = clone_of_log(seen, 2 + seen[:, 1] // 5)
    agent = started("PPO", TICKETS)
    assert_acts_alike(agent.current_policy(), clone, seen)
    odds = np.exp(agent.policy.predict(agent.standardized(seen.astype(np.float32))))
    assert (odds / odds.sum(1, keepdims=True)).mean(0).min() > 1e-4


def test_a_certain_clone_is_made_to_explore():
    clone_of(TICKETS)
    checkpoint = Checkpoints(Path("clone")).load_weights()
    checkpoint[0]["parts"]["policy"]["weights"]["output/kernel"] *= 1000
    agent = started("PPO", TICKETS)
    OfflinePolicy(checkpoint[0]).give_to(agent)
    logits = agent.policy.predict(np.random.default_rng(0).standard_normal((1000, 2), np.float32))
    likeliest = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    assert likeliest.mean() == pytest.approx(0.9, abs=0.05)


SHORT = {"schedule.total_steps": 96, "schedule.critic_warmup_steps": 48, "agent.batch_size": 16}
ROLLOUTS = SHORT | {"agent.rollout_steps_per_env": 16, "agent.epochs": 1}
REPLAY = SHORT | {"agent.train_every": 16, "agent.updates_per_train": 1}


@slow
@pytest.mark.parametrize(
    ("agent", "settings"), [("PPO", ROLLOUTS), ("KLPenaltyPPO", ROLLOUTS), ("SAC", REPLAY), ("TD3", REPLAY)]
)
def test_only_the_critic_learns_at_first_and_that_resumes_exactly(agent, settings):
    seen = OBSERVATIONS[INVENTORY].copy()
    seen[:, 2] = 1000  # which varies in the environment
    clone_of_log(seen, 500.5 + seen[:, 0] / 4)
    preset = online(agent, INVENTORY, **settings)
    train(preset | {"schedule.max_seconds": 1e-9}, "start", init_from="clone")
    train_until(40, preset, init_from="clone")
    before, held = weights("start"), weights("run")
    moved = {name for name in before if not np.array_equal(before[name], held[name])}
    learned = {name for name in moved if "optimizer" not in name and "normalizer" not in name}
    assert learned and all("critic" in name for name in learned)
    start, later = (coachlite.load_policy(run) for run in ("start", "run"))
    assert_acts_alike(later, start, OBSERVATIONS[INVENTORY])
    assert held["/normalizer/variance"][2] > 0

    resume()
    train(preset, "unbroken", init_from="clone")
    assert_same_run("run", "unbroken")
    name = next(name for name in held if name.startswith("/policy/") and name.endswith("hidden_1/bias"))
    assert not np.array_equal(weights("run")[name], held[name])


def test_the_warmup_is_a_tenth_of_the_run_from_python_too():
    clone_of(INVENTORY)
    schedule = {"total_steps": 5000, "max_seconds": 1e-9, "evaluation_episodes": 0}
    coachlite.train(INVENTORY, "SAC", init_from="clone", run_dir="run", schedule=schedule)
    assert coachlite.load_preset("run", evaluate=True).schedule.critic_warmup_steps == 500


@slow
def test_an_actor_that_gives_the_action_itself_exports():
    clone_of(INVENTORY)
    for name in ("SAC", "TD3"):
        assert_plays_alike(started(name, INVENTORY), episodes=1)


@pytest.mark.parametrize(
    ("source", "agent", "level", "overrides", "message"),
    [
        ("BC", "DQN", TICKETS, {}, "(?s)DQN cannot start from .* can start PPO"),
        ("BC", "PPO", TICKETS, {"network.recurrent": True}, "has no memory"),
        ("BC", "PPO", TICKETS, {"network.hidden": [7]}, r"network.hidden is \S+, but the checkpoint"),
        ("BC", "PPO", TICKETS, {"env.level": "CartPole-v1"}, "The spaces differ"),
        pytest.param("BC", "CrossQ", INVENTORY, {}, "(?s)CrossQ cannot start .* can start SAC", marks=slow),
        pytest.param("TD3BC", "PPO", INVENTORY, {}, "(?s)PPO cannot start .* can start SAC", marks=slow),
    ],
)
def test_what_cannot_start_is_refused(source, agent, level, overrides, message):
    clone_of(level, source)
    with pytest.raises(coachlite.PresetError, match=message):
        started(agent, level, **overrides)


def test_an_agent_without_a_critic_has_no_warmup():
    with pytest.raises(coachlite.PresetError, match="DQN has no critic"):
        train(tiny("DQN", schedule__critic_warmup_steps=10))
    assert not Path("run").exists()
