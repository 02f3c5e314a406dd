"""A study: its search space, its objective, and the folder that holds Optuna's database."""

import contextlib
import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from coachlite.config.presets import preset_name
from coachlite.config.search import Dimension, setting_at, settings_by_key
from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import to_yaml
from coachlite.errors import PresetError, suggest
from coachlite.experiments.run import run
from coachlite.loading.load import load_continuing, load_preset
from coachlite.runs.files import write_bytes
from coachlite.runs.folder import STUDY_FILE, RunFolder
from coachlite.runs.markdown import figure
from coachlite.runs.records import read_record, write_record
from coachlite.runs.results import Evaluation, Summary
from coachlite.system.extras import import_extra

CUT = (
    "its evaluation was cut off before the episodes' end, so it has no score. Set env.max_episode_steps, "
    "or allow more steps or time"
)


class Objective(NamedTuple):
    """What a study ranks its trials by: the mean of a KPI or, with none, the mean return."""

    kpi: str | None = None
    direction: str = "maximize"

    @property
    def name(self) -> str:
        return self.kpi or "return"

    def of(self, evaluation: Evaluation | None) -> float | None:
        if evaluation is None or evaluation.cut_episodes:
            return None
        return evaluation.kpis.get(self.kpi) if self.kpi else evaluation.mean_return

    def text(self, score: float) -> str:
        """A KPI is in the user's own units, so it may be of any size."""
        return figure(score) if self.kpi else f"{score:.2f}"

    def merit(self, score: float) -> float:
        """The higher, the better."""
        return score if self.direction == "maximize" else -score

    def require_in(self, parameters: TuningParameters) -> None:
        if self.kpi is not None and self.kpi not in (known := parameters.env.kpis):
            raise PresetError(
                f"--{self.direction}: env.kpis has no {self.kpi!r}{suggest(self.kpi, known)} "
                f"It has {', '.join(known) or 'none'}."
            )


def require_return(preset: object, parameters: TuningParameters) -> None:
    if parameters.env is None:
        raise PresetError(f"{preset}: there is no env to evaluate in, so there would be no return to report.")
    if not parameters.schedule.evaluation_episodes:
        raise PresetError(
            f"{preset}: schedule.evaluation_episodes is 0, so there would be no return to report."
        )


def final_evaluation(summary: Summary) -> Evaluation | None:
    if summary.stop_reason != "stop_at_return":
        return summary.last_evaluation
    # That evaluation is the last because it was high, so it flatters the policy.
    parameters = load_preset(None, run_dir=summary.run_dir, evaluate=True)
    return run(parameters, num_episodes=parameters.schedule.evaluation_episodes)


# By key: `choices`, or `low`, `high`, `log` and `whole`. Studies store this.
Space = dict[str, dict[str, Any]]

# The default space has those of these keys that the agent has. A range reaches this far each way.
_FACTORS = {
    "agent.learning_rate": 10,
    "agent.batch_size": 4,
    "agent.updates_per_target_copy": 4,
    "agent.target_update_rate": 4,
}
_CHOICES: dict[str, list[Any]] = {
    "agent.discount": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "agent.gae_lambda": [0.8, 0.9, 0.95, 0.98],
    "agent.entropy_weight": [0.0, 0.001, 0.01, 0.05],
    "agent.clip_range": [0.1, 0.2, 0.3],
}


def search_space(parameters: TuningParameters) -> tuple[Space, dict[str, Any]]:
    """The space, and those of the preset's own values that lie in it."""
    settings = settings_by_key(parameters)
    space: Space = {}
    own_values = {}
    for key, dimension in (parameters.search or _default_search(settings)).items():
        setting = setting_at(key, settings)
        assert setting
        own = json.loads(json.dumps(setting.value, default=str))  # with lists for tuples
        if dimension.low is None or dimension.high is None:
            choices = list(dimension.choices or ())
            space[key] = {"choices": choices}
            if own in choices:
                own_values[key] = choices[choices.index(own)]  # as it is written there: 0 may be 0.0
            continue
        is_whole = setting.takes_whole_numbers(dimension)
        low, high = dimension.low, dimension.high
        if is_whole:
            low, high = math.ceil(low), math.floor(high)
        space[key] = {"low": low, "high": high, "log": dimension.log, "whole": is_whole}
        if isinstance(own, int | float) and low <= own <= high:
            own_values[key] = own
    return space, own_values


