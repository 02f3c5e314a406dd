"""A convolution never gets a batch of one where oneDNN would run its reference kernel for that."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from running import ENVIRON, make_agent, tiny

from coachlite.config.network import NetworkSettings
from coachlite.environments.spaces.observations import Observations
from coachlite.experiments.export.formats import ONNX
from coachlite.experiments.export.write import write
from coachlite.networks import backend
from coachlite.networks.torsos import torso_layers

# One environment, and one episode to a rollout, so that acting and valuing its end both have one row.
SCRIPT = """
from pathlib import Path
import coachlite, images
from coachlite.experiments.export.formats import SavedModel
from coachlite.experiments.export.write import write
from running import make_agent, train

preset = {
    "env": {"level": "images:Lamp"},
    "agent": {"type": "ActorCritic", "rollout_steps_per_env": 10},
    "network": {"hidden": [4]},
    "schedule": {"total_steps": 10, "evaluation_episodes": 1},
}
train(preset)
image = images.Lamp().reset(seed=0)[0]
coachlite.load_policy("run").act(image)
make_agent(preset | {"network.torso": "images:pooled"}).evaluate(1)
write(make_agent(None, run_dir="run", evaluate=True), Path("saved"), SavedModel())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86-64")
def test_no_convolution_takes_the_reference_kernel_without_avx512():
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | ENVIRON | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    convolutions = [line for line in done.stdout.splitlines() if ",exec,cpu,convolution," in line]
    assert all(any(shape in line for line in convolutions) for shape in (",mb2_ic1oc32_", ",mb2_ic1oc2_"))
    assert [line for line in convolutions if ",ref:" in line or ",mb1_" in line] == []


@pytest.mark.parametrize("declared_rows", ["known", "unknown"])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_padding_changes_neither_features_nor_gradients(rows, declared_rows):
    (torso,) = torso_layers(
        NetworkSettings(torso="nature"), Observations.of(gymnasium.spaces.Box(0, 255, (36, 36), np.uint8))
    )
    x = tf.constant(np.random.default_rng(0).random((rows, 36 * 36 + 1), np.float32))

    def run(x):
        with tf.GradientTape() as tape:
            features = torso(x)
        return features, tape.gradient(features, torso.weights[0])

    results = []
    for is_on in (False, True):
        signature = [tf.TensorSpec((rows if declared_rows == "known" else None, x.shape[1]))]
        with backend.padding_single_rows(is_on):
            results.append(tf.function(run, input_signature=signature, autograph=False)(x))
    for plain, padded in zip(*results, strict=True):
        np.testing.assert_allclose(padded, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_an_onnx_file_is_never_padded(monkeypatch):
    import onnx

    monkeypatch.setattr(backend, "is_slow_on_one_row", lambda: True)
    write(make_agent(tiny("PPO", "images:Lamp")), Path("policy.onnx"), ONNX())
    operations = {node.op_type for node in onnx.load("policy.onnx").graph.node}
    assert "Conv" in operations and "Tile" not in operations


@pytest.mark.parametrize(
    ("flags", "limit", "uses_onednn", "is_slow"),
    [
        ("avx2", "", True, True),
        ("avx2", "", False, False),
        ("avx2 avx512bw", "", True, False),
        ("avx2 avx512bw", "avx2_vnni", True, True),
        ("avx2 avx512bw", "AVX512_CORE", True, False),
    ],
)
def test_only_a_processor_that_needs_it_pays_for_padding(flags, limit, uses_onednn, is_slow, monkeypatch):
    Path("cpuinfo").write_text(f"flags : {flags}")
    monkeypatch.setattr(backend, "Path", lambda _: Path("cpuinfo"))
    monkeypatch.setattr(backend, "_uses_onednn", lambda: uses_onednn)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert backend.is_slow_on_one_row.__wrapped__() == is_slow
