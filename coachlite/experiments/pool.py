"""Several jobs at once, here or on a Ray cluster, under one progress display."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from coachlite.errors import TrainingInterrupted
from coachlite.experiments.jobs import Ended, Event, Job, JobProcess, Message
from coachlite.experiments.ray_jobs import RayJob
from coachlite.runs.progress import Display, Standing
from coachlite.system.signals import StopRequest

log = logging.getLogger(__name__)

POLL_SECONDS = 0.025
REFRESH_SECONDS = 0.25


class Handle(Protocol):
    def poll(self) -> list[Event]: ...

    def go_on(self) -> None: ...

    def stop(self) -> None: ...

    def kill(self) -> None: ...


class Slots(NamedTuple):
    """How many jobs run at once, and where."""

    jobs: int = 1
    on_ray: bool = False

    def start(self, job: Job) -> Handle:
        return RayJob(job) if self.on_ray else JobProcess(job)


class JobsInterrupted(TrainingInterrupted):
    def __init__(self, signal_number: int, folder: Path) -> None:
        super().__init__(signal_number, None)
        self.folder = folder


class Pool:
    """On leaving the `with` block, jobs that still run are stopped and saved."""

    def __init__(self, slots: Slots, folder: Path, *, noun: str, total: int, done: int = 0) -> None:
        self.slots, self.folder = slots, folder
        self.noun, self.total, self.done = noun, total, done
        self.running: dict[Job, Handle] = {}
        self._standings: dict[Job, Standing] = {}
        self._slot_of: dict[Job, int] = {}
        self._request = StopRequest()
        self._next_refresh = 0.0

    def __enter__(self) -> "Pool":
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self._request.listening())
        self._display = self._cleanup.enter_context(contextlib.closing(Display()))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            try:
                for handle in self.running.values():
                    handle.stop()
                while self.running and kind is not KeyboardInterrupt:  # a second Ctrl-C does not wait
                    list(self._poll())
            finally:
                for handle in self.running.values():
                    handle.kill()

    def events(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Event]]:
        """Runs the jobs. Each is taken only when a slot is free, so it may depend on what happened before."""
        waiting = iter(jobs)
        while True:
            self._raise_if_signalled()
            while len(self.running) < self.slots.jobs and (job := next(waiting, None)):
                self._start(job)
            if not self.running:
                return
            for job, event in self._poll():
                self._raise_if_signalled()  # a signal to the whole group ends jobs, but fails none
                yield job, event

    def _start(self, job: Job) -> None:
        taken = {self._slot_of[other] for other in self.running}
        slot = self._slot_of[job] = next(slot for slot in itertools.count() if slot not in taken)
        self.running[job] = self.slots.start(dataclasses.replace(job, slot=slot))

    def _raise_if_signalled(self) -> None:
        if self._request.signal_number:
            raise JobsInterrupted(self._request.signal_number, self.folder)

    def _poll(self) -> Iterator[tuple[Job, Event]]:
        time.sleep(POLL_SECONDS)
        for job, handle in list(self.running.items()):
            events = handle.poll()
            if events and isinstance(events[-1], Ended):
                del self.running[job]
                self.done += 1
            for event in events:
                if isinstance(event, Message):
                    # Before training, all jobs have the same to say, and unnamed it is said once.
                    log.log(event.level, "%s%s", f"{job.name}: " * (job in self._standings), event.text)
                    continue
                if isinstance(event, Standing):
                    self._standings[job] = event
                yield job, event
        self._refresh()

    def _refresh(self) -> None:
        if (now := time.monotonic()) < self._next_refresh:
            return
        self._next_refresh = now + REFRESH_SECONDS
        rows = [Standing(self.done, self.total, f"{self.done} of {self.total} {self.noun} done")]
        for job in self.running:
            standing = self._standings.get(job, Standing(0, 1, "starting"))
            rows.append(standing._replace(description=f"{job.name}: {standing.description}"))
        self._display.show(rows)
