"""What an environment's copies share, and how many of them can be open at once."""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.given import given_instance
from coachlite.environments.global_random import ModuleGenerators
from coachlite.environments.levels import is_bundled
from coachlite.environments.sharing.trial import Trial
from coachlite.environments.sharing.trial_copies import FAILURES, CopyId, NoNeighbour, TrialCopy, TrialWorker
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, last_line
from coachlite.runs.folder import RunFolder
from coachlite.system.pickling import pack
from coachlite.system.seeds import derive_seed, globals_kept

log = logging.getLogger(__name__)

_FINDINGS = {
    "process": "Copies of the environment share state within a process, such as a module's or a class's "
    "variables",
    "machine": "Copies of the environment share state across processes, such as a file of a fixed name",
}


def finding(shared_state: str) -> str:
    effect = "so a copy plays differently beside another than alone"
    return f"{_FINDINGS[shared_state]}, {effect} (env.shared_state: {shared_state})."


def can_be_tried(env: EnvSettings) -> bool:
    """Hardware is not moved for a trial, an instance has no copies, and bundled code shares nothing."""
    return not (env.resume == "restart" or given_instance(env.level) is not None or is_bundled(env))


def can_have_workers(env: EnvSettings) -> bool:
    """What was given from Python may hold a lock or a connection, which cannot be pickled."""
    try:
        pack(env)
    except Exception:
        return False
    return not env.batched


def find_shared_state(parameters: TuningParameters, ids: Sequence[CopyId]) -> Any:
    """A value of `env.shared_state` for the copies in `ids`, or None if no two could play side by side."""
    in_one_process = _where_copies_run(_shares, parameters, ids, False)
    if in_one_process is False:
        return "none"
    # An engine that allows one copy in a process may still have several, each in its worker.
    has_several = in_one_process or parameters.env.num_workers
    if has_several and _where_copies_run(_shares, parameters, ids, True):
        return "machine"
    return in_one_process and "process"


def _where_copies_run(function: Callable[..., Any], parameters: TuningParameters, *arguments: Any) -> Any:
    """A simulator that is given workers may die or hang, so then `function` runs in one. None if it died."""
    if not parameters.env.num_workers:
        return function(parameters, *arguments)
    first = CopyId(0, RunPhase.TRAIN)
    with contextlib.suppress(*FAILURES), contextlib.closing(TrialWorker(parameters, first)) as worker:
        return worker.ask(function, *arguments)
    return None


def _shares(parameters: TuningParameters, ids: Sequence[CopyId], across_processes: bool) -> bool | None:
    with unobserved(parameters) as quiet, contextlib.suppress(NoNeighbour, *FAILURES):
        return Trial(quiet, ids, in_workers=across_processes).finds_sharing()
    return None


def count_copies(
    parameters: TuningParameters, ids: Sequence[CopyId], seconds: float = math.inf
) -> tuple[int, str] | None:
    """If one of `ids` fails while those before it are open: their number, and the last line of the error."""
    return _where_copies_run(_count, parameters, ids, seconds)


def _count(parameters: TuningParameters, ids: Sequence[CopyId], seconds: float) -> tuple[int, str] | None:
    seed, deadline = derive_seed(parameters.seed, "spaces"), time.monotonic() + seconds
    with unobserved(parameters) as quiet, contextlib.ExitStack() as cleanup:
        for count, which in enumerate(ids):
            try:
                cleanup.enter_context(contextlib.closing(TrialCopy(quiet, which))).reset(seed)
            except FAILURES as error:
                return (count, last_line(error)) if count else None
            if count and time.monotonic() > deadline:
                break
    return None


def independent_copies(parameters: TuningParameters, count: int) -> int:
    """How many of `count` evaluation episodes can play side by side. Raises where not even one can."""
    env, run_dir = parameters.env, parameters.run_dir
    is_beside_trainer = bool(parameters.evaluate and run_dir and RunFolder(run_dir).is_training())
    has_several = count > 1 and not env.batched
    if not (has_several or is_beside_trainer):
        return count
    shared_state = env.shared_state
    if shared_state is None and parameters.evaluate and can_be_tried(env):  # training's were tried at loading
        shared_state = find_shared_state(parameters, [CopyId(0, RunPhase.TEST), CopyId(1, RunPhase.TEST)])
    if shared_state == "machine" and is_beside_trainer:
        raise PresetError(
            f"{finding(shared_state)} Evaluating now would disturb the trainer in {run_dir}. "
            "Wait for it to end, or stop it and resume afterwards."
        )
    if shared_state not in _FINDINGS or not has_several:
        return count
    log.warning("%s Evaluation plays one episode at a time.", finding(shared_state))
    return 1


@contextlib.contextmanager
def unobserved(parameters: TuningParameters) -> Iterator[TuningParameters]:
    """A trial shows nothing, restarts nothing, and leaves the shared random generators as they were."""
    with globals_kept(), ModuleGenerators().kept(), warnings.catch_warnings(action="ignore"):
        yield parameters.replace(
            env=parameters.env.model_copy(update={"max_restarts": 0}),
            visualization=VisualizationSettings(),
            video=None,
        )
