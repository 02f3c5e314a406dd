"""A limit on the size of files stands in for a full disk: a write fails in the same places."""

import resource
import subprocess
from pathlib import Path

import minari
import pytest
from marks import slow
from running import command, train
from stopping import brief


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    preset = brief("PPO", "CartPole-v1", schedule__total_steps=32, network__hidden=[64, 64])
    return train(preset, tmp_path_factory.mktemp("full") / "run").run_dir


@pytest.fixture(autouse=True)
def no_bytecode_is_cut_short(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def limited(size):
    """For a command's process. In this one, the limit would also stop pytest's own files."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate RUN --episodes 50 --trace out/trace.csv",
        slow("evaluate RUN --episodes 20 --video out/play.mp4"),
        slow("evaluate RUN --episodes 20 --video out/play.gif"),
        slow("export RUN --format savedmodel -o out/policy"),
        slow("export RUN -o out/policy.onnx"),
        slow("plot RUN -o out/plot.png"),
    ],
)
def test_the_file_is_named_and_nothing_is_left(arguments, run):
    Path("out").mkdir()
    arguments = [run if word == "RUN" else word for word in arguments.split()]
    done = command(*arguments, preexec_fn=limited(8000))
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].endswith(f"{arguments[-1]}: File too large.")
    assert not list(Path("out").iterdir())


@pytest.mark.slow
def test_a_dataset_keeps_the_episodes_that_fitted(run):
    done = command("collect", run, "--episodes", 100, "-o", "played", preexec_fn=limited(300_000))
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write to played: File too large.\n")
    dataset = minari.MinariDataset("played/data")
    assert 1 < dataset.total_episodes < 100 and sum(map(len, dataset)) == dataset.total_steps
    assert f"Wrote {dataset.total_episodes} episodes" in done.stdout


@pytest.mark.parametrize("arguments", [["--help"], ["list", "presets"]])
def test_standard_output_is_named(arguments):
    with Path("out.txt").open("w") as out:
        done = command(
            *arguments, capture_output=False, stdout=out, stderr=subprocess.PIPE, preexec_fn=limited(10)
        )
    assert done.returncode == 1 and done.stderr.endswith("File too large: 'standard output'\n")


@pytest.mark.slow
def test_no_half_of_a_starter_preset_is_left():
    done = command("init", "--agent=PPO", "-o", "starter.yaml", preexec_fn=limited(100))
    assert done.stderr.splitlines()[-1] == "Error: Cannot create starter.yaml: File too large."
    assert not list(Path().glob("*starter*"))
