"""The commands that read run folders: `compare`, `plot`, `dashboard` and `diagnose`."""

import contextlib
import logging
import shlex
from pathlib import Path

import click

from coachlite.cli.common import Finite, Output, command, json_option
from coachlite.errors import PresetError

log = logging.getLogger(__name__)

_runs_argument = click.argument("runs", metavar="RUN...", nargs=-1, required=True)
_FILE = click.Path(dir_okay=False, path_type=Path)


def _kind_of(path: Path, *kinds: str) -> str:
    """Returns the file's extension. It must be in `kinds`, so that a typo cannot overwrite a log."""
    if (kind := path.suffix[1:].lower()) not in kinds:
        raise PresetError(f"{path}: the name must end in {' or '.join(f'.{kind}' for kind in kinds)}.")
    return kind


def _write(path: Path, content: bytes, out: Output) -> None:
    from coachlite.runs.files import write_bytes, writing_to

    with writing_to(path):
        write_bytes(path, content)
    out.print(click.format_filename(path))


@command("compare", "coachlite compare runs/ppo runs/dqn --score 475")
@_runs_argument
@click.option(
    "--score",
    type=Finite(),
    metavar="RETURN",
    help="Report the steps and time taken to reach this return. By default, the presets' expect.min_return.",
)
@json_option
def compare(out: Output, runs: tuple[str, ...], score: float | None) -> None:
    """Compare runs, or groups of seeds: returns, speed and settings.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    """
    from coachlite.experiments.results.compare import compare as comparison_of
    from coachlite.experiments.results.compare import print_comparison
    from coachlite.experiments.results.groups import find_groups

    comparison = comparison_of(find_groups(runs), score)
    if out.as_json:
        out.result(comparison)
    else:
        print_comparison(comparison, out.stream)


@command(
    "plot",
    "coachlite plot runs/ppo runs/dqn -o returns.png\n"
    "coachlite plot cartpole_ppo --signal test/episode_return --signal entropy --by time -o ppo.svg\n"
    "coachlite plot steps.csv --episode 3 -o episode.png",
)
@_runs_argument
@click.option("--out", "-o", "path", type=_FILE, required=True, help="The image: a .png or .svg file.")
@click.option(
    "--signal",
    "signals",
    multiple=True,
    metavar="NAME",
    help="What to draw. Repeat it for several panels.  [default: episode_return]",
)
@click.option(
    "--by", type=click.Choice(["step", "time"]), default="step", show_default=True, help="The x axis."
)
@click.option(
    "--smooth",
    type=Finite(0, 1),
    default=0.05,
    show_default=True,
    metavar="SHARE",
    help="The moving average's window, as a share of the run. 0 turns smoothing off.",
)
@click.option(
    "--episode",
    metavar="NAME",
    help="The episode of a trace: a scenario's name or a number from 0.  [default: the first]",
)
def plot(
    out: Output,
    runs: tuple[str, ...],
    path: Path,
    signals: tuple[str, ...],
    by: str,
    smooth: float,
    episode: str | None,
) -> None:
    """Draw learning curves, with a band for each group of seeds, or an episode of a trace.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    It may also be a .csv file from `evaluate --trace`, whose columns are then the signals.
    """
    kind = _kind_of(path, "png", "svg")
    if any(run.lower().endswith(".csv") and not Path(run).is_dir() for run in runs):
        if len(runs) > 1 or by == "time":
            raise click.UsageError("A trace is drawn alone, and by step.")
        from coachlite.experiments.results.plot import as_image, draw_trace

        return _write(path, as_image(lambda: draw_trace(Path(runs[0]), episode, signals), kind), out)
    if episode is not None:
        raise click.UsageError("--episode is for a trace, which `evaluate --trace` writes.")
    from coachlite.experiments.results.groups import find_groups
    from coachlite.experiments.results.plot import as_image, draw

    _write(path, as_image(lambda: draw(find_groups(runs), signals, by, smooth), kind), out)


@command("dashboard", "coachlite dashboard experiments\ncoachlite dashboard runs --out page.html")
@click.argument(
    "folder", metavar="[DIR]", default="experiments", type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--out", "-o", "path", type=_FILE, help="Write one .html page that needs no network, and exit.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5006, show_default=True, help="With 0, any free port."
)
def dashboard(out: Output, folder: Path, path: Path | None, host: str, port: int) -> None:
    """Explore the runs under DIR in a browser, and follow them as they train.

    DIR is ./experiments by default, and need not exist yet. Ctrl-C stops the server.
    """
    import asyncio

    from coachlite.experiments.dashboard import Runs, page, serve

    def announce(address: str, is_private: bool) -> None:
        if not is_private:
            log.warning("The dashboard has no password. Whoever can reach this address can see the runs.")
        if not folder.exists():
            log.warning("There is no folder %s yet. Its runs will show as they begin.", folder)
        out.print(address)

    runs = Runs(folder)
    if path:
        _kind_of(path, "html", "htm")
        if not runs.now():
            raise PresetError(f"There is no run under {folder}.")
        _write(path, page(runs, is_live=False).encode(), out)
    else:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve(runs, host, port, announce))


@command("diagnose", "coachlite diagnose runs/first")
@click.argument("run")
@json_option
def diagnose(out: Output, run: str) -> None:
    """Say why a run is not learning, and what to try. It does not run the environment.

    RUN is a run folder, a folder of seeds, a folder of such folders, or a preset for its newest run.
    """
    from coachlite.experiments.diagnosis.findings import Report
    from coachlite.experiments.results.groups import find_groups

    reports = {group.name: Report.of(group) for group in find_groups([run])}
    texts = [f"== {name}\n" * (len(reports) > 1) + str(report) for name, report in reports.items()]
    all_runs = Report({name: each for report in reports.values() for name, each in report.diagnoses.items()})
    out.result(all_runs.to_json(), "\n".join(texts))


def log_main_finding(folder: Path) -> None:
    """Logs the most serious finding of `diagnose` for a run or a folder of seeds.

    The finding is logged and not printed, because scripts read the last line of the standard output.
    """
    if not log.isEnabledFor(logging.INFO):
        return
    from coachlite.experiments.diagnosis.findings import Report
    from coachlite.experiments.results.groups import groups_under

    try:
        report = next(map(Report.of, groups_under(folder)), Report({}))
    except Exception as error:  # the run is saved, so a failed diagnosis must not fail `train`
        log.warning("The run was not diagnosed. %s", error if isinstance(error, PresetError) else repr(error))
        return
    if found := report.grouped():
        log.info(
            "%s See: coachlite diagnose %s", report.headline(found[0], "Finding"), shlex.quote(str(folder))
        )
