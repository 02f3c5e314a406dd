"""Who plays in an evaluation, and whose return counts: a single agent's, all teams', or one side's."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.teams import RANDOM
from coachlite.environments.games.runner import name_of
from coachlite.environments.kpis import mean_over_seats
from coachlite.environments.spaces.game import CHANCE, Game, cancel_out
from coachlite.environments.vector.seats import Seats
from coachlite.errors import PresetError
from coachlite.evaluation.lineup import Player
from coachlite.evaluation.loop import Observer, Round, Scenario
from coachlite.evaluation.players import Baseline, GamePlayers, OtherPlayers, Policies
from coachlite.evaluation.scores import Tally
from coachlite.evaluation.sides import MOST_GAMES, Partners, refuse_unnamed_sides, sides_against_opponent
from coachlite.policy.baselines import RulePolicy
from coachlite.policy.exploration.policies import Evaluating
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

_ENOUGH_GAMES = 10  # to tell that they repeat
_REPEATS = (
    "On each side, one game was repeated. Greedy policies do that where nothing is left to chance; "
    "`evaluate --stochastic` varies them."
)
_ZERO_SUM = (
    "What one agent wins another loses, so the mean return says nothing of the policy. "
    "Train with `self_play: {}` in the preset, and evaluate with --opponent."
)


def match_for(parameters: TuningParameters, opponent: Any = None) -> "Match":
    """`opponent` replaces the preset's."""
    arguments = parameters.spaces, parameters.env, parameters.command
    if isinstance(parameters.spaces, Game):
        others = GamePlayers(*arguments, parameters.expect.opponent)
        return GameMatch(others, parameters.self_play, parameters.seed, opponent)
    if opponent is not None:
        raise PresetError("An opponent needs a run with several agents. For this one, give a baseline.")
    return Match(OtherPlayers(*arguments))


class Match(Observer):
    """A single agent plays alone, and its return is the episode's."""

    has_other_players = False

    def __init__(self, others: OtherPlayers) -> None:
        self._others, self.spaces = others, others.spaces

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """What `source` names, ready to take the place of the run's policy."""
        return self._others.baseline(source, name, seed)

    def scenario(self, given: Scenario, number: int, seed: int) -> Scenario:
        """Completes the evaluation's episode with this number. `seed` is the evaluation's."""
        return given._replace(
            number=number, seed=derive_seed(seed, number) if given.seed is None else given.seed
        )

    def players(self, policies: Policies, exploration: Any, scenarios: Sequence[Scenario]) -> list[Player]:
        """Everyone who plays in a round of these episodes."""
        return [Player(policy, exploration) for policy in policies.values()]

    def reviewed(self, evaluation: Evaluation, tally: Tally, play_more: Callable[..., Tally]) -> Evaluation:
        """Completes and checks the evaluation of the run's own policy."""
        return evaluation

    def signals(self, evaluation: Evaluation, evaluate_again: Callable[[], Evaluation]) -> dict[str, float]:
        return {}


