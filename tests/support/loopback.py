"""A network namespace that has only loopback. Everything that starts Ray for a trial runs in one."""

import os
import socket
import sys

# As a mapped root, so that any user can make one. It has its own process ids, so nothing outlives it.
IN_NAMESPACE = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


def enter_namespace():
    """Starts this script again inside one, unless it is there already."""
    if os.environ.get("IN_LOOPBACK_NAMESPACE") != "1":
        os.execvpe("unshare", [*IN_NAMESPACE, *sys.orig_argv], os.environ | {"IN_LOOPBACK_NAMESPACE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback.")
