"""What coachlite decides where TensorFlow reports GPUs. These are fakes: all arithmetic is the CPU's."""

import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from agent_cases import cases
from fake_jobs import jobs_by
from marks import slow_except
from running import make_agent, tiny
from stopping import brief, resume, stored_summary, train_until
from tensorflow.python.framework.config import is_op_determinism_enabled

from coachlite.experiments.jobs import Ended, Job, JobPool, Message, Slots
from coachlite.experiments.ray_jobs import resources_for
from coachlite.networks.backend import Compiled, chosen_gpu

GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(2)]


def running_on(gpu):
    return mock.patch.object(tf.config, "get_visible_devices", return_value=[gpu])


def switches():
    return is_op_determinism_enabled(), tf.config.experimental.tensor_float_32_execution_enabled()


def test_jobs_take_the_gpus_in_turn_and_a_later_one_takes_the_place_that_came_free():
    def events(job):
        yield from [Message(logging.DEBUG, "")] * (1 if job.name == "1" else 4)
        yield Ended("finished")

    jobs = [Job(Path(str(number)), tiny(compute__device="gpu")) for number in range(4)]
    with jobs_by(events) as started, JobPool(Slots(3), Path(), noun="seeds", total=4) as pool:
        list(pool.events(jobs))
    with mock.patch.object(tf.config, "list_physical_devices", return_value=GPUS):
        loaded = [job.load() for job in started]
        assert [GPUS.index(chosen_gpu(each.compute, each.learner, each.slot)) for each in loaded] == [
            0,
            1,
            0,
            1,
        ]
    assert [job.slot for job in started] == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("overrides", "gpu_node_lives", "cpus", "gpus"),
    [
        ({}, True, 4, 0),
        ({"network.hidden": [4096, 4096]}, True, 2, 1),
        ({"network.hidden": [4096, 4096], "compute.device": "cpu"}, True, 4, 0),
        ({"compute.device": "gpu"}, True, 2, 1),
        ({"compute.device": "gpu"}, False, 4, 0),
        ({"compute.device": "gpu", "agent.discount": 7}, True, 4, 0),
    ],
)
def test_a_ray_task_asks_for_a_gpu_that_it_would_use_and_that_a_node_has(
    overrides, gpu_node_lives, cpus, gpus
):
    nodes = [
        {"Alive": True, "Resources": {"CPU": 8.0}},
        {"Alive": gpu_node_lives, "Resources": {"CPU": 2.0, "GPU": 1.0}},
    ]
    job = Job(Path("run"), tiny(compute={"threads": 4}), overrides)
    assert resources_for(job, nodes) == {"num_cpus": cpus, "num_gpus": gpus}


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_gpu_is_deterministic_and_without_tf32_only_while_coachlite_computes(mode):
    seen, inputs = [], {"x": np.zeros(1, np.float32)}

    def note(x):
        seen.append(switches())
        return x

    def function(tensors):
        return tf.numpy_function(note, [note(tensors["x"])], tf.float32)

    with running_on(GPUS[0]):
        Compiled(function, inputs, mode)(inputs)
    assert seen == [(True, False)] * 2 and switches() == (False, True)
    Compiled(function, inputs, mode)(inputs)
    assert seen[2:] == [(False, True)] * 2


def test_max_pooling_learns_on_a_gpu_in_a_plain_graph():
    """XLA refuses it on any device once determinism is on."""

    def gradient(tensors):
        with tf.GradientTape() as tape:
            tape.watch(x := tensors["x"])
            pooled = tf.nn.max_pool2d(x, 2, 2, "VALID")
        return tape.gradient(pooled, x)

    def in_a_loop(tensors):
        return tf.while_loop(
            lambda _: True, lambda x: [gradient({"x": x})], [tensors["x"]], maximum_iterations=2
        )

    inputs = {"x": np.float32([1, 4, 3, 2]).reshape(1, 2, 2, 1)}
    with running_on(GPUS[0]):
        assert np.ravel(Compiled(in_a_loop, inputs, "xla")(inputs)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(("name", "continuous"), slow_except(cases(offline=False), "NEC-discrete"))
def test_no_variable_is_int32_which_xla_on_a_gpu_cannot_reach(name, continuous):
    dtypes = set()

    def noting(create, **options):
        dtypes.add((variable := create(**options)).dtype)
        return variable

    with tf.variable_creator_scope(noting):
        make_agent(tiny(name, "probes:Wander", env__kwargs={"continuous": continuous}))
    assert tf.float32 in dtypes and tf.int32 not in dtypes


def test_a_run_says_which_device_it_is_on_and_warns_when_that_changes(caplog):
    caplog.set_level(logging.INFO, "coachlite")
    assert train_until(30, brief(compute__device="cpu")).device == "CPU"
    assert "run (on CPU)" in caplog.text and "rounds differently" not in caplog.text
    with running_on(GPUS[1]):
        resume()
    assert stored_summary()["device"] == "GPU:1" and "run (on GPU:1)" in caplog.text
    assert "last used CPU and now uses GPU:1, which rounds differently" in caplog.text
