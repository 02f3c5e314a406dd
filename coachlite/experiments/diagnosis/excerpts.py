"""Statistics of the transitions that training kept. An excerpt is consecutive steps of one copy."""

import numpy as np

from coachlite.experiments.diagnosis.record import CannotTell
from coachlite.memories.minibatches import Columns

LEAST_GAIN = 0.01  # the share of an outcome's variance that an informative observation explains
_LEAST_EVENTS = 100  # the regression needs this many unusual rewards or terminations
_STEPS_AHEAD = 4, 16, 64  # rewards are also summed over this many steps
_HIDDEN = 64  # the number of random features
_MOST_PRODUCTS = 128  # the limit on features that multiply an observation's entry by an action's
_MOST_CHOICES = 8  # a discrete action with up to this many choices is one-hot encoded
_FOLDS, _BLOCK = 2, 128  # cross-validation's folds, and the consecutive rows that stay in one fold
_RIDGES = 1e-3, 0.1, 1.0  # the ridge penalties that are tried, per row


def observation_gain(excerpts: list[Columns]) -> tuple[float, int]:
    """The share of variance that the observation explains beyond the action, and the number of steps used.

    The outcome is the reward, a sum of rewards or a termination, whichever gives the largest share.
    """
    if "observation" not in excerpts[0]:
        raise CannotTell("the observation varies, but has too many entries to be tested against the rewards")
    observation, action, reward, terminated = (
        np.concatenate([each[name] for each in excerpts])
        for name in ("observation", "action", "reward", "terminated")
    )
    usual = np.median(reward)
    is_paid, costly_ending = reward != usual, terminated & (usual != 0)
    events = np.count_nonzero(is_paid | costly_ending)
    if events < _LEAST_EVENTS or len(observation) < max(2000, 100 * observation.shape[1]):
        raise CannotTell("too few steps and rewards are on record to test the observation against")
    outcomes = np.column_stack([np.concatenate([_outcomes(each) for each in excerpts]), costly_ending])
    gain = _gain(observation, action, outcomes)
    # The observation may predict the size of a sparse reward, though not when it comes.
    if gain < LEAST_GAIN and _LEAST_EVENTS <= is_paid.sum() < len(reward) / 4:
        gain = max(gain, _gain(observation[is_paid], action[is_paid], reward[is_paid, None]))
    return gain, len(observation)


