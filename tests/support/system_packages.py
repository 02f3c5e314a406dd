"""What tests may need that `.[dev]` does not always bring, by the names that `@pytest.mark.system` takes."""

import ctypes.util
import functools
import importlib.util
import shutil
import subprocess

# Debian's packages, which .ci/run installs.
PROGRAMS = {
    "xvfb": "Xvfb",
    "xdotool": "xdotool",
    "chromium": "chromium",
    "iproute2": "ip",
    "strace": "strace",
}
LIBRARIES = {"libosmesa6": "OSMesa"}
# Extras that later Pythons go without.
MODULES = {"control": "dm_control", "box2d": "Box2D"}
NAMES = {*PROGRAMS, *LIBRARIES, *MODULES, "namespaces"}


@functools.cache
def why_missing(name):
    """None if this machine has it."""
    if name == "namespaces":
        return None if has_namespaces() else "user namespaces (unshare --map-root-user)"
    if name in MODULES:
        return None if importlib.util.find_spec(MODULES[name]) else f"the {name} extra"
    found = shutil.which(PROGRAMS[name]) if name in PROGRAMS else ctypes.util.find_library(LIBRARIES[name])
    return None if found else f"the Debian package {name}"


def has_namespaces():
    probe = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child", "true"]
    return bool(shutil.which("unshare")) and subprocess.run(probe, capture_output=True).returncode == 0
