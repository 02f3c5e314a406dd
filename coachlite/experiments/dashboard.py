"""The dashboard: the runs' data, the page that shows it, and a server that keeps the page up to date.

The page's scripts smooth, group and compare the runs, so that a saved page works without a server.
"""

import asyncio
import base64
import contextlib
import dataclasses
import hashlib
import ipaddress
import json
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.withholding import changes, shareable_sentence
from coachlite.errors import PresetError, import_extra
from coachlite.experiments.diagnosis.findings import diagnose
from coachlite.experiments.results.curves import MAX_POINTS, Series, read_episodes, read_signals, thinned
from coachlite.experiments.results.groups import (
    Run,
    by_dotted_key,
    compared_settings,
    extended_preset,
    finite,
    groups_under,
    last_kpis,
    listing,
    printable,
    scope_of,
)
from coachlite.runs.folder import RunFolder
from coachlite.training.shareable import shareable_preset

_PAGE = Path(__file__).parent / "dashboard_page"
# A diagnosis reads a checkpoint, so a run that is still training is diagnosed at most this often.
_DIAGNOSIS_SECONDS = 30


def read_details(run: Run) -> dict[str, Any]:
    """Reads a run's curves and settings. An unreadable file is skipped, and listed under `problems`."""
    problems = []

    def read(part: Callable[[Run], dict[str, Any]]) -> dict[str, Any]:
        try:
            return part(run)
        except PresetError as error:
            problems.append(str(error))
            return {}

    signals = read(read_episodes) | read(read_signals)
    settings = read(compared_settings)
    return {
        "signals": [{"name": name, **_curve(series)} for name, series in signals.items()],
        "settings": [[key, as_text(value), scope_of(key, settings)] for key, value in settings.items()],
        "problems": problems,
    }


def read_diagnosis(run: Run) -> dict[str, Any]:
    try:
        return dataclasses.asdict(diagnose(run.path))
    except Exception as error:  # the page should still show the run's curves if the diagnosis fails
        cause = str(error) if isinstance(error, PresetError) else repr(error)
        return {"findings": [], "unchecked": [f"anything: {cause}"]}


@np.errstate(over="ignore")
def _curve(series: Series) -> dict[str, Any]:
    """Converts a series to JSON data.

    `logged` holds up to `MAX_POINTS` exact points, for tooltips. A longer series also gets `means`, which are
    the averaged points that the page draws.
    """
    # `nan_to_num` is needed below because a mean of finite numbers can overflow, and JSON has no infinity.
    count = len(series.step)
    sample = np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)
    curve = {
        "logged": {name: np.nan_to_num(each[sample]).tolist() for name, each in series._asdict().items()}
    }
    if count > MAX_POINTS:
        means = thinned(series)
        curve["means"] = {
            name: [float(f"{mean:.7g}") for mean in np.nan_to_num(getattr(means, name))]
            for name in ("step", "time", "value")
        }
    return curve


def environment_of(settings: dict[str, Any]) -> str:
    return str(settings.get("env.level") or settings.get("dataset.path") or settings.get("env.type", ""))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


@dataclass
class _CachedRun:
    """The cached data of a run. It is replaced when the run's files change."""

    run: Run
    overview: dict[str, Any]
    created: float  # when the run's oldest file was written on this machine
    details: dict[str, Any] | None = None


