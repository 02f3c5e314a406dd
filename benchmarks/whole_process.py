"""Timing a command from start to exit, and the environment in which the peers run."""

import contextlib
import csv
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

PEERS = Path(__file__).parent / "peers"
COACHLITE = [sys.executable, "-m", "coachlite"]
PEER_PACKAGES = [
    "torch==2.13.0",
    "stable-baselines3==2.9.2",
    "sbx-rl==0.28.0",
    "rl_zoo3==2.9.2",
    "gymnasium[box2d,mujoco]",
    "ale-py",
    "supersuit",
    "mpe2",
    "opencv-python-headless",
    "ml-dtypes!=0.7.0",  # so that JAX is spared its slow import too
]


def peer_python(folder):
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True, stdout=sys.stderr)
    return python


def training_seconds(run_dir):
    """The logs' `wall_time`, which leaves out start-up as the peers' does. The summary's includes it."""
    logs = [(run_dir / name).read_text().splitlines() for name in ("metrics.csv", "signals.csv")]
    return max(float(row["wall_time"]) for lines in logs for row in csv.DictReader(lines))


def measure(command):
    """The JSON that the command prints, with its seconds and its peak megabytes, workers included."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=output, stderr=subprocess.PIPE, cwd=folder)
        peaks = {}
        with ThreadPoolExecutor() as pool:
            ended = pool.submit(
                lambda: (process.stderr.read(), os.wait4(process.pid, 0), time.perf_counter())
            )
            while not wait([ended], timeout=1).done:
                with contextlib.suppress(psutil.Error):
                    for child in process.children():
                        peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_info().rss)
        complaints, (_, status, usage), finished = ended.result()
        if status:
            sys.exit(f"{command[:4]} failed:\n{complaints.decode()}")
        output.seek(0)
        megabytes = (1024 * usage.ru_maxrss + sum(peaks.values())) / 1e6
        result = json.load(output)
        if "run_dir" in result and "wall_time" in result:
            result["wall_time"] = training_seconds(Path(folder, result["run_dir"]))
        return result | {"seconds": finished - started, "megabytes": megabytes}


@functools.cache
def resolved(preset):
    return json.loads(subprocess.check_output([*COACHLITE, "check", preset, "--json"]))


def train(preset, seed, *options):
    return measure([*COACHLITE, "train", preset, "--seed", str(seed), "--json", "--quiet", *options])