class GameMatch(Match):
    """Each team takes its own seats. An opponent takes all but those of one side, which changes in turn."""

    has_other_players = True
    _others: GamePlayers

    def __init__(self, others: GamePlayers, self_play: Any, seed: int, opponent: Any) -> None:
        super().__init__(others)
        game: Game = others.spaces
        self.spaces, self._self_play, self._seed = game.replace(reads_state=False), self_play, seed
        self._members = {name: game.among(team.agents) for name, team in game.teams.items()}
        self._learners = np.any([self._members[name] for name in game.learners], 0)
        self.sides, self._own_sides = self._learners[None], 1  # the policy plays the first `_own_sides`
        if opponent is None:
            opponent = others.expected or (RANDOM if self_play else None)
        self._opponent_name = None if opponent is None else name_of(opponent)
        self._opponent: Policies = {}
        self._partners = None
        if opponent is not None:
            self.sides, self._own_sides = sides_against_opponent(game, self_play)
            self._partners = Partners.if_in_doubt(game, self_play)
            theirs = self.sides[1:] if self._own_sides == 1 else self.sides
            self._opponent = self._admitted(others.opponent(opponent, np.flatnonzero(theirs.any(0)).tolist()))
        self._is_contested = self.sides.any(0)  # the other seats are those of fixed teams
        self._fixed = {} if self._is_contested.all() else others.fixed_teams()
        self._warnings: set[str] = set()

    def _admitted(self, policies: Policies) -> Policies:
        """Adds any rules to the game, from which the copies take them."""
        rules = [policy.source for policy in policies.values() if isinstance(policy, RulePolicy)]
        self.spaces = self.spaces.replace(rules=[*self.spaces.rules, *rules])
        return policies

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        baseline = super().baseline(source, name, seed)
        self._admitted(baseline.policies)
        return baseline

    def scenario(self, given: Scenario, number: int, seed: int) -> Scenario:
        """An episode's `seed % sides` selects the policy's side."""
        sides, own = self._own_sides, given.seed
        if own is None:
            own = derive_seed(seed, number) // sides * sides + number % sides
        return given._replace(number=number, seed=own, side=own % sides)

    def players(self, policies: Policies, exploration: Any, scenarios: Sequence[Scenario]) -> list[Player]:
        game, self._exploration = self.spaces, exploration
        own = self.sides[[scenario.side for scenario in scenarios]]
        places = (
            (policies, own),
            (self._fixed, ~self._is_contested),
            (self._opponent, self._is_contested & ~own),
        )
        return [
            Player(
                policy,
                Evaluating(
                    policy.spaces.actions, exploration.rng, stochastic=exploration.stochastic, epsilon=0
                ),
                Seats(game, game.teams[team].agents if isinstance(team, str) else team, policy.spaces),
                where,
            )
            for group, where in places
            for team, policy in group.items()
        ]

    def before_step(self, current: Round, actions: np.ndarray) -> np.ndarray:
        """Applies `schedule.evaluation_epsilon` to the policy, the opponent and baselines alike."""
        if epsilon := self._exploration.epsilon:
            choosers = actions[:, : len(self._is_contested)]
            choosers[(self._exploration.rng.random(choosers.shape) < epsilon) & self._is_contested] = CHANCE
        return actions

    def scored(self, current: Round, copy: int, episode: Episode) -> Episode:
        standings, side = current.lineup.standings, current.scenarios[copy].side  # type: ignore[attr-defined]
        counted = self.sides[side] & standings.took_part[copy]
        fields: dict[str, Any] = {
            "episode_return": float(np.nan_to_num(standings.mean_returns(copy, counted))),
            "info": mean_over_seats(episode.info, counted, self._others.env.kpis),
            "side": side,
        }
        if not self._opponent:
            means = {name: float(standings.mean_returns(copy, each)) for name, each in self._members.items()}
            returns = standings.returns[copy][self._learners]
            fields["team_returns"] = {name: mean for name, mean in means.items() if not np.isnan(mean)}
            fields["is_zero_sum"] = cancel_out(returns) if returns.any() else None
        elif not episode.cut:
            fields["result"] = int(standings.results(np.array([copy]), self.sides, np.array([side]))[0])
            if self._partners:
                self._partners.add(standings.returns[copy])
        return dataclasses.replace(episode, **fields)

    def reviewed(self, evaluation: Evaluation, tally: Tally, play_more: Callable[..., Tally]) -> Evaluation:
        if not self._opponent:
            if tally.zero_sums - {None} == {True}:
                self._warn_once(_ZERO_SUM)
            return evaluation
        if self._partners and self._partners.are_suspected:
            self._check_sides(play_more)
        is_repeated = (
            tally.distinct_episodes <= self._own_sides < tally.count and tally.count >= _ENOUGH_GAMES
        )
        if is_repeated and self._opponent_name != RANDOM:
            self._warn_once(_REPEATS)
        wins, draws, losses = (tally.results[result] for result in (1, 0, -1))
        return dataclasses.replace(
            evaluation, opponent=self._opponent_name, wins=wins, draws=draws, losses=losses
        )

    def _check_sides(self, play_more: Callable[..., Tally]) -> None:
        """Agents on different sides have won together. Extra games show whether they always do."""
        partners = self._partners = Partners(self.spaces, self.sides)
        with self._against_random():
            for first in range(0, MOST_GAMES, _ENOUGH_GAMES):
                tally = play_more(_ENOUGH_GAMES, derive_seed(self._seed, "sides", first), stochastic=True)
                if partners.are_settled or tally.cut_episodes:
                    break
        self._partners = None
        if sides := partners.sides():
            refuse_unnamed_sides(sides, strict=self._others.env.strict)

    @contextlib.contextmanager
    def _against_random(self) -> Iterator[None]:
        usual = self._opponent
        self._opponent = self._others.opponent(RANDOM, np.flatnonzero(self._is_contested).tolist())
        try:
            yield
        finally:
            self._opponent = usual

    def signals(self, evaluation: Evaluation, evaluate_again: Callable[[], Evaluation]) -> dict[str, float]:
        """Self-play is always evaluated against random play too, which is comparable between runs."""
        signals = {f"test/{name}/episode_return": mean for name, mean in evaluation.teams.items()}
        if not self._opponent:
            return signals
        if evaluation.opponent != RANDOM:
            signals |= _shares("against_opponent", evaluation)
            if not self._self_play:
                return signals
            with self._against_random():
                evaluation = evaluate_again()
        return signals | _shares("against_random", evaluation)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)


def _shares(prefix: str, evaluation: Evaluation) -> dict[str, float]:
    """The shares of wins, draws and losses, unless a game was cut off."""
    if evaluation.cut_episodes:
        return {}
    counts: Any = {"wins": evaluation.wins, "draws": evaluation.draws, "losses": evaluation.losses}
    return {f"{prefix}/{name}": count / evaluation.episodes for name, count in counts.items()}
