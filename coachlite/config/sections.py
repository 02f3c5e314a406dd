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
    OneOrMany,
    Positive,
    PositiveCount,
    ReferenceOrObject,
    Settings,
    keys_of,
)
from coachlite.config.teams import SelfPlay, TeamName, TeamSettings

EVALUATION_SHARE = 0.2
# Evaluation cuts off an endless episode at LONGEST_EPISODE steps. After that, it cuts episodes at SHORT_CAP.
LONGEST_EPISODE, SHORT_CAP = 1_000_000, 10_000


class MLflowSettings(Settings):
    """Where MLflow keeps the run."""

    tracking_uri: str | None = None
    """A server or a database. By default `MLFLOW_TRACKING_URI`, or `mlflow.db` where the run began."""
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
    """`offline` writes to `./wandb`, for `wandb sync`. By default `WANDB_MODE`, or `online`."""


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
    """Record a video of every nth episode of the first training copy; 0 for none."""
    video_path: str = "videos"
    """The folder for recorded videos, relative to the run folder."""
    tensorboard: bool = False
    """Also write the returns and signals for TensorBoard, in the run folder's `tensorboard/`."""
    mlflow: Annotated[MLflowSettings | None, _switched(MLflowSettings)] = None
    """[Track the run](results.md#other-trackers) in MLflow. Give `true`, or any of the keys below."""
    wandb: Annotated[WandbSettings | None, _switched(WandbSettings)] = None
    """Track the run in Weights & Biases, with the API key from `wandb login` or `WANDB_API_KEY`. Give `true`,
    or any of the keys below."""
    disclose: Annotated[tuple[str, ...], OneOrMany] = ()
    """Dotted keys, such as `env.kwargs.city`, whose text may go to trackers, exports and saved dashboards.
    Otherwise, text in any `kwargs`, addresses and absolute paths are
    [withheld](results.md#what-is-shared)."""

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
    """Environment steps, summed over all copies and including heat-up. Rounded up to a whole collection
    period. For an agent that learns from a dataset alone, a step is one update, here and in the keys
    below."""
    heatup_steps: Count = 0
    """Steps of random actions before learning begins."""
    critic_warmup_steps: Count = 0
    """Steps in which only the critic learns. The policy's updates then grow to full size over the same number
    of steps. By default a tenth of the run, if it starts from an offline agent's policy."""
    evaluate_every: Count | None = None
    """Steps between evaluations; 0 for only at the end. By default, a tenth of the run and at least 1,000."""
    evaluation_episodes: Count = 10
    """Episodes in an evaluation; 0 for no evaluations."""
    evaluation_seeds: Annotated[Literal["fixed", "fresh"], AnyCase] = "fixed"
    """With `fixed`, all of a run's evaluations play the same episodes, so that the `best` checkpoint is not
    just the one with the easiest episodes. With `fresh`, each draws new ones. `coachlite evaluate` plays
    different episodes in either case."""
    evaluation_epsilon: Fraction = 0.0
    """The chance of a random action in evaluations, which frees a policy that is stuck in a loop. DQN's paper
    has 0.05. A loaded or exported policy ignores this."""
    evaluation_envs: PositiveCount | None = None
    """The most copies of the environment that an evaluation uses at once. By default 10 for greedy play in
    the bundled simulators, and 100 or `num_envs` in a batched environment. It is 1 for your own environment,
    which may hold a port, and for an instance given to `create_agent`."""
    evaluation_share: Positive | None = None
    """The steps that evaluations during training may take, as a share of the training steps. An evaluation is
    skipped while that share is used up. By default 0.2, unless `evaluate_every` or `stop_at_return` is
    set."""
    evaluation_step_limit: PositiveCount | None = None
    """The step at which an evaluation episode is cut off, if the environment declares no time limit. By
    default 1,000,000. It is 10,000 once an episode has reached that, and in a bundled simulator with no
    `kwargs`. A score with a cut episode is marked, and is not used to choose a checkpoint or a trial."""
    verdict: bool = True
    """At the end, compare the policy with random and constant play, and say which is better."""
    checkpoint_every: Count | None = None
    """Steps between saves; 0 for only at the end. By default a tenth of the run, but at least 1,000 and at
    most 100,000. With more than 100 copies, the upper bound is 1,000 for each copy."""
    keep_checkpoints: PositiveCount = 3
    """How many of the newest checkpoints are kept, in addition to the best."""
    log_every: PositiveCount = 1000
    """Steps over which losses are averaged for `signals.csv`."""
    stop_at_return: Number | None = None
    """Finish once an evaluation's mean return reaches this."""
    max_seconds: Positive | None = None
    """Evaluate, save and stop after this many seconds. Each `--resume` starts the clock again."""
    budget_seconds: Positive | None = None
    """Seconds for the whole command, from start-up to the closing evaluation. `Auto` plans for them, and a
    resumed run gets what is left. The run saves at least after each fifth of them. `train --seconds` sets
    this."""
    stop_at_step: PositiveCount | None = None
    """Finish at this step, while schedules still span `total_steps`. A run that `budget_seconds` ends records
    its last step here, so that its `preset.yaml` repeats the run."""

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
    """`xla` is fastest for dense layers. `graph` is faster for convolutions, and is the default with them. It
    also allows operations that XLA lacks. `eager` allows a debugger."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """`auto` takes a GPU for large networks, if TensorFlow sees one."""
    precision: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    """The precision of the large matrix products in an update. `bfloat16` is faster only if the processor
    supports it."""
    threads: PositiveCount | None = None
    """TensorFlow's threads. By default one, or up to four for large updates."""


