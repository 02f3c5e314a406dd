"""The commands that play episodes: `evaluate`, `collect` and `play`."""

import contextlib
import itertools
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from coachlite.cli.common import (
    Count,
    Finite,
    Output,
    checkpoint_option,
    command,
    device_option,
    json_option,
    seed_option,
    set_option,
    stochastic_option,
)
from coachlite.config.limits import MAX_EPISODES
from coachlite.runs.results import IN_SAMPLE, Episode, Evaluation
from coachlite.system.process import has_lost_reader
from coachlite.system.signals import interrupt_once

log = logging.getLogger(__name__)

_episode_seed_option = seed_option("The seed of the episodes. By default, the run's seed.")


@command(
    "evaluate",
    "coachlite evaluate --forever\ncoachlite evaluate runs/first --checkpoint best --episodes 100 --json\n"
    "coachlite evaluate runs/first --baseline random --baseline rules:thermostat --trace steps.csv",
)
@click.argument("run", required=False)
@click.option(
    "--episodes", type=Count(MAX_EPISODES), metavar="N", help="How many episodes to play.  [default: 10]"
)
@click.option(
    "--forever", is_flag=True, help="Play until Ctrl-C, and load each new checkpoint as it appears."
)
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    metavar="B",
    help="Let B play the same episodes: random, constant, another RUN, or module:Name. Repeatable.",
)
@click.option(
    "--opponent",
    metavar="B",
    help="With several agents, play each seat in turn against B: random, another RUN, or module:Name.",
)
@click.option(
    "--scenarios",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The episodes to play: a CSV file or YAML list of name, seed, options.<key> and kwargs.<key>.",
)
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write every step to a new .csv file, which `plot` can draw and dataset.path can read.",
)
@checkpoint_option
@_episode_seed_option
@stochastic_option
@click.option("--render", is_flag=True, help="Show the episodes in a window. Close it to stop.")
@click.option(
    "--video",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Record the episodes as .mp4, or their first seconds as a small .gif.",
)
@set_option
@device_option
@json_option
def evaluate(
    out: Output,
    run: str | None,
    episodes: int | None,
    forever: bool,
    checkpoint: str,
    stochastic: bool,
    render: bool,
    video: Path | None,
    overrides: dict[str, Any],
    **options: Any,  # baselines, opponent, scenarios and trace
) -> None:
    """Play a trained agent, and compare it with baselines.

    RUN is a run folder, or a preset for its newest run. By default, the newest run under ./experiments.
    """
    # Pass on only the options that were given, since a user's agent may override `evaluate` without them.
    given = {name: value for name, value in options.items() if value not in (None, ())}
    is_judged = bool(given.keys() - {"opponent"})
    if forever and episodes:
        raise click.UsageError("Give --episodes or --forever, not both.")
    if "scenarios" in given and episodes:
        raise click.UsageError("Give --episodes or --scenarios, not both: each scenario is an episode.")
    if is_judged and forever:
        raise click.UsageError("--forever cannot have --baseline, --scenarios or --trace.")
    if video and video.suffix.lower() not in (".mp4", ".gif"):
        raise click.BadParameter(f"{video} must end in .mp4 or .gif.", param_hint="--video")
    interrupt_once()
    if video or "trace" in given:  # SIGTERM then acts like Ctrl-C, so that no half-written file is left
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
    try:
        from coachlite.environments.rendering.window import connect_to_display
        from coachlite.evaluation.evaluator import EPISODES
        from coachlite.experiments import run as experiment
        from coachlite.loading.load import asks_for_keyboard, load_for_evaluating
        from coachlite.loading.reading import find_run, run_to_evaluate

        source = run or ((newest := find_run(None)) and newest.path)
        if source and asks_for_keyboard(source, overrides):
            if video:
                raise click.UsageError("--video records an agent, but env.human_control is on.")
            if is_judged:
                raise click.UsageError(
                    "--baseline, --scenarios and --trace need an agent, but env.human_control is on."
                )
            return play_preset(out, source, overrides, episodes=episodes)
        if render:
            connect_to_display()
            overrides["visualization.render"] = True
        run_dir = run_to_evaluate(run, checkpoint, wait=forever)
        evaluation = experiment.run(
            load_for_evaluating(run_dir, overrides, checkpoint).replace(video=video),
            num_episodes=sys.maxsize if forever else None if "scenarios" in given else episodes or EPISODES,
            keep_networks_synced=forever,
            deterministic=not stochastic,
            on_episode=_episode_printer(out, follows_run=True) if forever else None,
            **given,
        )
    except KeyboardInterrupt:
        if not forever:
            raise
        evaluation = Evaluation(0, None, None, None, [], 0)
    out.result(evaluation.to_json(), str(evaluation))
    if evaluation.in_sample:
        log.warning(IN_SAMPLE)


