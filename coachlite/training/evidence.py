"""Statistics and samples of the training transitions, so that `diagnose` need not run the environment."""

import itertools
from typing import Any

import numpy as np

from coachlite.config.env import FilterSettings
from coachlite.memories.minibatches import AUTORESET, Columns, joined, transitions_of

EXCERPT_STEPS = 1024
_MOST_COPIES, _MOST_EXCERPTS, _MOST_ENTRIES = 4, 12, 64
# An action of at least this magnitude counts as being at its bound, since tanh never quite reaches 1.
_NEAR_BOUND = 0.99
# Steps are buffered up to this many rows or bytes, since NumPy is slow when it is called on a few rows.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 500_000
_MANY_ENVIRONMENTS = 128
_COLUMNS = "observation", "action", "reward", "terminated", "truncated"


class Evidence:
    """Keeps totals over all transitions, and samples of consecutive steps from the first few environments.

    The arrays that `add` takes have the shape [time, environment, ...].
    """

    def __init__(self, num_envs: int, discount: float, filters: FilterSettings, actions: Any) -> None:
        self.counts, self.excerpts = Counts(), Excerpts()
        self._returns = DiscountedReturns(num_envs, discount)
        self._filtered = filters.learned_rewards
        self._has_bounds = getattr(actions, "is_bounded", False)
        self._choices = len(getattr(actions, "sizes", ()))  # a hybrid action's discrete entries come first
        # Since the last call of `signals`: how many continuous action values were at a bound, and how many
        # there were in all.
        self._at_bounds = self._actions = 0
        self._waiting: list[Columns] = []
        self._waiting_rows = 0

    def add(self, steps: Columns) -> None:
        resets = steps[AUTORESET] if AUTORESET in steps else np.zeros(steps["reward"].shape, bool)
        self._waiting.append({name: steps[name] for name in _COLUMNS} | {AUTORESET: resets})
        self._waiting_rows += resets.size
        row_bytes = steps["observation"].nbytes // resets.size
        if self._waiting_rows >= min(_ROWS_AT_ONCE, _BYTES_AT_ONCE / row_bytes):
            self._take_in()

    def signals(self) -> dict[str, float]:
        """Returns statistics of the transitions that were added since the last call."""
        self._take_in()
        signals = self._returns.signals()
        if self._actions:
            signals["actions_at_bounds"] = self._at_bounds / self._actions
        self._at_bounds = self._actions = 0
        return signals

    def _take_in(self) -> None:
        if not self._waiting:
            return
        steps, self._waiting, self._waiting_rows = joined(self._waiting), [], 0
        self.excerpts.add(steps)
        self._returns.add(self._filtered(steps["reward"]), steps)
        # If no step is an automatic reset, drop the `AUTORESET` column. `transitions_of` then has nothing to
        # filter out, and copies no array.
        if not steps[AUTORESET].any():
            steps = {name: steps[name] for name in _COLUMNS}
        self.counts.add(steps)
        if self._has_bounds:
            actions = transitions_of(steps["action"], steps)[:, self._choices :]
            self._at_bounds += int(np.count_nonzero(np.abs(actions) >= _NEAR_BOUND))
            self._actions += actions.size

    def get_state(self) -> dict[str, Any]:
        """Returns the state, including the buffered steps as they are.

        Adding those steps to the sums now would make the rounding depend on when checkpoints are saved.
        """
        return {name: dict(vars(part)) for name, part in self._parts().items()} | {
            "actions_at_bounds": [self._at_bounds, self._actions],
            "waiting": [joined(self._waiting)] if self._waiting else [],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            vars(part).update(state[name])
        self._at_bounds, self._actions = state["actions_at_bounds"]
        self._waiting = state["waiting"]
        self._waiting_rows = sum(steps["reward"].size for steps in self._waiting)

    def _parts(self) -> dict[str, Any]:
        return {"counts": self.counts, "excerpts": self.excerpts, "returns": self._returns}


class Counts:
    """Totals over all of a run's transitions.

    Checkpoints store the attributes by name, so renaming one needs a migration. The same holds for
    `Excerpts` and `DiscountedReturns`.
    """

    def __init__(self) -> None:
        self.steps = self.terminations = self.episodes = 0
        self.usual_reward = 0.0  # the median of the first batch of rewards
        self.other_rewards = 0
        # The largest absolute value of any reward.
        self.largest_reward = 0.0
        # The observation, if all observations so far have been identical. Otherwise None.
        self.only_observation: np.ndarray | None = None

    def add(self, steps: Columns) -> None:
        if not len(rewards := transitions_of(steps["reward"], steps)):
            return
        if not self.steps:
            self.usual_reward = float(np.sort(rewards)[len(rewards) // 2])
            self.only_observation = transitions_of(steps["observation"], steps)[0].copy()
        only = self.only_observation
        if only is not None and (transitions_of(steps["observation"], steps) != only).any():
            self.only_observation = None
        self.steps += len(rewards)
        self.other_rewards += int(np.count_nonzero(rewards != self.usual_reward))
        self.largest_reward = max(self.largest_reward, float(np.abs(rewards).max()))
        self.terminations += int(np.count_nonzero(steps["terminated"]))
        self.episodes += int(np.count_nonzero(steps["terminated"] | steps["truncated"]))


class Excerpts:
    """Keeps sequences of consecutive steps: the latest one, and earlier ones spaced evenly over the run."""

    def __init__(self) -> None:
        self.earlier: list[Columns] = []
        self.latest: Columns = {}  # the newest steps: always fewer than 2 * EXCERPT_STEPS
        # `passed` counts the sequences of EXCERPT_STEPS steps that have left `latest`. `earlier` keeps one in
        # every `stride` of them.
        self.passed, self.stride = 0, 1

    def add(self, steps: Columns) -> None:
        kept = {name: column[:, :_MOST_COPIES] for name, column in steps.items()}
        time, copies = kept["reward"].shape
        kept["action"] = kept["action"].reshape(time, copies, -1)[..., :_MOST_ENTRIES]
        # A large observation would take too much space, and keeping only some of its features is useless.
        if kept["observation"].shape[2] > _MOST_ENTRIES:
            del kept["observation"]
        latest = joined([self.latest, kept] if self.latest else [kept])
        while len(latest["reward"]) >= 2 * EXCERPT_STEPS:
            if self.passed % self.stride == 0:
                excerpt = {name: column[:EXCERPT_STEPS].copy() for name, column in latest.items()}
                self.earlier = [*self.earlier, excerpt]
            if len(self.earlier) * copies > _MOST_EXCERPTS:
                self.earlier, self.stride = self.earlier[::2], 2 * self.stride
            self.passed += 1
            latest = {name: column[EXCERPT_STEPS:] for name, column in latest.items()}
        self.latest = latest


class DiscountedReturns:
    """Computes the mean discounted return from each step, over the episodes that have ended.

    If a time limit ends an episode, the mean itself stands in for the missing rewards, just as a critic
    bootstraps. The result can therefore be compared with the critic's predicted value.
    """

    def __init__(self, num_envs: int, discount: float) -> None:
        self.discount = discount
        self.ages = np.zeros(num_envs, np.int64)
        # `under_way` is for each environment's current episode, and `ended` is for the finished episodes.
        # Each holds two sums over steps. The first adds up the returns. The second adds up the fraction of
        # each return's discounted horizon that was observed, which is below 1 if the episode was truncated.
        self.under_way, self.ended = np.zeros((2, num_envs)), np.zeros(2)

    def add(self, rewards: np.ndarray, steps: Columns) -> None:
        is_step, discount = ~steps[AUTORESET], self.discount
        ends = steps["terminated"] | steps["truncated"]
        taken = self.ages + _accumulated(np.add, is_step.astype(np.int64))
        at_last_end = _accumulated(np.maximum, taken * ends)
        self.ages = taken[-1] - at_last_end[-1]
        has_ended = taken <= at_last_end[-1]
        taken[1:] -= at_last_end[:-1]
        # A reward counts towards the return from its own step and from every earlier step of its episode. Its
        # total weight is therefore the geometric series 1 + discount + discount**2 + ...
        weight = is_step * (taken if discount == 1 else (1 - discount**taken) / (1 - discount))
        terms = weight * np.stack([rewards, 1 - discount * ~steps["terminated"]])
        is_over, of_ended = ends.any(0), (terms * has_ended).sum(1)
        self.ended = self.ended + (of_ended + self.under_way * is_over).sum(1)
        self.under_way = self.under_way * ~is_over + (terms * ~has_ended).sum(1)

    def signals(self) -> dict[str, float]:
        (returns, seen), self.ended = self.ended.tolist(), np.zeros(2)
        return {"discounted_return": returns / seen} if seen else {}


def _accumulated(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Accumulates an array of [time, environment] over time, in place."""
    if values.shape[1] < _MANY_ENVIRONMENTS:
        return operation.accumulate(values, 0, out=values)
    # NumPy accumulates one column at a time, so a loop over the rows is several times faster here.
    for previous, row in itertools.pairwise(values):
        operation(previous, row, out=row)
    return values