class Runs:
    """The runs under a folder. A run is read again only when its status or one of its files has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, _CachedRun] = {}
        # For each run that is training: when it was last diagnosed, and the diagnosis.
        self._diagnoses: dict[Path, tuple[float, dict[str, Any]]] = {}

    def __getitem__(self, run_id: str) -> Run:
        return self._known[run_id].run

    def now(self) -> list[dict[str, Any]]:
        """Returns an up-to-date overview of each run."""
        known = [self._refresh(run, group.name) for group in groups_under(self.folder) for run in group.runs]
        kpis = last_kpis([each.run for each in known])
        # The page assigns colours from the oldest run to the newest, so that a run keeps its colour when
        # another run is added or the server restarts.
        by_age = sorted(known, key=lambda each: each.created)
        arrivals = {each.run.path: number for number, each in enumerate(by_age)}
        return [
            each.overview | {"arrival": arrivals[each.run.path], "kpis": list(kpis[each.run.path].items())}
            for each in known
        ]

    def details(self, run_id: str) -> dict[str, Any] | None:
        """Returns a run's curves, settings and diagnosis, or None if `now` has not listed the run."""
        if not (known := self._known.get(run_id)):
            return None
        known.details = known.details or read_details(known.run) | {"diagnosis": self._diagnosis(known.run)}
        return known.details

    def _diagnosis(self, run: Run) -> dict[str, Any]:
        if run.summary.status != "running":
            self._diagnoses.pop(run.path, None)
            return read_diagnosis(run)
        when, _ = self._diagnoses.get(run.path, (None, None))
        if when is None or time.monotonic() > when + _DIAGNOSIS_SECONDS:
            self._diagnoses[run.path] = time.monotonic(), read_diagnosis(run)
        return self._diagnoses[run.path][1]

    def _refresh(self, run: Run, group: str) -> _CachedRun:
        run_id, files = _digest(run.path), _files_in(run.path)
        sizes_and_times = {name: (file.st_size, file.st_mtime_ns) for name, file in files.items()}
        version = _digest((group, run.summary, sizes_and_times))
        if run_id not in self._known or self._known[run_id].overview["version"] != version:
            status, reason = _status(run, files)
            evaluation = run.summary.last_evaluation
            overview = {
                "id": run_id,
                "version": version,
                "name": run.name,
                "group": group,
                "environment": _environment(run),
                "status": status,
                "reason": reason,
                "steps": finite(run.summary.steps),
                "score": run.last_return,
                "isCut": bool(evaluation and evaluation.cut_episodes),
            }
            # A run's oldest file shows when the run began, because at least one file, working_dir.txt, is
            # written at the start and never again.
            created = min((file.st_ctime_ns for file in files.values()), default=math.inf)
            self._known[run_id] = _CachedRun(run, overview, created)
        return self._known[run_id]


def _status(run: Run, files: dict[str, os.stat_result]) -> tuple[str, str]:
    """Returns the status that the page shows for a run, and the reason for that status.

    The status `unfinished` is replaced by a more specific one: `killed`, `unknown` or `not started`.
    """
    status, reason = str(run.summary.status), str(run.summary.stop_reason or "")
    if status != "unfinished":
        return "stopped" if status == "interrupted" else status, "" if reason == "total_steps" else reason
    if RunFolder(run.path).read_summary():
        return "killed", "Its trainer is gone and left no reason. It may have run out of memory."
    if any(name.endswith((".csv", ".json")) for name in files):
        return "unknown", "summary.json is missing or unreadable."
    return "not started", ""


def _environment(run: Run) -> str:
    """Returns the name of the run's environment, or an empty string if the preset cannot be read."""
    with contextlib.suppress(PresetError):
        return environment_of(run.settings())
    return ""


def _files_in(folder: Path) -> dict[str, os.stat_result]:
    files = {}
    for name in sorted(listing(folder)[1]):
        with contextlib.suppress(OSError):  # a trainer may have just removed the file
            files[name] = (folder / name).stat()
    return files


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def snapshot(runs: Runs) -> dict[str, Any]:
    """Returns all the data for a saved page, with possible secrets removed."""
    labels = _Labels()
    shared = [_shareable(each, runs.details(each["id"]), runs[each["id"]], labels) for each in runs.now()]
    return {"time": time.time(), "runs": shared}


class _Labels:
    """Numbers the placeholders that replace secrets, so that runs with different secrets still differ."""

    def __init__(self) -> None:
        self._originals: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def of(self, key: str, original: str, shared: str) -> str:
        if shared == original:
            return shared
        if original not in (known := self._originals[key, shared]):
            known.append(original)
        number = known.index(original) + 1
        return shared.replace("<missing: ", "<") + f" ({number})" * (number > 1)


