"""Policies that remember their episode."""

from pathlib import Path

import images
import numpy as np
import pytest
import tensorflow as tf
from marks import slow
from running import make_agent, tiny, train, weights
from stopping import assert_same_run, brief, resume, train_until

import coachlite
from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.batch import Batch
from coachlite.memories.rollout import rollout_minibatches
from coachlite.networks.actor_critic import LSTMStep
from coachlite.policy.exploration.policies import Greedy

RECURRENT = {"network__recurrent": True, "network__recurrent_size": 16, "network__sequence_steps": 8}


def test_the_step_is_an_lstms():
    step, reference = LSTMStep(3, 2), images.keras.layers.LSTMCell(2)
    reference.build((None, 3))
    rng = np.random.default_rng(0)
    kernel, bias, x = (rng.standard_normal(shape, np.float32) for shape in [(5, 8), (8,), (4, 7)])
    their_order = [0, 1, 2, 3, 6, 7, 4, 5]
    reference.set_weights([kernel[:3, their_order], kernel[3:, their_order], bias[their_order]])
    _, expected = reference(x[:, :3], [x[:, 3:5], x[:, 5:]])
    assert step.formula(np, x, kernel, bias) == pytest.approx(np.concatenate(expected, -1), abs=1e-5)


def test_minibatches_are_whole_sequences_of_one_environment():
    steps = {name: np.zeros((6, 2), bool) for name in ("episode_start", "terminated", "reward")}
    rng = np.random.default_rng(0)
    rows = rollout_minibatches(
        steps, discount=1, rewards=lambda r, _: r, epochs=1, batch_size=6, rng=rng, sequence_steps=3
    ).positions
    sequences = rows.reshape(2, 3, 2).swapaxes(1, 2).reshape(4, 3)
    assert sorted(sequences.tolist()) == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]


def test_learning_sees_what_acting_saw_and_an_episode_begins_with_no_memory():
    agent = make_agent(tiny("PPO", "images:Recall", **RECURRENT))
    seen = np.random.default_rng(0).standard_normal((9, 2, 2), np.float32)
    seen[5, 1] = seen[0, 1]
    starts = np.zeros((8, 2), bool)
    starts[0] = starts[5, 1] = True
    exploration = Greedy(None, agent.spaces.actions, None)
    exploration.choose = lambda output, inputs: output.scores
    acted = [agent.choose_action(PolicyInput(seen[t], None, None, starts[t]), exploration) for t in range(8)]
    outputs = np.array([output for output, _ in acted])
    assert (outputs[5, 1] == outputs[0, 1]).all()

    columns = {name: np.array([info[name] for _, info in acted]) for name in acted[0][1]}
    columns |= {"observation": seen[:-1], "next_observation": seen[1:], "reward": np.zeros((8, 2))}
    rollout = Batch({name: tf.constant(column) for name, column in columns.items()})
    learned, value, next_value = (each.numpy() for each in agent.actor_critic.over_rollout(rollout))
    assert learned.reshape(outputs.shape) == pytest.approx(outputs, abs=1e-6)
    later_half = Batch({name: column[4:] for name, column in rollout.items()}).flattened()
    assert agent.actor_critic(later_half, steps=4)[1].numpy().reshape(4, 2) == pytest.approx(
        value[4:], abs=1e-6
    )
    # At a time limit, the value of what came next is that of an agent that still remembers.
    assert (np.isclose(next_value[:-1], value[1:], atol=1e-6) == ~starts[1:]).all()


@pytest.mark.parametrize("agent", ["PPO", slow("ActorCritic")])
def test_a_cue_is_remembered_in_evaluation_and_by_a_loaded_policy(agent):
    settings = {"env__num_envs": 8, "agent__learning_rate": 1e-2, "agent__batch_size": 128}
    settings["network__activation"] = "tanh"  # at this rate, sixteen ReLUs can all die
    preset = tiny(agent, "images:Recall", agent__rollout_steps_per_env=16, **settings, **RECURRENT)
    summary = train(preset | {"schedule.total_steps": 8000, "schedule.evaluation_episodes": 30})
    assert summary.last_evaluation.mean_return == 1
    policy, env = coachlite.load_policy("run"), images.Recall()
    for seed in range(10):
        policy.reset()
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            # The cue is seen while sampling, and asked for while choosing greedily.
            action = policy.act(observation, deterministic=bool(seed % 2 or env.steps))
            observation, reward, is_over, *_ = env.step(action)
        assert reward == 1


def test_evaluating_and_resuming_inside_an_episode_leave_the_memory_alone():
    preset = brief("PPO", env__num_envs=2, schedule__total_steps=64, agent__type="KLPenaltyPPO", **RECURRENT)
    preset |= {"schedule.evaluate_every": 22}
    train(preset, "unbroken")
    train_until(38, preset)
    assert resume().exact_resume
    assert_same_run("run", "unbroken")
    other = make_agent(preset | {"network.sequence_steps": 4})
    other.start_from(Path("run"))
    assert (
        other.policy.get_state()["weights"]["lstm/kernel"] == weights("run")["/policy/weights/lstm/kernel"]
    ).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network.sequence_steps": 5}, "5 must divide agent.rollout_steps_per_env"),
        ({"agent.batch_size": 4}, "at least 8"),
        ({"agent.batch_transform": "images:pooled"}, "steps in order"),
    ],
)
def test_settings_that_would_break_sequences_are_refused(changes, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny("PPO", **RECURRENT) | changes)
