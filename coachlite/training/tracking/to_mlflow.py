"""Logging a run to MLflow."""

import contextlib
import json
import os
import posixpath
import re
import zlib
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag
from mlflow.utils.time import get_current_time_millis

# MLflow's server chooses its own run ids, so coachlite's id for the run is stored in this tag.
_ID_TAG = "coachlite.id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000


def accepted(name: str) -> str:
    """Returns a name that MLflow accepts. A name that had to change gets a checksum, to keep it unique."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    plain = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:_LONGEST_NAME]
    if plain == name:
        return name
    return f"{plain[: _LONGEST_NAME - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"


def _flattened(tree: dict[Any, Any], prefix: str, separator: str) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            leaves |= _flattened(value, f"{prefix}{key}{separator}", separator)
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]


class TrackedRun:
    def __init__(self, start: dict[str, Any]) -> None:
        self._start, self._id = start, ""
        # The (name, step, value) entries that MLflow already has, so that a resumed run does not repeat them.
        self._known: set[tuple[str, int, float]] = set()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # `Sender` does its own retries
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            # MLflow's local database is in the working directory in which the run began.
            with contextlib.suppress(OSError):
                os.chdir(start["working_dir"])
        self._client = MlflowClient(start["settings"]["tracking_uri"])

    def open(self) -> str:
        client, start, experiment = self._client, self._start, self._experiment()
        tags = {_ID_TAG: start["id"]} | ({"group": start["group"]} if start["group"] else {})
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{start['id']}'")
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=start["name"][-250:])
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        self._log_preset(run.data.params, run.data.tags)
        self._known = {
            (metric.key, metric.step, metric.value)
            for latest in run.data.to_proto().metrics
            if latest.step > start["start_step"]
            for metric in client.get_metric_history(self._id, latest.key)
        }
        return f"MLflow tracks this run as {run.info.run_name}, in {client.tracking_uri}"

    def _experiment(self) -> str:
        name = self._start["settings"]["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        # `mlflow.set_experiment` sets this environment variable.
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = name or "coachlite"
        if not self._client.get_experiment_by_name(name):
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                if not self._client.get_experiment_by_name(name):  # another job may have just created it
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _log_preset(self, stored: dict[str, str], tags: dict[str, str]) -> None:
        """Logs the preset's settings as MLflow parameters.

        MLflow parameters cannot be changed, so a setting that changes on a resume is logged as a tag.
        """
        params, changes = [], []
        for key, value in _flattened(self._start["preset"], "", ".").items():
            name, tag, text = accepted(key), accepted(f"resumed.{key}"), _as_text(value)
            if name not in stored:
                params.append(Param(name, text))
            elif text != tags.get(tag, stored[name]):
                changes.append(RunTag(tag, text))
        self._client.log_batch(self._id, params=params, tags=changes)

    def log(self, points: list[dict[str, Any]]) -> None:
        metrics = (
            Metric(accepted(name), value, round(1000 * point["time"]), point["step"])
            for point in points
            for name, value in point["values"].items()
        )
        self._client.log_batch(
            self._id, [each for each in metrics if (each.key, each.step, each.value) not in self._known]
        )

    def finish(self, summary: dict[str, Any], files: dict[str, Path]) -> None:
        """Ends the run and uploads its files.

        Numbers in the summary are logged as metrics, and text values as tags.
        """
        metrics, tags, now = [], [], get_current_time_millis()
        for name, value in _flattened(summary, "summary/", "/").items():
            if type(value) in (int, float):
                metrics.append(Metric(accepted(name), value, now, summary["steps"]))
            elif isinstance(value, str | bool):
                tags.append(RunTag(accepted(name), _as_text(value)))
        self._client.log_batch(self._id, metrics, tags=tags)
        self._client.set_terminated(self._id, _STATUSES[summary["status"]])
        for name, file in files.items():
            self._client.log_artifact(self._id, str(file), posixpath.dirname(name) or None)
