"""The sections that are the same for every agent, and the classes that hold a whole validated preset."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, TypeAdapter, ValidationError, field_validator, model_validator

from coachlite.config.dataset import DatasetSettings
from coachlite.config.search import Dimension
from coachlite.config.settings import (
    AnyCase,
    Count,
    Fraction,
    Keywords,
    Number,
    ObjectSettings,
    OneOrMany,
    Positive,
    PositiveCount,
    ReferenceOrObject,
    Settings,
    keys_of,
)
from coachlite.config.teams import SelfPlay, TeamName, TeamSettings

EVALUATION_SHARE = 0.2
# By default, evaluation cuts off an episode at LONGEST_EPISODE steps. Once that has happened, later episodes
# are cut off at SHORT_CAP steps.
LONGEST_EPISODE, SHORT_CAP = 1_000_000, 10_000


class MLflowSettings(Settings):
    """Where MLflow keeps the run."""

    tracking_uri: str | None = None
    """The address of an MLflow server or database. Defaults to `MLFLOW_TRACKING_URI`, or else to `mlflow.db`
    in the directory from which the run was started."""
    experiment: str | None = None
    """The experiment's name. By default `MLFLOW_EXPERIMENT_NAME`, or `coachlite`."""

    @field_validator("tracking_uri")
    @classmethod
    def _holds_no_secret(cls, uri: str | None) -> str | None:
        if uri and (urlsplit(uri).query or (urlsplit(uri).netloc and "@" in uri)):
            raise ValueError(
                "a login or a query may be secret, and the run would store it in preset.yaml. "
                "Give this address in the environment variable MLFLOW_TRACKING_URI instead"
            )
        return uri


class WandbSettings(Settings):
    """Where Weights & Biases keeps the run."""

    project: str | None = None
    """The project's name. By default `WANDB_PROJECT`, or `coachlite`."""
    entity: str | None = None
    """The W&B team that owns the run. By default `WANDB_ENTITY`, or your own account."""
    mode: Annotated[Literal["online", "offline"], AnyCase] | None = None
    """`online` uploads during the run. `offline` writes to `./wandb` instead, so that you can upload later
    with `wandb sync`. By default `WANDB_MODE`, or `online`."""


def _on_or_off(value: Any) -> Any:
    if value is None or isinstance(value, dict | Settings):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        raise ValueError("expected true, false, or keys and values") from None


def _switched(model: Any) -> BeforeValidator:
    return BeforeValidator(_on_or_off, json_schema_input_type=model | bool | None)


class VisualizationSettings(Settings):
    """Rendering, videos and trackers. None of these keys changes what the run learns."""

    render: bool = False
    """Show the environment in a window, at its own frame rate. Closing the window lets training go on at full
    speed."""
    record_video_every: Count = 0
    """Record a video of every nth training episode, in the first copy of the environment; 0 for no videos."""
    video_path: str = "videos"
    """The folder for recorded videos, relative to the run folder."""
    tensorboard: bool = False
    """Also log the returns and training metrics for TensorBoard, to `tensorboard/` in the run folder."""
    mlflow: Annotated[MLflowSettings | None, _switched(MLflowSettings)] = None
    """[Track the run](results.md#other-trackers) in MLflow. Give `true`, or any of the keys below."""
    wandb: Annotated[WandbSettings | None, _switched(WandbSettings)] = None
    """Track the run in Weights & Biases, with the API key from `wandb login` or `WANDB_API_KEY`. Give `true`,
    or any of the keys below."""
    disclose: Annotated[tuple[str, ...], OneOrMany] = ()
    """Dotted keys, such as `env.kwargs.city`, whose values may appear in trackers, exports and saved
    dashboards. Under all other keys, coachlite [withholds](results.md#what-is-shared) addresses, absolute
    paths and any text in `kwargs`."""

    @field_validator("disclose")
    @classmethod
    def _are_dotted_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        for key in keys:
            if not re.fullmatch(r"[^.*]+(\.[^.*]+)*", key):
                raise ValueError(f"expected dotted keys, such as env.kwargs.city or env.kwargs, not {key!r}")
        return keys


