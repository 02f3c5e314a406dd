"""Environments whose actions have parts, or whose observations hold sets."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


def box(*shape, low=-1, high=1, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


ACTIONS = {
    "discrete": lambda n=3: spaces.Discrete(n, start=1),
    "box": lambda n=3: box(2, low=0, high=5),
    "one": lambda n=3: spaces.Tuple([spaces.Discrete(n, start=1)]),
    "pair": lambda n=3: spaces.Dict(speed=box(2, low=0, high=5), machine=spaces.Discrete(n, start=1)),
    "choices": lambda n=3: spaces.Dict(machine=spaces.Discrete(n, start=1), lamps=spaces.MultiBinary(2)),
    "boxes": lambda n=3: spaces.Tuple(
        [box(low=2, high=3), spaces.Dict(crew=box(2, low=0, high=4, dtype=int))]
    ),
    "nested": lambda n=3: spaces.Dict(
        valves=spaces.Tuple(
            [box(2, 1, high=9, dtype=np.float64), spaces.MultiDiscrete([2, 3], start=[1, -1])]
        ),
        machine=spaces.Discrete(n, start=1),
        lamps=spaces.MultiBinary(2),
    ),
}
ITEMS = {
    "box": lambda: box(2, low=990, high=1010),
    "choice": lambda: spaces.Discrete(3, start=2),
    "dict": lambda: spaces.Dict(
        size=box(low=0, high=1e-3), kind=spaces.Discrete(3, start=1), seen=spaces.MultiBinary(2)
    ),
    "tuple": lambda: spaces.Tuple([box(2), box(2)]),
}


class Machines(gymnasium.Env):
    """It raises on an action outside its space, and on one of the `machine` that the step's mask forbids."""

    observation_space = box(2)

    def __init__(self, actions="pair", masks="info"):
        self.action_space, self.masks = ACTIONS[actions](), masks
        self.is_masked = masks and isinstance(self.action_space, spaces.Dict)
        if self.is_masked and masks == "method":
            self.action_masks = self._mask
        if self.is_masked and masks == "observation":
            self.observation_space = spaces.Dict(
                seen=box(2), action_mask=spaces.Dict(machine=spaces.MultiBinary(3))
            )

    def _mask(self):
        mask = {"machine": (np.arange(3) != self.down).astype(np.int8)}
        if "valves" in self.action_space.spaces and self.down:  # a part that only some copies give
            mask["valves"] = None, (np.int8([1, 1]), np.int8([0, 1, 1]))
        return mask

    def _seen(self):
        self.down, seen = self.np_random.integers(3), self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.is_masked and self.masks == "observation":
            return {"seen": seen, "action_mask": self._mask()}, {}
        return seen, {"action_mask": self._mask()} if self.is_masked and self.masks == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._seen()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.is_masked or action["machine"] - 1 != self.down
        self.steps += 1
        observation, info = self._seen()
        return observation, float(spaces.flatten(self.action_space, action)[0]), False, self.steps == 7, info


class Jobs(gymnasium.Env):
    """From no jobs to `most`. With `selects`, it raises on an index that is no job's, or that is masked."""

    def __init__(
        self, items="box", actions="discrete", most=5, stack=True, beside="numbers", masks=None, selects=False
    ):
        self.jobs = spaces.Sequence(ITEMS[items](), stack=stack)
        self.action_space, self.most, self.masks, self.selects = ACTIONS[actions](most), most, masks, selects
        others = {
            "numbers": {"clock": box(1)},
            "image": {"camera": box(36, 36, 3, low=0, high=255, dtype=np.uint8)},
            "set": {"crews": spaces.Sequence(ITEMS["choice"]()), "clock": box(1)},
        }.get(beside, {})
        if masks == "observation":
            others["action_mask"] = spaces.MultiBinary(most)
        elif masks == "method":
            self.action_masks = lambda: self.allowed
        self.observation_space = spaces.Dict(jobs=self.jobs, **others) if others else self.jobs

    def _seen(self):
        self.count = int(self.np_random.integers(self.most + 1))
        self.allowed = np.arange(self.most) != (
            self.np_random.integers(2) if self.masks and self.count > 1 else -1
        )
        observation = self._sample(self.jobs, self.count)
        if self.observation_space is not self.jobs:
            others = {key: self._sample(part, self.steps % 3) for key, part in self.observation_space.items()}
            observation = others | {"jobs": observation}
        if self.masks == "observation":
            observation["action_mask"] = self.allowed.astype(np.int8)
        return observation, {"action_mask": self.allowed} if self.masks == "info" else {}

    def _sample(self, space, count):
        if not isinstance(space, spaces.Sequence):
            return space.sample()
        if count or not space.stack:
            return space.sample(mask=(count, None))
        return gymnasium.vector.utils.create_empty_array(space.feature_space, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self._seen()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.selects:
            index = (action["machine"] if isinstance(action, dict) else action) - 1
            assert index < max(self.count, 1)
            assert self.allowed[index]
        self.steps += 1
        observation, info = self._seen()
        return observation, float(spaces.flatten(self.action_space, action)[0]), False, self.steps == 7, info


def vector(num_envs, task="Machines", mode="NEXT_STEP", **kwargs):
    return SyncVectorEnv([lambda: globals()[task](**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


def clock_torso():
    import keras

    clock = keras.Input((1,), name="clock")
    return keras.Model({"clock": clock}, keras.layers.Dense(3)(clock))


def selecting(**kwargs):
    """The overrides of a preset whose action is one of the jobs."""
    return {"env.kwargs": {"selects": True, **kwargs}, "env.action_selects": "jobs"}


class MasksInTuples(gymnasium.vector.VectorWrapper):
    """A tuple with each copy's mask, as there is one with each copy's set."""

    def reset(self, **kwargs):
        observations, info = super().reset(**kwargs)
        return observations, info | {"action_mask": tuple(info["action_mask"])}

    def step(self, actions):
        *others, info = super().step(actions)
        return *others, info | {"action_mask": tuple(info["action_mask"])}
