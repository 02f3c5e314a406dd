"""MLflow with a local store, and Weights & Biases offline. A server here is a port that a test holds."""

import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from processes import as_yaml, is_alive, wait_until
from running import rows, train
from stopping import assert_same_run, at_step, brief, resume, train_until

import coachlite
from coachlite.runs.archive import read_archive
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Episode, Evaluation, Summary
from coachlite.system.signals import StopRequest
from coachlite.training.tracking.tracker import Tracker, _identity

ODD_NAMES = ["cost (€)", "cost [€]", "../up", "a//b/", "x" * 300]


class Odd:
    """It logs names that MLflow refuses, and what the global random streams hold."""

    def on_evaluation(self, run, evaluation):
        for number, name in enumerate(ODD_NAMES):
            run.log(name, number)
        run.log("drawn", random.random() + np.random.rand())


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """It refuses connections or, after `listen()`, never answers. Nothing else can be reached."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        variables = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "WANDB_ERROR_REPORTING": "false",
            "NETRC": str(tmp_path / "netrc"),
            "WANDB_MODE": "offline",
            "WANDB_BASE_URL": url,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url,
            **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")},
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("coachlite.training.tracking.tracker.ENDING_SECONDS", 200)  # on a busy machine
        monkeypatch.setattr("coachlite.training.tracking.tracker.ENDING_SECONDS_AFTER_SIGNAL", 200)
        monkeypatch.setattr("coachlite.training.tracking.tracker.PATIENCE_SECONDS", 200)
        yield SimpleNamespace(url=url, listen=port.listen)


def tracked(**overrides):
    schedule = {"schedule__log_every": 24, "schedule__evaluate_every": 48}
    return brief(callbacks=[Odd], **schedule | overrides)


def store():
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")


def stored_runs(experiment="coachlite"):
    return store().search_runs([store().get_experiment_by_name(experiment).experiment_id])


def history(run, name):
    return sorted((each.step, each.value) for each in store().get_metric_history(run.info.run_id, name))


def logged(run_dir, name):
    named = (row for row in rows(run_dir, "signals.csv") if row["name"] == name)
    return [(int(row["step"]), pytest.approx(float(row["value"]))) for row in named]


def offline_records():
    """For each time that W&B was started, what `wandb sync` would upload, by kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        # LevelDB's log format, after a header: blocks of 32 KiB, over which a record may be split.
        content, at, pieces, by_kind = file.read_bytes(), 7, b"", {}
        while at + 7 <= len(content):
            _, length, part = struct.unpack_from("<IHB", content, at)
            pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if part in (1, 4):  # whole, or last
                record, pieces = Record.FromString(pieces), b""
                kind = record.WhichOneof("record_type")
                by_kind.setdefault(kind, []).append(getattr(record, kind))
        yield by_kind


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def helpers():
    children = psutil.Process().children(recursive=True)
    return [each for each in children if is_alive(each.pid) and "tracking.sender" in " ".join(each.cmdline())]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "visualization." in record.getMessage()]


@pytest.mark.slow
def test_mlflow_follows_a_run_through_a_move_and_a_resume(caplog):
    preset = tracked(visualization__mlflow=True)
    train_until(48, preset, "first")
    (run,) = stored_runs()
    assert (run.info.status, run.info.run_name) == ("KILLED", "first")
    Path("elsewhere").mkdir()
    shutil.move("first", "elsewhere/run")
    os.chdir("elsewhere")
    summary = train(preset | {"schedule.keep_checkpoints": 9}, resume=True)
    os.chdir("..")

    (run,) = stored_runs()
    assert run.info.status == "FINISHED" and not warnings(caplog) and not helpers()
    assert (run.data.params["agent.type"], run.data.params["network.hidden"]) == ("DQN", "[16]")
    assert {key for key in run.data.tags if "resumed" in key} == {"resumed.schedule.keep_checkpoints"}
    assert history(run, "loss") == logged("elsewhere/run", "loss") and len(history(run, "loss")) > 2
    episodes = [
        (int(row["step"]), row["phase"], float(row["episode_return"])) for row in rows("elsewhere/run")
    ]
    tests = [(step, pytest.approx(value)) for step, phase, value in episodes if phase == "test"]
    assert history(run, "test/episode_return") == tests
    last = [value for step, phase, value in episodes if step > 72 and phase == "train"]
    assert history(run, "episode_return")[-1] == (96, pytest.approx(np.mean(last)))
    odd = [value for name, value in run.data.metrics.items() if name.startswith("callback/")]
    assert sorted(odd) == sorted([*range(len(ODD_NAMES)), run.data.metrics["callback/drawn"]])
    assert run.data.metrics["summary/best_evaluation/mean_return"] == summary.best_evaluation.mean_return
    assert run.data.tags["summary/stop_reason"] == "total_steps"

    download = store().download_artifacts(run.info.run_id, "", tempfile.mkdtemp(dir="."))
    observations = np.random.default_rng(0).normal(
        size=(20, *coachlite.load_preset(preset).spaces.observations.shape)
    )
    for checkpoint in ("last", "best"):
        policies = [coachlite.load_policy(each, checkpoint) for each in (download, "elsewhere/run")]
        assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in policies))

    # Steps that are taken again, as after a kill, add no point.
    for checkpoint in RunFolder(Path("elsewhere/run")).checkpoints.newest_first()[:-1]:
        shutil.rmtree(checkpoint)
    train(preset, "elsewhere/run", resume=True)
    assert history(run, "loss") == logged("elsewhere/run", "loss")


