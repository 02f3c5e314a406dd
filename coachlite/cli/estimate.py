"""The `estimate` command."""

import logging
import math
from typing import TextIO

import click

from coachlite.cli.common import Count, command, json_option, overrides_from, print_json, set_option

log = logging.getLogger(__name__)


@command(
    "estimate",
    "coachlite estimate runs/first --dataset log.csv\n"
    "coachlite estimate runs/first --dataset log.csv --held-out --json",
)
@click.argument("run")
@click.option(
    "--dataset", required=True, metavar="DATASET", help="A CSV file, or a Minari dataset's folder or id."
)
@click.option(
    "--held-out",
    is_flag=True,
    help="Use only the episodes that the run kept out of its training, as is the default for its own data.",
)
@click.option(
    "--unreliable",
    is_flag=True,
    help="Also give estimates that the log cannot support, and use episodes that the run learned from.",
)
@click.option("--discount", type=click.FloatRange(0, 1), metavar="X", help="By default, the agent's.")
@click.option(
    "--horizon",
    type=Count(10_000),
    metavar="N",
    help="Count each episode's first N steps. By default, the log's time limit.",
)
@click.option(
    "--checkpoint", default="last", show_default=True, metavar="last|best|PATH", help="Which weights."
)
@click.option("--stochastic", is_flag=True, help="Judge the policy that samples its actions.")
@click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="Decides the fit. By default, the run's seed."
)
@set_option
@json_option
def estimate(
    out: TextIO,
    run: str,
    dataset: str,
    held_out: bool,
    unreliable: bool,
    discount: float | None,
    horizon: int | None,
    checkpoint: str,
    stochastic: bool,
    seed: int | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Estimate a trained agent's return from recorded episodes.

    RUN is a run folder, or a preset for its newest run. No simulator is needed.
    """
    if discount is not None and math.isnan(discount):
        raise click.BadParameter("nan is not in the range 0<=x<=1.", param_hint="'--discount'")
    from coachlite.experiments.estimates.run import estimate_run

    report = estimate_run(
        run,
        dataset,
        checkpoint=checkpoint,
        overrides=overrides_from(assignments, seed),
        discount=discount,
        horizon=horizon,
        stochastic=stochastic,
        held_out=held_out,
        unreliable=unreliable,
    )
    for warning in report.warnings:
        log.warning("%s", warning)
    if as_json:
        print_json(out, report.to_json())
    else:
        print(report, file=out)
