"""The dashboard: one page that holds Bokeh and the curves, and a server from which it takes newer ones.

The page does its own smoothing and grouping, so that it works as a file too.
"""

import asyncio
import ipaddress
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError
from coachlite.experiments.results.curves import thinned
from coachlite.experiments.results.groups import Run, groups_under, printable
from coachlite.experiments.results.logs import read_episodes, read_signals
from coachlite.system.extras import import_extra

_HERE = Path(__file__).parent


class Runs:
    """What the page is told of a folder's runs. A run is read again only when one of its logs has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[Path, tuple[Any, dict[str, Any]]] = {}

    def now(self) -> list[dict[str, Any]]:
        return [
            {"name": run.name, "group": group.name, "status": run.summary.status, **self._curves(run)}
            for group in groups_under(self.folder)
            for run in group.runs
        ]

    def _curves(self, run: Run) -> dict[str, Any]:
        version = run.summary.status, _version(run.path / "metrics.csv"), _version(run.path / "signals.csv")
        if run.path not in self._read or self._read[run.path][0] != version:
            self._read[run.path] = version, _read_curves(run)
        return self._read[run.path][1]


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _read_curves(run: Run) -> dict[str, Any]:
    """A log that cannot be read is said on the page, and spoils no other."""
    signals, problems = {}, []
    for read in (read_episodes, read_signals):
        try:
            for name, series in read(run).items():
                columns = thinned(series)._asdict().items()
                signals[name] = {key: [float(f"{x:.7g}") for x in column.tolist()] for key, column in columns}
        except PresetError as error:
            problems.append(printable(error))
    return {"signals": signals, "problems": problems}


def page(runs: Runs, *, is_live: bool) -> str:
    import_extra("bokeh", extra="dashboard", purpose="The dashboard")
    import jinja2
    from bokeh.resources import Resources

    template = jinja2.Template((_HERE / "dashboard.html").read_text("utf-8"), autoescape=True)
    template.environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and in their order
    return template.render(
        title=printable(runs.folder.resolve().name),
        bokeh=Resources(mode="inline", components=["bokeh"]).render_js(),
        script=(_HERE / "dashboard.js").read_text("utf-8"),
        start={"chart": _empty_chart(), "runs": runs.now(), "isLive": is_live},
    )


def _empty_chart() -> Any:
    """The page makes a copy for each signal, and fills its sources."""
    from bokeh.embed import json_item
    from bokeh.models import ColumnDataSource, HoverTool, NumeralTickFormatter
    from bokeh.plotting import figure

    def source(name: str, *columns: str) -> Any:
        return ColumnDataSource({column: [] for column in ("x", "y", "color", *columns)}, name=name)

    chart = figure(height=320, sizing_mode="stretch_width", tools="pan,box_zoom,reset,save")
    chart.toolbar.logo = None  # a link to a site
    chart.outline_line_color = chart.axis.minor_tick_line_color = None
    chart.axis.axis_line_color = chart.axis.major_tick_line_color = "#bbb"
    chart.axis.axis_label_text_font_style = "normal"
    chart.xaxis.update(name="x axis", formatter=NumeralTickFormatter(format="0.[000]a"))
    chart.patches("x", "y", fill_color="color", fill_alpha=0.15, line_color=None, source=source("bands"))
    lines = chart.multi_line(
        "x",
        "y",
        color="color",
        line_width="width",
        alpha="alpha",
        source=source("lines", "name", "width", "alpha"),
    )
    dots = chart.scatter(
        "x", "y", color="color", alpha="alpha", size=6, source=source("dots", "name", "alpha")
    )
    tooltips = [("run", "@name"), ("at", "$snap_x{0,0.[00]}"), ("value", "$snap_y")]
    chart.add_tools(
        HoverTool(renderers=[lines, dots], tooltips=tooltips, line_policy="nearest", visible=False)
    )
    return json_item(chart)


async def serve(runs: Runs, host: str, port: int, on_listening: Callable[[str, bool], None]) -> None:
    """Until cancelled. `on_listening` gets the address, and whether only this machine can reach it."""
    page(runs, is_live=True)  # whatever is wrong is said before the address is
    from tornado import httpserver, netutil, routing, web

    class Page(web.RequestHandler):
        def get(self) -> None:
            self.write(page(runs, is_live=True))

    class Latest(web.RequestHandler):
        def get(self) -> None:
            self.set_header("Content-Type", "application/json")
            self.write(json.dumps(runs.now(), separators=(",", ":")))

    try:
        sockets = netutil.bind_sockets(port, host)
    except (OSError, UnicodeError) as error:
        raise PresetError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --host or --port."
        ) from None
    is_private = all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)
    name = f"[{host}]" if ":" in host else host
    # A site whose name is made to resolve to this machine must not be able to read the runs.
    hosts = rf"(localhost|127\.0\.0\.1|\[::1\]|{re.escape(name.lower())})" if is_private else ".*"
    routes = [(routing.HostMatches(hosts), [("/", Page), ("/runs.json", Latest)])]
    server = httpserver.HTTPServer(web.Application(routes, log_function=lambda handler: None))
    server.add_sockets(sockets)
    on_listening(f"http://{name}:{sockets[0].getsockname()[1]}/", is_private)
    await asyncio.Event().wait()