def _shareable(overview: dict[str, Any], details: Any, run: Run, labels: _Labels) -> dict[str, Any]:
    preset: dict[str, Any] = {}
    with contextlib.suppress(PresetError):  # `details["problems"]` already reports this error
        preset = extended_preset(run)
    disclose = by_dotted_key(preset).get("visualization.disclose") or []
    shared = shareable_preset(preset, [disclose] if isinstance(disclose, str) else disclose)
    withheld, settings = [value for _, value in changes(preset, shared)], by_dotted_key(shared)

    def sentences(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sentences(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(sentences, value))
        return shareable_sentence(value, withheld) if isinstance(value, str) else value

    return overview | {
        "environment": labels.of("environment", overview["environment"], environment_of(settings)),
        "reason": sentences(overview["reason"]),
        "details": {
            "signals": details["signals"],
            "settings": [
                [key, labels.of(key, text, as_text(settings[key])), scope]
                for key, text, scope in details["settings"]
                if key in settings
            ],
            "problems": sentences(details["problems"]),
            "diagnosis": sentences(details["diagnosis"]),
        },
    }


def page(runs: Runs, *, is_live: bool) -> str:
    import_extra("bokeh", extra="dashboard", purpose="The dashboard")
    import jinja2
    from bokeh.resources import Resources

    template = jinja2.Template((_PAGE / "page.html").read_text("utf-8"), autoescape=True)
    # Write compact JSON. This also replaces Jinja's default option, which would sort the keys.
    template.environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return template.render(
        title=printable(runs.folder.resolve().name),
        style=(_PAGE / "page.css").read_text("utf-8"),
        bokeh=Resources(mode="inline", components=["bokeh"], log_level="error").render_js(),
        modules={f"dashboard/{path.name}": _as_url(path) for path in sorted(_PAGE.glob("*.js"))},
        chart=_empty_chart(),
        saved=None if is_live else snapshot(runs),
    )


def _as_url(module: Path) -> str:
    """Returns a script as a data URL, which lets other scripts import it without a server or bundler."""
    return f"data:text/javascript;base64,{base64.b64encode(module.read_bytes()).decode()}"


def _empty_chart() -> Any:
    """Builds the empty chart that the page copies for each signal.

    The chart has no titles, because Bokeh would read `$$x$$` in a title as TeX.
    """
    from bokeh.embed import json_item
    from bokeh.models import BasicTickFormatter, ColumnDataSource, NumeralTickFormatter
    from bokeh.plotting import figure

    def source(name: str, *columns: str) -> Any:
        return ColumnDataSource({column: [] for column in ("x", "y", "color", *columns)}, name=name)

    chart = figure(height=300, sizing_mode="stretch_width", tools="pan,box_zoom,reset")
    chart.toolbar.logo = None  # the logo links to an outside site
    chart.outline_line_color = chart.axis.minor_tick_line_color = None
    chart.axis.axis_line_color = chart.axis.major_tick_line_color = "#bbb"
    chart.axis.axis_label_text_font_style = "normal"
    chart.x_range.range_padding = 0.04
    chart.xaxis.update(name="x axis", formatter=NumeralTickFormatter(format="0.[000]a"))
    chart.yaxis.formatter = BasicTickFormatter(power_limit_high=7)
    chart.patches("x", "y", fill_color="color", fill_alpha=0.15, line_color=None, source=source("bands"))
    for name, dash in ("lines", "solid"), ("dashed lines", "dashed"):
        lines = source(name, "width", "alpha")
        chart.multi_line(
            "x", "y", color="color", line_width="width", alpha="alpha", line_dash=dash, source=lines
        )
    chart.scatter("x", "y", color="color", alpha="alpha", size=6, source=source("dots", "alpha"))
    return json_item(chart)


async def serve(runs: Runs, host: str, port: int, on_listening: Callable[[str, bool], None]) -> None:
    """Serves the page until cancelled. `on_listening` gets the URL, and whether the server is local only."""
    html = page(runs, is_live=True)  # built first, so that any error comes before the address is printed
    from tornado import httpserver, netutil, routing, web

    try:
        sockets = netutil.bind_sockets(port, host)
    except (OSError, UnicodeError) as error:
        raise PresetError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --host or --port."
        ) from None
    is_private = all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)
    name = f"[{host}]" if ":" in host else host
    # Other host names are refused, so that a website cannot read the runs by DNS rebinding.
    hosts = rf"(localhost|127\.0\.0\.1|\[::1\]|{re.escape(name.lower())})" if is_private else ".*"
    routes = [(routing.HostMatches(hosts), _routes(runs, html))]
    server = httpserver.HTTPServer(web.Application(routes, log_function=lambda handler: None))
    server.add_sockets(sockets)
    on_listening(f"http://{name}:{sockets[0].getsockname()[1]}/", is_private)
    await asyncio.Event().wait()


def _routes(runs: Runs, html: str) -> list[Any]:
    from tornado import web

    class Page(web.RequestHandler):
        def get(self) -> None:
            self.write(html)

    def json_of(read: Callable[..., Any]) -> type[web.RequestHandler]:
        """Makes a handler that calls `read` in a thread, so that a long log does not block the server."""
        thread = ThreadPoolExecutor(1)

        class Json(web.RequestHandler):
            async def get(self, *arguments: str) -> None:
                with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C cancels the request
                    if (content := await asyncio.wrap_future(thread.submit(read, *arguments))) is None:
                        raise web.HTTPError(404)
                    self.set_header("Content-Type", "application/json")
                    self.write(json.dumps(content, separators=(",", ":")))

        return Json

    return [("/", Page), (r"/runs\.json", json_of(runs.now)), (r"/runs/(\w+)\.json", json_of(runs.details))]
