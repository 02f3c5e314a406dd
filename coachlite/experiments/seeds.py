"""Training a preset once for each of several seeds."""

import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError, RunError, TrainingInterrupted
from coachlite.experiments.run import run
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary
from coachlite.system.context import Process, get_context
from coachlite.system.signals import StopRequest, after_parent_dies, signals_held
from coachlite.tuning.load import load_preset


@dataclass(frozen=True)
class SeedRun:
    seed: int
    summary: Summary | None  # None unless it finished
    seconds: float  # of the whole process


def _train(preset: str, overrides: Mapping[str, Any], run_dir: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training begins, there is nothing to save
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    after_parent_dies(lambda: os.kill(os.getpid(), signal.SIGTERM))
    logging.getLogger("coachlite").setLevel(logging.WARNING)
    try:
        with contextlib.suppress(TrainingInterrupted):
            run(load_preset(preset, overrides=overrides, run_dir=run_dir))
    except (PresetError, RunError) as error:
        sys.exit(f"{run_dir}: {error}")


def train_seeds(
    preset: str, overrides: Mapping[str, Any], seeds: Sequence[int], folder: Path, jobs: int
) -> Iterator[SeedRun]:
    """Each seed trains in a process of its own, in `folder/seed-N`. They are yielded as they end."""
    waiting, request = list(seeds), StopRequest()
    running: dict[Any, tuple[Process, int, float]] = {}  # by sentinel, with the seed and the start time
    with request.listening():
        try:
            while (waiting or running) and not request.signal_number:
                while waiting and len(running) < jobs:
                    seed = waiting.pop(0)
                    arguments = preset, {**overrides, "seed": seed}, folder / f"seed-{seed}"
                    process = get_context().Process(target=_train, args=arguments)
                    with signals_held():
                        process.start()
                    running[process.sentinel] = process, seed, time.monotonic()
                for sentinel in wait(list(running), timeout=0.2):
                    process, seed, started = running.pop(sentinel)
                    process.join()
                    summary = RunFolder(folder / f"seed-{seed}").read_summary()
                    finished = summary if summary and summary.status == "finished" else None
                    if not request.signal_number:
                        yield SeedRun(seed, finished, time.monotonic() - started)
        finally:
            for process, *_ in running.values():
                process.terminate()  # it saves first
            for process, *_ in running.values():
                process.join()
    if request.signal_number:
        raise TrainingInterrupted(request.signal_number, None)
