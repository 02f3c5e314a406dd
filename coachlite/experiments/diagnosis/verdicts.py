"""What a check answers, if not None: a fault, or that it cannot tell."""

from typing import NamedTuple


class Fault(NamedTuple):
    summary: str
    evidence: str
    remedy: str


class CannotTell(Exception):
    """Its text says why."""


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
