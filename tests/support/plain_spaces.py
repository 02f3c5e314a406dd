"""Spaces for tests of memories that do not look at observations."""

import gymnasium

from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations

PLAIN = Spaces(Observations.of(gymnasium.spaces.Box(0, 1, (1,))), None)
