"""All the estimates of a policy on a dataset."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from coachlite.agents.agent import Agent
from coachlite.datasets.dataset import Dataset
from coachlite.errors import RunError
from coachlite.experiments.estimates import caveats
from coachlite.experiments.estimates.caveats import Caveat
from coachlite.experiments.estimates.features import Features
from coachlite.experiments.estimates.fitted_q import FittedQ
from coachlite.experiments.estimates.importance import ImportanceWeights
from coachlite.experiments.estimates.quantity import CONFIDENCE, Estimate, Quantity
from coachlite.experiments.estimates.target_policy import NoRatios, TargetPolicy
from coachlite.system.seeds import stream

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
    rng, found = stream(seed, "estimate"), list(caveats.about_the_log(dataset, quantity))
    policy = TargetPolicy(agent, dataset, stochastic=stochastic, rng=rng)
    chosen = policy.draws()
    features = Features(dataset, chosen, policy.draws("next_"), rng)
    found += caveats.about_the_actions(dataset, features.observations, chosen[0], rng)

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
        found += caveats.about_the_fit(fit, dataset, quantity)

    try:
        ratios = policy.ratios()
    except NoRatios as reason:
        sample_size = None
        found.append(Caveat(f"There is no wis or dr: {reason}."))
    else:
        weights = ImportanceWeights(dataset, ratios, quantity)
        sample_size = weights.effective_sample_size
        found += caveats.about_the_weights(ratios, sample_size, dataset.num_episodes)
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
    spoiled = caveats.unreliable(found, has_wis=estimates["wis"] is not None)
    if not unreliable and (withheld := [name for name in TITLES if name in spoiled and estimates[name]]):
        estimates |= dict.fromkeys(withheld)
        warnings.append(f"Left out for these reasons: {', '.join(withheld)}. --unreliable shows them anyway.")

    logged = ImportanceWeights(dataset, np.ones(len(dataset.time)), quantity).sampling().value
    return Report(
        dataset.num_episodes, quantity.discount, quantity.horizon, logged, sample_size, estimates, warnings
    )
