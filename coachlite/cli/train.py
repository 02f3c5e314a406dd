"""The `train` command."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from coachlite.cli.common import command, device_option, json_option, overrides_from, print_json, set_option
from coachlite.cli.jobs import job_slots, jobs_option, ray_option, seed_list
from coachlite.cli.play import play_preset
from coachlite.cli.results import log_gravest_finding
from coachlite.errors import PresetError, TrainingInterrupted
from coachlite.runs.results import IN_SAMPLE, Summary
from coachlite.runs.stopwatch import Stopwatch
from coachlite.runs.verdict import verdict_line
from coachlite.system.process import STARTED

if TYPE_CHECKING:
    from coachlite.experiments.seeds import SeedRun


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
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="The run's seed.")
@click.option("--seeds", callback=seed_list, metavar="0,1,2", help="Train once for each, in DIR/seed-N.")
@click.option("--run-dir", metavar="DIR", help="The run folder. By default, experiments/<preset>/<time>.")
@click.option(
    "--resume",
    is_flag=True,
    help="Continue the run or the seeds in DIR if there are any, and start otherwise.",
)
@click.option("--init-from", metavar="RUN", help="Start from another run's weights and normalisation.")
@click.option("--profile", is_flag=True, help="Say where the time went, also after Ctrl-C.")
@jobs_option
@ray_option
@device_option
@json_option
def train(
    out: TextIO,
    preset: str | None,
    assignments: tuple[str, ...],
    seconds: float | None,
    seed: int | None,
    seeds: list[int],
    run_dir: str | None,
    profile: bool,
    jobs: int | None,
    address: str | None,
    device: str | None,
    as_json: bool,
    **invocation: Any,
) -> int:
    """Train an agent, or one for each of several seeds.

    PRESET is a YAML file, a bundled preset's name, or a level: a Gymnasium id or module:Class.
    """
    if preset is None and not invocation["resume"]:
        raise click.UsageError("Missing argument 'PRESET'. `coachlite list presets` shows the bundled ones.")
    from coachlite.config.presets import preset_name
    from coachlite.experiments.seeds import seeds_in, seeds_to_resume, train_seeds
    from coachlite.loading.playing import asks_for_keyboard
    from coachlite.runs.folder import RunFolder

    overrides = overrides_from(assignments, seed, device)
    if seconds is not None:
        overrides["schedule.budget_seconds"] = seconds
    if (source := preset or run_dir) and asks_for_keyboard(source, overrides):
        play_preset(out, source, overrides, as_json=as_json)
        return 0
    resumed = seeds_to_resume(preset, run_dir) if invocation["resume"] else None
    if not (seeds or resumed):
        if jobs and jobs > 1:
            raise click.UsageError("--jobs is for --seeds. To share out one run, set env.num_workers.")
        # The results repeat the verdict's line, unless they are JSON.
        logging.getLogger("coachlite.training.verdict").setLevel(
            logging.NOTSET if as_json else logging.WARNING
        )
        with _profiling() if profile else contextlib.nullcontext() as stopwatch:
            summary = _train_one(
                preset, address, stopwatch, overrides=overrides, run_dir=run_dir, **invocation
            )
        _print_run(out, summary, stopwatch, as_json)
        log_gravest_finding(out, summary.run_dir)
        return 0
    if profile:
        raise click.UsageError("--profile times one run. Give --seed in place of --seeds.")
    if "seed" in overrides:
        raise click.UsageError("One seed cannot be set for a folder of seeds. Name them with --seeds.")
    with job_slots(jobs, address, resumed_by="train") as slots:
        if seconds is not None and (sharing := seeds or (resumed and seeds_in(RunFolder(resumed)))):
            overrides["schedule.budget_seconds"] = seconds / math.ceil(len(sharing) / slots.jobs)
        folder = resumed or (Path(run_dir) if run_dir else RunFolder.new(preset_name(preset)).path)
        outcomes = list(train_seeds(preset, overrides, seeds, folder, slots, **invocation))
    _print_seeds(out, folder.absolute(), sorted(outcomes, key=lambda outcome: outcome.seed), as_json)
    log_gravest_finding(out, folder.absolute())
    return 0 if all(outcome.summary for outcome in outcomes) else 1


@contextlib.contextmanager
def _profiling() -> Iterator[Stopwatch]:
    stopwatch = Stopwatch(STARTED)
    try:
        yield stopwatch
    except TrainingInterrupted:
        stopwatch.switch("other")
        click.echo(stopwatch, err=True)
        raise
    stopwatch.switch("other")


def _train_one(
    preset: str | None, address: str | None, stopwatch: Stopwatch | None, **invocation: Any
) -> Summary:
    from coachlite.experiments.run import run
    from coachlite.loading.load import load_preset
    from coachlite.system.cluster import connected

    parameters = load_preset(preset, **invocation, _started_at=STARTED).replace(stopwatch=stopwatch)
    if address is None:
        return run(parameters)
    if not (parameters.env and parameters.env.num_workers):
        raise PresetError("--ray: nothing would run on Ray. Give --seeds, or set env.num_workers above 0.")
    with connected(address):
        return run(parameters.replace(cluster=address))


def _print_run(out: TextIO, summary: Summary, stopwatch: Stopwatch | None, as_json: bool) -> None:
    if as_json:
        profile = {"profile": stopwatch.seconds} if stopwatch else {}
        print_json(out, {"run_dir": str(summary.run_dir), **summary.to_json(), **profile})
        return
    if stopwatch:
        print(stopwatch, file=out)
    print(
        f"Finished after {summary.steps:,} steps and {summary.wall_time:.1f} s ({summary.stop_reason}).",
        file=out,
    )
    if summary.last_evaluation:
        print(f"Last evaluation: {summary.last_evaluation}", file=out)
    if summary.last_held_out:
        print(f"Held-out episodes: {summary.last_held_out}", file=out)
    if line := verdict_line(summary.verdict, summary.why_no_verdict):
        print(line, file=out)
    if summary.last_evaluation and summary.last_evaluation.in_sample:
        print(IN_SAMPLE, file=out)
    print(f"Run folder: {summary.run_dir}", file=out)


def _print_seeds(out: TextIO, folder: Path, outcomes: list["SeedRun"], as_json: bool) -> None:
    if as_json:
        seeds = [
            {"seed": each.seed, "run_dir": str(folder / f"seed-{each.seed}")}
            | (each.summary.to_json() if each.summary else {"status": "failed", "stop_reason": each.error})
            for each in outcomes
        ]
        print_json(out, {"run_dir": str(folder), "seeds": seeds})
        return
    for each in outcomes:
        summary = each.summary
        result = summary and (
            summary.last_evaluation or summary.last_held_out or f"finished at step {summary.steps:,}"
        )
        print(f"seed-{each.seed}: {result or 'failed'}", file=out)
        if summary and (line := verdict_line(summary.verdict, summary.why_no_verdict)):
            print(f"  {line}", file=out)
    evaluations = [each.summary.last_evaluation for each in outcomes if each.summary]
    if any(evaluation and evaluation.in_sample for evaluation in evaluations):
        print(IN_SAMPLE, file=out)
    print(f"Folder of seeds: {folder}", file=out)
