"""Opening copies of the environment to train or evaluate in: in this process, in workers, or as a batch."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from coachlite.environments.factory import EnvFactory
from coachlite.environments.levels import is_bundled
from coachlite.environments.runner import Observer
from coachlite.environments.shared_state import independent_copies
from coachlite.environments.vector.copies import Borrowed, close_or_warn
from coachlite.environments.vector.first_episodes import BatchedEpisodes, SingleEpisodes
from coachlite.environments.vector.gym_vector import VectorGroups
from coachlite.environments.vector.restarts import RestartingCopies, Restarts
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.environments.vector.time_step import VectorEnvironment
from coachlite.environments.vector.workers import open_copies
from coachlite.environments.wrapper import RunPhase

log = logging.getLogger(__name__)

# The default number of environment copies in an evaluation: for an environment that passes `is_bundled`, and
# for a batched environment.
_BUNDLED_COPIES, _BATCHED_COPIES = 10, 100


def open_for_training(
    factory: EnvFactory, restarts: Restarts, groups: int, borrowed: Borrowed
) -> VectorEnvironment:
    """Opens the copies of the environment for training.

    With `env.batched`, the copies are divided among `groups` vector environments.
    """
    settings = factory.settings
    if settings.batched or settings.num_workers:
        # Close the existing environment first, since the new copies may need its port or licence.
        close_or_warn(borrowed.close)
    if settings.batched:
        if factory.display.window or factory.display.video_every:
            log.warning(
                "A batched environment is not shown while it trains. Use evaluate --render or --video."
            )
        return VectorGroups(factory, restarts, groups)
    copies = open_copies(factory, range(settings.num_envs), RunPhase.TRAIN, settings.num_workers, borrowed)
    if settings.max_restarts:
        return RestartingCopies(copies, settings, factory.seed, restarts)
    return SeededCopies(copies, settings, factory.seed)


@contextlib.contextmanager
def open_for_evaluation(
    factory: EnvFactory,
    restarts: Restarts,
    borrowed: Borrowed,
    *,
    num_episodes: int,
    num_envs: int | None,
    threads: int | None,
    in_turn: bool,
    deterministic: bool,
    beside_training: bool,
    observers: Sequence[Observer] = (),
) -> Iterator[SingleEpisodes | BatchedEpisodes]:
    """Opens the copies of the environment for an evaluation, and closes them on exit.

    `num_envs` is the value of `schedule.evaluation_envs`. With `in_turn`, one copy plays all the episodes.
    """
    settings, is_watched = factory.settings, factory.is_watched(0, RunPhase.TEST)
    in_turn = in_turn or is_watched
    can_borrow = factory.evaluates or not (beside_training or settings.evaluation_kwargs)
    # If the user's program had access to the existing environment, evaluate in that one. The program may have
    # modified it, and new copies would lack the modification.
    must_borrow = can_borrow and borrowed.env is not None and not borrowed.env._is_as_preset
    if settings.batched:
        usual = max(settings.num_envs, _BATCHED_COPIES)
    else:
        # A stochastic policy gets one copy by default. Its actions are drawn from a single random stream, so
        # they would depend on the number of copies.
        usual = _BUNDLED_COPIES if deterministic and not must_borrow and is_bundled(settings) else 1
    count = independent_copies(factory, 1 if in_turn else min(num_envs or usual, max(num_episodes, 1)))
    is_batched = settings.batched and not in_turn
    is_isolated = factory.needs_isolation and not (observers or is_watched or must_borrow)
    if is_batched or (is_isolated if can_borrow else factory.evaluation_index == 0):
        # Close the existing environment first, since the new copies may need its port or licence.
        close_or_warn(borrowed.close)
    if is_batched:
        with contextlib.closing(BatchedEpisodes(factory, count, restarts)) as batched:
            yield batched
        return
    workers = (0 if factory.cluster else settings.useful_workers(count, threads)) or int(is_isolated)
    copies = open_copies(factory, range(count), RunPhase.TEST, workers, borrowed if can_borrow else None)
    with SingleEpisodes(copies, count, restarts) as single:
        single.show_to(observers)
        yield single
