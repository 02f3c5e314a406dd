"""Ways in which users really write masks, logs and agents for actions with parts and for sets."""

from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
from exporting import FILE
from gymnasium import spaces
from running import make_agent, tiny, train
from structured import Jobs, Machines, box, selecting

import coachlite
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.masks import encode_mask, with_lists_of_rows
from coachlite.errors import UserCodeError
from coachlite.experiments.export.formats import ONNX
from coachlite.experiments.export.graph import PolicyGraph
from coachlite.experiments.export.write import write

CHOOSING = {"env.level": "structured:Jobs"} | selecting()
ONLY_ACTS = {"schedule.heatup_steps": 48, "schedule.total_steps": 48, "agent.rollout_steps_per_env": 16}


class Car(Machines):
    def __init__(self):
        super().__init__(masks=None)
        self.observation_space = spaces.Dict({"speed": box(), "angle": box()})
        self.action_space = spaces.Dict({"steer": box(), "gas": box()})  # which Gymnasium sorts

    def _seen(self):
        return self.observation_space.sample(), {}


class OwnPPO(coachlite.PPOAgent):
    pass


class FlatDQN(coachlite.DQNAgent):
    def q_model(self):
        layers = keras.Input(self.observation_shape), keras.layers.Dense(self.spaces.actions.size)
        return keras.Sequential(list(layers))


def own(agent_class, like):
    coachlite.register_agent(agent_class.__name__)(agent_class)
    return tiny(like) | CHOOSING | {"agent.type": agent_class.__name__}


@pytest.mark.parametrize("copies", [3, 5])
def test_a_vector_may_give_a_tuple_with_each_copys_mask(copies):
    kwargs = {"task": "Jobs", "selects": True, "masks": "info"}
    batched = {"env.level": "structured:vector", "env.kwargs": kwargs, "env.batched": True}
    wrapped = {"env.num_envs": copies, "env.wrappers": ["structured:MasksInTuples"]}
    assert train(tiny("PPO") | CHOOSING | batched | wrapped | ONLY_ACTS).steps >= 48


def test_a_tuple_holds_rows_only_where_the_action_has_no_dimensions():
    pair, choice = (np.ones(2), np.zeros(2)), spaces.Discrete(2)
    assert type(with_lists_of_rows(pair, choice)) is list
    assert type(with_lists_of_rows({"job": pair}, spaces.Dict(job=choice))["job"]) is list
    assert type(with_lists_of_rows((pair, None), spaces.Tuple([choice, box()]))[0]) is list
    assert type(with_lists_of_rows((np.ones((3, 2)),) * 2, spaces.MultiDiscrete([2, 2]))) is tuple


def test_stacked_frames_give_the_newest_mask_of_each_part(caplog):
    stacked = {"env.level": "structured:Machines", "env.kwargs.masks": "observation"}
    agent = make_agent(tiny("PPO") | stacked | {"env.filters.frame_stack": 2})
    assert len(agent.evaluate(4, baselines=["random"]).baselines[0].returns) == 4
    assert "not used as a mask" not in caplog.text
    for env in (Machines(masks="observation"), agent.env):
        policy, (observation, _) = agent.current_policy(), env.reset(seed=0)
        for _ in range(6):
            action = policy.act(observation)
            newest = np.ravel(observation["action_mask"]["machine"])[-3:]
            assert newest[action["machine"] - 1]
            observation, *_ = env.step(action)


@pytest.mark.parametrize("unmasked", [0, 39])
def test_predict_keeps_the_other_masks_where_a_row_has_none(unmasked):
    masks = [None if row == unmasked else [0, 1] for row in range(40)]
    actions, _ = (
        make_agent(tiny("PPO") | {"env.level": "CartPole-v1"})
        .current_policy()
        .predict(np.zeros((40, 4)), action_masks=masks)
    )
    assert np.delete(actions, unmasked).all()


def test_truth_values_for_a_multi_binary_part_are_ambiguous():
    actions = Actions.of(spaces.Dict(valves=spaces.MultiBinary(2)))
    assert encode_mask(actions, {"valves": [2, 0]}).tolist() == [True, True, True, False]
    with pytest.raises(UserCodeError, match="2 allows both"):
        encode_mask(actions, {"valves": [True, False]})


