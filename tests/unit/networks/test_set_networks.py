"""What must hold of a network over a set, whatever its weights."""

import functools

import numpy as np
import pytest
from exporting import scrambled
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from structured import selecting

from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.modifiers import without_padding

SELECTING = [
    ("PPO", "discrete"),
    ("PPO", "pair"),
    ("Rainbow", "discrete"),
    slow("DQN", "discrete"),
    slow("QRDQN", "discrete"),
    slow("BootstrappedDQN", "discrete"),
    slow("DFP", "discrete"),
]
shuffles = st.integers(1, 12).flatmap(lambda count: st.permutations(range(count)))


@functools.cache
def agent_for(name, actions="discrete", max_items=12):
    prior = {"agent.prior_scale": 1} if name == "BootstrappedDQN" else {}
    overrides = selecting(actions=actions, beside="set") | prior
    return scrambled(
        name, "structured:Jobs", env__max_items=max_items, env__normalize_observation=True, **overrides
    )


def observation(order, crews=(2, 4, 4)):
    jobs = np.random.default_rng(0).uniform(990, 1010, (200, 2))
    return {"jobs": jobs[list(order)], "crews": crews, "clock": [0.5]}


def inputs(agent, *observations):
    return agent.standardized(np.array([agent.spaces.observations.encode(each) for each in observations]))


def scores(agent, x):
    """A row for each slot."""
    output = agent.predict(PolicyInput(x, None, None, np.array([False])))
    return getattr(output, "choices", getattr(output, "scores", None)).reshape(
        agent.spaces.observations.slots(x).shape[1], -1
    )


@pytest.mark.parametrize(("name", "actions"), SELECTING)
@given(order=shuffles)
def test_shuffling_the_items_shuffles_the_choice(name, actions, order):
    agent = agent_for(name, actions)
    plain, shuffled = observation(range(len(order))), observation(order, crews=(4, 2, 4))
    before, after = (scores(agent, inputs(agent, each))[: len(order)] for each in (plain, shuffled))
    assert after == pytest.approx(before[order], rel=1e-3, abs=1e-4)
    assert len(order) == 1 or np.ptp(before[:, 0]) > 0
    first, second = (agent.current_policy().act(each) for each in (plain, shuffled))
    if actions == "pair":
        assert first["speed"] == pytest.approx(second["speed"], abs=1e-3)
        first, second = first["machine"], second["machine"]
    assert order[second - 1] == first - 1


@given(shuffles)
def test_shuffling_the_items_leaves_the_value_alone(order):
    agent = agent_for("PPO")
    x = inputs(agent, observation(range(len(order))), observation(order), observation(order[1:]))
    plain, shuffled, smaller = agent.policy(x)[1].numpy()[:, 0]
    assert shuffled == pytest.approx(plain, rel=1e-4, abs=1e-5)
    assert smaller != plain


@pytest.mark.parametrize(("name", "actions"), SELECTING)
@given(count=st.integers(0, 11), more=st.integers(0, 9))
def test_padding_changes_nothing(name, actions, count, more):
    agent = agent_for(name, actions)
    observations, x = agent.spaces.observations, inputs(agent, observation(range(count)))
    real, width = max(count, 1), observations.width(min(max(count, 3) + more, 12))
    expected = scores(agent, x)[:real]
    observations.slots(x)[:, count:, observations.sets[0].values] = 9
    assert scores(agent, x[:, :width])[:real] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_training_and_acting_run_the_same_network_at_any_width():
    agent = agent_for("PPO", "pair")
    x = inputs(agent, observation(range(4)), observation([]))
    outputs, value = agent.policy(x)
    assert agent.policy.predict(x) == pytest.approx(outputs.numpy(), rel=1e-3, abs=1e-4)
    narrow = without_padding(agent.spaces, {"observation": x})["observation"]
    assert narrow.shape[1] == agent.spaces.observations.width(4)
    assert agent.policy(narrow)[1].numpy() == pytest.approx(value.numpy(), rel=1e-4)


def test_no_weight_depends_on_max_items_and_a_policy_takes_more():
    small, large = agent_for("PPO"), agent_for("PPO", max_items=200)
    assert np.array_equal(small.policy.flat.numpy(), large.policy.flat.numpy())
    assert small.current_policy().act(observation(range(150))) == large.current_policy().act(
        observation(range(150))
    )
    assert small.current_policy().act(observation([])) == 1


def test_the_value_of_a_dueling_network_is_its_items_mean():
    agent = agent_for("Rainbow")
    weights = agent.q.get_state()
    atoms = agent.settings.atoms
    x = inputs(agent, observation(range(3)))
    before = agent.q(x).numpy()[0, :3]
    try:
        bias = weights["weights"]["items/output/bias"] + np.repeat([1, 100], atoms)
        agent.q.set_state(weights | {"weights": weights["weights"] | {"items/output/bias": bias}})
        assert agent.q(x).numpy()[0, :3] == pytest.approx(before + 1, abs=1e-3)
    finally:
        agent.q.set_state(weights)


@pytest.mark.parametrize(
    ("items", "slots"), [(0, 4), (4, 4), (5, 8), (10, 12), (17, 24), (30, 32), (150, 192)]
)
def test_updates_get_few_widths(items, slots):
    spaces = agent_for("PPO", max_items=200).spaces
    encoded = np.array([spaces.observations.encode(observation(range(count), ())) for count in (0, items)])
    columns = {"observation": encoded[:1], "next_observation": encoded[1:], "action_mask": np.ones((1, 200))}
    widths = [column.shape[1] for column in without_padding(spaces, columns).values()]
    assert widths == [spaces.observations.width(slots)] * 2 + [slots]
