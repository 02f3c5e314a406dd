"""Sizes that cannot work are refused by key, and a run says what it does with a preset's keys."""

import errno
import fcntl
import logging
import re
from pathlib import Path

import pytest
from running import TESTS, tiny

import coachlite
from coachlite.config import limits
from coachlite.config.document import Document
from coachlite.config.yaml_files import document_from
from coachlite.errors import PresetError
from coachlite.experiments.run import run
from coachlite.loading import footprint
from coachlite.memories import replay
from coachlite.runs.folder import RunFolder

PAGE = (TESTS.parent / "docs" / "limits.md").read_text()
STATED = {
    key: int(limit.replace(",", ""))
    for keys, limit in re.findall(r"^\| (`[a-z].*`) \| ([0-9,]+) \|$", PAGE, re.MULTILINE)
    for key in re.findall("`(.*?)`", keys)
}
PENDULUM = "Pendulum-v1"


def load(agent="DQN", level="CartPole-v1", **overrides):
    return coachlite.load_preset(tiny(agent, level, **overrides))


def test_the_docs_state_every_limit():
    assert limits.LIMITS.items() <= STATED.items()
    for limit in (limits.MAX_ENTRIES, limits.MAX_PIXELS, limits.MAX_SINGLE_COPIES, limits.MAX_EPISODES):
        assert f"{limit:,}" in PAGE.partition("Other input")[2]


@pytest.mark.parametrize("key", STATED)
def test_a_size_past_its_stated_limit_is_refused_by_key(key):
    def preset(size):
        env = {"env.type": "Atari", "env.level": "pong"} if key == "env.max_noops" else {}
        return env | {key: [8, size] if key.endswith(("hidden", "offsets", "resize")) else size}

    assert not list(limits.past_limits(document_from(preset(STATED[key]), "preset")))
    for size in (STATED[key] + 1, STATED[key] * 1000):
        with pytest.raises(PresetError, match=rf"{key}.*({STATED[key]:,}|{STATED[key]})\b"):
            coachlite.load_preset(tiny(), overrides=preset(size))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.hidden": [1] * 1025}, "network.hidden: this has 1,025 entries"),
        ({"agent.n_step": "1000000000"}, "agent.n_step: 1,000,000,000 is past the limit of 100,000"),
        ({"agent.n_step": 1e30}, r"agent.n_step: 1e\+30 is past the limit"),
        ({"env.num_envs": 131_073}, "env.num_envs: 131,073 is past the limit of 131,072 without"),
        ({"env.filters": {"resize": [4096, 4096], "frame_stack": 6}}, "resize: .* 100,663,296 pixels"),
        ({"schedule.total_steps": 1e30}, r"total_steps: 1e\+30 is too large for a count; write at most 1e18"),
        ({"seed": 1e30}, r"seed: 1e\+30 is too large"),
    ],
)
def test_other_sizes_get_a_plain_message(overrides, message):
    with pytest.raises(PresetError, match=message):
        load(**overrides)


def test_what_is_no_number_is_left_to_the_keys_model():
    assert not list(limits.past_limits(Document({"agent": {"n_step": "many"}, "network": [], "env": None})))


def test_counts_that_size_nothing_have_no_limit():
    parameters = load(schedule__total_steps=10**20, schedule__keep_checkpoints=1e18, seed=2**128)
    assert parameters.schedule.total_steps == 10**20


@pytest.mark.parametrize(
    ("agent", "level", "overrides", "key"),
    [
        ("DQN", "CartPole-v1", {"network.hidden": [20_000, 20_000]}, "network.hidden"),
        ("DQN", "CartPole-v1", {"agent.batch_size": 1e4, "agent.updates_per_train": 1e5}, "agent.batch_size"),
        ("DQN", "CartPole-v1", {"agent.train_every": 1e8}, "agent.train_every"),
        ("QRDQN", "CartPole-v1", {"agent.batch_size": 1e6, "agent.quantiles": 1000}, "agent.quantiles"),
        ("NEC", "CartPole-v1", {"agent.entries_per_action": 1e8}, "agent.entries_per_action"),
        ("DFP", "CartPole-v1", {"agent.offsets": [1e5], "agent.batch_size": 1e4}, "agent.offsets"),
        ("PPO", "CartPole-v1", {"agent.rollout_steps_per_env": 1e6, "env.num_envs": 512}, "env.num_envs"),
        ("PPO", "CartPole-v1", {"agent.rollout_steps_per_env": 1e5, "agent.epochs": 1e5}, "agent.epochs"),
        ("PPO", "CartPole-v1", {"network.recurrent": True, "network.recurrent_size": 1e4}, "recurrent_size"),
        ("TQC", PENDULUM, {"agent.critics": 1000, "network.hidden": [1000, 1000]}, "agent.critics"),
        ("CrossQ", PENDULUM, {"network.critic_hidden": [20_000, 20_000]}, "network.critic_hidden"),
        ("CQL", PENDULUM, {"agent.action_samples": 1e5, "agent.batch_size": 1e4}, "agent.action_samples"),
    ],
)
def test_sizes_that_together_exceed_the_memory_are_refused(agent, level, overrides, key, monkeypatch):
    monkeypatch.setattr(footprint, "spare_memory", lambda: 4 * 10**9)
    with pytest.raises(PresetError, match=rf"needs at least .* has 4.0 GB to spare; lower .*{key}"):
        load(agent, level, **overrides)
    monkeypatch.setattr(footprint, "spare_memory", lambda: 10**12)
    assert load(agent, level, **overrides).agent.type == agent


