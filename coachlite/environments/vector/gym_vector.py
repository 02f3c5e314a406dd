"""Adapts a Gymnasium `VectorEnv`, in any of its three autoreset modes, for the trainer."""

import copy
import logging
import signal
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from coachlite.environments import batched
from coachlite.environments.batched import BatchReader
from coachlite.environments.factory import EnvFactory
from coachlite.environments.kpis import Kpis
from coachlite.environments.layers import innermost_with, state_holder, unsaved_wrapper
from coachlite.environments.runner import blamed_on, logged_numbers
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces, concatenate, encodings_of
from coachlite.environments.vector.autoreset import AutoresetCheck, ResetOptions
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.time_step import EpisodesCut, Restored, Skipped, TimeStep
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.runs.archive import savable_copy
from coachlite.system.seeds import derive_seed, globals_seeded, stream
from coachlite.system.signals import Stuck, signals_held
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)

# The wrappers in these modules have no state that affects what an agent sees.
_STATELESS = tuple(
    f"gymnasium.wrappers.vector.{module}" for module in ("vectorize_", "common", "array_conversion")
)


def _is_stateless(layer: Any) -> bool:
    return type(layer).__module__.startswith(_STATELESS)


class GymVector:
    """Steps one Gymnasium `VectorEnv`.

    Only the first reset gets a seed. Later episodes depend on the environment's own random generator.
    """

    def __init__(
        self,
        factory: EnvFactory,
        num_envs: int,
        phase: RunPhase = RunPhase.TRAIN,
        index: int = 0,
        restarts: Restarts | None = None,
    ) -> None:
        self._factory, self.settings, self.seed = factory, factory.settings, factory.seed
        self.spaces: Spaces = factory.spaces.growing() if phase is RunPhase.TEST else factory.spaces
        self.name = "The evaluation's environment" if phase is RunPhase.TEST else "The environment"
        self.num_envs, self._phase, self._index = num_envs, phase, index
        self._group_seed = derive_seed(self.seed, "group", index) if index else self.seed
        self.is_amid_step = self.lacks_own_state = False
        self._restarts, self._failures_in_a_row = restarts or Restarts(self.settings.max_restarts), 0
        self._attributes: dict[str, Any] = {}
        self._needs_final_masks = factory.needs_final_masks and phase is not RunPhase.TEST
        self._open()
        self._none = np.zeros(self.num_envs, bool)
        self._info_keys = ("is_success", *self.settings.info_keys)
        self.kpis = Kpis(self.settings.kpis, self.num_envs, trains=phase is not RunPhase.TEST)
        self._inputs: Any = None
        self._check: AutoresetCheck | None = None
        self._ended = self._none  # a mask of the sub-environments that are waiting to be reset
        self._lengths = np.zeros(self.num_envs, np.int64)
        self._steps = 0

    @watched
    def _open(self) -> None:
        seed = derive_seed(self.seed, "environment", self._index)
        settings = self._factory.settings_of_copy(self._index, self._phase)
        # The environment's subprocesses inherit the blocked signals, so Ctrl-C cannot kill them before the
        # run is saved.
        with blamed_on(self.name), globals_seeded(seed), signals_held((signal.SIGINT, signal.SIGHUP)):
            env: Any = batched.make_batched(settings, self.num_envs)
        self.env, self._is_open = env, True
        try:
            declared = encodings_of(env.single_observation_space, env.single_action_space, settings)
            self.spaces.require_same(Spaces(*declared), self.name.lower())
        except PresetError:
            self.close()
            raise
        self.num_envs = env.num_envs
        self._mode = batched.autoreset_mode(env)
        self._read = BatchReader(env, self.spaces, self.settings, needs_final_masks=self._needs_final_masks)
        for attribute in list(self._attributes.items()):
            self.set_attribute(*attribute)

    def _restart(self, error: UserCodeError) -> NoReturn:
        """Closes the vector environment after a failure, and raises `EpisodesCut`.

        The next reset reopens it.
        """
        if not self.settings.max_restarts:
            raise error
        self._failures_in_a_row += 1
        self._restarts.allow([str(error)], failures_in_a_row=self._failures_in_a_row)
        self.close()
        self._inputs, self.is_amid_step = None, False
        raise EpisodesCut(range(self.num_envs))

    @property
    def has_time_limit(self) -> bool:
        return bool(self.settings.max_episode_steps or getattr(self.env.spec, "max_episode_steps", None))

    @watched
    def reset(self, seed: int) -> PolicyInput:
        """Begins a new episode in every sub-environment."""
        try:
            if not self._is_open:
                self._open()
            with blamed_on(self.name):
                observation, info = batched.checked_reset(self.env.reset(seed=seed), self.env)
                self._inputs = self._read(observation, info, starts=~self._none, over=self._none)
                self._raw = observation
        except UserCodeError as error:
            self._restart(error)
        self._ended, self._lengths[:] = self._none, 0
        self.kpis.begin()
        # In evaluation, each sub-environment plays only one episode. So the only autoreset fault that matters
        # is a `reset` that ignores `reset_mask` and resets the others too. Checking for that needs
        # observations of a fixed size.
        checks_evaluation = self._mode is AutoresetMode.DISABLED and not self.spaces.observations.grows
        if self._phase is not RunPhase.TEST or checks_evaluation:
            self._check = AutoresetCheck(
                self._inputs.observation,
                self._mode,
                is_declared="autoreset_mode" in self.env.metadata,
                strict=self.settings.strict,
            )
            if self._phase is RunPhase.TEST:
                self._check.check_only_masked_resets()
        return self._inputs

    @watched
    def observe(self) -> PolicyInput:
        if self._inputs is None:
            # If the last attempt failed, its seed may have been the cause, so each retry gets a new seed.
            tries = [self._failures_in_a_row] if self._failures_in_a_row else []
            return self.reset(derive_seed(self._group_seed, "episode", self._steps, *tries))
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            self.is_amid_step, options = True, ResetOptions(self._ended)
            try:
                with blamed_on(self.name):
                    self._raw, info = batched.checked_reset(self.env.reset(options=options), self.env)
                    now = self._read(self._raw, info, starts=self._ended, over=~self._ended)
            except UserCodeError as error:
                self._restart(error)
            if self._check:
                before = self._inputs.observation
                self._check.masked_reset(before, now.observation, self._ended, was_read=options.was_read)
            self._inputs = self._inputs.with_rows(self._ended, now.rows(self._ended))
            self._ended, self.is_amid_step = self._none, False
        return self._inputs

    @watched
    def step(self, actions: np.ndarray) -> TimeStep:
        self.is_amid_step = True
        try:
            with blamed_on(self.name):
                step = self._step(actions)
        except UserCodeError as error:
            self._restart(error)
        self.is_amid_step, self._steps, self._failures_in_a_row = False, self._steps + 1, 0
        return step

    def _step(self, actions: np.ndarray) -> TimeStep:
        decoded = actions if isinstance(actions, Decoded) else self.spaces.actions.decode_batch(actions)
        result = self.env.step(self.spaces.actions.for_vector(decoded))
        observation, reward, terminated, truncated, info = batched.checked_step(result, self.env, self._mode)
        self._raw = observation
        autoreset = self._ended if self._mode is AutoresetMode.NEXT_STEP else None
        as_given = reward, terminated, truncated
        if autoreset is not None and autoreset.any():
            reward, terminated, truncated = (np.where(autoreset, False, column) for column in as_given)
        if not np.abs(reward).max() < 3e38:  # also true if a reward is NaN
            culprit = int(np.argmin(np.abs(reward) < 3e38))
            raise UserCodeError(f"the reward of copy {culprit} is {reward[culprit]}")
        if self._mode is AutoresetMode.DISABLED and self.settings.max_episode_steps:
            lengths = self._lengths + 1
            truncated |= lengths >= self.settings.max_episode_steps
            self._lengths = lengths * ~(terminated | truncated)
        over = terminated | truncated
        ended, final_info = np.flatnonzero(over), info

        if self._mode is AutoresetMode.SAME_STEP:
            reached = latest = self._read(observation, info, starts=over, over=self._none)
            if len(ended):
                cut = truncated & ~terminated
                final = self._read.finals(info, self._inputs, ended, is_needed=cut)
                reached, final_info = latest.with_rows(ended, final), batched.final_info(info)
        else:
            # In NEXT_STEP mode, the step after an episode's end only resets. Mark that step as an episode of
            # its own, so that no return includes it.
            starts = self._none if autoreset is None else autoreset | over
            reached = latest = self._read(observation, info, starts=starts, over=over)
            self._ended = over
        if self._check:
            self._check.step(self._inputs.observation, latest.observation, *as_given)
            if reached is not latest:
                self._check.same_step_finals(reached.observation, info.get("final_obs"), observation)
        logged = self._logged(final_info, ended)
        if self.settings.kpis:
            self.kpis.add_batch(info, final_info, over, autoreset)
            logged = {row: logged.get(row, {}) | self.kpis.logged(row) for row in ended.tolist()}
            self.kpis.begin(ended)
        self._inputs = latest
        return TimeStep(*reached[:3], reward, terminated, truncated, self._none, ended, logged, autoreset)

    def random_step(self, rng: np.random.Generator) -> TimeStep:
        return self.step(self.spaces.actions.random(rng, self.num_envs, self.observe().action_mask))

    def skip(self, steps: np.ndarray) -> Skipped:
        """Plays `steps.max()` random steps in all sub-environments, since they can only step together."""
        result, rng = Skipped.nothing(self.num_envs), stream(self._group_seed, "skip", self._steps)
        if not steps.any():
            return result
        try:
            for _ in range(steps.max()):
                step = self.random_step(rng)
                result.steps[:] += 1 if step.autoreset is None else ~step.autoreset
                result.returns[:] += step.reward
                result.steps[step.ended] = result.returns[step.ended] = 0
                result.is_new[step.ended] = True
        except EpisodesCut:
            return Skipped.nothing(self.num_envs)._replace(is_new=~self._none)
        self._inputs = self._inputs._replace(episode_start=~self._none)
        return result

    def _logged(self, info: Any, ended: np.ndarray) -> dict[int, dict[str, float]]:
        keys = self._info_keys
        if isinstance(info, Mapping):
            info = {name: info[name] for key in keys for name in (key, f"_{key}") if name in info}
        rows = ended.tolist() if len(info) else []
        return {row: found for row in rows if (found := logged_numbers(batched.row_of(info, row), keys))}

    def raw_observations(self) -> list[Any]:
        """Returns each sub-environment's latest observation, as an unbatched environment would give it."""
        return list(iterate(self._batch_space, self._raw))

    @cached_property
    def _batch_space(self) -> Any:
        return batch_space(self.env.single_observation_space, self.num_envs)

    def set_attribute(self, name: str, value: Any) -> None:
        if name == "phase":  # only an `EnvironmentWrapper` has a phase
            return
        with blamed_on(self.name):
            if not self._is_open:
                pass  # `_open` sets every attribute on the new environment
            elif (holder := innermost_with(self.env, name)) is not None:
                setattr(holder, name, copy.deepcopy(value))
            elif hasattr(vector := self.env.unwrapped, "set_attr"):
                # Raise an error if the attribute does not exist, since `set_attr` would silently create it.
                vector.get_attr(name)
                vector.set_attr(name, [copy.deepcopy(value) for _ in range(self.num_envs)])
            else:
                raise AttributeError(f"{self.settings.level} has no attribute {name!r}")
        self._attributes[name] = value

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            close_or_warn(lambda: batched.close_batched(self.env, self.settings))

    @watched
    def get_state(self) -> dict[str, Any]:
        simulator, holder = None, state_holder(self.env, _is_stateless)
        is_wanted = bool(holder and self._inputs and self.settings.resume == "auto")
        if is_wanted and not self.is_amid_step:
            try:
                with blamed_on(self.name):
                    # Read the private attribute, since reading `np_random` would create a generator.
                    generator = getattr(holder, "_np_random", None)
                    simulator = {
                        "own": savable_copy(holder.get_state(), "get_state()"),
                        "random": generator and generator.bit_generator.state,
                    }
            except (UserCodeError, Stuck) as error:
                log.warning("Saving without the environment's own state. %s", error)
        self.lacks_own_state = is_wanted and simulator is None
        return {
            "simulator": simulator,
            "inputs": self._inputs and self._inputs._asdict(),
            "ended": self._ended,
            "lengths": self._lengths.copy(),
            "attributes": self._attributes,
            "steps": self._steps,
            "check": self._check and self._check.get_state(),
            **({"kpis": self.kpis.get_state()} if self.settings.kpis else {}),
        }

    def set_state(self, state: dict[str, Any]) -> Restored:
        self._steps = state["steps"]
        for attribute in state["attributes"].items():
            self.set_attribute(*attribute)
        reason = state["inputs"] and self._restore(state["simulator"])
        self._inputs = None
        if state["inputs"] and not reason:
            self._inputs = PolicyInput(**state["inputs"])
            self._ended, self._lengths = state["ended"], state["lengths"]
            self.kpis.set_state(state.get("kpis"))
            self.kpis.begin(self._ended)
            if self._check:
                self._check.resume(state["check"], self._ended)
        return Restored(reason, range(self.num_envs)) if reason else Restored()

    @watched
    def _restore(self, simulator: Any) -> str | None:
        """Restores the simulator's state.

        Returns None on success, and otherwise the reason for the failure.
        """
        if self.settings.resume == "restart":
            return "env.resume is restart"
        if (holder := state_holder(self.env, _is_stateless)) is None:
            if wrapper := unsaved_wrapper(self.env, _is_stateless):
                return f"{wrapper}, a wrapper of the batched environment, has no get_state and set_state"
            return "the batched environment has no get_state and set_state"
        if simulator is None:
            return "the checkpoint has no state from the batched environment's get_state"
        try:
            self.reset(derive_seed(self._group_seed, "episode", 0))
        except EpisodesCut:
            return "the batched environment failed while it was being restored"
        try:
            with blamed_on(self.name):
                holder.set_state(simulator["own"])
                if simulator["random"]:
                    holder.np_random.bit_generator.state = simulator["random"]
        except UserCodeError as error:
            log.warning("%s", error)
            return "the batched environment's set_state failed"
        return None


