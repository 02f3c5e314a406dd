"""The commands that train several runs: `train --seeds`, `benchmark` and `tune`."""

import contextlib
import dataclasses
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from coachlite.cli.common import Count, command, json_option, overrides_from, print_json, set_option

if TYPE_CHECKING:
    from coachlite.experiments.jobs import Slots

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


_HEADING = """\
| Preset | Median return | Each seed | Expected | Steps | Seconds | Result |
|---|---|---|---|---|---|---|"""
_SUITE_HEADING = """\
| Task | Half | Median score | Each seed | Steps | Seconds |
|---|---|---|---|---|---|"""
_MARKUP = re.compile(r"[\\|<>\[\]*`$~&]|\b_|_\b")  # in Markdown; an underscore inside a word is none


@command("benchmark", "coachlite benchmark cartpole_ppo cartpole_dqn --seeds 0,1,2 --jobs 2")
@click.argument("presets", metavar="PRESET...", nargs=-1)
@click.option(
    "--suite",
    "agent",
    metavar="AGENT",
    help="Score this agent on the task suite. Name tasks in place of presets, or none for all.",
)
@click.option("--seeds", default="0,1,2", show_default=True, callback=seed_list, help="The seeds to train.")
@jobs_option
@ray_option
@set_option
@json_option
def benchmark(
    out: TextIO,
    presets: tuple[str, ...],
    agent: str | None,
    seeds: list[int],
    jobs: int | None,
    address: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> int:
    """Hold presets against their `expect`, or score an agent on the task suite.

    Exits 1 if the median of a preset's final evaluations falls short, or if a seed fails or is cut.
    """
    if not (presets or agent):
        raise click.UsageError("Missing argument 'PRESET...', or --suite AGENT.")
    overrides = overrides_from(assignments)
    with job_slots(jobs, address, resumed_by="train") as slots:
        if agent:
            from coachlite.experiments.benchmark import run_suite

            tasks = run_suite(agent, presets, overrides, seeds, slots)
            results = _report(out, tasks, _SUITE_HEADING, _task_row, as_json)
            if not as_json:
                print(f"\n{_medians(results)}", file=out)
            return 1 if any(None in result.scores for result in results) else 0
        from coachlite.experiments.benchmark import benchmark as results_of

        results = _report(out, results_of(presets, overrides, seeds, slots), _HEADING, _row, as_json)
        return 0 if all(result.passed for result in results) else 1


def _report(out: TextIO, coming: Iterable[Any], heading: str, row: Any, as_json: bool) -> list[Any]:
    results: list[Any] = []
    for result in coming:
        if not as_json:
            print(row(result) if results else f"{heading}\n{row(result)}", file=out)
        results.append(result)
    if as_json:
        print_json(out, [dataclasses.asdict(result) for result in results])
    return results


def _task_row(result: Any) -> str:
    cells = [
        result.task,
        "held out" if result.held_out else "tuning",
        number(result.median_score, "none"),
        ", ".join(number(score, "failed") for score in result.scores),
        f"{result.steps:,}",
        f"{result.seconds:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def _medians(results: list[Any]) -> str:
    groups = {"all tasks": (False, True), "tuning": (False,), "held out": (True,)}
    scored = [result for result in results if result.median_score is not None]
    medians = [
        f"{name} {statistics.median(scores):.2f}"
        for name, halves in groups.items()
        if (scores := [result.median_score for result in scored if result.held_out in halves])
    ]
    return f"Median score: {', '.join(medians) or 'none'}"


def _row(result: Any) -> str:
    cells = [
        _MARKUP.sub(r"\\\g<0>", result.preset),
        number(result.median_return, "none"),
        ", ".join(
            number(score, "cut" if seed in result.cut_seeds else "failed")
            for seed, score in zip(result.seeds, result.returns, strict=True)
        ),
        number(result.min_return, "none"),
        f"{result.steps:,}",
        f"{result.seconds:.0f}",
        "short" if not result.passed else "met" if result.min_return is not None else "no expect",
    ]
    return f"| {' | '.join(cells)} |"


@command(
    "tune",
    "coachlite tune preset.yaml --trials 40 --run-dir studies/first --jobs 2\n"
    "coachlite tune --run-dir studies/first --resume --trials 60",
)
@click.argument("preset", required=False)
@click.option("--trials", type=Count(1_000_000), metavar="N", help="How many the study is to have.")
@click.option("--run-dir", required=True, metavar="DIR", help="The study's folder.")
@click.option(
    "--resume", is_flag=True, help="Continue the study in DIR if there is one, and start it otherwise."
)
@click.option(
    "--confirm",
    type=Count(1000),
    metavar="N",
    help="Fresh seeds on which the best values are trained.  [default: 3]",
)
@click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="The seed of the search and its trials."
)
@click.option(
    "--maximize", metavar="KPI", help="Seek the highest of this key of env.kpis, not of the return."
)
@click.option("--minimize", metavar="KPI", help="Seek the lowest of it.")
@set_option
@jobs_option
@ray_option
@json_option
def tune(
    out: TextIO,
    preset: str | None,
    trials: int | None,
    run_dir: str,
    resume: bool,
    confirm: int | None,
    seed: int | None,
    maximize: str | None,
    minimize: str | None,
    assignments: tuple[str, ...],
    jobs: int | None,
    address: str | None,
    as_json: bool,
) -> int:
    """Search for a preset's best values, and write DIR/best.yaml.

    The preset's `search` section says what to try. Without one, a default space for its agent is used.
    """
    if maximize and minimize:
        raise click.UsageError("Give --maximize or --minimize, not both.")
    from coachlite.experiments.study import Objective, Study, import_optuna
    from coachlite.experiments.tune import tune as result_of
    from coachlite.runs.folder import RunFolder

    import_optuna()
    wishes = {"trials": trials, "confirmations": confirm}
    objective = Objective(maximize) if maximize else Objective(minimize, "minimize") if minimize else None
    folder, overrides = RunFolder(Path(run_dir)), overrides_from(assignments, seed)
    study = Study(folder, preset, overrides, wishes, resume=resume, objective=objective)
    with job_slots(jobs, address, resumed_by="tune") as slots:
        result = result_of(study, slots)
    if as_json:
        print_json(out, dataclasses.asdict(result))
    else:
        print("\n".join(_study_report(result)), file=out)
    return 1 if result.confirmed_score is None else 0


def _study_report(result: Any) -> list[str]:
    from coachlite.experiments.tune import describe
    from coachlite.runs.markdown import figure

    name, best = result.objective, "highest" if result.direction == "maximize" else "lowest"
    is_kpi = name != "return"

    def shown(score: float | None, otherwise: str) -> str:
        return figure(score) if is_kpi and score is not None else number(score, otherwise)

    counts = Counter(trial.status for trial in result.trials)
    each_seed = ", ".join(
        f"seed {seed}: {shown(score, 'cut' if seed in result.cut_seeds else 'failed')}"
        for seed, score in zip(result.confirmation_seeds, result.confirmation_scores, strict=True)
    )
    beside = [f"Confirmed return: {number(result.confirmed_return, 'none')}"] if is_kpi else []
    return [
        f"Trials: {', '.join(f'{counts[status]} {status}' for status in ('finished', 'pruned', 'failed'))}",
        f"Best: trial-{result.best_trial}, with {describe(result.best_values)}",
        f"{name if is_kpi else 'Return'} in the search: {shown(result.search_score, 'none')} "
        f"(the {best}, so it flatters)",
        f"Confirmed {name}: {shown(result.confirmed_score, 'none')} (the mean on fresh seeds; {each_seed})",
        *beside,
        f"Preset: {result.best_preset}",
    ]
