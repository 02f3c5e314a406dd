"""The updates of the on-policy agents, worked out by hand on linear networks."""

from math import log

import numpy as np
import pytest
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
)

import coachlite
from coachlite.agents.registry import AGENTS

ENTROPY = 0.25 * log(4) + 0.75 * log(4 / 3)


def chooser(kind, **settings):
    """Of the allowed actions, 0 has probability 1/4 and 1 has 3/4. A critic gives twice the observation."""
    settings = {"normalize_advantage": False, "entropy_weight": 0} | settings
    agent = linear_agent(kind, env={"choices": 3}, **settings)
    actor = [0, 0, 0], [0, log(3), 9]
    has_critic = kind != "PolicyGradient"
    set_weights(
        agent.policy, line("actor/", *actor) | line("critic/", 2, 0) if has_critic else line("", *actor)
    )
    return agent


def rollout():
    """Two environments take a step each. The first terminates, and the second is cut."""
    return batch_of(
        observation=[[[1.0], [0.5]]],
        action=[[0, 1]],
        action_mask=[[[True, True, False]] * 2],
        reward=[[6.0, -3.0]],
        discount=[[0.0, 0.5]],
        continues=[[0.0, 0.0]],
        next_observation=[[[99.0], [2.0]]],
        weight=[[1.0, 1.0]],
    )


def prepared(agent):
    """With a critic, the value targets are 6 and -1, and the advantages 4 and -2."""
    return agent.prepare(rollout(), moment(agent)).flattened()


def learn(agent):
    return agent.update(prepared(agent), moment(agent))


def make_even(agent):
    set_weights(agent.policy, {"actor/output/bias": [0, 0, -4]})


@both_ways
def test_actor_critic_follows_the_advantage_and_regresses_on_the_return(run):
    agent = chooser("ActorCritic", value_weight=0.25)
    signals = run(learn, agent)
    close(signals["policy_loss"], [-4 * log(0.25), 2 * log(0.75)])
    close(signals["value_loss"], [16, 4])
    close(signals["entropy"], ENTROPY)
    assert float(signals["gradient_norm"]) > (2 * 1.75**2 + 0.75**2) ** 0.5  # of these weights, and others
    # -(4 * (3/4, -3/4) - 2 * (-1/4, 1/4)) / 2, and nothing for the masked action
    close(gradient(agent.optimizer, "actor/output/bias"), [-1.75, 1.75, 0])
    # 0.25 * -2 * (4 * 1 - 2 * 0.5) / 2: nothing flows through the advantage or the target
    close(gradient(agent.optimizer, "critic/output/kernel"), [-0.75])


@pytest.mark.parametrize("kind", ["PPO", "KLPenaltyPPO"])
def test_ppos_first_update_is_the_actor_critics(kind):
    agent = chooser(kind, value_weight=0.25)
    learn(agent)
    close(gradient(agent.optimizer, "actor/output/bias"), [-1.75, 1.75, 0])
    close(gradient(agent.optimizer, "critic/output/kernel"), [-0.75])


@pytest.mark.parametrize(("kind", "prefix"), [("ActorCritic", "actor/"), ("PolicyGradient", "")])
def test_the_entropy_bonus_evens_the_policy_out(kind, prefix):
    plain, rewarded = chooser(kind), chooser(kind, entropy_weight=2)
    learn(plain), learn(rewarded)
    name = f"{prefix}output/bias"
    slope = 0.25 * 0.75 * log(3)  # of the entropy, by the rarer action's logit
    close(gradient(rewarded.optimizer, name) - gradient(plain.optimizer, name), [-2 * slope, 2 * slope, 0])


def test_advantages_are_standardized_on_request():
    close(learn(chooser("PPO", normalize_advantage=True))["policy_loss"], [-1, 1])


@both_ways
def test_ppo_stops_pushing_once_the_ratio_leaves_the_range(run):
    agent = chooser("PPO", clip_range=0.5)
    batch = prepared(agent)
    make_even(agent)  # the ratios are now 2 and 2/3
    signals = run(agent.update, batch, moment(agent))
    close(signals["policy_loss"], [-1.5 * 4, 2 / 3 * 2])
    close(signals["kl"], [1 - log(2), -1 / 3 - log(2 / 3)])
    assert np.asarray(signals["clip_fraction"]).tolist() == [True, False]
    close(gradient(agent.optimizer, "actor/output/bias"), [-1 / 3, 1 / 3, 0])  # from the second row alone


KL_TO_EVEN = 0.25 * log(0.5) + 0.75 * log(1.5)  # 0.131; the other way round it is 0.144


