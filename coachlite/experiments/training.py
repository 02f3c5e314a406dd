"""`coachlite.train`: a run in one call."""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coachlite.config.objects import PythonObject, is_stored_exactly
from coachlite.environments.levels import find_level
from coachlite.errors import PresetError
from coachlite.experiments.run import run
from coachlite.loading.load import load_preset
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary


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
    """The `env` section. Arguments that YAML would change, such as tuples, are kept as Python objects."""
    if env is None:
        return None
    section = dict(env) if isinstance(env, Mapping) else {"level": env}
    if isinstance(level := section.get("level"), str) and level.startswith("__main__:"):
        section["level"] = find_level(level)  # a worker process could not import it by that name
    for key in ("kwargs", "evaluation_kwargs"):
        if isinstance(section.get(key), Mapping):
            section[key] = {
                name: value if is_stored_exactly(value) else PythonObject(value)
                for name, value in section[key].items()
            }
    return section


def _run_name(env: Mapping[str, Any], agent: Mapping[str, Any]) -> str:
    """The name of the run's folder under ./experiments, such as `CartPole-v1_PPO`."""
    level = env.get("level", env.get("type", "dataset"))
    if not isinstance(level, str):
        level = getattr(level, "unwrapped", level) if not callable(level) else getattr(level, "func", level)
        level = getattr(level, "__name__", type(level).__name__)
    words = level.rpartition(":")[2], str(agent.get("type", ""))
    return "_".join(re.findall(r"[\w-]+", " ".join(words))) or "preset"