@pytest.mark.slow
def test_wandb_follows_a_resumed_run_and_a_repeat_is_another(caplog):
    preset = tracked(visualization__wandb={"project": "walks"}) | {"callbacks": [f"{__name__}:Odd"]}
    train_until(48, preset)
    summary = resume()
    train("run/preset.yaml", "repeat")
    train("run/preset.yaml", "untracked", overrides={"visualization.wandb": False})
    assert_same_run("run", "untracked")

    first, second, repeat = offline_records()
    assert first["run"][0].run_id == second["run"][0].run_id != repeat["run"][0].run_id
    assert not warnings(caplog)
    assert (first["run"][0].project, first["run"][0].display_name) == ("walks", "run")
    assert as_dict(first["run"][0].config.update)["network"]["hidden"] == [16]
    assert [each["exit"][0].exit_code for each in (first, second)] == [255, 0]
    points = [as_dict(record.item) for record in first["history"] + second["history"]]
    for name in ("loss", *(f"callback/{name}" for name in ODD_NAMES)):
        assert [(each["global_step"], each[name]) for each in points if name in each] == logged("run", name)
    assert [each["global_step"] for each in points if "test/episode_return" in each] == [48, 96]
    told = {key: value for record in second["summary"] for key, value in as_dict(record.update).items()}
    assert told["summary"] == summary.to_json()
    files = {each.path: each.local_path for each in second["artifact"][0].manifest.contents}
    best = "checkpoints/best/policy.npz"
    np.testing.assert_equal(read_archive(Path(files[best])), read_archive(Path("run", best)))


PLANT = """
import gymnasium

def make(**settings):
    return gymnasium.make("CartPole-v1")

def wrap(env, **settings):
    return env
"""


@pytest.mark.slow
def test_no_secret_and_no_absolute_path_reaches_a_tracker(own_modules_are_forgotten, tmp_path, caplog):
    Path("plant.py").write_text(PLANT)
    Path("config-defaults.yaml").write_text("password: {value: hunter2}")
    for command in ("init -q", "remote add origin https://example.org/hunter2.git"):
        subprocess.run(["git", *command.split()], check=True)
    preset = brief(
        env={
            "level": "plant:make",
            "kwargs": {"api_key": "hunter2", "url": "https://me:hunter2@example.org", "city": "Oslo", "n": 3},
            "wrappers": [{"type": "plant:wrap", "kwargs": {"login": "hunter2"}}],
        },
        visualization={"mlflow": True, "wandb": True, "disclose": ["env.kwargs.city"]},
    )
    train(preset, "start", overrides={"visualization.mlflow": False, "visualization.wandb": False})
    train(preset, init_from="start")
    assert not warnings(caplog) and "hunter2" in Path("run/preset.yaml").read_text()

    (run,), (records,) = stored_runs(), offline_records()
    assert (run.data.params["env.kwargs.city"], run.data.params["env.kwargs.n"]) == ("Oslo", "3")
    download = Path(store().download_artifacts(run.info.run_id, "", tempfile.mkdtemp(dir=".")))
    staged = records.pop("artifact")[0].manifest.contents
    files = [*filter(Path.is_file, download.rglob("*")), *(Path(each.local_path) for each in staged)]
    assert len(files) == 8
    sent = b"".join(map(Path.read_bytes, files)) + f"{run.data}{run.info.user_id}{records}".encode()
    assert b"hunter2" not in sent and os.fsencode(tmp_path) not in sent
    assert not records["run"][0].host and "files" not in records

    observations = np.random.default_rng(0).normal(size=(20, 4))
    policies = map(coachlite.load_policy, (download, "run"))
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in policies))


