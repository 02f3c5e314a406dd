"""Environments as people write them, faults included."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Plain(gymnasium.Env):
    """Episodes of five steps, which terminate."""

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self):
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def look(self):
        return self.np_random.normal(size=2)

    def step(self, action):
        self.steps += 1
        return self.look(), float(np.sum(action)), self.steps == 5, False, {}


class Shows(Plain):
    """Its observation is `show(steps)`, whatever `space` says. Tests set both."""

    space = show = None

    def __init__(self):
        super().__init__()
        self.observation_space = Shows.space

    def look(self):
        return Shows.show(self.steps)


class Shrinking(Plain):
    def __init__(self, how="replace"):
        self.how = how
        self.action_space = self.full()

    def full(self):
        kinds = {"bounds": spaces.Box(0, 3, (1,)), "several": spaces.MultiDiscrete([3, 3])}
        return kinds.get(self.how, spaces.Discrete(3))

    def step(self, action):
        if self.steps == 2:
            if self.how == "bounds":
                self.action_space.high[0] = 2
            elif self.how == "several":
                self.action_space.nvec[1] = 2
            else:
                self.action_space = self.full() if self.how == "equal" else spaces.Discrete(2)
        return super().step(action)


class NoOptions(Plain):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoneAtTheEnd(Plain):
    def __init__(self, terminates=True):
        super().__init__()
        self.terminates = terminates

    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return (
            None if over else observation,
            reward,
            over and self.terminates,
            over and not self.terminates,
            info,
        )


# The old package need not be installed: its classes are known by their module's name.
OldSpace = type("Discrete", (), {"__module__": "gym.spaces.discrete", "n": 2, "shape": ()})


class OldSpaces(Plain):
    def __init__(self, which):
        super().__init__()
        setattr(self, which, OldSpace())


class Masked(Plain):
    """One choice of each three is forbidden, and all are at the end. `via` says where the mask is given."""

    forbidden_taken = 0
    mask_spaces: ClassVar = {
        "binary": lambda size: spaces.MultiBinary(size),
        "float": lambda size: spaces.Box(0, 1, (size,)),
        "choices": lambda size: spaces.MultiDiscrete([2] * size),
        "tuple": lambda size: spaces.Tuple([spaces.MultiBinary(3)] * (size // 3)),
    }

    def __init__(self, via=("method",), dimensions=1, declared="binary"):
        self.via, self.dimensions, self.declared = via, dimensions, declared
        self.action_space = spaces.MultiDiscrete([3] * dimensions) if dimensions > 1 else spaces.Discrete(3)
        if "observation" in via:
            mask = {"action_mask": self.mask_spaces[declared](3 * dimensions)} if declared else {}
            self.observation_space = spaces.Dict(position=Plain.observation_space, **mask)
        if "method" in via:
            self.action_masks = lambda: self.mask.ravel().tolist()

    def look(self):
        rows = [self.np_random.permutation([True, True, False]) for _ in range(self.dimensions)]
        self.mask = np.array(rows) & (self.steps < 5)
        if "observation" not in self.via:
            return super().look()
        flags = self.mask.astype(np.int8)
        return {
            "position": super().look(),
            "action_mask": tuple(flags) if self.declared == "tuple" else flags.ravel(),
        }

    def step(self, action):
        Masked.forbidden_taken += not self.mask[np.arange(self.dimensions), action].all()
        return super().step(action)


class MaskedByInfo(Masked):
    def __init__(self):
        super().__init__(via=())

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.mask.ravel()}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask.ravel()}


class FirstTwoActions(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(2)


class Masker(gymnasium.Wrapper):
    """As sb3-contrib's ActionMasker."""

    def action_masks(self):
        return self.unwrapped.mask.ravel()


for name in ("NoOptions", "Masked", "Shrinking", "OldSpaces"):
    gymnasium.register(f"AsWritten{name}-v0", f"as_written:{name}", max_episode_steps=50)
