"""What a trained policy would do at each step of a log, and how likely it is to do what the log did."""

from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax, ndtr

from coachlite.agents.agent import Agent
from coachlite.datasets.dataset import Dataset
from coachlite.datasets.encoding import ROUNDING
from coachlite.environments.spaces.actions import DiscreteActions
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    GaussianAction,
    Output,
    PointAction,
    Scores,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration

DRAWS = 8  # of a stochastic policy's action, in each state
ROWS_AT_ONCE = 256
# The share of a Gaussian's draws that may be clipped to the bounds, where they have no density.
MAX_CLIPPED = 0.01


class NoRatios(Exception):
    """Why importance sampling is not possible."""


class _Watching(Exploration):
    """Acts as evaluation does, and keeps the output that it acted on."""

    stochastic = False
    output: Output | None = None

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        self.output = output
        return output.sample(self.rng) if self.stochastic else output.greedy()


class TargetPolicy:
    def __init__(self, agent: Agent, dataset: Dataset, *, stochastic: bool, rng: np.random.Generator) -> None:
        self.agent, self.dataset, self.stochastic = agent, dataset, stochastic
        self.actions = agent.spaces.actions
        self._exploration = _Watching(None, self.actions, rng)
        self._exploration.stochastic = stochastic

    def draws(self, prefix: str = "") -> np.ndarray:
        """Its actions as [draw, step, ...], at each step or, with the prefix `next_`, after it."""
        draws = np.array(
            [
                np.concatenate([action for _, action in self._act(prefix)])
                for _ in range(DRAWS if self.stochastic else 1)
            ]
        )
        if self.actions.continuous:
            first = -self.actions.continuous.size
            draws[..., first:] = self._clip(draws[..., first:])
        return draws

    def ratios(self) -> np.ndarray:
        """For each step, the chance of its action under this policy, over that under the logged one."""
        steps, discrete = self.dataset.steps, isinstance(self.actions, DiscreteActions)
        if self.actions.kind == "hybrid":
            raise NoRatios("they are not worked out for actions with discrete and continuous parts")
        if "action_probability" not in steps:
            raise NoRatios(
                "they need each logged action's probability, and the log has no action_probability"
            )
        chances, clipped = [], 0.0
        for rows, action in self._act():
            output, logged = self._exploration.output, steps["action"][rows]
            if discrete and not self.stochastic:
                chances.append((action == logged).reshape(len(logged), -1).all(1))
            elif not self.stochastic or isinstance(output, PointAction):
                advice = "; try --stochastic" if isinstance(output, GaussianAction) else ""
                raise NoRatios(
                    f"importance sampling is undefined for a deterministic continuous policy{advice}"
                )
            elif isinstance(output, Scores):
                chances.append(_probability(output, logged))
            elif isinstance(output, GaussianAction):
                if not self.actions.unit_volume:
                    raise NoRatios("a dimension of the action has only one value, and so no density")
                # Another log may go beyond the bounds that the policy has from its own.
                is_possible = (np.abs(logged - self._clip(logged)) <= ROUNDING).all(1)
                chances.append(is_possible * _density(output, logged) / self.actions.unit_volume)
                clipped += self._clipped(output).sum() / len(steps["action"])
            else:
                raise NoRatios("this agent does not say how likely its actions are")
        if clipped > MAX_CLIPPED:
            raise NoRatios(
                f"{clipped:.0%} of the policy's actions are clipped to a bound, where they have no density"
            )
        return np.concatenate(chances) / steps["action_probability"].astype(float)

    def _act(self, prefix: str = "") -> Iterator[tuple[slice, np.ndarray]]:
        steps = self.dataset.steps
        for start in range(0, len(steps["action"]), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            observation, mask, measurements = [
                steps[prefix + name][rows] if name in steps else None
                for name in ("observation", "action_mask", "measurements")
            ]
            assert observation is not None
            inputs = PolicyInput(observation, mask, measurements, steps["episode_start"][rows] & (not prefix))
            yield rows, self.agent.act(inputs, self._exploration)[0]

    def _clip(self, action: np.ndarray) -> np.ndarray:
        values = self.actions.continuous
        return np.clip(action, *values.encode(np.reshape([values.low, values.high], (2, -1))))

    def _clipped(self, output: GaussianAction) -> np.ndarray:
        if isinstance(output, SquashedGaussianAction):
            return np.zeros(1)
        bounds = self.actions.encode(np.reshape([self.actions.low, self.actions.high], (2, 1, -1)))
        below, up_to = ndtr((bounds.astype(float) - output.mean) / np.exp(output.log_std))
        return 1 - (up_to - below).prod(1)


def _probability(output: Scores, action: np.ndarray) -> np.ndarray:
    scores = np.where(True if output.mask is None else output.mask, output.scores.astype(float), -np.inf)
    parts = np.split(scores, np.cumsum(output.actions.sizes)[:-1], 1)
    choices, rows = action.reshape(len(action), -1).T, np.arange(len(action))
    return np.exp(
        sum(log_softmax(part, 1)[rows, choice] for part, choice in zip(parts, choices, strict=True))
    )


def _density(output: GaussianAction, action: np.ndarray) -> np.ndarray:
    draw, stretch = action.astype(float), 1.0
    if isinstance(output, SquashedGaussianAction):
        inside = np.clip(draw, -1 + 6e-8, 1 - 6e-8)  # as near to the bounds as a float32 can be
        draw, stretch = np.arctanh(inside), 1 - inside**2
    deviation = np.exp(output.log_std.astype(float))
    normal = np.exp(-0.5 * ((draw - output.mean) / deviation) ** 2) / (deviation * np.sqrt(2 * np.pi))
    return (normal / stretch).prod(1)
