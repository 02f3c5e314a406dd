"""Andrychowicz et al. (2017), "Hindsight experience replay"."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from coachlite.config.document import Problem
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import AnyCase, Fraction
from coachlite.environments.factory import EnvFactory
from coachlite.environments.goals import goal_slices
from coachlite.environments.vector.copies import Copies, LocalCopies
from coachlite.errors import PresetError, UserCodeError
from coachlite.memories.minibatches import INTRINSIC_REWARD, Columns, Minibatches, transitions_of
from coachlite.memories.replay import ReplaySettings, UniformReplay
from coachlite.system.seeds import derive_seed, globals_seeded

_UNDER_WAY = -1
CHECKED_STEPS = 500
_TOLERANCE = 2e-3  # how far `compute_reward` may be from a stored reward, as a fraction of the largest reward


class HindsightSettings(ReplaySettings):
    relabel_probability: Fraction = 0.8
    """The probability that a sampled transition's goal is replaced. 0.8 corresponds to k = 4 in Andrychowicz
    et al. (2017)."""
    strategy: Annotated[Literal["future", "final"], AnyCase] = "future"
    """Where the new goal comes from. `future` uses the goal that was achieved at a random later step of the
    episode. `final` uses the goal that was achieved at the episode's last step."""
    check_rewards: bool = True
    """Stop with an error if `compute_reward` disagrees with any of the first 500 rewards from `step`. Turn
    this off if `step` adds a term that does not depend on the goal, such as a crash penalty. Relabelled
    transitions will lack that term."""


