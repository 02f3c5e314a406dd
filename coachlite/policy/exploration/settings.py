"""Settings that every exploration policy has."""

from coachlite.config.schedules import Rate
from coachlite.config.settings import Settings, TypedSettings


class RNDSettings(Settings):
    """Random network distillation: an intrinsic reward for reaching unfamiliar observations."""

    weight: Rate = 1.0
    """In units of the reward that is learned from: the deviation that the bonuses' return is scaled to."""
    learning_rate: Rate = 1e-3
    """Adam's step size for the predictor. The higher it is, the sooner an observation is familiar."""


class ExplorationSettings(TypedSettings):
    distillation: RNDSettings | None = None
    """Rewards novel observations, by random network distillation. `{weight: 1}` turns it on."""
