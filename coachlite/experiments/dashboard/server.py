"""Serves the page, the list of runs, and each run's details."""

import asyncio
import contextlib
import ipaddress
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from coachlite.errors import PresetError
from coachlite.experiments.dashboard.document import page
from coachlite.experiments.dashboard.runs import Runs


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
