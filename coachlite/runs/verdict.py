"""How a run's policy compares with random and constant play."""

import re
from dataclasses import dataclass
from typing import Any

from coachlite.runs.markdown import figure

_OUTCOMES = {"better": "better than", "worse": "worse than", "undecided": "undecided against"}


@dataclass(frozen=True)
class Verdict:
    against: str  # whichever of `random` and `constant` did better
    difference: float  # the policy's mean return less theirs
    low: float | None  # these two bound its 95% interval
    high: float | None
    outcome: str  # better, worse or undecided
    episodes: int
    distinct_episodes: int | None
    mean_returns: dict[str, float]  # of `policy`, and of `random` and `constant` if they could be played
    action: Any = None  # of `constant`
    note: str | None = None  # such as why there is no interval

    @property
    def opponent(self) -> str:
        if self.against != "constant":
            return "random play"
        action = re.sub(r"\d+\.\d{3,}(?![\de])", lambda digits: f"{float(digits[0]):.4g}", str(self.action))
        return f"the constant action {action}" if len(action) <= 40 else "a constant action"

    @property
    def figures(self) -> str:
        ours, theirs = figure(self.mean_returns["policy"]), figure(self.mean_returns[self.against])
        text = f"mean return {ours} against {theirs} over {self.episodes:,} episodes"
        text += f", a difference of {figure(self.difference, '+')}"
        if self.low is not None:
            text += f" (95% interval {figure(self.low, '+')} to {figure(self.high, '+')})"
        return text

    def __str__(self) -> str:
        return f"{_OUTCOMES[self.outcome]} {self.opponent}: {self.figures}. {self.note or ''}".rstrip()


def verdict_line(verdict: Verdict | None, why_none: str | None) -> str | None:
    """None for a run that was not to have one."""
    return f"Verdict: {verdict}" if verdict else why_none and f"No verdict: {why_none}"
