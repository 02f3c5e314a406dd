"""Acting in the training environments, with the policies that the learners give."""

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
    """Merges the teams' signals. If several teams learn, each name is prefixed with its team's."""
    prefix = "{}/" if len(signals) > 1 else ""
    return {prefix.format(team) + name: value for team, own in signals.items() for name, value in own.items()}


class Explorer:
    """How a team explores: at random during heat-up, and then as its `exploration` section says."""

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
    """Maps the environment's rows to teams. Here one team plays every row; `GameSeating` serves games."""

    def choose(
        self, inputs: PolicyInput, policies: Policies, explorations: Explorations, step: int
    ) -> Choice:
        return policies[ONLY_TEAM].choose(inputs, explorations[ONLY_TEAM])

    def split(self, rows: Columns, episodes: Episodes | None) -> tuple[TeamTransitions, Episodes | None]:
        """From the result of the collector's step to each team's transitions, and the episodes to log."""
        return ((ONLY_TEAM, rows),) if rows else (), episodes

    def signals(self) -> dict[str, float]:
        return {}

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        pass


class Actor:
    """`close_lent` closes the agent's own environment, if training and evaluation both borrow it."""

    def __init__(
        self,
        collector: Collector,
        seating: Seating,
        explorers: dict[str, Explorer],
        close_lent: Callable[[], None] | None = None,
    ) -> None:
        self.collector, self.seating, self.explorers = collector, seating, explorers
        self._close_lent = close_lent
        self._phase: RunPhase | None = None
        self._policies: Policies = {}
        self._explorations: dict[str, Exploration] = {}
        self._scheduled: list[Explorer] = []  # those whose rates change at each step

    def use(self, policies: Policies, phase: RunPhase) -> None:
        """Acts with these policies from the next step on."""
        self._policies = policies
        if phase is not self._phase:
            self.set_phase(phase)

    def set_phase(self, phase: RunPhase) -> None:
        if self.collector.attributes.get("phase") != phase:  # a resumed collector has its phase already
            self.collector.set_attribute("phase", phase.value)
        self._phase, is_heatup = phase, phase is RunPhase.HEATUP
        for team, explorer in self.explorers.items():
            self._explorations[team] = explorer.heatup if is_heatup else explorer.exploration
        self._scheduled = [] if is_heatup else [each for each in self.explorers.values() if each.schedules]

    def step(self) -> tuple[TeamTransitions, Episodes | None]:
        """Steps every copy once. Returns the transitions that this completes, and the ended episodes."""
        rows, episodes = self.collector.step(self.choose)
        return self.seating.split(rows, episodes)

    def choose(self, inputs: PolicyInput) -> Choice:
        step = self.collector.steps
        for explorer in self._scheduled:
            explorer.exploration.rates.update(explorer.rates(step))
        return self.seating.choose(inputs, self._policies, self._explorations, step)

    def release(self) -> None:
        """Closes the training copies before the closing evaluation, which may need their port or licence."""
        self.collector.release()
        # The evaluation must play the preset's task, and not one that a callback has set.
        if self._close_lent and self.collector.attributes.keys() - {"phase"}:
            close_or_warn(self._close_lent)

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
        """Returns the reason why the resume is not exact, if it is not."""
        for team, explorer in self.explorers.items():
            explorer.set_state(state["explorers"][team])
        self.seating.set_state(state["seating"])
        return self.collector.set_state(state["collector"])
