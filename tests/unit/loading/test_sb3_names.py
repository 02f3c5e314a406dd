"""The errors that Stable-Baselines3's and RL Zoo's keys get, and the page that lists them."""

import re

import pytest
from preset_texts import DQN, ENV, PPO, error_of, load
from running import TESTS

from coachlite.config.dataset import DatasetSettings
from coachlite.config.sb3_names import EQUIVALENTS, WITHOUT_EQUIVALENT, sb3_hint
from coachlite.config.sections import PLAIN_SECTIONS, SECTIONS
from coachlite.config.settings import models_in
from coachlite.loading.registries import REGISTRIES, class_named
from coachlite.loading.validation import TOP_LEVEL_KEYS

SAC = "env: {level: Pendulum-v1}\nagent: {type: SAC}\n"
PAGE = (TESTS.parent / "docs/stable-baselines3.md").read_text("utf-8")
COMMONEST = {
    "gamma": "agent.discount",
    "n_steps": "agent.rollout_steps_per_env",
    "n_epochs": "agent.epochs",
    "ent_coef": "agent.entropy_weight",
    "tau": "agent.target_update_rate",
    "buffer_size": "memory.capacity",
    "learning_starts": "schedule.heatup_steps",
    "train_freq": "agent.train_every",
    "gradient_steps": "agent.updates_per_train",
    "net_arch": "network.hidden",
    "n_envs": "env.num_envs",
    "n_timesteps": "schedule.total_steps",
}


def keys_of(section, model):
    for name, field in model.model_fields.items():
        yield (key := f"{section}.{field.alias or name}")
        for inner in models_in(field.annotation):
            yield from keys_of(key, inner)


@pytest.fixture(scope="module")
def real_keys():
    models = [*PLAIN_SECTIONS.items(), ("dataset", DatasetSettings)]
    for section, registry in REGISTRIES.items():
        classes = [class_named(section, name) for name in registry.built_in]
        models += [(section, cls.Settings) for cls in classes]
        models += [("network", cls.NetworkSettings) for cls in classes if section == "agent"]
    return {*TOP_LEVEL_KEYS, *(key for section, model in models for key in keys_of(section, model))}


def dotted_keys_in(text):
    return set(re.findall(rf"\b(?:{'|'.join(SECTIONS)})(?:\.\w+)+", text))


@pytest.mark.parametrize("section", ["", "env.filters.", *(f"{name}." for name in SECTIONS)])
def test_a_key_is_translated_in_any_section(section):
    lines = error_of(PPO, *(f"{section}{name}=1" for name in COMMONEST)).splitlines()
    for name, ours in COMMONEST.items():
        (line,) = (line for line in lines if line.startswith(f"--set: {section}{name}: "))
        assert f"Stable-Baselines3's {name} is {ours}" in line and "did you mean" not in line


@pytest.mark.parametrize(
    ("preset", "name", "expected", "other"),
    [
        (PPO, "n_steps", "is agent.rollout_steps_per_env", "replay"),
        (DQN, "n_steps", "is agent.n_step", "rollout"),
        (SAC, "ent_coef", "is agent.initial_temperature", "entropy_weight"),
        (SAC, "tau", "is agent.target_update_rate.", "DQN"),
        (DQN, "target_update_interval", "multiply by agent.updates_per_train / agent.train_every", "SAC"),
        (DQN, "train_freq", "multiply by env.num_envs", "not with"),
        (DQN, "n_epochs", "is agent.epochs, but not with this agent.type. The keys here are", "did you"),
        (PPO, "use_rms_prop", "has no equivalent", "did you"),
        (PPO, "use_sde", "is exploration.correlation", "no equivalent"),
        (SAC, "ent_coef", "agent.learn_temperature false", "entropy_weight"),
        (SAC, "qf_learning_rate", "is agent.critic_learning_rate.", "not with"),
        (SAC, "target_kl", "is agent.target_kl, but not with this agent.type", "did you"),
    ],
)
def test_the_hint_suits_the_agent_and_gives_any_change_of_unit(preset, name, expected, other):
    message = error_of(preset, f"agent.{name}=1")
    assert expected in message and other not in message


def test_a_file_of_rl_zoo_is_translated_line_by_line():
    text = """CartPole-v1:
  n_envs: 8
  batch_size: 256
  policy_kwargs: "dict(log_std_init=-2, net_arch=dict(pi=[64], vf=[64]))"
"""
    message = error_of(text + PPO)
    assert "line 2: CartPole-v1.n_envs: Stable-Baselines3's n_envs is env.num_envs." in message
    assert "line 3: CartPole-v1.batch_size: Stable-Baselines3's batch_size is agent.batch_size." in message
    assert re.search(r"line 4: .*net_arch is network.hidden", message)
    assert re.search(r"line 4: .*vf is network.critic_hidden", message)
    assert re.search(r"line 4: .*log_std_init is agent.initial_log_std", message)


def test_keys_inside_policy_kwargs_and_in_a_search_are_translated():
    assert "net_arch is network.hidden" in error_of(PPO, "agent.policy_kwargs.net_arch=[8]")
    assert "gamma is agent.discount" in error_of(PPO + "search: {agent.gamma: {low: 0.9, high: 1}}")


def test_a_misspelt_section_is_not_taken_for_sb3():
    assert "Stable" not in error_of(PPO + "agents: {learning_rate: 0.1}")


def test_a_linear_schedule_of_rl_zoo_is_spelt_out():
    ours = error_of(PPO, "agent.learning_rate=lin_3e-4").partition("is the schedule ")[2]
    rate = load(ENV + f"agent: {{type: PPO, learning_rate: {ours}}}").agent.learning_rate
    assert (rate.start, rate.to) == (3e-4, 0)


def test_every_key_that_a_hint_or_the_page_names_exists(real_keys):
    hints = " ".join(sb3_hint((name,)) for name in [*EQUIVALENTS, *WITHOUT_EQUIVALENT])
    named = {key for ours in EQUIVALENTS.values() for key, _ in ours} | dotted_keys_in(hints + PAGE)
    assert len(named) > 50 and named - real_keys == set()


def test_the_page_agrees_with_the_hints():
    table = re.findall(r"^\| (`.*?) \| `(.*?)`", PAGE.partition("## Keys")[2], re.MULTILINE)
    listed = {name: ours for names, ours in table for name in re.findall(r"\w+", names)}
    assert COMMONEST.items() <= listed.items()
    assert listed == {name: EQUIVALENTS[name][0][0] for name in listed}
