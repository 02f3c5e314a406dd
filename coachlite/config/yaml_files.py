"""Reads YAML into a `Document`, and writes YAML that reads back as the same data.

PyYAML follows YAML 1.1, where `1e-4` is text, `010` is 8 and `no` is false. This module reads numbers as
Python does. An ambiguous value such as `no` is wrapped in a class such as `YesOrNo`, so that validation can
interpret it according to the type that its key expects.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from coachlite.config.document import Document, KeyPath, Origin, dotted
from coachlite.errors import PresetError

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.000")
_SEPARATED = re.compile(r"[-+]?[0-9]+(?:[.,'\s][0-9]+)+(?:[eE][-+]?[0-9]+)?")
# The Unicode characters that web pages and word processors substitute for spaces, quotes and minus signs.
_LOOKALIKE = re.compile(
    r"[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]|^[\u2018\u2019\u201c-\u201e]|^[\u2013\u2212](?=\.?[0-9])"
)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_MAX_DIGITS = 100

SEPARATOR_ADVICE = "write decimals with a point (0.99) and thousands with an underscore (100_000)"

MAX_BYTES = 100_000
MAX_DEPTH = 20
# MAX_VALUES and MAX_CHARACTERS apply after YAML's aliases have been expanded.
MAX_VALUES = 50_000
MAX_CHARACTERS = 1_000_000

_PLAIN, _STANDARD_TAG = "plain", "tag:yaml.org,2002:"
# Marks the empty value of a key that was written without a colon, such as `b` in `{a: 1, b}`.
_NO_COLON = "no colon"
_UNTYPED = {"kwargs", "evaluation_kwargs", "options"}  # values under these keys go to the user's code

IsText = Callable[[KeyPath], bool]


class YesOrNo(str):
    """`yes`, `no`, `on` or `off`. It counts as a boolean only for a key that expects a boolean."""


class SeparatedNumber(str):
    """A number that is written with a comma, apostrophe or space, such as `0,99` or `100 000`."""


class PointGrouped(float):
    """A number such as `100.000`, whose point may be a decimal point or a thousands separator."""


def lookalike_in(text: str) -> str | None:
    """Returns the Unicode name of a character that only looks like a space, quote or minus sign, if any."""
    found = _LOOKALIKE.search(text)
    return unicodedata.name(found[0]).lower() if found else None


def is_zero_padded(text: str) -> bool:
    """Returns whether the text is digits with a leading zero, such as the postal code `01067`."""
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
    # Text such as `1.2.3`, whose only separators are points, is a version or an IP address, not a number.
    if _SEPARATED.fullmatch(text) and re.search(r"[,'\s]", text):
        return SeparatedNumber(text)
    return text


class _Composer(yaml.SafeLoader):
    """A YAML loader that leaves unquoted words as text, and raises as soon as nesting is too deep."""

    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if name := lookalike_in(token.value):
            advice = "type it again in plain characters, or put text in straight quotes"
            raise _fault(token, f"{token.value[:40]!r} holds a special character ({name}); {advice}")
        return token

    def parse_flow_mapping_empty_value(self) -> Any:
        event = super().parse_flow_mapping_empty_value()
        event.style = _NO_COLON
        return event

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _fault(self.peek_event(), f"nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _fault(where: Any, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=where.start_mark)


class _Builder:
    """Turns YAML nodes into plain data. It constructs no objects, so a YAML tag cannot run code."""

    def __init__(self, origin: Origin, is_text: IsText | None) -> None:
        self.origin, self.is_text = origin, is_text
        self.origins: dict[KeyPath, Origin] = {(): origin}
        self.faults: list[yaml.MarkedYAMLError] = []
        self.values = self.characters = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _fault(node, f"aliases expand to more than {MAX_VALUES:,} values")
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.characters > MAX_CHARACTERS:
            raise _fault(node, f"aliases expand to more than {MAX_CHARACTERS:,} characters")
        if depth > MAX_DEPTH:
            raise _fault(node, f"aliases nest more than {MAX_DEPTH} levels deep")
        tag = node.tag.removeprefix(_STANDARD_TAG)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode) and tag == "seq":
            if text := _number_split_in_list(node.value):
                advice = f"put a space after a comma between two items, or {SEPARATOR_ADVICE}"
                self.faults.append(_fault(node, f"{dotted(path)}: {text} is ambiguous; {advice}"))
            for index, item in enumerate(node.value):
                self._locate((*path, index), item)
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and tag in (_PLAIN, "str"):
            return self._word(node, path) if tag == _PLAIN else node.value
        raise _fault(node, f"{dotted(path)}: the tag {node.tag.replace(_STANDARD_TAG, '!!')} is not allowed")

    def _word(self, node: yaml.Node, path: KeyPath) -> Any:
        value = read_plain(node.value)
        if value is not None and self.is_text and self.is_text(path):
            return node.value
        is_padded = type(value) is int and is_zero_padded(node.value)
        if is_padded and _UNTYPED.intersection(dotted(path).split(".")):
            advice = f'write {value} for a number or "{node.value}" for text'
            self.faults.append(_fault(node, f"{dotted(path)}: {node.value} is ambiguous here; {advice}"))
        return value

    def _locate(self, path: KeyPath, node: yaml.Node) -> None:
        line = None if self.origin.line is None else node.start_mark.line + 1
        self.origins[path] = self.origin._replace(line=line)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if _is_merge(key_node):
                sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for source in reversed(sources):
                    if not isinstance(source, yaml.MappingNode):
                        raise _fault(source, "<< merges only mappings")
                    mapping |= self.build(source, path, depth + 1)
        lines: dict[Any, int] = {}
        previous: tuple[Any, yaml.Node] | None = None
        for key_node, value_node in node.value:
            if _is_merge(key_node):
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise _fault(key_node, "a key must be a word, not a list or a mapping")
            key = self.build(key_node, path)
            key = str(key) if isinstance(key, str) else key
            if previous and _split_by_comma(previous[1], key_node, value_node):
                text = f"{previous[1].value},{key_node.value}"
                where = dotted((*path, previous[0]))
                self.faults.append(_fault(key_node, f"{where}: {text} holds a comma; {SEPARATOR_ADVICE}"))
                continue
            if getattr(value_node, "style", None) == _NO_COLON:
                advice = "write key: value, with a space after the colon, and put text with a comma in quotes"
                message = f"{dotted((*path, key))}: this is read as a key with no value; {advice}"
                self.faults.append(_fault(key_node, message))
            if key in lines:
                message = f"{dotted((*path, key))}: given twice, first on line {lines[key]}"
                self.faults.append(_fault(key_node, message))
            lines[key] = key_node.start_mark.line + 1
            self._locate((*path, key), key_node)
            mapping[key] = self.build(value_node, (*path, key), depth + 1)
            previous = key, value_node
        return mapping


def _is_merge(key_node: yaml.Node) -> bool:
    return key_node.tag == _PLAIN and key_node.value == "<<"


def _split_by_comma(previous_value: yaml.Node, key: yaml.Node, value: yaml.Node) -> bool:
    """Detects a decimal comma as in `{discount: 0,99}`, which YAML reads as a discount of 0 and a key 99."""
    return (
        previous_value.tag == key.tag == value.tag == _PLAIN
        and value.value == ""
        and previous_value.value[-1:].isdigit()
        and key.value[:1].isdigit()
    )


def _number_split_in_list(items: list[Any]) -> str | None:
    """Returns the text of a number that a comma probably split in two, as in `[1,024]` or `[0,5, 1,5]`.

    `[64,64]` is accepted as two numbers.
    """
    pairs = list(itertools.pairwise(items))
    tight = [pair for pair in pairs if pair[1].start_mark.index - pair[0].end_mark.index == 1]
    for left, right in tight:
        text = f"{left.value},{right.value}" if left.tag == right.tag == _PLAIN else ""
        if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text) and (
            len(tight) < len(pairs) or re.match(r"0\d", right.value)
        ):
            return text
    return None


def _describe(error: yaml.YAMLError, origin: Origin) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return f"{origin.source}: not readable as text ({error.reason}); save the file as UTF-8"
    assert isinstance(error, yaml.MarkedYAMLError)
    message = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in message:
        message = "a tab stands here, where YAML allows only spaces"
    if origin.line is not None and error.problem_mark:
        origin = origin._replace(line=error.problem_mark.line + 1)
    return f"{origin}: {message}"


def _parse(
    text: bytes | str, origin: Origin, path: KeyPath = (), is_text: IsText | None = None
) -> tuple[Any, dict[KeyPath, Origin]]:
    if len(text) > MAX_BYTES:
        raise PresetError(f"{origin.source}: larger than the {MAX_BYTES:,} bytes that a YAML file may have")
    builder, data = _Builder(origin, is_text), None
    try:
        if node := yaml.compose(text, _Composer):
            data = builder.build(node, path)
    except yaml.YAMLError as error:
        raise PresetError(_describe(error, origin)) from None
    if builder.faults:
        raise PresetError("\n".join(_describe(fault, origin) for fault in builder.faults))
    return data, builder.origins


def read_yaml(path: Path, is_text: IsText | None = None) -> tuple[Any, dict[KeyPath, Origin]]:
    """Returns the file's data, and the place where each key was written.

    A value stays a string if `is_text` returns True for its key path.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PresetError(f"{path}: {error.strerror}") from None
    return _parse(content, Origin(str(path), 1, path.absolute().parent), is_text=is_text)


