"""All that `Auto` decides. docs/benchmarks.md says what has been measured, and benchmarks/auto.py how."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from coachlite.config.document import merge
from coachlite.environments.spaces.description import Spaces
from coachlite.loading.auto.survey import Survey
from coachlite.loading.stored import Sections
from coachlite.networks.size import CONVOLUTION_WORK

DEFAULT_SECONDS = 60.0
ON_POLICY, DISCRETE_REPLAY, CONTINUOUS_REPLAY = "PPO", "DQN", "SAC"

_STEPS_FOR_PPO = 100_000  # with fewer, learning from each step many times does better
_SECONDS_FOR_SAC = 100  # an estimate of when it overtakes PPO on continuous actions
_SLOW_STEP = 5e-4  # seconds, from which workers pay
_SPARE_STEPS = 4  # `total_steps` is this many times the estimate, so that it is the time that ends the run
_EVALUATION_SHARE = 0.05

# What the trainer itself takes, in units of a multiplication's time.
_FOR_ACTING, _FOR_A_COPY, _FOR_AN_UPDATE = 2e6, 2e5, 3e6


@dataclass(frozen=True)
class Request:
    spaces: Spaces
    survey: Survey
    seconds: float | None  # that are left for training
    steps: int | None
    agents: list[str]  # those that can act here, and that have the keys which the user set
    num_envs: int | None  # if the user set it
    is_batched: bool
    has_torso: bool
    cores: int


class Plan(NamedTuple):
    sections: Sections
    steps: int  # that it expects to take
    reason: str


def plan(request: Request) -> Plan:
    is_continuous = request.spaces.actions.kind == "continuous"
    replay, with_replay = (CONTINUOUS_REPLAY, _sac) if is_continuous else (DISCRETE_REPLAY, _dqn)
    on_policy = _ppo(request)
    if replay not in request.agents:
        chosen = on_policy._replace(reason="no agent with replay fits these actions and settings")
    elif ON_POLICY not in request.agents:
        chosen = with_replay(request, "it fits the settings that you gave")
    elif on_policy.steps < _STEPS_FOR_PPO:
        chosen = with_replay(request, "steps are few, and replay gets most out of each")
    elif is_continuous and (request.seconds or 0) >= _SECONDS_FOR_SAC:
        chosen = with_replay(request, "there is time for many updates, and it ends higher than PPO")
    else:
        chosen = on_policy
    return chosen._replace(sections=merge({"schedule": _schedule(request, chosen.steps)}, chosen.sections))


def _ppo(request: Request) -> Plan:
    env = _copies(request, 256 if request.is_batched else 16)
    hidden, epochs = [64, 64], 4 if request.has_torso else 8
    batch_size = 256
    steps = _steps(request, env, epochs / batch_size * _update_work(request, hidden, batch_size, passes=6))
    # Many short rollouts, but enough steps of each copy that a return is more than the critic's guess.
    rollout = _power_of_two(min(max(steps / 150, 1024), 8192, steps / 10))
    agent = {
        "type": ON_POLICY,
        "learning_rate": _falling(3e-4 if request.spaces.observations.framed else 1.5e-3, steps, request),
        "rollout_steps_per_env": max(_power_of_two(rollout / env["num_envs"]), min(16, max(rollout, 2))),
        "batch_size": min(batch_size, max(rollout, 2)),
        "epochs": epochs,
    }
    return Plan({"env": env, "agent": agent}, steps, "steps are cheap, and it takes the most in a second")


def _dqn(request: Request, reason: str) -> Plan:
    """Its own defaults did better than more updates and longer returns."""
    env = _copies(request, 1 if request.seconds is None else 4)
    steps = _steps(request, env, _update_work(request, [128, 64], 128, passes=4) / 4)
    period = _power_of_two(min(max(steps / 100, 4), 64))
    sections: Sections = {
        "env": env,
        "agent": {
            "type": DISCRETE_REPLAY,
            "learning_rate": _falling(1e-4 if request.spaces.observations.framed else 1e-3, steps, request),
            "train_every": period,
            "updates_per_train": period // 4,
        },
        "exploration": {"epsilon": {"from": 1, "to": 0.05, "steps": min(max(steps // 2, 1), 10_000)}},
        "schedule": {"heatup_steps": min(steps // 4, 1000)},
    }
    return Plan(sections, steps, reason)


def _sac(request: Request, reason: str) -> Plan:
    """Small and plain: in equal time, no normalisation or categorical critic did better."""
    survey, hidden, batch_size = request.survey, [64, 64], 128
    env = _copies(request, 8 if request.steps is None or request.steps > 20_000 else 1)
    work = _update_work(request, hidden, batch_size, passes=12)
    # About as much time for updates as for steps, and more of them where steps are counted.
    affordable = survey.step_seconds / (work * survey.multiplication_seconds)
    ratio = 2.0 if request.seconds is None else _power_of_two(min(max(affordable, 0.5), 4) * 2) / 2
    steps = _steps(request, env, ratio * work)
    period = max(_power_of_two(min(32 / ratio, steps / 100)), math.ceil(1 / ratio))
    sections: Sections = {
        "env": env,
        "agent": {
            "type": CONTINUOUS_REPLAY,
            "learning_rate": _falling(1e-4 if request.spaces.observations.framed else 2e-3, steps, request),
            "batch_size": batch_size,
            "train_every": period,
            "updates_per_train": round(period * ratio),
            "updates_per_policy_update": 2,
            "target_update_rate": 0.01,
            "target_entropy_per_dimension": -0.5,
            # Longer returns carry a fall, or scarce news, back sooner. Otherwise their bias costs more.
            "n_step": 3 if survey.can_terminate or steps < _STEPS_FOR_PPO else 1,
        },
        "network": {} if request.has_torso else {"hidden": hidden},
        "memory": {"capacity": min(max(2 * steps, 1000), 100_000 if request.has_torso else 1_000_000)},
        "schedule": {"heatup_steps": min(steps // 10, 5000)},
    }
    return Plan(sections, steps, reason)


def _copies(request: Request, wanted: int) -> dict[str, int]:
    count = request.num_envs or (wanted if request.survey.can_be_copied else 1)
    if request.is_batched or request.survey.step_seconds < _SLOW_STEP or min(count, request.cores) < 2:
        return {"num_envs": count}
    count = request.num_envs or request.cores  # more would only take more of whatever each one holds
    return {"num_envs": count, "num_workers": min(count, request.cores)}


def _update_work(request: Request, hidden: list[int], batch_size: int, *, passes: int) -> float:
    """`passes` counts forward passes through a network, and a backward one as two."""
    inputs = request.spaces.observations.shape[0]
    dense = sum(map(math.prod, itertools.pairwise([inputs, *hidden])))
    return _FOR_AN_UPDATE + passes * batch_size * (CONVOLUTION_WORK * inputs if request.has_torso else dense)


def _steps(request: Request, env: dict[str, int], work_for_a_step: float) -> int:
    if request.seconds is None:
        assert request.steps
        return request.steps
    survey, count = request.survey, env["num_envs"]
    side_by_side = count if request.is_batched else env.get("num_workers", 1)
    own_work = _FOR_ACTING / count + _FOR_A_COPY / (count if request.is_batched else 1) + work_for_a_step
    each = survey.step_seconds / side_by_side + own_work * survey.multiplication_seconds
    return max(min(_rounded(request.seconds / each), request.steps or math.inf), 1)  # type: ignore[return-value]


def _falling(rate: float, steps: int, request: Request) -> dict[str, float]:
    """It names its length, so that it does not depend on when the run ends, and leaves room to go on."""
    return {"from": rate, "to": 0 if request.seconds is None else rate / 20, "steps": steps}


def _schedule(request: Request, steps: int) -> dict[str, Any]:
    survey = request.survey
    schedule = {
        "total_steps": request.steps or _SPARE_STEPS * steps,
        "evaluate_every": max(steps // 5, 1) if survey.can_be_copied else 0,
        "evaluation_share": _EVALUATION_SHARE,
        "checkpoint_every": max(steps // 10, 1),
        "log_every": max(min(steps // 100, 10_000), 1),
    }
    if request.seconds:  # the closing evaluation plays one episode after another
        length = survey.episode_length or 1000
        each = length * (survey.step_seconds + _FOR_ACTING * survey.multiplication_seconds)
        schedule["evaluation_episodes"] = min(max(int(_EVALUATION_SHARE * request.seconds / each), 1), 10)
    return schedule


def _power_of_two(number: float) -> int:
    return 2 ** int(math.log2(max(number, 1)))


def _rounded(number: float) -> int:
    return int(float(f"{number:.2g}"))
