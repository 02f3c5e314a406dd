"""A preset file and a simulator to give to commands."""

from pathlib import Path

from running import tiny

from coachlite.config.yaml_files import to_yaml

# Prints in every way that a simulator does. With `gates`, training waits at each of those steps for a file.
SIMULATOR = """
import os, time
import gymnasium

print("imported")

class Talkative(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def __init__(self, gates=()):
        self.gates, self.steps = gates, 0
        os.write(1, b"from C\\n")

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps in self.gates:
            print(f"at gate {self.steps}", flush=True)
            while not os.path.exists(f"gate-{self.steps}"):
                time.sleep(0.02)
        time.sleep(0.002)
        return 0, 1.0, True, False, {}
"""


def write_preset(**schedule):
    preset = tiny("DQN", compute={"compile": "eager"})
    preset["schedule"] |= {"total_steps": 48} | schedule
    Path("tiny.yaml").write_text(to_yaml(preset))
    return "tiny.yaml"


def talkative(gates=(), **schedule):
    """The arguments that train on the simulator."""
    Path("talkative.py").write_text(SIMULATOR)
    changes = "level=talkative:Talkative", f"kwargs.gates={list(gates)}", "evaluation_kwargs.gates=[]"
    return [write_preset(**schedule), *(f"--set=env.{change}" for change in changes)]
