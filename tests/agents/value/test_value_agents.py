"""Each value agent's own rule, on networks that are tables: three one-hot states by three actions."""

import math

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from running import make_agent, tiny

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.batch import Batch, Now

STATES = np.eye(3, dtype=np.float32)
ONLINE = [[1, 2, 0], [5, 1, 3], [9, 4, 0]]
TARGET = [[2, 6, 3], [1, 7, 4], [8, 2, 5]]
ALL, NOT_0, NOT_1 = [True, True, True], [False, True, True], [True, False, True]
# The second row is a termination. The last two arrive where the best action is not allowed.
TRANSITIONS = {
    "observation": STATES[[0, 0, 1, 0]],
    "action_mask": [ALL, ALL, NOT_1, ALL],
    "action": [0, 2, 0, 2],
    "reward": [1.0, 2.0, 0.0, 0.0],
    "discount": [0.5, 0.0, 0.5, 0.5],
    "next_observation": STATES[[1, 2, 2, 2]],
    "next_action_mask": [ALL, ALL, NOT_0, NOT_0],
    "weight": [1.0, 0.5, 0.0, 2.0],
}
DQN_TARGETS = [4.5, 2, 2.5, 2.5]
DDQN_TARGETS = [1.5, 2, 1, 1]

# Over the returns 0, 2 and 4. By their means: LOW 1.5, EVEN 2, PEAKED 2, HIGH 2.5 and TOP 3.4.
LOW, EVEN, PEAKED = [0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.1, 0.8, 0.1]
HIGH, TOP = [0.25, 0.25, 0.5], [0.1, 0.1, 0.8]
CATEGORICAL = {
    "online": np.log([[EVEN, TOP, EVEN], [HIGH, LOW, PEAKED], [TOP, HIGH, LOW]]),
    "target": np.log([[TOP, TOP, TOP], [LOW, HIGH, PEAKED], [TOP, LOW, EVEN]]),
    "agent__atoms": 3,
    "agent__v_min": 0,
    "agent__v_max": 4,
}
# Two quantiles, whose means are the tables above. The last action has the highest single quantile.
SPREAD = np.array([[-1, 1], [-2, 2], [-8, 8]])
QUANTILES = {
    "online": np.expand_dims(ONLINE, -1) + SPREAD,
    "target": np.expand_dims(TARGET, -1) + SPREAD,
    "agent__quantiles": 2,
}
PLAIN = {"network__dueling": False, "network__noisy": False, "exploration__type": "EGreedy"}