def _gain(observation: np.ndarray, action: np.ndarray, outcomes: np.ndarray) -> float:
    """Tries a linear regression first, and adds random features if that gains too little."""
    seen, done, outcomes = _standardized(observation), _action_features(action), _standardized(outcomes)
    without = np.minimum(_unexplained(done, outcomes), np.square(outcomes).mean(0))
    if (gain := (without - _unexplained(np.hstack([done, seen]), outcomes)).max()) >= LEAST_GAIN:
        return float(gain)
    rng = np.random.default_rng(0)
    by_action = np.hstack([done, _hidden(done, rng)])
    products = seen[:, :, None] * done[:, None, : max(_MOST_PRODUCTS // seen.shape[1], 1)]
    added = seen, np.abs(seen), products.reshape(len(seen), -1), _hidden(np.hstack([seen, done]), rng)
    without = np.minimum(without, _unexplained(by_action, outcomes))
    return float((without - _unexplained(np.hstack([by_action, *added]), outcomes)).max())


def _outcomes(steps: Columns) -> np.ndarray:
    """For each step its reward, and the sums over each of `_STEPS_AHEAD` within its episode."""
    time = np.arange(len(steps["reward"]))
    stop = np.minimum(_next_of(steps["terminated"] | steps["truncated"]) + 1, len(time))
    sums = np.append(0, np.cumsum(steps["reward"], dtype=np.float64))
    later = (sums[np.minimum(time + ahead, stop)] - sums[time] for ahead in _STEPS_AHEAD)
    return np.stack([steps["reward"], *later], 1)


def _next_of(flags: np.ndarray) -> np.ndarray:
    """For each step, the index of the first flagged step from there on, or else `len(flags)`."""
    return np.minimum.accumulate(np.where(flags, np.arange(len(flags)), len(flags))[::-1])[::-1]


def _standardized(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(0, dtype=np.float64)
    return (centred / np.where(np.ptp(columns, axis=0) > 0, centred.std(0), np.inf)).clip(-10, 10)


def _action_features(action: np.ndarray) -> np.ndarray:
    if action.dtype.kind != "f" and action.shape[1] == 1 and action.max() < _MOST_CHOICES:
        return _standardized(np.eye(action.max() + 1)[action[:, 0]])
    return _standardized(action)


def _hidden(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    weights = rng.standard_normal((inputs.shape[1], _HIDDEN)) / np.sqrt(inputs.shape[1])
    return np.maximum(inputs @ weights + rng.uniform(-1, 1, _HIDDEN), 0)


def _unexplained(features: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Each outcome's cross-validated mean squared error. Folds take blocks, as adjacent rows are alike."""
    features = features - features.mean(0)
    folds = np.arange(len(features)) // min(_BLOCK, len(features) // 16) % _FOLDS
    errors = np.zeros((len(_RIDGES), outcomes.shape[1]))
    for fold in range(_FOLDS):
        known, unseen = features[folds != fold], features[folds == fold]
        gram, moments = known.T @ known, known.T @ outcomes[folds != fold]
        for row, ridge in enumerate(_RIDGES):
            weights = np.linalg.solve(gram + ridge * len(known) * np.eye(len(gram)), moments)
            errors[row] += np.square(unseen @ weights - outcomes[folds == fold]).sum(0)
    return errors.min(0) / len(features)


def reward_delay(excerpts: list[Columns], *, fixed_length: bool) -> int:
    """The steps from an action to the reward that it may have earned, or 0 if nothing shows a delay."""
    return max(_wait_for_reward(excerpts, fixed_length), _lag_of_reward(excerpts))


def _wait_for_reward(excerpts: list[Columns], fixed_length: bool) -> int:
    """The median wait for a reward other than the usual one."""
    rewards = np.concatenate([each["reward"] for each in excerpts]).astype(np.float64)
    ends = [each["terminated"] | each["truncated"] for each in excerpts]
    usual = np.median(rewards)
    sizes = np.abs(rewards - usual)
    # A long wait for a penalty means that the policy avoids it, so penalties do not count as delayed.
    # The exception is a penalty at the end of an episode of fixed length.
    is_awaited = (rewards > usual) | (np.concatenate(ends) & fixed_length)
    if np.count_nonzero(sizes) < 3 or sizes[is_awaited].sum() < sizes.sum() / 3:
        return 0
    sizes.sort()
    # If many steps have a small reward, ignore the smallest rewards, up to a fifth of the total.
    ignored = 0.2 * sizes.sum() if np.count_nonzero(sizes) > len(sizes) / 4 else 0
    least = sizes[np.searchsorted(np.cumsum(sizes), ignored, side="right")]
    waits = []
    for steps, is_end in zip(excerpts, ends, strict=True):
        # Where no reward follows, this gives the excerpt's end, which understates the wait.
        paid = _next_of(np.abs(steps["reward"] - usual) >= least)
        waits.append((paid - np.arange(len(paid))) * (paid <= _next_of(is_end)))
    return int(np.median(np.concatenate(waits)))


def _lag_of_reward(excerpts: list[Columns]) -> int:
    """For rewards that come at every step: the first lag at which they clearly correlate with actions."""
    steps = [each for each in excerpts if len(each["reward"]) >= 256]
    if not steps:
        return 0
    lengths = [len(each["reward"]) for each in steps]
    lags, size = min(lengths) // 2, 2 * max(lengths)
    spectrum = np.zeros((), complex)
    for each in steps:
        action, reward = _standardized(each["action"]), _standardized(each["reward"][:, None])
        spectrum = spectrum + np.fft.rfft(action, size, 0).conj() * np.fft.rfft(reward, size, 0)
    correlation = np.abs(np.fft.irfft(spectrum, size, 0)[:lags]).max(1) / sum(lengths)
    if correlation.max() < max(0.1, 8 * np.median(correlation)):
        return 0
    return int(np.argmax(correlation >= correlation.max() / 4))
