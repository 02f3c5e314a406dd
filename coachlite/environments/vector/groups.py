"""A batched environment's copies in training: one `VectorEnv`, or several at different steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.environments.factory import EnvFactory
from coachlite.environments.spaces.description import PolicyInput, concatenate
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.time_step import EpisodesCut, Restored, Skipped, TimeStep


class VectorGroups:
    """Copies that start at different steps of a long episode need a `VectorEnv` for each group."""

    def __init__(self, factory: EnvFactory, restarts: Restarts, groups: int = 1) -> None:
        self._factory, self._restarts, self.num_envs = factory, restarts, factory.settings.num_envs
        self._groups: list[tuple[np.ndarray, GymVector]] = []  # each with its rows
        self._open(groups)

    def _open(self, count: int) -> None:
        self.close()
        self._groups = []
        try:
            for index, rows in enumerate(np.array_split(np.arange(self.num_envs), count)):
                vector = GymVector(self._factory, len(rows), index=index, restarts=self._restarts)
                self._groups.append((rows, vector))
        except BaseException:
            self.close()
            raise
        self._only = self._groups[0][1] if count == 1 else None

    @property
    def is_amid_step(self) -> bool:
        return any(vector.is_amid_step for _, vector in self._groups)

    @property
    def lacks_own_state(self) -> bool:
        return any(vector.lacks_own_state for _, vector in self._groups)

    def observe(self) -> PolicyInput:
        if self._only:
            return self._only.observe()
        self._inputs = self._each(lambda _, vector: vector.observe())
        return PolicyInput._make(map(concatenate, zip(*self._inputs, strict=True)))

    def _each(self, call: Callable[[np.ndarray, GymVector], Any]) -> list[Any]:
        results = []
        for rows, vector in self._groups:
            try:
                results.append(call(rows, vector))
            except EpisodesCut:
                raise EpisodesCut(rows) from None
        return results

    def step(self, actions: np.ndarray) -> TimeStep:
        if self._only:
            return self._only.step(actions)
        steps: list[TimeStep] = []
        for (rows, vector), inputs in zip(self._groups, self._inputs, strict=True):
            try:
                steps.append(vector.step(actions[rows]))
            except EpisodesCut:
                steps.append(TimeStep.cut_at(inputs))
        resets = [
            np.zeros(len(step.reward), bool) if step.autoreset is None else step.autoreset for step in steps
        ]
        has_resets = any(step.autoreset is not None for step in steps)
        return TimeStep.joined(steps)._replace(autoreset=np.concatenate(resets) if has_resets else None)

    def skip(self, steps: np.ndarray) -> Skipped:
        parts = [vector.skip(steps[rows]) for rows, vector in self._groups]
        return Skipped._make(map(np.concatenate, zip(*parts, strict=True)))

    def set_attribute(self, name: str, value: Any) -> None:
        for _, vector in self._groups:
            vector.set_attribute(name, value)

    def close(self) -> None:
        for _, vector in self._groups:
            vector.close()

    def get_state(self) -> dict[str, Any]:
        if self._only:
            return self._only.get_state()
        has_failed = self.is_amid_step
        for _, vector in self._groups:  # if one group failed, those before it are a step ahead
            vector.is_amid_step = has_failed
        return {"groups": [vector.get_state() for _, vector in self._groups]}

    def set_state(self, state: dict[str, Any]) -> Restored:
        states = state.get("groups", [state])
        if len(states) != len(self._groups):
            self._open(len(states))
        why, anew = None, []
        for (rows, vector), own in zip(self._groups, states, strict=True):
            restored = vector.set_state(own)
            why = why or restored.why_inexact
            anew += rows[list(restored.begun_anew)].tolist()
        return Restored(why, anew)
