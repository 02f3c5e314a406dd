"""Running statistics that standardise observations and scale rewards.

The results do not depend on the environment's units, because no constant here has units. The exceptions are
the `Absolute...` classes, which serve runs with `normalization: absolute`.
"""

import math
from typing import Any

import numpy as np

from coachlite.environments.spaces.observations import Observations, scaled
from coachlite.memories.minibatches import AUTORESET, transitions_of

CLIP = 10.0  # standardised values are clipped to this many standard deviations
LARGEST_RETURN = 5.0  # rewards are scaled so that no recent discounted return is larger than this
# The reward scaler's running return is not reset at time limits, so its discount must stay below 1.
_LONGEST_DISCOUNT = 0.999
_EPSILON = 1e-8
# The reward statistics give more weight to recent steps. Early random play can have rewards a hundred times
# as large as a good policy's, and at that scale later gains would be too small to learn from. Observation
# statistics weigh all steps equally, because a policy would otherwise have to keep adapting to a moving mean.
_REWARD_RECENCY = 3


def standardized(xp: Any, values: Any, centre: Any, scale: Any) -> Any:
    """Centres, scales and clips `values`. `xp` is `numpy` when acting, and `tensorflow` in a graph."""
    return xp.minimum(xp.maximum((values - centre) * scale, -CLIP), CLIP)


class RunningMoments:
    """A running mean and variance, updated one batch at a time (Chan, Golub and LeVeque, 1979).

    An entry that has not varied yet is standardised to 0. Entries marked `unchanged` are not standardised.
    With `sparse`, an entry's variance is divided by the fraction of rows in which the entry is not 0. A rare
    value, such as a contact force, is then standardised to about 1.
    """

    def __init__(
        self, shape: tuple[int, ...], unchanged: np.ndarray | None = None, *, sparse: bool = False
    ) -> None:
        self.unchanged = np.zeros(shape, bool) if unchanged is None else unchanged
        state = {"count": 0, "mean": np.zeros(shape), "variance": np.zeros(shape)}
        self.set_state(state | {"zero_share": np.zeros(shape) if sparse else None})

    def update(self, rows: np.ndarray, recency: float = 0.0) -> None:
        """Adds rows to the statistics. The nth row ever seen gets a weight proportional to n ** `recency`."""
        rows = rows.astype(np.float64)
        count = self.count + len(rows)
        share = 1 - (self.count / count) ** (1 + recency) if recency else len(rows) / count
        shift = rows.mean(0) - self.mean
        variance = (1 - share) * self.variance + share * rows.var(0) + share * (1 - share) * shift**2
        moved = {"mean": self.mean + share * shift, "variance": variance}
        if self.zero_share is not None:
            moved["zero_share"] = self.zero_share + share * ((rows == 0).mean(0) - self.zero_share)
        if self.frozen is not None:
            moved = {name: np.where(self.frozen, getattr(self, name), new) for name, new in moved.items()}
        self.set_state(moved | {"count": count, "frozen": self.frozen})

    def freeze(self) -> None:
        """Stops updating the statistics of every entry whose variance is above 0.

        A pretrained policy depends on the scale that those entries have now.
        """
        self.frozen: Any = self.variance > 0

    def snapshot(self) -> "RunningMoments":
        """Returns a shallow copy, which later updates cannot change because they replace the arrays."""
        copy = object.__new__(type(self))  # several times faster than `copy.copy`
        vars(copy).update(vars(self))
        return copy

    def standardize(self, values: Any, xp: Any = np) -> Any:
        return standardized(xp, values, self.centre, self.scale)

    @property
    def deviation(self) -> np.ndarray:
        if self.zero_share is None:
            return np.sqrt(self.variance)
        return np.sqrt(self.variance / np.where(self.zero_share < 1, 1 - self.zero_share, 1))

    def get_state(self) -> dict[str, Any]:
        names = ("count", "mean", "variance", "unchanged", "frozen", "zero_share")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]
        self.unchanged = state.get("unchanged", self.unchanged)
        self.frozen, self.zero_share = state.get("frozen"), state.get("zero_share")
        self.centre = np.where(self.unchanged, 0, self.mean).astype(np.float32)
        self.scale = np.where(self.unchanged, 1, _reciprocal(self.deviation)).astype(np.float32)


class AbsoluteMoments(RunningMoments):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.set_state({"count": 0, "mean": np.zeros(shape), "variance": np.ones(shape)})

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.variance + _EPSILON)


def running_moments(normalization: str, shape: tuple[int, ...]) -> RunningMoments:
    return AbsoluteMoments(shape) if normalization == "absolute" else RunningMoments(shape)


