"""A trace: a CSV file with a row for each move that was played. A single agent's is also a dataset."""

import contextlib
import csv
import dataclasses
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from coachlite.datasets.csv_columns import is_reserved
from coachlite.datasets.log import action_names
from coachlite.datasets.sets import logged_names, logged_values
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.game import Game
from coachlite.environments.spaces.sets import widened
from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import PresetError
from coachlite.evaluation.games import GameMatch
from coachlite.evaluation.lineup import Seats
from coachlite.evaluation.loop import Observer, Round, Scenario
from coachlite.evaluation.players import Match
from coachlite.runs.files import atomically, writing_to
from coachlite.runs.results import POLICY, Episode
from coachlite.runs.spreadsheet import as_text, plain_name

log = logging.getLogger(__name__)

SCENARIO = "scenario"
AGENT, OWN_SIDE = "agent", "own_side"  # in a game: who moved, and whether its return counts
MAX_COLUMNS = 16_384  # as a spreadsheet has


@contextlib.contextmanager
def writing_trace(
    path: Path, match: Match, env: Any, baselines: Sequence[str], scenarios: Sequence[str]
) -> Iterator["Trace"]:
    """Takes the names of the baselines and of any scenarios. The file appears only once it is whole."""
    if path.suffix.lower() != ".csv":
        raise PresetError(f"{path}: the name of a trace must end in .csv.")
    with writing_to(path):
        if path.exists():
            raise PresetError(f"{path} already exists. Give the trace a new name, or remove that file.")

    def write(text: str) -> None:
        with writing_to(path):
            file.write(text.encode(errors="replace"))

    trace = (
        GameTrace(write, match.spaces, match.sides)
        if isinstance(match, GameMatch)
        else Trace(write, [match.spaces.with_max_items(env.max_items)])
    )
    header = trace.header(env.kpis, has_scenarios=bool(scenarios))
    with contextlib.ExitStack() as unfinished:
        with writing_to(path):
            file = unfinished.enter_context(atomically(path))
        # Excel takes a file for UTF-8 only if it begins with this byte order mark.
        write(
            "\ufeff" * (not "".join([*header, *baselines, *scenarios, *trace.agents]).isascii())
            + _line(header)
            + "\n"
        )
        yield trace
        with writing_to(path):
            unfinished.close()
    log.info("Wrote the trace to %s", path)


@dataclasses.dataclass
class _Move:
    """One row. Each text is a run of cells, with a comma after each."""

    agent: int
    step: int
    taken: str  # the observation and the action
    shown: str  # the mask and the measurements
    result: str  # the reward and the KPIs
    terminated: bool = False
    truncated: bool = False


class Trace(Observer):
    """Keeps each episode's rows until it is known to count. Narrower spaces leave their last cells empty."""

    agents: Sequence[str] = ()  # the names of a game's agents

    def __init__(self, write: Callable[[str], None], spaces: Sequence[Spaces]) -> None:
        """`spaces` has an entry for each agent."""
        self._write, self._spaces = write, spaces
        self._moves_of: dict[int, list[_Move]] = {}  # by the episode's number
        self._seen = _shared_names([logged_names(each.observations) for each in spaces])
        self._taken = _shared_names([action_names(each.actions) for each in spaces])
        self._mask_size = max(each.actions.size * each.masked for each in spaces)

    def of(self, policy: str) -> Self:
        """Names the policy or baseline whose episodes come next."""
        self._policy = policy
        return self

    def header(self, kpis: Sequence[str], *, has_scenarios: bool) -> list[str]:
        header = [
            POLICY,
            "episode",
            *[SCENARIO] * has_scenarios,
            "step",
            *[AGENT, OWN_SIDE] * bool(self.agents),
        ]
        header += _labelled("obs", self._seen)
        header += [*(["action"] if self._taken == [""] else _labelled("action", self._taken)), "reward"]
        taken, self._no_result = {POLICY, SCENARIO, AGENT, OWN_SIDE}, "," * (1 + len(kpis))
        for name in kpis:
            while is_reserved(plain_name(name)) or plain_name(name) in taken:
                name = f"kpi_{name}"
            taken.add(plain_name(name))
            header.append(name)
        header += _labelled("action_mask", [""] * self._mask_size)
        header += [
            *_labelled("measurement", [""] * self._spaces[0].measurements_size),
            "terminated",
            "truncated",
        ]
        if len(header) > MAX_COLUMNS:
            raise PresetError(
                f"A trace would have {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Lower env.max_items if the observation holds sets. `coachlite collect` records images."
            )
        return header

    def begin(self, current: Round) -> None:
        self._moves: list[list[_Move]] = [[] for _ in current.scenarios]
        self._latest: dict[tuple[int, int], _Move] = {}  # by copy and agent, until its result is known

    def after_step(self, current: Round, actions: np.ndarray, step: TimeStep) -> None:
        taken = actions if isinstance(actions, Decoded) else self._spaces[0].actions.decode_batch(actions)
        self._add_moves(current, 0, current.playing, current.inputs, taken)
        kpis = current.environments.latest_kpis(current.playing)
        self._add_results(0, current.playing, step.reward, kpis, step.terminated, step.truncated)

    def _add_moves(
        self, current: Round, agent: int, copies: np.ndarray, seen: PolicyInput, actions: np.ndarray
    ) -> None:
        """`actions` are in the environment's terms."""
        spaces, count = self._spaces[agent], len(copies)
        allowed, size = seen.action_mask, spaces.actions.size
        masks = [widened(allowed, size)[:, :size]] if spaces.masked and allowed is not None else []
        rows = zip(
            copies.tolist(),
            _cells(
                count, list(logged_values(spaces.observations, seen.observation, _texts)), len(self._seen)
            ),
            _cells(count, spaces.actions.by_leaf(actions), len(self._taken)),
            _cells(count, masks, self._mask_size),
            _cells(count, [] if seen.measurements is None else [seen.measurements]),
            strict=True,
        )
        for copy, observation, action, mask, measurements in rows:
            move = _Move(agent, current.length, observation + action, mask + measurements, self._no_result)
            self._moves[copy].append(move)
            self._latest[copy, agent] = move

    def _add_results(
        self, agent: int, copies: np.ndarray, rewards: np.ndarray, kpis: np.ndarray, *ends: np.ndarray
    ) -> None:
        """`ends` are the flags `terminated` and `truncated`."""
        rows = zip(copies.tolist(), _cells(len(copies), [rewards, kpis]), *ends, strict=True)
        for copy, result, terminated, truncated in rows:
            if move := self._latest.pop((copy, agent), None):
                move.result, move.terminated, move.truncated = result, terminated, truncated

    def scored(self, current: Round, copy: int, fields: dict[str, Any]) -> None:
        self._moves_of[current.scenarios[copy].number] = self._moves[copy]

    def add(self, scenario: Scenario, episode: Episode) -> None:
        moves = self._moves_of.pop(scenario.number)
        for move in {
            move.agent: move for move in moves
        }.values():  # each agent's last, in case it was cut off
            move.truncated = True
        names = _line([self._policy, str(scenario.number), *[scenario.name] * bool(scenario.name)])
        agents = self._agent_cells(scenario)
        for move in moves:
            ending = "1,0" if move.terminated else "0,1" if move.truncated else "0,0"
            self._write(
                f"{names},{move.step},{agents[move.agent]}{move.taken}{move.result}{move.shown}{ending}\n"
            )

    def _agent_cells(self, scenario: Scenario) -> list[str]:
        return [""]


