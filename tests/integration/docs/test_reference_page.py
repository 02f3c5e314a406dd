import runpy

import pytest
from running import TESTS

from coachlite.loading.describe import description
from coachlite.loading.registries import REGISTRIES, class_named

DOCS = TESTS.parent / "docs"


def test_the_reference_is_current():
    generated = runpy.run_path(DOCS / "make_reference.py")["reference"]()
    is_current = generated == (DOCS / "reference.md").read_text("utf-8")
    assert is_current, "run python docs/make_reference.py"


@pytest.mark.parametrize("section", REGISTRIES)
def test_every_key_is_described(section):
    classes = [class_named(section, name) for name in REGISTRIES[section].built_in]
    models = [
        getattr(cls, name)
        for cls in classes
        for name in ("Settings", "NetworkSettings")
        if hasattr(cls, name)
    ]
    assert [
        (model, key) for model in models for key in model.model_fields if not description(model, key)
    ] == []
