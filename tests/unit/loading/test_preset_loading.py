"""From a preset to tuning parameters: precedence, `extends`, `imports`, schedules and error messages."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import needing
from preset_texts import DQN, ENV, PPO, error_of, load, write
from running import make_agent, tiny

from coachlite import load_preset
from coachlite.cli.common import overrides_from
from coachlite.config import imports
from coachlite.config.presets import bundled_presets
from coachlite.config.settings import rate_at
from coachlite.config.yaml_files import to_yaml

LEVEL = f"{__name__}:cartpole"


def cartpole(**kwargs):
    import gymnasium

    return gymnasium.make("CartPole-v1")


def with_kwargs(kwargs):
    return f"agent: {{type: PPO}}\nenv:\n  level: {LEVEL}\n  kwargs: {kwargs}\n"


@pytest.fixture(autouse=True)
def imports_are_forgotten(monkeypatch):
    monkeypatch.setattr(imports, "_imported", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_defaults_suit_the_agent_and_the_actions():
    discrete, continuous, replay = load(PPO), load(PPO, "env.level=Pendulum-v1"), load(DQN)
    types = [each.exploration.type for each in (discrete, continuous, replay)]
    assert types == ["Categorical", "Gaussian", "EGreedy"]
    assert discrete.memory is None and replay.memory.type == "Uniform"


def test_an_absent_seed_is_drawn_and_recorded():
    assert len({load(PPO).to_preset()["seed"] for _ in range(3)}) > 1


def test_precedence_is_defaults_then_extends_then_the_file_then_set():
    write("bases/root.yaml", ENV + "agent: {type: PPO, epochs: 1, batch_size: 1, discount: 0, gae_lambda: 0}")
    write("bases/middle.yaml", "extends: root.yaml\nagent: {batch_size: 2, discount: 0.2, gae_lambda: 0.2}")
    text = "extends: bases/middle.yaml\nagent: {type: clippedppo, discount: 0.3, gae_lambda: 0.3}"
    agent = load(text, "agent.gae_lambda=0.9", "agent.gae_lambda=0.4").agent
    assert (agent.epochs, agent.batch_size, agent.discount, agent.gae_lambda) == (1, 2, 0.3, 0.4)
    assert agent.clip_range == load(PPO).agent.clip_range


def test_changing_a_type_drops_only_that_sections_inherited_keys():
    base = load_preset("cartpole_ppo")
    for changed in (
        load("extends: cartpole_ppo\nagent: {type: DQN}"),
        load("extends: cartpole_ppo", "agent.type=DQN"),
    ):
        assert (changed.agent, changed.env) == (load(DQN).agent, base.env)


def test_imports_are_relative_to_the_file_that_names_them_and_add_up():
    first, second = write("base/first_import.py", ""), write("own/second_import.py", "")
    write("base/base.yaml", PPO + "imports: [first_import.py]")
    write("own/own.yaml", "extends: ../base/base.yaml\nimports: [second_import.py, json]")
    assert load_preset("own/own.yaml").imports == (*(str(Path(f).resolve()) for f in (first, second)), "json")
    assert {"first_import", "second_import"} <= set(sys.modules)


def test_a_reference_finds_its_file_beside_the_preset():
    write("own/beside_preset.py", "def same(batch, rng):\n    return batch\n")
    write("own/own.yaml", ENV + "agent: {type: DQN, batch_transform: 'beside_preset:same'}")
    assert load_preset("own/own.yaml").imports == (str(Path("own/beside_preset.py").resolve()),)


def test_a_failing_import_is_located():
    write("failing_import.py", "\n1 / 0\n")
    write("random.py", "")
    message = error_of(PPO + "imports:\n- failing_import.py\n- failing_imports.py\n- random.py")
    failing, missing, hiding = message.splitlines()
    assert "line 4" in failing and "ZeroDivisionError" in failing and "failing_import.py, line 2" in failing
    assert "line 5" in missing and "did you mean 'failing_import.py'" in missing
    assert "line 6" in hiding and "would hide the module 'random'" in hiding


@pytest.mark.parametrize(
    ("rate", "values"),
    [
        ("0.5", [0.5, 0.5, 0.5, 0.5]),
        ("{from: 1, to: 0}", [1, 0.75, 0, 0]),
        ("{from: 0, to: 1, steps: 50}", [0, 0.5, 1, 1]),
        ("{from: 1, to: 0, shape: Cosine}", [1, 0.5 + 0.5**1.5, 0, 0]),
        ("{from: 1, to: 1e-4, shape: exponential}", [1, 0.1, 1e-4, 1e-4]),
    ],
)
def test_schedules(rate, values):
    loaded = load(PPO, f"agent.learning_rate={rate}").agent.learning_rate
    assert [rate_at(loaded, step, 100) for step in (0, 25, 100, 200)] == pytest.approx(values)


@pytest.mark.parametrize("name", ["dqn", "DQN", "DQNAgent", "dqnagent"])
def test_type_names_ignore_case_and_the_agent_suffix(name):
    loaded = load(PPO, f"agent.type={name}", "env.type=GYM", "network.activation=Tanh")
    assert (loaded.agent.type, loaded.env.type, loaded.network.activation) == ("DQN", "Gym", "tanh")


def test_numbers_in_scientific_notation_and_with_underscores():
    text = with_kwargs("{a: 1e6, b: 100_000, c: [1e-4]}") + "schedule: {total_steps: 1e6}"
    loaded = load(text, "agent.learning_rate=1e-4", "network.hidden=[1e2, 1_0]", "env.kwargs.d=2e3")
    counts = loaded.schedule.total_steps, loaded.network.hidden, loaded.agent.learning_rate
    assert repr(counts) == "(1000000, (100, 10), 0.0001)"
    assert repr(loaded.env.kwargs) == "{'a': 1000000.0, 'b': 100000, 'c': [0.0001], 'd': 2000.0}"


def test_no_is_false_where_the_key_has_a_type_and_ambiguous_elsewhere():
    env = load(PPO, "env.normalize_observation=no", "env.normalize_reward=On").env
    assert env.normalize_observation is False and env.normalize_reward is True
    assert load(with_kwargs("{mode: 'off', slip: false}")).env.kwargs == {"mode": "off", "slip": False}
    mode, slippery = error_of(with_kwargs("{mode: off, is_slippery: [no]}")).splitlines()
    assert "line 4: env.kwargs.mode" in mode and 'write false for a truth value or "off"' in mode
    assert "env.kwargs.is_slippery: no is ambiguous" in slippery


def test_a_misspelt_key_gets_the_nearest_name_in_a_file_and_in_set():
    in_set, in_file = error_of(PPO + "schedule:\n  total_step: 5", "agent.learnin_rate=1").splitlines()
    assert in_set.startswith("--set: agent.learnin_rate: unknown key; did you mean 'learning_rate'?")
    assert in_file.startswith(
        "preset.yaml, line 4: schedule.total_step: unknown key; did you mean 'total_steps'"
    )


def test_all_errors_come_at_once_each_from_its_own_file():
    write("base.yaml", "network:\n  activation: rellu\n")
    text = "extends: base.yaml\nenv: {level: CartPol-v1}\nagent:\n  type: DQN\n  discount: 2\nshedule: {}"
    expected = [
        ("base.yaml, line 2: network.activation", "did you mean 'relu'"),
        ("preset.yaml, line 2: env.level", "did you mean 'CartPole-v1'"),
        ("preset.yaml, line 5: agent.discount", "less than or equal to 1, not 2"),
        ("preset.yaml, line 6: shedule", "did you mean 'schedule'"),
    ]
    for line, (place, advice) in zip(error_of(text).splitlines(), expected, strict=True):
        assert place in line and advice in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: {path: log.csv}\n", "agent.type: this key is required"),
        (ENV + "agent:\n  type:", "line 3: agent.type: this key is required"),
        ("agent: {type: PPO}", "env.level: this key is required"),
        (ENV + "agent: ppo", "line 2: agent: expected keys and values, such as {type: PPO}"),
        (ENV + "agent: {type: PPPO}", "line 2: agent.type: unknown agent 'PPPO'; did you mean 'PPO'?"),
        (ENV + "agent: {Type: PPO}", "line 2: agent.Type: keys are in lower case; write 'type'"),
        (ENV + "agent: {type: SAC}", "cannot take this environment's discrete actions. Agents that can:"),
        (PPO + "Schedule: {}", "line 3: Schedule: keys are in lower case"),
        (PPO + "extends: cartpole_pp", "line 3: extends: there is no preset"),
        (PPO + "memory: {capacity: 5}", "line 3: memory: PPO learns from its latest rollout"),
        (DQN + "exploration: {type: Gaussian}", "line 3: exploration.type: DQN gives"),
        (DQN + "exploration:\n  epsilon: 0,1", "line 4: exploration.epsilon: expected a number, not 0,1;"),
        (DQN + "exploration:\n  epsilon: {form: 1, to: 0}", "epsilon.form: unknown key; did you mean 'from'"),
        (PPO + "schedule:\n  total_steps: 100,000", "thousands with an underscore"),
        (PPO + "schedule: {total_steps: 100.000}", "100.000 is ambiguous; write 100 or 100_000"),
        (PPO + "schedule: {total_steps: 1.5}", "line 3: schedule.total_steps: expected a valid integer"),
        (PPO + "schedule: {total_steps: true}", "expected a number, not true"),
        (PPO + "expect: {min_return: .nan}", "expected a finite number"),
        (PPO + "network: {hidden: 64}", "network.hidden: expected a list"),
        (PPO + "seed: -1", "line 3: seed: expected greater than or equal to 0"),
        (with_kwargs("{gravity: 9 81}"), "env.kwargs.gravity: 9 81 is ambiguous"),
        (PPO.replace("v1", "v1, kwargs: {g: 1}"), "line 1: env.kwargs: making the environment failed"),
        (PPO.replace("v1", "v1, evaluation_kwargs: {g: 1}"), "env.evaluation_kwargs: making the environment"),
        (
            "env: {level: FrozenLake-v1, evaluation_kwargs: {map_name: 8x8}}\nagent: {type: PPO}",
            "line 1: env.evaluation_kwargs: The spaces differ",
        ),
    ],
)
def test_an_error_names_its_cause(text, message):
    assert message in error_of(text)


def test_set_cannot_put_a_preset_above_the_file():
    assert "only a preset can extend" in error_of(PPO, "extends=cartpole_ppo")


def test_an_expression_as_a_type_is_not_run():
    assert "unknown agent" in error_of(ENV + "agent:\n  type: __import__('os').mkdir('ran')")
    assert not Path("ran").exists()


def test_an_old_level_gets_one_line_with_the_current_id():
    (line,) = error_of(PPO, "env.level=LunarLander-v2").splitlines()
    assert "LunarLander-v3" in line


def test_zero_is_not_taken_for_unset():
    zeros = "agent.clip_range", "schedule.evaluate_every", "schedule.checkpoint_every", "expect.min_return"
    resolved = load(PPO + "seed: 0", *(f"{key}=0" for key in zeros)).to_preset()
    assert [resolved[section][key] for section, key in (zero.split(".") for zero in zeros)] == [0] * 4
    assert resolved["seed"] == 0
    assert overrides_from(("seed=5",), seed=0) == {"seed": 0}


def test_a_gradient_bound_of_zero_stops_learning():
    agent = make_agent(tiny(agent__max_gradient_norm=0, compute__compile="eager", schedule__total_steps=48))
    before = agent.q.flat.numpy()
    assert agent.improve().updates
    np.testing.assert_array_equal(agent.q.flat.numpy(), before)


def assert_round_trip(loaded):
    text = to_yaml(loaded.to_preset())
    again = load(text)
    assert again.to_preset() == loaded.to_preset()
    assert to_yaml(again.to_preset()) == text


fractions = st.floats(1e-12, 1)
counts = st.integers(1, 10**12)
shapes = st.sampled_from(["linear", "cosine", "exponential"])
schedules = st.fixed_dictionaries(
    {"from": fractions, "to": fractions}, optional={"steps": counts, "shape": shapes}
)
values = st.sampled_from(["no", "1e3", "0,5", None, True, 100.0]) | st.text() | st.floats(allow_nan=False)
changes = st.fixed_dictionaries(
    {"agent.type": st.sampled_from(["dqn", "PPO"])},
    optional={
        "seed": st.integers(0, 2**64),
        "env.kwargs": st.dictionaries(st.text(), values | st.lists(values, max_size=3), max_size=3),
        "env.normalize_reward": st.booleans(),
        "agent.learning_rate": fractions | schedules,
        "agent.max_gradient_norm": st.none() | fractions,
        "network.hidden": st.lists(st.integers(1, 999), max_size=30),
        "schedule.total_steps": st.integers(10**4, 10**12),
    },
)


@given(changes)
def test_a_resolved_preset_reads_back_the_same(overrides):
    assert_round_trip(load_preset({"env": {"level": LEVEL}}, overrides=overrides))


def with_its_extra(name):
    extra = {"control": "control", "lunarlander": "box2d"}.get(name.partition("_")[0])
    return needing(extra, name) if extra else name


@pytest.mark.parametrize("name", [with_its_extra(name) for name in bundled_presets()])
def test_a_bundled_preset_loads_and_reads_back_the_same(name):
    assert bundled_presets()[name].read_text("utf-8").startswith("# ")
    assert_round_trip(load_preset(name))
