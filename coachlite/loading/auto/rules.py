"""The rules by which `Auto` chooses an agent and its settings. benchmarks/scores/auto.py measures them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from coachlite.config.document import Sections, merge
from coachlite.config.network import ITEM_HIDDEN
from coachlite.config.sections import LONGEST_EPISODE
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import Game
from coachlite.environments.spaces.observations import layout_for
from coachlite.loading.auto.survey import Survey
from coachlite.loading.defaults import has_grid
from coachlite.loading.sets import largest_capacity
from coachlite.networks.size import CONVOLUTION_WORK, dense_work
from coachlite.training.long_episodes import LONG_EPISODE, MOST_GROUPS, ORDINARY_EPISODE, is_long

DEFAULT_SECONDS = 60.0
ON_POLICY = "PPO"  # the fallback, since it takes every kind of action

_STEPS_FOR_PPO = 100_000  # with fewer steps, an agent with replay does better
# SAC beats PPO only if the run lasts at least `_SECONDS_FOR_SAC`, and has at least `_STEPS_FOR_AN_INPUT`
# steps for each input of the critics (observation entries plus action dimensions).
_SECONDS_FOR_SAC, _STEPS_FOR_AN_INPUT = 100, 5000
# DQN is chosen only if, in the same time, it would take at least this fraction of the steps that PPO takes.
_SHARE_FOR_DQN = 0.6
_STEPS_FOR_LONG_ROLLOUTS = 30_000
_MANY_INPUTS = 64  # with more observation entries than this, PPO makes fewer passes over a rollout
ROUND_TRIP_SECONDS = 0.5e-3  # to send a message to a worker process and get the reply
# A worker process pays off only if stepping its copies of the environment takes at least this long.
_SECONDS_FOR_A_WORKER = 3 * ROUND_TRIP_SECONDS
# Auto takes more copies of the environment than cores only if one step of all the copies fits in this many
# seconds. Slow simulators thus get few copies, which matters because they often need much RAM.
_LONGEST_ROUND = 0.05
# If the user gives no `total_steps`, it is this many times the estimated number of steps, so that the time
# limit is what ends the run.
_SPARE_STEPS = 4
# Fractions of the time budget that may go to evaluating, to making the copies of the environment, and to
# advancing those copies to different points of a long episode.
_EVALUATION_SHARE, _OPENING_SHARE, _SPREADING_SHARE = 0.05, 0.1, 0.2
_LEAST_BOARD_SIDE, _LONGEST_BOARD_SIDE = 4, 19
_RATE_FOR_IMAGES = 3e-4
# A run counts as short if its steps add up to fewer than this many full-length episodes.
_FEW_EPISODES = 4
_WITH_REPLAY = "DQN", "SAC"
_ONE_COPY = "one copy meets a long episode's parts in turn, and replay keeps the earlier ones"
_FEW_STEPS = "steps are few, and replay gets most out of each"

# The trainer's overhead for one policy call, for one step of one environment, and for one update. Each is
# expressed as the number of multiplications that would take the same time.
_ACTING_WORK, _COPY_WORK, _UPDATE_WORK = 2e6, 2e5, 3e6
# In the same unit: the overhead for one move in a game, and the cost of training on one cell of a board.
_MOVE_WORK, _BOARD_CELL_WORK = 1e6, 2e4


@dataclass(frozen=True)
class Request:
    """The inputs from which a plan is made."""

    spaces: Spaces
    survey: Survey
    seconds: float | None  # the time left for training
    steps: int | None
    agents: list[str]  # the agents that support these actions and have every key that the user set
    num_envs: int | None  # None unless the user set it
    is_batched: bool
    has_torso: bool
    cores: int
    # The user's `env.num_workers`, or None if unset. It is 0 if the environment cannot be sent to a worker.
    num_workers: int | None = None
    hidden: list[int] | None = None  # None unless the user set `network.hidden`
    seats: int | None = None  # in a game, the number of agents in the first team that learns
    self_play: bool = False
    # The most copies of the environment that training may use, or None if there is no limit.
    most_copies: int | None = None
    # Whether each copy of the environment needs its own process, since copies in one process share state.
    has_process_for_each: bool = False
    # Whether one more copy of the environment can be opened, to evaluate during training.
    evaluates_beside: bool = True


class Recipe(NamedTuple):
    sections: Sections
    steps: int  # the estimated length of the run


class Plan(NamedTuple):
    sections: Sections
    steps: int
    name: str
    reason: str


def learning_teams(spaces: Spaces | Game) -> tuple[list[Spaces], int | None]:
    """Returns each learning team's spaces, and the first team's number of agents (None outside a game)."""
    if not isinstance(spaces, Game):
        return [spaces], None
    teams = [team.agents for team in spaces.learners.values()]
    return [spaces.spaces[agents[0]] for agents in teams], len(teams[0])


def plan(request: Request) -> Plan:
    agent, reason = _best_agent(request)
    if agent not in request.agents:
        agent, reason = (*request.agents, ON_POLICY)[0], "it fits these actions and your settings"
    sections, steps = (_ppo_in_game if request.seats and agent == ON_POLICY else AGENTS[agent])(request)
    env = sections["env"]
    spread = _steps_to_spread_over(request.survey, env["num_envs"], steps)
    if spread and not request.num_envs and not _can_spread(request, env, spread, steps):
        fewer = replace(request, most_copies=env["num_envs"] // 2)
        if _env_section(fewer, env["num_envs"])["num_envs"] < env["num_envs"]:
            return plan(fewer)
    if (alone := _as_one_copy_with_replay(request, env["num_envs"], spread, steps)) != request:
        return plan(alone)._replace(reason=_ONE_COPY)
    # If the survey saw no episode end and there is no time limit, leave `episode_steps` to be measured later.
    is_settled = request.seconds or request.survey.episode_length or _is_endless(request.survey)
    shared = {
        "env": {"sparse_observation": True} | ({"episode_steps": spread} if is_settled else {}),
        "agent": {"type": agent},
        "schedule": _schedule(request, steps),
    }
    if request.self_play:
        shared["self_play"] = {"snapshot_every": max(_rounded(steps / 30), 1), "latest_share": 0.8}
    return Plan(
        merge(shared, sections), steps, f"{agent} with self-play" if request.self_play else agent, reason
    )


def _steps_to_spread_over(survey: Survey, copies: int, steps: int) -> int:
    """Returns the episode length if episodes are long, or else 0.

    With long episodes, the copies of the environment should start at different points of an episode.
    """
    length = round(survey.episode_length or 0)
    return length if length > ORDINARY_EPISODE and is_long(length, steps / copies) else 0


def _as_one_copy_with_replay(request: Request, copies: int, spread: int, steps: int) -> Request:
    """Restricts the request to agents with replay, if one copy of the environment must play long episodes.

    A single copy sees only one stretch of an episode at a time, and replay keeps the earlier stretches.
    """
    survey, agents = request.survey, [name for name in request.agents if name in _WITH_REPLAY]
    if request.seats or not agents:
        return request
    if copies == 1 and spread > LONG_EPISODE:
        return replace(request, agents=agents)
    # If random play fails early, only a trained policy reaches the later parts of an episode, so all the
    # run's steps go to one copy of the environment. This rule is not used under a time budget, where it would
    # slow down every task that has a high step limit.
    fails_early = survey.can_terminate and 2 * (survey.episode_length or math.inf) < survey.full_length
    are_steps_few = max(LONG_EPISODE, steps / _FEW_EPISODES) < survey.full_length <= steps
    if fails_early and are_steps_few and not (request.num_envs or request.seconds):
        return replace(request, agents=agents, most_copies=1)
    return request


def _can_spread(request: Request, env: dict[str, int], length: int, steps: int) -> bool:
    """Returns whether there is time to start the copies of the environment at different points of an episode.

    In a batched environment, the copies are advanced to those points in groups.
    """
    if request.is_batched:
        return env["num_envs"] <= MOST_GROUPS * max(steps // length, 1)
    seconds = (env["num_envs"] - 1) * length / 2 * request.survey.step_seconds / env.get("num_workers", 1)
    return seconds <= (_SPREADING_SHARE * request.seconds if request.seconds else DEFAULT_SECONDS)


def _is_endless(survey: Survey) -> bool:
    return not survey.episode_length and survey.steps_played >= LONGEST_EPISODE


def _best_agent(request: Request) -> tuple[str, str]:
    if request.seats:
        return ON_POLICY, "it keeps up with other agents that learn"
    spaces, with_ppo = request.spaces, _ppo(request).steps
    are_few = with_ppo < _STEPS_FOR_PPO and not spaces.observations.framed
    if spaces.actions.kind == "continuous":
        if are_few:
            return "SAC", _FEW_STEPS
        inputs = spaces.observations.width(1) + spaces.actions.size
        if (request.seconds or 0) >= _SECONDS_FOR_SAC and _sac(request).steps >= _STEPS_FOR_AN_INPUT * inputs:
            return "SAC", "there is time for many updates, and it ends higher than PPO"
    elif spaces.actions.kind == "discrete":
        if are_few and _dqn(request).steps >= _SHARE_FOR_DQN * with_ppo:
            return "DQN", _FEW_STEPS
        if _is_grid(request):
            return "PQN", "on a grid it ends higher than PPO"
    return "PPO", "it learns the most in a second here"


def _is_grid(request: Request) -> bool:
    """Returns whether the observation is a large grid. A small 2-D array may be just a table of readings."""
    is_large = request.spaces.observations.ordinary_size > _MANY_INPUTS
    return is_large and has_grid(request.spaces) and not request.has_torso


def _ppo(request: Request) -> Recipe:
    epochs = 4 if request.has_torso or request.spaces.observations.width(1) > _MANY_INPUTS else 8

    def sized(copies: int, batch_size: int) -> tuple[dict[str, int], int, int]:
        env, work = (
            _env_section(request, copies),
            _update_work(request, [64, 64], batch_size, passes=6),
        )
        return env, batch_size, _estimated_steps(request, env, epochs / batch_size * work)

    env, batch_size, steps = sized(256 if request.survey.steps_as_one else 16, 256)
    # Aim for about 150 rollouts, each long enough that returns do not depend on the critic alone.
    rollout, rate = min(max(steps / 150, 1024), 8192), 1.5e-3
    agent: dict[str, Any] = {"discount": 0.999 if request.survey.pays_at_end else 0.99, "epochs": epochs}
    # A short run uses short rollouts, which give more updates but make returns rely more on the critic.
    if steps < _STEPS_FOR_LONG_ROLLOUTS:
        (env, batch_size, steps), rollout, rate = sized(min(8, _power_of_two(steps / 160)), 64), 256, 3e-3
        agent |= {} if request.has_torso or request.survey.pays_at_end else {"gae_lambda": 0.5}
    rollout = _power_of_two(min(rollout, steps / 10))
    agent |= {
        "learning_rate": _decaying_rate(rate, steps, request),
        "rollout_steps_per_env": _rollout_steps_per_env(env, rollout),
        "batch_size": min(batch_size, max(rollout, 2)),
    }
    return Recipe({"env": env, "agent": agent}, steps)


def _ppo_in_game(request: Request) -> Recipe:
    """Plans PPO for a game. The other agents make returns noisy, so the discount and GAE lambda are low."""
    survey, seats, hidden = request.survey, request.seats or 1, [128, 128]
    is_board = request.self_play and not request.has_torso and _is_board(request.spaces)
    env, batch_size, epochs = (
        _env_section(request, 64),
        256,
        2 if is_board else 4 if request.self_play else 8,
    )
    work = _update_work(request, hidden, batch_size, passes=6) / batch_size
    work += _BOARD_CELL_WORK * request.spaces.observations.ordinary_size * is_board
    steps = _estimated_steps(request, env, survey.moves_per_step * (epochs * work + _MOVE_WORK))
    moves = steps * survey.moves_per_step
    rollout = _power_of_two(min(max(moves / 200, 1024), 4096, moves / 10))
    # The number of moves that one agent makes in an episode.
    turns = (survey.episode_length or math.inf) * survey.moves_per_step / seats
    agent: dict[str, Any] = {
        "learning_rate": _decaying_rate(5e-3 if request.self_play else 2e-3, steps, request),
        "discount": round(min(max(1 - 2 / turns, 0.9), 0.99), 2),
        "gae_lambda": 0.4 if request.self_play else 0.8,
        "rollout_steps_per_env": max(_power_of_two(rollout / (env["num_envs"] * seats)), 4),
        "batch_size": min(batch_size, max(rollout, 2)),
        "epochs": epochs,
    }
    network = {"torso": "board"} if is_board else {} if request.has_torso else {"hidden": hidden}
    return Recipe({"env": env, "agent": agent, "network": network}, steps)


def _is_board(spaces: Spaces) -> bool:
    layouts = (layout_for("board", part) for part in spaces.observations.ordinary)
    first = next(filter(None, layouts), None)
    return first is not None and _LEAST_BOARD_SIDE <= first.shorter_side <= _LONGEST_BOARD_SIDE


def _pqn(request: Request) -> Recipe:
    """Plans PQN with dense layers, which train several times as many steps per second as convolutions."""
    env, hidden, batch_size, epochs = _env_section(request, 64), [128, 64], 256, 2
    steps = _estimated_steps(
        request, env, epochs / batch_size * _update_work(request, hidden, batch_size, passes=2)
    )
    rollout = _power_of_two(min(2048, steps / 10))
    sections: Sections = {
        "env": env,
        "agent": {
            "learning_rate": _decaying_rate(2e-3, steps, request),
            "rollout_steps_per_env": _rollout_steps_per_env(env, rollout),
            "batch_size": min(batch_size, max(rollout, 2)),
            "epochs": epochs,
        },
        "network": {} if request.has_torso else {"hidden": hidden},
        "exploration": {"epsilon": {"from": 1, "to": 0.02, "steps": max(steps // 6, 1)}},
    }
    return Recipe(sections, steps)


def _dqn(request: Request) -> Recipe:
    """Plans DQN with nearly its default settings. More updates or a larger `n_step` scored worse."""
    env = _env_section(request, 1 if request.seconds is None else 4)
    batch_size = 32 if request.spaces.observations.framed else 128
    steps = _estimated_steps(request, env, _update_work(request, [128, 64], batch_size, passes=4) / 4)
    period = _power_of_two(min(max(steps / 100, 4), 64))
    sections: Sections = {
        "env": env,
        "agent": {
            "learning_rate": _decaying_rate(1e-3, steps, request),
            "batch_size": batch_size,
            "train_every": period,
            "updates_per_train": period // 4,
        },
        "exploration": {"epsilon": {"from": 1, "to": 0.05, "steps": min(max(steps // 2, 1), 10_000)}},
        "schedule": {"heatup_steps": min(steps // 4, 1000)},
    }
    return Recipe(sections, steps)


def _sac(request: Request) -> Recipe:
    """Plans SAC with small networks.

    Given the same training time, adding normalisation or a categorical critic did not raise the score.
    """
    survey, hidden, batch_size = request.survey, [64, 64], 128
    env = _env_section(request, 8 if request.steps is None or request.steps > 20_000 else 1)
    work = _update_work(request, hidden, batch_size, passes=9)
    # Updates get about as much time as environment steps. Without a time limit, each step gets two updates.
    affordable = survey.step_seconds / (work * survey.multiplication_seconds)
    ratio = 2.0 if request.seconds is None else _power_of_two(min(max(affordable, 0.5), 4) * 2) / 2
    steps = _estimated_steps(request, env, ratio * work)
    period = max(_power_of_two(min(32 / ratio, steps / 100)), math.ceil(1 / ratio))
    capacity = largest_capacity(request.spaces, 100_000 if request.has_torso else 1_000_000)
    sections: Sections = {
        "env": env,
        "agent": {
            "learning_rate": _decaying_rate(2e-3, steps, request),
            "batch_size": batch_size,
            "train_every": period,
            "updates_per_train": round(period * ratio),
            "updates_per_policy_update": 2,
            "target_update_rate": 0.01,
            "target_entropy_per_dimension": -0.5,
            **_sac_returns(survey, steps),
        },
        "network": {} if request.has_torso else {"hidden": hidden},
        "memory": {"capacity": min(max(2 * steps, 1000), capacity)},
        "schedule": {"heatup_steps": min(steps // 10, 5000)},
    }
    return Recipe(sections, steps)


def _sac_returns(survey: Survey, steps: int) -> dict[str, Any]:
    """Chooses SAC's `n_step` and related keys.

    N-step returns help if episodes can terminate or the run is short. Otherwise their bias does more harm.
    """
    if not survey.can_terminate:
        return {"n_step": 3 if steps < _STEPS_FOR_PPO else 1}
    # With negative rewards, n-step returns include the penalties for exploratory actions, which would teach
    # the agent to end its episodes early.
    if survey.mean_reward < 0:
        return {"n_step": 1}
    # Without a large final reward, each step probably pays a bonus for staying alive. A low discount would
    # undervalue that bonus, and so would taking the minimum of the two critics.
    return {"n_step": 3} | ({} if survey.pays_at_end else {"discount": 0.995, "policy_value": "mean"})


# If the best agent does not suit the preset, Auto takes the first agent here that does.
AGENTS = {"PPO": _ppo, "DQN": _dqn, "SAC": _sac, "PQN": _pqn}


def _rollout_steps_per_env(env: dict[str, int], rollout: int) -> int:
    return max(_power_of_two(rollout / env["num_envs"]), min(16, max(rollout, 2)))


def _env_section(request: Request, wanted: int) -> dict[str, int]:
    step = request.survey.step_seconds
    if not request.survey.steps_as_one:
        wanted = min(wanted, max(request.cores, _power_of_two(_LONGEST_ROUND / step)))
        if request.seconds and (opening := request.survey.opening_seconds):
            wanted = min(wanted, _power_of_two(_OPENING_SHARE * request.seconds / opening))
    count = request.num_envs or (
        min(wanted, request.most_copies or wanted) if request.survey.can_be_copied else 1
    )
    if request.has_process_for_each:
        return {"num_envs": count, "num_workers": count}
    if (asked := request.num_workers) is not None:
        for_each = math.ceil(count / (asked or 1))
        if request.most_copies:
            for_each = min(for_each, max(request.most_copies // (asked or 1), 1))
        count = request.num_envs or for_each * (asked or 1)
        return {"num_envs": count} | ({"num_workers": asked} if asked else {})
    workers = min(count, request.cores, int(count * step / _SECONDS_FOR_A_WORKER))
    return {"num_envs": count} | ({"num_workers": workers} if workers > 1 and not request.is_batched else {})


def _update_work(request: Request, hidden: list[int], batch_size: int, *, passes: int) -> float:
    """Estimates the number of multiplications in one update.

    `passes` is the measured cost of an update, as a multiple of the cost of one forward pass.
    """
    inputs = request.spaces.observations.ordinary_size
    dense = dense_work(request.spaces, request.hidden or hidden, ITEM_HIDDEN, request.survey.most_items)
    return _UPDATE_WORK + passes * batch_size * (CONVOLUTION_WORK * inputs if request.has_torso else dense)


def _estimated_steps(request: Request, env: dict[str, int], work_for_a_step: float) -> int:
    if request.seconds is None:
        assert request.steps
        return request.steps
    survey, count = request.survey, env["num_envs"]
    side_by_side = count if survey.steps_as_one else env.get("num_workers", 1)
    own_work = _ACTING_WORK / count + _COPY_WORK / (count if survey.steps_as_one else 1) + work_for_a_step
    each = survey.step_seconds / side_by_side + own_work * survey.multiplication_seconds
    each += ROUND_TRIP_SECONDS / count * request.has_process_for_each
    return max(min(_rounded(request.seconds / each), request.steps or math.inf), 1)  # type: ignore[return-value]


def _decaying_rate(rate: float, steps: int, request: Request) -> dict[str, float]:
    """Returns a decaying learning rate. Under a time limit it ends above 0, as the run may exceed `steps`."""
    rate = _RATE_FOR_IMAGES if request.spaces.observations.framed else rate
    return {"from": rate, "to": 0 if request.seconds is None else rate / 20, "steps": steps}


def _schedule(request: Request, steps: int) -> dict[str, Any]:
    survey = request.survey
    schedule = {
        "total_steps": request.steps or _SPARE_STEPS * steps,
        "evaluate_every": max(steps // 5, 1) if survey.can_be_copied and request.evaluates_beside else 0,
        "evaluation_share": _EVALUATION_SHARE,
        "checkpoint_every": max(steps // 10, 1),
        "log_every": max(min(steps // 100, 10_000), 1),
    }
    length = survey.episode_length or max(1000, 2 * survey.steps_played)
    # The final evaluation plays its episodes one after another, so each episode adds to the time.
    if request.seconds:
        affordable = _EVALUATION_SHARE * request.seconds / (length * evaluation_step_seconds(survey))
        schedule["evaluation_episodes"] = min(max(int(affordable), 1), 100 if request.self_play else 10)
    elif length > LONG_EPISODE:
        schedule["evaluation_episodes"] = min(max(int(2 * steps / length), 1), 10)
    is_too_long = (
        length > LONG_EPISODE and schedule["evaluation_episodes"] * length > _EVALUATION_SHARE * steps
    )
    if is_too_long or not (survey.episode_length or survey.steps_played < LONG_EPISODE):
        schedule["evaluate_every"] = 0  # an evaluation during training would be abandoned or cut off
    return schedule


def evaluation_step_seconds(survey: Survey) -> float:
    return survey.step_seconds + _ACTING_WORK * survey.multiplication_seconds


def _power_of_two(number: float) -> int:
    return 2 ** int(math.log2(max(number, 1)))


def _rounded(number: float) -> int:
    return int(float(f"{number:.2g}"))
