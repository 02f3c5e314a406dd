"""What each agent makes of a log whose sample is known. No simulator takes part."""

from pathlib import Path

import numpy as np
import pytest
from marks import slow
from running import train

import coachlite

STAY, QUIT, NEVER = 0, 1, 2


def stay_or_quit(continuous):
    """In one state, staying pays 100 and meets a time limit. Quitting, which is commoner, pays 300 and ends.

    At a discount of 0.9 staying is worth 1000. An agent that takes the limit for an end quits, and so does
    one that bootstraps after quitting, or copies the log. Continuous actions stay below 0.
    """
    rng, lines = np.random.default_rng(0), ["episode,obs_0,action,reward,terminated"]
    for episode in range(200):
        quits = episode % 5 >= 2
        action = (quits - 0.5) * 0.6 + rng.uniform(-0.05, 0.05) if continuous else int(quits)
        lines += (
            [f"{episode},1,{action},300,1"] if quits else [f"{episode},1,{action},100,0", f"{episode},1,,,"]
        )
    Path("log.csv").write_text("\n".join(lines))
    low, high = (-1, 1) if continuous else (STAY, NEVER)
    return {"path": "log.csv", "action_low": low, "action_high": high}


def learned(name, continuous, **settings):
    """The policy's action, and the held-out figures."""
    own = {} if name == "BC" else {"discount": 0.9, "target_update_rate": 0.2}
    rate = {"from": 1e-2, "to": 0}
    summary = train(
        {
            "seed": 0,
            "dataset": stay_or_quit(continuous),
            "agent": {"type": name, "learning_rate": rate, "batch_size": 32, **own, **settings},
            "network": {"hidden": [16]},
            "schedule": {"total_steps": 1500, "evaluate_every": 0, "checkpoint_every": 0},
        }
    )
    return coachlite.load_policy("run").act(np.ones(1)), summary.last_held_out.signals


@pytest.mark.parametrize(
    ("name", "continuous", "settings", "worth"),
    [
        ("BCQ", False, {}, (750, 1250)),
        ("CQL", False, {"conservative_weight": 0.1}, (750, 1250)),
        # A lower bound, since its samples stray from the logged actions.
        slow("CQL", True, {"conservative_weight": 0.1, "action_samples": 2}, (300, 1000)),
        # It stops short of the logged action. Beyond it, the critic's extrapolation would feed on itself.
        slow("TD3BC", True, {"target_noise_std": 0.02, "value_weight": 0.5}, (350, 1000)),
        ("IQL", True, {"expectile": 0.98}, (750, 1250)),
    ],
)
def test_outdoes_the_log_and_bootstraps_only_at_time_limits(name, continuous, settings, worth):
    action, figures = learned(name, continuous, **settings)
    assert action < 0 if continuous else action == STAY
    assert worth[0] < figures["start_value"] < worth[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"), [("BCQ", {"threshold": 0.9}), ("CQL", {"conservative_weight": 100})]
)
def test_held_tightly_to_the_log_it_takes_the_commonest_action(name, settings):
    assert learned(name, False, **settings)[0] == QUIT


def test_continuous_cloning_takes_the_mean_action():
    action, figures = learned("BC", True)
    assert action == pytest.approx(0.6 * 0.3 - 0.4 * 0.3, abs=0.03)
    assert figures == {"action_error": pytest.approx(0.3**2, rel=0.25)}
