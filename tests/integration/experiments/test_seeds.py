"""`train --seeds`: with real processes where that is the point, and otherwise with jobs in this one."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest
from fake_jobs import cloning, jobs_by, save, scripted, trained
from processes import wait_for
from running import train
from stopping import assert_same_run, brief, resume, stored_summary, train_until

from coachlite.experiments.jobs import Ended, Job, JobProcess
from coachlite.runs import mirror
from coachlite.runs.folder import RunFolder

# Waits at step 30 until there is a file named gate. The seed that a file names fails there instead.
SIMULATOR = """
import os, time
import coachlite, gymnasium

class Gated(coachlite.EnvironmentWrapper):
    def __init__(self, tuning_parameters):
        super().__init__(tuning_parameters)
        self.inner, self.steps, self.run_seed = gymnasium.make("CartPole-v1"), 0, tuning_parameters.seed
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self, seed=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        self.steps += 1
        if self.steps == 30 and os.path.exists(f"break-{self.run_seed}"):
            raise OSError("the cable is out")
        if self.steps >= 30 and not os.path.exists("gate"):
            print(f"seed {self.run_seed} is slow", flush=True)
            time.sleep(1)
        return self.inner.step(action)
"""
steady = scripted(lambda parameters: [1.0])


def statuses(folder):
    return {
        path.parent.name: stored_summary(path.parent)["status"]
        for path in Path(folder).glob("*/summary.json")
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_seeds_survive_a_failure_and_a_signal_and_equal_the_runs_alone(cli, start):
    Path("gated.py").write_text(SIMULATOR)
    Path("break-1").touch()
    preset = save(brief("DQN", "gated:Gated", imports=[], schedule__total_steps=600, agent__train_every=200))
    process = start("all", "train", preset, "--seeds", "0,1,2,3", "--jobs", "2", "--run-dir", "my runs")
    for seed in (0, 2):
        wait_for(f"seed {seed} is slow", "all.err", process)
    assert "libtensorflow" not in Path(f"/proc/{process.pid}/maps").read_text()  # only the jobs load it
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(100) == 130
    said = Path("all.err").read_text()
    assert statuses("my runs") == {"seed-0": "interrupted", "seed-1": "failed", "seed-2": "interrupted"}
    assert "seed-1 failed" in said and said.count("Traceback") == said.count("OSError: the cable is out") == 1

    Path("break-1").unlink()
    Path("gate").touch()
    with jobs_by(trained):
        output = cli(*shlex.split(said.partition("To go on: coachlite ")[2]), "--json").out
    assert [(each["seed"], each["status"]) for each in json.loads(output)["seeds"]] == [
        (seed, "finished") for seed in range(4)
    ]
    for seed in (0, 3):  # one that began in a process of its own, and one that had not begun
        assert_same_run(
            f"my runs/seed-{seed}", train(preset, f"alone-{seed}", overrides={"seed": seed}).run_dir
        )


def test_a_bad_preset_is_reported_once(cli):
    Path("bad.yaml").write_text("env: {level: CartPole-v1}\nagnet: {type: PPO}\n")
    said = cli("train", "bad.yaml", "--seeds", "0,1,2", "--jobs", "2", status=2).err
    assert said.count("did you mean 'agent'") == 1 and not Path("experiments").exists()


def test_a_fault_that_shows_only_as_training_begins_is_reported_once(cli):
    with jobs_by(lambda job: iter([Ended("refused", "no server")])):
        said = cli("train", save(brief()), "--seeds", "0,1,2", "--jobs", "2", status=2).err
    assert said.count("no server") == 1 and not Path("experiments").exists()


@pytest.mark.slow
def test_a_job_whose_process_dies_is_a_failure():
    Path("crash.py").write_text("import os\nos._exit(7)")
    process, events = JobProcess(Job(Path("run").absolute(), {"imports": ["crash.py"]})), []
    while not events:
        events = process.poll()
    assert events == [Ended("failed", "its process died with exit code 7")]


@pytest.mark.slow
def test_a_job_flushes_the_files_that_the_users_code_left_open():
    Path("noting.py").write_text(
        "file = open('notes.txt', 'w')\nfile.write('kept')\ndef note(text): file.write(text)"
    )
    process, events = JobProcess(Job(Path("run").absolute(), {"imports": ["noting.py"]})), []
    while not events:
        events = process.poll()
    assert Path("notes.txt").read_text() == "kept"


def test_a_folder_of_seeds_stands_for_its_preset(cli):
    with jobs_by(steady):
        cli("train", save(brief()), "--seeds", "0", "--run-dir", "runs")
        cli("train", "runs", "--resume", "--seeds", "1")
    assert statuses("runs") == {"seed-0": "finished", "seed-1": "finished"}
    for seeds in ("5", '[0, "1"]', "[-1]"):
        Path("runs/seeds.json").write_text(f'{{"format": 1, "seeds": {seeds}}}')
        assert "seeds.json: seeds must be" in cli("train", "runs", "--resume", status=2).err


def test_a_benchmark_keeps_a_name_as_text_and_refuses_one_seed(cli):
    preset = save(brief(), "_a_b|<script>$x$[bold].yaml")
    with jobs_by(steady):
        assert r"| \_a_b\|\<script\>\$x\$\[bold\] | 1.00 |" in cli("benchmark", preset, "--seeds", 0).out
        assert "with --seeds" in cli("benchmark", preset, "--set", "seed=3", status=2).err


def test_a_failed_seed_gives_status_1_after_the_others(cli):
    def events(job):
        for event in steady(job):
            yield (
                Ended("failed", "it diverged") if job.name == "seed-5" and isinstance(event, Ended) else event
            )

    with jobs_by(events):
        result = cli("train", save(brief()), "--seeds", "5,6", status=1)
    assert "seed-5: failed\nseed-6: mean return 1.00" in result.out and "it diverged" in result.err


def test_resume_starts_only_what_is_unfinished_or_changed(cli):
    preset = save(brief())
    with jobs_by(steady) as started:
        cli("train", preset, "--seeds", "0,1")
        cli("train", preset, "--seeds", "2", "--resume")
        assert [job.name for job in started[2:]] == ["seed-2"]
        cli("train", "--resume", "--set", "schedule.total_steps=192")
    assert [job.load().schedule.total_steps for job in started[3:]] == [192] * 3


def test_later_seeds_do_not_see_an_edit_to_the_preset(cli):
    def edit(parameters):
        save(brief(agent__discount=0.5))
        return [parameters.agent.discount]

    with jobs_by(scripted(edit)):
        assert cli("train", save(brief()), "--seeds", "0,1").out.count("mean return 0.99") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("preset.yaml --seeds 0,1 --run-dir runs", "already holds seeds"),
        ("preset.yaml --seeds 7 --run-dir runs", "already holds seeds"),
        ("preset.yaml --run-dir runs", "already holds seeds"),
        ("preset.yaml --seeds 1 --run-dir runs/seed-0 --resume", "holds a single run"),
        ("--seeds 7 --run-dir runs --resume --set agent.discount=0.5", "resuming cannot change"),
        ("--run-dir runs --resume --seed 1", "Name them with --seeds"),
        ("--seeds 0,1 --run-dir new --resume", "a preset is needed"),
        ("preset.yaml --seeds 0,1 --set agent.discont=1", "did you mean 'discount'"),
        ("preset.yaml --seeds 0,1 --init-from nowhere", "has no run"),
        ("preset.yaml --seeds 0,1 --run-dir preset.yaml", "is a file"),
        ("preset.yaml --seeds 0,,1", "different whole numbers"),
        ("preset.yaml --jobs 2", "--jobs is for --seeds"),
    ],
)
def test_bad_input_changes_nothing(cli, arguments, message):
    with jobs_by(steady):
        cli("train", save(brief()), "--seeds", "0", "--run-dir", "runs")
    before, names = contents("."), set(Path().iterdir())
    with jobs_by(trained):
        assert cli("train", *arguments.split(), status=2).err.count(message) == 1
    assert (contents("."), set(Path().iterdir())) == (before, names)


def test_a_seed_with_damaged_checkpoints_does_not_hold_up_the_others(cli):
    with jobs_by(trained):
        cli("train", save(brief()), "--seeds", "0", "--run-dir", "runs")
        for file in Path("runs").rglob("training.npz"):
            file.write_bytes(b"")
        more = "--seeds", "1", "--set", "schedule.total_steps=120"
        assert "seed-1: mean" in cli("train", "--resume", "--run-dir", "runs", *more, status=1).out
    assert "this takes only seed-1" in cli("evaluate", "runs", "--episodes", "1").err


def test_seeds_learn_from_a_dataset_with_no_env(cli):
    with jobs_by(trained):
        said = cli("train", cloning("project"), "--seeds", "0,1", "--run-dir", "runs").err
    assert "seed-1 finished: action_error" in said
    assert_same_run("runs/seed-1", train("project/cloning.yaml", overrides={"seed": 1}).run_dir)
    assert cli("compare", "runs").out.count("so it has no return") == 2


def test_a_mirror_can_be_resumed_wherever_its_delivery_breaks_off():
    preset, here = brief(schedule__checkpoint_every=24, schedule__keep_checkpoints=1), RunFolder(Path("here"))
    sender = mirror.Sender(Path("there"))
    with here.locked():
        receiver = mirror.Receiver(here)
        train_until(30, preset, "there")
        for item in sender.changes():
            receiver.take(item)
        resume("there")
        *files, listing = sender.changes()
        sent_before = set(mirror.versions(here.path)) - {file.name for file in files}
        assert any("replay" in name for name in sent_before)  # chunks travel once
        before = mirror.versions(here.path)
        for file in files:
            receiver.take(file)
        assert mirror.versions(here.path) == before
        receiver.take(listing)
    assert {path.relative_to("here"): data for path, data in contents("here").items()} == {
        path.relative_to("there"): data for path, data in contents("there").items()
    }
