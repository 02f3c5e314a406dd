"""A MuJoCo task whose own `get_state` is no counterpart of the `set_state(qpos, qvel)` that it inherits."""

from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv


class Pendulum(InvertedPendulumEnv):
    def get_state(self):
        return self.state_vector()
