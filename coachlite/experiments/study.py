"""A study's folder: what is searched, on which preset, and Optuna's record of the trials."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

from coachlite.config.presets import preset_name
from coachlite.config.search import settings_by_key
from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import to_yaml
from coachlite.errors import PresetError
from coachlite.experiments.scores import Objective, require_return
from coachlite.experiments.search_space import Space, search_space
from coachlite.loading.load import load_continuing, load_preset
from coachlite.runs.files import write_bytes
from coachlite.runs.folder import STUDY_FILE, RunFolder
from coachlite.runs.records import read_record, write_record
from coachlite.runs.results import Evaluation
from coachlite.system.extras import import_extra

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
