"""The `benchmark` command."""

import dataclasses
import re
import statistics
from collections.abc import Iterable
from typing import Any, TextIO

import click

from coachlite.cli.common import command, json_option, overrides_from, print_json, set_option
from coachlite.cli.jobs import job_slots, jobs_option, number, ray_option, seed_list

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
            from coachlite.experiments.suite import run_suite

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
