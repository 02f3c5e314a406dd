"""Masks from a method or from the observation count as those in `info` do."""

import dataclasses
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from as_written import FirstTwoActions, Masked
from exporting import assert_plays_alike, scrambled
from running import make_agent, random_log, same_weights, train
from stopping import assert_same_run, brief, environment_only, resume, train_until

import coachlite
from coachlite.environments.probe import dry_run
from coachlite.environments.strictness import warn_once

LEVEL = "as_written:Masked"
OBSERVED = {"via": ["observation"]}


@pytest.fixture(autouse=True)
def nothing_forbidden_yet():
    Masked.forbidden_taken = 0


@pytest.mark.parametrize(
    ("level", "kwargs", "env"),
    [
        (LEVEL, {}, {}),
        (LEVEL, {"dimensions": 2}, {}),
        (LEVEL, {}, {"frame_skip": 3}),
        ("AsWrittenMasked-v0", {}, {"wrappers": [{"type": "gymnasium.wrappers:RecordEpisodeStatistics"}]}),
        (LEVEL, {"via": []}, {"wrappers": [{"type": "as_written:Masker"}]}),
        (LEVEL, OBSERVED, {}),
        (LEVEL, OBSERVED, {"wrappers": [{"type": "gymnasium.wrappers:FlattenObservation"}]}),
        (LEVEL, OBSERVED | {"declared": None}, {}),
        (LEVEL, OBSERVED, {"frame_skip": 3, "filters": {"frame_stack": 2}}),
        (LEVEL, OBSERVED | {"dimensions": 2, "declared": "tuple"}, {"filters": {"frame_stack": 3}}),
    ],
)
def test_random_play_takes_no_forbidden_action(level, kwargs, env):
    dry_run(environment_only(level, kwargs=kwargs, **env))
    assert Masked.forbidden_taken == 0
    dry_run(environment_only(level, kwargs=kwargs, action_mask="info", **env))
    assert Masked.forbidden_taken > 20


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_a_method_trains_just_as_info_does(agent):
    train(brief(agent, LEVEL), "method")
    train(brief(agent, "as_written:MaskedByInfo"), "info")
    assert same_weights("method", "info")
    assert Masked.forbidden_taken == 0


@pytest.mark.parametrize(
    ("kwargs", "name"), [({}, "action_masks()"), (OBSERVED, "observation['action_mask']")]
)
def test_a_mask_of_the_wrong_size_is_refused(kwargs, name, caplog):
    env, fault = (
        {"kwargs": kwargs, "wrappers": [{"type": "as_written:FirstTwoActions"}]},
        f"{name} has 3 entries for 2",
    )
    with pytest.raises(coachlite.PresetError, match=re.escape(fault)):
        environment_only(LEVEL, **env)
    assert not environment_only(LEVEL, action_mask="info", **env).spaces.masked
    assert not caplog.text
    warn_once.cache_clear()
    assert not environment_only(LEVEL, strict=False, **env).spaces.masked
    assert fault in caplog.text


def test_masks_that_are_no_method_are_refused_unless_others_serve(monkeypatch):
    monkeypatch.setattr(Masked, "action_masks", np.ones(3), raising=False)
    with pytest.raises(coachlite.PresetError, match="action_masks is not a method without arguments"):
        environment_only(LEVEL, kwargs={"via": []})
    assert environment_only(LEVEL, kwargs=OBSERVED).spaces.masked


def copies(num_envs, actions=3):
    wrap = FirstTwoActions if actions == 2 else gymnasium.Wrapper
    return gymnasium.vector.SyncVectorEnv([lambda: wrap(Masked())] * num_envs)


def test_a_batched_environments_masks_are_obeyed_or_refused():
    with pytest.raises(coachlite.PresetError, match="3 entries for 2 choices"):
        environment_only(f"{__name__}:copies", batched=True, kwargs={"actions": 2})
    parameters = coachlite.load_preset(brief("PPO", f"{__name__}:copies", env__batched=True))
    # As for a policy that learned from a dataset without masks.
    unmasked = parameters.replace(spaces=dataclasses.replace(parameters.spaces, masked=False))
    assert coachlite.create_agent(None, unmasked).evaluate(10, deterministic=False).episodes == 10
    assert Masked.forbidden_taken == 0


