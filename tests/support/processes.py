"""Giving a preset to another process, and waiting for that process."""

import json
import time
from pathlib import Path

import psutil


def as_yaml(preset):
    """A file has no dotted keys."""
    for key in [key for key in preset if "." in key]:
        section, name = key.split(".")
        preset = preset | {section: preset.get(section, {}) | {name: preset[key]}}
        del preset[key]
    return json.dumps(preset)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(text, file, process):
    deadline = time.monotonic() + 200
    while text not in Path(file).read_text():
        assert process.poll() is None and time.monotonic() < deadline, (
            Path(file).with_suffix(".err").read_text()
        )
        time.sleep(0.05)
