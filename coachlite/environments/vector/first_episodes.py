"""Copies of an environment for evaluation. Each plays one episode, and then waits for the others."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from coachlite.environments.factory import EnvFactory
from coachlite.environments.runner import Observer
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.time_step import CopiesFailed, EpisodesCut, TimeStep
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed, seed_globals

log = logging.getLogger(__name__)


class SingleEpisodes:
    """Separate copies of an ordinary, unbatched environment. Each is reset with its episode's own seed."""

    has_one_seed = False
    has_time_limit: bool  # known after the first reset

    def __init__(self, copies: LocalCopies | WorkerCopies, num_envs: int, restarts: Restarts) -> None:
        self.num_envs, self._copies, self._restarts = num_envs, copies, restarts
        self._failures_in_a_row = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if isinstance(self._copies, LocalCopies):
            self._copies.cleanup.__exit__(*exception)  # passes on the error, so that a video is discarded
        self._copies.close()

    def show_to(self, observers: Sequence[Observer]) -> None:
        if isinstance(self._copies, LocalCopies):
            self._copies.runners[0].observers[:0] = observers

    def reset(
        self, seeds: np.ndarray, *, with_globals: bool = False, options: dict[str, Any] | None = None
    ) -> PolicyInput:
        """Begins an episode for each seed.

        With `with_globals`, the seeds are also used to seed `random` and `numpy.random`.
        """
        try:
            if options:
                self._copies.call("set_options", dict.fromkeys(range(len(seeds)), (options,)))
            # Environment 0 may have been borrowed from the agent, and so may be in another phase.
            self._copies.call("set_attribute", {0: ("phase", RunPhase.TEST)})
            self.has_time_limit = bool(self._copies.call("has_time_limit", {0: ()})[0])
            if with_globals:
                calls = {copy: (derive_seed(seed, "globals"),) for copy, seed in enumerate(seeds)}
                self._copies.call("seed_globals", calls)
            return self._copies.reset(np.arange(len(seeds)), seeds).inputs(np.ones(len(seeds), bool))
        except CopiesFailed as failure:
            self._restart(failure)

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        try:
            step = self._copies.step(copies, actions)
        except CopiesFailed as failure:
            self._restart(failure)
        self._failures_in_a_row = 0
        return step

    def raw_observations(self, copies: np.ndarray) -> list[Any]:
        return self.ask("raw_observation", copies)

    def latest_kpis(self, copies: np.ndarray) -> np.ndarray:
        return np.array(self.ask("latest_kpis", copies))

    def kpis_so_far(self, copy: int) -> dict[str, float]:
        return self.ask("kpis_so_far", [copy])[0]

    def ask(self, method: str, copies: Iterable[int]) -> list[Any]:
        """Calls a `Runner` method, with no arguments, in each of these environments. Returns the results."""
        try:
            return self._copies.call(method, dict.fromkeys(map(int, copies), ()))
        except CopiesFailed as failure:
            self._restart(failure)

    def _restart(self, failure: CopiesFailed) -> NoReturn:
        self._failures_in_a_row += 1
        self._restarts.allow(failure.reasons, failures_in_a_row=self._failures_in_a_row)
        raise EpisodesCut(failure.copies)

    def get_states(self) -> list[Any]:
        return self._copies.call("get_state", dict.fromkeys(range(self.num_envs), ()))

    def set_states(self, states: list[Any], seed: int) -> bool:
        """Resets the environments and restores their saved states. Returns whether that succeeded."""
        calls = {copy: (state,) for copy, state in enumerate(states[: self.num_envs]) if state}
        with contextlib.suppress(EpisodesCut):
            self.reset(np.full(self.num_envs, seed))
            try:
                return all(self._copies.call("set_state", calls))
            except UserCodeError as error:
                log.warning("%s", error)
        return False


class BatchedEpisodes:
    """A batched environment for evaluation, reset with one seed for each batch of episodes.

    A sub-environment whose episode has ended continues with random actions, and its results are dropped.
    """

    # All sub-environments share one seed, so repeating one episode means repeating the whole batch.
    has_one_seed = True

    def __init__(self, factory: EnvFactory, num_envs: int, restarts: Restarts) -> None:
        self._vector = GymVector(factory, num_envs, RunPhase.TEST, factory.evaluation_index, restarts)
        self._actions, self._rng = factory.spaces.actions, np.random.default_rng(0)
        self.num_envs, self.has_time_limit = self._vector.num_envs, self._vector.has_time_limit
        self.close, self.kpis_so_far = self._vector.close, self._vector.kpis.logged

    def reset(
        self, seeds: np.ndarray, *, with_globals: bool = False, options: dict[str, Any] | None = None
    ) -> PolicyInput:
        assert not options, "an episode that has options plays in a copy of its own"
        if with_globals:
            seed_globals(derive_seed(seeds[0], "globals"))
        self._rng = np.random.default_rng(seeds[0])
        return self._vector.reset(int(seeds[0])).rows(np.arange(len(seeds)))

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        all_rows = self._actions.random(self._rng, self.num_envs, self._vector.observe().action_mask)
        if isinstance(actions, Decoded):
            all_rows = self._actions.decode_batch(all_rows).view(Decoded)
        all_rows[copies] = actions
        return self._vector.step(all_rows).rows(copies)

    def raw_observations(self, copies: np.ndarray) -> list[Any]:
        all_rows = self._vector.raw_observations()
        return [all_rows[copy] for copy in copies]

    def latest_kpis(self, copies: np.ndarray) -> np.ndarray:
        return self._vector.kpis.latest[:, copies].T
