"""The `env` section, with its `filters` and `wrappers`."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, model_validator

from coachlite.config.settings import (
    AnyCase,
    Count,
    Keywords,
    NonNegative,
    Number,
    ObjectSettings,
    PositiveCount,
    ReferenceOrObject,
    Settings,
    TypedSettings,
)

Side = Annotated[PositiveCount, Field(le=4096)]


class CropSettings(Settings):
    """Pixels to cut from each edge."""

    top: Count = 0
    """Rows cut from the top."""
    bottom: Count = 0
    """Rows cut from the bottom."""
    left: Count = 0
    """Columns cut from the left."""
    right: Count = 0
    """Columns cut from the right."""


class FilterSettings(Settings):
    """The filters apply in the order in which they are listed here. `crop`, `grey` and `resize` change every
    image in the observation."""

    crop: CropSettings | None = None
    """Pixels to cut from the edges: `{top, bottom, left, right}`."""
    grey: bool = False
    """Turn colour images grey."""
    resize: Annotated[tuple[Side, ...], Field(min_length=2, max_length=2)] | None = None
    """`[height, width]` to which images are resized."""
    frame_stack: Annotated[PositiveCount, Field(le=1024)] = 1
    """How many of the latest observations the agent sees, along a new first axis."""
    reward_scale: Number = 1
    """Multiply rewards by this before the agent learns from them."""
    reward_clip: NonNegative | None = None
    """After `reward_scale`, clip the rewards that the agent learns from to plus or minus this."""
    terminal_on_life_loss: bool = False
    """When `info["lives"]` decreases, the agent learns as if the episode had ended. The environment is not
    reset."""

    @property
    def changes_images(self) -> bool:
        return bool(self.crop or self.grey or self.resize)

    @property
    def changes_observations(self) -> bool:
        return self.changes_images or self.frame_stack > 1

    def learned_rewards(self, rewards: np.ndarray) -> np.ndarray:
        scaled, bound = rewards * self.reward_scale, self.reward_clip
        return scaled if bound is None else np.clip(scaled, -bound, bound)


def with_defaults(**defaults: Any) -> BeforeValidator:
    """Gives an environment type its own default filters. A preset may override them key by key."""
    return BeforeValidator(lambda given: defaults | given if isinstance(given, dict) else given)


class WrapperSettings(ObjectSettings):
    """A Gymnasium wrapper. `module:Class` alone stands for `{type: module:Class}`."""

    type: ReferenceOrObject
    """The wrapper's class, as `module:Class`. It is called with the environment as its first argument."""
    kwargs: Keywords = {}
    """The wrapper's other arguments."""

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.kwargs.items())
        return f"{self.type}({arguments})" if arguments else self.type


def _name_of_set(value: object) -> object:
    if not isinstance(value, int | str | None):
        raise ValueError(f"expected the name of one set, or true, not {value!r:.60}")
    return None if value is False else value


