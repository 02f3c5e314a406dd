"""The settings of the environment under which another run's policy plays as a baseline."""

import sys
from collections.abc import Sequence
from typing import Any

import gymnasium

from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError

# These change neither what a policy sees nor what its actions do.
_UNSEEN_WRAPPERS = (
    gymnasium.RewardWrapper,
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.RecordEpisodeStatistics,
)


def own_frame_skip(name: str, frame_skip: int | None, env: Any) -> dict[str, int]:
    """The changes to `env` that give a baseline its `frame_skip`, in episodes of as many frames."""
    if frame_skip is None or frame_skip == env.frame_skip:
        return {}
    steps, rest = divmod((env.max_episode_steps or 0) * env.frame_skip, frame_skip)
    if env.batched or env.action_selects is not None:
        raise PresetError(f"The baseline {name} has env.frame_skip {frame_skip}, which this env cannot have.")
    if rest:
        raise PresetError(
            f"The baseline {name} has env.frame_skip {frame_skip}, so its episodes cannot be as long as the "
            f"policy's. Add --set env.max_episode_steps=N, with a multiple of {frame_skip}."
        )
    return {"frame_skip": frame_skip} | ({"max_episode_steps": steps} if steps else {})


def require_same_wrappers(name: str, wrappers: Sequence[str], env: Any, *, role: str = "baseline") -> None:
    """Its own cannot be used: they may change rewards, and they would run the other run's code."""
    theirs, ours = ([*filter(_affects_policy, each)] for each in (wrappers, map(str, env.wrappers)))
    if theirs == ours:
        return
    refuse_if_strict(
        f"The {role} {name} was trained with other env.wrappers ({', '.join(theirs) or 'none'}) than the "
        f"policy has ({', '.join(ours) or 'none'}), so it would not see or act as it learned to. "
        "Train both with the same wrappers, or evaluate each by itself with the same --seed, which gives "
        "the same episodes.",
        strict=env.strict,
        may_be_right=True,
    )


def _affects_policy(wrapper: str) -> bool:
    """`wrapper` is `module:Class(arguments)`. Nothing is imported to find out."""
    module, _, name = wrapper.partition("(")[0].partition(":")
    if module.startswith(("pettingzoo", "supersuit")) and name.startswith(("ClipReward", "clip_reward")):
        return False
    found = getattr(sys.modules.get(module), name, None)
    return not (isinstance(found, type) and issubclass(found, _UNSEEN_WRAPPERS))
