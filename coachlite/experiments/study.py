"""A study: its search space, its objective, and the folder that holds Optuna's database."""

import contextlib
import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from coachlite.config.env import EnvSettings
from coachlite.config.presets import preset_name
from coachlite.config.search import Dimension, Setting, setting_at, settings_by_key
from coachlite.config.sections import ScheduleSettings
from coachlite.config.yaml_files import to_yaml
from coachlite.errors import PresetError, import_extra, suggest
from coachlite.experiments.seeds import score_text
from coachlite.loading.load import load_continuing, load_preset
from coachlite.runs.files import read_record, write_bytes, write_record
from coachlite.runs.folder import STUDY_FILE, RunFolder
from coachlite.runs.results import Evaluation, figure

FORMAT = 1
DEFAULT_CONFIRMATIONS = 3
_BASE, _DATABASE, _BEST = "base.yaml", "study.db", "best.yaml"


class Objective(NamedTuple):
    """The quantity that ranks a study's trials: a KPI's mean, or the mean return if `kpi` is None."""

    kpi: str | None = None
    direction: str = "maximize"

    @property
    def name(self) -> str:
        return self.kpi or "return"

    def text(self, score: float | None) -> str:
        """Formats a score. A KPI gets four significant digits, since its values may be very small."""
        return figure(score) if self.kpi and score is not None else score_text(score)


def require_return(preset: str, env: EnvSettings | None, schedule: ScheduleSettings) -> None:
    if env is None:
        raise PresetError(f"{preset}: there is no env to evaluate in, so there would be no return to report.")
    if not schedule.evaluation_episodes:
        raise PresetError(
            f"{preset}: schedule.evaluation_episodes is 0, so there would be no return to report."
        )


# A search space as study.json stores it. Each setting maps to a dict that has either the key `choices`, or
# the keys `low`, `high`, `log` and `whole`.
Space = dict[str, dict[str, Any]]

# The default search varies each key of `_FACTORS` and `_CHOICES` that the agent has. With a factor of 10, the
# search ranges from a tenth of the preset's value to ten times that value.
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


def search_space(
    search: Mapping[str, Dimension], settings: dict[str, Setting]
) -> tuple[Space, dict[str, Any]]:
    """Returns the search space, and the preset's own values of the searched keys.

    A value that lies outside the search space is left out.
    """
    space: Space = {}
    own_values = {}
    for key, dimension in (search or _default_search(settings)).items():
        setting = setting_at(key, settings)
        assert setting
        own = json.loads(json.dumps(setting.value, default=str))  # turns tuples into lists
        if dimension.low is None or dimension.high is None:
            choices = list(dimension.choices or ())
            space[key] = {"choices": choices}
            if own in choices:
                # Store the listed choice, whose type may differ: 0 and 0.0 are equal, but their JSON is not.
                own_values[key] = choices[choices.index(own)]
            continue
        is_whole = setting.takes_whole_numbers(dimension)
        low, high = dimension.low, dimension.high
        if is_whole:
            low, high = math.ceil(low), math.floor(high)
        space[key] = {"low": low, "high": high, "log": dimension.log, "whole": is_whole}
        if isinstance(own, int | float) and low <= own <= high:
            own_values[key] = own
    return space, own_values


def _default_search(settings: dict[str, Setting]) -> dict[str, Dimension]:
    search = {}
    for name in (*_FACTORS, *_CHOICES):
        # If the setting follows a schedule, the search varies the schedule's starting value.
        key = f"{name}.from" if f"{name}.from" in settings else name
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
    """Converts a trial's values for Optuna. Choices become JSON text, since Optuna cannot store lists."""
    return {key: json.dumps(value) if "choices" in space[key] else value for key, value in values.items()}


def from_stored(space: Space, stored: dict[str, Any]) -> dict[str, Any]:
    return {key: json.loads(stored[key]) if "choices" in space[key] else stored[key] for key in space}


def draw(trial: Any, space: Space) -> dict[str, Any]:
    """Samples a value for each searched key. A resumed trial gets the same values as before."""
    for key, dimension in space.items():
        if "choices" in dimension:
            trial.suggest_categorical(key, list(dict.fromkeys(map(json.dumps, dimension["choices"]))))
        else:
            suggest = trial.suggest_int if dimension["whole"] else trial.suggest_float
            suggest(key, dimension["low"], dimension["high"], log=dimension["log"])
    return from_stored(space, trial.params)


