"""Running statistics that standardise observations and scale rewards.

No constant here is in the environment's units, so a change of units changes nothing that a network sees.
The classes named `Absolute` are the exception: they serve runs with `normalization: absolute`.
"""

import math
from typing import Any

import numpy as np

from coachlite.environments.spaces.observations import Observations, scaled
from coachlite.memories.minibatches import AUTORESET, transitions_of

CLIP = 10.0  # deviations
LARGEST_RETURN = 5.0  # once it is scaled
_LONGEST_DISCOUNT = 0.999  # a return that runs on past time limits must stay finite
_EPSILON = 1e-8
# Recent rewards weigh more. Early random play can lose a hundred times what a good policy does, and at that
# scale later gains would be too small to learn from. Observations are weighted evenly, or a policy would have
# to keep up with their moving mean.
_REWARD_RECENCY = 3


def standardized(xp: Any, values: Any, centre: Any, scale: Any) -> Any:
    """`xp` is `numpy` for acting, and `tensorflow` in a graph."""
    return xp.minimum(xp.maximum((values - centre) * scale, -CLIP), CLIP)


class RunningMoments:
    """Mean and variance, merged a batch at a time (Chan, Golub and LeVeque, 1979).

    An entry that has not varied yet is standardised to 0, and those marked `unchanged` pass as they are.
    With `sparse`, the variance is shared among only the rows in which the entry is not 0, so that a rare
    value such as a contact force comes out near 1, as a flag does.
    """

    def __init__(
        self, shape: tuple[int, ...], unchanged: np.ndarray | None = None, *, sparse: bool = False
    ) -> None:
        self.unchanged = np.zeros(shape, bool) if unchanged is None else unchanged
        state = {"count": 0, "mean": np.zeros(shape), "variance": np.zeros(shape)}
        self.set_state(state | {"zero_share": np.zeros(shape) if sparse else None})

    def update(self, rows: np.ndarray, recency: float = 0.0) -> None:
        """A row's weight grows with its number to the power of `recency`."""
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
        """Fixes the statistics of the entries that have varied, since a pretrained policy depends on them."""
        self.frozen: Any = self.variance > 0

    def snapshot(self) -> "RunningMoments":
        """A shallow copy is enough, since an update replaces the arrays and never writes into them."""
        copy = object.__new__(type(self))  # several times quicker than `copy.copy`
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
    """Flags are not standardised, and nor is an image that a torso takes beside other parts."""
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

    Where rewards are rare, that would make them huge. So the divisor is also at least the largest reward,
    which keeps its error within Huber's threshold, and a fifth of the largest return (Lee et al., 2025).
    Later steps weigh more in all three.
    """

    def __init__(self, num_envs: int, discount: float) -> None:
        self.discount = min(discount, _LONGEST_DISCOUNT)
        self.moments = RunningMoments(())
        self._returns = np.zeros(num_envs)
        self._least_unit = 0.0

    def update(self, rewards: np.ndarray, steps: dict[str, np.ndarray]) -> None:
        """`rewards` and the columns of `steps` are [time, environment]."""
        returns = np.empty(rewards.shape)
        carried = self.discount * ~steps["terminated"]  # values run on past a time limit too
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
        """The reward that is learned as 1, or 0 while there has been none."""
        return max(math.sqrt(self.moments.variance + self.moments.mean**2), self._least_unit)

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        unit = self.unit or float(np.abs(rewards).max())  # hindsight finds rewards before any is earned
        return rewards * np.float32(_reciprocal(unit))

    def get_state(self) -> dict[str, Any]:
        return {"moments": self.moments.get_state(), "returns": self._returns, "least_unit": self._least_unit}

    def set_state(self, state: dict[str, Any]) -> None:
        self.take_scale(state)
        self._returns = state["returns"]

    def take_scale(self, state: dict[str, Any]) -> None:
        """Takes another run's scale, but not the returns of its unfinished episodes."""
        self.moments.set_state(state["moments"])
        self._least_unit = state["least_unit"]


class AbsoluteRewardScaler(RewardScaler):
    """Divides rewards by the deviation of the discounted return, and clips them (Engstrom et al., 2020)."""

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
    """1 / spread, or 0 where the spread is too small for float32."""
    is_held = spread >= np.finfo(np.float32).tiny
    return is_held / np.where(is_held, spread, 1)