class CallbackSettings(Settings):
    """An object that is notified of the run's events. `module:Class` is short for `{type: module:Class}`."""

    type: ReferenceOrObject
    """The class, as `module:Class`."""
    kwargs: Keywords = {}
    """The arguments for the class."""

    @model_validator(mode="before")
    @classmethod
    def _from_reference(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class ExpectSettings(Settings):
    """The score that the preset is known to reach, and the opponent against which it is measured."""

    min_return: Number | None = None
    """`coachlite benchmark` passes if the median of the seeds' final evaluations reaches this."""
    opponent: str | None = None
    """The opponent in a game's evaluations: `random`, `module:Name` or a run. With `self_play`, the default
    is `random`."""


class GeneralSettings(Settings):
    """The top-level keys that are not sections."""

    seed: Count | None = None
    """Decides every random choice. When absent, one is drawn and recorded."""
    imports: tuple[str, ...] = ()
    """Modules, or `.py` files and packages relative to the preset, that register environments and agents."""
    callbacks: tuple[CallbackSettings, ...] = ()
    """Objects with any of `on_start`, `on_episode_end`, `on_signals`, `on_evaluation` and `on_end`."""
    normalization: Annotated[Literal["relative", "absolute"], AnyCase] = "relative"
    """`relative` works the same in any units. `absolute` adds 1e-8 to variances, standardises flags too, and
    clips scaled rewards to 10. A stored run from before this key has `absolute`."""
    search: dict[str, Dimension] = {}
    """Dotted keys, each with the values that `coachlite tune` may try."""
    teams: dict[TeamName, TeamSettings] = {}
    """For several agents: the teams by name, each of which shares one policy. By default, agents with equal
    spaces form a team."""
    self_play: SelfPlay = None
    """For several agents: also play against a pool of earlier policies. `{}` takes the defaults."""


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The settings with which one team learns. A single agent counts as one team, whose `team` is None."""

    agent: Any
    network: Any
    exploration: Any
    memory: Any
    env: Any  # in a game, `num_envs` is the team's number of agents times the number of copies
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
    # The classes of the next four sections depend on a `type`. They are None if no agent is needed.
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
    """What this command, or this call from Python, was asked to do with the preset."""

    name: str = "preset"  # names a new run's folder
    # The command's start, by `time.monotonic`. If None, as from Python, the clock starts with `improve()`.
    started_at: float | None = field(default=None, repr=False, compare=False)
    run_dir: Path | None = None
    resume: bool = False
    evaluate: bool = False
    checkpoint: str = "last"
    video: Path | None = None  # the file in which an evaluation is recorded
    init_from: Path | None = None
    cluster: str | None = None  # the Ray address at which environment workers run
    slot: int = 0  # the index among the jobs that run at once, which selects the GPU
    configures_tensorflow: bool = True  # False in `load_policy`, whose caller controls threads and devices
    stopwatch: Any = None  # times the phases of training, for `train --profile`
    open_run: Any = field(default=None, repr=False, compare=False)  # `loading.policies.open_run`


@dataclass(frozen=True, kw_only=True)
class Found:
    """What loading found out by making the environment and reading the dataset."""

    spaces: Any = None  # `Spaces` or, with several agents, a `Game`
    data: Any = field(default=None, repr=False, compare=False)  # the `Dataset`, if training needs it
    learners: dict[str, LearnerSettings] = field(default_factory=dict, repr=False)  # a game's teams, by name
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
    """The result of `load_preset`. It forwards to its parts, so `.seed` is short for `.preset.seed`."""

    preset: Preset
    command: Command = Command()
    found: Found = Found()

    if TYPE_CHECKING:  # otherwise mypy would expect the base classes' fields as arguments too

        def __init__(self, preset: Preset, command: Command = ..., found: Found = ...) -> None: ...

    def replace(self, **changes: Any) -> "TuningParameters":
        """Returns a copy with these attributes replaced, each in the part that holds it."""
        parts = dict(vars(self))
        for name, value in changes.items():
            parts[_PART_WITH[name]] = dataclasses.replace(parts[_PART_WITH[name]], **{name: value})
        return TuningParameters(**parts)

    @property
    def learner(self) -> LearnerSettings:
        """The single agent's learner settings or, on the result of `of_team`, that team's."""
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
        """Returns the parameters of one team of a game. Each of its agents counts as an environment copy."""
        return self.replace(**vars(self.found.learners[name]))

    def to_preset(self) -> dict[str, Any]:
        return self.preset.to_data()


# The sections that have no `type` key, and so always have the same model.
PLAIN_SECTIONS: dict[str, type[Settings]] = {
    "schedule": ScheduleSettings,
    "compute": ComputeSettings,
    "visualization": VisualizationSettings,
    "expect": ExpectSettings,
}
SECTIONS = ("env", "dataset", "agent", "network", "exploration", "memory", *PLAIN_SECTIONS)
