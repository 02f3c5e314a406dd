"""The files that a tracker gets. They are laid out as in a run folder, so `load_policy` opens a download."""

import json
from collections.abc import Sequence
from pathlib import Path

from coachlite.config.yaml_files import read_document, to_yaml
from coachlite.runs.archive import read_archive, write_archive
from coachlite.runs.checkpoints import POLICY
from coachlite.runs.files import write_bytes
from coachlite.runs.folder import RunFolder
from coachlite.training.shareable import shareable_policy, shareable_preset, shareable_summary


def write_uploads(run_dir: Path, target: Path, disclose: Sequence[str]) -> dict[str, Path]:
    """Returns the files by their names in the upload."""
    run, summary = RunFolder(run_dir), run_dir / "summary.json"
    if not (run.preset.exists() and summary.exists()):
        return {}
    preset = shareable_preset(read_document(run.preset).data, disclose)
    write_bytes(target / run.preset.name, to_yaml(preset).encode())
    shared_summary = shareable_summary(json.loads(summary.read_bytes()), disclose)
    write_bytes(target / summary.name, f"{json.dumps(shared_summary, indent=2)}\n".encode())
    for checkpoint in (*run.checkpoints.newest_first()[:1], run.checkpoints.best):
        if (file := checkpoint / POLICY).exists():
            policy = shareable_policy(read_archive(file), preset, disclose)
            write_archive(target / file.relative_to(run.path), policy)
    return {file.relative_to(target).as_posix(): file for file in sorted(target.rglob("*")) if file.is_file()}
