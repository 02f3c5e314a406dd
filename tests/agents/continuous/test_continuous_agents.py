"""The updates of the agents for continuous control, worked out by hand on linear networks."""

import shutil
from math import atanh, log, pi, sqrt

import numpy as np
import pytest
import tensorflow as tf
from linear_agents import (
    batch_of,
    both_ways,
    close,
    gradient,
    line,
    linear_agent,
    moment,
    preset,
    set_weights,
    weights_of,
)
from running import same_weights, tiny, train

import coachlite
from coachlite.agents.continuous.crossq import BatchRenorm
from coachlite.environments.spaces.description import PolicyInput
from coachlite.networks.action_values import action_values
from coachlite.networks.dense import described_layers, stack
from coachlite.networks.network import Network

# Of a squashed standard normal at its mean: where that gives action 0, and where it gives 0.5.
LOG_DENSITY_NOW = -0.5 * log(2 * pi)
LOG_DENSITY_NEXT = LOG_DENSITY_NOW - log(0.75)


def transitions():
    """From state 0 to state 1. The second row terminates, and has half the weight."""
    return batch_of(
        observation=[[0.0], [0.0]],
        action=[[0.5], [-1.0]],
        reward=[1.0, 2.0],
        discount=[0.9, 0.0],
        next_observation=[[1.0], [1.0]],
        weight=[1.0, 0.5],
    )


def learn(agent, update=1, noise=0.0):
    return agent.update(transitions(), moment(agent, update, noise))


def with_critics(agent, count=2):
    """The critics are s + 2a + 1 and 3s - a, and their targets 4s + 2a and s + 4a."""
    for network, lines in (
        (agent.critics, [([1, 2], 1), ([3, -1], 0)]),
        (agent.target_critics, [([4, 2], 0), ([1, 4], 0)]),
    ):
        for n in range(count):
            set_weights(network, line(f"critic_{n + 1}/", *lines[n]))
    return agent


def soft(kind, **settings):
    """The mean action is 0 in state 0 and 0.5 in state 1."""
    agent = linear_agent(kind, initial_temperature=0.5, **settings)
    set_weights(agent.policy, line("", [atanh(0.5), 0], [0, 0]))
    return agent


def deterministic(kind, **settings):
    """The actor always gives 0.6, and its target gives 0.5 in state 1."""
    agent = linear_agent(kind, target_update_rate=0.25, **settings)
    set_weights(agent.policy, line("", 0, atanh(0.6)))
    set_weights(agent.target_policy, line("", atanh(0.5), 0))
    return with_critics(agent, agent.critic_count)


@both_ways
def test_sac(run):
    agent = with_critics(soft("SAC", target_update_rate=0.25))
    signals = run(learn, agent)
    target = 1 + 0.9 * (min(5, 3) - 0.5 * LOG_DENSITY_NEXT)
    close(signals["q"], [[2, -0.5], [-1, 1]])
    close(signals["td_error"], [target - 0.75, 2])
    close(signals["critic_loss"], (((target - 2) ** 2 + (target + 0.5) ** 2) / 2 + 0.5 * (9 + 1) / 2) / 2)
    close(gradient(agent.critic_optimizer, "critic_1/output/bias"), [-(target - 2 + 0.5 * 3) / 2])
    # The lower critic is the second, whose slope is -1. The entropy widens the policy.
    close(signals["policy_loss"], 0.5 * LOG_DENSITY_NOW - min(1, 0))
    close(gradient(agent.policy_optimizer, "output/bias"), [1, -0.5])
    close(gradient(agent.temperature_optimizer, "log"), [-LOG_DENSITY_NOW + 1])
    close(weights_of(agent.target_critics)["critic_1/output/kernel"], [[3.25], [2]])


def test_the_temperature_rises_when_entropy_is_short_and_falls_when_it_is_ample():
    for target_entropy, change in ((2, 0.1), (0, -0.1)):
        agent = soft("SAC", learning_rate=0.1, target_entropy_per_dimension=target_entropy)
        learn(agent)
        close(agent.temperature["log"], log(0.5) + change)


