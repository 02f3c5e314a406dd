"""An environment with several agents, as a single one: a record of all that they see, and a joint action.

So workers, restarts and exact resume serve it as they serve any other.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.nesting import spans
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

# The paths of the parts that follow an agent's own in its team's observation.
IDENTITY, STATE = "coachlite.agent", "coachlite.state"
# Who chooses for an agent: the joint action itself, chance, or from here on one of the game's `rules`.
GIVEN, CHANCE, FIRST_RULE = range(3)


class Team(NamedTuple):
    agents: list[int]
    policy: str | None = None  # of one that does not learn


class JointActions:
    """A row says for each agent who chooses, and then holds each one's action as agents write it."""

    def __init__(self, spaces: Sequence[Spaces], stand_ins: Sequence[int]) -> None:
        rng = np.random.default_rng(0)
        self._examples = [each.actions.random(rng, 1, None)[0] for each in spaces]
        self.spans = spans((each.size for each in self._examples), start=len(spaces))
        self.size, self._stand_ins = self.spans[-1].stop, stand_ins

    def of_agent(self, row: np.ndarray, agent: int) -> np.ndarray:
        example = self._examples[agent]
        return row[self.spans[agent]].astype(example.dtype).reshape(example.shape)

    def random(self, rng: np.random.Generator, count: int, mask: None) -> np.ndarray:
        return self.by_stand_ins(count)

    def by_stand_ins(self, count: int) -> np.ndarray:
        """Chance chooses for every agent that has no rule."""
        rows = np.zeros((count, self.size), np.float32)
        rows[:, : len(self.spans)] = self._stand_ins
        return rows

    def decode(self, row: np.ndarray) -> np.ndarray:
        """Only the copy that takes it knows whose turn it is."""
        return row

    decode_each = decode


@dataclass(frozen=True, eq=False)
class Game:
    """What `Spaces` is to a single agent. Everything goes by an agent's position in `agents`."""

    agents: list[str]
    spaces: list[Spaces]
    alike: list[int]  # for each agent, the first one whose spaces equal its own
    state: Observations | None  # of the environment's `state()`
    # The rest is the preset's.
    teams: Mapping[str, Team] = field(default_factory=dict)
    rules: Sequence[Any] = ()  # as `module:Name` or as objects, which choose within each copy
    reads_state: bool = False

    def replace(self, **changes: Any) -> "Game":
        return dataclasses.replace(self, **changes)

    def growing(self) -> "Game":
        """A record has one size, so here a set never outgrows `env.max_items`."""
        return self

    @cached_property
    def actions(self) -> JointActions:
        stand_ins = [CHANCE] * len(self.agents)
        for team in self.teams.values():
            for agent in team.agents if team.policy in self.rules else ():
                stand_ins[agent] = self.chooser(team.policy)
        return JointActions(self.spaces, stand_ins)

    def chooser(self, rule: Any) -> int:
        return FIRST_RULE + self.rules.index(rule)

    @cached_property
    def record(self) -> np.dtype:
        """An agent's reward is all since its last action, and comes when it is to act or has left.

        Its observation stays until it has a newer one, and is zeros while the agent is absent.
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
        """They travel as the bytes of an observation."""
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

    def require_same(self, other: "Game", name: str) -> None:
        if other.agents != self.agents:
            raise PresetError(
                f"The agents differ: this run has {', '.join(self.agents)}, "
                f"but {name} has {', '.join(other.agents)}."
            )
        for agent, own, theirs in zip(self.agents, self.spaces, other.spaces, strict=True):
            own.require_same(theirs.observations, theirs.actions, f"{agent} in {name}")

    def get_state(self) -> dict[str, Any]:
        return {
            "agents": self.agents,
            "spaces": [each.get_state() for each in self.spaces],
            "alike": self.alike,
            "state": self.state and self.state.parts,
        }


def stored_spaces(state: dict[str, Any]) -> Any:
    """A checkpoint's `Spaces` or `Game`."""
    if "agents" not in state:
        return Spaces.from_state(state)
    spaces = [Spaces.from_state(each) for each in state["spaces"]]
    fields: dict[str, Any] = state | {
        "spaces": spaces,
        "state": state["state"] and Observations(state["state"]),
    }
    return Game(**fields)


def compact(observations: Observations) -> Observations:
    """With images as bytes, where there is nothing else."""
    return observations.replace(framed=True)


def without(observations: Observations, *paths: str) -> Observations:
    """Of a team's observation, the parts before those under `IDENTITY` or `STATE`."""
    parts = [part for part in observations.parts if not (part["path"] and part["path"][0] in paths)]
    if len(parts) == len(observations.parts):
        return observations
    return observations.replace(parts=parts, framed=False)


def identity_of(observations: Observations, agent: str) -> np.ndarray:
    """What follows the agent's own observation in its team's, with zeros for any state."""
    row = np.zeros(observations.shape, np.float32)
    for part, span in observations.spans:
        if part["path"] == [IDENTITY]:
            row[span.start + part["agents"].index(agent)] = 1
    return row[without(observations, IDENTITY, STATE).shape[0] :]


def is_identified(observations: Observations) -> bool:
    return any(part["path"] == [IDENTITY] and len(part["agents"]) > 1 for part in observations.parts)