def _episode_printer(out: Output, *, follows_run: bool) -> Callable[[Episode], None]:
    """Returns a callback that prints a line for each episode.

    `follows_run` is set for `evaluate --forever`. Each line then includes the checkpoint's step, and the
    command ends if its output pipe is closed.
    """
    numbers = itertools.count(1)

    def show(episode: Episode) -> None:
        line = (
            f"episode {next(numbers)}: return {episode.episode_return:.2f}, length {episode.episode_length}"
        )
        print(line + f", step {episode.step}" * follows_run + ", cut off" * episode.cut, file=out.commentary)
        if follows_run and has_lost_reader(out.commentary):
            raise KeyboardInterrupt

    return show


@command(
    "collect",
    "coachlite collect runs/first --episodes 50 -o expert\n"
    "coachlite collect runs/first --episodes 200 --epsilon 0.3 -o noisy",
)
@click.argument("run")
@click.option(
    "--episodes", type=Count(MAX_EPISODES), required=True, metavar="N", help="How many episodes to record."
)
@click.option("--output", "-o", type=Path, required=True, metavar="DATASET", help="The dataset's new folder.")
@checkpoint_option
@_episode_seed_option
@stochastic_option
@click.option("--epsilon", type=Finite(0, 1), default=0.0, metavar="P", help="The chance of a random action.")
@click.option(
    "--noise",
    type=Finite(0, 1000),
    default=0.0,
    metavar="STD",
    help="Gaussian noise on continuous actions, where -1 to 1 spans their bounds.",
)
@set_option
@device_option
def collect(
    out: Output,
    run: str,
    episodes: int,
    output: Path,
    checkpoint: str,
    overrides: dict[str, Any],
    **behaviour: Any,  # stochastic, epsilon and noise
) -> None:
    """Record a trained agent's episodes as a Minari dataset.

    RUN is a run folder, or a preset for its newest run.
    """
    from coachlite.experiments import collect as experiment
    from coachlite.experiments.collect import DatasetWriter
    from coachlite.loading.load import load_preset
    from coachlite.loading.reading import run_to_evaluate

    interrupt_once()
    overrides = {"visualization.render": False} | overrides
    run_dir = run_to_evaluate(run, checkpoint, wait=False)
    with DatasetWriter(output) as dataset:
        try:
            parameters = load_preset(
                None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint
            )
            out.print(experiment.collect(parameters, dataset, episodes, **behaviour))
        finally:
            if dataset.episodes:
                out.print(dataset)


@command("play", "coachlite play cartpole_ppo --fps 10\ncoachlite play preset.yaml --episodes 5 -o mine")
@click.argument("preset")
@click.option("--episodes", type=Count(), metavar="N", help="Stop after this many episodes.")
@click.option(
    "--fps",
    type=Finite(0, 100_000),
    metavar="N",
    help="Steps a second. With 0, each step waits for a key. By default, the simulator's own pace.",
)
@click.option("--output", "-o", type=Path, metavar="DATASET", help="Record a Minari dataset in a new folder.")
@seed_option("The seed of the episodes.")
@set_option
@json_option
def play(out: Output, preset: str, **options: Any) -> None:
    """Play an environment with the keyboard, until Escape.

    PRESET is a YAML file, a bundled preset's name or a run folder. It needs no agent.
    """
    play_preset(out, preset, **options)


def play_preset(
    out: Output,
    source: str | Path,
    overrides: dict[str, Any],
    episodes: int | None = None,
    fps: float | None = None,
    output: Path | None = None,
) -> None:
    """Runs the `play` command. `train` and `evaluate` also call this if `env.human_control` is on."""
    from coachlite.experiments import play as experiment
    from coachlite.experiments.collect import DatasetWriter
    from coachlite.loading.load import load_for_playing

    interrupt_once()
    parameters = load_for_playing(source, overrides)
    with DatasetWriter(output) if output else contextlib.nullcontext() as dataset:
        result = experiment.play(
            parameters,
            episodes or sys.maxsize,
            fps=fps,
            dataset=dataset,
            on_start=lambda legend: print(legend, file=out.commentary),
            on_episode=_episode_printer(out, follows_run=False),
        )
    out.result(result, str(result).partition(", at step")[0])
    if dataset:
        print(dataset, file=out.commentary)
