"""Acting in the training environments."""

from abc import ABC, abstractmethod
from typing import Any

from coachlite.config.schedules import rate_at, schedules_in
from coachlite.environments.factory import EnvFactory
from coachlite.environments.opening import open_for_training
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.vector.collector import Choice, Collector, Columns
from coachlite.environments.vector.copies import Borrowed, close_or_warn
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.wrapper import RunPhase
from coachlite.policy.exploration.policies import Exploration, UniformlyRandom
from coachlite.policy.exploration.registry import EXPLORATIONS
from coachlite.runs.results import Episodes, Evaluation
from coachlite.system.seeds import stream
from coachlite.training.algorithm import Player
from coachlite.training.long_episodes import SkippingAhead, Spread, planned_spread, warn_of_unmet_steps


class Explorer:
    """How an agent explores: at random during heat-up, and then as `exploration` says."""

    def __init__(self, agent: Player) -> None:
        parameters, actions = agent.tuning_parameters, agent.spaces.actions
        self.agent = agent
        self.heatup = UniformlyRandom(None, actions, stream(parameters.seed, "heatup"))
        self.exploration: Exploration = EXPLORATIONS.find(parameters.exploration.type)[1](
            parameters.exploration, actions, stream(parameters.seed, "exploration")
        )
        self._schedules = schedules_in(parameters.exploration)

    def now(self) -> Exploration:
        if self.agent.phase is RunPhase.HEATUP:
            return self.heatup
        if self._schedules:
            self.exploration.rates.update(self.rates())
        return self.exploration

    def rates(self) -> dict[str, float]:
        """The exploration's schedules, now."""
        step, total_steps = self.agent.step, self.agent.tuning_parameters.schedule.total_steps
        return {name: rate_at(schedule, step, total_steps) for name, schedule in self._schedules.items()}

    def get_state(self) -> dict[str, Any]:
        return {
            "heatup": self.heatup.get_state(),
            "exploration": self.exploration.get_state(),
            "recurrent_states": [self.heatup.recurrent_state, self.exploration.recurrent_state],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.heatup.set_state(state["heatup"])
        self.exploration.set_state(state["exploration"])
        self.heatup.recurrent_state, self.exploration.recurrent_state = state["recurrent_states"]


class BaseActor(ABC):
    def __init__(self, agent: Player, restarts: Restarts) -> None:
        self.agent = agent
        parameters, env = agent.tuning_parameters, agent.tuning_parameters.env
        spread = Spread() if agent.step else planned_spread(parameters)  # a checkpoint holds its own
        borrowed = Borrowed(agent.env, agent.close_env)
        self.environments = open_for_training(EnvFactory.of(parameters), restarts, spread.groups, borrowed)
        self.collector = Collector(self.environments)
        self.collector.starts.episode_steps = spread.episode_steps
        self.collector.starts.to_skip = spread.starts(env.num_envs)
        self._skipping = SkippingAhead(parameters, self.collector)
        self.close = self.environments.close

    def step(self, *, heating_up: bool) -> tuple[Columns, Episodes | None]:
        """Steps every copy once."""
        self._set_phase(heating_up)
        result = self.collector.step(self.choose)
        self.agent.step = self.collector.steps
        return result

    def skip_ahead(self, *, heating_up: bool) -> bool:
        """Moves the copies some way towards their starts in a long episode. False once they are there."""
        if not self.collector.starts.to_skip.any():
            return False
        self._set_phase(heating_up)
        return self._skipping.advance()

    def _set_phase(self, heating_up: bool) -> None:
        phase = self.agent.phase = RunPhase.HEATUP if heating_up else RunPhase.TRAIN
        if self.collector.attributes.get("phase") != phase:
            self.collector.set_attribute("phase", phase.value)

    def warn_of_unmet_steps(self, last: Evaluation | None) -> None:
        warn_of_unmet_steps(self.agent.tuning_parameters, self.collector, last)

    def release(self) -> None:
        """Makes way for the closing evaluation, which is of the preset's task and not a curriculum's."""
        self.collector.release()
        is_lent = self.agent.tuning_parameters.schedule.evaluate_every == 0
        if is_lent and self.collector.attributes.keys() - {"phase"}:
            close_or_warn(self.agent.close_env)

    @abstractmethod
    def choose(self, inputs: PolicyInput) -> Choice: ...

    @abstractmethod
    def signals(self) -> dict[str, float]: ...

    @abstractmethod
    def get_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def set_state(self, state: dict[str, Any]) -> str | None:
        """Returns why the run may now go otherwise, if it may."""


class Actor(BaseActor):
    def __init__(self, agent: Player, restarts: Restarts) -> None:
        self.explorer = Explorer(agent)
        super().__init__(agent, restarts)

    def choose(self, inputs: PolicyInput) -> Choice:
        return self.agent.act(inputs, self.explorer.now())

    def signals(self) -> dict[str, float]:
        return self.explorer.rates()

    def get_state(self) -> dict[str, Any]:
        return {"collector": self.collector.get_state()} | self.explorer.get_state()

    def set_state(self, state: dict[str, Any]) -> str | None:
        self.explorer.set_state(state)
        return self.collector.set_state(state["collector"])
