"""The `evaluate` command."""

import dataclasses
import itertools
import logging
import signal
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from coachlite.cli.common import (
    Count,
    command,
    device_option,
    json_option,
    overrides_from,
    print_json,
    set_option,
)
from coachlite.cli.play import play_preset
from coachlite.config.limits import MAX_EPISODES
from coachlite.runs.results import IN_SAMPLE, Evaluation
from coachlite.system.signals import interrupt_once
from coachlite.system.streams import has_lost_reader

log = logging.getLogger(__name__)

_OF_GAMES = "teams", "opponent", "wins", "draws", "losses"

checkpoint_option = click.option(
    "--checkpoint", default="last", show_default=True, metavar="last|best|PATH", help="Which weights."
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="N",
    help="Decides the episodes. By default, the run's seed.",
)
stochastic_option = click.option(
    "--stochastic", is_flag=True, help="Sample actions instead of taking the best."
)


@command(
    "evaluate",
    "coachlite evaluate --forever\ncoachlite evaluate runs/first --checkpoint best --episodes 100 --json\n"
    "coachlite evaluate runs/first --baseline random --baseline rules:thermostat --trace steps.csv",
)
@click.argument("run", required=False)
@click.option(
    "--episodes", type=Count(MAX_EPISODES), metavar="N", help="How many episodes to play.  [default: 10]"
)
@click.option("--forever", is_flag=True, help="Play until Ctrl-C, taking up each newer checkpoint.")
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
    help="Write every step to a new .csv file, which `plot` draws and dataset.path reads.",
)
@checkpoint_option
@seed_option
@stochastic_option
@click.option("--render", is_flag=True, help="Show the episodes in a window. Closing it ends them.")
@click.option(
    "--video",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Record the episodes as .mp4, or the start of them as a small .gif.",
)
@set_option
@device_option
@json_option
def evaluate(
    out: TextIO,
    run: str | None,
    episodes: int | None,
    forever: bool,
    baselines: tuple[str, ...],
    opponent: str | None,
    scenarios: Path | None,
    trace: Path | None,
    checkpoint: str,
    seed: int | None,
    stochastic: bool,
    render: bool,
    video: Path | None,
    assignments: tuple[str, ...],
    device: str | None,
    as_json: bool,
) -> None:
    """Play a trained agent, and hold it against baselines.

    RUN is a run folder, or a preset for its newest run. By default, the newest run under ./experiments.
    """
    if forever and episodes:
        raise click.UsageError("Give --episodes or --forever, not both.")
    if scenarios and episodes:
        raise click.UsageError("Give --episodes or --scenarios, not both: each scenario is an episode.")
    is_judged = baselines or scenarios or trace
    if is_judged and forever:
        raise click.UsageError("--forever cannot have --baseline, --scenarios or --trace.")
    if video and video.suffix.lower() not in (".mp4", ".gif"):
        raise click.BadParameter(f"{video} must end in .mp4 or .gif.", param_hint="--video")
    interrupt_once()
    if video or trace:
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))  # so that no file is left half written
    numbers = itertools.count(1)

    def show(episode: Any) -> None:
        line = (
            f"episode {next(numbers)}: return {episode.episode_return:.2f}, "
            f"length {episode.episode_length}, step {episode.step}{', cut off' * episode.cut}"
        )
        print(line, file=(stream := sys.stderr if as_json else out))
        if has_lost_reader(stream):
            raise KeyboardInterrupt  # which is how `--forever` ends

    try:
        from coachlite.environments.rendering.window import connect_to_display
        from coachlite.experiments import run as experiment
        from coachlite.loading.load import find_run
        from coachlite.loading.playing import asks_for_keyboard, load_for_evaluating
        from coachlite.training.evaluator import EPISODES

        overrides = overrides_from(assignments, seed, device)
        source = run or ((newest := find_run(None)) and newest.path)
        if source and asks_for_keyboard(source, overrides):
            if video:
                raise click.UsageError("--video records an agent, but env.human_control is on.")
            if is_judged:
                raise click.UsageError(
                    "--baseline, --scenarios and --trace need an agent, but env.human_control is on."
                )
            return play_preset(out, source, overrides, episodes=episodes, as_json=as_json)
        if render:
            connect_to_display()
            overrides["visualization.render"] = True
        run_dir = experiment.run_to_evaluate(run, checkpoint, wait=forever)
        parameters = load_for_evaluating(run_dir, overrides, checkpoint)
        # An agent's own `evaluate` need not know of these.
        judging: dict[str, Any] = {} if opponent is None else {"opponent": opponent}
        if is_judged:
            judging |= {"baselines": baselines, "scenarios": scenarios, "trace": trace}
        evaluation = experiment.run(
            parameters.replace(video=video),
            num_episodes=sys.maxsize if forever else None if scenarios else episodes or EPISODES,
            keep_networks_synced=forever,
            deterministic=not stochastic,
            on_episode=show if forever else None,
            **judging,
        )
    except KeyboardInterrupt:
        if not forever:
            raise
        evaluation = Evaluation(0, None, None, None, [], 0)
    if as_json:
        fields = dataclasses.asdict(evaluation)
        left_out = () if evaluation.teams or evaluation.opponent else _OF_GAMES
        print_json(out, {name: value for name, value in fields.items() if name not in left_out})
    else:
        print(evaluation, file=out)
    if evaluation.in_sample:
        log.warning(IN_SAMPLE)
