"""Logging a run to Weights & Biases."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import wandb

# W&B's own step counter must always increase, but a resumed run can repeat steps. So the training step is
# logged as an ordinary metric with this name.
_STEP = "global_step"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # 255 is W&B's code for Ctrl-C
_LONGEST_NAME = 128
# These settings stop W&B from uploading the host's name, the git remote, the command line, code, the list of
# packages and console output, as it does by default.
_NO_METADATA: dict[str, Any] = {
    "console": "off",
    "host": "",
    "program": "coachlite",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def accepted(name: str) -> str:
    """Returns a metric name that is safe in W&B. `global_step` and names that start with `_` get a prefix."""
    return f"signal/{name}" if name.startswith("_") or name == _STEP else name


class TrackedRun:
    def __init__(self, start: dict[str, Any]) -> None:
        self._start = start
        # Do not connect to a W&B service process that the user's own program has started.
        os.environ.pop("WANDB_SERVICE", None)

    def open(self) -> str:
        root = Path(wandb.setup(wandb.Settings(**_NO_METADATA)).settings.root_dir).absolute()
        # Start in an empty folder, since W&B uploads any config-defaults.yaml in the working directory.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            self._run = run = self._init(root)
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP)
        if run.offline:
            return (
                f"Weights & Biases tracks this run offline. To upload it: wandb sync {run.settings.sync_dir}"
            )
        return f"Weights & Biases tracks this run at {run.url}"

    def _init(self, root: Path) -> Any:
        start, chosen = self._start, self._start["settings"]
        return wandb.init(
            id=start["id"],
            resume="allow",
            dir=root,
            name=os.environ.get("WANDB_NAME") or start["name"][-_LONGEST_NAME:],
            group=os.environ.get("WANDB_RUN_GROUP") or (start["group"] and start["group"][-_LONGEST_NAME:]),
            project=chosen["project"] or os.environ.get("WANDB_PROJECT") or "coachlite",
            entity=chosen["entity"],
            mode=chosen["mode"],
            config=start["preset"],
            allow_val_change=True,
            settings=wandb.Settings(**_NO_METADATA),
        )

    def log(self, points: list[dict[str, Any]]) -> None:
        for point in points:
            values = {accepted(name): value for name, value in point["values"].items()}
            self._run.log(values | {_STEP: point["step"]})

    def finish(self, summary: dict[str, Any], files: dict[str, Path]) -> None:
        try:
            self._run.summary.update({"summary": summary})
            if files:
                artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
                for name, file in files.items():
                    artifact.add_file(str(file), name)
                self._run.log_artifact(artifact)
        finally:
            self._run.finish(_EXIT_CODES[summary["status"]])
