"""The commands that run agents: `train`, `evaluate` and `benchmark`."""

import dataclasses
import itertools
import sys
from typing import Any, TextIO

import click

from coachlite.cli.common import command, json_option, overrides_from, print_json, set_option
from coachlite.system.signals import interrupt_once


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
@json_option
def train(
    out: TextIO,
    preset: str | None,
    assignments: tuple[str, ...],
    seed: int | None,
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

    summary = run(load_preset(preset, overrides=overrides_from(assignments, seed), **invocation))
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


@command(
    "evaluate",
    "coachlite evaluate --forever\ncoachlite evaluate runs/first --checkpoint best --episodes 100 --json",
)
@click.argument("run", required=False)
@click.option(
    "--episodes", type=click.IntRange(min=1), metavar="N", help="How many episodes to play.  [default: 10]"
)
@click.option("--forever", is_flag=True, help="Play until Ctrl-C, taking up each newer checkpoint.")
@click.option(
    "--checkpoint", default="last", show_default=True, metavar="last|best|PATH", help="Which weights."
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="N",
    help="Decides the episodes. By default, the run's seed.",
)
@click.option("--stochastic", is_flag=True, help="Sample actions instead of taking the best.")
@set_option
@json_option
def evaluate(
    out: TextIO,
    run: str | None,
    episodes: int | None,
    forever: bool,
    checkpoint: str,
    seed: int | None,
    stochastic: bool,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Play a trained agent.

    RUN is a run folder, or a preset for its newest run. By default, the newest run under ./experiments.
    """
    if forever and episodes:
        raise click.UsageError("Give --episodes or --forever, not both.")
    interrupt_once()
    numbers = itertools.count(1)

    def show(episode: Any) -> None:
        line = (
            f"episode {next(numbers)}: return {episode.episode_return:.2f}, "
            f"length {episode.episode_length}, step {episode.step}"
        )
        print(line, file=sys.stderr if as_json else out)

    try:
        from coachlite.experiments import run as experiment
        from coachlite.tuning.load import load_preset

        overrides = overrides_from(assignments, seed)
        run_dir = experiment.run_to_evaluate(run, checkpoint, wait=forever)
        evaluation = experiment.run(
            load_preset(None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint),
            num_episodes=sys.maxsize if forever else min(episodes or 10, sys.maxsize),
            keep_networks_synced=forever,
            deterministic=not stochastic,
            on_episode=show if forever else None,
        )
    except KeyboardInterrupt:
        if not forever:
            raise
        from coachlite.runs.results import Evaluation

        evaluation = Evaluation(0, None, None, None, [], 0)
    if as_json:
        print_json(out, dataclasses.asdict(evaluation))
    else:
        print(evaluation, file=out)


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