def test_a_choice_beyond_the_set_is_spoken_of(caplog):
    class Waits(gymnasium.Env):
        observation_space, action_space = spaces.Sequence(box(1), stack=True), spaces.Discrete(4)

        def __init__(self, may_wait):
            self.may_wait = may_wait

        def reset(self, *, seed=None, options=None):
            return np.zeros((3, 1), np.float32), {"action_mask": [1, 1, 1, self.may_wait]}

    for may_wait in (False, True):
        env = {"level": Waits, "kwargs": {"may_wait": may_wait}, "action_selects": True}
        coachlite.load_preset({"env": env, "agent": {"type": "PPO"}})
        assert ("If one stands for waiting" in caplog.text) == may_wait


def car_log(observation, action):
    header = ",".join(["episode", *observation, *action, "reward", "terminated"])
    Path("log.csv").write_text(f"{header}\n0,0.1,0.2,-0.75,0.5,0,1\n")
    dataset = {"path": "log.csv", "columns": {"observation": observation, "action": action}}
    return coachlite.load_preset({"env": {"level": Car}, "agent": {"type": "BC"}, "dataset": dataset}).data


@pytest.mark.parametrize(
    ("action", "gas_and_steer"),
    [
        (["steer", "gas"], [0.5, -0.75]),
        (["Steer (deg)", "throttle"], [0.5, -0.75]),
        (["steer [deg]", "gas [%]"], [0.5, -0.75]),
        (["action_steer", "action_gas"], [0.5, -0.75]),
        (["action_0 (steer)", "action_1 (gas)"], [0.5, -0.75]),
        (["gas", "steer"], [-0.75, 0.5]),
        (["first", "second"], [-0.75, 0.5]),
    ],
)
def test_a_column_that_is_named_after_a_part_is_read_as_that_part(action, gas_and_steer, caplog):
    caplog.set_level("INFO", "coachlite")
    assert car_log(["angle", "speed"], action).steps["action"].tolist() == [gas_and_steer]
    assert "in that order: gas, steer" in caplog.text
    assert "another order" not in caplog.text


def test_observation_columns_in_another_order_than_their_parts_are_matched_by_name():
    data = car_log(["speed", "angle"], ["gas", "steer"])
    assert data.steps["observation"][0] == pytest.approx([0.2, 0.1])


@pytest.mark.slow
@pytest.mark.parametrize("network", [{}, {"network.recurrent": True}])
def test_a_subclass_that_selects_an_item_is_exported(network, caplog):
    assert write(make_agent(own(OwnPPO, "PPO") | network), FILE, ONNX())["outputs"][0]["name"] == "action"
    assert "builds its own model" not in caplog.text


def test_a_model_that_takes_a_set_as_a_flat_vector_is_spoken_of(caplog):
    make_agent(own(FlatDQN, "DQN"))
    assert "depends on the items' order" in caplog.text


def test_an_items_length_does_not_take_the_name_of_the_sets():
    class Pipes(Jobs):
        def __init__(self):
            super().__init__(beside=None)
            self.observation_space = self.jobs = spaces.Sequence(spaces.Dict(length=box()), stack=True)

    agent = make_agent(tiny("PPO") | {"env.level": Pipes})
    items, length = PolicyGraph(agent, agent.current_policy()).interface.inputs
    assert (length.name, items.name) == ("observation_length", "observation_length_")


@pytest.mark.parametrize(
    ("name", "message"),
    [(["jobs"], "env.action_selects: expected the name of one set"), ("job", "env.action_selects: .*jobs")],
)
def test_a_wrong_name_of_a_set_is_blamed_on_its_key(name, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny("PPO") | CHOOSING | {"env.action_selects": name})


def test_a_starter_preset_offers_action_selects(cli):
    cli("init", "--level", "structured:Jobs", "-o", preset := Path("preset.yaml"))
    preset.write_text(preset.read_text().replace("# action_selects", "action_selects"))
    assert coachlite.load_preset("preset.yaml").env.action_selects == "jobs"
