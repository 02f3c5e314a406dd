"""Reading and writing YAML, as people save it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coachlite import PresetError
from coachlite.config.yaml_files import parse_assignment, read_document, to_yaml

CLEAN = "# Réglages\nenv:\n  level: CartPole-v1\nagent: {type: PPO, discount: 0.9}\n"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
REFUSED_AT_ONCE = {
    "syntax": ("env: {level: a\nagent: b: c\n", "line 2"),
    "python tag": ("env: !!python/object/apply:os.mkdir [ran]\n", "line 1: env: the tag !!python/object"),
    "size": ("#" * 100_001, "100,000 bytes"),
    "nesting": ("env: " + "[" * 5000, "20 levels"),
    "many aliases": (ALIAS_BOMB, "50,000 values"),
    "long aliases": (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 30}]", "1,000,000 characters"),
    "alias of itself": ("a: &a [*a]", "20 levels"),
    "extends cycle": ("extends: preset.yaml\n", "line 1: extends: a cycle: preset.yaml extends preset.yaml"),
    "empty": ("# nothing\n", "the file is empty"),
    "two documents": ("seed: 1\n---\nseed: 2\n", "line 2: expected a single document"),
}


def read(content):
    Path("preset.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_document(Path("preset.yaml")).data


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("\n", "  \n").rstrip("\n"),
    ],
)
def test_line_ends_and_byte_order_marks_change_nothing(content):
    assert read(content) == {"env": {"level": "CartPole-v1"}, "agent": {"type": "PPO", "discount": 0.9}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  level", "\tlevel"), "line 3: a tab"),
        (CLEAN.encode("cp1252"), "save the file as UTF-8"),
        (CLEAN.replace("0.9", "0,9"), "line 4: agent.discount: 0,9 holds a comma"),
        (CLEAN.replace("level: ", "level:\xa0"), "line 3: .*no-break space"),
        ("mode: \u201coff\u201d", "line 1: .*quotation mark"),
        ("\nkwargs: {gravity: \u22129.8}", "line 2: .*minus sign"),
        ("env:\n  kwargs: {gravity:9.8}", "line 2: env.kwargs.gravity:9.8: .* a key with no value"),
        ("env: {kwargs: {zip: 01067}}", "line 1: env.kwargs.zip: 01067 is ambiguous"),
        ("hidden: [1,024]", "line 1: hidden: 1,024 is ambiguous"),
        ("gains: [0,5, 1,5]", "line 1: gains: 0,5 is ambiguous"),
        ("agent:\n  discount: 1\n  epochs: 2\n  discount: 0", "line 4: agent.discount: given twice.* line 2"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(PresetError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("1E6", 1_000_000.0),
        ("100_000", 100_000),
        ("010", 10),
        ("-.5", -0.5),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e-4'", "1e-4"),
        ("FALSE", False),
        ("~", None),
        ("[1e-4, 1_000]", [0.0001, 1000]),
        ("[64,64]", [64, 64]),
    ],
)
def test_values_read_alike_in_a_file_and_in_set(text, value):
    assert repr(read(f"key: {text}")["key"]) == repr(parse_assignment(f"a.b={text}")[1]) == repr(value)


@pytest.mark.parametrize("assignment", ["seed", "=1", "agent..type=PPO"])
def test_a_malformed_set_shows_the_form(assignment):
    with pytest.raises(PresetError, match=r"key\.path=value"):
        parse_assignment(assignment)


def test_merges_work_and_are_no_duplicates():
    data = read("a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}")
    assert data["c"] == {"x": 1, "y": 3, "z": 2}


def test_hopeless_files_are_refused_before_tensorflow_loads():
    for name, (content, _) in REFUSED_AT_ONCE.items():
        Path(name).mkdir()
        Path(name, "preset.yaml").write_text(content)
    script = """
import json, sys
from coachlite import PresetError, load_preset
errors = {}
for name in sys.argv[1:]:
    try:
        load_preset(f"{name}/preset.yaml")
    except PresetError as error:
        errors[name] = str(error)
print(json.dumps([errors, "tensorflow" in sys.modules]))
"""
    output = subprocess.check_output([sys.executable, "-c", script, *REFUSED_AT_ONCE], timeout=60)
    errors, loaded_tensorflow = json.loads(output)
    for name, (_, message) in REFUSED_AT_ONCE.items():
        assert message in errors[name]
    assert not loaded_tensorflow
    assert not Path("ran").exists()


TRICKY = [
    "no",
    "On",
    "1e3",
    "0,5",
    "1_0",
    "100.000",
    "",
    "~",
    "<<",
    "=",
    "a: b",
    "#",
    ".inf",
    "\u22121",
    "\x85",
]
words = st.sampled_from(TRICKY) | st.text()
plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words, inner, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(words, plain_data, min_size=1))
def test_what_is_written_reads_back_the_same(data):
    assert repr(read(to_yaml(data))) == repr(data)
