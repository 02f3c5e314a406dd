"""Writes a trace: a CSV file with a row for each action. A single agent's trace can be read as a dataset."""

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
from coachlite.environments.spaces.sets import widened
from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import PresetError
from coachlite.evaluation.loop import Observer, Round, Scenario
from coachlite.evaluation.players import Match, Moves, Outcomes
from coachlite.runs.files import atomically, writing_to
from coachlite.runs.results import POLICY, Episode
from coachlite.runs.spreadsheet import as_text, plain_name

log = logging.getLogger(__name__)

SCENARIO = "scenario"
# Extra columns in a game's trace: the agent that acted, and whether it is on the evaluated policy's side.
AGENT, OWN_SIDE = "agent", "own_side"
MAX_COLUMNS = 16_384  # the most columns that a spreadsheet program can open


@contextlib.contextmanager
def writing_trace(
    path: Path, match: Match, kpis: Sequence[str], baselines: Sequence[str], scenarios: Sequence[str]
) -> Iterator["Trace"]:
    """Yields a `Trace` that writes to `path`. The file appears only once it is complete.

    `baselines` and `scenarios` are lists of names.
    """
    if path.suffix.lower() != ".csv":
        raise PresetError(f"{path}: the name of a trace must end in .csv.")
    with writing_to(path):
        if path.exists():
            raise PresetError(f"{path} already exists. Give the trace a new name, or remove that file.")

    def write(text: str) -> None:
        with writing_to(path):
            file.write(text.encode(errors="replace"))

    trace = Trace(write, match)
    header = trace.header(kpis, has_scenarios=bool(scenarios))
    with contextlib.ExitStack() as unfinished:
        with writing_to(path):
            file = unfinished.enter_context(atomically(path))
        # Excel reads a file as UTF-8 only if it begins with a byte order mark.
        is_ascii = "".join([*header, *baselines, *scenarios, *match.agents(0)]).isascii()
        write(("" if is_ascii else "\ufeff") + _line(header) + "\n")
        yield trace
        with writing_to(path):
            unfinished.close()
    log.info("Wrote the trace to %s", path)


@dataclasses.dataclass
class _Move:
    """One row of the trace. Each string holds several cells, with a comma after each."""

    agent: int
    step: int
    taken: str  # the observation and the action
    shown: str  # the mask and the measurements
    result: str  # the reward and the KPIs
    terminated: bool = False
    truncated: bool = False


