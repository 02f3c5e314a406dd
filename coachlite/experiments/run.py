"""One run: make the environment, build the agent, and call its `improve()` or `evaluate()`."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from coachlite.agents.registry import create_agent, require_playable
from coachlite.config.objects import PythonObject, is_stored_exactly
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import create_environment
from coachlite.environments.levels import find_level
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, one_line
from coachlite.evaluation.evaluable import Evaluable
from coachlite.evaluation.games import team_policies
from coachlite.evaluation.players import Policies
from coachlite.loading.footprint import require_room_for_workers
from coachlite.loading.load import load_preset
from coachlite.policy.network import NetworkPolicy
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary
from coachlite.system.watchdog import noticing_hangs, watched


class StoredRun(Evaluable):
    """Evaluates a checkpoint whose policy runs in NumPy, with no agent and no TensorFlow."""

    def __init__(self, env: EnvironmentWrapper, tuning_parameters: TuningParameters) -> None:
        require_playable(env, tuning_parameters.env, tuning_parameters.spaces)
        super().__init__(env, tuning_parameters)
        self.load_checkpoint()

    def _load_policy(self, policy: dict[str, Any]) -> None:
        if not policy["description"]:
            raise PresetError(
                "The run's newest checkpoint is of another kind of agent. Run `evaluate` again."
            )
        states = team_policies(policy, self.spaces)
        self._policies = {name: NetworkPolicy.from_state(own) for name, own in states.items()}
        self.step = policy["step"]

    def current_policies(self) -> Policies:
        return self._policies


def run(tuning_parameters: TuningParameters, **evaluation: Any) -> Any:
    """Trains and returns a `Summary`. If `tuning_parameters.evaluate` is set, returns an `Evaluation`."""
    if not tuning_parameters.evaluate:
        require_room_for_workers(tuning_parameters.env, tuning_parameters.cluster)
    with opened_agent(tuning_parameters) as agent:
        return agent.evaluate(**evaluation) if tuning_parameters.evaluate else agent.improve()


@watched
def open_environment(tuning_parameters: TuningParameters) -> EnvironmentWrapper:
    try:
        env = create_environment(tuning_parameters)
    except PresetError:
        raise
    except Exception as error:
        raise PresetError(f"Making the environment failed with {one_line(error)}") from error
    if env is not None:
        env._is_as_preset = True
    return env


@contextlib.contextmanager
def opened_agent(tuning_parameters: TuningParameters) -> Iterator[Any]:
    """Yields the agent, or a `StoredRun` if there is no `agent` section. Closes the environment on exit."""
    with noticing_hangs():
        env, agent = open_environment(tuning_parameters), None
        try:
            agent = (create_agent if tuning_parameters.agent else StoredRun)(env, tuning_parameters)
            yield agent
        finally:
            if env is not None and (agent is None or agent.env is env):
                close_or_warn(env.close)


def train(
    env: Any,
    agent: str | Mapping[str, Any] = "Auto",
    *,
    run_dir: str | Path | None = None,
    resume: bool = False,
    init_from: str | Path | None = None,
    callbacks: Sequence[Any] = (),
    **sections: Any,
) -> Summary:
    """Trains an agent, and returns the run's summary. Bad input raises `PresetError`.

    `env` is an id, a `module:Name`, a class, a function that makes the environment, an instance, or the
    whole `env` section. `agent` is a name or the whole `agent` section. `sections` are a preset's other
    top-level keys, such as `seed` and `schedule`.
    """
    started_at = time.monotonic()
    if not isinstance(agent, str | Mapping):
        raise PresetError(
            f'agent: expected a name such as "PPO", or the whole section, not {agent!r:.60}. '
            "A class of your own gets its name from register_agent."
        )
    env_section, agent_section = _env_section(env), {"type": agent} if isinstance(agent, str) else agent
    preset = {"env": env_section, "agent": agent_section, **sections}
    if callbacks:
        preset["callbacks"] = callbacks
    name = _run_name(env_section or {}, agent_section)
    if resume and run_dir is None and (newest := RunFolder.newest(name)):
        if getattr((env_section or {}).get("level"), "__name__", None) == "<lambda>":
            raise PresetError(
                "A lambda has no name to find its run by, so resume=True needs run_dir. "
                f"The newest run of any lambda is {newest.path}."
            )
        run_dir = newest.path
    resume = resume and bool(run_dir)
    parameters = load_preset(
        preset, run_dir=run_dir, resume=resume, init_from=init_from, _started_at=started_at
    )
    return run(parameters.replace(name=name))


def _env_section(env: Any) -> dict[str, Any] | None:
    """Builds a preset's `env` section.

    A constructor argument that YAML cannot store exactly, such as a tuple, is wrapped in `PythonObject`.
    """
    if env is None:
        return None
    section = dict(env) if isinstance(env, Mapping) else {"level": env}
    if isinstance(level := section.get("level"), str) and level.startswith("__main__:"):
        section["level"] = find_level(level)  # a worker process cannot import from `__main__`
    for key in ("kwargs", "evaluation_kwargs"):
        if isinstance(section.get(key), Mapping):
            section[key] = {
                name: value if is_stored_exactly(value) else PythonObject(value)
                for name, value in section[key].items()
            }
    return section


def _run_name(env: Mapping[str, Any], agent: Mapping[str, Any]) -> str:
    """Returns the name of the run's folder under ./experiments, such as `CartPole-v1_PPO`."""
    level = env.get("level", env.get("type", "dataset"))
    if not isinstance(level, str):
        level = getattr(level, "unwrapped", level) if not callable(level) else getattr(level, "func", level)
        level = getattr(level, "__name__", type(level).__name__)
    words = level.rpartition(":")[2], str(agent.get("type", ""))
    return "_".join(re.findall(r"[\w-]+", " ".join(words))) or "preset"
