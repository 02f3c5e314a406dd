"""Settings that many agents share, and that do nothing until they are given."""

from math import log

import numpy as np
import pytest
from agent_cases import cases
from linear_agents import (
    Line,
    batch_of,
    both_ways,
    close,
    line,
    linear_agent,
    moment,
    set_weights,
    weights_of,
)
from running import make_agent, rows, tiny, train, weights
from stopping import assert_same_run, brief, resume, train_until

import coachlite
from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.optimizer import Adam
from coachlite.networks.network import Network, Parameters
from coachlite.policy.exploration.outputs import GaussianAction, SquashedGaussianAction
from coachlite.policy.exploration.registry import Gaussian

WITH_CRITICS = (
    "PPO",
    "KLPenaltyPPO",
    "ActorCritic",
    "SAC",
    "TQC",
    "CrossQ",
    "DDPG",
    "TD3",
    "CQL",
    "TD3BC",
    "IQL",
)


def level(continuous):
    return "Pendulum-v1" if continuous else "CartPole-v1"


def test_decay_shrinks_kernels_by_the_learning_rate_and_spares_biases():
    parameters = Parameters(kernel=[[2.0]], bias=[2.0])
    Adam(parameters, weight_decay=0.5).apply(np.float32([3, 3]), 0.1)
    close(parameters.flat, [2 * (1 - 0.1 * 0.5) - 0.1, 2 - 0.1])


def test_with_a_rate_for_each_weight_adam_takes_the_steps_of_separate_optimisers():
    def after_three_steps(rate):
        adam = Adam(Parameters(kernel=[[1.0, 1.0]]), epsilon=0.5, betas=(0.5, 0.75), weight_decay=0.1)
        for gradient in (3, -1, 2):
            adam.apply(np.float32([gradient, 2 * gradient]), rate)
        return adam.parameters.flat.numpy()

    close(after_three_steps(np.float32([0.1, 0.3])), [after_three_steps(0.1)[0], after_three_steps(0.3)[1]])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "continuous"), list(cases()))
def test_every_networks_optimiser_takes_the_epsilon_and_the_decay(name, continuous):
    agent = make_agent(tiny(name, level(continuous), agent__adam_epsilon=0.25, agent__weight_decay=0.5))
    optimisers = [part for part in agent.weights.parts().values() if isinstance(part, Adam)]
    of_networks = [each for each in optimisers if isinstance(each.parameters, Network)]
    assert {(each.epsilon, each.weight_decay) for each in of_networks} == {(0.25, 0.5)}
    assert not any(each.weight_decay for each in optimisers if each not in of_networks)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_CRITICS)
def test_the_critics_have_their_own_width_and_rate(name):
    own = {"agent.learning_rate": 0, "agent.critic_learning_rate": {"from": 0.01, "to": 0.001}}
    own |= {"network.critic_hidden": [5], "compute.compile": "eager", "env.normalize_observation": False}
    agent = make_agent(tiny(name, "Pendulum-v1", **own), run_dir="run", overrides=_briefly(name))
    networks = {key: each for key, each in agent.weights.networks().items() if "target" not in key}
    before = {key: weights_of(network) for key, network in networks.items()}
    agent.improve()
    seen = set()
    for key, network in networks.items():
        for array, value in weights_of(network).items():
            seen.add(is_critic := key == "state_value" or array.startswith("critic"))
            if array.endswith("kernel"):
                assert np.array_equal(value, before[key][array]) != is_critic, array
            if array.endswith("hidden_1/bias"):
                assert value.shape == (5 if is_critic else 16,)
    assert seen == {False, True}


def _briefly(name):
    return {
        "schedule.total_steps": 2 if name in ("CQL", "TD3BC", "IQL") else 48,
        "schedule.evaluation_episodes": 0,
    }


def test_layers_that_the_critic_shares_keep_the_actors_rate():
    own = {"agent.learning_rate": 0.5, "agent.critic_learning_rate": 0.25, "network.recurrent": True}
    agent = make_agent(tiny("PPO", **own))
    rates = agent.policy.split(agent.learning_rates(moment(agent)).numpy())
    assert {name for name, rate in rates.items() if (rate != 0.5).any()} == {
        "critic/output/kernel",
        "critic/output/bias",
    }
    close(rates["critic/output/bias"], 0.25)


