"""Rates that change over a run."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from coachlite.config.settings import AnyCase, NonNegative, PositiveCount, Settings


class Schedule(Settings):
    """A rate that moves from one value to another, and then stays there."""

    start: NonNegative = Field(alias="from")
    """The value at step 0."""
    to: NonNegative
    """The final value."""
    steps: PositiveCount | None = None
    """How long the change takes. By default, the whole run."""
    shape: Annotated[Literal["linear", "cosine", "exponential"], AnyCase] = "linear"
    """The curve between the two values."""

    @model_validator(mode="after")
    def _exponential_stays_positive(self) -> Self:
        if self.shape == "exponential" and 0 in (self.start, self.to):
            raise ValueError("an exponential schedule needs 'from' and 'to' above 0")
        return self


def _branch(value: Any) -> str:
    return "<schedule>" if isinstance(value, dict | Schedule) else "<number>"


def _at_most_one(rate: float | Schedule) -> float | Schedule:
    if (highest := max(rate.start, rate.to) if isinstance(rate, Schedule) else rate) > 1:
        raise ValueError(f"expected a value from 0 to 1, not {highest:g}")
    return rate


Rate = Annotated[
    Annotated[NonNegative, Tag("<number>")] | Annotated[Schedule, Tag("<schedule>")], Discriminator(_branch)
]
UnitRate = Annotated[Rate, AfterValidator(_at_most_one)]


def schedule(start: float, to: float, steps: int | None = None) -> Schedule:
    """A linear schedule, for defaults written in Python."""
    return Schedule.model_validate({"from": start, "to": to, "steps": steps})


def rate_at(rate: float | Schedule, step: int, total_steps: int) -> float:
    if not isinstance(rate, Schedule):
        return rate
    progress = step / (rate.steps or total_steps)
    if progress >= 1:
        return rate.to
    if rate.shape == "exponential":
        return rate.start * (rate.to / rate.start) ** progress
    if rate.shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return rate.start + (rate.to - rate.start) * progress


def schedules_in(settings: Iterable[tuple[str, Any]]) -> dict[str, Schedule]:
    return {name: value for name, value in settings if isinstance(value, Schedule)}
