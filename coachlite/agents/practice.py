"""Acting and learning: the part of a run that decides its weights."""

from typing import TYPE_CHECKING, Any

from coachlite.agents.learning import Learning
from coachlite.config.schedules import rate_at, schedules_in
from coachlite.environments.spaces.description import Situation
from coachlite.environments.vector.collector import Choice, Collector
from coachlite.environments.vector.copies import EnvironmentBatch
from coachlite.environments.wrapper import RunPhase
from coachlite.policy.exploration.policies import Exploration, UniformlyRandom
from coachlite.policy.exploration.registry import EXPLORATIONS
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.results import Episode
from coachlite.runs.stopwatch import Stopwatch
from coachlite.system.seeds import stream
from coachlite.training.sources import Experience, Replayed

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent


class Practice(Learning):
    def __init__(self, agent: "Agent", environments: EnvironmentBatch) -> None:
        super().__init__(agent)
        parameters, actions = agent.tuning_parameters, agent.spaces.actions
        self.collector = Collector(environments, parameters.env, parameters.seed)
        self.set_attribute = self.collector.set_attribute
        self.experience = Experience.suiting(agent, environments)
        self.period, self.heatup_steps = self.experience.period, self.experience.heatup_steps
        self.heatup = UniformlyRandom(None, actions, stream(parameters.seed, "heatup"))
        self.exploration: Exploration = EXPLORATIONS.find(parameters.exploration.type)[1](
            parameters.exploration, actions, stream(parameters.seed, "exploration")
        )
        self._exploration_schedules = schedules_in(parameters.exploration)

    def begin(self) -> None:
        parameters = self.agent.tuning_parameters
        if parameters.init_from and (scaler := self.experience.reward_scaler):
            # The values that were learned are of rewards on that run's scale.
            _, training = Checkpoints(parameters.init_from).load_weights()
            if theirs := training["practice"].get("experience", {}).get("reward_scaler"):
                scaler.take_scale(theirs)
        if parameters.dataset and isinstance(self.experience, Replayed):
            self.experience.fill(parameters.data.split(parameters.dataset.held_out)[0].transitions())

    def time_with(self, stopwatch: Stopwatch) -> None:
        super().time_with(stopwatch)
        stopwatch.watch("environment", self.collector.batch, "call")
        stopwatch.watch("acting", self, "_choose")
        stopwatch.watch("sampling", self, "end_period")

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
            signals = self.learner.learn(self.experience.lesson(), self.agent.step, self.total_steps)
            self.add_signals(signals | self.experience.signals())

    def take_signals(self) -> dict[str, float]:
        """The means since they were last taken, and the exploration's schedules now."""
        step = self.agent.step
        return super().take_signals() | {
            name: rate_at(rate, step, self.total_steps) for name, rate in self._exploration_schedules.items()
        }

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "collector": self.collector.get_state(),
            "experience": self.experience.get_state(),
            "heatup": self.heatup.get_state(),
            "exploration": self.exploration.get_state(),
            "recurrent_states": [self.heatup.recurrent_state, self.exploration.recurrent_state],
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        super().set_state(state)
        self.experience.set_state(state["experience"])
        self.heatup.set_state(state["heatup"])
        self.exploration.set_state(state["exploration"])
        self.heatup.recurrent_state, self.exploration.recurrent_state = state.get(
            "recurrent_states", [None] * 2
        )
        return self.collector.set_state(state["collector"])
