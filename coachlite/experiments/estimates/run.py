"""From a run folder and a dataset's path to the estimates."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.agents.registry import create_agent
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Problem, merge
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.datasets.dataset import Dataset, load_dataset, locate
from coachlite.errors import PresetError
from coachlite.experiments.estimates.importance import Quantity
from coachlite.experiments.estimates.report import Report, estimate_policy
from coachlite.experiments.run import run_to_evaluate
from coachlite.loading.acting import load_for_acting
from coachlite.runs.folder import RunFolder

log = logging.getLogger(__name__)


def estimate_run(
    run: str,
    path: str,
    *,
    checkpoint: str = "last",
    overrides: dict[str, Any] | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    stochastic: bool = False,
    held_out: bool = False,
    unreliable: bool = False,
) -> Report:
    # Keys of `dataset` say how to read this data, whether or not the run has that section.
    others = dict(overrides or {})
    reading = {key: others.pop(key) for key in list(others) if key.partition(".")[0] == "dataset"}
    run_dir = run_to_evaluate(run, checkpoint, wait=False)
    parameters = load_for_acting(run_dir, checkpoint, may_run_copies=True, overrides=others)
    if parameters.teams:
        raise PresetError("A log holds a single agent's steps, and this run has several. Use `evaluate`.")
    if getattr(parameters.network, "recurrent", False):
        raise PresetError(
            "A recurrent policy cannot be estimated: its action depends on the episode so far, "
            "and fitted Q evaluation values single observations."
        )
    settings = _settings(parameters.dataset, reading, path, held_out=held_out)
    dataset = load_dataset(settings, parameters.spaces, bounded=parameters.env is not None)
    summary = RunFolder(run_dir).read_summary()
    learned_from = parameters.dataset if summary and summary.dataset_checksum == dataset.checksum else None
    # A log that has grown, or is read with other columns, still holds episodes that the run has seen.
    has_changed = (
        not learned_from and parameters.dataset and Path(parameters.dataset.path) == locate(path).resolve()
    )
    changed = f"The run learned from {dataset.name}, which has since changed or is now read differently"
    if has_changed and not (held_out or unreliable):
        raise PresetError(
            f"{changed}, so it is not known which episodes are new to the run. Save the new ones as another "
            "file, or pass --unreliable for estimates that may flatter the policy."
        )
    if learned_from and not (held_out or unreliable):
        held_out = True
        log.info("The run learned from this data, so only the episodes that it held out are used.")
    if held_out:
        if has_changed:
            raise PresetError(f"{changed}, so its held-out episodes are not known. Give it as it was then.")
        if not learned_from:
            raise PresetError(
                f"The run did not learn from the data in {dataset.name}, so it held none of it out. "
                "If these episodes are all new to the run, leave out --held-out."
            )
        dataset = dataset.split(learned_from.held_out)[1]
    if dataset.num_episodes < 2:
        source = "the run held out" if held_out else f"{dataset.name} has"
        advice = " Give a log that the run has not learned from, or pass --unreliable." * held_out
        raise PresetError(
            f"An estimate needs at least 2 episodes, but {source} {dataset.num_episodes}.{advice}"
        )
    if _is_one_episode_repeated(dataset) and not unreliable:
        raise PresetError(
            f"All {dataset.num_episodes:,} episodes of {dataset.name} are the same, which gives no interval. "
            "Record episodes that differ, as `collect --epsilon 0.1` does."
        )
    quantity = Quantity.of(dataset, parameters.agent.discount if discount is None else discount, horizon)
    log.info(
        "Estimating from %s steps in %s episodes.", f"{len(dataset.time):,}", f"{dataset.num_episodes:,}"
    )
    agent = create_agent(None, parameters.replace(configures_tensorflow=True))
    report = estimate_policy(
        agent, dataset, quantity, stochastic=stochastic, seed=parameters.seed, unreliable=unreliable
    )
    if learned_from and not held_out:
        report.warnings.append(
            "The policy learned from these episodes, so the estimates may flatter it. "
            "Use --held-out, or another log."
        )
    if has_changed:
        report.warnings.append(f"{changed}. Episodes that it has seen may flatter it.")
    return report


def _is_one_episode_repeated(dataset: Dataset) -> bool:
    first = dataset.time  # for each step, the row of the first episode's step at that time
    return len(set(np.bincount(dataset.episode))) == 1 and all(
        np.array_equal(dataset.steps[name], dataset.steps[name][first])
        for name in ("reward", "action", "observation")
    )


def _settings(
    trained_with: DatasetSettings | None, overrides: dict[str, Any], path: str, *, held_out: bool
) -> DatasetSettings:
    changes = document_from(overrides, "--set")
    given = changes.data.get("dataset", {})
    if not isinstance(given, dict) or given.keys() & {"path", "held_out"}:
        raise PresetError("--set: here --dataset names the data, and the run decides what is held out.")
    problems: list[Problem] = []
    if trained_with and Path(trained_with.path) != locate(path).resolve():
        given = {"policy": None} | given  # the run's choice was among another file's policies
        # An earlier release's rules serve only to read the run's own data again, which `held_out` implies.
        if not (trained_with.strict or held_out):
            given = {"strict": True, "check_masks": True, "check_order": True} | given
    data = merge(trained_with and trained_with.model_dump(), given | {"path": path})
    if (settings := validate(DatasetSettings, data, ("dataset",), problems)) is None:
        raise changes.error(problems)
    return settings
