"""The spaces of a game, which present several agents as one environment.

Its observation is a record of what every agent sees, and its action joins theirs. So workers, restarts and
exact resume need no code for games.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from coachlite.environments.spaces.description import Spaces, require_same_kind
from coachlite.environments.spaces.nesting import spans
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

# A team's observation adds parts under these keys: which agent it is, and what a central critic sees.
IDENTITY, STATE = "coachlite.agent", "coachlite.state"
# Keys of a game's `info`: the step's `Arrival`s, and `Api.after_move`.
ARRIVALS, AFTER_MOVE = "coachlite.arrivals", "coachlite.after_move"
# Who chooses an agent's action: the caller, random play, or the rule at `chooser - FIRST_RULE` in `rules`.
GIVEN, CHANCE, FIRST_RULE = range(3)


class Team(NamedTuple):
    agents: list[int]
    policy: str | None = None  # the fixed policy of a team that does not learn


class JointActions:
    """A row holds each agent's chooser, such as `GIVEN`, and then each agent's encoded action."""

    def __init__(self, spaces: Sequence[Spaces], choosers: Sequence[int]) -> None:
        rng = np.random.default_rng(0)
        self._examples = [each.actions.random(rng, 1, None)[0] for each in spaces]
        self.spans = spans((each.size for each in self._examples), start=len(spaces))
        self.size, self._choosers = self.spans[-1].stop, choosers

    def of_agent(self, row: np.ndarray, agent: int) -> np.ndarray:
        example = self._examples[agent]
        return row[self.spans[agent]].astype(example.dtype).reshape(example.shape)

    def random(self, rng: np.random.Generator, count: int, mask: None) -> np.ndarray:
        return self.defaults(count)

    def defaults(self, count: int) -> np.ndarray:
        """Rows in which each agent plays its team's rule, or at random if it has none."""
        rows = np.zeros((count, self.size), np.float32)
        rows[:, : len(self.spans)] = self._choosers
        return rows

    def decode(self, row: np.ndarray) -> np.ndarray:
        """Leaves the row as it is. The runner decodes it, since only the runner knows whose turn it is."""
        return row

    decode_each = decode


