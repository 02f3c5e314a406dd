"""Making the Gymnasium `VectorEnv` for `env.batched`, and checking and encoding its results."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from coachlite.config import imports
from coachlite.config.env import EnvSettings
from coachlite.config.objects import PythonObject, as_arguments
from coachlite.environments.given import given_instance
from coachlite.environments.layers import outermost
from coachlite.environments.levels import find_level, is_vector_class
from coachlite.environments.spaces.checks import require_finite
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.spaces.masks import (
    KEY,
    METHOD,
    MaskFinder,
    given_mask,
    mask_row,
    with_lists_of_rows,
)
from coachlite.environments.spaces.reader import Reader
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, UserCodeError, one_line

_UNKNOWN_FINAL = (
    "A truncated episode's last action mask is unknown, since the vector environment resets in the same "
    "step, and this agent bootstraps from the best action that is allowed there. Give that mask in "
    "info['final_info']['action_mask'], or reset as AutoresetMode.NEXT_STEP says."
)


def implied_by(level: Any) -> dict[str, Any]:
    """Returns the `env` settings that are implied if `level` is a `VectorEnv` class or instance."""
    if isinstance(instance := given_instance(level), VectorEnv):
        return {"batched": True, "num_envs": instance.num_envs}
    if isinstance(level, PythonObject) or (isinstance(level, str) and ":" in level):
        with contextlib.suppress(PresetError):  # a bad level is reported when the environment is made
            if is_vector_class(find_level(level)):
                return {"batched": True}
    return {}


def make_batched(settings: EnvSettings, num_envs: int) -> VectorEnv[Any, Any, Any]:
    """Makes and checks the vector environment. `num_envs` is ignored if `level` is an existing instance."""
    assert settings.level is not None
    source, kwargs = find_level(settings.level), dict(settings.kwargs)
    if isinstance(source, EnvSpec):
        if source.vector_entry_point is None:
            raise PresetError(f"{source.id} has no vector entry point. Without env.batched, it is copied.")
        if settings.max_episode_steps:
            kwargs["max_episode_steps"] = settings.max_episode_steps
        env = gymnasium.make_vec(source, num_envs, "vector_entry_point", **kwargs)
    else:
        _require_num_envs(source, settings.level)
        env = source(num_envs=num_envs, **kwargs)
    with contextlib.ExitStack() as on_failure:
        if not isinstance(env, VectorEnv):
            raise PresetError(
                f"env.batched needs a gymnasium.vector.VectorEnv, but {settings.level} gives {env!r:.60}"
            )
        on_failure.callback(close_batched, env, settings)
        for wrapper in settings.wrappers:
            env = _wrapped(env, wrapper)
        _check(env, settings, num_envs, limits_time=isinstance(source, EnvSpec))
        on_failure.pop_all()
    return env


def close_batched(env: VectorEnv[Any, Any, Any], settings: EnvSettings) -> None:
    if given_instance(settings.level) is None:
        env.close()


def _require_num_envs(source: Any, level: str) -> None:
    if isinstance(source, type) and issubclass(source, gymnasium.Env):
        raise PresetError(f"{level} is a single environment. Without env.batched, it is copied.")
    try:
        inspect.signature(source).bind_partial(num_envs=1)
    except TypeError:
        raise PresetError(f"with env.batched, {level} must take the argument num_envs") from None
    except ValueError:  # compiled code may have no signature
        pass


def _wrapped(env: VectorEnv[Any, Any, Any], wrapper: Any) -> VectorEnv[Any, Any, Any]:
    try:
        wrapped = imports.resolve(wrapper.type)(env, **as_arguments(wrapper.kwargs))
        if not isinstance(wrapped, VectorEnv):
            raise TypeError(f"it gave {wrapped!r:.60}")
    except Exception as error:
        raise PresetError(
            f"the wrapper {wrapper} failed with {one_line(error)}. A batched environment takes vector "
            "wrappers, such as those of gymnasium.wrappers.vector."
        ) from error
    return wrapped


def _check(env: VectorEnv[Any, Any, Any], settings: EnvSettings, num_envs: int, *, limits_time: bool) -> None:
    for name in ("num_envs", "single_observation_space", "single_action_space"):
        if not hasattr(env, name):
            raise PresetError(f"the vector environment {settings.level} must set {name}")
    if env.num_envs != num_envs and given_instance(settings.level) is None:
        raise PresetError(
            f"{settings.level} was given num_envs={num_envs}, but has {env.num_envs} copies. "
            "Checking and evaluating need other numbers of copies than training does."
        )
    if settings.max_episode_steps and not limits_time and autoreset_mode(env) is not AutoresetMode.DISABLED:
        raise PresetError(
            "env.max_episode_steps cannot end the episodes of a vector environment that resets its own "
            "copies. Have its step return truncated."
        )


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Returns the declared autoreset mode. The default is NEXT_STEP, as in Gymnasium's wrappers."""
    mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise PresetError(
            f"metadata['autoreset_mode'] is {mode!r}; use a member of gymnasium.vector.AutoresetMode"
        ) from None


