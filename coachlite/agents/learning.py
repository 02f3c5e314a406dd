"""What every run has, wherever its lessons come from: a learner, and the means of its signals."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from coachlite.config import imports
from coachlite.learning.learner import Learner
from coachlite.runs.stopwatch import Stopwatch

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent


class Learning:
    period = 1
    heatup_steps = 0

    def __init__(self, agent: "Agent") -> None:
        parameters = agent.tuning_parameters
        self.agent = agent
        self.total_steps = parameters.schedule.total_steps
        self.learner = Learner(
            agent,
            list(agent.weights.networks().values()),
            compute=parameters.compute,
            seed=parameters.seed,
            normalizer=agent.normalizer,
            transform=agent.settings.batch_transform and imports.resolve(agent.settings.batch_transform),
        )
        self._signal_sums: Counter[str] = Counter()
        self._lessons = 0

    def begin(self) -> None:
        """Once in a run's life, before its first step."""

    def time_with(self, stopwatch: Stopwatch) -> None:
        stopwatch.watch("updates", self.learner, "learn")
        stopwatch.watch("compiling", self.learner, "compile_and_call")

    def end_period(self, *, learn: bool) -> None:
        """After the steps of each collection period."""

    def add_signals(self, means: dict[str, float], weight: int = 1) -> None:
        self._signal_sums.update({name: weight * mean for name, mean in means.items()})
        self._lessons += weight

    def take_signals(self) -> dict[str, float]:
        """The means since they were last taken."""
        signals = {name: total / self._lessons for name, total in self._signal_sums.items()}
        self._signal_sums, self._lessons = Counter(), 0
        return signals

    def get_state(self) -> dict[str, Any]:
        return {
            "updates": self.learner.updates,
            "signals": {"sums": dict(self._signal_sums), "lessons": self._lessons},
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Returns why episodes had to begin anew, if they had to."""
        self.learner.updates = state["updates"]
        self._signal_sums, self._lessons = Counter(state["signals"]["sums"]), state["signals"]["lessons"]
        return None
