"""Signs that a log cannot support an estimate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coachlite.datasets.dataset import Dataset
from coachlite.experiments.estimates.features import MAX_WIDTH
from coachlite.experiments.estimates.fitted_q import Fit
from coachlite.experiments.estimates.quantity import Quantity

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


def unreliable(found: list[Caveat], *, has_wis: bool) -> set[str]:
    """The doubly robust estimate needs either sound weights or a sound model."""
    names = {name for caveat in found for name in caveat.spoils}
    return names | {"dr"} if "fqe" in names and ("wis" in names or not has_wis) else names
