"""Loading a preset from its text, as the command line does."""

from pathlib import Path

import pytest

from coachlite import PresetError, load_preset
from coachlite.cli.common import overrides_from

ENV = "env: {level: CartPole-v1}\n"
PPO, DQN = ENV + "agent: {type: PPO}\n", ENV + "agent: {type: DQN}\n"


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def load(text, *assignments):
    return load_preset(write("preset.yaml", text), overrides=overrides_from(assignments))


def error_of(text, *assignments):
    with pytest.raises(PresetError) as error:
        load(text, *assignments)
    return str(error.value)
