"""The spaces of a multi-agent game, presented as those of a single environment.

The joint observation holds what every agent sees, and the joint action holds every agent's action. Workers,
restarts and exact resume therefore need no special code for games.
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

# Keys of the extra parts in a team's observation: the agent's one-hot identity, and the global state.
IDENTITY, STATE = "coachlite.agent", "coachlite.state"
# Keys in a game's `info`. `ARRIVALS` holds the results that agents received in this step, as a list of
# `Arrival`. `AFTER_MOVE` holds the agent that moved last and the entries that its move added to its `info`.
ARRIVALS, AFTER_MOVE = "coachlite.arrivals", "coachlite.after_move"
# Codes for who chooses an agent's action: the caller (GIVEN), a random draw (CHANCE), or the user's fixed
# policy `Game.rules[n]` (FIRST_RULE + n).
GIVEN, CHANCE, FIRST_RULE = range(3)


class Team(NamedTuple):
    agents: list[int]
    policy: str | None = None  # the fixed policy of a team that does not learn


class JointActions:
    """The layout of a joint action, which is one flat array for all the agents.

    It starts with a code for each agent that says who chooses its action, such as `GIVEN`. The agents'
    actions follow.
    """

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
        """Returns joint actions in which each agent follows its team's rule, or else plays at random."""
        rows = np.zeros((count, self.size), np.float32)
        rows[:, : len(self.spans)] = self._choosers
        return rows

    def decode(self, row: np.ndarray) -> np.ndarray:
        """Returns the joint action unchanged. `GameRunner` decodes it, since it knows whose turn it is."""
        return row

    decode_each = decode


@dataclass(frozen=True, eq=False)
class Game:
    """The counterpart of `Spaces` for several agents. An agent's number is its position in `agents`."""

    kind: ClassVar[str] = "several agents"
    agents: list[str]
    spaces: list[Spaces]
    alike: list[int]  # for each agent, the number of the first agent that has the same spaces
    state: Observations | None  # encodes the environment's `state()`, if it has one
    # The remaining fields come from the preset.
    teams: Mapping[str, Team] = field(default_factory=dict)
    rules: Sequence[Any] = ()  # users' fixed policies, as `module:Name` or objects; `GameRunner` runs them
    reads_state: bool = False

    def replace(self, **changes: Any) -> "Game":
        return dataclasses.replace(self, **changes)

    def growing(self) -> "Game":
        """Returns the game unchanged.

        A game's joint observation has a fixed size, so its sets can never exceed `env.max_items`.
        """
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
        """The structured dtype of the joint observation.

        An agent's reward is the sum since its last action, and is filled in when the agent is next to act or
        has left the game. An agent's observation stays until a newer one arrives, and is zeros while the
        agent is absent.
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
        """Views a batch of joint observations, which are rows of bytes, as an array of dtype `record`."""
        return rows.view(self.record)[:, 0]

    @property
    def learners(self) -> dict[str, Team]:
        return {name: team for name, team in self.teams.items() if team.policy is None}

    def among(self, agents: Iterable[int]) -> np.ndarray:
        return np.isin(np.arange(len(self.agents)), list(agents))

    def team_spaces(self, agents: Sequence[int], *, identify: bool, with_state: bool) -> Spaces:
        """Returns the spaces of a team's policy.

        The observation is the agent's own. `identify` adds a one-hot of which agent it is, and `with_state`
        then adds the global state, which only a central critic sees.
        """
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
        """Always empty: no part is in every observation of a game.

        A step gives observations only for the agents that are to act or have just left.
        """
        return []

    def note(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Extracts from one observation what `summary` needs: the rewards, and which agents are to act."""
        record = self.records(encoded[None])[0]
        return record["reward"].copy(), record["acts"].copy()

    def summary(self, notes: Sequence[Any], ends: Sequence[bool]) -> dict[str, Any]:
        """Returns how many learning agents act per step, and whether their returns add up to 0."""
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
    """Returns whether two or more agents' returns add up to 0, as in a zero-sum game."""
    return len(returns) > 1 and bool(abs(returns.sum()) <= 1e-6 * np.abs(returns).sum())


def require_single_agent(spaces: Spaces | Game, message: str) -> None:
    """Raises `PresetError(message)` if `spaces` is a game."""
    if isinstance(spaces, Game):
        raise PresetError(message)


def stored_spaces(state: dict[str, Any]) -> Any:
    """Rebuilds a `Spaces` or a `Game` from its state in a checkpoint."""
    if "agents" not in state:
        return Spaces.from_state(state)
    spaces = [Spaces.from_state(each) for each in state["spaces"]]
    return Game(state["agents"], spaces, state["alike"], state["state"] and Observations(state["state"]))


def compact(observations: Observations) -> Observations:
    """Returns an encoder for the same space. If the space holds only images, it encodes them as bytes."""
    return observations.replace(framed=True)


def without(observations: Observations, *paths: str) -> Observations:
    """Removes the parts under the given keys (`IDENTITY`, `STATE`) from a team's observation encoder."""
    parts = [part for part in observations.parts if not (part["path"] and part["path"][0] in paths)]
    if len(parts) == len(observations.parts):
        return observations
    return observations.replace(parts=parts, framed=False)


def identity_of(observations: Observations, agent: str) -> np.ndarray:
    """Returns the entries that a team's policy expects after this agent's own observation.

    They are a one-hot of which agent it is, and zeros in place of the global state.
    """
    row = np.zeros(observations.shape, np.float32)
    for part, span in observations.spans:
        if part["path"] == [IDENTITY]:
            row[span.start + part["agents"].index(agent)] = 1
    return row[without(observations, IDENTITY, STATE).shape[0] :]


def is_identified(observations: Observations) -> bool:
    return any(part["path"] == [IDENTITY] and len(part["agents"]) > 1 for part in observations.parts)