def _default_search(settings: dict[str, Any]) -> dict[str, Dimension]:
    search = {}
    for name in (*_FACTORS, *_CHOICES):
        key = f"{name}.from" if f"{name}.from" in settings else name  # a schedule keeps its shape
        value = settings[key].value if key in settings else None
        if not isinstance(value, int | float):
            continue
        if name in _CHOICES:
            search[key] = Dimension(choices=tuple(sorted({value, *_CHOICES[name]})))
        elif value:
            ceiling = max(value, 1.0) if name.endswith("_rate") else math.inf
            search[key] = Dimension(
                low=value / _FACTORS[name], high=min(value * _FACTORS[name], ceiling), log=True
            )
    if hidden := getattr(settings.get("network.hidden"), "value", None):
        widths = ([math.ceil(width * factor) for width in hidden] for factor in (0.5, 1, 2))
        search["network.hidden"] = Dimension(choices=tuple(widths))
    return search


def as_stored(space: Space, values: dict[str, Any]) -> dict[str, Any]:
    """Optuna stores no lists, so a choice is its JSON."""
    return {key: json.dumps(value) if "choices" in space[key] else value for key, value in values.items()}


def from_stored(space: Space, stored: dict[str, Any]) -> dict[str, Any]:
    return {key: json.loads(stored[key]) if "choices" in space[key] else stored[key] for key in space}


def draw(trial: Any, space: Space) -> dict[str, Any]:
    """A trial that was begun earlier keeps the values that it has."""
    for key, dimension in space.items():
        if "choices" in dimension:
            trial.suggest_categorical(key, list(dict.fromkeys(map(json.dumps, dimension["choices"]))))
        else:
            suggest = trial.suggest_int if dimension["whole"] else trial.suggest_float
            suggest(key, dimension["low"], dimension["high"], log=dimension["log"])
    return from_stored(space, trial.params)


FORMAT = 1
DEFAULT_CONFIRMATIONS = 3
_BASE, _DATABASE, _BEST = "base.yaml", "study.db", "best.yaml"


