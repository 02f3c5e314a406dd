"""A team's learner, which collects transitions and updates the team's agent from a rollout or replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.config import imports
from coachlite.config.env import FilterSettings
from coachlite.config.sections import ComputeSettings, LearnerSettings, ScheduleSettings
from coachlite.environments.spaces.observations import scaled
from coachlite.environments.wrapper import RunPhase
from coachlite.learning.modifiers import CriticWarmup, padding_remover
from coachlite.learning.rnd import RND
from coachlite.learning.updater import Updater
from coachlite.memories.hindsight import HindsightReplay
from coachlite.memories.minibatches import AUTORESET, INTRINSIC_REWARD, Columns, Minibatches, transitions_of
from coachlite.memories.replay import MEMORIES, interleaved
from coachlite.memories.rollout import RecentSteps, SeatRollouts, rollout_minibatches
from coachlite.policy.normalization import AbsoluteRewardScaler, RewardScaler
from coachlite.policy.policy import Policy
from coachlite.system.seeds import stream
from coachlite.training.algorithm import Algorithm
from coachlite.training.evidence import Evidence

State = dict[str, Any]


class RewardShaping:
    """Filters a reward, scales it, and adds any intrinsic reward.

    Replay stores raw rewards and shapes them as it samples, since the scale changes during training.
    """

    def __init__(self, filters: FilterSettings, scaler: Callable[[np.ndarray], np.ndarray] | None) -> None:
        self.filtered = filters.learned_rewards
        self.scaler: Any = scaler

    def __call__(self, rewards: np.ndarray, intrinsic: np.ndarray | None = None) -> np.ndarray:
        rewards = self.filtered(rewards)
        if self.scaler:
            rewards = self.scaler(rewards)
        return rewards if intrinsic is None else rewards + intrinsic.astype(np.float32).reshape(rewards.shape)


class Learner(ABC):
    """Runs an agent's updates and averages their signals. A subclass supplies the minibatches."""

    def __init__(
        self, agent: Algorithm, team: LearnerSettings, schedule: ScheduleSettings, compute: ComputeSettings
    ) -> None:
        self.agent, self.settings, self.team = agent, team.agent, team.team
        self.seed, self.total_steps = team.seed, schedule.total_steps
        warmup_steps, transform = schedule.critic_warmup_steps, team.agent.batch_transform
        self._warmup = CriticWarmup(agent, warmup_steps) if warmup_steps else None
        self.updater = Updater(
            self._warmup or agent,
            list(agent.weights.networks().values()),
            compute=compute,
            seed=self.seed,
            normalizer=agent.normalizer,
            transform=transform and imports.resolve(transform),
            trim=None if agent.policy_settings.fixed_width else padding_remover(agent.spaces),
        )
        self._sums: dict[str, float] = {}  # each signal's sum over the updates since the last log
        self._count = 0

    @property
    def updates(self) -> int:
        return self.updater.updates

    @abstractmethod
    def begin(self, inherited: State) -> None:
        """Prepares a new run. With `--init-from`, `inherited` is that run's learner state, else empty."""

    @abstractmethod
    def learn(self, start: int, end: int) -> bool:
        """Learns from the steps between `start` and `end`. Returns whether the policy may have changed."""

    def policy(self, phase: RunPhase) -> Policy:
        self.agent.phase = phase
        return self.agent.current_policy(phase)

    def update(self, minibatches: Minibatches, step: int) -> None:
        """Runs the updates, with the learning rate and other schedules at their values for `step`."""
        if self._warmup:
            self._warmup.move_to(step)
        means = self.updater.learn(minibatches, step, self.total_steps)
        weight = minibatches.updates or 1
        for name, mean in (means | self._derived_signals(means)).items():
            # All sums are divided by the same count. So if a signal is new, act as if the earlier updates had
            # reported the same value.
            self._sums[name] = self._sums.get(name, self._count * mean) + weight * mean
        self._count += weight

    def _derived_signals(self, means: dict[str, float]) -> dict[str, float]:
        return {}

    def update_signals(self) -> dict[str, float]:
        """Returns each signal's mean over the updates since the last call."""
        means = {name: total / self._count for name, total in self._sums.items()}
        self._sums, self._count = {}, 0
        return means

    def data_signals(self) -> dict[str, float]:
        """Returns statistics of the transitions that have arrived since the last call."""
        return {}

    def get_state(self) -> State:
        signals = {"sums": dict(self._sums), "count": self._count}
        return {"parts": self.agent.weights.training_state(), "updates": self.updates, "signals": signals}

    def set_state(self, state: State) -> None:
        """Restores the counters. `restore` has already loaded the networks and optimisers."""
        self.updater.updates = state["updates"]
        self._sums, self._count = dict(state["signals"]["sums"]), state["signals"]["count"]


