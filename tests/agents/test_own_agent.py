import keras
import numpy as np
import pytest
import tensorflow as tf
from running import FIXED_RATES, make_agent, same_weights, tiny, train

import coachlite
from coachlite.config import registry
from coachlite.policy.exploration.outputs import ActionLogits


@pytest.fixture(autouse=True)
def forget_registered_agents():
    before = dict(registry._added.get("agent", {}))
    yield
    for name in set(registry._added["agent"]) - set(before):
        del registry._added["agent"][name]


@pytest.mark.parametrize(
    "make",
    [lambda: keras.optimizers.SGD(), lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])],
)
def test_keras_state_that_would_be_lost_is_refused(make):
    @coachlite.register_agent("Forgetful")
    class Forgetful(coachlite.DQNAgent):
        def build(self):
            super().build()
            self.helper = make()

    with pytest.raises(coachlite.PresetError, match=r"Forgetful\.helper would not be saved"):
        make_agent(tiny("Forgetful"))


def test_variables_and_action_info_are_part_of_the_run():
    @coachlite.register_agent("Counting")
    class Counting(coachlite.DQNAgent):
        def build(self):
            super().build()
            self.tallies = {"ones": tf.Variable(0.0)}

        def choose_action(self, inputs, exploration):
            action, _ = super().choose_action(inputs, exploration)
            return action, {"echo": action.astype(np.float32)}

        def update(self, batch, now):
            self.tallies["ones"].assign_add(
                tf.reduce_sum(tf.cast(batch.echo == tf.cast(batch.action, "float32"), "float32"))
            )
            return super().update(batch, now)

    train(tiny("Counting", **FIXED_RATES), "whole")
    train(tiny("Counting", schedule__total_steps=128, **FIXED_RATES), "parts")
    agent = make_agent(tiny("Counting"), run_dir="parts", resume=True)
    assert agent.improve().updates * 16 == agent.tallies["ones"]
    assert same_weights("whole", "parts")


@pytest.mark.parametrize("other", [{"agent.v_max": 7}, {"agent": {"type": "QRDQN", "quantiles": 51}}])
def test_weights_of_the_same_shape_and_another_meaning_are_refused(other):
    train(tiny("C51", schedule__total_steps=8), "source")
    assert make_agent(tiny("C51", agent__discount=0.5), init_from="source").step == 0
    with pytest.raises(coachlite.PresetError, match="mean something else"):
        make_agent(tiny("C51") | other, init_from="source")


@pytest.mark.parametrize("hook", ["predict", "choose_action"])
def test_a_policy_agent_may_give_its_network_another_name(hook):
    def logits(self, inputs):
        return ActionLogits(self.actor.predict(inputs.observation), self.spaces.actions, inputs.action_mask)

    def choose_action(self, inputs, exploration):
        return exploration.choose(logits(self, inputs), inputs), {}

    class Renamed(coachlite.PolicyOptimizationAgent):
        Settings = coachlite.RolloutAgentSettings
        acts_with = ("actor",)

        def build(self):
            last = keras.layers.Dense(2, kernel_initializer="zeros", bias_initializer=lambda *_, **__: [0, 1])
            self.actor = coachlite.Network(keras.Sequential([keras.Input(self.observation_shape), last]))

        def update(self, batch, now):
            return {}

    setattr(Renamed, hook, logits if hook == "predict" else choose_action)
    coachlite.register_agent("Renamed")(Renamed)
    agent = make_agent({"env": {"level": "CartPole-v1"}, "agent": {"type": "Renamed"}})
    assert agent.current_policy().act(np.zeros(4, np.float32)) == 1