def parse_value(text: str, source: str, path: KeyPath) -> Any:
    return _parse(text, Origin(source), path)[0]


def read_document(path: Path) -> Document:
    data, origins = read_yaml(path)
    if not isinstance(data, dict):
        found = "the file is empty" if data is None else f"found {str(data)[:40]!r}"
        raise PresetError(f"{path}, line 1: expected sections such as 'env:' and 'agent:', but {found}")
    return Document(data, origins)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Splits the `key.path=value` argument of `--set` into the dotted key and the parsed value."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not re.fullmatch(r"[^.]+(\.[^.]+)*", key):
        raise PresetError(f"--set {assignment}: expected key.path=value, such as schedule.total_steps=1e5")
    return key, _parse(text, Origin(f"--set {key}"), tuple(key.split(".")))[0]


def document_from(values: Mapping[str, Any], source: str) -> Document:
    """Builds a document from nested mappings. The outermost keys may be dotted, as in `agent.discount`."""
    document = Document()

    def insert(section: dict[Any, Any], path: KeyPath, value: Any) -> None:
        document.origins[path] = Origin(source)
        if not isinstance(value, Mapping):
            section[path[-1]] = value
            return
        if not isinstance(section.get(path[-1]), dict):
            section[path[-1]] = {}
        for key, item in value.items():
            insert(section[path[-1]], (*path, key), item)

    for dotted_key, value in values.items():
        first, *rest = str(dotted_key).split(".")
        for key in reversed(rest):
            value = {key: value}
        insert(document.data, (first,), value)
    return document


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        reads_as_text = type(read_plain(text)) is str and text.isprintable() and not lookalike_in(text)
        return self.represent_scalar(f"{_STANDARD_TAG}str", text, style=None if reads_as_text else '"')

    def represent_items(self, items: Any) -> yaml.Node:
        flat = not any(isinstance(item, dict | list | tuple) for item in items)
        return self.represent_sequence(f"{_STANDARD_TAG}seq", items, flow_style=flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
_Dumper.add_representer(tuple, _Dumper.represent_items)


def to_yaml(data: Mapping[str, Any]) -> str:
    return yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