class HindsightReplay(UniformReplay):
    """Replays a transition with its goal replaced by a goal that its episode achieved later.

    Only the sampled minibatches get the new goals. The stored transitions keep their original goals.
    """

    Settings = HindsightSettings

    def __init__(self, settings: HindsightSettings, *, environments: Copies, **context: Any) -> None:
        super().__init__(settings, **context)
        self.environments = environments
        self.achieved, self.desired = goal_slices(self.spaces.observations)
        # `_last_rows` and `_first_rows` are not saved, since `set_state` recomputes them from the table.
        # For each stored transition, the last row of its episode, or `_UNDER_WAY` if that is not known yet.
        self._last_rows = np.full(settings.capacity, _UNDER_WAY)
        # For each copy of the environment, the first row of its current episode.
        self._first_rows = [0] * self.num_envs
        # Whether reaching a goal ends an episode. If the environment has no `compute_terminated`, this is
        # inferred from the steps at which the agent reached its original goal.
        self._success_ends: bool | None = None  # None until the agent first reaches a goal

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().conflicts(tuning_parameters)
        for key, value in {
            "agent.n_step": tuning_parameters.agent.n_step,
            "env.frame_skip": tuning_parameters.env.frame_skip,
        }.items():
            if value > 1:
                yield Problem.at(key, "Hindsight recomputes the reward of a single step, so this must be 1")
        if tuning_parameters.env.batched:
            yield Problem.at(
                "env.batched", "Hindsight asks a single environment for rewards; make this false"
            )
        elif not tuning_parameters.evaluate:
            try:
                _try_relabelling(EnvFactory.of(tuning_parameters))
            except (PresetError, UserCodeError) as error:
                yield Problem.at(
                    "memory.type",
                    "Hindsight needs a goal-conditioned environment, whose reward follows from the two goals "
                    f"alone: {error}",
                )

    def add(self, steps: Columns) -> None:
        start = self.table.stop
        super().add(steps)
        start = max(start, self.table.first)
        self._note_episodes(start)
        rows = np.arange(start, self.table.stop)
        if self.settings.check_rewards and start < CHECKED_STEPS:
            self._check_rewards(rows[(rows < CHECKED_STEPS) & self.is_transition(rows)])
        if self._success_ends is not False:
            self._note_successes(rows[self.is_transition(rows)])

    def with_both_goals(self, steps: Columns) -> np.ndarray:
        """Returns every observation twice: with its original goal, and with the goal that the step achieved.

        The observation normaliser is fitted to these, since the agent learns from both kinds of goal.
        """
        relabelled = steps["observation"].copy()
        relabelled[..., self.desired] = steps["next_observation"][..., self.achieved]
        return np.concatenate([transitions_of(each, steps) for each in (steps["observation"], relabelled)])

    def _check_rewards(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        outcome, given = self.table.read("next_observation", rows), self.table.read("reward", rows)
        computed, _ = self._outcome(outcome[:, self.achieved], outcome[:, self.desired])
        # Stored goals are rounded to float32. The tolerance scales with the largest reward, since a
        # tolerance relative to each reward would fail near zero.
        largest = np.abs(self.table.read("reward", np.arange(self.table.first, self.table.stop))).max()
        if len(wrong := np.flatnonzero(np.abs(computed - given) > _TOLERANCE * largest)):
            raise PresetError(
                f"Step {rows[wrong[0]] + 1} gave the reward {given[wrong[0]]:g}, but compute_reward gives "
                f"{computed[wrong[0]]:g} for its goals. Hindsight mixes the two, so they must agree: "
                "whatever scales or shapes one must do the same to the other. If step adds a term "
                "that no goal explains, such as a penalty for a crash, set memory.check_rewards to false."
            )

    def _note_successes(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        goal = self.table.read("next_observation", rows)[:, self.desired]
        reward_for_success, is_declared = self._ask_environment(goal, goal)
        succeeded = np.isclose(self.table.read("reward", rows), reward_for_success, atol=0)
        if is_declared.any():
            self._success_ends = False  # the environment's `compute_terminated` decides instead
        elif succeeded.any():
            self._success_ends = bool(self.table.read("terminated", rows[succeeded]).all())

    def _note_episodes(self, start: int) -> None:
        table, stride = self.table, self.num_envs
        rows = np.arange(start, table.stop)
        self._last_rows[rows % table.capacity] = _UNDER_WAY
        for row in rows[table.read("episode_start", rows)].tolist():
            first = max(self._first_rows[row % stride], table.first)
            self._last_rows[np.arange(row - stride, first - 1, -stride) % table.capacity] = row - stride
            self._first_rows[row % stride] = row

    def _steps_ahead(self, rows: np.ndarray) -> np.ndarray:
        """Returns, for each row, how many later steps of the same episode are stored."""
        last = self._last_rows[rows % self.table.capacity]
        return (np.where(last == _UNDER_WAY, self.table.stop - 1, last) - rows) // self.num_envs

    def sample(self, shape: tuple[int, int], rng: np.random.Generator) -> Minibatches:
        minibatches = super().sample(shape, rng)
        assert minibatches.rows is not None
        chosen = rng.random(shape) < self.settings.relabel_probability
        if chosen.any():
            rows = minibatches.rows[chosen]
            ahead = self._steps_ahead(rows)
            if self.settings.strategy == "future":
                ahead = rng.integers(ahead + 1)
            goal = self.table.read("next_observation", rows + ahead * self.num_envs)[:, self.achieved]
            self._relabel(minibatches.columns, chosen, rows, goal)
        return minibatches

    def _relabel(self, batch: Columns, chosen: np.ndarray, rows: np.ndarray, goal: np.ndarray) -> None:
        table, outcome = self.table, batch["next_observation"][chosen]
        reward, terminated = self._outcome(outcome[:, self.achieved], goal)
        if (ended := table.read("terminated", rows)).any():
            # If an episode ended for a reason other than reaching its goal, such as a fall, the relabelled
            # transition must end the episode too.
            _, explained = self._outcome(outcome[ended, self.achieved], outcome[ended, self.desired])
            terminated[ended] |= ~explained
        intrinsic = table.read(INTRINSIC_REWARD, rows) if INTRINSIC_REWARD in table.columns else None
        batch["reward"][chosen] = self.rewards(reward, intrinsic)
        batch["discount"][chosen] = self.discount * ~terminated
        batch["observation"][chosen, self.desired] = batch["next_observation"][chosen, self.desired] = goal

    def _outcome(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's reward for the `desired` goal, and whether the episode would have ended."""
        reward, terminated = self._ask_environment(achieved, desired)
        if self._success_ends:
            terminated = np.isclose(reward, self._ask_environment(desired, desired)[0], atol=0)
        return reward, terminated

    def _ask_environment(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.environments.call("judge_goals", {0: (achieved, desired)})[0]

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"success_ends": self._success_ends}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._success_ends = state["success_ends"]
        self._first_rows = [0] * self.num_envs
        if self.table.stop:
            self._note_episodes(self.table.first)


def _try_relabelling(factory: EnvFactory) -> None:
    achieved, desired = goal_slices(factory.spaces.observations)
    seed = derive_seed(factory.seed, "goals")
    with globals_seeded(seed), contextlib.closing(LocalCopies(factory, [0])) as environment:
        observation = environment.call("reset", {0: (seed,)})[0].observation[None]
        environment.call("judge_goals", {0: (observation[:, achieved], observation[:, desired])})
