"""MinAtar (Young and Tian, 2019): five Atari games on small grids. Importing this registers their ids."""

from typing import Any

import gymnasium
import numpy as np
from minatar.gym import BaseEnv

_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
_PIXELS_IN_A_CELL = 24


class Game(BaseEnv):
    metadata = {"render_modes": BaseEnv.metadata["render_modes"], "render_fps": 20}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Clear the last action. A sticky action could repeat it in the new game, which would break replays.
        self.game.last_action = 0
        return super().reset(seed, options)

    def render(self) -> Any:
        drawn = super().render()
        if self.render_mode != "rgb_array":
            return drawn
        return (255 * drawn).astype(np.uint8).repeat(_PIXELS_IN_A_CELL, 0).repeat(_PIXELS_IN_A_CELL, 1)


for game in _GAMES:
    for version in (0, 1):  # as in MinAtar, v0 has all six actions and v1 only those that the game uses
        if (env_id := f"MinAtar/{game.title().replace('_', '')}-v{version}") not in gymnasium.registry:
            kwargs = {"game": game, "use_minimal_action_set": bool(version)}
            gymnasium.register(env_id, f"{__name__}:Game", kwargs=kwargs)