class VectorGroups:
    """Divides the sub-environments used in training among one or more `VectorEnv` instances.

    The sub-environments of one instance must step together. With several instances, each group can start at a
    different step of a long episode.
    """

    def __init__(self, factory: EnvFactory, restarts: Restarts, groups: int = 1) -> None:
        self._factory, self._restarts, self.num_envs = factory, restarts, factory.settings.num_envs
        # For each group: the indices of its sub-environments, and the `GymVector` that steps them.
        self._groups: list[tuple[np.ndarray, GymVector]] = []
        self._open(groups)

    def _open(self, count: int) -> None:
        self.close()
        self._groups = []
        try:
            for index, rows in enumerate(np.array_split(np.arange(self.num_envs), count)):
                vector = GymVector(self._factory, len(rows), index=index, restarts=self._restarts)
                self._groups.append((rows, vector))
        except BaseException:
            self.close()
            raise
        self._only = self._groups[0][1] if count == 1 else None

    @property
    def is_amid_step(self) -> bool:
        return any(vector.is_amid_step for _, vector in self._groups)

    @property
    def lacks_own_state(self) -> bool:
        return any(vector.lacks_own_state for _, vector in self._groups)

    def observe(self) -> PolicyInput:
        if self._only:
            return self._only.observe()
        self._inputs = []
        for rows, vector in self._groups:
            try:
                self._inputs.append(vector.observe())
            except EpisodesCut:
                raise EpisodesCut(rows) from None
        return PolicyInput._make(map(concatenate, zip(*self._inputs, strict=True)))

    def step(self, actions: np.ndarray) -> TimeStep:
        if self._only:
            return self._only.step(actions)
        steps: list[TimeStep] = []
        for (rows, vector), inputs in zip(self._groups, self._inputs, strict=True):
            try:
                steps.append(vector.step(actions[rows]))
            except EpisodesCut:
                steps.append(TimeStep.cut_at(inputs))
        resets = [
            np.zeros(len(step.reward), bool) if step.autoreset is None else step.autoreset for step in steps
        ]
        has_resets = any(step.autoreset is not None for step in steps)
        return TimeStep.joined(steps)._replace(autoreset=np.concatenate(resets) if has_resets else None)

    def skip(self, steps: np.ndarray) -> Skipped:
        parts = [vector.skip(steps[rows]) for rows, vector in self._groups]
        return Skipped._make(map(np.concatenate, zip(*parts, strict=True)))

    def set_attribute(self, name: str, value: Any) -> None:
        for _, vector in self._groups:
            vector.set_attribute(name, value)

    def close(self) -> None:
        for _, vector in self._groups:
            vector.close()

    def get_state(self) -> dict[str, Any]:
        if self._only:
            return self._only.get_state()
        has_failed = self.is_amid_step
        # If one group failed during a step, the groups before it are already a step ahead. So mark all groups
        # as interrupted.
        for _, vector in self._groups:
            vector.is_amid_step = has_failed
        return {"groups": [vector.get_state() for _, vector in self._groups]}

    def set_state(self, state: dict[str, Any]) -> Restored:
        states = state.get("groups", [state])
        if len(states) != len(self._groups):
            self._open(len(states))
        why, anew = None, []
        for (rows, vector), own in zip(self._groups, states, strict=True):
            restored = vector.set_state(own)
            why = why or restored.why_inexact
            anew += rows[list(restored.begun_anew)].tolist()
        return Restored(why, anew)
