"""Where an online agent's minibatches come from: its latest rollout, or replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.config.agent import ReplayAgentSettings, collection_period, heatup_steps
from coachlite.config.filters import FilterSettings
from coachlite.environments.spaces.observations import scaled
from coachlite.learning.rnd import RND
from coachlite.memories.hindsight import HindsightReplay
from coachlite.memories.minibatches import AUTORESET, INTRINSIC_REWARD, Columns, Minibatches, transitions_of
from coachlite.memories.replay import MEMORIES, interleaved
from coachlite.memories.rollout import RecentSteps, rollout_minibatches
from coachlite.policy.normalization import AbsoluteRewardScaler, RewardScaler
from coachlite.runs.checkpoints import Checkpoints
from coachlite.system.seeds import stream
from coachlite.training.algorithm import Algorithm
from coachlite.training.evidence import Evidence


class RewardShaping:
    """Filters, then scales, then adds any intrinsic reward. Replay keeps raw ones, since the scale moves."""

    def __init__(self, filters: FilterSettings, scaler: Callable[[np.ndarray], np.ndarray] | None) -> None:
        self.filtered = filters.learned_rewards
        self.scaler: Any = scaler

    def __call__(self, rewards: np.ndarray, intrinsic: np.ndarray | None = None) -> np.ndarray:
        rewards = self.filtered(rewards)
        if self.scaler:
            rewards = self.scaler(rewards)
        return rewards if intrinsic is None else rewards + intrinsic.astype(np.float32).reshape(rewards.shape)


def online_source(agent: Algorithm, environments: Any) -> "OnlineSource":
    has_replay = isinstance(agent.settings, ReplayAgentSettings)
    return ReplaySource(agent, environments) if has_replay else RolloutSource(agent)


class OnlineSource(ABC):
    """Gathers transitions for a collection period. Only at its end do the statistics move."""

    def __init__(self, agent: Algorithm) -> None:
        parameters, env = agent.tuning_parameters, agent.tuning_parameters.env
        self.agent, self.settings = agent, agent.settings
        self.period, self.period_start = collection_period(self.settings, env.num_envs), 0
        self.heatup_steps = heatup_steps(self.settings, env.num_envs, parameters.schedule.heatup_steps)
        scaler_class = AbsoluteRewardScaler if parameters.normalization == "absolute" else RewardScaler
        scaler = scaler_class(env.num_envs, self.settings.discount) if env.normalize_reward else None
        self.rewards = RewardShaping(env.filters, scaler)
        self.rnd = RND(parameters) if getattr(parameters.exploration, "distillation", None) else None
        self.recent = RecentSteps()
        self.add = self.recent.add
        self.evidence = Evidence(parameters)
        self.evidence_signals = self.evidence.signals
        self.rng = stream(parameters.seed, "sampling")

    @property
    def schedule_step(self) -> int:
        return self.agent.step

    def begin(self) -> None:
        """Once in a run's life. Values that another run learned are of rewards on that run's scale."""
        parameters = self.agent.tuning_parameters
        if (run := parameters.init_from) and self.rewards.scaler:
            theirs = Checkpoints(run).load_weights(parameters.team)[1]["practice"].get("experience", {})
            if theirs.get("reward_scaler"):
                self.rewards.scaler.take_scale(theirs["reward_scaler"])

    def end_period(self) -> Minibatches | None:
        """None during heat-up."""
        self.period_start += self.period
        if steps := self.recent.take():
            self.take_in(steps)
        return self.minibatches() if self.period_start > self.heatup_steps else None

    def take_in(self, steps: Columns) -> None:
        self.evidence.add(steps)
        self.update_statistics(steps)
        if self.rnd:
            bonus = self.rnd.bonus(scaled(steps["next_observation"]), self.agent.step, steps.get(AUTORESET))
            if INTRINSIC_REWARD in steps:
                bonus = bonus + steps[INTRINSIC_REWARD].reshape(bonus.shape).astype(np.float32)
            steps[INTRINSIC_REWARD] = bonus
        self.keep(steps)

    def update_statistics(self, steps: Columns) -> None:
        if self.agent.normalizer and len(observations := self.observations_to_learn(steps)):
            self.agent.update_normalizer(scaled(observations))
        if self.rewards.scaler:
            self.rewards.scaler.update(self.rewards.filtered(steps["reward"]), steps)

    def observations_to_learn(self, steps: Columns) -> np.ndarray:
        return transitions_of(steps["observation"], steps)

    def signals(self, learned: dict[str, float]) -> dict[str, float]:
        """Those of the period, beside the ones that its updates gave."""
        signals = {"distillation_bonus": self.rnd.mean_bonus} if self.rnd else {}
        value = learned.get("value", learned.get("q"))
        if value is not None and self.agent.predicts_returns:
            signals["predicted_value"] = value * (self.rewards.scaler.unit if self.rewards.scaler else 1)
        return signals

    @abstractmethod
    def keep(self, steps: Columns) -> None:
        """Each column is [time, environment, ...]."""

    @abstractmethod
    def minibatches(self) -> Minibatches: ...

    def _parts(self) -> dict[str, Any]:
        return {"recent": self.recent, "reward_scaler": self.rewards.scaler, "distillation": self.rnd}

    def get_state(self) -> dict[str, Any]:
        parts = {name: part and part.get_state() for name, part in self._parts().items()}
        experience = parts | {"random": self.rng.bit_generator.state}
        return {"experience": experience, "evidence": self.evidence.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["experience"]["random"]
        if state["evidence"]:
            self.evidence.set_state(state["evidence"])
        for name, part in self._parts().items():
            if part:
                part.set_state(state["experience"][name])


class RolloutSource(OnlineSource):
    def keep(self, steps: Columns) -> None:
        self._rollout = steps

    def minibatches(self) -> Minibatches:
        return rollout_minibatches(
            self._rollout,
            discount=self.settings.discount,
            rewards=self.rewards,
            epochs=self.settings.epochs,
            batch_size=self.settings.batch_size,
            rng=self.rng,
            sequence_steps=self.agent.sequence_steps,
        )


class ReplaySource(OnlineSource):
    def __init__(self, agent: Algorithm, environments: Any) -> None:
        """Only hindsight needs the environments, which it asks for rewards."""
        super().__init__(agent)
        parameters = agent.tuning_parameters
        memory_class: Any = MEMORIES.find(parameters.memory.type)[1]
        self.memory = memory_class(
            parameters.memory,
            spaces=parameters.spaces,
            num_envs=parameters.env.num_envs,
            discount=self.settings.discount,
            n_step=self.settings.n_step,
            total_steps=parameters.schedule.total_steps,
            rewards=self.rewards,
            **({"environments": environments} if issubclass(memory_class, HindsightReplay) else {}),
        )

    def begin(self) -> None:
        """Takes in any dataset, as if the environments had just made it."""
        super().begin()
        if dataset := self.agent.tuning_parameters.dataset:
            transitions = self.agent.tuning_parameters.data.split(dataset.held_out)[0].transitions()
            drawn = self.agent.drawn_columns(len(transitions["reward"]), self.rng)
            for steps in interleaved(transitions | drawn, self.memory.num_envs):
                self.update_statistics(steps)
                self.keep(steps)
            self.memory.recorded_rows = self.memory.table.stop

    def observations_to_learn(self, steps: Columns) -> np.ndarray:
        if isinstance(self.memory, HindsightReplay):
            return self.memory.with_both_goals(steps)
        return super().observations_to_learn(steps)

    def keep(self, steps: Columns) -> None:
        table = self.memory.table
        start = table.stop
        self.memory.add(steps)
        self.agent.digest(self.memory, np.arange(max(start, table.first), table.stop))

    def minibatches(self) -> Minibatches:
        sample = self.memory.sample((self.settings.updates_per_train, self.settings.batch_size), self.rng)
        sample.columns.update(self.agent.extra_columns(self.memory, sample.rows))
        return sample

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"memory": self.memory}

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["experience"]["recorded_rows"] = self.memory.recorded_rows
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.memory.recorded_rows = state["experience"]["recorded_rows"]
