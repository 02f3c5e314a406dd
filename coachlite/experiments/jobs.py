"""Trains several runs at once. Each job trains one run folder in its own process."""

import contextlib
import dataclasses
import itertools
import logging
import os
import signal
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from coachlite.config.bundle import Bundle
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import CopyId
from coachlite.environments.shared_state import can_be_tried, find_shared_state, finding
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, RunError, TrainingInterrupted
from coachlite.experiments.run import run
from coachlite.loading.load import load_preset
from coachlite.loading.reading import Source
from coachlite.runs import progress
from coachlite.runs.progress import Display, Standing
from coachlite.runs.results import Evaluation, Summary
from coachlite.system.context import get_context
from coachlite.system.exiting import exiting_afterwards
from coachlite.system.process import STARTED, outlast_readers, prepare_for_libraries
from coachlite.system.signals import (
    STOP_SIGNALS,
    StopRequest,
    after_parent_dies,
    allow_ending_process,
    signals_held,
)

log = logging.getLogger(__name__)

POLL_SECONDS = 0.025
REFRESH_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class Job:
    """One run to train. If `run_dir` already holds a run, the job resumes that run."""

    run_dir: Path
    preset: Source
    overrides: Mapping[str, Any] = field(default_factory=dict)
    init_from: Path | None = None
    started_at: float | None = None  # when the time budget starts; by default, when the process starts
    # Jobs that run at the same time get different numbers here. The number selects the job's GPU.
    slot: int = 0

    @property
    def name(self) -> str:
        return self.run_dir.name

    def load(self) -> TuningParameters:
        return load_preset(
            self.preset,
            overrides=self.overrides,
            run_dir=self.run_dir,
            resume=True,
            init_from=self.init_from,
            _started_at=self.started_at or STARTED,
        ).replace(slot=self.slot)


class Message(NamedTuple):
    level: int
    text: str


class Saved(NamedTuple):
    """Says that a job on Ray has saved a checkpoint. The job pauses until its folder has been copied."""


class Ended(NamedTuple):
    status: Literal["finished", "interrupted", "failed", "refused"]  # `refused` means bad input
    reason: str = ""


Event = Standing | Evaluation | Message | Saved | Ended


class JobProcess:
    def __init__(self, job: Job, bundle: tuple[Bundle, Path] | None = None) -> None:
        """`bundle` is given only on a Ray node. It holds the user's files, and where to unpack them."""
        context = get_context()
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, job, bundle))
        self._ended: Ended | None = None
        with far_end, signals_held():
            self._process.start()

    def poll(self) -> list[Event]:
        """Returns the events since the last call. `Ended` comes last, after the process has exited."""
        is_gone, events = not self._process.is_alive(), []
        with contextlib.suppress(EOFError, ConnectionError):
            while self._connection.poll():
                if isinstance(event := self._connection.recv(), Ended):
                    self._ended = event
                else:
                    events.append(event)
        if is_gone:
            self._connection.close()
            events.append(self._ended or _death(self._process.exitcode))
        return events

    def go_on(self) -> None:
        """Lets the job continue after a `Saved` event."""
        with contextlib.suppress(OSError):  # if the process has died, `poll` will report that
            self._connection.send(None)

    def stop(self) -> None:
        """Asks the job to save its run and end."""
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _death(exit_code: int | None) -> Ended:
    if exit_code and -exit_code in STOP_SIGNALS:
        return Ended("interrupted", "it was stopped before it began")
    return Ended("failed", f"its process died with exit code {exit_code}")


@exiting_afterwards()
def _serve(connection: Any, job: Job, bundle: tuple[Bundle, Path] | None) -> None:
    # Let Ctrl-C end the process at once for now, since there is nothing to save until training begins.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    allow_ending_process()
    outlast_readers()
    after_parent_dies(lambda: os.kill(os.getpid(), signal.SIGTERM))
    reporter = _Reporter(connection, reports_saves=bundle is not None)
    if bundle:
        try:
            bundle[0].unpack(bundle[1])
        except PresetError as error:
            reporter.send(Ended("refused", str(error)))
            return
    logger = logging.getLogger("coachlite")
    prepare_for_libraries(verbose=logger.isEnabledFor(logging.DEBUG))
    logger.handlers, logger.propagate = [reporter], False
    logger.setLevel(logging.WARNING)
    progress.listen(reporter.hear)
    reporter.send(work(job))


