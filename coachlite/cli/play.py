"""The `play` command, to which `train` and `evaluate` hand over for `env.human_control`."""

import contextlib
import dataclasses
import itertools
import math
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from coachlite.cli.common import Count, command, json_option, overrides_from, print_json, set_option
from coachlite.system.signals import interrupt_once


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let NaN through."""
    if value is not None and math.isnan(value):
        raise click.BadParameter("nan is not a number.")
    return value


@command("play", "coachlite play cartpole_ppo --fps 10\ncoachlite play preset.yaml --episodes 5 -o mine")
@click.argument("preset")
@click.option("--episodes", type=Count(), metavar="N", help="Stop after this many episodes.")
@click.option(
    "--fps",
    type=click.FloatRange(0, 100_000),
    callback=finite,
    metavar="N",
    help="Steps a second; 0 waits for a key at each. By default, the simulator's own pace.",
)
@click.option("--output", "-o", type=Path, metavar="DATASET", help="Record a Minari dataset in a new folder.")
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Decides the episodes.")
@set_option
@json_option
def play(out: TextIO, preset: str, seed: int | None, assignments: tuple[str, ...], **options: Any) -> None:
    """Play an environment with the keyboard, until Escape.

    PRESET is a YAML file, a bundled preset's name or a run folder. It needs no agent.
    """
    play_preset(out, preset, overrides_from(assignments, seed), **options)


def play_preset(
    out: TextIO,
    source: str | Path,
    overrides: dict[str, Any],
    *,
    as_json: bool,
    episodes: int | None = None,
    fps: float | None = None,
    output: Path | None = None,
) -> None:
    from coachlite.experiments import play as experiment
    from coachlite.experiments.recording import DatasetWriter
    from coachlite.loading.playing import load_for_playing

    interrupt_once()
    numbers, lines = itertools.count(1), sys.stderr if as_json else out

    def show(episode: Any) -> None:
        print(
            f"episode {next(numbers)}: return {episode.episode_return:.2f}, length {episode.episode_length}",
            file=lines,
        )

    parameters = load_for_playing(source, overrides)
    with DatasetWriter(output) if output else contextlib.nullcontext() as dataset:
        result = experiment.play(
            parameters,
            episodes or sys.maxsize,
            fps=fps,
            dataset=dataset,
            on_start=lambda legend: print(legend, file=lines),
            on_episode=show,
        )
    if as_json:
        print_json(out, dataclasses.asdict(result))
    else:
        print(str(result).partition(", at step")[0], file=out)
    if dataset:
        print(dataset, file=lines)
