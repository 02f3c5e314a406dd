"""Stepping the training environments, and turning what they answer into transitions."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments.runner import Outcome
from coachlite.environments.spaces.description import Situation
from coachlite.environments.vector.copies import EnvironmentBatch
from coachlite.environments.vector.history import MAX_REPLAYED_STEPS, History
from coachlite.errors import UserCodeError
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episode
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

Columns = dict[str, Any]
Choice = tuple[np.ndarray, Columns]  # actions, and `action_info`


def stack(rows: tuple[np.ndarray | None, ...]) -> Any:
    return None if rows[0] is None else np.array(rows)


class Collector:
    """Changes its state only once a step has succeeded, so a run can be saved when an environment fails."""

    def __init__(self, batch: EnvironmentBatch, settings: EnvSettings, seed: int) -> None:
        self.batch = batch
        self.settings = settings
        self.seed = seed
        self.steps = 0
        self.attributes: dict[str, Any] = {}
        self._indices = range(settings.num_envs)
        self._histories = [History() for _ in self._indices]
        self._latest: list[Any] = [None] * settings.num_envs  # outcomes
        self._situation: Situation | None = None  # of the latest outcomes, unless an episode ended
        self._to_reset = list(self._indices)
        self._chosen: Choice | None = None  # kept while the environments step
        self._batch_is_sound = True
        self._released: dict[str, Any] | None = None  # the environments' states when they were closed
        self._unsent: dict[str, Any] = {}  # attributes that were set after that

    def set_attribute(self, name: str, value: Any) -> None:
        value = savable_copy(value, name)
        if self._released:
            self._unsent[name] = value
            return
        self.batch.call("set_attribute", dict.fromkeys(self._indices, (name, value)))
        self.attributes[name] = value
        for history in self._histories:
            history.note_change(name, value)

    def step(self, choose: Callable[[Situation], Choice]) -> tuple[Columns, list[Episode]]:
        """Steps every environment once. Returns a transition for each, and the episodes that ended."""
        if self._to_reset:
            self._begin_episodes()
        before = self._situation or self._situation_after_resets()
        action, action_info = self._chosen = self._chosen or choose(before)
        calls = {index: (action[index],) for index in self._indices}
        outcomes = self._latest = self._call("step", calls)
        self._chosen = None
        self.steps += len(outcomes)

        episodes = []
        for index, outcome in enumerate(outcomes):
            episode_log = self._histories[index].logs[-1]
            episode_log.add(calls[index][0], outcome)
            if episode_log.over:
                self._to_reset.append(index)
                totals = episode_log.total_reward, episode_log.length
                episodes.append(Episode(self.steps, self.attributes["phase"], *totals, outcome.info, index))

        observations, masks, measurements, rewards, terminated, truncated, _, lives_lost = zip(
            *outcomes, strict=True
        )
        after = Situation(np.array(observations), stack(masks), stack(measurements), np.array(lives_lost))
        self._situation = None if episodes else after
        transitions = {
            **action_info,
            "observation": before.observation,
            "episode_start": before.episode_start,
            "action": action,
            "reward": rewards,
            "terminated": after.episode_start | terminated if any(lives_lost) else terminated,
            "truncated": truncated,
            "next_observation": after.observation,  # the true one: a reset waits for the next step
        }
        if before.action_mask is not None:
            transitions.update(action_mask=before.action_mask, next_action_mask=after.action_mask)
        if before.measurements is not None:
            transitions.update(measurements=before.measurements, next_measurements=after.measurements)
        return transitions, episodes

    def _situation_after_resets(self) -> Situation:
        observations, masks, measurements, *_ = zip(*self._latest, strict=True)
        starts = [
            history.logs[-1].length == 0 or outcome.life_lost
            for history, outcome in zip(self._histories, self._latest, strict=True)
        ]
        return Situation(np.array(observations), stack(masks), stack(measurements), np.array(starts))

    def _call(self, method: str, calls: dict[int, tuple[Any, ...]]) -> list[Any]:
        self._batch_is_sound = False  # if this fails, some environments are a step ahead of their logs
        try:
            results = self.batch.call(method, calls)
        except UserCodeError as error:
            raise UserCodeError(f"At step {self.steps + len(self._indices):,}: {error}") from error
        self._batch_is_sound = True
        return results

    def _begin_episodes(self) -> None:
        # Each episode has a seed of its own, so it can be replayed without those before it.
        numbers = {index: self._histories[index].episodes_begun for index in self._to_reset}
        seeds = {
            index: (derive_seed(self.seed, "episode", index, number), number)
            for index, number in numbers.items()
        }
        for (index, (seed, _)), outcome in zip(seeds.items(), self._call("reset", seeds), strict=True):
            self._histories[index].begin(seed, outcome, self.attributes)
            self._latest[index] = outcome
        self._to_reset = []

    def release(self) -> None:
        """Closes the environments, so that evaluation may have their ports. The run can still be saved."""
        self._released = self._inner_states()
        self.batch.close()

    def _ask_begun(self, method: str) -> list[Any]:
        """None stands for an environment that has not been reset yet."""
        begun = {index: () for index in self._indices if self._histories[index].logs}
        answers = dict(zip(begun, self.batch.call(method, begun), strict=True))
        return [answers.get(index) for index in self._indices]

    def _inner_states(self) -> dict[str, list[Any]]:
        """What only the environments and their workers know."""
        states: dict[str, list[Any]] = {"simulators": [None for _ in self._indices], "worker_random": []}
        if self._batch_is_sound and self.settings.resume == "auto":
            try:
                if self.settings.num_workers:
                    states["worker_random"] = self._ask_begun("get_global_random")
                states["simulators"] = self._ask_begun("get_state")
            except UserCodeError as error:
                log.warning("Saving without the environments' own state. %s", error)
        return states

    def get_state(self) -> dict[str, Any]:
        return (self._released or self._inner_states()) | {
            "steps": self.steps,
            "attributes": self.attributes,
            "unsent": self._unsent,
            "chosen": self._chosen,
            "histories": [history.get_state() for history in self._histories],
            "latest": [outcome and outcome._asdict() for outcome in self._latest],
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Returns why episodes had to begin anew, or None if every environment is back where it was."""
        self.steps, self.attributes, self._chosen = state["steps"], state["attributes"], state["chosen"]
        self._latest = [outcome and Outcome(**outcome) for outcome in state["latest"]]
        self._situation = reason = None
        for index, history in enumerate(self._histories):
            history.set_state(state["histories"][index])
            if history.logs and (obstacle := self._restore(index, state["simulators"][index])):
                reason, self._chosen = obstacle, None
                history.logs.clear()
            if not history.logs:
                self._send_attributes(index)
        self._to_reset = [index for index in self._indices if not self._histories[index].in_episode]
        if self.settings.num_workers:
            calls = {index: (random,) for index, random in enumerate(state["worker_random"]) if random}
            self.batch.call("set_global_random", calls)
        for name, value in state["unsent"].items():
            self.set_attribute(name, value)
        return reason

    def _send_attributes(self, index: int) -> None:
        for name, value in self.attributes.items():
            self.batch.call("set_attribute", {index: (name, value)})

    def _restore(self, index: int, simulator: Any) -> str | None:
        history = self._histories[index]
        if self.settings.resume == "restart":
            return "env.resume is restart"
        if simulator is not None:
            try:
                self._send_attributes(index)  # first, since the environment may have changed them since
                self.batch.call("reset", {index: (history.logs[-1].seed,)})
                if self.batch.call("set_state", {index: (simulator,)})[0]:
                    return None
            except UserCodeError as error:
                log.warning("Replaying the episode, since its state could not be set. %s", error)
        if history.logs[-1].length > MAX_REPLAYED_STEPS:
            return f"the episode is longer than the {MAX_REPLAYED_STEPS:,} steps that are kept for replaying"
        try:
            if history.replays_in(self.batch, index):
                return None
        except UserCodeError as error:  # an action may be illegal in an episode that went otherwise
            log.debug("Replaying failed. %s", error)
        return (
            "the environment answers the same seed and actions differently, "
            "and the checkpoint has no usable state from its get_state"
        )
