"""Settings that every exploration policy has, and those of the simplest ones."""

from typing import Any, ClassVar

from coachlite.config.schedules import Rate, UnitRate, schedule
from coachlite.config.settings import Settings, TypedSettings


class RNDSettings(Settings):
    """Random network distillation: an intrinsic reward for reaching unfamiliar observations."""

    weight: Rate = 1.0
    """In units of the reward that is learned from: the deviation that the bonuses' return is scaled to."""
    learning_rate: Rate = 1e-3
    """Adam's step size for the predictor. The higher it is, the sooner an observation is familiar."""
    convolutional: bool = True
    """Where `network.torso` is a bundled CNN, the target and the predictor each begin with one too."""


class ExplorationSettings(TypedSettings):
    distillation: RNDSettings | None = None
    """Rewards novel observations, by random network distillation. `{weight: 1}` turns it on."""


class GaussianSettings(ExplorationSettings):
    correlation: UnitRate = 0.0
    """Of the noise from one step to the next. At 0.9 it lasts about ten steps, which moves a system with
    inertia further than fresh noise does. Rollout agents learn as if it were fresh."""


class EGreedySettings(ExplorationSettings):
    epsilon: UnitRate = schedule(1, 0.05, steps=10_000)
    """The chance of a random action."""


class BoltzmannSettings(ExplorationSettings):
    temperature: Rate = schedule(1, 0.05, steps=10_000)
    """In the units of the values: actions this far apart are chosen e times more and less often.
    Where rewards are scaled, the default is a tenth of this."""

    for_scaled_rewards: ClassVar[dict[str, Any]] = {"temperature": schedule(0.1, 0.005, steps=10_000)}
