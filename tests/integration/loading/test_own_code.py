"""Environments in the user's own project: packages, name clashes, data files and command-line parsers."""

import json
import os
import shutil
import sys
import textwrap
from pathlib import Path
from unittest import mock

import gymnasium
import pytest
from running import command, make_agent, train
from stopping import brief, resume

from coachlite import PresetError, RunError, create_environment, load_preset
from coachlite.config import imports
from coachlite.config.yaml_files import to_yaml

pytestmark = pytest.mark.usefixtures("own_modules_are_forgotten")

SHOP = """
import gymnasium

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, price(), True, False, {}
"""


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def preset(level, **overrides):
    small = brief("PPO", level, imports=[], schedule__total_steps=32) | overrides
    resolved = {}
    for key, value in small.items():
        section, _, inner = key.replace("__", ".").partition(".")
        resolved[section] = resolved.get(section, {}) | {inner: value} if inner else value
    write("project/preset.yaml", to_yaml(resolved))
    return "project/preset.yaml"


def reward_in(source, **invocation):
    env = create_environment(load_preset(source, **invocation))
    env.reset(seed=0)
    return env.step(0)[1]


def as_in_a_new_process():
    for name in list(imports._imported):
        imports._forget(name.partition(".")[0])


def package(first_line="from .prices import price", *, init=True):
    write("project/envs/shop.py", first_line + SHOP)
    write("project/envs/prices.py", "def price():\n    return 7.0\n")
    if init:
        write("project/envs/__init__.py", "from .shop import Shop\n")


@pytest.mark.parametrize("init", [True, False])
@pytest.mark.parametrize("level", ["envs.shop:Shop", "envs/shop.py:Shop", "./envs/shop.py:Shop"])
@pytest.mark.parametrize("first_line", ["from .prices import price", "from envs.prices import price"])
def test_a_package_beside_the_preset_works_and_all_its_files_are_kept(first_line, level, init):
    package(first_line, init=init)
    parameters = load_preset(preset(level))
    assert parameters.env.level == "envs.shop:Shop"
    assert reward_in(preset(level)) == 7
    assert {str(path) for path in imports.source_files(parameters.imports)} == {
        f"envs/{name}.py" for name in ("shop", "prices", *["__init__"] * init)
    }


def test_a_preset_inside_the_package_names_the_file_beside_it():
    package()
    assert reward_in(Path(preset("shop:Shop")).rename("project/envs/preset.yaml")) == 7


def test_a_file_in_a_folder_imports_its_neighbours_by_their_bare_names():
    package("from prices import price", init=False)
    assert reward_in(preset("envs/shop.py:Shop")) == 7


@pytest.mark.parametrize("entry", ["envs", "envs/", "envs/__init__.py", "envs/shop.py", "envs.shop"])
def test_a_package_under_imports_registers_its_ids(entry):
    package()
    write("project/envs/__init__.py", "import gymnasium\ngymnasium.register('Shop-v0', 'envs.shop:Shop')")
    with mock.patch.dict(gymnasium.registry):
        assert reward_in(preset("Shop-v0", imports=[entry])) == 7


def test_a_package_reaches_workers_and_serves_from_the_run_once_it_is_gone():
    write("project/envs/__init__.py")
    write("project/envs/retail/__init__.py")
    write(
        "project/envs/retail/shop.py",
        f"{SHOP}\ndef price():\n    from ..prices import PRICE\n    return PRICE",
    )
    write("project/envs/prices.py", "PRICE = 7.0")
    source = preset("envs/retail/shop.py:Shop", env__num_envs=2, env__num_workers=1)
    assert train(source).last_evaluation.mean_return == 7
    shutil.rmtree("project")
    as_in_a_new_process()
    summary = resume(schedule__total_steps=64)
    assert (summary.steps, summary.last_evaluation.mean_return) == (64, 7)
    assert sys.modules["envs.prices"].__file__ == str(Path("run/code/envs/prices.py").resolve())


def test_two_projects_with_one_package_name_each_get_their_own():
    package()
    shutil.copytree(Path(preset("envs.shop:Shop")).parent, "other")
    write("other/envs/prices.py", "def price():\n    return 11.0\n")
    assert [reward_in(f"{name}/preset.yaml") for name in ("project", "other", "project")] == [7, 11, 7]


@pytest.mark.parametrize(
    ("level", "told"),
    [
        ("envs/shop.py", "as in envs/shop.py:MyEnv"),
        ("envs/shop:Shop", "as in envs/shop.py:Shop"),
        ("envs/shops.py:Shop", "did you mean 'shop.py'"),
        ("envs/shop.py:Shoop", "did you mean 'Shop'"),
    ],
)
def test_a_wrong_path_is_explained(level, told):
    package()
    with pytest.raises(PresetError, match=told):
        load_preset(preset(level))


