"""Evaluating in a game: with every team in its own seats, or against an opponent."""

import contextlib
import dataclasses
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.teams import RANDOM, is_rule
from coachlite.environments.games.runner import name_of
from coachlite.environments.kpis import mean_over_seats
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import CHANCE, Game, cancel_out
from coachlite.environments.vector.seats import Seats, Standings
from coachlite.environments.vector.time_step import TimeStep
from coachlite.policy.exploration.policies import Evaluating, Exploration
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.seeds import derive_seed
from coachlite.training.evaluator import Environments, Evaluator
from coachlite.training.games.opponents import (
    Opponent,
    Trained,
    expected_opponent,
    open_opponent,
    rule_in,
    trained_teams,
)
from coachlite.training.games.partners import MOST_GAMES, Partners, refuse_unnamed_sides
from coachlite.training.games.sides import seating
from coachlite.training.games.turns import Seated, Turn
from coachlite.training.judging.terms import require_same_wrappers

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


@dataclass(frozen=True)
class Match(Episode):
    side: int = 0  # the one that the policy played
    result: int | None = None  # 1, 0 or -1 against an opponent, unless the game was cut
    teams: dict[str, float] = field(default_factory=dict)  # the return of each that took part
    is_zero_sum: bool | None = None  # unless no agent has a return


def evaluator_for(player: Any, **arguments: Any) -> Evaluator:
    return (GameEvaluator if isinstance(player.spaces, Game) else Evaluator)(player, **arguments)


