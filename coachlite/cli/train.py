"""The `train` command."""

from typing import Any, TextIO

import click

from coachlite.cli.common import command, device_option, json_option, overrides_from, print_json, set_option


@command(
    "train",
    "coachlite train cartpole_ppo --seed 1 --set schedule.total_steps=2e5\n"
    "coachlite train preset.yaml --run-dir runs/first --resume",
)
@click.argument("preset", required=False)
@set_option
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="The run's seed.")
@click.option("--run-dir", metavar="DIR", help="The run folder. By default, experiments/<preset>/<time>.")
@click.option(
    "--resume", is_flag=True, help="Continue the run in DIR if there is one, and start it otherwise."
)
@click.option("--init-from", metavar="RUN", help="Start from another run's weights and normalisation.")
@device_option
@json_option
def train(
    out: TextIO,
    preset: str | None,
    assignments: tuple[str, ...],
    seed: int | None,
    device: str | None,
    as_json: bool,
    **invocation: Any,
) -> None:
    """Train an agent.

    PRESET is a YAML file or a bundled preset's name.
    """
    if preset is None and not invocation["resume"]:
        raise click.UsageError("Missing argument 'PRESET'. `coachlite list presets` shows the bundled ones.")
    from coachlite.experiments.run import run
    from coachlite.tuning.load import load_preset

    summary = run(load_preset(preset, overrides=overrides_from(assignments, seed, device), **invocation))
    if as_json:
        print_json(out, {"run_dir": str(summary.run_dir), **summary.to_json()})
        return
    print(
        f"Finished after {summary.steps:,} steps and {summary.wall_time:.1f} s ({summary.stop_reason}).",
        file=out,
    )
    if summary.last_evaluation:
        print(f"Last evaluation: {summary.last_evaluation}", file=out)
    print(f"Run folder: {summary.run_dir}", file=out)
