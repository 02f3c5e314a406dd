"""Games with known answers, on PettingZoo's own base classes."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from running import tiny


def game(level, agent="PPO", **overrides):
    """A preset of a few updates, which is over sooner without compiling."""
    level = level if "/" in level else f"games:{level}"
    sizes = {"agent__rollout_steps_per_env": 8, "agent__epochs": 1} if agent == "PPO" else {}
    settings = {"compute__compile": "eager", "schedule__total_steps": 96, "env__type": "PettingZoo"}
    return tiny(agent, level, **settings | sizes | overrides)


class Spaced:
    metadata = {"name": "game", "render_fps": 100}
    render_mode = None
    seen, done = spaces.Box(-99, 99, (2,)), spaces.Discrete(3)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.done

    def render(self):
        return np.full((16, 16, 3), 10 * self.time, np.uint8)


class Turns(Spaced, AECEnv):
    """Keeps the books as PettingZoo's own games do. A subclass has `move`, and selects the next agent."""

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, self.possible_agents[:]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, self.agents[0]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.time += 1
        self.move(agent, action)
        self._accumulate_rewards()

    def end(self):
        self.terminations = dict.fromkeys(self.agents, True)


class Scripted(Turns):
    """The moves are a, b, b, a, b. Move t pays t to `a` and 10 t to `b`. Each sees the time and its seat."""

    possible_agents = ["a", "b"]

    def observe(self, agent):
        return np.array([self.time, agent == "b"], np.float32)

    def move(self, agent, action):
        self.rewards = {"a": self.time, "b": 10 * self.time}
        self.agent_selection = "abbaba"[self.time]
        if self.time == 5:
            self.end()


class WithNoLastTurns(Scripted):
    def step(self, action):
        super().step(action)
        if self.time == 5:
            self.agents = []


class NeverForgets(Scripted):
    """It never zeroes `_cumulative_rewards`."""

    def step(self, action):
        self.told = self._cumulative_rewards[self.agent_selection]
        super().step(action)

    def move(self, agent, action):
        super().move(agent, action)
        self._cumulative_rewards[agent] = self.told


class NeverAccumulates(Scripted):
    def _accumulate_rewards(self):
        pass


class Resigns(Scripted):
    def move(self, agent, action):
        self.rewards = {"a": -1, "b": 1}
        self.end()
        self.agents = []


class NeverRemoves(Scripted):
    def _was_dead_step(self, action):
        pass


class Nim(Turns):
    """Take 1 to 3 of a few stones, and win with the last. Masks come in `info`, and only with the turn."""

    possible_agents = ["player_0", "player_1"]
    seen = spaces.Discrete(10)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.stones = int(self.rng.integers(5, 10))
        self._offer()

    def _offer(self):
        self.infos = {agent: {"stones": self.stones} for agent in self.agents}
        self.infos[self.agent_selection]["action_mask"] = np.arange(1, 4) <= self.stones

    def observe(self, agent):
        return self.stones

    def move(self, agent, action):
        assert action < self.stones, "the mask forbids that"
        self.stones -= action + 1
        self.agent_selection = other = next(each for each in self.agents if each != agent)
        if not self.stones:
            self.rewards = {agent: 1, other: -1}
            self.end()
        self._offer()


