"""The architecture page names real files, and its count of their lines is about right."""

import re

import pytest
from running import TESTS

PACKAGE = TESTS.parent / "coachlite"
PAGE = (TESTS.parent / "docs/architecture.md").read_text("utf-8")


def test_every_file_that_it_names_exists():
    names = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert names and [name for name in names if not any(PACKAGE.glob(f"**/{name}"))] == []


def test_its_count_from_the_command_line_to_a_gradient_is_true():
    rows = dict(re.findall(r"^\| `(\S+)` \| (\d+) \|", PAGE, re.MULTILINE))
    files, lines = re.search(r"these (\d+) files, which have ([\d,]+) lines", PAGE).groups()
    stated = sum(map(int, rows.values()))
    assert (len(rows), f"{stated:,}") == (int(files), lines)
    actual = sum(len((PACKAGE / name).read_text("utf-8").splitlines()) for name in rows)
    assert stated == pytest.approx(actual, rel=0.03)
