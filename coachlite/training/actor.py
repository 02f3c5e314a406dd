"""The actor, which steps the training environments with the learners' current policies."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from coachlite.config.sections import LearnerSettings
from coachlite.config.settings import rate_at, schedules_in
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.collector import Choice, Collector, Columns
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.wrapper import RunPhase
from coachlite.policy.exploration.policies import Exploration, UniformlyRandom
from coachlite.policy.exploration.registry import EXPLORATIONS
from coachlite.policy.policy import Policy
from coachlite.runs.checkpoints import ONLY_TEAM
from coachlite.runs.results import Episodes
from coachlite.system.seeds import stream

State = dict[str, Any]
Policies = Mapping[str, Policy]  # by team
Explorations = Mapping[str, Exploration]
TeamTransitions = Iterable[tuple[str, Columns]]


def by_team(signals: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Merges the teams' signals. If several teams learn, each signal's name gets the prefix `<team>/`."""
    prefix = "{}/" if len(signals) > 1 else ""
    return {prefix.format(team) + name: value for team, own in signals.items() for name, value in own.items()}


class Explorer:
    """A team's two exploration strategies: random actions for heat-up, then the preset's `exploration`."""

    def __init__(self, team: LearnerSettings, total_steps: int) -> None:
        settings, actions = team.exploration, team.spaces.actions
        self.heatup = UniformlyRandom(None, actions, stream(team.seed, "heatup"))
        self.exploration: Exploration = EXPLORATIONS.find(settings.type)[1](
            settings, actions, stream(team.seed, "exploration")
        )
        self.schedules, self._total_steps = schedules_in(settings), total_steps

    def rates(self, step: int) -> dict[str, float]:
        return {name: rate_at(schedule, step, self._total_steps) for name, schedule in self.schedules.items()}

    def get_state(self) -> State:
        return {
            "heatup": self.heatup.get_state(),
            "exploration": self.exploration.get_state(),
            "recurrent_states": [self.heatup.recurrent_state, self.exploration.recurrent_state],
        }

    def set_state(self, state: State) -> None:
        self.heatup.set_state(state["heatup"])
        self.exploration.set_state(state["exploration"])
        self.heatup.recurrent_state, self.exploration.recurrent_state = state["recurrent_states"]


class Seating:
    """Decides which team acts in each copy of the environment, and which team gets each transition.

    This base class gives everything to a single team. Multi-agent games use `GameSeating`.
    """

    def choose(
        self, inputs: PolicyInput, policies: Policies, explorations: Explorations, step: int
    ) -> Choice:
        return policies[ONLY_TEAM].choose(inputs, explorations[ONLY_TEAM])

    def split(self, rows: Columns, episodes: Episodes | None) -> tuple[TeamTransitions, Episodes | None]:
        """Divides a step's transitions among the teams, and returns them with the episodes to log."""
        return ((ONLY_TEAM, rows),) if rows else (), episodes

    def signals(self) -> dict[str, float]:
        return {}

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        pass


class Actor:
    """Steps the training environments, with each team's policy and exploration.

    If training and evaluation share an environment instance, `close_shared_env` is a function that closes it.
    """

    def __init__(
        self,
        collector: Collector,
        seating: Seating,
        explorers: dict[str, Explorer],
        close_shared_env: Callable[[], None] | None = None,
    ) -> None:
        self.collector, self.seating, self.explorers = collector, seating, explorers
        self._close_shared_env = close_shared_env
        self._phase: RunPhase | None = None
        self._policies: Policies = {}
        self._explorations: dict[str, Exploration] = {}
        self._scheduled: list[Explorer] = []  # the explorers with a schedule, such as a decaying epsilon

    def use(self, policies: Policies, phase: RunPhase) -> None:
        """Sets the policies and the phase for the following steps."""
        self._policies = policies
        if phase is not self._phase:
            self.set_phase(phase)

    def set_phase(self, phase: RunPhase) -> None:
        # After a resume, the collector may already have restored this phase.
        if self.collector.attributes.get("phase") != phase:
            self.collector.set_attribute("phase", phase.value)
        self._phase, is_heatup = phase, phase is RunPhase.HEATUP
        for team, explorer in self.explorers.items():
            self._explorations[team] = explorer.heatup if is_heatup else explorer.exploration
        self._scheduled = [] if is_heatup else [each for each in self.explorers.values() if each.schedules]

    def step(self) -> tuple[TeamTransitions, Episodes | None]:
        """Steps all environments once. Returns the completed transitions and the episodes that ended."""
        rows, episodes = self.collector.step(self.choose)
        return self.seating.split(rows, episodes)

    def choose(self, inputs: PolicyInput) -> Choice:
        step = self.collector.steps
        for explorer in self._scheduled:
            explorer.exploration.rates.update(explorer.rates(step))
        return self.seating.choose(inputs, self._policies, self._explorations, step)

    def release(self) -> None:
        """Closes the training environments, since the final evaluation may need their port or licence."""
        self.collector.release()
        # If a callback changed the environment that evaluation also uses, close it. Evaluation then makes a
        # new one with the preset's settings.
        if self._close_shared_env and self.collector.attributes.keys() - {"phase"}:
            close_or_warn(self._close_shared_env)

    def signals(self) -> dict[str, float]:
        rates = {team: explorer.rates(self.collector.steps) for team, explorer in self.explorers.items()}
        return by_team(rates) | self.seating.signals()

    def get_state(self) -> State:
        return {
            "collector": self.collector.get_state(),
            "explorers": {team: explorer.get_state() for team, explorer in self.explorers.items()},
            "seating": self.seating.get_state(),
        }

    def set_state(self, state: State) -> str | None:
        """Restores the actor. Returns None if the resume is exact, and otherwise the reason why it is not."""
        for team, explorer in self.explorers.items():
            explorer.set_state(state["explorers"][team])
        self.seating.set_state(state["seating"])
        return self.collector.set_state(state["collector"])
