"""What episodes, evaluations and runs come to. The fields match the JSON that the commands print."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError


@dataclass(frozen=True)
class Episode:
    step: int
    phase: str
    episode_return: float
    episode_length: int
    info: dict[str, float] = field(default_factory=dict)
    env_index: int = 0


@dataclass(frozen=True)
class Episodes:
    """Those that ended at one step, with a row for each."""

    step: int
    phase: str
    returns: Any
    lengths: Any
    copies: Any
    info: dict[int, dict[str, float]]  # by copy, for those that have any

    def __len__(self) -> int:
        return len(self.returns)

    def __iter__(self) -> Iterator[Episode]:
        rows = zip(self.returns.tolist(), self.lengths.tolist(), self.copies.tolist(), strict=True)
        for episode_return, length, copy in rows:
            yield Episode(self.step, self.phase, episode_return, length, self.info.get(copy, {}), copy)


@dataclass(frozen=True)
class Evaluation:
    episodes: int
    mean_return: float | None
    std_return: float | None
    mean_length: float | None
    returns: list[float]
    step: int

    def reaches(self, score: float | None) -> bool:
        return score is not None and self.mean_return is not None and self.mean_return >= score

    def __str__(self) -> str:
        if not self.episodes:
            return "no episode finished"
        return (
            f"mean return {self.mean_return:.2f} ± {self.std_return:.2f} over {self.episodes:,} "
            f"episode{'s' * (self.episodes != 1)}, mean length {self.mean_length:.1f}, at step {self.step:,}"
        )


@dataclass(frozen=True)
class HeldOut:
    """How a policy fares on recorded episodes that it has not learned from."""

    episodes: int
    signals: dict[str, float]
    step: int

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self.signals.items())
        return f"{figures} over {self.episodes:,} episode{'s' * (self.episodes != 1)}, at step {self.step:,}"


@dataclass
class Summary:
    run_dir: Path
    status: str = "running"  # or finished, interrupted, failed
    stop_reason: str | None = None
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    wall_time: float = 0.0
    exact_resume: bool = True
    last_evaluation: Evaluation | None = None
    best_evaluation: Evaluation | None = None
    last_held_out: HeldOut | None = None
    best_held_out: HeldOut | None = None
    dataset_checksum: str | None = None
    init_from: str | None = None
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    failed_at: int | None = None  # the step, which is before `steps` if the run had gone back
    restarts: int = 0
    device: str | None = None

    def last_reaches(self, score: float | None) -> bool:
        return self.last_evaluation is not None and self.last_evaluation.reaches(score)

    def require_same_data(self, data: Any) -> None:
        """`data` is the `Dataset` that the run would go on with, if any."""
        if data and self.dataset_checksum not in (None, data.checksum):
            raise PresetError(
                f"The data has changed: {data.name} is not what {self.run_dir} began with. To resume, name "
                "the original with --set dataset.path=...; to go on from the run's weights with this data, "
                "start a new run with --init-from."
            )

    def to_json(self) -> dict[str, Any]:
        """Without `run_dir`, since the folder may be moved."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "run_dir"}

    @classmethod
    def from_json(cls, run_dir: Path, data: dict[str, Any]) -> "Summary":
        known = {field.name for field in dataclasses.fields(cls)}
        values = {name: value for name, value in data.items() if name in known}
        for name in ("last_evaluation", "best_evaluation"):
            values[name] = values.get(name) and Evaluation(**values[name])
        for name in ("last_held_out", "best_held_out"):
            values[name] = values.get(name) and HeldOut(**values[name])
        return cls(run_dir, **values)
