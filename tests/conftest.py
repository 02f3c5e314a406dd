import contextlib
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import system_packages
from hypothesis import settings

from coachlite.system.process import prepare_for_libraries

prepare_for_libraries(verbose=False)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as nohup does this
# Tests spend their time compiling, not computing. Subprocesses inherit this, so their results match.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--all",
        action="store_true",
        help="run the slow tests too, and fail where a system package is missing",
    )


def needs_of(item):
    return [name for mark in item.iter_markers("system") for name in mark.args]


def pytest_collection_modifyitems(config, items):
    """Leaves out the slow tests, unless `--all`, `-m` or a node id asks for them."""
    if config.getoption("all") or config.getoption("markexpr"):
        return
    node_ids = (argument.partition("::") for argument in config.args)
    named = {((config.invocation_params.dir / path).resolve(), name) for path, _, name in node_ids if name}

    def is_wanted(item):
        return not item.get_closest_marker("slow") or any(
            (item.path.resolve(), name) in named for name in (item.name, item.originalname)
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(tryfirst=True)  # before any fixture starts the program
def pytest_runtest_setup(item):
    if unknown := set(needs_of(item)) - system_packages.NAMES:
        pytest.fail(f"support/system_packages.py does not know {sorted(unknown)}", pytrace=False)
    if missing := [*filter(None, map(system_packages.why_missing, needs_of(item)))]:
        reason = f"needs {', '.join(missing)}"
        if item.config.getoption("all"):
            pytest.fail(f"{reason}, and --all skips nothing", pytrace=False)
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def signal_handlers_are_restored():
    """A command that ran in this process leaves its own."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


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


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""
    from coachlite.cli import common, main

    logger = logging.getLogger("coachlite")
    level = logger.level
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(common, "reserve_stdout", lambda: contextlib.nullcontext(sys.stdout))

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["coachlite", *map(str, arguments)])
        monkeypatch.setattr(logger, "handlers", [])
        capsys.readouterr()
        actual = main.exit_status()
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    yield run
    logger.setLevel(level)


@pytest.fixture
def start():
    """Starts a command as a process group, writing to NAME.out and NAME.err."""
    from running import COMMAND

    processes = []

    def start(name, *arguments, stderr=None):
        with Path(f"{name}.out").open("w") as out, Path(f"{name}.err").open("w") as err:
            options = {
                "stdout": out,
                "stderr": stderr or err,
                "env": os.environ | {"TERM": "xterm", "COLUMNS": "100"},
            }
            processes.append(subprocess.Popen([*COMMAND, *arguments], start_new_session=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
