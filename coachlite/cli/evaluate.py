"""The `evaluate` command."""

import dataclasses
import itertools
import sys
from typing import Any, TextIO

import click

from coachlite.cli.common import command, device_option, json_option, overrides_from, print_json, set_option
from coachlite.system.signals import interrupt_once

checkpoint_option = click.option(
    "--checkpoint", default="last", show_default=True, metavar="last|best|PATH", help="Which weights."
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="N",
    help="Decides the episodes. By default, the run's seed.",
)
stochastic_option = click.option(
    "--stochastic", is_flag=True, help="Sample actions instead of taking the best."
)


@command(
    "evaluate",
    "coachlite evaluate --forever\ncoachlite evaluate runs/first --checkpoint best --episodes 100 --json",
)
@click.argument("run", required=False)
@click.option(
    "--episodes", type=click.IntRange(min=1), metavar="N", help="How many episodes to play.  [default: 10]"
)
@click.option("--forever", is_flag=True, help="Play until Ctrl-C, taking up each newer checkpoint.")
@checkpoint_option
@seed_option
@stochastic_option
@set_option
@device_option
@json_option
def evaluate(
    out: TextIO,
    run: str | None,
    episodes: int | None,
    forever: bool,
    checkpoint: str,
    seed: int | None,
    stochastic: bool,
    assignments: tuple[str, ...],
    device: str | None,
    as_json: bool,
) -> None:
    """Play a trained agent.

    RUN is a run folder, or a preset for its newest run. By default, the newest run under ./experiments.
    """
    if forever and episodes:
        raise click.UsageError("Give --episodes or --forever, not both.")
    interrupt_once()
    numbers = itertools.count(1)

    def show(episode: Any) -> None:
        line = (
            f"episode {next(numbers)}: return {episode.episode_return:.2f}, "
            f"length {episode.episode_length}, step {episode.step}"
        )
        print(line, file=sys.stderr if as_json else out)

    try:
        from coachlite.experiments import run as experiment
        from coachlite.tuning.load import load_preset

        overrides = overrides_from(assignments, seed, device)
        run_dir = experiment.run_to_evaluate(run, checkpoint, wait=forever)
        evaluation = experiment.run(
            load_preset(None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint),
            num_episodes=sys.maxsize if forever else min(episodes or 10, sys.maxsize),
            keep_networks_synced=forever,
            deterministic=not stochastic,
            on_episode=show if forever else None,
        )
    except KeyboardInterrupt:
        if not forever:
            raise
        from coachlite.runs.results import Evaluation

        evaluation = Evaluation(0, None, None, None, [], 0)
    if as_json:
        print_json(out, dataclasses.asdict(evaluation))
    else:
        print(evaluation, file=out)