@both_ways
def test_the_kl_penalty_pulls_back_towards_the_old_policy(run):
    agent = chooser("KLPenaltyPPO", initial_kl_penalty=3)
    batch = prepared(agent)
    make_even(agent)
    signals = run(agent.update, batch, moment(agent))
    close(signals["policy_loss"], [-2 * 4 + 3 * KL_TO_EVEN, 2 / 3 * 2 + 3 * KL_TO_EVEN])
    slope = -(8 * 0.5 + 4 / 3 * 0.5) / 2 + 3 * (0.5 - 0.25)
    close(gradient(agent.optimizer, "actor/output/bias"), [slope, -slope, 0])
    close(agent.kl_penalty, 3)


@pytest.mark.parametrize(("target_kl", "penalty"), [(0.08, 6), (0.09, 3), (0.19, 3), (0.2, 1.5)])
def test_the_kl_penalty_adapts_after_the_rollout_and_is_saved(target_kl, penalty):
    agent = chooser("KLPenaltyPPO", initial_kl_penalty=3, target_kl=target_kl)
    batch = prepared(agent)
    make_even(agent)
    close(agent.conclude(batch, moment(agent))["kl"], KL_TO_EVEN)
    close(agent.weights.training_state()["kl_penalty"], penalty)


def test_rows_on_which_a_batched_copy_only_resets_count_for_nothing():
    agent = chooser("KLPenaltyPPO", normalize_advantage=True)
    env = agent.tuning_parameters.env.model_copy(update={"batched": True})
    agent.tuning_parameters = agent.tuning_parameters.replace(env=env)
    reset = {"advantage": [50.0], "value_target": [1e4], "weight": [0.0], "old_outputs": [[9.0, 0.0, 0.0]]}
    steps = prepared(agent)
    batch = batch_of(
        **{
            name: [*rows.numpy().tolist(), *reset.get(name, rows[:1].numpy().tolist())]
            for name, rows in steps.items()
        }
    )
    make_even(agent)
    close(agent.least_deviation(batch), 0.035)
    close(agent.advantage(batch)[:2], [1, -1])
    close(agent.conclude(batch, moment(agent))["kl"], KL_TO_EVEN)


@both_ways
def test_reinforce_has_no_critic_and_completes_a_cut_episode_with_the_mean_return(run):
    agent = chooser("PolicyGradient")
    assert set(agent.policy.shapes) == {"output/kernel", "output/bias"}
    signals = run(learn, agent)
    # b = (6 + (-3 + b / 2)) / 2 = 2, so the returns are 6 and -2, and the advantages 4 and -4.
    close(np.mean(signals["baseline"]), 2)
    close(signals["policy_loss"], [-4 * log(0.25), 4 * log(0.75)])
    close(gradient(agent.optimizer, "output/bias"), [-2, 2, 0])


def test_a_gaussian_actor_learns_its_mean_and_its_deviation():
    agent = linear_agent("ActorCritic", initial_log_std=log(2))
    set_weights(agent.policy, line("actor/", 0, 1))
    batch = batch_of(observation=[[0.0]], action=[[5.0]], advantage=[3.0], value_target=[0.0], weight=[1.0])
    agent.update(batch, moment(agent))
    close(gradient(agent.optimizer, "actor/output/bias"), [-3 * 4 / 4])
    close(gradient(agent.optimizer, "actor/log_std/value"), [-3 * (4 - 1)])


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("ActorCritic", {"epochs": 2}, "agent.epochs.*one pass"),
        ("PolicyGradient", {"epochs": 2}, "agent.epochs.*one pass"),
        ("PPO", {"batch_size": 1}, "agent.normalize_advantage.*one transition"),
        ("PolicyGradient", {"rollout_steps_per_env": 1}, "agent.normalize_advantage.*one transition"),
        ("PPO", {"exploration": {"type": "greedy"}}, "exploration.type.*use Gaussian"),
        ("KLPenaltyPPO", {"clip_range": 0.2}, "agent.clip_range.*unknown key"),
    ],
)
def test_senseless_settings_are_refused(kind, settings, reason):
    with pytest.raises(coachlite.PresetError, match=reason):
        coachlite.load_preset(preset(kind, **settings))


def test_other_spellings_of_the_policy_agents():
    spellings = {"A2C": "ActorCritic", "PolicyGradients": "PolicyGradient", "SoftActorCritic": "SAC"}
    assert {alias: AGENTS.canonical(alias) for alias in spellings} == spellings
