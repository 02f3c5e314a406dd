"""The rules of `diagnose`, on records that are written out here."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import coachlite
from coachlite.cli.common import overrides_from
from coachlite.environments.spaces.actions import Actions
from coachlite.experiments.diagnosis.findings import CHECKS, diagnosis_of
from coachlite.experiments.diagnosis.record import Episodes, Record, SelfPlayCurve, Stretch
from coachlite.experiments.results.curves import Series
from coachlite.runs.results import Evaluation, Summary, Verdict
from coachlite.training.evidence import Counts, Excerpts

STEPS, LENGTH = 4000, 20
TIME, EPISODE = np.arange(STEPS), np.arange(STEPS // LENGTH)
_rng = np.random.default_rng(0)
SEEN, NOISE, DONE = _rng.uniform(-1, 1, (3, STEPS))
LUCK = _rng.normal(size=len(EPISODE))
LEARNED = LUCK + EPISODE.clip(max=50) / 2
PPO = {
    "agent.rollout_steps_per_env": 100,
    "agent.entropy_weight": 0,
    "agent.initial_log_std": 0,
    "agent.bound_weight": 0,
    "exploration.type": "Gaussian",
}
DQN = {"agent.train_every": 1, "exploration.type": "EGreedy", "exploration.epsilon": 0.1}
TD3 = {"agent.train_every": 1, "exploration.type": "AdditiveNoise", "exploration.std": 0.1}
RAW = {"env.normalize_reward": False}


def evaluation(**marks):
    return Evaluation(10, 0.0, 1.0, 10_000, [0.0] * 10, STEPS, **marks)


def verdict(outcome, against="constant"):
    means = {"policy": -26_942, against: -981}
    return Verdict(against, -25_961, -27_000, -25_000, outcome, 10, 10, means, [0.0])


def record(*, unit=1.0, offset=0.0, agent=PPO, settings=(), summary=(), **changes):
    """A sound run, but for `changes`. `unit` and `offset` are those of its rewards and its observations."""
    given = {
        "observation": SEEN,
        "action": DONE,
        "reward": -np.abs(SEEN - DONE),
        "length": LENGTH,
        "terminates": False,
        "returns": LEARNED,
        "lengths": LENGTH,
        "evaluations": None,
        "played": LENGTH,
        "signals": {},
        "repeated": True,
    } | changes
    ends = (TIME + 1) % given["length"] == 0
    columns = {
        "observation": (unit * (offset + given["observation"])).astype(np.float32).reshape(STEPS, -1),
        "action": given["action"].reshape(STEPS, -1),
        "reward": (unit * given["reward"]).astype(np.float32),
        "terminated": ends & given["terminates"],
        "truncated": ends & ~np.array(given["terminates"]),
        "autoreset": np.zeros(STEPS, bool),
    }
    counts, excerpts = Counts(), Excerpts()
    for part in counts, excerpts:
        part.add({name: column[:, None] for name, column in columns.items()})
    returns = np.asarray(given["returns"], float)
    means = given["evaluations"] or [each.mean() for each in np.array_split(returns, 8)[1::2]]
    played = np.add.outer(means, LUCK[:10] - LUCK[:10].mean()).ravel()
    is_discrete = given["action"].dtype.kind == "i"
    space = (
        {"sizes": [2], "starts": [0], "shape": []}
        if is_discrete
        else {"low": [-1], "high": [1], "shape": [1]}
    )
    return Record(
        Summary(
            Path(),
            **{"status": "finished", "stop_reason": "total_steps", "steps": STEPS, "updates": 1}
            | {"last_evaluation": evaluation(), "verdict": verdict("better")}
            | dict(summary),
        ),
        {
            "agent.discount": 0.99,
            "agent.learning_rate": {"from": 1e-3, "to": 0},
            "env.num_envs": 1,
            "env.normalize_reward": True,
            "normalization": "relative",
            "schedule.total_steps": STEPS,
            **agent,
            **dict(settings),
        },
        Episodes(
            np.linspace(0, STEPS, len(returns) + 1)[1:],
            unit * (offset + returns),
            np.resize(given["lengths"], len(returns)),
        ),
        Episodes(
            np.linspace(0, STEPS, len(means) + 1)[1:].repeat(10),
            unit * (offset + played),
            np.full(len(played), given["played"]),
        ),
        {
            name: Series(
                np.linspace(0, STEPS, len(values) + 1)[1:], np.zeros(len(values)), np.array(values), 1
            )
            for name, values in (
                {"value": [0.0, 1.0], "predicted_value": [0.0], "entropy": [0.5] * 8} | given["signals"]
            ).items()
        },
        Actions.described(space | {"dtype": "int64" if is_discrete else "float32"}),
        {"counts": vars(counts), "excerpts": vars(excerpts), "returns": {"ages": [0]}},
        {"repeated": {"a": given["repeated"]}},
        given.get("logged"),
        given.get("inherited"),
    )


def kinds(**changes):
    return [finding.kind for finding in diagnosis_of(record(**changes)).findings]


FLAT = {"returns": LUCK}
CHOICES = {"action": (DONE > 0).astype(int), "reward": (SEEN * DONE > 0).astype(float)}
AT_THE_END = {"reward": (TIME % 100 == 99) * SEEN, "length": 100}
NARROW = {"signals": {"entropy": [0.5] + [-5] * 7}}
FAILED = {
    "status": "failed",
    "stop_reason": "Learning diverged at step 9: loss is nan. A lower rate may help.",
}
CUT = {"summary": {"last_evaluation": evaluation(cut_episodes=10)}}
OFFLINE = {"agent": {"agent.normalize_reward": True}, "returns": []}
FAULTS = [
    ("constant_reward", FLAT | {"reward": np.zeros(STEPS), "terminates": True, "lengths": [10, 30]}),
    ("constant_reward", FLAT | {"reward": -np.ones(STEPS)}),
    ("constant_reward", FLAT | {"reward": np.ones(STEPS), "terminates": True}),
    ("rare_reward", FLAT | {"reward": (TIME % 1300 == 19) * 1.0}),
    ("rare_reward", FLAT | {"reward": -np.ones(STEPS), "terminates": TIME == 19, "lengths": [10, 30]}),
    ("endless_episodes", CUT | {"returns": [], "length": 10**6, "evaluations": [1]}),
    ("too_short", {"returns": LUCK[:3], "evaluations": [1], "summary": {"verdict": verdict("undecided")}}),
    ("too_short", FLAT | {"summary": {"updates": 0}}),
    ("worse_than_start", {"returns": LUCK - 100 * EPISODE}),
    ("worse_than_baseline", {"summary": {"verdict": verdict("worse")}}),
    ("worse_than_baseline", {"summary": {"verdict": verdict("worse", "random")}}),
    ("in_sample", {"summary": {"last_evaluation": evaluation(distinct_episodes=1, in_sample=True)}}),
    ("diverging", FLAT | {"signals": {"value": [1, -400]}}),
    ("diverging", FLAT | {"summary": FAILED, "agent": DQN, "settings": RAW | {"agent.discount": 1}}),
    ("uninformative_observation", {"observation": np.ones(STEPS)}),
    ("uninformative_observation", FLAT | {"observation": NOISE}),
    ("short_horizon", AT_THE_END | FLAT | {"settings": {"agent.discount": 0.9}}),
    (
        "short_horizon",
        {"reward": SEEN + np.roll(DONE, 40), "length": 500, "settings": {"agent.discount": 0.9}},
    ),
    ("actions_at_bounds", FLAT | {"action": np.where(TIME < 1000, DONE, -1.3)}),
    ("actions_at_bounds", FLAT | {"action": (1 + 0.2 * DONE).clip(-1, 1), "agent": TD3}),
    ("exploration_collapsed", FLAT | NARROW),
    ("exploration_collapsed", NARROW | {"returns": np.where(EPISODE < 50, 200 * (EPISODE % 9 == 8), 50)}),
    ("exploration_collapsed", FLAT | CHOICES | {"agent": DQN | {"exploration.epsilon": 0}}),
    ("exploration_collapsed", FLAT | {"agent": TD3 | {"exploration.std": {"from": 1, "to": 0, "steps": 9}}}),
    (
        "exploration_collapsed",
        CHOICES | {"action": CHOICES["action"] * (TIME < 2000), "agent": DQN | {"exploration.epsilon": 0}},
    ),
    ("forgetting", {"returns": LEARNED * (EPISODE < 150) + LUCK}),
    ("forgetting", {"evaluations": [20, 25, 25, 5]}),
    ("evaluation_gap", {"evaluations": [1, 1, 1, 1]}),
    ("evaluation_gap", CHOICES | {"evaluations": [1], "agent": DQN}),
    ("evaluation_gap", {"evaluations": [1], "settings": {"env.evaluation_kwargs": {"g": 20}}}),
    ("no_progress", FLAT),
    ("no_progress", FLAT | {"evaluations": [-30]}),
    ("no_progress", FLAT | {"settings": {"agent.learning_rate": 1e-7}}),
    ("unseeded", {"repeated": False}),
    ("still_improving", {"returns": LUCK + EPISODE / 10}),
]
SOUND = {
    "as it is": {},
    "with choices": CHOICES | {"agent": DQN},
    "paid for surviving": {
        "reward": np.ones(STEPS),
        "length": 1,
        "terminates": SEEN > 0.8,
        "lengths": [10, 30],
    },
    "a rare reward that is learned": {"reward": (TIME % 1300 == 19) * 1.0},
    "long episodes that only evaluation has ended": {"returns": [], "length": 10**6, "evaluations": [1]},
    "one action for a season of a long episode": NARROW
    | {"action": np.where(TIME < 1000, DONE, 1.0), "lengths": 35_040, "played": 35_040},
    "level with a constant": {"summary": {"verdict": verdict("undecided")}},
    "an observation with no clock": {"reward": (TIME % 20 == 19) * SEEN * DONE},
    "a reward within the horizon": AT_THE_END,
    "a rare penalty": {
        "reward": -1.0 * (TIME % 300 == 7),
        "length": 1000,
        "settings": {"agent.discount": 0.9},
    },
    "both bounds in turn": {"action": np.sign(DONE)},
    "sure early, and right": NARROW,
    "exploring costs more": {"returns": LEARNED * (EPISODE < 150) + LUCK, "evaluations": [25] * 4},
    "only evaluation shows progress": FLAT | {"evaluations": [5, 25]},
    "stopped at its score": {"returns": LUCK + EPISODE, "summary": {"stop_reason": "stop_at_return"}},
}
UNITS = [{}, {"unit": 1e-9}, {"unit": 1e9, "offset": -1000}]


def test_every_kind_is_planted():
    assert {kind for kind, _ in FAULTS} | {"below_teacher"} == {check.__name__ for check in CHECKS}


@pytest.mark.parametrize(("kind", "changes"), FAULTS)
def test_a_fault_is_the_first_finding_in_any_units(kind, changes):
    found = [kinds(**changes, **units) for units in UNITS]
    assert found[0][:1] == [kind]
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_has_no_finding_in_any_units(name):
    assert [kinds(**SOUND[name], **units) for units in UNITS] == [[]] * 3


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_raw_values_are_held_against_the_largest_reward(unit):
    found = [kinds(unit=unit, settings=RAW, signals={"value": [0, -value * unit]}) for value in (190, 700)]
    assert found == [[], ["diverging"]]


def test_chance_alone_seldom_passes_for_progress_or_forgetting():
    rng = np.random.default_rng(1)
    found = [kinds(returns=rng.exponential(size=300), observation=np.ones(STEPS))[1:] for _ in range(40)]
    assert found.count(["no_progress"]) >= 37


@pytest.mark.slow
def test_every_remedy_sets_keys_that_the_agent_has():
    presets = {
        "Gaussian": {"env": {"level": "Pendulum-v1"}, "agent": {"type": "PPO"}},
        "EGreedy": {"env": {"level": "CartPole-v1"}, "agent": {"type": "DQN"}},
        "AdditiveNoise": {"env": {"level": "Pendulum-v1"}, "agent": {"type": "TD3"}},
    }
    remedies = {
        (changes.get("agent", PPO)["exploration.type"], finding.remedy)
        for _, changes in FAULTS
        for finding in diagnosis_of(record(**changes)).findings
    }
    assignments = {
        (kind, shlex.split(text.rstrip(".,"))[0])
        for kind, remedy in remedies
        for text in re.findall(r"--set ('[^']+'|\S+)", remedy)
    }
    assert len(assignments) > 15
    assert not [
        each for _, each in assignments if each.endswith("={}")
    ]  # mappings merge, so it would be idle
    for kind, assignment in assignments:
        coachlite.load_preset(presets[kind], overrides=overrides_from((assignment,)))


def test_a_run_that_ended_by_time_is_told_to_take_more_of_it():
    settings = {"schedule.budget_seconds": 30, "schedule.total_steps": 100 * STEPS}
    (finding,) = diagnosis_of(
        record(**FLAT, settings=settings, summary={"stop_reason": "budget_seconds"})
    ).findings
    assert (finding.kind, finding.remedy[-14:]) == ("no_progress", "--seconds 120.")


def test_a_run_that_has_just_begun_is_not_blamed_for_its_returns():
    settings = {"schedule.budget_seconds": 30, "schedule.total_steps": 100 * STEPS}
    early, late = (
        diagnosis_of(
            record(
                **FLAT,
                settings=settings,
                summary={"status": "running", "stop_reason": None, "wall_time": seconds},
            )
        )
        for seconds in (3, 20)
    )
    assert (early.findings, late.findings[0].kind) == ([], "no_progress")
    assert early.unchecked == [
        "anything after step 4,000: the run is running.",
        "no_progress: less than a quarter of the run is done.",
    ]


def test_a_wide_observation_is_tested_only_for_varying():
    diagnosis = diagnosis_of(record(observation=np.tile(NOISE[:, None], 100)))
    assert (diagnosis.findings, [line.split(":")[0] for line in diagnosis.unchecked]) == (
        [],
        ["uninformative_observation"],
    )
    assert kinds(observation=np.ones((STEPS, 100))) == ["uninformative_observation"]


def test_an_offline_run_is_judged_by_its_values_and_evaluations():
    assert kinds(**OFFLINE, evaluations=[5, 25, 24]) == []
    assert kinds(**OFFLINE, evaluations=[5, 25, 6], signals={"value": [1e6]}) == ["diverging", "forgetting"]


def summaries(**changes):
    return [finding.summary for finding in diagnosis_of(record(**changes)).findings]


def test_a_policy_that_loses_to_doing_nothing_is_not_praised_for_improving():
    rising = {"returns": LUCK + EPISODE / 10, "summary": {"verdict": verdict("worse")}}
    (finding,) = diagnosis_of(record(**rising)).findings
    assert finding.summary == "The policy is worse than a constant action."
    assert "-26,942 against -981" in finding.evidence


def test_a_cut_episode_is_not_said_to_be_endless():
    unended = CUT | {"returns": [], "length": 10**6, "evaluations": [1]}
    assert summaries(**unended) == ["No episode has been seen to end."]
    for known in CUT, unended | {"settings": {"env.episode_steps": 35_040}}:
        assert summaries(**known)[0].startswith("Evaluation cut its episodes off")


@pytest.mark.parametrize(
    ("clone", "teacher", "length", "expected"),
    [
        (-78, 782, LENGTH, ["below_teacher"]),
        (760, 782, LENGTH, []),
        (900, 782, LENGTH, []),
        (78, 782, 10 * LENGTH, []),  # the same reward a step, in a log of longer episodes
        (-780, -782, 10 * LENGTH, ["below_teacher"]),
    ],
)
def test_a_clone_is_held_against_the_returns_in_its_log(clone, teacher, length, expected):
    logged = {"returns": teacher + LUCK, "lengths": np.full(len(LUCK), length), "has_terminations": False}
    assert kinds(**OFFLINE, evaluations=[clone], logged=logged) == expected


def test_fine_tuning_is_held_against_the_policy_that_it_began_with():
    inherited, fallen = Stretch(LUCK[:10] - 78, 0), {"returns": LUCK - 58_365}
    assert summaries(**fallen, inherited=inherited) == ["The policy is far worse than it began."]
    assert kinds(returns=LUCK - 85, inherited=inherited) == ["no_progress"]
    # A few episodes are so bad that the mean's standard error is as large as the fall.
    wild = np.where(EPISODE < 20, LUCK - 78, np.where(EPISODE % 20 == 0, -1e6, -9000))
    assert kinds(returns=wild, summary={"init_from": "clone"}) == ["worse_than_start"]


@pytest.mark.parametrize(
    ("wins", "losses", "has_improved"),
    [(174, 24, True), (120, 80, True), (200, 0, True), (105, 95, False), (0, 0, False), (24, 174, False)],
)
def test_self_play_has_improved_if_it_clearly_beats_random_play(wins, losses, has_improved):
    results = np.repeat([1.0, 0.0, -1.0], [wins, 200 - wins - losses, losses])
    assert SelfPlayCurve(np.arange(1), [], Stretch(results, 0)).has_improved is has_improved
