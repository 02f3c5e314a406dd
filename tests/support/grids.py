"""An environment whose observation is a grid, in each of the forms that people give one."""

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Forage(gymnasium.Env):
    """Food lies next to the player, somewhere on the grid. A step towards it pays 1, and both move anew."""

    action_space = spaces.Discrete(4)

    def __init__(self, form="flags", side=10):
        self.form, self.side = form, side
        self.observation_space = {
            "flags": spaces.Box(0, 1, (side, side, 4), bool),
            "planes": spaces.Box(0, 1e5, (2, side, side)),
            "codes": spaces.Box(0, 2, (side, side), np.int64),
            "bytes": spaces.Box(0, 255, (side, side), np.uint8),
            "choices": spaces.MultiDiscrete(np.full((side, side), 3)),
        }[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        player, self.way = self.np_random.integers(1, self.side - 1, 2), self.np_random.integers(4)
        codes = np.zeros((self.side, self.side), int)
        codes[tuple(player)], codes[tuple(player + MOVES[self.way])] = 1, 2
        if self.form == "flags":
            return codes[..., None] == np.arange(1, 5)
        grid = 1e5 * np.array([codes == 1, codes == 2]) if self.form == "planes" else codes
        return grid.astype(self.observation_space.dtype)

    def step(self, action):
        reward = float(action == self.way)
        self.steps += 1
        return self._observe(), reward, False, self.steps == 10, {}
