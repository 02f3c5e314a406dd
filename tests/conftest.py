import os
import signal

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
