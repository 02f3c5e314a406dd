"""The `coachlite` command. A subcommand imports what it needs when it runs, so `--help` is instant."""

import errno
import importlib
import logging
import os
import pkgutil
import shlex
import sys
import traceback
from pathlib import Path

import click

import coachlite.cli
from coachlite.errors import PresetError, RunError, TrainingInterrupted
from coachlite.system.exiting import exiting_afterwards
from coachlite.system.process import outlast_readers
from coachlite.system.signals import allow_ending_process
from coachlite.system.state import handle_main


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  coachlite train cartpole_ppo\n  coachlite evaluate --forever",
)
@click.version_option(coachlite.__version__, prog_name="coachlite", message="%(prog)s %(version)s")
def cli() -> None:
    """Train reinforcement-learning agents from short YAML presets."""


# Register every command that the other modules of this package define.
for module in pkgutil.iter_modules(coachlite.cli.__path__):
    if module.name != "main":
        for command in vars(importlib.import_module(f"coachlite.cli.{module.name}")).values():
            if isinstance(command, click.Command):
                cli.add_command(command)


def exit_status() -> int:
    # Hide our arguments from the user's code, which may also parse `sys.argv`, here or in a worker.
    arguments, sys.argv = sys.argv[1:], sys.argv[:1]
    try:
        return cli.main(arguments, prog_name="coachlite", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (PresetError, RunError, OSError) as error:
        if logging.getLogger("coachlite").isEnabledFor(logging.DEBUG):
            traceback.print_exc()
        click.echo(f"Error: {error}", err=True)
        is_bad_path = isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG
        return 2 if isinstance(error, PresetError) or is_bad_path else 1
    except MemoryError as error:
        click.echo(f"Error: out of memory. {error}", err=True)
        return 1
    except click.Abort as abort:  # Click turns a KeyboardInterrupt or an EOFError into Abort
        cause = abort.__cause__
        if isinstance(cause, EOFError):
            raise cause from None
        if not isinstance(cause, TrainingInterrupted):
            return 130
        if summary := cause.summary:
            resume = f"coachlite train --resume --run-dir {shlex.quote(str(summary.run_dir))}"
            click.echo(f"Stopped and saved at step {summary.steps:,}. To go on: {resume}", err=True)
        return 128 + cause.signal_number


def _restart_in_utf8_mode() -> None:
    """Restarts Python in UTF-8 mode if the locale is ASCII, where non-ASCII file names would fail."""
    # Only our own command is restarted. A user's program that calls `main` must not run twice.
    is_command = Path(sys.argv[0]).name == "coachlite" or sys.argv[0].endswith("/coachlite/__main__.py")
    if is_command and sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


def main() -> None:
    _restart_in_utf8_mode()
    outlast_readers()
    allow_ending_process()
    with exiting_afterwards():
        sys.exit(handle_main(exit_status))
