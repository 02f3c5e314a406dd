"""Trains seeds on two Ray nodes, kills one node midway, and compares with runs made without Ray.

Usage: python tests/support/ray_nodes.py [--seeds 3] [--steps 3000]. Exits 1 on any difference.
The nodes cannot see the folder that holds the preset, its code, its dataset and the runs.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loopback import enter_namespace
from run_contents import differences

import coachlite
from coachlite.config.yaml_files import to_yaml
from coachlite.runs.folder import RunFolder
from coachlite.system.cluster import PRIVATE_NODE, loopback_only
from coachlite.system.process import prepare_for_libraries

SIMULATOR = """
import os, time
from pathlib import Path
from gymnasium.envs.classic_control import CartPoleEnv

class Gated(CartPoleEnv):
    def __init__(self, midway, gate):
        super().__init__()
        self.force_mag = float(Path(__file__).with_name("force.txt").read_text())
        self.midway, self.gate, self.steps = midway, gate, 0

    def step(self, action):
        self.steps += 1
        while self.steps == self.midway and not os.path.exists(self.gate):
            time.sleep(0.05)
        return super().step(action)
"""


def host_nodes():
    """Prints the address, kills the second node at the first line of input, and ends with the input."""
    with loopback_only():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        cluster.add_node(**PRIVATE_NODE)
        second = cluster.add_node(**PRIVATE_NODE)
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            print("killed", flush=True)
            sys.stdin.read()
        cluster.shutdown()


def write_project(steps, gate):
    Path("gated.py").write_text(SIMULATOR)
    Path("force.txt").write_text("12")
    rows = (f"{step // 4},{step % 3},0,0,0,{step % 2},1,{int(step % 4 == 3)}\n" for step in range(80))
    Path("log.csv").write_text("episode,obs_0,obs_1,obs_2,obs_3,action,reward,terminated\n" + "".join(rows))
    kwargs = {"midway": steps // 2, "gate": str(gate)}
    preset = {
        # A trial of copies would wait at the gate before any node has begun.
        "env": {"level": "gated:Gated", "kwargs": kwargs, "max_episode_steps": 50, "shared_state": "none"},
        "dataset": {"path": "log.csv"},
        "agent": {"type": "DQN", "batch_size": 16, "train_every": 20, "updates_per_train": 2},
        "network": {"hidden": [16]},
        "schedule": {
            "total_steps": steps,
            "checkpoint_every": steps // 10 + 1,
            "evaluate_every": 0,
            "evaluation_episodes": 1,
        },
    }
    Path("preset.yaml").write_text(to_yaml(preset))


def train_on_nodes(seeds, steps, gate):
    """Returns the command's exit status and what it said."""
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', Path.cwd()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*hidden, sys.executable, __file__, "--host"], cwd="..", **pipes) as nodes:
        options = ["--seeds", ",".join(map(str, seeds)), "--ray", nodes.stdout.readline().strip(), "--quiet"]
        command = [sys.executable, "-m", "coachlite", "train", "preset.yaml", "--run-dir", "ray", *options]
        with (
            Path("said.txt").open("w") as said,
            subprocess.Popen(command, stdout=said, stderr=said) as trainer,
        ):
            while trainer.poll() is None and not all(saved_steps(seed) >= 0.4 * steps for seed in seeds[:2]):
                time.sleep(0.1)
            print(file=nodes.stdin, flush=True)
            nodes.stdout.readline()
            gate.touch()
    return trainer.returncode, Path("said.txt").read_text()


def saved_steps(seed):
    summary = RunFolder(Path("ray")).seed(seed).read_summary()
    return summary.steps if summary else 0


def train_here(seed):
    parameters = coachlite.load_preset("preset.yaml", overrides={"seed": seed}, run_dir=f"here/seed-{seed}")
    return coachlite.create_agent(coachlite.create_environment(parameters), parameters).improve().run_dir


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many; at least 2")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--host", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    enter_namespace()
    if arguments.host:
        return host_nodes()
    prepare_for_libraries(verbose=False)
    seeds = list(range(arguments.seeds))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(RAY_TMPDIR=scratch, TMPDIR=scratch, RAY_AUTH_TOKEN=secrets.token_hex(32))
        project, gate = Path(scratch, "project"), Path(scratch, "gate")
        project.mkdir()
        os.chdir(project)
        write_project(arguments.steps, gate)
        status, said = train_on_nodes(seeds, arguments.steps, gate)
        print("".join(line for line in said.splitlines(True) if "[state-dump]" not in line))
        if status or "Its node was lost" not in said:
            return f"The command exited with {status}, or no seed lost its node."
        faults = {seed: differences(train_here(seed), Path(f"ray/seed-{seed}")) for seed in seeds}
        print(f"Differences from the runs without Ray: {json.dumps(faults)}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
