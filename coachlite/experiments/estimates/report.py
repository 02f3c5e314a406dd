"""All estimates of a policy on a dataset, with warnings where the data cannot support them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from coachlite.agents.agent import Agent
from coachlite.datasets.dataset import Dataset
from coachlite.errors import RunError
from coachlite.experiments.estimates.fitted_q import MAX_WIDTH, Features, Fit, FittedQ
from coachlite.experiments.estimates.importance import (
    CONFIDENCE,
    Estimate,
    ImportanceWeights,
    NoRatios,
    Quantity,
    TargetPolicy,
)
from coachlite.system.seeds import stream

MIN_SAMPLE_SIZE = 30
USABLE_SAMPLE_SIZE = 3  # below this, the interval of wis often misses a return that comes as a final reward
MAX_UNTRIED = 0.05
STATES_ASKED, STATES_SEARCHED, NEIGHBOURS = 300, 50_000, 100
NEAR_ACTION = 0.25  # root mean square, in agents' units


class Caveat(NamedTuple):
    text: str
    spoils: tuple[str, ...] = ()  # the estimates that cannot be trusted because of it


def about_the_log(dataset: Dataset, quantity: Quantity) -> Iterator[Caveat]:
    if dataset.num_episodes < MIN_SAMPLE_SIZE:
        yield Caveat(f"With only {dataset.num_episodes} episodes, the intervals themselves are uncertain.")
    if early := int((dataset.steps["truncated"] & (dataset.time + 1 < (quantity.horizon or np.inf))).sum()):
        yield Caveat(
            f"{early:,} of the {dataset.num_episodes:,} episodes were cut off early. They are taken to have "
            "gone on as the others did, which is wrong if how they were going decided the cut. "
            "A shorter --horizon needs less of that."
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
            f"The effective sample size is {sample_size:.1f} of {episodes:,} episodes, as the policy seldom "
            "acts as the log did for long. So wis is rough at best, and dr says little more than fqe. "
            "Try --stochastic, or a shorter --horizon.",
            ("wis",) if sample_size < USABLE_SAMPLE_SIZE else (),
        )
    # The ratios' expectation is 1 if the probabilities are right and allow all that the policy does.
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
    """Looks for the policy's action among those of the nearest logged states, its own state included."""
    searched = rng.permutation(len(observations))[:STATES_SEARCHED]
    states, logged = observations[searched], dataset.steps["action"][searched].reshape(len(searched), -1)
    actions = dataset.spaces.actions
    choices = len(actions.sizes) if actions.discrete else 0  # which come before any continuous values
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
    """The doubly robust estimate needs either sound weights or a sound model."""
    names = {name for caveat in found for name in caveat.spoils}
    return names | {"dr"} if "fqe" in names and ("wis" in names or not has_wis) else names


TITLES = {"wis": "weighted importance sampling", "fqe": "fitted Q evaluation", "dr": "doubly robust"}


@dataclass
class Report:
    """The fields match the JSON."""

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
    agent: Agent,
    dataset: Dataset,
    quantity: Quantity,
    *,
    stochastic: bool,
    seed: int,
    unreliable: bool = False,
) -> Report:
    """An estimate that the log cannot support is None, unless `unreliable` asks for it."""
    rng, found = stream(seed, "estimate"), list(about_the_log(dataset, quantity))
    policy = TargetPolicy(agent, dataset, stochastic=stochastic, rng=rng)
    chosen = policy.draws()
    features = Features(dataset, chosen, policy.draws("next_"), rng)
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
        ratios = policy.ratios()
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
