"""Making the environment once while a preset loads, to read its spaces and to show a fault early."""

import contextlib

from coachlite.config.document import Problem
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probing import read_spaces, require_fit
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import Game
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.system.watchdog import watched


@watched
def try_environment(factory: EnvFactory) -> tuple[Spaces | Game | None, list[Problem]]:
    """Makes one copy. Returns its spaces, or None if that fails, and the problems found."""
    phase, seed = RunPhase.TEST if factory.evaluates else RunPhase.TRAIN, derive_seed(factory.seed, "spaces")
    key = "level" if factory.settings.level else "type"
    try:
        with globals_seeded(seed), contextlib.closing(factory.create(0, phase)) as env:
            spaces = read_spaces(env, seed, grows=factory.evaluates)
    except PresetError as error:
        message = str(error)
        key = "action_selects" if message.startswith("env.action_selects") else key
    except UserCodeError as error:
        message = f"at the first reset, {error}"
    except (Exception, SystemExit) as error:
        key = "kwargs" if isinstance(error, TypeError) and factory.settings.kwargs else "level"
        message = _not_made(error)
    else:
        has_own_evaluation = factory.settings.evaluation_kwargs and not factory.evaluates
        return spaces, _evaluation_problems(factory, spaces, seed) if has_own_evaluation else []
    return None, [Problem(("env", key), message)]


def _evaluation_problems(factory: EnvFactory, spaces: Spaces, seed: int) -> list[Problem]:
    """Makes evaluation's copy too, so that its faults show at loading and not at the first evaluation."""
    try:
        with globals_seeded(seed), contextlib.closing(factory.create(0, RunPhase.TEST)) as env:
            require_fit(spaces, env, "the evaluation's environment")
    except Exception as error:
        message = str(error) if isinstance(error, PresetError) else _not_made(error)
        return [Problem(("env", "evaluation_kwargs"), message)]
    return []


def _not_made(error: BaseException) -> str:
    reason = one_line(error).partition(" was raised from the environment creator")[0]
    return f"making the environment failed with {reason}"
