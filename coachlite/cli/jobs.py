"""What `train`, `benchmark` and `tune` share: how many jobs run where, and how to go on after a stop."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from coachlite.cli.common import Count

if TYPE_CHECKING:
    from coachlite.experiments.pool import Slots

jobs_option = click.option(
    "--jobs",
    type=Count(),
    metavar="N",
    help="Runs that train at once.  [default: 1, or with --ray one for each CPU]",
)
ray_option = click.option(
    "--ray", "address", metavar="ADDRESS", help="Run on Ray: the head node's HOST:PORT, auto, or local."
)


def seed_list(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise click.BadParameter("expected different whole numbers, such as 0,1,2")
    return list(map(int, words))


def number(value: float | None, otherwise: str) -> str:
    return otherwise if value is None else f"{value:.{1 if abs(value) >= 10 else 2}f}"


@contextlib.contextmanager
def job_slots(jobs: int | None, address: str | None, *, resumed_by: str) -> Iterator["Slots"]:
    from coachlite.experiments.pool import JobsInterrupted, Slots
    from coachlite.runs.folder import RunFolder
    from coachlite.system.cluster import connected

    try:
        with contextlib.nullcontext(1) if address is None else connected(address) as cpus:
            yield Slots(jobs or cpus, on_ray=address is not None)
    except JobsInterrupted as interruption:
        folder = RunFolder(interruption.folder)
        if folder.holds_seeds() or folder.holds_study():
            words = ["coachlite", resumed_by, "--resume", "--run-dir", str(folder.path)]
            words += ["--jobs", str(jobs)] * bool(jobs) + (["--ray", address] if address else [])
            click.echo(f"Stopped and saved. To go on: {shlex.join(words)}", err=True)
        raise
