"""The base class of all settings, the types of their values, and readable validation errors."""

import math
import re
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    WrapValidator,
    model_validator,
)

from coachlite.config.document import KeyPath, Problem
from coachlite.config.objects import PythonObject, is_missing, is_scalar, recorded
from coachlite.config.sb3_names import sb3_hint, sb3_keys_within
from coachlite.config.yaml_files import SEPARATOR_ADVICE, PointGrouped, SeparatedNumber, YesOrNo
from coachlite.errors import suggest


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
        validate_default=True,
        defer_build=True,
    )


class ObjectSettings(Settings):
    """The base of settings that name a class in `type`. The class's name alone stands for `{type: name}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name_alone(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class TypedSettings(Settings):
    type: str
    """A name from `coachlite list`, in any letter case."""


def keys_of(section: Settings | None) -> dict[str, Any]:
    """Returns the section's keys and values. An absent section has none."""
    return section.model_dump() if section else {}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, PointGrouped):
        raise ValueError(f"{value:.3f} is ambiguous; write {value:.0f} or {value:.0f}_000")
    if isinstance(value, float) and abs(value) >= 2**63:
        raise ValueError(f"{value:g} is too large for a count; write at most 1e18")
    return _number(value)


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _reference(value: str) -> str:
    if not re.fullmatch(r"[^\W\d][\w.-]*:[\w.]+", value):
        raise ValueError(f"expected module:name, not {value!r}")
    return value


def _unless_object(value: Any, validate: Any) -> Any:
    return value if isinstance(value, PythonObject) or is_missing(value) else validate(value)


def _plain_data(value: Any) -> Any:
    """Checks a value that has no declared type. An ambiguous word, such as `no`, is refused."""
    if isinstance(value, YesOrNo):
        truth = str(value.lower() in ("yes", "on")).lower()
        raise ValueError(f'{value} is ambiguous here; write {truth} for a truth value or "{value}" for text')
    if isinstance(value, SeparatedNumber):
        raise ValueError(f'{value} is ambiguous here; {SEPARATOR_ADVICE}, or "{value}" for text')
    if isinstance(value, dict):
        return {_plain_data(key): _plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_data(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PointGrouped):
        return float(value)
    if is_scalar(value) or isinstance(value, PythonObject):
        return value
    raise ValueError(f"a preset holds only numbers, text, lists and mappings, not {type(value).__name__}")


Number = Annotated[float, BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Reference = Annotated[str, AfterValidator(_reference)]
Level = Annotated[str, WrapValidator(_unless_object), PlainSerializer(recorded)]
ReferenceOrObject = Annotated[Reference, WrapValidator(_unless_object), PlainSerializer(recorded)]
Keywords = dict[str, Annotated[Any, AfterValidator(_plain_data), PlainSerializer(recorded)]]
AnyCase = BeforeValidator(_lower_case)
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])

Model = TypeVar("Model", bound=Settings)


def validate(model: type[Model], data: Any, path: KeyPath, problems: list[Problem]) -> Model | None:
    """Returns the validated settings. If they are invalid, adds each error to `problems` and returns None."""
    try:
        return model.model_validate({} if data is None else data)
    except pydantic.ValidationError as error:
        for fault in error.errors():
            # pydantic's error path includes labels for the members of a union, such as `<number>`. Drop them,
            # since they are not keys of the preset.
            keys = tuple(key for key in fault["loc"] if not str(key).startswith(("<", "[key]")))
            if fault["type"] in ("extra_forbidden", "invalid_key"):
                problems += unknown_key_problems((*path, *keys), fault["input"], _keys_at(model, keys[:-1]))
            else:
                problems.append(Problem((*path, *keys), _explain(fault)))
        return None


def _explain(fault: Any) -> str:
    kind, value = fault["type"], fault["input"]
    if kind == "missing":
        return "this key is required"
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if isinstance(value, SeparatedNumber) and kind.endswith("_parsing"):
        return f"expected a number, not {value}; {SEPARATOR_ADVICE}"
    if kind == "float_parsing" and "<number>" in fault["loc"] and str(value).startswith("lin_"):
        return f"RL Zoo's {value} is the schedule {{from: {value.removeprefix('lin_')}, to: 0}}"
    expected = {
        "model_type": "keys and values",
        "dict_type": "keys and values",
        "tuple_type": "a list in [brackets]",
    }.get(kind, fault["msg"].removeprefix("Input should be ").partition(", unable")[0].partition(", got")[0])
    advice = suggest(value, re.findall(r"'(.*?)'", expected)) if kind == "literal_error" else ""
    return f"expected {expected}, not {'nothing' if value is None else repr(value)[:60]}{advice}"


def unknown_key_problems(path: KeyPath, value: Any, valid: list[str]) -> list[Problem]:
    """Reports an unknown key, and suggests its equivalent if it is a Stable-Baselines3 key.

    For any other key, suggests a valid key with a similar spelling.
    """
    hint = sb3_hint(path, valid)
    message = f"unknown key; {hint}" if hint else unknown_key(path[-1], valid)
    # A misspelt coachlite key probably holds coachlite's keys, so give no SB3 advice about its contents.
    is_misspelt = not hint and suggest(path[-1], valid) != "."
    return [Problem(path, message), *([] if is_misspelt else sb3_keys_within(path, value))]


def unknown_key(key: object, valid: list[str]) -> str:
    if str(key).lower() in valid:
        return f"keys are in lower case; write {str(key).lower()!r}"
    return f"unknown key{suggest(key, valid)} The keys here are {', '.join(valid)}."


def models_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)


def _keys_at(model: type[Settings], path: KeyPath) -> list[str]:
    for key in path:
        if key in model.model_fields:
            model = next(models_in(model.model_fields[key].annotation))
    return [field.alias or name for name, field in model.model_fields.items()]


class Schedule(Settings):
    """A rate that moves from one value to another, and then stays there."""

    start: NonNegative = Field(alias="from")
    """The value at step 0."""
    to: NonNegative
    """The final value."""
    steps: PositiveCount | None = None
    """The number of steps that the change takes. By default, the whole run."""
    shape: Annotated[Literal["linear", "cosine", "exponential"], AnyCase] = "linear"
    """The shape of the curve from the initial value to the final value."""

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
    """Returns a linear schedule, for defaults that are written in Python."""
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
