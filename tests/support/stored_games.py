"""The games of the runs in stored_runs/. They must never change."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Stones(AECEnv):
    """Two players take one to three stones in turn, and whoever takes the last wins."""

    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Discrete(22)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = self.possible_agents[:], "first"
        self.stones = np.random.default_rng(seed).integers(10, 22)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.settle(dict.fromkeys(self.agents, 0))

    def observe(self, agent):
        return self.stones

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            return self._was_dead_step(action)
        self.stones -= action
        self._cumulative_rewards[player] = 0
        self.agent_selection = other = "second" if player == "first" else "first"
        self.settle({player: int(self.stones == 0), other: -int(self.stones == 0)})

    def settle(self, rewards):
        self.rewards = rewards
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.stones == 0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {"action_mask": np.arange(1, 4) <= self.stones} for agent in self.agents}


class Market(ParallelEnv):
    """A seller sets a price and a buyer chooses how many to take. Unlike spaces make them two teams."""

    possible_agents = ["seller", "buyer"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 if agent == "seller" else 2,))

    def action_space(self, agent):
        return spaces.Box(0, 1, (1,)) if agent == "seller" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.rng, self.steps = self.possible_agents[:], np.random.default_rng(seed), 0
        return self.look(), {agent: {} for agent in self.agents}

    def look(self):
        self.cost, self.worth = self.rng.random(2)
        return {"seller": np.float32([self.cost]), "buyer": np.float32([self.cost, self.worth])}

    def step(self, actions):
        price, number = float(actions["seller"][0]), int(actions["buyer"])
        rewards = {"seller": number * (price - self.cost), "buyer": number * (self.worth - price)}
        self.steps += 1
        ended, never = dict.fromkeys(self.agents, self.steps == 9), dict.fromkeys(self.agents, False)
        self.agents = [] if self.steps == 9 else self.agents
        return self.look(), rewards, ended, never, {agent: {} for agent in ended}
