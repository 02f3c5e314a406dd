"""The commands: in this process where that shows the same, and as a user's process where it does not."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from command_inputs import talkative, write_preset
from marks import slow
from processes import wait_for
from running import command, random_log, tiny, train

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.cli import main
from coachlite.config.presets import bundled_presets
from coachlite.config.yaml_files import read_document
from coachlite.experiments.seeds import SeedRun
from coachlite.runs import progress
from coachlite.runs.results import Evaluation


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    preset = tiny("PPO", compute__compile="eager", schedule__total_steps=64)
    return train(preset, tmp_path_factory.mktemp("commands") / "run").run_dir


@pytest.mark.parametrize("name", [None, *main.cli.commands])
def test_each_help_has_an_example(cli, name):
    assert re.search(rf"Example:\s+coachlite {name or ''}", cli(*filter(None, [name]), "--help").out)


def test_version(cli):
    assert cli("--version").out == f"coachlite {coachlite.__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import coachlite"], ["-m", "coachlite", "--help"], ["-m", "coachlite", "train", "-h"]],
)
def test_help_loads_nothing_heavy(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "coachlite" in modules
    assert not modules & {"tensorflow", "numpy", "gymnasium", "pydantic"}


def test_bad_input_exits_2_with_one_message_and_leaves_nothing():
    Path("bad.yaml").write_text("env:\n\tlevel: CartPole-v1\n")
    result = command("train", "bad.yaml", "--run-dir", "run")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "Error: bad.yaml, line 2: a tab stands here, where YAML allows only spaces\n"
    assert not Path("run").exists()


class Fussy:
    def __init__(self):
        raise OSError("no server")

    def on_episode_end(self, run, episode):
        pass


def broken(batch, rng):
    raise KeyError("absent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "Missing argument 'PRESET'"),
        ("train cartpole_pp", "did you mean 'cartpole_ppo'"),
        ("train tiny.yaml --set agent.discont=1", "did you mean 'discount'"),
        ("train tiny.yaml --set env.level=Pendulum-v1", "Agents that can"),
        (f"train tiny.yaml --set callbacks=[{__name__}:Fussy]", "no server"),
        ("train tiny.yaml --init-from nowhere", "nowhere has no run"),
        ("train tiny.yaml --run-dir tiny.yaml", "is a file"),
        ("train --resume --run-dir nowhere", "a preset is needed"),
        ("evaluate", "no run under ./experiments"),
        ("evaluate tiny.yaml", "Train one first"),
        ("evaluate --forever --episodes 3", "not both"),
        ("check tiny.yaml --set seed", "key.path=value"),
        ("init --agent DQM", "did you mean 'DQN'"),
        ("init -o tiny.yaml", "File exists"),
        ("benchmark tiny.yaml --seeds 1,1", "different whole numbers"),
        ("benchmark tiny.yaml absent.yaml", "no preset file"),
    ],
)
def test_bad_input_names_its_cause(cli, arguments, message):
    write_preset()
    result = cli(*arguments.split(), status=2)
    assert message in result.err and "Traceback" not in result.err and not result.out
    assert [path.name for path in Path().iterdir()] == ["tiny.yaml"]


def test_a_failed_run_exits_1(cli):
    result = cli("train", write_preset(), "--set", f"agent.batch_transform={__name__}:broken", status=1)
    assert "agent.batch_transform" in result.err and "absent" in result.err


def test_train_then_evaluate_the_newest_run(cli, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    assert cli("train", write_preset(), "--quiet").err == ""
    second = cli("train", "tiny.yaml", "--seed", 7, "--set", "schedule.total_steps=56")
    run_dir = second.out.rpartition("Run folder: ")[2].strip()
    assert Path(run_dir).parent == Path("experiments/tiny").absolute()
    assert read_document(Path(run_dir, "preset.yaml")).data["seed"] == 7
    assert (
        re.search(r"^step \d+ of 56, [\d,]+ steps/s", second.err, re.MULTILINE) and "\x1b" not in second.err
    )
    for source in ([], ["tiny.yaml"]):
        result = cli("evaluate", *source)
        assert run_dir in result.err and re.search("over 10 episodes.* at step 56", result.out)


def test_a_folder_that_holds_a_run_is_refused(cli, trained):
    assert "--resume" in cli("train", write_preset(), "--run-dir", trained, status=2).err


def test_evaluate_options(cli, trained):
    def evaluate(*options):
        return json.loads(cli("evaluate", *options, "--json", "--episodes", 5).out)

    plain = evaluate(trained)
    assert list(plain)[:6] == ["episodes", "mean_return", "std_return", "mean_length", "returns", "step"]
    counts = {"cut_episodes": 0, "distinct_episodes": 5, "replayed_episodes": 0, "in_sample": False}
    assert dict(list(plain.items())[6:]) == {"kpis": {}, "scenarios": [], "baselines": []} | counts
    assert (plain["episodes"], plain["step"]) == (5, 64)
    assert plain["mean_return"] == pytest.approx(sum(plain["returns"]) / 5)
    stored = next(path for path in (trained / "checkpoints").iterdir() if "64" in path.name)
    assert plain == evaluate(trained, "--checkpoint", "best") == evaluate("--checkpoint", stored)
    assert evaluate(trained, "--seed", 1) != plain
    assert plain != evaluate(trained, "--stochastic") == evaluate(trained, "--stochastic")
    assert evaluate(trained, "--set", "env.max_episode_steps=3")["returns"] == [3] * 5
    assert "no checkpoint at bset" in cli("evaluate", trained, "--checkpoint", "bset", status=2).err


@pytest.mark.slow
def test_forever_waits_for_a_checkpoint_follows_the_run_and_ends_on_ctrl_c(start):
    trainer = start("train", "train", *talkative([8, 44], checkpoint_every=40), "--json")
    wait_for("at gate 8", "train.err", trainer)
    watcher = start("watch", "evaluate", "--forever")
    wait_for("Waiting for the run's first checkpoint", "watch.err", watcher)
    Path("gate-8").touch()
    wait_for("step 40", "watch.out", watcher)
    Path("gate-44").touch()
    wait_for("step 48", "watch.out", watcher)
    watcher.send_signal(signal.SIGINT)
    assert (watcher.wait(100), trainer.wait(100)) == (0, 0)
    first, *_, last = Path("watch.out").read_text().splitlines()
    assert first == "episode 1: return 1.00, length 1, step 40"
    assert re.fullmatch(
        r"mean return 1.00 ± 0.00 over [\d,]+ episodes, .* at step 48; one episode repeated", last
    )

    # The simulator's prints left the JSON alone, and TensorFlow said nothing.
    assert json.loads(Path("train.out").read_text())["steps"] == 48
    said = (Path("train.err").read_text() + Path("watch.err").read_text()).splitlines()
    assert {"imported", "from C"} <= set(said)
    ours = "imported", "from C", "at gate", "Training in", "step ", "Evaluation", "Using the run", "Waiting"
    assert [line for line in said if not line.startswith((*ours, "Finding"))] == []


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(start):
    near, far = pty.openpty()
    trainer = start("train", "train", write_preset(), stderr=far)
    os.close(far)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux tells that the other end has closed
        while chunk := os.read(near, 4096):
            shown += chunk
    os.close(near)
    assert trainer.wait(100) == 0
    assert "━" in shown.decode() and shown.rfind(b"\x1b[?25h") > shown.rfind(
        b"\x1b[?25l"
    )  # the cursor is back
    assert Path("train.out").read_text().startswith("Finished after 48 steps")


def test_check_prints_a_preset_that_checks_the_same(cli):
    Path("resolved.yaml").write_text(cli("check", write_preset(), "--set", "agent.discount=0.5").out)
    resolved = json.loads(cli("check", "resolved.yaml", "--json").out)
    assert resolved == read_document(Path("resolved.yaml")).data and resolved["agent"]["discount"] == 0.5
    assert not Path("experiments").exists()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("presets", "cartpole_ppo"),
        ("agents", "SAC"),
        ("envs", "Gym"),
        ("exploration", "EGreedy"),
        ("memories", "Uniform"),
    ],
)
def test_list(cli, kind, name):
    described = {entry["name"]: entry["description"] for entry in json.loads(cli("list", kind, "--json").out)}
    assert name in described and all(described.values())
    assert re.search(rf"{name} +{re.escape(described[name])}\n", cli("list").out)


def uncommented(text):
    return re.sub(r"^( {0,2})# (\w+:)", r"\1\2", text, flags=re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS.built_in)
def test_a_starter_presets_comments_show_the_real_defaults(cli, agent):
    cli("init", "--agent", agent, "-o", "starter.yaml")
    if "dataset" in (starter := read_document(Path("starter.yaml")).data):
        Path(random_log(starter)).rename(starter["dataset"]["path"])
    Path("all.yaml").write_text(uncommented(Path("starter.yaml").read_text()))
    resolved = coachlite.load_preset("starter.yaml", overrides={"seed": 0}).to_preset()
    assert coachlite.load_preset("all.yaml").to_preset() == resolved
    assert read_document(Path("all.yaml")).data["agent"].keys() == resolved["agent"].keys()


@pytest.mark.parametrize("edit", [str, slow(uncommented)])
def test_a_starter_preset_trains(cli, edit):
    Path("starter.yaml").write_text(edit(cli("init", "--agent", "dqn", "--level", "Acrobot-v1").out))
    short = "total_steps=64", "heatup_steps=32", "evaluation_episodes=0"
    result = cli("train", "starter.yaml", "--json", *(f"--set=schedule.{each}" for each in short))
    assert json.loads(result.out)["updates"] > 0


def test_the_schema_accepts_presets_and_rejects_mistakes(cli):
    schema = json.loads(cli("schema").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in bundled_presets().values():
        validator.validate(read_document(path).data)
    validator.validate(json.loads(cli("check", "cartpole_ppo", "--json").out))
    validator.validate({"agent": {"learning_rate": "1e-4"}, "schedule": {"total_steps": "100_000"}})
    for mistake in (
        {"shedule": {}},
        {"env": {"levle": "CartPole-v1"}},
        {"agent": {"type": "dqnagent", "clip_range": 0.2}},
        {"agent": {"type": "PPO", "discount": 2}},
        {"agent": {"learnin_rate": 1}},
        {"exploration": {"epsilom": 1}},
        {"network": {"hiden": [1]}},
        {"schedule": {"total_steps": "many"}},
    ):
        assert not validator.is_valid(mistake), mistake


@pytest.mark.slow
@pytest.mark.parametrize(("expected", "status", "verdict"), [(3, 0, "met"), (3.5, 1, "short")])
def test_benchmark_holds_the_result_against_expect(cli, expected, status, verdict):
    changes = "--set=env.max_episode_steps=3", f"--set=expect.min_return={expected}"
    result = cli("benchmark", write_preset(), "--seeds", 4, *changes, status=status)
    assert re.search(rf"\| tiny \| 3.00 \| 3.00 \| {expected:.2f} \| 48 \| \d+ \| {verdict} \|", result.out)
    assert len(list(Path("experiments/tiny").glob("*/seed-4/summary.json"))) == 1


@pytest.mark.parametrize(
    ("returns", "median", "status"), [([0, 6, 5], 5, 0), ([4, 4, 100], 4, 1), ([9, None, 9], 9, 1)]
)
def test_benchmark_takes_the_median_and_fails_with_any_seed(cli, monkeypatch, returns, median, status):
    def train_seeds(preset, overrides, seeds, folder, jobs, **options):
        for seed in reversed(seeds):
            evaluation = Evaluation(1, returns[seed], 0, 1, [returns[seed]], step=48)
            summary = SimpleNamespace(last_evaluation=evaluation, stop_reason="total_steps", steps=48)
            yield SeedRun(seed, None if returns[seed] is None else summary, 1.0)

    monkeypatch.setattr("coachlite.experiments.seeds.train_seeds", train_seeds)
    output = cli("benchmark", write_preset(), "--set", "expect.min_return=5", "--json", status=status).out
    (result,) = json.loads(output)
    assert (result["returns"], result["median_return"]) == (returns, median)


def test_benchmark_scores_a_run_that_stopped_at_its_return_on_fresh_episodes(cli, monkeypatch):
    def train_seeds(preset, overrides, seeds, folder, jobs, **options):
        summary = train(preset, overrides=overrides)
        summary.last_evaluation = SimpleNamespace(mean_return=500, step=summary.steps)
        yield SeedRun(0, summary, 1.0)

    monkeypatch.setattr("coachlite.experiments.seeds.train_seeds", train_seeds)
    preset = write_preset(evaluate_every=16, stop_at_return=1)
    output = cli("benchmark", preset, "--seeds", 0, "--set", "env.max_episode_steps=3", "--json").out
    assert json.loads(output)[0]["returns"] == [3]


@pytest.mark.slow
def test_ctrl_c_stops_a_benchmark_after_saving(start):
    benchmark = start("bench", "benchmark", *talkative([8], total_steps=10**6))
    wait_for("at gate 8", "bench.err", benchmark)
    os.killpg(benchmark.pid, signal.SIGINT)
    Path("gate-8").touch()
    assert benchmark.wait(100) == 130
    (summary,) = Path("experiments").rglob("summary.json")
    assert json.loads(summary.read_text())["status"] == "interrupted"
    assert "Traceback" not in Path("bench.err").read_text()


@pytest.mark.parametrize("arguments", [("compare",), ("train", "cartpole_ppo", "--seeds=0,1", "--run-dir")])
def test_a_path_that_the_system_refuses_is_bad_input(cli, arguments):
    assert "too long" in cli(*arguments, "x" * 300, status=2).err
