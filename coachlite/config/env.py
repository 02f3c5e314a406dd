"""The `env` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from coachlite.config.filters import FilterSettings, WrapperSettings
from coachlite.config.settings import (
    AnyCase,
    Count,
    Keywords,
    PositiveCount,
    TypedSettings,
)


def _name_of_set(value: object) -> object:
    if not isinstance(value, int | str | None):
        raise ValueError(f"expected the name of one set, or true, not {value!r:.60}")
    return None if value is False else value


class EnvSettings(TypedSettings):
    """The environment, and how many copies of it run where."""

    type: str = "Gym"
    """A name from `coachlite list envs`, in any letter case."""
    level: str | None = None
    """A Gymnasium id, or `module:Name` for a class or function that makes the environment."""
    kwargs: Keywords = {}
    """Arguments for the environment."""
    evaluation_kwargs: Keywords = {}
    """Overrides of `kwargs` for the copy that evaluates."""
    index_kwarg: str | None = None
    """The argument that gets each copy's index, for ports and licences."""
    resume: Annotated[Literal["auto", "restart"], AnyCase] = "auto"
    """`auto` resumes inside an episode where it can. `restart` never replays actions, for real hardware."""
    action_mask: Annotated[Literal["auto", "info"], AnyCase] = "auto"
    """`auto` takes masks from `info["action_mask"]`, or else a method `action_masks()`, or else the key
    `action_mask` of a Dict observation. `info` takes only the first."""
    indirect_masks: bool = True
    """With `action_mask: auto`, also read a game's `action_masks()`, its observed masks for an action in
    parts, and a mask that a wrapper takes out of the observation. Off in a stored run that began without."""
    action_selects: Annotated[StrictBool | Count | str | None, BeforeValidator(_name_of_set)] = None
    """The Discrete action is an index into this set of the observation: its key, a path such as `plant/jobs`,
    or `true` where there is only one set. If the set is empty, the action is the first index."""
    max_items: PositiveCount = 64
    """The most items that a set, which is a `Sequence` in the observation, may have in training."""
    check_spaces: bool = True
    """Stop if the action space changes, or if an image or a flag is on another scale than its space says."""
    strict: bool = True
    """Refuse an environment whose results are known to come out wrong. A stored run that does not name this
    key has it off, so that it still plays."""
    shared_state: Annotated[Literal["none", "process", "machine"], AnyCase] | None = None
    """Whether copies disturb each other: never, in one `process`, or anywhere on the `machine`. By default a
    short trial finds that out before a second copy is used, and the run records it."""
    num_envs: PositiveCount = 1
    """Copies that step side by side. By default 1, or 4 for an agent without replay whose episodes are longer
    than 5,000 steps."""
    batched: bool = False
    """`level` takes `num_envs` and gives a Gymnasium `VectorEnv`, which steps all the copies at once.
    An id is made through its vector entry point. For a `VectorEnv` class this is implied."""
    num_workers: Count = 0
    """Processes that share the copies. With 0 they run in the trainer's process. By default 0 but for
    four or more Atari games without `wrappers`, which get as many as `compute.threads`."""
    max_restarts: Count = 0
    """How often, in one command, a copy that raises, dies or times out is made anew before the run fails."""
    step_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Seconds after which a step or a reset counts as hung. It needs workers."""
    frame_skip: PositiveCount = 1
    """How many times each action is repeated. The repeats count as one step, and their rewards are summed."""
    max_episode_steps: PositiveCount | None = None
    """A time limit in steps, which replaces the one that a Gymnasium id was registered with."""
    episode_steps: Count | None = None
    """An episode's length. If it is long, the copies' first episodes begin spread over it; 0 for never. By
    default it is measured by random play."""
    wrappers: tuple[WrapperSettings, ...] = ()
    """Gymnasium wrappers, the innermost first: `module:Class`, or `{type: module:Class, kwargs: {...}}`."""
    filters: FilterSettings = FilterSettings()
    """What is done to observations after the wrappers, and to rewards for learning."""
    human_control: bool = False
    """Play with the keyboard in place of the agent, as `coachlite play` does."""
    normalize_observation: bool | None = None
    """Standardise observations by their running mean and deviation, and clip them to 10. Flags stay 0 and 1.
    By default on, but for images of bytes that go to a CNN, and presets that work in raw units."""
    sparse_observation: bool = False
    """Standardise an entry that is often 0, such as a contact force, by its size when it is not. Otherwise
    its rare values come out far larger than the other entries. `Auto` turns this on."""
    normalize_reward: bool | None = None
    """For learning, scale rewards so that returns are near 1. By default on, but for presets in raw units."""
    info_keys: tuple[str, ...] = ()
    """Numbers in `info` to log at the end of each episode. `is_success` is always logged."""
    kpis: dict[str, Annotated[Literal["sum", "mean", "min", "max", "last"], AnyCase]] = {}
    """Numbers in each step's `info` by which to judge a policy, and how an episode's values combine, as in
    `{energy: sum, temperature: max}`."""

    # Whether a step takes so long, and copies are so independent, that workers pay without being asked for.
    gains_from_workers: ClassVar[bool] = False
    # Whether its episodes are known not to depend on those before them, which then need no replay.
    has_independent_episodes: ClassVar[bool] = False

    def useful_workers(self, num_envs: int, threads: int | None) -> int:
        """TensorFlow's cores are idle while the copies step. A user's wrapper may need this process."""
        workers = min(threads or 1, num_envs // 2)
        return workers if self.gains_from_workers and not self.wrappers and workers > 1 else 0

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
