"""What an environment's copies share, and how many of them can be open at once."""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.given import given_instance
from coachlite.environments.global_random import ModuleGenerators
from coachlite.environments.levels import is_bundled
from coachlite.environments.sharing.trial import Trial
from coachlite.environments.sharing.trial_copies import FAILURES, CopyId, NoNeighbour, TrialCopy
from coachlite.environments.wrapper import RunPhase
from coachlite.system.pickling import pack
from coachlite.system.seeds import derive_seed, globals_kept

log = logging.getLogger(__name__)

_FINDINGS = {
    "process": "Copies of the environment share state within a process, such as a module's or a class's "
    "variables",
    "machine": "Copies of the environment share state across processes, such as a file of a fixed name",
}


def finding(shared_state: str) -> str:
    return f"{_FINDINGS[shared_state]}, so a copy plays differently beside another than alone."


def can_be_tried(env: EnvSettings) -> bool:
    """Hardware is not moved for a trial, and a simulator that may die or hang stays in its workers."""
    is_isolated = env.num_workers and (env.max_restarts or env.step_timeout)
    is_real = env.resume == "restart"
    return not (is_real or is_isolated or given_instance(env.level) is not None or is_bundled(env))


def can_have_workers(env: EnvSettings) -> bool:
    """What was given from Python may hold a lock or a connection, which cannot be pickled."""
    try:
        pack(env)
    except Exception:
        return False
    return not env.batched


def find_shared_state(parameters: TuningParameters, ids: Sequence[CopyId]) -> Any:
    """A value of `env.shared_state` for the copies in `ids`, or None if no two could play side by side."""
    with _unobserved(parameters) as quiet:
        try:
            if not Trial(quiet, ids, in_workers=False).finds_sharing():
                return "none"
        except (NoNeighbour, *FAILURES):
            return None
        with contextlib.suppress(NoNeighbour, *FAILURES):
            if Trial(quiet, ids, in_workers=True).finds_sharing():
                return "machine"
        return "process"


def count_copies(
    parameters: TuningParameters, ids: Sequence[CopyId], seconds: float = math.inf
) -> tuple[int, str] | None:
    """If one of `ids` fails while those before it are open: their number, and the last line of the error."""
    seed, deadline = derive_seed(parameters.seed, "spaces"), time.monotonic() + seconds
    with _unobserved(parameters) as quiet, contextlib.ExitStack() as cleanup:
        for count, which in enumerate(ids):
            try:
                cleanup.enter_context(contextlib.closing(TrialCopy(quiet, which))).reset(seed)
            except FAILURES as error:
                return (count, str(error).splitlines()[-1]) if count else None
            if count and time.monotonic() > deadline:
                break
    return None


def independent_copies(parameters: TuningParameters, count: int) -> int:
    """How many of `count` evaluation episodes can play side by side in this process."""
    env = parameters.env
    if count == 1 or env.batched:
        return count
    shared_state = env.shared_state
    if shared_state is None and parameters.evaluate and can_be_tried(env):  # training's were tried at loading
        shared_state = find_shared_state(parameters, [CopyId(0, RunPhase.TEST), CopyId(1, RunPhase.TEST)])
    if shared_state not in _FINDINGS:
        return count
    log.warning("%s Evaluation plays one episode at a time.", finding(shared_state))
    return 1


@contextlib.contextmanager
def _unobserved(parameters: TuningParameters) -> Iterator[TuningParameters]:
    """A trial shows nothing, restarts nothing, and leaves the shared random generators as they were."""
    with globals_kept(), ModuleGenerators().kept(), warnings.catch_warnings(action="ignore"):
        yield parameters.replace(
            env=parameters.env.model_copy(update={"max_restarts": 0}),
            visualization=VisualizationSettings(),
            video=None,
        )
