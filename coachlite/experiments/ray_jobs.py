"""Runs a job as a Ray task. The run folder is sent to the node, and copied back at each checkpoint."""

import contextlib
import dataclasses
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from coachlite.config.bundle import MAX_BYTES, Bundle
from coachlite.config.imports import under
from coachlite.errors import PresetError, RunError
from coachlite.experiments.jobs import Ended, Event, Job, JobProcess, Message, Saved, Slots
from coachlite.networks.size import wants_gpu
from coachlite.runs import mirror
from coachlite.runs.folder import RunFolder
from coachlite.system.cluster import import_ray

log = logging.getLogger(__name__)

MOST_LOSSES = 3  # a job fails if its node is lost this often with no new checkpoint in between
_POLL_SECONDS = 0.1
_ITEMS_IN_FLIGHT = 16


def _flags() -> Any:
    """Returns Ray's key-value store, which holds the flags that ask tasks to stop.

    `ray.cancel` is not enough, since a cancelled task cannot send back its last checkpoint.
    """
    from ray.experimental import internal_kv

    return internal_kv


class RayJob:
    """A job that runs on a Ray node.

    The job's preset must be a dict and not a path, since the node does not have the preset's file.
    """

    def __init__(self, job: Job) -> None:
        self._ray, self._job, self._folder = import_ray(), job, RunFolder(job.run_dir)
        self._stop_flag, self._is_stopping, self._losses = f"coachlite-stop-{uuid.uuid4()}", False, 0
        # The bundle is kept in Ray's object store to save memory, since that store can spill to disk.
        self._bundle = self._ray.put(bundle_for(job))
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(self._folder.locked())
        self._submit()

    def _submit(self) -> None:
        ray, path = self._ray, self._folder.path
        self._receiver, self._has_started = mirror.Receiver(self._folder), False
        files = {name: ray.put((path / name).read_bytes()) for name in mirror.versions(path)}
        task = ray.remote(
            **resources_for(self._job, ray.nodes()),
            # Ray's own retry would resend the original files, and so lose the newer checkpoints.
            max_retries=0,
            _generator_backpressure_num_objects=_ITEMS_IN_FLIGHT,
        )(_on_node)
        self._stream = task.remote(self._job, self._bundle, files, self._stop_flag)

    def poll(self) -> list[Event]:
        events: list[Event] = []
        while not (events and isinstance(events[-1], Ended)):
            if not self._ray.wait([self._stream], timeout=0)[0]:
                return events
            try:
                item = self._ray.get(next(self._stream))
                self._has_started = True
                events += self._take(item)
            except self._ray.exceptions.RayTaskError as error:
                events.append(Ended("failed", str(error)))
            except (self._ray.exceptions.RayError, StopIteration) as error:
                events.append(self._after_loss(type(error).__name__))
            except (OSError, RunError) as error:
                events.append(Ended("failed", f"Cannot write to {self._folder.path}: {error}"))
        self.kill()
        return events

    def _take(self, item: Any) -> list[Event]:
        if isinstance(item, mirror.File | mirror.Listing):
            self._receiver.take(item)
            if isinstance(item, mirror.Listing):  # a whole checkpoint has arrived
                self._losses = 0
            return []
        if isinstance(item, Ended) and item.status == "interrupted":  # the node may be shutting down
            return [self._after_loss(item.reason)]
        return [item]

    def _after_loss(self, cause: str) -> Event:
        self._losses += 1
        if self._is_stopping:
            return Ended("interrupted", cause)
        if self._losses >= MOST_LOSSES:
            return Ended("failed", f"its node was lost {MOST_LOSSES} times in a row ({cause})")
        self._submit()
        step = summary.steps if (summary := self._folder.read_summary()) else 0
        return Message(logging.WARNING, f"Its node was lost ({cause}). Continuing from step {step:,}.")

    def stop(self) -> None:
        self._is_stopping = True
        _flags()._internal_kv_put(self._stop_flag, b"1")
        if not self._has_started:  # the task may still be waiting for a free CPU
            self._ray.cancel(self._stream)

    def kill(self) -> None:
        self._ray.cancel(self._stream)
        if self._is_stopping:
            _flags()._internal_kv_del(self._stop_flag)
        self._receiver.discard()
        if not self._folder.holds_run():
            with contextlib.suppress(PresetError):
                self._folder.require_vacant()
                self._folder.remove()
        self._lock.close()


