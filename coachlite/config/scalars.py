"""What an unquoted YAML word means.

PyYAML follows YAML 1.1, where `1e-4` is text, `010` is 8 and `no` is false. Here numbers read as
they do in Python, and a word that could mean two things is marked, for its key's type to settle.
"""

import re
import unicodedata
from typing import Any

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.000")
_SEPARATED = re.compile(r"[-+]?[0-9]+(?:[.,'\s][0-9]+)+(?:[eE][-+]?[0-9]+)?")
# What web pages and word processors put in place of spaces, quotes and minus signs.
_LOOKALIKE = re.compile(
    r"[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]|^[\u2018\u2019\u201c-\u201e]|^[\u2013\u2212](?=\.?[0-9])"
)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_MAX_DIGITS = 100

SEPARATOR_ADVICE = "write decimals with a point (0.99) and thousands with an underscore (100_000)"


class YesOrNo(str):
    """`yes`, `no`, `on` or `off`: a truth value where one is expected, and otherwise ambiguous."""


class SeparatedNumber(str):
    """Such as `0,99` or `100 000`."""


class PointGrouped(float):
    """Such as `100.000`: as a count, it may be a hundred or a hundred thousand."""


def lookalike_in(text: str) -> str | None:
    """The name of a character that passes for part of YAML's syntax, but is not."""
    found = _LOOKALIKE.search(text)
    return unicodedata.name(found[0]).lower() if found else None


def is_zero_padded(text: str) -> bool:
    """Such as the postal code `01067`, which as a number loses a digit."""
    return bool(re.fullmatch(r"0[0-9]+", text))


def read_plain(text: str) -> Any:
    lower_case = text.lower()
    if lower_case in _CONSTANTS:
        return _CONSTANTS[lower_case]
    if lower_case in ("yes", "no", "on", "off"):
        return YesOrNo(text)
    if len(text) > _MAX_DIGITS:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _FLOAT.fullmatch(text):
        return PointGrouped(text) if _GROUPED.fullmatch(text) else float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    # Several points alone make a version or an address.
    if _SEPARATED.fullmatch(text) and re.search(r"[,'\s]", text):
        return SeparatedNumber(text)
    return text
