"""The commands that use a trained policy without a simulator: `estimate` and `export`."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from coachlite.cli.common import (
    Count,
    Finite,
    Output,
    checkpoint_option,
    command,
    json_option,
    seed_option,
    set_option,
    stochastic_option,
)

log = logging.getLogger(__name__)


@command(
    "estimate",
    "coachlite estimate runs/first --dataset log.csv\n"
    "coachlite estimate runs/first --dataset log.csv --held-out --json",
)
@click.argument("run")
@click.option(
    "--dataset", "path", required=True, metavar="DATASET", help="A CSV file, or a Minari folder or id."
)
@click.option(
    "--held-out",
    is_flag=True,
    help="Use only the episodes that the run held out from training. This is the default for its own data.",
)
@click.option(
    "--unreliable",
    is_flag=True,
    help="Also give estimates that the log cannot support, and use episodes that the run learned from.",
)
@click.option("--discount", type=Finite(0, 1), metavar="X", help="By default, the agent's discount.")
@click.option(
    "--horizon",
    type=Count(10_000),
    metavar="N",
    help="Count each episode's first N steps. By default, the log's time limit.",
)
@checkpoint_option
@stochastic_option
@seed_option("The seed of the fit. By default, the run's seed.")
@set_option
@json_option
def estimate(out: Output, **options: Any) -> None:
    """Estimate a trained agent's return from recorded episodes.

    RUN is a run folder, or a preset for its newest run. No simulator is needed.
    """
    from coachlite.experiments.estimates.report import estimate_run

    report = estimate_run(**options)
    for warning in report.warnings:
        log.warning("%s", warning)
    out.result(report.to_json(), str(report))


@command(
    "export",
    "coachlite export runs/first -o policy.onnx\n"
    "coachlite export runs/first --checkpoint best --format savedmodel -o policy",
)
@click.argument("run")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="The ONNX file, or the SavedModel's folder.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["onnx", "savedmodel"], case_sensitive=False),
    help="Not needed for a path that ends in .onnx.",
)
@checkpoint_option
@click.option("--team", metavar="NAME", help="With several agents: the team, or the agent, to act for.")
@json_option
def export(
    out: Output, run: str, output: Path, format_name: str | None, checkpoint: str, team: str | None
) -> None:
    """Write a policy that runs without coachlite.

    RUN is a run folder, or a preset for its newest run. The file takes raw observations and gives the
    environment's actions. It is saved only if it acts as the run's own policy does.
    """
    if output.suffix.lower() == ".onnx":
        if format_name == "savedmodel":
            raise click.UsageError("A SavedModel is a folder, so its name should not end in .onnx.")
        format_name = "onnx"
    if format_name is None:
        raise click.UsageError("Give --format onnx or --format savedmodel, or a path that ends in .onnx.")
    from coachlite.experiments.export.write import export_run

    path = Path(os.path.expanduser(output))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)
    result = export_run(run, path, format_name, checkpoint, team)
    out.result(result, "\n".join(_report(result)))


def _report(result: dict[str, Any]) -> Iterator[str]:
    yield f"Exported {result['agent']} at step {result['step']:,} of {result['run_dir']}"
    yield f"Path: {result['path']}"
    width = max(len(port["name"]) for port in result["inputs"] + result["outputs"])
    for side in ("inputs", "outputs"):
        yield f"{side.capitalize()}:"
        for port in result[side]:
            shape = ", ".join(map(str, ["batch", *port["shape"]]))
            yield f"  {port['name']:<{width}}  {port['dtype']} [{shape}]: {port['meaning']}"
    yield from result["notes"]
    yield (
        "Checked against the live policy on {observations} observations. "
        "The largest relative difference was {largest_difference:.1e}."
    ).format(**result["check"])
