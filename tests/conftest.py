import os
import signal
import sys

import pytest
from hypothesis import settings

from coachlite.system.process import prepare_for_libraries

prepare_for_libraries(verbose=False)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
# Tests spend their time compiling, not computing. Subprocesses inherit this, so their results match.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_modules_are_forgotten(tmp_path, monkeypatch):
    """For tests that write Python files, so that neither later tests nor their workers import them."""
    monkeypatch.setattr("coachlite.config.imports._imported", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    attributes = {name: getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items()}
    for name, own in attributes.items():
        if str(tmp_path) in f"{own.get('__file__')} {own.get('__path__')}":
            del sys.modules[name]
