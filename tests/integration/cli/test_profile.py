"""`train --profile`, and the defaults that spend cores."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from command_inputs import talkative, write_preset
from running import same_weights, tiny

import coachlite
from coachlite.runs import progress


def test_a_moment_counts_towards_the_innermost_call_even_one_that_fails(monkeypatch):
    now = [10.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])

    class Run:
        def act(self):
            now[0] += 1
            with pytest.raises(KeyError):
                self.step()
            now[0] += 2

        def step(self):
            now[0] += 4
            raise KeyError

    run, watch = Run(), progress.Stopwatch(started=2.0)
    watch.watch("acting", run, "act")
    watch.watch("environment", run, "step")
    watch.switch("other")
    run.act()
    now[0] += 0.5
    watch.switch("other")
    spent = {part: seconds for part, seconds in watch.seconds.items() if seconds}
    assert spent == {"start-up": 8, "acting": 3, "environment": 4, "other": 0.5}


def test_profiling_finds_the_environment_and_changes_no_weight(cli):
    arguments = talkative()
    printed = cli("train", *arguments, "--run-dir=timed", "--profile", "--json").out
    seconds = json.loads(printed.splitlines()[-1])["profile"]
    assert list(seconds) == list(progress.PARTS) and all(seconds.values())
    assert seconds["environment"] >= 48 * 0.002  # the simulator sleeps so long
    assert "start-up" not in cli("train", *arguments, "--run-dir=plain").out
    assert same_weights("timed", "plain")


def test_a_run_without_an_environment_has_a_profile_too(cli):
    preset = {key: value for key, value in tiny("BC").items() if key != "env"}
    Path("bc.yaml").write_text(json.dumps(preset))
    table = {
        line.split()[0]: line.split()[1] for line in cli("train", "bc.yaml", "--profile").out.splitlines()
    }
    assert table["environment"] == table["acting"] == "0.00" != table["compiling"]


@pytest.mark.slow
def test_a_run_without_data_never_imports_the_csv_reader():
    script = "import coachlite, sys; coachlite.load_preset('cartpole_ppo'); print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_seeds_cannot_be_profiled(cli):
    assert "one run" in cli("train", write_preset(), "--seeds=0,1", "--profile", status=2).err


@pytest.mark.parametrize(
    ("changes", "workers"),
    [
        ({}, 3),
        ({"env.num_envs": 4}, 2),
        ({"env.num_envs": 3}, 0),
        ({"compute.threads": 1}, 0),
        ({"env.num_workers": 0}, 0),
        ({"env.wrappers": ["gymnasium:Wrapper"]}, 0),
    ],
)
def test_atari_steps_on_the_cores_that_learning_uses(changes, workers):
    preset = coachlite.load_preset("pong_ppo", overrides={"compute.threads": 3} | changes)
    assert preset.env.num_workers == workers
