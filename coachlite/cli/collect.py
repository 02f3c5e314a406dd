"""The `collect` command."""

from pathlib import Path
from typing import Any, TextIO

import click

from coachlite.cli.common import Count, command, device_option, overrides_from, set_option
from coachlite.cli.evaluate import checkpoint_option, seed_option, stochastic_option
from coachlite.cli.play import finite
from coachlite.config.limits import MAX_EPISODES
from coachlite.system.signals import interrupt_once


@command(
    "collect",
    "coachlite collect runs/first --episodes 50 -o expert\n"
    "coachlite collect runs/first --episodes 200 --epsilon 0.3 -o noisy",
)
@click.argument("run")
@click.option(
    "--episodes", type=Count(MAX_EPISODES), required=True, metavar="N", help="How many episodes to record."
)
@click.option("--output", "-o", type=Path, required=True, metavar="DATASET", help="A new folder for them.")
@checkpoint_option
@seed_option
@stochastic_option
@click.option(
    "--epsilon",
    type=click.FloatRange(0, 1),
    default=0.0,
    callback=finite,
    metavar="CHANCE",
    help="The chance of a random action.",
)
@click.option(
    "--noise",
    type=click.FloatRange(0, 1000),
    default=0.0,
    callback=finite,
    metavar="STD",
    help="Gaussian noise on continuous actions, where -1 to 1 spans their bounds.",
)
@set_option
@device_option
def collect(
    out: TextIO,
    run: str,
    episodes: int,
    output: Path,
    checkpoint: str,
    seed: int | None,
    assignments: tuple[str, ...],
    device: str | None,
    **behaviour: Any,
) -> None:
    """Record a trained agent's episodes as a Minari dataset.

    RUN is a run folder, or a preset for its newest run.
    """
    from coachlite.experiments import collect as experiment
    from coachlite.experiments.recording import DatasetWriter
    from coachlite.experiments.run import run_to_evaluate
    from coachlite.loading.load import load_preset

    interrupt_once()
    overrides = {"visualization.render": False} | overrides_from(assignments, seed, device)
    run_dir = run_to_evaluate(run, checkpoint, wait=False)
    with DatasetWriter(output) as dataset:
        try:
            parameters = load_preset(
                None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint
            )
            print(experiment.collect(parameters, dataset, episodes, **behaviour), file=out)
        finally:
            if dataset.episodes:
                print(dataset, file=out)