class SavedNim(Nim):
    """It cannot be replayed, since it counts its episodes."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        super().reset(self.episodes)

    def get_state(self):
        return {name: value for name, value in vars(self).items() if name != "rng"}

    def set_state(self, state):
        vars(self).update(state)


class FailingNim(Nim):
    def move(self, agent, action):
        if self.time == 2 and self.rng.random() < 0.3:
            raise OSError("the table fell over")
        super().move(agent, action)


class SavedNimWithOutage(SavedNim):
    is_down = False

    def step(self, action):
        if SavedNimWithOutage.is_down:
            raise OSError("the table is gone")
        super().step(action)


def perfect_nim(stones, rng):
    return stones % 4 - 1 if stones % 4 else int(rng.integers(3))


def takes_one(stones):
    return 0


class Alternating:
    """A rule with a memory."""

    def reset(self):
        self.moves = 0

    def act(self, stones, action_mask):
        self.moves += 1
        return int(self.moves % 2 and action_mask[1])


class Signals(Turns):
    """A speaker sees one of three things, and says one of four words. Both win if the listener names it."""

    possible_agents = ["speaker_0", "listener_0"]

    def observation_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker_0" else 4)

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "speaker_0" else 3)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.thing, self.word = int(self.rng.integers(3)), 0

    def observe(self, agent):
        return self.thing if agent == "speaker_0" else self.word

    def move(self, agent, action):
        if agent == "speaker_0":
            self.word, self.agent_selection = action, "listener_0"
        else:
            self.rewards = dict.fromkeys(self.agents, float(action == self.thing))
            self.end()


class Together(Spaced, ParallelEnv):
    """A subclass has `observe` and `move`, which returns the rewards. Those in `leaving` terminate."""

    length, leaving = 1, ()

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, self.possible_agents[:]
        self.begin()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def begin(self):
        pass

    def observe(self, agent):
        return np.zeros(2, np.float32)

    def step(self, actions):
        assert set(actions) == set(self.agents), "each agent that is present acts, and no other"
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.time += 1
        rewards, present = self.move(actions), self.agents
        terminations = {agent: agent in self.leaving or self.length == 1 for agent in present}
        truncations = {agent: self.time >= self.length > 1 and not terminations[agent] for agent in present}
        self.agents = [agent for agent in present if not (terminations[agent] or truncations[agent])]
        observations = {agent: self.observe(agent) for agent in present}
        return (
            observations,
            rewards,
            terminations,
            truncations,
            {agent: {"time": self.time} for agent in present},
        )


class ComeAndGo(Together):
    """`guest` joins at time 2, and leaves at 4 with 5. `host` gets 1 a step, until the time limit at 6."""

    possible_agents, length = ["host", "guest"], 6

    def begin(self):
        self.agents = ["host"]

    def observe(self, agent):
        return np.array([self.time, agent == "guest"], np.float32)

    def move(self, actions):
        self.agents = self.agents + ["guest"] * (self.time == 2)
        self.leaving = ["guest"] * (self.time == 4)
        return {agent: 1 if agent == "host" else 5 * (self.time == 4) for agent in self.agents}


class NeverClears(ComeAndGo):
    """Its `agents` keeps those that have left, and it gives them no observation."""

    def step(self, actions):
        self.agents = list(actions)
        observations, *rest = super().step(actions)
        self.agents = list(observations) if self.time < 4 else self.possible_agents[:]
        return {agent: seen for agent, seen in observations.items() if agent not in self.leaving}, *rest


class Uninvited(ComeAndGo):
    possible_agents = ["host"]


class Spoiled(ComeAndGo):
    def observe(self, agent):
        return super().observe(agent) / np.float32(np.nan if agent == "guest" else 1)


class RockPaperScissors(Together):
    possible_agents = ["player_0", "player_1"]

    def move(self, actions):
        result = (actions["player_0"] - actions["player_1"] + 1) % 3 - 1
        return {"player_0": result, "player_1": -result}


class Doubles(Together):
    """The first two win together against the others, if the sum of their actions is lower."""

    possible_agents = ["red_0", "red_1", "blue_0", "blue_1"]

    def move(self, actions):
        lead = np.dot([actions[agent] for agent in self.agents], [-1, -1, 1, 1])
        return dict(zip(self.agents, np.sign(lead) * np.array([1, 1, -1, -1]), strict=True))


class Bridge(Doubles):
    possible_agents = ["north", "south", "east", "west"]


class PaysStrangers(RockPaperScissors):
    def move(self, actions):
        return {"0": 1, "1": 1}


class EndsForAll(ComeAndGo):
    def step(self, actions):
        observations, rewards, *_, infos = super().step(actions)
        return observations, rewards, {"__all__": True}, {}, infos


class PaysTheDeparted(ComeAndGo):
    def move(self, actions):
        return super().move(actions) | {"guest": 1}


class StateOfThePresent(ComeAndGo):
    def state(self):
        return self.observe(self.agents[0])


class Roles(Together):
    """Three agents see the same, and each is paid for naming its own number."""

    possible_agents = [0, 1, 2]

    def move(self, actions):
        return {agent: float(action == agent) for agent, action in actions.items()}


class Secret(Together):
    """Both are paid a number that only `b` sees, whatever they do."""

    possible_agents = ["a", "b"]

    def begin(self):
        self.secret = float(self.rng.choice([-1, 1]))

    def observe(self, agent):
        return np.array([agent == "b", self.secret * (agent == "b")], np.float32)

    def move(self, actions):
        return dict.fromkeys(self.agents, self.secret)


class SecretInState(Secret):
    def observe(self, agent):
        return np.array([agent == "b", 0], np.float32)

    def state(self):
        return np.array([self.secret, 7, 7])


class Unlike(Together):
    """One steers by numbers, and the other chooses by an image."""

    possible_agents, length = ["pilot", "lookout"], 5

    def observation_space(self, agent):
        return self.seen if agent == "pilot" else spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def action_space(self, agent):
        return spaces.Box(2, 5, (2,)) if agent == "pilot" else spaces.Discrete(3, start=-1)

    def observe(self, agent):
        return self.rng.uniform(0, 99, self.observation_space(agent).shape).astype(
            self.observation_space(agent).dtype
        )

    def move(self, actions):
        return dict.fromkeys(self.agents, float(actions["pilot"][0]) + actions["lookout"])


class Auction(Together):
    """Each picks one of a few lots, and bids for it."""

    possible_agents, length = ["a", "b"], 3
    seen = spaces.Dict(lots=spaces.Sequence(spaces.Box(0, 9, (1,)), stack=True))
    done = spaces.Dict(lot=spaces.Discrete(9), bid=spaces.Box(0, 5, (1,)))

    def observe(self, agent):
        return {"lots": np.arange(self.time + 1, dtype=np.float32)[:, None]}

    def move(self, actions):
        assert all(action["lot"] < self.time for action in actions.values())
        return {agent: action["lot"] - float(action["bid"][0]) for agent, action in actions.items()}


def bids_for_the_last(observation):
    return {"lot": len(observation["lots"]) - 1, "bid": [1]}


def doubled(env, factor=2):
    """A wrapper, as SuperSuit's are functions."""
    move = env.move
    env.move = lambda actions: {agent: factor * reward for agent, reward in move(actions).items()}
    return env