class EnvSettings(TypedSettings):
    """Which environment to use, how many copies of it to run, and in which processes."""

    type: str = "Gym"
    """A name from `coachlite list envs`, in any letter case."""
    level: str | None = None
    """A Gymnasium id, or `module:Name` for a class or function that makes the environment."""
    kwargs: Keywords = {}
    """Arguments for the environment."""
    evaluation_kwargs: Keywords = {}
    """Arguments that override `kwargs` when the environment is made for evaluation."""
    index_kwarg: str | None = None
    """The name of a keyword argument in which each copy of the environment receives its own index, for
    example to choose a port."""
    resume: Annotated[Literal["auto", "restart"], AnyCase] = "auto"
    """What a resumed run does with an unfinished episode. `auto` continues the episode where possible.
    `restart` begins a new episode and never replays actions: use it for real hardware."""
    action_mask: Annotated[Literal["auto", "info"], AnyCase] = "auto"
    """Where to read the mask of allowed actions. `auto` uses the first of these that exists:
    `info["action_mask"]`, a method `action_masks()`, or the key `action_mask` of a Dict observation. `info`
    uses only `info["action_mask"]`."""
    indirect_masks: bool = True
    """If false, `action_mask: auto` ignores three kinds of mask. The first is a mask that a wrapper removes
    from the observation. The other two occur in multi-agent environments: a mask from the method
    `action_masks()`, and a mask in the observation for an action with several parts. Off in runs stored
    before this key existed."""
    action_selects: Annotated[StrictBool | Count | str | None, BeforeValidator(_name_of_set)] = None
    """Makes the Discrete action an index into a set (a `Sequence` in the observation). Give the set's key, a
    path such as `plant/jobs`, or `true` if there is only one set. When the set is empty, the action is the
    first index."""
    max_items: PositiveCount = 64
    """The most items that a set (a `Sequence` in the observation) may hold during training."""
    check_spaces: bool = True
    """Stop with an error if the action space changes, or if an image or a binary entry of the observation has
    values on a different scale from the one that its space declares."""
    strict: bool = True
    """Refuse an environment with a fault that is known to give wrong results, such as a normalising wrapper.
    Off in runs stored before this key existed, so that those runs can still be evaluated and resumed."""
    shared_state: Annotated[Literal["none", "process", "machine"], AnyCase] | None = None
    """Whether copies of the environment interfere with each other: never (`none`), only within one process
    (`process`), or even across processes (`machine`). By default, the run finds out with a short test before
    it uses a second copy, and stores the result here."""
    num_envs: PositiveCount = 1
    """The number of copies of the environment to train on. By default 1, or 4 if the agent has no replay
    buffer and episodes are longer than 5,000 steps."""
    batched: bool = False
    """Whether `level` takes the argument `num_envs` and returns a Gymnasium `VectorEnv`, which steps all
    copies of the environment at once. If `level` is a Gymnasium id, its vector entry point is used. If
    `level` is a `VectorEnv` class, this is on automatically."""
    num_workers: Count = 0
    """The number of worker processes that run the copies of the environment. With 0, the copies run in the
    trainer's process. The default is 0, except for Atari with four or more copies and no `wrappers`, which
    gets up to `compute.threads` workers."""
    max_restarts: Count = 0
    """A copy of the environment that raises an error, dies or times out is restarted. This key limits the
    total number of restarts, and the run fails if it needs more. The count starts from 0 again when you
    resume."""
    step_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Seconds after which a step or a reset counts as hung. This needs `num_workers` of 1 or more."""
    frame_skip: PositiveCount = 1
    """How many times each action is repeated. The repeats count as one step, and their rewards are summed."""
    max_episode_steps: PositiveCount | None = None
    """A time limit in steps, which replaces the one that a Gymnasium id was registered with."""
    episode_steps: Count | None = None
    """The length of an episode in steps. By default it is measured by random play. If episodes are long, each
    copy of the environment is advanced to a different step of its first episode, so that training sees all
    parts of an episode. Set this to 0 to start every copy at step 0."""
    wrappers: tuple[WrapperSettings, ...] = ()
    """Gymnasium wrappers, the innermost first: `module:Class`, or `{type: module:Class, kwargs: {...}}`."""
    filters: FilterSettings = FilterSettings()
    """Built-in preprocessing of observations and of the rewards that the agent learns from. It is applied
    after `wrappers`."""
    human_control: bool = False
    """Play with the keyboard in place of the agent, as `coachlite play` does."""
    normalize_observation: bool | None = None
    """Standardise observations by their running mean and standard deviation, and clip them to plus or minus
    10. Binary entries stay 0 or 1. On by default, except for uint8 images that go to a CNN, and for presets
    in [raw units](units.md#presets-in-raw-units)."""
    sparse_observation: bool = False
    """Scale each observation entry that is usually 0, such as a contact force, by the size of its non-zero
    values. Otherwise, standardising makes those rare values far larger than the other entries. `Auto` turns
    this on."""
    normalize_reward: bool | None = None
    """Scale the rewards that the agent learns from, so that discounted returns are about 1 in size. On by
    default, except for presets in [raw units](units.md#presets-in-raw-units)."""
    info_keys: tuple[str, ...] = ()
    """Keys of `info` whose numeric values are logged at the end of each episode. `is_success` is always
    logged."""
    kpis: dict[str, Annotated[Literal["sum", "mean", "min", "max", "last"], AnyCase]] = {}
    """Key performance indicators by which to judge a policy. Each key names a number in the environment's
    `info`, and each value says how to combine that number over an episode, as in `{energy: sum, temperature:
    max}`."""

    # True if this type of environment is slow to step and its copies are independent. The copies then run in
    # worker processes by default.
    gains_from_workers: ClassVar[bool] = False
    # Whether episodes are independent, so that resuming need not replay the earlier episodes.
    has_independent_episodes: ClassVar[bool] = False

    def useful_workers(self, num_envs: int, threads: int | None) -> int:
        """Returns the default `num_workers`, which is at most one worker for each TensorFlow thread.

        Those threads are idle while the environment steps, so the workers can use their cores. Returns 0 if
        there are wrappers, since a wrapper may need to run in the trainer's process.
        """
        workers = min(threads or 1, num_envs // 2)
        return workers if self.gains_from_workers and not self.wrappers and workers > 1 else 0

    @property
    def can_skip_frames(self) -> bool:
        """Whether `frame_skip` may be above 1. `batched` and `action_selects` each forbid that."""
        return not self.batched and self.action_selects is None

    @model_validator(mode="after")
    def _batched_steps_as_one(self) -> Self:
        filters = self.filters
        for_single_copies = {
            "type": self.type != "Gym",
            "num_workers": self.num_workers,
            "frame_skip": self.frame_skip > 1,
            "filters": filters.changes_observations or filters.terminal_on_life_loss,
        }
        if self.batched and (keys := [key for key, is_set in for_single_copies.items() if is_set]):
            raise ValueError(
                f"a batched environment steps its own copies, so it cannot have this {' or '.join(keys)}; "
                "do that work inside it, or in a vector wrapper"
            )
        return self

    @model_validator(mode="after")
    def _an_index_lasts_one_frame(self) -> Self:
        if self.action_selects is not None and self.frame_skip > 1:
            raise ValueError(
                "frame_skip would repeat an index into a changed set; with action_selects, it must be 1"
            )
        return self

    @model_validator(mode="after")
    def _timeout_has_workers(self) -> Self:
        if self.step_timeout and not self.num_workers:
            remedy = "a batched environment has none" if self.batched else "set num_workers to 1 or more"
            raise ValueError(f"step_timeout needs workers, since only a process can be ended; {remedy}")
        return self

    @model_validator(mode="after")
    def _every_worker_has_a_copy(self) -> Self:
        if self.num_workers > self.num_envs:
            raise ValueError(
                f"num_workers is {self.num_workers} but num_envs is {self.num_envs}; "
                "each worker needs an environment, so raise num_envs"
            )
        return self