class ScheduleSettings(Settings):
    """How long the run is, and when it evaluates and saves."""

    total_steps: PositiveCount = 100_000
    """The length of the run in environment steps, summed over all copies of the environment and including
    `heatup_steps`. The agent alternates between collecting a fixed number of steps and learning, and the
    length is rounded up to a multiple of that number. For an agent that learns from a dataset alone, a step
    means one update throughout this section."""
    heatup_steps: Count = 0
    """Steps of random actions before learning begins."""
    critic_warmup_steps: Count = 0
    """The number of initial steps in which only the critic learns. After that, the policy's updates are
    scaled up gradually from zero to full size, which takes the same number of steps again. If the run starts
    from an offline agent's policy, the default is a tenth of the run."""
    evaluate_every: Count | None = None
    """Steps between evaluations; 0 for only at the end. By default, a tenth of the run and at least 1,000."""
    evaluation_episodes: Count = 10
    """Episodes in an evaluation; 0 for no evaluations."""
    evaluation_seeds: Annotated[Literal["fixed", "fresh"], AnyCase] = "fixed"
    """With `fixed`, all of a run's evaluations play the same episodes, so that the `best` checkpoint is not
    just the one with the easiest episodes. With `fresh`, each evaluation plays new episodes. In either case,
    the command `coachlite evaluate` does not reuse those episodes."""
    evaluation_epsilon: Fraction = 0.0
    """The chance of a random action in evaluations, which frees a policy that is stuck in a loop. The DQN
    paper uses 0.05. A loaded or exported policy ignores this."""
    evaluation_envs: PositiveCount | None = None
    """The most copies of the environment that an evaluation uses at once. The default is 10 for a directly
    supported simulator, if the policy acts deterministically. For a batched environment, it is 100 or
    `num_envs`, whichever is larger. Otherwise it is 1, since two copies of your own environment might compete
    for one network port. It is also 1 for an environment instance that you pass to `create_agent`."""
    evaluation_share: Positive | None = None
    """Limits the steps spent on evaluation during training to this share of the training steps. An evaluation
    is skipped if the earlier ones have already taken that share of the steps so far. The default is 0.2, or
    no limit if `evaluate_every` or `stop_at_return` is set."""
    evaluation_step_limit: PositiveCount | None = None
    """The step at which an evaluation episode is cut off, if the environment declares no time limit. The
    default is 1,000,000, and drops to 10,000 once an episode has been cut off. A directly supported simulator
    with no `kwargs` uses 10,000 from the start. A score that includes a cut-off episode is marked as such,
    and is not used to choose the best checkpoint or tuning trial."""
    verdict: bool = True
    """At the end, compare the policy with random and constant play, and say which is better."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints; 0 for only at the end. By default a tenth of the run, but at least 1,000 and
    at most 100,000. If `env.num_envs` is above 100, that maximum is 1,000 times `env.num_envs`."""
    keep_checkpoints: PositiveCount = 3
    """How many of the newest checkpoints are kept, in addition to the best."""
    log_every: PositiveCount = 1000
    """Steps over which losses are averaged for `signals.csv`."""
    stop_at_return: Number | None = None
    """Finish once an evaluation's mean return reaches this."""
    max_seconds: Positive | None = None
    """Evaluate, save and stop after this many seconds. Each `--resume` starts the clock again."""
    budget_seconds: Positive | None = None
    """A time budget in seconds for the whole command, from start-up to the final evaluation. `Auto` chooses
    settings to fit the budget, and a resumed run gets the time that is left. A checkpoint is saved after
    every fifth of the budget, if not more often. `train --seconds` sets this key."""
    stop_at_step: PositiveCount | None = None
    """Finish at this step. Unlike lowering `total_steps`, this does not make the learning rate or other
    schedules change faster. When `budget_seconds` ends a run, the last step is stored here, so that the run
    can be reproduced from its `preset.yaml`."""

    @property
    def last_step(self) -> int:
        return min(self.stop_at_step or self.total_steps, self.total_steps)

    @model_validator(mode="after")
    def _stopping_needs_evaluations(self) -> Self:
        if self.stop_at_return is not None and 0 in (self.evaluate_every, self.evaluation_episodes):
            raise ValueError(
                "stop_at_return is judged by evaluations, so evaluate_every and "
                "evaluation_episodes must be above 0"
            )
        return self

    def completed(self, num_envs: int = 1) -> Self:
        """Returns a copy in which the defaults that depend on the run's length are filled in."""
        tenth = max(self.total_steps // 10, 1000)
        defaults: dict[str, Any] = {
            "evaluate_every": tenth,
            "checkpoint_every": min(tenth, max(100_000, 1000 * num_envs)),
        }
        is_unasked = self.evaluate_every is None and self.stop_at_return is None
        if is_unasked and "evaluation_share" not in self.model_fields_set:
            defaults["evaluation_share"] = EVALUATION_SHARE
        return self.model_copy(
            update={key: value for key, value in defaults.items() if getattr(self, key) is None}
        )


class ComputeSettings(Settings):
    """How updates are run."""

    compile: Annotated[Literal["xla", "graph", "eager"], AnyCase] = "xla"
    """How TensorFlow runs an update. `xla` is fastest for dense layers. `graph` is faster for convolutions,
    so it is the default for a CNN. `graph` also supports operations that XLA lacks. `eager` compiles nothing,
    so you can use a debugger."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """The device that runs updates: `cpu`, `gpu` or `auto`. `auto` uses a GPU if the networks are large and
    TensorFlow finds one."""
    precision: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    """The precision of the large matrix products in an update. `bfloat16` is faster only if the processor
    supports it."""
    threads: PositiveCount | None = None
    """The number of threads that TensorFlow uses. By default one, or up to four for large updates."""


class CallbackSettings(ObjectSettings):
    """An object that is notified of the run's events. `module:Class` is short for `{type: module:Class}`."""

    type: ReferenceOrObject
    """The class, as `module:Class`."""
    kwargs: Keywords = {}
    """The arguments for the class."""


class ExpectSettings(Settings):
    """The score that the preset is known to reach, and the opponent against which it is measured."""

    min_return: Number | None = None
    """`coachlite benchmark` passes if the median of the seeds' final evaluations reaches this."""
    opponent: str | None = None
    """The opponent in evaluations of a multi-agent environment: `random`, a rule as `module:Name`, or the
    path of a run. With `self_play`, the default is `random`."""


class GeneralSettings(Settings):
    """The top-level keys that are not sections."""

    seed: Count | None = None
    """The seed for all of the run's randomness. By default, a seed is drawn at random and stored with the
    run."""
    imports: tuple[str, ...] = ()
    """Code to import, so that it can register your own environments and agents. Each entry is a module's
    name, or the path of a `.py` file or package, relative to the preset."""
    callbacks: tuple[CallbackSettings, ...] = ()
    """Objects that are notified of the run's events. Each may define any of the methods `on_start`,
    `on_episode_end`, `on_signals`, `on_evaluation` and `on_end`."""
    normalization: Annotated[Literal["relative", "absolute"], AnyCase] = "relative"
    """How observations and rewards are normalised. `relative` gives the same result whatever their units.
    `absolute` adds a fixed 1e-8 to each variance, so its result depends on the units. It also standardises
    binary entries, and clips scaled rewards to plus or minus 10. Runs stored before this key existed use
    `absolute`."""
    search: dict[str, Dimension] = {}
    """The search space of `coachlite tune`. Each key is a setting, such as `agent.discount`, and its value
    gives the values to try."""
    teams: dict[TeamName, TeamSettings] = {}
    """In a multi-agent environment, the teams by name. The agents of a team share one policy. By default,
    agents with equal spaces form a team."""
    self_play: SelfPlay = None
    """In a multi-agent environment, also train against a pool of earlier policies. Give `{}` to turn this on
    with the default settings."""


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The settings with which one team learns. A single-agent run has one such object, with `team` None."""

    agent: Any
    network: Any
    exploration: Any
    memory: Any
    # With several agents, `env.num_envs` is the number of agents in the team times the number of copies of
    # the environment.
    env: Any
    spaces: Any
    seed: int
    normalization: str
    team: str | None


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A validated preset, with its defaults filled in."""

    seed: int
    imports: tuple[str, ...] = ()
    normalization: str = "relative"
    env: Any = None  # an `EnvSettings` subclass chosen by `env.type`, or None with only a dataset
    dataset: DatasetSettings | None = None
    # The classes of the next four sections depend on the `type` keys in the preset. The sections are None if
    # the command needs no agent.
    agent: Any = None
    network: Any = None
    exploration: Any = None
    memory: Any = None
    schedule: ScheduleSettings = field(default_factory=lambda: ScheduleSettings().completed())
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    callbacks: tuple[CallbackSettings, ...] = ()
    expect: ExpectSettings = field(default_factory=ExpectSettings)
    visualization: VisualizationSettings = field(default_factory=VisualizationSettings)
    search: dict[str, Dimension] = field(default_factory=dict)
    teams: dict[str, TeamSettings] = field(default_factory=dict)
    self_play: Any = None

    def to_data(self) -> dict[str, Any]:
        """Returns the plain data that a run's `preset.yaml` holds, without absent or empty sections."""
        data = {
            "seed": self.seed,
            "imports": list(self.imports),
            "normalization": self.normalization,
            **{name: keys_of(getattr(self, name)) for name in SECTIONS},
            "callbacks": [callback.model_dump() for callback in self.callbacks],
            "search": {key: values.model_dump(exclude_defaults=True) for key, values in self.search.items()},
            "teams": {name: team.model_dump(exclude_defaults=True) for name, team in self.teams.items()},
            "self_play": keys_of(self.self_play),
        }
        return {key: value for key, value in data.items() if value != {}}


@dataclass(frozen=True, kw_only=True)
class Command:
    """Options that come from the command line or from a Python call, and not from the preset."""

    name: str = "preset"  # names a new run's folder
    # When the command started, as a `time.monotonic()` value. If this is None, as in a call from Python, time
    # is counted from the call to `improve()`.
    started_at: float | None = field(default=None, repr=False, compare=False)
    run_dir: Path | None = None
    resume: bool = False
    evaluate: bool = False
    checkpoint: str = "last"
    video: Path | None = None  # the file in which an evaluation is recorded
    init_from: Path | None = None
    cluster: str | None = None  # the Ray address at which environment workers run
    # This job's index among the jobs that run in parallel. It selects the job's GPU.
    slot: int = 0
    configures_tensorflow: bool = True  # False in `load_policy`, whose caller controls threads and devices
    stopwatch: Any = None  # times the phases of training, for `train --profile`
    # The function `loading.policies.open_run`. It is passed here because evaluation may not import it.
    open_run: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Found:
    """Information that is found while a preset loads, by making the environment and reading the dataset."""

    spaces: Any = None  # `Spaces` or, with several agents, a `Game`
    data: Any = field(default=None, repr=False, compare=False)  # the `Dataset`, if training needs it
    # With several agents, the settings of each team that learns, by team name.
    learners: dict[str, LearnerSettings] = field(default_factory=dict, repr=False)
    team: str | None = None  # the team's name, in the result of `TuningParameters.of_team`


_PART_WITH = {
    each.name: part
    for part, cls in (("preset", Preset), ("command", Command), ("found", Found))
    for each in dataclasses.fields(cls)
}


if TYPE_CHECKING:  # mypy takes the types of the forwarded attributes from these base classes

    class _Forwarding(Preset, Command, Found): ...

else:

    class _Forwarding:
        def __getattr__(self, name: str) -> Any:
            if name not in _PART_WITH:
                raise AttributeError(f"tuning parameters have no attribute {name!r}")
            return getattr(getattr(self, _PART_WITH[name]), name)


@dataclass(frozen=True)
class TuningParameters(_Forwarding):
    """The result of `load_preset`.

    It forwards attribute lookups to `preset`, `command` and `found`, so `.seed` is short for `.preset.seed`.
    """

    preset: Preset
    command: Command = Command()
    found: Found = Found()

    # Declared for mypy, which would otherwise treat the base classes' fields as constructor arguments.
    if TYPE_CHECKING:

        def __init__(self, preset: Preset, command: Command = ..., found: Found = ...) -> None: ...

    def replace(self, **changes: Any) -> "TuningParameters":
        """Returns a copy with the given attributes replaced inside `preset`, `command` or `found`."""
        parts = dict(vars(self))
        for name, value in changes.items():
            parts[_PART_WITH[name]] = dataclasses.replace(parts[_PART_WITH[name]], **{name: value})
        return TuningParameters(**parts)

    @property
    def learner(self) -> LearnerSettings:
        """The `LearnerSettings` of the single agent. If this object came from `of_team`, those of that
        team."""
        return LearnerSettings(**{key: getattr(self, key) for key in LearnerSettings.__annotations__})

    def updated(self, sections: dict[str, dict[str, Any]]) -> "TuningParameters":
        """Returns a copy with the given keys of each section changed, in the preset and in every team."""

        def update(holder: Any) -> Any:
            own = {name: getattr(holder, name) for name in sections if hasattr(holder, name)}
            return dataclasses.replace(
                holder, **{name: own[name].model_copy(update=sections[name]) for name in own}
            )

        learners = {team: update(learner) for team, learner in self.found.learners.items()}
        return TuningParameters(update(self.preset), self.command, self.found).replace(learners=learners)

    def of_team(self, name: str) -> "TuningParameters":
        """Returns the parameters of one team. In them, `env.num_envs` counts each of the team's agents."""
        return self.replace(**vars(self.found.learners[name]))

    def to_preset(self) -> dict[str, Any]:
        return self.preset.to_data()


# The sections that have no `type` key, and so always use the same settings class.
PLAIN_SECTIONS: dict[str, type[Settings]] = {
    "schedule": ScheduleSettings,
    "compute": ComputeSettings,
    "visualization": VisualizationSettings,
    "expect": ExpectSettings,
}
SECTIONS = ("env", "dataset", "agent", "network", "exploration", "memory", *PLAIN_SECTIONS)
