"""What all commands share: options, logging, and a standard output that holds only results."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable
from typing import Any, TextIO

import click

from coachlite.config.scalars import read_plain
from coachlite.system.process import prepare_for_libraries
from coachlite.system.streams import reserve_stdout

set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the preset. Repeatable.",
)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"], case_sensitive=False),
    help="Where networks run. Short for --set compute.device=...",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Count(click.IntRange):
    """From 1, and written as in a preset: `1e6` is a million."""

    name = "count"

    def __init__(self, limit: int | None = None) -> None:
        super().__init__(1, limit)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        count = read_plain(str(value).strip())
        if not (type(count) is int or (type(count) is float and count.is_integer())) or count < 1:
            self.fail(f"expected a whole number from 1, not {value}.", param, ctx)
        if self.max and count > self.max:
            self.fail(f"{value} is past the limit of {self.max:,}.", param, ctx)
        return int(count)


class _Messages(logging.Handler):
    """To standard error as it is now, since a live progress bar swaps it. A warning is said once."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            if message in self._warnings:
                return
            self._warnings.add(message)
            message = f"Warning: {message}"
        # A closed terminal must not end a run.
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def command(name: str, example: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Makes a command with `--verbose` and `--quiet`. Its function's first argument is where results go."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @click.option("--quiet", "-q", is_flag=True, help="Show only results, warnings and errors.")
        @click.option("--verbose", "-v", is_flag=True, help="Show TensorFlow's messages, and tracebacks.")
        @functools.wraps(function)
        def run(*, quiet: bool, verbose: bool, **arguments: Any) -> Any:
            prepare_for_libraries(verbose=verbose)
            logger = logging.getLogger("coachlite")
            logger.setLevel(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
            logger.addHandler(_Messages())
            logger.propagate = False
            with reserve_stdout() as out:
                return function(out, **arguments)

        return click.command(
            name, epilog="\b\nExample:\n" + "\n".join(f"  {line}" for line in example.splitlines())
        )(run)

    return decorate


def overrides_from(
    assignments: tuple[str, ...], seed: int | None = None, device: str | None = None
) -> dict[str, Any]:
    from coachlite.config.yaml_files import parse_assignment

    overrides: dict[str, Any] = {}
    for key, value in map(parse_assignment, assignments):
        overrides.pop(key, None)  # so that it takes its place after those that it overrides
        overrides[key] = value
    options = {"seed": seed, "compute.device": device}
    return overrides | {key: value for key, value in options.items() if value is not None}


def print_json(out: TextIO, data: Any, indent: int | None = None) -> None:
    print(json.dumps(data, indent=indent), file=out)