class GameTrace(Trace):
    """Has every agent's moves. A move's reward and KPIs are those that arrive at the agent's next turn."""

    def __init__(self, write: Callable[[str], None], game: Game, sides: np.ndarray) -> None:
        super().__init__(write, game.spaces)
        self._game, self.agents, self._sides = game, game.agents, sides
        self._seats = [Seats(game, [agent], spaces) for agent, spaces in enumerate(game.spaces)]

    def _agent_cells(self, scenario: Scenario) -> list[str]:
        own = self._sides[scenario.side]
        return [f"{_line([name])},{int(own[agent])}," for agent, name in enumerate(self.agents)]

    def after_step(self, current: Round, actions: np.ndarray, step: TimeStep) -> None:
        before, after = self._game.records(current.inputs.observation), self._game.records(step.observation)
        playing, environments = current.playing, current.environments
        taken = environments.ask("latest_actions", playing)  # type: ignore[union-attr]
        kpis = environments.latest_kpis(playing)
        for agent, seats in enumerate(self._seats):
            if len(rows := np.flatnonzero(before["acts"][:, agent])):
                own = np.array([seats.spaces.actions.conformed(taken[row][agent]) for row in rows])
                self._add_moves(
                    current, agent, playing[rows], seats.inputs(before, before["acts"]).rows(rows), own
                )
            rewards, acts, *ends = (
                after[name][:, agent] for name in ("reward", "acts", "terminated", "truncated")
            )
            if len(rows := np.flatnonzero(acts | ends[0] | ends[1])):
                self._add_results(
                    agent, playing[rows], rewards[rows], kpis[rows, agent], *(each[rows] for each in ends)
                )


def _cells(count: int, columns: Sequence[np.ndarray], width: int = 0) -> list[str]:
    """For each of `count` rows, its values with a comma after each, and then empty cells up to `width`."""
    texts = [_texts(np.asarray(column).reshape(count, -1)) for column in columns]
    rows = np.hstack(texts).tolist() if texts else [[]] * count
    return [",".join([*row, ""]) + "," * (width - len(row)) for row in rows]


def _texts(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        return values
    if values.dtype.kind != "f":
        return values.astype(np.int64).astype(str)
    return np.where(np.isnan(values), "", values.astype(str))


def _shared_names(by_agent: list[list[str]]) -> list[str]:
    """Columns go unnamed if the agents' values have different names."""
    return by_agent[0] if by_agent.count(by_agent[0]) == len(by_agent) else [""] * max(map(len, by_agent))


def _labelled(stem: str, names: list[str]) -> list[str]:
    """Numbered columns. A value's name goes in brackets, where a CSV log may have a unit."""
    return [f"{stem}_{index}{f' ({name})' * bool(name)}" for index, name in enumerate(names)]


def _line(texts: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(as_text, texts))
    return line.getvalue().removesuffix("\r\n")
