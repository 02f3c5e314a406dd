"""The `train` command."""

import contextlib
import logging
from typing import Any

import click

from coachlite.cli.common import Output, command, device_option, json_option, seed_option, set_option
from coachlite.cli.jobs import jobs_option, ray_option, seed_list, train_several
from coachlite.cli.playing import play_preset
from coachlite.cli.results import log_main_finding
from coachlite.errors import PresetError, TrainingInterrupted
from coachlite.runs.progress import Stopwatch
from coachlite.runs.results import IN_SAMPLE, Summary, verdict_line
from coachlite.system.process import STARTED


@command(
    "train",
    "coachlite train my_env:MyEnv --seconds 60\n"
    "coachlite train cartpole_ppo --seed 1 --set schedule.total_steps=2e5\n"
    "coachlite train preset.yaml --run-dir runs/first --resume\n"
    "coachlite train preset.yaml --run-dir runs/five --seeds 0,1,2,3,4 --jobs 2",
)
@click.argument("preset", required=False)
@set_option
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    metavar="N",
    help="The time for the whole command. Sets schedule.budget_seconds, and is shared among --seeds.",
)
@seed_option("The run's seed.")
@click.option("--seeds", callback=seed_list, metavar="0,1,2", help="Train once for each seed, in DIR/seed-N.")
@click.option("--run-dir", metavar="DIR", help="The run folder. By default, experiments/<preset>/<time>.")
@click.option(
    "--resume", is_flag=True, help="Continue the run or the seeds in DIR. If there are none, start."
)
@click.option("--init-from", metavar="RUN", help="Start from another run's weights and normalisation.")
@click.option("--profile", is_flag=True, help="Show where the time went, even after Ctrl-C.")
@jobs_option
@ray_option
@device_option
@json_option
def train(
    out: Output,
    preset: str | None,
    overrides: dict[str, Any],
    seconds: float | None,
    seeds: list[int],
    profile: bool,
    jobs: int | None,
    address: str | None,
    **start: Any,  # run_dir, resume and init_from
) -> int:
    """Train an agent, or one for each of several seeds.

    PRESET is a YAML file, a bundled preset's name, or an environment: a Gymnasium id or module:Class.
    """
    if preset is None and not start["resume"]:
        raise click.UsageError("Missing argument 'PRESET'. `coachlite list presets` shows the bundled ones.")
    from coachlite.experiments.seeds import seeds_to_resume
    from coachlite.loading.load import asks_for_keyboard

    if seconds is not None:
        overrides["schedule.budget_seconds"] = seconds
    if (source := preset or start["run_dir"]) and asks_for_keyboard(source, overrides):
        play_preset(out, source, overrides)
        return 0
    resumed = seeds_to_resume(preset, start["run_dir"]) if start["resume"] else None
    if seeds or resumed:
        if profile:
            raise click.UsageError("--profile times one run. Give --seed in place of --seeds.")
        start["run_dir"] = resumed or start["run_dir"]
        return train_several(out, preset, overrides, seeds, seconds, jobs, address, **start)
    if jobs and jobs > 1:
        raise click.UsageError("--jobs is for --seeds. To use more cores for one run, set env.num_workers.")

    # The text report includes the verdict, so the verdict is logged only with --json.
    logging.getLogger("coachlite.evaluation.verdict").setLevel(
        logging.NOTSET if out.as_json else logging.WARNING
    )
    stopwatch = Stopwatch(STARTED) if profile else None
    summary = _train_one(preset, address, stopwatch, overrides=overrides, **start)
    data = {"run_dir": str(summary.run_dir), **summary.to_json()}
    out.result(data | ({"profile": stopwatch.seconds} if stopwatch else {}), _report(summary, stopwatch))
    log_main_finding(summary.run_dir)
    return 0


def _train_one(preset: str | None, address: str | None, stopwatch: Stopwatch | None, **start: Any) -> Summary:
    from coachlite.experiments.run import run
    from coachlite.loading.load import load_preset
    from coachlite.system.cluster import connected

    parameters = load_preset(preset, **start, _started_at=STARTED).replace(
        stopwatch=stopwatch, cluster=address
    )
    if address is not None and not (parameters.env and parameters.env.num_workers):
        raise PresetError("--ray: nothing would run on Ray. Give --seeds, or set env.num_workers above 0.")
    try:
        with contextlib.nullcontext() if address is None else connected(address):
            summary = run(parameters)
    except TrainingInterrupted:
        if stopwatch:
            stopwatch.switch("other")
            click.echo(stopwatch, err=True)
        raise
    if stopwatch:
        stopwatch.switch("other")
    return summary


def _report(summary: Summary, stopwatch: Stopwatch | None) -> str:
    evaluation = summary.last_evaluation
    lines = [
        stopwatch,
        f"Finished after {summary.steps:,} steps and {summary.wall_time:.1f} s ({summary.stop_reason}).",
        evaluation and f"Last evaluation: {evaluation}",
        summary.last_held_out and f"Held-out episodes: {summary.last_held_out}",
        verdict_line(summary.verdict, summary.why_no_verdict),
        evaluation and evaluation.in_sample and IN_SAMPLE,
        f"Run folder: {summary.run_dir}",
    ]
    return "\n".join(str(line) for line in lines if line)
