"""Finding a preset's file, and following its `extends` chain."""

import re
from collections.abc import Callable
from pathlib import Path

from coachlite.config.document import Document, Problem, SameType
from coachlite.config.references import anchor_imports
from coachlite.config.search import join_nested_keys
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError, suggest

MAX_EXTENDS = 20
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the presets inside the package; in a clone they stand beside it.
BUNDLED = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"


def bundled_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def find_preset(source: str | Path, folder: Path = Path()) -> Path:
    """A file, relative to `folder`, or else a bundled preset."""
    path = folder / Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    bundled = bundled_presets()
    if str(source).lower() in bundled:
        return bundled[str(source).lower()]
    beside = [
        str(Path(source).with_name(file.name)) for file in path.parent.glob("*.y*ml") if Path(source).name
    ]
    raise PresetError(
        f"there is no preset file or bundled preset {str(source)!r}{suggest(source, [*bundled, *beside])}"
    )


def is_level(source: object) -> bool:
    """Such as `LunarLander-v3` or `my_env:MyEnv`, in place of a preset. A file of that name wins."""
    return (
        isinstance(source, str)
        and bool(re.search(r":[\w./-]+$|-v\d+$", source))
        and not Path(source).exists()
    )


def preset_name(source: object) -> str:
    """Names the folder of a preset's runs."""
    if not isinstance(source, str | Path):
        return "preset"
    if is_level(source):
        return re.split("[:/]", str(source))[-1]
    path = Path(source)
    if path.is_dir() and (path / "preset.yaml").is_file():
        return path.resolve().name
    return find_preset(source).stem


def read_preset(
    path: Path,
    same_type: SameType,
    read: Callable[[Path], Document] = read_document,
    chain: tuple[Path, ...] = (),
) -> Document:
    return with_bases(read(path), same_type, read, (*chain, path.resolve()))


def with_bases(
    document: Document,
    same_type: SameType,
    read: Callable[[Path], Document] = read_document,
    chain: tuple[Path, ...] = (),
) -> Document:
    """The document over all that it extends."""
    anchor_imports(document)
    join_nested_keys(document)
    base_name = document.data.pop("extends", None)
    if base_name is None:
        return document
    try:
        if not isinstance(base_name, str):
            raise PresetError(f"expected one preset's path or name, not {base_name!r}")
        path = find_preset(base_name, document.origin(("extends",)).folder)
        if path.resolve() in chain:
            raise PresetError(f"a cycle: {' extends '.join(link.name for link in (*chain, path))}")
        if len(chain) > MAX_EXTENDS:
            raise PresetError(f"a chain may be at most {MAX_EXTENDS} presets long")
    except PresetError as error:
        raise document.error([Problem(("extends",), str(error))]) from None
    return layered(read_preset(path, same_type, read, chain), document, same_type)


def layered(lower: Document, upper: Document, same_type: SameType) -> Document:
    """Like any merge, but `imports` add up: what is inherited still needs its own."""
    merged = lower.under(upper, same_type)
    budget, stop = "schedule.budget_seconds", "schedule.stop_at_step"
    if upper.value(budget) not in (None, lower.value(budget)) and lower.value(stop) and not upper.value(stop):
        merged.data["schedule"]["stop_at_step"] = None  # that is where another budget ran out
    inherited, own = lower.data.get("imports"), upper.data.get("imports")
    if isinstance(inherited, list) and isinstance(own, list):
        merged.data["imports"] = inherited + own
        sources = [(lower, index) for index in range(len(inherited))] + [
            (upper, index) for index in range(len(own))
        ]
        for position, (document, index) in enumerate(sources):
            merged.origins["imports", position] = document.origin(("imports", index))
    return merged
