"""How many episodes a verdict plays, and how long it may take."""

from typing import NamedTuple

import numpy as np

LONG_EPISODE = 1000  # steps. Its return sums so many rewards that two such episodes can decide
_PLAYERS = 4  # the policy, random play, the constant that was searched for, and the policy's typical action
_USUAL_CANDIDATES, _FEWEST_CANDIDATES = 24, 12
_SHORTEST_STRETCH = 100  # steps
_CHEAP_STEP_SECONDS = 5e-4


class VerdictSize(NamedTuple):
    judged: int  # episodes that each player plays
    candidates: int  # constant actions that the search tries
    tries: int  # episodes for each candidate
    stretch: int | None = None  # the steps after which those are cut, where whole ones would take too long


def usual_episodes(steps_trained: float, length: float) -> int:
    """In all. They follow from step counts, so that a seeded run repeats its verdict."""
    steps = max(0.03 * steps_trained, min(0.15 * steps_trained, 15_000))
    return int(np.clip(steps / length, 56, 1000))


def fewest_episodes(length: float) -> int:
    searched = 2 if length >= LONG_EPISODE else _FEWEST_CANDIDATES
    return _PLAYERS * _fewest_judged(length) + searched


def _fewest_judged(length: float) -> int:
    return 2 if length >= LONG_EPISODE else 4


def most_seconds(run_seconds: float, step_seconds: float) -> float:
    """For the smallest verdict of a run with no budget. Cheap steps get more, as a year takes seconds."""
    return max(usual_seconds(run_seconds), 40.0 if step_seconds < _CHEAP_STEP_SECONDS else 0)


def usual_seconds(run_seconds: float) -> float:
    return max(0.2 * run_seconds, 4.0)


def size_of(episodes: int, length: float, candidates_needed: int) -> VerdictSize:
    """Shares out `episodes`, which are at least `fewest_episodes`."""
    judged = int(np.clip(episodes // 7, _fewest_judged(length), 100))
    searched = episodes - _PLAYERS * judged
    candidates = min(candidates_needed, max(searched // 2, _USUAL_CANDIDATES))
    if searched < min(candidates, _FEWEST_CANDIDATES):
        steps = max(searched - judged, 0.5) * length  # since doing nothing then plays whole episodes too
        return VerdictSize(judged, candidates, 1, max(int(steps / candidates), _SHORTEST_STRETCH))
    candidates = min(candidates, searched)
    return VerdictSize(judged, candidates, min(searched // candidates, judged))
