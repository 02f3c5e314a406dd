"""A period's updates of one agent, from its data source, and the signals that they give."""

from functools import partial
from typing import Any

from coachlite.config import imports
from coachlite.learning.learner import Learner
from coachlite.learning.modifiers import CriticWarmup
from coachlite.learning.padding import without_padding
from coachlite.memories.minibatches import Minibatches
from coachlite.runs.stopwatch import Stopwatch
from coachlite.training.algorithm import Algorithm


class Updater:
    def __init__(self, agent: Algorithm, source: Any) -> None:
        parameters, transform = agent.tuning_parameters, agent.settings.batch_transform
        self.source, self._total_steps = source, parameters.schedule.total_steps
        self._warmup = (
            CriticWarmup(agent, steps) if (steps := parameters.schedule.critic_warmup_steps) else None
        )
        self.learner = Learner(
            self._warmup or agent,
            list(agent.weights.networks().values()),
            compute=parameters.compute,
            seed=parameters.seed,
            normalizer=agent.normalizer,
            transform=transform and imports.resolve(transform),
            trim=partial(without_padding, agent.spaces) if agent.skips_padding else None,
        )
        self._sums: dict[str, float] = {}
        self._count = 0

    @property
    def updates(self) -> int:
        return self.learner.updates

    def end_period(self) -> None:
        if minibatches := self.source.end_period():
            self.learn(minibatches)

    def learn(self, minibatches: Minibatches) -> None:
        step, weight = self.source.schedule_step, minibatches.updates or 1
        if self._warmup:
            self._warmup.move_to(step)
        means = self.learner.learn(minibatches, step, self._total_steps)
        for name, mean in (means | self.source.signals(means)).items():
            # One that is new, as when a later release resumes a run, stands for the earlier updates too.
            self._sums[name] = self._sums.get(name, self._count * mean) + weight * mean
        self._count += weight

    def signals(self) -> dict[str, float]:
        """The means since it was last asked."""
        means = {name: total / self._count for name, total in self._sums.items()}
        self._sums, self._count = {}, 0
        return means

    def get_state(self) -> dict[str, Any]:
        signals = {"sums": dict(self._sums), "lessons": self._count}
        return {"updates": self.learner.updates, "signals": signals} | self.source.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.learner.updates = state["updates"]
        self._sums, self._count = dict(state["signals"]["sums"]), state["signals"]["lessons"]
        self.source.set_state(state)

    def time_with(self, stopwatch: Stopwatch) -> None:
        stopwatch.watch("updates", self.learner, "learn")
        stopwatch.watch("compiling", self.learner, "compile_and_call")