def network_input(encoded: np.ndarray, normalizer: RunningMoments | None) -> np.ndarray:
    return normalizer.standardize(scaled(encoded)) if normalizer else scaled(encoded)


def ordinary_moments(normalization: str, observations: Observations, sparse: bool) -> RunningMoments:
    """Returns the statistics for the parts of an observation that are not sets.

    Parts that hold only 0 and 1 are not standardised. Neither are images, if a torso such as a CNN reads them
    and the observation also has other parts.
    """
    shape = (observations.ordinary_size,)
    if normalization == "absolute":
        return AbsoluteMoments(shape)
    keeps_images = observations.framed and observations.dtype is not np.uint8
    unchanged = np.zeros(shape, bool)
    for part, span in observations.spans:
        unchanged[span] = part["path"] in observations.flags or (keeps_images and part["kind"] == "image")
    return RunningMoments(shape, unchanged, sparse=sparse)


class RewardScaler:
    """Divides rewards by the root mean square of the discounted return, so that values are near 1.

    That alone would make rare rewards huge, so the divisor has two lower limits. The first is the largest
    reward, so that TD errors stay within the Huber loss's threshold. The second is a fifth of the largest
    return (Lee et al., 2025). The root mean square and both limits give more weight to recent steps.
    """

    def __init__(self, num_envs: int, discount: float) -> None:
        self.discount = min(discount, _LONGEST_DISCOUNT)
        self.moments = RunningMoments(())
        self._returns = np.zeros(num_envs)
        self._least_unit = 0.0

    def update(self, rewards: np.ndarray, steps: dict[str, np.ndarray]) -> None:
        """Adds steps to the statistics. `rewards` and the columns of `steps` are [time, environment]."""
        returns = np.empty(rewards.shape)
        # The running return continues past a time limit, as a bootstrapped value estimate does.
        carried = self.discount * ~steps["terminated"]
        if (resets := steps.get(AUTORESET)) is not None:
            carried[resets] = 1
        for t in range(len(rewards)):
            returns[t] = self._returns + rewards[t]
            self._returns = carried[t] * returns[t]
        if not len(returns := transitions_of(returns, steps)):
            return
        before = self.moments.count
        self.moments.update(returns, _REWARD_RECENCY)
        faded = self._least_unit * (before / self.moments.count) ** (_REWARD_RECENCY / 2)
        self._least_unit = max(
            faded, float(np.abs(rewards).max()), float(np.abs(returns).max()) / LARGEST_RETURN
        )

    @property
    def unit(self) -> float:
        """The raw reward that is scaled to 1. It is 0 until the first non-zero reward."""
        return max(math.sqrt(self.moments.variance + self.moments.mean**2), self._least_unit)

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        # `self.unit` is 0 until a reward has been earned, but hindsight replay can relabel a transition with
        # a non-zero reward before then. In that case, scale by the largest of the given rewards.
        unit = self.unit or float(np.abs(rewards).max())
        return rewards * np.float32(_reciprocal(unit))

    def get_state(self) -> dict[str, Any]:
        return {"moments": self.moments.get_state(), "returns": self._returns, "least_unit": self._least_unit}

    def set_state(self, state: dict[str, Any]) -> None:
        self.take_scale(state)
        self._returns = state["returns"]

    def take_scale(self, state: dict[str, Any]) -> None:
        """Loads another run's reward scale, without the running returns of that run's unfinished episodes."""
        self.moments.set_state(state["moments"])
        self._least_unit = state["least_unit"]


class AbsoluteRewardScaler(RewardScaler):
    """Divides rewards by the discounted return's standard deviation, and clips (Engstrom et al., 2020)."""

    def __init__(self, num_envs: int, discount: float) -> None:
        super().__init__(num_envs, discount)
        self.discount = discount
        self.moments = AbsoluteMoments(())

    def update(self, rewards: np.ndarray, steps: dict[str, np.ndarray]) -> None:
        returns = np.empty(rewards.shape)
        carried = self.discount * ~steps["episode_start"]
        for t in range(len(rewards)):
            returns[t] = self._returns = carried[t] * self._returns + rewards[t]
        if len(returns := transitions_of(returns, steps)):
            self.moments.update(returns)

    @property
    def unit(self) -> float:
        return float(self.moments.deviation)

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return np.clip(rewards * self.moments.scale, -CLIP, CLIP)


def _reciprocal(spread: Any) -> np.ndarray:
    """Returns 1 / spread, or 0 where `spread` is too small for float32."""
    is_usable = spread >= np.finfo(np.float32).tiny
    return is_usable / np.where(is_usable, spread, 1)