class ThreeByThree(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return STATES[0], {}


def preset(name, **overrides):
    return tiny(name, f"{__name__}:ThreeByThree", **overrides)


def tabular(name, online=ONLINE, target=TARGET, **overrides):
    agent = make_agent(preset(name, network__hidden=[], **overrides))
    for part, table in {"q": online, "target_q": target}.items():
        if hasattr(agent, part):
            kernel = np.reshape(table, (3, -1))
            weights = {"output/kernel": kernel, "output/bias": np.zeros(kernel.shape[1])}
            getattr(agent, part).set_state({"weights": weights, "statistics": {}})
    return agent


def table_of(network):
    return network.get_state()["weights"]["output/kernel"]


def batch(columns=TRANSITIONS):
    return Batch({name: tf.constant(column) for name, column in columns.items()})


def now(update=1):
    return Now(tf.constant(update, tf.int64), {"learning_rate": 0.01}, seed=0)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    def call(method, columns):
        def function(tensors):
            result = method(Batch(tensors))
            return dict(result) if isinstance(result, Batch) else result

        if request.param == "compiled":
            function = tf.function(function, jit_compile=True, autograph=False)
        return function(dict(batch(columns)))

    return call


TARGETS = {
    "DQN": ("DQN", {}, DQN_TARGETS),
    "DDQN": ("DDQN", {}, DDQN_TARGETS),
    "DDQN with equal networks is DQN": ("DDQN", {"online": TARGET}, DQN_TARGETS),
    # The gaps now and next: 4 and 6; 3 and a termination; 3 and an action not allowed; 3 and 0.
    "PAL": ("PAL", {"agent__gap_weight": 0.5}, [2.5, 2, 1, 2.5]),
    "PAL at 0 is DQN": ("PAL", {"agent__gap_weight": 0}, DQN_TARGETS),
    "C51": ("C51", CATEGORICAL, [[0.125, 0.625, 0.25], [0, 1, 0], [0.5, 0.5, 0], [0.5, 0.5, 0]]),
    "Rainbow": (
        "Rainbow",
        CATEGORICAL | PLAIN,
        [[0.25, 0.625, 0.125], [0, 1, 0], [0.625, 0.375, 0], [0.625, 0.375, 0]],
    ),
    "QRDQN": ("QRDQN", QUANTILES, [[3.5, 5.5], [2, 2], [-1.5, 6.5], [-1.5, 6.5]]),
    "QRDQN with one quantile has DQN's": ("QRDQN", {"agent__quantiles": 1}, np.c_[DQN_TARGETS]),
}


@pytest.mark.parametrize("case", TARGETS)
def test_target(case, run):
    name, overrides, expected = TARGETS[case]
    assert_allclose(run(tabular(name, **overrides).target, TRANSITIONS), expected, atol=1e-5)


@pytest.mark.parametrize(("weight", "expected"), [(0, DDQN_TARGETS), (0.25, [3.625, 2, 2.875, 1.8125])])
def test_mmc_mixes_in_a_return_that_bootstraps_unless_it_terminated(weight, expected, run):
    # The returns are 10, 2, 8 + 2 / 4 and 4 + 1 / 4.
    remainders = {
        "episode_reward": [10.0, 2.0, 8.0, 4.0],
        "episode_discount": [0.0, 0.0, 0.25, 0.25],
        "episode_next_observation": STATES[[0, 2, 2, 1]],
        "episode_next_action_mask": [ALL, ALL, NOT_0, ALL],
    }
    agent = tabular("MMC", agent__monte_carlo_weight=weight)
    assert_allclose(run(agent.target, TRANSITIONS | remainders), expected)


def test_mmc_normalises_the_observation_that_it_bootstraps_from_once(monkeypatch):
    # With episodes of one step, the remainder is the transition itself.
    settings = {"env__max_episode_steps": 1, "env__normalize_observation": True, "compute__compile": "eager"}
    agent = make_agent(tiny("MMC", schedule__total_steps=40, **settings), run_dir="run")
    seen, target = [], agent.target
    monkeypatch.setattr(agent, "target", lambda rows: seen.append(rows) or target(rows))
    agent.improve()
    for name in ("next_observation", "reward", "discount"):
        assert_array_equal(seen[0][f"episode_{name}"], seen[0][name])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("C51", {"agent__v_max": 10, "env__normalize_observation": True}), ("QRDQN", {"agent__quantiles": 51})],
)
def test_weights_of_the_same_shape_but_another_meaning_are_refused(name, overrides):
    policy = make_agent(preset("C51", **PLAIN)).weights.policy_state()
    make_agent(preset("Rainbow", **PLAIN)).weights.load_policy(policy)
    with pytest.raises(coachlite.PresetError, match=r"v_max|quantiles"):
        make_agent(preset(name, **PLAIN, **overrides)).weights.load_policy(policy)


def test_dqn_loss_is_the_weighted_huber_error(run):
    agent = tabular("DQN")
    signals = run(lambda rows: agent.update(rows, now()), TRANSITIONS)
    assert_allclose(signals["td_error"], [3.5, 2, 2.5, 2.5])
    assert float(signals["loss"]) == pytest.approx((3 + 0.5 * 1.5 + 0 * 2 + 2 * 2) / 4)


def test_c51_priority_is_the_divergence_and_returns_beyond_the_support_show(run):
    agent = tabular("C51", **CATEGORICAL)
    beyond = TRANSITIONS | {"reward": [50.0, 2.0, -50.0, 0.0]}
    signals = run(lambda rows: agent.update(rows, now()), beyond)
    assert_allclose(signals["td_error"], np.log([4, 2, 4, math.sqrt(2)]), rtol=1e-5)
    assert_allclose(signals["edge_probability"], [1, 0, 1, 0.5], atol=1e-6)
    assert float(signals["loss"]) == pytest.approx(math.log(2) * (2 + 0.5 + 0 + 1) / 4)


def test_qrdqn_loss(run):
    agent = tabular("QRDQN", **QUANTILES)
    # The terminal row alone: quantiles -8 and 8 against 2, which cost 9.5 / 4 and 5.5 / 4.
    signals = run(lambda rows: agent.update(rows, now()), TRANSITIONS | {"weight": [0.0, 4.0, 0.0, 0.0]})
    assert float(signals["loss"]) == pytest.approx(3.75)
    assert_allclose(signals["td_error"], [3.5, 2, 2.5, 2.5])


@pytest.mark.parametrize("case", ["DQN", "DDQN", "PAL", "C51", "Rainbow", "QRDQN"])
def test_an_update_moves_only_the_weighted_actions_that_were_taken(case):
    name, overrides, _ = TARGETS[case]
    agent = tabular(name, **overrides)
    online, target = table_of(agent.q).copy(), table_of(agent.target_q).copy()
    agent.update(batch(), now())
    moved = (table_of(agent.q) != online).reshape(3, 3, -1).any(-1)
    assert np.argwhere(moved).tolist() == [[0, 0], [0, 2]]
    assert_array_equal(table_of(agent.target_q), target)