@pytest.mark.parametrize(
    ("name", "continuous", "key", "value", "others"),
    [
        ("DQN", False, "agent.critic_learning_rate", 0.1, {}),
        ("NAF", True, "agent.critic_learning_rate", 0.1, {}),
        ("PolicyGradient", True, "network.critic_hidden", [4], {}),
        ("PPO", False, "network.critic_hidden", [4], {"network.recurrent": True}),
        ("CQL", False, "network.critic_hidden", [], {}),
        ("CQL", False, "agent.critic_learning_rate", 0, {}),
        ("CQL", False, "agent.learn_temperature", False, {}),
        ("TD3", True, "agent.learn_temperature", False, {}),
        ("ActorCritic", True, "agent.target_kl", 0.1, {}),
        ("PPO", False, "exploration.correlation", 0.5, {}),
        ("SAC", True, "exploration.correlation", 1.5, {}),
        ("SAC", True, "agent.critic_learning_rate", -1, {}),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(name, continuous, key, value, others):
    with pytest.raises(coachlite.PresetError, match=key):
        coachlite.load_preset(tiny(name, level(continuous), **others, **{key: value}))


@both_ways
def test_a_fixed_temperature_is_the_presets_whatever_was_learned_before(run):
    agent = linear_agent("SAC", learning_rate=0.1, initial_temperature=0.5, learn_temperature=False)
    set_weights(agent.temperature, {"log": log(3)})
    columns = dict.fromkeys(("observation", "action", "next_observation"), ((0.0,),))
    batch = batch_of(**columns, reward=[0.0], discount=[0.0], weight=[1.0])
    close(run(lambda: agent.update(batch, moment(agent)))["temperature"], 0.5)
    close(agent.temperature["log"], log(3))


@pytest.mark.parametrize(("target_kl", "steps"), [(0.21, 1), (0.2, 0)])
def test_ppo_takes_no_step_past_one_and_a_half_times_target_kl(target_kl, steps):
    agent = linear_agent("PPO", env={"choices": 2}, target_kl=target_kl, normalize_advantage=False)
    set_weights(agent.policy, line("actor/", [0, 0], [0, 0]))
    batch = batch_of(
        observation=[[0.0]],
        action=[0],
        old_log_probability=[log(0.25)],
        advantage=[1.0],
        value_target=[0.0],
        weight=[1.0],
    )
    close(agent.update(batch, moment(agent))["kl"], 2 - 1 - log(2))  # 0.307
    assert int(agent.optimizer.steps) == steps


@pytest.mark.parametrize(
    "mode", ["eager", *(pytest.param(m, marks=pytest.mark.slow) for m in ("graph", "xla"))]
)
def test_target_kl_ends_one_rollouts_updates_and_the_next_begins_anew(mode):
    own = {"agent.target_kl": 1e-9, "agent.learning_rate": 0.01, "schedule.total_steps": 96}
    summary = train(tiny("PPO", **own, compute__compile=mode))
    assert summary.updates == weights("run")["/optimizer/steps"] == 3  # of four for each rollout
    signals = {row["name"]: float(row["value"]) for row in rows("run", "signals.csv")}
    assert signals["updates_taken"] == 1
    assert signals["entropy"] == pytest.approx(log(2), abs=0.02)  # a mean over the minibatches tried


@pytest.mark.parametrize("kind", [GaussianAction, SquashedGaussianAction])
def test_correlated_noise_keeps_the_policys_deviation_and_ends_with_the_episode(kind):
    copies = 20_000
    exploration = Gaussian({"correlation": 0.8}, None, np.random.default_rng(0))
    output = kind(np.ones((copies, 1), np.float32), np.full((copies, 1), log(0.5), np.float32))
    starts = np.arange(copies) < copies // 2
    inputs = PolicyInput(*[None] * len(PolicyInput._fields))._replace(episode_start=starts)
    actions = np.hstack([exploration.choose(output, inputs) for _ in range(3)])
    assert actions.dtype == np.float32
    drawn = np.arctanh(actions) if kind is SquashedGaussianAction else actions
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [[1] * 3, [0.5] * 3], atol=0.015)
    np.testing.assert_allclose(np.corrcoef(drawn[~starts].T)[0], [1, 0.8, 0.64], atol=0.03)
    np.testing.assert_allclose(np.corrcoef(drawn[starts].T)[0], [1, 0, 0], atol=0.03)


class FirstPays(Line):
    """An episode of 2,000 steps, whose return is the share of its actions that were 0. The last is masked."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)[0], {"action_mask": [True, True, False]}

    def step(self, action):
        assert action != 2
        self.steps += 1
        info = {"action_mask": [True, True, False]}
        return np.zeros(1, np.float32), (action == 0) / 2000, self.steps == 2000, False, info


def test_evaluations_take_random_allowed_actions_and_the_loaded_policy_takes_none():
    own = {"env.kwargs": {"choices": 3}, "agent.learning_rate": 0, "schedule.evaluation_epsilon": 0.4}
    agent = make_agent(brief("PPO", f"{__name__}:FirstPays", **own), run_dir="run")
    set_weights(agent.policy, {"actor/output/bias": [9, 0, 0]})
    assert agent.improve().last_evaluation.mean_return == pytest.approx(1 - 0.4 / 2, abs=0.04)
    policy, mask = coachlite.load_policy("run"), np.array([True, True, False])
    assert {int(policy.act(np.zeros(1, np.float32), action_mask=mask)) for _ in range(50)} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"), [("PPO", {"agent.target_kl": 1e-4}), ("SAC", {"agent.learn_temperature": False})]
)
def test_a_run_with_them_all_resumes_exactly(name, own):
    own = own | {
        "agent.critic_learning_rate": {"from": 1e-2, "to": 1e-3},
        "agent.adam_epsilon": 1e-3,
        "agent.weight_decay": 0.1,
        "network.critic_hidden": [5],
        "exploration.correlation": 0.9,
        "schedule.evaluation_epsilon": 0.3,
    }
    preset = brief(name, "Pendulum-v1", **own)
    train(preset, "whole")
    train_until(53, preset)
    resume()
    assert_same_run("run", "whole")
