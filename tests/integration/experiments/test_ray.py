"""Ray. Whatever starts it runs in a network namespace that has only loopback."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from fake_jobs import save
from loopback import IN_NAMESPACE
from running import SUPPORT, train
from stopping import assert_same_run, brief

from coachlite.config import bundle, imports
from coachlite.errors import PresetError
from coachlite.experiments import ray_jobs
from coachlite.experiments.jobs import Job

TRACE = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]

# The environment's length comes from a data file, its reward from a late import, and its noise from a saver.
SIMULATOR = """
import os
from pathlib import Path
import gymnasium
import numpy as np

NOISE = 0.0

class Corridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, notes):
        self.length, self.notes = int(Path(__file__).with_name("length.txt").read_text()), notes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        import corridor_rules

        self.steps += 1
        Path(self.notes, str(os.getpid())).write_text(corridor_rules.__file__)
        seen = np.float32([self.np_random.normal(0, NOISE)])
        return seen, corridor_rules.reward(action), self.steps == self.length, False, {}
"""
SCRIPT = """
import sys
import coachlite, corridor
from coachlite.cli.main import exit_status

class NoiseSaver(coachlite.StateSaver):
    def collect_state(self):
        return corridor.NOISE

    def restore_state(self, state):
        corridor.NOISE = state

corridor.NOISE = 0.5
sys.exit(coachlite.handle_main(exit_status, extra_state_savers=[NoiseSaver()]))
"""


def without_network(*arguments):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
    process = subprocess.run([*IN_NAMESPACE, *map(str, arguments)], **options)
    assert process.returncode == 0, process.stdout
    return process.stdout


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr(imports, "_imported", {})
    Path("corridor.py").write_text(SIMULATOR)
    Path("corridor_rules.py").write_text("def reward(action):\n    return float(action)\n")
    Path("length.txt").write_text("7")
    yield
    for name in ("corridor", "corridor_rules"):
        sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.system("namespaces", "iproute2", "strace")
def test_actors_on_a_private_cluster_train_the_same_run_and_try_no_address_but_loopback(project, monkeypatch):
    Path("script.py").write_text(SCRIPT)
    (notes := Path("notes").absolute()).mkdir()
    settings = {"env__num_envs": 3, "env__kwargs": {"notes": str(notes)}, "imports": []}
    preset = save(brief("DQN", "corridor:Corridor", **settings))
    options = "--set", "env.num_workers=2", "--ray", "local", "--run-dir", "ray"
    (too_long_for_a_socket := Path("t" * 60).absolute()).mkdir()
    without_network(
        "env",
        f"TMPDIR={too_long_for_a_socket}",
        *TRACE,
        sys.executable,
        "script.py",
        "train",
        preset,
        *options,
    )

    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', Path("trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    used = [Path(note.read_text()).parent for note in notes.iterdir()]
    assert len(set(used) - {Path.cwd()}) == 2  # each actor had its own copy of the files

    imports.import_entry(str(Path("corridor.py").absolute()))
    monkeypatch.setattr("corridor.NOISE", 0.5)
    assert_same_run("ray", train(preset, "here").run_dir)


@pytest.mark.slow
@pytest.mark.system("namespaces", "iproute2")
def test_seeds_on_two_nodes_outlive_one_and_equal_those_without_ray():
    said = without_network(sys.executable, SUPPORT / "ray_nodes.py", "--seeds", 2, "--steps", 200)
    # Which checkpoint came home last depends on how soon the node's processes die.
    assert re.search(r"Its node was lost .* Continuing from step [1-9]", said), said
    assert 'without Ray: {"0": [], "1": []}' in said


def test_only_the_files_that_are_named_travel(project, monkeypatch):
    for name in ("map.txt", "unrelated.py", "unrelated.txt", "absolute.txt", "../outside.txt"):
        Path(name).write_text("")
    imports.import_entry(str(Path("corridor.py").absolute()))
    preset = {
        "kwargs": {"maps": ["map.txt", "../outside.txt", str(Path("absolute.txt").absolute()), "x" * 5000]}
    }
    names = {path.name for path in bundle.Bundle(preset).files}
    assert names == {"corridor.py", "corridor_rules.py", "length.txt", "map.txt"}
    monkeypatch.setattr(bundle, "MAX_BYTES", 100)
    with pytest.raises(PresetError, match=r"the largest is .*corridor\.py"):
        bundle.Bundle(preset)


def test_a_dataset_travels_unless_it_is_too_large(monkeypatch, caplog):
    Path("minari/data").mkdir(parents=True)
    (file := Path("minari/data/main_data.hdf5").absolute()).write_bytes(bytes(101))
    monkeypatch.setattr(imports, "_imported", {})
    job = Job(Path("run"), {"dataset": {"path": str(file.parents[1])}})
    assert list(ray_jobs.bundle_for(job).files) == [file]
    monkeypatch.setattr(ray_jobs, "MAX_BYTES", 100)
    assert not ray_jobs.bundle_for(job).files and "Each node needs it at that path" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            (["--seeds", 0, "--ray", address], "expected local, auto")
            for address in ("", "locl", "ray://127.0.0.1:10001", "127.0.0.1:port", "127.0.0.1:70000")
        ),
        (["--ray", "local"], "nothing would run on Ray"),
    ],
)
def test_bad_input_is_refused_before_anything_connects(cli, monkeypatch, options, message):
    for name in ("coachlite.system.cluster.import_ray", "socket.create_connection"):
        monkeypatch.setattr(name, lambda *_: pytest.fail("it went on to connect"))
    assert message in cli("train", "cartpole_ppo", *options, status=2).err
    assert not list(Path().iterdir())


@pytest.mark.system("namespaces", "iproute2")
def test_an_address_where_nothing_listens_is_refused():
    command = '"$0" -m coachlite train cartpole_ppo --seeds 0 --ray 127.0.0.1:6379; test $? = 2'
    assert "no cluster answers there" in without_network("sh", "-c", command, sys.executable)