def play(policy, env, episodes=10):
    for seed in range(episodes):
        (observation, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            observation, _, over, _, _ = env.step(policy.act(observation))


@pytest.mark.parametrize("via", [["observation"], ["observation", "method"]])
def test_a_run_resumes_and_its_policy_reads_the_mask_in_the_observation(via):
    preset = brief("DQN", LEVEL, env__kwargs={"via": via})
    train(preset, "whole")
    train_until(37, preset)
    resume()
    assert_same_run("run", "whole")
    play(coachlite.load_policy("run"), Masked(via))
    assert Masked.forbidden_taken == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kwargs", "frames", "has_input"),
    [
        ({}, 1, True),
        (OBSERVED | {"declared": None}, 1, True),
        (OBSERVED | {"declared": "float"}, 1, False),
        (OBSERVED | {"declared": "choices"}, 1, False),
        (OBSERVED | {"declared": "tuple", "dimensions": 2}, 2, False),
    ],
)
def test_an_export_takes_no_forbidden_action(kwargs, frames, has_input):
    agent = scrambled("PPO", LEVEL, env__kwargs=kwargs, env__filters={"frame_stack": frames})
    metadata, _ = assert_plays_alike(agent, Masked(**kwargs) if frames > 1 else None, episodes=6)
    assert ("action_mask" in [port["name"] for port in metadata["inputs"]]) == has_input
    assert Masked.forbidden_taken == 0


def test_a_policy_takes_the_newest_mask_of_stacked_frames():
    agent = scrambled("DQN", LEVEL, env__kwargs=OBSERVED, env__filters={"frame_stack": 3})
    play(agent.current_policy(), agent.env)
    assert Masked.forbidden_taken == 0


@pytest.mark.slow
@pytest.mark.parametrize("via", ["method", "observation"])
def test_a_run_from_before_these_masks_goes_on_ignoring_them(via):
    preset = brief("DQN", LEVEL, env__kwargs={"via": [via]})
    train(preset, "whole", overrides={"env.action_mask": "info"})
    train_until(37, preset, overrides={"env.action_mask": "info"})
    stored = Path("run/preset.yaml")
    stored.write_text(stored.read_text().replace("  action_mask: info\n", ""))
    assert "action_mask" not in stored.read_text()
    train(preset, resume=True)
    assert_same_run("run", "whole")
    Masked.forbidden_taken = 0
    play(coachlite.load_policy("run"), Masked([via]))
    assert Masked.forbidden_taken


def test_a_dataset_gives_the_masks_in_its_observations():
    preset = brief("DQN", LEVEL, env__kwargs=OBSERVED)
    log = Path(random_log(preset))
    lines = [line.split(",") for line in log.read_text().splitlines()]
    kept = [index for index, name in enumerate(lines[0]) if not name.startswith("action_mask")]
    log.write_text("\n".join(",".join(line[index] for index in kept) for line in lines))
    columns = coachlite.load_preset(preset | {"dataset": {"path": str(log)}}).data.steps
    assert np.array_equal(columns["action_mask"], columns["observation"][:, 2:])


@pytest.mark.parametrize("level", [LEVEL, "as_written:MaskedByInfo"])
def test_a_policy_from_a_dataset_without_masks_obeys_the_environments(level):
    log = random_log(brief("DQN", LEVEL, env__action_mask="info"))
    small = {"schedule": {"total_steps": 2}, "compute": {"compile": "eager"}, "network": {"hidden": [4]}}
    train({"dataset": {"path": log}, "agent": {"type": "BC"}} | small)
    agent = make_agent(None, run_dir="run", evaluate=True, overrides={"env.level": level})
    Masked.forbidden_taken = 0
    assert agent.evaluate(10, deterministic=False).episodes == 10
    assert Masked.forbidden_taken == 0