@pytest.mark.slow
@pytest.mark.parametrize(("library", "hangs"), [("mlflow", False), ("mlflow", True), ("wandb", True)])
def test_a_server_that_is_down_costs_one_warning(library, hangs, server, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:hunter2@") + "/?token=hunter2")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "hunter2".ljust(40, "0"))
    if hangs:
        server.listen()
        monkeypatch.setattr("coachlite.training.tracking.tracker.PATIENCE_SECONDS", 2)
    train(tracked(), "untracked")
    assert train(tracked(**{f"visualization__{library}": True})).status == "finished"
    assert_same_run("untracked", "run")
    (warning,) = warnings(caplog)
    assert ("no answer for 2 s" if hangs else "failed with MlflowException") in warning
    assert not helpers() and "hunter2" not in caplog.text
    assert not [file for file in Path("run").glob("*.*") if b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(("number", "told"), [(signal.SIGSTOP, "took too long"), (signal.SIGKILL, "code -9")])
def test_training_never_waits_for_the_trackers_process(number, told, monkeypatch, caplog):
    class Chatty:
        def on_episode_end(self, run, episode):
            run.log("more than a pipe holds " * 5000, 0)

    monkeypatch.setattr("coachlite.training.tracking.tracker.ENDING_SECONDS", 0.1)
    with at_step(1, lambda: helpers()[0].send_signal(number)):
        assert train(brief(visualization__mlflow=True, callbacks=[Chatty])).status == "finished"
    (warning,) = warnings(caplog)
    assert told in warning and not helpers()


@pytest.mark.slow
def test_a_store_that_comes_back_gets_what_it_missed(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    Path("store").touch()  # in the way of the folder
    Path("run").mkdir()
    run = SimpleNamespace(run_dir=Path("run"), preset={"env": {"kwargs": {"µ (%)": 1}}}, start_step=0)
    tracker = Tracker("mlflow", {"tracking_uri": "store/runs", "experiment": "walks"}, StopRequest())
    tracker.on_start(run)
    tracker.on_signals(run, 1, {"loss": 0.5, "spread": float("nan")})
    wait_until(lambda: tracker._log_replies() or warnings(caplog))
    Path("store").unlink()
    for step, cost in [(2, 1.0), (3, 2.0)]:
        tracker.on_signals(run, step, {"info/cost": cost})
        tracker.on_episode_end(run, Episode(step, "train", -cost, 1))
    tracker.on_end(run, Summary(run.run_dir, "failed"))
    tracker.close()

    import mlflow

    client = mlflow.MlflowClient("store/runs")
    (stored,) = client.search_runs([client.get_experiment_by_name("walks").experiment_id])
    expected = {"loss": 0.5, "info/cost": 1.5, "episode_return": -1.5}
    assert expected.items() < stored.data.metrics.items() and np.isnan(stored.data.metrics["spread"])
    assert stored.info.status == "FAILED" and list(stored.data.params.values()) == ["1"]
    assert len(warnings(caplog)) == 1


def test_a_cut_score_has_other_names_than_a_whole_one(monkeypatch):
    tracker, sent = Tracker("mlflow", {}, StopRequest()), []
    monkeypatch.setattr(tracker, "_send", sent.append)
    cut = Evaluation(1, -1240.0, 0.0, 10_000.0, [-1240.0], 5, cut_episodes=1)
    tracker.on_evaluation(None, cut)
    tracker.on_end(None, Summary(Path("run"), "finished", last_evaluation=cut))
    point, ending = sent
    assert point["values"] == {"test_cut/episode_return": -1240, "test_cut/episode_length": 10_000}
    assert [name for name in ending["summary"] if "last_evaluation" in name] == ["last_evaluation_cut"]


@pytest.mark.parametrize(
    ("folder", "name", "group"),
    [
        ("experiments/walk/today", "walk/today", None),
        ("runs/ppo/seed-3", "runs/ppo/seed-3", "runs/ppo"),
        ("../home/alice/runs/first", "first", None),
        ("../study/trials/trial-12", "study/trials/trial-12", "study/trials"),
        (
            "study/confirmation/trial-2/seed-1",
            "study/confirmation/trial-2/seed-1",
            "study/confirmation/trial-2",
        ),
    ],
)
def test_seeds_and_trials_are_named_and_grouped_by_their_folders(folder, name, group, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    identity = _identity(RunFolder(Path(folder)))
    assert (identity["name"], identity["group"]) == (name, group)


@pytest.mark.parametrize("library", ["mlflow", "wandb"])
def test_a_missing_extra_is_one_line_before_training(library, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, library, None)
    Path("walk.yaml").write_text(as_yaml(brief(**{f"visualization__{library}": True})))
    for arguments in (["train"], ["tune", "--trials", 2]):
        (line,) = cli(*arguments, "walk.yaml", "--run-dir", "run", status=2).err.splitlines()
        assert f"visualization.{library} needs the {library} extra" in line and not Path("run").exists()


@pytest.mark.parametrize(
    "given",
    [
        {"mlflow": {"tracking_uri": "https://me:hunter2@example.org"}},
        {"mlflow": {"tracking_uri": "postgresql://me:a/hunter2@example.org/runs"}},
        {"mlflow": {"tracking_uri": "postgresql:///runs?password=hunter2"}},
        {"mlflow": "https://me:hunter2@example.org"},
        {"wandb": {"api_key": "hunter2"}},
    ],
)
def test_a_secret_in_the_preset_is_refused_and_not_repeated(given):
    with pytest.raises(coachlite.PresetError, match=r"visualization\.") as raised:
        coachlite.load_preset(brief(visualization=given))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("word", "is_on"), [("true", True), ("yes", True), ("{}", True), ("off", False)])
def test_a_tracker_is_switched_as_any_flag_is(word, is_on):
    Path("walk.yaml").write_text(f"extends: cartpole_ppo\nvisualization: {{mlflow: {word}}}")
    assert bool(coachlite.load_preset("walk.yaml").visualization.mlflow) == is_on
    named = coachlite.load_preset("walk.yaml", overrides={"visualization.mlflow.experiment": "walks"})
    assert named.visualization.mlflow.experiment == "walks"
