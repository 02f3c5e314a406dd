"""Players that do not learn: chance, a rule, or the policy of an earlier run."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.teams import RANDOM, is_rule
from coachlite.environments.games.runner import rule_of
from coachlite.environments.spaces.game import CHANCE, Game
from coachlite.environments.vector.seats import Seats
from coachlite.errors import PresetError, suggest
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy
from coachlite.runs.archive import write_archive
from coachlite.runs.checkpoints import POLICY, Checkpoints
from coachlite.training import other_runs
from coachlite.training.games.turns import Seated, Turn
from coachlite.training.judging.terms import require_same_wrappers

ExplorationOf = Callable[[Policy], Exploration]
_EXPECTED = "expect.opponent"  # which no team can be named


class StandIn:
    """Chance or a rule, which choose within each copy."""

    def __init__(self, chooser: int) -> None:
        self._chooser = chooser

    def act(self, turn: Turn, which: np.ndarray, exploration_of: ExplorationOf) -> None:
        turn.actions[:, : turn.acts.shape[1]][turn.acts & which] = self._chooser


class Trained:
    """A policy for each agent, since the other run's teams need not be this one's."""

    def __init__(self, name: str, policies: dict[int, Policy], game: Game, num_envs: int) -> None:
        self.policies, self.seated = policies, {}
        for agent, policy in policies.items():
            spaces = policy.spaces
            if spaces.unfiltered or spaces.measurements_size:
                raise PresetError(f"{name} needs filters or measurements, which a game does not have.")
            game.spaces[agent].require_same(spaces.observations, spaces.actions, name)
            self.seated[agent] = Seated(Seats(game, [agent], spaces), num_envs)

    def act(self, turn: Turn, which: np.ndarray, exploration_of: ExplorationOf) -> None:
        for agent, policy in self.policies.items():
            self.seated[agent].act(policy, exploration_of(policy), turn, which)


Opponent = StandIn | Trained


def rule_in(source: Any, flag: str) -> Any:
    """The rule that a command or a program gave, or None if it gave chance or a policy."""
    if other_runs.names_rule(source):
        return other_runs.imported_rule(source, flag)
    return None if isinstance(source, str | Path | Policy) else source


def open_opponent(source: Any, game: Game, agents: Iterable[int], num_envs: int) -> Opponent:
    """A rule must be among the game's already."""
    if isinstance(source, Policy):
        return Trained("the other policy", dict.fromkeys(agents, source), game, num_envs)
    if source in game.rules:
        for agent in agents:
            rule_of(source, game.spaces[agent])  # which says now what is wrong with it
        return StandIn(game.chooser(source))
    if source == RANDOM:
        return StandIn(CHANCE)
    run_dir, which = _found(source)
    return Trained(f"the run {source}", _policies(run_dir, which, game, agents), game, num_envs)


def _found(source: Any) -> tuple[Path, str]:
    path, which = other_runs.run_and_checkpoint(Path(source).expanduser())
    try:
        return other_runs.policies().find_run_dir(path, which), which
    except PresetError:
        if path.exists():
            raise
        raise PresetError(
            f"There is no player {source}{suggest(Path(source).name, [RANDOM])} Give random, a run, "
            "or module:Name for a function or class of your own."
        ) from None


def _policies(run_dir: Path, which: str, game: Game, agents: Iterable[int]) -> dict[int, Policy]:
    return dict(
        zip(
            agents := list(agents),
            other_runs.policies().policies_for(run_dir, which, [game.agents[agent] for agent in agents]),
            strict=True,
        )
    )


def trained_teams(parameters: TuningParameters, num_envs: int) -> list[Trained]:
    """The fixed teams that an earlier run plays for."""
    return [
        _as_kept(parameters, name, source, parameters.spaces.teams[name].agents, num_envs)
        for name, source in _runs_in(parameters).items()
        if name != _EXPECTED
    ]


def expected_opponent(parameters: TuningParameters, agents: list[int], num_envs: int) -> Opponent:
    if source := _runs_in(parameters).get(_EXPECTED):
        return _as_kept(parameters, _EXPECTED, source, agents, num_envs)
    return open_opponent(parameters.expect.opponent or RANDOM, parameters.spaces, agents, num_envs)


def keep_other_runs(parameters: TuningParameters) -> None:
    """They may train on, or go away, and this run must still resume exactly and be judged alike."""
    assert parameters.run_dir
    for name, source in _runs_in(parameters).items():
        if not _holds(kept := _kept(parameters.run_dir, name), source):
            run_dir, which = _found(source)
            write_archive(kept / POLICY, Checkpoints(run_dir).load_policy(which) | {"source": source})


def _as_kept(
    parameters: TuningParameters, name: str, source: str, agents: list[int], num_envs: int
) -> Trained:
    """With the weights that this run's folder keeps, once it does."""
    if parameters.run_dir and _holds(kept := _kept(parameters.run_dir, name), source):
        run_dir, which = other_runs.run_and_checkpoint(Path(source))[0], str(kept)
    else:
        run_dir, which = _found(source)
    policies = _policies(run_dir, which, parameters.spaces, agents)
    role = "opponent" if name == _EXPECTED else "fixed team's run"
    require_same_wrappers(source, policies[agents[0]].settings.wrappers, parameters.env, role=role)
    return Trained(f"the run {source}", policies, parameters.spaces, num_envs)


def _runs_in(parameters: TuningParameters) -> dict[str, str]:
    players = {name: team.policy for name, team in parameters.spaces.teams.items()}
    players[_EXPECTED] = parameters.expect.opponent
    return {name: each for name, each in players.items() if each and each != RANDOM and not is_rule(each)}


def _holds(kept: Path, source: str) -> bool:
    return (kept / POLICY).is_file() and Checkpoints(kept).load_policy(str(kept))["source"] == source


def _kept(run_dir: Path, team: str) -> Path:
    return run_dir / "checkpoints" / "teams" / team
