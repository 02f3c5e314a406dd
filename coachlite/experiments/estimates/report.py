"""The `estimate` command: estimates a policy's return from logged episodes, and warns if it is unreliable."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.agents.registry import create_agent
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Problem, merge
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.datasets.dataset import Dataset, load_dataset, locate
from coachlite.environments.spaces.game import require_single_agent
from coachlite.errors import PresetError, RunError
from coachlite.experiments.estimates.fitted_q import MAX_WIDTH, Features, Fit, FittedQ
from coachlite.experiments.estimates.importance import (
    Estimate,
    ImportanceWeights,
    NoRatios,
    Quantity,
    TargetPolicy,
)
from coachlite.loading.acting import load_for_acting
from coachlite.loading.reading import run_to_evaluate
from coachlite.migrations.presets import checks_for_new_log
from coachlite.policy.policy import Policy
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import CONFIDENCE
from coachlite.system.seeds import stream

log = logging.getLogger(__name__)

TITLES = {"wis": "weighted importance sampling", "fqe": "fitted Q evaluation", "dr": "doubly robust"}
MIN_SAMPLE_SIZE = 30
# Below this effective sample size, the confidence interval of weighted importance sampling often misses the
# true value.
USABLE_SAMPLE_SIZE = 3
# A warning is given if, in more than this share of states, the policy takes an action that was never logged
# in a similar state.
MAX_UNTRIED = 0.05
STATES_ASKED, STATES_SEARCHED, NEIGHBOURS = 300, 50_000, 100
NEAR_ACTION = 0.25  # two actions in [-1, 1] count as alike within this root mean square distance


class Caveat(NamedTuple):
    text: str
    spoils: tuple[str, ...] = ()  # the names of the estimates that this caveat makes unreliable


def about_the_log(dataset: Dataset, quantity: Quantity) -> Iterator[Caveat]:
    if dataset.num_episodes < MIN_SAMPLE_SIZE:
        yield Caveat(f"With only {dataset.num_episodes} episodes, the intervals themselves are uncertain.")
    if early := int((dataset.steps["truncated"] & (dataset.time + 1 < (quantity.horizon or np.inf))).sum()):
        yield Caveat(
            f"{early:,} of the {dataset.num_episodes:,} episodes were cut off early. The estimates assume "
            "that they would have gone on as the others did, which is wrong if they were cut because of "
            "how they were going. A shorter --horizon relies less on that assumption."
        )
    if (width := dataset.spaces.observations.shape[0]) > MAX_WIDTH:
        yield Caveat(
            f"fqe sees only a random projection of each observation's {width:,} numbers, which may hide what "
            "matters.",
            ("fqe",),
        )


def about_the_weights(ratios: np.ndarray, sample_size: float, episodes: int) -> Iterator[Caveat]:
    if sample_size < min(MIN_SAMPLE_SIZE, episodes / 2):
        yield Caveat(
            f"The effective sample size is {sample_size:.1f} of {episodes:,} episodes, because the policy "
            "seldom takes the logged actions for long. So wis is rough at best, and dr adds little to fqe. "
            "Try --stochastic, or a shorter --horizon.",
            ("wis",) if sample_size < USABLE_SAMPLE_SIZE else (),
        )
    # The probability ratios should average 1, provided that the logged probabilities are right and that the
    # logging policy could take every action.
    if abs(ratios.mean() - 1) > 0.02 + 4 * ratios.std() / np.sqrt(len(ratios)):
        yield Caveat(
            f"The probability ratios average {ratios.mean():.2f} instead of 1. Either the logged "
            "probabilities are wrong, or the logged policy could not take some of this policy's actions. "
            "wis and dr are biased.",
            ("wis", "dr"),
        )


def about_the_actions(
    dataset: Dataset, observations: np.ndarray, chosen: np.ndarray, rng: np.random.Generator
) -> Iterator[Caveat]:
    """Warns if the policy often takes an action that was never logged in the same state or a nearby state."""
    searched = rng.permutation(len(observations))[:STATES_SEARCHED]
    states, logged = observations[searched], dataset.steps["action"][searched].reshape(len(searched), -1)
    actions = dataset.spaces.actions
    choices = len(actions.sizes) if actions.discrete else 0  # an action's discrete entries come first
    squares, last, untried = (states**2).sum(1), min(NEIGHBOURS, len(states)) - 1, []
    for row in searched[:STATES_ASKED]:
        distances = squares - 2 * (states @ observations[row])
        near = distances <= np.partition(distances, last)[last]
        differences = logged[near] - chosen[row]
        is_like = ~differences[:, :choices].any(1)
        if actions.continuous:
            is_like &= (differences[:, choices:] ** 2).mean(1) <= NEAR_ACTION**2
        untried.append(not is_like.any())
    if (share := np.mean(untried)) > MAX_UNTRIED:
        yield Caveat(
            f"In {share:.0%} of the logged states, the policy takes an action that the log never took there "
            "or nearby. What such actions earn is a guess, which the intervals do not allow for.",
            ("fqe",),
        )


def about_the_fit(fit: Fit, dataset: Dataset, quantity: Quantity) -> Iterator[Caveat]:
    value, rewards = fit.estimate.value, dataset.steps["reward"]
    steps = min(float(quantity.discounted_steps(quantity.horizon or np.inf)), 1e9)
    lowest, highest = min(rewards.min(), 0) * steps, max(rewards.max(), 0) * steps
    slack = 0.1 * np.abs(dataset.returns(quantity.discount)).mean()
    if not lowest - slack <= value <= highest + slack:
        yield Caveat(
            f"fqe diverged: the logged rewards allow only returns from {lowest:.4g} to {highest:.4g}. dr "
            "builds on it.",
            ("fqe", "dr"),
        )
    elif abs(value - fit.earlier_value) > max(slack, 0.1 * abs(value)):
        yield Caveat(
            f"fqe has not settled: it moved from {fit.earlier_value:.4g} to {value:.4g} in the last third of "
            "its fit, and dr builds on it. A lower --discount or a --horizon may help.",
            ("fqe", "dr"),
        )


def untrusted(found: list[Caveat], *, has_wis: bool) -> set[str]:
    """Returns the keys in `TITLES` of the estimates that are unreliable.

    The doubly robust estimate combines the other two, so it is unreliable if neither of them is usable.
    """
    names = {name for caveat in found for name in caveat.spoils}
    return names | {"dr"} if "fqe" in names and ("wis" in names or not has_wis) else names


@dataclass
class Report:
    """The result of `estimate`. The field names are also the keys of the JSON output."""

    episodes: int
    discount: float
    horizon: int | None
    logged_return: float
    effective_sample_size: float | None
    estimates: dict[str, Estimate | None]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        estimates = {name: estimate and estimate._asdict() for name, estimate in self.estimates.items()}
        return dataclasses.asdict(self) | {"estimates": estimates}

    def __str__(self) -> str:
        steps = "step" if self.horizon == 1 else f"{self.horizon or 0:,} steps"
        span = f"the first {steps}" if self.horizon else "a whole episode"
        rows = {"logged policy": f"{self.logged_return:.5g}"}
        for name, estimate in self.estimates.items():
            rows[f"{TITLES[name]} ({name})"] = (
                "{:<10.5g} {:.5g} to {:.5g}".format(*estimate) if estimate else "none"
            )
        size = self.effective_sample_size
        rows["effective sample size"] = "none" if size is None else f"{size:,.1f}"
        heading = (
            f"Return of {span} at discount {self.discount:g}, from {self.episodes:,} episodes, "
            f"with {CONFIDENCE:.0%} intervals"
        )
        return "\n".join([heading, *(f"  {title:<36}{text}" for title, text in rows.items())])


def estimate_policy(
    policy: Policy,
    dataset: Dataset,
    quantity: Quantity,
    *,
    stochastic: bool,
    seed: int,
    unreliable: bool = False,
) -> Report:
    """Computes the three estimates in `TITLES`. Unreliable ones become None, unless `unreliable` is true."""
    rng, found = stream(seed, "estimate"), list(about_the_log(dataset, quantity))
    target = TargetPolicy(policy, dataset, stochastic=stochastic, rng=rng)
    chosen = target.draws()
    features = Features(dataset, chosen, target.draws("next_"), rng)
    found += about_the_actions(dataset, features.observations, chosen[0], rng)

    estimates: dict[str, Estimate | None] = dict.fromkeys(TITLES)
    fit = None
    try:
        fit = FittedQ(dataset, features, quantity, rng).fit()
    except RunError:
        found.append(
            Caveat("There is no fqe or dr: the fit diverged. A lower --discount or a --horizon may help.")
        )
    if fit:
        estimates["fqe"] = fit.estimate
        found += about_the_fit(fit, dataset, quantity)

    try:
        ratios = target.ratios()
    except NoRatios as reason:
        sample_size = None
        found.append(Caveat(f"There is no wis or dr: {reason}."))
    else:
        weights = ImportanceWeights(dataset, ratios, quantity)
        sample_size = weights.effective_sample_size
        found += about_the_weights(ratios, sample_size, dataset.num_episodes)
        if sample_size:
            estimates["wis"] = weights.sampling()
        else:
            found.append(
                Caveat(
                    f"There is no wis: by step {weights.sample_sizes.argmin() + 1:,}, every episode has "
                    "taken an action that the policy would not. Try --stochastic, or a shorter --horizon."
                )
            )
        if fit:
            estimates["dr"] = weights.doubly_robust(fit.start_values, fit.errors, fit.estimate.margin)

    warnings = [caveat.text for caveat in found]
    spoiled = untrusted(found, has_wis=estimates["wis"] is not None)
    if not unreliable and (withheld := [name for name in TITLES if name in spoiled and estimates[name]]):
        estimates |= dict.fromkeys(withheld)
        warnings.append(f"Left out for these reasons: {', '.join(withheld)}. --unreliable shows them anyway.")

    logged = ImportanceWeights(dataset, np.ones(len(dataset.time)), quantity).sampling().value
    return Report(
        dataset.num_episodes, quantity.discount, quantity.horizon, logged, sample_size, estimates, warnings
    )


def estimate_run(
    run: str,
    path: str,
    *,
    checkpoint: str,
    overrides: dict[str, Any],
    discount: float | None,
    horizon: int | None,
    stochastic: bool,
    held_out: bool,
    unreliable: bool,
) -> Report:
    # Overrides of `dataset` apply to the log at `path`, even if the run's preset has no `dataset` section.
    reading = {key: value for key, value in overrides.items() if key.partition(".")[0] == "dataset"}
    others = {key: value for key, value in overrides.items() if key not in reading}
    run_dir = run_to_evaluate(run, checkpoint, wait=False)
    parameters = load_for_acting(run_dir, checkpoint, may_run_copies=True, overrides=others)
    require_single_agent(
        parameters.spaces, "A log holds a single agent's steps, and this run has several. Use `evaluate`."
    )
    if getattr(parameters.network, "recurrent", False):
        raise PresetError(
            "A recurrent policy cannot be estimated: its action depends on the episode so far, "
            "but fitted Q evaluation sees one observation at a time."
        )
    settings = _settings(parameters.dataset, reading, path, held_out=held_out)
    dataset = load_dataset(settings, parameters.spaces, bounded=parameters.env is not None)
    summary = RunFolder(run_dir).read_summary()
    learned_from = parameters.dataset if summary and summary.dataset_checksum == dataset.checksum else None
    # The file that the run trained on may have grown, or may now be read with other columns. Its checksum
    # then differs, but it still holds episodes that the run has seen.
    has_changed = (
        not learned_from and parameters.dataset and Path(parameters.dataset.path) == locate(path).resolve()
    )
    changed = f"The run learned from {dataset.name}, which has since changed or is now read differently"
    if has_changed and not (held_out or unreliable):
        raise PresetError(
            f"{changed}, so it is not known which episodes are new to the run. Save the new ones as another "
            "file, or pass --unreliable for estimates that may be too high."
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
    policy = create_agent(None, parameters.replace(configures_tensorflow=True)).current_policy()
    report = estimate_policy(
        policy, dataset, quantity, stochastic=stochastic, seed=parameters.seed, unreliable=unreliable
    )
    if learned_from and not held_out:
        report.warnings.append(
            "The policy learned from these episodes, so the estimates may be too high. "
            "Use --held-out, or another log."
        )
    if has_changed:
        report.warnings.append(f"{changed}. It has seen some episodes, so the estimates may be too high.")
    return report


def _is_one_episode_repeated(dataset: Dataset) -> bool:
    # If all episodes are equal, a step at time t equals row t, which belongs to the first episode.
    first = dataset.time
    return len(set(np.bincount(dataset.episode))) == 1 and all(
        np.array_equal(dataset.steps[name], dataset.steps[name][first])
        for name in ("reward", "action", "observation")
    )


def _settings(
    trained_with: DatasetSettings | None, overrides: dict[str, Any], path: str, *, held_out: bool
) -> DatasetSettings:
    """Returns the settings for reading the log at `path`: the run's `dataset` section, plus `overrides`."""
    changes = document_from(overrides, "--set")
    given = changes.data.get("dataset", {})
    if not isinstance(given, dict) or given.keys() & {"path", "held_out"}:
        raise PresetError("--set: here --dataset names the data, and the run decides what is held out.")
    problems: list[Problem] = []
    if trained_with and Path(trained_with.path) != locate(path).resolve():
        # The run's `dataset.policy` selected rows of its training file, so it does not apply to this file.
        given = {"policy": None} | given
        # Turn the checks on for new data. With --held-out the data is not new: it is the run's own dataset at
        # another path.
        if not held_out:
            given = checks_for_new_log(strict=trained_with.strict) | given
    data = merge(trained_with and trained_with.model_dump(), given | {"path": path})
    if (settings := validate(DatasetSettings, data, ("dataset",), problems)) is None:
        raise changes.error(problems)
    return settings