def import_optuna() -> Any:
    optuna = import_extra("optuna", extra="tune", purpose="tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


class Study:
    """Reads and checks everything. Nothing is written before `opened`."""

    def __init__(
        self,
        folder: RunFolder,
        preset: str | None,
        overrides: Mapping[str, Any],
        wishes: Mapping[str, int | None],
        *,
        resume: bool,
        objective: Objective | None = None,
    ) -> None:
        """`wishes` are the numbers of `trials` and `confirmations`, with None for as before."""
        self.folder, self.best_preset = folder, folder.path / _BEST
        self._is_new = self._has_new_base = not (resume and folder.holds_study())
        record = self._begin(preset, overrides, wishes) if self._is_new else self._reopen(preset, overrides)
        record.update((name, count) for name, count in wishes.items() if count is not None)
        if self._is_new and objective:
            objective.require_in(self.parameters)
            record["objective"] = objective._asdict()
        self.objective = stored = Objective(**record.get("objective", {}))
        if objective not in (None, stored):
            raise PresetError(
                f"The study is to {stored.direction} {stored.name}, and that cannot change. "
                "Choose another folder."
            )
        self._record = record
        self.space: Space = self._record["space"]
        self.own_values: dict[str, Any] = self._record["own_values"]
        self.trials: int = self._record["trials"]
        self.confirmations: int = self._record["confirmations"]
        self.base = self.parameters.replace(search={}).to_preset()
        self.base["schedule"]["evaluation_share"] = None  # pruning compares trials at the same steps

    def _begin(self, preset: str | None, overrides: Mapping[str, Any], wishes: Any) -> dict[str, Any]:
        self._require_vacant()
        if preset is None or wishes["trials"] is None:
            raise PresetError(f"{self.folder.path} holds no study, so a preset and --trials are needed.")
        self.parameters = load_preset(preset, overrides=overrides)
        require_return(preset, self.parameters)
        space, own_values = search_space(self.parameters)
        return {
            "format": FORMAT,
            "preset": preset_name(preset),
            "confirmations": DEFAULT_CONFIRMATIONS,
            "space": space,
            "own_values": own_values,
        }

    def _require_vacant(self) -> None:
        if self.folder.holds_run():
            raise PresetError(f"{self.folder.path} holds a single run, not a study. Choose another folder.")
        self.folder.require_vacant(_BASE, _DATABASE, _BEST, "trials", "confirmation")

    def _reopen(self, preset: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
        record = read_record(
            self.folder.path / STUDY_FILE, FORMAT, "space", "own_values", "trials", "confirmations"
        )
        self.parameters = stored = load_preset(self.folder.path / _BASE)
        if preset or overrides:
            base = self.folder.path / _BASE
            given = load_continuing(preset or base, {"seed": stored.seed, **overrides}, base)
            was, now = _what_trials_depend_on(stored), _what_trials_depend_on(given)
            if key := next((key for key in was | now if was.get(key) != now.get(key)), None):
                raise PresetError(
                    f"{key}: the study has {was.get(key)!r}, which cannot change to {now.get(key)!r}. "
                    "Leave out PRESET and --set to go on as it was, or choose another folder."
                )
            self.parameters, self._has_new_base = given, given.to_preset() != stored.to_preset()
        return record

    def score(self, evaluation: Evaluation | None) -> float | None:
        """An event that did not occur has a sum of 0, which may well be the best."""
        score, is_sum = (
            self.objective.of(evaluation),
            self.parameters.env.kpis.get(self.objective.kpi) == "sum",
        )
        return 0.0 if evaluation and not evaluation.cut_episodes and score is None and is_sum else score

    def trial_folder(self, number: int) -> RunFolder:
        return RunFolder(self.folder.path / "trials" / f"trial-{number}")

    def confirmation_folder(self, number: int) -> RunFolder:
        return RunFolder(self.folder.path / "confirmation" / f"trial-{number}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yields Optuna's study."""
        optuna, path = import_optuna(), self.folder.path
        with self.folder.locked():
            if self._is_new:
                self._require_vacant()
            elif (path / "trials").exists() and not (path / _DATABASE).exists():
                raise PresetError(f"{path} has trials, but its {_DATABASE} is gone.")
            if self._has_new_base:
                self.folder.copy_code(self.parameters.imports)
                write_bytes(path / _BASE, to_yaml(self.parameters.to_preset()).encode())
            write_record(path / STUDY_FILE, self._record)
            try:
                # Not by a URL, in which a `?` or `%` of the folder's name would mean something.
                storage = optuna.storages.RDBStorage(
                    "sqlite://", {"creator": lambda: sqlite3.connect(path / _DATABASE)}
                )
            except Exception as error:
                raise PresetError(
                    f"{path / _DATABASE} cannot be opened: {str(error).splitlines()[0]}"
                ) from None
            try:
                yield optuna.create_study(
                    storage=storage,
                    study_name="coachlite",
                    direction=self.objective.direction,
                    load_if_exists=True,
                )
            finally:
                storage.remove_session()
                storage.engine.dispose()


def _what_trials_depend_on(parameters: TuningParameters) -> dict[str, Any]:
    preset = parameters.to_preset()
    values = {key: setting.value for key, setting in settings_by_key(parameters).items()}
    values |= {f"search.{key}": dimension for key, dimension in preset.get("search", {}).items()}
    # Inner keys come first, so that a difference is named as closely as it can be.
    return dict(reversed(values.items())) | {
        key: preset[key] for key in ("seed", "normalization", "callbacks")
    }
