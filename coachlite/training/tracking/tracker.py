"""The callback behind `visualization.mlflow` and `visualization.wandb`.

Both libraries draw from `random`, start threads and wait for servers, all of which would disturb training.
So each library runs in a subprocess, `sender.py`, and the hooks here only queue messages for it.
"""

import contextlib
import json
import logging
import math
import os
import queue
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from coachlite.config.document import dotted
from coachlite.config.sections import TuningParameters, VisualizationSettings
from coachlite.config.withholding import changes
from coachlite.errors import PresetError, require_extra
from coachlite.runs.files import read_record, write_record
from coachlite.runs.folder import EXPERIMENTS, TRACKING_FILE, RunFolder
from coachlite.runs.results import CUT_PHASE, KPI, Episode, Evaluation, Summary
from coachlite.system.signals import StopRequest
from coachlite.training.callbacks import Run
from coachlite.training.shareable import disclosed_keys, shareable_preset, shareable_summary

log = logging.getLogger(__name__)

FORMAT = 1
LIBRARIES = ("mlflow", "wandb")
PATIENCE_SECONDS = 20.0  # how long the server may take to answer before the user is warned
# The longest wait for the last uploads. It is shorter after a stop signal, since Slurm kills a job 30 seconds
# after sending one.
ENDING_SECONDS, ENDING_SECONDS_AFTER_SIGNAL = 60.0, 20.0
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_GROUP_SUBFOLDER = re.compile(r"(seed|trial)-[0-9]+|trials|confirmation")
_EPISODE_PREFIXES = tuple(phase + kind for phase in ("", "test/", f"{CUT_PHASE}/") for kind in ("info/", KPI))


def installed_trackers(visualization: VisualizationSettings) -> dict[str, Any]:
    """Returns the settings of each tracker that is turned on. Raises if its library is not installed."""
    chosen = {name: settings for name in LIBRARIES if (settings := getattr(visualization, name))}
    for library in chosen:
        require_extra(library, extra=library, purpose=f"visualization.{library}")
    return chosen


def trackers_for(parameters: TuningParameters, request: StopRequest) -> list["Tracker"]:
    if not (chosen := installed_trackers(parameters.visualization)):
        return []
    preset, disclose = parameters.to_preset(), disclosed_keys(parameters)
    paths = (path for path, _ in changes(preset, shareable_preset(preset, disclose)))
    if keys := [dotted(path) for path in paths if path[0] not in ("imports", "visualization")]:
        log.info("Withheld from the tracker, unless visualization.disclose names it: %s", ", ".join(keys))
    return [Tracker(name, settings.model_dump(), request, disclose) for name, settings in chosen.items()]


