"""`env.strict`: a fault that is known to give wrong results stops a new run, but not a stored one."""

import functools
import logging

from coachlite.errors import PresetError

log = logging.getLogger(__name__)


def refuse_if_strict(message: str, *, strict: bool, may_be_right: bool = False) -> None:
    """`may_be_right` is for a fault that is inferred, whose refusal says how to overrule it."""
    if strict:
        raise PresetError(message + " If all is right as it is, set env.strict to false." * may_be_right)
    warn_once(message)


@functools.cache
def warn_once(message: str) -> None:
    """Cached, so that the copies in a process share one warning."""
    log.warning(message)
