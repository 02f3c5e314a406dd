"""Stepping a collector with no agent, and storing its state."""

from pathlib import Path

import numpy as np

from coachlite.runs.archive import read_archive, write_archive
from coachlite.system.seeds import stream


def play(collector, count):
    """Columns of [time, environment], and the episodes. Actions depend on the step alone."""

    def choose(inputs):
        rng = stream(0, collector.steps)
        return collector.actions.random(rng, len(inputs.observation), inputs.action_mask), {}

    steps = [collector.step(choose) for _ in range(count)]
    columns = {name: np.array([row[name] for row, _ in steps]) for name in steps[0][0]}
    return columns, [episode for _, episodes in steps for episode in episodes or ()]


def through_a_file(state):
    write_archive(Path("state.npz"), state)
    return read_archive(Path("state.npz"))