class OnlineLearner(Learner):
    """Learns from transitions that are collected in the environment.

    Transitions wait in `pending` until there are enough for an update. Only then do the normalisers see them.
    """

    def __init__(
        self,
        agent: Algorithm,
        team: LearnerSettings,
        schedule: ScheduleSettings,
        compute: ComputeSettings,
        pending: RecentSteps | SeatRollouts,
    ) -> None:
        super().__init__(agent, team, schedule, compute)
        env, discount = team.env, team.agent.discount
        self.pending, self.add = pending, pending.add
        scaler_class = AbsoluteRewardScaler if team.normalization == "absolute" else RewardScaler
        scaler = scaler_class(env.num_envs, discount) if env.normalize_reward else None
        self.rewards = RewardShaping(env.filters, scaler)
        distills = getattr(team.exploration, "distillation", None)
        self.rnd = RND(team, compute, self.total_steps) if distills else None
        self.evidence = Evidence(env.num_envs, discount, env.filters, agent.spaces.actions)
        self.rng = stream(self.seed, "sampling")

    def begin(self, inherited: State) -> None:
        # With `--init-from`, the loaded networks predict values on the earlier run's reward scale, so keep
        # using that scale.
        if self.rewards.scaler and inherited.get("reward_scaler"):
            self.rewards.scaler.take_scale(inherited["reward_scaler"])

    def learn(self, start: int, end: int) -> bool:
        has_changed = False
        for steps, is_heatup in self.pending.periods(end):
            has_changed = True
            if steps:
                self.take_in(steps)
            if not is_heatup:
                self.update(self.minibatches(), self.agent.step)
        return has_changed

    def take_in(self, steps: Columns) -> None:
        """Updates the running statistics with newly collected steps, and stores the steps for learning.

        The arrays have the shape [time, environment, ...].
        """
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

    @abstractmethod
    def keep(self, steps: Columns) -> None: ...

    @abstractmethod
    def minibatches(self) -> Minibatches: ...

    def _derived_signals(self, means: dict[str, float]) -> dict[str, float]:
        signals = {"distillation_bonus": self.rnd.mean_bonus} if self.rnd else {}
        value = means.get("value", means.get("q"))
        if value is not None and self.agent.predicts_returns:
            signals["predicted_value"] = value * (self.rewards.scaler.unit if self.rewards.scaler else 1)
        return signals

    def data_signals(self) -> dict[str, float]:
        return self.evidence.signals()

    def _parts(self) -> dict[str, Any]:
        return {
            "pending": self.pending,
            "reward_scaler": self.rewards.scaler,
            "distillation": self.rnd,
            "evidence": self.evidence,
        }

    def get_state(self) -> State:
        parts = {name: part and part.get_state() for name, part in self._parts().items()}
        return super().get_state() | parts | {"random": self.rng.bit_generator.state}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.rng.bit_generator.state = state["random"]
        for name, part in self._parts().items():
            if part and state[name] is not None:
                part.set_state(state[name])


class RolloutLearner(OnlineLearner):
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


class ReplayLearner(OnlineLearner):
    def __init__(
        self,
        agent: Algorithm,
        team: LearnerSettings,
        schedule: ScheduleSettings,
        compute: ComputeSettings,
        pending: RecentSteps | SeatRollouts,
        environments: Any,
    ) -> None:
        """Only hindsight replay uses `environments`, to recompute rewards for relabelled goals."""
        super().__init__(agent, team, schedule, compute, pending)
        memory_class: Any = MEMORIES.find(team.memory.type)[1]
        self.memory = memory_class(
            team.memory,
            spaces=team.spaces,
            num_envs=team.env.num_envs,
            discount=self.settings.discount,
            n_step=self.settings.n_step,
            total_steps=self.total_steps,
            rewards=self.rewards,
            **({"environments": environments} if issubclass(memory_class, HindsightReplay) else {}),
        )

    def prefill(self, transitions: Columns) -> None:
        """Stores a dataset's transitions, as if the environments had just produced them."""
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