def test_droqs_actor_climbs_the_mean_critic_once_in_several_updates():
    agent = with_critics(soft("SAC", policy_value="mean", updates_per_policy_update=3, target_update_rate=0))
    signals = [learn(agent, update) for update in (1, 2, 3)]
    assert int(agent.critic_optimizer.steps) == 3
    close(gradient(agent.policy_optimizer, "output/bias"), [-(2 - 1) / 2, -0.5])
    close(np.mean([each["policy_loss"] for each in signals]), 0.5 * LOG_DENSITY_NOW - (1 + 0) / 2)
    close(signals[0]["td_error"][0], 1 + 0.9 * (3 - 0.5 * LOG_DENSITY_NEXT) - 0.75)  # still the minimum


def test_droqs_critics_drop_other_units_at_each_pass_and_resume_exactly():
    agent = linear_agent("SAC", network={"hidden": [32], "critic_dropout": 0.5, "critic_layer_norm": True})
    order = [type(layer).__name__ for layer in agent.critics.model.members[0].layers]
    assert order == ["Dense", "Dropout", "LayerNormalization", "Activation", "Dense"]
    assert not any("norm" in name for name in agent.policy.shapes)

    def values(critics, **mode):
        return action_values(critics, tf.ones((4, 1)), tf.ones((4, 1)), **mode).numpy()

    close(values(agent.critics, training=False), values(agent.target_critics, training=False))
    first, of_target = values(agent.critics), values(agent.target_critics)
    state = agent.critics.get_state()
    second = values(agent.critics)
    assert not np.allclose(first, second)
    assert not np.allclose(first, of_target)
    agent.critics.set_state(state)
    assert np.array_equal(values(agent.critics), second)


@both_ways
def test_ddpg(run):
    agent = deterministic("DDPG")
    signals = run(learn, agent, noise=1.0)
    close(signals["td_error"], [1 + 0.9 * 5 - 2, 2 + 1])
    close(gradient(agent.critic_optimizer, "critic_1/output/kernel"), [0, -(3.5 * 0.5 - 0.5 * 3) / 2])
    close(signals["policy_loss"], -(2 * 0.6 + 1))
    close(gradient(agent.policy_optimizer, "output/bias"), [-2 * (1 - 0.6**2)])
    close(weights_of(agent.target_policy)["output/bias"], [0.25 * atanh(0.6)])
    close(weights_of(agent.target_critics)["critic_1/output/bias"], [0.25])


@pytest.mark.parametrize(
    ("noise", "limit", "next_value"),
    [(0.0, 0.5, min(5, 3)), (1.0, 0.5, min(5.4, 3.8)), (-10.0, 0.5, min(4, 1)), (10.0, 0.8, min(6, 5))],
)
def test_td3_bootstraps_from_the_lower_critic_at_a_smoothed_action(noise, limit, next_value):
    signals = learn(deterministic("TD3", target_noise_limit=limit), noise=noise)
    target = 1 + 0.9 * next_value
    close(signals["td_error"], [(abs(target - 2) + abs(target + 0.5)) / 2, 2])


@both_ways
def test_td3_delays_its_actor_and_all_targets_and_climbs_the_first_critic(run):
    agent = deterministic("TD3")
    run(learn, agent, update=1)
    assert (int(agent.critic_optimizer.steps), int(agent.policy_optimizer.steps)) == (1, 0)
    close(weights_of(agent.target_policy)["output/bias"], [0])
    close(weights_of(agent.target_critics)["critic_1/output/bias"], [0])
    run(learn, agent, update=2)
    close(gradient(agent.policy_optimizer, "output/bias"), [-2 * (1 - 0.6**2)])  # though the second is lower
    close(weights_of(agent.target_policy)["output/bias"], [0.25 * atanh(0.6)])
    close(weights_of(agent.target_critics)["critic_1/output/bias"], [0.25])


def quantile_critics(dropped):
    agent = soft("TQC", quantiles=2, dropped_quantiles_per_critic=dropped, target_update_rate=0.25)
    flat = np.zeros(4)
    set_weights(agent.critics, line("critic_1/", flat, [2, 3]) | line("critic_2/", flat, [0, 5]))
    set_weights(agent.target_critics, line("critic_1/", flat, [2, 1]) | line("critic_2/", flat, [10, 20]))
    return agent


