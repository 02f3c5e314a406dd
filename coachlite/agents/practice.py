"""Acting and learning: the part of a run that decides its weights."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from coachlite.agents.experience import Experience
from coachlite.config import imports
from coachlite.config.schedules import rate_at, schedules_in
from coachlite.environments.batch import EnvironmentBatch
from coachlite.environments.collector import Choice, Collector
from coachlite.environments.spaces import Situation
from coachlite.environments.wrapper import RunPhase
from coachlite.exploration.policies import Exploration, UniformlyRandom
from coachlite.exploration.registry import EXPLORATIONS
from coachlite.networks.learner import Learner
from coachlite.runs.results import Episode
from coachlite.system.seeds import stream

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent


class Practice:
    def __init__(self, agent: "Agent", environments: EnvironmentBatch) -> None:
        parameters, actions = agent.tuning_parameters, agent.spaces.actions
        self.agent = agent
        self.total_steps = parameters.schedule.total_steps
        self.collector = Collector(environments, parameters.env, parameters.seed)
        self.experience = Experience.suiting(agent, environments)
        self.heatup = UniformlyRandom(None, actions, stream(parameters.seed, "heatup"))
        self.exploration: Exploration = EXPLORATIONS.find(parameters.exploration.type)[1](
            parameters.exploration, actions, stream(parameters.seed, "exploration")
        )
        self._exploration_schedules = schedules_in(parameters.exploration)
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

    def collect(self, *, heating_up: bool) -> list[Episode]:
        """Steps every environment once, and returns the episodes that ended."""
        phase = self.agent.phase = RunPhase.HEATUP if heating_up else RunPhase.TRAIN
        if self.collector.attributes.get("phase") != phase:
            self.collector.set_attribute("phase", phase.value)
        for name, schedule in self._exploration_schedules.items():
            self.exploration.rates[name] = rate_at(schedule, self.agent.step, self.total_steps)
        transitions, episodes = self.collector.step(self._choose)
        self.experience.recent.add(transitions)
        self.agent.step = self.collector.steps
        return episodes

    def _choose(self, situation: Situation) -> Choice:
        agent = self.agent
        return agent.act(situation, self.heatup if agent.phase is RunPhase.HEATUP else self.exploration)

    def end_period(self, *, learn: bool) -> None:
        self.experience.end_period()
        if learn:
            self._signal_sums.update(
                self.learner.learn(self.experience.lesson(), self.agent.step, self.total_steps)
            )
            self._signal_sums.update(self.experience.signals())
            self._lessons += 1

    def take_signals(self) -> dict[str, float]:
        """The means since they were last taken, and the exploration's schedules now."""
        signals = {name: total / self._lessons for name, total in self._signal_sums.items()}
        self._signal_sums, self._lessons = Counter(), 0
        step = self.agent.step
        return signals | {
            name: rate_at(rate, step, self.total_steps) for name, rate in self._exploration_schedules.items()
        }

    def get_state(self) -> dict[str, Any]:
        return {
            "collector": self.collector.get_state(),
            "experience": self.experience.get_state(),
            "heatup": self.heatup.get_state(),
            "exploration": self.exploration.get_state(),
            "recurrent_states": [self.heatup.recurrent_state, self.exploration.recurrent_state],
            "updates": self.learner.updates,
            "signals": {"sums": dict(self._signal_sums), "lessons": self._lessons},
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Returns why episodes had to begin anew, if they had to."""
        self.experience.set_state(state["experience"])
        self.heatup.set_state(state["heatup"])
        self.exploration.set_state(state["exploration"])
        self.heatup.recurrent_state, self.exploration.recurrent_state = state.get(
            "recurrent_states", [None] * 2
        )
        self.learner.updates = state["updates"]
        self._signal_sums, self._lessons = Counter(state["signals"]["sums"]), state["signals"]["lessons"]
        return self.collector.set_state(state["collector"])
