"""The `tune` command."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any, TextIO

import click

from coachlite.cli.common import Count, command, json_option, overrides_from, print_json, set_option
from coachlite.cli.jobs import job_slots, jobs_option, number, ray_option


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
    from coachlite.experiments.scores import Objective
    from coachlite.experiments.study import Study, import_optuna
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
        print("\n".join(_report(result)), file=out)
    return 1 if result.confirmed_score is None else 0


def _report(result: Any) -> list[str]:
    from coachlite.experiments.trials import describe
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
