"""The values that critics learn where the right ones are known."""

import numpy as np
import pytest
import tensorflow as tf
from marks import slow
from running import RAW_UNITS, make_agent, tiny

ONE = tf.ones((1, 1))
VALUE_OF = {
    "DQN": lambda agent: agent.q(ONE),
    "PPO": lambda agent: agent.policy(ONE)[1],
    "SAC": lambda agent: agent.critics(tf.constant([[1.0, 0.0]])),
}
SETTINGS = {
    "DQN": {"updates_per_target_copy": 4},
    "PPO": {"epochs": 4, "max_gradient_norm": None},
    # Next to no entropy bonus, which would add to the value.
    "SAC": {"target_update_rate": 0.3, "initial_temperature": 1e-6},
}


@pytest.mark.parametrize("name", VALUE_OF)
@pytest.mark.parametrize(
    ("ending", "value"),
    [({}, 10), slow({"terminates": True, "truncates_after": 1}, 1)],
    ids=["truncated", "terminated-and-truncated"],
)
def test_value_of_a_constant_reward(name, ending, value):
    preset = tiny(name, "probes:Constant", env__kwargs={"continuous": name == "SAC", **ending})
    preset["agent"] |= {"discount": 0.9, "learning_rate": {"from": 3e-2, "to": 0}, **SETTINGS[name]}
    preset["schedule"]["total_steps"] = 2000
    agent = make_agent(preset | RAW_UNITS, run_dir="run")
    agent.improve()
    assert np.ravel(VALUE_OF[name](agent)) == pytest.approx(value, rel=0.05)
