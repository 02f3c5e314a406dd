"""What a tracker, an export or a saved page is told of a run."""

from types import SimpleNamespace
from typing import Literal

import pytest

from coachlite.config.env import EnvSettings
from coachlite.config.sections import VisualizationSettings
from coachlite.config.settings import Settings
from coachlite.config.withholding import WITHHELD
from coachlite.config.yaml_files import to_yaml
from coachlite.environments.given import missing_objects
from coachlite.training.shareable import disclosed_keys, shareable_policy, shareable_preset, shareable_summary


@pytest.mark.parametrize(
    "preset",
    [
        {"env": {"kwargs": {"a": "7391"}}},
        {"env": {"kwargs": {"servers": [{"login": ["me", "7391"]}]}}},
        {"env": {"kwargs": {"password": 7391}}},
        {"env": {"kwargs": {"weights": {"https://me:7391@example.org": 1}}}},
        {"env": {"evaluation_kwargs": {"a": "7391"}}},
        {"env": {"wrappers": [{"type": "own:Wrapper", "kwargs": {"a": "7391"}}]}},
        {"callbacks": [{"type": "own:Callback", "kwargs": {"hook": "7391"}}]},
        {"search": {"env.kwargs.account": {"choices": ["7391", "other"]}}},
        {"search": {"env.kwargs": {"choices": [{"account": "7391"}]}}},
        {"env": {"type": "Plant", "account": "7391"}},
        {"env": {"type": "Plant"}, "search": {"env.account": {"choices": ["7391"]}}},
        {"env": {"type": "Plant", "level": "tcp://me:7391@plant"}},
        {"agent": {"type": "Own", "api_token": "7391"}},
        {"agent": {"type": "Own", "customers": [{"name": "7391"}]}},
        {"agent": {"type": "Own", "site": "a"}, "search": {"agent.site": {"choices": ["7391"]}}},
        {"teams": {"red": {"agent": {"site": "7391"}}}},
        {"env": {"kwargs": {"access_key": 7391}}},
        {"env": {"kwargs": {"passwords": {"user7391": "a"}}}},
        {"teams": {"red": {"agent": {"type": "Own", "licence_key": "7391"}}}},
        {"imports": ["/home/7391/plant.py", "/home/7391/package"]},
        {"dataset": {"path": "/home/7391/my logs/log.csv"}},
        {"teams": {"red": {"policy": "/home/7391/run"}}},
        {"visualization": {"mlflow": {"tracking_uri": "sqlite:////home/7391/runs.db"}}},
    ],
    ids=str,
)
def test_what_may_be_a_secret_is_withheld(preset):
    assert "7391" not in to_yaml(shareable_preset(preset, []))


def test_a_search_over_a_secret_keeps_its_form():
    shared = shareable_preset({"search": {"env.kwargs.token": {"choices": ["a", "b"]}}}, [])
    assert shared["search"] == {"env.kwargs.token": {"choices": [WITHHELD] * 2}}


def test_the_rest_of_a_preset_is_kept():
    preset = {
        "imports": ["ale_py"],
        "env": {
            "level": "ALE/Pong-v5",
            "kwargs": {"size": 3, "max_tokens": 9, "rates": [0.5, None], "hard": True},
            "kpis": {"recall@5": "mean", "secret": "sum"},
            "wrappers": [{"type": "own.package:Wrapper", "kwargs": {}}],
        },
        "agent": {"type": "SAC", "policy_value": "mean", "learning_rate": {"start": 1, "shape": "cosine"}},
        "teams": {"host": {"agents": ["host"], "policy": "rules:greedy"}},
    }
    assert shareable_preset(preset, []) == preset


@pytest.mark.parametrize(
    ("disclose", "shown"),
    [
        ([], ""),
        (["env.kwargs.city"], "Oslo Bergen"),
        (["env.kwargs.cit"], ""),
        (["env.kwargs"], "Oslo Bergen hunter2"),
        (["env.wrappers.0.kwargs.unit"], "kelvin"),
        (["env.wrappers.kwargs.unit"], "kelvin"),
        (["env.wrappers.1.kwargs.unit"], ""),
    ],
)
def test_only_what_is_named_is_disclosed(disclose, shown):
    preset = {
        "env": {"kwargs": {"city": "Oslo", "key": "hunter2"}, "wrappers": [{"kwargs": {"unit": "kelvin"}}]},
        "search": {"env.kwargs.city": {"choices": ["Bergen"]}},
    }
    text = to_yaml(shareable_preset(preset, disclose))
    assert [word for word in ("Oslo", "Bergen", "hunter2", "kelvin") if word in text] == shown.split()


def test_an_own_agents_choice_among_fixed_words_is_no_secret():
    class Own(Settings):
        target: Literal["single", "double"] | None = "double"
        site: str = "double"

    parameters = SimpleNamespace(
        agent=Own(),
        learners={"red": SimpleNamespace(agent=Own())},
        visualization=VisualizationSettings(disclose="env"),
    )
    assert disclosed_keys(parameters) == ["env", "agent.target", "teams.red.agent.target"]


def test_what_was_withheld_is_asked_for_by_a_key_that_can_be_set():
    env = {"level": "/home/me/plant.fmu", "kwargs": {"shifts": {"08:30": 1}}}
    shared = EnvSettings(**shareable_preset({"env": env}, [])["env"])
    assert [problem.message for problem in missing_objects(shared, for_evaluation=False)] == [
        f"this value was withheld when the run was shared. Give it with --set {assignment}"
        for assignment in ("env.level=module:Name", "env.kwargs.shifts=...")
    ]


def test_disclose_takes_one_key_and_no_pattern():
    assert VisualizationSettings(disclose="env.kwargs.city").disclose == ("env.kwargs.city",)
    with pytest.raises(ValueError, match="expected dotted keys"):
        VisualizationSettings(disclose=["env.kwargs.*"])


def test_a_summary_loses_its_error_and_its_folders():
    summary = {"status": "failed", "stop_reason": "no login for hunter2", "init_from": "/home/me/first"}
    shared = {"status": "failed", "stop_reason": WITHHELD, "init_from": "<missing: path to first>"}
    assert shareable_summary(summary, []) == shared
    assert shareable_summary(summary, ["summary.stop_reason"])["stop_reason"] == summary["stop_reason"]


def test_each_teams_policy_loses_its_wrappers_text():
    preset = {"env": {"wrappers": [{"type": "own:Login", "kwargs": {"key": "hunter2", "tries": 3}}]}}
    own = {
        "description": {
            "settings": {"gymnasium_id": None, "wrappers": ("own:Login(key='hunter2', tries=3)",)}
        }
    }
    policy = {"description": True, "teams": {"red": own}, "evaluation": {"opponent": "/home/hunter2/run"}}
    shared = repr(shareable_policy(policy, shareable_preset(preset, []), []))
    assert "hunter2" not in shared and f"own:Login(key='{WITHHELD}', tries=3)" in shared