@pytest.mark.parametrize("name", ["DQN", "NStepQ"])
def test_target_network_is_copied_on_schedule(name):
    agent = tabular(name, agent__updates_per_target_copy=3)
    rows = batch(TRANSITIONS | {"value_target": DQN_TARGETS})
    equal = []
    for update in range(1, 5):
        agent.update(rows, now(update))
        equal.append(np.array_equal(table_of(agent.q), table_of(agent.target_q)))
    assert equal == [False, False, True, False]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        # The best allowed next values are 7, 5, 8 and 6 by the target network, and 5, 4, 9 and 2 online.
        ("NStepQ", {}, [3.25, 4.5, 3, 7]),
        ("PQN", {"agent__q_lambda": 1}, [3, 4, 3, 5]),
        ("PQN", {"agent__q_lambda": 0.5}, [3.25, 4, 3, 5]),
        ("PQN", {"agent__q_lambda": 0}, [3.5, 4, 3, 5]),
    ],
)
def test_rollout_returns(name, overrides, expected, run):
    # A step, a time limit, a termination, and the rollout's end.
    steps = {
        "observation": STATES[[0, 1, 0, 0]],
        "reward": [1.0, 2.0, 3.0, 4.0],
        "discount": [0.5, 0.5, 0.0, 0.5],
        "continues": [1.0, 0.0, 0.0, 0.0],
        "next_observation": STATES[[1, 2, 2, 0]],
        "next_action_mask": [ALL, NOT_0, ALL, ALL],
    }
    rollout = {key: tf.constant(column)[:, None] for key, column in steps.items()}
    agent = tabular(name, **overrides)
    assert_allclose(run(lambda rows: agent.prepare(rows, now()), rollout)["value_target"][:, 0], expected)


def test_rollout_loss_is_the_squared_error(run):
    agent = tabular("PQN")
    signals = run(
        lambda rows: agent.update(rows, now()), TRANSITIONS | {"value_target": [4.0, 2.0, 0.0, -1.0]}
    )
    assert float(signals["loss"]) == pytest.approx((4.5 + 0.5 * 2 + 0 + 2 * 0.5) / 4)


@pytest.mark.parametrize(
    ("name", "overrides", "values"), [("C51", CATEGORICAL, [2.5, 1.5, 2]), ("QRDQN", QUANTILES, [5, 1, 3])]
)
def test_distributional_agents_act_on_the_mean(name, overrides, values):
    output = tabular(name, **overrides).predict(PolicyInput(STATES[[1]], np.array([NOT_0]), None, None))
    assert_allclose(output.scores, [values], rtol=1e-5)
    assert output.greedy().tolist() == [2]


def test_defaults_have_the_parts_of_their_papers():
    rainbow, pqn = (coachlite.load_preset(preset(name)) for name in ("Rainbow", "PQN"))
    assert (rainbow.network.dueling, rainbow.network.noisy, rainbow.agent.n_step) == (True, True, 3)
    assert (rainbow.memory.type, rainbow.exploration.type) == ("Prioritized", "Greedy")
    assert pqn.network.layer_norm


@pytest.mark.parametrize(
    ("alias", "name"),
    [("CategoricalDQN", "C51"), ("QuantileRegressionDQNAgent", "QRDQN"), ("mixedmontecarlo", "MMC")],
)
def test_coach_spelling(alias, name):
    assert AGENTS.canonical(alias) == name


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("C51", {"agent__v_min": 5, "agent__v_max": 5}, "must be below v_max"),
        ("C51", {"agent__atoms": 1}, "agent.atoms: expected greater than or equal to 2"),
        ("PAL", {"agent__gap_weight": 1}, "agent.gap_weight: expected less than 1"),
        ("Rainbow", {"network__noisy": False}, "set exploration.type to EGreedy"),
        ("DQN", {"network__dueling": True, "network__hidden": []}, "hidden must list at least one"),
        ("PQN", {"memory__type": "Prioritized"}, "keeps no replay"),
        ("PPO", {"network__dueling": True}, "network.dueling: unknown key"),
    ],
)
def test_refused_with_the_reason(name, overrides, reason):
    with pytest.raises(coachlite.PresetError, match=reason):
        coachlite.load_preset(preset(name, **overrides))


def test_mmc_refuses_hindsight():
    flipping = tiny("MMC", "coachlite.environments.tasks:BitFlip", memory__type="Hindsight")
    with pytest.raises(coachlite.PresetError, match=r"memory.type: .*return"):
        coachlite.load_preset(flipping)