def test_a_run_that_may_not_fit_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(footprint, "spare_memory", lambda: 2 * 10**9)
    load(network__hidden=[3000, 3000])
    assert not caplog.text
    load(network__hidden=[6000, 6000])
    assert re.search(r"Memory may run out: .* lower network\.hidden", caplog.text)


def test_more_workers_than_fit_are_refused_before_any_starts(monkeypatch):
    monkeypatch.setattr(footprint, "usable_memory", lambda: 30_000_000)
    with pytest.raises(PresetError, match=r"env.num_workers: 2 processes need at least"):
        run(load(env__num_envs=2, env__num_workers=2))


def test_a_stored_run_keeps_its_sizes(monkeypatch):
    folder = RunFolder(Path("run"))
    folder.write_preset(load(agent__n_step=5, memory__capacity=1_000_000).to_preset())
    Path("run/summary.json").write_text("{}")
    monkeypatch.setitem(limits.LIMITS, "agent.n_step", 4)
    monkeypatch.setattr(replay, "spare_memory", lambda: 1_000_000)
    assert coachlite.load_preset(None, run_dir="run", resume=True).agent.n_step == 5
    with pytest.raises(PresetError, match=r"evaluation_episodes: 1,000,000,000 is past"):
        coachlite.load_preset(
            None, run_dir="run", resume=True, overrides={"schedule.evaluation_episodes": 1e9}
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate --episodes 1e30", "1e30 is past the limit of 10,000,000"),
        ("collect -o out --episodes 10_000_001", "past the limit of 10,000,000"),
        ("tune --run-dir study --trials 1e9", "past the limit of 1,000,000"),
        ("evaluate --episodes 2.5", "expected a whole number from 1, not 2.5"),
        ("evaluate --episodes 1e3", "There is no run"),
    ],
)
def test_a_count_on_the_command_line_is_read_as_in_a_preset(arguments, message, cli):
    assert message in cli(*arguments.split(), status=2).err


@pytest.mark.parametrize(("steps", "said"), [(256, []), (250, ["256"])])
def test_a_run_says_when_it_rounds_its_steps_up(steps, said, caplog):
    caplog.set_level(logging.INFO, "coachlite")
    load(schedule__total_steps=steps)
    assert re.findall(r"total_steps is rounded up to (\d+)", caplog.text) == said


BFLOAT = {"compute.precision": "bfloat16"}


@pytest.mark.parametrize(
    ("agent", "overrides", "unused"),
    [
        ("Rainbow", BFLOAT | {"network.hidden": [256, 256]}, ["compute.precision"]),
        ("PPO", BFLOAT | {"network.hidden": [256, 64]}, ["compute.precision"]),
        ("PPO", BFLOAT | {"network.hidden": [128, 128]}, []),
        ("DQN", BFLOAT | {"network.hidden": [128, 64], "network.dueling": True}, []),
        ("PPO", {"network.recurrent_size": 32}, ["network.recurrent_size"]),
        ("PPO", {"network.recurrent_size": 32, "network.recurrent": True}, []),
        ("PPO", {"network.recurrent_size": 64, "agent.initial_log_std": 0}, []),
        ("PPO", {"agent.initial_log_std": -1}, ["agent.initial_log_std"]),
        ("PPO", {"agent.batch_size": 33}, ["agent.batch_size"]),
        ("PPO", {"network.hidden": [], "network.activation": "elu"}, ["network.activation"]),
        ("CQL", {"agent.action_samples": 3}, ["agent.action_samples"]),
        ("BC", {"dataset.actions": "discrete"}, ["dataset.actions"]),
        ("DQN", {"visualization.video_path": "films"}, ["visualization.video_path"]),
    ],
)
def test_a_key_with_no_effect_is_named(agent, overrides, unused, caplog):
    load(agent, **overrides)
    assert re.findall(r"(\S+) has no effect", caplog.text) == unused


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named(number, monkeypatch):
    def refuse(*_):
        raise OSError(number, "no")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(PresetError, match=r"cannot lock files \(flock.*--run-dir"),
        RunFolder(Path("run")).locked(),
    ):
        pass
