"""The interface that the trainer needs from an agent. `Agent` implements and documents each member."""

from typing import Any, ClassVar, Literal, Protocol

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.wrapper import RunPhase
from coachlite.evaluation.evaluator import Run
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay
from coachlite.policy.normalization import RunningMoments
from coachlite.policy.policy import Policy, PolicySettings


class Algorithm(Run, Protocol):
    tuning_parameters: TuningParameters
    spaces: Spaces
    phase: RunPhase
    learns_offline: ClassVar[bool]
    predicts_returns: ClassVar[bool]
    settings: Any
    normalizer: RunningMoments | None
    weights: Any
    threads: int
    policy_settings: PolicySettings
    _trains_here: bool

    @property
    def sequence_steps(self) -> int: ...

    def current_policy(self, phase: RunPhase = ...) -> Policy: ...

    def _policy_state(self) -> dict[str, Any]: ...

    def _load_policy(self, policy: dict[str, Any]) -> None: ...

    def normalizes(self, what: Literal["observation", "reward"]) -> bool: ...

    def update_normalizer(self, observations: np.ndarray) -> None: ...

    def drawn_columns(self, count: int, rng: np.random.Generator) -> Columns: ...

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None: ...

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns: ...

    def prepare(self, rollout: Any, now: Any) -> Any: ...

    def update(self, batch: Any, now: Any) -> Any: ...

    def conclude(self, rollout: Any, now: Any) -> Any: ...
