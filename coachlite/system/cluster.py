"""Joins a Ray cluster, or starts a private cluster that uses only the loopback address."""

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
# On macOS, a Unix socket's path may be at most 103 bytes long. Our temporary folder and Ray's socket inside
# it take 77 of those, which leaves this many for TMPDIR.
_LONGEST_TMPDIR = 26
# Ray reads the variables below when it is imported, and its processes inherit them.
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this variable works on Linux too. Without it, Ray replaces 127.0.0.1 with the machine's
# outside address, which it finds by connecting a socket to a public name server.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Without this, Ray would reinstall the project for its workers under `uv run`.
_NO_INSTALLS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Ray asks the cloud's metadata service about any TPU that it detects. Giving a count skips the detection.
PRIVATE_NODE = {"include_dashboard": False, "resources": {"TPU": 0}}


def import_ray() -> Any:
    return import_extra("ray", extra="ray", purpose="--ray")


def _variables(values: dict[str, str]) -> Any:
    from unittest.mock import patch  # imported here, since the import is slow

    return patch.dict(os.environ, values)


@contextlib.contextmanager
def loopback_only() -> Iterator[Any]:
    """Yields the `ray` module, patched so that a node started with `PRIVATE_NODE` uses only loopback."""
    from unittest.mock import patch

    with _variables(_NO_REPORTS | _ON_LOOPBACK | _NO_INSTALLS):
        ray = import_ray()
        # If a later version of Ray lacks one of these names, `patch` raises and no node is started.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
            # Ray starts this server even with the dashboard and statistics off, and no option disables it.
            # The server would contact the metadata services of three clouds.
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.node.Node.start_monitor"),  # the autoscaler, which one node does not need
        ):
            yield ray


@contextlib.contextmanager
def connected(address: str) -> Iterator[int]:
    """Connects to Ray for the duration of the block, and yields the number of CPUs in the cluster."""
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        ray = _start_private(stack) if address == "local" else _join(address, stack)
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, handler)  # restore our handler: Ray's would exit without saving the run
        yield max(1, int(ray.cluster_resources().get("CPU", 0)))


def _start_private(stack: contextlib.ExitStack) -> Any:
    # A token is required, since other users of this machine can also connect to loopback.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_variables(token))
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR else "/tmp"
    scratch = tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    folder = stack.enter_context(scratch)
    # Ray's processes inherit the blocked signals. They must survive a signal to the whole process group, so
    # that they can still deliver the last checkpoints.
    with signals_held():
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
    except (RuntimeError, ray.exceptions.RayError) as error:  # a different Ray version, or a wrong token
        raise PresetError(f"--ray {address}: {error}") from None
    return ray


def _reach(address: str) -> str:
    """Checks that `address` accepts a connection, and returns its IP address.

    Without this check, Ray would keep retrying a wrong address for minutes.
    """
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
