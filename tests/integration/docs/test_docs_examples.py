"""The examples in the README and the docs. Each page is tried in an empty folder.

A block whose first line is `# file: NAME` is written to that file. Any other Python block is run, unless
it begins with `# fragment`. A YAML block with `extends`, or with `env` and `agent`, must load as a preset.
"""

import re
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
from running import TESTS

import coachlite
from coachlite.config import imports
from coachlite.config.sections import ScheduleSettings
from coachlite.config.yaml_files import read_document
from coachlite.loading.registries import REGISTRIES

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = {"total_steps": 256, "heatup_steps": 64, "evaluation_episodes": 2}


def blocks(page, language):
    """Pairs of a block's text and the file that it names, if any."""
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    texts = map(textwrap.dedent, found)
    return [
        (text, (named := re.match(r"# file: (\S+)", text)) and Path(named[1]).absolute()) for text in texts
    ]


@pytest.fixture
def script(monkeypatch, request):
    """The globals of a new main module. What it registers is forgotten, and its runs are short."""
    completed = ScheduleSettings.completed

    def shortened(self, *arguments):
        short = {key: min(getattr(self, key), SHORT[key]) for key in SHORT}
        return completed(self.model_copy(update=short), *arguments)

    monkeypatch.setattr(ScheduleSettings, "completed", shortened)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    for entries in (imports._imported, *(each._added for each in REGISTRIES.values())):
        patch = mock.patch.dict(entries)
        patch.start()
        request.addfinalizer(patch.stop)
    yield vars(sys.modules["__main__"])
    for file in Path().glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|yaml)")], ids=lambda page: page.name
)
def test_examples_work(page, script):
    for text, file in blocks(page, r"\w+"):
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
    for text, file in blocks(page, "yaml"):
        path = file or Path("example.yaml")
        path.write_text(text, "utf-8")
        keys = read_document(path).data.keys()
        if "extends" in keys or {"env", "agent"} <= keys:
            coachlite.load_preset(path)
    for text, file in blocks(page, "python"):
        code = compile(text, page.name, "exec")
        if file:
            imports.import_entry(str(file))
        elif not text.startswith("# fragment"):
            exec(code, script)  # noqa: S102


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_the_whole_api():
    text = (ROOT / "docs/python-api.md").read_text("utf-8")
    assert [name for name in coachlite.__all__ if not re.search(rf"`@?{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_holds_an_unresolved_merge(page):
    assert not re.search(r"^(<{7}|>{7}) ", page.read_text("utf-8"), re.MULTILINE)
