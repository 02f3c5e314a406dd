"""Joining a Ray cluster, or starting a private one that talks to loopback alone."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from coachlite.errors import PresetError, import_extra
from coachlite.system.signals import signals_held

CONNECT_SECONDS = 5.0
# A socket's path may have 103 bytes on macOS, of which our folder's name and Ray's names in it take 77.
_LONGEST_TMPDIR = 26
# Ray reads these when it is imported, and its own processes inherit them.
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# This variable also works on Linux. Without it, Ray replaces 127.0.0.1 by the machine's outside
# address, which it finds by connecting a socket to a public name server.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Under `uv run`, Ray would install the project anew for its workers.
_NO_INSTALLS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# A node that finds a TPU asks the cloud's metadata service about it. With a count given, it does not look.
PRIVATE_NODE = {"include_dashboard": False, "resources": {"TPU": 0}}


def import_ray() -> Any:
    return import_extra("ray", extra="ray", purpose="--ray")


def _variables(values: dict[str, str]) -> Any:
    from unittest.mock import patch  # imported here, since it is slow

    return patch.dict(os.environ, values)


@contextlib.contextmanager
def loopback_only() -> Iterator[Any]:
    """Yields Ray. Nodes that are started inside, with `PRIVATE_NODE`, try no address but loopback."""
    from unittest.mock import patch

    with _variables(_NO_REPORTS | _ON_LOOPBACK | _NO_INSTALLS):
        ray = import_ray()
        # Each patch raises if a later Ray has no such name, and then nothing starts.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
            # With the dashboard and the statistics both off, Ray still starts this server, whose first
            # act is to ask the metadata services of three clouds where it is. It has no switch.
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.node.Node.start_monitor"),  # the autoscaler, which has nothing to do
        ):
            yield ray


@contextlib.contextmanager
def connected(address: str) -> Iterator[int]:
    """Yields the number of the cluster's CPUs."""
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        ray = _start_private(stack) if address == "local" else _join(address, stack)
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, handler)  # Ray's own handler would exit without saving
        yield max(1, int(ray.cluster_resources().get("CPU", 0)))


def _start_private(stack: contextlib.ExitStack) -> Any:
    # Other users of this machine can reach loopback too.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_variables(token))
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR else "/tmp"
    scratch = tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    folder = stack.enter_context(scratch)
    with signals_held():  # Ray must survive a signal to the process group, to deliver the last checkpoints
        ray = stack.enter_context(loopback_only())
        ray.init("local", logging_level=logging.ERROR, _temp_dir=folder, **PRIVATE_NODE)
    return ray


def _join(address: str, stack: contextlib.ExitStack) -> Any:
    is_here = address != "auto" and _reach(address).startswith(("127.", "::1"))
    stack.enter_context(_variables(_NO_REPORTS | (_ON_LOOPBACK if is_here else {})))
    ray = import_ray()
    try:
        ray.init(address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise PresetError(f"--ray {address}: {error}\nThis machine must be a node of the cluster.") from None
    except (RuntimeError, ray.exceptions.RayError) as error:  # another version, or a wrong token
        raise PresetError(f"--ray {address}: {error}") from None
    return ray


def _reach(address: str) -> str:
    """Connects once, and returns the IP address. Ray would retry a dead address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
    except ValueError:
        raise PresetError(f"--ray {address}: expected local, auto, or the head node's HOST:PORT.") from None
    try:
        with socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS) as connection:
            return connection.getpeername()[0]
    except (OSError, UnicodeError) as error:
        raise PresetError(f"--ray {address}: no cluster answers there ({error}).") from None
