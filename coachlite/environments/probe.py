"""Playing at random in one copy, which is how loading finds things out about an environment."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from coachlite.environments.factory import EnvFactory
from coachlite.environments.runner import Outcome
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.workers import open_copies
from coachlite.environments.wrapper import RunPhase
from coachlite.system.seeds import ModuleGenerators, globals_kept, stream

_ACTIONS_AT_ONCE = 256  # drawing one action at a time can cost more than a step


class CopyId(NamedTuple):
    number: int = 0  # among the copies of its phase
    phase: RunPhase = RunPhase.TRAIN


FIRST_COPY = CopyId()


class Probe:
    """A copy that is neither shown nor restarted. A failure of the environment raises `UserCodeError`."""

    outcome: Outcome  # of the latest reset or step

    def __init__(
        self, factory: EnvFactory, seed: int, which: CopyId = FIRST_COPY, *, in_worker: bool = False
    ) -> None:
        factory = factory.unwatched().with_settings(max_restarts=0)
        self._number, self._actions = which.number, factory.spaces.actions
        self._copies = open_copies(factory, [which.number], which.phase, workers=int(in_worker))
        self.runner = None  # only a copy in this process has one
        if isinstance(self._copies, LocalCopies):
            self.runner = self._copies.runners[which.number]
            self.runner.name = "The environment"
        else:
            try:
                self._call("has_time_limit")  # any call waits until the worker has made its copy
            except BaseException:
                self.close()
                raise
        self.is_over = True  # the next call must be a reset
        self.seed_actions(seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def close(self) -> None:
        self._copies.close()

    def seed_actions(self, seed: int) -> None:
        self._rng = stream(seed, "actions")
        self._drawn: list[Any] = []

    def random_action(self) -> Any:
        if (mask := self.outcome.action_mask) is not None:
            return self._actions.random(self._rng, 1, mask[None])[0]
        self._drawn = self._drawn or list(self._actions.random(self._rng, _ACTIONS_AT_ONCE, None))
        return self._drawn.pop()

    def reset(self, seed: int) -> Outcome:
        return self._advance("reset", seed)

    def step(self, action: Any = None) -> Outcome:
        """Takes the encoded action, or else a random one."""
        return self._advance("step", self.random_action() if action is None else action)

    def _advance(self, method: str, argument: Any) -> Outcome:
        self.is_over = True  # in case the call fails
        self.outcome = outcome = self._call(method, argument)
        self.is_over = outcome.terminated or outcome.truncated
        return outcome

    def _call(self, method: str, *arguments: Any) -> Any:
        if self.runner:
            return self.runner.call(method, *arguments)
        return self._copies.call(method, {self._number: arguments})[0]


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Hides warnings, and afterwards restores the random generators that all copies share."""
    with globals_kept(), ModuleGenerators().kept(), warnings.catch_warnings(action="ignore"):
        yield