@both_ways
def test_tqc_truncates_the_pool_and_not_each_critic(run):
    agent = quantile_critics(dropped=1)
    signals = run(agent.update_critics, transitions(), moment(agent), tf.zeros((2, 1)), tf.ones(2))
    # The targets are 1 + 0.9 * ((1, 2) + 1) = (2.8, 3.7), and (2, 2). The levels are 1/4 and 3/4.
    first_row = (0.32 + 1.2) / 8 + (0.02 / 4 + 0.245 * 3 / 4) / 2 + (2.3 + 3.2) / 8 + (1.7 + 0.8) / 8
    second_row = 0 + 0.5 / 4 + 1.5 / 4 + 2.5 / 4
    close(signals["critic_loss"], (first_row + 0.5 * second_row) / 2 / 4)
    close(signals["td_error"], [3.25 - 2.5, 2.5 - 2])
    close(weights_of(agent.target_critics)["critic_2/output/bias"], [7.5, 16.25])


def test_tqcs_actor_sees_every_atom_and_without_truncation_so_does_its_target():
    close(learn(quantile_critics(dropped=1))["policy_loss"], 0.5 * LOG_DENSITY_NOW - 2.5)
    close(
        learn(quantile_critics(dropped=0))["td_error"][0], 1 + 0.9 * (33 / 4 - 0.5 * LOG_DENSITY_NEXT) - 2.5
    )


@both_ways
def test_crossq_normalizes_both_states_together_and_holds_its_target_still(run):
    agent = soft("CrossQ")
    assert set(agent.weights.networks()) == {"policy", "critics", "temperature"}
    set_weights(agent.critics, line("critic_1/", [1, 0], 0) | line("critic_2/", [2, 0], 1))
    signals = run(agent.update_critics, transitions(), moment(agent), tf.zeros((2, 1)), tf.ones(2))
    z = 0.5 / sqrt(0.25 + 1e-3)  # states 0 and 1 become -z and z; in separate passes, both would be 0
    target = 1 + 0.9 * (min(z, 2 * z + 1) + 1)
    close(signals["q"], [[-z, 1 - 2 * z]] * 2)
    close(signals["td_error"], [target - 0.5 + 1.5 * z, 1.5 + 1.5 * z])
    close(gradient(agent.critic_optimizer, "critic_1/output/bias"), [-(target + z + 0.5 * (2 + z)) / 2])
    close(agent.critics.statistics["critic_1/input_norm/mean"], [0.01 * 0.5, 0.01 * -0.125])


@pytest.mark.slow
@both_ways
def test_crossqs_statistics_move_only_in_a_networks_own_update(run):
    agent = soft("CrossQ")
    for update in (2, 3):
        run(learn, agent, update)
    assert int(agent.critics.statistics["critic_2/input_norm/batches"]) == 2
    assert int(agent.policy.statistics["input_norm/batches"]) == int(agent.policy_optimizer.steps) == 1


def test_crossqs_critics_may_be_wider_than_its_actor():
    agent = linear_agent("CrossQ", network={"hidden": [4], "critic_hidden": [6]})
    assert agent.policy.shapes["hidden_1/kernel"] == (1, 4)
    assert agent.critics.shapes["critic_2/hidden_1/kernel"] == (2, 6)


def renormalizer(warmup):
    """Gamma is 2 and beta 1. The running mean is 0, and the running deviation 10."""
    network = Network(stack("test", (1,), [BatchRenorm(warmup, name="norm")]))
    set_weights(network, {"norm/gamma": 2, "norm/beta": 1})
    network.statistics["norm/variance"].assign([100.0])
    return network


@both_ways
@pytest.mark.parametrize(
    ("inputs", "standardized"),
    [
        ([0, 40], [0, 4]),  # as in acting
        ([-100, 100], [-3, 3]),  # r stops at 3
        ([-1, 1], [-1 / 3 / sqrt(1.001), 1 / 3 / sqrt(1.001)]),  # and at 1/3
        ([90, 110], [4, 6]),  # d stops at 5
    ],
)
def test_batch_renorm_corrects_towards_the_running_statistics_within_limits(run, inputs, standardized):
    outputs = run(renormalizer(warmup=0), tf.constant(inputs, tf.float32)[:, None], training=True)
    close(outputs[:, 0], 2 * np.array(standardized) + 1)


def test_batch_renorm_warms_up_as_batch_norm_and_keeps_its_gradient():
    network, inputs = renormalizer(warmup=1), tf.constant([[0.0], [40.0]])
    close(network(inputs, training=True)[:, 0], [-1, 3])
    close([network.statistics["norm/mean"], network.statistics["norm/variance"]], [[0.2], [99 + 4]])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = network(inputs, training=True)
    close(outputs, 2 * (inputs - 0.2) / sqrt(103) + 1)
    close(tape.gradient(outputs, inputs), 0)  # shifting a whole batch changes nothing


