"""Actions with parts, and sets, through the whole product. The environments raise on any wrong action."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import structured
from exporting import FILE, onnx_session, scrambled
from gymnasium import spaces
from marks import slow
from running import RAW_UNITS, make_agent, rows, same_weights, tiny, train
from structured import Machines, selecting

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.environments.probe import dry_run
from coachlite.environments.spaces.masks import encode_mask
from coachlite.environments.spaces.nesting import at, leaves
from coachlite.errors import RunError
from coachlite.experiments.export.formats import ONNX, SavedModel
from coachlite.experiments.export.write import write

GRAPH = {"compute.compile": "graph"}  # quicker to compile
RECURRENT = {"network.recurrent": True, "network.recurrent_size": 4, "network.sequence_steps": 4}
CANNOT_SELECT = {"NEC", "BCQ", "CQL"}


def machines(**kwargs):
    return {"env.level": "structured:Machines", "env.kwargs": kwargs}


def jobs(**kwargs):
    return {"env.level": "structured:Jobs", "env.kwargs": kwargs}


def choosing(**kwargs):
    return jobs() | selecting(**kwargs)


def env_of(overrides):
    return getattr(structured, overrides["env.level"].partition(":")[2])(**overrides["env.kwargs"])


def preset_for(name, overrides):
    """An offline agent learns from a trace of random play."""
    if not AGENTS.find(name)[1].learns_offline:
        return tiny(name) | overrides
    make_agent(tiny("PPO") | overrides).evaluate(12, baselines=["random"], trace="trace.csv")
    return tiny(name) | overrides | {"dataset": {"path": "trace.csv", "policy": "random"}}


def episode(env, act, seed=0):
    (observation, info), actions = env.reset(seed=seed), []
    for _ in range(7):
        actions.append(
            act(observation, info.get("action_mask", getattr(env, "action_masks", lambda: None)()))
        )
        observation, _, _, _, info = env.step(actions[-1])
    return np.array([spaces.flatten(env.action_space, action) for action in actions])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        slow("PPO", machines(actions="nested") | {"env.num_envs": 2, "env.num_workers": 1} | GRAPH),
        slow("PPO", machines(masks="method") | RECURRENT | GRAPH),
        slow("KLPenaltyPPO", machines(masks="observation") | GRAPH),
        slow("ActorCritic", machines(actions="choices") | GRAPH),
        slow("PolicyGradient", choosing(actions="pair", items="dict", stack=False) | GRAPH),
        slow("TD3", machines(actions="boxes") | GRAPH),
        slow("PPO", choosing(masks="observation", beside="set") | RECURRENT | GRAPH),
        slow("PPO", choosing(beside="image") | GRAPH),
        slow("DQN", choosing(masks="info", most=6) | {"env.num_envs": 2, "env.num_workers": 1}),
        slow("Rainbow", choosing(masks="method", items="tuple") | {"env.num_envs": 2} | GRAPH),
        slow("BootstrappedDQN", choosing() | {"agent.prior_scale": 1} | GRAPH),
        slow("PQN", choosing() | {"exploration.distillation": {"weight": 1}} | GRAPH),
        slow("SAC", jobs(actions="box", beside=None) | GRAPH),
        slow("BC", choosing(actions="pair", items="dict", masks="info", beside="set") | GRAPH),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value["env.kwargs"].values())),
)
def test_resumes_exactly_and_loads_the_same_policy(name, overrides):
    preset = preset_for(name, overrides) | {"schedule.total_steps": 192, "schedule.checkpoint_every": 100}
    agent = make_agent(preset, run_dir="whole")
    assert agent.improve().updates
    shutil.copytree("whole", "cut")
    shutil.rmtree("cut/checkpoints/step-000000192")
    assert train(preset, "cut", resume=True).exact_resume
    assert same_weights("whole", "cut")
    assert rows("cut") == rows("whole")
    loaded, env = coachlite.load_policy("whole"), env_of(overrides)
    assert np.array_equal(episode(env, loaded.act), episode(env, agent.current_policy().act))
    episode(env, lambda *seen: loaded.act(*seen, deterministic=False))


@pytest.mark.parametrize("name", [name for name in AGENTS.names() if name not in ("PPO", "DQN", "SAC")])
@pytest.mark.slow
def test_every_agent_learns_from_a_set_and_selects_an_item_or_names_those_that_can(name):
    is_discrete = "discrete" in AGENTS.find(name)[1].action_kinds
    overrides = choosing() if is_discrete else jobs(actions="box")
    if name in CANNOT_SELECT:
        with pytest.raises(coachlite.PresetError, match=r"scores each item.* Agents that can: .*(DQN|BC)"):
            make_agent(preset_for(name, overrides))
        Path("trace.csv").unlink(missing_ok=True)
        overrides = jobs(actions="one")
    steps = 2 if AGENTS.find(name)[1].learns_offline else 40
    brief = {"schedule.total_steps": steps, "schedule.evaluation_episodes": 0, "compute.compile": "eager"}
    assert train(preset_for(name, overrides) | brief).updates
    episode(env_of(overrides), coachlite.load_policy("run").act)


@pytest.mark.parametrize("mode", [slow("NEXT_STEP"), "SAME_STEP", slow("DISABLED")])
@pytest.mark.parametrize(
    "overrides",
    [
        machines(actions="nested"),
        machines(masks="method"),
        choosing(masks="info", items="dict"),
        choosing(masks="observation", beside="set"),
    ],
)
def test_a_batched_environment_gets_its_own_structure(overrides, mode):
    kwargs = overrides["env.kwargs"] | {"task": overrides["env.level"].partition(":")[2], "mode": mode}
    batched = {"env.level": "structured:vector", "env.kwargs": kwargs, "env.batched": True, "env.num_envs": 3}
    preset = tiny("PPO") | overrides | batched | {"schedule.heatup_steps": 48, "schedule.total_steps": 48}
    dry_run(coachlite.load_preset(preset))
    larger = {"env.max_items": 5, "env.evaluation_kwargs": {"most": 9}} if "selects" in kwargs else {}
    agent = make_agent(preset | larger | {"agent.rollout_steps_per_env": 16}, run_dir="run")
    assert agent.improve().steps == 48
    assert len(agent.evaluate(4, baselines=["random"]).baselines[0].returns) == 4


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    """A run on sets of at most five."""
    run = tmp_path_factory.mktemp("chooser") / "run"
    train(tiny("PPO") | choosing(actions="pair", masks="info") | GRAPH | {"env.max_items": 5}, run)
    return run


def test_a_stored_policy_acts_on_larger_sets_without_tensorflow(chooser, cli):
    script = (
        "import sys, coachlite\n"
        "observation = {'jobs': [[1000.0, 1000.0 + n % 7] for n in range(300)], 'clock': [0]}\n"
        "action = coachlite.load_policy(sys.argv[1]).act(observation, [False] * 250 + [True] * 50)\n"
        "assert action['machine'] > 250 and 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, chooser], check=True)
    larger = ["--set", "env.kwargs.most=90", "--set", "schedule.evaluation_envs=3", "--episodes", "3"]
    result = json.loads(
        cli("evaluate", chooser, *larger, "--baseline", "random", "--baseline", chooser, "--json").out
    )
    assert result["baselines"][1]["difference"] == 0
    assert "env.max_items is 5" in cli("evaluate", chooser, *larger, "--trace", "t.csv", status=2).err
    cli("evaluate", chooser, *larger, "--trace", "t.csv", "--set", "env.max_items=90")


def test_predict_takes_one_observation_or_what_a_vector_environment_gives(chooser):
    policy, vector = (
        coachlite.load_policy(chooser),
        structured.vector(4, "Jobs", actions="pair", masks="info", selects=True, most=8),
    )
    observations, info = vector.reset(seed=0)
    actions, _ = policy.predict(observations, action_masks=info["action_mask"], deterministic=True)
    for row, mask in enumerate(info["action_mask"]):
        one = {key: values[row] for key, values in observations.items()}
        action, _ = policy.predict(one, action_masks=mask, deterministic=True)
        assert action["machine"] == actions["machine"][row]
        assert action["speed"] == pytest.approx(actions["speed"][row], abs=1e-5)
    vector.step(actions)


@pytest.mark.parametrize(
    "overrides", [jobs(beside=None), jobs(beside=None, items="dict", stack=False), machines()]
)
def test_predict_tells_a_batch_from_one_set_and_takes_the_masks_of_a_vector_environment(overrides):
    policy = make_agent(tiny("PPO") | overrides).current_policy()
    vector = structured.vector(3, overrides["env.level"].partition(":")[2], **overrides["env.kwargs"])
    observations, info = vector.reset(seed=0)
    for _ in range(6):
        observations, *_, info = vector.step(
            policy.predict(observations, action_masks=info.get("action_mask"))[0]
        )
    episode(env_of(overrides), lambda seen, mask: policy.predict(seen, action_masks=mask)[0])


@pytest.mark.slow
def test_baselines_play_actions_with_parts(chooser):
    def rule(observation, action_mask):
        assert len(action_mask["machine"]) == len(observation["jobs"])
        return {"machine": 1 + int(np.argmax([*action_mask["machine"], 0])), "speed": [5, 0]}

    agent = make_agent(None, run_dir=chooser, evaluate=True)
    ruled, constant = agent.evaluate(2, baselines=[rule, "constant"]).baselines
    assert ruled.mean_return == constant.mean_return == 35
    assert json.loads(json.dumps(constant.action))["speed"][0] == 5
    with pytest.raises(RunError, match="outside the action space"):
        agent.evaluate(1, baselines=[lambda observation: {"machine": 1}])


def test_a_trace_and_a_recording_read_back_as_what_the_agent_saw(chooser, cli):
    cli("collect", chooser, "--episodes", "4", "--epsilon", "0.5", "-o", "recorded")
    cli("evaluate", chooser, "--episodes", "4", "--trace", "trace.csv")
    cli("plot", "trace.csv", "-o", "trace.png")
    assert "obs_1 (jobs 0 present),obs_2 (jobs 0 0)" in Path("trace.csv").read_text()
    env = choosing(actions="pair", masks="info") | {"env.max_items": 7}
    for path, section in (("recorded", env), ("recorded", {}), ("trace.csv", env)):
        parameters = coachlite.load_preset({"agent": {"type": "BC"}, "dataset": {"path": path}, **section})
        steps, observations = parameters.data.steps, parameters.spaces.observations
        assert (len(steps["action"]), parameters.spaces.actions.selects) == (28, ["jobs"])
        present, slots = (
            observations.present(steps["observation"], ["jobs"]),
            observations.slots(steps["observation"]),
        )
        assert (slots[present][:, 1:] >= 990).all()
        assert not slots[~present].any()
        assert steps["action_mask"][np.arange(28), steps["action"][:, 0].astype(int)].all()
        assert steps["action_mask"].sum(1).tolist() == np.maximum(present.sum(1) - 1, 1).tolist()
        assert steps["reward"] == pytest.approx(2.5 + 2.5 * steps["action"][:, 1], abs=1e-5)
    other = {"agent": {"type": "BC"}, "dataset": {"path": "recorded"}, **env, "env.kwargs.actions": "one"}
    with pytest.raises(coachlite.PresetError, match="does not fit the spaces: its actions are"):
        coachlite.load_preset(other)
    with pytest.raises(coachlite.PresetError, match=r"env\.max_items is 2"):
        coachlite.load_preset(
            {
                "agent": {"type": "BC"},
                "dataset": {"path": "trace.csv"},
                **env,
                "env.max_items": 2,
                "env.kwargs.most": 2,
            }
        )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("0,0,0,0,1,5,5,1", "column obs_4: expected a 1 for an item, or 0 once there are no more"),
        ("0,1,5,5,0,0,0,2", "column action: expected the index of one of this step's items"),
        ("0,1,5,5,0,0,1", "1 are needed, and then 3 for each slot"),
    ],
)
def test_a_log_that_does_not_fit_its_sets_is_refused(cells, message):
    header = ",".join(f"obs_{index}" for index in range(cells.count(",")))
    Path("log.csv").write_text(f"episode,{header},action,reward,terminated\n0,{cells},0,1\n")
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset({"agent": {"type": "BC"}, "dataset": {"path": "log.csv"}, **choosing()})


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [machines(actions="nested"), choosing(items="dict", beside="set", stack=False)]
)
def test_a_clone_of_a_recording_is_estimated_and_starts_ppo(overrides, cli):
    train(tiny("PPO") | overrides | GRAPH | {"schedule.total_steps": 640}, "first")
    cli("diagnose", "first")
    cli("collect", "first", "--episodes", "12", "--stochastic", "-o", "recorded")
    train(tiny("BC") | overrides | GRAPH | {"dataset": {"path": "recorded"}}, "clone")
    options = "--horizon", "2", "--stochastic", "--unreliable"
    assert "fqe" in cli("estimate", "clone", "--dataset", "recorded", *options).out
    started, env = make_agent(tiny("PPO") | overrides, init_from="clone"), env_of(overrides)
    assert episode(env, started.current_policy().act) == pytest.approx(
        episode(env, coachlite.load_policy("clone").act), abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        slow("PPO", machines(actions="nested")),
        ("PPO", choosing(actions="pair", items="dict", masks="info", beside="set")),
        slow("PPO", machines(actions="choices", masks="observation")),
        slow("SAC", machines(actions="boxes")),
        slow("SAC", jobs(actions="box", beside=None, items="tuple")),
        slow("PPO", choosing(masks="observation") | RECURRENT),
        slow("PPO", choosing(beside="image") | {"env.filters.grey": True}),
        slow("Rainbow", choosing(items="dict")),
        slow("DQN", choosing() | {"network.torso": "structured:clock_torso"}),
        slow("BootstrappedDQN", choosing() | {"agent.prior_scale": 1}),
    ],
)
def test_an_export_gives_the_same_actions_on_sets_of_any_size(name, overrides):
    agent = scrambled(
        name, **overrides | {"env.max_items": 5} if "Jobs" in overrides["env.level"] else overrides
    )
    ports = {port["name"]: port["dtype"] for port in write(agent, FILE, ONNX())["inputs"]}
    session, policy = onnx_session(), agent.current_policy()
    larger = {"most": 11} if overrides["env.kwargs"].get("selects") else {}
    env, state = env_of(overrides | {"env.kwargs": overrides["env.kwargs"] | larger}), np.zeros(8)

    def act(observation, mask):
        nonlocal state
        own = observation.get("action_mask") if mask is None and isinstance(observation, dict) else mask
        given = {
            "state": state,
            "action_mask": own if larger else agent.spaces.masked and encode_mask(agent.spaces.actions, own),
        }
        for path, leaf in leaves(env.observation_space):
            name, value = "_".join(["observation", *path]), at(observation, path)
            for inner, _ in leaves(getattr(leaf, "feature_space", leaf)):
                column = given["_".join([name, *map(str, inner)])] = at(value, inner)
                given[f"{name}_length"] = len(column)
        results = session.run(None, {name: np.array([given[name]], dtype) for name, dtype in ports.items()})
        action, state = policy.act(observation, mask), results[-1][0]
        for (path, _), result in zip(leaves(env.action_space), results, strict=False):
            np.testing.assert_allclose(result[0], at(action, path), rtol=1e-4, atol=1e-4)
        return action

    for seed in range(3):
        episode(env, act, seed)


@pytest.mark.slow
def test_a_saved_model_takes_sets_too():
    agent = scrambled("PPO", **choosing(actions="pair", masks="info"))
    assert [port["name"] for port in write(agent, Path("model"), SavedModel())["outputs"]] == [
        "action_speed",
        "action_machine",
    ]


def test_training_stops_at_a_set_of_more_than_max_items():
    with pytest.raises((RunError, coachlite.PresetError), match=r"items, but env\.max_items is 3"):
        train(tiny("PPO") | choosing() | {"env.max_items": 3})


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("SAC", machines(), "Agents that can: .*PPO"),
        ("DQN", machines(actions="choices"), "Agents that can: .*PPO"),
        ("NEC", choosing(), "scores each item.* Agents that can: .*DQN"),
        ("PPO", choosing() | {"env.frame_skip": 2}, "repeat an index"),
        ("PPO", jobs() | {"env.filters.frame_stack": 2}, r"cannot stack observation\['jobs'\]"),
        ("PPO", jobs() | {"network.torso": "dense"}, "use set"),
        ("PPO", machines() | {"network.torso": "set"}, "needs a Sequence"),
        ("PPO", jobs() | {"env.max_items": 1e9}, "past the limit"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(name, overrides, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny(name) | overrides)


def test_keys_for_sets_are_spoken_of_where_they_are_missing_or_idle(caplog):
    caplog.set_level("INFO", "coachlite")
    coachlite.load_preset(tiny("PPO") | jobs())
    coachlite.load_preset(tiny("PPO") | machines() | {"env.max_items": 5})
    assert "set env.action_selects to jobs" in caplog.text
    assert "env.max_items has no effect" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "agent"), [(machines(), "PPO"), (choosing(), "DQN"), (jobs(actions="box"), "SAC")]
)
def test_auto_plans_for_them(overrides, agent):
    assert coachlite.load_preset(overrides | {"schedule.total_steps": 5000}).agent.type == agent


def test_default_widths_allow_for_sets():
    """Padding is no input, and a layer that scores items runs once for each."""
    for name, overrides in (("SAC", jobs(actions="box")), ("DQN", choosing() | RAW_UNITS)):
        assert coachlite.load_preset(overrides | {"agent.type": name}).network.hidden == (64, 64)


def test_wrappers_stand_before_actions_with_parts():
    wrapped = {"env.wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"], "env.frame_skip": 2}
    agent = make_agent(tiny("PPO") | machines(actions="nested") | wrapped)
    assert Machines("nested").action_space.contains(agent.env.default_action)
    assert agent.evaluate(2).mean_return