def checked_reset(result: Any, env: VectorEnv[Any, Any, Any]) -> tuple[Any, dict[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise PresetError("A vector environment's reset must return (observations, info), with info a dict.")
    return result[0], _with_mask_rows(result[1], env)


def checked_step(result: Any, env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> tuple[Any, ...]:
    """Checks and returns a step's five results, with the rewards and both flags copied into flat arrays."""
    if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
        raise PresetError(
            "A vector environment's step must return (observations, rewards, terminated, truncated, info), "
            f"with one dict of arrays as info, not {result!r:.80}."
        )
    observation, *columns, info = result
    if "final_obs" in info and mode is not AutoresetMode.SAME_STEP:
        raise PresetError(
            f"The vector environment gives info['final_obs'], but its autoreset mode is {mode.name}. "
            "Declare `metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}`."
        )
    arrays = [np.array(column, dtype) for column, dtype in zip(columns, (float, bool, bool), strict=True)]
    for name, array in zip(("rewards", "terminated", "truncated"), arrays, strict=True):
        if array.shape not in ((env.num_envs,), (env.num_envs, 1)):
            raise UserCodeError(f"{name} has shape {array.shape}, but there are {env.num_envs} copies")
    return observation, *(array.ravel() for array in arrays), _with_mask_rows(info, env)


def _with_mask_rows(info: dict[str, Any], env: VectorEnv[Any, Any, Any]) -> dict[str, Any]:
    if isinstance(final := info.get("final_info"), dict):
        info = info | {"final_info": _with_mask_rows(final, env)}
    return info | {KEY: with_lists_of_rows(info[KEY], env.single_action_space)} if KEY in info else info


def final_info(info: dict[str, Any]) -> Any:
    """Returns the last `info` of the episodes that ended, given the `info` of a step in SAME_STEP mode."""
    return info.get("final_info", info)


def row_of(info: Any, row: int) -> dict[str, Any]:
    """Extracts the `info` of the environment copy at index `row` from a vector environment's `info`.

    By Gymnasium's convention, `info["_key"]` marks the copies that have a value in `info["key"]`.
    """
    if not isinstance(info, Mapping):  # a list with a dict for each copy
        return info[row] or {}
    return {
        key: mask_row(column, row) if key == KEY and _has_rows(column) else _entry(column, row)
        for key, column in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row])
    }


def _entry(column: Any, row: int) -> Any:
    if isinstance(column, Mapping):
        return row_of(column, row)
    return column[row] if _has_rows(column) else column


def _has_rows(column: Any) -> bool:
    return isinstance(column, list | tuple | Mapping) or getattr(column, "ndim", 0) > 0


def mask_method(env: VectorEnv[Any, Any, Any]) -> Any:
    """Returns a function that gets the action masks of all copies in `env` by calling `action_masks()`.

    That method may belong to `env` itself or, in a `SyncVectorEnv` or `AsyncVectorEnv`, to each copy. Returns
    None if there is no such method.
    """
    if method := outermost(env, METHOD):
        return lambda: with_lists_of_rows(method(), env.single_action_space)
    vector: Any = env.unwrapped
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and all(vector.call("has_wrapper_attr", METHOD)):
        return lambda: list(vector.call(METHOD))
    return None


class FirstCopy(gymnasium.Env[Any, Any]):
    """Presents a vector environment's first copy as a single environment, to play one episode at a time."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings
        self.vector = vector = make_batched(settings, 1)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata, self.render_mode = vector.metadata, vector.render_mode
        self._batch_space = batch_space(self.observation_space, vector.num_envs)
        self._mode = autoreset_mode(vector)
        if method := mask_method(vector):
            self.action_masks = lambda: mask_row(method(), 0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, info = checked_reset(self.vector.reset(seed=seed, options=options), self.vector)
        return self._first(observations), row_of(info, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = _batch_of(self.action_space, [action] * self.vector.num_envs)
        result = checked_step(self.vector.step(actions), self.vector, self._mode)
        observations, rewards, terminated, truncated, info = result
        if self._mode is AutoresetMode.SAME_STEP and (terminated[0] or truncated[0]):
            observations, info = final_observations(info, truncated & ~terminated), final_info(info)
        return self._first(observations), float(rewards[0]), terminated[0], truncated[0], row_of(info, 0)

    def _first(self, observations: Any) -> Any:
        if observations is None or is_list_of_rows(observations):
            return observations if observations is None else observations[0]
        return next(iterate(self._batch_space, observations))

    def render(self) -> Any:
        frames = self.vector.render()
        return frames if frames is None else frames[0]

    def close(self) -> None:
        close_batched(self.vector, self.settings)


def _batch_of(space: Any, actions: list[Any]) -> Any:
    if not isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return np.array(actions, space.dtype)
    empty: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, empty)


def final_observations(info: dict[str, Any], is_needed: np.ndarray) -> Any:
    """Returns the ended episodes' last observations, for a vector environment in SAME_STEP mode."""
    if "final_obs" not in info and is_needed.any():
        raise PresetError(
            "The vector environment resets a truncated copy in the same step, but gives no "
            "info['final_obs']. The agent needs that last observation to bootstrap its value."
        )
    return info.get("final_obs")


def is_list_of_rows(values: Any) -> bool:
    """Returns whether `values` is a sequence with one object per environment copy, not stacked arrays."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)


class BatchReader:
    """Encodes and checks a vector environment's observations, action masks and measurements."""

    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings, *, needs_final_masks: bool) -> None:
        self.env, self.spaces, self._settings = env, spaces, settings
        self._needs_final_masks = needs_final_masks
        self._reader = (
            Reader(spaces, declared=spaces.observations, action_space=lambda: env.single_action_space)
            if settings.check_spaces
            else Reader(spaces)
        )
        self._method: Any = mask_method(env) if settings.action_mask == "auto" else None
        self._source: str | None = None  # where the masks come from: "info", "method" or "observation"
        self._has_searched = not spaces.actions.discrete

    def __call__(
        self, observation: Any, info: dict[str, Any], *, starts: np.ndarray, over: np.ndarray
    ) -> PolicyInput:
        """Returns the policy's input for all copies. `over` marks the copies whose episode has ended."""
        if not self._has_searched:
            self._find_masks(observation, info)
        if self._source == "method":
            info = info | {KEY: self._method()}
        elif self._source == "observation":
            info = info | {KEY: self._observed_masks(observation)}
        encoded, masks = self._reader.read_batch(observation, info, over)
        measurements = None
        if self.spaces.measurements_size:
            measurements = np.array(info["measurements"], np.float32).reshape(len(over), -1)
            require_finite("measurements", measurements)
        return PolicyInput(encoded, masks, measurements, starts)

    def _find_masks(self, observations: Any, info: dict[str, Any]) -> None:
        """Finds where the action masks come from, by looking at the first environment copy in the batch."""
        method, searches = self._method, self._settings.action_mask == "auto"
        finder = MaskFinder(
            self._settings,
            self.env.single_action_space,
            method and (lambda: mask_row(method(), 0)),
            {KEY: mask_row(self._observed_masks(observations), 0)} if searches else None,
            info,
        )
        # A mask was found when a single copy of the environment was tried before training. So it is an error
        # if the masks of the whole batch cannot be read.
        if self.spaces.masked:
            finder.refuse_unread(strict=True)
        if finder.source:
            self._reader.expect_masks()
        self._source, self._has_searched = finder.source, True

    def _observed_masks(self, observations: Any) -> Any:
        return with_lists_of_rows(given_mask(observations), self.env.single_action_space)

    def finals(
        self, info: dict[str, Any], before: PolicyInput, ended: np.ndarray, *, is_needed: np.ndarray
    ) -> PolicyInput:
        """Returns the last observation, mask and measurements of the `ended` episodes, in SAME_STEP mode.

        An environment may omit the last observation of a terminated episode, since the learner never reads
        it. The previous observation, from `before`, then takes its place.
        """
        layout, last = self.spaces.observations, before.rows(ended)
        observations, infos = final_observations(info, is_needed), info.get("final_info")
        encoded = last.observation
        if is_list_of_rows(observations):
            rows = [
                earlier
                if observations[row] is None and not is_needed[row]
                else layout.encode(observations[row])
                for earlier, row in zip(encoded, ended.tolist(), strict=True)
            ]
            encoded = stack(rows)
        elif observations is not None:
            encoded = layout.encode_batch(observations, self.env.num_envs, ended)
        masks = []
        if last.action_mask is not None or last.measurements is not None:
            for position, row in enumerate(ended.tolist()):
                own = {} if infos is None else row_of(infos, row)
                if last.action_mask is not None:
                    given = self._final_mask(observations, row, own, is_needed=is_needed[row])
                    masks.append(self._reader.mask(given, encoded[position], episode_over=True))
                if last.measurements is not None and "measurements" in own:
                    last.measurements[position] = np.ravel(own["measurements"])
                    require_finite("final measurements", last.measurements[position])
        require_finite("final observation", encoded, layout, copies=ended)
        return last._replace(observation=encoded, action_mask=np.array(masks) if masks else None)

    def _final_mask(self, observations: Any, row: int, info: dict[str, Any], *, is_needed: bool) -> Any:
        """Returns an ended episode's last action mask, from its final `info` or observation, or None."""
        mask = info.get(KEY)
        is_observed = self._source == "observation" or self.spaces.mask_in_observation
        if mask is None and observations is not None and is_observed:
            if is_list_of_rows(observations):
                mask = given_mask(observations[row])
            else:
                mask = mask_row(self._observed_masks(observations), row)
        # `SyncVectorEnv` and `AsyncVectorEnv` pass on an episode's last `info` in full. If it has no mask,
        # the environment gave none, which means that every action is allowed.
        is_passed_on = self._source == "info" and isinstance(
            self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv
        )
        if mask is None and is_needed and self._needs_final_masks and self.spaces.masked and not is_passed_on:
            refuse_if_strict(_UNKNOWN_FINAL, strict=self._settings.strict)
        return mask