class RaySlots(Slots):
    on_ray = True

    def start(self, job: Job) -> RayJob:
        return RayJob(job)


def bundle_for(job: Job) -> Bundle:
    start = RunFolder(job.init_from).checkpoints.newest_first() if job.init_from else []
    weights = [file for checkpoint in start for file in checkpoint.iterdir()]
    return Bundle([job.preset, job.overrides], [*weights, *_dataset_files(job.preset)])


def _dataset_files(preset: Any) -> list[Path]:
    if not preset.get("dataset"):
        return []
    path = Path(preset["dataset"]["path"])
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        log.warning(
            "%s is over %d MB, so it is not sent. Each node needs it at that path.", path, MAX_BYTES // 10**6
        )
        return []
    return files


def resources_for(job: Job, nodes: list[dict[str, Any]]) -> dict[str, int]:
    """Returns the CPUs and GPUs to request. The request must fit on one node, or the task never starts."""
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpu = [offer for offer in offers if offer.get("GPU", 0) >= 1]
    # A GPU must be requested, because Ray otherwise hides the node's GPUs from the task.
    takes_gpu = bool(with_gpu) and _wants_gpu(job)
    most_cpus = max(1, *(int(offer.get("CPU", 0)) for offer in (with_gpu if takes_gpu else offers)))
    preset: Any = job.preset
    cpus = preset["compute"]["threads"] + (preset.get("env") or {}).get("num_workers", 0)
    return {"num_cpus": min(cpus, most_cpus), "num_gpus": int(takes_gpu)}


def _wants_gpu(job: Job) -> bool:
    try:
        # Load the job with its overrides, since they may change the networks' size and so the need for a GPU.
        parameters = job.load()
        return wants_gpu(parameters.compute, parameters.learner)
    except PresetError:
        return False  # the job reports this error when it runs


def _on_node(job: Job, bundle: Bundle, files: Mapping[str, Any], stop_flag: str) -> Iterator[Any]:
    """Runs the job on a Ray node, and yields the job's events and changed files.

    The job trains in a new process, since Ray reuses its worker processes for other tasks.
    """
    yield Message(
        logging.DEBUG, f"{job.name} runs on the node {import_ray().get_runtime_context().get_node_id()}"
    )
    os.environ.update(bundle.variables)
    with tempfile.TemporaryDirectory(prefix="coachlite-") as scratch:
        root = Path(scratch).resolve()
        run_dir = under(root, job.run_dir)
        for name, content in files.items():
            (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (run_dir / name).write_bytes(import_ray().get(content))
        sender = mirror.Sender(run_dir)
        init_from = job.init_from and under(root, job.init_from)
        process = JobProcess(dataclasses.replace(job, run_dir=run_dir, init_from=init_from), (bundle, root))
        try:
            for event in _events(process, stop_flag):
                if isinstance(event, Saved | Ended):
                    yield from (_with_home_paths(item, root) for item in sender.changes())
                    process.go_on()
                if not isinstance(event, Saved):
                    yield _with_home_paths(event, root)
        finally:
            process.kill()


def _events(process: JobProcess, stop_flag: str) -> Iterator[Event]:
    is_stopping = False
    while True:
        for event in process.poll():
            yield event
            if isinstance(event, Ended):
                return
        if not is_stopping and (is_stopping := _flags()._internal_kv_exists(stop_flag)):
            process.stop()
        time.sleep(_POLL_SECONDS)


def _with_home_paths(item: Any, root: Path) -> Any:
    """Removes the node's temporary folder from the paths in a summary or a message."""
    if isinstance(item, mirror.File) and item.name == "summary.json":
        return item._replace(content=item.content.replace(bytes(root), b""))
    if isinstance(item, Ended):
        return item._replace(reason=item.reason.replace(str(root), ""))
    return item._replace(text=item.text.replace(str(root), "")) if isinstance(item, Message) else item
