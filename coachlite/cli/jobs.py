"""The commands that train several runs: `train --seeds`, `benchmark` and `tune`."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coachlite.cli.common import Count, Output, command, json_option, seed_option, set_option
from coachlite.cli.results import log_main_finding

if TYPE_CHECKING:
    from coachlite.experiments.jobs import Slots

jobs_option = click.option(
    "--jobs",
    type=Count(),
    metavar="N",
    help="How many runs train at once.  [default: 1, or with --ray one for each CPU]",
)
ray_option = click.option(
    "--ray", "address", metavar="ADDRESS", help="Run on Ray: the head node's HOST:PORT, auto, or local."
)


def seed_list(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise click.BadParameter("expected different whole numbers, such as 0,1,2")
    return list(map(int, words))


@contextlib.contextmanager
def _job_slots(jobs: int | None, address: str | None, *, resumed_by: str) -> Iterator["Slots"]:
    """Yields the `Slots` that starts the jobs: on this machine, or on a Ray cluster if `address` is given.

    If a signal stops the jobs, the command that resumes them is printed.
    """
    from coachlite.experiments.jobs import JobsInterrupted, Slots
    from coachlite.experiments.ray_jobs import RaySlots
    from coachlite.runs.folder import RunFolder
    from coachlite.system.cluster import connected

    try:
        with contextlib.nullcontext(1) if address is None else connected(address) as cpus:
            yield (Slots if address is None else RaySlots)(jobs or cpus)
    except JobsInterrupted as interruption:
        folder = RunFolder(interruption.folder)
        if folder.holds_seeds() or folder.holds_study():
            words = ["coachlite", resumed_by, "--resume", "--run-dir", str(folder.path)]
            words += ["--jobs", str(jobs)] * bool(jobs) + (["--ray", address] if address else [])
            click.echo(f"Stopped and saved. To go on: {shlex.join(words)}", err=True)
        raise


def train_several(
    out: Output,
    preset: str | None,
    overrides: dict[str, Any],
    seeds: list[int],
    seconds: float | None,
    jobs: int | None,
    address: str | None,
    run_dir: str | Path | None,
    **start: Any,  # resume and init_from
) -> int:
    """Runs `train --seeds`, and returns the exit status. Without `seeds`, resumes the runs in `run_dir`."""
    from coachlite.config.presets import preset_name
    from coachlite.experiments.seeds import seeds_in, seeds_report, train_seeds
    from coachlite.runs.folder import RunFolder

    if "seed" in overrides:
        raise click.UsageError("One seed cannot be set for a folder of seeds. Name them with --seeds.")
    with _job_slots(jobs, address, resumed_by="train") as slots:
        folder = RunFolder(Path(run_dir)) if run_dir else RunFolder.new(preset_name(preset))
        if seconds is not None and (count := len(seeds or seeds_in(folder))):
            overrides["schedule.budget_seconds"] = seconds / math.ceil(count / slots.jobs)
        runs = train_seeds(preset, overrides, seeds, folder.path, slots, **start)
    data = {"run_dir": str(folder.path), "seeds": [run.to_json(folder) for run in runs]}
    out.result(data, seeds_report(runs, folder))
    log_main_finding(folder.path)
    return 0 if all(run.summary for run in runs) else 1


@command("benchmark", "coachlite benchmark cartpole_ppo cartpole_dqn --seeds 0,1,2 --jobs 2")
@click.argument("presets", metavar="PRESET...", nargs=-1)
@click.option(
    "--suite",
    "agent",
    metavar="AGENT",
    help="Score this agent on the task suite. Name tasks in place of presets, or name none for all tasks.",
)
@click.option("--seeds", default="0,1,2", show_default=True, callback=seed_list, help="The seeds to train.")
@jobs_option
@ray_option
@set_option
@json_option
def benchmark(
    out: Output,
    presets: tuple[str, ...],
    agent: str | None,
    jobs: int | None,
    address: str | None,
    **options: Any,
) -> int:
    """Compare presets' returns with their `expect`, or score an agent on the task suite.

    The exit status is 1 if the median of a preset's final evaluations is too low, if a seed fails, or if an
    evaluation is cut off.
    """
    if not (presets or agent):
        raise click.UsageError("Missing argument 'PRESET...', or --suite AGENT.")
    from coachlite.experiments.benchmark import run_presets, run_suite, suite_medians

    results: list[Any] = []
    with _job_slots(jobs, address, resumed_by="train") as slots:
        for result in (
            run_suite(agent, presets, slots, **options) if agent else run_presets(presets, slots, **options)
        ):
            if not out.as_json:  # each row is printed at once, since the next may take hours
                out.print(result.as_row(with_header=not results))
            results.append(result)
    if out.as_json:
        out.result(results)
    elif agent:
        out.print("", suite_medians(results))
    return 0 if all(result.passed for result in results) else 1


@command(
    "tune",
    "coachlite tune preset.yaml --trials 40 --run-dir studies/first --jobs 2\n"
    "coachlite tune --run-dir studies/first --resume --trials 60",
)
@click.argument("preset", required=False)
@click.option("--trials", type=Count(1_000_000), metavar="N", help="The study's total number of trials.")
@click.option("--run-dir", required=True, metavar="DIR", help="The study's folder.")
@click.option("--resume", is_flag=True, help="Continue the study in DIR. If there is none, start one.")
@click.option(
    "--confirm",
    "confirmations",
    type=Count(1000),
    metavar="N",
    help="Train the best values again on this many fresh seeds.  [default: 3]",
)
@seed_option("The seed of the search and of its trials.")
@click.option("--maximize", metavar="KPI", help="Maximise this key of env.kpis, instead of the return.")
@click.option("--minimize", metavar="KPI", help="Minimise this key of env.kpis.")
@set_option
@jobs_option
@ray_option
@json_option
def tune(
    out: Output,
    run_dir: str,
    maximize: str | None,
    minimize: str | None,
    jobs: int | None,
    address: str | None,
    **options: Any,
) -> int:
    """Search for a preset's best values, and write DIR/best.yaml.

    The preset's `search` section says what to try. Without one, a default space for its agent is used.
    """
    if maximize and minimize:
        raise click.UsageError("Give --maximize or --minimize, not both.")
    from coachlite.experiments.study import Objective, Study
    from coachlite.experiments.tune import run_study

    objective = Objective(maximize) if maximize else Objective(minimize, "minimize") if minimize else None
    study = Study(Path(run_dir), objective=objective, **options)
    with _job_slots(jobs, address, resumed_by="tune") as slots:
        result = run_study(study, slots)
    out.result(result)
    return 1 if result.confirmed_score is None else 0