def work(job: Job) -> Ended:
    try:
        run(job.load())
    except TrainingInterrupted as interruption:
        return Ended("interrupted", f"it was stopped by {signal.Signals(interruption.signal_number).name}")
    except PresetError as error:
        return Ended("refused", str(error))
    except RunError as error:
        return Ended("failed", str(error))
    except Exception:
        return Ended("failed", traceback.format_exc().rstrip())
    return Ended("finished")


class _Reporter(logging.Handler):
    """Sends a job's events to the parent process.

    A broken connection is ignored, so that the job can still save its run after the parent has died.
    """

    def __init__(self, connection: Any, *, reports_saves: bool) -> None:
        super().__init__()
        self._connection, self._reports_saves = connection, reports_saves

    def send(self, event: Event, *, wait: bool = False) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send(event)
            if wait:
                self._connection.recv()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Message(record.levelno, record.getMessage()))

    def hear(self, news: progress.News) -> None:
        if not isinstance(news, Summary):
            self.send(news)
        elif self._reports_saves and news.steps:
            self.send(Saved(), wait=True)


class Handle(Protocol):
    """A running job: a `JobProcess`, or a task on Ray."""

    def poll(self) -> list[Event]: ...

    def stop(self) -> None: ...

    def kill(self) -> None: ...


@dataclass
class Slots:
    """How many jobs run at once on this machine."""

    jobs: int = 1
    on_ray = False

    def start(self, job: Job) -> Handle:
        return JobProcess(job)


def require_independent_runs(factory: EnvFactory, jobs: int) -> None:
    """Refuses to train runs at once if their environments would share state, such as a file or a port."""
    if jobs < 2:
        return
    env, shared_state = factory.settings, factory.settings.shared_state
    # `env.shared_state` may have been measured on copies of the environment that had different constructor
    # arguments. Separate runs pass the same arguments, so in that case test again with two identical copies.
    arguments_differ = shared_state != "machine" and (env.index_kwarg or env.evaluation_kwargs)
    if (shared_state is None or arguments_differ) and can_be_tried(env):
        shared_state = find_shared_state(factory, [CopyId(0, RunPhase.TRAIN)] * 2)
    if shared_state == "machine":
        raise PresetError(
            f"{finding(shared_state)} So {jobs} runs cannot train at once. Use --jobs 1, or give each copy "
            "its own state, such as a folder from tempfile.mkdtemp()."
        )


class JobsInterrupted(TrainingInterrupted):
    """Raised when a signal stops the jobs. The user can resume them from `folder`."""

    def __init__(self, signal_number: int, folder: Path) -> None:
        super().__init__(signal_number, None)
        self.folder = folder


class JobPool:
    """Runs jobs and shows their progress. Leaving the `with` block stops and saves any running jobs."""

    def __init__(self, slots: Slots, folder: Path, *, noun: str, total: int, done: int = 0) -> None:
        self.slots, self.folder = slots, folder
        self.noun, self.total, self.done = noun, total, done
        self.running: dict[Job, Handle] = {}
        self.started_at: dict[Job, float] = {}
        self._standings: dict[Job, Standing] = {}
        self._slot_of: dict[Job, int] = {}
        self._request = StopRequest()
        self._next_refresh = 0.0

    def __enter__(self) -> "JobPool":
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self._request.listening())
        self._display = self._cleanup.enter_context(contextlib.closing(Display()))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            try:
                for handle in self.running.values():
                    handle.stop()
                # Wait for the jobs to save their runs, unless the user has pressed Ctrl-C a second time.
                while self.running and kind is not KeyboardInterrupt:
                    list(self._poll())
            finally:
                for handle in self.running.values():
                    handle.kill()

    def events(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Event]]:
        """Runs the jobs and yields their events.

        The next job is taken from `jobs` only when it can start. So if `jobs` is a generator, it can choose
        each job from the results so far.
        """
        waiting = iter(jobs)
        while True:
            self._raise_if_signalled()
            while len(self.running) < self.slots.jobs and (job := next(waiting, None)):
                self._start(job)
            if not self.running:
                return
            for job, event in self._poll():
                # Check for a signal first, so that a job that the signal killed is not reported as failed.
                self._raise_if_signalled()
                yield job, event

    def _start(self, job: Job) -> None:
        taken = {self._slot_of[other] for other in self.running}
        slot = self._slot_of[job] = next(slot for slot in itertools.count() if slot not in taken)
        self.started_at[job] = time.monotonic()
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
                    # All jobs log the same warnings at start-up. The job's name is left off those warnings,
                    # so that the log can drop the duplicates.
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