@dataclass(frozen=True, eq=False)
class Game:
    """The counterpart of `Spaces` for several agents. An agent's number is its position in `agents`."""

    kind: ClassVar[str] = "several agents"
    agents: list[str]
    spaces: list[Spaces]
    alike: list[int]  # for each agent, the first one whose spaces equal its own
    state: Observations | None  # of the environment's `state()`
    # The remaining fields come from the preset.
    teams: Mapping[str, Team] = field(default_factory=dict)
    rules: Sequence[Any] = ()  # as `module:Name` or as objects; they run inside each copy
    reads_state: bool = False

    def replace(self, **changes: Any) -> "Game":
        return dataclasses.replace(self, **changes)

    def growing(self) -> "Game":
        """A record has a fixed size, so in a game a set never grows beyond `env.max_items`."""
        return self

    @cached_property
    def actions(self) -> JointActions:
        choosers = [CHANCE] * len(self.agents)
        for team in self.teams.values():
            for agent in team.agents if team.policy in self.rules else ():
                choosers[agent] = self.chooser(team.policy)
        return JointActions(self.spaces, choosers)

    def chooser(self, rule: Any) -> int:
        return FIRST_RULE + self.rules.index(rule)

    @cached_property
    def record(self) -> np.dtype:
        """The layout of one copy's observation.

        An agent's reward is the sum since its last action, and is given when it is to act or has left. Its
        observation is kept until it has a newer one, and is zeros while the agent is absent.
        """
        count = (len(self.agents),)
        fields: list[Any] = [("reward", np.float64, count)]
        fields += [(name, bool, count) for name in ("acts", "terminated", "truncated")]
        for agent, spaces in enumerate(self.spaces):
            observations = compact(spaces.observations)
            fields.append((f"observation_{agent}", observations.dtype, observations.shape))
            if spaces.has_mask:
                fields.append((f"mask_{agent}", bool, (spaces.actions.size,)))
        if self.reads_state and self.state:
            fields.append(("state", compact(self.state).dtype, self.state.shape))
        return np.dtype(fields, align=True)

    def records(self, rows: np.ndarray) -> np.ndarray:
        """Views a batch of observations, which are rows of bytes, as records."""
        return rows.view(self.record)[:, 0]

    @property
    def learners(self) -> dict[str, Team]:
        return {name: team for name, team in self.teams.items() if team.policy is None}

    def among(self, agents: Iterable[int]) -> np.ndarray:
        return np.isin(np.arange(len(self.agents)), list(agents))

    def team_spaces(self, agents: Sequence[int], *, identify: bool, with_state: bool) -> Spaces:
        """An agent's own observation, then which agent it is, and then what only a central critic sees."""
        own = self.spaces[agents[0]]
        parts, flags = list(own.observations.parts), list(own.observations.flags)
        if identify:
            names = [self.agents[agent] for agent in agents]
            choice = {"kind": "choices", "shape": [], "sizes": [len(names)], "starts": [0]}
            parts.append({"path": [IDENTITY], **choice, "agents": names})
            flags.append([IDENTITY])
        for path, observations in self._state_sources() if with_state else ():
            parts += [part | {"path": [*path, *part["path"]]} for part in observations.parts]
            flags += [[*path, *flag] for flag in observations.flags]
        masked = any(self.spaces[agent].masked for agent in agents)
        return dataclasses.replace(
            own, observations=own.observations.replace(parts=parts, flags=flags), masked=masked
        )

    def _state_sources(self) -> Iterator[tuple[list[str], Observations]]:
        if self.state:
            yield [STATE], self.state
        else:
            for name, spaces in zip(self.agents, self.spaces, strict=True):
                yield [STATE, name], spaces.observations

    @property
    def fixed_parts(self) -> list[dict[str, Any]]:
        """No part, since the environment's observation holds only the agents that have news."""
        return []

    def note(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `summary` needs of one observation: each agent's reward, and whether it is to act."""
        record = self.records(encoded[None])[0]
        return record["reward"].copy(), record["acts"].copy()

    def summary(self, notes: Sequence[Any], ends: Sequence[bool]) -> dict[str, Any]:
        """How many learning agents act in a step, and whether their returns add up to 0."""
        learners = [agent for team in self.learners.values() for agent in team.agents]
        rewards, acts = (np.array(column)[:, learners] for column in zip(*notes, strict=True))
        so_far = np.cumsum(rewards, 0)
        returns = np.diff(so_far[list(ends)] if any(ends) else so_far[-1:], axis=0, prepend=0)
        is_zero_sum = returns.any() and all(cancel_out(each) for each in returns)
        moves = max(acts.sum(1).mean(), 1 / len(self.agents))
        return {"moves_per_step": float(moves), "is_zero_sum": bool(is_zero_sum)}

    def require_same(self, other: Any, name: str) -> None:
        require_same_kind(self, other, name)
        if other.agents != self.agents:
            raise PresetError(
                f"The agents differ: this run has {', '.join(self.agents)}, "
                f"but {name} has {', '.join(other.agents)}."
            )
        for agent, own, theirs in zip(self.agents, self.spaces, other.spaces, strict=True):
            own.require_same(theirs, f"{agent} in {name}")

    def get_state(self) -> dict[str, Any]:
        return {
            "agents": self.agents,
            "spaces": [each.get_state() for each in self.spaces],
            "alike": self.alike,
            "state": self.state and self.state.parts,
        }


def cancel_out(returns: np.ndarray) -> bool:
    """Whether several agents' returns are those of a zero-sum game."""
    return len(returns) > 1 and bool(abs(returns.sum()) <= 1e-6 * np.abs(returns).sum())


def require_single_agent(spaces: Spaces | Game, message: str) -> None:
    """Refuses a game, for a command that serves only a single agent."""
    if isinstance(spaces, Game):
        raise PresetError(message)


def stored_spaces(state: dict[str, Any]) -> Any:
    """A checkpoint's `Spaces` or `Game`."""
    if "agents" not in state:
        return Spaces.from_state(state)
    spaces = [Spaces.from_state(each) for each in state["spaces"]]
    return Game(state["agents"], spaces, state["alike"], state["state"] and Observations(state["state"]))


def compact(observations: Observations) -> Observations:
    """The same observations, encoded as bytes if they hold only images."""
    return observations.replace(framed=True)


def without(observations: Observations, *paths: str) -> Observations:
    """A team's observations without the parts under these keys, which are `IDENTITY` or `STATE`."""
    parts = [part for part in observations.parts if not (part["path"] and part["path"][0] in paths)]
    if len(parts) == len(observations.parts):
        return observations
    return observations.replace(parts=parts, framed=False)


def identity_of(observations: Observations, agent: str) -> np.ndarray:
    """The entries that a team's observation adds to this agent's own, with zeros for the state."""
    row = np.zeros(observations.shape, np.float32)
    for part, span in observations.spans:
        if part["path"] == [IDENTITY]:
            row[span.start + part["agents"].index(agent)] = 1
    return row[without(observations, IDENTITY, STATE).shape[0] :]


def is_identified(observations: Observations) -> bool:
    return any(part["path"] == [IDENTITY] and len(part["agents"]) > 1 for part in observations.parts)
