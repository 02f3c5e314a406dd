"""What all commands share: options, logging, and a standard output that holds only results."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import sys
from collections.abc import Callable
from typing import Any, TextIO

import click

from coachlite.config.yaml_files import read_plain
from coachlite.system.process import prepare_for_libraries, reserve_stdout

set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the preset. Repeatable."
)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"], case_sensitive=False),
    help="Where the networks run. Short for --set compute.device=...",
)
checkpoint_option = click.option(
    "--checkpoint", default="last", show_default=True, metavar="last|best|PATH", help="The weights to use."
)
stochastic_option = click.option(
    "--stochastic", is_flag=True, help="Sample the policy's actions, instead of taking its best one."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def seed_option(text: str) -> Any:
    return click.option("--seed", type=click.IntRange(min=0), metavar="N", help=text)


class Count(click.IntRange):
    """A whole number of at least 1. As in a preset, it may be written like `1e6`."""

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


class Finite(click.FloatRange):
    """A `FloatRange` that also refuses NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"expected a finite number, not {value}.", param, ctx)
        return number

    def _describe_range(self) -> str:
        return "" if self.min is None else super()._describe_range()  # otherwise --help would show "x<=None"


@dataclasses.dataclass(frozen=True)
class Output:
    """The command's standard output, and whether --json was given."""

    stream: TextIO
    as_json: bool

    def print(self, *lines: object) -> None:
        print(*lines, sep="\n", file=self.stream)

    def result(self, data: Any, text: str | None = None) -> None:
        """Prints `data` as JSON with --json. Otherwise prints `text`, which defaults to `str(data)`."""
        if self.as_json:
            self.print(json.dumps(data, default=dataclasses.asdict))
        else:
            self.print(data if text is None else text)

    @property
    def commentary(self) -> TextIO:
        """The stream for progress lines. With --json it is standard error, to keep the JSON valid."""
        return sys.stderr if self.as_json else self.stream


class _Messages(logging.Handler):
    """Writes log messages to standard error. A repeated warning is written only the first time."""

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
        # Errors are ignored, so that a closed terminal does not end a run. `sys.stderr` is looked up each
        # time, since a progress bar replaces it.
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def command(name: str, example: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Returns a decorator that makes a command with --verbose and --quiet.

    The function receives an `Output` as its first argument. If the command has --set, the function receives
    --set, --seed and --device merged into one dict, `overrides`.
    """

    def decorate(function: Callable[..., Any]) -> click.Command:
        @click.option("--quiet", "-q", is_flag=True, help="Show only results, warnings and errors.")
        @click.option("--verbose", "-v", is_flag=True, help="Show TensorFlow's messages, and tracebacks.")
        @functools.wraps(function)
        def run(*, quiet: bool, verbose: bool, as_json: bool = False, **arguments: Any) -> Any:
            prepare_for_libraries(verbose=verbose)
            logger = logging.getLogger("coachlite")
            logger.setLevel(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
            logger.addHandler(_Messages())
            logger.propagate = False
            if "overrides" in arguments:
                seed, device = arguments.pop("seed", None), arguments.pop("device", None)
                arguments["overrides"] = overrides_from(arguments["overrides"], seed, device)
            with reserve_stdout() as stream:
                return function(Output(stream, as_json), **arguments)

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
        overrides.pop(key, None)  # overrides apply in order, so a repeated key moves to the end
        overrides[key] = value
    options = {"seed": seed, "compute.device": device}
    return overrides | {key: value for key, value in options.items() if value is not None}