class Trace(Observer):
    """Buffers each episode's CSV rows, and writes them once the episode's result is final.

    In a game, all agents share the same columns. An agent with a smaller observation or action than the
    others leaves the extra cells empty.
    """

    def __init__(self, write: Callable[[str], None], match: Match) -> None:
        self._write, self._match = write, match
        self._spaces = spaces = match.agent_spaces
        self._moves_of: dict[int, list[_Move]] = {}  # keyed by the episode's number
        self._seen = _shared_names([logged_names(each.observations) for each in spaces])
        self._taken = _shared_names([action_names(each.actions) for each in spaces])
        self._mask_size = max(each.actions.size * each.masked for each in spaces)

    def of(self, policy: str) -> Self:
        """Sets the name of the policy or baseline whose episodes come next."""
        self._policy = policy
        return self

    def header(self, kpis: Sequence[str], *, has_scenarios: bool) -> list[str]:
        header = [POLICY, "episode", *[SCENARIO] * has_scenarios, "step"]
        header += [AGENT, OWN_SIDE] if self._match.agents(0) else []
        header += _labelled("obs", self._seen)
        header += [*(["action"] if self._taken == [""] else _labelled("action", self._taken)), "reward"]
        taken, self._no_result = {POLICY, SCENARIO, AGENT, OWN_SIDE}, "," * (1 + len(kpis))
        for name in kpis:
            while is_reserved(plain_name(name)) or plain_name(name) in taken:
                name = f"kpi_{name}"
            taken.add(plain_name(name))
            header.append(name)
        header += _labelled("action_mask", [""] * self._mask_size)
        header += _labelled("measurement", [""] * self._spaces[0].measurements_size)
        header += ["terminated", "truncated"]
        if len(header) > MAX_COLUMNS:
            raise PresetError(
                f"A trace would have {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Lower env.max_items if the observation holds sets. `coachlite collect` records images."
            )
        return header

    def begin(self, current: Round) -> None:
        self._moves: list[list[_Move]] = [[] for _ in current.scenarios]
        # Moves whose reward is not known yet, keyed by environment index and agent.
        self._latest: dict[tuple[int, int], _Move] = {}

    def after_step(self, current: Round, actions: np.ndarray, step: TimeStep) -> None:
        for moves in self._match.moves(current, actions):
            self._add_moves(current.length, moves)
        for outcomes in self._match.outcomes(current, step):
            self._add_outcomes(outcomes)

    def _add_moves(self, step: int, moves: Moves) -> None:
        agent, copies, seen, actions = moves
        spaces, count = self._spaces[agent], len(copies)
        allowed, size = seen.action_mask, spaces.actions.size
        masks = [widened(allowed, size)[:, :size]] if spaces.masked and allowed is not None else []
        observed = list(logged_values(spaces.observations, seen.observation, _texts))
        rows = zip(
            copies.tolist(),
            _cells(count, observed, len(self._seen)),
            _cells(count, spaces.actions.by_leaf(actions), len(self._taken)),
            _cells(count, masks, self._mask_size),
            _cells(count, [] if seen.measurements is None else [seen.measurements]),
            strict=True,
        )
        for copy, observation, action, mask, measurements in rows:
            move = _Move(agent, step, observation + action, mask + measurements, self._no_result)
            self._moves[copy].append(move)
            self._latest[copy, agent] = move

    def _add_outcomes(self, outcomes: Outcomes) -> None:
        agent, copies, rewards, kpis, *ends = outcomes
        rows = zip(copies.tolist(), _cells(len(copies), [rewards, kpis]), *ends, strict=True)
        for copy, result, terminated, truncated in rows:
            if move := self._latest.pop((copy, agent), None):
                move.result, move.terminated, move.truncated = result, terminated, truncated

    def scored(self, current: Round, copy: int, fields: dict[str, Any]) -> None:
        self._moves_of[current.scenarios[copy].number] = self._moves[copy]

    def add(self, scenario: Scenario, episode: Episode) -> None:
        moves = self._moves_of.pop(scenario.number)
        last_moves = {move.agent: move for move in moves}
        for move in last_moves.values():
            # Mark the last move as truncated, in case the episode was cut off. If the move is also
            # `terminated`, only that is written.
            move.truncated = True
        names = _line([self._policy, str(scenario.number), *[scenario.name] * bool(scenario.name)])
        is_counted = self._match.agents(scenario.side)
        agents = [f"{_line([name])},{int(counts)}," for name, counts in is_counted.items()] or [""]
        for move in moves:
            ending = "1,0" if move.terminated else "0,1" if move.truncated else "0,0"
            self._write(
                f"{names},{move.step},{agents[move.agent]}{move.taken}{move.result}{move.shown}{ending}\n"
            )


def _cells(count: int, columns: Sequence[np.ndarray], width: int = 0) -> list[str]:
    """Formats `count` rows as text, with a comma after each value, padded to `width` cells."""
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
    """Returns the column names if they are the same for all agents, and otherwise a list of empty names."""
    return by_agent[0] if by_agent.count(by_agent[0]) == len(by_agent) else [""] * max(map(len, by_agent))


def _labelled(stem: str, names: list[str]) -> list[str]:
    """Returns column titles such as `obs_0 (speed)`.

    When the trace is read as a dataset, the part in brackets is ignored, just as a unit would be.
    """
    return [f"{stem}_{index}{f' ({name})' * bool(name)}" for index, name in enumerate(names)]


def _line(texts: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(as_text, texts))
    return line.getvalue().removesuffix("\r\n")
