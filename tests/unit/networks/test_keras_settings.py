"""Keras's global settings are the host's, and do not reach coachlite's networks."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from exporting import assert_plays_alike, scrambled
from marks import slow
from running import same_weights, train
from stopping import brief


def settings():
    config = keras.config
    return config.floatx(), config.epsilon(), config.image_data_format(), config.dtype_policy().name


def change(floatx, epsilon, image_data_format, dtype_policy):
    keras.config.set_floatx(floatx)
    keras.config.set_epsilon(epsilon)
    keras.config.set_image_data_format(image_data_format)
    keras.config.set_dtype_policy(dtype_policy)


@contextlib.contextmanager
def in_a_host_with_other_settings():
    before, other = settings(), ("float64", 0.1, "channels_first", "mixed_float16")
    change(*other)
    try:
        yield
        assert settings() == other
    finally:
        change(*before)


@pytest.mark.parametrize(
    "overrides",
    [
        {"network__torso": "images:pooled"},
        slow({"network__torso": "nature", "compute__compile": "graph"}),
        slow({"network__torso": "dense", "exploration__distillation": {}}),
    ],
)
def test_a_run_has_the_same_weights_whatever_the_hosts_settings(overrides):
    preset = brief("DQN", "images:Lamp", schedule__total_steps=48, **overrides)
    with in_a_host_with_other_settings():
        train(preset, "other")
    assert same_weights("other", train(preset).run_dir)


@pytest.mark.slow
def test_an_export_is_not_touched_by_them():
    with in_a_host_with_other_settings():
        assert_plays_alike(scrambled("C51", "images:Lamp"), episodes=1)


@pytest.mark.slow
def test_another_backend_in_keras_json_is_named_before_keras_is_imported():
    Path("keras.json").write_text(json.dumps({"backend": "jax"}))
    environ = os.environ | {"KERAS_HOME": str(Path.cwd()), "KERAS_BACKEND": ""}
    script = "from coachlite import PPOAgent"
    result = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True)
    assert "PresetError: Keras's backend is jax" in result.stderr
