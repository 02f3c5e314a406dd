"""Signs that a log cannot support an estimate."""

from collections.abc import Iterator

import numpy as np

from coachlite.datasets.dataset import Dataset
from coachlite.experiments.estimates.features import MAX_WIDTH
from coachlite.experiments.estimates.fitted_q import Fit
from coachlite.experiments.estimates.quantity import Quantity

MIN_SAMPLE_SIZE = 30
MAX_UNTRIED = 0.05
STATES_ASKED, STATES_SEARCHED, NEIGHBOURS = 300, 50_000, 100
NEAR_ACTION = 0.25  # root mean square, in agents' units


def about_the_log(dataset: Dataset, quantity: Quantity) -> Iterator[str]:
    if dataset.num_episodes < MIN_SAMPLE_SIZE:
        yield f"With only {dataset.num_episodes} episodes, the intervals themselves are uncertain."
    if early := int((dataset.steps["truncated"] & (dataset.time + 1 < (quantity.horizon or np.inf))).sum()):
        yield (
            f"{early:,} of the {dataset.num_episodes:,} episodes were cut off early. They are taken to have "
            "gone on as the others did, which is wrong if how they were going decided the cut. "
            "A shorter --horizon needs less of that."
        )
    if (width := dataset.spaces.observations.shape[0]) > MAX_WIDTH:
        yield (
            f"fqe sees only a random projection of each observation's {width:,} numbers, which may hide what "
            "matters."
        )


def about_the_weights(ratios: np.ndarray, sample_size: float, episodes: int) -> Iterator[str]:
    if sample_size < min(MIN_SAMPLE_SIZE, episodes / 2):
        yield (
            f"The effective sample size is {sample_size:.1f} of {episodes:,} episodes, as the policy seldom "
            "acts as the log did for long. Do not rely on wis; dr then says little more than fqe."
        )
    # The ratios' expectation is 1 if the probabilities are right and allow all that the policy does.
    if abs(ratios.mean() - 1) > 0.02 + 4 * ratios.std() / np.sqrt(len(ratios)):
        yield (
            f"The probability ratios average {ratios.mean():.2f} instead of 1. Either the logged "
            "probabilities are wrong, or the logged policy could not take some of this policy's actions. "
            "wis and dr are biased."
        )


def about_the_actions(
    dataset: Dataset, observations: np.ndarray, chosen: np.ndarray, rng: np.random.Generator
) -> Iterator[str]:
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
        yield (
            f"In {share:.0%} of the logged states, the policy takes an action that the log never took there "
            "or nearby. What such actions earn is a guess, which the intervals do not allow for."
        )


def about_the_fit(fit: Fit, dataset: Dataset, quantity: Quantity) -> Iterator[str]:
    value, rewards = fit.estimate.value, dataset.steps["reward"]
    steps = min(float(quantity.discounted_steps(quantity.horizon or np.inf)), 1e9)
    lowest, highest = min(rewards.min(), 0) * steps, max(rewards.max(), 0) * steps
    slack = 0.1 * np.abs(dataset.returns(quantity.discount)).mean()
    if not lowest - slack <= value <= highest + slack:
        yield (
            f"fqe diverged: the logged rewards allow only returns from {lowest:.4g} to {highest:.4g}. dr "
            "builds on it."
        )
    elif abs(value - fit.earlier_value) > max(slack, 0.1 * abs(value)):
        yield (
            f"fqe has not settled: it moved from {fit.earlier_value:.4g} to {value:.4g} in the last third of "
            "its fit, and dr builds on it. A lower --discount or a --horizon may help."
        )
