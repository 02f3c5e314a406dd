"""The `benchmark` command."""

import dataclasses
import re
from typing import Any, TextIO

import click

from coachlite.cli.common import command, json_option, overrides_from, print_json, set_option
from coachlite.cli.jobs import job_slots, jobs_option, number, ray_option, seed_list

_HEADING = """\
| Preset | Median return | Each seed | Expected | Steps | Seconds | Result |
|---|---|---|---|---|---|---|"""
_MARKUP = re.compile(r"[\\|<>\[\]*`$~&]|\b_|_\b")  # in Markdown; an underscore inside a word is none


@command("benchmark", "coachlite benchmark cartpole_ppo cartpole_dqn --seeds 0,1,2 --jobs 2")
@click.argument("presets", metavar="PRESET...", nargs=-1, required=True)
@click.option("--seeds", default="0,1,2", show_default=True, callback=seed_list, help="The seeds to train.")
@jobs_option
@ray_option
@set_option
@json_option
def benchmark(
    out: TextIO,
    presets: tuple[str, ...],
    seeds: list[int],
    jobs: int | None,
    address: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> int:
    """Hold presets against their `expect`, over several seeds.

    Exits 1 if the median of a preset's final evaluations falls short, or if a seed fails.
    """
    from coachlite.experiments.benchmark import benchmark as results_of

    results: list[Any] = []
    with job_slots(jobs, address, resumed_by="train") as slots:
        for result in results_of(presets, overrides_from(assignments), seeds, slots):
            if not as_json:
                print(_row(result) if results else f"{_HEADING}\n{_row(result)}", file=out)
            results.append(result)
    if as_json:
        print_json(out, [dataclasses.asdict(result) for result in results])
    return 0 if all(result.passed for result in results) else 1


def _row(result: Any) -> str:
    cells = [
        _MARKUP.sub(r"\\\g<0>", result.preset),
        number(result.median_return, "none"),
        ", ".join(number(score, "failed") for score in result.returns),
        number(result.min_return, "none"),
        f"{result.steps:,}",
        f"{result.seconds:.0f}",
        "short" if not result.passed else "met" if result.min_return is not None else "no expect",
    ]
    return f"| {' | '.join(cells)} |"
