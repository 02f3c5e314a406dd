"""Each team learns as a single agent does, whenever its seats have gathered a period's transitions."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from coachlite.config.agent import ReplayAgentSettings
from coachlite.memories.minibatches import Columns, Minibatches
from coachlite.memories.seats import SeatEpisodes, SeatRollouts
from coachlite.runs.stopwatch import Stopwatch
from coachlite.training.algorithm import Algorithm
from coachlite.training.sources import online_source
from coachlite.training.updater import Updater

log = logging.getLogger(__name__)


def by_team(signals: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """A signal's name has its team's before it only where several learn."""
    prefix = "{}/" if len(signals) > 1 else ""
    return {prefix.format(team) + name: value for team, own in signals.items() for name, value in own.items()}


class _TeamSource:
    def __init__(self, agent: Algorithm) -> None:
        self.agent, self.source = agent, online_source(agent, None)
        columns = agent.tuning_parameters.env.num_envs
        self.waiting = (
            SeatEpisodes(self.source.period)
            if isinstance(agent.settings, ReplayAgentSettings)
            else SeatRollouts(self.source.period // columns, columns)
        )
        self.period_began = 0  # in the environment's steps

    def periods(self) -> Iterator[Minibatches]:
        while self.waiting.is_full:
            self.source.take_in(self.waiting.take())
            began, self.period_began = self.period_began, self.agent.step
            if began >= self.agent.tuning_parameters.schedule.heatup_steps:
                yield self.source.minibatches()


class TeamSources:
    """The trainer's period is one step of every copy, since no team's can be told in advance."""

    def __init__(self, agent: Any) -> None:
        parameters = agent.tuning_parameters
        self.teams = {name: _TeamSource(member) for name, member in agent.members.items()}
        self.period, self.period_start = parameters.env.num_envs, 0
        self.heatup_steps = parameters.schedule.heatup_steps

    def begin(self) -> None:
        for team in self.teams.values():
            team.source.begin()

    def add(self, transitions: dict[str, Columns]) -> None:
        for name, rows in transitions.items():
            self.teams[name].waiting.add(rows)

    def evidence_signals(self) -> dict[str, float]:
        return by_team({name: team.source.evidence_signals() for name, team in self.teams.items()})


class TeamUpdaters:
    """What `Updater` is to a single agent."""

    def __init__(self, sources: TeamSources) -> None:
        self.source = sources
        self._updaters = {name: Updater(team.agent, team.source) for name, team in sources.teams.items()}

    @property
    def updates(self) -> int:
        return sum(updater.updates for updater in self._updaters.values())

    def end_period(self) -> None:
        self.source.period_start += self.source.period
        for name, team in self.source.teams.items():
            for minibatches in team.periods():
                self._updaters[name].learn(minibatches)

    def signals(self) -> dict[str, float]:
        return by_team({name: updater.signals() for name, updater in self._updaters.items()})

    def warn_of_idle_teams(self) -> None:
        for name, updater in self._updaters.items():
            if not updater.updates:
                log.warning(
                    "The team %s has learned nothing: after heat-up, its agents never made the %s moves "
                    "that its first update needs. Train for longer.",
                    name,
                    f"{updater.source.period:,}",
                )

    def get_state(self) -> dict[str, Any]:
        teams = {
            name: self._updaters[name].get_state()
            | {"waiting": team.waiting.get_state(), "period_began": team.period_began}
            for name, team in self.source.teams.items()
        }
        return {"teams": teams}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, team in self.source.teams.items():
            own = state["teams"][name]
            self._updaters[name].set_state(own)
            team.waiting.set_state(own["waiting"])
            team.period_began = own["period_began"]

    def time_with(self, stopwatch: Stopwatch) -> None:
        for updater in self._updaters.values():
            updater.time_with(stopwatch)