class Study:
    """A study's settings and folder. The constructor writes nothing: the method `opened` does that."""

    def __init__(
        self,
        path: Path,
        preset: str | None,
        overrides: Mapping[str, Any],
        *,
        resume: bool,
        objective: Objective | None,
        **counts: int | None,
    ) -> None:
        """`counts` has the keys `trials` and `confirmations`. A count of None keeps the stored count."""
        self.optuna = import_extra("optuna", extra="tune", purpose="tune")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.folder = RunFolder(path)
        self.best_preset = self.folder.path / _BEST
        self._is_new = self._has_new_base = not (resume and self.folder.holds_study())
        if self._is_new:
            record = self._begin(preset, overrides, counts["trials"], objective)
        else:
            record = self._reopen(preset, overrides)
        self._record = record = record | {name: count for name, count in counts.items() if count is not None}
        self.objective = stored = Objective(**record.get("objective", {}))
        if objective not in (None, stored):
            raise PresetError(
                f"The study is to {stored.direction} {stored.name}, and that cannot change. "
                "Choose another folder."
            )
        self.space: Space = record["space"]
        self.own_values: dict[str, Any] = record["own_values"]
        self.trials: int = record["trials"]
        self.confirmations: int = record["confirmations"]
        self.base = self.parameters.replace(search={}).to_preset()
        # Pruning compares trials at the same steps, so no evaluation may be skipped.
        self.base["schedule"]["evaluation_share"] = None

    def _begin(
        self,
        preset: str | None,
        overrides: Mapping[str, Any],
        trials: int | None,
        objective: Objective | None,
    ) -> dict[str, Any]:
        self._require_vacant()
        if preset is None or trials is None:
            raise PresetError(f"{self.folder.path} holds no study, so a preset and --trials are needed.")
        self.parameters = parameters = load_preset(preset, overrides=overrides)
        require_return(preset, parameters.env, parameters.schedule)
        if objective and objective.kpi not in (known := parameters.env.kpis):
            raise PresetError(
                f"--{objective.direction}: env.kpis has no {objective.kpi!r}{suggest(objective.kpi, known)} "
                f"It has {', '.join(known) or 'none'}."
            )
        space, own_values = search_space(parameters.search, settings_by_key(parameters))
        return {
            "format": FORMAT,
            "preset": preset_name(preset),
            "confirmations": DEFAULT_CONFIRMATIONS,
            "space": space,
            "own_values": own_values,
            "objective": (objective or Objective())._asdict(),
        }

    def _require_vacant(self) -> None:
        if self.folder.holds_run():
            raise PresetError(f"{self.folder.path} holds a single run, not a study. Choose another folder.")
        self.folder.require_vacant(_BASE, _DATABASE, _BEST, "trials", "confirmation")

    def _reopen(self, preset: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
        record = read_record(
            self.folder.path / STUDY_FILE, FORMAT, "space", "own_values", "trials", "confirmations"
        )
        self.parameters = stored = load_preset(base := self.folder.path / _BASE)
        if preset or overrides:
            given = load_continuing(preset or base, {"seed": stored.seed, **overrides}, base)
            was, now = (_fixed_values(settings_by_key(each), each.to_preset()) for each in (stored, given))
            if key := next((key for key in was | now if was.get(key) != now.get(key)), None):
                raise PresetError(
                    f"{key}: the study has {was.get(key)!r}, which cannot change to {now.get(key)!r}. "
                    "Leave out PRESET and --set to continue the study unchanged, or choose another folder."
                )
            self.parameters, self._has_new_base = given, given.to_preset() != stored.to_preset()
        return record

    def score(self, evaluation: Evaluation | None) -> float | None:
        """Returns the objective's value in the evaluation, or None if an episode was cut off."""
        if evaluation is None or evaluation.cut_episodes:
            return None
        if not (kpi := self.objective.kpi):
            return evaluation.mean_return
        # A KPI that is summed over an episode counts as 0 if no step reported it. For example, an environment
        # may report a failure only when one happens.
        mean = evaluation.kpis.get(kpi)
        return 0.0 if mean is None and self.parameters.env.kpis.get(kpi) == "sum" else mean

    def trial_folder(self, number: int) -> RunFolder:
        return RunFolder(self.folder.path / "trials" / f"trial-{number}")

    def confirmation_folder(self, number: int) -> RunFolder:
        return RunFolder(self.folder.path / "confirmation" / f"trial-{number}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Locks the folder, writes the study's files, and yields Optuna's study."""
        optuna, path = self.optuna, self.folder.path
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
                # The path is kept out of the URL, where a `?` or `%` in a folder's name would be misread.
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


def _fixed_values(settings: dict[str, Setting], preset: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that affect a trial's score. A resumed study cannot change these settings."""
    values = {key: setting.value for key, setting in settings.items()}
    values |= {f"search.{key}": dimension for key, dimension in preset.get("search", {}).items()}
    # The order is reversed to put nested keys before their parents, so that an error names the most specific
    # key that differs.
    return dict(reversed(values.items())) | {
        key: preset[key] for key in ("seed", "normalization", "callbacks")
    }
