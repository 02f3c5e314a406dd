"""Run folders with known numbers, written by the real recorder but without training."""

import contextlib
import dataclasses
from pathlib import Path

from coachlite.config.yaml_files import to_yaml
from coachlite.runs.folder import RunFolder
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode, Evaluation, Summary

AWKWARD_NAMES = [
    "<script>",
    "<img src=x onerror=alert(1)>",
    "=1+1",
    "$x$",
    "$$x$$",
    "_a",
    "[red]",
    ":smile:",
    "{{7}}",
]


class SlowClockRecorder(Recorder):
    """Each step takes a hundredth of a second."""

    step = 0
    wall_time = property(lambda self: self.step / 100)


def make_run(path, returns=(), evaluations=(), signals=None, status="finished", reason=None, **preset):
    """An episode, an evaluation of two episodes and each signal, every 100 steps while its list lasts."""
    folder, signals = RunFolder(Path(path)), signals or {}
    folder.path.mkdir(parents=True, exist_ok=True)
    summary = Summary(folder.path, status, reason)
    with contextlib.closing(SlowClockRecorder(folder.path)) as recorder:
        for index in range(max(map(len, [returns, evaluations, *signals.values()]))):
            summary.steps = recorder.step = step = 100 * (index + 1)
            for value in returns[index : index + 1]:
                recorder.episode(Episode(step, "train" if index else "heatup", value, 100))
            for mean in evaluations[index : index + 1]:
                recorder.episode(Episode(step, "test", mean - 1, 7))
                recorder.episode(Episode(step, "test", mean + 1, 7))
                summary.last_evaluation = Evaluation(2, mean, 1.0, 7.0, [mean - 1, mean + 1], step)
            recorder.signals(step, {name: each[index] for name, each in signals.items() if index < len(each)})
    folder.write_summary(summary)
    folder.preset.write_text(to_yaml({"seed": len(str(path)), "agent": {"type": "PPO"}} | preset), "utf-8")
    return folder


def set_kpis(folder, kpis):
    summary = folder.read_summary()
    summary.last_evaluation = dataclasses.replace(summary.last_evaluation, kpis=kpis)
    folder.write_summary(summary)


def make_seeds(path, **lists):
    """Each keyword holds a value for every seed."""
    for seed, values in enumerate(zip(*lists.values(), strict=True)):
        make_run(Path(path, f"seed-{seed}"), **dict(zip(lists, values, strict=True)))