class Tracker:
    """Sends a run's metrics to MLflow or W&B. Episodes are averaged, since a run may have millions."""

    def __init__(
        self, library: str, settings: dict[str, Any], request: StopRequest, disclose: Sequence[str] = ()
    ) -> None:
        self._library, self._settings, self._request = library, settings, request
        self._disclose = disclose
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._held: defaultdict[str, list[float]] = defaultdict(list)
        self._step = 0  # the step of the newest value in `_held`
        self._ended_at, self._has_warned = -math.inf, False

    def on_start(self, run: Run) -> None:
        folder = RunFolder(run.run_dir)
        try:
            start = _identity(folder) | {
                "settings": self._settings,
                "preset": shareable_preset(run.preset, self._disclose),
                "disclose": self._disclose,
                "start_step": run.start_step,
                "run_dir": str(folder.path),
                "working_dir": str(folder.read_working_dir() or ""),
            }
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.sender", self._library, str(PATIENCE_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
                env=_NO_TELEMETRY | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Detach from the terminal, so that the library cannot prompt for a login.
                start_new_session=True,
            )
        except (OSError, PresetError) as error:
            self._warn(f"could not start: {error}")
            return
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        threading.Thread(target=self._write_lines, args=(self._process.stdin,), daemon=True).start()
        self._send(start)

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        self._step = episode.step
        self._held["episode_return"].append(episode.episode_return)
        self._held["episode_length"].append(episode.episode_length)

    def on_signals(self, run: Run, step: int, signals: Mapping[str, float]) -> None:
        if all(name.startswith(_EPISODE_PREFIXES) for name in signals):
            self._step = step
            for name, value in signals.items():
                self._held[name].append(value)
        elif all(name.startswith("callback/") for name in signals):
            self._send_point(step, signals)
        else:
            self._send_point(step, self._take_means() | dict(signals))

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        phase = CUT_PHASE if evaluation.cut_episodes else "test"
        means = {
            f"{phase}/episode_return": evaluation.mean_return,
            f"{phase}/episode_length": evaluation.mean_length,
        }
        self._send_point(evaluation.step, self._take_means() | (means if evaluation.episodes else {}))

    def on_end(self, run: Run, summary: Summary) -> None:
        self._send_point(self._step, self._take_means())
        self._send({"summary": _with_cuts_marked(shareable_summary(summary.to_json(), self._disclose))})
        self._ended_at = time.monotonic()

    def close(self) -> None:
        """Waits for the last uploads."""
        if (process := self._process) is None:
            return
        self._lines.put(b"")
        try:
            while process.poll() is None:
                limit = ENDING_SECONDS_AFTER_SIGNAL if self._request.signal_number else ENDING_SECONDS
                if time.monotonic() > self._ended_at + limit:
                    break
                time.sleep(0.05)
            self._log_replies()
            if process.returncode is None:
                self._warn("took too long over its last uploads")
        finally:
            process.kill()
            process.wait()
            assert process.stdout
            process.stdout.close()

    def _take_means(self) -> dict[str, Any]:
        held, self._held = self._held, defaultdict(list)
        return {name: sum(values) / len(values) for name, values in held.items()}

    def _send_point(self, step: int, values: Mapping[str, Any]) -> None:
        if values:
            self._send({"step": step, "time": time.time(), "values": values})

    def _send(self, message: dict[str, Any]) -> None:
        if self._process and self._process.poll() is None:
            self._lines.put(f"{json.dumps(message, default=str)}\n".encode())
        self._log_replies()

    def _write_lines(self, pipe: IO[bytes]) -> None:
        """Writes queued messages to the subprocess. It runs in a thread, since a full pipe would block."""
        with contextlib.suppress(OSError), pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()

    def _log_replies(self) -> None:
        """Logs the subprocess's replies, which give the tracked run's location or report a problem."""
        if self._process and self._process.stdout:
            with contextlib.suppress(BlockingIOError):
                for line in os.read(self._process.stdout.fileno(), 65536).splitlines():
                    kind, _, text = line.decode(errors="replace").partition(" ")
                    if kind == "warning":
                        self._warn(text)
                    else:
                        log.info("%s", text)
            if self._process.returncode:
                self._warn(f"ended with exit code {self._process.returncode}")

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "visualization.%s %s. Training is not affected, but the tracked run may have gaps.",
                self._library,
                trouble.rstrip("."),
            )


def _with_cuts_marked(summary: dict[str, Any]) -> dict[str, Any]:
    """Appends `_cut` to the key of each evaluation in the summary whose episodes were stopped early.

    This keeps MLflow or W&B from ranking its score alongside those of complete evaluations.
    """
    return {
        f"{name}_cut" if isinstance(value, dict) and value.get("cut_episodes") else name: value
        for name, value in summary.items()
    }


def _identity(folder: RunFolder) -> dict[str, Any]:
    """Returns the run's id, name and group for MLflow or W&B. The first call saves them in the run folder."""
    file = folder.path / TRACKING_FILE
    if not file.exists():
        name = _name_of(folder.path)
        member = re.fullmatch(r"(.+)/(seed|trial)-[0-9]+", name)
        identity = {"id": uuid.uuid4().hex, "name": name, "group": member and member[1]}
        write_record(file, {"format": FORMAT, **identity})
    return read_record(file, FORMAT, "id", "name", "group")


def _name_of(path: Path) -> str:
    """Returns the run's name for MLflow or W&B, which is its path relative to the working directory.

    A run elsewhere is named after its folder. For a seed or trial, that name starts with the folder of the
    whole group, as in `study/trials/trial-3`.
    """
    path, here = Path(os.path.normpath(path)), Path.cwd()
    if path.is_relative_to(here) and here != here.parent:
        return "/".join(path.relative_to(here).parts).removeprefix(f"{EXPERIMENTS}/") or path.name
    top = next(each for each in (path, *path.parents) if not _GROUP_SUBFOLDER.fullmatch(each.name))
    return path.relative_to(top.parent).as_posix()
