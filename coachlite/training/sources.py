"""Where an agent's lessons come from: replay, or the latest rollout."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from coachlite.config.agent import ReplayAgentSettings, collection_period, heatup_steps
from coachlite.environments.spaces.observations import scaled
from coachlite.environments.vector.copies import EnvironmentBatch
from coachlite.learning.rnd import RND
from coachlite.memories.hindsight import HindsightReplay
from coachlite.memories.interleaving import interleaved
from coachlite.memories.minibatches import INTRINSIC_REWARD, Columns, Minibatches
from coachlite.memories.recent import RecentSteps
from coachlite.memories.registry import MEMORIES
from coachlite.memories.rollout import rollout_minibatches
from coachlite.policy.normalization import AbsoluteRewardScaler, RewardScaler
from coachlite.system.seeds import stream

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent


class Experience(ABC):
    """Gathers transitions for a collection period, and digests them together at its end."""

    def __init__(self, agent: "Agent") -> None:
        tuning_parameters = agent.tuning_parameters
        self.agent = agent
        self.settings = agent.settings
        self.normalizer = agent.normalizer
        env = tuning_parameters.env
        self.filter_rewards = env.filters.learned_rewards
        self.period = collection_period(self.settings, env.num_envs)
        self.heatup_steps = heatup_steps(self.settings, env.num_envs, tuning_parameters.schedule.heatup_steps)
        scaler = AbsoluteRewardScaler if tuning_parameters.normalization == "absolute" else RewardScaler
        self.reward_scaler = scaler(env.num_envs, self.settings.discount) if env.normalize_reward else None
        distils = getattr(tuning_parameters.exploration, "distillation", None)
        self.distillation = RND(tuning_parameters) if distils else None
        self.recent = RecentSteps()
        self.rng = stream(tuning_parameters.seed, "sampling")

    @staticmethod
    def suiting(agent: "Agent", environments: EnvironmentBatch | None = None) -> "Experience":
        """Only hindsight needs the environments, which it asks for rewards."""
        if isinstance(agent.settings, ReplayAgentSettings):
            return Replayed(agent, environments)
        return OnPolicy(agent)

    def end_period(self) -> None:
        if steps := self.recent.take():
            self.update_statistics(steps)
            if self.distillation:
                bonus = self.distillation.bonus(scaled(steps["next_observation"]), self.agent.step)
                if INTRINSIC_REWARD in steps:
                    bonus = bonus + steps[INTRINSIC_REWARD].reshape(bonus.shape).astype(np.float32)
                steps[INTRINSIC_REWARD] = bonus
            self.keep(steps)

    def update_statistics(self, steps: Columns) -> None:
        if self.normalizer:
            observations = scaled(self.observations_to_learn(steps))
            self.agent.update_normalizer(observations.reshape(-1, *observations.shape[2:]))
        if self.reward_scaler:
            self.reward_scaler.update(self.filter_rewards(steps["reward"]), steps)

    def observations_to_learn(self, steps: Columns) -> np.ndarray:
        """What the networks will see of these steps, as [time, environment, ...]."""
        return steps["observation"]

    def signals(self) -> dict[str, float]:
        return {"distillation_bonus": self.distillation.mean_bonus} if self.distillation else {}

    def learned_rewards(self, rewards: np.ndarray, intrinsic: np.ndarray | None) -> np.ndarray:
        rewards = self.filter_rewards(rewards)
        if self.reward_scaler:
            rewards = self.reward_scaler(rewards)
        return rewards if intrinsic is None else rewards + intrinsic.astype(np.float32).reshape(rewards.shape)

    @abstractmethod
    def keep(self, steps: Columns) -> None: ...

    @abstractmethod
    def lesson(self) -> Minibatches: ...

    def get_state(self) -> dict[str, Any]:
        return {
            "recent": self.recent.get_state(),
            "random": self.rng.bit_generator.state,
            "reward_scaler": self.reward_scaler and self.reward_scaler.get_state(),
            "distillation": self.distillation and self.distillation.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.recent.set_state(state["recent"])
        self.rng.bit_generator.state = state["random"]
        if self.reward_scaler:
            self.reward_scaler.set_state(state["reward_scaler"])
        if self.distillation:
            self.distillation.set_state(state["distillation"])


class Replayed(Experience):
    def __init__(self, agent: "Agent", environments: EnvironmentBatch | None) -> None:
        super().__init__(agent)
        tuning_parameters = agent.tuning_parameters
        memory_class: Any = MEMORIES.find(tuning_parameters.memory.type)[1]
        self.memory = memory_class(
            tuning_parameters.memory,
            spaces=tuning_parameters.spaces,
            num_envs=tuning_parameters.env.num_envs,
            discount=self.settings.discount,
            n_step=self.settings.n_step,
            total_steps=tuning_parameters.schedule.total_steps,
            rewards=self.learned_rewards,
            **({"environments": environments} if issubclass(memory_class, HindsightReplay) else {}),
        )

    def fill(self, transitions: Columns) -> None:
        """Takes a dataset's transitions, as if the environments had just made them."""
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

    def lesson(self) -> Minibatches:
        lesson = self.memory.sample((self.settings.updates_per_train, self.settings.batch_size), self.rng)
        lesson.columns.update(self.agent.extra_columns(self.memory, lesson.rows))
        return lesson

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "memory": self.memory.get_state(),
            "recorded_rows": self.memory.recorded_rows,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.memory.set_state(state["memory"])
        self.memory.recorded_rows = state.get("recorded_rows", 0)


class OnPolicy(Experience):
    def __init__(self, agent: "Agent") -> None:
        super().__init__(agent)
        self._rollout: Columns = {}

    def keep(self, steps: Columns) -> None:
        self._rollout = steps

    def lesson(self) -> Minibatches:
        return rollout_minibatches(
            self._rollout,
            discount=self.settings.discount,
            rewards=self.learned_rewards,
            epochs=self.settings.epochs,
            batch_size=self.settings.batch_size,
            rng=self.rng,
            sequence_steps=self.agent.sequence_steps,
        )
