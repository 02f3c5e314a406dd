"""Exported policies, run as their users run them, beside the live policy in the real environment."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import exported
import images
import numpy as np
import probes
import pytest
import tensorflow as tf
from exporting import FILE, assert_plays_alike, onnx_session, scrambled
from marks import slow, slow_except
from running import TESTS, tiny, train

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.env import FilterSettings
from coachlite.environments.wrappers.filters import DetachedFilters
from coachlite.experiments.export import graph
from coachlite.experiments.export.check import TOLERANCE
from coachlite.experiments.export.formats import ONNX, SavedModel
from coachlite.experiments.export.graph import filtered_image
from coachlite.experiments.export.write import write
from coachlite.policy.normalization import RunningMoments
from coachlite.policy.predictions import RecurrentPolicy, StochasticPolicy


def files_in(folder="."):
    return [path.name for path in Path(folder).iterdir()]


def names(ports):
    return [port["name"] for port in ports]


ONE_OF_EACH_OUTPUT = [
    *(f"{name}-discrete" for name in ("DQN", "C51", "QRDQN", "BootstrappedDQN", "DFP", "PPO", "BCQ")),
    *(f"{name}-continuous" for name in ("PPO", "SAC", "TD3", "NAF")),
]


def every_way_of_acting():
    for name in AGENTS.names():
        for kind in ("discrete", "continuous"):
            if kind in AGENTS.find(name)[1].action_kinds and name != "NEC":
                yield pytest.param(name, kind == "continuous", id=f"{name}-{kind}")


@pytest.mark.parametrize(("name", "continuous"), slow_except(every_way_of_acting(), *ONE_OF_EACH_OUTPUT))
def test_every_agent_exports_with_its_normalisation_and_its_masks_or_bounds(name, continuous):
    agent = scrambled(name, env__kwargs={"continuous": continuous}, env__normalize_observation=True)
    metadata, actions = assert_plays_alike(agent)
    assert names(metadata["inputs"]) == ["observation"] + ["action_mask"] * (not continuous)
    assert names(metadata["outputs"]) == ["action"]
    assert len(np.unique(actions, axis=0)) > 2


def test_nec_is_refused_with_the_reason():
    with pytest.raises(coachlite.PresetError, match=r"NEC cannot be exported: .* nearest .*load_policy"):
        write(scrambled("NEC"), FILE, ONNX())


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        ("matrix", "scalar"),
        slow("scalar", "matrix"),
        ("discrete", "whole"),
        slow("multi-discrete", "multi-binary"),
        ("image", "multi-discrete"),
        slow("whole", "half-bounded"),
        slow("multi-binary", "float32-max"),
    ],
)
def test_every_kind_of_space(observations, actions):
    kwargs = {"observations": observations, "actions": actions}
    assert_plays_alike(scrambled("PPO", "probes:Spaced", env__kwargs=kwargs))


def test_discrete_actions_keep_their_start():
    _, actions = assert_plays_alike(
        scrambled("PPO", "probes:Spaced", network__activation="tanh"), episodes=10
    )
    assert set(actions) == {-1, 0, 1}


def test_each_part_of_a_nested_observation_is_an_input():
    kwargs = {"observations": "nested", "actions": "box"}
    agent = scrambled("SAC", "probes:Spaced", env__kwargs=kwargs, env__normalize_observation=True)
    assert_plays_alike(agent)
    assert {each.name: (each.type, each.shape) for each in onnx_session().get_inputs()} == {
        "observation_inner_choices": ("tensor(int64)", ["batch", 2]),
        "observation_inner_image": ("tensor(uint8)", ["batch", 4, 4, 3]),
        "observation_pair_0": ("tensor(int64)", ["batch"]),
        "observation_pair_1": ("tensor(float)", ["batch", 2]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("file_format", [ONNX, SavedModel])
def test_keys_that_are_no_names_still_get_an_input_each(file_format):
    metadata = write(scrambled(level="exported:OddKeys"), Path("policy"), file_format())
    assert {port["name"]: port["meaning"].partition("[")[2] for port in metadata["inputs"]} == {
        "observation_arm_angle": "'Arm angle']",
        "observation_arm_angle_": "'arm/angle']",
        "observation_h_he": "'höhe']",
    }


def test_measurements_are_an_input():
    agent = scrambled("DFP", "goal_tasks:Shop", agent__goal=[1, 0.2])
    agent.moments.update(np.array([[0, 5], [3, -1]]))
    metadata, _ = assert_plays_alike(agent)
    assert names(metadata["inputs"]) == ["observation", "measurements"]


def test_noisy_dueling_layers_act_without_their_noise():
    assert_plays_alike(scrambled(network__noisy=True, network__dueling=True, env__normalize_observation=True))


def test_memory_and_earlier_frames_travel_in_the_state():
    agent = scrambled(
        "PPO",
        env__kwargs={"continuous": True},
        env__normalize_observation=True,
        env__filters={"frame_stack": 3},
        network__recurrent=True,
        network__recurrent_size=8,
    )
    metadata, _ = assert_plays_alike(agent, probes.Wander(continuous=True))
    assert names(metadata["inputs"]) == ["observation", "state"]
    assert names(metadata["outputs"]) == ["action", "next_state"]
    assert write(agent, Path("saved"), SavedModel())["inputs"] == metadata["inputs"]


@pytest.mark.parametrize(
    ("torso", "kwargs", "filters"),
    [
        (
            "nature",
            {"shape": [60, 50, 3]},
            {"crop": {"top": 3}, "grey": True, "resize": [36, 40], "frame_stack": 2},
        ),
        slow("impala", {"shape": [24, 36, 3], "mixed": True}, {"resize": [8, 9], "frame_stack": 2}),
        slow("images:Fused", {"mixed": True}, {}),
    ],
)
def test_images_go_in_as_the_camera_gives_them(torso, kwargs, filters):
    kwargs = kwargs | {"continuous": True}
    agent = scrambled("PPO", "images:Lamp", env__kwargs=kwargs, env__filters=filters, network__torso=torso)
    metadata, actions = assert_plays_alike(agent, images.Lamp(**kwargs), episodes=2)
    assert metadata["applied_by_caller"] == []
    assert np.ptp(actions) > 1e-3


@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
@pytest.mark.parametrize("grey", [False, True])
def test_filters_give_the_same_bytes_as_in_training(channels, grey):
    rng = np.random.default_rng(0)
    for shape, resize in [
        ((210, 160), (84, 84)),
        ((240, 320), (60, 80)),
        ((40, 40), (20, 20)),
        ((30, 40), (10, 20)),
        ((36, 50), (36, 21)),
        ((20, 20), (20, 20)),
    ]:
        settings = FilterSettings(grey=grey, resize=resize)
        image = rng.integers(0, 256, shape + channels, np.uint8)
        live = DetachedFilters([{"path": [], "kind": "image", "shape": image.shape}], settings)
        in_graph = filtered_image(tf.constant(image[None], tf.float32), settings).numpy()
        np.testing.assert_array_equal(in_graph.ravel(), live(image, episode_start=True).ravel())


def test_what_the_file_lacks_is_named():
    agent = scrambled(
        level="images:Lamp",
        env__wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"],
        env__filters={"resize": [40, 40]},
        env__frame_skip=2,
        network__torso="dense",
    )
    metadata, _ = assert_plays_alike(agent)
    assert metadata["inputs"][0]["shape"] == [40, 40]
    assert metadata["applied_by_caller"] == [
        "wrapper gymnasium.wrappers:RecordEpisodeStatistics",
        "resize: [40, 40]",
    ]
    assert "held for 2 frames" in metadata["notes"][-1]


# The check


def skewed_in_the_graph(right, moments, x, xp=np):
    return right(moments, x, xp) * (1 if xp is np else 1.001)


def forgetful_in_the_graph(right, prediction, xp, parts, x, measurements, state):
    return right(prediction, xp, parts, x, measurements, state if xp is np else 0 * state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("continuous", "module", "function", "fault"),
    [
        (False, RunningMoments, "standardize", skewed_in_the_graph),
        (True, StochasticPolicy, "preferred", lambda right, *given: right(*given) + 1e-4),
        (False, graph, "_best", lambda right, actions, scores, mask: right(actions, scores, None)),
        (False, graph, "_best", lambda right, *given: right(*given) + 1),
        (True, graph, "_scaled", lambda right, *given: right(*given) + 1e-4),
        (True, RecurrentPolicy, "step", forgetful_in_the_graph),
    ],
    ids=["normalisation", "network", "mask", "start", "scaling", "memory"],
)
def test_the_check_catches_a_fault(continuous, module, function, fault, monkeypatch):
    agent = scrambled(
        "PPO",
        env__kwargs={"continuous": continuous},
        env__normalize_observation=True,
        network__recurrent=function == "step",
    )
    right = getattr(module, function)
    monkeypatch.setattr(module, function, lambda *given: fault(right, *given))
    with pytest.raises(coachlite.PresetError, match=r"the file.*Nothing was written"):
        write(agent, FILE, ONNX())
    assert files_in() == []


@pytest.mark.slow
@pytest.mark.parametrize("file_format", [ONNX, SavedModel])
def test_a_failed_check_keeps_the_earlier_export(file_format, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    agent = scrambled(env__normalize_observation=True)
    write(agent, Path("policy"), file_format())
    earlier = contents()
    monkeypatch.setattr(graph, "_encoded", lambda part, values: -values)
    with pytest.raises(coachlite.PresetError, match="network differs from the live policy's"):
        write(agent, Path("policy"), file_format())
    assert contents() == earlier


def test_the_check_allows_for_rounding_where_the_network_amplifies_it():
    agent = scrambled(
        "PPO", env__kwargs={"continuous": True}, network__activation="relu", network__hidden=[64] * 3
    )
    agent.policy.flat.assign(agent.policy.flat * 3)
    agent.policy.drop_snapshot()
    weights = agent.policy.flat.numpy()
    assert write(agent, FILE, ONNX())["check"]["largest_difference"] > TOLERANCE
    assert np.array_equal(agent.policy.flat.numpy(), weights)


def test_weights_that_are_not_finite_are_refused():
    agent = scrambled()
    agent.q.flat.assign(agent.q.flat * np.nan)
    with pytest.raises(coachlite.PresetError, match="not finite"):
        write(agent, FILE, ONNX())


def test_python_that_changes_the_action_is_refused_and_any_other_is_noted():
    parameters = scrambled(level="CartPole-v1", env__normalize_observation=False).tuning_parameters
    with pytest.raises(coachlite.PresetError, match=r"cannot hold what Contrary\.choose_action does"):
        write(exported.Contrary(None, parameters), FILE, ONNX())
    with pytest.raises(coachlite.PresetError, match=r"acts through OwnPrediction\.predict"):
        write(exported.OwnPrediction(None, parameters), FILE, ONNX())
    (note,) = write(exported.Curious(None, parameters), FILE, ONNX())["notes"]
    assert note.startswith("Curious.choose_action is not in this file")


def test_a_layer_that_calls_python_is_refused():
    with pytest.raises(coachlite.PresetError, match="one of its layers calls Python"):
        write(scrambled(network__torso="exported:CallsNumPy"), Path("policy"), SavedModel())


@pytest.mark.slow
def test_an_operation_that_onnx_lacks_is_named_and_a_savedmodel_holds_it():
    agent = scrambled(network__torso="exported:BeyondONNX", env__normalize_observation=True)
    with pytest.raises(coachlite.PresetError, match=r"try --format savedmodel.*BesselI0e"):
        write(agent, FILE, ONNX())
    write(agent, Path("policy"), SavedModel())
    assert files_in() == ["policy"]


# The command

WITHOUT_COACHLITE = """
import json, os, sys
sys.modules["coachlite"] = None
import numpy as np
observation = np.load("observations.npy")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
(from_onnx,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": observation})

import tensorflow as tf
model = tf.saved_model.load("saved")
from_savedmodel = model.signatures["serving_default"](observation=observation)["action"].numpy()
print(json.dumps([from_onnx.tolist(), from_savedmodel.tolist()]))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    changes = {"env__kwargs": {"continuous": True}, "env__normalize_observation": True}
    changes |= {"agent__learning_rate": 1e-2, "schedule__total_steps": 64, "compute__compile": "eager"}
    train(tiny("PPO", "probes:Wander", **changes), folder)
    return folder


@pytest.mark.slow
def test_both_formats_give_the_same_actions_without_coachlite_or_unpickling(run, cli, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("load", "loads", "Unpickler"):
            patch.setattr(pickle, name, mock.Mock(side_effect=AssertionError("unpickled")))
        report = cli("export", run, "-o", "policy.onnx").out
        result = json.loads(cli("export", run, "--format=savedmodel", "-o", "saved", "--json").out)
    assert "observation  float32 [batch, 3]" in report
    assert (result["agent"], result["step"], result["check"]["observations"]) == ("PPO", 64, 288)
    stored = json.loads(onnx_session().get_modelmeta().custom_metadata_map["coachlite"])
    assert stored == json.loads(Path("saved/assets.extra/coachlite.json").read_text())
    assert stored.items() < result.items()

    observations = np.random.default_rng(0).normal(1000, 5, (200, 3)).astype(np.float32)
    np.save("observations.npy", observations)
    live = list(map(coachlite.load_policy(run).act, observations))
    assert np.ptp(live, axis=0).min() > 0.01
    printed = subprocess.check_output([sys.executable, "-I", "-c", WITHOUT_COACHLITE], timeout=300)
    for actions in json.loads(printed):
        np.testing.assert_allclose(actions, live, rtol=0, atol=1e-5)


def test_a_run_that_has_no_environment_exports_after_its_dataset_is_gone(cli):
    preset = tiny("BC", "probes:Wander", env__kwargs={"continuous": True}, compute__compile="eager")
    del preset["env"], preset["env.kwargs"], preset["schedule"]
    train(preset | {"schedule.total_steps": 8})
    Path(preset["dataset"]["path"]).unlink()
    cli("export", "run", "-o", FILE)
    observations = np.random.default_rng(0).normal(1000, 5, (20, 3)).astype(np.float32)
    (actions,) = onnx_session().run(["action"], {"observation": observations})
    live = list(map(coachlite.load_policy("run").act, observations))
    np.testing.assert_allclose(actions, live, rtol=0, atol=1e-5)
    assert np.ptp(live, axis=0).min() > 0.01


def test_a_stored_run_exports_the_actions_that_it_took(cli):
    stored = TESTS / "stored_runs/format-1/sac"
    known = json.loads(stored.with_suffix(".json").read_text())
    cli("export", shutil.copytree(stored, "run"), "-o", FILE)
    (actions,) = onnx_session().run(["action"], {"observation": np.float32(known["observations"])})
    np.testing.assert_allclose(actions, known["actions"], atol=1e-4)


@pytest.mark.parametrize(("name", "path"), [("onnx", "~[new]/policy.onnx"), ("savedmodel", "~[new]/policy")])
def test_only_an_earlier_export_is_replaced(name, path, run, cli):
    for checkpoint in ("last", "best"):
        cli("export", run, "--format", name, "-o", path, "--checkpoint", checkpoint)
    assert files_in("~[new]") == [Path(path).name]
    own = Path(path) if name == "onnx" else Path(path, "notes.txt")
    own.write_text("mine")
    for taken in (path, own, run, run / "preset.yaml"):
        if not str(taken).endswith(".onnx") or name == "onnx":
            assert "left as it is" in cli("export", run, "--format", name, "-o", taken, status=2).err
    assert own.read_text() == "mine"


def test_bad_input_gets_one_message(run, cli, monkeypatch):
    Path("file").touch()
    for arguments, message in [
        (("nowhere", "-o", FILE), "There is no run at nowhere"),
        ((run, "-o", "policy"), "Give --format"),
        ((run, "-o", FILE, "--format", "savedmodel"), "should not end in .onnx"),
        ((run, "-o", "file/policy.onnx"), "Cannot write"),
        ((run, "-o", "x" * 300 + ".onnx"), "name too long"),
        ((run, "-o", FILE, "--checkpoint", "nothing"), "nothing"),
    ]:
        assert message in cli("export", *arguments, status=2).err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "[onnx]" in cli("export", run, "-o", FILE, status=2).err
    assert files_in() == ["file"]
