"""Building the page, and serving it with the runs' data."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError, import_extra
from coachlite.experiments.dashboard.runs import Runs, snapshot
from coachlite.experiments.results.groups import printable

_STATIC = Path(__file__).parent / "static"


def page(runs: Runs, *, is_live: bool) -> str:
    import_extra("bokeh", extra="dashboard", purpose="The dashboard")
    import jinja2
    from bokeh.resources import Resources

    template = jinja2.Template((_STATIC / "page.html").read_text("utf-8"), autoescape=True)
    template.environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and in their order
    return template.render(
        title=printable(runs.folder.resolve().name),
        style=(_STATIC / "page.css").read_text("utf-8"),
        bokeh=Resources(mode="inline", components=["bokeh"], log_level="error").render_js(),
        modules={f"dashboard/{path.name}": _as_url(path) for path in sorted(_STATIC.glob("*.js"))},
        chart=_empty_chart(),
        saved=None if is_live else snapshot(runs),
    )


def _as_url(module: Path) -> str:
    """An import map of these lets the modules import each other with no server and no bundler."""
    return f"data:text/javascript;base64,{base64.b64encode(module.read_bytes()).decode()}"


def _empty_chart() -> Any:
    """The page fills a copy for each chart. Bokeh is given no names, since it takes `$$x$$` for TeX."""
    from bokeh.embed import json_item
    from bokeh.models import BasicTickFormatter, ColumnDataSource, NumeralTickFormatter
    from bokeh.plotting import figure

    def source(name: str, *columns: str) -> Any:
        return ColumnDataSource({column: [] for column in ("x", "y", "color", *columns)}, name=name)

    chart = figure(height=300, sizing_mode="stretch_width", tools="pan,box_zoom,reset")
    chart.toolbar.logo = None  # a link to a site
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
    """Until cancelled. `on_listening` gets the address, and whether only this machine can reach it."""
    html = page(runs, is_live=True)  # whatever is wrong is said before the address is
    from tornado import httpserver, netutil, routing, web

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
        """Each has a thread, so that reading a long log does not make the server look hung."""
        thread = ThreadPoolExecutor(1)

        class Json(web.RequestHandler):
            async def get(self, *arguments: str) -> None:
                with contextlib.suppress(asyncio.CancelledError):  # by Ctrl-C
                    if (content := await asyncio.wrap_future(thread.submit(read, *arguments))) is None:
                        raise web.HTTPError(404)
                    self.set_header("Content-Type", "application/json")
                    self.write(json.dumps(content, separators=(",", ":")))

        return Json

    return [("/", Page), (r"/runs\.json", json_of(runs.now)), (r"/runs/(\w+)\.json", json_of(runs.details))]