class GameEvaluator(Evaluator):
    """Against an opponent, the policy plays one side after another, and the opponent all the other seats.

    A `baseline` takes the policy's place. `schedule.evaluation_epsilon` applies to all three alike.
    """

    def __init__(self, player: Any, *, opponent: Any = None, baseline: Any = None, **arguments: Any) -> None:
        super().__init__(player, **arguments)
        parameters = player.tuning_parameters
        game: Game = parameters.spaces
        if opponent is None:
            opponent = source = parameters.expect.opponent or (RANDOM if parameters.self_play else None)
            rules = [opponent] if is_rule(opponent) else []
        else:
            rules = [rule] if (rule := rule_in(opponent, "--opponent")) else []
            source = rule or opponent
        self.opponent_name = None if opponent is None else name_of(opponent)
        own_rule = None if baseline is None else rule_in(baseline, "--baseline")
        self._game = game = game.replace(
            rules=[*game.rules, *rules, *([own_rule] if own_rule else [])], reads_state=False
        )
        self._members = {name: game.among(team.agents) for name, team in game.teams.items()}
        self._learners = np.any([self._members[name] for name in game.learners], 0)
        self._sides, self._own_sides = self._learners[None], 1  # the first few are those that it plays
        if opponent is not None:
            self._sides, self._own_sides = seating(parameters)
        self._partners = None if opponent is None else Partners.if_unnamed(parameters)
        self._sources = source, own_rule or baseline
        self._seat(num_envs=1)  # so that whatever does not fit is refused before any episode
        given = None if source == parameters.expect.opponent else self._opponent
        for role, name, other in (("opponent", opponent, given), ("baseline", baseline, self._baseline)):
            if isinstance(other, Trained):
                wrappers = next(iter(other.policies.values())).settings.wrappers
                require_same_wrappers(name_of(name), wrappers, parameters.env, role=role)
        self._warnings: set[str] = set()

    def _seat(self, num_envs: int) -> None:
        game, (opponent, baseline) = self._game, self._sources
        members = self.player.members  # type: ignore[attr-defined]
        self._seated = {
            name: Seated(Seats(game, team.agents, members[name].spaces), num_envs)
            for name, team in game.learners.items()
        }
        self._standings, self._is_open = Standings(num_envs, len(game.agents)), self._sides.any(0)
        self._trained = [] if self._is_open.all() else trained_teams(self.parameters, num_envs)
        theirs = self._sides[1:] if self._own_sides == 1 else self._sides
        seats, learners = (np.flatnonzero(each).tolist() for each in (theirs.any(0), self._learners))
        self._opponent: Opponent | None = None
        if opponent is not None:
            self._opponent = (
                expected_opponent(self.parameters, seats, num_envs)
                if opponent == self.parameters.expect.opponent
                else open_opponent(opponent, game, seats, num_envs)
            )
        self._baseline = None if baseline is None else open_opponent(baseline, game, learners, num_envs)

    @property
    def parameters(self) -> TuningParameters:
        return self.player.tuning_parameters.replace(spaces=self._game)

    def play(
        self, *arguments: Any, on_episode: Callable[[Any], None] | None = None, **options: Any
    ) -> Evaluation:
        results, counts, sums = Counter[int](), Counter[str](), defaultdict[str, float](float)
        zero_sums, games = set(), set[tuple[int, int]]()

        def note(match: Any) -> None:
            results[match.result] += 1
            zero_sums.add(match.is_zero_sum)
            if len(games) <= self._own_sides:
                games.add((match.side, match.checksum))
            for name, episode_return in match.teams.items():
                counts[name], sums[name] = counts[name] + 1, sums[name] + episode_return
            if on_episode:
                on_episode(match)

        evaluation = super().play(*arguments, on_episode=note, **options)
        if self._opponent:
            if self._partners and self._partners.are_suspected:
                self._check_sides(options.get("before_step"))
            is_repeated = len(games) <= self._own_sides < evaluation.episodes
            if is_repeated and evaluation.episodes >= _ENOUGH_GAMES and self.opponent_name != RANDOM:
                self._warn_once(_REPEATS)
            outcomes = {"wins": results[1], "draws": results[0], "losses": results[-1]}
            return dataclasses.replace(evaluation, opponent=self.opponent_name, **outcomes)  # type: ignore[arg-type]
        if zero_sums - {None} == {True}:
            self._warn_once(_ZERO_SUM)
        return dataclasses.replace(evaluation, teams={name: sums[name] / counts[name] for name in counts})

    def _check_sides(self, before_step: Callable[[int], None] | None) -> None:
        """Rivals have shared a win. Further games, which count for nothing, show whether they always do."""
        partners = self._partners = Partners(self._game, self._sides)
        with self._against_random():
            for first in range(0, MOST_GAMES, _ENOUGH_GAMES):
                seed = derive_seed(self.parameters.seed, "sides", first)
                played = super().play(_ENOUGH_GAMES, seed, deterministic=False, before_step=before_step)
                if partners.are_settled or played.cut_episodes:
                    break
        self._partners = None
        if sides := partners.sides():
            refuse_unnamed_sides(sides, strict=self.parameters.env.strict)

    @contextlib.contextmanager
    def _against_random(self) -> Iterator[None]:
        usual, self._opponent = self._opponent, open_opponent(RANDOM, self._game, (), 0)
        try:
            yield
        finally:
            self._opponent = usual

    def signals(
        self, evaluation: Evaluation, seed: int, before_step: Callable[[int], None]
    ) -> dict[str, float]:
        """Self-play is always held against random play too, which means the same in every run."""
        signals = {f"test/{name}/episode_return": mean for name, mean in evaluation.teams.items()}
        if self._opponent is None:
            return signals
        if evaluation.opponent != RANDOM:
            signals |= _shares("against_opponent", evaluation)
            if not self.parameters.self_play:
                return signals
            with self._against_random():
                evaluation = self.play(evaluation.episodes, seed, before_step=before_step)
        return signals | _shares("against_random", evaluation)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _open(self, num_episodes: int, in_turn: bool, deterministic: bool) -> Environments:
        environments = super()._open(num_episodes, in_turn, deterministic)
        if environments.num_envs > 1:
            self._seat(environments.num_envs)
        return environments

    def _seed_of(self, number: int, seed: int) -> int:
        """`seed % sides` selects the policy's side."""
        sides = self._own_sides
        return derive_seed(seed, number) // sides * sides + number % sides

    def _reset(self, environments: Environments, seeds: np.ndarray, *, with_globals: bool) -> PolicyInput:
        inputs = super()._reset(environments, seeds, with_globals=with_globals)
        self._standings.begin(np.arange(len(seeds)), self._game.records(inputs.observation))
        self._playing_as = seeds % self._own_sides
        return inputs

    def _step(
        self, environments: Environments, playing: np.ndarray, inputs: PolicyInput, exploration: Any
    ) -> TimeStep:
        def exploring(actions: Any) -> Exploration:
            return Evaluating(actions, exploration.rng, stochastic=exploration.stochastic, epsilon=0.0)

        def of_other_run(policy: Any) -> Exploration:
            return exploring(policy.spaces.actions)

        before = self._game.records(inputs.observation)
        turn, own = Turn(self._game, playing, before, self._standings), self._sides[self._playing_as[playing]]
        if self._baseline:
            self._baseline.act(turn, own, of_other_run)
        for name, seated in {}.items() if self._baseline else self._seated.items():
            policy = self.player.members[name]  # type: ignore[attr-defined]
            seated.act(policy, exploring(policy.spaces.actions), turn, own)
        for trained in self._trained:
            trained.act(turn, ~self._is_open, of_other_run)
        if self._opponent:
            self._opponent.act(turn, self._is_open & ~own, of_other_run)
        if exploration.epsilon:
            is_random = exploration.rng.random(turn.acts.shape) < exploration.epsilon
            turn.actions[:, : is_random.shape[1]][is_random & self._is_open] = CHANCE
        step = environments.step(playing, turn.actions)
        self._standings.add(playing, before, self._game.records(step.observation))
        return step

    def _side_by_side(self, *arguments: Any) -> Iterator[tuple[int, Episode, bool]]:
        for copy, episode, has_failed in super()._side_by_side(*arguments):
            if episode.episode_length:
                episode = self._match(copy, episode, is_whole=not (episode.cut or has_failed))
            yield copy, episode, has_failed

    def _match(self, copy: int, episode: Episode, *, is_whole: bool) -> Match:
        standings, side = self._standings, self._playing_as[copy : copy + 1]
        counted = self._sides[side[0]] & standings.took_part[copy]
        fields: dict[str, Any] = vars(episode) | {
            "episode_return": float(np.nan_to_num(standings.mean_returns(copy, counted))),
            "info": mean_over_seats(episode.info, counted, self.player.tuning_parameters.env.kpis),
            "side": int(side[0]),
        }
        if self._opponent and not is_whole:
            return Match(**fields)
        if self._opponent:
            if self._partners:
                self._partners.add(standings.returns[copy])
            return Match(**fields, result=int(standings.results(np.array([copy]), self._sides, side)[0]))
        teams = {name: float(standings.mean_returns(copy, agents)) for name, agents in self._members.items()}
        returns = standings.returns[copy][self._learners]
        return Match(
            **fields,
            teams={name: mean for name, mean in teams.items() if not np.isnan(mean)},
            is_zero_sum=cancel_out(returns) if returns.any() else None,
        )


def _shares(prefix: str, evaluation: Evaluation) -> dict[str, float]:
    """Nothing for an evaluation in which a game was cut."""
    if evaluation.cut_episodes:
        return {}
    counts: Any = {"wins": evaluation.wins, "draws": evaluation.draws, "losses": evaluation.losses}
    return {f"{prefix}/{name}": count / evaluation.episodes for name, count in counts.items()}
