"""The `benchmark` command."""

import dataclasses
from typing import Any, TextIO

import click

from coachlite.cli.common import command, json_option, overrides_from, print_json, set_option


def _seed_list(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise click.BadParameter("expected different whole numbers, such as 0,1,2")
    return list(map(int, words))


@command("benchmark", "coachlite benchmark cartpole_ppo cartpole_dqn --seeds 0,1,2 --jobs 2")
@click.argument("presets", metavar="PRESET...", nargs=-1, required=True)
@click.option("--seeds", default="0,1,2", show_default=True, callback=_seed_list, help="The seeds to train.")
@click.option(
    "--jobs", default=1, show_default=True, type=click.IntRange(min=1), help="Seeds that train at once."
)
@set_option
@json_option
def benchmark(
    out: TextIO,
    presets: tuple[str, ...],
    seeds: list[int],
    jobs: int,
    assignments: tuple[str, ...],
    as_json: bool,
) -> int:
    """Hold presets against their `expect`, over several seeds.

    Exits 1 if the median of a preset's final evaluations falls short, or if a seed fails.
    """
    from coachlite.experiments.benchmark import benchmark as results_of

    def number(value: float | None, otherwise: str) -> str:
        return otherwise if value is None else f"{value:.{1 if abs(value) >= 10 else 2}f}"

    results: list[Any] = []
    for result in results_of(presets, overrides_from(assignments), seeds, jobs):
        if not as_json:
            if not results:
                print(
                    "| Preset | Median return | Each seed | Expected | Steps | Seconds | Result |", file=out
                )
                print("|---|---|---|---|---|---|---|", file=out)
            cells = [
                result.preset,
                number(result.median_return, "none"),
                ", ".join(number(score, "failed") for score in result.returns),
                number(result.min_return, "none"),
                f"{result.steps:,}",
                f"{result.seconds:.0f}",
                "short" if not result.passed else "met" if result.min_return is not None else "no expect",
            ]
            print(f"| {' | '.join(cells)} |", file=out)
        results.append(result)
    if as_json:
        print_json(out, [dataclasses.asdict(result) for result in results])
    return 0 if all(result.passed for result in results) else 1
