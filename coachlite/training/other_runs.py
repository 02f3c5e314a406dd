"""What else may play beside a run's policy: another run's, or a rule that the command names."""

from pathlib import Path
from typing import Any

from coachlite.config import imports
from coachlite.config.document import Document, Origin
from coachlite.config.presets import anchor_imports
from coachlite.runs import checkpoints


def policies() -> Any:
    """The one upward import, since opening a run may need its agent."""
    from coachlite.experiments import policy

    return policy


def run_and_checkpoint(path: Path, otherwise: str = "last") -> tuple[Path, str]:
    """`path` is a run, or one of its checkpoints."""
    if (path / checkpoints.POLICY).is_file():
        return path.resolve().parent.parent, str(path)
    return path, otherwise


def names_rule(source: Any) -> bool:
    return isinstance(source, str) and ":" in source and not Path(source).exists()


def imported_rule(reference: str, flag: str) -> Any:
    """As a preset in the working folder would find it."""
    document = Document({"rule": reference}, {(): Origin(flag)})
    anchor_imports(document)
    for entry in document.data["imports"]:
        imports.import_entry(entry)
    return imports.resolve(document.data["rule"])
