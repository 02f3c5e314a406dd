"""What sets Bootstrapped DQN, NEC and DFP apart, on numbers worked out by hand."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from running import make_agent, tiny, train
from stopping import assert_same_run, brief, resume, train_until

import coachlite
from coachlite.agents.value.dfp import future_target
from coachlite.agents.value.nec import NeuralDictionaries
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.wrapper import RunPhase
from coachlite.learning.batch import Batch, Now
from coachlite.memories.replay import ReplaySettings, UniformReplay, future_of
from coachlite.policy.exploration.policies import Greedy

CHAIN = "coachlite.environments.tasks:Chain"
STATES = np.eye(3, dtype=np.float32)


def on_three_states(name, **overrides):
    return make_agent(tiny(name, CHAIN, env__kwargs={"length": 3}, **overrides))


def make_table(network, table):
    """For a network with no hidden layer, whose inputs are one-hot."""
    kernel = np.reshape(table, (3, -1))
    network.set_state({"weights": {"output/kernel": kernel, "output/bias": 0 * kernel[0]}, "statistics": {}})


def batch_of(**columns):
    arrays = {name: np.array(column) for name, column in columns.items()}
    return Batch(
        {name: tf.constant(a, tf.float32 if a.dtype.kind == "f" else None) for name, a in arrays.items()}
    )


def update(agent, batch):
    return agent.update(batch, Now(tf.constant(1, tf.int64), {"learning_rate": 0.01}, 0))


def inputs(observation, measurements=None):
    return PolicyInput(observation, None, measurements, np.zeros(len(observation), bool))


def replay(agent, n_step=1, num_envs=1, **columns):
    """Each column is [time, ...]. Any further environments hold decoys."""
    context = {
        "spaces": agent.spaces,
        "num_envs": num_envs,
        "discount": 0.5,
        "n_step": n_step,
        "total_steps": 9,
    }
    memory = UniformReplay(ReplaySettings(type="Uniform", capacity=50), **context, rewards=lambda own, _: own)
    steps = {name: np.array(column)[:, None] for name, column in columns.items()}
    memory.add(
        {name: np.concatenate([a] + [np.ones_like(a)] * (num_envs - 1), 1) for name, a in steps.items()}
    )
    return memory


# Bootstrapped DQN


def two_heads(**overrides):
    agent = on_three_states("BootstrappedDQN", network__hidden=[], agent__heads=2, **overrides)
    # [state, action, head]. In state 1 the online heads prefer different actions.
    make_table(agent.q, [[[1, 2], [0, 0]], [[5, 0], [1, 3]], [[0, 0], [4, 1]]])
    make_table(agent.target_q, [[[0, 0], [0, 0]], [[2, 9], [8, 6]], [[0, 0], [0, 0]]])
    return agent


def bootstrap_batch():
    return batch_of(
        observation=STATES[[0, 0, 2]],
        action=[0, 0, 1],
        reward=[1.0, 1, 2],
        discount=[0.5, 0.5, 0],
        next_observation=STATES[[1, 1, 1]],
        next_action_mask=[[True, True], [False, True], [True, True]],
        bootstrap_mask=[[True, True], [True, False], [False, True]],
        weight=[1.0, 2, 1],
    )


def test_each_head_learns_its_own_double_target_from_its_own_sample():
    agent, batch = two_heads(), bootstrap_batch()
    assert_allclose(agent.target(batch), [[2, 5, 2], [4, 4, 2]])
    signals = update(agent, batch)
    # The errors that count are 1 and 2; 4; and 1.
    assert_allclose(signals["td_error"], [1.5, 4, 1])
    assert_allclose(signals["loss"], ((0.5 + 1.5) / 2 + 2 * 3.5 / 2 + 0.5 / 2) / 3, rtol=1e-6)
    kernel = agent.q.get_state()["weights"]["output/kernel"].reshape(3, 2, 2)
    assert_allclose(kernel[2, 1], [4, 1.01], rtol=1e-6)  # the first head never saw this transition


def test_the_prior_counts_in_acting_and_in_targets_and_never_learns():
    agent, batch = two_heads(agent__prior_scale=3), bootstrap_batch()
    prior = agent.prior.predict(STATES)
    assert 1 < np.sqrt(np.mean(prior**2)) < 6
    heads = agent.predict(inputs(STATES)).heads
    assert_allclose(heads.swapaxes(1, 2), agent.q.predict(STATES) + prior)
    assert_allclose(agent.target(batch)[:, 1], 1 + 0.5 * (prior[1, 1] + [8, 6]), rtol=1e-5)
    assert_allclose(update(agent, batch)["q"][:, 0], heads[0, :, 0], rtol=1e-5)
    assert_array_equal(agent.prior.predict(STATES), prior)


def test_bootstrap_masks_are_independent_draws():
    agent = two_heads(agent__mask_probability=0.25)
    greedy = Greedy(None, agent.spaces.actions, np.random.default_rng(0))
    mask = agent.current_policy().choose(inputs(STATES[[0] * 5000]), greedy)[1]["bootstrap_mask"]
    assert_allclose([*mask.mean(0), mask.all(1).mean()], [0.25, 0.25, 0.0625], atol=0.02)


@pytest.mark.parametrize(
    "overrides",
    [
        {"exploration__type": "Bootstrapped", "network__dueling": True, "memory__type": "Prioritized"},
        {"exploration__type": "UCB", "network__noisy": True, "agent__n_step": 3},
    ],
)
def test_ensembles_resume_exactly_and_load_with_their_priors(overrides):
    preset = brief("BootstrappedDQN", CHAIN, agent__prior_scale=1, env__num_envs=2, **overrides)
    agent = make_agent(preset, run_dir="whole")
    agent.improve()
    train_until(64, preset, "cut")
    resume("cut")
    assert_same_run("whole", "cut")
    loaded = make_agent(None, run_dir="cut", evaluate=True, overrides={"seed": 5})
    states = inputs(np.eye(20, dtype=np.float32))
    assert_array_equal(loaded.predict(states).heads, agent.predict(states).heads)
    with pytest.raises(coachlite.PresetError, match="prior_scale"):
        make_agent(preset | {"agent.prior_scale": 30}, run_dir="next", init_from="whole")


# NEC


def write(dictionaries, *entries):
    """Each entry is (action, identity, key, value)."""
    action, identity, key, value = map(np.array, zip(*entries, strict=True))
    dictionaries.write(
        action=action, identity=identity.astype(np.uint64), key=key[:, None], value=value, rate=0.25
    )


def stored(dictionaries, action=0):
    weights = dictionaries.get_state()["weights"]
    return list(zip(weights["keys"][action, :, 0].tolist(), weights["values"][action].tolist(), strict=True))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lookup_averages_the_nearest_values_by_inverse_distance(compiled):
    dictionaries = NeuralDictionaries(actions=3, capacity=4, key_size=1, neighbors=2)
    write(dictionaries, (0, 1, 1, 10), (0, 2, 9, 999), (0, 3, -2, 20), (1, 1, 5, 7))
    key = np.float32([[0], [1]])
    expected = [
        [np.average([10, 20], weights=[1 / 1.001, 1 / 4.001]), 7, 0],
        [np.average([10, 20], weights=[1 / 0.001, 1 / 9.001]), 7, 0],
    ]
    in_graph = tf.function(dictionaries.__call__, jit_compile=True) if compiled else dictionaries
    assert_allclose(in_graph(tf.constant(key)), expected, rtol=1e-6)
    assert_allclose(dictionaries.lookup(key), expected, rtol=1e-6)


def test_a_known_observation_moves_its_value_and_a_new_one_evicts_the_least_recently_used():
    dictionaries = NeuralDictionaries(actions=2, capacity=3, key_size=1, neighbors=1)
    write(dictionaries, (0, 1, 1, 10), (0, 2, 2, 20), (0, 1, 1.5, 50), (0, 3, 3, 30), (1, 1, 1, -1))
    assert stored(dictionaries) == [(1.5, 20), (2, 20), (3, 30)]
    dictionaries.lookup(np.float32([[2.1]]), counts_as_use=True)
    dictionaries.lookup(np.float32([[1.5]]))
    write(dictionaries, (0, 4, 4, 40), (0, 5, 5, 50))
    assert stored(dictionaries) == [(4, 40), (2, 20), (5, 50)]
    assert stored(dictionaries, 1)[0] == (1, -1)


def nec():
    agent = on_three_states("NEC", network__hidden=[], agent__key_size=1, agent__entries_per_action=4)
    make_table(agent.embedding, [0, 1, 2])
    return agent


def test_nec_writes_n_step_returns_once_they_are_complete():
    agent = nec()
    write(agent.dictionaries, (0, 98, 0, 8), (1, 99, 0, 80))
    memory = replay(
        agent,
        n_step=2,
        observation=STATES[[0, 1, 2, 1, 0]],
        next_observation=STATES[[1, 2, 0, 0, 1]],
        next_action_mask=[[True, False]] * 5,
        action=[0, 0, 0, 1, 1],
        reward=[1.0, 2, 4, 3, 100],
        terminated=[False, False, True, False, False],
        episode_start=[True, False, False, True, True],
    )
    agent.digest(memory, np.arange(5))
    assert stored(agent.dictionaries, 0)[1:] == [(0, 1 + 1 + 0.25 * 8), (1, 2 + 2), (2, 4)]
    assert stored(agent.dictionaries, 1)[1:] == [(1, 3 + 0.5 * 8), (0, 0), (0, 0)]  # a time limit


def test_nec_learns_its_embedding_keys_and_values_from_the_squared_error():
    agent = nec()
    write(agent.dictionaries, (0, 1, -1, 2), (0, 2, 1, 6), (1, 1, 2, 50))
    batch = batch_of(
        observation=STATES[[0, 0]],
        action=[0, 0],
        reward=[5.0, 5],
        discount=[0.5, 0],
        next_observation=STATES[[0, 0]],
        next_action_mask=[[True, False]] * 2,
        weight=[1.0, 2],
    )
    signals = update(agent, batch)  # the value is 4, and the targets are 7 and 5
    assert_allclose(signals["td_error"], [3, 1], rtol=1e-5)
    assert_allclose(signals["loss"], (9 + 2 * 1) / 2, rtol=1e-5)
    # Adam's first step is the learning rate. The query and the better key approach each other.
    assert_allclose(stored(agent.dictionaries)[:2], [(-1.01, 2.01), (0.99, 6.01)], rtol=1e-5)
    assert agent.embedding.get_state()["weights"]["output/kernel"][0] == pytest.approx(0.01, rel=1e-4)
    assert stored(agent.dictionaries, 1)[0] == (2, 50)


def test_evaluating_nec_does_not_count_as_using_its_entries():
    agent = nec()
    write(agent.dictionaries, (0, 1, 0, 1))
    for phase, last_used in (RunPhase.TEST, 1), (RunPhase.TRAIN, 2):
        agent.phase = phase
        agent.predict(inputs(STATES))
        assert agent.dictionaries.last_used[0, 0] == last_used


def test_nec_resumes_exactly_while_it_evicts():
    small = {"agent__entries_per_action": 8, "agent__neighbors": 2, "agent__n_step": 3}
    preset = brief("NEC", "CartPole-v1", memory__type="Prioritized", **small)
    train(preset, "whole")
    train_until(60, preset, "cut")
    resume("cut")
    assert_same_run("whole", "cut")


# DFP


@pytest.mark.parametrize("measured", [False, True])
def test_the_future_stands_still_after_a_termination_and_is_missing_after_a_time_limit(measured):
    reward = np.array([1.0, 2, 4, 8, 16, 32, 64])
    memory = replay(
        make_agent(tiny("DFP", "goal_tasks:Shop" if measured else CHAIN)),
        num_envs=2,
        reward=reward * (not measured),
        measurements=np.array([[100, 101, 103, 200, 208, 300, 332]]).T,
        next_measurements=np.array([[101, 103, 107, 208, 224, 332, 396]]).T,
        terminated=np.arange(7) == 2,
        episode_start=np.isin(np.arange(7), [0, 3, 5]),
    )
    future = future_of(memory, 2 * np.array([0, 2, 3, 6]), np.array([1, 2, 4]))
    assert_array_equal(future.change[..., 0], [[1, 3, 7], [4, 4, 4], [8, 24, 24], [64, 64, 64]])
    assert_array_equal(future.steps_missing, [[0, 0, 0], [0, 0, 0], [0, 0, 2], [0, 1, 3]])
    assert_array_equal(future.last, 2 * np.array([2, 2, 4, 6]))


def test_missing_steps_are_interpolated_within_the_paces_that_were_seen():
    prediction = tf.Variable([[[2.0], [5], [9]], [[99], [99], [99]], [[99], [-99], [99]]])
    with tf.GradientTape() as tape:
        target = future_target(
            change=tf.constant([[[1.0], [1], [1]], [[3], [3], [4]], [[0], [0], [0]]]),  # 0 to 3 a step
            steps_missing=tf.constant([[0.0, 1, 3], [0, 0, 0], [0, 1, 3]]),
            next_prediction=prediction * 1,
            offsets=(1, 2, 4),
        )
    assert_allclose(target[..., 0], [[1, 1 + 2, 1 + (5 + 9) / 2], [3, 3, 4], [0, 3, (0 + 12) / 2]])
    assert tape.gradient(target, prediction) is None


def test_dfp_adds_its_two_streams_and_regresses_the_action_that_was_taken():
    agent = on_three_states("DFP", agent__offsets=[1, 2], agent__offset_weights=[1, 3], agent__goal=[2])
    weights = {name: 0 * value for name, value in agent.predictor.get_state()["weights"].items()}
    weights |= {"output/value/bias": [1, 2], "output/advantage/bias": [5, 7, 5, 5]}
    agent.predictor.set_state({"weights": weights, "statistics": {}})  # predicts (1, 3) and (1, 1)
    assert_allclose(agent.predict(inputs(STATES[:1])).scores, [[2 * (1 + 9) / 4, 2 * (1 + 3) / 4]])
    batch = batch_of(
        observation=STATES[:2],
        action=[0, 1],
        change=[[[0.0], [5]], [[2], [2]]],
        steps_missing=[[0.0, 0], [0, 1]],
        next_observation=STATES[1:],
        worth=[agent.prediction.worth(agent.moments)] * 2,
        weight=[1.0, 2],
    )
    signals = update(agent, batch)  # the targets are (0, 5) and (2, 3)
    assert_allclose(signals["td_error"], [1.5, 1.5])
    assert_allclose(signals["loss"], ((1 + 4) + 2 * (1 + 4)) / 2)


def test_dfp_pursues_its_goal_in_the_measurements_own_units_and_takes_a_new_one_without_training():
    settings = {"agent__offsets": [1, 2], "agent__learning_rate": 0.02, "agent__updates_per_train": 8}
    train(tiny("DFP", "goal_tasks:Shop", agent__goal=[1, 0.2], **settings))
    policy, observation = coachlite.load_policy("run"), np.zeros(1)
    assert policy.act(observation, measurements=[101, 10]) == 1
    with pytest.raises(ValueError, match="pass `measurements`"):
        policy.act(observation)
    other = make_agent(None, run_dir="run", evaluate=True, overrides={"agent.goal": [1, 0.05]})
    assert other.predict(inputs(np.float32([[0]]), np.float32([[101, 10]]))).greedy() == [0]
    with pytest.raises(coachlite.PresetError, match="offsets"):
        make_agent(None, run_dir="run", evaluate=True, overrides={"agent.offsets": [1, 9]})


@pytest.mark.parametrize(
    ("level", "subject"), [("goal_tasks:Shop", "environment's measurements"), (CHAIN, "reward")]
)
def test_dfp_says_what_it_predicts(level, subject, caplog):
    with caplog.at_level("INFO", "coachlite"):
        make_agent(tiny("DFP", level))
    assert f"DFP predicts the {subject}" in caplog.text


def test_dfp_resumes_exactly_with_measurements():
    preset = brief("DFP", "goal_tasks:Shop", env__num_envs=2, memory={"type": "Prioritized", "capacity": 31})
    train(preset, "whole")
    train_until(58, preset, "cut")
    resume("cut")
    assert_same_run("whole", "cut")


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("DQN", {"exploration__type": "Bootstrapped"}, "DQN gives action values, which this cannot"),
        ("NEC", {"exploration__type": "UCB"}, "NEC gives action values, which this cannot"),
        (
            "BootstrappedDQN",
            {"agent__mask_probability": 0},
            "agent.mask_probability: expected greater than 0",
        ),
        ("NEC", {"network__dueling": True}, "network.dueling: unknown key"),
        ("DFP", {"network__noisy": True}, "network.noisy: unknown key"),
        ("NEC", {"agent__batch_transform": "copy:copy"}, "agent.batch_transform: NEC fills"),
        ("DFP", {"agent__batch_transform": "copy:copy"}, "agent.batch_transform: DFP's targets"),
        ("DFP", {"network__hidden": []}, "two streams"),
        ("DFP", {"agent__n_step": 2}, "looks ahead by agent.offsets"),
        ("DFP", {"agent__goal": [1]}, "needs 2 numbers, one for each measurement"),
        ("DFP", {"agent__offsets": [2, 1]}, "offsets must rise"),
        ("DFP", {"agent__offsets": []}, "agent.offsets"),
        ("DFP", {"agent__offset_weights": [1]}, "one for each offset"),
        ("DFP", {"exploration__distillation": {"weight": 1}}, "a bonus would do nothing"),
    ],
)
def test_refusals(name, overrides, reason):
    with pytest.raises(coachlite.PresetError, match=reason):
        coachlite.load_preset(tiny(name, "goal_tasks:Shop", **overrides))