@pytest.mark.parametrize("name", ["yaml", "colorsys", "installed"])
@pytest.mark.parametrize(
    "code",
    [
        "from {0} import price",
        "def price():\n    import {0}\n    return {0}.price()",
        "from helper import price",
    ],
)
def test_an_own_module_with_the_name_of_an_installed_one_is_refused(name, code, monkeypatch):
    write("site/installed.py")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(Path("site").absolute()), *sys.path[1:]])
    write(f"project/{name}.py", "def price():\n    return 7.0\n")
    write("project/helper.py", f"from {name} import price")
    write("project/shop.py", code.format(name) + SHOP)
    with pytest.raises(
        PresetError, match=rf"imports '{name}', which is both \S+project/{name}.py and another"
    ):
        load_preset(preset("shop:Shop"))


def test_an_own_module_with_the_name_of_one_of_the_running_programs_is_refused(monkeypatch):
    write("scripts/tariff.py", "def price():\n    return 99.0\n")
    monkeypatch.setattr(sys, "path", [str(Path("scripts").absolute()), *sys.path[1:]])
    write("project/tariff.py", "def price():\n    return 7.0\n")
    write("project/shop.py", f"from tariff import price{SHOP}")
    with pytest.raises(
        PresetError, match=r"both \S+project/tariff.py and another module \(\S+scripts/tariff"
    ):
        load_preset(preset("shop:Shop"))


def test_a_file_that_only_shares_an_installed_modules_name_is_no_clash():
    write("project/statistics.py", "print('a script of the project')")
    write("project/shop.py", f"import statistics\nprice = lambda: statistics.mean([6, 8]){SHOP}")
    assert reward_in(preset("shop:Shop")) == 7


READERS = {
    "on import": "PRICE = float(open('data/prices.csv').read())\nprice = lambda: PRICE" + SHOP,
    "when made": f"import numpy\nprice = lambda: 7.0{SHOP}"
    "    def __init__(self):\n        numpy.loadtxt('data/prices.csv')",
    "in a step": "price = lambda: float(open('data/prices.csv').read())" + SHOP,
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("reader", READERS)
def test_a_data_file_that_is_missing_elsewhere_names_the_folder_that_the_run_began_in(reader):
    write("project/shop.py", READERS[reader])
    write("data/prices.csv", "7")
    run_dir, home = train(preset("shop:Shop")).run_dir, Path.cwd()
    os.chdir("project")
    for attempt in (
        lambda: make_agent(run_dir, evaluate=True).evaluate(1),
        lambda: resume(run_dir, schedule__total_steps=64),
    ):
        as_in_a_new_process()
        with pytest.raises((PresetError, RunError), match=r"data/prices\.csv") as raised:
            attempt()
        assert str(raised.value).count(f"The run began in {home},") == 1
    (run_dir / "working_dir.txt").unlink()
    as_in_a_new_process()
    with pytest.raises((PresetError, RunError), match="Is that the folder in which the run began"):
        make_agent(run_dir, evaluate=True).evaluate(1)


PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--price", type=float, default=7, required={required})
parser.add_argument("--seed", type=int, default=0)
price = lambda: arguments.price + arguments.seed
"""


@pytest.mark.slow
def test_a_module_that_parses_arguments_sees_none_of_the_commands():
    code = f"{PARSER.format(required=False)}arguments = parser.parse_args()"
    write("project/shop.py", code + SHOP + "    def __init__(self):\n        parser.parse_args()")
    result = command("train", preset("shop:Shop", env__num_workers=1), "--seed", 3, "--json")
    assert (result.returncode, "usage" in result.stderr) == (0, False), result.stderr
    assert json.loads(result.stdout)["last_evaluation"]["mean_return"] == 7


@pytest.mark.parametrize(("given", "reward"), [(["-f", "kernel.json"], 7), (["--price", "3"], 3)])
def test_from_python_a_module_gets_the_programs_arguments_only_if_it_takes_them(given, reward, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program", *given])
    write("project/shop.py", f"{PARSER.format(required=False)}arguments = parser.parse_args(){SHOP}")
    assert reward_in(preset("shop:Shop")) == reward
    assert sys.argv == ["program", *given]


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("parser.parse_args()", "exits as it is imported"),
        (
            "    def __init__(self):\n        parser.parse_args()",
            "making the environment failed with SystemExit",
        ),
    ],
)
def test_code_that_exits_for_want_of_an_argument_is_named(ending, told, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    write("project/shop.py", PARSER.format(required=True) + SHOP + ending)
    with pytest.raises(PresetError, match=told):
        load_preset(preset("shop:Shop"))