@both_ways
def test_naf(run):
    agent = linear_agent("NAF", target_update_rate=0.25)
    set_weights(agent.q, line("", [0, 7, 0], [atanh(0.5), 1, log(2)]))  # 7s + 1 - 2 (a - 0.5)²
    set_weights(agent.target_q, line("", [5, 3, 5], [0, 0, 0]))
    signals = run(learn, agent)
    close(signals["q"], [[1], [-3.5]])
    close(signals["td_error"], [1 + 0.9 * 3 - 1, 2 + 3.5])
    by_action, by_value, by_curvature = 0.5 * 5.5 * 6 * 0.75, -(2.7 + 0.5 * 5.5), 0.5 * 5.5 * 9
    close(gradient(agent.optimizer, "output/bias"), np.array([by_action, by_value, by_curvature]) / 2)
    close(weights_of(agent.target_q)["output/kernel"], [[3.75, 4, 3.75]])


def test_nafs_action_is_the_argmax_of_its_values():
    agent = linear_agent("NAF", env={"dimensions": 3}, network={"hidden": [8]})
    rng = np.random.default_rng(0)
    observation = rng.uniform(-9, 9, (200, 1)).astype(np.float32)
    best = agent.predict(
        PolicyInput(*[None] * len(PolicyInput._fields))._replace(observation=observation)
    ).greedy()
    other = best + rng.normal(0, 0.2, best.shape).astype(np.float32)
    assert np.abs(best).max() <= 1
    outputs = agent.q(observation)
    close(agent.action_value(outputs, best), outputs[:, 3])
    assert np.all(agent.action_value(outputs, other) < agent.action_value(outputs, best))


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_gradient_brings_nafs_action_back_from_where_tanh_is_flat(sign):
    agent = linear_agent("NAF")
    set_weights(agent.q, line("", [0, 0, 0], [20 * sign, 0, 0]))
    learn(agent)
    close(gradient(agent.optimizer, "output/bias")[0], 2 * (20 - 3) * sign)


@pytest.mark.parametrize("kind", ["SAC", "CrossQ", "DDPG", "NAF"])
def test_numpy_acts_as_keras_does(kind):
    agent = linear_agent(kind, env={"dimensions": 2}, network={"hidden": [8, 8]})
    network, rng = getattr(agent, agent.acts_with[0]), np.random.default_rng(0)
    observation = rng.normal(3, 2, (16, 1)).astype(np.float32)
    set_weights(network, {name: rng.normal(0, 0.5, shape) for name, shape in network.shapes.items()})
    network(observation, training=True)  # moves any statistics off their start
    assert not described_layers(network.model)[0]
    close(network.predict(observation), network(observation))


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("TQC", {"quantiles": 2}, "dropped_quantiles_per_critic.*leaves no target"),
        ("CrossQ", {"network": {"layer_norm": True}}, "network.layer_norm.*over the batch"),
        ("CrossQ", {"batch_size": 1}, "agent.batch_size.*batch of one"),
        ("CrossQ", {"target_update_rate": 0.1}, "target_update_rate.*unknown key"),
        ("SAC", {"network": {"critic_dropout": 1}}, "critic_dropout.*less than 1"),
        ("TD3", {"exploration": {"type": "Gaussian"}}, "exploration.type.*AdditiveNoise"),
        ("NAF", {"env": {"choices": 2}}, "agent.type.*discrete"),
    ],
)
def test_senseless_continuous_settings_are_refused(kind, settings, reason):
    with pytest.raises(coachlite.PresetError, match=reason):
        coachlite.load_preset(preset(kind, **settings))


@pytest.mark.slow
def test_droq_with_priorities_and_n_step_returns_resumes_exactly():
    droq = tiny(
        "SAC",
        "Pendulum-v1",
        agent__updates_per_policy_update=3,
        agent__n_step=3,
        network__critic_dropout=0.1,
        network__critic_layer_norm=True,
        memory__type="Prioritized",
        schedule__checkpoint_every=150,
    )
    train(droq, "whole")
    shutil.copytree("whole", "cut")
    shutil.rmtree("cut/checkpoints/step-000000256")
    assert train(droq, "cut", resume=True).exact_resume
    assert same_weights("whole", "cut")
